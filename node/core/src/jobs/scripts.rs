//! Scripts that Slurm has as they are.
//!
//! The user's own command puts each script into Slurm's queue, on hold, before it tells the site. A contract lets the job be
//! released there, and a job that ends without having run must be taken out again.

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Ending, JobId};

use super::Jobs;
use crate::context::Context;
use crate::contracts::OpenContracts;
use crate::ids::ContractId;
use crate::interface::Output;
use crate::records::{After, Job, JobState, SlurmId};

/// Whether Slurm itself has told of the job's end.
fn has_ended_in_slurm(job: &Job) -> bool {
    let outcome = job.attempt.as_ref().and_then(|attempt| attempt.outcome.as_ref());
    outcome.is_some_and(|outcome| !matches!(outcome.ending, Ending::NotStarted | Ending::Lost))
}

impl Jobs {
    /// The jobs that are not over and whose scripts Slurm has, in the order of Slurm's ids.
    pub(crate) fn scripts(&self) -> impl Iterator<Item = &Job> {
        self.batch.scripts().iter().filter_map(|(_, id)| self.get(*id))
    }

    /// A script that the job depends on, and that has no contract yet.
    pub(super) fn unplaced_parent(&self, job: &Job) -> Option<JobId> {
        let After { scripts, is_any } = &job.request.personal.as_ref()?.after;
        let unplaced = |parent: &SlurmId| {
            let last = SlurmId { index: parent.index.or(Some(u32::MAX)), ..*parent };
            let tasks = self.batch.scripts().range((*parent, JobId([0; 32]))..=(last, JobId([u8::MAX; 32])));
            // Only an earlier job can be meant, so no two jobs ever wait for each other.
            let waits = |id: &JobId| {
                self.get(*id).is_some_and(|one| one.state == JobState::Waiting && one.order < job.order)
            };
            tasks.rev().map(|(_, id)| *id).find(waits)
        };
        let first = scripts.iter().find_map(unplaced)?;
        (!is_any || scripts.iter().all(|parent| unplaced(parent).is_some())).then_some(first)
    }

    /// Records the job id that Slurm has given to this contract's script. A task of an array gets its own id when it starts.
    pub(crate) fn on_numbered(&mut self, contracts: &OpenContracts, contract: ContractId, number: u32) {
        let Some(job) = contracts.get(contract).map(|entry| entry.contract.proposal.job) else { return };
        for id in [job].into_iter().chain(self.get(job).and_then(Job::part_of)) {
            if self.get(id).is_some_and(|job| job.batch_id != Some(number)) {
                self.all.edit(id).batch_id = Some(number);
            }
        }
    }

    /// Takes the script of a job that has just ended out of Slurm's queue. A sub-job leaves that to its co-allocation, which
    /// may be booked anew.
    pub(super) fn discard_script(&mut self, cx: &mut Context, id: JobId) {
        let job = &self.all[&id];
        let Some(script) = job.request.slurm_id().filter(|_| job.array().is_none()) else { return };
        self.batch.forget_script(script, id);
        if job.part_of().is_none()
            && !has_ended_in_slurm(job)
            && !(job.cancelled && is_planted(Bug::ScriptLeft))
        {
            let job = self.all.edit(id);
            job.is_left_in_slurm = true;
            cx.emit(Output::Discard(job.clone().into()));
        }
    }

    pub(crate) fn on_discarded(&mut self, id: JobId) {
        if self.get(id).is_some() {
            self.all.edit(id).is_left_in_slurm = false;
        }
    }
}
