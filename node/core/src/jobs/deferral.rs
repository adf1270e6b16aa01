//! Jobs that may not start yet, because they are held, their begin time has not come, or a script that they depend on has no
//! contract. Such a job is in no queue, so it has no place at home, uses no quota and is offered to nobody.

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{JobId, Refusal, RuleName, Time, Wish};

use super::{Jobs, wait_ends};
use crate::base::Base;
use crate::config::SiteConfig;
use crate::consumer::Consumer;
use crate::context::Context;
use crate::facts::Fact;
use crate::records::{Job, JobState, Role};
use crate::timers::Timer;

pub(super) fn held_too_long(config: &SiteConfig) -> String {
    format!(
        "it was held, or waited for another job, for longer than the site's limit of {}",
        config.longest_wait
    )
}

impl Jobs {
    pub(crate) fn is_deferred(&self, id: JobId) -> bool {
        self.deferred.contains(&id)
    }

    /// Why the job may not start yet.
    pub(super) fn deferral(&self, cx: &Context, job: &Job) -> Option<Refusal> {
        if job.is_held && !is_planted(Bug::HoldIgnored) {
            let reason = format!("it is held; `intertie job release {}` lets it start", job.id.short());
            return Some(Refusal::later(RuleName::JobHeld, reason, None));
        }
        if let Some((refusal, _)) = self.dependency_in_the_way(cx, job) {
            return Some(refusal);
        }
        if let Some(parent) = self.unplaced_parent(job) {
            let reason =
                format!("it depends on job {}, which has yet to be let into Slurm's queue", parent.short());
            return Some(Refusal::later(RuleName::JobDependency, reason, None));
        }
        let Some(begin) = job.request.begin.filter(|begin| *begin > cx.now) else {
            let most = self.limit_reached(job.place()?.array, Some(job.id))?;
            return Some(Refusal::later(
                RuleName::JobDependency,
                format!("its array runs at most {most} tasks at once"),
                None,
            ));
        };
        Some(Refusal::later(RuleName::JobBegin, format!("it may not begin before {begin:.0}"), Some(begin)))
    }

    /// Sets aside a job that is about to be queued, if it may not start yet, and says whether it did.
    pub(crate) fn defer(&mut self, cx: &mut Context, id: JobId) -> bool {
        let job = self.job(id);
        if self.deferral(cx, job).is_none() {
            return false;
        }
        // All jobs that wait for other scripts are looked at in the same instant, so that an array's tasks keep their order.
        let next_look = Time((cx.now.0 / 1000 + 1) * 1000);
        let next_look = if job.request.slurm_id().is_some() { next_look } else { Time::NEVER };
        let begin = job.request.begin.filter(|begin| *begin > cx.now).unwrap_or(next_look);
        let awaited = self.dependency_in_the_way(cx, job).map(|(_, until)| until);
        let begin = awaited.unwrap_or(if job.is_held { Time::NEVER } else { begin });
        cx.timers.set(Timer::Job(id), begin.min(job.wait_until));
        if let Some(array) = job.of_array() {
            self.arrays.freshen(array, id);
        }
        self.deferred.insert(id);
        true
    }

    /// Lets a waiting job into the queue, or sets it aside if it may not start yet. This is done when the job is new, and
    /// again whenever something that has kept it back may have changed.
    pub(super) fn let_wait(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        self.replace_soon(id);
        self.look_again(base, consumer, id);
    }

    /// Does that while the job's array is being filled.
    pub(super) fn look_again(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        if let Err(why) = self.review_dependency(&mut base.cx, id) {
            return self.end(base, consumer, id, JobState::Cancelled(base.cx.now), why);
        }
        self.gather_if_due(&mut base.cx, id);
        if base.cx.now >= self.job(id).wait_until {
            return self.end(
                base,
                consumer,
                id,
                JobState::Failed(base.cx.now),
                held_too_long(&base.cx.config),
            );
        }
        self.deferred.remove(&id);
        base.cx.timers.set(Timer::Job(id), Time::NEVER);
        if self.job(id).coallocation().is_some() {
            base.cx.note(Fact::CoallocationWaits(id));
        } else {
            self.wait_again(base, id, Time(0));
        }
    }

    /// Holds a job that has not started, or releases it. A job that is booked somewhere is taken back when it is held,
    /// unless it starts before its host hears of that.
    pub(crate) fn set_held(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        id: JobId,
        is_held: bool,
    ) -> Result<(), Refusal> {
        let refuse = |why: &str| Err(Refusal::never(RuleName::JobState, format!("job {} {why}", id.short())));
        let Some(job) = self.get(id).filter(|job| job.is_live() && !job.cancelled) else {
            return refuse("is over");
        };
        if job.array().is_some() {
            self.set_children_held(base, consumer, id, is_held);
        }
        let job = self.job(id);
        if job.is_held == is_held {
            return Ok(());
        } else if job.is_running() && is_held {
            return refuse("has started; it can only be cancelled");
        } else if job.state == JobState::Placed && job.role != Role::Single {
            return refuse("is booked for a set start; it can only be cancelled");
        }
        let job = self.all.edit(id);
        (job.is_held, job.wait_until) = (is_held, wait_ends(&base.cx, &job.request));
        let Some(contract) = job.current_attempt().map(|attempt| attempt.contract) else {
            self.dequeue(base, consumer, id);
            self.let_wait(base, consumer, id);
            return Ok(());
        };
        if is_held && base.contracts.get(contract).is_some_and(|entry| entry.wish == Wish::Run) {
            consumer.wish(base, contract, Wish::Withdraw);
        }
        Ok(())
    }
}
