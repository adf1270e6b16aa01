//! Who has which node when. The calendar knows times and amounts, and nothing of jobs.

use std::collections::BTreeMap;

use intertie_protocol::{Amount, Guests, Hash, Name, Pool, Shape, SiteId, Span, Step, Time, Vacancy, VoId};

use crate::gauge::Gauge;
use crate::hours::Hours;
use crate::planted::{Bug, is_planted};
use crate::portions::gpu_kinds;

/// Stands for an end that is not known.
pub(crate) const INDEFINITE: Span = Span::days(365);

/// A limit on a sum of bookings, whichever nodes they are on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Cap {
    /// What is lent to a site under all versions of one agreement, by their series.
    Agreement(SiteId, Hash),
    /// All guests of a pool: everything but `keep`.
    Guests(usize),
    /// A pool's guests that are longer than `recall`: `lend`.
    LongGuests(usize),
    /// All jobs of a VO, at home or guests.
    Vo(VoId),
    /// The jobs that run under a leased account, each counted once.
    Accounts,
    /// One kind of GPU in a pool that has several, by the index of the pool and that of the kind.
    Gpus(usize, usize),
}

impl Cap {
    /// The limit of a cap that counts jobs.
    pub fn count(jobs: u64) -> Amount {
        Amount { cpus: jobs, ..Amount::ZERO }
    }

    /// The cap on this kind of GPU in the pool with that index, if the pool counts the kind.
    pub fn of_gpus(index: usize, pool: &Pool, kind: &Name) -> Option<Self> {
        Some(Self::Gpus(index, gpu_kinds(pool).position(|(known, _)| kind.matches(known))?))
    }

    fn weight(self, shape: Shape) -> Amount {
        if self == Self::Accounts { Self::count(1) } else { shape.total() }
    }
}

/// One way to serve a request: a pool (by its index), a shape there, and the caps that it counts against.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fit {
    pub pool: usize,
    pub shape: Shape,
    pub caps: Vec<Cap>,
    /// The whole job runs within these.
    pub hours: Hours,
}

impl Fit {
    /// Under no cap, at any hour.
    pub fn new(pool: usize, shape: Shape) -> Self {
        Self { pool, shape, caps: vec![], hours: Hours::ALWAYS }
    }
}

/// Nodes for an interval. Totals would hide fragmentation, so a slot names its nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    pub start: Time,
    pub end: Time,
    pub nodes: Vec<u32>,
}

#[derive(Clone, Debug)]
struct Nodes {
    each: Vec<Gauge>,
    /// The sum over the nodes, kept only where there are several.
    sum: Option<Gauge>,
}

impl Nodes {
    fn total(&self) -> &Gauge {
        self.sum.as_ref().unwrap_or(&self.each[0])
    }

    /// The first start in `from..=latest` at which enough nodes are free together, and the first such nodes.
    fn earliest(&self, shape: Shape, duration: Span, from: Time, latest: Time) -> Option<(Time, Vec<u32>)> {
        let wanted = shape.nodes as usize;
        let mut start = self.total().earliest(shape.total(), duration, from, latest)?;
        if self.sum.is_none() {
            return (wanted == 1).then(|| (start, vec![0]));
        }
        let mut candidates: Vec<(Time, u32)> =
            (0..self.each.len() as u32).map(|node| (Time(0), node)).collect();
        loop {
            let (mut ready, mut later) = (Vec::new(), Vec::new());
            for (known, node) in candidates {
                let gauge = &self.each[node as usize];
                match if known > start {
                    Some(known)
                } else {
                    gauge.earliest(shape.each, duration, start, latest)
                } {
                    Some(time) if time == start => ready.push((time, node)),
                    Some(time) => later.push((time, node)),
                    None => {}
                }
                if ready.len() == wanted {
                    return Some((start, ready.into_iter().map(|(_, node)| node).collect()));
                }
            }
            // Nothing can start before the last missing node is free.
            later.sort_unstable();
            start = later.get(wanted.checked_sub(ready.len() + 1)?)?.0;
            candidates = [ready, later].concat();
            candidates.sort_unstable_by_key(|candidate| candidate.1);
        }
    }
}

