//! A part of a job as a caller describes it, and what a job of such parts books.

use intertie_policy::{Demand, Spread};
use intertie_protocol::{Amount, Ranks};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Model {
    /// A portion of a machine, which the job may see whole
    Spaceshare,
    /// Whole nodes
    Physical,
    /// A machine that looks exactly as large as the allocation
    Virtual,
}

/// Alike nodes. All that it names must hold together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Part {
    pub(crate) cpus: Option<u64>,
    pub(crate) cpus_per_task: Option<u64>,
    /// If there are more than the CPUs would give.
    pub(crate) tasks: Option<u64>,
    /// The fewest, and the most.
    pub(crate) nodes: Option<u32>,
    pub(crate) most_nodes: Option<u32>,
    /// Whether more nodes will do only if they divide the CPUs.
    pub(crate) even: bool,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) gpus: Option<u64>,
    pub(crate) cpu_memory_bytes: Option<u64>,
    pub(crate) node_cpus: Option<u64>,
    pub(crate) node_memory_bytes: Option<u64>,
    pub(crate) node_gpus: Option<u64>,
    pub(crate) all_memory: bool,
    pub(crate) model: Option<Model>,
    /// Of a part of a split.
    pub(crate) at: Option<String>,
}

impl Part {
    pub(crate) fn least_nodes(&self) -> u32 {
        self.nodes.unwrap_or(1)
    }

    pub(crate) fn all_cpus(&self) -> u64 {
        self.cpus.unwrap_or(self.cpus_per_task.unwrap_or(1).saturating_mul(self.least_nodes().into()))
    }

    fn shared_memory(&self) -> Option<u64> {
        self.memory_bytes.max(self.cpu_memory_bytes.map(|each| each.saturating_mul(self.all_cpus())))
    }

    /// On the fewest nodes. `None` if it names none, or all that a node has.
    pub(crate) fn total_memory(&self) -> Option<u64> {
        let by_node = self.node_memory_bytes.map(|each| each.saturating_mul(self.least_nodes().into()));
        self.shared_memory().max(by_node).filter(|_| !self.all_memory)
    }

    pub(crate) fn total_gpus(&self) -> Option<u64> {
        self.gpus.max(self.node_gpus.map(|each| each.saturating_mul(self.least_nodes().into())))
    }

    pub(super) fn ranks(&self) -> Ranks {
        let (cpus, small) =
            (self.cpus_per_task.unwrap_or(1).max(1), |count: u64| count.try_into().unwrap_or(u32::MAX));
        Ranks {
            count: small(self.tasks.unwrap_or(self.all_cpus().div_ceil(cpus))),
            cpus: small(cpus),
            nodes: self.least_nodes(),
        }
    }

    pub(super) fn demand(&self) -> Demand {
        let memory = if self.all_memory { u64::MAX } else { self.node_memory_bytes.unwrap_or(0) };
        let least = Amount { cpus: self.node_cpus.unwrap_or(0), memory, gpus: self.node_gpus.unwrap_or(0) };
        let spread = Spread {
            most_nodes: self.most_nodes.unwrap_or(0),
            grain: self.cpus_per_task.unwrap_or(0),
            exact: self.even,
            each: least,
            is_whole: self.model == Some(Model::Physical),
        };
        Demand {
            spread,
            ..Demand::new(self.all_cpus(), self.least_nodes(), self.shared_memory(), self.gpus.unwrap_or(0))
        }
    }
}

/// A contract books alike nodes, so with several parts each node has what the largest of them needs.
pub(super) fn demand(parts: &[Part]) -> Demand {
    if let [only] = parts {
        return only.demand();
    }
    let demands: Vec<_> = parts.iter().map(Part::demand).collect();
    let each =
        demands.iter().fold(Amount::ZERO, |most, one| most.zip(one.least_on(one.nodes.max(1)), u64::max));
    let nodes = demands.iter().fold(0, |sum: u32, one| sum.saturating_add(one.nodes));
    let spread =
        Spread { each, is_whole: demands.iter().any(|one| one.spread.is_whole), ..Spread::default() };
    Demand {
        spread,
        ..Demand::new(demands.iter().fold(0, |sum: u64, one| sum.saturating_add(one.cpus)), nodes, None, 0)
    }
}
