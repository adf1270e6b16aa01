//! Which nodes of the site's pools the jobs in Slurm's queue are waiting for.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use intertie_policy::{BatchQueue, Candidates, Queued, Unlent, Way};
use intertie_protocol::{Amount, Hash, Name};

use super::Slurm;
use super::cluster::{Node, Partition};
use super::jobs::{Job, is_recent};
use super::limits::Limits;
use super::view::View;
use super::wishes::{self, Grain, Wishes};
use crate::system::{Followed, Stage, Territory};

/// So many of the waiting jobs are read, in the order of their priority. Later ones would only start later still.
const MOST_READ: usize = 256;
/// Each array has an entry for its next task. All arrays together have so many for their further tasks, so that a large
/// array does not hide the jobs behind it.
const MOST_FURTHER_TASKS: usize = 256;

/// The nodes that one partition has of the pools, grouped by their pool and their grain. Each has its index in the pool.
type Members<'a> = BTreeMap<(&'a Name, Grain), Vec<(u32, &'a Node)>>;

struct Cluster<'a> {
    view: &'a View,
    /// Partitions often overlap, so the jobs of others than a pool's own may want its nodes too.
    partitions: BTreeMap<&'a String, Members<'a>>,
    /// The nodes that are in no pool, have room now, and that no earlier job counts on.
    spare: Vec<&'a Node>,
    /// The most that any of the pools' nodes has of each resource.
    largest: Amount,
    counts_memory: bool,
}

/// Adds to a queue the first jobs that wait only for room and could use the pools, with one entry for each task of an array.
/// A job for which the site's calendar has a booking is left out.
pub(super) fn fill(
    queue: &mut BatchQueue,
    slurm: &Slurm,
    pools: &[Territory],
    booked: &BTreeMap<Hash, Followed>,
    view: &View,
    jobs: &[Job],
) -> Result<()> {
    let is_unbooked = |contract| booked.get(&contract).is_some_and(|one| one.booked.is_none());
    let mut waiting =
        jobs.iter().filter(|job| job.contenders > 0 && job.contract.is_none_or(is_unbooked)).peekable();
    if waiting.peek().is_none() {
        return Ok(());
    }
    let mut cluster = Cluster::of(pools, view, jobs, &queue.unlent);
    let has_members = |job: &&Job| job.partitions.iter().any(|name| cluster.partitions.contains_key(name));
    let waiting: Vec<_> = waiting.filter(has_members).take(MOST_READ).collect();
    let wishes = wishes::of(slurm, &waiting)?;
    // The limits only decide how many guests are evicted.
    let may_evict = !booked.is_empty() && pools.iter().any(|pool| pool.is_opportunistic);
    let accounting = may_evict.then(|| slurm.accounting(&view.settings));
    let mut limits = accounting.as_ref().map(|accounting| Limits::new(slurm, accounting, view, jobs));
    let (mut further, mut seen) = (MOST_FURTHER_TASKS, Vec::new());
    for (job, wishes) in waiting.iter().filter_map(|job| Some((*job, wishes.get(&job.record.id)?))) {
        let is_running =
            |other: &&Job| other.family == job.family && matches!(other.record.stage, Stage::Active(_));
        let allowed = wishes.throttle.map(|most| most.saturating_sub(jobs.iter().filter(is_running).count()));
        let mut count = job.contenders.min(allowed.unwrap_or(usize::MAX));
        if wishes.is_exclusive_to_user && wishes.most_nodes == 1 {
            // An entry stands for a whole node, and so for all of the user's like jobs that will share it.
            let (kind, sharing) = ((wishes, &job.partitions, job.record.limit), cluster.most_on_a_node(job));
            let before: usize = seen.iter().filter(|(other, _)| *other == kind).map(|(_, count)| count).sum();
            seen.push((kind, count));
            count = (before + count).div_ceil(sharing) - before.div_ceil(sharing);
        }
        let draws = limits.as_mut().map(|limits| limits.draws(job, &wishes.licences)).unwrap_or_default();
        let entry = |ways| Queued {
            ways,
            duration: wishes.shortest.or(job.record.limit),
            part_of: wishes.part_of,
            draws: draws.clone(),
        };
        let before = queue.jobs.len();
        queue.jobs.extend(
            (0..count.min(further + 1)).map_while(|_| cluster.ways_of_a_task(job, wishes)).map(entry),
        );
        further -= (queue.jobs.len() - before).saturating_sub(1);
    }
    queue.limits = limits.map(|limits| limits.left).unwrap_or_default();
    queue.foresight = Some(view.settings.backfill_window());
    Ok(())
}

