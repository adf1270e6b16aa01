//! Submitting, watching and cancelling jobs.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{ConnectInfo, Path};
use axum::http::StatusCode;
use futures::TryStreamExt;
use intertie_policy::Demand;
use intertie_protocol::{Blob, JobId, Size, Span, Task, Time};
use serde::Deserialize;
use tokio::sync::broadcast::Receiver;

use super::types::{JobView, NewJob, Page, RefusalView, Uploaded};
use super::{Answer, Caller, Failure, Given, Paging, Params, State, complete, page};
use crate::daemon::{Daemon, Files, Notice, now};
use crate::export::{ending_name, exit_code};
use crate::folder::random;
use crate::site::{Job, JobState, Record, Rejection, Request, Site, Submission};

const LONGEST_WAIT_S: u64 = 600;

fn view(site: &Site, job: &Job) -> JobView {
    let (state, ended) = match job.state {
        _ if job.is_running() => ("running", None),
        JobState::Waiting | JobState::Placed => ("waiting", None),
        JobState::Done(at) => ("done", Some(at)),
        JobState::Failed(at) => ("failed", Some(at)),
        JobState::Cancelled(at) => ("cancelled", Some(at)),
        JobState::Lost(at) => ("lost", Some(at)),
    };
    let (reason, planned_start) =
        if job.is_live() { site.why_waiting(job) } else { (job.note.clone(), None) };
    let attempt = job.current_attempt();
    let ending = attempt.and_then(|attempt| attempt.outcome.as_ref()).map(|outcome| outcome.ending);
    let text = |time: Option<Time>| time.map(|time| time.to_string());
    let Request { demand, duration, .. } = job.request;
    JobView {
        id: job.id.to_string(),
        name: job.request.name.clone(),
        user: job.request.user.clone(),
        vo: site.name_of(site.id()),
        state: state.into(),
        reason: Some(reason).filter(|reason| !reason.is_empty()),
        site: attempt.map(|attempt| site.name_of(attempt.site)),
        contract: attempt.map(|attempt| attempt.contract.to_string()),
        attempt: job.attempt.as_ref().map_or(0, |attempt| attempt.number),
        ending: ending.map(|ending| ending_name(ending).into()),
        exit_code: ending.and_then(exit_code),
        submitted: job.submitted.to_string(),
        planned_start: text(planned_start),
        started: text(attempt.and_then(|attempt| attempt.started)),
        ended: text(ended),
        cpus: demand.cpus,
        nodes: demand.nodes,
        memory_bytes: demand.memory,
        gpus: demand.gpus,
        time_s: duration.0 / 1000,
        rerun: job.request.rerun,
        command: job.task.command.clone(),
        outputs: job.task.outputs.clone(),
    }
}

pub(super) fn find(daemon: &Daemon, typed: &str) -> Result<JobId, Failure> {
    complete("job", typed, |digits| daemon.store.complete(Job::KIND, digits)).map(JobId)
}

pub(super) fn gone() -> Failure {
    Failure::failed("the job is missing from the store")
}

async fn look(daemon: &Daemon, id: JobId) -> Answer<JobView> {
    daemon.engine.call(move |site| site.job(id).map(|job| Json(view(site, &job)))).await.ok_or_else(gone)
}

/// Returns when the job may have changed.
pub(super) async fn changed(notices: &mut Receiver<Notice>, id: JobId) {
    while notices.recv().await.is_ok_and(|notice| !matches!(notice, Notice::Job(job) if job == id)) {}
}

pub(super) async fn upload(daemon: State, body: Body) -> Answer<Uploaded> {
    let limit = daemon.config.files.input_limit.0.0;
    let body = tokio_util::io::StreamReader::new(body.into_data_stream().map_err(std::io::Error::other));
    match daemon.files.upload(daemon.net.id(), body, limit).await {
        Ok(Some(blob)) => Ok(Json(Uploaded { inputs: blob.hash.to_string(), bytes: blob.size })),
        Ok(None) => {
            let message = format!("the inputs exceed the site's `input_limit` of {}", Size(limit));
            Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "invalid", message))
        }
        Err(error) => Err(Failure::failed(format!("the inputs could not be stored: {error}"))),
    }
}

