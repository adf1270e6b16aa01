//! The HTTP/JSON API, and the dashboard that is made of its handlers. `routes` lists both.

mod access;
mod agreements;
mod arrays;
mod audit;
mod availability;
mod cache;
mod calendar;
mod clusters;
mod contracts;
mod dashboard;
mod dependencies;
mod error;
mod events;
mod finding;
mod guests;
mod health;
mod invitations;
mod job_views;
mod jobs;
mod ledger;
mod listeners;
mod looks;
pub(crate) mod maintenance;
mod metrics;
mod modules;
mod naming;
mod network;
mod openapi;
mod output;
mod paging;
mod personal;
mod report;
mod requests;
mod reservations;
mod routes;
mod sessions;
mod site;
mod stdin;
mod subleases;
mod terms;
mod tes;
mod tokens;
mod trials;
mod usage;
mod vos;

use std::sync::Arc;

use self::error::{Failure, Given, Params};
pub(crate) use self::invitations::{invitation_from_text, invitation_view};
pub(crate) use self::listeners::{bind, bind_tcp, refuse_all, serve};
#[cfg(test)]
pub(crate) use self::openapi::OPENAPI;
use self::paging::{PAGE, Paging, page};
use crate::daemon::Daemon;

type State = axum::extract::State<Arc<Daemon>>;
type Answer<T> = Result<axum::Json<T>, Failure>;

/// While an admin's call waits for something that sends no notice.
const LOOK_EVERY: std::time::Duration = std::time::Duration::from_millis(50);

/// A long word, without what a mail or a chat has put around it and into it.
fn pasted(text: &str) -> String {
    text.split(|c: char| c.is_whitespace() || "\"'`<>\u{feff}".contains(c)).collect()
}

fn reader(body: axum::body::Body) -> impl tokio::io::AsyncRead + Unpin {
    use futures::TryStreamExt;
    tokio_util::io::StreamReader::new(body.into_data_stream().map_err(std::io::Error::other))
}

/// The one id that begins with what the user typed.
fn complete<T>(what: &str, typed: &str, find: impl FnOnce(&str) -> Vec<T>) -> Result<T, Failure> {
    let digits = typed.trim().to_ascii_lowercase();
    let mut found = if (1..=64).contains(&digits.len()) { find(&digits) } else { vec![] };
    match (found.pop(), found.is_empty()) {
        (Some(one), true) => Ok(one),
        (Some(_), false) => {
            Err(Failure::invalid(format!("several {what}s begin with {typed:?}; type more of the id")))
        }
        (None, _) => Err(Failure::missing(format!("you have no {what} here whose id begins with {typed:?}"))),
    }
}
