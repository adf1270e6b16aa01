//! The proposal that a job would make to a pool.

use intertie_protocol::{Grade, InputTree, Offer, Pool, Proposal, Rates, Shape, Tally, Work};

use super::RemotePool;
use crate::base::Base;
use crate::deadlines::{RETENTION, time_for_permit};
use crate::records::Job;

/// A proposal to this site itself, for a start now.
pub(crate) fn draft_at_home(base: &Base, job: &Job, pool: &Pool, shape: Shape) -> Proposal {
    let (cx, request) = (&base.cx, &job.request);
    let start_by = cx.now + Offer::DEFAULT_SKEW + time_for_permit(request.input_bytes());
    Proposal {
        provider: cx.me,
        agreement: None,
        job: job.id,
        attempt: job.next_attempt(),
        nonce: 0,
        vo: request.vo,
        charter: base.vos.cited(request.vo),
        group: request.group.clone(),
        user: request.user.clone(),
        path: vec![cx.me],
        onward: vec![],
        pool: pool.name.clone(),
        shape,
        grade: if pool.queue.is_none() || request.traits.firm { Grade::Firm } else { Grade::BestEffort },
        not_before: cx.now,
        start_by,
        duration: request.duration,
        permit_by: start_by,
        rates: Rates::default(),
        preemptible: false,
        appointment: None,
        disk: request.disk,
        gpu_kind: request.gpu_kind(pool, shape),
        trees: request.trees.clone(),
        input_tree: request.input_tree,
        has_outbound: request.has_outbound,
        yields: false,
        work: Some(Work {
            task: job.task.hash(),
            inputs: request.inputs,
            output_limit: cx.config.output_limit,
            retention: RETENTION,
        }),
    }
}

impl RemotePool {
    /// A proposal to this pool, for a start now.
    pub(crate) fn draft(&self, base: &Base, job: &Job, rates: Rates) -> Proposal {
        let (path, quotas) = (self.path(base), base.vos.quotas(job.request.vo));
        let draft = draft_at_home(base, job, &path.card.pools[self.pool], self.shape);
        let permit_by = base.cx.now + path.skew() + time_for_permit(job.request.input_bytes());
        let is_borrowing = || quotas.is_borrowing(&job.request.group, Tally::holding(self.shape.total()));
        let yields = job.request.may_yield() && self.is_opportunistic(base);
        // Only a job with its own copy of its inputs can tell which of them it has deleted by the time that it is evicted.
        let may_share = !yields || job.bundle().is_some();
        Proposal {
            yields,
            input_tree: draft
                .input_tree
                .map(|tree| InputTree { is_shared: tree.is_shared && may_share, ..tree }),
            provider: self.site,
            onward: path.onward(),
            agreement: Some(self.agreement),
            not_before: base.cx.now - path.skew(),
            start_by: permit_by,
            permit_by,
            rates,
            preemptible: path.terms().preemptible && is_borrowing(),
            work: draft
                .work
                .map(|work| Work { output_limit: work.output_limit.min(path.card.output_limit), ..work }),
            ..draft
        }
    }
}

/// Whether a proposal lets the batch system at home choose the nodes and the time.
pub(crate) fn is_left_to_queue(proposal: &Proposal) -> bool {
    proposal.agreement.is_none() && proposal.appointment.is_none() && proposal.start_by > proposal.permit_by
}
