//! The order in which waiting jobs take room that has come free.

use intertie_protocol::{Span, Time};

/// How many times its time limit a job is set back in [`Order::Aged`]. Of 1, 2, 4 and 8, this gave the shortest waits in replays.
const SETBACK: u64 = 2;

/// No job loses its place in the calendar to this order. So a long job may be passed, but still starts by the time of its place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// Each job counts as if it had been submitted later by twice its time limit. Short jobs thus come first, but one that has
    /// waited for twice its limit is passed by no newcomer.
    #[default]
    Aged,
    /// The job with the shortest time limit comes first. At a saturated site, long jobs then wait much longer.
    Shortest,
    /// The oldest job comes first. This is plain conservative backfilling.
    Arrival,
}

impl Order {
    /// Ranks a job. The lowest rank comes first, and of equal ranks the oldest job.
    pub fn rank(self, submitted: Time, limit: Span) -> Time {
        match self {
            Self::Aged => submitted + limit * SETBACK,
            Self::Shortest => Time(0) + limit,
            Self::Arrival => Time(0),
        }
    }
}
