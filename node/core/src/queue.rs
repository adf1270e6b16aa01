//! Waiting jobs, and the order in which they get their turn. Nothing here is stored: it follows from the jobs.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Fit, Jobs, Rank, fair_order};
use intertie_protocol::{Amount, Hash, JobId, Proposal, Refusal, Signed, SiteId, Time, VoId};

use super::Site;
use super::prospects::{Lead, Route};

/// A VO and one of its groups.
pub(super) type Account = (VoId, String);
type InOrder = BTreeSet<(u64, JobId)>;

/// How much a job that is only ahead in the queue counts in fair share. In full, a deep queue would outweigh what was
/// really used, and an account beyond its share would keep getting places to backfill from.
const UNSTARTED: f64 = 1.0 / 32.0;

pub(super) struct Waiting {
    pub(super) order: u64,
    pub(super) since: Time,
    pub(super) account: Account,
    /// The least that it would hold anywhere.
    pub(super) size: Amount,
    /// CPU-milliseconds.
    pub(super) cost: f64,
    pub(super) home: Vec<Fit>,
    /// Why a pool at home that could serve it does not for now.
    pub(super) paused: Option<Refusal>,
    pub(super) routes: Vec<Route>,
    /// Held back by a quota: it has no place at home and is offered to nobody.
    pub(super) parked: bool,
    /// The room for which it was taken out of another queue, and which the advert no longer shows.
    pub(super) bound_for: Option<Lead>,
    /// The one proposal that is being pursued.
    pub(super) offer: Option<Pursuit>,
    pub(super) rebuffs: BTreeMap<Lead, Rebuff>,
    /// While no site could ever serve it: when it fails, and why.
    pub(super) stranded: Option<(Time, String)>,
}

#[derive(Clone, Copy)]
pub(super) struct Pursuit {
    pub(super) contract: Hash,
    pub(super) lead: Lead,
    pub(super) give_up: Time,
}

/// A partner's last no to a job.
pub(super) struct Rebuff {
    pub(super) refusal: Refusal,
    pub(super) count: u32,
    pub(super) until: Time,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lane {
    Home,
    Parked(VoId),
    /// By the sites that could run them, so that jobs for a silent one stand in nobody else's way.
    Away(Vec<SiteId>),
}

impl Waiting {
    /// Whether it is still free to take up a contract that a partner has granted.
    pub(super) fn may_take(&self, contract: Hash, lead: Lead) -> bool {
        let is_open = !self.parked && self.routes.iter().any(|route| route.lead() == lead);
        is_open && self.offer.is_none_or(|offer| offer.contract == contract)
    }

    fn lanes(&self) -> Vec<Lane> {
        if self.parked {
            return vec![Lane::Parked(self.account.0)];
        }
        let mut sites: Vec<_> = self.routes.iter().map(|route| route.host).collect();
        sites.dedup();
        let away = (!sites.is_empty()).then_some(Lane::Away(sites));
        (!self.home.is_empty()).then_some(Lane::Home).into_iter().chain(away).collect()
    }
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) waiting: BTreeMap<JobId, Waiting>,
    /// The waiting jobs that are held, or whose begin time has not come.
    pub(super) deferred: BTreeSet<JobId>,
    /// The waiting jobs that could have started at home but for room on the disk, with the bytes that each needs.
    pub(super) short_of_room: BTreeMap<JobId, u64>,
    pub(super) lanes: BTreeMap<Lane, BTreeMap<Account, InOrder>>,
    /// CPUs that are waited for.
    pub(super) demand: BTreeMap<Account, u64>,
    pub(super) unanswered: BTreeMap<Hash, Signed<Proposal>>,
    /// The last contract for a later start that each host was asked for.
    pub(super) ahead: BTreeMap<SiteId, Hash>,
    pub(super) worth_offering: bool,
    /// Whether a home job has come, or a job has ended here, since the places were given out.
    pub(super) worth_planning: bool,
    /// VOs whose parked jobs are worth another look.
    pub(super) gates: BTreeSet<VoId>,
    /// And those in which borrowed quota may be wanted back.
    pub(super) reclaims: BTreeSet<VoId>,
    pub(super) last_order: u64,
}

