//! What a waiting job asks of its nodes, as `scontrol show job` says it.
//!
//! `squeue` would not do. It shows `-n 4` and `-N 1 -n 4` alike, and does not say whether memory is for a node or for a CPU.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use intertie_policy::Tasks;
use intertie_protocol::{Amount, Name, Size, Span};
use intertie_slurm_syntax::features::gpu_attribute;
use intertie_slurm_syntax::{constraint, hostlist};

use super::Slurm;
use super::cluster::{Node, Partition, Settings};
use super::jobs::Job;
use super::text::{Fields, Gres, number};

/// How Slurm hands out the CPUs of a node to the jobs of one partition.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Grain {
    cpus: u64,
    memory: u64,
    gpus: u64,
    cpus_per_core: u64,
    /// A job gets a multiple of so many CPUs, and each of its tasks a multiple of the second number.
    steps: (u64, u64),
    /// So many of the free CPUs are beyond what the partition may have.
    spared_cpus: u64,
    owner: Option<u64>,
}

impl Grain {
    /// `unlent` is the number of free CPUs that the node's pool does not have.
    pub(super) fn of(node: &Node, partition: &Partition, settings: &Settings, unlent: u64) -> Self {
        let (Amount { cpus, memory, gpus }, step) = (node.size, node.step_in(partition, settings));
        Self {
            cpus,
            memory,
            gpus,
            cpus_per_core: node.cpus_per_core,
            steps: (if cpus.is_multiple_of(step) { step } else { 1 }, node.task_step(settings)),
            spared_cpus: unlent.min(cpus - node.cpus_in(partition)),
            owner: node.owner,
        }
    }
}

