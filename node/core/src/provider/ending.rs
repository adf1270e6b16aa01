//! Signing how a contract has ended, and settling it.

use intertie_protocol::{Ending, Hash, Outcome, Proposal, Receipt, Received, Signed, Time, Wish};

use super::fits::holder_of;
use super::stages::RESERVATION_OVER;
use super::{Provided, Provider};
use crate::base::Base;
use crate::capacity::Freed;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::interface::Output;
use crate::records::Entry;
use crate::timers::Timer;

impl Provider {
    /// Ends a contract that was never launched. After a launch only the backend, which holds the claim, can say that the job
    /// did not start.
    pub(super) fn close_unstarted(&mut self, base: &mut Base, id: ContractId, cause: &str) {
        let Entry { contract, slot, is_doubted, .. } = base.contracts.entry(id);
        if *is_doubted {
            return;
        }
        assert!(slot.is_none(), "only the backend may say that a launch did not start");
        if contract.proposal.is_reservation() && contract.permit.is_some() {
            return self.wind_up(base, contract.proposal.tenancy(), Ending::NotStarted, cause);
        }
        self.count_out(&contract.proposal);
        self.close(base, id, Outcome::bare(Ending::NotStarted, base.cx.now, cause));
    }

    /// Frees what the contract has booked, and signs its receipt.
    pub(crate) fn close(&mut self, base: &mut Base, id: ContractId, outcome: Outcome) {
        if !base.contracts.is_unended(id) {
            // After a restore, the backend may have made the job's folder anew since the contract was settled.
            if base.look_up(id).is_some_and(|entry| entry.contract.received.is_some()) {
                base.cx.emit(Output::Purge(id));
            }
            return;
        }
        let entry = base.contracts.entry(id).clone();
        if entry.is_doubted {
            return self.close_doubted(base, id, outcome);
        }
        let (proposal, permit) = (&entry.contract.proposal, entry.contract.permit.as_ref().map(Signed::id));
        self.reservations.leave(proposal);
        if !proposal.is_reservation() {
            self.unbook(base, holder_of(base, &entry.contract), proposal);
        } else if permit.is_none() {
            self.on_reservation_lapsed(base, proposal);
        }
        base.cx.note(Fact::NodesFreed);
        if let Some(slot) = &entry.slot {
            self.preemptible.remove(&(slot.start, id));
            note_freed(base, proposal);
        }
        if matches!(self.state(id), Some(Provided::Reserving | Provided::Staging)) {
            base.cx.emit(Output::Abandon(id));
        }
        // The job was never launched, so the reservation that the batch system has made for it is deleted.
        if entry.slot.is_none() && !proposal.is_reservation() && self.needs_batch_reservation(base, proposal)
        {
            base.cx.emit(Output::Purge(id));
        }
        self.sign_receipt(base, id, permit, self.with_cause(&entry, outcome));
    }

    /// The outcome with what this site knows of why the job was ended.
    fn with_cause(&self, entry: &Entry, mut outcome: Outcome) -> Outcome {
        let around = entry.contract.proposal.within().and_then(|id| self.reservation(id));
        if outcome.ending == Ending::Cancelled && around.is_some_and(|one| !one.stage.is_confirmed()) {
            outcome.note = RESERVATION_OVER.into();
        }
        if outcome.ending == Ending::Cancelled && entry.wish != Wish::Cancel && entry.reclaim_at.is_some() {
            outcome.ending = Ending::Preempted;
        }
        let is_cause = |words: &&str| *words != Outcome::EVICTED || entry.wish != Wish::Cancel;
        // A batch system may preempt a guest by itself, and that is an eviction too.
        let is_by_batch_system = entry.contract.proposal.yields && entry.reclaim_at.is_none();
        let evicted = (is_by_batch_system && outcome.ending == Ending::Preempted).then_some(Outcome::EVICTED);
        if let Some(words) = entry.dismissal.as_deref().filter(is_cause).or(evicted)
            && matches!(
                outcome.ending,
                Ending::Cancelled | Ending::NotStarted | Ending::Lost | Ending::Preempted
            )
        {
            let adds_nothing = outcome.ending == Ending::NotStarted || outcome.note.is_empty();
            let note = if adds_nothing { words.into() } else { format!("{words}; {}", outcome.note) };
            outcome.note = Outcome::bare(outcome.ending, outcome.ended, &note).note;
        }
        outcome
    }

    pub(super) fn sign_receipt(
        &mut self,
        base: &mut Base,
        id: ContractId,
        permit: Option<Hash>,
        outcome: Outcome,
    ) {
        let cost = base.contracts.proposal(id).cost(&outcome);
        let receipt = base.cx.sign(Receipt { contract: id, permit, cost, outcome });
        self.keep_receipt(base, id, receipt);
        self.report(base, id);
        self.watch(base, id);
    }

    /// Stores a contract's first receipt.
    pub(super) fn keep_receipt(&mut self, base: &mut Base, id: ContractId, receipt: Signed<Receipt>) {
        let entry = base.contracts.edit(id);
        base.accounts.give_back(&base.agreements, &entry.contract, &receipt.outcome);
        (entry.task, entry.contract.receipt) = (None, Some(receipt));
        *self.unsettled.entry(entry.contract.consumer()).or_default() += 1;
        let state = &mut self.edit(id).state;
        let was_overdue = matches!(state, Provided::Launched(job) if job.overdue_since.is_some());
        *state = Provided::Ended { was_overdue };
    }

    /// Takes a partner's countersignature that has been checked.
    pub(crate) fn settle(&mut self, base: &mut Base, id: ContractId, received: Signed<Received>) {
        let contract = &mut base.contracts.edit(id).contract;
        contract.received = Some(received);
        base.accounts.enter_settled(contract);
        self.on_settled(base, id);
    }

    /// Lets go of a contract that has its countersignature.
    pub(crate) fn on_settled(&mut self, base: &mut Base, id: ContractId) {
        let Entry { contract, slot, .. } = base.contracts.entry(id);
        *self.unsettled.entry(contract.consumer()).or_default() -= 1;
        if let Some(leg) = contract.onward.first() {
            base.cx.note(Fact::UpstreamSettled(leg.proposal.id()));
        }
        if slot.is_some() {
            base.cx.emit(Output::Purge(id));
        }
        base.cx.timers.set(Timer::Provided(id), Time::NEVER);
    }
}

/// Notes the room that a job has given back to its pool, so that lenders can get it first.
fn note_freed(base: &mut Base, proposal: &Proposal) {
    let Some((pool, _)) = base.cx.config.pool(&proposal.pool).filter(|_| proposal.within().is_none()) else {
        return;
    };
    let is_contested =
        base.cx.config.federation.favour_lenders && base.routes.seekers(base.cx.now).nth(1).is_some();
    base.capacity.note_freed(Freed { at: base.cx.now, pool, amount: proposal.shape.total() }, is_contested);
}

/// Deletes the results of a contract with a receipt, although its consumer has not collected them.
pub(super) fn give_up_results(base: &mut Base, id: ContractId) {
    base.contracts.edit(id).slot = None;
    base.cx.emit(Output::Purge(id));
}
