//! Conservative backfilling: waiting work holds its place, and only ever moves up.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Amount, Pool, Refusal, RuleName, Span, Time};

use crate::calendar::{Calendar, Cap, Fit, Slot};
use crate::load::{Entered, Load};
use crate::order::Order;
use crate::wording::Asked;

/// What a booking needs: any one of `fits`, for `duration`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Need {
    pub fits: Vec<Fit>,
    pub duration: Span,
    pub not_before: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// A guest without a permit: it neither moves nor starts.
    Pinned,
    /// A guest with a permit, or a home job that could start as it came, so that it needed no place.
    Confirmed,
    /// A guest with a permit whose nodes a batch system has reserved: it starts, but does not move.
    Bound,
    /// A home job that holds one of the places.
    Queued,
    Running,
}

#[derive(Clone, Debug)]
struct Booking {
    need: Need,
    /// An index into `need.fits`.
    fit: usize,
    slot: Slot,
    stage: Stage,
}

impl Booking {
    fn of(fit: Fit, slot: Slot, stage: Stage) -> Self {
        let need = Need { fits: vec![fit], duration: slot.end - slot.start, not_before: slot.start };
        Self { need, fit: 0, slot, stage }
    }

    fn fit(&self) -> &Fit {
        &self.need.fits[self.fit]
    }

    /// Whether it is planned to take over that cap, or with none a node.
    fn follows(&self, earlier: &Self, cap: Option<Cap>) -> bool {
        let (own, other) = (self.fit(), earlier.fit());
        let shares_node = || {
            own.pool == other.pool
                && self.slot.nodes.iter().any(|node| earlier.slot.nodes.binary_search(node).is_ok())
        };
        earlier.slot.end <= self.slot.start && cap.map_or_else(shares_node, |cap| own.caps.contains(&cap))
    }

    fn move_up(&mut self, calendar: &mut Calendar, from: Time) {
        calendar.release(self.fit(), &self.slot);
        if let Some((fit, slot)) = best(calendar, &self.need, from, self.slot.start - Span(1)) {
            (self.fit, self.slot) = (fit, slot);
        }
        calendar.book(self.fit(), &self.slot);
    }
}

/// The queue in front of a [`Calendar`]. Home jobs move up first, in its [`Order`], and then guests. Among equals the smaller
/// key comes first.
#[derive(Clone, Debug)]
pub struct Planner<K> {
    calendar: Calendar,
    /// Bookings that may move and start.
    waiting: BTreeMap<K, Booking>,
    /// Bookings that are pinned or running.
    fixed: BTreeMap<K, Booking>,
    starts: BTreeSet<(Time, K)>,
    /// Home jobs that hold no place yet. Planning all of a long queue would cost its square at every end.
    backlog: BTreeMap<K, Need>,
    /// How many more home jobs may hold a place.
    places: usize,
    order: Order,
    /// Says when the home job with a key was submitted.
    submitted: fn(K) -> Time,
    capacity_returned: bool,
    load: Entered,
}

impl<K: Ord + Copy> Planner<K> {
    /// The first `depth` waiting home jobs hold a place.
    pub fn new(pools: &[Pool], depth: usize) -> Self {
        Self {
            calendar: Calendar::new(pools),
            waiting: BTreeMap::new(),
            fixed: BTreeMap::new(),
            starts: BTreeSet::new(),
            backlog: BTreeMap::new(),
            places: depth,
            order: Order::default(),
            submitted: |_| Time(0),
            capacity_returned: false,
            load: Entered::default(),
        }
    }

    /// `submitted` says when the home job with a key was submitted.
    pub fn with_order(self, order: Order, submitted: fn(K) -> Time) -> Self {
        Self { order, submitted, ..self }
    }

    pub fn calendar(&self) -> &Calendar {
        &self.calendar
    }

    /// All that is in the calendar. A batch system's load has no key.
    pub fn bookings(&self) -> impl Iterator<Item = (Option<K>, &Fit, &Slot)> {
        let own = self.waiting.iter().chain(&self.fixed).map(|(key, one)| (Some(*key), one.fit(), &one.slot));
        own.chain(self.load.bookings().map(|(fit, slot)| (None, fit, slot)))
    }

