//! One limit and the planned use of it over time. Nodes, agreements and guest shares are all gauges.

use intertie_protocol::{Amount, Span, Step, Time};

/// A long plan is cut into blocks, so that a booking that spans it costs a step for each block, not for each change.
const BLOCK: usize = if cfg!(test) { 4 } else { 256 };

#[derive(Clone, Debug)]
pub(crate) struct Gauge {
    pub(crate) limit: Amount,
    /// What is booked from each instant until the next. It starts at time 0 and ends with nothing booked.
    /// Counting use, not room, keeps it true when the limit changes.
    blocks: Vec<Block>,
    /// What jobs hold at this moment, which outlasts the plan while one is being killed.
    pub(crate) held: Amount,
}

#[derive(Clone, Debug)]
struct Block {
    /// Added to each step, wrapping, so that it can also stand for a release.
    shift: Amount,
    /// The most in any step, with the shift. It is kept only where there are several blocks.
    peak: Amount,
    /// Never empty.
    steps: Vec<(Time, Amount)>,
}

fn plus(one: Amount, other: Amount) -> Amount {
    one.zip(other, u64::wrapping_add)
}

impl Block {
    fn booked(&self, index: usize) -> Amount {
        plus(self.steps[index].1, self.shift)
    }

    fn since(&self, index: usize) -> impl Iterator<Item = (Time, Amount)> {
        self.steps[index..].iter().map(|&(time, booked)| (time, plus(booked, self.shift)))
    }

    fn measure(&mut self) {
        self.peak = self.since(0).fold(Amount::ZERO, |peak, step| peak.zip(step.1, u64::max));
    }
}

impl Gauge {
    pub(crate) fn new(limit: Amount) -> Self {
        let block = Block { shift: Amount::ZERO, peak: Amount::ZERO, steps: vec![(Time(0), Amount::ZERO)] };
        Self { limit, blocks: vec![block], held: Amount::ZERO }
    }

    pub(crate) fn book(&mut self, from: Time, until: Time, amount: Amount) {
        self.change(from, until, amount);
    }

    /// Only what was booked may be released.
    pub(crate) fn release(&mut self, from: Time, until: Time, amount: Amount) {
        self.change(from, until, Amount::ZERO.zip(amount, u64::wrapping_sub));
    }

    fn change(&mut self, from: Time, until: Time, by: Amount) {
        let (first, last) = (self.split(from), self.split(until));
        for (index, block) in self.blocks[first.0..=last.0].iter_mut().enumerate() {
            let (is_first, is_last) = (index == 0, first.0 + index == last.0);
            if is_first || is_last {
                let range =
                    if is_first { first.1 } else { 0 }..if is_last { last.1 } else { block.steps.len() };
                block.steps[range].iter_mut().for_each(|step| step.1 = plus(step.1, by));
            } else {
                (block.shift, block.peak) = (plus(block.shift, by), plus(block.peak, by));
            }
        }
        self.merge(last);
        if first != last {
            self.merge(first);
        }
        self.tidy(last.0);
        if first.0 != last.0 {
            self.tidy(first.0);
        }
    }

    /// The block and the step in force at `time`.
    fn locate(&self, time: Time) -> (usize, usize) {
        let block = self.blocks.partition_point(|block| block.steps[0].0 <= time) - 1;
        (block, self.blocks[block].steps.partition_point(|step| step.0 <= time) - 1)
    }

    fn split(&mut self, time: Time) -> (usize, usize) {
        let (block, index) = self.locate(time);
        let steps = &mut self.blocks[block].steps;
        if steps[index].0 == time {
            return (block, index);
        }
        steps.insert(index + 1, (time, steps[index].1));
        (block, index + 1)
    }

    /// Removes a step that changes nothing.
    fn merge(&mut self, (block, index): (usize, usize)) {
        let before = match (block, index) {
            (0, 0) => return,
            (_, 0) => self.blocks[block - 1].booked(self.blocks[block - 1].steps.len() - 1),
            _ => self.blocks[block].booked(index - 1),
        };
        if before == self.blocks[block].booked(index) {
            self.blocks[block].steps.remove(index);
        }
    }

    fn tidy(&mut self, index: usize) {
        let block = &mut self.blocks[index];
        if block.steps.is_empty() {
            self.blocks.remove(index);
        } else if block.steps.len() > BLOCK {
            let mut rest = Block { steps: block.steps.split_off(BLOCK / 2), ..*block };
            block.measure();
            rest.measure();
            self.blocks.insert(index + 1, rest);
        } else if self.blocks.len() > 1 {
            self.blocks[index].measure();
        }
    }

    /// Shows the steps from `from` on until `see` is content. Of a block within what `see` last returned, it
    /// shows only the first.
    fn walk(&self, from: Time, mut see: impl FnMut(Time, Amount) -> Option<Amount>) {
        let (first, mut index) = self.locate(from);
        for block in &self.blocks[first..] {
            let mut steps = block.since(std::mem::take(&mut index));
            let Some(dull) = steps.next().and_then(|(time, booked)| see(time, booked)) else { return };
            if (self.blocks.len() == 1 || !block.peak.within(dull))
                && steps.any(|(time, booked)| see(time, booked).is_none())
            {
                return;
            }
        }
    }

