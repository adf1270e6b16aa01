//! One job that waits in a batch system's own queue, and the first place that the calendar has for it.
//!
//! A batch system knows nothing of pools. One of its jobs may be content with the nodes of several pools, even at the same
//! time, and may insist on some nodes and refuse others.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::ops::RangeInclusive;

use intertie_protocol::{Amount, Name, Pool, Shape, Span, Time};

use crate::calendar::{Calendar, Fit, INDEFINITE, Slot};
use crate::gauge::Gauge;

/// A job that waits only for room.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Queued {
    /// It takes whichever of these lets it start first.
    pub ways: Vec<Way>,
    pub duration: Option<Span>,
    /// Jobs with the same number here are the parts of one job, and start together.
    pub part_of: Option<u64>,
    /// How much it takes of some of its queue's limits, which are given by their indices.
    pub draws: Vec<(usize, u64)>,
}

/// One way to run a job: so many tasks are spread, evenly or not, over nodes from any of these pools.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Way<P = Name> {
    pub tasks: u64,
    /// How many nodes it may have.
    pub nodes: RangeInclusive<usize>,
    pub pools: Vec<(P, Candidates)>,
}

/// Nodes of one pool that are alike for a job. They are given by their indices there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidates {
    pub tasks: Tasks,
    /// It can use these nodes.
    pub nodes: Vec<u32>,
    /// It must have these among them.
    pub named: BTreeSet<u32>,
}

/// What a job's tasks take of one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tasks {
    /// They take this together, however many they are.
    pub once: Amount,
    /// Each takes this in addition.
    pub each: Amount,
    /// Their CPUs are rounded up to a multiple of this, such as the CPUs of a core or of the whole node.
    pub cpu_step: u64,
    /// They also take this much memory for each of the CPUs that they then have.
    pub memory_per_cpu: u64,
    /// So many CPUs must stay free beside them.
    pub spared_cpus: u64,
    /// How many of them the node may run, if it runs any. The range starts at one or above.
    pub counts: RangeInclusive<u64>,
}

impl Tasks {
    fn amount(&self, count: u64) -> Amount {
        let sum = self.once + self.each * count;
        let cpus = sum.cpus.checked_next_multiple_of(self.cpu_step).unwrap_or(sum.cpus);
        Amount { cpus, memory: sum.memory.saturating_add(self.memory_per_cpu.saturating_mul(cpus)), ..sum }
    }

    fn room_for(&self, count: u64) -> Amount {
        self.amount(count) + Amount { cpus: self.spared_cpus, ..Amount::ZERO }
    }

    /// How many of them fit in this room.
    pub fn fitting(&self, room: Amount) -> u64 {
        let (mut fitting, mut most) = self.counts.clone().into_inner();
        if fitting > most || !self.room_for(fitting).within(room) {
            return 0;
        }
        while fitting < most {
            let middle = most - (most - fitting) / 2;
            if self.room_for(middle).within(room) { fitting = middle } else { most = middle - 1 }
        }
        fitting
    }
}

/// A job's slots, of which it has one for each pool and each number of tasks on a node.
pub(crate) type Place = Vec<(Fit, Slot)>;

/// A node that a job could use.
struct Node<'a> {
    pool: usize,
    index: u32,
    gauge: &'a Gauge,
    tasks: &'a Tasks,
    is_named: bool,
    /// How many tasks it had room for when it was last looked at.
    room: u64,
}

/// The room of all the nodes together.
#[derive(Default)]
struct Tally {
    named: usize,
    named_with_room: usize,
    room_of_named: u64,
    /// How many of the other nodes have room for each number of tasks.
    others: BTreeMap<u64, usize>,
}

impl Tally {
    /// Looks at a node's room for a job that runs during this interval.
    fn look_at(&mut self, node: &mut Node, from: Time, until: Time) {
        let room = node.tasks.fitting(node.gauge.room(from, until));
        let before = std::mem::replace(&mut node.room, room);
        if node.is_named {
            self.named_with_room = self.named_with_room + usize::from(room > 0) - usize::from(before > 0);
            self.room_of_named = self.room_of_named + room - before;
        } else {
            self.others.entry(before).and_modify(|count| *count -= 1);
            if room > 0 {
                *self.others.entry(room).or_default() += 1;
            }
        }
    }

    fn is_enough_for(&self, way: &Way<usize>) -> bool {
        let (mut nodes, mut tasks) = (self.named, self.room_of_named);
        for (room, count) in self.others.iter().rev() {
            let taken = way.nodes.end().saturating_sub(nodes).min(*count);
            (nodes, tasks) = (nodes + taken, tasks + room * taken as u64);
        }
        self.named_with_room == self.named && way.nodes.contains(&nodes) && tasks >= way.tasks
    }
}

