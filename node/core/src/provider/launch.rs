//! Starting what is due, and telling the backend what it needs to know.

use intertie_policy::{Fit, Slot};
use intertie_protocol::{Time, Wish};

use super::fits::holder_of;
use super::{Launched, Provided, Provider, Provision};
use crate::base::Base;
use crate::capacity::Holder;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::interface::{Launch, Output};
use crate::records::{Entry, Job};

impl Provider {
    /// Starts a contract or a reservation whose booking was due, and has been taken out of the calendar.
    pub(crate) fn start_due(&mut self, base: &mut Base, holder: Holder, fit: Fit, slot: Slot) {
        match holder {
            Holder::Contract(.., id) if base.contracts.entry(id).booked.is_none() => {
                self.start(base, id, fit, slot)
            }
            Holder::Contract(.., id) => self.start_appointment(base, id),
            Holder::Reservation(id) => self.begin_reservation(base, id),
            Holder::Job(..) | Holder::Passing(_) => unreachable!("neither is a contract that starts here"),
        }
    }

    /// Starts a contract that has its permit on these nodes.
    pub(crate) fn start(&mut self, base: &mut Base, id: ContractId, fit: Fit, slot: Slot) {
        self.count_out(base.contracts.proposal(id));
        base.contracts.edit(id).slot = Some(slot.clone());
        self.occupy(base, id, fit, slot);
        self.launch(base, id);
    }

    /// Hands a home job to the batch system's queue. It has no booking, and enters the calendar with that system's load.
    pub(crate) fn start_in_queue(&mut self, base: &mut Base, id: ContractId) {
        let end = base.contracts.proposal(id).end_by();
        base.contracts.edit(id).slot = Some(Slot { start: base.cx.now, end, nodes: vec![] });
        self.launch(base, id);
    }

    pub(super) fn start_appointment(&mut self, base: &mut Base, id: ContractId) {
        self.count_out(base.contracts.proposal(id));
        let entry = base.contracts.edit(id);
        entry.slot = entry.booked.clone().map(|slot| Slot { start: base.cx.now.min(slot.end), ..slot });
        self.book_appointment(base, id);
        self.launch(base, id);
    }

    pub(super) fn occupy(&mut self, base: &mut Base, id: ContractId, fit: Fit, slot: Slot) {
        let entry = base.contracts.entry(id);
        let (holder, reclaim_at) = (holder_of(base, &entry.contract), entry.reclaim_at);
        if entry.contract.proposal.preemptible && reclaim_at.is_none() {
            self.preemptible.insert((slot.start, id));
        }
        let planner = base.plan();
        planner.occupy(holder, fit, slot);
        if let Some(at) = reclaim_at {
            planner.cut_short(holder, at);
        }
    }

    pub(super) fn launch(&mut self, base: &mut Base, id: ContractId) {
        self.set_state(base, id, Provided::Launched(Launched::default()));
        base.cx.note(Fact::Launched(id));
    }

    /// Gives the backend a job that has been launched. `own` is the job, if this site is its home.
    pub(crate) fn hand_to_backend(&self, base: &mut Base, id: ContractId, own: Option<Job>) {
        let Entry { contract, wish, task, slot, is_doubted, .. } = base.contracts.entry(id).clone();
        let (proposal, request) = (contract.proposal, own.as_ref().map(|job| &job.request));
        let is_trusted = request.is_some_and(|request| !request.confined);
        let has_own_account = request.is_some_and(|request| base.vos.has_own_account(request));
        let account = base.vos.run_as(proposal.vo);
        match wish {
            Wish::Cancel => stop(base, id),
            Wish::Withdraw => base.cx.emit(Output::Withdraw(id)),
            Wish::Run | Wish::Reclaim => {}
        }
        let launch = Launch {
            permit: contract.permit.expect("nothing is launched without a permit"),
            task: task.expect("a task is kept from the permit until the receipt"),
            slot: slot.expect("a job has a slot from its launch on"),
            reservation: self.reservations.outermost(&proposal).cloned().map(Box::new),
            confined: !is_trusted || account.is_some(),
            leased: !is_trusted
                && !has_own_account
                && base.cx.config.needs_lease(&proposal.pool, proposal.shape),
            billing: base.vos.billing(proposal.vo),
            account,
            is_doubted,
            own: own.map(Box::new),
            proposal,
        };
        base.cx.emit(Output::Launch(launch));
    }

    pub(crate) fn on_started(&mut self, base: &mut Base, id: ContractId, at: Time) {
        if let Some(Provision { state: Provided::Launched(job), .. }) = self.contracts.get_mut(&id)
            && job.running_since.is_none()
        {
            job.running_since = Some(at);
            base.capacity.note_unpacked(&base.contracts.entry(id).contract);
            self.report(base, id);
        }
    }
}

/// Has the backend end a job that has been launched.
pub(super) fn stop(base: &mut Base, id: ContractId) {
    let entry = base.contracts.entry(id);
    let withdraws_first = entry.contract.proposal.yields && entry.wish == Wish::Cancel;
    base.cx.emit(Output::Stop { contract: id, withdraws_first });
}
