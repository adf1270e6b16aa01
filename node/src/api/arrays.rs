//! Finds the tasks of an array by the array's number. That is the number of its first task, and the others count up.
//! An array that Slurm has as it is can also be named by Slurm's id for it.

use axum::Json;
use axum::extract::Path;
use intertie_protocol::JobId;

use super::access::{Caller, Who};
use super::job_types::NUMBER_DIGITS;
use super::jobs::newest_in_slurm;
use super::{Answer, Failure, State};
use crate::daemon::Daemon;
use crate::site::{Archive, Job, Record, SlurmId};
use crate::tokens::Right;

fn variable(job: &Job, name: &str) -> Option<u32> {
    job.task.env.iter().find(|(known, _)| known == name)?.1.parse().ok()
}

/// The caller's tasks of that array, in order. With an `index`, only that task.
pub(super) fn tasks(daemon: &Daemon, caller: &Caller, array: u32, index: Option<u32>) -> Vec<JobId> {
    let is_slurms = |job: &Job| job.request.slurm_id().and_then(SlurmId::array) == Some(array);
    let slurms =
        (array.to_string().len() < NUMBER_DIGITS).then(|| newest_in_slurm(daemon, caller, is_slurms));
    let array = slurms.flatten().and_then(|job| variable(&job, "SLURM_ARRAY_JOB_ID")).unwrap_or(array);
    let task = |number: u32| {
        let is_task = |record: &Record| {
            matches!(record, Record::Job(job) if caller.owns(&job.request.user)
                && job.request.number == Some(number)
                && variable(job, "SLURM_ARRAY_JOB_ID") == Some(array))
        };
        daemon.store.complete(Job::KIND, &number.to_string(), is_task).pop().map(JobId)
    };
    let mut all = (array..u32::MAX).map_while(task);
    let has_index =
        |id: &JobId| daemon.store.job(*id).is_some_and(|job| variable(&job, "SLURM_ARRAY_TASK_ID") == index);
    if index.is_some() { all.find(has_index).into_iter().collect() } else { all.collect() }
}

pub(super) async fn show(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<Vec<String>> {
    caller.may(Right::Read)?;
    let number = typed.parse().map_err(|_| Failure::invalid("an array's number is decimal digits"))?;
    let find = move || tasks(&daemon, &caller, number, None).iter().map(ToString::to_string).collect();
    tokio::task::spawn_blocking(find).await.map(Json).map_err(Failure::failed)
}
