//! Listings that grow with the site's history, a page at a time.

use intertie_api_types::site::Page;
use intertie_core::{Record, Site};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Answer, Failure};
use crate::daemon::Daemon;

/// Keeps one listing from holding up the state machine.
pub(super) const PAGE: usize = 200;
const MOST_RECENT: usize = 10_000;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Paging {
    /// The `next` of the page before.
    pub(super) after: Option<String>,
    /// Leaves out what is over, but for about so many of the site's newest.
    #[schemars(range(min = 1, max = MOST_RECENT))]
    pub(super) recent: Option<usize>,
    pub(super) newest_first: bool,
}

pub(super) fn no_cursor() -> Failure {
    Failure::invalid("`after` must be the `next` of an earlier page")
}

pub(super) async fn page<T: Send + 'static>(
    daemon: &Daemon,
    kind: u8,
    paging: Paging,
    view: impl Fn(&Site, Record) -> Option<T> + Send + 'static,
) -> Answer<Page<T>> {
    let after = hex::decode(paging.after.unwrap_or_default()).map_err(|_| no_cursor())?;
    if paging.recent.is_some_and(|count| paging.newest_first || !(1..=MOST_RECENT).contains(&count)) {
        return Err(Failure::invalid("`recent` is from 1 to 10000, and does not go with `newest_first`"));
    }
    let store = daemon.store.clone();
    let rows = move || match paging.recent {
        Some(newest) => {
            let (rows, is_partial) = store.recent_page(kind, &after, newest);
            (rows.take(PAGE).collect::<Vec<_>>(), is_partial)
        }
        None if paging.newest_first => (store.page_back(kind, &after).take(PAGE).collect(), false),
        None => (store.page(kind, &after).take(PAGE).collect(), false),
    };
    let (rows, partial) = tokio::task::spawn_blocking(rows).await.map_err(Failure::failed)?;
    let next = rows.get(PAGE - 1).map(|(cursor, _)| hex::encode(cursor));
    let views = move |site: &Site| rows.into_iter().filter_map(|(_, record)| view(site, record)).collect();
    Ok(axum::Json(Page { items: daemon.engine.query(views).await, next, partial }))
}
