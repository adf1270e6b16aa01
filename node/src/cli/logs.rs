//! What a job has printed: the site has it, or for a home-bound job the user's own log files do.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use intertie_api_types::jobs::{Bound, JobView, SubmitFolderView};
use serde_json::json;

use super::client::{Client, patiently};
use super::follow::{copy_further_parts, copy_output};
use crate::screen::{Relay, Screen, short};

/// `--json` holds the whole text in memory.
const LARGEST_JSON_LOG: usize = 16 << 20;
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Copies `stdout` or `stderr`; with `follow`, until the job has ended.
pub(super) fn copy_log(
    client: &Client,
    job: &JobView,
    part: &str,
    follow: bool,
    to: &mut impl Write,
) -> Result<()> {
    if job.bound == Bound::Portable {
        return copy_output(client, &job.id, part, follow, to);
    }
    // The file's name may hold Slurm's id, and until the job starts the file is an earlier job's.
    let look = || patiently(false, || client.get::<JobView>(&["jobs", &job.id], &[]));
    let mut job = job.clone();
    while follow && job.started.is_none() && !job.is_over() {
        std::thread::sleep(LOOK_EVERY);
        job = look()?;
    }
    let folder: SubmitFolderView = patiently(false, || client.get(&["jobs", &job.id, "folder"], &[]))?;
    let Some(path) =
        folder.logs[usize::from(part == "stderr")].as_ref().map(|path| Path::new(path.as_os_str()))
    else {
        if !folder.is_yours && job.bound == Bound::Slurm {
            bail!("job {} prints into its user's own files, which the site does not read", short(&job.id));
        }
        return copy_output(client, &job.id, part, follow, to);
    };
    if client.url().is_some() {
        bail!(
            "job {} prints to {} at its site, which a command on another machine cannot read",
            short(&job.id),
            path.display()
        );
    }
    let mut offset = 0;
    while job.started.is_some() {
        let copied = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && (follow || !job.is_over()) => Ok(()),
            opened => opened.and_then(|file| copy_rest(file, &mut offset, to)),
        };
        copied.with_context(|| format!("cannot pass on {}", path.display()))?;
        if !follow || job.is_over() {
            break;
        }
        std::thread::sleep(LOOK_EVERY);
        job = look()?;
    }
    Ok(())
}

/// A file that has become shorter was begun anew.
fn copy_rest(mut file: File, offset: &mut u64, to: &mut impl Write) -> io::Result<()> {
    let about = file.metadata()?;
    if about.is_file() {
        *offset = file.seek(SeekFrom::Start(if about.len() < *offset { 0 } else { *offset }))?;
        *offset += io::copy(&mut file, to)?;
    }
    to.flush()
}

pub(super) fn show(client: &Client, job: &JobView, follow: bool, screen: Screen) -> Result<()> {
    if screen.json {
        let text = |part| -> Result<String> {
            let mut buffer = std::io::Cursor::new(vec![0; LARGEST_JSON_LOG].into_boxed_slice());
            let mut further = job.parts.iter().skip(1);
            let copied = copy_log(client, job, part, follow, &mut buffer).and_then(|()| {
                further.try_for_each(|one| copy_output(client, &one.id, part, follow, &mut buffer))
            });
            if copied.is_err() && buffer.position() == LARGEST_JSON_LOG as u64 {
                bail!("the job's {part} is larger than 16M; read it without --json");
            }
            copied.map(|()| String::from_utf8_lossy(&buffer.get_ref()[..buffer.position() as usize]).into())
        };
        return screen
            .show(&json!({ "id": job.id, "stdout": text("stdout")?, "stderr": text("stderr")? }), |_| {
                String::new()
            });
    }
    let stderr = || copy_log(client, job, "stderr", follow, &mut Relay::new(std::io::stderr()));
    std::thread::scope(|scope| {
        let alongside = follow.then(|| scope.spawn(stderr));
        copy_log(client, job, "stdout", follow, &mut Relay::new(std::io::stdout()))?;
        alongside.map_or_else(stderr, |copier| copier.join().expect("copying does not panic"))
    })?;
    let job = if follow { &client.get(&["jobs", &job.id], &[])? } else { job };
    copy_further_parts(client, job, &mut Relay::new(std::io::stdout()))
}