/// The start and end with which a batch system's job or reservation is booked. Without a start, it has begun.
pub(crate) fn interval(from: Option<Time>, until: Option<Time>, now: Time) -> (Time, Time) {
    /// What should have ended, and has not, is expected to take this much longer.
    const OVERDUE: Span = Span::minutes(2);
    let start = from.unwrap_or(now).clamp(now, now + INDEFINITE);
    let end = until.map_or(Time::NEVER, |end| if end > start { end } else { start + OVERDUE });
    (start, end.min(start + INDEFINITE))
}

/// The bookings of a site's pools.
#[derive(Clone, Debug)]
pub struct Calendar {
    pools: Vec<Nodes>,
    caps: BTreeMap<Cap, Gauge>,
}

impl Calendar {
    pub fn new(pools: &[Pool]) -> Self {
        let nodes = |pool: &Pool| Nodes {
            each: vec![Gauge::new(pool.node); pool.nodes as usize],
            sum: (pool.nodes > 1).then(|| Gauge::new(pool.total())),
        };
        let mut calendar = Self { pools: pools.iter().map(nodes).collect(), caps: BTreeMap::new() };
        for (index, pool) in pools.iter().enumerate() {
            if let Guests::Welcome(protection) = pool.guests {
                let kept = if is_planted(Bug::KeepIgnored) { Amount::ZERO } else { protection.keep };
                calendar.set_cap(Cap::Guests(index), pool.total() - kept);
                calendar.set_cap(Cap::LongGuests(index), protection.lend);
            }
            for (kind, (_, count)) in gpu_kinds(pool).enumerate() {
                let gpus = count.saturating_mul(pool.nodes.into());
                calendar.set_cap(Cap::Gpus(index, kind), Amount { gpus, ..Amount::UNLIMITED });
            }
        }
        calendar
    }

    /// Bookings stay as they are, even above the new limit.
    pub fn set_cap(&mut self, cap: Cap, limit: Amount) {
        self.caps.entry(cap).or_insert_with(|| Gauge::new(limit)).limit = limit;
    }

    /// The first slot that starts in `from..=latest`. A cap that was never set allows nothing.
    pub fn earliest(&self, fit: &Fit, duration: Span, from: Time, latest: Time) -> Option<Slot> {
        let mut from = from;
        loop {
            let (start, nodes) = self.pools[fit.pool].earliest(fit.shape, duration, from, latest)?;
            from = fit.hours.earliest(start, duration).filter(|open| *open <= latest)?;
            for cap in &fit.caps {
                from = self.caps.get(cap)?.earliest(cap.weight(fit.shape), duration, from, latest)?;
            }
            if from == start {
                return Some(Slot { start, end: start + duration, nodes });
            }
        }
    }

    /// What is booked on each node of a pool.
    pub(crate) fn nodes_of(&self, pool: usize) -> &[Gauge] {
        &self.pools[pool].each
    }

    /// Whether the pool has these nodes at all.
    pub fn has_nodes(&self, fit: &Fit, slot: &Slot) -> bool {
        let has = |node: &u32| {
            self.pools.get(fit.pool)?.each.get(*node as usize).map(|one| fit.shape.each.within(one.limit))
        };
        slot.nodes.iter().all(|node| has(node) == Some(true))
    }

    /// Whether exactly this slot could be booked.
    pub fn has_room(&self, fit: &Fit, slot: &Slot) -> bool {
        let Slot { start, end, nodes } = slot;
        let is_free = |gauge: &Gauge, amount| gauge.earliest(amount, *end - *start, *start, *start).is_some();
        self.has_nodes(fit, slot)
            && nodes.iter().all(|node| is_free(&self.pools[fit.pool].each[*node as usize], fit.shape.each))
            && fit
                .caps
                .iter()
                .all(|cap| self.caps.get(cap).is_some_and(|gauge| is_free(gauge, cap.weight(fit.shape))))
            && fit.hours.earliest(*start, *end - *start) == Some(*start)
    }

    /// Whether more is booked on this node of a pool than it has, at some time in the slot.
    pub fn is_overbooked(&self, pool: usize, node: u32, slot: &Slot) -> bool {
        let gauge = self.pools.get(pool).and_then(|pool| pool.each.get(node as usize));
        gauge.is_some_and(|gauge| !gauge.peak(slot.start, slot.end).within(gauge.limit))
    }

    /// Those of a pool's nodes; and those of its sum and of the caps on amounts.
    pub(crate) fn gauges(&self, fit: &Fit) -> (&[Gauge], Vec<&Gauge>) {
        let caps = fit.caps.iter().filter(|cap| **cap != Cap::Accounts).filter_map(|cap| self.caps.get(cap));
        (&self.pools[fit.pool].each, caps.chain([self.pools[fit.pool].total()]).collect())
    }

