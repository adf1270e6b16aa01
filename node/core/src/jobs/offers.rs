//! A waiting job's proposal to a partner, from sending it to the permit or the refusal.

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Contract, JobId, Outlook, Proposal, Refusal, RuleName, Signed, Span, Time};

use super::Jobs;
use super::placement::SLACK;
use super::queue::{Backoff, OpenProposal};
use crate::base::Base;
use crate::consumer::{Consumer, Owner};
use crate::context::Context;
use crate::deadlines::{ANSWER_WITHIN, check_term};
use crate::eligibility::RemotePool;
use crate::ids::{ContractId, PathEnds};
use crate::timers::{Timer, back_off};

impl Jobs {
    /// Proposes a job to a partner. It asks for a start now, or for a place in the partner's calendar if `start_by` is
    /// given.
    pub(super) fn propose(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        id: JobId,
        pool: RemotePool,
        start_by: Option<Time>,
    ) {
        let Ok(rates) = pool.present_rates(base, &self.job(id).request) else { return };
        let mut proposal = pool.draft(base, self.job(id), rates);
        proposal.nonce = base.cx.rng.u64(..);
        let expires = pool.path(base).expires();
        if let Some(start_by) = start_by {
            let last = (expires - proposal.duration).max(proposal.permit_by);
            proposal.start_by = start_by.max(proposal.permit_by + SLACK).min(last);
        }
        if let Err(refusal) = check_term(expires, proposal.end_by()) {
            return self.drop_pool(base, &proposal, refusal);
        }
        if !self.passes_quota(base, consumer, &proposal) {
            return;
        }
        base.vos.archive_charter(&mut base.cx, &proposal);
        let proposal = base.cx.sign(proposal);
        self.queue.get_mut(id).into_iter().for_each(|waiting| waiting.tries.count(&pool));
        if start_by.is_some() {
            self.ahead.insert(pool.host, proposal.id());
        } else {
            base.routes.subtract_from_advert(&base.peers, &proposal);
        }
        let edition = base.vos.known_charter(proposal.vo).edition;
        self.await_answer(
            base,
            &proposal,
            base.cx.now + ANSWER_WITHIN * proposal.hops() as u64,
            Some(edition),
        );
        consumer.propose(&mut base.cx, proposal, Owner::WaitingJob, None);
    }

    /// Records a job's open proposal. The job holds its quota meanwhile, so that quota for one job does not lead to many
    /// proposals.
    fn await_answer(
        &mut self,
        base: &mut Base,
        proposal: &Signed<Proposal>,
        give_up: Time,
        allowed_by: Option<u64>,
    ) {
        let (job, Some(waiting)) = (&self.all[&proposal.job], self.queue.get_mut(proposal.job)) else {
            return;
        };
        let open = OpenProposal {
            contract: proposal.id(),
            ends: (proposal.provider, proposal.host()),
            give_up,
            allowed_by,
        };
        waiting.proposal = Some(open);
        let id = job.id;
        base.vos.hold_proposed(&mut base.cx, &base.contracts, job, proposal);
        base.cx.timers.set(Timer::Job(job.id), open.give_up.min(job.wait_until));
        self.replace_soon(id);
    }

    fn is_awaited(&self, proposal: &Signed<Proposal>) -> bool {
        self.queue
            .get(proposal.job)
            .and_then(|waiting| waiting.proposal)
            .is_some_and(|open| open.contract == proposal.id())
    }

    /// Closes a job's proposal without telling the partner, as when it was refused or is about to get its permit.
    fn close_proposal(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        id: JobId,
    ) -> Option<OpenProposal> {
        let open = self.queue.get_mut(id)?.proposal.take()?;
        consumer.release(open.contract);
        base.vos.let_go(&mut base.cx, id);
        self.offer_soon();
        base.cx.timers.set(Timer::Job(id), self.job(id).wait_until);
        Some(open)
    }

    /// Closes a job's proposal, if it has one, and tells the partner to free what it holds for it.
    pub(super) fn withdraw_proposal(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        if let Some(open) = self.close_proposal(base, consumer, id) {
            consumer.disown(base, open.ends.0, open.contract);
        }
    }

    /// Lets a waiting job take up a contract that a partner has granted, if the job is still free to. It does so even if it
    /// had stopped waiting for the answer.
    pub(crate) fn on_granted(&mut self, base: &mut Base, consumer: &mut Consumer, contract: ContractId) {
        let proposal = base.contracts.proposal(contract).clone();
        let Some(waiting) = self.queue.get(proposal.job) else { return };
        let is_free = !waiting.is_quota_blocked
            && waiting.away.iter().any(|pool| pool.ends() == (proposal.provider, proposal.host()))
            && waiting.proposal.is_none_or(|open| open.contract == contract);
        if is_free
            && self.job(proposal.job).next_attempt() == proposal.attempt
            && base.cx.now < proposal.permit_by
        {
            let allowed_by = waiting.proposal.and_then(|open| open.allowed_by);
            self.await_answer(base, &proposal, proposal.permit_by, allowed_by);
            consumer.claim(contract, Owner::WaitingJob);
        }
    }