    pub fn set_cap(&mut self, cap: Cap, limit: Amount) {
        self.calendar.set_cap(cap, limit);
    }

    /// Replaces what a batch system holds and plans. That comes first, so waiting work may move back.
    pub fn set_load(&mut self, load: &Load, pools: &[Pool], now: Time) {
        let keys = self.starts.iter().map(|(_, key)| *key);
        let keys: Vec<_> = keys.filter(|key| self.waiting[key].stage != Stage::Bound).collect();
        let moved: Vec<_> = keys.into_iter().filter_map(|key| Some((key, self.take(key)?))).collect();
        self.load.replace(&mut self.calendar, load, pools, now);
        // What is left is bound to its nodes. One that the load has held up starts once it can, and then takes all its time.
        let late = self.starts.iter().take_while(|(start, _)| *start < now).map(|(_, key)| *key);
        for key in late.collect::<Vec<_>>() {
            let mut booking = self.take(key).expect("it waits");
            booking.slot.end = booking.slot.end.max(now + booking.need.duration);
            self.insert(key, booking);
        }
        for (key, mut booking) in moved {
            if let Some(found) = best(&self.calendar, &booking.need, now, Time::NEVER) {
                (booking.fit, booking.slot) = found;
            }
            self.insert(key, booking);
        }
    }

    /// Queues a home job. One of its fits must be possible on an empty calendar.
    pub fn enqueue(&mut self, key: K, need: Need, now: Time) {
        let has_place = self.places > 0 && self.backlog.is_empty();
        match best(&self.calendar, &need, now, if has_place { Time::NEVER } else { now }) {
            Some((fit, slot)) => {
                let stage = if has_place { Stage::Queued } else { Stage::Confirmed };
                self.insert(key, Booking { need, fit, slot, stage });
            }
            None => drop(self.backlog.insert(key, need)),
        }
    }

    /// Books a guest that starts no later than `start_by`, without moving anything. The booking is long enough
    /// for a permit that comes as late as `permit_by`.
    pub fn admit(
        &mut self,
        key: K,
        need: Need,
        permit_by: Time,
        start_by: Time,
        now: Time,
    ) -> Result<(), Refusal> {
        let slot = self.place_for(&need, permit_by, start_by, now)?;
        self.insert(key, Booking { need, fit: 0, slot, stage: Stage::Pinned });
        Ok(())
    }

    /// What [`Self::admit`] would book.
    pub fn place_for(
        &self,
        need: &Need,
        permit_by: Time,
        start_by: Time,
        now: Time,
    ) -> Result<Slot, Refusal> {
        let fit = &need.fits[0];
        let from = now.max(need.not_before);
        let padded = need.duration + (permit_by - from);
        let later = || self.calendar.earliest(fit, need.duration, from.max(permit_by), Time::NEVER);
        match self.calendar.earliest(fit, padded, from, from).or_else(later) {
            Some(slot) if slot.start <= start_by => Ok(slot),
            slot => Err(self.refusal(fit, padded, from, slot.map(|slot| slot.start))),
        }
    }

    /// Why a new home job would not start now.
    pub fn forecast(&self, need: &Need, now: Time) -> Result<(), Refusal> {
        // The calendar does not show the jobs in the backlog, and they would all come first.
        if !self.backlog.is_empty() {
            return Err(behind_the_plan());
        }
        match best(&self.calendar, need, now, Time::NEVER) {
            Some((_, slot)) if slot.start == now => Ok(()),
            found => {
                let (fit, start) = found.map_or((0, None), |(fit, slot)| (fit, Some(slot.start)));
                Err(self.refusal(&need.fits[fit], need.duration, now, start))
            }
        }
    }

    /// Takes away the home jobs' places, and gives them out again in this order.
    pub fn reorder(&mut self, keys: impl IntoIterator<Item = K>, now: Time) {
        let queued: Vec<_> = self
            .waiting
            .iter()
            .filter(|(_, booking)| booking.stage == Stage::Queued)
            .map(|(key, _)| *key)
            .collect();
        for key in queued {
            let booking = self.take(key);
            self.backlog.extend(booking.map(|booking| (key, booking.need)));
        }
        for key in keys {
            if self.places == 0 {
                break;
            }
            self.backlog.remove(&key).into_iter().for_each(|need| self.place(key, need, now));
        }
    }

