//! What each home site needs of each group's quota.
//!
//! The keeper plays through what one queue for the whole VO would start now. A site needs what it uses, and what its jobs
//! among those would take. A site's *part* is what the managers' split gives it. Jobs within their site's part go first, and
//! the others go by age.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use intertie_protocol::{Charter, Group, Line, Measure, Tally, Time};

use crate::quotas::Quotas;

/// One group's quota, as far as it can be moved between the sites that report their demand.
#[derive(Clone, Default)]
pub(crate) struct Movable {
    pub(crate) whole: Tally,
    /// What each of those sites keeps even while it is idle.
    pub(crate) floor: Tally,
    /// The part of each holder. It is `None` for a holder whose allowance does not follow its demand.
    pub(crate) parts: Vec<Option<Tally>>,
    /// What each holder needs, which is what it uses and what its next jobs would take.
    pub(crate) needs: Vec<Tally>,
    /// The part of those needs that is for jobs which have no room until jobs at other sites end.
    pub(crate) pending: Vec<Tally>,
    /// What each holder uses.
    pub(crate) used: Vec<Tally>,
    /// For each measure, the holder of the first job that has to wait for it. That holder gets what is left over.
    pub(crate) next: [Option<usize>; 6],
    /// The holder of a job that is larger than its part and whose turn has come. The others give way to it.
    pub(crate) claimant: Option<usize>,
}

impl Movable {
    fn sites(&self) -> impl Iterator<Item = usize> {
        (0..self.parts.len()).filter(|site| self.parts[*site].is_some())
    }

    pub(crate) fn need_or_floor(&self, site: usize) -> Tally {
        Tally::from_fn(|measure| self.needs[site][measure].max(self.floor[measure]))
    }

    /// The most that one site could ever get.
    fn attainable(&self) -> Tally {
        let others = self.sites().count().saturating_sub(1) as u64;
        Tally::from_fn(|measure| {
            self.whole[measure].saturating_sub(self.floor[measure].saturating_mul(others))
        })
    }
}

/// Whether `more` on top of `used` stays within a limit. Only what is held at an instant counts.
fn holds_within(used: Tally, more: Tally, limit: Tally) -> bool {
    let fits = |measure: Measure| more[measure] == 0 || (used + more)[measure] <= limit[measure];
    Measure::ALL.into_iter().filter(|measure| !measure.is_spent()).all(fits)
}

/// The waiting jobs of one group at one site, without those that the site could never get room for.
struct Queue<'a> {
    site: usize,
    path: &'a str,
    /// The groups from that one upwards whose quotas limit something.
    lineage: Vec<usize>,
    /// The oldest job is the last.
    jobs: Vec<(Time, Tally)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    /// The job is larger than its site's part, and no job that competes with it is older.
    Oldest,
    WithinPart,
    BeyondPart,
}

struct Play<'a> {
    groups: &'a mut [Movable],
    central: Quotas,
    /// For each group, the sum of what its sites need or keep.
    taken: Vec<Tally>,
    /// For each group, when its oldest waiting job was submitted.
    oldest: Vec<Time>,
}

impl Play<'_> {
    /// The place of a queue's first job in the order in which jobs get the quota.
    fn rank(&self, queue: &Queue) -> Option<(bool, Claim, Time)> {
        let &(since, ask) = queue.jobs.last()?;
        let fits = |index: usize, used| {
            self.groups[index].parts[queue.site].is_some_and(|part| holds_within(used, ask, part))
        };
        let groups = || queue.lineage.iter().copied();
        let claim = if groups().any(|index| !fits(index, Tally::ZERO) && since <= self.oldest[index]) {
            Claim::Oldest
        } else if groups().all(|index| fits(index, self.groups[index].needs[queue.site])) {
            Claim::WithinPart
        } else {
            Claim::BeyondPart
        };
        Some((self.central.is_borrowing(queue.path, ask), claim, since))
    }

    /// The groups that have too little left for a job, each with the measure that it lacks.
    fn shortages(&self, queue: &Queue, ask: Tally) -> Vec<(usize, Measure)> {
        let is_short = |&(index, measure): &(usize, Measure)| {
            let group = &self.groups[index];
            let more = group.needs[queue.site] + ask - group.need_or_floor(queue.site);
            more[measure] > 0 && (self.taken[index] + more)[measure] > group.whole[measure]
        };
        let all = queue.lineage.iter().flat_map(|index| Measure::ALL.map(|measure| (*index, measure)));
        all.filter(is_short).collect()
    }

    fn take(&mut self, queue: &Queue, ask: Tally) {
        for &index in &queue.lineage {
            let group = &mut self.groups[index];
            let before = group.need_or_floor(queue.site);
            group.needs[queue.site] = group.needs[queue.site] + ask;
            self.taken[index] = self.taken[index] + (group.need_or_floor(queue.site) - before);
        }
        self.central.hold(queue.path, ask.held());
    }
}