impl Way<usize> {
    /// The nodes that the job could use, with the named ones first.
    fn candidates<'a>(&'a self, calendar: &'a Calendar) -> Vec<Node<'a>> {
        let in_pool = |(pool, one): &'a (usize, Candidates)| {
            let allowed = one
                .nodes
                .iter()
                .filter_map(|index| Some((*index, calendar.nodes_of(*pool).get(*index as usize)?)));
            allowed.map(|(index, gauge)| Node {
                pool: *pool,
                index,
                gauge,
                tasks: &one.tasks,
                is_named: one.named.contains(&index),
                room: 0,
            })
        };
        let mut nodes: Vec<_> = self.pools.iter().flat_map(in_pool).collect();
        nodes.sort_by_key(|node| !node.is_named);
        nodes
    }

    /// The first start in `from..=latest`, and the place that the job then has.
    fn earliest(
        &self,
        calendar: &Calendar,
        duration: Span,
        from: Time,
        latest: Time,
    ) -> Option<(Time, Place)> {
        let mut nodes = self.candidates(calendar);
        let named = self.pools.iter().map(|(_, one)| one.named.len()).sum();
        let mut tally = Tally { named, ..Tally::default() };
        let more_room = |node: &Node, from| {
            let count = (node.room + 1).max(*node.tasks.counts.start());
            node.tasks.counts.contains(&count).then_some(())?;
            node.gauge.earliest(node.tasks.room_for(count), duration, from, latest)
        };
        for node in &mut nodes {
            tally.look_at(node, from, from + duration);
            if tally.is_enough_for(self) {
                return Some((from, self.place(nodes, from, duration)));
            }
        }
        // Each node is looked at again when its room grows.
        let mut next: Vec<_> = nodes.iter().map(|node| more_room(node, from)).collect();
        let mut growth: BinaryHeap<_> = next
            .iter()
            .enumerate()
            .filter_map(|(position, time)| Some(Reverse(((*time)?, position))))
            .collect();
        while let Some(Reverse((start, position))) = growth.pop() {
            if next[position] != Some(start) {
                continue;
            }
            let mut look_at = |position: usize, node: &mut Node, tally: &mut Tally| {
                let before = node.room;
                tally.look_at(node, start, start + duration);
                if node.room != before {
                    next[position] = more_room(node, start);
                    growth.extend(next[position].map(|time| Reverse((time, position))));
                }
            };
            look_at(position, &mut nodes[position], &mut tally);
            if tally.is_enough_for(self) {
                // The room that other nodes had earlier may be gone by this start.
                for (position, node) in nodes.iter_mut().enumerate().filter(|(_, node)| node.room > 0) {
                    look_at(position, node, &mut tally);
                }
                if tally.is_enough_for(self) {
                    return Some((start, self.place(nodes, start, duration)));
                }
            }
        }
        None
    }

    /// Spreads the tasks over the named nodes and as few others as will do. The nodes must have enough room.
    fn place(&self, mut nodes: Vec<Node>, start: Time, duration: Span) -> Place {
        nodes.sort_by_key(|node| (!node.is_named, Reverse(node.room)));
        let (mut count, mut room) = (0, 0);
        nodes.retain(|node| {
            let is_needed = node.is_named || count < *self.nodes.start() || room < self.tasks;
            (count, room) = (count + 1, room + node.room);
            is_needed
        });
        let least = |node: &Node| *node.tasks.counts.start();
        let mut left = self.tasks.saturating_sub(nodes.iter().map(least).sum());
        let mut alike = BTreeMap::<_, (Amount, Vec<u32>)>::new();
        for node in &nodes {
            let more = left.min(node.room - least(node));
            left -= more;
            let each = node.tasks.amount(least(node) + more);
            alike
                .entry((node.pool, [each.cpus, each.memory, each.gpus]))
                .or_insert((each, vec![]))
                .1
                .push(node.index);
        }
        let slot = |((pool, _), (each, mut nodes)): ((usize, _), (Amount, Vec<u32>))| {
            nodes.sort_unstable();
            (
                Fit::new(pool, Shape { nodes: nodes.len() as u32, each }),
                Slot { start, end: start + duration, nodes },
            )
        };
        alike.into_iter().map(slot).collect()
    }
}

/// A queued job as the calendar sees it, where pools are known by their indices.
#[derive(Clone, Debug)]
pub(crate) struct Waiting {
    ways: Vec<Way<usize>>,
    duration: Span,
    pub(crate) draws: Vec<(usize, u64)>,
}

impl Waiting {
    pub(crate) fn of(job: &Queued, pools: &[Pool]) -> Self {
        let indexed = |(name, candidates): &(Name, Candidates)| {
            Some((pools.iter().position(|pool| pool.name == *name)?, candidates.clone()))
        };
        let way = |way: &Way| Way {
            tasks: way.tasks,
            nodes: way.nodes.clone(),
            pools: way.pools.iter().filter_map(indexed).collect(),
        };
        let duration = job.duration.unwrap_or(INDEFINITE).clamp(Span(1), INDEFINITE);
        Self { ways: job.ways.iter().map(way).collect(), duration, draws: job.draws.clone() }
    }

    /// The first start in `from..=latest` by any of its ways, and the place that it then has.
    pub(crate) fn earliest(&self, calendar: &Calendar, from: Time, latest: Time) -> Option<(Time, Place)> {
        let found = self.ways.iter().filter_map(|way| way.earliest(calendar, self.duration, from, latest));
        found.min_by_key(|(start, _)| *start)
    }
}
