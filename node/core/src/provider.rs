//! The provider's side of a contract, for home jobs and guests alike: the grant, the launch and the receipt.

mod admission;
mod amendments;
mod appointments;
mod clusters;
mod deadlines;
mod doubted;
mod ending;
mod eviction;
mod fits;
mod granting;
mod launch;
mod passages;
mod quotes;
mod rebooking;
mod reservations;
mod stages;
mod verdicts;
mod wishes;
mod yielding;

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Contract, Message, Progress, Proposal, SiteId, Status, Time};

pub(crate) use self::admission::agreement_for;
pub(crate) use self::eviction::{is_guest, uncollected_bytes};
pub(crate) use self::fits::{fit_of_passage, holder_of};
pub(crate) use self::granting::refuse_proposal;
pub(crate) use self::passages::{check_passage, is_passage_booked};
use self::reservations::Reservations;
use crate::base::Base;
use crate::facts::Fact;
use crate::ids::{ContractId, OfferId};
use crate::interface::Question;
use crate::records::Entry;
use crate::timers::{Retry, Timer};

/// Where a contract stands at its provider.
#[derive(Clone, Debug, PartialEq)]
enum Provided {
    /// The grant is signed, and the next step follows at once.
    Granted,
    /// The batch system has yet to confirm its reservation for a firm start.
    Reserving,
    /// The inputs are being fetched.
    Staging,
    AwaitingPermit,
    /// The contract has its permit, and waits for its nodes or for its time.
    Queued,
    /// The backend has the job, and from now on only the backend can say how it ended.
    Launched(Launched),
    /// The contract is for a reservation that has been in use since this time.
    Open(Time),
    /// This site passes the job on. This is what it has last heard from the next site.
    Forwarded(Option<Progress>),
    /// The contract comes from a restored store or a partner's ledger, and the backend is not being asked about it.
    Doubted,
    /// The receipt is signed, and is repeated until it is countersigned.
    Ended {
        was_overdue: bool,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Launched {
    running_since: Option<Time>,
    /// When the backend was told to stop the job because its time is surely over.
    overdue_since: Option<Time>,
    /// Whether the backend has been told that the job's notice is over.
    is_preempted: bool,
}

impl Provided {
    /// The state that a stored contract begins in.
    fn of(Entry { contract, is_doubted, .. }: &Entry) -> Self {
        if contract.receipt.is_some() {
            Self::Ended { was_overdue: false }
        } else if !contract.onward.is_empty() {
            Self::Forwarded(None)
        } else if *is_doubted {
            Self::Doubted
        } else {
            Self::Granted
        }
    }

    /// Whether the contract is neither running nor over.
    fn is_yet_to_start(&self) -> bool {
        match self {
            Self::Granted
            | Self::Reserving
            | Self::Staging
            | Self::AwaitingPermit
            | Self::Queued
            | Self::Doubted => true,
            Self::Launched(job) => job.running_since.is_none(),
            Self::Forwarded(heard) => !matches!(heard, Some(Progress::Running(_) | Progress::Noticed(..))),
            Self::Open(_) | Self::Ended { .. } => false,
        }
    }
}

struct Provision {
    state: Provided,
    retry: Retry,
}

#[derive(Default)]
pub(crate) struct Provider {
    contracts: BTreeMap<ContractId, Provision>,
    /// For each agreement, how many contracts are granted and neither launched nor over.
    unstarted: BTreeMap<OfferId, u32>,
    /// The jobs that pass through this site and are counted in `unstarted`.
    unstarted_passages: BTreeSet<ContractId>,
    /// The running guests that may be given notice, by their start.
    preemptible: BTreeSet<(Time, ContractId)>,
    /// For each consumer, how many receipts it has not countersigned.
    unsettled: BTreeMap<SiteId, u32>,
    /// Partners' messages that are answered once the batch system has judged their job.
    awaiting_verdict: BTreeMap<Question, Vec<(SiteId, Message)>>,
    reservations: Reservations,
}

impl Provider {
    fn state(&self, id: ContractId) -> Option<&Provided> {
        self.contracts.get(&id).map(|one| &one.state)
    }

    fn edit(&mut self, id: ContractId) -> &mut Provision {
        self.contracts.get_mut(&id).expect("a contract that this site provides has a state")
    }

    /// Moves a contract on, and sets the deadline of its new state.
    fn set_state(&mut self, base: &mut Base, id: ContractId, state: Provided) {
        self.edit(id).state = state;
        self.watch(base, id);
    }

    fn follow(&mut self, base: &mut Base, entry: &Entry) {
        base.accounts.expose(&entry.contract);
        base.capacity.count_files(base.cx.me, entry);
        self.contracts
            .insert(entry.contract.id(), Provision { state: Provided::of(entry), retry: Retry::NEVER });
    }

    /// Stores a contract that this site has granted.
    pub(crate) fn enter(&mut self, base: &mut Base, entry: Entry) {
        self.follow(base, &entry);
        base.accounts.draw(&base.agreements, &entry.contract);
        base.contracts.insert(entry);
    }

    /// Forgets a contract that is settled and has left memory.
    pub(crate) fn forget(&mut self, id: ContractId) {
        self.contracts.remove(&id);
    }

    /// Counts a contract against its agreement's limit on contracts that have not started.
    fn count_in(&mut self, proposal: &Proposal) {
        if let Some(agreement) = proposal.agreement {
            *self.unstarted.entry(agreement).or_default() += 1;
        }
    }

    /// Undoes [`Self::count_in`] for a job that stops waiting for its start, or a reservation that stops waiting for its
    /// permit.
    fn count_out(&mut self, proposal: &Proposal) {
        if let Some(count) = proposal.agreement.and_then(|agreement| self.unstarted.get_mut(&agreement)) {
            *count -= 1;
        }
    }

    /// Since when the job has run, or the reservation has been in use.
    pub(crate) fn running_since(&self, id: ContractId) -> Option<Time> {
        match self.state(id)? {
            Provided::Launched(job) => job.running_since,
            Provided::Open(since) => Some(*since),
            _ => None,
        }
    }

    /// Whether the backend has the contract's job.
    pub(crate) fn is_launched(&self, id: ContractId) -> bool {
        matches!(self.state(id), Some(Provided::Launched(_)))
    }

    /// Whether this site had told the backend to stop the job because its time was over.
    pub(crate) fn was_overdue(&self, id: ContractId) -> bool {
        self.state(id) == Some(&Provided::Ended { was_overdue: true })
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.unstarted.values().chain(self.unsettled.values()).all(|count| *count == 0)
            && self.preemptible.is_empty()
            && self.reservations().next().is_none()
    }

    /// Tells the consumer where the contract stands, and keeps repeating a receipt until it is countersigned.
    fn report(&mut self, base: &mut Base, id: ContractId) {
        let entry = base.contracts.entry(id).clone();
        let consumer = entry.contract.consumer();
        if consumer == base.cx.me {
            if let Some(progress) = self.progress(base, &entry) {
                base.cx.note(Fact::ReportedAtHome(id, progress));
            }
            return;
        }
        self.send_status(base, entry);
        let retry = &mut self.edit(id).retry;
        if base.contracts.is_unended(id) || !base.cx.is_connected(consumer) {
            *retry = Retry::NEVER;
        } else {
            retry.again(base.cx.now);
            base.cx.timers.no_later_than(Timer::Provided(id), retry.at);
        }
    }

    /// Returns the progress to tell the consumer. A site in between knows only what it has heard since it started.
    fn progress(&self, base: &Base, entry: &Entry) -> Option<Progress> {
        let contract = &entry.contract;
        if let Some(receipt) = &contract.receipt {
            return Some(Progress::Ended(receipt.clone()));
        }
        Some(match self.state(contract.id())? {
            Provided::Forwarded(heard) => heard.clone()?,
            Provided::Reserving | Provided::Staging => Progress::Staging,
            Provided::AwaitingPermit => Progress::Ready,
            Provided::Launched(Launched { running_since: Some(since), .. }) | Provided::Open(since) => {
                entry.reclaim_at.map_or(Progress::Running(*since), |at| Progress::Noticed(*since, at))
            }
            Provided::Granted
            | Provided::Queued
            | Provided::Launched(_)
            | Provided::Doubted
            | Provided::Ended { .. } => Progress::Queued(match contract.proposal.appointment {
                Some(_) => contract.proposal.not_before,
                None => {
                    base.capacity.planner().planned_start(holder_of(base, contract)).unwrap_or(base.cx.now)
                }
            }),
        })
    }

    fn send_status(&self, base: &mut Base, entry: Entry) {
        let Some(progress) = self.progress(base, &entry).filter(|_| !base.restore.is_frozen(&entry)) else {
            return;
        };
        let consumer = entry.contract.consumer();
        let Contract { proposal, grant, onward, wholes, original, .. } = entry.contract;
        let certificates =
            proposal.onward.iter().flat_map(|site| base.peers.keys().certificates(*site)).cloned().collect();
        base.cx.send(
            consumer,
            Message::Status(Status { proposal, grant, progress, onward, wholes, original, certificates }),
        );
    }
}
