//! Preemption. A guest on borrowed quota gives way to the group that lent it, and to its host's own users.

use std::collections::BTreeSet;

use intertie_policy::fewest;
use intertie_protocol::{Hash, JobId, Span, Tally, VoId, Wish};

use super::queue::Lane;
use super::usage::{Hold, ask};
use super::{Holder, Site};

/// Only jobs this near the front of their queue take anything back.
const FRONT: usize = 16;

impl Site {
    /// At a home site, for parked jobs that are within their own group's quota.
    pub(super) fn reclaim_quota(&mut self) {
        for vo in std::mem::take(&mut self.queue.reclaims) {
            if self.holds.preemptible.get(&vo).is_some_and(|jobs| !jobs.is_empty()) {
                self.borrowers_to_end(vo).into_iter().for_each(|contract| self.wish(contract, Wish::Reclaim));
            }
        }
    }

    fn borrowers_to_end(&mut self, vo: VoId) -> Vec<Hash> {
        let mut quotas = self.vos[&vo].quotas.without_history();
        let holds = self.holds.preemptible[&vo].iter().rev().map(|(_, job)| &self.holds.by_job[job]);
        let (mut candidates, leaving): (Vec<&Hold>, Vec<_>) =
            holds.partition(|hold| self.ledger.entry(hold.contract).wish == Wish::Run);
        leaving.iter().for_each(|hold| quotas.release(&hold.group, hold.held));
        let (mut chosen, mut stuck) = (Vec::new(), BTreeSet::new());
        for job in self.in_turn(&Lane::Parked(vo)).into_iter().take(FRONT) {
            let (request, size) = (&self.jobs[&job].request, self.queue.waiting[&job].size);
            let denial =
                quotas.check(&request.group, ask(size, request.duration), self.now + request.duration).err();
            // No job passes one of its group that is crowded out, so nothing is ended for its sake.
            let is_behind = stuck.contains(&request.group);
            stuck.extend(denial.filter(|denial| denial.crowded).map(|_| &request.group));
            if is_behind || quotas.is_borrowing(&request.group, Tally::holding(size)) {
                continue;
            }
            let borrowers = candidates.iter().filter(|hold| quotas.is_borrowing(&hold.group, Tally::ZERO));
            let borrowers: Vec<_> = borrowers.map(|hold| (*hold, hold.held.amount().cpus)).collect();
            let mut enough = |ending: &[&Hold]| {
                // A group gives back what it has borrowed, and no more.
                let mut borrowed = true;
                for hold in ending {
                    borrowed &= quotas.is_borrowing(&hold.group, Tally::ZERO);
                    quotas.release(&hold.group, hold.held);
                }
                let fits = quotas
                    .check(&request.group, ask(size, request.duration), self.now + request.duration)
                    .is_ok();
                ending.iter().for_each(|hold| quotas.hold(&hold.group, hold.held));
                (fits, borrowed)
            };
            let ending =
                if enough(&[]).0 { Some(vec![]) } else { fewest(&borrowers, |ending| enough(ending).0) };
            let Some(ending) = ending.filter(|ending| enough(ending).1) else { continue };
            ending.iter().for_each(|hold| quotas.release(&hold.group, hold.held));
            quotas.hold(&request.group, Tally::holding(size));
            stuck.remove(&request.group);
            chosen.extend(ending.iter().map(|hold| hold.contract));
            candidates.retain(|hold| !chosen.contains(&hold.contract));
        }
        chosen
    }

    pub(super) fn notice_for(&self, id: Hash) -> Span {
        self.offer_of(&self.ledger.entry(id).contract.proposal).map_or(Span::ZERO, |offer| offer.notice)
    }

    /// At a host, for home jobs that would otherwise wait longer than the notice.
    pub(super) fn reclaim_nodes(&mut self) {
        if !self.ledger.preemptible.is_empty() {
            self.in_turn(&Lane::Home).into_iter().take(FRONT).for_each(|job| self.reclaim_nodes_for(job));
        }
    }

    fn reclaim_nodes_for(&mut self, id: JobId) {
        let (job, waiting) = (&self.jobs[&id], &self.queue.waiting[&id]);
        let guests: Vec<_> =
            self.ledger.preemptible.iter().rev().map(|(_, id)| &self.ledger.entry(*id).contract).collect();
        let latest =
            self.now + guests.iter().map(|guest| self.notice_for(guest.id())).max().unwrap_or_default();
        let in_time = self.place_at_home(job).is_none_or(|start| start <= latest);
        if in_time || waiting.offer.is_some() || self.gate(job, waiting.size).is_err() {
            return;
        }
        let guests: Vec<_> =
            guests.iter().map(|guest| (self.holder(guest), guest.proposal.shape.total().cpus)).collect();
        let key = Holder::Job(job.order, id);
        if self.planner.could_start(key, &[], latest, self.now) {
            return;
        }
        for holder in fewest(&guests, |ending| self.planner.could_start(key, ending, latest, self.now))
            .unwrap_or_default()
        {
            if let Holder::Contract(.., contract) = holder {
                self.give_notice(contract);
            }
        }
        self.planner.replan(self.now);
    }

    /// Does nothing unless the contract is preemptible, runs, and has had none.
    pub(super) fn give_notice(&mut self, id: Hash) {
        let since = self.ledger.entry(id).slot.as_ref().map(|slot| slot.start);
        if since.is_some_and(|since| self.ledger.preemptible.contains(&(since, id))) {
            self.serve_notice(id);
        }
    }

    /// For a contract that runs, preemptible or not.
    pub(super) fn serve_notice(&mut self, id: Hash) {
        let entry = self.ledger.entry(id);
        if let Some(since) = entry.slot.as_ref().map(|slot| slot.start).filter(|_| entry.reclaim_at.is_none())
        {
            self.ledger.preemptible.remove(&(since, id));
            let at = self.now + self.notice_for(id);
            self.ledger.edit(id).reclaim_at = Some(at);
            self.planner.cut_short(self.holder(&self.ledger.entry(id).contract), at);
            self.report(id);
            self.watch_provided(id);
        }
    }
}
