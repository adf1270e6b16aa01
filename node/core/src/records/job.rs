//! A job as its home site stores it.

use std::sync::Arc;

use intertie_protocol::{Hash, JobId, Outcome, SiteId, Task, Time};

use super::coallocation::{Coallocation, SubJob};
use super::request::Request;

/// A job at its home site.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub id: JobId,
    /// Rises with each submission.
    pub order: u64,
    pub submitted: Time,
    pub request: Request,
    pub task: Arc<Task>,
    pub state: JobState,
    /// When it fails if it is waiting.
    pub wait_until: Time,
    pub cancelled: bool,
    /// The last permit that was signed; for a whole, that of its first part.
    pub attempt: Option<Attempt>,
    /// Attempts that were lost or that a provider did not start.
    pub setbacks: u32,
    /// For the user: why it ended as it did, or until then its last setback.
    pub note: String,
    pub role: Role,
    /// It comes from a restored store or from a partner's ledger, and gets no further attempt.
    pub is_doubted: bool,
    /// It does not start until its user releases it.
    pub is_held: bool,
    /// The `SLURM_JOB_ID` of a script that Slurm has as it is. A task of an array has one from its start on.
    pub batch_id: Option<u32>,
    /// It is over, and its script has yet to be taken out of Slurm's queue.
    pub is_left_in_slurm: bool,
    /// The line of its errors that best says why it has failed.
    pub last_words: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    /// It has no open permit.
    Waiting,
    /// Its last permit is open.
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
    /// The site that runs it, and the partner through which that is reached.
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
    /// It is one part of this co-allocation.
    SubJob(JobId),
}

impl Job {
    pub const KIND: u8 = b'j';
    /// The kind of one without a command.
    pub const RESERVATION: u8 = b'g';

    pub fn is_live(&self) -> bool {
        matches!(self.state, JobState::Waiting | JobState::Placed)
    }

    /// Whether the site has anything left to do for it.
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
        if let Role::Coallocation(booked) = &self.role { Some(booked) } else { None }
    }

    /// The whole that this job is a part of.
    pub fn part_of(&self) -> Option<JobId> {
        if let Role::SubJob(booked) = self.role { Some(booked) } else { None }
    }

    pub(crate) fn coallocation_mut(&mut self) -> &mut Coallocation {
        let Role::Coallocation(booked) = &mut self.role else { unreachable!("only a booked has parts") };
        booked
    }

    /// Those of its present attempt, without amendments that have not taken over.
    pub fn parts(&self) -> impl Iterator<Item = &SubJob> {
        let booked = self.coallocation().filter(|_| self.state != JobState::Waiting);
        booked.into_iter().flat_map(|booked| &booked.parts).filter(|part| part.amends.is_none())
    }

    /// Whether all its parts are booked, and their hosts have said so.
    pub fn is_confirmed(&self) -> bool {
        self.state == JobState::Placed
            && self.coallocation().is_some_and(|booked| booked.confirm_by.is_none() && !booked.is_called_off)
    }
}
