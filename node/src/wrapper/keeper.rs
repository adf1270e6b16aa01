//! The keeper: the parent of the command, and the only part of Intertie that touches the job's files.
//!
//! It has the job's rights and no more. It stays outside the job's cgroups, so it outlives a job
//! that exhausts them, and it ends the job if the wrapper dies.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use intertie_protocol::{Ending, Outcome};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, set_child_subreaper, wait};

use super::capture::Pipes;
use super::channel::{Channel, Instruction, Report};
use super::{Order, inputs, now, outputs, process, tree};

pub(super) const TOO_LATE: &str = "its latest start time had passed";

/// The exit codes that a shell gives.
pub(super) const CANNOT_RUN: Ending = Ending::Exited(126);
const NOT_FOUND: Ending = Ending::Exited(127);

/// Tells a failure to join a cgroup, which is the site's fault, from any error of `exec`.
const CGROUP_REFUSED: Errno = Errno::CANCELED;

pub(super) struct Keeper<'a> {
    pub(super) order: &'a Order,
    pub(super) channel: Channel<Report, Instruction>,
    pub(super) pipes: Pipes,
    pub(super) inputs: Option<File>,
    /// Writing to these joins the job's cgroups.
    pub(super) cgroups: Vec<File>,
    /// The working folder as the job sees it.
    pub(super) work: PathBuf,
    pub(super) environment: Vec<(OsString, OsString)>,
}

/// What has to be in place before the command may start.
struct Prepared {
    work: File,
    /// Becomes readable when a child ends.
    child_ended: UnixStream,
}

