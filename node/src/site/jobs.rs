//! Home jobs: from submission to a permit, and from a receipt to their end.

use std::sync::Arc;

use intertie_policy::Need;
use intertie_protocol::{Ending, Hash, JobId, Outcome, Refusal, SiteId, Span, Task, Time, Wish};

use super::queue::{Prospects, Waiting};
use super::timers::{Timer, back_off};
use super::{Holder, Job, JobState, Request, Site};

/// So many lost or unstarted attempts end a job, since the cause is then likely its own.
const MOST_SETBACKS: u32 = 20;
/// How long a job outlasts the last site that could serve it, whose admin may only have made a mistake.
const STRANDED_FOR: Span = Span::hours(1);

#[derive(Clone, Debug)]
pub struct Submission {
    /// The same user and key name the same job, so that a retry is safe.
    pub key: String,
    pub request: Request,
    pub task: Task,
}

/// Why a submission made no job.
#[derive(Clone, Debug)]
pub enum Rejection {
    Invalid(String),
    /// The key belongs to this other job.
    KeyReused(JobId),
    Refused(Vec<(SiteId, Refusal)>),
}

impl Site {
    pub fn submit(&mut self, now: Time, submission: Submission) -> Result<JobId, Rejection> {
        self.set_time(now);
        let Submission { key, request, task } = submission;
        let id = JobId(Hash::of(&intertie_protocol::codec::encode(&(self.me, &request.user, key))).0);
        if let Some(job) = self.job(id) {
            let same = job.request == request && *job.task == Task { salt: job.task.salt, ..task };
            return if same { Ok(id) } else { Err(Rejection::KeyReused(id)) };
        }
        task.check().map_err(|invalid| Rejection::Invalid(invalid.to_string()))?;
        check_request(&request).map_err(|cause| Rejection::Invalid(cause.into()))?;
        if self.queue.waiting.len() >= self.policy.most_waiting {
            let reason =
                format!("{} jobs are waiting, the most that the site allows", self.policy.most_waiting);
            return Err(Rejection::Refused(vec![(self.me, Refusal::later("jobs.waiting", reason, None))]));
        }
        let prospects = self.prospects(&request);
        if prospects.is_hopeless() {
            return Err(Rejection::Refused(prospects.refusals));
        }
        // Tied to the clock, so that it keeps rising after a restart that finds no live job.
        self.queue.last_order = (self.queue.last_order + 1).max(self.now.0 << 12);
        let job = Job {
            id,
            order: self.queue.last_order,
            submitted: self.now,
            request,
            task: Arc::new(task),
            state: JobState::Waiting,
            wait_until: self.now + self.policy.longest_wait,
            cancelled: false,
            attempt: None,
            setbacks: 0,
            note: String::new(),
        };
        self.jobs.insert(id, job);
        self.enqueue(id, prospects, Time(0));
        Ok(id)
    }

    /// Does nothing to a job that is over.
    pub fn cancel(&mut self, now: Time, id: JobId) {
        self.set_time(now);
        if !self.jobs.get(&id).is_some_and(Job::is_live) {
            return;
        }
        let job = self.jobs.edit(id);
        job.cancelled = true;
        match (job.state, &job.attempt) {
            (JobState::Placed, Some(attempt)) => {
                let contract = attempt.contract;
                self.wish(contract, Wish::Cancel);
            }
            _ => self.end_job(id, JobState::Cancelled(self.now), String::new()),
        }
    }

    pub(super) fn restore_job(&mut self, job: Job) {
        let (id, state) = (job.id, job.state);
        self.queue.last_order = self.queue.last_order.max(job.order);
        self.jobs.restore(id, job);
        if state == JobState::Waiting {
            self.wait_again(id, Time(0));
        }
    }

    fn wait_again(&mut self, id: JobId, not_before: Time) {
        self.enqueue(id, self.prospects(&self.jobs[&id].request), not_before);
    }

