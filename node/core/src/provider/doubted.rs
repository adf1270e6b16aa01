//! Bringing a doubted contract to an end without starting anything.

use intertie_policy::Slot;
use intertie_protocol::{Ending, Outcome, Proposal, Receipt, Signed, Span, Time, Wish};

use super::fits::{fit_of, holder_of, lasting_fit_of};
use super::{Provided, Provider};
use crate::base::Base;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::records::Entry;
use crate::restore::RESTORED;

fn is_yet_to_come(proposal: &Proposal, now: Time) -> bool {
    proposal.not_before > now + Span::minutes(1) && proposal.amends().is_none()
}

/// Gives a slot to a job that was permitted here. It may have been launched, so only the backend can say what became of it.
fn give_slot(base: &mut Base, id: ContractId) {
    let (Entry { contract, slot, booked, .. }, now) = (base.contracts.entry(id), base.cx.now);
    let proposal = &contract.proposal;
    let may_have_run = contract.permit.is_some() && proposal.work.is_some() && !is_yet_to_come(proposal, now);
    if slot.is_none() && may_have_run && contract.onward.is_empty() {
        let end = proposal.end_by().max(now + Span(1));
        let free = || base.capacity.planner().place_at(&fit_of(base, proposal)?, now, end).ok();
        let nodes = booked.clone().or_else(free).map_or(vec![], |slot| slot.nodes);
        base.contracts.edit(id).slot = Some(Slot { start: now, end, nodes });
    }
}

impl Provider {
    /// Takes up a doubted contract without a receipt: at start-up, in a reload, and when it is no longer frozen.
    pub(crate) fn resume_doubted(&mut self, base: &mut Base, id: ContractId) {
        give_slot(base, id);
        let Entry { contract, slot, .. } = base.contracts.entry(id).clone();
        let (proposal, holder) = (&contract.proposal, holder_of(base, &contract));
        if !contract.onward.is_empty() {
            return self.book_passage_again(base, id);
        }
        let Some(slot) = slot else {
            let has_begun = contract.permit.is_some() && !is_yet_to_come(proposal, base.cx.now);
            let ending = if has_begun { Ending::Lost } else { Ending::NotStarted };
            return self.close_doubted(base, id, Outcome::bare(ending, base.cx.now, RESTORED));
        };
        base.plan().remove(holder);
        self.occupy(base, id, lasting_fit_of(base, proposal), slot);
        if !self.is_launched(id) {
            let entry = base.contracts.edit(id);
            entry.task.get_or_insert_default();
            // The reservation that it was in is over.
            if proposal.within().is_some() {
                entry.wish = Wish::Cancel;
            }
            self.launch(base, id);
        }
        self.watch(base, id);
    }

    fn unbook_doubted(&mut self, base: &mut Base, id: ContractId) {
        let Entry { contract, slot, .. } = base.contracts.entry(id).clone();
        let holder = holder_of(base, &contract);
        self.free_passage(base, &contract.proposal);
        base.plan().remove(holder);
        if let Some(slot) = slot {
            self.preemptible.remove(&(slot.start, id));
        }
        base.cx.note(Fact::NodesFreed);
    }

    /// Frees what a doubted contract has booked, and signs its receipt. While the contract is frozen, the outcome is dropped
    /// instead, and the backend is asked again later.
    pub(super) fn close_doubted(&mut self, base: &mut Base, id: ContractId, mut outcome: Outcome) {
        self.unbook_doubted(base, id);
        let entry = base.contracts.entry(id);
        if base.is_frozen(id) {
            self.edit(id).state = Provided::of(entry);
            return;
        }
        // The claim that would show a start may have been deleted with the job's files.
        if entry.slot.is_some() && outcome.ending == Ending::NotStarted {
            outcome = Outcome::bare(Ending::Lost, base.cx.now, RESTORED);
        }
        self.sign_receipt(base, id, entry.contract.permit.as_ref().map(Signed::id), outcome);
    }

    /// Takes back a receipt that this site had signed and has lost.
    pub(crate) fn take_receipt_back(&mut self, base: &mut Base, id: ContractId, receipt: Signed<Receipt>) {
        if base.contracts.is_unended(id) {
            give_slot(base, id);
            self.unbook_doubted(base, id);
            self.keep_receipt(base, id, receipt);
        } else {
            base.contracts.edit(id).contract.receipt = Some(receipt);
        }
    }
}