    /// A bound on how early a booking could move within its pool, found without releasing it.
    pub(crate) fn earlier(&self, fit: &Fit, slot: &Slot, duration: Span, from: Time) -> Option<Time> {
        self.pools[fit.pool].total().earlier(fit.shape.total(), duration, from, slot.start)
    }

    /// Whether that bound is the answer.
    pub(crate) fn is_simple(&self, fit: &Fit) -> bool {
        self.pools[fit.pool].sum.is_none() && fit.caps.is_empty() && fit.hours.is_always()
    }

    /// Moves a booking to an earlier start on the same nodes, touching only the times that differ.
    pub(crate) fn shift(&mut self, fit: &Fit, slot: &mut Slot, start: Time, duration: Span) {
        let (old, end) = (slot.start..slot.end, start + duration);
        self.each_gauge(fit, slot, |gauge, amount| {
            gauge.book(start, end.min(old.start), amount);
            gauge.release(end.max(old.start), old.end, amount);
        });
        (slot.start, slot.end) = (start, end);
    }

    pub fn book(&mut self, fit: &Fit, slot: &Slot) {
        self.each_gauge(fit, slot, |gauge, amount| gauge.book(slot.start, slot.end, amount));
    }

    pub fn release(&mut self, fit: &Fit, slot: &Slot) {
        self.each_gauge(fit, slot, |gauge, amount| gauge.release(slot.start, slot.end, amount));
    }

