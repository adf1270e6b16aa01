//! The calendar as its admin sees it: who has how many CPUs when.

use std::collections::BTreeMap;

use intertie_protocol::{Span, Time};

use super::{Holder, Site};

/// CPUs for home jobs, for guests, in reservations, and for all else.
pub type Booked = [u64; 4];

impl Site {
    /// For each pool, a step at `from` and one for each change within `span`.
    pub fn timelines(&self, from: Time, span: Span) -> Vec<Vec<(Time, Booked)>> {
        let mut pools = vec![BTreeMap::from([(from, [0i64; 4])]); self.policy.pools.len()];
        let is_guest = |id| self.ledger.get(id).is_some_and(|live| live.entry.contract.consumer() != self.me);
        for (holder, fit, slot) in self.planner.bookings().filter(|(.., slot)| slot.end > from) {
            let kind = match holder {
                Some(Holder::Passing(_)) => continue,
                Some(Holder::Job(..)) => 0,
                Some(Holder::Contract(.., id)) => usize::from(is_guest(id)),
                Some(Holder::Tenancy(_)) => 2,
                None => 3,
            };
            let Some(changes) = pools.get_mut(fit.pool) else { continue };
            let cpus = fit.shape.each.cpus as i64 * slot.nodes.len() as i64;
            changes.entry(slot.start.max(from)).or_default()[kind] += cpus;
            changes.entry(slot.end).or_default()[kind] -= cpus;
        }
        let sum_up = |changes: &BTreeMap<Time, [i64; 4]>| {
            let steps = changes.range(..from + span).scan([0u64; 4], |booked, (time, change)| {
                *booked = std::array::from_fn(|kind| booked[kind].saturating_add_signed(change[kind]));
                Some((*time, *booked))
            });
            steps.collect()
        };
        pools.iter().map(sum_up).collect()
    }
}