    /// The most that others may use beside `amount`. A resource that is not asked for never stands in the way.
    fn room_beside(&self, amount: Amount) -> Option<Amount> {
        let room = |limit: u64, asked: u64| if asked == 0 { u64::MAX } else { limit - asked };
        amount.within(self.limit).then(|| self.limit.zip(amount, room))
    }

    pub(crate) fn can_hold(&self, amount: Amount) -> bool {
        self.room_beside(amount).is_some_and(|room| self.held.within(room))
    }

    /// The first start in `from..=latest` at which `amount` fits for `duration`.
    pub(crate) fn earliest(&self, amount: Amount, duration: Span, from: Time, latest: Time) -> Option<Time> {
        self.scan(amount, duration, from, latest, Time::NEVER)
    }

    /// The first start before `booked` to which a booking that now starts there could move.
    pub(crate) fn earlier(&self, amount: Amount, duration: Span, from: Time, booked: Time) -> Option<Time> {
        self.scan(amount, duration, from, booked - Span(1), booked)
    }

    /// Takes room for granted from `sure` on.
    fn scan(&self, amount: Amount, duration: Span, from: Time, latest: Time, sure: Time) -> Option<Time> {
        let room = self.room_beside(amount)?;
        let (mut start, mut full) = (from, false);
        self.walk(from, |time, booked| {
            if full {
                start = time;
            }
            full = !booked.within(room);
            (time < sure.min(start + duration) && start <= latest).then_some(room)
        });
        (start <= latest).then_some(start)
    }

    /// What is free during the whole interval.
    pub(crate) fn room(&self, from: Time, until: Time) -> Amount {
        self.limit.zip(self.peak(from, until), u64::saturating_sub)
    }

    /// The most that is booked at any instant of the interval.
    pub(crate) fn peak(&self, from: Time, until: Time) -> Amount {
        let mut peak = Amount::ZERO;
        self.walk(from, |time, booked| {
            (time < until).then(|| {
                peak = peak.zip(booked, u64::max);
                peak
            })
        });
        peak
    }

    /// What stays free from `now` until each step's end. The last step never ends.
    pub(crate) fn staircase(&self, now: Time) -> Vec<Step> {
        let (mut steps, mut peak) = (Vec::new(), Amount::ZERO);
        self.walk(now, |time, booked| {
            if time > now && !booked.within(peak) {
                steps.push(Step { until: time, free: self.limit - peak });
            }
            peak = peak.zip(booked, u64::max);
            Some(peak)
        });
        steps.push(Step { until: Time::NEVER, free: self.limit - peak });
        steps
    }

    /// Each instant after `from` at which something is released, with `true`, and at which something is booked.
    pub(crate) fn changes(&self, from: Time, until: Time) -> Vec<(Time, bool)> {
        let (mut changes, mut before) = (Vec::new(), None::<Amount>);
        let steps = self.blocks[self.locate(from).0..].iter().flat_map(|block| block.since(0));
        for (at, booked) in steps.take_while(|(at, _)| *at <= until) {
            if let Some(before) = before.replace(booked).filter(|_| at > from) {
                changes.extend((!before.within(booked)).then_some((at, true)));
                changes.extend((!booked.within(before)).then_some((at, false)));
            }
        }
        changes
    }

    pub(crate) fn is_idle(&self) -> bool {
        matches!(&self.blocks[..], [block] if block.steps.len() == 1 && block.booked(0) == Amount::ZERO)
            && self.held == Amount::ZERO
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_of_many_blocks_agrees_with_a_count_for_each_instant() {
        let cpus = |cpus| Amount { cpus, ..Amount::ZERO };
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut gauge, mut booked) = (Gauge::new(cpus(30)), Vec::<(u64, u64, u64)>::new());
            for _ in 0..200 {
                if rng.usize(..60) < booked.len() {
                    let (from, until, size) = booked.swap_remove(rng.usize(..booked.len()));
                    gauge.release(Time(from), Time(until), cpus(size));
                } else {
                    let (from, length, size) = (rng.u64(..100), rng.u64(..60), rng.u64(1..5));
                    gauge.book(Time(from), Time(from + length), cpus(size));
                    booked.push((from, from + length, size));
                }
                let at = |time| {
                    booked.iter().filter(|one| (one.0..one.1).contains(&time)).map(|one| one.2).sum::<u64>()
                };
                let peak = |from, length| (from..from + length).map(at).max().unwrap();
                let (from, length, size) = (rng.u64(..120), rng.u64(1..40), rng.u64(1..20));
                assert_eq!(gauge.peak(Time(from), Time(from + length)), cpus(peak(from, length)));
                let earliest = (from..).find(|start| peak(*start, length) + size <= 30).map(Time);
                assert_eq!(gauge.earliest(cpus(size), Span(length), Time(from), Time::NEVER), earliest);
                let step =
                    gauge.staircase(Time(from)).into_iter().find(|step| step.until >= Time(from + length));
                assert_eq!(step.unwrap().free, cpus(30) - cpus(peak(from, length)));
            }
            booked
                .into_iter()
                .for_each(|(from, until, size)| gauge.release(Time(from), Time(until), cpus(size)));
            assert!(gauge.is_idle());
        }
    }
}
