//! Settlement: usage, balances, statements, and the ledger as a whole.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use intertie_protocol::{Refusal, SiteId, Span, Time, Totals};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Deserialize;
use tokio::sync::mpsc;

use super::ledger_types::{BalanceView, ComparisonView, Discrepancy, NewStatement, UsageView};
use super::naming::{partner_named, vo_label, vo_named};
use super::{Answer, Failure, Given, PAGE, Params, State};
use crate::daemon::{Daemon, answers, now};
use crate::export::ledger::Writer;
use crate::site::{Entry, Record, Site};

const ENDORSED_WITHIN: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Selection {
    partner: Option<String>,
    vo: Option<String>,
    since: Option<String>,
    until: Option<String>,
    per: Option<String>,
}

/// Without an offset it is UTC, and a duration is that long ago.
pub(super) fn instant(typed: &str) -> Result<Time, Failure> {
    let day = |rest| format!("{}{rest}", typed.trim()).parse::<jiff::civil::DateTime>();
    let civil =
        |_| day("").or(day("-01")).or(day("-01-01")).and_then(|time| TimeZone::UTC.to_timestamp(time));
    match typed.trim().parse::<Timestamp>().or_else(civil) {
        Ok(time) => Ok(Time(time.as_millisecond().max(0) as u64)),
        Err(_) => typed.parse().ok().filter(|_| typed.contains(char::is_alphabetic)).map(|ago: Span| now() - ago).ok_or_else(|| {
            Failure::invalid(format!(
                "{typed:?} is no time: write 2026-12, 2026-12-01, 2026-12-01T08:00Z, or 30d for 30 days ago"
            ))
        }),
    }
}

pub(super) async fn usage(daemon: State, Params(asked): Params<Selection>) -> Answer<Vec<UsageView>> {
    let [since, until] = [&asked.since, &asked.until].map(|typed| typed.as_deref().map(instant).transpose());
    let window = since?.unwrap_or_default()..until?.unwrap_or(Time::NEVER);
    let pattern = match asked.per.as_deref().map(str::to_ascii_lowercase).as_deref() {
        None => None,
        Some("day") => Some("%F"),
        Some("week") => Some("%G-W%V"),
        Some("month") => Some("%Y-%m"),
        Some("year") => Some("%Y"),
        Some(other) => {
            return Err(Failure::invalid(format!("{other:?} is no period: write day, week, month or year")));
        }
    };
    let look_up = move |site: &mut Site| {
        let partner = asked.partner.map(|name| partner_named(site, &name)).transpose()?;
        let vo = asked.vo.map(|name| Ok(vo_named(site, &name.parse().map_err(Failure::invalid)?)?.vo()));
        Ok((partner, vo.transpose()?))
    };
    let ((only_partner, only_vo), me) = (daemon.engine.call(look_up).await?, daemon.net.id());
    let sum = move |store: &crate::store::Store| {
        let mut rows = BTreeMap::<_, Totals>::new();
        for contract in store.contracts_after(None) {
            let (partner, direction) = match (contract.consumer(), contract.provider()) {
                (consumer, _) if consumer != me => (consumer, "lent"),
                (_, provider) => (provider, if provider == me { "home" } else { "borrowed" }),
            };
            let ran =
                contract.receipt.iter().map(|receipt| &receipt.outcome).find(|end| end.started.is_some());
            let vo = contract.proposal.vo;
            if let Some(ended) = ran.map(|outcome| outcome.ended).filter(|ended| window.contains(ended))
                && only_partner.is_none_or(|only| only == partner)
                && only_vo.is_none_or(|only| only == vo)
            {
                let ended = Timestamp::from_millisecond(ended.0 as i64).unwrap_or(Timestamp::MAX);
                let period = pattern.map(|pattern| ended.strftime(pattern).to_string());
                let row = rows.entry((period, partner, vo, direction)).or_default();
                *row = row.plus(Totals::of(&contract));
            }
        }
        rows
    };
    let rows = daemon.scan(sum).await.map_err(Failure::failed)?;
    let name = move |site: &mut Site| {
        let view = |((period, partner, vo, direction), totals): ((_, _, _, &str), Totals)| UsageView {
            period,
            partner: site.name_of(partner),
            vo: vo_label(site, vo),
            direction: direction.into(),
            totals: totals.into(),
        };
        rows.into_iter().map(view).collect::<Vec<_>>()
    };
    let mut rows = daemon.engine.call(name).await;
    rows.sort_by_cached_key(|row| (row.period.clone(), row.partner.clone(), row.vo.clone()));
    Ok(Json(rows))
}

