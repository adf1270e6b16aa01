//! Scripts that Slurm has as they are. The user's own command puts each into Slurm's queue, on hold, before it tells the
//! site. A contract lets the job be released there, and a job that ends without having run must be taken out again.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use intertie_protocol::{Ending, Hash, JobId};

use super::{Job, JobState, Output, Site};

/// What Slurm's commands call a job, such as `77`, or one task of an array, such as `77_3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SlurmId {
    /// The id of the job, or of the whole array.
    pub job: u32,
    pub index: Option<u32>,
}

impl SlurmId {
    /// The id of the array that it is a task of.
    pub fn array(self) -> Option<u32> {
        self.index.map(|_| self.job)
    }
}

impl fmt::Display for SlurmId {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "{}", self.job)?;
        self.index.iter().try_for_each(|index| write!(to, "_{index}"))
    }
}

impl FromStr for SlurmId {
    type Err = std::num::ParseIntError;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (job, index) = text.split_once('_').map_or((text, None), |(job, index)| (job, Some(index)));
        Ok(Self { job: job.parse()?, index: index.map(str::parse).transpose()? })
    }
}

/// What a script's dependency names. Slurm judges the dependency, and the site only keeps the script from taking the quota
/// that these still need.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct After {
    pub scripts: Vec<SlurmId>,
    /// Whether one of them is enough.
    pub is_any: bool,
}

/// Whether Slurm itself has told of the job's end.
fn has_ended_in_slurm(job: &Job) -> bool {
    let outcome = job.attempt.as_ref().and_then(|attempt| attempt.outcome.as_ref());
    outcome.is_some_and(|outcome| !matches!(outcome.ending, Ending::NotStarted | Ending::Lost))
}

impl Site {
    /// The jobs that are not over, and whose scripts Slurm has, in the order of Slurm's ids.
    pub fn scripts(&self) -> impl Iterator<Item = &Job> {
        self.batch.in_slurm.iter().filter_map(|(_, id)| self.jobs.get(id))
    }

    /// The user's other jobs and arrays of this name that have no contract yet, which `--dependency=singleton` waits for.
    pub fn waiting_namesakes(
        &self,
        user: &str,
        name: &Option<String>,
        own: Option<SlurmId>,
    ) -> BTreeSet<SlurmId> {
        let is_alike = |job: &&Job| {
            job.state == JobState::Waiting && job.request.user == user && job.request.name == *name
        };
        let ids = self.scripts().filter(is_alike).filter_map(|job| job.request.slurm_id());
        ids.filter(|id| own.is_none_or(|own| own.job != id.job))
            .map(|id| SlurmId { index: None, ..id })
            .collect()
    }

    /// A script that the job depends on, and that has no contract yet.
    pub(super) fn unplaced_parent(&self, job: &Job) -> Option<JobId> {
        let After { scripts, is_any } = &job.request.personal.as_ref()?.after;
        let unplaced = |parent: &SlurmId| {
            let last = SlurmId { index: parent.index.or(Some(u32::MAX)), ..*parent };
            let tasks = self.batch.in_slurm.range((*parent, JobId([0; 32]))..=(last, JobId([u8::MAX; 32])));
            // Only an earlier job can be meant, so no two jobs ever wait for each other.
            let waits = |id: &JobId| {
                self.jobs.get(id).is_some_and(|one| one.state == JobState::Waiting && one.order < job.order)
            };
            tasks.rev().map(|(_, id)| *id).find(waits)
        };
        let first = scripts.iter().find_map(unplaced)?;
        (!is_any || scripts.iter().all(|parent| unplaced(parent).is_some())).then_some(first)
    }

    /// For a job that has just been submitted or restored.
    pub(super) fn enter_script(&mut self, job: &Job) {
        self.batch.in_slurm.extend(job.request.slurm_id().map(|script| (script, job.id)));
    }

    /// The task of this contract has started, and so has got a job id of its own from Slurm.
    pub(super) fn on_numbered(&mut self, contract: Hash, number: u32) {
        let Some(job) = self.ledger.get(contract).map(|live| live.entry.contract.proposal.job) else {
            return;
        };
        let whole = self.jobs.get(&job).and_then(|job| job.part_of());
        for id in [job].into_iter().chain(whole) {
            if self.jobs.get(&id).is_some_and(|job| job.batch_id != Some(number)) {
                self.jobs.edit(id).batch_id = Some(number);
            }
        }
    }

    /// For a job that has just ended. A part leaves its script to its whole, which may be booked anew.
    pub(super) fn discard_script(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let Some(script) = job.request.slurm_id() else { return };
        self.batch.in_slurm.remove(&(script, id));
        if job.part_of().is_none() && !has_ended_in_slurm(job) {
            self.jobs.edit(id).is_left_in_slurm = true;
            self.emit(Output::Discard(self.jobs[&id].clone().into()));
        }
    }

    pub(super) fn on_discarded(&mut self, id: JobId) {
        if self.jobs.contains_key(&id) {
            self.jobs.edit(id).is_left_in_slurm = false;
        }
    }
}