    fn place(&mut self, key: K, need: Need, now: Time) {
        let (fit, slot) =
            best(&self.calendar, &need, now, Time::NEVER).expect("queued jobs fit an empty pool");
        self.insert(key, Booking { need, fit, slot, stage: Stage::Queued });
    }

    /// Whether a waiting job could start by `latest` if each of these running bookings ended then.
    pub fn could_start(&mut self, key: K, ending: &[K], latest: Time, now: Time) -> bool {
        let Some(own) = self.waiting.get(&key) else { return false };
        let tails = tails(&self.fixed, ending, latest);
        let freed = tails.iter().map(|(_, fit, slot)| (*fit, slot)).chain([(own.fit(), &own.slot)]);
        self.calendar.without(freed, |calendar| best(calendar, &own.need, now, latest).is_some())
    }

    /// The planned starts of the jobs that wait in a batch system's queue.
    pub fn queued_starts(&self) -> impl Iterator<Item = Time> {
        self.load.queue.starts.iter().copied()
    }

    /// Chooses those of these running bookings that must end at `latest`, so that jobs in a batch system's queue start by then.
    pub fn to_evict_for_queue(&self, guests: &[K], latest: Time, now: Time) -> Vec<K> {
        let mut calendar = self.calendar.clone();
        // The queue comes before all waiting work that can move back.
        let movable = self.waiting.values().filter(|booking| booking.stage != Stage::Bound);
        movable.for_each(|booking| calendar.release(booking.fit(), &booking.slot));
        self.load.queue.booked.iter().for_each(|(fit, slot)| calendar.release(fit, slot));
        self.load.queue.to_evict(calendar, tails(&self.fixed, guests, latest).iter().collect(), latest, now)
    }

    /// Ends a running booking sooner.
    pub fn cut_short(&mut self, key: K, end: Time) {
        if let Some(booking) =
            self.fixed.get_mut(&key).filter(|booking| (booking.slot.start..booking.slot.end).contains(&end))
        {
            self.calendar
                .release(&booking.need.fits[booking.fit], &Slot { start: end, ..booking.slot.clone() });
            (booking.slot.end, self.capacity_returned) = (end, true);
        }
    }

    /// Lets an admitted guest move up and start.
    pub fn confirm(&mut self, key: K, now: Time) {
        let Some(mut booking) = self.take(key) else { return };
        if let Some((fit, slot)) = best(&self.calendar, &booking.need, now, now.max(booking.slot.start)) {
            (booking.fit, booking.slot) = (fit, slot);
        }
        self.insert(key, Booking { stage: Stage::Confirmed, ..booking });
    }

    /// Lets an admitted guest start where and when it was booked.
    pub fn bind(&mut self, key: K) {
        if let Some(booking) = self.take(key) {
            self.insert(key, Booking { stage: Stage::Bound, ..booking });
        }
    }

    /// The first nodes that are free for exactly that time.
    pub fn place_at(&self, fit: &Fit, start: Time, end: Time) -> Result<Slot, Refusal> {
        let earliest = |latest| self.calendar.earliest(fit, end - start, start, latest);
        let later = || earliest(Time::NEVER).map(|slot| slot.start);
        earliest(start).ok_or_else(|| self.refusal(fit, end - start, start, later()))
    }

    /// Books a slot that neither moves nor starts, whether or not it fits.
    pub fn pin(&mut self, key: K, fit: Fit, slot: Slot) {
        self.insert(key, Booking::of(fit, slot, Stage::Pinned));
    }

    /// Books what already runs, whether or not it fits.
    pub fn occupy(&mut self, key: K, fit: Fit, slot: Slot) {
        self.insert(key, Booking::of(fit, slot, Stage::Running));
    }

    pub fn remove(&mut self, key: K) {
        if self.backlog.remove(&key).is_none() {
            self.capacity_returned |= self.take(key).is_some();
        }
    }

    /// When waiting work is planned to start; `None` in the backlog.
    pub fn planned_start(&self, key: K) -> Option<Time> {
        self.slot(key).map(|slot| slot.start)
    }

