//! A task in the three views of the standard.

use std::io;

use intertie_core::{Job, Site};
use intertie_protocol::Part;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;

use super::driver::job_of;
use crate::daemon::{Daemon, Results, open_from};
use crate::tes::document::Task;
use crate::tes::{Head, Record};

/// So much of the end of each stream is in an executor's log.
const TAIL: u64 = 16 << 10;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub(in crate::api) enum View {
    #[default]
    Minimal,
    Basic,
    Full,
}

async fn tail(daemon: &Daemon, results: Option<Results>, part: Part) -> Option<String> {
    let (file, mut bytes) = (std::fs::File::open(daemon.files.result(results?, part)).ok()?, Vec::new());
    let start = file.metadata().ok()?.len().saturating_sub(TAIL);
    open_from(Ok(file), start).await.ok()?.read_to_end(&mut bytes).await.ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}

pub(super) async fn of(daemon: &Daemon, head: Head, view: View) -> io::Result<Task> {
    if view == View::Minimal {
        return Ok(Task { id: Some(head.id), state: Some(head.state), ..Task::default() });
    }
    let Record { head, mut task } = tokio::task::block_in_place(|| daemon.tasks.read(&head.id))?;
    task.state = Some(head.state);
    if view == View::Basic {
        task.log().system_logs = None;
        task.inputs.iter_mut().flatten().for_each(|input| input.content = None);
        return Ok(task);
    }
    for (position, log) in task.log().logs.iter_mut().enumerate() {
        let id = job_of(daemon, &head, position);
        let results = daemon.engine.query(move |site| Some(Results::of(&site.job(id)?)?.0)).await;
        log.stdout = Some(tail(daemon, results, Part::Stdout).await.unwrap_or_default());
        log.stderr = Some(tail(daemon, results, Part::Stderr).await.unwrap_or_default());
    }
    let next = job_of(daemon, &head, task.log().logs.len());
    let why = move |site: &Site| match site.job(next).filter(Job::is_live) {
        Some(job) if job.is_running() => None,
        Some(job) => Some(format!("job {} is waiting: {}", next.short(), site.why_waiting(&job).0)),
        None => Some(
            "the site is moving its files or its image, or waits to do so behind four other tasks of yours"
                .into(),
        ),
    };
    if !head.state.is_over() {
        daemon.engine.query(why).await.into_iter().for_each(|why| task.note(why));
    }
    Ok(task)
}
