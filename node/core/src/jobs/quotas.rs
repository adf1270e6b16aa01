//! Jobs that a quota blocks: when they are let back in, and which borrowers must give way for them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Quotas, fair_order, fewest};
use intertie_protocol::{Amount, JobId, Measure, Proposal, Report, Span, Tally, Time, VoId, Wish};

use super::Jobs;
use super::queue::{Lane, Waiting, ranks_of};
use crate::base::Base;
use crate::consumer::Consumer;
use crate::deadlines::START_WITHIN;
use crate::ids::{ContractId, GroupKey};
use crate::records::Job;
use crate::timers::Timer;
use crate::vos::{Backlog, CLAIM_LASTS, Hold, quota_needed};

/// How often the jobs that a quota blocks are looked at again. The jobs that were let in before them may be stuck waiting
/// for a silent site.
pub(super) const REVIEW_QUOTAS_EVERY: Span = Span::minutes(1);
/// A job needs its quota and its nodes at the same moment. After it has had the nodes this often without the quota, the quota is
/// kept for it until its planned start, although it lies idle meanwhile.
const MOST_MISSED_TURNS: u32 = 2;
/// How many jobs at the front of a lane may have nodes or quota reclaimed for them.
pub(super) const FRONT: usize = 16;

#[derive(Default)]
pub(super) struct QuotaReviews {
    /// The VOs whose blocked jobs are worth another look.
    to_unblock: BTreeSet<VoId>,
    /// The VOs in which borrowed quota may be wanted back.
    to_reclaim: BTreeSet<VoId>,
    /// The jobs that a quota has lately let in, each with the time until which the VO's keeper leaves them their room.
    let_in: BTreeSet<(Time, JobId)>,
}

impl Backlog for Jobs {
    fn waiting_cpus(&self) -> &BTreeMap<GroupKey, u64> {
        &self.queue.cpus
    }

    fn waiting_for_quota(&self, vo: VoId, now: Time) -> Vec<(&Job, Tally)> {
        let groups = self.queue.groups(&Lane::QuotaBlocked(vo));
        let blocked =
            groups.flat_map(|(group, jobs)| self.queue.front_of_blocked(group, jobs, Report::MOST_JOBS / 2));
        let jobs: BTreeSet<_> =
            blocked.map(|(_, id)| *id).chain(self.claims(vo, now).map(|(_, id)| id)).collect();
        let needed = |job: &Job| quota_needed(self.queue.of(job.id).size, job.request.duration);
        jobs.into_iter().map(|id| self.job(id)).map(|job| (job, needed(job))).collect()
    }

    fn next_claim_ends(&self, vo: VoId, now: Time) -> Time {
        self.claims(vo, now).next().map_or(Time::NEVER, |(until, _)| until)
    }
}

/// Whether a group's quota has too few GPUs free for a job of this size.
fn lacks_gpus(quotas: &Quotas, group: &str, size: Amount) -> bool {
    let gpus = Tally::from_fn(|measure| if measure == Measure::Gpus { size.gpus } else { 0 });
    size.gpus > 0 && quotas.check(group, gpus, Time(0)).is_err_and(|denial| denial.crowded)
}

impl Jobs {
    /// The VO's jobs that were let in a moment ago, and hold no quota yet.
    fn claims(&self, vo: VoId, now: Time) -> impl Iterator<Item = (Time, JobId)> {
        self.blocked.let_in.iter().copied().filter(move |(until, id)| {
            let is_open = |waiting: &Waiting| {
                waiting.group.0 == vo && !waiting.is_quota_blocked && waiting.proposal.is_none()
            };
            now < *until && self.queue.get(*id).is_some_and(is_open)
        })
    }

    pub(crate) fn review_quota_soon(&mut self, vo: VoId) {
        self.blocked.to_unblock.insert(vo);
    }

    pub(crate) fn review_all_quotas_soon(&mut self) {
        for lane in self.queue.lanes() {
            if let Lane::QuotaBlocked(vo) = lane {
                self.blocked.to_unblock.insert(*vo);
            }
        }
    }

    pub(crate) fn has_quotas_to_review(&self) -> bool {
        !self.blocked.to_unblock.is_empty()
    }

