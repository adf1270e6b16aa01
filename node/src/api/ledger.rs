//! Settlement: balances, statements, and the ledger as a whole.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use intertie_api_types::ledger::{
    BalanceView, ComparisonView, Discrepancy, NewStatement, NewWriteOff, WriteOffView,
};
use intertie_core::{Entry, Record, Site, command};
use intertie_host::clock::now;
use intertie_protocol::{Credits, Refusal, RuleName, SiteId};
use tokio::sync::mpsc;

use super::access::Who;
use super::naming::partner_named;
use super::openapi::{JsonFile, Raw};
use super::{Answer, Failure, Given, PAGE, State, audit};
use crate::daemon::{Daemon, answers};
use crate::export::ledger::Writer;

const ENDORSED_WITHIN: Duration = Duration::from_secs(10);

fn balance(site: &Site, partner: SiteId) -> BalanceView {
    let account = site.account(partner);
    let written_off = site.write_off_of(partner).map(|one| WriteOffView {
        since: one.since.to_string(),
        contracts: one.contracts.as_ref().map_or(0, Vec::len),
        cost: one.cost,
        still_open: site.live_entries().filter(|entry| entry.contract.other(site.id()) == partner).count(),
    });
    let (name, totals) = (site.name_of(partner), (account.lent, account.borrowed));
    BalanceView { written_off, ..BalanceView::of((name, partner), totals, site.settlements(partner)) }
}

pub(super) async fn balances(daemon: State) -> Json<Vec<BalanceView>> {
    let read = |site: &Site| {
        let partners = site.peers().map(|(id, _)| id).filter(|id| site.is_partner(*id));
        partners.map(|id| balance(site, id)).collect::<Vec<_>>()
    };
    let mut balances = daemon.engine.query(read).await;
    balances.sort_by(|one, other| one.partner.cmp(&other.partner));
    Json(balances)
}

async fn other_site(daemon: &Daemon, name: &str) -> Result<SiteId, Failure> {
    let name = name.to_owned();
    let found = daemon.engine.query(move |site| partner_named(site, &name)).await?;
    Some(found)
        .filter(|site| *site != daemon.net.id())
        .ok_or_else(|| Failure::invalid("that is this site; name a partner"))
}

pub(super) async fn state(
    daemon: State,
    caller: Who,
    Given(asked): Given<NewStatement>,
) -> Answer<BalanceView> {
    let (partner, notices) =
        (other_site(&daemon, &asked.partner).await?, daemon.dispatcher.notices.subscribe());
    let refused = |refusal: Refusal| {
        let reason = format!("{} has not signed the statement: {}", asked.partner, refusal.reason);
        Failure::refusal(asked.partner.clone(), Refusal { reason, ..refusal })
    };
    let (own, actor) = (daemon.0.clone(), caller.actor());
    let state = move |site: &mut Site| {
        let (question, id) = site.execute(now(), command::StateBalance { partner, paid: asked.paid })?;
        let detail = format!("{}: {} paid", id.short(), Credits(asked.paid.into()));
        own.audit.note(actor.did("ledger.statement", site.name_of(partner), detail));
        Ok(question)
    };
    let question = daemon.engine.call(state).await.map_err(refused)?;
    let silent = "it did not answer in time, and may still sign; look at `intertie ledger balance` before you try again";
    let answer = answers(notices, &[(partner, question)], ENDORSED_WITHIN).await.pop().flatten();
    answer.unwrap_or_else(|| Err(Refusal::later(RuleName::SiteSilent, silent, None))).map_err(refused)?;
    Ok(Json(daemon.engine.query(move |site| balance(site, partner)).await))
}

pub(super) async fn write_off(
    daemon: State,
    caller: Who,
    Given(asked): Given<NewWriteOff>,
) -> Answer<BalanceView> {
    let partner = other_site(&daemon, &asked.partner).await?;
    let write_off = move |site: &mut Site| {
        let done = site.execute(now(), command::WriteOffPartner(partner));
        done.map_err(|refusal| Failure::refusal(site.name_of(site.id()), refusal))?;
        Ok(Json(balance(site, partner)))
    };
    let words = |one: &BalanceView| {
        let count = one.written_off.as_ref().map_or(0, |written_off| written_off.contracts);
        (one.partner.clone(), format!("{count} contracts; {}", one.in_words()))
    };
    audit::change(&daemon, (&caller, "ledger.write-off"), words, write_off).await
}

pub(super) async fn compare(daemon: State, Path(name): Path<String>) -> Answer<ComparisonView> {
    let away = |error| {
        Failure::unanswered(format!("{name} did not give its ledger ({error}); see `intertie peers`"))
    };
    let found = daemon.compare(other_site(&daemon, &name).await?).await.map_err(away)?;
    let named = found
        .named
        .iter()
        .map(|(id, problem)| Discrepancy { contract: id.to_string(), problem: (*problem).into() });
    Ok(Json(ComparisonView {
        partner: name,
        agree: found.differing == 0 && !found.archives_differ,
        archives_differ: found.archives_differ,
        same: found.same,
        in_flight: found.in_flight,
        differing: found.differing,
        differences: named.collect(),
    }))
}

/// The papers come first, so every contract that a statement counts is settled by the time that it is read.
async fn write_ledger(daemon: &Daemon, to: &mpsc::Sender<anyhow::Result<String>>) -> anyhow::Result<()> {
    // What is archived meanwhile would be in neither part, and the export would not verify.
    let _no_archiving = daemon.archiving.read().await;
    let begin = |site: &Site| (site.all_papers(), site.all_archived().copied().collect::<Vec<_>>());
    let ((certificates, papers), archived) = daemon.engine.query(begin).await;
    let (mut writer, mut after) = (Writer::default(), Some(Vec::new()));
    to.send(Ok(writer.head(daemon.net.id(), &certificates, &papers, &archived))).await?;
    while let Some(cursor) = after {
        let store = daemon.store.clone();
        let read = move |site: &Site| {
            let rows: Vec<_> = store.page(Entry::KIND, &cursor).take(PAGE).collect();
            let is_kept = |(_, record): &&(_, Record)| !matches!(record, Record::Entry(entry) if site.is_archived(&entry.contract));
            let evidence = |(_, record): &(_, Record)| site.evidence(intertie_protocol::Hash(record.key().1));
            (
                rows.iter().filter(is_kept).map(evidence).collect::<Option<Vec<_>>>(),
                rows.last().map(|(cursor, _)| cursor.clone()),
            )
        };
        let page;
        (page, after) = daemon.engine.query(read).await;
        let page =
            page.ok_or_else(|| anyhow::anyhow!("a document of a contract is missing from the store"))?;
        let text = tokio::task::block_in_place(|| {
            page.iter().map(|one| writer.contract(one)).collect::<Result<_, _>>()
        });
        to.send(Ok(text?)).await?;
    }
    let content = writer.content();
    Ok(to.send(Ok(writer.seal(&daemon.engine.query(move |site| site.seal(now(), content)).await))).await?)
}

pub(super) async fn export(daemon: State) -> Raw<JsonFile> {
    let (to, mut pieces) = mpsc::channel(2);
    tokio::spawn(async move {
        if let Err(error) = write_ledger(&daemon, &to).await {
            tracing::warn!("an export of the ledger was cut short: {error:#}");
            to.send(Err(error)).await.ok();
        }
    });
    Raw::new(Body::from_stream(futures::stream::poll_fn(move |cx| pieces.poll_recv(cx))))
}
