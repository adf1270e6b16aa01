//! Which site gets a job, of those that could start it now; and whose job gets room that has just come free.

use std::cmp::Reverse;

use intertie_protocol::Span;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    #[default]
    Soonest,
    Cheapest,
    Nearest,
    Favours,
}

/// A site that could start a job now.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// The agreements on the way.
    pub hops: usize,
    /// The CPUs that its pool would have left, all the CPUs of that pool, and their speed.
    pub room: u64,
    pub cpus: u64,
    pub pace: u32,
    /// How long the files that it lacks would take to reach it.
    pub staging: Span,
    /// Of the whole job.
    pub price: u64,
    /// To the first site on the way, in microseconds, if it has been measured.
    pub round_trip: Option<u64>,
    /// The CPU time that the first site on the way has borrowed here, less what it has lent.
    pub owes: i128,
}

/// Jobs that would end within so many milliseconds of each other count as ending together.
const TOGETHER: u64 = 50;

/// How well a job suits the room in a pool. The lowest wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Packing {
    /// Half of the pool would still be free, so the job is unlikely to be in anybody's way. The most room times pace wins.
    Ample(Reverse<u128>),
    /// Room is scarce. Of the fastest pools the one with the least room wins, which keeps the large gaps for wide jobs.
    Tight(Reverse<u32>, u64),
}

impl Candidate {
    fn packing(&self) -> Packing {
        if self.room >= self.cpus.div_ceil(2) {
            Packing::Ample(Reverse((u128::from(self.room) + 1) * u128::from(self.pace)))
        } else {
            Packing::Tight(Reverse(self.pace), self.room)
        }
    }

    /// When the job would end there, if it runs for `run` at the pace `slowest`.
    pub fn end(&self, run: Span, slowest: u32) -> Span {
        self.staging
            + Span((u128::from(run.0) * u128::from(slowest.max(1)) / u128::from(self.pace.max(1))) as u64)
    }
}

impl Choice {
    /// The lowest wins. Fewer hops start sooner, and among equals the room decides. `end` is given for a job whose files take a
    /// while to travel, and comes before both.
    pub fn rank(self, candidate: Candidate, end: Option<Span>) -> impl Ord + Copy + use<> {
        let Candidate { hops, price, round_trip, owes, .. } = candidate;
        let first = match self {
            Self::Soonest => (0, 0),
            Self::Cheapest => (price.into(), 0),
            Self::Nearest => (hops as i128, round_trip.unwrap_or(u64::MAX)),
            Self::Favours => (-owes, 0),
        };
        (first, end.map(|end| end.0 / TOGETHER), hops, candidate.packing())
    }
}

/// How well a partner has treated this site: the part of the CPU time between them that it has lent, in tenths and
/// rounded up. So only a partner that has never lent has none.
pub fn favour(has_lent: u64, has_borrowed: u64) -> u8 {
    let (lent, borrowed) = (u128::from(has_lent), u128::from(has_borrowed));
    (lent * 10).div_ceil((lent + borrowed).max(1)) as u8
}

/// For how long room that has come free is kept from a partner, when so many with more favour are waiting for it.
pub fn head_start(ahead: usize) -> Span {
    Span::seconds(ahead.min(5) as u64)
}
