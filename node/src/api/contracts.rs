//! The ledger.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::site::Page;
use intertie_core::{Entry, Job, Record, Site, StoreReader};
use intertie_protocol::{Evidence, Hash, JobId, SiteId};

use super::access::{Caller, Who};
use super::finding::is_own;
use super::openapi::{JsonFile, Raw};
use super::{Answer, Failure, Paging, Params, State, complete, page};
use crate::export::{self, Summary};
use crate::tokens::Right;

fn view(site: &Site, Entry { contract, is_written_off, .. }: &Entry) -> Summary {
    let vo = site.charter(contract.proposal.vo).map(|charter| charter.name.to_string());
    let summary = Summary::of(contract, vo.unwrap_or_default(), |id| site.name_of(id));
    if *is_written_off { Summary { state: "written-off".into(), ..summary } } else { summary }
}

/// A guest's user is another site's, whatever the name.
pub(super) fn may_see(caller: &Caller, me: SiteId, record: &Record) -> bool {
    let Record::Entry(Entry { contract, .. }) = record else { return false };
    caller.is_admin || contract.proposal.path[0] == me && caller.owns(&contract.proposal.user)
}

/// A job's id names its last contract.
fn find(daemon: &State, caller: &Caller, typed: &str) -> Result<Hash, Failure> {
    caller.may(Right::Read)?;
    let store = &daemon.store;
    complete("contract", typed, |digits| {
        let contracts: Vec<_> = store
            .complete(Entry::KIND, digits, |record| may_see(caller, daemon.net.id(), record))
            .into_iter()
            .map(Hash)
            .collect();
        let jobs = [Job::KIND, Job::OF_ARRAY]
            .into_iter()
            .flat_map(|kind| store.complete(kind, digits, |record| is_own(caller, record)))
            .filter(|_| contracts.is_empty());
        let attempts: Vec<_> = jobs.filter_map(|id| Some(store.job(JobId(id))?.attempt?.contract)).collect();
        [contracts, attempts].concat()
    })
}

pub(super) async fn list(
    daemon: State,
    caller: Who,
    Params(paging): Params<Paging>,
) -> Answer<Page<Summary>> {
    caller.may(Right::Read)?;
    let view = move |site: &Site, record| match (may_see(&caller, site.id(), &record), record) {
        (true, Record::Entry(entry)) => Some(view(site, &entry)),
        _ => None,
    };
    page(&daemon, Entry::KIND, paging, view).await
}

pub(super) async fn show(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<Summary> {
    let id = find(&daemon, &caller, &typed)?;
    let summary = daemon.engine.query(move |site| site.entry(id).map(|entry| view(site, &entry))).await;
    summary.map(Json).ok_or_else(|| Failure::failed("the contract is missing from the store"))
}

pub(super) async fn evidence(daemon: &State, caller: &Caller, typed: &str) -> Result<Evidence, Failure> {
    let id = find(daemon, caller, typed)?;
    let evidence = daemon.engine.query(move |site| site.evidence(id)).await;
    evidence.ok_or_else(|| Failure::failed("a document of the contract is missing from the store"))
}

pub(super) async fn export(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
) -> Result<Raw<JsonFile>, Failure> {
    let text = export::write(&evidence(&daemon, &caller, &typed).await?)
        .map_err(|error| Failure::failed(format!("the stored contract is unsound: {error:#}")))?;
    Ok(Raw::new(text))
}
