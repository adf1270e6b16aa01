//! Fair share: whoever has lately used least for their share goes next, level by level.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use intertie_protocol::{Span, Time};

/// A sum in which each part halves with its age.
#[derive(Clone, Copy, Default)]
pub(crate) struct Decaying {
    value: f64,
    as_of: Time,
}

impl Decaying {
    pub(crate) fn at(self, time: Time, half_life: Span) -> f64 {
        self.value * (-((time - self.as_of).0 as f64) / half_life.0 as f64).exp2()
    }

    pub(crate) fn add(&mut self, value: f64, at: Time, half_life: Span) {
        let as_of = self.as_of.max(at);
        *self = Self {
            value: (self.at(as_of, half_life) + Self { value, as_of: at }.at(as_of, half_life)).max(0.0),
            as_of,
        };
    }
}

/// How a VO or a group stands among its siblings.
#[derive(Clone, Copy, Debug)]
pub struct Rank {
    /// Tells it from its siblings, and breaks ties.
    pub key: usize,
    /// A higher one goes first, whatever the usage.
    pub priority: i32,
    pub usage: f64,
    pub share: f64,
}

/// Jobs in their own order, each with the usage that it would add.
pub type Jobs<'a, T> = Box<dyn Iterator<Item = (T, f64)> + 'a>;

/// Merges queues, each given with its ranks from the top down. No list of ranks may be the beginning of another.
pub fn fair_order<'a, T: 'a>(
    mut queues: Vec<(Vec<Rank>, Jobs<'a, T>)>,
) -> impl Iterator<Item = T> + use<'a, T> {
    queues.iter_mut().for_each(|(ranks, _)| ranks.reverse());
    merge(queues).map(|(job, _)| job)
}

fn merge<'a, T: 'a>(mut queues: Vec<(Vec<Rank>, Jobs<'a, T>)>) -> Jobs<'a, T> {
    if let Some((_, jobs)) = (queues.len() == 1).then(|| queues.remove(0)) {
        return jobs;
    }
    let mut siblings = BTreeMap::new();
    for (mut ranks, jobs) in queues {
        let rank = ranks.pop().expect("queues differ at some level");
        siblings.entry(rank.key).or_insert((rank, vec![])).1.push((ranks, jobs));
    }
    let mut branches: Vec<_> = siblings.into_values().map(|(rank, queues)| (rank, merge(queues))).collect();
    // The bits of floats that are not negative are in their order.
    let turn = |index: usize, rank: &Rank| {
        (rank.priority, Reverse((rank.usage / rank.share).abs().to_bits()), Reverse(index))
    };
    let mut turns: BinaryHeap<_> =
        branches.iter().enumerate().map(|(index, (rank, _))| turn(index, rank)).collect();
    Box::new(std::iter::from_fn(move || {
        loop {
            let (.., Reverse(index)) = turns.pop()?;
            let (rank, jobs) = &mut branches[index];
            if let Some((job, cost)) = jobs.next() {
                rank.usage += cost;
                turns.push(turn(index, rank));
                return Some((job, cost));
            }
        }
    }))
}
