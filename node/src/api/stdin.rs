//! Takes a job's standard input, piece by piece.

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use intertie_api_types::jobs::StdinView;
use intertie_protocol::{Extra, Size};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncReadExt;

use super::access::Who;
use super::finding::find;
use super::jobs::gone;
use super::openapi::Upload;
use super::{Answer, Failure, Params, State};
use crate::daemon::stdin::FRAME;
use crate::tokens::Right;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Place {
    /// How many bytes came before these.
    offset: u64,
}

/// An empty body ends the input. A job that has not started takes only its first piece or so, so that an endless
/// source does not fill the disk while the job waits.
pub(super) async fn append(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Params(Place { offset }): Params<Place>,
    Upload(body): Upload,
) -> Answer<StdinView> {
    let (id, mut bytes) = (find(&daemon, &caller, Right::Create, &typed)?, Vec::new());
    super::reader(body).take(FRAME as u64 + 1).read_to_end(&mut bytes).await.map_err(Failure::invalid)?;
    let job = daemon.engine.query(move |site| site.job(id)).await.ok_or_else(gone)?;
    if job.request.user != caller.user {
        return Err(Failure::forbidden("only a job's own user may give it input"));
    }
    if !job.task.extras.contains(&Extra::Stdin) {
        return Err(Failure::invalid("the job was submitted without `stdin`"));
    }
    let (limit, before) = (Size(daemon.loaded().config.files.input_limit()), daemon.stdin_extent(id));
    let too_large = |message: String| Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "invalid", message));
    if bytes.len() > FRAME {
        return too_large(format!("a piece of standard input has at most {}", Size(FRAME as u64)));
    }
    let after = if !job.is_live() {
        return Ok(Json(StdinView { bytes: before.bytes, is_ended: true }));
    } else if !job.is_running() && before.bytes >= FRAME as u64 && !bytes.is_empty() {
        before
    } else if offset.saturating_add(bytes.len() as u64) > limit.0 {
        return too_large(format!("the standard input exceeds the site's `input_limit` of {limit}"));
    } else {
        let appended = daemon.append_stdin(id, offset, bytes).await;
        appended
            .map_err(|error| Failure::failed(format!("the standard input could not be stored: {error}")))?
    };
    Ok(Json(StdinView { bytes: after.bytes, is_ended: after.is_ended }))
}