/// Adds to each site's needs the waiting jobs whose turn it is. `central` holds what all sites use together, and `lines`
/// has the waiting jobs of each holder.
pub(crate) fn add_demand(charter: &Charter, central: Quotas, groups: &mut [Movable], lines: &[&[Line]]) {
    let mut oldest = vec![Time::NEVER; groups.len()];
    let mut queues = Vec::new();
    for (site, line) in
        lines.iter().enumerate().flat_map(|(site, own)| own.iter().map(move |line| (site, line)))
    {
        let lineage = Group::lineage(&line.path).filter_map(|path| charter.find(path));
        let lineage: Vec<_> = lineage.filter(|index| charter.groups[*index].quota.limits()).collect();
        if lineage.iter().any(|index| groups[*index].parts[site].is_none()) {
            continue;
        }
        let limits: Vec<_> = lineage.iter().map(|index| groups[*index].attainable()).collect();
        let jobs =
            line.jobs.iter().rev().filter(|(_, ask)| limits.iter().all(|limit| *ask - *limit == Tally::ZERO));
        let jobs: Vec<_> = jobs.copied().collect();
        if let Some((since, _)) = jobs.last() {
            lineage.iter().for_each(|index| oldest[*index] = oldest[*index].min(*since));
        }
        queues.push(Queue { site, path: &line.path, lineage, jobs });
    }
    let total =
        |group: &Movable| group.sites().fold(Tally::ZERO, |sum, site| sum + group.need_or_floor(site));
    let mut play = Play { taken: groups.iter().map(total).collect(), groups, central, oldest };

    // As at one site, a job that waits holds back the later jobs of its group. If it waits for GPUs, it holds back only
    // those that need GPUs too.
    let mut held_back = BTreeSet::new();
    let ranked =
        queues.iter().enumerate().filter_map(|(index, queue)| Some(Reverse((play.rank(queue)?, index))));
    let mut order: BinaryHeap<_> = ranked.collect();
    while let Some(Reverse((rank, index))) = order.pop() {
        let queue = &mut queues[index];
        // What other jobs have taken meanwhile may have moved this one back.
        if play.rank(queue) == Some(rank)
            && let Some((_, ask)) = queue.jobs.pop()
        {
            let ((borrows, claim, _), short) = (rank, play.shortages(queue, ask));
            let is_behind =
                [false, ask[Measure::Gpus] > 0].iter().any(|gpus| held_back.contains(&(queue.path, *gpus)));
            let has_room = short.is_empty() && play.central.check(queue.path, ask.held(), Time(0)).is_ok();
            let is_affordable = !short.iter().any(|(_, measure)| measure.is_spent());
            for index in
                queue.lineage.iter().filter(|_| claim == Claim::Oldest && is_affordable && !is_behind)
            {
                play.groups[*index].claimant.get_or_insert(queue.site);
            }
            if !is_affordable {
                // No job's end brings back a budget, so nothing waits behind this job.
            } else if has_room && (!is_behind || claim < Claim::BeyondPart) {
                play.take(queue, ask);
            } else {
                for &(index, measure) in short.iter().filter(|_| !is_behind) {
                    play.groups[index].next[measure as usize].get_or_insert(queue.site);
                }
                held_back.insert((queue.path, short.iter().any(|(_, measure)| *measure == Measure::Gpus)));
                // The other sites are cut back for it, so that they start nothing new in the room that their jobs leave.
                if claim < Claim::BeyondPart && !(borrows && short.is_empty()) {
                    play.take(queue, ask);
                    for index in &queue.lineage {
                        let pending = &mut play.groups[*index].pending[queue.site];
                        *pending = *pending + ask;
                    }
                } else if ask[Measure::Gpus] == 0 {
                    queue.jobs.clear();
                }
            }
        }
        order.extend(play.rank(queue).map(|rank| Reverse((rank, index))));
    }
}
