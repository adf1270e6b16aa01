//! Wake-up times. They are not stored: each is derived again from the records at start-up.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{JobId, SiteId, Span, Time, VoId};

use crate::ids::{ContractId, InvitationId, ReservationId};

/// What is looked at when the time has come. Timers that are due together fire in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Join(InvitationId),
    Job(JobId),
    /// A pool whose batch system has refused the job may be tried again.
    Refused(JobId),
    Consumed(ContractId),
    Provided(ContractId),
    /// The next site has had its time to answer a proposal that this site has passed on.
    Forwarded(ContractId),
    /// More of an array's tasks are made.
    Array(JobId),
    Coallocation(JobId),
    Reservation(ReservationId),
    /// Waiting jobs are offered to partners again. This timer and the timers below it may be set even at an idle site.
    Offers,
    /// Home jobs that wait beside guests of an opportunistic pool are looked at again.
    Yield,
    /// An agreement with the site has run out.
    Expiry(SiteId),
    Probe,
    Recall(SiteId),
    Forecasts,
    Standing(SiteId),
    Directory,
    /// Links are told of new cards.
    Publish,
    /// Cards that are to be had are asked for.
    Fetch,
    Adverts,
    Refresh,
    /// Some planned maintenance is over.
    Maintenance,
    /// Jobs that a quota blocks are looked at again.
    Quotas,
    /// Waiting jobs are handed to the batch system's queue.
    Handover,
    Vo(VoId),
}

#[derive(Default)]
pub(crate) struct Timers {
    by_time: BTreeSet<(Time, Timer)>,
    by_timer: BTreeMap<Timer, Time>,
}

impl Timers {
    /// Replaces the timer's earlier time. [`Time::NEVER`] clears it.
    pub(crate) fn set(&mut self, timer: Timer, at: Time) {
        if let Some(earlier) = self.by_timer.remove(&timer) {
            self.by_time.remove(&(earlier, timer));
        }
        if at != Time::NEVER {
            self.by_timer.insert(timer, at);
            self.by_time.insert((at, timer));
        }
    }

    pub(crate) fn no_later_than(&mut self, timer: Timer, at: Time) {
        if self.by_timer.get(&timer).is_none_or(|set| *set > at) {
            self.set(timer, at);
        }
    }

    pub(crate) fn pop_due(&mut self, now: Time) -> Option<Timer> {
        let (_, timer) = *self.by_time.first().filter(|(at, _)| *at <= now)?;
        self.set(timer, Time::NEVER);
        Some(timer)
    }

    pub(crate) fn is_due(&self, timer: Timer, now: Time) -> bool {
        self.by_timer.get(&timer).is_some_and(|at| *at <= now)
    }

    pub(crate) fn next(&self) -> Option<Time> {
        self.by_time.first().map(|(at, _)| *at)
    }

    /// Whether some job, contract or join still has a timer.
    pub(crate) fn has_business(&self) -> bool {
        self.by_timer.range(..Timer::Offers).next().is_some()
    }
}

/// Returns the pause after this many tries. It starts at a second, and doubles up to a minute.
pub(crate) fn back_off(tries: u32) -> Span {
    Span::seconds(1 << tries.min(6)).min(Span::minutes(1))
}

/// When a message that has had no answer is sent again.
#[derive(Clone, Copy)]
pub(crate) struct Retry {
    pub(crate) tries: u32,
    pub(crate) at: Time,
}

impl Retry {
    pub(crate) const NEVER: Self = Self::at(Time::NEVER);

    pub(crate) const fn at(at: Time) -> Self {
        Self { tries: 0, at }
    }

    /// Counts one more try, and sets the time of the next try.
    pub(crate) fn again(&mut self, now: Time) {
        self.tries += 1;
        self.at = now + back_off(self.tries);
    }
}
