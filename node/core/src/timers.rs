//! Wake-up times. They are not stored: each is derived again from the records at start-up.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Hash, JobId, SiteId, Span, Time, VoId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Join(Hash),
    Job(JobId),
    Consumed(Hash),
    Provided(Hash),
    Passing(Hash),
    Whole(JobId),
    Tenancy(Hash),
    Offers,
    Probe,
    Recall(SiteId),
    Forecasts,
    Standing(SiteId),
    Directory,
    Publish,
    Adverts,
    Refresh,
    Gates,
    Handover,
    Vo(VoId),
}

#[derive(Default)]
pub(super) struct Timers {
    by_time: BTreeSet<(Time, Timer)>,
    by_timer: BTreeMap<Timer, Time>,
}

impl Timers {
    /// Replaces the timer's earlier time. [`Time::NEVER`] clears it.
    pub(super) fn set(&mut self, timer: Timer, at: Time) {
        if let Some(earlier) = self.by_timer.remove(&timer) {
            self.by_time.remove(&(earlier, timer));
        }
        if at != Time::NEVER {
            self.by_timer.insert(timer, at);
            self.by_time.insert((at, timer));
        }
    }

    pub(super) fn no_later_than(&mut self, timer: Timer, at: Time) {
        if self.by_timer.get(&timer).is_none_or(|set| *set > at) {
            self.set(timer, at);
        }
    }

    pub(super) fn pop_due(&mut self, now: Time) -> Option<Timer> {
        let (_, timer) = *self.by_time.first().filter(|(at, _)| *at <= now)?;
        self.set(timer, Time::NEVER);
        Some(timer)
    }

    pub(super) fn is_due(&self, timer: Timer, now: Time) -> bool {
        self.by_timer.get(&timer).is_some_and(|at| *at <= now)
    }

    pub(super) fn next(&self) -> Option<Time> {
        self.by_time.first().map(|(at, _)| *at)
    }

    /// Whether some job, contract or join still has a timer.
    pub(super) fn has_business(&self) -> bool {
        self.by_timer.range(..Timer::Offers).next().is_some()
    }
}

/// The pause after so many tries: a second, doubling up to a minute.
pub(super) fn back_off(tries: u32) -> Span {
    Span::seconds(1 << tries.min(6)).min(Span::minutes(1))
}
