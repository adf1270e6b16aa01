//! The waiting jobs, and the order in which they get their turn. Nothing here is stored, since it follows from the jobs.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Fit, Rank, fair_order};
use intertie_protocol::{Amount, JobId, Refusal, SiteId, Time, VoId};

use super::Jobs;
use crate::base::Base;
use crate::eligibility::RemotePool;
use crate::ids::{ContractId, GroupKey, OfferId, PathEnds};

/// The most jobs that partners keep refusing and that still let the jobs behind them be offered.
const MOST_PASSED_OVER: usize = 1024;

type InOrder = BTreeSet<(u64, JobId)>;

/// The weight in fair share of a job that has not started and is only ahead in the queue. If it counted in full, a deep
/// queue would outweigh what was really used, and a group beyond its share would keep getting places to backfill from.
const UNSTARTED: f64 = 1.0 / 32.0;

pub(super) struct Waiting {
    pub(super) order: u64,
    pub(super) since: Time,
    pub(super) group: GroupKey,
    /// The least that the job would hold at any site.
    pub(super) size: Amount,
    /// The CPU-milliseconds that the job would use.
    pub(super) cost: f64,
    pub(super) home: Vec<Fit>,
    /// Why a pool at home that could serve the job takes no new work for now.
    pub(super) paused: Option<Refusal>,
    pub(super) away: Vec<RemotePool>,
    /// A job that a quota blocks has no place at home, and is offered to nobody.
    pub(super) is_quota_blocked: bool,
    /// How often its quota had no room when its place at home was due.
    pub(super) missed_turns: u32,
    pub(super) proposal: Option<OpenProposal>,
    pub(super) backoffs: BTreeMap<PathEnds, Backoff>,
    pub(super) tries: Tries,
    /// While no site could ever serve it, this says when it fails and why.
    pub(super) unschedulable: Option<(Time, String)>,
}

/// The one proposal that a waiting job has made to a partner.
#[derive(Clone, Copy)]
pub(super) struct OpenProposal {
    pub(super) contract: ContractId,
    pub(super) ends: PathEnds,
    pub(super) give_up: Time,
    /// The edition of its VO's charter whose quotas allowed it, if the job has held its quota ever since.
    pub(super) allowed_by: Option<u64>,
}

/// A partner's last refusal of a job, and until when the job leaves that partner alone.
pub(super) struct Backoff {
    pub(super) refusal: Refusal,
    pub(super) count: u32,
    pub(super) until: Time,
    /// Whether only a place for a later start was refused. The job may then still take room that the partner advertises.
    pub(super) is_about_later: bool,
}

/// How often a waiting job has been proposed to each pool under each agreement.
#[derive(Default)]
pub(super) struct Tries(BTreeMap<(OfferId, SiteId, usize), u32>);

impl Tries {
    /// After so many proposals that came to nothing, the job's other choices get their turn.
    const IN_A_ROUND: u32 = 3;

    pub(super) fn count(&mut self, pool: &RemotePool) {
        *self.0.entry((pool.agreement, pool.host, pool.pool)).or_default() += 1;
    }

    fn is_often_refused(&self) -> bool {
        self.0.values().any(|tries| *tries >= Self::IN_A_ROUND)
    }

    /// Pools with fewer rounds are chosen first. An advert cannot show every rule, so the best choice may refuse for ever.
    pub(super) fn rounds(&self, pool: &RemotePool) -> u32 {
        self.0.get(&(pool.agreement, pool.host, pool.pool)).map_or(0, |tries| tries / Self::IN_A_ROUND)
    }
}

/// A line in which jobs wait for the same thing.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lane {
    Home,
    QuotaBlocked(VoId),
    /// Each set of sites that could run a job has its own lane, so that jobs for a silent site block no other jobs.
    Away(Vec<SiteId>),
}

impl Waiting {
    fn lanes(&self) -> Vec<Lane> {
        if self.is_quota_blocked {
            return vec![Lane::QuotaBlocked(self.group.0)];
        }
        let mut sites: Vec<_> = self.away.iter().map(|pool| pool.host).collect();
        sites.dedup();
        let away = (!sites.is_empty()).then_some(Lane::Away(sites));
        (!self.home.is_empty()).then_some(Lane::Home).into_iter().chain(away).collect()
    }
}