impl<'a> Cluster<'a> {
    fn of(pools: &'a [Territory], view: &'a View, jobs: &[Job], unlent: &[Unlent]) -> Self {
        let unlent: BTreeMap<_, _> =
            unlent.iter().map(|one| ((&one.pool, one.node), one.free_now().cpus)).collect();
        let (mut by_host, mut partitions) = (view.by_host(), BTreeMap::<_, Members>::new());
        let mut largest = Amount::ZERO;
        for pool in pools {
            let known = (0..)
                .zip(&pool.hosts)
                .filter_map(|(index, host)| Some((index, *by_host.get(host.as_str())?)));
            for (index, node) in known {
                let unlent = unlent.get(&(&pool.name, index)).copied().unwrap_or(0);
                for partition in node.partitions.iter().filter_map(|name| view.partition(Some(name))) {
                    let key = (&pool.name, Grain::of(node, partition, &view.settings, unlent));
                    partitions
                        .entry(&partition.name)
                        .or_default()
                        .entry(key)
                        .or_default()
                        .push((index, node));
                }
                largest = largest.zip(node.size, u64::max);
            }
        }
        // A node may still be shown with the room that a job has just taken.
        let is_new = |job: &&Job| {
            job.record.is_live() && job.record.run.as_ref().is_some_and(|run| is_recent(run.started))
        };
        let just_taken = jobs.iter().filter(is_new).flat_map(|job| &job.record.hosts);
        for host in pools.iter().flat_map(|pool| &pool.hosts).chain(just_taken) {
            by_host.remove(host.as_str());
        }
        let has_room =
            |node: &&Node| node.is_usable() && !node.is_reserved() && node.allocated.cpus < node.size.cpus;
        let counts_memory = view.nodes.iter().any(|node| node.allocated.memory > 0);
        Self {
            view,
            partitions,
            spare: by_host.into_values().filter(has_room).collect(),
            largest,
            counts_memory,
        }
    }

    /// How many jobs like this one a node can hold at most.
    fn most_on_a_node(&self, job: &Job) -> usize {
        let by = self.largest.zip(job.amount, |size, asked| size.checked_div(asked).unwrap_or(u64::MAX));
        by.cpus.min(by.gpus).min(if self.counts_memory { by.memory } else { u64::MAX }).max(1) as usize
    }

    /// The ways for one task of a job, if it could use the pools. Later tasks cannot count on the spare nodes that it takes.
    fn ways_of_a_task(&mut self, job: &Job, wishes: &Wishes) -> Option<Vec<Way>> {
        let partitions = job.partitions.iter().filter_map(|name| self.view.partition(Some(name)));
        let ways: Vec<_> = partitions.flat_map(|partition| self.ways(job, wishes, partition)).collect();
        (!ways.is_empty()).then_some(ways)
    }

    /// The ways in which a job could run in one partition: in the pools alone, and together with spare nodes.
    fn ways(&mut self, job: &Job, wishes: &Wishes, partition: &Partition) -> Vec<Way> {
        let most_nodes =
            wishes.most_nodes.min(usize::try_from(*partition.node_counts.end()).unwrap_or(usize::MAX));
        let fewest_nodes = wishes.fewest_nodes.max(*partition.node_counts.start() as usize);
        let is_too_long =
            job.record.limit.zip(partition.longest).is_some_and(|(limit, longest)| limit > longest);
        // A job with one partition has passed that partition's limit, or Slurm would give that as its reason.
        if !partition.is_up || fewest_nodes > most_nodes || (is_too_long && job.partitions.len() > 1) {
            return vec![];
        }
        let (settings, counts_memory) = (&self.view.settings, self.counts_memory);
        let candidates = |((pool, grain), members): (&(&Name, Grain), &Vec<(u32, &Node)>)| {
            let (tasks, size) = (wishes.tasks_on(grain, counts_memory), members.first()?.1.size);
            let allowed = members.iter().filter(|(_, node)| wishes.allows(node));
            let named =
                allowed.clone().filter(|(_, node)| wishes.needs(node)).map(|(index, _)| *index).collect();
            let nodes: Vec<_> = allowed.map(|(index, _)| *index).collect();
            (!nodes.is_empty() && tasks.fitting(size) > 0)
                .then(|| ((*pool).clone(), Candidates { tasks, nodes, named }))
        };
        let pools: Vec<_> =
            self.partitions.get(&partition.name).into_iter().flatten().filter_map(candidates).collect();
        if pools.is_empty() {
            return vec![];
        }
        let named_here: usize = pools.iter().map(|(_, one)| one.named.len()).sum();
        let named_elsewhere = wishes.needed().count().saturating_sub(named_here);
        let alone = Way { tasks: wishes.tasks, nodes: fewest_nodes..=most_nodes, pools };

        let room = |node: &Node| {
            wishes
                .tasks_on(&Grain::of(node, partition, settings, 0), counts_memory)
                .fitting(node.size - node.allocated)
        };
        let is_allowed = |node: &Node| node.is_in(Some(&partition.name)) && wishes.allows(node);
        let spare = self.spare.iter().filter(|node| is_allowed(node)).map(|node| (*node, room(node)));
        let mut spare: Vec<_> = spare.filter(|(_, room)| *room > 0).collect();
        spare.sort_by_key(|(node, room)| (!wishes.needs(node), Reverse(*room)));
        spare.truncate(most_nodes.saturating_sub(named_here.max(1)));
        let tasks = wishes.tasks.saturating_sub(spare.iter().map(|(_, room)| room).sum());
        let has_named = spare.iter().filter(|(node, _)| wishes.needs(node)).count() == named_elsewhere;
        // If the spare nodes alone are enough, Slurm has a reason of its own not to start the job on them.
        let needs_pools = tasks > 0 || fewest_nodes > spare.len() || named_here > 0;
        let together = (!spare.is_empty() && has_named && needs_pools).then(|| {
            let taken: BTreeSet<_> = spare.iter().map(|(node, _)| &node.host).collect();
            self.spare.retain(|node| !taken.contains(&node.host));
            let nodes = fewest_nodes.saturating_sub(spare.len()).max(1)..=most_nodes - spare.len();
            Way { tasks, nodes, pools: alone.pools.clone() }
        });
        together.into_iter().chain((named_elsewhere == 0).then_some(alone)).collect()
    }
}
