//! Finds the tasks of an array by the array's number. That is the number of its first task, and the others count up.
//! An array that Slurm has as it is can also be named by Slurm's id for it.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::jobs::{MOST_IN_BATCH, NUMBER_DIGITS};
use intertie_core::{Job, Record, SlurmId, StoreReader, command};
use intertie_host::clock::now;
use intertie_protocol::JobId;

use super::access::{Caller, Who};
use super::jobs::newest_in_slurm;
use super::{Answer, Failure, State};
use crate::daemon::Daemon;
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

pub(super) async fn cancel(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<Vec<String>> {
    caller.may(Right::Cancel)?;
    let number = typed.parse().map_err(|_| Failure::invalid("an array's number is decimal digits"))?;
    let own = daemon.clone();
    let ids = tokio::task::spawn_blocking(move || tasks(&own, &caller, number, None));
    let ids = ids.await.map_err(Failure::failed)?;
    // If Slurm cannot be reached now, each task is cancelled there by itself later.
    if let Some(task) = ids.last().and_then(|id| daemon.store.job(*id)) {
        daemon.cancel_array_in_slurm(&task).await.ok();
    }
    // The last go first, so that no waiting task takes the place of one that has just been cancelled.
    for batch in ids.rchunks(MOST_IN_BATCH).map(<[JobId]>::to_vec) {
        daemon
            .engine
            .call(move |site| batch.into_iter().rev().for_each(|id| site.execute(now(), command::Cancel(id))))
            .await;
    }
    Ok(Json(ids.iter().map(ToString::to_string).collect()))
}
