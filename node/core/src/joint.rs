//! What home stores of a request that is booked for a set start, at one site or several: a reservation, a split job,
//! or a job in a reservation. The request is the *whole*. Each of its contracts belongs to a job of its own, a *part*,
//! which then goes the way of any other job, except that it is never placed again.

use intertie_policy::Demand;
use intertie_protocol::{Ending, Hash, JobId, Name, Shape, Signed, SiteId, Sublease, Time};

use super::{Job, JobState, Request};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Joint {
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Single,
    Whole(Box<Whole>),
    /// Of this whole.
    Part(JobId),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Whole {
    /// Of its last attempt, by rank; and after those, amendments that have not taken over.
    pub parts: Vec<Portion>,
    /// Unless every host has acknowledged its permit by then, all parts are cancelled. `None` once they have.
    pub confirm_by: Option<Time>,
    /// Whether home has cancelled the parts, unasked.
    pub is_called_off: bool,
    /// As the broker has expected it.
    pub finish: Time,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Portion {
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

impl Portion {
    pub fn is_live(&self) -> bool {
        self.state == JobState::Placed
    }
}

impl Request {
    pub fn reserve(&self) -> Option<&Reserve> {
        self.joint.as_ref()?.reserve.as_ref()
    }

    pub fn within(&self) -> Option<JobId> {
        self.joint.as_ref()?.within
    }
}

impl Job {
    pub fn whole(&self) -> Option<&Whole> {
        if let Role::Whole(whole) = &self.role { Some(whole) } else { None }
    }

    /// The whole that this job is a part of.
    pub fn part_of(&self) -> Option<JobId> {
        if let Role::Part(whole) = self.role { Some(whole) } else { None }
    }

    pub(super) fn whole_mut(&mut self) -> &mut Whole {
        let Role::Whole(whole) = &mut self.role else { unreachable!("only a whole has parts") };
        whole
    }

    /// Those of its present attempt, without amendments that have not taken over.
    pub fn parts(&self) -> impl Iterator<Item = &Portion> {
        let whole = self.whole().filter(|_| self.state != JobState::Waiting);
        whole.into_iter().flat_map(|whole| &whole.parts).filter(|part| part.amends.is_none())
    }

    /// Whether all its parts are booked, and their hosts have said so.
    pub fn is_confirmed(&self) -> bool {
        self.state == JobState::Placed
            && self.whole().is_some_and(|whole| whole.confirm_by.is_none() && !whole.is_called_off)
    }
}