    fn enqueue(&mut self, id: JobId, prospects: Prospects, not_before: Time) {
        let hopeless = prospects.is_hopeless();
        let job = &self.jobs[&id];
        let at_home = !prospects.home.is_empty();
        if at_home {
            let need = Need { fits: prospects.home, duration: job.request.duration, not_before };
            self.planner.enqueue(Holder::Job(job.order, id), need, self.now);
            self.adverts.stale = true;
        }
        let (routes, rebuffs) = (prospects.routes, Default::default());
        self.queue
            .insert(id, Waiting { order: job.order, at_home, routes, offer: None, rebuffs, stranded: None });
        self.timers.set(Timer::Job(id), job.wait_until);
        if hopeless {
            self.strand(id, &prospects.refusals);
        }
    }

    /// Takes a job out of the queue, and walks away from the contract that it was after.
    pub(super) fn dequeue(&mut self, id: JobId) {
        self.walk_away(id);
        self.timers.set(Timer::Job(id), Time::NEVER);
        if let Some(waiting) = self.queue.remove(id) {
            self.planner.remove(Holder::Job(waiting.order, id));
            self.adverts.stale = true;
        }
    }

    /// After a card or an agreement has changed.
    pub(super) fn reroute_waiting_jobs(&mut self) {
        for id in self.queue.waiting.keys().copied().collect::<Vec<_>>() {
            let prospects = self.prospects(&self.jobs[&id].request);
            let hopeless = prospects.is_hopeless();
            let Some(waiting) = self.queue.remove(id) else { continue };
            let (routes, stranded) = (prospects.routes, waiting.stranded.filter(|_| hopeless));
            self.queue.insert(id, Waiting { routes, rebuffs: Default::default(), stranded, ..waiting });
            if hopeless {
                self.strand(id, &prospects.refusals);
            }
        }
    }

    pub(super) fn strand(&mut self, id: JobId, refusals: &[(SiteId, Refusal)]) {
        let note = format!("no site can serve it any more: {}", self.list_refusals(refusals));
        self.walk_away(id);
        let Some(waiting) = self.queue.waiting.get_mut(&id) else { return };
        let until = waiting.stranded.take().map_or(self.now + STRANDED_FOR, |(until, _)| until);
        waiting.stranded = Some((until, note));
        self.timers.no_later_than(Timer::Job(id), until);
    }

    pub(super) fn review_job(&mut self, id: JobId) {
        let Some(waiting) = self.queue.waiting.get(&id) else { return };
        let mut wait_until = self.jobs[&id].wait_until;
        let mut note = format!("it found no place within {}", self.policy.longest_wait);
        if let Some((until, cause)) = &waiting.stranded {
            (wait_until, note) = (wait_until.min(*until), cause.clone());
        }
        if self.now >= wait_until {
            return self.end_job(id, JobState::Failed(self.now), note);
        }
        if let Some(offer) = waiting.offer {
            // Its advert is no guide while it does not answer.
            self.adverts.forget(offer.site);
            self.rebuff(id, offer.site, Refusal::later("site.silent", "it did not answer in time", None));
        }
        self.timers.no_later_than(Timer::Job(id), wait_until);
    }

    fn end_job(&mut self, id: JobId, state: JobState, note: String) {
        self.dequeue(id);
        let job = self.jobs.edit(id);
        (job.state, job.note) = (state, note);
    }

