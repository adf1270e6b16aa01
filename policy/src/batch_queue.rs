//! A batch system's queue as a whole: where its jobs stand in the calendar, and which guests must go for them.

use std::collections::BTreeMap;

use intertie_protocol::{Amount, Name, Pool, Shape, Span, Time};

use crate::calendar::{Calendar, Fit, INDEFINITE, Slot, interval};
use crate::opportunism::to_evict;
use crate::queued::{Place, Queued, Waiting};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BatchQueue {
    /// The jobs that wait only for room, in the order in which they will get it.
    pub jobs: Vec<Queued>,
    pub unlent: Vec<Unlent>,
    /// What is left of each limit that the jobs draw on, such as a user's running jobs or a program's licences.
    pub limits: Vec<u64>,
    /// The batch system keeps nodes free only for a job that will start within this time.
    pub foresight: Option<Span>,
}

/// The part of a node that its pool does not have. Only the batch system's own jobs can use it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unlent {
    pub pool: Name,
    pub node: u32,
    pub amount: Amount,
    /// What jobs and reservations have of it, from when and until when. Without a start, they have it now.
    pub taken: Vec<(Amount, Option<Time>, Option<Time>)>,
}

impl Unlent {
    pub fn free_now(&self) -> Amount {
        let held = self.taken.iter().filter(|(_, from, _)| from.is_none());
        held.fold(self.amount, |free, (amount, ..)| free - *amount)
    }
}

/// A queue as it stands in a calendar.
#[derive(Clone, Debug, Default)]
pub(crate) struct EnteredQueue {
    /// Each entry is one job, or all the parts of a job that start together.
    jobs: Vec<Vec<Waiting>>,
    pub(crate) starts: Vec<Time>,
    pub(crate) booked: Place,
    /// Each has the index of its pool.
    unlent: Vec<(usize, Unlent)>,
    limits: Vec<u64>,
    foresight: Option<Span>,
}

impl EnteredQueue {
    /// Books the first place for each job that the pools' nodes can run at all.
    pub(crate) fn enter(queue: &BatchQueue, calendar: &mut Calendar, pools: &[Pool], now: Time) -> Self {
        if queue.jobs.is_empty() {
            return Self::default();
        }
        let indexed =
            |one: &Unlent| Some((pools.iter().position(|pool| pool.name == one.pool)?, one.clone()));
        let mut entered = Self {
            unlent: queue.unlent.iter().filter_map(indexed).collect(),
            limits: queue.limits.clone(),
            foresight: queue.foresight,
            ..Self::default()
        };
        let (mut whole, mut wholes) = (entered.with_whole_nodes(calendar.clone(), now), BTreeMap::new());
        for job in &queue.jobs {
            let (waiting, next) = (Waiting::of(job, pools), entered.jobs.len());
            if let Some((start, place)) = waiting.earliest(&whole, now, now + INDEFINITE) {
                entered.starts.push(start);
                for (fit, slot) in &place {
                    whole.book(fit, slot);
                    entered.book_within_pool(calendar, fit, slot);
                }
            }
            match entered.jobs.get_mut(job.part_of.map_or(next, |id| *wholes.entry(id).or_insert(next))) {
                Some(parts) => parts.push(waiting),
                None => entered.jobs.push(vec![waiting]),
            }
        }
        entered
    }

    /// Adds to the calendar's nodes what their pools do not have of them.
    fn with_whole_nodes(&self, mut calendar: Calendar, now: Time) -> Calendar {
        for (pool, unlent) in &self.unlent {
            let Some(gauge) = calendar.node_mut(*pool, unlent.node) else { continue };
            gauge.limit = gauge.limit + unlent.amount;
            for (amount, from, until) in &unlent.taken {
                let (start, end) = interval(*from, *until, now);
                gauge.book(start, end, *amount);
            }
        }
        calendar
    }

