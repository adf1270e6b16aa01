//! Arrays: what a caller asks of one, finding one by its number, and listing its tasks.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::jobs::{JobView, MOST_LINE_BYTES, NUMBER_DIGITS, NewArray, NewJob};
use intertie_api_types::site::Page;
use intertie_core::{ArraySpec, Job, JobState, Site};
use intertie_protocol::Hash;
use intertie_slurm_syntax::array;
use intertie_slurm_syntax::series::{Series, Streams};
use schemars::JsonSchema;
use serde::Deserialize;

use super::access::{Caller, Who};
use super::finding::{array_numbered, find};
use super::job_views::{keeping, view};
use super::jobs::{gone, look};
use super::paging::no_cursor;
use super::{Answer, Failure, PAGE, Params, State};
use crate::daemon::Daemon;
use crate::tokens::Right;

/// The most tasks that are looked at for one page.
const MOST_SCANNED: u32 = 2000;

/// Gives the job a number that suits its array. One that comes with none gets it from its key.
pub(super) fn spec_of(caller: &Caller, job: &NewJob, asked: &NewArray) -> Result<ArraySpec, Failure> {
    let (indices, at_once) = array::read(&asked.indices).map_err(Failure::invalid)?;
    let [a, b, c, d, ..] = Hash::of(job.key.as_deref().unwrap_or_default().as_bytes()).0;
    let drawn =
        || array::first_number(100_000_000 + u32::from_be_bytes([a, b, c, d]) % 900_000_000, indices.count());
    let NewArray { stdout: output, stderr: error, append, chdir, job_name, job_user, .. } = asked.clone();
    Ok(ArraySpec {
        series: Series {
            name: job_name.or(job.name.clone()).unwrap_or("command".into()),
            user: job_user.unwrap_or(caller.user.clone()),
            first: job.number.unwrap_or_else(drawn),
            indices: Some(indices),
        },
        at_once: asked.at_once.or(at_once),
        streams: (output.is_some() || error.is_some()).then_some(Streams {
            input: None,
            output,
            error,
            append,
        }),
        chdir,
        has_lines: asked.lines.is_some(),
    })
}

pub(super) fn lines_of(daemon: &Daemon, asked: &NewArray) -> Result<Vec<String>, Failure> {
    let Some(hash) = &asked.lines else { return Ok(vec![]) };
    let (me, hash) = (daemon.net.id(), hash.parse().map_err(Failure::invalid)?);
    match daemon.files.take_upload(me, hash) {
        Err(_) => Err(Failure::missing("those lines are not here; upload them again")),
        Ok(bytes) if bytes > MOST_LINE_BYTES => Err(Failure::invalid("an array's lines may have 16M")),
        Ok(_) => {
            let text = std::fs::read_to_string(daemon.files.inputs(me, hash));
            let text =
                text.map_err(|error| Failure::invalid(format!("the lines cannot be read: {error}")))?;
            Ok(text.lines().take(array::MOST_TASKS as usize + 1).map(String::from).collect())
        }
    }
}

pub(super) async fn show(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<Option<JobView>> {
    caller.may(Right::Read)?;
    let number = typed.parse().ok().filter(|_| typed.len() <= NUMBER_DIGITS);
    let number = number.ok_or_else(|| Failure::invalid("an array's number has up to nine decimal digits"))?;
    let Some(array) = array_numbered(&daemon, &caller, number) else { return Ok(Json(None)) };
    look(&daemon, array.id).await.map(|Json(view)| Json(Some(view)))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Which {
    /// The `next` of the page before.
    pub(super) after: String,
    /// Leaves out the tasks that are done.
    pub(super) undone: bool,
}

pub(super) async fn tasks(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Params(which): Params<Which>,
) -> Answer<Page<JobView>> {
    let (id, keeping) = (find(&daemon, &caller, Right::Read, &typed)?, keeping(&daemon));
    let first: u32 = if which.after.is_empty() { 0 } else { which.after.parse().map_err(|_| no_cursor())? };
    let list = move |site: &Site| {
        let array = site.job(id).ok_or_else(gone)?;
        let not_one = || Failure::invalid(format!("job {} is no array, so it has no tasks", id.short()));
        let count = array.array().ok_or_else(not_one)?.spec.series.count();
        let (mut positions, mut items) =
            (first.min(count)..count.min(first.saturating_add(MOST_SCANNED)), Vec::new());
        while items.len() < PAGE
            && let Some(position) = positions.next()
        {
            let is_wanted = |task: &Job| !which.undone || !matches!(task.state, JobState::Done(_));
            items.extend(
                site.task(&array, position).filter(is_wanted).map(|task| view(site, &task, &keeping)),
            );
        }
        Ok(Json(Page {
            items,
            next: (positions.start < count).then(|| positions.start.to_string()),
            partial: false,
        }))
    };
    daemon.engine.query(list).await
}
