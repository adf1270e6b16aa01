//! A job's time in the queue: coming in, keeping up with where it could run, and giving up.

use std::collections::BTreeMap;

use intertie_policy::Need;
use intertie_protocol::{JobId, Refusal, RuleName, SiteId, Span, Time, VoId};

use super::Jobs;
use super::batch::{consider_handover, skips_the_plan};
use super::deferral::held_too_long;
use super::queue::Waiting;
use super::quotas::REVIEW_QUOTAS_EVERY;
use crate::base::Base;
use crate::capacity::Holder;
use crate::config::SiteConfig;
use crate::consumer::Consumer;
use crate::eligibility::Eligibility;
use crate::facts::Fact;
use crate::records::{Binding, JobState};
use crate::timers::Timer;

/// How long a job goes on waiting once no site can serve it any more. A site's admin may only have made a mistake.
const UNSCHEDULABLE_FOR: Span = Span::hours(1);

impl Jobs {
    /// Puts a job back into the queue. It starts at home no sooner than `not_before`.
    pub(super) fn wait_again(&mut self, base: &mut Base, id: JobId, not_before: Time) {
        self.enqueue(base, id, self.eligibility_of(base, self.job(id)), not_before);
    }

    pub(super) fn enqueue(&mut self, base: &mut Base, id: JobId, eligible: Eligibility, not_before: Time) {
        if let Some(array) = self.job(id).array() {
            // Each task of Slurm's own array is held back by itself.
            if array.rest.is_none() && self.job(id).request.binding() != Binding::Slurm {
                self.defer(&mut base.cx, id);
            }
            return self.fill_soon(id);
        }
        if self.defer(&mut base.cx, id) {
            return;
        }
        let (job, size, is_hopeless) = (self.job(id), eligible.size(), eligible.is_hopeless());
        let (vo, group) = (job.request.vo, (job.request.vo, job.request.group.clone()));
        // The job goes behind its group's blocked jobs, so that small jobs do not starve a large job of its quota.
        let is_quota_blocked = !is_hopeless
            && (self.queue.has_blocked_jobs(&group)
                || base.vos.check_quota_now(&job.request, size, base.cx.now).is_err());
        let waiting = Waiting {
            order: job.order,
            since: base.cx.now,
            group,
            size,
            cost: size.cpus as f64 * job.request.duration.0 as f64,
            home: eligible.home,
            paused: eligible.paused.map(|(refusal, _)| refusal),
            away: eligible.away,
            is_quota_blocked,
            missed_turns: 0,
            proposal: None,
            backoffs: BTreeMap::new(),
            tries: Default::default(),
            unschedulable: None,
        };
        base.cx.timers.set(Timer::Job(id), job.wait_until);
        if is_quota_blocked {
            self.review_quota_soon(vo);
        }
        self.line_up(base, id, waiting, not_before);
        base.vos.report_soon(&mut base.cx, vo);
        if is_hopeless {
            self.mark_unschedulable(base, id, &eligible.refusals);
        }
    }

    /// Puts a job into its lanes, and gives it a place at home if it can run there.
    pub(super) fn line_up(&mut self, base: &mut Base, id: JobId, waiting: Waiting, not_before: Time) {
        let (job, now) = (self.job(id), base.cx.now);
        if waiting.is_quota_blocked {
            base.cx.timers.no_later_than(Timer::Quotas, now + REVIEW_QUOTAS_EVERY);
        } else if skips_the_plan(&base.cx.config, job, &waiting.home) {
            self.hand_over_from(&mut base.cx, id, not_before);
        } else if !waiting.home.is_empty() {
            let need = Need { fits: waiting.home.clone(), duration: job.request.duration, not_before };
            base.plan().enqueue(Holder::of(job), need, now);
            consider_handover(&mut base.cx, now);
        }
        // Adverts also say whether jobs wait for room at the partner.
        if !waiting.is_quota_blocked {
            base.cx.note(Fact::CapacityChanged);
        }
        self.queue.insert(id, waiting);
    }

    /// Takes a job out of its lanes and of its place at home. Its proposal to a partner stays open.
    pub(super) fn take_out(&mut self, base: &mut Base, id: JobId) -> Option<Waiting> {
        let waiting = self.queue.remove(id)?;
        if !waiting.is_quota_blocked {
            base.plan().remove(Holder::Job(waiting.order, id));
            self.batch.forget_due(waiting.order, id);
        }
        Some(waiting)
    }

    /// Withdraws a job's proposal to a partner, and takes the job out of its lanes and of its place at home.
    pub(super) fn step_out(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        id: JobId,
    ) -> Option<Waiting> {
        self.withdraw_proposal(base, consumer, id);
        self.take_out(base, id)
    }

    /// Ends a job's wait, if it is waiting.
    pub(super) fn dequeue(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        self.deferred.remove(&id);
        self.dependents.forget(id);
        base.capacity.stop_awaiting_room(id);
        if let Some(Waiting { group: (vo, _), is_quota_blocked, .. }) = self.step_out(base, consumer, id) {
            if is_quota_blocked {
                self.review_quota_soon(vo);
            }
            base.vos.report_soon(&mut base.cx, vo);
        }
        base.cx.timers.set(Timer::Job(id), Time::NEVER);
    }