    /// Books as much of a slot as the pool has room for. The rest lies in the unlent parts of its nodes.
    fn book_within_pool(&mut self, calendar: &mut Calendar, fit: &Fit, slot: &Slot) {
        let part = |node: &u32| {
            calendar.nodes_of(fit.pool)[*node as usize]
                .room(slot.start, slot.end)
                .zip(fit.shape.each, u64::min)
        };
        let parts: Vec<_> = slot.nodes.iter().map(|node| (*node, part(node))).collect();
        for alike in parts.chunk_by(|one, next| one.1 == next.1).filter(|alike| alike[0].1 != Amount::ZERO) {
            let fit = Fit::new(fit.pool, Shape { nodes: alike.len() as u32, each: alike[0].1 });
            let slot = Slot { nodes: alike.iter().map(|(node, _)| *node).collect(), ..*slot };
            calendar.book(&fit, &slot);
            self.booked.push((fit, slot));
        }
    }

    /// Goes through the queue as the batch system would, and chooses the guests without which a job starts by `latest`. Each
    /// guest comes with what its going would free. The calendar holds only what the queue has to plan around.
    pub(crate) fn to_evict<K: Copy + Ord>(
        &self,
        calendar: Calendar,
        mut guests: Vec<&(K, &Fit, Slot)>,
        latest: Time,
        now: Time,
    ) -> Vec<K> {
        let mut calendar = self.with_whole_nodes(calendar, now);
        // Most jobs would have to wait even without any guest, and this second calendar shows that quickly.
        let mut emptied = calendar.clone();
        guests.iter().for_each(|(_, fit, slot)| emptied.release(fit, slot));
        let (mut left, mut evicted) = (self.limits.clone(), Vec::new());
        // A job's place matters only to the jobs behind it, so the work ends at the last one that guests could let start.
        let last = self.jobs.iter().rposition(|parts| place_of(parts, &mut emptied, now, latest).is_some());
        for parts in &self.jobs[..last.map_or(0, |last| last + 1)] {
            let draws = || parts.iter().flat_map(|part| &part.draws);
            if guests.is_empty() || draws().any(|(limit, count)| left[*limit] < *count) {
                continue;
            }
            let can_start = |calendar: &mut Calendar| place_of(parts, calendar, now, latest).is_some();
            let starts_soon = can_start(&mut emptied);
            if starts_soon && !can_start(&mut calendar) {
                let mut enough = |gone: &[&(K, &Fit, Slot)]| {
                    calendar.without(gone.iter().map(|(_, fit, slot)| (*fit, slot)), can_start)
                };
                // A try costs as much as the guests that it leaves out, so the choice is made among as few as will do.
                let mut newest = 1;
                while newest < guests.len() && !enough(&guests[..newest]) {
                    newest *= 2;
                }
                let chosen = to_evict(&guests[..newest.min(guests.len())], enough);
                chosen.iter().for_each(|(_, fit, slot)| calendar.release(fit, slot));
                let mut keys: Vec<_> = chosen.iter().map(|(key, ..)| *key).collect();
                keys.sort_unstable();
                guests.retain(|(key, ..)| keys.binary_search(key).is_err());
                evicted.extend(keys);
            }
            if starts_soon {
                draws().for_each(|(limit, count)| left[*limit] = left[*limit].saturating_sub(*count));
            }
            let horizon = latest.max(now + self.foresight.unwrap_or(INDEFINITE).min(INDEFINITE));
            for (fit, slot) in place_of(parts, &mut calendar, now, horizon).unwrap_or_default() {
                calendar.book(&fit, &slot);
                emptied.book(&fit, &slot);
            }
        }
        evicted
    }
}

/// The first places of all these parts of a job, if each can start by `latest`. The calendar stays as it was.
fn place_of(parts: &[Waiting], calendar: &mut Calendar, now: Time, latest: Time) -> Option<Place> {
    let (first, others) = parts.split_first()?;
    let (start, mut place) = first.earliest(calendar, now, latest)?;
    if !others.is_empty() {
        place.iter().for_each(|(fit, slot)| calendar.book(fit, slot));
        let rest = place_of(others, calendar, start, latest);
        place.iter().for_each(|(fit, slot)| calendar.release(fit, slot));
        place.extend(rest?);
    }
    Some(place)
}
