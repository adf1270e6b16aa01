//! The upstream contract of a job that passes through this site. It books a part of its agreement, and no node.

use intertie_policy::{Fit, Slot};
use intertie_protocol::{Contract, Progress, Proposal, Refusal, RuleName, Signed, Time};

use super::fits::fit_of_passage;
use super::{Provided, Provider};
use crate::base::Base;
use crate::capacity::Holder;
use crate::ids::ContractId;

fn slot_of_passage(upstream: &Proposal, now: Time) -> Slot {
    let start = if upstream.appointment.is_some() { upstream.not_before.max(now) } else { now };
    Slot { start, end: upstream.end_by().max(start), nodes: vec![] }
}

/// Whether the limits have room for a contract with a set start that takes no node of this site's own.
pub(crate) fn check_passage(base: &Base, fit: &Fit, upstream: &Proposal) -> Result<(), Refusal> {
    if base.capacity.planner().calendar().has_room(fit, &slot_of_passage(upstream, base.cx.now)) {
        return Ok(());
    }
    let reason = format!("needs {}; the site may not lend that much more then", fit.shape.total());
    Err(Refusal::later(RuleName::AgreementAtOnce, reason, None))
}

pub(crate) fn is_passage_booked(base: &Base, upstream: ContractId) -> bool {
    base.capacity.planner().planned_start(Holder::Passing(upstream)).is_some()
}

/// When the upstream booking is given up. The contract itself stays open until the host's receipt comes.
pub(super) fn passage_ends(base: &Base, contract: &Contract) -> Time {
    match contract.permit {
        _ if !is_passage_booked(base, contract.id()) => Time::NEVER,
        None => contract.proposal.permit_by,
        Some(_) => base.surely_over(&contract.proposal),
    }
}

impl Provider {
    /// Counts a job against the upstream agreement for all the time in which it might run.
    pub(crate) fn book_passage(&mut self, base: &mut Base, upstream: &Signed<Proposal>) {
        if upstream.agreement.is_none() {
            return;
        }
        let (holder, fit, slot) = (
            Holder::Passing(upstream.id()),
            fit_of_passage(base, upstream),
            slot_of_passage(upstream, base.cx.now),
        );
        match upstream.appointment {
            Some(_) => base.plan().pin(holder, fit, slot),
            None => base.plan().occupy(holder, fit, slot),
        }
        if self.unstarted_passages.insert(upstream.id()) {
            self.count_in(upstream);
        }
    }

    /// Books an open upstream contract after a restart or reload.
    pub(super) fn book_passage_again(&mut self, base: &mut Base, id: ContractId) {
        let upstream = base.contracts.proposal(id).clone();
        base.plan().remove(Holder::Passing(id));
        self.book_passage(base, &upstream);
        if !self.contracts[&id].state.is_yet_to_start() {
            self.count_out_passage(&upstream);
        }
        self.watch(base, id);
    }

    fn count_out_passage(&mut self, upstream: &Signed<Proposal>) {
        if self.unstarted_passages.remove(&upstream.id()) {
            self.count_out(upstream);
        }
    }

    pub(crate) fn free_passage(&mut self, base: &mut Base, upstream: &Signed<Proposal>) {
        self.count_out_passage(upstream);
        base.plan().remove(Holder::Passing(upstream.id()));
    }

    /// Tells the upstream consumer what the next site has said. After a restore, the upstream contract may have ended before
    /// the downstream contract, and nothing is then passed on.
    pub(crate) fn pass_progress(&mut self, base: &mut Base, upstream: ContractId, progress: Progress) {
        if !base.contracts.is_unended(upstream) {
            return;
        }
        if matches!(progress, Progress::Running(_) | Progress::Noticed(..)) {
            self.count_out_passage(base.contracts.proposal(upstream));
        }
        self.edit(upstream).state = Provided::Forwarded(Some(progress));
        self.report(base, upstream);
    }

    /// Signs the upstream contract's receipt, with the outcome in the downstream contract's receipt.
    pub(crate) fn pass_receipt(&mut self, base: &mut Base, downstream: ContractId, upstream: ContractId) {
        if !base.contracts.is_unended(upstream) {
            return;
        }
        let Contract { original, receipt, .. } = base.contracts.entry(downstream).contract.clone();
        let original = original.or(receipt).expect("it has a receipt");
        self.free_passage(base, &base.contracts.proposal(upstream).clone());
        base.contracts.edit(upstream).contract.original = Some(original.clone());
        self.sign_receipt(base, upstream, original.permit, original.outcome.clone());
    }
}
