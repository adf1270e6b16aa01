//! A job's time in the queue: its place at home, being held back by a quota, and giving up.

use std::cell::RefCell;
use std::collections::BTreeSet;

use intertie_policy::{Denial, Need, fair_order};
use intertie_protocol::{Amount, JobId, Refusal, SiteId, Span, Tally, Time, VoId};

use super::prospects::Prospects;
use super::queue::{Lane, Waiting};
use super::timers::Timer;
use super::usage::ask;
use super::{Holder, Job, JobState, Site};

/// How long a job outlasts the last site that could serve it, whose admin may only have made a mistake.
const STRANDED_FOR: Span = Span::hours(1);
/// Jobs that have passed a quota may be stuck behind a silent site, so those behind them are looked at again.
const GATE_EVERY: Span = Span::minutes(1);
/// How often a job tries again at home while the disk has no room for it.
const ROOM_EVERY: Span = Span::seconds(3);
/// From a proposal to the end of its start window, without inputs.
pub(super) const START_WITHIN: Span = Span::seconds(90);

impl Site {
    pub(super) fn wait_again(&mut self, id: JobId, not_before: Time) {
        self.enqueue(id, self.prospects_of(&self.jobs[&id]), not_before);
    }

    /// Whether the quotas would let the job start now.
    pub(super) fn gate(&self, job: &Job, size: Amount) -> Result<(), Denial> {
        self.check_quota(&job.request, size, self.now + START_WITHIN + job.request.duration)
    }

    pub(super) fn enqueue(&mut self, id: JobId, prospects: Prospects, not_before: Time) {
        if self.defer(id) {
            return;
        }
        let (job, size, hopeless) = (&self.jobs[&id], prospects.size(), prospects.is_hopeless());
        let (vo, account) = (job.request.vo, (job.request.vo, job.request.group.clone()));
        // Behind its group's parked jobs, so that small ones do not starve a large one of its quota.
        let behind =
            self.queue.lanes.get(&Lane::Parked(vo)).is_some_and(|accounts| accounts.contains_key(&account));
        let waiting = Waiting {
            order: job.order,
            since: self.now,
            bound_for: None,
            account,
            size,
            cost: size.cpus as f64 * job.request.duration.0 as f64,
            home: prospects.home,
            paused: prospects.paused.map(|(refusal, _)| refusal),
            routes: prospects.routes,
            parked: !hopeless && (behind || self.gate(job, size).is_err()),
            offer: None,
            rebuffs: Default::default(),
            stranded: None,
        };
        self.timers.set(Timer::Job(id), job.wait_until);
        if waiting.parked {
            self.queue.gates.insert(vo);
        }
        self.line_up(id, waiting, not_before);
        self.report_soon(vo);
        if hopeless {
            self.strand(id, &prospects.refusals);
        }
    }

    fn line_up(&mut self, id: JobId, waiting: Waiting, not_before: Time) {
        if waiting.parked {
            self.timers.no_later_than(Timer::Gates, self.now + GATE_EVERY);
        } else if self.skips_the_plan(&self.jobs[&id], &waiting.home) {
            self.batch.due.insert((waiting.order, id), not_before);
            self.consider_handover(not_before.max(self.now));
        } else if !waiting.home.is_empty() {
            let need =
                Need { fits: waiting.home.clone(), duration: self.jobs[&id].request.duration, not_before };
            self.planner.enqueue(Holder::Job(waiting.order, id), need, self.now);
            self.consider_handover(self.now);
        }
        self.adverts.stale |= !waiting.parked;
        self.queue.insert(id, waiting);
    }

    /// Takes a job out of the queue, and walks away from the contract that it was after.
    fn step_out(&mut self, id: JobId) -> Option<Waiting> {
        self.walk_away(id);
        let waiting = self.queue.remove(id)?;
        self.planner.remove(Holder::Job(waiting.order, id));
        self.batch.due.remove(&(waiting.order, id));
        self.adverts.stale |= !waiting.parked;
        Some(waiting)
    }

