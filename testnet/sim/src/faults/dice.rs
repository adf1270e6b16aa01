//! Random choices, weighted towards what finds bugs.

use std::ops::RangeInclusive;

use fastrand::Rng;
use intertie_protocol::{Amount, Span};

pub(super) const GIB: u64 = 1 << 30;

pub(super) struct Dice(pub(super) Rng);

impl Dice {
    pub(super) fn chance(&mut self, of: f64) -> bool {
        self.0.f64() < of
    }

    /// A rate that is off for a third of the seeds, so that no kind of fault always hides another.
    pub(super) fn rate(&mut self, most: f64) -> f64 {
        if self.chance(0.33) { 0.0 } else { self.0.f64().powi(2) * most }
    }

    pub(super) fn times(&mut self, most: usize) -> usize {
        if self.chance(0.33) { 0 } else { self.0.usize(1..=most) }
    }

    /// Draws a span from the range. Each order of magnitude is about equally likely.
    pub(super) fn span(&mut self, seconds: RangeInclusive<u64>) -> Span {
        let (least, most) = (Span::seconds(*seconds.start()).0.max(1), Span::seconds(*seconds.end()).0);
        let top = (least << self.0.u32(0..=(most / least).ilog2() + 1)).min(most);
        Span(self.0.u64((top / 2).max(least)..=top))
    }

    pub(super) fn before(&mut self, end: Span) -> Span {
        Span(self.0.u64(..end.0))
    }

    pub(super) fn other(&mut self, site: usize, count: usize) -> usize {
        (site + self.0.usize(1..count)) % count
    }

    pub(super) fn limit(&mut self) -> Amount {
        let mut part = |odds, most: u64, unit: u64| {
            if self.chance(odds) { self.0.u64(0..=most) * unit } else { u64::MAX }
        };
        Amount { cpus: part(0.7, 12, 1), memory: part(0.2, 24, GIB), gpus: part(0.2, 2, 1) }
    }
}
