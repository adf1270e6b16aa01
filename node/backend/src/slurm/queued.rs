//! Which nodes of the site's pools the jobs in Slurm's queue are waiting for.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use intertie_policy::{Candidates, Queued, Way};
use intertie_protocol::{Amount, Hash};

use super::Slurm;
use super::cluster::{Node, Partition};
use super::jobs::Job;
use super::view::View;
use super::wishes::{self, Wishes};
use crate::system::{Followed, Stage, Territory};

/// So many of the waiting jobs are read, in the order of their priority. Later ones would only start later still.
const MOST_READ: usize = 256;
/// Each array has an entry for its next task. All arrays together have so many for their further tasks, so that a large
/// array does not hide the jobs behind it.
const MOST_FURTHER_TASKS: usize = 256;

/// A pool, with what Slurm says of its nodes.
struct Members<'a> {
    pool: &'a Territory,
    /// Each node that Slurm knows, with its index in the pool.
    nodes: Vec<(u32, &'a Node)>,
    /// Partitions often overlap, so the jobs of others than the pool's own may want its nodes too.
    partitions: BTreeSet<&'a String>,
}

struct Cluster<'a> {
    view: &'a View,
    pools: Vec<Members<'a>>,
    /// The nodes that are in no pool, have room now, and that no earlier job counts on.
    spare: Vec<&'a Node>,
    counts_memory: bool,
}

/// The first jobs that wait only for room and could use the pools, with one entry for each task of an array. A job for which
/// the site's calendar has a booking is left out.
pub(super) fn of(
    slurm: &Slurm,
    pools: &[Territory],
    booked: &BTreeMap<Hash, Followed>,
    view: &View,
    jobs: &[Job],
) -> Result<Vec<Queued>> {
    let is_unbooked = |contract| booked.get(&contract).is_some_and(|one| one.booked.is_none());
    let mut waiting =
        jobs.iter().filter(|job| job.contenders > 0 && job.contract.is_none_or(is_unbooked)).peekable();
    if waiting.peek().is_none() {
        return Ok(vec![]);
    }
    let mut cluster = Cluster::of(pools, view);
    let waiting: Vec<_> = waiting.filter(|job| cluster.has_partition_of(job)).take(MOST_READ).collect();
    let wishes = wishes::of(slurm, &waiting)?;
    let (mut further, mut queued) = (MOST_FURTHER_TASKS, Vec::new());
    for (job, wishes) in waiting.iter().filter_map(|job| Some((job, wishes.get(&job.record.id)?))) {
        let is_running =
            |other: &&Job| other.family == job.family && matches!(other.record.stage, Stage::Active(_));
        let allowed = wishes.throttle.map(|most| most.saturating_sub(jobs.iter().filter(is_running).count()));
        let (count, before) =
            (job.contenders.min(allowed.unwrap_or(usize::MAX)).min(further + 1), queued.len());
        queued.extend((0..count).map_while(|_| cluster.enter(job, wishes)));
        further -= (queued.len() - before).saturating_sub(1);
    }
    Ok(queued)
}

impl<'a> Cluster<'a> {
    fn of(pools: &'a [Territory], view: &'a View) -> Self {
        let mut by_host = view.by_host();
        let members = |pool: &'a Territory| {
            let known = (0..)
                .zip(&pool.hosts)
                .filter_map(|(index, host)| Some((index, *by_host.get(host.as_str())?)));
            let nodes: Vec<_> = known.collect();
            Members { pool, partitions: nodes.iter().flat_map(|(_, node)| &node.partitions).collect(), nodes }
        };
        let members = pools.iter().map(members).collect();
        for host in pools.iter().flat_map(|pool| &pool.hosts) {
            by_host.remove(host.as_str());
        }
        let has_room =
            |node: &&Node| node.is_usable() && !node.is_reserved() && node.allocated.cpus < node.size.cpus;
        let counts_memory = view.nodes.iter().any(|node| node.allocated.memory > 0);
        Self { view, pools: members, spare: by_host.into_values().filter(has_room).collect(), counts_memory }
    }

    fn has_partition_of(&self, job: &Job) -> bool {
        job.partitions.iter().any(|name| self.pools.iter().any(|members| members.partitions.contains(name)))
    }

    /// The entry for one task of a job, if it could use the pools. Later tasks cannot count on the spare nodes that it takes.
    fn enter(&mut self, job: &Job, wishes: &Wishes) -> Option<Queued> {
        let partitions = job.partitions.iter().filter_map(|name| self.view.partition(Some(name)));
        let ways: Vec<_> = partitions.flat_map(|partition| self.ways(job, wishes, partition)).collect();
        (!ways.is_empty()).then_some(Queued { ways, duration: job.record.limit })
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
        let is_allowed = |node: &Node| node.is_in(Some(&partition.name)) && wishes.allows(node);
        let tasks_on = |node: &Node, size: Amount| {
            let is_exclusive =
                job.waits_for_whole_nodes || node.step_in(partition, settings) == node.size.cpus;
            wishes.tasks_on(size, is_exclusive, counts_memory)
        };
        let candidates = |Members { pool, nodes, .. }: &Members| {
            let tasks = tasks_on(nodes.iter().find(|(_, node)| is_allowed(node))?.1, pool.node);
            let indices = |is_wanted: &dyn Fn(&Node) -> bool| {
                nodes.iter().filter(|(_, node)| is_wanted(node)).map(|(index, _)| *index).collect()
            };
            let (named, barred) = (indices(&|node| wishes.needs(node)), indices(&|node| !is_allowed(node)));
            (tasks.fitting(pool.node) > 0).then(|| (pool.name.clone(), Candidates { tasks, named, barred }))
        };
        let pools = self.pools.iter().filter(|members| members.partitions.contains(&partition.name));
        let pools: Vec<_> = pools.filter_map(candidates).collect();
        if pools.is_empty() {
            return vec![];
        }
        let named_here: usize = pools.iter().map(|(_, one)| one.named.len()).sum();
        let named_elsewhere = wishes.needed().count().saturating_sub(named_here);
        let alone = Way { tasks: wishes.tasks, nodes: fewest_nodes..=most_nodes, pools };

        let room = |node: &Node| {
            tasks_on(node, node.size).fitting(node.size.zip(node.allocated, u64::saturating_sub))
        };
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
