//! Handing waiting jobs to the queue of the batch system at home. Outside that queue a job would gain no priority, and would
//! starve behind the jobs of the batch system's own users.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::Fit;
use intertie_protocol::{JobId, Span, Time};

use super::Jobs;
use super::arrays::WINDOW;
use super::queue::Lane;
use crate::base::Base;
use crate::capacity::Holder;
use crate::config::SiteConfig;
use crate::consumer::Consumer;
use crate::context::Context;
use crate::eligibility::is_unbound;
use crate::ids::ContractId;
use crate::provider::Provider;
use crate::records::{Binding, Job, SlurmId};
use crate::timers::Timer;

/// How long partners have to take a job before it joins the batch system's queue. The batch system then has as long to start
/// the job before it may be moved.
pub(super) const HEAD_START: Span = Span::seconds(3);
/// The shortest start window that is worth a place in the batch system's queue.
const SHORTEST_STAY: Span = Span::minutes(10);
/// The most of the users' own scripts that wait in Slurm's queue at once. Slurm holds 10,000 jobs by default.
const MOST_SCRIPTS: usize = 2000;

#[derive(Default)]
pub(super) struct InBatchSystem {
    /// The contracts of home jobs that the batch system has, and has not started.
    queued: BTreeSet<ContractId>,
    /// The contracts of scripts that Slurm has as they are, and has not started. These jobs never move to another pool or
    /// site.
    queued_scripts: BTreeSet<ContractId>,
    /// Every script that Slurm has as it is, and whose job is not over.
    scripts: BTreeSet<(SlurmId, JobId)>,
    /// The jobs that go into the batch system's queue without a place in the calendar, in the order of their submission. The
    /// value is the earliest time at which the job may be handed over.
    due: BTreeMap<(u64, JobId), Time>,
}

impl InBatchSystem {
    pub(super) fn is_idle(&self) -> bool {
        self.due.is_empty() && self.queued_scripts.is_empty()
    }

    /// The contracts in the batch system's queue whose jobs could still move elsewhere.
    pub(super) fn movable(&self) -> &BTreeSet<ContractId> {
        &self.queued
    }

    pub(super) fn is_queued(&self, contract: ContractId) -> bool {
        self.queued.contains(&contract) || self.queued_scripts.contains(&contract)
    }

    pub(super) fn is_due(&self, job: &Job) -> bool {
        self.due.contains_key(&(job.order, job.id))
    }

    pub(super) fn forget_due(&mut self, order: u64, job: JobId) {
        self.due.remove(&(order, job));
    }

    pub(super) fn scripts(&self) -> &BTreeSet<(SlurmId, JobId)> {
        &self.scripts
    }

    pub(super) fn enter_script(&mut self, job: &Job) {
        self.scripts
            .extend(job.request.slurm_id().filter(|_| job.array().is_none()).map(|script| (script, job.id)));
    }

    pub(super) fn forget_script(&mut self, script: SlurmId, job: JobId) {
        self.scripts.remove(&(script, job));
    }
}

pub(super) fn consider_handover(cx: &mut Context, at: Time) {
    if cx.config.has_batch_system() {
        cx.timers.no_later_than(Timer::Handover, at);
    }
}

/// Whether the batch system could be left to choose where and when the job starts.
fn may_hand_over(config: &SiteConfig, job: &Job, fit: &Fit) -> bool {
    is_unbound(&job.request, fit) && config.pools[fit.pool].queue.is_some()
}

/// Whether a job with these fits at home goes into Slurm's queue without a place in the calendar. Only Slurm knows where and
/// when a script's directives let it run.
pub(super) fn skips_the_plan(config: &SiteConfig, job: &Job, fits: &[Fit]) -> bool {
    job.request.binding() == Binding::Slurm && fits.first().is_some_and(|fit| may_hand_over(config, job, fit))
}

/// The longest start window that the job's quota allows, and that ends in time for planned maintenance. No permit outlasts
/// the site's lease on its VO's quota.
fn longest_stay(base: &Base, job: &Job, fit: &Fit) -> Option<Span> {
    let halves = std::iter::successors(Some(job.wait_until - base.cx.now), |stay| Some(Span(stay.0 / 2)));
    let is_allowed = |stay: &Span| {
        base.vos
            .check_quota(&job.request, fit.shape.total(), base.cx.now + *stay + job.request.duration)
            .is_ok()
            && fit.hours.earliest(base.cx.now, *stay + job.request.duration) == Some(base.cx.now)
    };
    halves.take_while(|stay| *stay >= SHORTEST_STAY).find(is_allowed)
}

impl Jobs {
    pub(crate) fn on_load_entered(&mut self, cx: &mut Context) {
        if !self.batch.queued.is_empty() {
            self.offer_soon();
        }
        consider_handover(cx, cx.now);
    }

