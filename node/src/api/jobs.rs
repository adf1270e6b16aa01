//! Watching and cancelling jobs.

use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use intertie_api_types::jobs::{JobView, Retrying, Uploaded};
use intertie_api_types::site::Page;
use intertie_core::{Binding, Delivery, Job, JobState, Record, Request, Site, StoreReader, command};
use intertie_protocol::{JobId, Outcome, Size};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::sync::broadcast::Receiver;

use super::access::Who;
use super::finding::{find, is_own};
use super::job_views::{keeping, left_under, view};
use super::openapi::Upload;
use super::{Answer, Failure, Given, Paging, Params, State, page};
use crate::daemon::{Daemon, Notice, RETRY_WITHIN, Results};
use crate::tokens::Right;

const LONGEST_WAIT_S: u64 = 600;
/// So many tasks are looked up in one call to the state machine.
const TASKS_AT_ONE_TIME: u32 = 1000;

pub(super) fn gone() -> Failure {
    Failure::failed("the job is missing from the store")
}

pub(super) async fn look(daemon: &Daemon, id: JobId) -> Answer<JobView> {
    let keeping = keeping(daemon);
    daemon
        .engine
        .query(move |site| site.job(id).map(|job| Json(view(site, &job, &keeping))))
        .await
        .ok_or_else(gone)
}

/// Returns when the job may have changed.
pub(super) async fn changed(notices: &mut Receiver<Notice>, id: JobId) {
    while notices.recv().await.is_ok_and(|notice| !matches!(notice, Notice::Job(job) if job == id)) {}
}

pub(super) async fn upload(daemon: State, caller: Who, Upload(body): Upload) -> Answer<Uploaded> {
    caller.may(Right::Create)?;
    // A job that is refused leaves its inputs for a while, so uploads count and not jobs.
    let (config, files) = (&daemon.loaded().config, &daemon.files);
    let (limit, in_all) = (config.files.input_limit(), config.limits.user_inputs.0.0);
    let left = in_all.saturating_sub(files.kept_for(&caller.user).0);
    let mut body = super::reader(body);
    let stored = files.upload(daemon.net.id(), &mut body, limit.min(left)).await;
    // A client that is cut off while it sends never reads the answer.
    tokio::io::copy(&mut body.take(limit), &mut tokio::io::sink()).await.ok();
    match stored {
        Ok(Some(blob)) => {
            files.note_upload(&caller.user, blob);
            Ok(Json(Uploaded { inputs: blob.hash.to_string(), bytes: blob.size }))
        }
        Ok(None) if left < limit => {
            let message = format!(
                "with these, your inputs here would exceed the site's `user_inputs` of {}; they are deleted 15 minutes after their last job",
                Size(in_all)
            );
            Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "invalid", message))
        }
        Ok(None) => {
            let message = format!("the inputs exceed the site's `input_limit` of {}", Size(limit));
            Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "invalid", message))
        }
        Err(error) if intertie_host::disk::is_full(&error) => {
            let message =
                format!("the inputs could not be stored: {error}; `intertie job delete` removes old results");
            Err(Failure::new(StatusCode::INSUFFICIENT_STORAGE, "disk-full", message))
        }
        Err(error) => Err(Failure::failed(format!("the inputs could not be stored: {error}"))),
    }
}

