//! Which nodes of the site's pools the jobs in Slurm's queue are waiting for.

use std::collections::BTreeSet;

use intertie_policy::{Candidates, Queued, Way};
use intertie_protocol::{Amount, Name};
use intertie_slurm_syntax::features::gpu_attribute;
use intertie_slurm_syntax::{constraint, hostlist};

use super::cluster::Node;
use super::jobs::Job;
use super::view::View;
use crate::system::Territory;

/// Waiting jobs beyond these would only start later still.
const MOST_QUEUED: usize = 256;

/// A pool, with what Slurm says of its nodes.
struct Members<'a> {
    pool: &'a Territory,
    /// Each node that Slurm knows, with its index in the pool.
    nodes: Vec<(u32, &'a Node)>,
    /// Partitions often overlap, so the jobs of others than the pool's own may want its nodes too.
    partitions: BTreeSet<&'a String>,
}

/// What a job asks of its nodes, read from Slurm's notations.
struct Choice {
    named: BTreeSet<String>,
    /// Whether it must have all the named hosts. If it names more than it needs, Slurm chooses among them.
    needs_all_named: bool,
    excluded: BTreeSet<String>,
    features: constraint::Sets,
    gpu_kind: Option<Name>,
}

impl Choice {
    fn of(job: &Job) -> Self {
        let hosts = |list| BTreeSet::from_iter(hostlist::expand(list).unwrap_or_default());
        let (wishes, named) = (&job.wishes, hosts(&job.wishes.named));
        // A feature with a count, such as `nvme*2`, is asked of only some of the job's nodes, and so bars none.
        let features = constraint::read(&wishes.constraint).ok().filter(|_| !wishes.constraint.contains('*'));
        Self {
            needs_all_named: named.len() <= job.nodes as usize,
            named,
            excluded: hosts(&wishes.excluded),
            features: features.unwrap_or_default(),
            gpu_kind: wishes.gpu_kind.as_deref().and_then(gpu_attribute),
        }
    }

    fn allows(&self, node: &Node) -> bool {
        let has_all = |set: &Vec<Name>| set.iter().all(|feature| node.features.contains(feature));
        (self.needs_all_named || self.named.contains(&node.host))
            && !self.excluded.contains(&node.host)
            && (self.features.is_empty() || self.features.iter().any(has_all))
            && self.gpu_kind.as_ref().is_none_or(|kind| node.gpus_of(kind).is_some())
    }

    fn needs(&self, node: &Node) -> bool {
        self.needs_all_named && self.named.contains(&node.host)
    }
}

/// Those of these jobs that wait only for room and could use the pools, with one entry for each task of an array.
pub(super) fn of<'a>(jobs: impl Iterator<Item = &'a Job>, pools: &[Territory], view: &View) -> Vec<Queued> {
    let (by_host, counts_memory) = (view.by_host(), view.nodes.iter().any(|node| node.allocated.memory > 0));
    let members = pools.iter().map(|pool| {
        let known =
            (0..).zip(&pool.hosts).filter_map(|(index, host)| Some((index, *by_host.get(host.as_str())?)));
        let nodes: Vec<_> = known.collect();
        Members { pool, partitions: nodes.iter().flat_map(|(_, node)| &node.partitions).collect(), nodes }
    });
    let members: Vec<_> = members.collect();
    let queued = |job: &Job| {
        let ways: Vec<_> =
            job.partitions.iter().flat_map(|name| ways(job, name, &members, counts_memory)).collect();
        let count = if ways.is_empty() { 0 } else { job.contenders };
        std::iter::repeat_n(Queued { ways, duration: job.record.limit }, count)
    };
    jobs.filter(|job| job.contenders > 0).flat_map(queued).take(MOST_QUEUED).collect()
}

/// The ways in which a job could run in one partition. There is one for each number of nodes that it may need, since it
/// needs more of small nodes than of large ones.
fn ways(job: &Job, partition: &String, all: &[Members], counts_memory: bool) -> Vec<Way> {
    let pools = || all.iter().filter(|members| members.partitions.contains(partition));
    let counts =
        pools().map(|members| job.amount.cpus.div_ceil(members.pool.node.cpus).max(job.nodes.into()));
    let counts: BTreeSet<_> = counts.filter(|count| *count <= job.wishes.most_nodes).collect();
    let choice = std::cell::LazyCell::new(|| Choice::of(job));
    let way = |count: u64| {
        let share = job.amount.zip(job.amount, |all, _| all.div_ceil(count));
        let candidates = |Members { pool, nodes, .. }: &Members| {
            let each = Amount {
                cpus: if job.waits_for_whole_nodes { share.cpus.max(pool.node.cpus) } else { share.cpus },
                memory: if counts_memory { share.memory } else { 0 },
                ..share
            };
            let indices = |is_wanted: &dyn Fn(&Node) -> bool| {
                nodes.iter().filter(|(_, node)| is_wanted(node)).map(|(index, _)| *index).collect()
            };
            each.within(pool.node).then(|| {
                let barred = indices(&|node| !node.is_in(Some(partition)) || !choice.allows(node));
                (pool.name.clone(), Candidates { each, named: indices(&|node| choice.needs(node)), barred })
            })
        };
        let pools: Vec<_> = pools().filter_map(candidates).collect();
        // The job gets some of its nodes outside these pools, if it has named any there.
        let named_here: usize = pools.iter().map(|(_, one)| one.named.len()).sum();
        let elsewhere =
            if choice.needs_all_named { choice.named.len().saturating_sub(named_here) } else { 0 };
        let nodes = u32::try_from(count.saturating_sub(elsewhere as u64)).ok()?;
        (nodes > 0 && !pools.is_empty()).then_some(Way { nodes, pools })
    };
    counts.into_iter().filter_map(way).collect()
}