    /// Lets a job that has no place in the calendar join the batch system's queue from that time on.
    pub(super) fn hand_over_from(&mut self, cx: &mut Context, id: JobId, from: Time) {
        self.batch.due.insert((self.job(id).order, id), from);
        consider_handover(cx, from.max(cx.now));
    }

    /// Gives up the place of a waiting job that the batch system has not started when the calendar had room for it. Only the
    /// batch system knows when it will, so the job joins its queue.
    pub(super) fn leave_to_queue(&mut self, base: &mut Base, id: JobId, from: Time) {
        let (job, Some(waiting)) = (self.job(id), self.queue.get(id)) else { return };
        if !waiting.is_quota_blocked
            && waiting.home.first().is_some_and(|fit| may_hand_over(&base.cx.config, job, fit))
        {
            base.plan().remove(Holder::of(job));
            self.hand_over_from(&mut base.cx, id, from);
        }
    }

    pub(crate) fn hand_over_waiting_jobs(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        provider: &mut Provider,
    ) {
        let (room, now) = (MOST_SCRIPTS.saturating_sub(self.batch.queued_scripts.len()), base.cx.now);
        let due: Vec<_> = self.batch.due.iter().take(room).map(|((_, id), at)| (*id, *at)).collect();
        for (id, not_before) in due {
            let fit = self.queue.of(id).home[0].clone();
            let needed = SHORTEST_STAY + self.job(id).request.duration;
            let not_before = not_before.max(fit.hours.earliest(now, needed).unwrap_or(now));
            if not_before > now {
                consider_handover(&mut base.cx, not_before);
            } else {
                let stay = longest_stay(base, self.job(id), &fit).unwrap_or(SHORTEST_STAY);
                self.hand_over(base, consumer, provider, id, &fit, stay);
            }
        }
        for id in self.queue.in_turn(base, &Lane::Home) {
            if self.batch.queued.len() >= base.cx.config.plan_depth {
                return;
            }
            let (job, waiting, planner) = (self.job(id), self.queue.of(id), base.capacity.planner());
            let Some((fit, need)) = planner.booking(Holder::of(job)) else { continue };
            if !may_hand_over(&base.cx.config, job, fit)
                || planner.planned_start(Holder::of(job)) <= Some(now)
                || job.of_array().is_some_and(|array| self.count_queued(base, array) >= WINDOW)
            {
                continue;
            }
            let ready = need
                .not_before
                .max(waiting.since + if waiting.away.is_empty() { Span::ZERO } else { HEAD_START });
            if ready > now {
                consider_handover(&mut base.cx, ready);
            } else if waiting.proposal.is_some() {
                consider_handover(&mut base.cx, now + HEAD_START);
            } else if let Some(stay) = longest_stay(base, job, fit) {
                let fit = fit.clone();
                self.hand_over(base, consumer, provider, id, &fit, stay);
            }
        }
    }

    /// How many of an array's children wait in the batch system's queue.
    fn count_queued(&self, base: &Base, array: JobId) -> usize {
        let jobs = self
            .batch
            .queued
            .iter()
            .filter_map(|id| self.get(base.contracts.get(*id)?.contract.proposal.job));
        jobs.filter(|job| job.of_array() == Some(array)).count()
    }

    fn hand_over(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        provider: &mut Provider,
        id: JobId,
        fit: &Fit,
        stay: Span,
    ) {
        if let Some(contract) = self.contract_with_self(base, consumer, provider, id, fit, stay) {
            provider.start_in_queue(base, contract);
            self.enter_batch_queue(base, contract);
        }
    }

    /// Notes a home job that has been launched in a pool with a batch system. It waits in that queue until it starts.
    pub(crate) fn enter_batch_queue(&mut self, base: &mut Base, contract: ContractId) {
        let proposal = base.contracts.proposal(contract);
        if proposal.signer() != base.cx.me
            || !base.cx.config.has_queue(&proposal.pool)
            || proposal.appointment.is_some()
        {
            return;
        }
        if self.look_up(&base.cx, proposal.job).is_some_and(|job| job.request.binding() == Binding::Slurm) {
            self.batch.queued_scripts.insert(contract);
        } else {
            self.batch.queued.insert(contract);
            base.cx.timers.no_later_than(Timer::Offers, base.cx.now + HEAD_START);
        }
    }

    /// Notes that a job has started or ended, so that another job can take its place in the batch system's queue.
    pub(super) fn leave_batch_queue(&mut self, cx: &mut Context, contract: ContractId) {
        if self.batch.queued.remove(&contract) || self.batch.queued_scripts.remove(&contract) {
            self.offer_soon();
            consider_handover(cx, cx.now);
        }
    }
}
