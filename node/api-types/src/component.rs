//! A component of a job as a caller describes it, and what a job of such components books. The API calls them parts.

use intertie_policy::{Demand, Spread};
use intertie_protocol::{Amount, Ranks};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Model {
    /// A portion of a machine, which the job may see whole
    Spaceshare,
    /// Whole nodes
    Physical,
    /// A machine that looks exactly as large as the allocation
    Virtual,
}

/// Alike nodes. All that it names must hold together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
// The API has published it under its earlier name.
#[serde(default, deny_unknown_fields, rename = "Part", expecting = "struct Part")]
pub struct Component {
    pub cpus: Option<u64>,
    pub cpus_per_task: Option<u64>,
    /// If there are more than the CPUs would give.
    pub tasks: Option<u64>,
    /// The fewest, and the most.
    pub nodes: Option<u32>,
    pub most_nodes: Option<u32>,
    /// Whether more nodes will do only if they divide the CPUs.
    pub even: bool,
    pub memory_bytes: Option<u64>,
    pub gpus: Option<u64>,
    pub cpu_memory_bytes: Option<u64>,
    pub node_cpus: Option<u64>,
    pub node_memory_bytes: Option<u64>,
    pub node_gpus: Option<u64>,
    pub all_memory: bool,
    pub model: Option<Model>,
    /// Of a part of a split.
    pub at: Option<String>,
}

impl Component {
    pub fn least_nodes(&self) -> u32 {
        self.nodes.unwrap_or(1)
    }

    pub fn all_cpus(&self) -> u64 {
        self.cpus.unwrap_or(self.cpus_per_task.unwrap_or(1).saturating_mul(self.least_nodes().into()))
    }

    fn shared_memory(&self) -> Option<u64> {
        self.memory_bytes.max(self.cpu_memory_bytes.map(|each| each.saturating_mul(self.all_cpus())))
    }

    /// On the fewest nodes. `None` if it names none, or all that a node has.
    pub fn total_memory(&self) -> Option<u64> {
        let by_node = self.node_memory_bytes.map(|each| each.saturating_mul(self.least_nodes().into()));
        self.shared_memory().max(by_node).filter(|_| !self.all_memory)
    }

    pub fn total_gpus(&self) -> Option<u64> {
        self.gpus.max(self.node_gpus.map(|each| each.saturating_mul(self.least_nodes().into())))
    }

    pub fn ranks(&self) -> Ranks {
        let (cpus, small) =
            (self.cpus_per_task.unwrap_or(1).max(1), |count: u64| count.try_into().unwrap_or(u32::MAX));
        Ranks {
            count: small(self.tasks.unwrap_or(self.all_cpus().div_ceil(cpus))),
            cpus: small(cpus),
            nodes: self.least_nodes(),
        }
    }

    pub fn demand(&self) -> Demand {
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
pub fn demand(parts: &[Component]) -> Demand {
    if let [only] = parts {
        return only.demand();
    }
    let demands: Vec<_> = parts.iter().map(Component::demand).collect();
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
