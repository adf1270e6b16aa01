//! The standard input of `run`, on its way to the job.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use intertie_api_types::jobs::StdinView;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempPath;

use super::client::{Client, patiently};
use crate::daemon::stdin::FRAME;
use crate::screen::tell;

/// How long a piece waits before it is offered again to a site that takes no more yet.
const PAUSE: Duration = Duration::from_millis(100);

fn open() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

/// Whether standard input is a file or a pipe that may hold something. A terminal is not passed on, since a command in
/// the background would be stopped for reading it.
pub(super) fn is_given() -> bool {
    let Ok(about) = open().and_then(|file| file.metadata()) else { return false };
    let is_null = Path::new("/dev/null")
        .metadata()
        .is_ok_and(|null| about.file_type().is_char_device() && about.rdev() == null.rdev());
    let stdin = io::stdin();
    let mut watched = [PollFd::new(&stdin, PollFlags::IN)];
    let is_spent =
        poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents() == PollFlags::HUP;
    !is_null && !is_spent && !about.is_dir() && !stdin.is_terminal()
}

/// Writes all of it into a hidden file in the folder, for a script that Slurm runs. Gives `None` if it is empty.
pub(super) fn store(folder: &Path) -> Result<Option<TempPath>> {
    let (_reading, done) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if done.recv_timeout(Duration::from_secs(1)) == Err(mpsc::RecvTimeoutError::Timeout) {
            tell("reading standard input to its end, since Slurm takes it as a file; --no-stdin skips it");
        }
    });
    let write = || {
        let mut file = tempfile::Builder::new().prefix(".intertie-stdin-").tempfile_in(folder)?;
        io::copy(&mut open()?, &mut file).map(|bytes| (bytes > 0).then(|| file.into_temp_path()))
    };
    write().with_context(|| format!("cannot store standard input in {}", folder.display()))
}

/// Sends it to the job as it comes, until it ends or the job does. `is_over` says whether the job has.
pub(super) fn forward(client: &Client, id: &str, is_over: &dyn Fn() -> bool) -> Result<()> {
    if is_over() {
        return Ok(());
    }
    let (mut input, mut buffer, mut offset) = (open()?, vec![0; FRAME], 0);
    let is_ready = |input: &File, wait: Duration| {
        let wait = Timespec { tv_sec: 0, tv_nsec: wait.subsec_nanos().into() };
        poll(&mut [PollFd::new(input, PollFlags::IN)], Some(&wait)).is_ok_and(|ready| ready > 0)
    };
    while !is_over() {
        if !is_ready(&input, Duration::from_millis(10)) {
            continue;
        }
        // A pipe gives little at a time, and each piece costs the site a write to its disk.
        let mut length = 0;
        while let count @ 1.. = input.read(&mut buffer[length..]).context("cannot read standard input")? {
            length += count;
            if length == FRAME || !is_ready(&input, Duration::from_millis(1)) {
                break;
            }
        }
        loop {
            let send = || {
                client.upload(
                    &["jobs", id, "stdin"],
                    &[("offset", offset.to_string())],
                    buffer[..length].to_vec().into(),
                )
            };
            match patiently(false, send)? {
                StdinView { is_ended: true, .. } => return Ok(()),
                StdinView { bytes, .. } if bytes > offset => break,
                _ => std::thread::sleep(PAUSE),
            }
        }
        offset += length as u64;
    }
    Ok(())
}
