//! Starting a job on the site's own nodes. It then has a contract with the site itself.

use intertie_policy::{Fit, Slot, fewest};
use intertie_protocol::{JobId, Span};

use super::Jobs;
use super::queue::Lane;
use super::quotas::FRONT;
use crate::base::Base;
use crate::capacity::Holder;
use crate::consumer::Consumer;
use crate::eligibility::draft_at_home;
use crate::ids::ContractId;
use crate::provider::{Provider, holder_of};

/// How often a job tries again at home while the disk has no room for it.
const ROOM_EVERY: Span = Span::seconds(3);

impl Jobs {
    /// Gives out the places at home. While jobs of several groups wait, that is done afresh in fair-share order whenever a
    /// job has come or ended.
    pub(crate) fn plan_at_home(&mut self, base: &mut Base, provider: &mut Provider) {
        let (has_changed, now) = (self.queue.take_worth_planning(), base.cx.now);
        if has_changed && self.queue.groups(&Lane::Home).nth(1).is_some() {
            let in_turn = self.queue.in_turn(base, &Lane::Home);
            base.plan().reorder(in_turn.into_iter().map(|id| Holder::of(self.job(id))), now);
        }
        base.capacity.replan(now);
        if has_changed {
            self.take_back_nodes(base, provider);
        }
        if has_changed && provider.preemptible().next().is_some() {
            for id in self.queue.in_turn(base, &Lane::Home).into_iter().take(FRONT) {
                self.reclaim_nodes_for(base, provider, id);
            }
        }
    }

    /// Gives notice to guests on borrowed quota, for a home job that would otherwise wait longer than that notice.
    fn reclaim_nodes_for(&self, base: &mut Base, provider: &mut Provider, id: JobId) {
        let (job, waiting, now) = (self.job(id), self.queue.of(id), base.cx.now);
        let latest =
            now + provider.preemptible().map(|guest| base.notice_for(guest)).max().unwrap_or_default();
        let is_in_time = base.capacity.place_at_home(job).is_none_or(|start| start <= latest);
        if is_in_time
            || waiting.proposal.is_some()
            || base.vos.check_quota_now(&job.request, waiting.size, now).is_err()
        {
            return;
        }
        let guests = provider.preemptible().map(|guest| &base.contracts.entry(guest).contract);
        let guests: Vec<_> =
            guests.map(|guest| (holder_of(base, guest), guest.proposal.shape.total().cpus)).collect();
        let mut is_enough =
            |ending: &[Holder]| base.capacity.could_start(Holder::of(job), ending, latest, now);
        if is_enough(&[]) {
            return;
        }
        for holder in fewest(&guests, is_enough).unwrap_or_default() {
            if let Holder::Contract(.., contract) = holder {
                provider.give_notice(base, contract);
            }
        }
        base.capacity.replan(now);
    }

    /// Starts a job whose place at home was due, and has been taken out of the calendar.
    pub(crate) fn start_at_home(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        provider: &mut Provider,
        id: JobId,
        fit: Fit,
        slot: Slot,
    ) {
        match self.contract_with_self(base, consumer, provider, id, &fit, Span::ZERO) {
            Some(contract) => provider.start(base, contract, fit, slot),
            None => base.plan().pass_over(),
        }
    }

    /// Makes a contract with this site itself, and its permit, for a start now or within `stay`. Returns `None` if the job's
    /// quotas or the disk do not allow that now.
    pub(super) fn contract_with_self(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        provider: &mut Provider,
        id: JobId,
        fit: &Fit,
        stay: Span,
    ) -> Option<ContractId> {
        if base.capacity.check_room_at_home(&self.job(id).request).is_err() {
            // The job keeps its open proposal to a partner while it waits for room.
            let waiting = self.take_out(base, id)?;
            base.capacity.await_room(self.job(id));
            self.line_up(base, id, waiting, base.cx.now + ROOM_EVERY);
            return None;
        }
        self.withdraw_proposal(base, consumer, id);
        let mut proposal = draft_at_home(base, self.job(id), &base.cx.config.pools[fit.pool], fit.shape);
        proposal.start_by = proposal.start_by.max(base.cx.now + stay);
        if !self.passes_quota(base, consumer, &proposal) {
            return None;
        }
        let proposal = base.cx.sign(proposal);
        let contract = proposal.id();
        provider.grant(base, proposal, String::new());
        consumer.enter(&base.contracts.entry(contract).contract);
        self.permit(base, consumer, contract, 0, vec![]);
        base.contracts.edit(contract).task = Some(self.job(id).task.clone());
        Some(contract)
    }
}
