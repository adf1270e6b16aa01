//! Doubted contracts: taking in a partner's copy of one, and bringing it to an end without starting anything.

use intertie_policy::{Demand, Slot};
use intertie_protocol::{
    Contract, Ending, Evidence, Hash, Outcome, Paper, Progress, SiteId, Span, Tally, Task, Wish,
};

use super::recovery::RESTORED;
use super::timers::Timer;
use super::{Attempt, Entry, Job, JobState, Record, Request, Role, Site};

impl Site {
    /// With evidence that has been checked. It goes through the steps that the site has forgotten.
    pub(super) fn take_back(&mut self, from: SiteId, evidence: Evidence) {
        let Evidence { certificates, charter, agreement, contract: theirs } = evidence;
        self.learn(&certificates);
        agreement.into_iter().for_each(|agreement| self.keep(Paper::Agreement(agreement)));
        if self.archive.edition(charter.id()).is_none() {
            self.effects.records.push(Record::Edition(charter.clone()));
        }
        if self.charter(charter.vo()).is_none_or(|known| known.version < charter.version) {
            self.adopt_charter(charter, from);
        }
        let (id, provides) = (theirs.id(), theirs.provider() == self.me);
        if self.ledger.get(id).is_none() {
            let granted =
                Contract { permit: None, original: None, receipt: None, received: None, ..theirs.clone() };
            let entry = Entry { is_doubted: true, ..Entry::new(granted) };
            if provides { self.enter_provided(entry) } else { self.ledger.insert(entry) }
        }
        let own = self.ledger.entry(id).contract.clone();
        let is_home = !provides && !own.proposal.is_forwarded();
        if own.received.is_some() {
            return;
        }
        if own.permit.is_none() && theirs.permit.is_some() {
            self.ledger.edit(id).contract.permit = theirs.permit.clone();
            is_home.then(|| self.take_up(&theirs));
        }
        if let Some(receipt) = theirs.receipt.filter(|receipt| own.receipt.as_ref() != Some(receipt)) {
            if own.receipt.is_none() && provides {
                self.give_slot(id);
                self.unbook_doubted(id);
                self.count_receipt(id, &receipt.outcome);
            }
            let contract = &mut self.ledger.edit(id).contract;
            (contract.original, contract.receipt) = (theirs.original, Some(receipt.clone()));
            self.ledger.annotate(id).progress = Some(Progress::Ended(receipt));
            (own.receipt.is_none() && is_home).then(|| self.refund(id));
        }
        match theirs.received {
            Some(received) if provides => self.settle(id, received),
            Some(received) => self.file_countersignature(id, received, Ok(Default::default())),
            None => {}
        }
    }

    /// For a permit that this site had signed as a job's home. A job that it has no record of is made anew.
    fn take_up(&mut self, contract: &Contract) {
        let (proposal, Some(permit)) = (&contract.proposal, &contract.permit) else { return };
        let (amount, vo, group) = (proposal.billed(), proposal.vo, &proposal.group);
        self.vo_mut(vo).quotas.spend(group, permit.issued, Tally::spending(amount, proposal.duration));
        self.store_spent(vo, group, permit.issued);
        let anew = || {
            let size = proposal.shape.total();
            let demand = Demand::new(size.cpus, proposal.shape.nodes, Some(size.memory), size.gpus);
            let request = Request::simple(vo, group.clone(), demand, proposal.duration);
            let job = self.new_job(
                proposal.job,
                Request { user: proposal.user.clone(), ..request },
                Task::default(),
            );
            let (submitted, state) = (permit.issued, JobState::Lost(self.now));
            Job { order: submitted.0 << 12, submitted, state, is_doubted: true, ..job }
        };
        let is_own = proposal.appointment.is_none() && permit.key_serial() > self.revoked();
        let job = is_own.then(|| self.job(proposal.job).unwrap_or_else(anew));
        let is_behind =
            |job: &Job| job.is_doubted && job.role == Role::Single && job.next_attempt() <= permit.attempt;
        let Some(job) = job.filter(is_behind) else { return };
        let (id, site, provider) = (contract.id(), proposal.host(), proposal.provider);
        let attempt =
            Attempt { number: permit.attempt, contract: id, site, provider, started: None, outcome: None };
        (!job.is_live()).then(|| self.tallies.enter_job(&job));
        self.ledger.edit(id).wish = if job.cancelled { Wish::Cancel } else { Wish::Run };
        self.jobs.insert(
            job.id,
            Job { state: JobState::Placed, attempt: Some(attempt), note: String::new(), ..job },
        );
        self.hold(proposal.job, id, amount);
        self.watch_consumed(id);
    }