    pub(super) fn dequeue(&mut self, id: JobId) {
        self.queue.deferred.remove(&id);
        self.queue.short_of_room.remove(&id);
        if let Some(Waiting { account: (vo, _), parked, .. }) = self.step_out(id) {
            self.queue.gates.extend(parked.then_some(vo));
            self.report_soon(vo);
        }
        self.timers.set(Timer::Job(id), Time::NEVER);
    }

    /// For a job that was about to take `size`, which its quotas do not allow now.
    pub(super) fn park(&mut self, id: JobId, size: Amount) {
        if let Some(waiting) = self.step_out(id) {
            self.line_up(id, Waiting { parked: true, size, ..waiting }, Time(0));
            self.queue.reclaims.insert(self.jobs[&id].request.vo);
        }
    }

    /// For a job that was about to start at home, where the disk has no room for it now. Its offers to partners go on.
    pub(super) fn wait_for_room(&mut self, id: JobId) {
        if let Some(waiting) = self.queue.remove(id) {
            self.planner.remove(Holder::Job(waiting.order, id));
            self.batch.due.remove(&(waiting.order, id));
            let request = &self.jobs[&id].request;
            self.queue.short_of_room.insert(id, super::room::needed(request.inputs, request.disk));
            self.line_up(id, waiting, self.now + ROOM_EVERY);
        }
    }

    pub(super) fn review_gates(&mut self) {
        let parked = self
            .queue
            .lanes
            .keys()
            .filter_map(|lane| if let Lane::Parked(vo) = lane { Some(*vo) } else { None });
        self.queue.gates.extend(parked.collect::<Vec<_>>());
    }

    pub(super) fn open_gates(&mut self) {
        for vo in std::mem::take(&mut self.queue.gates) {
            for id in self.passing(vo) {
                self.queue
                    .remove(id)
                    .into_iter()
                    .for_each(|waiting| self.line_up(id, Waiting { parked: false, ..waiting }, Time(0)));
            }
            if self.queue.lanes.contains_key(&Lane::Parked(vo)) {
                self.timers.no_later_than(Timer::Gates, self.now + GATE_EVERY);
                self.queue.reclaims.insert(vo);
            }
        }
    }

    /// The parked jobs of a VO that fit its quotas together, in their turn.
    fn passing(&mut self, vo: VoId) -> Vec<JobId> {
        let accounts: Vec<_> = self.queue.accounts(&Lane::Parked(vo)).collect();
        let ranks = self.ranks(accounts.iter().map(|(account, _)| *account));
        let Some(quotas) = self.vos.get_mut(&vo).map(|vo| &mut vo.quotas) else { return vec![] };
        let mut passed = Vec::new();
        // Jobs within their own group's quota go first. Otherwise one that borrows would take what has just been
        // reclaimed for such a job, and be ended for it in turn.
        for may_borrow in [false, true] {
            let (crowded, earlier) = (RefCell::new(BTreeSet::new()), BTreeSet::from_iter(passed.clone()));
            let queues = accounts.iter().map(|(account, jobs)| {
                let crowded = &crowded;
                let open = jobs
                    .iter()
                    .take(self.policy.plan_depth)
                    .take_while(move |_| !crowded.borrow().contains(account));
                self.queue.costed(open)
            });
            let mut has_borrowers = false;
            for id in
                fair_order(ranks.iter().cloned().zip(queues).collect()).filter(|id| !earlier.contains(id))
            {
                let (Waiting { account, size, .. }, duration) =
                    (&self.queue.waiting[&id], self.jobs[&id].request.duration);
                match quotas.check(&account.1, ask(*size, duration), self.now + START_WITHIN + duration) {
                    Ok(()) if !may_borrow && quotas.is_borrowing(&account.1, Tally::holding(*size)) => {
                        has_borrowers = true;
                        crowded.borrow_mut().insert(account);
                    }
                    Ok(()) => {
                        quotas.hold(&account.1, Tally::holding(*size));
                        passed.push(id);
                    }
                    Err(denial) => crowded.borrow_mut().extend(denial.crowded.then_some(account)),
                }
            }
            if !has_borrowers {
                break;
            }
        }
        for Waiting { account, size, .. } in passed.iter().map(|id| &self.queue.waiting[id]) {
            quotas.release(&account.1, Tally::holding(*size));
        }
        passed
    }

