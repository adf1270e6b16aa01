//! What a home site stores of a co-allocation.
//!
//! A *co-allocation* is a request that is booked for a set start, at one site or several: a reservation, a split job, or a
//! job in a reservation. Each of its contracts belongs to a job of its own, a *sub-job* or *part*. A sub-job is treated like
//! any other job, except that it is never placed a second time.

use intertie_policy::Demand;
use intertie_protocol::{Ending, Hash, JobId, Name, Shape, Signed, SiteId, Sublease, Time};

use super::job::JobState;

/// What makes a request a co-allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CoallocationSpec {
    /// Whether the request may be split over several pools.
    pub is_split: bool,
    /// The parts that the user has fixed, each with its site if the user has fixed that too. If the list is empty, the
    /// broker divides the demand.
    pub parts: Vec<(Demand, Option<SiteId>)>,
    /// The fewest CPUs that the user accepts, if that is fewer than the demand asks for.
    pub least_cpus: Option<u64>,
    /// The bytes that each part exchanges with the others.
    pub exchange: u64,
    /// The reservation that the request goes into.
    pub within: Option<JobId>,
    /// Whether the request's duration is cut to the time that is left of the reservation in `within`.
    pub is_elastic: bool,
    /// The details of a request for a reservation. It is `None` for a job.
    pub reserve: Option<Reserve>,
}

/// What makes a co-allocation a reservation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reserve {
    /// The reservation takes the earliest start in `from..=by`.
    pub from: Time,
    pub by: Time,
    pub profile: Option<Name>,
    /// Whether the reservation is open to the members of its group, and not only to its user.
    pub is_shared: bool,
    pub sublease: Option<Signed<Sublease>>,
}

/// How a co-allocation is booked.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coallocation {
    /// The parts of the last attempt, in the order of their ranks. They are followed by the amendments that have not yet
    /// replaced their parts.
    pub parts: Vec<SubJob>,
    /// The time by which every host must have acknowledged its permit, or all parts are cancelled. It is `None` once they
    /// have, and for a job with only one part.
    pub confirm_by: Option<Time>,
    /// Whether the home site has cancelled the parts although the user did not ask for that.
    pub is_called_off: bool,
    /// The time at which the broker expected the co-allocation to finish.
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
    /// What the part costs if it uses all its time, in millionths of a credit.
    pub price: u64,
    /// If this part is an amendment that has not taken effect yet, the sub-job that it is to replace.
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
