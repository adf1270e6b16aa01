//! A job as its home site stores it.

use std::sync::Arc;

use intertie_protocol::{Blob, Hash, JobId, Outcome, SiteId, Task, Time};

use super::array::Grouping;
use super::coallocation::{Coallocation, SubJob};
use super::dependency::Condition;
use super::request::Request;

/// A job at its home site.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub id: JobId,
    /// The job's position in the order of submission. A later job has a higher number.
    pub order: u64,
    pub submitted: Time,
    pub request: Request,
    pub task: Arc<Task>,
    pub state: JobState,
    /// The time at which the job fails if it is still waiting.
    pub wait_until: Time,
    pub cancelled: bool,
    /// The attempt under the last permit that was signed. A co-allocation has the attempt of its first part here.
    pub attempt: Option<Attempt>,
    /// How many attempts were lost, or were not started by their provider.
    pub setbacks: u32,
    /// A note for the user that says why the job ended as it did. Until the job ends, it gives the cause of the last
    /// setback.
    pub note: String,
    pub role: Role,
    /// Whether the job comes from a restored store or from a partner's ledger. Such a job gets no further attempt.
    pub is_doubted: bool,
    /// Whether the job is held. It then does not start until its user releases it.
    pub is_held: bool,
    /// The `SLURM_JOB_ID` of a script that Slurm has as it is. A task of an array gets this id only when it starts.
    pub batch_id: Option<u32>,
    /// Whether the job is over, and its script has yet to be taken out of Slurm's queue.
    pub is_left_in_slurm: bool,
    /// The line of the job's error output that best says why it has failed.
    pub last_words: String,
    pub grouping: Grouping,
    /// The conditions of the job's dependency that it still waits for.
    pub unmet: Vec<Condition>,
    /// Whether the results of its parents have yet to be added to the job's inputs.
    pub lacks_results: bool,
    /// The inputs that the job was submitted with. Those of its request also hold the results of its parents.
    pub own_inputs: Option<Blob>,
    /// How often the job has been evicted from an opportunistic pool.
    pub evictions: u32,
    /// Whether the files that its last attempt has left have yet to be added to the job's inputs.
    pub is_resuming: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    /// The job has no open permit.
    Waiting,
    /// The job's last permit is open.
    Placed,
    Done(Time),
    Failed(Time),
    Cancelled(Time),
    Lost(Time),
    /// Some parts of a split job have started, and some have not.
    Partial(Time),
}

impl JobState {
    pub fn ended(self) -> Option<Time> {
        match self {
            Self::Waiting | Self::Placed => None,
            Self::Done(at) | Self::Failed(at) | Self::Cancelled(at) | Self::Lost(at) | Self::Partial(at) => {
                Some(at)
            }
        }
    }
}

/// One try at running a job, under one permit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub number: u32,
    pub contract: Hash,
    /// The site that runs the job. `provider` is the partner through which that site is reached, and may be the same site.
    pub site: SiteId,
    pub provider: SiteId,
    pub started: Option<Time>,
    pub outcome: Option<Outcome>,
}

/// Whether a job stands alone, or belongs to a co-allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Single,
    Coallocation(Box<Coallocation>),
    /// The job is one part of the co-allocation with this id.
    SubJob(JobId),
}

impl Job {
    /// So many bits of an order tell apart the jobs of one millisecond.
    const ORDER_BITS: u32 = 12;

    /// The least order of a job that is submitted at this time. Orders are tied to the clock, so that they keep rising after a
    /// restart that finds no live job.
    pub(crate) fn order_at(time: Time) -> u64 {
        time.0 << Self::ORDER_BITS
    }

    /// The time at which a job with this order was submitted.
    pub(crate) fn time_of(order: u64) -> Time {
        Time(order >> Self::ORDER_BITS)
    }

    pub const KIND: u8 = b'j';
    /// The letter for the kind of record that stores a reservation, which is a job without a command.
    pub const RESERVATION: u8 = b'g';
    /// The kind of an array's tasks and bundles. They are kept apart, so that a large array hides no other job.
    pub const OF_ARRAY: u8 = b'z';
    pub const KINDS: [u8; 3] = [Self::KIND, Self::OF_ARRAY, Self::RESERVATION];

    pub fn is_live(&self) -> bool {
        self.state.ended().is_none()
    }

    /// Whether the site has anything left to do for the job.
    pub fn needs_care(&self) -> bool {
        self.is_live() || self.is_left_in_slurm
    }

    pub fn is_running(&self) -> bool {
        self.state == JobState::Placed
            && self.attempt.as_ref().is_some_and(|attempt| attempt.started.is_some())
    }

    /// The last attempt, unless the job has gone back to waiting since.
    pub fn current_attempt(&self) -> Option<&Attempt> {
        self.attempt.as_ref().filter(|_| self.state != JobState::Waiting)
    }

    pub(crate) fn may_rerun(&self) -> bool {
        self.request.rerun && !self.is_doubted
    }

    pub fn next_attempt(&self) -> u32 {
        self.attempt.as_ref().map_or(1, |attempt| attempt.number + 1)
    }

    /// The last attempt, if it is under this contract.
    pub(crate) fn attempt_under(&self, contract: Hash) -> Option<&Attempt> {
        self.attempt.as_ref().filter(|attempt| attempt.contract == contract)
    }
}

impl Job {
    pub fn coallocation(&self) -> Option<&Coallocation> {
        if let Role::Coallocation(coallocation) = &self.role { Some(coallocation) } else { None }
    }

    /// The id of the co-allocation that this job is a part of.
    pub fn part_of(&self) -> Option<JobId> {
        if let Role::SubJob(id) = self.role { Some(id) } else { None }
    }

    pub(crate) fn coallocation_mut(&mut self) -> &mut Coallocation {
        let Role::Coallocation(coallocation) = &mut self.role else {
            unreachable!("only a co-allocation has parts")
        };
        coallocation
    }

    /// Returns the parts of a co-allocation's present attempt, without the amendments that have not taken effect yet.
    pub fn parts(&self) -> impl Iterator<Item = &SubJob> {
        let coallocation = self.coallocation().filter(|_| self.state != JobState::Waiting);
        coallocation
            .into_iter()
            .flat_map(|coallocation| &coallocation.parts)
            .filter(|part| part.amends.is_none())
    }

    /// Whether all the parts of a co-allocation are booked, and no acknowledgement is awaited from their hosts.
    pub fn is_confirmed(&self) -> bool {
        self.state == JobState::Placed
            && self
                .coallocation()
                .is_some_and(|coallocation| coallocation.confirm_by.is_none() && !coallocation.is_called_off)
    }
}
