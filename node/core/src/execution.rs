//! Starting what is due, home jobs and guests alike, and signing how it ended.

use intertie_policy::{Fit, Slot};
use intertie_protocol::{Ending, Hash, JobId, Outcome, Progress, Receipt, Span, Time, Wish};

use super::batch::{HEAD_START, is_left_to_queue};
use super::queue::Lane;
use super::timers::Timer;
use super::{Binding, Entry, Holder, Launch, Output, Site};

/// How long the backend has to answer once it is told to stop an overdue job.
const LAST_CHANCE: Span = Span::minutes(5);

impl Site {
    pub(super) fn start_what_is_due(&mut self) {
        let changed = std::mem::take(&mut self.queue.worth_planning);
        if changed && self.queue.accounts(&Lane::Home).nth(1).is_some() {
            let keys =
                self.in_turn(&Lane::Home).into_iter().map(|job| Holder::Job(self.jobs[&job].order, job));
            self.planner.reorder(keys, self.now);
            self.adverts.stale = true;
        }
        self.planner.replan(self.now);
        if changed {
            self.reclaim_nodes();
        }
        while let Some((holder, fit, slot)) = self.planner.take_due(self.now) {
            self.adverts.stale = true;
            let contract = match holder {
                Holder::Job(_, job) => self.contract_with_self(job, &fit, Span::ZERO),
                Holder::Contract(.., contract) if self.ledger.entry(contract).booked.is_none() => {
                    Some(contract)
                }
                Holder::Contract(..) | Holder::Tenancy(_) => {
                    self.start_appointment(holder);
                    continue;
                }
                Holder::Passing(_) => unreachable!("a job that passes through waits for no node"),
            };
            let Some(contract) = contract else {
                self.planner.pass_over();
                self.planner.replan(self.now);
                continue;
            };
            self.count_out(contract);
            self.ledger.edit(contract).slot = Some(slot.clone());
            self.occupy(contract, fit, slot);
            self.launch(contract);
            self.planner.replan(self.now);
        }
    }

    /// For a booking that has been taken out of its calendar when it was due.
    pub(super) fn start_appointment(&mut self, holder: Holder) {
        match holder {
            Holder::Tenancy(id) => self.begin_tenancy(id),
            Holder::Contract(.., id) => {
                self.count_out(id);
                let entry = self.ledger.edit(id);
                entry.slot = entry.booked.clone().map(|slot| Slot { start: self.now.min(slot.end), ..slot });
                self.book_appointment(id);
                self.launch(id);
            }
            Holder::Job(..) | Holder::Passing(_) => unreachable!("neither has an appointment that starts"),
        }
    }

    /// For a start now, or within `stay`. `None` if its quotas or the disk do not allow the job now.
    pub(super) fn contract_with_self(&mut self, job: JobId, fit: &Fit, stay: Span) -> Option<Hash> {
        if self.check_room_at_home(&self.jobs[&job].request).is_err() {
            self.wait_for_room(job);
            return None;
        }
        self.walk_away(job);
        let mut proposal = self.draft(&self.jobs[&job], &self.policy.pools[fit.pool], fit.shape);
        proposal.start_by = proposal.start_by.max(self.now + stay);
        if !self.may_permit(job, &proposal) {
            return None;
        }
        let proposal = self.identity.key.sign(proposal);
        let id = proposal.id();
        self.grant(proposal, String::new());
        self.permit(id, 0, vec![]);
        self.ledger.edit(id).task = Some(self.jobs[&job].task.clone());
        Some(id)
    }

    pub(super) fn occupy(&mut self, id: Hash, fit: Fit, slot: Slot) {
        let entry = self.ledger.entry(id);
        let (holder, preemptible, reclaim_at) =
            (self.holder(&entry.contract), entry.contract.proposal.preemptible, entry.reclaim_at);
        if preemptible && reclaim_at.is_none() {
            self.ledger.preemptible.insert((slot.start, id));
        }
        self.planner.occupy(holder, fit, slot);
        reclaim_at.into_iter().for_each(|at| self.planner.cut_short(holder, at));
    }

