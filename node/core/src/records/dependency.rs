//! The other jobs that a job waits for. Those are its *parents*.

use intertie_protocol::{JobId, Span};

/// A dependency that the home site judges, wherever the parents run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dependency {
    pub conditions: Vec<Condition>,
    /// Whether one condition is enough.
    pub is_any: bool,
    /// The jobs and arrays whose results are laid over the job's own inputs, in this order.
    pub sources: Vec<JobId>,
}

/// A condition with the meaning that Slurm gives it. Where a parent is an array, it must hold for all of its tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// Slurm's `after`: the parent has started or ended, at least this long ago.
    Started(JobId, Span),
    /// Slurm's `afterok`.
    Succeeded(JobId),
    /// Slurm's `afterany`.
    Ended(JobId),
    /// Slurm's `afternotok`. Of an array, it needs one task that is not done.
    Failed(JobId),
    /// Slurm's `aftercorr`: each task needs the parent's task of the same index to be done.
    Corresponding(JobId),
    /// The user's earlier jobs of the same name have ended.
    Singleton,
}

impl Dependency {
    /// The most conditions of one job, and the most sources.
    pub const MOST: usize = 1000;

    /// Whether each task of an array has parents of its own.
    pub(crate) fn is_for_each_task(&self) -> bool {
        self.conditions.iter().any(|condition| matches!(condition, Condition::Corresponding(_)))
    }
}

impl Condition {
    pub fn parent(self) -> Option<JobId> {
        match self {
            Self::Started(id, _)
            | Self::Succeeded(id)
            | Self::Ended(id)
            | Self::Failed(id)
            | Self::Corresponding(id) => Some(id),
            Self::Singleton => None,
        }
    }
}
