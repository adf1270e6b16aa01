//! The figures of one month: the use of the site's nodes, what was lent and borrowed, the waiting saved, and balances.

mod month;
mod tally;

use std::collections::BTreeSet;
use std::ops::Range;

use axum::Json;
use intertie_api_types::report::{ClosingBalance, ReportView, WaitingView};
use intertie_core::{Record, Saving, Site};
use intertie_host::clock::now;
use intertie_protocol::{Hash, Settlement, SiteId, Time};
use intertie_store::Store;
use schemars::JsonSchema;
use serde::Deserialize;

use self::month::Month;
use self::tally::{Tally, ranked};
use super::naming::vo_label;
use super::{Answer, Failure, Params, State, usage};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Period {
    /// `2026-12`, or `last`. Without it, the present month so far.
    month: Option<String>,
}

/// What is read from the state machine at one instant, before the long way through the archive and the store.
struct Snapshot {
    taken: Time,
    /// It has counted the contracts that were not settled, whose ids are in `open`.
    tally: Tally,
    open: BTreeSet<Hash>,
    /// What each partner owed, without the payments that were stated after the month.
    debts: Vec<(SiteId, i128)>,
}

fn paid_since(site: &Site, partner: SiteId, since: Time) -> i128 {
    let later = site.settlements(partner).iter().filter(|one| one.statement.issued >= since);
    let signed = |Settlement { statement, .. }: &Settlement| {
        i128::from(statement.paid) * if statement.partner == partner { 1 } else { -1 }
    };
    later.map(signed).sum()
}

fn snapshot(site: &Site, typed: &str) -> Result<Snapshot, Failure> {
    let taken = now();
    let month = Month::named(typed, &site.config().time_zone, taken)?;
    let partners = site.peers().map(|(id, _)| id).filter(|id| site.is_partner(*id));
    let debts = partners.map(|id| (id, site.balance(id) + paid_since(site, id, month.time.end))).collect();
    let (mut tally, mut open) = (Tally::new(site.id(), month, taken), BTreeSet::new());
    for entry in site.live_entries() {
        let running_since = if entry.contract.receipt.is_none() { site.start_of(entry).0 } else { None };
        tally.add(&entry.contract, running_since);
        open.insert(entry.contract.id());
    }
    Ok(Snapshot { taken, tally, open, debts })
}

fn waiting(store: &Store, month: &Range<Time>) -> Result<WaitingView, Failure> {
    let mut sum = WaitingView::default();
    for record in store.records_of(Saving::KIND) {
        if let Record::Saving(saving) = record.map_err(Failure::failed)?
            && month.contains(&saving.hour)
        {
            sum.jobs += saving.jobs;
            sum.saved_ms = sum.saved_ms.saturating_add(saving.saved.0);
            sum.unplanned += saving.unplanned;
            sum.impossible += saving.impossible;
        }
    }
    Ok(sum)
}

fn view(site: &Site, tally: &Tally, debts: &[(SiteId, i128)], waiting: WaitingView) -> ReportView {
    let cpus = site.config().pools.iter().map(|pool| pool.total().cpus).sum();
    let closing = |(partner, debt): &(SiteId, i128)| ClosingBalance {
        partner: site.name_of(*partner),
        partner_id: partner.to_string(),
        balance: debt - tally.charged_since.get(partner).unwrap_or(&0),
    };
    let mut balances: Vec<_> = debts.iter().map(closing).collect();
    balances.sort_by(|one, other| one.partner.cmp(&other.partner));
    ReportView {
        site: site.name_of(site.id()),
        month: tally.month.first.strftime("%Y-%m").to_string(),
        time_zone: site.config().time_zone.iana_name().unwrap_or("UTC").into(),
        from: tally.counted.start.to_string(),
        until: tally.counted.end.to_string(),
        is_over: tally.counted == tally.month.time,
        cpus,
        days: tally.days(cpus),
        partners: ranked(&tally.partners, |id| site.name_of(id)),
        vos: ranked(&tally.vos, |vo| vo_label(site, vo)),
        waiting,
        balances,
    }
}

pub(super) async fn show(daemon: State, Params(period): Params<Period>) -> Answer<ReportView> {
    let _no_archiving = daemon.archiving.read().await;
    let take = move |site: &Site| snapshot(site, &period.month.unwrap_or_default());
    let Snapshot { taken, tally, open, debts } = daemon.engine.query(take).await?;
    let add = |tally: &mut Tally, contract: &_| tally.add(contract, None);
    let mut tally = usage::archived(&daemon, tally.counted.start, tally, add).await?;
    let read = move |store: &Store| {
        for contract in store.contracts_after(None) {
            // A contract that is younger than the snapshot is in none of its balances.
            if contract.grant.issued <= taken && !open.contains(&contract.id()) {
                tally.add(&contract, None);
            }
        }
        waiting(store, &tally.month.time).map(|waiting| (tally, waiting))
    };
    let (tally, waiting) = daemon.scan(read).await.map_err(Failure::failed)??;
    Ok(Json(daemon.engine.query(move |site| view(site, &tally, &debts, waiting)).await))
}
