//! What has run, from the receipts: in sums, and job by job.

use std::collections::BTreeMap;

use axum::Json;
use intertie_api_types::ledger::{JobRecord, UsageView};
use intertie_api_types::site::Page;
use intertie_core::{Entry, Record, Site, StoreReader, direction};
use intertie_host::clock::now;
use intertie_protocol::{Contract, Receipt, SiteId, Span, Time, Totals, VoId};
use intertie_store::Store;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;

use super::access::Who;
use super::naming::{partner_named, vo_label, vo_named};
use super::{Answer, Failure, Paging, Params, State, contracts, page};
use crate::daemon::Daemon;
use crate::daemon::past::{Past, each_archived};
use crate::export::exit_code;
use crate::tokens::Right;

const ARCHIVED_PAGE: usize = 200;
/// The cursor of the first page after the archived contracts.
const IN_STORE: &str = "store";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Selection {
    partner: Option<String>,
    vo: Option<String>,
    /// Of a job's end: `2026-12-01`, `2026-12-01T08:00+01:00`, or `30d` for 30 days ago.
    since: Option<String>,
    until: Option<String>,
    /// Only for sums: `day`, `week`, `month` or `year`.
    per: Option<String>,
    /// Only for jobs: the `next` of the page before.
    after: Option<String>,
}

/// Without an offset it is UTC, and a duration is that long ago.
pub(super) fn instant(typed: &str) -> Result<Time, Failure> {
    let day = |rest| format!("{}{rest}", typed.trim()).parse::<jiff::civil::DateTime>();
    let civil =
        |_| day("").or(day("-01")).or(day("-01-01")).and_then(|time| TimeZone::UTC.to_timestamp(time));
    let ago = || typed.parse::<Span>().ok().filter(|_| typed.contains(char::is_alphabetic));
    let hint = "write 2026-12, 2026-12-01, 2026-12-01T08:00Z, or 30d for 30 days ago";
    let time = typed.trim().parse::<Timestamp>().or_else(civil).ok().map(super::reservations::instant);
    time.or_else(|| Some(now() - ago()?))
        .ok_or_else(|| Failure::invalid(format!("{typed:?} is no time: {hint}")))
}

#[derive(Clone, Copy)]
struct Filter {
    me: SiteId,
    window: (Time, Time),
    partner: Option<SiteId>,
    vo: Option<VoId>,
}

impl Filter {
    async fn of(daemon: &Daemon, asked: Selection) -> Result<Self, Failure> {
        let [since, until] =
            [&asked.since, &asked.until].map(|typed| typed.as_deref().map(instant).transpose());
        let window = (since?.unwrap_or_default(), until?.unwrap_or(Time::NEVER));
        let look_up = move |site: &Site| {
            let partner = asked.partner.map(|name| partner_named(site, &name)).transpose()?;
            let vo = asked.vo.map(|name| Ok(vo_named(site, &name.parse().map_err(Failure::invalid)?)?.vo()));
            Ok(Self { me: site.id(), window, partner, vo: vo.transpose()? })
        };
        daemon.engine.query(look_up).await
    }

    /// The receipt, if the contract has run and is selected.
    fn pass<'a>(&self, contract: &'a Contract) -> Option<&'a Receipt> {
        contract.receipt.as_deref().filter(|Receipt { outcome, .. }| {
            outcome.started.is_some()
                && (self.window.0..self.window.1).contains(&outcome.ended)
                && self.partner.is_none_or(|only| only == contract.other(self.me))
                && self.vo.is_none_or(|only| only == contract.proposal.vo)
        })
    }
}

/// Hands over each archived contract that the store lacks. It fails if some are missing that may have ended `since`.
pub(super) async fn archived<T: Send + 'static>(
    daemon: &Daemon,
    since: Time,
    mut sum: T,
    add: impl Fn(&mut T, &Contract) + Send + 'static,
) -> Result<T, Failure> {
    let (folder, all) =
        (daemon.folder.archive(), |site: &Site| site.all_archived().copied().collect::<Vec<_>>());
    let all = daemon.engine.query(all).await;
    let read = move |store: &Store| {
        each_archived((&folder, store, &all), since, |contract| add(&mut sum, contract)).map(|()| sum)
    };
    daemon
        .scan(read)
        .await
        .map_err(Failure::failed)?
        .map_err(|error| Failure::refused(format!("{error:#}"), vec![]))
}