    pub fn slot(&self, key: K) -> Option<&Slot> {
        self.waiting.get(&key).or(self.fixed.get(&key)).map(|booking| &booking.slot)
    }

    /// Which of its fits waiting work is planned for.
    pub fn booking(&self, key: K) -> Option<(&Fit, &Need)> {
        self.waiting.get(&key).map(|booking| (booking.fit(), &booking.need))
    }

    /// Why a waiting booking does not start now.
    pub fn why_waiting(&self, key: K, now: Time) -> Option<Refusal> {
        if self.backlog.contains_key(&key) {
            return Some(behind_the_plan());
        }
        let booking = self.waiting.get(&key)?;
        Some(self.refusal(booking.fit(), booking.need.duration, now, Some(booking.slot.start)))
    }

    /// What stands in the way of a start at `now`.
    pub fn refusal(&self, fit: &Fit, duration: Span, now: Time, earliest: Option<Time>) -> Refusal {
        if let Err(refusal) = fit.hours.check(now, duration, earliest) {
            return refusal;
        }
        let (cap, limit, booked) = self.calendar.obstacle(fit, duration, now);
        let (rule, what) = match cap {
            Some(Cap::Agreement(..)) => (RuleName::AgreementAtOnce, "the agreement allows"),
            Some(Cap::Guests(_)) => (RuleName::PoolKeep, "guests together may hold"),
            Some(Cap::LongGuests(_)) => (RuleName::PoolLend, "long guests together may hold"),
            Some(Cap::Vo(_)) => (RuleName::SiteCap, "the site allows the VO"),
            Some(Cap::Gpus(..)) => (RuleName::PoolBusy, "of that kind the pool has"),
            Some(Cap::Accounts) => {
                let reason = format!("needs a leased account, and all {} are booked", limit.cpus);
                return Refusal::later(RuleName::PoolAccounts, reason, earliest);
            }
            None => (RuleName::PoolBusy, "the pool has"),
        };
        let asked = Asked::short_of(fit.shape.total(), limit - booked);
        let reason = format!(
            "needs {asked}; {what} {}, with up to {} booked",
            asked.of(limit),
            asked.of(booked.zip(limit, u64::min))
        );
        Refusal::later(rule, reason, earliest)
    }

    /// Moves waiting work up into returned capacity, and gives free places to the backlog.
    pub fn replan(&mut self, now: Time) {
        if std::mem::take(&mut self.capacity_returned) {
            self.move_up(now);
        }
        while self.places > 0
            && let Some((key, need)) = self.backlog.pop_first()
        {
            self.place(key, need, now);
        }
    }

    fn move_up(&mut self, now: Time) {
        let mut previous: Option<&Booking> = None;
        let may_move = |booking: &Booking| booking.slot.start > now && booking.stage != Stage::Bound;
        let mut movable: Vec<_> = self.waiting.iter_mut().filter(|(_, booking)| may_move(booking)).collect();
        movable.sort_by_key(|(key, booking)| match booking.stage {
            Stage::Queued => (false, self.order.rank((self.submitted)(**key), booking.need.duration)),
            _ => (true, Time(0)),
        });
        for (&key, booking) in movable {
            let (before, duration) = (booking.slot.start, booking.need.duration);
            // A job cannot get ahead of the like one that has just tried. Most of a long queue is runs of those.
            let alike = previous.filter(|other| other.need == booking.need && other.slot.start <= before);
            let from = alike.map_or(now.max(booking.need.not_before), |other| other.slot.start);
            match booking.need.fits.as_slice() {
                [fit] => match self.calendar.earlier(fit, &booking.slot, duration, from) {
                    Some(start) if self.calendar.is_simple(fit) => {
                        self.calendar.shift(fit, &mut booking.slot, start, duration)
                    }
                    Some(bound) => booking.move_up(&mut self.calendar, bound),
                    None => {}
                },
                _ => booking.move_up(&mut self.calendar, now),
            }
            if booking.slot.start < before {
                self.starts.remove(&(before, key));
                self.starts.insert((booking.slot.start, key));
            }
            previous = Some(&*booking).filter(|booking| self.calendar.is_simple(booking.fit()));
        }
    }

