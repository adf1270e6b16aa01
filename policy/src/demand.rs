//! What a request asks of a pool, and the shape that this comes to there.

use intertie_protocol::{Amount, Pool, Refusal, RuleName, Shape};

use crate::portions::{round_up, step};

/// To a backend, no memory would be no limit.
const LEAST_MEMORY: u64 = 1 << 20;

/// A request's size, before it is fitted to a pool. Amounts are totals over its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    pub cpus: u64,
    /// The fewest.
    pub nodes: u32,
    /// `None` is in proportion to the CPUs, unless `spread` names some.
    pub memory: Option<u64>,
    pub gpus: u64,
    pub spread: Spread,
}

/// How a demand may lie on nodes. By default it is shared evenly by exactly its `nodes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spread {
    /// It takes more nodes, up to so many, where fewer cannot hold it.
    pub most_nodes: u32,
    /// CPUs that must be on one node together, as those of a task. Memory and GPUs follow them.
    pub grain: u64,
    /// Whether the nodes must divide the CPUs, so that none are added by rounding.
    pub exact: bool,
    /// The least on each node. An unlimited part is all that the node has.
    pub each: Amount,
    /// Whether it takes all of each node.
    pub is_whole: bool,
}

impl Demand {
    pub fn new(cpus: u64, nodes: u32, memory: Option<u64>, gpus: u64) -> Self {
        Self { cpus, nodes, memory, gpus, spread: Spread::default() }
    }

    /// The shape at a pool of which `share` may be used. Memory that the user left open never exceeds the
    /// CPUs' part of that share, so that a limit on memory does not refuse a job that asked for none.
    pub fn shape(self, pool: &Pool, share: Amount) -> Shape {
        let fewest = self.nodes.max(1);
        let most = self.spread.most_nodes.min(pool.nodes).max(fewest);
        let needed = u32::try_from(self.cpus.div_ceil(pool.node.cpus.max(1))).unwrap_or(most);
        let divides = |nodes: &u32| !self.spread.exact || self.cpus.is_multiple_of(u64::from(*nodes));
        let on = |nodes| {
            let asked =
                self.least_on(nodes).zip(pool.node, |least, all| if least == u64::MAX { all } else { least });
            round_up(asked, self.spread.grain, pool)
        };
        let fits = |nodes: &u32| on(*nodes).within(pool.node);
        let nodes = (needed.clamp(fewest, most)..=most).filter(divides).find(fits);
        let nodes = nodes.or_else(|| (fewest..=most).rfind(divides)).unwrap_or(fewest);
        let mut each = on(nodes);
        if self.spread.is_whole {
            each = each.zip(pool.node, u64::max);
        } else if self.memory.is_none() && self.spread.each.memory == 0 {
            let share = share.zip(pool.total(), u64::min);
            let in_proportion = |of: Amount| (of.memory / of.cpus.max(1)).saturating_mul(each.cpus);
            let (memory, step) = (in_proportion(pool.node).min(in_proportion(share)), step(pool).memory);
            each.memory = (memory - memory % step).max(step).max(LEAST_MEMORY);
        }
        Shape { nodes, each }
    }

    /// What each of so many nodes must have.
    pub fn least_on(self, nodes: u32) -> Amount {
        let (nodes, grain) = (u64::from(nodes), self.spread.grain.max(1));
        let cpus = self.cpus.div_ceil(grain).div_ceil(nodes).saturating_mul(grain);
        let part = |all: u64| match self.spread.grain {
            0 => all.div_ceil(nodes),
            _ => (u128::from(all) * u128::from(cpus))
                .div_ceil(self.cpus.max(1).into())
                .try_into()
                .unwrap_or(all),
        };

        Amount { cpus, memory: part(self.memory.unwrap_or(0)), gpus: part(self.gpus) }
            .zip(self.spread.each, u64::max)
    }
}

pub fn check_firm(pool: &Pool) -> Result<(), Refusal> {
    if pool.queue.is_none_or(|queue| queue.reserves) {
        return Ok(());
    }
    let reason = format!("needs a firm start; the batch system of pool {} makes no reservations", pool.name);
    Err(Refusal::never(RuleName::PoolGrade, reason))
}

/// The rule for a job that may not have the daemon's rights.
pub fn check_confinement(pool: &Pool, shape: Shape) -> Result<(), Refusal> {
    if shape.nodes == 1 || pool.queue.is_none_or(|queue| queue.spans_confined) {
        return Ok(());
    }
    let reason = format!(
        "needs {} nodes; pool {} leases no accounts to such a job, which no sandbox can hold",
        shape.nodes, pool.name
    );
    Err(Refusal::never(RuleName::PoolAccounts, reason))
}