#[derive(Default)]
pub(super) struct WaitingJobs {
    waiting: BTreeMap<JobId, Waiting>,
    lanes: BTreeMap<Lane, BTreeMap<GroupKey, InOrder>>,
    /// The jobs that a quota blocks and that need no GPU. Any number of jobs that wait for GPUs may be ahead of them.
    blocked_without_gpus: BTreeSet<(GroupKey, (u64, JobId))>,
    /// The CPUs that each group's jobs are waiting for.
    pub(super) cpus: BTreeMap<GroupKey, u64>,
    /// Whether partners may now take a job that they would not take when the jobs were last offered.
    is_worth_offering: bool,
    /// Whether a home job has come, or a job has ended here, since the places at home were given out.
    is_worth_planning: bool,
}

impl WaitingJobs {
    pub(super) fn get(&self, job: JobId) -> Option<&Waiting> {
        self.waiting.get(&job)
    }

    /// A job that is known to be waiting.
    pub(super) fn of(&self, job: JobId) -> &Waiting {
        &self.waiting[&job]
    }

    /// Returns a waiting job for a change that leaves its lanes and size as they are. For any other change, remove the job
    /// and insert it again.
    pub(super) fn get_mut(&mut self, job: JobId) -> Option<&mut Waiting> {
        self.waiting.get_mut(&job)
    }

    pub(super) fn len(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.lanes.is_empty() && self.cpus.is_empty()
    }

    pub(super) fn insert(&mut self, job: JobId, waiting: Waiting) {
        for lane in waiting.lanes() {
            self.is_worth_offering |= matches!(lane, Lane::Away(_));
            self.is_worth_planning |= lane == Lane::Home;
            self.lanes
                .entry(lane)
                .or_default()
                .entry(waiting.group.clone())
                .or_default()
                .insert((waiting.order, job));
        }
        if waiting.is_quota_blocked && waiting.size.gpus == 0 {
            self.blocked_without_gpus.insert((waiting.group.clone(), (waiting.order, job)));
        }
        *self.cpus.entry(waiting.group.clone()).or_default() += waiting.size.cpus;
        self.waiting.insert(job, waiting);
    }

    pub(super) fn remove(&mut self, job: JobId) -> Option<Waiting> {
        let waiting = self.waiting.remove(&job)?;
        if waiting.is_quota_blocked {
            self.blocked_without_gpus.remove(&(waiting.group.clone(), (waiting.order, job)));
        }
        for lane in waiting.lanes() {
            let groups = self.lanes.get_mut(&lane)?;
            let jobs = groups.get_mut(&waiting.group)?;
            jobs.remove(&(waiting.order, job));
            if jobs.is_empty() {
                groups.remove(&waiting.group);
            }
            if groups.is_empty() {
                self.lanes.remove(&lane);
            }
        }
        if let Some((group, cpus)) = self.cpus.remove_entry(&waiting.group)
            && cpus > waiting.size.cpus
        {
            self.cpus.insert(group, cpus - waiting.size.cpus);
        }
        Some(waiting)
    }

    pub(super) fn take_worth_offering(&mut self) -> bool {
        std::mem::take(&mut self.is_worth_offering)
    }

    pub(super) fn take_worth_planning(&mut self) -> bool {
        std::mem::take(&mut self.is_worth_planning)
    }

