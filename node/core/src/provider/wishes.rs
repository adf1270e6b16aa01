//! What the provider does with the consumer's permit and wishes.

use std::sync::Arc;

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Message, SiteId, Task, Want, Wish};

use super::fits::holder_of;
use super::launch::stop;
use super::{Provided, Provider};
use crate::base::Base;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::interface::{Dropped, Output, authorise};
use crate::records::Entry;

impl Provider {
    pub(crate) fn on_want(&mut self, base: &mut Base, from: SiteId, want: Want) -> Result<(), Dropped> {
        let id = want.contract;
        let Some(Entry { contract, .. }) = base.look_up(id) else {
            base.cx.note(Fact::ProposalDisowned(from, id));
            base.cx.note(Fact::AdvertOutdated(from));
            base.cx.send(from, Message::Unknown { contract: id });
            return Ok(());
        };
        authorise(
            contract.consumer() == from && contract.provider() == base.cx.me,
            "a wish for another's contract",
        )?;
        if contract.received.is_some() {
            return Ok(());
        }
        let permit = want.permit.clone().filter(|_| contract.permit.is_none());
        if let Some(permit) = &permit {
            contract.verify_permit(permit, base.peers.keys())?;
        }
        if let Some(received) = want.received {
            contract.verify_received(&received, base.peers.keys())?;
            base.contracts.edit(id).contract.permit =
                contract.permit.or(permit.filter(|_| !is_planted(Bug::PermitLeftOut)));
            self.settle(base, id, received);
            return Ok(());
        }
        if matches!(self.state(id), Some(Provided::Forwarded(_))) {
            base.cx.note(Fact::WantToForward(want.into(), permit));
            return Ok(());
        }
        let takes_permit =
            self.state(id) == Some(&Provided::AwaitingPermit) && base.cx.now < contract.proposal.permit_by;
        if let (Some(permit), Some(task), Wish::Run, true) = (permit, want.task, want.wish, takes_permit) {
            if let Some(work) = contract.proposal.work {
                task.check()?;
                authorise(work.task == task.hash(), "another contract's task")?;
            }
            let entry = base.contracts.edit(id);
            (entry.contract.permit, entry.task) = (Some(permit), contract.proposal.work.map(|_| task));
            self.confirm(base, id);
            // A job that starts at once is reported when it has started.
            let is_queued =
                base.cx.config.has_queue(&contract.proposal.pool) || contract.proposal.appointment.is_some();
            if !is_queued
                && base.capacity.planner().planned_start(holder_of(base, &contract)) <= Some(base.cx.now)
            {
                return Ok(());
            }
        }
        if contract.receipt.is_some() || !self.obey(base, id, want.wish) {
            self.report(base, id);
        }
        Ok(())
    }

    /// Takes the permit that this site has signed for a sub-job of its own.
    pub(crate) fn on_own_permit(&mut self, base: &mut Base, id: ContractId, task: Arc<Task>) {
        if base.contracts.is_unended(id) {
            let entry = base.contracts.edit(id);
            entry.task = entry.contract.proposal.work.map(|_| task);
            self.confirm(base, id);
            self.report(base, id);
        }
    }

    /// Lets a contract that has its permit start.
    pub(super) fn confirm(&mut self, base: &mut Base, id: ContractId) {
        let contract = &base.contracts.entry(id).contract;
        let (holder, now) = (holder_of(base, contract), base.cx.now);
        if contract.proposal.is_reservation() {
            return self.confirm_reservation(base, id);
        } else if contract.proposal.appointment.is_some() {
            self.book_appointment(base, id);
        } else if self.needs_batch_reservation(base, &contract.proposal) {
            base.plan().bind(holder);
        } else {
            base.plan().confirm(holder, now);
        }
        self.set_state(base, id, Provided::Queued);
    }

    /// Does what the consumer wishes of a contract without a receipt, and says whether that has ended it on the spot.
    pub(crate) fn obey(&mut self, base: &mut Base, id: ContractId, wish: Wish) -> bool {
        let entry = base.contracts.entry(id);
        if entry.contract.proposal.is_reservation() && entry.contract.permit.is_some() && !entry.is_doubted {
            self.obey_for_reservation(base, id, wish);
            return false;
        }
        if wish != Wish::Run && entry.slot.is_none() {
            self.close_unstarted(base, id, "");
            return true;
        }
        // A bundle that is withdrawn while it runs starts no further member.
        let is_bundle = entry.task.as_ref().is_some_and(|task| task.bundle().is_some());
        match wish {
            Wish::Cancel if entry.wish != Wish::Cancel => {
                base.contracts.edit(id).wish = Wish::Cancel;
                stop(base, id);
            }
            Wish::Withdraw
                if entry.wish == Wish::Run && (is_bundle || self.contracts[&id].state.is_yet_to_start()) =>
            {
                base.contracts.edit(id).wish = Wish::Withdraw;
                base.cx.emit(Output::Withdraw(id));
            }
            Wish::Reclaim => self.give_notice(base, id),
            _ => {}
        }
        false
    }
}
