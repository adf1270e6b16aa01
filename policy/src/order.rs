//! The order in which waiting jobs take room that has come free.

use intertie_protocol::Span;

/// Places in the calendar are given out in the order of arrival whichever this is, and no job loses its place to it. So a
/// long job may be passed, but still starts by the time that it was first given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// The job with the shortest time limit comes first, since it keeps the others waiting least.
    #[default]
    Shortest,
    /// The oldest job comes first. This is plain conservative backfilling.
    Arrival,
}

impl Order {
    /// Ranks a job by its time limit. The lowest rank comes first, and of equal ranks the oldest job.
    pub fn rank(self, limit: Span) -> Span {
        match self {
            Self::Shortest => limit,
            Self::Arrival => Span::ZERO,
        }
    }
}
