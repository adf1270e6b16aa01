//! The portions in which a batch system hands out its nodes.
//!
//! A pool tells them through its attributes, which every release passes on. With `step.cpus.2` a job gets its CPUs in
//! pairs, and with `step.memory.128` its memory in multiples of 128M. A pool whose nodes have several kinds of GPU has
//! an attribute such as `count.gpu.a100.2` for each kind, which says how many of them a node has.

use intertie_protocol::{Amount, Name, Pool};

const CPUS: &str = "step.cpus.";
const MEMORY: &str = "step.memory.";
const COUNT: &str = "count.";

/// The attributes of a pool whose nodes are handed out in these steps, and have so many GPUs of each kind.
pub fn portion_attributes(cpus: u64, mebibytes: u64, kinds: &[(Name, u64)]) -> Vec<Name> {
    let steps = [(CPUS, cpus), (MEMORY, mebibytes)].into_iter().filter(|(_, step)| *step > 1);
    let counts = kinds.iter().map(|(kind, count)| format!("{COUNT}{kind}.{count}"));
    steps.map(|(name, step)| format!("{name}{step}")).chain(counts).flat_map(|text| text.parse()).collect()
}

/// What a job gets of a node is a multiple of this, or all that the node has.
pub fn step(pool: &Pool) -> Amount {
    let of = |prefix| {
        let number = |name: &Name| name.as_str().strip_prefix(prefix)?.parse::<u32>().ok();
        pool.attributes.iter().find_map(number).filter(|step| *step > 0).map(u64::from)
    };
    Amount { cpus: of(CPUS).unwrap_or(1), memory: of(MEMORY).map_or(1, |mebibytes| mebibytes << 20), gpus: 1 }
}

/// What a job that asks for so much of a node really takes of it.
pub(crate) fn round_up(asked: Amount, pool: &Pool) -> Amount {
    let rounded = asked.zip(step(pool), |asked, step| asked.checked_next_multiple_of(step).unwrap_or(asked));
    rounded.zip(pool.node, u64::min).zip(asked, u64::max)
}

/// The attribute of each kind of GPU, and how many of them a node has. There are none unless a node has several kinds.
pub fn gpu_kinds(pool: &Pool) -> impl Iterator<Item = (&str, u64)> {
    pool.attributes.iter().filter_map(|name| {
        let (kind, count) = name.as_str().strip_prefix(COUNT)?.rsplit_once('.')?;
        Some((kind, count.parse().ok()?))
    })
}