    /// Applies a contract's outcome to its job, unless a newer attempt has been made. A receipt that comes after
    /// the job was taken for lost replaces that.
    pub(super) fn conclude(
        &mut self,
        id: JobId,
        contract: Hash,
        outcome: &Outcome,
        files: Result<(), String>,
    ) {
        let Some(job) = self.job(id).filter(|job| job.attempt_under(contract).is_some()) else { return };
        let state = job.state;
        let unfinished = matches!(outcome.ending, Ending::NotStarted | Ending::Lost);
        if !(matches!(state, JobState::Placed | JobState::Lost(_))
            || state == JobState::Waiting && !unfinished)
        {
            return;
        }
        self.jobs.insert(id, job);
        let job = self.jobs.edit(id);
        if let Some(attempt) = &mut job.attempt {
            attempt.started = outcome.started.or(attempt.started);
            attempt.outcome = Some(outcome.clone());
        }
        let (cancelled, ended) = (job.cancelled, outcome.ended);
        let (state, cause) = match outcome.ending {
            Ending::NotStarted if cancelled => (JobState::Cancelled(ended), String::new()),
            Ending::NotStarted if state == JobState::Placed => {
                let withdrawn = self.ledger.entry(contract).wish == Wish::Withdraw;
                return self.try_again(id, !withdrawn, &outcome.note);
            }
            Ending::NotStarted => (JobState::Failed(ended), "it never started".into()),
            Ending::Lost if state == JobState::Placed => return self.lose(id, "its site lost track of it"),
            Ending::Lost => (state, "its site lost track of it".into()),
            Ending::Exited(0) if files.is_ok() => (JobState::Done(ended), String::new()),
            Ending::Exited(_) => (JobState::Failed(ended), String::new()),
            Ending::Signalled(signal) => (JobState::Failed(ended), format!("signal {signal} ended it")),
            Ending::TimedOut => {
                (JobState::Failed(ended), format!("it reached its time limit of {}", job.request.duration))
            }
            Ending::OutOfMemory => {
                (JobState::Failed(ended), "it exceeded its memory; ask for more with --memory".into())
            }
            Ending::OutputLimit => (JobState::Failed(ended), "it exceeded its output limit".into()),
            Ending::Preempted => (JobState::Failed(ended), "its site reclaimed the capacity".into()),
            Ending::Cancelled if cancelled => (JobState::Cancelled(ended), String::new()),
            Ending::Cancelled => (JobState::Failed(ended), "its site ended it".into()),
        };
        let notes = [cause, outcome.note.clone(), files.err().unwrap_or_default()];
        let note = notes.into_iter().filter(|note| !note.is_empty()).collect::<Vec<_>>().join("; ");
        self.end_job(id, state, note);
    }

    /// For a placed job that is surely not running any more, and of whose end nothing is known.
    pub(super) fn lose(&mut self, id: JobId, cause: &str) {
        let job = &self.jobs[&id];
        if job.request.rerun && !job.cancelled && job.setbacks < MOST_SETBACKS {
            return self.try_again(id, true, cause);
        }
        self.end_job(id, JobState::Lost(self.now), format!("{cause}; it may have run"));
    }

    fn try_again(&mut self, id: JobId, setback: bool, cause: &str) {
        let job = self.jobs.edit(id);
        job.setbacks += u32::from(setback);
        if job.setbacks > MOST_SETBACKS {
            let note = format!("it did not start in {MOST_SETBACKS} attempts; the last: {cause}");
            return self.end_job(id, JobState::Failed(self.now), note);
        }
        job.state = JobState::Waiting;
        job.wait_until = self.now + self.policy.longest_wait;
        let last = job.attempt.as_ref().map(|attempt| attempt.site).filter(|_| setback);
        let pause = back_off(job.setbacks);
        self.wait_again(id, if last == Some(self.me) { self.now + pause } else { self.now });
        if let Some(site) = last {
            self.avoid(id, site, Refusal::later("site.attempt", cause, None), pause);
        }
    }
}

fn check_request(request: &Request) -> Result<(), &'static str> {
    let demand = request.demand;
    let rules = [
        (demand.cpus > 0 && demand.nodes > 0, "a job needs at least one CPU and one node"),
        (demand.memory != Some(0), "a job needs some memory; name none to get its CPUs' share"),
        (request.duration >= Span::seconds(1), "a job's time must be at least 1s"),
        (request.user.len() <= 255, "a user's name may have 255 bytes"),
        (request.name.as_ref().is_none_or(|name| name.len() <= 255), "a job's name may have 255 bytes"),
    ];
    rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, cause)| Err(cause))
}