    pub(super) fn launch(&mut self, id: Hash) {
        let entry = self.ledger.entry(id);
        let (proposal, task) = (entry.contract.proposal.clone(), entry.task.clone());
        let own = self.job(proposal.job).filter(|_| proposal.signer() == self.me).map(Box::new);
        let request = own.as_ref().map(|job| &job.request);
        let trusted = request.is_some_and(|request| !request.confined);
        let account = self.site_rule(proposal.vo).and_then(|rule| rule.account);
        let task = task.expect("a task is kept from the permit until the receipt");
        let permit = entry.contract.permit.clone().expect("nothing is launched without one");
        let tenancy = self.outermost(&proposal).cloned().map(Box::new);
        let (slot, wish) = (entry.slot.clone().expect("it has one from its launch on"), entry.wish);
        let is_doubted = entry.is_doubted;
        if proposal.signer() == self.me && self.has_queue(&proposal.pool) && proposal.appointment.is_none() {
            if request.is_some_and(|request| request.binding() == Binding::Slurm) {
                self.batch.scripts.insert(id);
            } else {
                self.batch.queued.insert(id);
                self.timers.no_later_than(Timer::Offers, self.now + HEAD_START);
            }
        }
        let has_own_account = request.is_some_and(|request| self.has_own_account(request));
        let leased = !trusted && !has_own_account && self.needs_lease(&proposal.pool, proposal.shape);
        let billing = self.site_rule(proposal.vo).map(|rule| rule.billing.clone()).unwrap_or_default();
        let launch = Launch {
            confined: !trusted || account.is_some(),
            proposal,
            permit,
            task,
            tenancy,
            account,
            leased,
            billing,
            slot,
            is_doubted,
            own,
        };
        match wish {
            Wish::Cancel => self.emit(Output::Stop(id)),
            Wish::Withdraw => self.emit(Output::Withdraw(id)),
            Wish::Run | Wish::Reclaim => {}
        }
        self.emit(Output::Launch(launch));
        self.watch_provided(id);
    }

    pub(super) fn count_in(&mut self, proposal: &intertie_protocol::Proposal) {
        proposal
            .agreement
            .into_iter()
            .for_each(|agreement| *self.ledger.unstarted.entry(agreement).or_default() += 1);
    }

    /// For a guest's contract that stops waiting for its start; a reservation, for its permit.
    pub(super) fn count_out(&mut self, id: Hash) {
        if let Some(agreement) = self.ledger.entry(id).contract.proposal.agreement
            && let Some(count) = self.ledger.unstarted.get_mut(&agreement)
        {
            *count -= 1;
        }
    }

    pub(super) fn restore_provided(&mut self, id: Hash) {
        let Entry { contract, slot, is_doubted, .. } = self.ledger.entry(id).clone();
        self.expose(&contract);
        if contract.receipt.is_some() {
            *self.ledger.unsettled.entry(contract.consumer()).or_default() += 1;
            return self.timers.set(Timer::Provided(id), self.now);
        }
        match (!is_doubted && self.book_again(id), slot, contract.permit) {
            (true, Some(_), _) => self.launch(id),
            (true, None, None) if contract.onward.is_empty() => self.await_permit(id),
            _ => {}
        }
    }

    /// Puts an open contract into a new calendar. One that has not started and has no place there is ended.
    pub(super) fn book_again(&mut self, id: Hash) -> bool {
        let Entry { contract, slot, is_doubted, .. } = self.ledger.entry(id).clone();
        let proposal = &contract.proposal;
        if is_doubted {
            self.resume_doubted(id);
            return true;
        }
        if !contract.onward.is_empty() {
            self.book_passage_again(id);
            return true;
        }
        if proposal.appointment.is_some() {
            self.book_appointment_again(id);
            return true;
        }
        if is_left_to_queue(proposal) {
            return true;
        }
        if let Some(slot) = slot {
            self.occupy(id, self.fit_of(proposal).unwrap_or_else(|| self.homeless_fit(proposal)), slot);
            return true;
        }
        let booked = self
            .welcome(proposal)
            .and_then(|need| self.book(self.holder(&contract), proposal, need, proposal.start_by));
        match &booked {
            Ok(()) => {
                if self.needs_reservation(proposal) {
                    self.reserve_nodes(id);
                }
                contract.permit.iter().for_each(|_| self.confirm(id));
            }
            Err(refusal) => self
                .close(id, self.not_started(&format!("it lost its place in a restart or reload: {refusal}"))),
        }
        booked.is_ok()
    }

