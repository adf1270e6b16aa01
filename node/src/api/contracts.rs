//! The ledger.

use axum::Json;
use axum::extract::Path;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use intertie_protocol::{Contract, Hash, JobId};

use super::agreements::vo_name;
use super::types::Page;
use super::{Answer, Failure, Paging, Params, State, complete, page};
use crate::export::{self, Summary};
use crate::site::{Archive, Entry, Job, Record, Site};

fn view(site: &Site, contract: &Contract) -> Summary {
    Summary::of(contract, vo_name(site, contract.proposal.vo), |id| site.name_of(id))
}

/// A job's id names its last contract.
fn find(daemon: &State, typed: &str) -> Result<Hash, Failure> {
    let store = &daemon.store;
    complete("contract", typed, |digits| {
        let contracts: Vec<_> = store.complete(Entry::KIND, digits).into_iter().map(Hash).collect();
        let jobs = store.complete(Job::KIND, digits).into_iter().filter(|_| contracts.is_empty());
        let attempts: Vec<_> = jobs.filter_map(|id| Some(store.job(JobId(id))?.attempt?.contract)).collect();
        [contracts, attempts].concat()
    })
}

pub(super) async fn list(daemon: State, Params(paging): Params<Paging>) -> Answer<Page<Summary>> {
    let view = |site: &Site, record| {
        if let Record::Entry(entry) = record { Some(view(site, &entry.contract)) } else { None }
    };
    page(&daemon, Entry::KIND, paging, view).await
}

pub(super) async fn show(daemon: State, Path(typed): Path<String>) -> Answer<Summary> {
    let id = find(&daemon, &typed)?;
    let summary =
        daemon.engine.call(move |site| site.entry(id).map(|entry| view(site, &entry.contract))).await;
    summary.map(Json).ok_or_else(|| Failure::failed("the contract is missing from the store"))
}

pub(super) async fn export(daemon: State, Path(typed): Path<String>) -> Result<impl IntoResponse, Failure> {
    let id = find(&daemon, &typed)?;
    let evidence = daemon.engine.call(move |site| site.evidence(id)).await;
    let evidence =
        evidence.ok_or_else(|| Failure::failed("a document of the contract is missing from the store"))?;
    let text = export::write(&evidence)
        .map_err(|error| Failure::failed(format!("the stored contract is unsound: {error:#}")))?;
    Ok(([(CONTENT_TYPE, "application/json")], text))
}