    /// After a card, an agreement or one VO's charter has changed.
    pub(super) fn reroute_waiting_jobs(&mut self, vo: Option<VoId>) {
        self.waiting_in_order(vo).into_iter().for_each(|(_, id)| self.reroute(id, false));
    }

    fn waiting_in_order(&self, vo: Option<VoId>) -> Vec<(u64, JobId)> {
        let concerned =
            self.queue.waiting.iter().filter(|(_, waiting)| vo.is_none_or(|vo| waiting.account.0 == vo));
        let mut jobs: Vec<_> = concerned.map(|(id, waiting)| (waiting.order, *id)).collect();
        jobs.sort();
        jobs
    }

    /// After room has gone that they were planned in.
    pub(super) fn replan_waiting_jobs(&mut self) {
        let jobs = self.waiting_in_order(None);
        jobs.iter().for_each(|(order, id)| self.planner.remove(Holder::Job(*order, *id)));
        jobs.into_iter().for_each(|(_, id)| self.reroute(id, true));
    }

    /// The job keeps its place at home if it can, unless it is to be `replanned`.
    pub(super) fn reroute(&mut self, id: JobId, replanned: bool) {
        let prospects = self.prospects_of(&self.jobs[&id]);
        let (waiting, size) = (&self.queue.waiting[&id], prospects.size());
        if replanned
            || prospects.is_hopeless()
            || waiting.stranded.is_some()
            || waiting.home != prospects.home
        {
            let since = self.step_out(id).and_then(|waiting| waiting.stranded);
            self.enqueue(id, prospects, Time(0));
            if let (Some((until, _)), Some(Waiting { stranded: Some(stranded), .. })) =
                (since, self.queue.waiting.get_mut(&id))
            {
                stranded.0 = until;
                self.timers.no_later_than(Timer::Job(id), until);
            }
        } else if let Some(waiting) = self.queue.remove(id) {
            let offer = waiting
                .offer
                .filter(|offer| !prospects.routes.iter().any(|route| route.lead() == offer.lead));
            let paused = prospects.paused.map(|(refusal, _)| refusal);
            self.queue.insert(
                id,
                Waiting { routes: prospects.routes, paused, size, rebuffs: Default::default(), ..waiting },
            );
            offer.into_iter().for_each(|_| self.walk_away(id));
        }
    }

    pub(super) fn strand(&mut self, id: JobId, refusals: &[(SiteId, Refusal)]) {
        let note = format!("no site can serve it any more: {}", self.list_refusals(refusals));
        let is_refused = refusals.iter().any(|(_, refusal)| refusal.rule == Refusal::BY_BATCH_SYSTEM);
        let until =
            self.now + if is_refused && self.has_no_second_try(id) { Span::ZERO } else { STRANDED_FOR };
        if let Some(waiting) = self.queue.waiting.get_mut(&id) {
            waiting.stranded = Some((until, note));
            self.timers.no_later_than(Timer::Job(id), until);
        }
    }

    pub(super) fn review_job(&mut self, id: JobId) {
        if self.queue.deferred.contains(&id) {
            return self.review_deferred(id);
        }
        let Some(waiting) = self.queue.waiting.get(&id) else { return };
        let job = &self.jobs[&id];
        let wait_until =
            waiting.stranded.as_ref().map_or(job.wait_until, |(until, _)| job.wait_until.min(*until));
        if self.now >= wait_until && self.now < job.wait_until && self.is_due_for_second_try(job) {
            return self.reroute(id, true);
        } else if self.now >= wait_until {
            let waited = || {
                if job.is_held {
                    return self.held_too_long();
                }
                format!("it found no place within {}: {}", self.policy.longest_wait, self.why_waiting(job).0)
            };
            let note = waiting.stranded.as_ref().map_or_else(waited, |(_, cause)| cause.clone());
            return self.end_job(id, JobState::Failed(self.now), note);
        }
        if let Some(offer) = waiting.offer {
            // Its advert is no guide while it does not answer.
            self.adverts.forget(offer.lead.0);
            self.rebuff(id, offer.lead, Refusal::later("site.silent", "it did not answer in time", None));
        }
        self.timers.no_later_than(Timer::Job(id), wait_until);
    }
}