    fn leave_queue(&mut self, id: Hash) {
        if self.batch.scripts.remove(&id) {
            self.consider_handover(self.now);
        }
        if self.batch.queued.remove(&id) {
            self.queue.worth_offering = true;
            self.consider_handover(self.now);
        }
    }

    pub(super) fn on_started(&mut self, id: Hash, at: Time) {
        self.leave_queue(id);
        if self.ledger.get(id).is_some_and(|live| live.is_open()) {
            self.tallies.promised.note_start(&self.ledger.entry(id).contract);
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
        let Entry { contract, slot, is_doubted, .. } = self.ledger.entry(id);
        if *is_doubted {
            return;
        }
        assert!(slot.is_none(), "only the backend may say that a launch did not start");
        if contract.proposal.is_reservation() && contract.permit.is_some() {
            return self.wind_up(contract.proposal.tenancy(), Ending::NotStarted, cause);
        }
        self.count_out(id);
        self.close(id, self.not_started(cause));
    }

    pub(super) fn close(&mut self, id: Hash, mut outcome: Outcome) {
        self.leave_queue(id);
        let Some(live) = self.ledger.get(id).filter(|live| live.entry.contract.receipt.is_none()) else {
            // After a restore, the backend may have made the job's folder anew since the contract was settled.
            if self.entry(id).is_some_and(|entry| entry.contract.received.is_some()) {
                self.emit(Output::Purge(id));
            }
            return;
        };
        if live.entry.is_doubted {
            return self.close_doubted(id, outcome);
        }
        let contract = live.entry.contract.clone();
        self.tenancies.leave(&contract.proposal);
        match (contract.proposal.is_reservation(), &contract.permit) {
            (false, _) => drop(self.unbook(self.holder(&contract), &contract.proposal)),
            (true, None) => self.on_reservation_lapsed(&contract.proposal),
            (true, Some(_)) => {}
        }
        let whole = contract.proposal.within().and_then(|whole| self.tenancy(whole));
        if outcome.ending == Ending::Cancelled && whole.is_some_and(|whole| !whole.stage.is_confirmed()) {
            outcome.note = "its reservation is over".into();
        }
        self.queue.worth_planning = true;
        let live = self.ledger.get(id).expect("it is not settled");
        let (entry, staging) = (&live.entry, live.progress == Some(Progress::Staging));
        if outcome.ending == Ending::Cancelled && entry.wish != Wish::Cancel && entry.reclaim_at.is_some() {
            outcome.ending = Ending::Preempted;
        }
        if let Some(words) = entry
            .dismissal
            .as_ref()
            .filter(|_| matches!(outcome.ending, Ending::Cancelled | Ending::NotStarted | Ending::Lost))
        {
            let note = if outcome.ending == Ending::NotStarted || outcome.note.is_empty() {
                words.clone()
            } else {
                format!("{words}; {}", outcome.note)
            };
            outcome.note = Outcome::bare(outcome.ending, outcome.ended, &note).note;
        }
        let (proposal, permit) =
            (entry.contract.proposal.clone(), entry.contract.permit.as_ref().map(|one| one.id()));
        let is_reserved_in_vain =
            entry.slot.is_none() && self.needs_reservation(&proposal) && !proposal.is_reservation();
        if let Some(start) = entry.slot.as_ref().map(|slot| slot.start) {
            self.ledger.preemptible.remove(&(start, id));
            let pool = self
                .policy
                .pools
                .iter()
                .position(|pool| pool.name == proposal.pool && proposal.within().is_none());
            pool.into_iter().for_each(|pool| self.note_freed(pool, proposal.shape.total()));
        }
        if staging {
            self.emit(Output::Abandon(id));
        }
        if is_reserved_in_vain {
            self.emit(Output::Purge(id));
        }
        self.sign_receipt(id, permit, outcome);
    }

    /// At the provider, for a contract that is about to get its receipt.
    pub(super) fn count_receipt(&mut self, id: Hash, outcome: &Outcome) {
        let entry = self.ledger.edit(id);
        entry.task = None;
        let (contract, proposal) = (entry.contract.clone(), entry.contract.proposal.clone());
        self.draw(&contract, Span(proposal.duration.0 - proposal.held(outcome).0), u64::saturating_sub);
        *self.ledger.unsettled.entry(contract.consumer()).or_default() += 1;
    }

    pub(super) fn sign_receipt(&mut self, id: Hash, permit: Option<Hash>, outcome: Outcome) {
        self.count_receipt(id, &outcome);
        let proposal = &self.ledger.entry(id).contract.proposal;
        let (consumer, cost) = (proposal.signer(), proposal.cost(&outcome));
        let receipt = self.identity.key.sign(Receipt { contract: id, permit, cost, outcome });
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
            (None, ..) if !contract.onward.is_empty() => self.passage_ends(contract),
            (None, Some(_), _) => {
                live.overdue_since.map_or(self.surely_over(&contract.proposal), |t| t + LAST_CHANCE)
            }
            (None, None, _) if live.doomed.is_some() => Time(0),
            (None, None, Some(_)) if contract.proposal.is_reservation() => Time::NEVER,
            (None, None, Some(_)) => contract.proposal.start_by + Span(1),
            (None, None, None) => contract.proposal.permit_by,
        }
    }

