//! Contracts that are not yet settled, in either role, and the deadlines that both sites derive from them.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Blob, Contract, Hash, Offer, Progress, Proposal, SiteId, Span, Time};

use super::prospects::Lead;
use super::table::Table;
use super::timers::{Timer, back_off};
use super::{Entry, Site};

/// How long a provider keeps files that home has not collected.
pub(super) const RETENTION: Span = Span::days(7);
/// Bytes a second at which inputs must arrive for a contract not to lapse.
const SLOWEST_TRANSFER: u64 = 1 << 20;
/// Covers the grace between asking a job to end and killing it, and the time to report.
const END_MARGIN: Span = Span::minutes(2);

/// How long a contract waits for its permit, apart from clock skew.
pub(super) fn time_for_permit(inputs: Option<Blob>) -> Span {
    Span::seconds(30 + inputs.map_or(0, |inputs| inputs.size / SLOWEST_TRANSFER))
}

/// How far the clocks at the two ends of a chain may differ, when its first agreement allows `skew`.
pub(super) fn skew_over(hops: usize, skew: Span) -> Span {
    if hops == 1 { skew } else { Offer::DEFAULT_SKEW * hops as u64 }
}

/// An entry with what is known of it since start-up.
pub(super) struct Live {
    pub(super) entry: Entry,
    /// At the provider what it would report, at the consumer what it last heard.
    pub(super) progress: Option<Progress>,
    /// The provider says that it has no record.
    pub(super) denied: bool,
    /// At the provider: when the backend was told to stop a job that is overdue.
    pub(super) overdue_since: Option<Time>,
    /// At the provider: whether it was told to stop one whose notice is over.
    pub(super) preempting: bool,
    /// At the provider: whether the batch system has yet to confirm its reservation.
    pub(super) reserving: bool,
    /// At the provider: why an appointment that has lost its place is about to be ended.
    pub(super) doomed: Option<String>,
    /// At home: where the job goes if it is withdrawn in time.
    pub(super) bound_for: Option<Lead>,
    /// At the provider of a doubted contract: whether the backend is being asked what became of it.
    pub(super) is_followed: bool,
    /// At home: when its results were last found to lack room, and the figures.
    pub(super) stalled: Option<(Time, String)>,
    pub(super) tries: u32,
    /// When to say the last thing again.
    pub(super) repeat_at: Time,
}

impl Live {
    fn new(entry: Entry) -> Self {
        let progress = entry.contract.receipt.clone().map(Progress::Ended);
        Self {
            entry,
            progress,
            denied: false,
            overdue_since: None,
            preempting: false,
            reserving: false,
            doomed: None,
            bound_for: None,
            is_followed: false,
            stalled: None,
            tries: 0,
            repeat_at: Time::NEVER,
        }
    }

    /// Neither running nor over.
    pub(super) fn is_open(&self) -> bool {
        !matches!(self.progress, Some(Progress::Running(_) | Progress::Noticed(..) | Progress::Ended(_)))
    }

    /// When the backend is to be told that a notice is over.
    pub(super) fn preempt_at(&self) -> Time {
        self.entry
            .reclaim_at
            .filter(|_| !self.preempting && self.entry.contract.receipt.is_none())
            .unwrap_or(Time::NEVER)
    }

    pub(super) fn planned_start(&self) -> Option<Time> {
        if let Some(Progress::Queued(start)) = self.progress { Some(start) } else { None }
    }

    pub(super) fn expect_answer(&mut self, now: Time) {
        self.tries += 1;
        self.repeat_at = now + back_off(self.tries);
    }

