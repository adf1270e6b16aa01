//! The HTTP/JSON API on the site's Unix socket. `docs/api.md` lists the routes.

mod access;
pub(crate) mod agreement_types;
mod agreements;
mod availability;
pub(crate) mod care;
mod clusters;
mod contracts;
mod error;
mod invitations;
mod jobs;
mod ledger;
pub(crate) mod ledger_types;
mod naming;
mod network;
mod output;
pub(crate) mod part;
mod requests;
pub(crate) mod reservation_types;
mod reservations;
mod site;
mod terms;
pub(crate) mod types;
pub(crate) mod vo_types;
mod vos;

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{get, post};
use serde::Deserialize;
use tokio::net::UnixListener;

use self::error::{Failure, Given, Params};
use self::types::Page;
use crate::daemon::Daemon;
use crate::site::{Record, Site};
use crate::store::Store;

pub(crate) use self::invitations::{invitation_from_text, invitation_view};

type State = axum::extract::State<Arc<Daemon>>;
type Answer<T> = Result<axum::Json<T>, Failure>;

/// Keeps one listing from holding up the state machine.
const PAGE: usize = 200;
const MOST_RECENT: usize = 10_000;
/// While an admin's call waits for something that sends no notice.
const LOOK_EVERY: std::time::Duration = std::time::Duration::from_millis(50);

/// The caller holds the folder's lock, so a socket that is there is a dead daemon's.
pub(crate) fn bind(path: &Path) -> io::Result<UnixListener> {
    std::fs::remove_file(path).ok();
    let listener = UnixListener::bind(path)?;
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o666))?;
    Ok(listener)
}

pub(crate) async fn refuse_all(listener: UnixListener, why: String) -> io::Result<()> {
    let refuse = async move || Failure::new(axum::http::StatusCode::INSUFFICIENT_STORAGE, "disk-full", why);
    axum::serve(listener, Router::new().fallback(refuse)).await
}

pub(crate) async fn serve(listener: UnixListener, daemon: Arc<Daemon>) -> io::Result<()> {
    let for_admins = Router::new()
        .route("/v1/invitations", post(invitations::invite))
        .route("/v1/join", post(invitations::join))
        .route("/v1/agreements", post(agreements::propose))
        .route("/v1/agreements/{id}/counter", post(agreements::counter))
        .route("/v1/agreements/{id}/amend", post(agreements::amend))
        .route("/v1/agreements/{id}/renew", post(agreements::renew))
        .route("/v1/agreements/{id}/accept", post(agreements::accept))
        .route("/v1/agreements/{id}/reject", post(agreements::reject))
        .route("/v1/agreements/{id}/end", post(agreements::end))
        .route("/v1/clusters", get(clusters::list))
        .route("/v1/clusters/{id}/release", post(clusters::release))
        .route("/v1/network/probe", post(network::probe))
        .route("/v1/drain", post(site::drain))
        .route("/v1/resume", post(site::resume))
        .route("/v1/ledger/statements", post(ledger::state))
        .route("/v1/ledger/compare/{site}", get(ledger::compare))
        .route("/v1/ledger/export", get(ledger::export))
        .route("/v1/store/backup", get(care::backup))
        .route("/v1/store/check", get(care::check))
        .route("/v1/store/archive", post(care::archive))
        .route("/v1/store/import", post(care::import))
        .route("/v1/restart", post(care::restart))
        .route("/v1/vos", post(vos::create))
        .route("/v1/policy", get(site::policy))
        .route("/v1/policy/reload", post(site::reload))
        .route_layer(from_fn(access::admins_only));
    let routes = Router::new()
        .route("/v1/status", get(site::status))
        .route("/v1/peers", get(site::peers))
        .route("/v1/agreements", get(agreements::list))
        .route("/v1/agreements/{id}", get(agreements::show))
        .route("/v1/vos", get(vos::list))
        .route("/v1/vos/{vo}", get(vos::show))
        .route("/v1/amendments", post(vos::amend))
        .route("/v1/quotas", get(vos::quotas))
        .route("/v1/inputs", post(jobs::upload))
        .route("/v1/explain", post(requests::dry_run))
        .route("/v1/jobs", get(jobs::list).post(requests::submit))
        .route("/v1/job-batches", post(requests::submit_batch))
        .route("/v1/jobs/{id}", get(jobs::show))
        .route("/v1/jobs/{id}/deliveries", get(jobs::deliveries))
        .route("/v1/jobs/{id}/explain", get(requests::explain))
        .route("/v1/jobs/{id}/cancel", post(jobs::cancel))
        .route("/v1/jobs/{id}/files/{part}", get(output::read))
        .route("/v1/availability", post(availability::show))
        .route("/v1/reservations", get(reservations::list).post(reservations::reserve))
        .route("/v1/reservations/{id}", get(reservations::show))
        .route("/v1/reservations/{id}/extend", post(reservations::extend))
        .route("/v1/reservations/{id}/shrink", post(reservations::shrink))
        .route("/v1/reservations/{id}/cancel", post(reservations::cancel))
        .route("/v1/reservations/{id}/subleases", post(reservations::sublease))
        .route("/v1/network", get(network::show))
        .route("/v1/contracts", get(contracts::list))
        .route("/v1/contracts/{id}", get(contracts::show))
        .route("/v1/contracts/{id}/export", get(contracts::export))
        .route("/v1/usage", get(ledger::usage))
        .route("/v1/ledger/balances", get(ledger::balances))
        .merge(for_admins)
        .fallback(async || Failure::missing("there is no such route"))
        .layer(from_fn_with_state(daemon.clone(), access::identify))
        .with_state(daemon);
    axum::serve(listener, routes.into_make_service_with_connect_info::<access::Credentials>()).await
}

/// A long word, without what a mail or a chat has put around it and into it.
fn pasted(text: &str) -> String {
    text.split(|c: char| c.is_whitespace() || "\"'`<>\u{feff}".contains(c)).collect()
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Paging {
    after: Option<String>,
    /// Leaves out what is over, but for about so many of the site's newest.
    recent: Option<usize>,
}

async fn page<T: Send + 'static>(
    daemon: &Daemon,
    kind: u8,
    paging: Paging,
    view: impl Fn(&Site, Record) -> Option<T> + Send + 'static,
) -> Answer<Page<T>> {
    let after = hex::decode(paging.after.unwrap_or_default());
    let after = after.map_err(|_| Failure::invalid("`after` must be the `next` of an earlier page"))?;
    let store: Store = daemon.store.clone();
    let rows = move || match paging.recent {
        Some(newest) => {
            let (rows, is_partial) = store.recent_page(kind, &after, newest.clamp(1, MOST_RECENT));
            (rows.take(PAGE).collect::<Vec<_>>(), is_partial)
        }
        None => (store.page(kind, &after).take(PAGE).collect(), false),
    };
    let (rows, partial) = tokio::task::spawn_blocking(rows).await.map_err(Failure::failed)?;
    let next = rows.get(PAGE - 1).map(|(cursor, _)| hex::encode(cursor));
    let views =
        move |site: &mut Site| rows.into_iter().filter_map(|(_, record)| view(site, record)).collect();
    Ok(axum::Json(Page { items: daemon.engine.call(views).await, next, partial }))
}
