//! What a batch system holds and plans beside Intertie's bookings.

use intertie_protocol::{Amount, Name, Pool, Shape, Span, Time};

use crate::calendar::{Calendar, Fit, Slot};

/// Stands for an end that is not known.
const INDEFINITE: Span = Span::days(365);
/// For what should have ended, and has not.
const OVERDUE: Span = Span::minutes(2);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub taken: Vec<Taken>,
    /// By pool and index: the nodes that are down, drained or unknown.
    pub unusable: std::collections::BTreeSet<(Name, u32)>,
    /// Jobs that wait only for room, in the order in which they will get it.
    pub queued: Vec<Queued>,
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Queued {
    pub pool: Name,
    pub shape: Shape,
    pub duration: Option<Span>,
}

/// A load as it stands in a calendar, each booking with whether it is held now.
#[derive(Clone, Debug, Default)]
pub(crate) struct Entered(Vec<(Fit, Slot, bool)>);

impl Entered {
    pub(crate) fn replace(&mut self, calendar: &mut Calendar, load: &Load, pools: &[Pool], now: Time) {
        for (fit, slot, is_held) in self.0.drain(..) {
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
            let start = taken.from.unwrap_or(now).clamp(now, now + INDEFINITE);
            let end =
                taken.until.map_or(start + INDEFINITE, |end| if end > start { end } else { start + OVERDUE });
            let fit = Fit::new(pool, Shape { nodes: 1, each: taken.amount.zip(pools[pool].node, u64::min) });
            self.enter(
                calendar,
                fit,
                Slot { start, end: end.min(start + INDEFINITE), nodes: vec![taken.node] },
                start == now,
            );
        }
        for queued in &load.queued {
            let Some(fit) = index(&queued.pool).map(|pool| Fit::new(pool, queued.shape)) else { continue };
            let duration = queued.duration.unwrap_or(INDEFINITE).min(INDEFINITE);
            if let Some(slot) = calendar.earliest(&fit, duration, now, now + INDEFINITE) {
                self.enter(calendar, fit, slot, false);
            }
        }
    }

    pub(crate) fn bookings(&self) -> impl Iterator<Item = (&Fit, &Slot)> {
        self.0.iter().map(|(fit, slot, _)| (fit, slot))
    }

    fn enter(&mut self, calendar: &mut Calendar, fit: Fit, slot: Slot, is_held: bool) {
        calendar.book(&fit, &slot);
        is_held.then(|| calendar.hold(&fit, &slot));
        self.0.push((fit, slot, is_held));
    }
}
