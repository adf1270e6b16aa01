//! One limit and the planned use of it over time. Nodes, agreements and guest shares are all gauges.

use intertie_protocol::{Amount, Span, Step, Time};

#[derive(Clone, Debug)]
pub(crate) struct Gauge {
    pub(crate) limit: Amount,
    /// What is booked from each instant until the next. It starts at time 0 and ends with nothing booked,
    /// and no two neighbours are equal. Counting use, not room, keeps it true when the limit changes.
    plan: Vec<(Time, Amount)>,
    /// What jobs hold at this moment, which outlasts the plan while one is being killed.
    pub(crate) held: Amount,
}

impl Gauge {
    pub(crate) fn new(limit: Amount) -> Self {
        Self { limit, plan: vec![(Time(0), Amount::ZERO)], held: Amount::ZERO }
    }

    pub(crate) fn book(&mut self, from: Time, until: Time, amount: Amount) {
        self.change(from, until, |booked| booked + amount);
    }

    pub(crate) fn release(&mut self, from: Time, until: Time, amount: Amount) {
        self.change(from, until, |booked| booked - amount);
    }

    fn change(&mut self, from: Time, until: Time, f: impl Fn(Amount) -> Amount) {
        let first = self.split(from);
        let end = self.split(until);
        for (_, booked) in &mut self.plan[first..end] {
            *booked = f(*booked);
        }
        for index in [end, first] {
            if (1..self.plan.len()).contains(&index) && self.plan[index - 1].1 == self.plan[index].1 {
                self.plan.remove(index);
            }
        }
    }

    fn index(&self, time: Time) -> usize {
        self.plan.partition_point(|step| step.0 <= time) - 1
    }

    fn split(&mut self, time: Time) -> usize {
        let index = self.index(time);
        if self.plan[index].0 == time {
            return index;
        }
        self.plan.insert(index + 1, (time, self.plan[index].1));
        index + 1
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
        let (mut start, mut end) = (from, sure.min(from + duration));
        for pair in self.plan[self.index(from)..].windows(2) {
            if pair[0].0 >= end || start > latest {
                break;
            }
            if !pair[0].1.within(room) {
                (start, end) = (pair[1].0, sure.min(pair[1].0 + duration));
            }
        }
        (start <= latest).then_some(start)
    }

    /// The most that is booked at any instant of the interval.
    pub(crate) fn peak(&self, from: Time, until: Time) -> Amount {
        let steps = self.plan[self.index(from)..].iter().take_while(|step| step.0 < until);
        steps.fold(Amount::ZERO, |peak, step| peak.zip(step.1, u64::max))
    }

    /// What stays free from `now` until each step's end. The last step never ends.
    pub(crate) fn staircase(&self, now: Time) -> Vec<Step> {
        let plan = &self.plan[self.index(now)..];
        let mut peak = plan[0].1;
        let mut steps = Vec::new();
        for &(time, booked) in &plan[1..] {
            if !booked.within(peak) {
                steps.push(Step { until: time, free: self.limit - peak });
                peak = peak.zip(booked, u64::max);
            }
        }
        steps.push(Step { until: Time::NEVER, free: self.limit - peak });
        steps
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.plan == [(Time(0), Amount::ZERO)] && self.held == Amount::ZERO
    }
}
