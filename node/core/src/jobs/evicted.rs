//! A job that has lost its place in an opportunistic pool. It goes on elsewhere, with the files that it had written.

use intertie_protocol::{Extra, Feature, JobId, Outcome, Refusal, RuleName, Span, Time};

use super::{Jobs, wait_ends};
use crate::base::Base;
use crate::consumer::Consumer;
use crate::eligibility::{Eligibility, RemotePool};
use crate::interface::Gathered;
use crate::records::{Entry, Job, JobState};

/// After so many evictions a job keeps away from opportunistic pools, unless nothing else can run it.
const MOST_EVICTIONS: u32 = 2;
/// How long a job keeps away from the host that has evicted it. The time doubles with each eviction, up to the second span.
const PAUSES: (Span, Span) = (Span::minutes(1), Span::hours(1));

/// Takes the opportunistic pools from the choices of a job that has been evicted too often, if that leaves it any.
pub(super) fn spare(base: &Base, job: &Job, eligible: &mut Eligibility) {
    if job.evictions < MOST_EVICTIONS {
        return;
    }
    let (unsafe_pools, safe): (Vec<RemotePool>, Vec<_>) =
        eligible.away.iter().partition(|pool| pool.is_opportunistic(base));
    if !safe.is_empty() || !eligible.home.is_empty() || eligible.paused.is_some() {
        let reason = format!(
            "the job has been evicted {} times, so it waits for a place that it can keep",
            job.evictions
        );
        let refusal = Refusal::never(RuleName::PoolOpportunistic, reason);
        eligible.refusals.extend(unsafe_pools.iter().map(|pool| (pool.host, refusal.clone())));
        eligible.away = safe;
    }
}

/// The outcome of the job's last attempt, if that was an eviction.
fn last_eviction(job: &Job) -> Option<&Outcome> {
    job.attempt.as_ref()?.outcome.as_ref().filter(|outcome| outcome.is_eviction())
}

impl Jobs {
    /// Lets a job wait again that was preempted under this contract in an opportunistic pool.
    pub(super) fn on_yielded(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        entry: &Entry,
        has_files: bool,
    ) {
        let (proposal, receipt) = (&entry.contract.proposal, entry.contract.receipt.as_ref());
        let (id, outcome) = (proposal.job, &receipt.expect("it is settled").outcome);
        let job = self.all.edit(id);
        (job.state, job.wait_until) = (JobState::Waiting, wait_ends(&base.cx, &job.request));
        // A task of TES expects to find nothing but its inputs.
        job.is_resuming = has_files && outcome.outputs.is_some() && Extra::places(&job.task.extras).is_none();
        if proposal.was_evicted(outcome) {
            job.evictions += 1;
            job.note = format!("it was evicted from {}", base.peers.name_of(proposal.host()));
        }
        self.go_on(base, consumer, id);
    }

    /// Takes the inputs that hold the files of the job's last attempt. If they could not be made, the job begins with those that
    /// it had.
    pub(super) fn resume(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        id: JobId,
        result: Result<Gathered, String>,
    ) {
        let job = self.all.edit(id);
        job.is_resuming = false;
        match result {
            Ok(gathered) => {
                let features = &mut job.request.features;
                features.extend((!features.contains(&Feature::Eviction)).then_some(Feature::Eviction));
                self.replace_inputs(id, gathered);
            }
            Err(cause) => {
                job.note = format!("it was evicted, and its files cannot be used to go on: {cause}")
            }
        }
        self.go_on(base, consumer, id);
    }

    fn go_on(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        let job = self.job(id);
        if last_eviction(job).is_some() || job.is_resuming {
            self.let_wait(base, consumer, id);
            self.keep_away(base, id, base.cx.now);
        } else {
            self.deferred.remove(&id);
            self.give_way(base, id);
        }
    }

    /// Takes up the pause of an evicted job again at start-up.
    pub(super) fn restore_pause(&mut self, base: &mut Base, id: JobId) {
        if let Some(outcome) = last_eviction(self.job(id)) {
            self.keep_away(base, id, outcome.ended.min(base.cx.now));
        }
    }

    /// Keeps a waiting job away from its last host, for a pause that has begun at `since`.
    fn keep_away(&mut self, base: &mut Base, id: JobId, since: Time) {
        let job = self.job(id);
        let attempt = job.attempt.as_ref().expect("it has had an attempt");
        let ends = (attempt.provider, attempt.site);
        let until = since + (PAUSES.0 * (1 << job.evictions.saturating_sub(1).min(6))).min(PAUSES.1);
        if until > base.cx.now {
            let refusal =
                Refusal::later(RuleName::SiteAttempt, "the job keeps away from it for a while", Some(until));
            let pause = until - base.cx.now;
            self.avoid(&mut base.cx, id, ends, refusal, pause);
        }
    }
}