    /// Checks the quotas once more for a proposal, since they may have changed. Returns false, and blocks the job, if they
    /// do not allow it.
    pub(super) fn passes_quota(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        proposal: &Proposal,
    ) -> bool {
        let (id, size) = (proposal.job, proposal.shape.total());
        let is_allowed = base.vos.check_quota(&self.job(id).request, size, proposal.end_by()).is_ok();
        if !is_allowed && let Some(waiting) = self.step_out(base, consumer, id) {
            let missed_turns = waiting.missed_turns + u32::from(proposal.provider == base.cx.me);
            self.line_up(
                base,
                id,
                Waiting { is_quota_blocked: true, size, missed_turns, ..waiting },
                Time(0),
            );
            self.blocked.to_reclaim.insert(proposal.vo);
            base.vos.report_soon(&mut base.cx, proposal.vo);
        }
        is_allowed
    }

    /// Lets in the blocked jobs that their quotas now allow.
    pub(crate) fn unblock(&mut self, base: &mut Base) {
        self.blocked.let_in = self.blocked.let_in.split_off(&(base.cx.now, JobId([0; 32])));
        for vo in std::mem::take(&mut self.blocked.to_unblock) {
            for id in self.passing(base, vo) {
                if let Some(waiting) = self.queue.remove(id) {
                    let has_missed_enough = waiting.missed_turns >= MOST_MISSED_TURNS;
                    self.line_up(base, id, Waiting { is_quota_blocked: false, ..waiting }, Time(0));
                    let planned = base.capacity.place_at_home(self.job(id)).filter(|_| has_missed_enough);
                    self.blocked
                        .let_in
                        .insert((planned.unwrap_or(Time(0)).max(base.cx.now) + CLAIM_LASTS, id));
                    base.vos.report_soon(&mut base.cx, vo);
                }
            }
            if self.queue.groups(&Lane::QuotaBlocked(vo)).next().is_some() {
                base.cx.timers.no_later_than(Timer::Quotas, base.cx.now + REVIEW_QUOTAS_EVERY);
                self.blocked.to_reclaim.insert(vo);
            }
        }
    }

    /// The blocked jobs of a VO that fit its quotas together, in their turn.
    fn passing(&self, base: &mut Base, vo: VoId) -> Vec<JobId> {
        let groups: Vec<_> = self.queue.groups(&Lane::QuotaBlocked(vo)).collect();
        let ranks = ranks_of(base, groups.iter().map(|(group, _)| *group));
        let (depth, soon) = (base.cx.config.plan_depth, base.cx.now + START_WITHIN);
        base.vos.try_out(vo, |quotas| {
            let mut passed = Vec::new();
            // Jobs within their own group's quota go first. Otherwise a job that borrows would take what has just been
            // reclaimed for such a job, and would then be preempted in turn.
            for may_borrow in [false, true] {
                let (crowded, earlier) =
                    (&RefCell::new(BTreeSet::new()), BTreeSet::from_iter(passed.clone()));
                // In these groups a job waits for GPUs. It holds back only the jobs that need GPUs too.
                let mut short_of_gpus = BTreeSet::new();
                let queues = groups.iter().map(|(group, jobs)| {
                    let front = self.queue.front_of_blocked(group, jobs, depth);
                    self.queue.costed(front.take_while(move |_| !crowded.borrow().contains(group)))
                });
                let mut has_borrowers = false;
                for id in
                    fair_order(ranks.iter().cloned().zip(queues).collect()).filter(|id| !earlier.contains(id))
                {
                    let (Waiting { group, size, .. }, duration) =
                        (self.queue.of(id), self.job(id).request.duration);
                    if size.gpus > 0 && (short_of_gpus.contains(group) || lacks_gpus(quotas, &group.1, *size))
                    {
                        short_of_gpus.insert(group);
                        continue;
                    }
                    match quotas.check(&group.1, quota_needed(*size, duration), soon + duration) {
                        Ok(()) if !may_borrow && quotas.is_borrowing(&group.1, Tally::holding(*size)) => {
                            has_borrowers = true;
                            crowded.borrow_mut().insert(group);
                        }
                        Ok(()) => {
                            quotas.hold(&group.1, Tally::holding(*size));
                            passed.push(id);
                        }
                        Err(denial) => crowded.borrow_mut().extend(denial.crowded.then_some(group)),
                    }
                }
                if !has_borrowers {
                    break;
                }
            }
            for Waiting { group, size, .. } in passed.iter().map(|id| self.queue.of(*id)) {
                quotas.release(&group.1, Tally::holding(*size));
            }
            passed
        })
    }

