//! Pools whose batch system has had a job in its queue, and has said that it will never start it.

use intertie_protocol::{JobId, Name, Proposal, Refusal, SiteId, Span, Time};

use super::Jobs;
use crate::base::Base;
use crate::consumer::Consumer;
use crate::context::Context;
use crate::eligibility::Eligibility;
use crate::records::Job;
use crate::timers::Timer;

/// How long a job stays away from a pool whose batch system has refused it.
pub const STAYS_AWAY: Span = Span::hours(1);
/// A job that is younger than this has lost little if it fails at its first refusal.
pub const JUST_SUBMITTED: Span = Span::minutes(10);

pub(super) struct Refused {
    host: SiteId,
    pool: Name,
    until: Time,
    refusal: Refusal,
    /// Whether the pool had refused the job before.
    is_repeated: bool,
}

impl Jobs {
    /// Keeps a job from the pool of this proposal, whose batch system has refused it for good.
    pub(super) fn stay_away(&mut self, cx: &mut Context, proposal: &Proposal, refusal: Refusal) {
        let (host, pool, until) = (proposal.host(), proposal.pool.clone(), cx.now + STAYS_AWAY);
        let refused = self.refused.entry(proposal.job).or_default();
        let is_repeated =
            refused.extract_if(.., |earlier| (earlier.host, &earlier.pool) == (host, &pool)).count() > 0;
        refused.push(Refused { host, pool, until, refusal, is_repeated });
        cx.timers.no_later_than(Timer::Refused(proposal.job), until);
    }

    /// Gives a waiting job back the pools from which it has stayed away for long enough. A job that has no other pool gets
    /// its second try when it would otherwise fail.
    pub(crate) fn reopen_pools(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        let ends = self.refused.get(&id).into_iter().flatten().map(|refused| refused.until);
        let next = ends.filter(|until| *until > base.cx.now).min();
        base.cx.timers.set(Timer::Refused(id), next.unwrap_or(Time::NEVER));
        if self.queue.get(id).is_some_and(|waiting| waiting.unschedulable.is_none()) {
            self.reroute(base, consumer, id);
            self.offer_soon();
        }
    }

    /// Whether a job that a batch system has refused, and that no site can serve, fails without a second try. The batch
    /// system's limit may be temporary, but a user who has just submitted the job should hear of it at once.
    pub(super) fn has_no_second_try(&self, id: JobId, now: Time) -> bool {
        now - self.job(id).submitted < JUST_SUBMITTED
            || self.refused.get(&id).is_some_and(|all| all.iter().all(|one| one.is_repeated))
    }

    /// Whether a pool that has refused the job may now be tried again.
    pub(super) fn is_due_for_second_try(&self, base: &Base, job: &Job) -> bool {
        let has_lapsed =
            |all: &Vec<Refused>| all.iter().any(|one| one.until <= base.cx.now && !one.is_repeated);
        self.refused.get(&job.id).is_some_and(has_lapsed) && !self.eligibility_of(base, job).is_hopeless()
    }

    /// Where the job could run, without the pools that have refused it.
    pub(super) fn eligibility_of(&self, base: &Base, job: &Job) -> Eligibility {
        let mut eligible = Eligibility::of(base, &job.request);
        let refused = self.refused.get(&job.id).into_iter().flatten();
        for Refused { host, pool, refusal, .. } in refused.filter(|refused| base.cx.now < refused.until) {
            eligible.home.retain(|fit| *host != base.cx.me || base.cx.config.pools[fit.pool].name != *pool);
            eligible.away.retain(|remote| remote.host != *host || remote.name(base) != pool);
            eligible.refusals.insert(0, (*host, refusal.clone()));
        }
        super::evicted::spare(base, job, &mut eligible);
        eligible
    }
}
