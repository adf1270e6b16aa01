//! The consumer's side of a contract, up to the receipt: the permit, cancelling, and giving a job up for lost.

use intertie_protocol::{
    Contract, Fellow, Hash, JobId, Message, Permit, Progress, Proposal, Received, SiteId, Span, Status, Time,
    Want, Wish,
};

use super::interface::authorise;
use super::queue::Pursuit;
use super::timers::Timer;
use super::{Attempt, Dropped, Entry, JobState, Site};

/// How often a job that waits at a partner is asked after.
const ASK_EVERY: Span = Span::minutes(5);

/// So many unanswered permits count against a site that is connected.
const SILENCE: u32 = 3;

impl Site {
    pub(super) fn restore_consumed(&mut self, id: Hash) {
        let contract = &self.ledger.entry(id).contract;
        if contract.receipt.is_some() {
            self.collect(id);
        } else if contract.proposal.start_by > contract.proposal.permit_by
            && !contract.proposal.is_forwarded()
            && contract.proposal.appointment.is_none()
            && contract.provider() != self.me
        {
            self.queue.ahead.insert(contract.proposal.host(), id);
        }
        self.timers.set(Timer::Consumed(id), self.now);
    }

    pub(super) fn on_status(&mut self, from: SiteId, status: Status) -> Result<(), Dropped> {
        let Status { proposal, grant, progress, onward, wholes, original, certificates } = status;
        let id = proposal.id();
        authorise(
            proposal.provider == from && proposal.signer() == self.me,
            "a status of another's contract",
        )?;
        let known = self.entry(id);
        let granted = || Contract { onward, wholes, ..Contract::new(proposal, grant) };
        let contract = known.as_ref().map_or_else(granted, |entry| entry.contract.clone());
        if known.is_none() && self.queue.unanswered.get(&id) != Some(&contract.proposal) {
            self.peers.keys.verify(&contract.proposal, self.me)?;
        }
        let keys = self
            .peers
            .keys_with(&[&[self.me, from], &contract.proposal.onward[..]].concat(), &certificates)?;
        if known.is_none() {
            contract.verify_grant(&keys)?;
        }
        let receipt = if let (Progress::Ended(receipt), None) = (&progress, &contract.receipt) {
            Some(receipt)
        } else {
            None
        };
        receipt.iter().try_for_each(|receipt| contract.verify_receipt(receipt, original.as_ref(), &keys))?;
        self.learn(&certificates);
        if contract.received.is_some() {
            self.send_countersignature(&contract);
            return Ok(());
        }
        if known.is_none() && self.is_archived(&contract) {
            // Its provider has missed the countersignature, which is worth no new record.
            let received = receipt.map(|one| self.identity.key.sign(Received { receipt: one.id() }));
            self.send_countersignature(&Contract { received, ..contract });
            return Ok(());
        }
        if known.is_none() {
            self.adopt(contract);
        }
        if receipt.is_some() {
            self.ledger.edit(id).contract.original = original;
        }
        self.on_progress(id, progress);
        Ok(())
    }

    /// Stores a contract that a partner has granted. Its job takes it up if it is still free to.
    fn adopt(&mut self, contract: Contract) {
        let (id, proposal) = (contract.id(), contract.proposal.clone());
        self.ledger.insert(Entry::new(contract));
        if proposal.is_forwarded() {
            return self.grant_upstream(id);
        }
        self.queue.unanswered.remove(&id);
        let lead = (proposal.provider, proposal.host());
        let waiting = self.queue.waiting.get(&proposal.job);
        if waiting.is_some_and(|waiting| waiting.may_take(id, lead))
            && self.jobs[&proposal.job].next_attempt() == proposal.attempt
            && self.now < proposal.permit_by
        {
            self.pursue(
                proposal.job,
                Pursuit { contract: id, lead, give_up: proposal.permit_by },
                proposal.shape.total(),
            );
        }
    }

    pub(super) fn is_pursued(&self, job: JobId, contract: Hash) -> bool {
        self.queue
            .waiting
            .get(&job)
            .and_then(|waiting| waiting.offer)
            .is_some_and(|offer| offer.contract == contract)
    }

