//! Pools that a batch system fills too. It is the authority on what is free there.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Cap, Fit, Load, Slot};
use intertie_protocol::{Grade, Hash, JobId, Name, Proposal, Refusal, Shape, Span, Time, Week};

use super::queue::Lane;
use super::timers::Timer;
use super::{Binding, Holder, Job, Output, Request, Site, TAIL, Tenancy};

/// A job gives partners so long to take it before it joins the batch system's queue, and that as long to start it.
pub(super) const HEAD_START: Span = Span::seconds(3);
/// A load is entered again this often, since what waits in it has not started as planned.
const REENTER: Span = Span::minutes(1);
const SHORTEST_STAY: Span = Span::minutes(10);
/// The most of its users' own scripts that wait in Slurm's queue at once. Slurm holds 10,000 jobs by default.
const MOST_SCRIPTS: usize = 2000;

/// What the site's machines and its batch system say of themselves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    pub load: Load,
    /// Why the batch system could not be asked. `load` is then the last that was known.
    pub outage: Option<String>,
    /// By pool: the speed that a job would get.
    pub paces: BTreeMap<Name, u32>,
    /// By contract: the batch system's words for why its job waits, or has been suspended.
    pub reasons: BTreeMap<Hash, String>,
}

/// The accounts that the site leases, each to one job at a time.
#[derive(Clone, Debug, Default)]
pub struct Leases {
    pub accounts: u64,
    /// Where every confined job needs one. Elsewhere only one of several nodes does.
    pub always: Vec<Name>,
}

#[derive(Default)]
pub(super) struct Batch {
    pub(super) survey: Survey,
    entered: Time,
    /// Home jobs' contracts that the batch system has, and has not started.
    pub(super) queued: BTreeSet<Hash>,
    /// The same for scripts that Slurm has as they are. Those never move to another pool or site.
    pub(super) scripts: BTreeSet<Hash>,
    /// All such scripts whose jobs are not over.
    pub(super) in_slurm: BTreeSet<(super::SlurmId, JobId)>,
    /// Such scripts that have yet to be handed over, and other jobs that are left to the queue. They are in the order of their submission, each with its earliest time.
    pub(super) due: BTreeMap<(u64, JobId), Time>,
}

/// Whether the batch system may choose the start. It would heed neither a VO's hours nor any cap but that on its GPUs.
pub(super) fn is_unbound(request: &Request, fit: &Fit) -> bool {
    fit.caps.iter().all(|cap| matches!(cap, Cap::Gpus(..)))
        && fit.hours == Week::ALWAYS
        && !request.traits.firm
}

/// Whether it lets the batch system choose the nodes and the time.
pub(super) fn is_left_to_queue(proposal: &Proposal) -> bool {
    proposal.agreement.is_none() && proposal.appointment.is_none() && proposal.start_by > proposal.permit_by
}

impl Site {
    pub fn survey(&self) -> &Survey {
        &self.batch.survey
    }

    pub(super) fn on_survey(&mut self, survey: Survey) {
        let earlier = std::mem::replace(&mut self.batch.survey, survey);
        let Survey { load, outage, paces, .. } = &self.batch.survey;
        let has_turned = earlier.outage.is_some() != outage.is_some();
        self.adverts.stale |= has_turned || earlier.paces != *paces;
        if earlier.load != *load || *load != Load::default() && self.batch.entered + REENTER <= self.now {
            self.enter_load();
        }
        if has_turned {
            self.reroute_waiting_jobs(None);
        }
    }

    pub(super) fn enter_load(&mut self) {
        self.planner.set_cap(Cap::Accounts, Cap::count(self.policy.leases.accounts));
        self.planner.set_load(&self.batch.survey.load, &self.policy.pools, self.now);
        (self.batch.entered, self.adverts.stale) = (self.now, true);
        self.queue.worth_offering |= !self.batch.queued.is_empty();
        self.consider_handover(self.now);
    }

    /// A query that failed says "unknown", never "empty".
    pub(super) fn check_batch_system(&self) -> Result<(), Refusal> {
        let reason = "its batch system does not answer, so nothing new starts there";
        self.batch.survey.outage.iter().try_for_each(|_| Err(Refusal::later("backend.down", reason, None)))
    }

    pub(super) fn has_queue(&self, pool: &Name) -> bool {
        self.policy.pools.iter().any(|own| own.name == *pool && own.queue.is_some())
    }

    /// Whether a confined job of this shape runs under a leased account.
    pub(super) fn needs_lease(&self, pool: &Name, shape: Shape) -> bool {
        let Leases { accounts, always } = &self.policy.leases;
        *accounts > 0 && (shape.nodes > 1 || always.contains(pool))
    }

    /// Whether a start is promised only once the batch system has made a reservation.
    pub(super) fn needs_reservation(&self, proposal: &Proposal) -> bool {
        let is_resized = |tenancy: &Tenancy| tenancy.proposal.shape != proposal.shape;
        let is_only_shorter = proposal.added() == Span::ZERO
            && !proposal.amends().and_then(|one| self.tenancies.all.get(&one.first)).is_some_and(is_resized);
        let has_one = proposal.within().is_some() || is_only_shorter;
        proposal.grade == Grade::Firm && self.has_queue(&proposal.pool) && !has_one
    }