    /// Works out anew where the waiting jobs of one VO or of all could run, after a card, an agreement or a charter has
    /// changed. Each keeps its place at home if it can.
    pub(crate) fn reroute_all(&mut self, base: &mut Base, consumer: &mut Consumer, vo: Option<VoId>) {
        for id in self.queue.oldest_first(vo) {
            self.reroute(base, consumer, id);
        }
    }

    /// Gives every waiting job a place in a new calendar.
    pub(crate) fn requeue_all(&mut self, base: &mut Base, consumer: &mut Consumer) {
        for id in self.queue.oldest_first(None) {
            self.requeue(base, consumer, id, self.eligibility_of(base, self.job(id)));
        }
    }

    pub(super) fn reroute(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        let (eligible, waiting) = (self.eligibility_of(base, self.job(id)), self.queue.of(id));
        if eligible.is_hopeless() || waiting.unschedulable.is_some() || waiting.home != eligible.home {
            return self.requeue(base, consumer, id, eligible);
        }
        let Some(waiting) = self.queue.remove(id) else { return };
        let leads_nowhere =
            waiting.proposal.is_some_and(|open| eligible.away.iter().all(|pool| pool.ends() != open.ends));
        let (size, paused) = (eligible.size(), eligible.paused.map(|(refusal, _)| refusal));
        self.queue
            .insert(id, Waiting { away: eligible.away, paused, size, backoffs: BTreeMap::new(), ..waiting });
        if leads_nowhere {
            self.withdraw_proposal(base, consumer, id);
        }
    }

    /// Queues a job afresh. If no site could serve it before and none can now, the time at which it fails stays as it was.
    fn requeue(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId, eligible: Eligibility) {
        let before = self.step_out(base, consumer, id).and_then(|waiting| waiting.unschedulable);
        self.enqueue(base, id, eligible, Time(0));
        if let (Some((until, _)), Some(Waiting { unschedulable: Some(now), .. })) =
            (before, self.queue.get_mut(id))
        {
            now.0 = until;
            base.cx.timers.no_later_than(Timer::Job(id), until);
        }
    }

    /// Notes that no site can serve the job any more, and sets the time at which it fails.
    pub(super) fn mark_unschedulable(&mut self, base: &mut Base, id: JobId, refusals: &[(SiteId, Refusal)]) {
        let note = format!("no site can serve it any more: {}", base.peers.list_refusals(refusals));
        let is_refused = refusals.iter().any(|(_, refusal)| refusal.rule == RuleName::BatchRefused);
        // The members of a bundle may still be served one by one.
        let fails_now =
            is_refused && self.has_no_second_try(id, base.cx.now) || self.job(id).bundle().is_some();
        let until = base.cx.now + if fails_now { Span::ZERO } else { UNSCHEDULABLE_FOR };
        if let Some(waiting) = self.queue.get_mut(id) {
            waiting.unschedulable = Some((until, note));
            base.cx.timers.no_later_than(Timer::Job(id), until);
        }
    }

    /// Looks at a waiting job whose timer has fired. Either its wait is over, or the partner that it has asked has not
    /// answered.
    pub(crate) fn review(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        if self.deferred.contains(&id) {
            return self.let_wait(base, consumer, id);
        }
        let Some(waiting) = self.queue.get(id) else { return self.peek_into(base, id) };
        let (job, now) = (self.job(id), base.cx.now);
        let until =
            waiting.unschedulable.as_ref().map_or(job.wait_until, |(until, _)| job.wait_until.min(*until));
        if now < until {
            if let Some(open) = waiting.proposal {
                // The partner's advert is no guide while it does not answer.
                base.routes.forget_advert(&mut base.cx, open.ends.0);
                self.back_off(
                    base,
                    consumer,
                    id,
                    open.ends,
                    Refusal::later(RuleName::SiteSilent, "it did not answer in time", None),
                );
            }
            base.cx.timers.no_later_than(Timer::Job(id), until);
        } else if now < job.wait_until && self.is_due_for_second_try(base, job) {
            self.requeue(base, consumer, id, self.eligibility_of(base, job));
        } else {
            let note = match &waiting.unschedulable {
                Some((_, cause)) => cause.clone(),
                None if job.is_held => held_too_long(&base.cx.config),
                None => found_no_place(&base.cx.config, &self.why_waiting(base, consumer, job).0),
            };
            // The tasks that would follow it are no different.
            if let Some(place) = job.place().filter(|_| job.request.binding() != Binding::Slurm) {
                self.end(base, consumer, place.array, JobState::Failed(now), note.clone());
            }
            self.end(base, consumer, id, JobState::Failed(now), note);
        }
    }
}

pub(crate) fn found_no_place(config: &SiteConfig, why: &str) -> String {
    format!("it found no place within {}: {why}", config.longest_wait)
}
