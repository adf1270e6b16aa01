//! The portions in which a batch system hands out its nodes.
//!
//! A pool tells them through its attributes, which every release passes on. A pool whose nodes have several kinds of GPU
//! has one such as `count.gpu.a100.2` for each kind, which says how many of them a node has.

use intertie_protocol::{Amount, Name, Pool};

const CPUS: &str = "step.cpus.";
const TASK: &str = "step.task.";
const MEMORY: &str = "step.memory.";
const MEMORY_PER_CPU: &str = "most.memory.";
const COUNT: &str = "count.";

/// How a pool's nodes are handed out. A figure that is zero sets no rule.
#[derive(Clone, Debug, Default)]
pub struct Portions {
    /// A job gets a multiple of so many CPUs of a node.
    pub cpus: u64,
    /// Each of its tasks gets a multiple of so many.
    pub task_cpus: u64,
    /// Its memory is a multiple of so many mebibytes.
    pub mebibytes: u64,
    /// It gets one CPU for each so many mebibytes, whether or not it asks for those.
    pub mebibytes_per_cpu: u64,
    /// The attribute of each kind of GPU, and how many of them a node has.
    pub gpu_kinds: Vec<(Name, u64)>,
}

impl Portions {
    pub fn attributes(&self) -> Vec<Name> {
        let figures = [
            (CPUS, self.cpus),
            (TASK, self.task_cpus),
            (MEMORY, self.mebibytes),
            (MEMORY_PER_CPU, self.mebibytes_per_cpu),
        ];
        let figures = figures
            .into_iter()
            .filter(|(_, figure)| *figure > 1)
            .map(|(name, figure)| format!("{name}{figure}"));
        let counts = self.gpu_kinds.iter().map(|(kind, count)| format!("{COUNT}{kind}.{count}"));
        figures.chain(counts).flat_map(|text| text.parse()).collect()
    }
}

pub(crate) fn figure(pool: &Pool, prefix: &str) -> Option<u64> {
    let number = |name: &Name| name.as_str().strip_prefix(prefix)?.parse::<u32>().ok();
    pool.attributes.iter().find_map(number).filter(|figure| *figure > 0).map(u64::from)
}

/// What a job gets of a node is a multiple of this, or all that the node has.
pub fn step(pool: &Pool) -> Amount {
    let memory = figure(pool, MEMORY).map_or(1, |mebibytes| mebibytes << 20);
    Amount { cpus: figure(pool, CPUS).unwrap_or(1), memory, gpus: 1 }
}

/// The CPUs that come with so much memory.
pub(crate) fn cpus_for(memory: u64, pool: &Pool) -> u64 {
    figure(pool, MEMORY_PER_CPU).map_or(0, |mebibytes| memory.div_ceil(mebibytes << 20))
}

/// What a job really takes of a node if it asks for so much, in tasks of `grain` CPUs. Zero stands for one task.
pub(crate) fn round_up(asked: Amount, grain: u64, pool: &Pool) -> Amount {
    let by_task = |step| asked.cpus.checked_div(grain)?.checked_mul(grain.checked_next_multiple_of(step)?);
    let cpus = figure(pool, TASK).and_then(by_task).unwrap_or(0).max(asked.cpus);
    // The CPUs that come with its memory are shared evenly by its tasks.
    let tasks = asked.cpus.checked_div(grain).unwrap_or(1).max(1);
    let for_memory = cpus_for(asked.memory, pool).checked_next_multiple_of(tasks).unwrap_or(u64::MAX);
    let needed = Amount { cpus: cpus.max(for_memory.min(pool.node.cpus)), ..asked };
    let rounded =
        needed.zip(step(pool), |needed, step| needed.checked_next_multiple_of(step).unwrap_or(needed));
    rounded.zip(pool.node, u64::min).zip(needed, u64::max)
}

/// The attribute of each kind of GPU, and how many of them a node has. There are none unless a node has several kinds.
pub fn gpu_kinds(pool: &Pool) -> impl Iterator<Item = (&str, u64)> {
    pool.attributes.iter().filter_map(|name| {
        let (kind, count) = name.as_str().strip_prefix(COUNT)?.rsplit_once('.')?;
        Some((kind, count.parse().ok()?))
    })
}