    pub(super) fn reserve_nodes(&mut self, id: Hash) {
        let contract = &self.ledger.entry(id).contract;
        let slot = match self.tenancies.all.get(&contract.proposal.tenancy()).map(Tenancy::booking) {
            // The backend adds it again.
            Some(mut slot) => {
                slot.nodes.truncate(contract.proposal.shape.nodes as usize);
                Slot { end: slot.end - TAIL, ..slot }
            }
            None => self.planner.slot(self.holder(contract)).cloned().expect("it has just been booked"),
        };
        self.emit(Output::Reserve(contract.proposal.clone(), slot));
    }

    pub(super) fn consider_handover(&mut self, at: Time) {
        if self.policy.pools.iter().any(|pool| pool.queue.is_some()) {
            self.timers.no_later_than(Timer::Handover, at);
        }
    }

    /// Outside the batch system's queue a job would gain no priority, and starve behind its users' jobs.
    pub(super) fn hand_over_waiting_jobs(&mut self) {
        self.hand_over_scripts();
        for id in self.in_turn(&Lane::Home) {
            if self.batch.queued.len() >= self.policy.plan_depth {
                return;
            }
            let (job, waiting) = (&self.jobs[&id], &self.queue.waiting[&id]);
            let holder = Holder::Job(job.order, id);
            let Some((fit, need)) = self.planner.booking(holder) else { continue };
            if !is_unbound(&job.request, fit)
                || self.policy.pools[fit.pool].queue.is_none()
                || self.planner.planned_start(holder) <= Some(self.now)
            {
                continue;
            }
            let head_start = if waiting.routes.is_empty() { Span::ZERO } else { HEAD_START };
            let ready = need.not_before.max(waiting.since + head_start);
            match self.longest_stay(job, fit) {
                _ if ready > self.now => self.consider_handover(ready),
                _ if waiting.offer.is_some() => self.consider_handover(self.now + HEAD_START),
                Some(stay) => self.hand_over(id, fit.clone(), stay),
                None => {}
            }
        }
    }

    /// Whether a job with these fits at home goes into Slurm's queue without a place in the calendar. Only Slurm knows
    /// where and when a script's directives let it run.
    pub(super) fn skips_the_plan(&self, job: &Job, fits: &[Fit]) -> bool {
        let is_left =
            |fit: &Fit| is_unbound(&job.request, fit) && self.policy.pools[fit.pool].queue.is_some();
        job.request.binding() == Binding::Slurm && job.whole().is_none() && fits.first().is_some_and(is_left)
    }

    /// For a waiting job that the batch system has not started when the calendar had room for it. Only the batch system
    /// knows when it will, so the job joins its queue from that time on.
    pub(super) fn leave_to_queue(&mut self, id: JobId, from: Time) {
        let (job, Some(waiting)) = (&self.jobs[&id], self.queue.waiting.get(&id)) else { return };
        let is_left =
            |fit: &Fit| is_unbound(&job.request, fit) && self.policy.pools[fit.pool].queue.is_some();
        if !waiting.parked && waiting.home.first().is_some_and(is_left) {
            self.planner.remove(Holder::Job(job.order, id));
            self.batch.due.insert((job.order, id), from);
            self.consider_handover(from);
        }
    }

    fn hand_over_scripts(&mut self) {
        let room = MOST_SCRIPTS.saturating_sub(self.batch.scripts.len());
        let due: Vec<_> = self.batch.due.iter().take(room).map(|((_, id), at)| (*id, *at)).collect();
        for (id, not_before) in due {
            let (job, fit) = (&self.jobs[&id], self.queue.waiting[&id].home[0].clone());
            if not_before > self.now {
                self.consider_handover(not_before);
            } else {
                let stay = self.longest_stay(job, &fit).unwrap_or(SHORTEST_STAY);
                self.hand_over(id, fit, stay);
            }
        }
    }

    /// No permit outlasts the site's lease on its VO's quota.
    fn longest_stay(&self, job: &Job, fit: &Fit) -> Option<Span> {
        let halves = std::iter::successors(Some(job.wait_until - self.now), |stay| Some(Span(stay.0 / 2)));
        let end = |stay| self.now + stay + job.request.duration;
        let mut stays = halves.take_while(|stay| *stay >= SHORTEST_STAY);
        stays.find(|stay| self.check_quota(&job.request, fit.shape.total(), end(*stay)).is_ok())
    }

    /// The job has no booking. It enters the calendar with the batch system's load.
    fn hand_over(&mut self, job: JobId, fit: Fit, stay: Span) {
        if let Some(id) = self.contract_with_self(job, &fit, stay) {
            let end = self.ledger.entry(id).contract.proposal.end_by();
            self.ledger.edit(id).slot = Some(Slot { start: self.now, end, nodes: vec![] });
            self.launch(id);
        }
    }
}
