//! What a home site stores of a co-allocation.
//!
//! A *co-allocation* is a request that is booked for a set start, at one site or several: a reservation, a split job, or a
//! job in a reservation. Each of its contracts belongs to a job of its own, a *sub-job* or *part*. That goes the way of any
//! other job, except that it is never placed again.

use intertie_policy::Demand;
use intertie_protocol::{Ending, Hash, JobId, Name, Shape, Signed, SiteId, Sublease, Time};

use super::job::JobState;

/// What makes a request a co-allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CoallocationSpec {
    /// Whether it may take several pools.
    pub is_split: bool,
    /// As the user has fixed them, each with its site if that is fixed too. With none, the broker divides the demand.
    pub parts: Vec<(Demand, Option<SiteId>)>,
    /// The fewest CPUs that will do, where those are fewer than the demand's.
    pub least_cpus: Option<u64>,
    /// The bytes that each part exchanges with the others.
    pub exchange: u64,
    /// The reservation that it goes into.
    pub within: Option<JobId>,
    /// Whether its time is cut to what is left of that.
    pub is_elastic: bool,
    /// `None` for a job.
    pub reserve: Option<Reserve>,
}

/// What makes a co-allocation a reservation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reserve {
    /// It takes the earliest start in `from..=by`.
    pub from: Time,
    pub by: Time,
    pub profile: Option<Name>,
    /// Whether it is for its group's members, and not only for its user.
    pub is_shared: bool,
    pub sublease: Option<Signed<Sublease>>,
}

/// How a co-allocation is booked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coallocation {
    /// Of its last attempt, by rank; and after those, amendments that have not taken over.
    pub parts: Vec<SubJob>,
    /// Unless every host has acknowledged its permit by then, all parts are cancelled. `None` once they have.
    pub confirm_by: Option<Time>,
    /// Whether home has cancelled the parts, unasked.
    pub is_called_off: bool,
    /// As the broker has expected it.
    pub finish: Time,
}

/// What a co-allocation knows of one of its sub-jobs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubJob {
    pub job: JobId,
    pub contract: Hash,
    pub site: SiteId,
    pub pool: Name,
    pub shape: Shape,
    pub start: Time,
    pub end: Time,
    /// If it has all its time.
    pub price: u64,
    /// The part that it is to replace.
    pub amends: Option<JobId>,
    pub state: JobState,
    pub started: Option<Time>,
    pub ending: Option<Ending>,
    pub note: String,
}

impl SubJob {
    pub fn is_live(&self) -> bool {
        self.state == JobState::Placed
    }
}