impl Keeper<'_> {
    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        let pipes = [&self.pipes.stdout, &self.pipes.stderr, &self.pipes.outputs].map(AsFd::as_fd);
        let files = self.inputs.iter().chain(&self.cgroups).map(AsFd::as_fd);
        files.chain(pipes).chain([self.channel.as_fd()]).map(|descriptor| descriptor.as_raw_fd()).collect()
    }

    pub(super) fn run(mut self, confined: Result<()>) {
        let prepared =
            match confined.context("the site could not build a sandbox").and_then(|()| self.prepare()) {
                Ok(prepared) => prepared,
                Err(error) => return self.fail(Ending::NotStarted, &error),
            };
        if let Some(Err(error)) = self.inputs.take().map(|archive| inputs::unpack(archive, &self.work)) {
            return self.fail(CANNOT_RUN, &error.context("cannot unpack the inputs"));
        }
        self.channel.send(&Report::Ready);
        if !matches!(self.channel.receive(), Ok(Instruction::Start)) {
            return;
        }
        let ending = match self.start() {
            Ok(Ok(command)) => self.attend(command, &prepared.child_ended),
            Ok(Err(ending)) => Ok(ending),
            Err(error) => return self.fail(Ending::NotStarted, &error),
        };
        if let (true, Ok(ending)) = (tree::end_descendants(), ending) {
            let (cpu_time, largest_process) = process::children_usage();
            self.channel.send(&Report::Ended { ending, cpu_time, largest_process });
            let _ = self.pack(&prepared.work);
        }
    }

    fn prepare(&self) -> Result<Prepared> {
        set_child_subreaper(Some(getpid()))?;
        let (child_ended, on_signal) = UnixStream::pair()?;
        child_ended.set_nonblocking(true)?;
        signal_hook::low_level::pipe::register(libc::SIGCHLD, on_signal)?;
        std::env::set_current_dir(&self.work)?;
        Ok(Prepared { work: File::open(".")?, child_ended })
    }

    fn fail(&self, ending: Ending, error: &anyhow::Error) {
        let note = Outcome::bare(ending, now(), &format!("{error:#}")).note;
        self.channel.send(&Report::Failed { ending, note });
    }

    /// The outer error is the site's. The inner one is the job's, and ends it as a shell would.
    fn start(&mut self) -> Result<Result<Pid, Ending>> {
        let (program, arguments) = self.order.command.split_first().map_or(("", &[][..]), |(a, b)| (a, b));
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(self.environment.drain(..)).process_group(0);
        command
            .stdin(Stdio::null())
            .stdout(self.pipes.stdout.try_clone()?)
            .stderr(self.pipes.stderr.try_clone()?);
        let cgroups = std::mem::take(&mut self.cgroups);
        #[allow(unsafe_code)]
        // SAFETY: the closure only writes to open files, and this process has a single thread.
        unsafe {
            command.pre_exec(move || join(&cgroups).map_err(|_| CGROUP_REFUSED.into()));
        }
        let started = now();
        ensure!(started <= self.order.start_by, TOO_LATE);
        let spawned = match command.spawn() {
            Ok(child) => Ok(Pid::from_child(&child)),
            Err(error) => match Errno::from_io_error(&error) {
                Some(CGROUP_REFUSED) => return Err(anyhow!("the site could not put the job in its cgroup")),
                Some(Errno::AGAIN | Errno::MFILE | Errno::NFILE) => {
                    return Err(error).context("the site could not start a process");
                }
                _ => Err(complain(&self.pipes.stderr, program, &error)),
            },
        };
        self.channel.send(&Report::Started(started));
        Ok(spawned)
    }

    /// Reaps until the command has ended. Fails if the wrapper is gone.
    fn attend(&self, command: Pid, mut child_ended: &UnixStream) -> io::Result<Ending> {
        let (mut ending, mut in_grace) = (None, false);
        loop {
            let _ = child_ended.read(&mut [0; 256]);
            let all_gone = loop {
                match wait(WaitOptions::NOHANG) {
                    Ok(Some((pid, status))) if pid == command => ending = ending.or(Some(ending_of(status))),
                    Ok(Some(_)) => {}
                    Ok(None) => break false,
                    Err(_) => break true,
                }
            };
            // A shell dies of SIGTERM at once, but the program under it deserves the whole grace.
            if let Some(ending) = ending.filter(|_| all_gone || !in_grace) {
                return Ok(ending);
            }
            process::wait_for([self.channel.as_fd(), child_ended.as_fd()], None)?;
            match self.channel.try_receive()? {
                Some(Instruction::Terminate) => {
                    in_grace = true;
                    tree::signal_descendants(Signal::TERM);
                    tree::signal_descendants(Signal::CONT);
                }
                Some(Instruction::Kill) => {
                    in_grace = false;
                    tree::signal_descendants(Signal::KILL);
                }
                _ => {}
            }
        }
    }

    fn pack(&self, work: &File) -> io::Result<()> {
        // An order to end the job may have crossed the report that it ended.
        let room = loop {
            if let Instruction::Pack { room } = self.channel.receive()? {
                break room;
            }
        };
        let packed = outputs::pack(work, &self.order.outputs, room, &self.pipes.outputs)?;
        self.channel.send(&Report::Packed { note: packed.note, overflowed: packed.overflowed });
        Ok(())
    }
}

/// Moves this process into the cgroups that `Cgroups::create` opened.
pub(super) fn join(cgroups: &[File]) -> io::Result<()> {
    cgroups.iter().try_for_each(|mut cgroup| cgroup.write_all(b"0"))
}

fn complain(mut stderr: &PipeWriter, program: &str, error: &io::Error) -> Ending {
    let (ending, why) = match error.kind() {
        ErrorKind::NotFound => (NOT_FOUND, "command not found".to_owned()),
        _ => (CANNOT_RUN, format!("cannot execute: {error}")),
    };
    let _ = writeln!(stderr, "intertie: {}: {why}", inputs::abridged(program.as_ref()));
    ending
}

fn ending_of(status: WaitStatus) -> Ending {
    match status.terminating_signal() {
        Some(signal) => Ending::Signalled(signal as u8),
        None => Ending::Exited(status.exit_status().unwrap_or_default() as u8),
    }
}
