//! Watching and cancelling jobs.

use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use intertie_api_types::jobs::{Bound, JobView, NUMBER_DIGITS, Uploaded};
use intertie_api_types::reservations::PortionView;
use intertie_api_types::site::Page;
use intertie_api_types::states::{BookingStatus, JobStatus};
use intertie_core::{Binding, Delivery, Job, JobState, Record, Request, Site, SubJob, command};
use intertie_host::clock::now;
use intertie_protocol::{Ending, Hash, JobId, Outcome, Size, Span, Time};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::sync::broadcast::Receiver;

use super::access::{Caller, Who};
use super::openapi::Upload;
use super::{Answer, Failure, Paging, Params, State, complete, page};
use crate::daemon::{Daemon, Files, Notice};
use crate::export::exit_code;
use crate::tokens::Right;

const LONGEST_WAIT_S: u64 = 600;
/// Slurm's own id is looked for among so many of the newest jobs.
const MOST_SEARCHED: usize = 50_000;

pub(super) fn portions(site: &Site, job: &Job) -> Vec<PortionView> {
    let view = |part: &SubJob| PortionView {
        id: part.job.to_string(),
        site: site.name_of(part.site),
        pool: part.pool.clone(),
        size: part.shape.into(),
        state: BookingStatus::of_part(
            JobStatus::of(part.state, part.started.is_some()),
            job.request.reserve().is_some(),
        ),
        start: part.start.to_string(),
        end: part.end.to_string(),
        started: part.started.map(|time| time.to_string()),
        exit_code: part.ending.and_then(exit_code),
        contract: part.contract.to_string(),
    };
    job.parts().map(view).collect()
}

/// A job's own last words say more of why it failed than the site's notes on its files.
fn cause_first(ending: Ending, job: &Job) -> String {
    let status = match ending {
        // The site's own words explain the statuses that a shell gives to a command which cannot be run.
        Ending::Exited(126 | 127) if !job.note.is_empty() => String::new(),
        Ending::Exited(status @ 1..) if job.last_words.is_empty() => {
            format!("it exited with status {status}")
        }
        _ => String::new(),
    };
    let parts = match ending {
        Ending::Exited(_) => [&job.last_words, &status, &job.note],
        _ => [&job.note, &job.last_words, &status],
    };
    parts.into_iter().filter(|part| !part.is_empty()).cloned().collect::<Vec<_>>().join("; ")
}

/// The contracts under which a job that is over has left results, each with its outcome.
fn left_under(site: &Site, job: &Job) -> Vec<(Hash, Outcome)> {
    let parts = job.parts().filter_map(|part| site.job(part.job)?.attempt);
    let attempts = job.current_attempt().cloned().into_iter().chain(parts).filter(|_| !job.is_live());
    attempts.filter_map(|attempt| Some((attempt.contract, attempt.outcome?))).collect()
}

/// Where the site keeps results, and for how long.
type Keeping = (Files, Span);

fn keeping(daemon: &Daemon) -> Keeping {
    (daemon.files.clone(), daemon.loaded().config.files.keep_results.0)
}

fn view(site: &Site, job: &Job, (files, keep): &Keeping) -> JobView {
    let kept = left_under(site, job).into_iter().filter_map(|(id, outcome)| files.kept_since(id, &outcome));
    let (state, ended) = (JobStatus::of(job.state, job.is_running()), job.state.ended());
    let (mut reason, planned_start) =
        if job.is_live() { site.why_waiting(job) } else { (job.note.clone(), None) };
    if job.state == JobState::Waiting && !reason.contains(&job.note) {
        reason += &format!("; its last attempt: {}", job.note);
    }
    let attempt = job.current_attempt();
    let ending = attempt.and_then(|attempt| attempt.outcome.as_ref()).map(|outcome| outcome.ending);
    let note = Some(job.note.clone()).filter(|note| !job.is_live() && !note.is_empty());
    if let (Some(ending), JobState::Failed(_)) = (ending, job.state) {
        reason = cause_first(ending, job);
    }
    let started = attempt.and_then(|attempt| attempt.started);
    let text = |time: Option<Time>| time.map(|time| time.to_string());
    let Request { demand, duration, .. } = job.request;
    let each = demand.spread.each * demand.nodes.into();
    JobView {
        id: job.id.to_string(),
        number: if job.request.binding() == Binding::Slurm { job.batch_id } else { job.request.number },
        slurm_id: job.request.slurm_id().map(|id| id.to_string()),
        name: job.request.name.clone(),
        user: job.request.user.clone(),
        vo: site.charter(job.request.vo).map(|charter| charter.name.to_string()).unwrap_or_default(),
        vo_id: job.request.vo.to_string(),
        group: job.request.group.clone(),
        state,
        reason: Some(reason).filter(|reason| !reason.is_empty()),
        note,
        held: job.is_held && job.is_live() && !job.is_running(),
        bound: match job.request.binding() {
            Binding::Portable => Bound::Portable,
            Binding::Home => Bound::Home,
            Binding::Slurm => Bound::Slurm,
        },
        delivered: job.request.personal.as_ref().is_some_and(|personal| personal.is_delivered),
        site: attempt.map(|attempt| site.name_of(attempt.site)),
        via: attempt
            .filter(|attempt| attempt.provider != attempt.site)
            .map(|attempt| site.name_of(attempt.provider)),
        contract: attempt.map(|attempt| attempt.contract.to_string()),
        attempt: job.attempt.as_ref().map_or(0, |attempt| attempt.number),
        ending: ending.map(|ending| ending.name().into()),
        exit_code: ending.and_then(exit_code),
        submitted: job.submitted.to_string(),
        planned_start: text(planned_start),
        started: text(started),
        ended: text(ended),
        results_expire: text(kept.min().map(|since| since + *keep)),
        elapsed_s: started.map(|started| ended.unwrap_or(now()).0.saturating_sub(started.0) / 1000),
        cpus: demand.cpus,
        nodes: demand.nodes,
        memory_bytes: demand.memory.max(Some(each.memory).filter(|bytes| (1..u64::MAX).contains(bytes))),
        gpus: demand.gpus.max(each.gpus),
        disk_bytes: job.request.disk,
        time_s: duration.0 / 1000,
        rerun: job.request.rerun,
        command: job.task.command.clone(),
        outputs: job.task.outputs.clone(),
        has_deliveries: !job.request.deliveries.is_empty(),
        reservation: job.request.within().map(|id| id.to_string()),
        parts: portions(site, job),
    }
}

