//! Staying with a job while it runs.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use intertie_api_types::jobs::{ATTEMPT_HEADER, COMPLETE_HEADER, JobView};
use intertie_api_types::states::JobStatus;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::client::{Client, patiently};
use super::logs::copy_log;
use super::stdin;
use crate::screen::{Relay, Screen, short, tell, when};

/// Copies what the job has written to `part`; with `follow`, until it has ended.
pub(super) fn copy_output(
    client: &Client,
    id: &str,
    part: &str,
    follow: bool,
    to: &mut impl Write,
) -> Result<()> {
    let (mut offset, mut attempt) = (0, String::new());
    let mut buffer = vec![0; 64 << 10];
    let mut pass = || -> Result<bool> {
        let query = [("offset", offset.to_string()), ("follow", follow.to_string())];
        let mut response = client.open(&["jobs", id, "files", part], &query)?;
        let header = |name| {
            response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().to_owned()
        };
        let (complete, current) = (header(COMPLETE_HEADER) == "true", header(ATTEMPT_HEADER));
        if std::mem::replace(&mut attempt, current) != attempt && offset > 0 {
            tell(&format!("the job was lost or evicted, and runs again; its {part} starts over"));
            offset = 0;
            return Ok(false);
        }
        while let count @ 1.. = response.read(&mut buffer).map_err(|error| client.unreachable(&error))? {
            let written = to.write_all(&buffer[..count]).and_then(|()| to.flush());
            written.with_context(|| {
                format!("cannot pass on the {part} of job {}; `intertie job logs` has it", short(id))
            })?;
            offset += count as u64;
        }
        Ok(complete)
    };
    if follow {
        while !patiently(false, &mut pass)? {}
        return Ok(());
    }
    pass().map(drop)
}

/// What the parts of a split job after the first have written, in their order.
pub(super) fn copy_further_parts(client: &Client, job: &JobView, stdout: &mut impl Write) -> Result<()> {
    job.parts.iter().skip(1).try_for_each(|part| {
        copy_output(client, &part.id, "stdout", false, stdout)?;
        copy_output(client, &part.id, "stderr", false, &mut Relay::new(io::stderr()))
    })
}

/// Waits until the job is over, and says why whenever it waits for a new reason.
pub(super) fn await_end(client: &Client, mut job: JobView) -> Result<JobView> {
    let (mut said, bar) = (None, job.tasks.map(|tasks| super::progress::of_tasks(tasks.total())));
    while !job.is_over() {
        if let Some((bar, tasks)) = bar.as_ref().zip(job.tasks) {
            bar.set_position((tasks.total() - tasks.waiting - tasks.running).into());
            bar.set_message(tasks.words());
        }
        let patience = match job.state {
            _ if bar.is_some() => "1",
            JobStatus::Waiting => "2",
            _ => "30",
        };
        job = patiently(true, || client.get(&["jobs", &job.id], &[("wait_s", patience.to_owned())]))?;
        // Once an array is under way, its reason is that of its next task, and changes all the time.
        let is_news = !job.is_over() && job.reason != said && (bar.is_none() || job.started.is_none());
        if let Some(reason) = job.reason.as_ref().filter(|_| is_news) {
            let planned =
                job.planned_start.as_deref().map(|start| format!("; planned to start by {}", when(start)));
            tell(&format!(
                "job {} is {}: {reason}{}",
                short(&job.id),
                job.state,
                planned.unwrap_or_default()
            ));
            said = job.reason.clone();
        }
    }
    Ok(job)
}

/// Submits a job and shows its output until it is over. One Ctrl-C cancels it; a second leaves without waiting.
pub(super) fn attend(
    client: &Client,
    screen: Screen,
    forwards_stdin: bool,
    submit: impl FnOnce() -> Result<JobView>,
) -> Result<JobView> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, 130, interrupted.clone())?;
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let stop_listening = signals.handle();
    let job = submit()?;
    let (id, view, is_over) = (&job.id.clone(), &job.clone(), AtomicBool::new(false));
    let cancel = || patiently(false, || client.post::<JobView>(&["jobs", id, "cancel"], &()));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            if signals.forever().next().is_some() {
                tell(&format!("cancelling job {}; press Ctrl-C again to leave without waiting", short(id)));
                cancel().ok();
            }
        });
        let stdout = scope.spawn(|| {
            let copied = match screen.json {
                true => copy_log(client, view, "stdout", true, &mut Relay::new(io::stderr())),
                false => copy_log(client, view, "stdout", true, &mut Relay::new(io::stdout())),
            };
            // As a command that ran here would be ended by SIGPIPE.
            if copied.as_ref().is_err_and(crate::screen::reader_has_left)
                && !interrupted.load(Ordering::Relaxed)
            {
                cancel().ok();
            }
            copied
        });
        let stderr = scope.spawn(|| copy_log(client, view, "stderr", true, &mut Relay::new(io::stderr())));
        let stdin = scope.spawn(|| {
            let has_ended = || !forwards_stdin || is_over.load(Ordering::Relaxed);
            // The job must not take a part of its input for all of it.
            stdin::forward(client, id, &has_ended).inspect_err(|_| drop(cancel()))
        });
        let job = await_end(client, job);
        is_over.store(true, Ordering::Relaxed);
        let copied = [stdout, stderr, stdin].map(|copier| copier.join().expect("copying does not panic"));
        stop_listening.close();
        if job.is_err() {
            tell(&format!("job {0} may go on; `intertie job logs {0} --follow` follows it", short(id)));
        }
        copied.into_iter().collect::<Result<()>>().and(job)
    })
}