    pub(super) fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.keys()
    }

    /// The groups that have jobs in a lane, each with those jobs.
    pub(super) fn groups(&self, lane: &Lane) -> impl Iterator<Item = (&GroupKey, &InOrder)> + use<'_> {
        self.lanes.get(lane).into_iter().flatten()
    }

    /// The first `depth` of a group's blocked jobs, and then as many further ones that need no GPU.
    pub(super) fn front_of_blocked<'a>(
        &'a self,
        group: &'a GroupKey,
        jobs: &'a InOrder,
        depth: usize,
    ) -> impl Iterator<Item = &'a (u64, JobId)> {
        let further = std::iter::once_with(move || jobs.iter().nth(depth)).flatten().flat_map(move |next| {
            let without_gpus = self.blocked_without_gpus.range((group.clone(), *next)..);
            without_gpus.take_while(move |(own, _)| own == group).map(|(_, job)| job).take(depth)
        });
        jobs.iter().take(depth).chain(further)
    }

    pub(super) fn has_blocked_jobs(&self, group: &GroupKey) -> bool {
        self.lanes.get(&Lane::QuotaBlocked(group.0)).is_some_and(|groups| groups.contains_key(group))
    }

    /// The waiting jobs of one VO or of all, oldest first.
    pub(super) fn oldest_first(&self, vo: Option<VoId>) -> Vec<JobId> {
        let concerned = self.waiting.iter().filter(|(_, waiting)| vo.is_none_or(|vo| waiting.group.0 == vo));
        let mut jobs: Vec<_> = concerned.map(|(id, waiting)| (waiting.order, *id)).collect();
        jobs.sort();
        jobs.into_iter().map(|(_, id)| id).collect()
    }

    /// Pairs each job with the cost that it counts for in fair share.
    pub(super) fn costed<'a>(
        &'a self,
        jobs: impl Iterator<Item = &'a (u64, JobId)> + 'a,
    ) -> intertie_policy::Jobs<'a, JobId> {
        Box::new(jobs.map(|(_, job)| (*job, self.waiting[job].cost * UNSTARTED)))
    }

    /// The first `plan_depth` jobs of a lane. Fair share decides between groups, and the oldest job comes first within one.
    /// Jobs that partners keep refusing do not count, since they would keep all others from being offered.
    pub(super) fn in_turn(&self, base: &Base, lane: &Lane) -> Vec<JobId> {
        let queues = self.groups(lane).map(|(group, jobs)| (group, self.costed(jobs.iter())));
        let (mut front, mut depth, mut passed_over) = (vec![], base.cx.config.plan_depth, 0);
        for job in merged(base, queues.collect()) {
            front.push(job);
            let is_passed_over = matches!(lane, Lane::Away(_)) && self.of(job).tries.is_often_refused();
            if is_passed_over && passed_over < MOST_PASSED_OVER {
                passed_over += 1;
                depth += 1;
            }
            if front.len() >= depth {
                break;
            }
        }
        front
    }

    /// Returns the first `plan_depth` jobs of every lane to partners, merged into one fair-share order. Within a group the
    /// job with the lowest `rank` comes first, and of equals the oldest.
    pub(super) fn in_turn_for_partners(
        &self,
        base: &Base,
        rank: impl Fn(JobId, &Waiting) -> Time,
    ) -> Vec<JobId> {
        let lanes = self.lanes().filter(|lane| matches!(lane, Lane::Away(_)));
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for job in lanes.flat_map(|lane| self.in_turn(base, lane)) {
            let waiting = self.of(job);
            groups.entry(&waiting.group).or_default().push((rank(job, waiting), (waiting.order, job)));
        }
        for jobs in groups.values_mut() {
            jobs.sort_by_key(|(rank, (order, _))| (*rank, *order));
        }
        let queues =
            groups.iter().map(|(group, jobs)| (*group, self.costed(jobs.iter().map(|(_, job)| job))));
        merged(base, queues.collect()).collect()
    }
}

/// How each group stands in fair share. Between VOs the site's rules decide, and within one its charter does.
pub(super) fn ranks_of<'a>(base: &Base, groups: impl Iterator<Item = &'a GroupKey>) -> Vec<Vec<Rank>> {
    let mut vos = BTreeMap::new();
    let of = |(number, (vo, group)): (usize, &GroupKey)| {
        let mut ranks = base.vos.quotas(*vo).ranks(group, base.cx.now);
        let (priority, share) = base.vos.site_rule(*vo).map_or((0, 1), |rule| (rule.priority, rule.share));
        ranks[0] = Rank { key: *vos.entry(*vo).or_insert(number), priority, share: share.into(), ..ranks[0] };
        // A group that has been removed from the charter has the ranks of its nearest remaining ancestor, so one more rank
        // tells such groups apart.
        ranks.push(Rank { key: number, ..ranks[0] });
        ranks
    };
    groups.enumerate().map(of).collect()
}

fn merged<'a>(
    base: &Base,
    queues: Vec<(&GroupKey, intertie_policy::Jobs<'a, JobId>)>,
) -> impl Iterator<Item = JobId> + use<'a> {
    let ranks =
        if queues.len() > 1 { ranks_of(base, queues.iter().map(|queue| queue.0)) } else { vec![vec![]] };
    fair_order(ranks.into_iter().zip(queues.into_iter().map(|queue| queue.1)).collect())
}

impl Jobs {
    /// Has the waiting jobs offered to partners before the present step ends.
    pub(crate) fn offer_soon(&mut self) {
        self.queue.is_worth_offering = true;
    }

    /// Has the places at home given out afresh before the present step ends.
    pub(crate) fn plan_soon(&mut self) {
        self.queue.is_worth_planning = true;
    }

    /// Whether any job waits for room at the site.
    pub(crate) fn seek_room_at(&self, site: SiteId) -> bool {
        self.queue.lanes().any(|lane| matches!(lane, Lane::Away(hosts) if hosts.contains(&site)))
    }
}
