//! The supervisor is the parent of the command, and the only part of Intertie that touches the job's files. Messages and
//! the manual call it the job's keeper.
//!
//! It has the job's rights and no more. It stays outside the job's cgroups, so it outlives a job
//! that exhausts them, and it ends the job if the wrapper dies.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use intertie_host::disk::Disk;
use intertie_host::paths::abridged;
use intertie_host::shebang::lacks_interpreter;
use intertie_protocol::{Ending, Outcome, Warning};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, set_child_subreaper, wait};

use super::capture::Pipes;
use super::channel::{Channel, Instruction, Report};
use super::outputs::Folders;
use super::{inputs, now, outputs, process, tree};
use crate::order::Order;

pub(super) const TOO_LATE: &str = "its latest start time had passed";

/// The exit codes that a shell gives for a command that it cannot run, and for a command that it cannot find.
const CANNOT_RUN: Ending = Ending::Exited(126);
const NOT_FOUND: Ending = Ending::Exited(127);

/// Tells a failure to join a cgroup, which is the site's fault, from any error of `exec`.
const CGROUP_REFUSED: Errno = Errno::CANCELED;

pub(super) struct Supervisor<'a> {
    pub(super) order: &'a Order,
    pub(super) channel: Channel<Report, Instruction>,
    pub(super) pipes: Pipes,
    pub(super) stdin: Option<PipeReader>,
    /// A process joins the job's cgroups by writing to these files.
    pub(super) cgroups: Vec<File>,
    /// Whether the job's folders are in memory, where the wrapper cannot see them.
    pub(super) is_in_memory: bool,
}

/// What the supervisor starts.
pub(super) struct Program {
    pub(super) words: Vec<OsString>,
    pub(super) environment: Vec<(OsString, OsString)>,
    /// Files that take the place of its standard input, output and error.
    pub(super) streams: [Option<File>; 3],
}

impl Supervisor<'_> {
    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        let pipes = [&self.pipes.stdout, &self.pipes.stderr, &self.pipes.outputs].map(AsFd::as_fd);
        let files = self.cgroups.iter().map(AsFd::as_fd).chain(self.stdin.iter().map(AsFd::as_fd));
        files.chain(pipes).chain([self.channel.as_fd()]).map(|descriptor| descriptor.as_raw_fd()).collect()
    }

    /// Runs a portable job. `work` is its working folder and `home` its home folder, as the job sees them.
    pub(super) fn run(
        self,
        confined: Result<()>,
        work: &Path,
        home: Option<&Path>,
        inputs: Option<File>,
        program: Program,
    ) {
        let enter = || Ok(std::env::set_current_dir(work).and_then(|()| File::open("."))?);
        let folder = match confined.context("the site could not build a sandbox").and_then(|()| enter()) {
            Ok(folder) => folder,
            Err(error) => return self.fail(Ending::NotStarted, &error),
        };
        let (unpacked, bytes) = match inputs.map(|archive| inputs::unpack(archive, work)).transpose() {
            Ok(unpacked) => unpacked.unwrap_or_default(),
            Err(error) if inputs::is_sites_fault(&error) => {
                return self.fail(Ending::NotStarted, &error.context("the site could not unpack the inputs"));
            }
            Err(error) => return self.fail(CANNOT_RUN, &error.context("cannot unpack the inputs")),
        };
        self.channel.send(&Report::Unpacked(bytes));
        if let Some(submitted) = self.order.submit_folder() {
            rustix::process::umask(rustix::fs::Mode::from_raw_mode(submitted.umask & 0o077));
        }
        let from_home = home.and_then(|home| work.strip_prefix(home).ok()).unwrap_or(Path::new(""));
        let home = home.filter(|home| *home != work).and_then(|home| File::open(home).ok());
        self.see_through(
            program,
            Some(Folders { work: &folder, home: home.as_ref(), from_home, inputs: &unpacked }),
            (),
        );
    }

    /// Runs a home-bound job, which has nothing to unpack or to pack. What `prepare` gives besides is kept until its end.
    pub(super) fn run_at_home<T>(self, prepare: impl FnOnce() -> Result<(Program, T)>) {
        match prepare() {
            Ok((program, kept)) => self.see_through(program, None, kept),
            Err(error) => self.fail(CANNOT_RUN, &error),
        }
    }

    fn see_through<T>(mut self, program: Program, files: Option<Folders>, kept: T) {
        let child_ended = match watch_children() {
            Ok(child_ended) => child_ended,
            Err(error) => return self.fail(Ending::NotStarted, &error.into()),
        };
        self.channel.send(&Report::Ready);
        if !matches!(self.channel.receive(), Ok(Instruction::Start)) {
            return;
        }
        let has_real_srun = program.environment.iter().all(|(name, _)| name != super::srun::PARTS);
        let ending = match self.start(program) {
            Ok(Ok(command)) => self.attend(command, has_real_srun, &child_ended),
            Ok(Err(ending)) => Ok(ending),
            Err(error) => return self.fail(Ending::NotStarted, &error),
        };
        let are_gone = tree::end_descendants();
        drop(kept);
        if let (true, Ok(ending)) = (are_gone, ending) {
            self.report_files();
            let (cpu_time, largest_process) = process::children_usage();
            self.channel.send(&Report::Ended { ending, cpu_time, largest_process });
            let _ = self.pack(files);
        }
    }

    fn report_files(&self) {
        if self.is_in_memory {
            let memory = Disk::of(Path::new(super::view::TMP));
            self.channel.send(&Report::Holds(memory.size - memory.free));
        }
    }

    fn fail(&self, ending: Ending, error: &anyhow::Error) {
        let note = Outcome::bare(ending, now(), &format!("{error:#}")).note;
        self.channel.send(&Report::Failed { ending, note });
    }

    /// Starts the command. The outer error is the site's fault. The inner error is the job's, and ends it as a shell would.
    fn start(&mut self, Program { words, environment, streams }: Program) -> Result<Result<Pid, Ending>> {
        let program = words.first().cloned().unwrap_or_default();
        let mut command = Command::new(&program);
        command.args(words.iter().skip(1)).env_clear().envs(environment).process_group(0);
        let [stdin, stdout, stderr] = streams.map(|file| file.map(Stdio::from));
        command
            .stdin(stdin.or(self.stdin.take().map(Stdio::from)).unwrap_or(Stdio::null()))
            .stdout(stdout.unwrap_or(self.pipes.stdout.try_clone()?.into()))
            .stderr(stderr.unwrap_or(self.pipes.stderr.try_clone()?.into()));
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
                _ => Err(complain(&self.pipes.stderr, program.as_ref(), &error)),
            },
        };
        self.channel.send(&Report::Started(started));
        Ok(spawned)
    }

    /// Reaps until the command has ended. Fails if the wrapper is gone.
    fn attend(&self, command: Pid, has_real_srun: bool, mut child_ended: &UnixStream) -> io::Result<Ending> {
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
            let patience = self.is_in_memory.then_some(super::watch::SAMPLING);
            process::wait_for([self.channel.as_fd(), child_ended.as_fd()], patience)?;
            self.report_files();
            match self.channel.try_receive()? {
                Some(Instruction::Terminate) => {
                    in_grace = true;
                    tree::signal_descendants(Signal::TERM);
                    tree::signal_descendants(Signal::CONT);
                }
                Some(Instruction::Warn(warning)) if ending.is_none() => warn(command, warning, has_real_srun),
                Some(Instruction::Kill) => {
                    in_grace = false;
                    tree::signal_descendants(Signal::KILL);
                }
                _ => {}
            }
        }
    }

    fn pack(&self, files: Option<Folders>) -> io::Result<()> {
        // An order to end the job may have crossed the report that it ended.
        let room = loop {
            if let Instruction::Pack { room } = self.channel.receive()? {
                break room;
            }
        };
        let pack = |folders| outputs::pack(folders, &self.order.outputs, room, &self.pipes.outputs);
        let packed = files.map(pack).transpose()?.unwrap_or_default();
        self.channel.send(&Report::Packed { note: packed.note, overflowed: packed.overflowed });
        Ok(())
    }
}

