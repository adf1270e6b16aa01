//! Jobs that may not start yet, because they are held, their begin time has not come, or a script that they depend on
//! has no contract. Such a job is in no queue, so it has no place at home, uses no quota and is offered to nobody.

use intertie_protocol::{Hash, JobId, Refusal, Time, Wish};

use super::timers::Timer;
use super::{Job, JobState, Role, Site};

impl Site {
    /// Why the job may not start yet.
    pub(super) fn deferral(&self, job: &Job) -> Option<Refusal> {
        if job.is_held {
            let reason = format!("it is held; `intertie job release {}` lets it start", job.id.short());
            return Some(Refusal::later("job.held", reason, None));
        }
        if let Some(parent) = self.unplaced_parent(job) {
            let reason =
                format!("it depends on job {}, which has yet to be let into Slurm's queue", parent.short());
            return Some(Refusal::later("job.dependency", reason, None));
        }
        let begin = job.request.begin.filter(|begin| *begin > self.now)?;
        Some(Refusal::later("job.begin", format!("it may not begin before {begin:.0}"), Some(begin)))
    }

    /// Sets aside a job that is about to be queued, if it may not start yet, and says whether it did.
    pub(super) fn defer(&mut self, id: JobId) -> bool {
        let job = &self.jobs[&id];
        if self.deferral(job).is_none() {
            return false;
        }
        // All that wait for other scripts are looked at in the same instant, so that an array's tasks keep their order.
        let next_look = Time((self.now.0 / 1000 + 1) * 1000);
        let begin = job.request.begin.filter(|begin| *begin > self.now).unwrap_or(next_look);
        let begin = if job.is_held { Time::NEVER } else { begin };
        self.timers.set(Timer::Job(id), begin.min(job.wait_until));
        self.queue.deferred.insert(id);
        true
    }

    pub(super) fn held_too_long(&self) -> String {
        format!(
            "it was held, or waited for another job, for longer than the site's limit of {}",
            self.policy.longest_wait
        )
    }

    /// For a job that has been set aside, when its time has come or it has been released.
    pub(super) fn review_deferred(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        if self.now >= job.wait_until {
            return self.end_job(id, JobState::Failed(self.now), self.held_too_long());
        }
        self.queue.deferred.remove(&id);
        self.timers.set(Timer::Job(id), Time::NEVER);
        if job.whole().is_some() { self.line_up_whole(id) } else { self.wait_again(id, Time(0)) }
    }

    /// Holds a job that has not started, or releases it. One that is booked somewhere is taken back, unless it starts
    /// before its host hears of that.
    pub fn set_held(&mut self, now: Time, id: JobId, is_held: bool) -> Result<(), Refusal> {
        self.set_time(now);
        let refuse = |why: &str| Err(Refusal::never("job.state", format!("job {} {why}", id.short())));
        let Some(job) = self.jobs.get(&id).filter(|job| job.is_live() && !job.cancelled) else {
            return refuse("is over");
        };
        match (job.state, &job.role) {
            _ if job.is_held == is_held => return Ok(()),
            _ if job.is_running() && is_held => return refuse("has started; it can only be cancelled"),
            (JobState::Placed, Role::Whole(_) | Role::Part(_)) => {
                return refuse("is booked for a set start; it can only be cancelled");
            }
            _ => {}
        }
        let wait_until = self.now.max(job.request.begin.unwrap_or_default()) + self.policy.longest_wait;
        let job = self.jobs.edit(id);
        (job.is_held, job.wait_until) = (is_held, wait_until);
        match job.current_attempt().map(|attempt| attempt.contract) {
            Some(contract) => self.take_back_held(contract, is_held),
            None => {
                if job.whole().is_some() {
                    self.leave_off(id);
                }
                self.dequeue(id);
                self.review_deferred(id);
            }
        }
        Ok(())
    }

    fn take_back_held(&mut self, contract: Hash, is_held: bool) {
        if is_held && self.ledger.get(contract).is_some_and(|live| live.entry.wish == Wish::Run) {
            self.wish(contract, Wish::Withdraw);
        }
    }
}
