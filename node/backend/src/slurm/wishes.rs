//! What a waiting job asks of its nodes, as `scontrol show job` says it.
//!
//! `squeue` would not do. It shows `-n 4` and `-N 1 -n 4` alike, and does not say whether memory is for a node or for a CPU.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use intertie_policy::Tasks;
use intertie_protocol::{Amount, Name, Size};
use intertie_slurm_syntax::features::gpu_attribute;
use intertie_slurm_syntax::{constraint, hostlist};

use super::Slurm;
use super::cluster::Node;
use super::jobs::Job;
use super::text::{Fields, Gres, number};

pub(super) struct Wishes {
    pub(super) tasks: u64,
    pub(super) fewest_nodes: usize,
    pub(super) most_nodes: usize,
    /// How many tasks of its array may run at once.
    pub(super) throttle: Option<usize>,
    /// What it takes once on each node, and what each task takes in addition.
    once: Amount,
    each: Amount,
    least_on_a_node: u64,
    takes_all_memory: bool,
    /// The hosts of `--nodelist`. If they are more than it can use, Slurm chooses among them.
    named: BTreeSet<String>,
    excluded: BTreeSet<String>,
    features: constraint::Sets,
    gpu_kind: Option<Name>,
    /// The names of the generic resources that it needs on each node.
    generic: Vec<String>,
    /// The bytes of `--tmp`.
    scratch: u64,
}

impl Wishes {
    fn parse(fields: &Fields) -> Self {
        let count = |key| fields.number(key).unwrap_or(1).max(1);
        let size = |key| fields.get(key).and_then(|text| text.parse().ok()).map(|Size(bytes)| bytes);
        let hosts = |key| {
            BTreeSet::from_iter(
                fields.get(key).and_then(|list| hostlist::expand(list).ok()).unwrap_or_default(),
            )
        };
        let gres = |key| fields.get(key).into_iter().flat_map(Gres::list);
        let of_gpus = |key| fields.get(key).map_or(0, Gres::count_gpus);
        let most_nodes = fields.get("NumNodes").and_then(|range| number(range.split_once('-')?.1));

        let (mut tasks, mut cpus) = (count("NumCPUs").div_ceil(count("CPUs/Task")), count("CPUs/Task"));
        let mut least_on_a_node = count("MinCPUsNode").div_ceil(cpus);
        let (mut gpus_once, mut gpus_each, gpus) =
            (of_gpus("TresPerNode"), of_gpus("TresPerTask"), of_gpus("TresPerJob"));
        if gpus > 0 && gpus_once + gpus_each == 0 {
            if most_nodes == Some(1) {
                gpus_once = gpus;
            } else {
                // Slurm spreads the GPUs of `--gpus` as it likes, so each counts as a task with its part of the CPUs.
                (tasks, cpus, gpus_each, least_on_a_node) = (gpus, count("NumCPUs") / gpus, 1, 1);
            }
        }
        let (cpus_per_gpu, memory_per_gpu) =
            (of_gpus("CpusPerTres"), of_gpus("MemPerTres").saturating_mul(1 << 20));
        let cpus = cpus.max(cpus_per_gpu.saturating_mul(gpus_each));
        let amount = |cpus: u64, gpus: u64, memory: u64| {
            let for_cpus = size("MinMemoryCPU").unwrap_or(0).saturating_mul(cpus);
            let memory =
                if memory_per_gpu > 0 { memory_per_gpu.saturating_mul(gpus) } else { memory.max(for_cpus) };
            Amount { cpus, memory, gpus }
        };
        let cpus_once = cpus_per_gpu
            .saturating_mul(gpus_once)
            .max(1)
            .saturating_sub(cpus.saturating_mul(least_on_a_node));

        // A feature with a count, such as `nvme*2`, is asked of only some of the job's nodes, and so bars none.
        let features = fields.get("Features").filter(|text| !text.contains('*'));
        let kinds = ["TresPerNode", "TresPerTask", "TresPerJob"].into_iter().flat_map(gres);
        Self {
            tasks,
            fewest_nodes: count("NumNodes") as usize,
            most_nodes: most_nodes.unwrap_or(tasks).max(count("NumNodes")) as usize,
            throttle: fields.number("ArrayTaskThrottle").filter(|most| *most > 0).map(|most| most as usize),
            once: amount(cpus_once, gpus_once, size("MinMemoryNode").unwrap_or(0)),
            each: amount(cpus, gpus_each, 0),
            least_on_a_node,
            takes_all_memory: size("MinMemoryNode") == Some(0) && memory_per_gpu == 0,
            named: hosts("ReqNodeList"),
            excluded: hosts("ExcNodeList"),
            features: features.and_then(|text| constraint::read(text).ok()).unwrap_or_default(),
            gpu_kind: kinds.filter(|one| one.name == "gpu").find_map(|one| gpu_attribute(&one.kind?)),
            generic: gres("TresPerNode").filter(|one| one.count > 0).map(|one| one.name).collect(),
            scratch: size("MinTmpDiskNode").unwrap_or(0),
        }
    }

    /// What its tasks take of a node of this size.
    pub(super) fn tasks_on(&self, node: Amount, is_exclusive: bool, counts_memory: bool) -> Tasks {
        let most = node.cpus.checked_div(self.each.cpus).unwrap_or(node.gpus);
        let mut tasks = Tasks { once: self.once, each: self.each, counts: self.least_on_a_node..=most };
        if is_exclusive {
            (tasks.once.cpus, tasks.each.cpus) = (node.cpus, 0);
        }
        if !counts_memory || self.takes_all_memory {
            (tasks.once.memory, tasks.each.memory) = (if counts_memory { node.memory } else { 0 }, 0);
        }
        tasks
    }

    pub(super) fn allows(&self, node: &Node) -> bool {
        let has_all = |set: &Vec<Name>| set.iter().all(|feature| node.features.contains(feature));
        (self.takes_all_named() || self.named.contains(&node.host))
            && !self.excluded.contains(&node.host)
            && (self.features.is_empty() || self.features.iter().any(has_all))
            && self.gpu_kind.as_ref().is_none_or(|kind| node.gpus_of(kind).is_some())
            && self.generic.iter().all(|name| node.generic.contains(name))
            && self.scratch <= node.scratch
    }

    /// The hosts that it must have.
    pub(super) fn needed(&self) -> impl Iterator<Item = &String> {
        self.named.iter().filter(|_| self.takes_all_named())
    }

    pub(super) fn needs(&self, node: &Node) -> bool {
        self.takes_all_named() && self.named.contains(&node.host)
    }

    fn takes_all_named(&self) -> bool {
        self.named.len() <= self.most_nodes
    }
}

/// The wishes of these jobs, by their ids. If there are none, Slurm is not asked.
pub(super) fn of(slurm: &Slurm, jobs: &[&Job]) -> Result<BTreeMap<String, Wishes>> {
    let ids: BTreeSet<_> = jobs.iter().map(|job| job.record.id.as_str()).collect();
    if ids.is_empty() {
        return Ok(BTreeMap::new());
    }
    let read = |line: &str| {
        let id = line.strip_prefix("JobId=")?.split(' ').next().filter(|id| ids.contains(id))?;
        // The job's name is free text, and stands between its ids and its other fields.
        let (ids, others) = (line.split_once(" JobName=")?.0, line.rsplit_once(" UserId=")?.1);
        Some((id.to_owned(), Wishes::parse(&Fields([Fields::of(ids).0, Fields::of(others).0].concat()))))
    };
    let text = slurm.run(&["scontrol", "--local", "--all", "--oneliner", "show", "job"])?;
    Ok(text.lines().filter_map(read).collect())
}