fn balance(site: &Site, partner: SiteId) -> BalanceView {
    let account = site.account(partner);
    BalanceView::of(
        (site.name_of(partner), partner),
        (account.lent, account.borrowed),
        site.settlements(partner),
    )
}

pub(super) async fn balances(daemon: State) -> Json<Vec<BalanceView>> {
    let read = |site: &mut Site| {
        let partners = site.peers().map(|(id, _)| id).filter(|id| site.is_partner(*id));
        partners.map(|id| balance(site, id)).collect::<Vec<_>>()
    };
    let mut balances = daemon.engine.call(read).await;
    balances.sort_by(|one, other| one.partner.cmp(&other.partner));
    Json(balances)
}

async fn other_site(daemon: &Daemon, name: &str) -> Result<SiteId, Failure> {
    let name = name.to_owned();
    let found = daemon.engine.call(move |site| partner_named(site, &name)).await?;
    Some(found)
        .filter(|site| *site != daemon.net.id())
        .ok_or_else(|| Failure::invalid("that is this site; name a partner"))
}

pub(super) async fn state(daemon: State, Given(asked): Given<NewStatement>) -> Answer<BalanceView> {
    let (partner, notices) =
        (other_site(&daemon, &asked.partner).await?, daemon.dispatcher.notices.subscribe());
    let refused = |refusal: Refusal| {
        let reason = format!("{} has not signed the statement: {}", asked.partner, refusal.reason);
        Failure::refusal(asked.partner.clone(), Refusal { reason, ..refusal })
    };
    let stated = daemon.engine.call(move |site| site.state_balance(now(), partner, asked.paid)).await;
    let (question, _) = stated.map_err(refused)?;
    let silent = "it did not answer in time, and may still sign; look at `intertie ledger balance` before you try again";
    let answer = answers(notices, &[(partner, question)], ENDORSED_WITHIN).await.pop().flatten();
    answer.unwrap_or_else(|| Err(Refusal::later("site.silent", silent, None))).map_err(refused)?;
    Ok(Json(daemon.engine.call(move |site| balance(site, partner)).await))
}

pub(super) async fn compare(daemon: State, Path(name): Path<String>) -> Answer<ComparisonView> {
    let away =
        |error| Failure::failed(format!("{name} did not give its ledger ({error}); see `intertie peers`"));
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
    let begin = |site: &mut Site| (site.all_papers(), site.all_archived().copied().collect::<Vec<_>>());
    let ((certificates, papers), archived) = daemon.engine.call(begin).await;
    let (mut writer, mut after) = (Writer::default(), Some(Vec::new()));
    to.send(Ok(writer.head(daemon.net.id(), &certificates, &papers, &archived))).await?;
    while let Some(cursor) = after {
        let store = daemon.store.clone();
        let read = move |site: &mut Site| {
            let rows: Vec<_> = store.page(Entry::KIND, &cursor).take(PAGE).collect();
            let is_kept = |(_, record): &&(_, Record)| !matches!(record, Record::Entry(entry) if site.is_archived(&entry.contract));
            let evidence = |(_, record): &(_, Record)| site.evidence(intertie_protocol::Hash(record.key().1));
            (
                rows.iter().filter(is_kept).map(evidence).collect::<Option<Vec<_>>>(),
                rows.last().map(|(cursor, _)| cursor.clone()),
            )
        };
        let page;
        (page, after) = daemon.engine.call(read).await;
        let page =
            page.ok_or_else(|| anyhow::anyhow!("a document of a contract is missing from the store"))?;
        let text = tokio::task::block_in_place(|| {
            page.iter().map(|one| writer.contract(one)).collect::<Result<_, _>>()
        });
        to.send(Ok(text?)).await?;
    }
    let content = writer.content();
    Ok(to.send(Ok(writer.seal(&daemon.engine.call(move |site| site.seal(now(), content)).await))).await?)
}

pub(super) async fn export(daemon: State) -> impl IntoResponse {
    let (to, mut pieces) = mpsc::channel(2);
    tokio::spawn(async move {
        if let Err(error) = write_ledger(&daemon, &to).await {
            tracing::warn!("an export of the ledger was cut short: {error:#}");
            to.send(Err(error)).await.ok();
        }
    });
    (
        [(CONTENT_TYPE, "application/json")],
        Body::from_stream(futures::stream::poll_fn(move |cx| pieces.poll_recv(cx))),
    )
}
