//! Starting what is due, home jobs and guests alike, and signing how it ended.

use intertie_policy::{Cap, Fit, Slot};
use intertie_protocol::{Ending, Hash, JobId, Outcome, Progress, Receipt, Span, Time, Wish};

use super::provider::holder;
use super::timers::Timer;
use super::{Holder, Launch, Output, Site};

/// How long the backend has to answer once it is told to stop an overdue job.
const LAST_CHANCE: Span = Span::minutes(5);

impl Site {
    pub(super) fn start_what_is_due(&mut self) {
        self.planner.replan(self.now);
        while let Some((holder, fit, slot)) = self.planner.take_due(self.now) {
            self.adverts.stale = true;
            let contract = match holder {
                Holder::Job(_, job) => self.contract_with_self(job, &fit),
                Holder::Contract(_, contract) => contract,
            };
            self.count_out(contract);
            self.ledger.edit(contract).slot = Some(slot.clone());
            self.launch(contract, fit, slot);
            self.planner.replan(self.now);
        }
    }

    fn contract_with_self(&mut self, job: JobId, fit: &Fit) -> Hash {
        let job = &self.jobs[&job];
        let task = job.task.clone();
        let proposal = self.identity.key.sign(self.draft(job, &self.policy.pools[fit.pool].name, fit.shape));
        let id = proposal.id();
        self.grant(proposal);
        self.permit(id);
        self.ledger.edit(id).task = Some(task);
        id
    }

    fn launch(&mut self, id: Hash, fit: Fit, slot: Slot) {
        let entry = self.ledger.entry(id);
        self.planner.occupy(holder(&entry.contract), fit, slot);
        let task = entry.task.clone().expect("a task is kept from the permit until the receipt");
        let launch = Launch { proposal: entry.contract.proposal.clone(), task };
        if entry.wish == Wish::Cancel {
            self.emit(Output::Stop(id));
        }
        self.emit(Output::Launch(launch));
        self.watch_provided(id);
    }

    /// For a guest's contract that stops waiting for its start.
    fn count_out(&mut self, id: Hash) {
        if let Some(agreement) = self.ledger.entry(id).contract.proposal.agreement
            && let Some(count) = self.ledger.unstarted.get_mut(&agreement)
        {
            *count -= 1;
        }
    }

    pub(super) fn restore_provided(&mut self, id: Hash) {
        let entry = self.ledger.entry(id).clone();
        let proposal = &entry.contract.proposal;
        let fit = self.fit_of(proposal);
        if entry.contract.receipt.is_some() {
            *self.ledger.unsettled.entry(entry.contract.consumer()).or_default() += 1;
            return self.timers.set(Timer::Provided(id), self.now);
        }
        if let Some(slot) = entry.slot {
            // A job whose pool has left the config still counts against its agreement.
            let caps = proposal.agreement.map(Cap::Agreement).into_iter().collect();
            return self.launch(
                id,
                fit.unwrap_or(Fit { pool: usize::MAX, shape: proposal.shape, caps }),
                slot,
            );
        }
        let booked = fit
            .is_some_and(|fit| self.book(holder(&entry.contract), proposal, fit, proposal.start_by).is_ok());
        match (booked, entry.contract.permit) {
            (false, _) => {
                self.sign_receipt(id, self.not_started("its place was lost when the site restarted"))
            }
            (true, Some(_)) => self.confirm(id),
            (true, None) => self.await_permit(id),
        }
    }

    pub(super) fn on_started(&mut self, id: Hash, at: Time) {
        if self.ledger.get(id).is_some_and(|live| live.is_open()) {
            self.ledger.annotate(id).progress = Some(Progress::Running(at));
            self.report(id);
        }
    }

    fn not_started(&self, cause: &str) -> Outcome {
        Outcome::bare(Ending::NotStarted, self.now, cause)
    }

    /// For a contract that was never launched. After a launch only the backend, which holds the claim, can
    /// say that the job did not start.
    pub(super) fn close_unstarted(&mut self, id: Hash, cause: &str) {
        assert!(self.ledger.entry(id).slot.is_none(), "only the backend may say that a launch did not start");
        self.count_out(id);
        self.close(id, self.not_started(cause));
    }

    pub(super) fn close(&mut self, id: Hash, outcome: Outcome) {
        let Some(live) = self.ledger.get(id).filter(|live| live.entry.contract.receipt.is_none()) else {
            return;
        };
        self.planner.remove(holder(&live.entry.contract));
        self.adverts.stale = true;
        if live.progress == Some(Progress::Staging) {
            self.emit(Output::Abandon(id));
        }
        self.sign_receipt(id, outcome);
    }

    fn sign_receipt(&mut self, id: Hash, outcome: Outcome) {
        let entry = self.ledger.edit(id);
        let contract = &mut entry.contract;
        let (permit, cost) =
            (contract.permit.as_ref().map(|permit| permit.id()), contract.proposal.cost(&outcome));
        let receipt = self.identity.key.sign(Receipt { contract: id, permit, outcome, cost });
        entry.task = None;
        let consumer = contract.consumer();
        *self.ledger.unsettled.entry(consumer).or_default() += 1;
        if consumer == self.me {
            self.on_receipt(id, receipt);
        } else {
            self.ledger.edit(id).contract.receipt = Some(receipt.clone());
            self.ledger.annotate(id).progress = Some(Progress::Ended(receipt));
            self.report(id);
        }
        self.watch_provided(id);
    }

    /// The next thing that happens to the contract if neither consumer nor backend says anything.
    fn provided_deadline(&self, id: Hash) -> Time {
        let Some(live) = self.ledger.get(id).filter(|live| live.entry.is_live()) else { return Time::NEVER };
        let contract = &live.entry.contract;
        match (&contract.receipt, &live.entry.slot, &contract.permit) {
            (Some(_), None, _) => Time::NEVER,
            (Some(_), Some(_), _) => self.retained_until(id).unwrap_or(Time::NEVER),
            (None, Some(_), _) => {
                live.overdue_since.map_or(self.surely_over(&contract.proposal), |t| t + LAST_CHANCE)
            }
            (None, None, Some(_)) => contract.proposal.start_by + Span(1),
            (None, None, None) => contract.proposal.permit_by,
        }
    }

    pub(super) fn watch_provided(&mut self, id: Hash) {
        let live = self.ledger.annotate(id);
        let repeat_at = if live.entry.is_live() { live.repeat_at } else { Time::NEVER };
        self.timers.set(Timer::Provided(id), self.provided_deadline(id).min(repeat_at));
    }

    pub(super) fn review_provided(&mut self, id: Hash) {
        let Some(live) = self.ledger.get(id).filter(|live| live.entry.is_live()) else { return };
        let (entry, repeat) = (&live.entry, live.repeat_at <= self.now);
        if self.provided_deadline(id) <= self.now {
            match (&entry.contract.receipt, &entry.slot, &entry.contract.permit) {
                (Some(_), _, _) => {
                    self.ledger.edit(id).slot = None;
                    self.emit(Output::Purge(id));
                }
                (None, Some(_), _) if live.overdue_since.is_none() => {
                    self.ledger.annotate(id).overdue_since = Some(self.now);
                    self.emit(Output::Stop(id));
                }
                (None, Some(_), _) => {
                    self.close(id, Outcome::bare(Ending::Lost, self.now, "the job could not be ended"))
                }
                (None, None, Some(_)) => {
                    self.close_unstarted(id, "its nodes were not free within its start window")
                }
                (None, None, None) => self.close_unstarted(id, "no permit came in time"),
            }
        } else if repeat {
            self.report(id);
        }
        self.watch_provided(id);
    }
}