    /// Takes out one booking whose time has come and whose nodes are really free. The caller then occupies them.
    pub fn take_due(&mut self, now: Time) -> Option<(K, Fit, Slot)> {
        let mut due = self.starts.iter().take_while(|(start, _)| *start <= now).map(|&(_, key)| key);
        let mut blocked: Vec<(&Booking, _)> = Vec::new();
        let key = due.find(|key| {
            let booking = &self.waiting[key];
            let Err(cap) = self.calendar.hindrance(booking.fit(), &booking.slot) else {
                // A short job that an overrun holds up would otherwise lose its turn to those planned after it.
                return !blocked.iter().any(|(earlier, cap)| booking.follows(earlier, *cap));
            };
            blocked.extend(
                cap.is_none_or(|cap| self.calendar.allows(cap, booking.fit().shape))
                    .then_some((booking, cap)),
            );
            false
        })?;
        let Booking { mut need, fit, slot, .. } = self.take(key)?;
        Some((key, need.fits.swap_remove(fit), Slot { start: now, end: now + need.duration, ..slot }))
    }

    /// For a booking that was taken when due, and is not occupied after all.
    pub fn pass_over(&mut self) {
        self.capacity_returned = true;
    }

    /// Whether capacity has returned since the last [`Self::replan`].
    pub fn is_unsettled(&self) -> bool {
        self.capacity_returned
    }

    /// The first planned start after `now`.
    pub fn next_start(&self, now: Time) -> Option<Time> {
        self.starts.iter().map(|&(start, _)| start).find(|&start| start > now)
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.fixed.is_empty() && self.backlog.is_empty() && self.calendar.is_idle()
    }

    fn insert(&mut self, key: K, booking: Booking) {
        self.calendar.book(booking.fit(), &booking.slot);
        match booking.stage {
            Stage::Running => self.calendar.hold(booking.fit(), &booking.slot),
            Stage::Queued => self.places -= 1,
            Stage::Pinned | Stage::Confirmed | Stage::Bound => {}
        }
        let earlier = if matches!(booking.stage, Stage::Queued | Stage::Confirmed | Stage::Bound) {
            self.starts.insert((booking.slot.start, key));
            self.waiting.insert(key, booking)
        } else {
            self.fixed.insert(key, booking)
        };
        assert!(earlier.is_none(), "a key is booked once");
    }

    fn take(&mut self, key: K) -> Option<Booking> {
        let booking = self.waiting.remove(&key).or_else(|| self.fixed.remove(&key))?;
        self.calendar.release(booking.fit(), &booking.slot);
        self.starts.remove(&(booking.slot.start, key));
        match booking.stage {
            Stage::Running => self.calendar.let_go(booking.fit(), &booking.slot),
            Stage::Queued => self.places += 1,
            Stage::Pinned | Stage::Confirmed | Stage::Bound => {}
        }
        Some(booking)
    }
}

/// The fit that starts first, no later than `latest`. Ties go to the earlier fit.
fn best(calendar: &Calendar, need: &Need, now: Time, latest: Time) -> Option<(usize, Slot)> {
    let from = now.max(need.not_before);
    let mut best: Option<(usize, Slot)> = None;
    for (index, fit) in need.fits.iter().enumerate() {
        let latest = best.as_ref().map_or(latest, |(_, slot)| slot.start);
        let slot = calendar.earliest(fit, need.duration, from, latest);
        if let Some(slot) = slot.filter(|slot| best.is_none() || slot.start < latest) {
            best = Some((index, slot));
        }
    }
    best
}

/// What the bookings with these keys hold from a time on.
fn tails<'a, K: Ord + Copy>(
    bookings: &'a BTreeMap<K, Booking>,
    keys: &[K],
    from: Time,
) -> Vec<(K, &'a Fit, Slot)> {
    let tail = |slot: &Slot| Slot { start: from.max(slot.start).min(slot.end), ..slot.clone() };
    let found = keys.iter().filter_map(|key| bookings.get_key_value(key));
    found.map(|(key, booking)| (*key, booking.fit(), tail(&booking.slot))).collect()
}

fn behind_the_plan() -> Refusal {
    Refusal::later(RuleName::PoolBacklog, "earlier jobs hold every place in the plan", None)
}