    pub(super) fn on_progress(&mut self, id: Hash, progress: Progress) {
        let live = self.ledger.annotate(id);
        let contract = &live.entry.contract;
        let (job, permitted) = (contract.proposal.job, contract.permit.is_some());
        if contract.receipt.is_some() {
            return;
        }
        let (start, is_wanted) = (contract.proposal.not_before, self.bookings.wanted.get(&id).copied());
        is_wanted.into_iter().for_each(|whole| self.timers.set(Timer::Whole(whole), self.now));
        if let Progress::Ended(receipt) = progress {
            return self.on_receipt(id, receipt);
        }
        // Messages may overtake each other, and a job that runs does not go back to waiting.
        let first = live.progress.is_none();
        if live.is_open() || matches!(progress, Progress::Noticed(..)) {
            live.progress = Some(progress.clone());
        }
        live.denied = false;
        let wish = live.entry.wish;
        if let Some(upstream) = live.entry.upstream {
            let newest = live.progress.clone().unwrap_or(progress);
            return self.pass_progress(upstream, newest);
        }
        match progress {
            Progress::Ready if is_wanted.is_some() => self.ledger.annotate(id).answered(),
            Progress::Ready if self.is_pursued(job, id) => {
                self.stop_pursuing(job);
                let proposal = self.ledger.entry(id).contract.proposal.clone();
                if self.backed_off(&self.jobs[&job].request, proposal.host()).is_none()
                    && self.may_permit(job, &proposal)
                {
                    self.permit(id, 0, vec![]);
                }
                self.send_want(id);
            }
            Progress::Ready => self.send_want(id),
            Progress::Staging if first && (is_wanted.is_some() || self.is_pursued(job, id)) => {
                self.ledger.annotate(id).expect_answer(self.now)
            }
            Progress::Queued(_) if permitted && wish == Wish::Run => {
                let live = self.ledger.annotate(id);
                live.answered();
                live.repeat_at = self.now.max(start) + ASK_EVERY;
                self.on_part_changed(job);
            }
            Progress::Running(since) | Progress::Noticed(since, _) if permitted => {
                let obeyed = wish != Wish::Reclaim || matches!(progress, Progress::Noticed(..));
                if wish != Wish::Cancel && obeyed {
                    self.ledger.annotate(id).answered();
                }
                self.note_start(job, id, since);
            }
            _ if first => self.send_want(id),
            _ => {}
        }
        self.watch_consumed(id);
    }

    fn note_start(&mut self, job: JobId, contract: Hash, since: Time) {
        let attempt = self.jobs.get(&job).and_then(|job| job.attempt_under(contract));
        if attempt.is_some_and(|attempt| attempt.started.is_none())
            && let Some(attempt) = &mut self.jobs.edit(job).attempt
        {
            attempt.started = Some(since);
            self.on_part_changed(job);
            self.queue.worth_offering = true;
        }
    }

    /// The quotas' last word, since they may have changed. A job that they do not allow is parked.
    pub(super) fn may_permit(&mut self, job: JobId, proposal: &Proposal) -> bool {
        let size = proposal.shape.total();
        let allowed = self.check_quota(&self.jobs[&job].request, size, proposal.end_by()).is_ok();
        if !allowed {
            self.park(job, size);
        }
        allowed
    }

    /// The only place where a permit is signed, for a partner or for this site itself. The job leaves the queue in
    /// the same batch, so it never has two.
    pub(super) fn permit(&mut self, id: Hash, rank: u32, fellows: Vec<Fellow>) {
        let proposal = self.ledger.entry(id).contract.proposal.clone();
        let (job, site, provider, number) =
            (proposal.job, proposal.host(), proposal.provider, proposal.attempt);
        let last = self.ledger.entry(id).contract.last().id();
        self.reputation.suspects.get_mut(&site).into_iter().for_each(|suspicion| suspicion.probe(self.now));
        assert_eq!(self.jobs[&job].state, JobState::Waiting, "a job has at most one open permit");
        self.dequeue(job);
        let permit = Permit { contract: last, site, job, attempt: number, issued: self.now, rank, fellows };
        self.ledger.edit(id).contract.permit = Some(self.identity.key.sign(permit));
        let job = self.jobs.edit(job);
        job.state = JobState::Placed;
        job.attempt = Some(Attempt { number, contract: id, site, provider, started: None, outcome: None });
        self.charge(id);
        self.watch_consumed(id);
    }

    /// Withdraws or cancels a contract that has a permit. One that has ended still brings its files home.
    pub(super) fn wish(&mut self, id: Hash, wish: Wish) {
        let contract = &self.ledger.entry(id).contract;
        if contract.receipt.is_some() {
            return;
        }
        if contract.provider() == self.me {
            self.obey(id, wish);
        } else {
            self.ledger.edit(id).wish = wish;
            self.ledger.annotate(id).answered();
            self.send_want(id);
        }
    }