    pub(super) fn watch_provided(&mut self, id: Hash) {
        let live = self.ledger.annotate(id);
        let repeat_at = if live.entry.is_live() { live.repeat_at } else { Time::NEVER };
        let next = repeat_at.min(live.preempt_at());
        self.timers.set(Timer::Provided(id), self.provided_deadline(id).min(next));
    }

    pub(super) fn review_provided(&mut self, id: Hash) {
        let is_due = |live: &&super::ledger::Live| live.entry.is_live() && !self.is_frozen(&live.entry);
        let Some(live) = self.ledger.get(id).filter(is_due) else { return };
        let (entry, repeat) = (&live.entry, live.repeat_at <= self.now);
        if self.provided_deadline(id) <= self.now {
            match (&entry.contract.receipt, &entry.slot, &entry.contract.permit) {
                (Some(_), _, _) => {
                    self.ledger.edit(id).slot = None;
                    self.emit(Output::Purge(id));
                }
                (None, ..) if !entry.contract.onward.is_empty() => {
                    self.free_passage(&entry.contract.proposal.clone())
                }
                (None, Some(_), _) if live.overdue_since.is_none() => {
                    self.ledger.annotate(id).overdue_since = Some(self.now);
                    self.emit(Output::Stop(id));
                }
                (None, Some(_), _) => {
                    self.close(id, Outcome::bare(Ending::Lost, self.now, "the job could not be ended"))
                }
                (None, None, _) if live.doomed.is_some() => {
                    let cause = self.ledger.annotate(id).doomed.take().unwrap_or_default();
                    self.close_unstarted(id, &cause)
                }
                (None, None, Some(_)) => {
                    self.close_unstarted(id, "its nodes were not free within its start window")
                }
                (None, None, None) => self.close_unstarted(id, "no permit came in time"),
            }
        } else if live.preempt_at() <= self.now {
            self.ledger.annotate(id).preempting = true;
            self.emit(Output::Stop(id));
        } else if repeat {
            self.report(id);
        }
        self.watch_provided(id);
    }
}
