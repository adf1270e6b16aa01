//! Changes that go into the audit log, and reading it.

use axum::Json;
use intertie_api_types::site::Page;
use intertie_core::Site;
use schemars::JsonSchema;
use serde::Deserialize;

use super::access::Caller;
use super::paging::no_cursor;
use super::{Answer, Failure, PAGE, Params, State};
use crate::daemon::Deed;

/// If the change succeeds, `words` gives the subject and the detail of its line. That is noted in the same step, so a
/// caller who hangs up is on record too.
pub(super) async fn change<T: Send + 'static>(
    daemon: &State,
    (caller, action): (&Caller, &'static str),
    words: impl FnOnce(&T) -> (String, String) + Send + 'static,
    change: impl FnOnce(&mut Site) -> Answer<T> + Send + 'static,
) -> Answer<T> {
    let (actor, own) = (caller.actor(), daemon.0.clone());
    let change = move |site: &mut Site| {
        let answer = change(site)?;
        let (subject, detail) = words(&answer);
        own.audit.note(actor.did(action, subject, detail));
        Ok(answer)
    };
    daemon.engine.call(change).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Cursor {
    /// The `next` of the page before.
    after: Option<String>,
}

pub(super) fn unreadable(error: std::io::Error) -> Failure {
    Failure::failed(format!("the audit log cannot be read: {error}"))
}

pub(super) async fn list(daemon: State, Params(cursor): Params<Cursor>) -> Answer<Page<Deed>> {
    let offset = cursor.after.filter(|after| !after.is_empty()).map(|after| after.parse());
    let offset = offset.transpose().map_err(|_| no_cursor())?.unwrap_or(0);
    let (items, next) =
        tokio::task::block_in_place(|| daemon.audit.read(offset, PAGE)).map_err(unreadable)?;
    Ok(Json(Page { items, next: next.map(|offset| offset.to_string()), partial: false }))
}