    /// Signs the permit for a contract that is ready, if the host is still trusted and the quotas still allow the job.
    pub(crate) fn on_ready(&mut self, base: &mut Base, consumer: &mut Consumer, contract: ContractId) {
        let proposal = base.contracts.proposal(contract).clone();
        if self.is_awaited(&proposal) {
            self.holdings.note(&proposal, base.cx.now);
            let allowed_by =
                self.close_proposal(base, consumer, proposal.job).and_then(|open| open.allowed_by);
            // The keeper has counted what the job holds as used, and so has given it to nobody else. It may have cut this site's
            // allowance meanwhile, but that must not undo the proposal, or the job might never get to its permit.
            let has_room = allowed_by == Some(base.vos.known_charter(proposal.vo).edition)
                && base.vos.can_spend(&proposal);
            let is_trusted = base
                .accounts
                .check_host(&self.job(proposal.job).request, proposal.host(), base.cx.now)
                .is_ok();
            if is_trusted && (has_room || self.passes_quota(base, consumer, &proposal)) {
                self.note_leaving(base, proposal.job);
                self.permit(base, consumer, contract, 0, vec![]);
            }
        }
        consumer.send_want(base, contract);
    }

    pub(crate) fn on_refused(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        proposal: &Signed<Proposal>,
        refusal: Refusal,
    ) {
        if !self.is_awaited(proposal) {
            return;
        }
        self.close_proposal(base, consumer, proposal.job);
        if refusal.rule == RuleName::BatchRefused {
            self.stay_away(&mut base.cx, proposal, refusal.clone());
        }
        match refusal.outlook {
            Outlook::Never => self.drop_pool(base, proposal, refusal),
            Outlook::Later(_) => {
                let ends = (proposal.provider, proposal.host());
                self.back_off(base, consumer, proposal.job, ends, refusal);
                if let Some(backoff) =
                    self.queue.get_mut(proposal.job).and_then(|waiting| waiting.backoffs.get_mut(&ends))
                {
                    backoff.is_about_later = proposal.start_by > proposal.permit_by;
                }
            }
        }
    }

    /// Takes in the receipt for a contract of one of the site's own jobs. If the contract had no permit yet, the receipt
    /// counts as a refusal.
    pub(crate) fn on_contract_ended(&mut self, base: &mut Base, consumer: &mut Consumer, id: ContractId) {
        let entry = base.contracts.entry(id);
        base.vos.refund(&mut base.cx, &entry.contract);
        base.accounts.judge_host(&mut base.cx, entry);
        let Contract { proposal, receipt, .. } = entry.contract.clone();
        self.leave_batch_queue(&mut base.cx, id);
        if let Some(receipt) = receipt.filter(|_| self.is_awaited(&proposal)) {
            self.close_proposal(base, consumer, proposal.job);
            let refusal = Refusal::later(RuleName::SiteLapsed, &receipt.outcome.note, None);
            self.back_off(base, consumer, proposal.job, (proposal.provider, proposal.host()), refusal);
        }
    }

    /// Forgets a pool that will never take the job.
    fn drop_pool(&mut self, base: &mut Base, proposal: &Proposal, refusal: Refusal) {
        // The pool comes back into question whenever the job is placed, so it must not keep luring the job away.
        self.vain_moves.entry(proposal.job).and_modify(|count| *count += 1);
        let Some(mut waiting) = self.queue.remove(proposal.job) else { return };
        waiting.away.retain(|pool| {
            (Some(pool.agreement), pool.host) != (proposal.agreement, proposal.host())
                || *pool.name(base) != proposal.pool
        });
        let is_hopeless = waiting.away.is_empty() && waiting.home.is_empty() && waiting.paused.is_none();
        self.queue.insert(proposal.job, waiting);
        if is_hopeless {
            self.mark_unschedulable(base, proposal.job, &[(proposal.host(), refusal)]);
        }
    }

    /// Leaves a partner alone for longer with each refusal, in case its advert keeps promising what it refuses.
    pub(super) fn back_off(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        id: JobId,
        ends: PathEnds,
        refusal: Refusal,
    ) {
        self.withdraw_proposal(base, consumer, id);
        self.vain_moves.entry(id).and_modify(|count| *count += 1);
        let earlier = self.queue.get(id).and_then(|waiting| waiting.backoffs.get(&ends));
        self.avoid(
            &mut base.cx,
            id,
            ends,
            refusal,
            earlier.map_or(Span::ZERO, |backoff| back_off(backoff.count - 1)),
        );
    }

    /// Keeps a waiting job from a host for this long.
    pub(super) fn avoid(
        &mut self,
        cx: &mut Context,
        id: JobId,
        ends: PathEnds,
        refusal: Refusal,
        pause: Span,
    ) {
        let Some(waiting) = self.queue.get_mut(id) else { return };
        let count = waiting.backoffs.get(&ends).map_or(1, |backoff| backoff.count + 1);
        let pause = if is_planted(Bug::RefusalFinal) { Span::hours(2) } else { pause };
        waiting
            .backoffs
            .insert(ends, Backoff { refusal, count, until: cx.now + pause, is_about_later: false });
        cx.timers.no_later_than(Timer::Offers, cx.now + pause);
    }
}