#[derive(PartialEq)]
pub(super) struct Wishes {
    pub(super) tasks: u64,
    pub(super) fewest_nodes: usize,
    pub(super) most_nodes: usize,
    /// How many tasks of its array may run at once.
    pub(super) throttle: Option<usize>,
    /// The time of `--time-min`, with which Slurm starts it if its whole time does not fit.
    pub(super) shortest: Option<Span>,
    /// The id of the heterogeneous job of which it is a part.
    pub(super) part_of: Option<u64>,
    pub(super) licences: Vec<(String, u64)>,
    /// Whether it shares its nodes with no job at all, or with none of another user.
    is_exclusive: bool,
    pub(super) is_exclusive_to_user: bool,
    uid: u64,
    /// What it takes once on each node, and what each task takes in addition.
    once: Amount,
    each: Amount,
    memory_per_cpu: u64,
    threads_per_core: Option<u64>,
    tasks_per_core: Option<u64>,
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
    fn parse(fields: &Fields, uid: u32) -> Self {
        let count = |key| fields.number(key).unwrap_or(1).max(1);
        let size = |key| fields.get(key).and_then(|text| text.parse().ok()).map(|Size(bytes)| bytes);
        let hosts = |key| {
            BTreeSet::from_iter(
                fields.get(key).and_then(|list| hostlist::expand(list).ok()).unwrap_or_default(),
            )
        };
        let gres = |key| fields.get(key).into_iter().flat_map(Gres::list);
        let of_gpus = |key| fields.get(key).map_or(0, Gres::count_gpus);
        let last_of = |key| number(fields.get(key)?.rsplit(':').next()?).filter(|count| *count > 0);
        let mut most_nodes = fields.get("NumNodes").and_then(|range| number(range.split_once('-')?.1));

        let (mut tasks, mut cpus) = (count("NumCPUs").div_ceil(count("CPUs/Task")), count("CPUs/Task"));
        let mut least_on_a_node = count("MinCPUsNode").div_ceil(cpus);
        let (mut gpus_once, mut gpus_each, gpus) =
            (of_gpus("TresPerNode"), of_gpus("TresPerTask"), of_gpus("TresPerJob"));
        if gpus > 0 && gpus_once + gpus_each == 0 {
            // A job has no more nodes than tasks. Slurm shows one task also for a job that names no number of them.
            if *most_nodes.get_or_insert(count("NumTasks").max(count("NumNodes"))) == 1 {
                gpus_once = gpus;
            } else {
                // Slurm spreads the GPUs of `--gpus` as it likes, so each counts as a task with its part of the CPUs.
                (tasks, cpus, gpus_each, least_on_a_node) = (gpus, count("NumCPUs") / gpus, 1, 1);
            }
        }
        let (cpus_per_gpu, memory_per_gpu) =
            (of_gpus("CpusPerTres"), of_gpus("MemPerTres").saturating_mul(1 << 20));
        let cpus = cpus.max(cpus_per_gpu.saturating_mul(gpus_each));
        let amount = |cpus: u64, gpus: u64, memory: u64| Amount {
            cpus,
            memory: if memory_per_gpu > 0 { memory_per_gpu.saturating_mul(gpus) } else { memory },
            gpus,
        };
        let cpus_once = cpus_per_gpu
            .saturating_mul(gpus_once)
            .max(1)
            .saturating_sub(cpus.saturating_mul(least_on_a_node));

        // A feature with a count, such as `nvme*2`, is asked of only some of the job's nodes, and so bars none.
        let features = fields.get("Features").filter(|text| !text.contains('*'));
        let kinds = ["TresPerNode", "TresPerTask", "TresPerJob"].into_iter().flat_map(gres);
        let licence = |item: &str| {
            let (name, count) = item.split_once([':', '*']).unwrap_or((item, "1"));
            Some((name.to_owned(), count.parse().ok()?))
        };
        let licences = fields.get("Licenses").into_iter().flat_map(|list| list.split([',', ';']));
        Self {
            tasks,
            fewest_nodes: count("NumNodes") as usize,
            most_nodes: most_nodes.unwrap_or(tasks).max(count("NumNodes")) as usize,
            throttle: fields.number("ArrayTaskThrottle").filter(|most| *most > 0).map(|most| most as usize),
            shortest: fields.get("TimeMin").and_then(|time| time.parse().ok()),
            part_of: fields.number("HetJobId"),
            licences: licences.filter_map(licence).collect(),
            is_exclusive: fields.get("OverSubscribe") == Some("NO"),
            is_exclusive_to_user: fields.get("OverSubscribe") == Some("USER"),
            uid: uid.into(),
            once: amount(cpus_once, gpus_once, size("MinMemoryNode").unwrap_or(0)),
            each: amount(cpus, gpus_each, 0),
            memory_per_cpu: size("MinMemoryCPU").filter(|_| memory_per_gpu == 0).unwrap_or(0),
            threads_per_core: last_of("ReqB:S:C:T"),
            tasks_per_core: last_of("NtasksPerN:B:S:C"),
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

    /// What its tasks take of such a node.
    pub(super) fn tasks_on(&self, node: &Grain, counts_memory: bool) -> Tasks {
        // The threads that a job leaves unused are held all the same, but need no memory.
        let held_for_a_cpu = self.threads_per_core.map_or(1, |threads| node.cpus_per_core.div_ceil(threads));
        let held = |amount: Amount| Amount { cpus: amount.cpus.saturating_mul(held_for_a_cpu), ..amount };
        let task_step = self.tasks_per_core.map_or(node.steps.1, |tasks| node.cpus_per_core.div_ceil(tasks));
        let mut tasks = Tasks {
            once: held(self.once),
            each: held(self.each),
            cpu_step: node.steps.0,
            memory_per_cpu: self.memory_per_cpu / held_for_a_cpu,
            spared_cpus: node.spared_cpus,
            counts: self.least_on_a_node..=node.cpus.max(node.gpus),
        };
        tasks.each.cpus = tasks.each.cpus.div_ceil(task_step).saturating_mul(task_step);
        if self.is_exclusive || node.owner.map_or(self.is_exclusive_to_user, |owner| owner != self.uid) {
            tasks.cpu_step = node.cpus - node.spared_cpus;
        }
        if tasks.cpu_step == node.cpus {
            tasks.memory_per_cpu = tasks.memory_per_cpu.min(node.memory / node.cpus.max(1));
        }
        if !counts_memory || self.takes_all_memory {
            tasks.once.memory = if counts_memory { node.memory } else { 0 };
            (tasks.each.memory, tasks.memory_per_cpu) = (0, 0);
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
    let uids: BTreeMap<_, _> = jobs.iter().map(|job| (job.record.id.as_str(), job.uid)).collect();
    if uids.is_empty() {
        return Ok(BTreeMap::new());
    }
    let read = |text: &str| {
        let (id, uid) = uids.get_key_value(text.split(' ').next()?)?;
        // The job's name is free text, even of several lines. It stands between its ids and its user.
        let (ids, others) =
            (text.split_once(" JobName=")?.0, text.split_once(&format!("({uid}) GroupId="))?.1);
        let fields = Fields([Fields::of(ids).0, Fields::of(others.trim_end()).0].concat());
        Some(((*id).to_owned(), Wishes::parse(&fields, *uid)))
    };
    let text = slurm.run(&["scontrol", "--local", "--all", "--oneliner", "show", "job"])?;
    Ok(format!("\n{text}").split("\nJobId=").filter_map(read).collect())
}