pub(super) async fn sums(daemon: State, Params(asked): Params<Selection>) -> Answer<Vec<UsageView>> {
    let pattern = match asked.per.as_deref().map(str::to_ascii_lowercase).as_deref() {
        _ if asked.after.is_some() => return Err(Failure::invalid("sums have no pages; leave out `after`")),
        None => None,
        Some("day") => Some("%F"),
        Some("week") => Some("%G-W%V"),
        Some("month") => Some("%Y-%m"),
        Some("year") => Some("%Y"),
        Some(other) => {
            return Err(Failure::invalid(format!("{other:?} is no period: write day, week, month or year")));
        }
    };
    let filter = Filter::of(&daemon, asked).await?;
    let add = move |rows: &mut BTreeMap<_, Totals>, contract: &Contract| {
        if let Some(receipt) = filter.pass(contract) {
            let ended = Timestamp::from_millisecond(receipt.outcome.ended.0 as i64).unwrap_or(Timestamp::MAX);
            let (period, me) = (pattern.map(|pattern| ended.strftime(pattern).to_string()), filter.me);
            let key = (period, contract.other(me), contract.proposal.vo, direction(contract, me));
            let row = rows.entry(key).or_default();
            *row = row.plus(Totals::of(contract));
        }
    };
    let _no_archiving = daemon.archiving.read().await;
    let mut rows = archived(&daemon, filter.window.0, BTreeMap::new(), add).await?;
    let sum = move |store: &Store| {
        store.contracts_after(None).for_each(|contract| add(&mut rows, &contract));
        rows
    };
    let rows = daemon.scan(sum).await.map_err(Failure::failed)?;
    let name = move |site: &Site| {
        let view = |((period, partner, vo, direction), totals): ((_, _, _, &str), Totals)| UsageView {
            period,
            partner: site.name_of(partner),
            vo: vo_label(site, vo),
            direction: direction.into(),
            totals: totals.into(),
        };
        rows.into_iter().map(view).collect::<Vec<_>>()
    };
    let mut rows = daemon.engine.query(name).await;
    rows.sort_by_cached_key(|row| (row.period.clone(), row.partner.clone(), row.vo.clone()));
    Ok(Json(rows))
}

fn record(site: &Site, contract: &Contract, Receipt { outcome, cost, .. }: &Receipt) -> Option<JobRecord> {
    let (proposal, me) = (&contract.proposal, site.id());
    let (total, job) = (proposal.shape.total(), (proposal.path[0] == me).then(|| site.job(proposal.job)));
    Some(JobRecord {
        contract: contract.id().to_string(),
        kind: if proposal.is_reservation() { "reservation" } else { "job" }.into(),
        job: proposal.job.to_string(),
        name: job.flatten().and_then(|job| job.request.name),
        user: proposal.user.clone(),
        home: site.name_of(proposal.path[0]),
        site: site.name_of(proposal.host()),
        ran_here: proposal.host() == me,
        partner: site.name_of(contract.other(me)),
        direction: direction(contract, me).into(),
        vo: vo_label(site, proposal.vo),
        group: proposal.group.clone(),
        pool: proposal.pool.to_string(),
        nodes: proposal.shape.nodes,
        cpus: total.cpus,
        memory_bytes: total.memory,
        gpus: total.gpus,
        started: outcome.started?.to_string(),
        ended: outcome.ended.to_string(),
        held_ms: proposal.held(outcome).0,
        cpu_ms: outcome.cpu_time.0,
        peak_memory_bytes: outcome.peak_memory,
        ending: outcome.ending.name().into(),
        exit_code: exit_code(outcome.ending),
        cost: *cost,
    })
}

pub(super) async fn jobs(
    daemon: State,
    caller: Who,
    Params(mut asked): Params<Selection>,
) -> Answer<Page<JobRecord>> {
    caller.may(Right::Read)?;
    if asked.per.is_some() {
        return Err(Failure::invalid("only sums have periods; leave out `per`"));
    }
    let after = asked.after.take().unwrap_or_default();
    let filter = Filter::of(&daemon, asked).await?;
    let view = move |site: &Site, stored| match (contracts::may_see(&caller, site.id(), &stored), stored) {
        (true, Record::Entry(Entry { contract, .. })) => record(site, &contract, filter.pass(&contract)?),
        _ => None,
    };
    // Archived contracts come first. A cursor among them is two numbers, and one in the store is hexadecimal digits.
    if after.is_empty() {
        archived(&daemon, filter.window.0, (), |(), _| ()).await?;
    }
    let from = match after.split_once('-').map(|(file, offset)| (file.parse(), offset.parse())) {
        Some((Ok(file), Ok(offset))) => (file, offset),
        _ if after.is_empty() && daemon.folder.archive().exists() => (0, 0),
        _ => {
            let after = Some(after).filter(|after| after != IN_STORE);
            return page(&daemon, Entry::KIND, Paging { after, ..Paging::default() }, view).await;
        }
    };
    let folder = daemon.folder.archive();
    let read = move |store: &Store| {
        let mut rows = Vec::new();
        let next = Past::open(&folder)?.read(from, ARCHIVED_PAGE, |contract| rows.push(contract))?;
        rows.retain(|contract| store.entry(contract.id()).is_none());
        anyhow::Ok((rows, next))
    };
    let (rows, next) = daemon.scan(read).await.map_err(Failure::failed)?.map_err(Failure::failed)?;
    let views = move |site: &Site| {
        rows.into_iter().filter_map(|contract| view(site, Record::Entry(Entry::new(contract)))).collect()
    };
    let next = next.map_or(IN_STORE.into(), |(file, offset)| format!("{file}-{offset}"));
    Ok(Json(Page { items: daemon.engine.query(views).await, next: Some(next), partial: false }))
}