pub(super) async fn list(
    daemon: State,
    caller: Who,
    Params(paging): Params<Paging>,
) -> Answer<Page<JobView>> {
    caller.may(Right::Read)?;
    let keeping = keeping(&daemon);
    let view = move |site: &Site, record| {
        let (true, Record::Job(stored)) = (is_own(&caller, &record), record) else { return None };
        let job = if stored.is_live() { site.job(stored.id)? } else { stored };
        (!matches!(job.role, intertie_core::Role::SubJob(_))).then(|| view(site, &job, &keeping))
    };
    page(&daemon, Job::KIND, paging, view).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Patience {
    /// Answer once the job is over, or after so long; at most 600 counts.
    wait_s: Option<u64>,
}

/// With `wait_s`, answers when the job is over or that time has passed.
pub(super) async fn show(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Params(patience): Params<Patience>,
) -> Answer<JobView> {
    let id = find(&daemon, &caller, Right::Read, &typed)?;
    let until =
        tokio::time::Instant::now() + Duration::from_secs(patience.wait_s.unwrap_or(0).min(LONGEST_WAIT_S));
    let mut notices = daemon.dispatcher.notices.subscribe();
    loop {
        let job = look(&daemon, id).await?;
        if job.is_over() || tokio::time::Instant::now() >= until {
            return Ok(job);
        }
        tokio::time::timeout_at(until, changed(&mut notices, id)).await.ok();
    }
}

pub(super) async fn cancel(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<JobView> {
    let id = find(&daemon, &caller, Right::Cancel, &typed)?;
    // If Slurm cannot be reached now, each task is cancelled there by itself later.
    if let Some(array) = daemon.store.job(id).filter(|job| job.array().is_some() && job.is_live()) {
        daemon.cancel_array_in_slurm(&array).await.ok();
    }
    daemon.engine.execute(command::Cancel(id)).await;
    look(&daemon, id).await
}

/// The first position of each batch of a job's tasks. A job that is no array has one batch.
fn batches_of(job: &Job) -> impl Iterator<Item = u32> + use<> {
    (0..job.array().map_or(1, |array| array.spec.series.count())).step_by(TASKS_AT_ONE_TIME as usize)
}

/// The results that a job has left, or that those tasks of one batch have left which `is_meant` selects.
async fn left_by(
    daemon: &Daemon,
    job: &Job,
    first: u32,
    is_meant: impl Fn(&Job) -> bool + Send + 'static,
) -> Vec<(Results, Outcome)> {
    let (store, whole) = (daemon.store.clone(), job.clone());
    let look_up = move |site: &Site| {
        // A task that has not run since its array was retried has only the stored record of an earlier round.
        let ids = (first..first + TASKS_AT_ONE_TIME).map_while(|position| whole.task_id(position));
        let tasks = ids.filter_map(|id| store.job(id));
        tasks.chain([whole.clone()]).filter(is_meant).flat_map(|job| left_under(site, &job)).collect()
    };
    daemon.engine.query(look_up).await
}

/// Whether a retry would delete results that the site holds, or have a home-bound script write over its log.
async fn would_lose_files(daemon: &Daemon, job: &Job, only_failed: bool) -> bool {
    let is_home_bound = job.request.binding() != Binding::Portable;
    let is_lost = |(results, outcome): &(Results, Outcome)| {
        is_home_bound && outcome.started.is_some() || daemon.files.kept_since(*results, outcome).is_some()
    };
    let is_retried = move |task: &Job| !(only_failed && matches!(task.state, JobState::Done(_)));
    for first in batches_of(job) {
        if left_by(daemon, job, first, is_retried).await.iter().any(is_lost) {
            return true;
        }
    }
    false
}

/// The job's record stays, and so do the files that were written into its submit folder.
pub(super) async fn delete(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<JobView> {
    let id = find(&daemon, &caller, Right::Cancel, &typed)?;
    let job = daemon.engine.query(move |site| site.job(id)).await.ok_or_else(gone)?;
    if job.is_live() {
        let why = format!("job {} has not ended; `intertie job cancel` ends it", id.short());
        return Err(Failure::refused(why, vec![]));
    }
    for first in batches_of(&job) {
        let (files, left) = (daemon.files.clone(), left_by(&daemon, &job, first, |_| true).await);
        let left = left.into_iter().filter(|(_, outcome)| outcome.files().next().is_some());
        let delete = move || {
            left.map(|(results, _)| files.delete_results(results, false)).sum::<std::io::Result<u64>>()
        };
        let deleted = tokio::task::spawn_blocking(delete).await;
        let bytes = deleted.map_err(std::io::Error::from).flatten();
        let bytes =
            bytes.map_err(|error| Failure::failed(format!("the results could not be deleted: {error}")))?;
        daemon.files.note_deletion(&job.request.user, bytes);
    }
    look(&daemon, id).await
}

/// Only a job's own user can retry it, since it may run with that user's rights.
pub(super) async fn retry(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Given(asked): Given<Retrying>,
) -> Answer<JobView> {
    let id = find(&daemon, &caller, Right::Create, &typed)?;
    let job = daemon.engine.query(move |site| site.job(id)).await.ok_or_else(gone)?;
    let refuse = |why: String| Err(Failure::refused(format!("job {} {why}", id.short()), vec![]));
    let has_inputs =
        |inputs: intertie_protocol::Blob| daemon.files.take_upload(daemon.net.id(), inputs.hash).is_ok();
    if job.request.user != caller.user {
        return refuse("is another user's, and only that user can retry it".into());
    }
    let has_files =
        job.is_live() || job.own_inputs.is_none_or(has_inputs) && daemon.mandates.renew(&job.request);
    if !has_files {
        return refuse(format!(
            "needs files that the site keeps for only {RETRY_WITHIN} after a job has failed, and 15 minutes after one is done; submit it again"
        ));
    }
    let shelf = daemon.shelf_of(&caller.user);
    if !job.is_live() && !job.request.all_trees().all(|tree| shelf.renew(tree.hash).is_some()) {
        return refuse(
            "needs a folder of its inputs, its --with or its --image that has left the site's cache; submit it again".into(),
        );
    }
    if !asked.kept && !job.is_live() && would_lose_files(&daemon, &job, asked.failed).await {
        return refuse(
            "has left files that a retry would replace; fetch what you want of them, and then give `kept`"
                .into(),
        );
    }
    let retried = daemon.engine.execute(command::Retry { job: id, only_failed: asked.failed }).await;
    retried.map_err(|refusal| Failure::refusal(daemon.net.name().to_string(), refusal))?;
    daemon.await_next_end_of(id).await.map_err(Failure::failed)?;
    look(&daemon, id).await
}

async fn set_held(daemon: State, caller: Who, typed: String, is_held: bool) -> Answer<JobView> {
    let id = find(&daemon, &caller, Right::Cancel, &typed)?;
    let changed = daemon.engine.execute(command::SetHeld(id, is_held)).await;
    changed.map_err(|refusal| Failure::refusal(daemon.net.name().to_string(), refusal))?;
    look(&daemon, id).await
}

pub(super) async fn hold(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<JobView> {
    set_held(daemon, caller, typed, true).await
}

pub(super) async fn release(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<JobView> {
    set_held(daemon, caller, typed, false).await
}

/// Only the job's own user is told of paths that lead elsewhere, or an admin's fetch would write where that user chose.
pub(super) async fn deliveries(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
) -> Answer<Vec<Delivery>> {
    let id = find(&daemon, &caller, Right::Read, &typed)?;
    let Request { user, mut deliveries, .. } =
        daemon.engine.query(move |site| site.job(id)).await.ok_or_else(gone)?.request;
    Delivery::keep_names_only(&mut deliveries, |_| user != caller.user);
    Ok(Json(deliveries))
}
