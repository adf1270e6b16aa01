//! A job's standard output, standard error and output files, wherever they are at the moment.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Path;
use axum::http::header::CONTENT_LENGTH;
use axum::response::{IntoResponse, Response};
use intertie_api_types::jobs::{ATTEMPT_HEADER, COMPLETE_HEADER};
use intertie_core::Job;
use intertie_protocol::Part;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt, Take};
use tokio_util::io::ReaderStream;

use super::finding::find;
use super::jobs::{changed, gone};
use super::openapi::{Bytes, Raw};
use super::{Failure, Params, State};
use crate::daemon::{Daemon, Mirrored, Results, fetch, open_from};
use crate::tokens::Right;

const PAUSE: Duration = Duration::from_millis(500);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Window {
    #[serde(default)]
    pub(super) offset: u64,
    /// Wait a moment if there is nothing new.
    #[serde(default)]
    pub(super) follow: bool,
}

fn stream(bytes: Take<impl AsyncRead + Send + 'static>) -> Response {
    ([(CONTENT_LENGTH, bytes.limit())], Body::from_stream(ReaderStream::with_capacity(bytes, 256 << 10)))
        .into_response()
}

fn nothing() -> Response {
    stream(tokio::io::empty().take(0))
}

pub(super) async fn read(
    daemon: State,
    caller: super::access::Who,
    Path((typed, part)): Path<(String, String)>,
    Params(window): Params<Window>,
) -> Result<Raw<Bytes>, Failure> {
    let part = match part.as_str() {
        "stdout" => Part::Stdout,
        "stderr" => Part::Stderr,
        "outputs" => Part::Outputs,
        _ => return Err(Failure::missing("a job's files are stdout, stderr and outputs")),
    };
    let id = find(&daemon, &caller, Right::Read, &typed)?;
    let mut notices = daemon.dispatcher.notices.subscribe();
    let job = daemon.engine.query(move |site| site.job(id)).await.ok_or_else(gone)?;
    if job.array().is_some() {
        return Err(Failure::invalid("an array has no files of its own; ask for those of its tasks"));
    }
    let body = if !job.is_live() {
        finished(&daemon, &job, part, window.offset).await?
    } else if part == Part::Outputs {
        return Err(Failure::refused("the job has not ended; wait for it with `intertie job wait`", vec![]));
    } else if window.follow {
        let look = async {
            if let Ok(Some(bytes)) = running(&daemon, &job, part, &window).await {
                return bytes;
            }
            tokio::time::sleep(PAUSE).await;
            nothing()
        };
        tokio::select! {
            bytes = look => bytes,
            () = changed(&mut notices, id) => nothing(),
        }
    } else {
        let away = |error| {
            Failure::unanswered(format!(
                "the site that runs the job cannot be reached ({error}); try again later"
            ))
        };
        running(&daemon, &job, part, &window).await.map_err(away)?.unwrap_or_else(nothing)
    };
    let attempt = job.attempt.as_ref().map_or(0, |attempt| attempt.number);
    Ok(Raw::new((
        [(COMPLETE_HEADER, (!job.is_live()).to_string()), (ATTEMPT_HEADER, attempt.to_string())],
        body,
    )))
}

async fn finished(daemon: &Daemon, job: &Job, part: Part, offset: u64) -> Result<Response, Failure> {
    let left = Results::of(job).filter(|(_, outcome)| outcome.files().any(|file| file.0 == part));
    let Some((results, _)) = left else { return Ok(nothing()) };
    open_from(std::fs::File::open(daemon.files.result(results, part)), offset).await.map(stream).map_err(
        |_| {
            let keep = daemon.loaded().config.files.keep_results.0;
            Failure::missing(format!(
                "the job's files are not here: they never arrived, were \
                     deleted, or are older than `keep_results`, {keep}"
            ))
        },
    )
}

async fn running(
    daemon: &Arc<Daemon>,
    job: &Job,
    part: Part,
    window: &Window,
) -> io::Result<Option<Response>> {
    let Some(attempt) = job.current_attempt().filter(|_| job.is_running()) else { return Ok(None) };
    if attempt.site != daemon.net.id() {
        match daemon.mirror(attempt.contract, part, window.offset, window.follow).await? {
            Mirrored::Bytes(bytes) => return Ok(Some(stream(bytes))),
            Mirrored::NothingNew if window.follow => return Ok(Some(nothing())),
            _ => {}
        }
        let bytes = fetch(
            &daemon.net,
            attempt.provider,
            attempt.contract,
            part,
            window.offset,
            intertie_net::Purpose::of(window.follow),
        )
        .await?;
        return Ok(bytes.map(stream));
    }
    let file = daemon.open_output(attempt.contract, part, window.follow.then_some(window.offset)).await;
    Ok(open_from(file, window.offset).await.ok().map(stream))
}
