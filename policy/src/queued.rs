//! The jobs that wait in a batch system's own queue, and their places in the calendar.
//!
//! A batch system knows nothing of pools. One of its jobs may be content with the nodes of several pools, even at the same
//! time, and may insist on some nodes and refuse others.

use std::collections::BTreeSet;

use intertie_protocol::{Amount, Name, Pool, Shape, Span, Time};

use crate::calendar::{Calendar, Fit, Slot, first_free};
use crate::load::INDEFINITE;

/// A job that waits only for room.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Queued {
    /// It takes whichever of these lets it start first.
    pub ways: Vec<Way>,
    pub duration: Option<Span>,
}

/// One way to run a job: on so many nodes, which may come from any of these pools.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Way<P = Name> {
    pub nodes: u32,
    pub pools: Vec<(P, Candidates)>,
}

/// What a job may have of one pool. Nodes are given by their indices there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidates {
    /// What it takes of each node.
    pub each: Amount,
    /// It must have these nodes.
    pub named: BTreeSet<u32>,
    /// It cannot use these nodes.
    pub barred: BTreeSet<u32>,
}

/// A job's slot in each pool that it uses.
type Place = Vec<(Fit, Slot)>;

impl Way<usize> {
    /// The first start in `from..=latest`, and the place that the job then has.
    fn earliest(
        &self,
        calendar: &Calendar,
        duration: Span,
        from: Time,
        latest: Time,
    ) -> Option<(Time, Place)> {
        // A node is known here by the position of its pool in `self.pools`, and by its index in that pool.
        let (mut named, mut others) = (Vec::new(), Vec::new());
        for (position, (pool, candidates)) in self.pools.iter().enumerate() {
            named.extend(candidates.named.iter().map(|node| (position, *node)));
            let is_other = |node: &u32| !candidates.named.contains(node) && !candidates.barred.contains(node);
            others.extend(
                (0..calendar.nodes_of(*pool).len() as u32).filter(is_other).map(|node| (position, node)),
            );
        }
        let free_at = |(position, node): (usize, u32), from| {
            let (pool, candidates) = &self.pools[position];
            calendar.nodes_of(*pool).get(node as usize)?.earliest(candidates.each, duration, from, latest)
        };
        let missing = (self.nodes as usize).saturating_sub(named.len());
        let mut start = from;
        loop {
            let for_named = named.iter().try_fold(start, |from, node| free_at(*node, from))?;
            let (for_all, chosen) = match missing {
                0 => (for_named, vec![]),
                _ => first_free(others.iter().copied(), missing, for_named, free_at)?,
            };
            if for_all == start {
                return Some((start, self.place(named.into_iter().chain(chosen).collect(), start, duration)));
            }
            start = for_all;
        }
    }

    fn place(&self, mut nodes: Vec<(usize, u32)>, start: Time, duration: Span) -> Place {
        nodes.sort_unstable();
        let in_pool = |nodes: &[(usize, u32)]| {
            let (pool, candidates) = &self.pools[nodes[0].0];
            let fit = Fit::new(*pool, Shape { nodes: nodes.len() as u32, each: candidates.each });
            (fit, Slot { start, end: start + duration, nodes: nodes.iter().map(|(_, node)| *node).collect() })
        };
        nodes.chunk_by(|one, next| one.0 == next.0).map(in_pool).collect()
    }
}

/// A queued job as it stands in the calendar, where pools are known by their indices.
#[derive(Clone, Debug)]
pub(crate) struct Waiting {
    ways: Vec<Way<usize>>,
    duration: Span,
    pub(crate) start: Time,
    pub(crate) place: Place,
}

impl Waiting {
    /// Books the first place for a job, if the pools can run it at all.
    pub(crate) fn book(job: &Queued, calendar: &mut Calendar, pools: &[Pool], now: Time) -> Option<Self> {
        let indexed = |(name, candidates): &(Name, Candidates)| {
            Some((pools.iter().position(|pool| pool.name == *name)?, candidates.clone()))
        };
        let way = |way: &Way| Way { nodes: way.nodes, pools: way.pools.iter().filter_map(indexed).collect() };
        let duration = job.duration.unwrap_or(INDEFINITE).min(INDEFINITE);
        let mut waiting =
            Self { ways: job.ways.iter().map(way).collect(), duration, start: now, place: vec![] };
        (waiting.start, waiting.place) = waiting.earliest(calendar, now, now + INDEFINITE)?;
        waiting.place.iter().for_each(|(fit, slot)| calendar.book(fit, slot));
        Some(waiting)
    }

    /// The first start in `from..=latest` by any of its ways, and the place that it then has.
    pub(crate) fn earliest(&self, calendar: &Calendar, from: Time, latest: Time) -> Option<(Time, Place)> {
        let found = self.ways.iter().filter_map(|way| way.earliest(calendar, self.duration, from, latest));
        found.min_by_key(|(start, _)| *start)
    }
}