    /// Answers a question about the calendar as it would be without some of its bookings.
    pub(crate) fn without<'a>(
        &mut self,
        freed: impl Iterator<Item = (&'a Fit, &'a Slot)> + Clone,
        question: impl FnOnce(&mut Self) -> bool,
    ) -> bool {
        freed.clone().for_each(|(fit, slot)| self.release(fit, slot));
        let answer = question(self);
        freed.for_each(|(fit, slot)| self.book(fit, slot));
        answer
    }

    /// One node's gauge. A change to it leaves the sum of its pool as it was.
    pub(crate) fn node_mut(&mut self, pool: usize, node: u32) -> Option<&mut Gauge> {
        self.pools.get_mut(pool)?.each.get_mut(node as usize)
    }

    /// What keeps the slot from starting at this moment, whatever the plan says: a cap, or with `None` its nodes.
    pub(crate) fn hindrance(&self, fit: &Fit, slot: &Slot) -> Result<(), Option<Cap>> {
        let is_free =
            |cap: &&Cap| self.caps.get(cap).is_some_and(|gauge| gauge.can_hold(cap.weight(fit.shape)));
        fit.caps.iter().find(|cap| !is_free(cap)).map_or(Ok(()), |cap| Err(Some(*cap)))?;
        let nodes = &self.pools[fit.pool].each;
        slot.nodes.iter().all(|&node| nodes[node as usize].can_hold(fit.shape.each)).then_some(()).ok_or(None)
    }

    /// False for what was booked before the cap was lowered below it.
    pub(crate) fn allows(&self, cap: Cap, shape: Shape) -> bool {
        self.caps.get(&cap).is_some_and(|gauge| cap.weight(shape).within(gauge.limit))
    }

    pub(crate) fn hold(&mut self, fit: &Fit, slot: &Slot) {
        self.each_gauge(fit, slot, |gauge, amount| gauge.held = gauge.held + amount);
    }

    pub(crate) fn let_go(&mut self, fit: &Fit, slot: &Slot) {
        self.each_gauge(fit, slot, |gauge, amount| gauge.held = gauge.held - amount);
    }

    /// A job may still run on nodes or under caps that the config no longer has; it counts against the rest.
    fn each_gauge(&mut self, fit: &Fit, slot: &Slot, mut f: impl FnMut(&mut Gauge, Amount)) {
        if let Some(pool) = self.pools.get_mut(fit.pool) {
            let last = pool.each.len() - 1;
            for &node in &slot.nodes {
                f(&mut pool.each[last.min(node as usize)], fit.shape.each);
            }
            pool.sum.iter_mut().for_each(|sum| f(sum, fit.shape.total()));
        }
        for cap in &fit.caps {
            self.caps.get_mut(cap).into_iter().for_each(|gauge| f(gauge, cap.weight(fit.shape)));
        }
    }

    /// What keeps `fit` from starting at `start`: a cap, or else the nodes. With the limit and what is booked.
    pub(crate) fn obstacle(&self, fit: &Fit, duration: Span, start: Time) -> (Option<Cap>, Amount, Amount) {
        let mut caps = fit.caps.iter().filter_map(|cap| Some((*cap, self.caps.get(cap)?)));
        let full =
            caps.find(|(cap, gauge)| gauge.earliest(cap.weight(fit.shape), duration, start, start).is_none());
        let (cap, gauge) =
            full.map_or((None, self.pools[fit.pool].total()), |(cap, gauge)| (Some(cap), gauge));
        (cap, gauge.limit, gauge.peak(start, start + duration))
    }

    /// What is left under a cap at this moment.
    pub fn left(&self, cap: Cap, now: Time) -> Option<Amount> {
        self.caps.get(&cap).map(|gauge| gauge.limit - gauge.peak(now, now + Span(1)))
    }

    /// What is left under a cap all the way from `now` to `until`, jobs that overrun their booking included.
    pub fn left_until(&self, cap: Cap, now: Time, until: Time) -> Amount {
        let left = |gauge: &Gauge| gauge.limit - gauge.peak(now, until).zip(gauge.held, u64::max);
        self.caps.get(&cap).map_or(Amount::ZERO, left)
    }

    /// Thousandths of a pool's CPUs that running jobs hold.
    pub fn load(&self, pool: usize) -> u16 {
        let total = self.pools[pool].total();
        (total.held.cpus.min(total.limit.cpus) * 1000 / total.limit.cpus.max(1)) as u16
    }

    /// What running jobs hold of a pool.
    pub fn held(&self, pool: usize) -> Amount {
        self.pools[pool].total().held
    }

    /// What guests under the agreements could start in a pool now.
    pub fn vacancy(&self, index: usize, pool: &Pool, agreements: &[Cap], now: Time) -> Option<Vacancy> {
        let nodes = &self.pools[index];
        let free = |gauge: &Gauge, until| gauge.limit - gauge.peak(now, until);
        let most = |one: Amount, other| one.zip(other, u64::max);
        let lent = agreements.iter().filter_map(|cap| self.caps.get(cap));
        let lent =
            lent.map(|gauge| gauge.staircase(now)).reduce(|one, other| merge(&one, &other, u64::max))?;
        let guests = self.caps.get(&Cap::Guests(index))?.staircase(now);
        let mut steps = merge(&merge(&nodes.total().staircase(now), &guests, u64::min), &lent, u64::min);
        steps.retain(|step| step.free.cpus > 0);
        while steps.len() > Vacancy::MOST_STEPS {
            // A dropped step's jobs are judged by the next, smaller one, which errs on the safe side.
            steps = steps.chunks(2).filter_map(|pair| pair.last().copied()).collect();
        }
        // A full pool reads the same whatever runs in it, so that it causes no adverts.
        let (mut widest, mut long, mut load) = (Amount::ZERO, Amount::ZERO, 1000);
        if let Some(first) = steps.first() {
            load = self.load(index);
            widest = nodes.each.iter().map(|node| free(node, now + Span(1))).fold(Amount::ZERO, most);
            widest = widest.zip(first.free, u64::min);
            long = free(self.caps.get(&Cap::LongGuests(index))?, Time::NEVER).zip(first.free, u64::min);
        }
        Some(Vacancy { pool: pool.name.clone(), widest, steps, long, load, pace: pool.speed })
    }

    /// Whether nothing is booked or held.
    pub fn is_idle(&self) -> bool {
        let nodes = self.pools.iter().flat_map(|pool| pool.each.iter().chain(&pool.sum));
        nodes.chain(self.caps.values()).all(Gauge::is_idle)
    }
}

/// Combines two staircases that never end.
fn merge(mut one: &[Step], mut other: &[Step], pick: fn(u64, u64) -> u64) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    while let (Some(a), Some(b)) = (one.first(), other.first()) {
        let step = Step { until: a.until.min(b.until), free: a.free.zip(b.free, pick) };
        steps.pop_if(|last| last.free == step.free);
        steps.push(step);
        one = &one[usize::from(a.until == step.until)..];
        other = &other[usize::from(b.until == step.until)..];
    }
    steps
}