/// Makes this process the parent of every orphan beneath it. The socket becomes readable when a child ends.
fn watch_children() -> io::Result<UnixStream> {
    set_child_subreaper(Some(getpid()))?;
    let (child_ended, on_signal) = UnixStream::pair()?;
    child_ended.set_nonblocking(true)?;
    signal_hook::low_level::pipe::register(libc::SIGCHLD, on_signal)?;
    Ok(child_ended)
}

/// Sends the signal that `--signal` has asked for: to the script, or else to the tasks of its steps, as Slurm does.
fn warn(command: Pid, Warning { signal, is_for_script, .. }: Warning, has_real_srun: bool) {
    if is_for_script {
        // The command has not been reaped, so its id is good.
        process::send_signal(command, signal);
    } else if let Some(job) = std::env::var_os("SLURM_JOB_ID").filter(|_| has_real_srun) {
        // It is reaped with the job's own processes.
        let _ = Command::new("scancel").arg(format!("--signal={signal}")).arg(job).spawn();
    } else {
        tree::tasks_of_steps().into_iter().for_each(|task| process::send_signal(task, signal));
    }
}

/// Moves this process into the cgroups that `Cgroups::create` opened.
pub(super) fn join(cgroups: &[File]) -> io::Result<()> {
    cgroups.iter().try_for_each(|mut cgroup| cgroup.write_all(b"0"))
}

fn complain(mut stderr: &PipeWriter, program: &Path, error: &io::Error) -> Ending {
    // Linux reports a script's missing interpreter as if the script were missing.
    let interpreter = || {
        let mut start = Vec::new();
        File::open(program).ok()?.take(4096).read_to_end(&mut start).ok()?;
        intertie_host::shebang::interpreter(&start)?.into_iter().next()
    };
    let (ending, why) = match error.kind() {
        ErrorKind::NotFound => (
            NOT_FOUND,
            interpreter().map_or("command not found".into(), |name| lacks_interpreter(name.as_ref())),
        ),
        _ => (CANNOT_RUN, format!("cannot execute: {error}")),
    };
    let _ = writeln!(stderr, "intertie: {}: {why}", abridged(program));
    ending
}

fn ending_of(status: WaitStatus) -> Ending {
    match status.terminating_signal() {
        Some(signal) => Ending::Signalled(signal as u8),
        None => Ending::Exited(status.exit_status().unwrap_or_default() as u8),
    }
}