fn uploaded(daemon: &Daemon, hash: &str) -> Result<Blob, Failure> {
    let hash = hash.parse().map_err(Failure::invalid)?;
    let size = Files::renew(&daemon.files.inputs(daemon.net.id(), hash));
    Ok(Blob {
        hash,
        size: size.map_err(|_| Failure::missing("those inputs are not here; upload them again"))?,
    })
}

pub(super) async fn submit(
    daemon: State,
    ConnectInfo(caller): ConnectInfo<Caller>,
    Given(job): Given<NewJob>,
) -> Answer<JobView> {
    let inputs = job.inputs.as_deref().map(|hash| uploaded(&daemon, hash)).transpose()?;
    let own = daemon.net.name();
    if let Some(vo) = job.vo.as_ref().filter(|vo| !own.matches(vo.trim().trim_matches('/'))) {
        return Err(Failure::refused(
            format!("this site cannot vouch for {vo:?}; its users belong to the VO {own}"),
            vec![],
        ));
    }
    let user = caller.name();
    let submit = move |site: &mut Site| {
        let unknown = |name: &str| {
            Failure::missing(format!(
                "this site has no agreement with a site named {name:?}; see `intertie peers`"
            ))
        };
        let at =
            job.at.as_deref().map(|name| site.site_named(name).ok_or_else(|| unknown(name))).transpose()?;
        let nodes = job.nodes.unwrap_or(1);
        let demand = Demand {
            cpus: job.cpus.unwrap_or(nodes.into()),
            nodes,
            memory: job.memory_bytes,
            gpus: job.gpus.unwrap_or(0),
        };
        let duration = job.time_s.map_or(site.policy().default_time, Span::seconds);
        let submission = Submission {
            key: job.key.unwrap_or_else(|| hex::encode(random::<16>())),
            request: Request { user, name: job.name, demand, duration, at, rerun: job.rerun, inputs },
            task: Task {
                salt: random(),
                command: job.command,
                env: job.env.into_iter().collect(),
                outputs: job.outputs,
            },
        };
        site.submit(now(), submission).map_err(|rejection| match rejection {
            Rejection::Invalid(cause) => Failure::invalid(cause),
            Rejection::KeyReused(other) => Failure::refused(
                format!("the key belongs to a different job, {}, whose flags, command or inputs (their times too) differ; choose another key", other.short()),
                vec![],
            ),
            Rejection::Refused(refusals) => {
                let views =
                    refusals.into_iter().map(|(id, refusal)| RefusalView::of(site.name_of(id), refusal));
                Failure::refused("no site can take this job", views.collect())
            }
        })
    };
    let id = daemon.engine.call(submit).await?;
    look(&daemon, id).await
}

pub(super) async fn list(daemon: State, Params(paging): Params<Paging>) -> Answer<Page<JobView>> {
    let view = |site: &Site, record| {
        let Record::Job(stored) = record else { return None };
        Some(view(site, &if stored.is_live() { site.job(stored.id)? } else { stored }))
    };
    page(&daemon, Job::KIND, paging, view).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Patience {
    wait_s: Option<u64>,
}

/// With `wait_s`, answers when the job is over or that time has passed.
pub(super) async fn show(
    daemon: State,
    Path(typed): Path<String>,
    Params(patience): Params<Patience>,
) -> Answer<JobView> {
    let id = find(&daemon, &typed)?;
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

pub(super) async fn cancel(daemon: State, Path(typed): Path<String>) -> Answer<JobView> {
    let id = find(&daemon, &typed)?;
    daemon.engine.call(move |site| site.cancel(now(), id)).await;
    look(&daemon, id).await
}