pub(super) fn is_own(caller: &Caller, record: &Record) -> bool {
    matches!(record, Record::Job(job) if caller.owns(&job.request.user))
}

/// Finds a job by the beginning of its id, by Slurm's own id for it, or as `ARRAY_INDEX`. Another user's job is as good
/// as missing.
pub(super) fn find(daemon: &Daemon, caller: &Caller, right: Right, typed: &str) -> Result<JobId, Failure> {
    caller.may(right)?;
    if let Some((Ok(array), Ok(index))) =
        typed.split_once('_').map(|(array, index)| (array.parse(), index.parse()))
    {
        let task = super::arrays::tasks(daemon, caller, array, Some(index)).pop();
        return task
            .ok_or_else(|| Failure::missing(format!("you have no array {array} here with a task {index}")));
    }
    let slurms = typed.trim().parse().ok().filter(|_| typed.len() < NUMBER_DIGITS);
    if let Some(id) = slurms {
        // The last task of an array has the array's own id, and until that task starts the id stands for the first.
        let numbered = newest_in_slurm(daemon, caller, |job| job.batch_id == Some(id)).map(|job| job.id);
        if let Some(job) =
            numbered.or_else(|| super::arrays::tasks(daemon, caller, id, None).first().copied())
        {
            return Ok(job);
        }
    }
    complete("job", typed, |digits| daemon.store.complete(Job::KIND, digits, |record| is_own(caller, record)))
        .map(JobId)
}

/// The newest of the caller's scripts that passes the test. Slurm gives an id again after it has run out of them.
pub(super) fn newest_in_slurm(daemon: &Daemon, caller: &Caller, test: impl Fn(&Job) -> bool) -> Option<Job> {
    let has_slurm = daemon.loaded().config.backend.kind().takes_scripts;
    let mut recent = daemon.store.page_back(Job::KIND, &[]).take(if has_slurm { MOST_SEARCHED } else { 0 });
    recent.find_map(|(_, record)| match record {
        Record::Job(job) if caller.owns(&job.request.user) && test(&job) => Some(job),
        _ => None,
    })
}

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
    daemon.engine.execute(command::Cancel(id)).await;
    look(&daemon, id).await
}

/// The job's record stays, and so do the files that were written into its submit folder.
pub(super) async fn delete(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<JobView> {
    let id = find(&daemon, &caller, Right::Cancel, &typed)?;
    let look_up = move |site: &Site| site.job(id).map(|job| (left_under(site, &job), job));
    let (left, job) = daemon.engine.query(look_up).await.ok_or_else(gone)?;
    if job.is_live() {
        let why = format!("job {} has not ended; `intertie job cancel` ends it", id.short());
        return Err(Failure::refused(why, vec![]));
    }
    for (contract, _) in left {
        let files = daemon.files.clone();
        let deleted = tokio::task::spawn_blocking(move || files.delete_results(contract, false)).await;
        let bytes = deleted.map_err(std::io::Error::from).flatten();
        let bytes =
            bytes.map_err(|error| Failure::failed(format!("the results could not be deleted: {error}")))?;
        daemon.files.note_deletion(&job.request.user, bytes);
    }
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