    /// A job that was permitted here may have been launched, so only the backend can say what became of it.
    fn give_slot(&mut self, id: Hash) {
        let Entry { contract, slot, booked, .. } = self.ledger.entry(id).clone();
        let proposal = &contract.proposal;
        let may_have_run =
            contract.permit.is_some() && proposal.work.is_some() && !self.is_yet_to_come(&contract);
        if slot.is_none() && may_have_run && contract.onward.is_empty() {
            let (start, end) = (self.now, proposal.end_by().max(self.now + Span(1)));
            let free = || self.planner.place_at(&self.fit_of(proposal)?, start, end).ok();
            let nodes = booked.or_else(free).map_or(vec![], |slot| slot.nodes);
            self.ledger.edit(id).slot = Some(Slot { start, end, nodes });
        }
    }

    fn is_yet_to_come(&self, contract: &Contract) -> bool {
        contract.proposal.not_before > self.now + Span::minutes(1) && contract.proposal.amends().is_none()
    }

    /// For an open contract that this site provides: at start-up, in a reload, and when it thaws.
    pub(super) fn resume_doubted(&mut self, id: Hash) {
        self.give_slot(id);
        let Entry { contract, slot, .. } = self.ledger.entry(id).clone();
        let proposal = &contract.proposal;
        if !contract.onward.is_empty() {
            return self.book_passage_again(id);
        }
        let Some(slot) = slot else {
            let has_begun = contract.permit.is_some() && !self.is_yet_to_come(&contract);
            let ending = if has_begun { Ending::Lost } else { Ending::NotStarted };
            return self.close_doubted(id, Outcome::bare(ending, self.now, RESTORED));
        };
        self.planner.remove(self.holder(&contract));
        self.occupy(id, self.fit_of(proposal).unwrap_or_else(|| self.homeless_fit(proposal)), slot);
        if !std::mem::replace(&mut self.ledger.annotate(id).is_followed, true) {
            let entry = self.ledger.edit(id);
            entry.task.get_or_insert_default();
            // Its reservation is over.
            entry.wish = if proposal.within().is_some() { Wish::Cancel } else { entry.wish };
            self.launch(id);
        }
        self.watch_provided(id);
    }

    fn unbook_doubted(&mut self, id: Hash) {
        let Entry { contract, slot, .. } = self.ledger.entry(id).clone();
        self.free_passage(&contract.proposal);
        self.planner.remove(self.holder(&contract));
        slot.map(|slot| self.ledger.preemptible.remove(&(slot.start, id)));
        self.queue.worth_planning = true;
    }

    /// While it is frozen the outcome is dropped, and the backend is asked again later.
    pub(super) fn close_doubted(&mut self, id: Hash, mut outcome: Outcome) {
        self.unbook_doubted(id);
        self.ledger.annotate(id).is_followed = false;
        let entry = self.ledger.entry(id);
        // The claim that would show a start may have been deleted with the job's files.
        if entry.slot.is_some() && outcome.ending == Ending::NotStarted {
            outcome = Outcome::bare(Ending::Lost, self.now, RESTORED);
        }
        if !self.is_frozen(entry) {
            self.sign_receipt(id, entry.contract.permit.as_ref().map(|permit| permit.id()), outcome);
        }
    }

    /// For all that has waited for this partner, and for no other.
    pub(super) fn thaw(&mut self, site: SiteId) {
        let is_due = |entry: &&Entry| {
            entry.is_doubted && !self.is_frozen(entry) && entry.contract.proposal.route().contains(&site)
        };
        let due: Vec<_> = self.live_entries().filter(is_due).map(|entry| entry.contract.clone()).collect();
        for contract in
            due.iter().filter(|contract| contract.provider() == self.me).cloned().collect::<Vec<_>>()
        {
            self.join_legs(&contract);
            if self.ledger.entry(contract.id()).contract.receipt.is_none() {
                self.resume_doubted(contract.id());
            }
        }
        for contract in due {
            let (id, is_consumed) = (contract.id(), contract.consumer() == self.me);
            self.ledger.annotate(id).repeat_at = self.now;
            self.timers.set(if is_consumed { Timer::Consumed(id) } else { Timer::Provided(id) }, self.now);
            if is_consumed && self.ledger.entry(id).is_live() {
                self.collect(id);
            }
        }
    }

    /// At a site in between: ties a contract to the one that backs it.
    fn join_legs(&mut self, upstream: &Contract) {
        let Some((leg, onward)) = upstream.onward.split_first() else { return };
        let id = leg.proposal.id();
        let downstream = self.entry(id).unwrap_or_else(|| {
            let granted = Contract::new(leg.proposal.clone(), leg.grant.clone());
            let contract = Contract { onward: onward.into(), wholes: upstream.wholes.clone(), ..granted };
            self.timers.set(Timer::Consumed(id), self.now);
            Entry { is_doubted: true, ..Entry::new(contract) }
        });
        let has_ended = downstream.contract.receipt.is_some();
        self.ledger.insert(Entry { upstream: Some(upstream.id()), ..downstream });
        if has_ended {
            self.pass_receipt(id, upstream.id());
        }
    }
}