    /// Frees what a partner holds, or is about to hold, for a proposal that no job pursues.
    pub(super) fn disown(&mut self, site: SiteId, contract: Hash) {
        if self.ledger.get(contract).is_some() {
            return self.send_want(contract);
        }
        self.send_wish(site, Want { contract, permit: None, task: None, wish: Wish::Cancel, received: None });
    }

    pub(super) fn send_want(&mut self, id: Hash) {
        let is_frozen = self.is_frozen(self.ledger.entry(id));
        let live = self.ledger.annotate(id);
        let Entry { contract, wish, upstream, .. } = live.entry.clone();
        let is_ready = live.progress == Some(Progress::Ready);
        let held =
            matches!(live.progress, Some(Progress::Queued(_) | Progress::Running(_) | Progress::Noticed(..)));
        if contract.receipt.is_some() || is_frozen || !self.peers.is_connected(contract.provider()) {
            live.answered();
            return self.watch_consumed(id);
        }
        // A site in between only asks, and once: it is for home to wish and to insist.
        if upstream.is_some() {
            live.answered()
        } else {
            live.expect_answer(self.now)
        }
        let job = contract.proposal.job;
        let task = self.placed_under(job, id).then(|| self.jobs[&job].task.clone());
        let is_pursued = self.is_pursued(job, id) || self.bookings.wanted.contains_key(&id);
        let wish = if task.is_some() || upstream.is_some() || is_pursued { wish } else { Wish::Cancel };
        // A job that is known only from a partner's ledger has no command, so a host that waits for one is let go.
        let is_blank =
            contract.proposal.work.is_some() && task.as_ref().is_some_and(|task| task.command.is_empty());
        let wish = if is_blank && is_ready { Wish::Cancel } else { wish };
        let task = task.filter(|_| !held && !is_blank);
        let (provider, permit) = (contract.provider(), contract.permit);
        self.send_wish(provider, Want { contract: id, permit, task, wish, received: None });
        self.watch_consumed(id);
    }

    pub(super) fn placed_under(&self, job: JobId, contract: Hash) -> bool {
        self.jobs
            .get(&job)
            .is_some_and(|job| job.state == JobState::Placed && job.attempt_under(contract).is_some())
    }

    pub(super) fn on_unknown(&mut self, from: SiteId, id: Hash) -> Result<(), Dropped> {
        if let Some(live) = self.ledger.get(id) {
            authorise(live.entry.contract.provider() == from, "a word on another site's contract")?;
            let upstream =
                live.entry.upstream.zip(live.entry.contract.proposal.path.iter().rev().nth(1).copied());
            self.ledger.annotate(id).denied = true;
            upstream.into_iter().for_each(|(contract, site)| self.send(site, Message::Unknown { contract }));
        }
        Ok(())
    }

    /// The next thing that happens to the contract if the provider says nothing.
    fn consumed_deadline(&self, id: Hash) -> Time {
        let contract = &self.ledger.entry(id).contract;
        match self.retained_until(id) {
            _ if contract.received.is_some() => Time::NEVER,
            Some(until) => until.max(self.surely_over(&contract.proposal)),
            None if self.placed_under(contract.proposal.job, id) => self.surely_over(&contract.proposal),
            None => Time::NEVER,
        }
    }

    pub(super) fn watch_consumed(&mut self, id: Hash) {
        let repeat_at = self.ledger.annotate(id).repeat_at;
        self.timers.set(Timer::Consumed(id), self.consumed_deadline(id).min(repeat_at));
    }

    pub(super) fn review_consumed(&mut self, id: Hash) {
        let Some(live) = self.ledger.get(id) else { return };
        let (contract, repeat) = (live.entry.contract.clone(), live.repeat_at <= self.now);
        let is_ignored = repeat && live.tries >= SILENCE && live.is_open() && live.entry.wish == Wish::Run;
        if is_ignored && self.placed_under(contract.proposal.job, id) {
            self.suspect(&contract);
        }
        if self.consumed_deadline(id) <= self.now {
            if contract.receipt.is_some() {
                return self
                    .countersign(id, Err("its files could not be fetched while they were kept".into()));
            }
            let cause = format!("{} sent no receipt in time", self.name_of(contract.proposal.host()));
            self.suspect(&contract);
            self.lose(contract.proposal.job, &cause);
        }
        if repeat {
            self.send_want(id);
        }
        self.watch_consumed(id);
    }
}
