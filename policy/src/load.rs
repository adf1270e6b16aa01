//! What a batch system holds and plans beside Intertie's bookings.

use intertie_protocol::{Amount, Name, Pool, Shape, Time};

use crate::batch_queue::{BatchQueue, EnteredQueue};
use crate::calendar::{Calendar, Cap, Fit, Slot, interval};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub taken: Vec<Taken>,
    /// By pool and index: the nodes that are down, drained or unknown.
    pub unusable: std::collections::BTreeSet<(Name, u32)>,
    pub queue: BatchQueue,
    pub busy_gpus: Vec<BusyGpus>,
}

/// GPUs of one kind that are in use, in a pool that has several kinds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BusyGpus {
    pub pool: Name,
    pub kind: Name,
    pub count: u64,
    pub until: Option<Time>,
}

/// A part of one node that a job or a reservation has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Taken {
    pub pool: Name,
    pub node: u32,
    pub amount: Amount,
    /// `None` is from now.
    pub from: Option<Time>,
    pub until: Option<Time>,
}

/// A load as it stands in a calendar.
#[derive(Clone, Debug, Default)]
pub(crate) struct Entered {
    /// Each booking of what is taken, with whether it is held now.
    taken: Vec<(Fit, Slot, bool)>,
    pub(crate) queue: EnteredQueue,
}

impl Entered {
    pub(crate) fn replace(&mut self, calendar: &mut Calendar, load: &Load, pools: &[Pool], now: Time) {
        for (fit, slot) in self.queue.booked.drain(..) {
            calendar.release(&fit, &slot);
        }
        for (fit, slot, is_held) in self.taken.drain(..) {
            calendar.release(&fit, &slot);
            is_held.then(|| calendar.let_go(&fit, &slot));
        }
        let index = |name: &Name| pools.iter().position(|pool| pool.name == *name);
        let whole = |(pool, node): &(Name, u32)| Taken {
            pool: pool.clone(),
            node: *node,
            amount: Amount::UNLIMITED,
            from: None,
            until: None,
        };
        for taken in load.taken.iter().cloned().chain(load.unusable.iter().map(whole)) {
            let Some(pool) = index(&taken.pool).filter(|pool| taken.node < pools[*pool].nodes) else {
                continue;
            };
            let (start, end) = interval(taken.from, taken.until, now);
            let fit = Fit::new(pool, Shape { nodes: 1, each: taken.amount.zip(pools[pool].node, u64::min) });
            let slot = Slot { start, end, nodes: vec![taken.node] };
            self.enter(calendar, fit, slot, start == now);
        }
        for busy in &load.busy_gpus {
            let cap = index(&busy.pool).and_then(|pool| Cap::of_gpus(pool, &pools[pool], &busy.kind));
            let shape = Shape { nodes: 1, each: Amount { gpus: busy.count, ..Amount::ZERO } };
            // The GPUs are among what is taken of their nodes, so this counts against no pool.
            let fit = Fit { caps: Vec::from_iter(cap), ..Fit::new(usize::MAX, shape) };
            self.enter(
                calendar,
                fit,
                Slot { start: now, end: interval(None, busy.until, now).1, nodes: vec![] },
                true,
            );
        }
        self.queue = EnteredQueue::enter(&load.queue, calendar, pools, now);
    }

    pub(crate) fn bookings(&self) -> impl Iterator<Item = (&Fit, &Slot)> {
        let queued = self.queue.booked.iter().map(|(fit, slot)| (fit, slot));
        self.taken.iter().map(|(fit, slot, _)| (fit, slot)).chain(queued)
    }

    fn enter(&mut self, calendar: &mut Calendar, fit: Fit, slot: Slot, is_held: bool) {
        calendar.book(&fit, &slot);
        is_held.then(|| calendar.hold(&fit, &slot));
        self.taken.push((fit, slot, is_held));
    }
}