    /// Takes borrowed quota back for blocked jobs that are within their own group's quota.
    pub(crate) fn reclaim_quota(&mut self, base: &mut Base, consumer: &mut Consumer) {
        for vo in std::mem::take(&mut self.blocked.to_reclaim) {
            if base.vos.preemptible_holds(vo).next().is_some() {
                for contract in self.borrowers_to_end(base, vo) {
                    consumer.wish(base, contract, Wish::Reclaim);
                }
            }
        }
    }

    fn borrowers_to_end(&self, base: &Base, vo: VoId) -> Vec<ContractId> {
        let mut quotas = base.vos.quotas(vo).without_history();
        let stays = |hold: &&Hold| {
            let entry = base.contracts.entry(hold.contract);
            // A withdrawal does not end a job that has started.
            let has_started = || self.get(entry.contract.proposal.job).is_some_and(Job::is_running);
            entry.wish == Wish::Run || entry.wish == Wish::Withdraw && has_started()
        };
        let (mut candidates, leaving): (Vec<&Hold>, Vec<_>) = base.vos.preemptible_holds(vo).partition(stays);
        for hold in leaving {
            quotas.release(&hold.group, hold.held);
        }
        let (mut chosen, mut stuck) = (Vec::new(), BTreeSet::new());
        for job in self.queue.in_turn(base, &Lane::QuotaBlocked(vo)).into_iter().take(FRONT) {
            let (request, size) = (&self.job(job).request, self.queue.of(job).size);
            let check = |quotas: &Quotas| {
                quotas.check(
                    &request.group,
                    quota_needed(size, request.duration),
                    base.cx.now + request.duration,
                )
            };
            // No job overtakes an earlier job of its group that is crowded out, so nothing is preempted for the later job.
            let is_behind =
                [false, size.gpus > 0].iter().any(|for_gpus| stuck.contains(&(&request.group, *for_gpus)));
            let line = (&request.group, lacks_gpus(&quotas, &request.group, size));
            if check(&quotas).is_err_and(|denial| denial.crowded) {
                stuck.insert(line);
            }
            if is_behind || quotas.is_borrowing(&request.group, Tally::holding(size)) {
                continue;
            }
            let Some(ending) = fewest_borrowers(&mut quotas, &candidates, |quotas| check(quotas).is_ok())
            else {
                continue;
            };
            for hold in &ending {
                quotas.release(&hold.group, hold.held);
            }
            quotas.hold(&request.group, Tally::holding(size));
            stuck.remove(&line);
            chosen.extend(ending.iter().map(|hold| hold.contract));
            candidates.retain(|hold| !chosen.contains(&hold.contract));
        }
        chosen
    }
}

/// The fewest of these jobs whose end makes another job fit. A group gives back what it has borrowed, and no more.
fn fewest_borrowers<'a>(
    quotas: &mut Quotas,
    candidates: &[&'a Hold],
    fits: impl Fn(&Quotas) -> bool,
) -> Option<Vec<&'a Hold>> {
    let borrowers = candidates.iter().filter(|hold| quotas.is_borrowing(&hold.group, Tally::ZERO));
    let borrowers: Vec<_> = borrowers.map(|hold| (*hold, hold.held.amount().cpus)).collect();
    // This says whether the job would then fit, and whether all that is ended was borrowed.
    let mut without = |ending: &[&Hold]| {
        let mut is_all_borrowed = true;
        for hold in ending {
            is_all_borrowed &= quotas.is_borrowing(&hold.group, Tally::ZERO);
            quotas.release(&hold.group, hold.held);
        }
        let is_enough = fits(quotas);
        for hold in ending {
            quotas.hold(&hold.group, hold.held);
        }
        (is_enough, is_all_borrowed)
    };
    let ending = if without(&[]).0 { Some(vec![]) } else { fewest(&borrowers, |ending| without(ending).0) };
    ending.filter(|ending| without(ending).1)
}
