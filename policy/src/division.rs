//! Cutting a part of a demand to the room that one pool has.

use intertie_protocol::{Amount, Pool, Room, Shape, Time};

use crate::demand::{Demand, Spread};

/// A demand whose CPUs may be shared out. Memory and GPUs follow them.
pub(crate) struct Cutter<'a> {
    demand: Demand,
    pool: &'a Pool,
    share: Amount,
    most_nodes: u64,
    /// A node gets a multiple of these CPUs, and what they bring with them.
    unit: Amount,
    /// Whether a node gets exactly one unit.
    is_rigid: bool,
}

impl<'a> Cutter<'a> {
    pub(crate) fn new(demand: Demand, pool: &'a Pool, share: Amount, most_nodes: u32) -> Self {
        let is_rigid = demand.nodes > 1 || demand.spread.is_whole || demand.spread.each != Amount::ZERO;
        let cpus = match is_rigid {
            true => demand.least_on(demand.nodes.max(1)).cpus,
            false => demand.spread.grain.max(1),
        };
        let mut cutter =
            Self { demand, pool, share, most_nodes: most_nodes.into(), unit: Amount::ZERO, is_rigid };
        cutter.unit = cutter.each(cpus);
        cutter
    }

    fn each(&self, cpus: u64) -> Amount {
        self.demand.part(cpus).shape(self.pool, self.share).each
    }

    /// How many units fit in an amount.
    fn units(&self, free: Amount) -> u64 {
        let gpus = match self.is_rigid || self.demand.gpus == 0 {
            true => free.gpus.checked_div(self.unit.gpus),
            // Several units share a GPU.
            false => {
                Some(free.gpus.saturating_mul(self.demand.cpus) / self.demand.gpus / self.unit.cpus.max(1))
            }
        };
        let counts = [free.cpus.checked_div(self.unit.cpus), free.memory.checked_div(self.unit.memory), gpus];
        counts.into_iter().flatten().min().unwrap_or(0)
    }

    /// The ways to take alike nodes: how many at most, and the units on each.
    fn layouts<'b>(&'b self, room: &'b Room) -> impl Iterator<Item = (u64, u64)> + 'b {
        let on_node = |kind: &Shape| self.units(kind.each).min(if self.is_rigid { 1 } else { u64::MAX });
        room.nodes.iter().map(on_node).filter(|units| *units > 0).map(move |units| {
            let wide = room.nodes.iter().filter(|kind| on_node(kind) >= units);
            (wide.map(|kind| u64::from(kind.nodes)).sum::<u64>().min(self.most_nodes), units)
        })
    }

    /// Nodes and the units on each, for as many of `cpus` as fit, and then for the fewest beyond them.
    fn layout(&self, room: &Room, cpus: u64) -> Option<(u64, u64)> {
        let (wanted, most) = (cpus.div_ceil(self.unit.cpus.max(1)), self.units(room.most));
        let ways = self.layouts(room).flat_map(|(nodes, units)| {
            let enough = wanted.min(most).div_ceil(units).min(nodes);
            // A few nodes more may divide the CPUs evenly, and one less may fill a limit better.
            let counts =
                (enough.saturating_sub(1).max(1)..=(enough + 3).min(nodes)).filter(move |_| enough > 0);
            counts.map(move |count| (count, units.min(wanted.div_ceil(count)).min(most / count)))
        });
        let merit = |&(nodes, units): &(u64, u64)| {
            let all = nodes.saturating_mul(units);
            (wanted.saturating_sub(all), all, nodes)
        };
        ways.filter(|(_, units)| *units > 0).min_by_key(merit)
    }

    /// How many of the demand's CPUs fit.
    pub(crate) fn capacity(&self, room: &Room) -> u64 {
        let cpus = |(nodes, units): (u64, u64)| nodes.saturating_mul(units).saturating_mul(self.unit.cpus);
        self.layout(room, u64::MAX).map_or(0, cpus)
    }

    pub(crate) fn cut(&self, room: &Room, cpus: u64) -> Option<Shape> {
        let (nodes, units) = self.layout(room, cpus)?;
        let each = if self.is_rigid { self.unit } else { self.each(units * self.unit.cpus) };
        Some(Shape { nodes: nodes as u32, each })
    }
}

impl Demand {
    /// All of it, on as few of an empty pool's nodes as will do.
    pub fn cut(self, pool: &Pool) -> Option<Shape> {
        let room = Room {
            from: Time(0),
            most: pool.total(),
            nodes: vec![Shape { nodes: pool.nodes, each: pool.node }],
        };
        Cutter::new(self, pool, pool.total(), pool.nodes)
            .cut(&room, self.cpus)
            .filter(|shape| shape.total().cpus >= self.cpus)
    }
    /// So many of its CPUs on one node, with their memory and GPUs.
    pub fn part(self, cpus: u64) -> Self {
        let of = |all: u64| {
            let part = (u128::from(all) * u128::from(cpus)).div_ceil(self.cpus.max(1).into());
            part.try_into().unwrap_or(all)
        };
        let spread = Spread { most_nodes: 0, ..self.spread };
        Self { cpus, nodes: 1, memory: self.memory.map(of), gpus: of(self.gpus), spread }
    }
}