    pub(super) fn answered(&mut self) {
        (self.tries, self.repeat_at) = (0, Time::NEVER);
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    live: Table<Hash, Live>,
    pub(super) edits: u64,
    /// By agreement: contracts that are granted here and neither launched nor over.
    pub(super) unstarted: BTreeMap<Hash, u32>,
    /// Running guests that may be given notice, by their start.
    pub(super) preemptible: BTreeSet<(Time, Hash)>,
    /// By consumer: receipts that it has not countersigned.
    pub(super) unsettled: BTreeMap<SiteId, u32>,
    /// The contracts for reservations, each after its tenancy at the host.
    reserved: BTreeSet<(Hash, Hash)>,
}

impl Ledger {
    pub(super) fn get(&self, id: Hash) -> Option<&Live> {
        self.live.get(&id)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Live> {
        self.live.values()
    }

    pub(super) fn entry(&self, id: Hash) -> &Entry {
        &self.live[&id].entry
    }

    /// A contract that `consumer` has for the reservation.
    pub(super) fn reservation(&self, tenancy: Hash, consumer: SiteId) -> Option<&Contract> {
        let all = self.reserved.range((tenancy, Hash([0; 32]))..=(tenancy, Hash([u8::MAX; 32])));
        all.map(|(_, id)| &self.entry(*id).contract).find(|contract| contract.consumer() == consumer)
    }

    fn index(&mut self, contract: &Contract) {
        self.reserved
            .extend(contract.proposal.is_reservation().then(|| (contract.last().tenancy(), contract.id())));
    }

    pub(super) fn insert(&mut self, entry: Entry) {
        self.edits += 1;
        self.index(&entry.contract);
        self.live.insert(entry.contract.id(), Live::new(entry));
    }

    pub(super) fn edit(&mut self, id: Hash) -> &mut Entry {
        self.edits += 1;
        &mut self.live.edit(id).entry
    }

    pub(super) fn annotate(&mut self, id: Hash) -> &mut Live {
        self.live.annotate(id)
    }

    pub(super) fn flush(&mut self, mut write: impl FnMut(&Entry)) {
        self.live.flush(
            |live| live.entry.is_live(),
            |Live { entry, .. }| {
                if !entry.is_live() {
                    self.reserved.remove(&(entry.contract.last().tenancy(), entry.contract.id()));
                }
                write(entry)
            },
        );
    }
}

impl Site {
    pub(super) fn restore_entry(&mut self, entry: Entry) {
        let (id, consumer, provider) =
            (entry.contract.id(), entry.contract.consumer(), entry.contract.provider());
        self.ledger.index(&entry.contract);
        self.tallies.count_files(self.me, &entry);
        self.ledger.live.restore(id, Live::new(entry));
        if provider == self.me {
            self.restore_provided(id);
        }
        if consumer == self.me {
            self.restore_consumed(id);
        }
    }

    /// Says everything again on a new link.
    pub(super) fn resume_contracts(&mut self, site: SiteId) {
        let shared =
            |live: &&Live| [live.entry.contract.consumer(), live.entry.contract.provider()].contains(&site);
        for id in self.ledger.all().filter(shared).map(|live| live.entry.contract.id()).collect::<Vec<_>>() {
            let live = self.ledger.annotate(id);
            live.answered();
            live.repeat_at = self.now;
            let provided = live.entry.contract.provider() == self.me;
            self.timers.set(if provided { Timer::Provided(id) } else { Timer::Consumed(id) }, self.now);
        }
    }

    /// When, by this site's clock, a job under the contract is surely over by the other's. A site that has just
    /// started gives the news a moment to arrive.
    pub(super) fn surely_over(&self, proposal: &Proposal) -> Time {
        (proposal.end_by() + self.skew_of(proposal) * 2).max(self.opened) + END_MARGIN
    }

    pub(super) fn skew_of(&self, proposal: &Proposal) -> Span {
        skew_over(proposal.hops(), self.offer_of(proposal).map_or(Offer::DEFAULT_SKEW, |offer| offer.skew))
    }

    /// When the files of a contract with a receipt are given up. Those of a site's own job never are, however long its
    /// daemon was down.
    pub(super) fn retained_until(&self, id: Hash) -> Option<Time> {
        let contract = &self.ledger.entry(id).contract;
        let ended = contract.receipt.as_ref()?.outcome.ended.min(contract.proposal.end_by() + END_MARGIN);
        let until = ended + contract.proposal.work?.retention;
        Some(if contract.provider() == contract.consumer() { Time::NEVER } else { until })
    }
}
