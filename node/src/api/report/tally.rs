//! Sums of contracts over one month.

use std::collections::BTreeMap;
use std::ops::Range;

use intertie_api_types::report::{DayView, ExchangeView, HoursView};
use intertie_protocol::{Amount, Contract, Proposal, SiteId, Span, Time, VoId};

use super::month::Month;

/// Sums are kept in milliseconds, so that their order does not change them.
fn hours(milliseconds: i128) -> f64 {
    milliseconds.max(0) as f64 / 3.6e6
}

fn overlap(one: &Range<Time>, other: &Range<Time>) -> Span {
    one.end.min(other.end) - one.start.max(other.start)
}

fn times(count: u64, span: Span) -> i128 {
    i128::from(count) * i128::from(span.0)
}

#[derive(Clone, Copy, Default)]
struct Held {
    cpu_ms: i128,
    gpu_ms: i128,
}

impl From<Held> for HoursView {
    fn from(held: Held) -> Self {
        Self { cpu_hours: hours(held.cpu_ms), gpu_hours: hours(held.gpu_ms) }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Exchange {
    lent: Held,
    borrowed: Held,
}

impl Exchange {
    fn add(&mut self, is_lent: bool, amount: Amount, span: Span) {
        let held = if is_lent { &mut self.lent } else { &mut self.borrowed };
        held.cpu_ms += times(amount.cpus, span);
        held.gpu_ms += times(amount.gpus, span);
    }
}

/// Names the rows, and puts those with the most CPU-hours first.
pub(super) fn ranked<K: Copy>(all: &BTreeMap<K, Exchange>, name: impl Fn(K) -> String) -> Vec<ExchangeView> {
    let mut rows: Vec<_> = all.iter().map(|(id, one)| (name(*id), one)).collect();
    rows.sort_by_cached_key(|(name, one)| (-one.lent.cpu_ms - one.borrowed.cpu_ms, name.clone()));
    let view = |(name, one): (_, &Exchange)| ExchangeView {
        name,
        lent: one.lent.into(),
        borrowed: one.borrowed.into(),
    };
    rows.into_iter().map(view).collect()
}

/// The CPU-milliseconds of the site's own nodes on one day.
#[derive(Clone, Copy, Default)]
struct Use {
    home: i128,
    guests: i128,
}

pub(super) struct Tally {
    me: SiteId,
    pub(super) month: Month,
    /// The month, as far as it has passed.
    pub(super) counted: Range<Time>,
    days: Vec<Use>,
    pub(super) partners: BTreeMap<SiteId, Exchange>,
    pub(super) vos: BTreeMap<VoId, Exchange>,
    /// What the settled contracts that ended after the month have added to each partner's debt.
    pub(super) charged_since: BTreeMap<SiteId, i128>,
}

impl Tally {
    pub(super) fn new(me: SiteId, month: Month, now: Time) -> Self {
        let (counted, days) =
            (month.time.start..month.time.end.min(now), vec![Use::default(); month.days.len()]);
        let (partners, vos, charged_since) = Default::default();
        Self { me, month, counted, days, partners, vos, charged_since }
    }

    /// Counts a contract by its receipt, or as running from `running_since` on while it has none.
    pub(super) fn add(&mut self, contract: &Contract, running_since: Option<Time>) {
        let proposal = &contract.proposal;
        let (started, span) = match &contract.receipt {
            Some(receipt) => (receipt.outcome.started, proposal.held(&receipt.outcome)),
            None => (running_since, proposal.duration),
        };
        if let Some(started) = started {
            let held = started..(started + span).min(self.counted.end);
            self.add_use(proposal, &held);
            self.add_exchange(contract, overlap(&held, &self.counted));
        }
        self.add_charge(contract);
    }

    fn add_use(&mut self, proposal: &Proposal, held: &Range<Time>) {
        if proposal.host() != self.me || overlap(held, &self.counted) == Span::ZERO {
            return;
        }
        for ((_, day), used) in self.month.days.iter().zip(&mut self.days) {
            // What is in a reservation is billed nothing, since the reservation has been counted.
            let cpu_ms = times(proposal.billed().cpus, overlap(held, day));
            if proposal.path[0] == self.me {
                used.home += cpu_ms;
            } else {
                used.guests += cpu_ms;
            }
            // The exception is a part of this site's own reservation that it has sublet, and that so changes sides.
            if proposal.within().is_some() {
                used.home -= cpu_ms;
            }
        }
    }

    fn add_exchange(&mut self, contract: &Contract, span: Span) {
        let proposal = &contract.proposal;
        let (is_here, is_own) = (proposal.host() == self.me, proposal.path[0] == self.me);
        // A home job at home is both, and a job that only passes through is neither.
        if is_here != is_own && span > Span::ZERO && !proposal.is_prepaid() {
            self.partners.entry(contract.other(self.me)).or_default().add(is_here, proposal.billed(), span);
            self.vos.entry(proposal.vo).or_default().add(is_here, proposal.billed(), span);
        }
    }

    fn add_charge(&mut self, contract: &Contract) {
        if let Some(receipt) = &contract.receipt
            && contract.received.is_some()
            && receipt.outcome.ended >= self.month.time.end
        {
            let sign = if contract.provider() == self.me { 1 } else { -1 };
            *self.charged_since.entry(contract.other(self.me)).or_default() +=
                sign * i128::from(receipt.cost);
        }
    }

    pub(super) fn days(&self, cpus: u64) -> Vec<DayView> {
        let view = |((date, day), used): (&(jiff::civil::Date, _), &Use)| DayView {
            date: date.to_string(),
            available_cpu_hours: hours(times(cpus, overlap(day, &self.counted))),
            home_cpu_hours: hours(used.home),
            guest_cpu_hours: hours(used.guests),
        };
        self.month.days.iter().zip(&self.days).map(view).collect()
    }
}