impl Queue {
    pub(super) fn insert(&mut self, job: JobId, waiting: Waiting) {
        for lane in waiting.lanes() {
            self.worth_offering |= matches!(lane, Lane::Away(_));
            self.worth_planning |= lane == Lane::Home;
            self.lanes
                .entry(lane)
                .or_default()
                .entry(waiting.account.clone())
                .or_default()
                .insert((waiting.order, job));
        }
        *self.demand.entry(waiting.account.clone()).or_default() += waiting.size.cpus;
        self.waiting.insert(job, waiting);
    }

    pub(super) fn remove(&mut self, job: JobId) -> Option<Waiting> {
        let waiting = self.waiting.remove(&job)?;
        for lane in waiting.lanes() {
            let accounts = self.lanes.get_mut(&lane)?;
            let jobs = accounts.get_mut(&waiting.account)?;
            jobs.remove(&(waiting.order, job));
            jobs.is_empty().then(|| accounts.remove(&waiting.account));
            accounts.is_empty().then(|| self.lanes.remove(&lane));
        }
        if let Some((account, left @ 1..)) = self
            .demand
            .remove_entry(&waiting.account)
            .map(|(account, cpus)| (account, cpus - waiting.size.cpus))
        {
            self.demand.insert(account, left);
        }
        Some(waiting)
    }

    pub(super) fn accounts(&self, lane: &Lane) -> impl Iterator<Item = (&Account, &InOrder)> + use<'_> {
        self.lanes.get(lane).into_iter().flatten()
    }

    pub(super) fn costed<'a>(&'a self, jobs: impl Iterator<Item = &'a (u64, JobId)> + 'a) -> Jobs<'a, JobId> {
        Box::new(jobs.map(|(_, job)| (*job, self.waiting[job].cost * UNSTARTED)))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
            && self.deferred.is_empty()
            && self.lanes.is_empty()
            && self.demand.is_empty()
            && self.unanswered.is_empty()
    }
}

impl Site {
    /// How each account stands. Between VOs the site's rules decide, and within one its charter.
    pub(super) fn ranks<'a>(&self, accounts: impl Iterator<Item = &'a Account>) -> Vec<Vec<Rank>> {
        let mut vos = BTreeMap::new();
        let of = |(number, (vo, group)): (usize, &Account)| {
            let mut ranks = self.vos[vo].quotas.ranks(group, self.now);
            let (priority, share) = self.site_rule(*vo).map_or((0, 1), |rule| (rule.priority, rule.share));
            ranks[0] =
                Rank { key: *vos.entry(*vo).or_insert(number), priority, share: share.into(), ..ranks[0] };
            // Groups that have been removed share the ranks of the one that is left.
            ranks.push(Rank { key: number, ..ranks[0] });
            ranks
        };
        accounts.enumerate().map(of).collect()
    }

    fn merged<'a>(&self, queues: Vec<(&Account, Jobs<'a, JobId>)>) -> impl Iterator<Item = JobId> + use<'a> {
        let ranks =
            if queues.len() > 1 { self.ranks(queues.iter().map(|queue| queue.0)) } else { vec![vec![]] };
        fair_order(ranks.into_iter().zip(queues.into_iter().map(|queue| queue.1)).collect())
    }

    /// The first `plan_depth` jobs of a lane: by fair share between accounts, and oldest first within one.
    pub(super) fn in_turn(&self, lane: &Lane) -> Vec<JobId> {
        let queues =
            self.queue.accounts(lane).map(|(account, jobs)| (account, self.queue.costed(jobs.iter())));
        self.merged(queues.collect()).take(self.policy.plan_depth).collect()
    }

    /// The same of every lane to partners, in one order.
    pub(super) fn in_turn_for_partners(&self) -> Vec<JobId> {
        let lanes: Vec<_> = self.queue.lanes.keys().filter(|lane| matches!(lane, Lane::Away(_))).collect();
        if let [lane] = lanes[..] {
            return self.in_turn(lane);
        }
        let mut accounts: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for job in lanes.into_iter().flat_map(|lane| self.in_turn(lane)) {
            let waiting = &self.queue.waiting[&job];
            accounts.entry(&waiting.account).or_default().push((waiting.order, job));
        }
        accounts.values_mut().for_each(|jobs| jobs.sort_by_key(|(order, _)| *order));
        self.merged(
            accounts.iter().map(|(account, jobs)| (*account, self.queue.costed(jobs.iter()))).collect(),
        )
        .collect()
    }
}
