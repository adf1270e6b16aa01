//! The supervisor is the parent of the command, and the only part of Intertie that touches the job's files. Messages and
//! the manual call it the job's keeper.
//!
//! It has the job's rights and no more. It stays outside the job's cgroups, so it outlives a job
//! that exhausts them, and it ends the job if the wrapper dies.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use intertie_host::disk::Disk;
use intertie_host::paths::abridged;
use intertie_host::shebang::lacks_interpreter;
use intertie_protocol::{Ending, Extra, Member, Outcome, Time, Warning};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, umask};

use super::capture::Pipes;
use super::channel::{Channel, Instruction, Report};
use super::inputs::{Sources, Unpacked};
use super::looks::Looker;
use super::outputs::Folders;
use super::slate::Slate;
use super::tenure::Tenure;
use super::{inputs, now, outputs, places, process, terminal, tree};
use crate::order::Order;
use crate::selection::Selection;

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
    /// A home-bound job and a bundle have none.
    pub(super) looker: Option<Looker>,
}

/// What the supervisor starts.
pub(super) struct Program {
    pub(super) words: Vec<OsString>,
    pub(super) environment: Vec<(OsString, OsString)>,
    /// Files that take the place of its standard input, output and error.
    pub(super) streams: [Option<File>; 3],
}

/// The folders of a portable job, at the paths where the job sees them.
pub(super) struct Places {
    pub(super) work: PathBuf,
    pub(super) tmp: PathBuf,
    /// The home folder of a job that has a submit folder.
    pub(super) home: Option<PathBuf>,
}

impl Places {
    /// Returns every folder that is the job's own to write in.
    fn writable(&self, is_sandboxed: bool) -> Vec<PathBuf> {
        let home = self.home.clone().filter(|home| *home != self.work);
        let shared_memory = is_sandboxed.then(|| super::view::SHARED_MEMORY.into());
        [self.work.clone(), self.tmp.clone()].into_iter().chain(home).chain(shared_memory).collect()
    }
}

impl Supervisor<'_> {
    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        let pipes = [&self.pipes.stdout, &self.pipes.stderr, &self.pipes.outputs].map(AsFd::as_fd);
        let files = self.cgroups.iter().map(AsFd::as_fd).chain(self.stdin.iter().map(AsFd::as_fd));
        let sockets = self.looker.iter().map(AsFd::as_fd).chain([self.channel.as_fd()]);
        files.chain(pipes).chain(sockets).map(|descriptor| descriptor.as_raw_fd()).collect()
    }

    /// Runs a portable job, or the members of a bundle one after another.
    pub(super) fn run(
        mut self,
        confined: Result<()>,
        places: &Places,
        sources: &Sources,
        program: impl Fn(Option<&Member>) -> Program,
    ) {
        let (order, work) = (self.order, places.work.as_path());
        let enter =
            || Ok((std::env::set_current_dir(work).and_then(|()| File::open("."))?, Tenure::begin(order)?));
        let (folder, mut tenure) =
            match confined.context("the site could not build a sandbox").and_then(|()| enter()) {
                Ok(entered) => entered,
                Err(error) => return self.fail(Ending::NotStarted, &error),
            };
        let home = places.home.as_deref();
        let from_home = home.and_then(|home| work.strip_prefix(home).ok()).unwrap_or(Path::new(""));
        let home_path = home.filter(|home| *home != work);
        let home = home_path.and_then(|home| File::open(home).ok());
        let (selection, none) = (Selection::new(&order.outputs), Unpacked::default());
        let covered: Vec<_> = Extra::mounts(&order.extras).map(|mount| Path::new(&mount.path)).collect();
        let has_places = Extra::places(&order.extras).is_some();
        let folders = Folders {
            work: &folder,
            home: home.as_ref(),
            from_home,
            inputs: &none,
            selection: &selection,
            has_places,
        };
        let mut run = |this: &mut Self, member| match this.unpack(sources, (work, home_path), &covered) {
            Ok(inputs) => this.see_through(
                &mut tenure,
                program(member),
                Some(Folders { inputs: if has_places { &none } else { &inputs }, ..folders }),
                (),
            ),
            Err(ending) => ending != Ending::NotStarted,
        };
        let Some(bundle) = order.bundle() else {
            run(&mut self, None);
            return;
        };
        // The next member is prepared unasked. The wrapper decides whether it starts, and else kills this process.
        let slate =
            Slate::note(order, places.writable(order.sandbox), sources.layers().map(|layers| (work, layers)));
        for (index, member) in bundle.members.iter().enumerate() {
            let wiped = match &slate {
                _ if index == 0 => Ok(()),
                Ok(slate) => slate.wipe([&self.pipes.stdout, &self.pipes.stderr]),
                Err(error) => Err(anyhow!("{error}")),
            };
            if let Err(error) = wiped {
                return self
                    .fail(Ending::NotStarted, &error.context("its bundle could not be made clean for it"));
            }
            if !run(&mut self, Some(member)) {
                return;
            }
        }
    }

    /// Fills the working folder and sets the job's umask. If that fails, it reports and returns the job's ending.
    fn unpack<'a>(
        &self,
        sources: &'a Sources,
        folders: (&'a Path, Option<&'a Path>),
        covered: &'a [&'a Path],
    ) -> Result<Unpacked<'a>, Ending> {
        umask(process::USUAL_UMASK);
        let unpacked = inputs::unpack(sources, folders, covered).map_err(|error| {
            let (ending, words) = match inputs::is_sites_fault(&error) {
                true => (Ending::NotStarted, "the site could not unpack the inputs"),
                false => (CANNOT_RUN, "cannot unpack the inputs"),
            };
            self.fail(ending, &error.context(words));
            ending
        })?;
        self.channel.send(&Report::Unpacked(unpacked.bytes));
        if let Some(submitted) = self.order.submit_folder() {
            umask(Mode::from_raw_mode(submitted.umask & 0o077));
        }
        Ok(unpacked)
    }

    /// Runs a home-bound job, which has nothing to unpack or to pack. What `prepare` gives besides is kept until its end.
    pub(super) fn run_at_home<T>(mut self, prepare: impl FnOnce() -> Result<(Program, T)>) {
        match (prepare(), Tenure::begin(self.order)) {
            (Ok((program, kept)), Ok(mut tenure)) => {
                self.see_through(&mut tenure, program, None, kept);
            }
            (Err(error), _) => self.fail(CANNOT_RUN, &error),
            (_, Err(error)) => self.fail(Ending::NotStarted, &error.into()),
        }
    }

    /// Runs one command to its end and packs its outputs. Says whether all went so well that another could follow.
    fn see_through<T>(
        &mut self,
        tenure: &mut Tenure,
        program: Program,
        files: Option<Folders>,
        kept: T,
    ) -> bool {
        self.channel.send(&Report::Ready);
        if !matches!(self.channel.receive(), Ok(Instruction::Start)) {
            return false;
        }
        let has_real_srun = program.environment.iter().all(|(name, _)| name != super::srun::PARTS);
        let ending = match self.start(program, tenure.start_by.take()) {
            Ok(Ok(command)) => {
                self.attend(command, has_real_srun, tenure, files.as_ref().map(|files| files.work))
            }
            Ok(Err(ending)) => Ok(ending),
            Err(error) => {
                self.fail(Ending::NotStarted, &error);
                return false;
            }
        };
        let are_gone = tree::end_descendants();
        drop(kept);
        let (true, Ok(ending)) = (are_gone, ending) else { return false };
        self.report_files();
        let (cpu_time, largest_process) = tenure.take_usage();
        self.channel.send(&Report::Ended { ending, cpu_time, largest_process });
        self.pack(files).is_ok()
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
    fn start(
        &mut self,
        Program { words, environment, streams }: Program,
        start_by: Option<Time>,
    ) -> Result<Result<Pid, Ending>> {
        let program = words.first().cloned().unwrap_or_default();
        let mut command = Command::new(&program);
        command.args(words.iter().skip(1)).env_clear().envs(environment);
        if let Some(folder) = Extra::image(&self.order.extras).and_then(|image| image.folder.as_ref()) {
            if !Path::new(folder).is_dir() {
                let why =
                    "the sandbox's own folders cover it; with --portable the job starts in the submit folder";
                let _ = writeln!(
                    &self.pipes.stderr,
                    "intertie: the image's working folder {}: {why}",
                    abridged(folder.as_ref())
                );
                self.channel.send(&Report::Started(now()));
                return Ok(Err(CANNOT_RUN));
            }
            command.current_dir(folder).env("PWD", folder);
        }
        let named = Extra::places(&self.order.extras).map(|places| places::open_streams(&places.streams));
        let streams = match named.unwrap_or(Ok(streams)) {
            Ok(streams) => streams,
            Err(error) => {
                let _ = writeln!(&self.pipes.stderr, "intertie: {error}");
                self.channel.send(&Report::Started(now()));
                return Ok(Err(CANNOT_RUN));
            }
        };
        if let Some(keys) = self.stdin.take_if(|_| self.order.has_terminal()) {
            let (started, cgroups) = (now(), std::mem::take(&mut self.cgroups));
            ensure!(start_by.is_none_or(|latest| started <= latest), TOO_LATE);
            let relay = terminal::start(command, keys, self.pipes.stdout.try_clone()?, cgroups);
            let relay = relay.context("the site could not give the job a terminal")?;
            self.channel.send(&Report::Started(started));
            return Ok(Ok(relay));
        }
        let [stdin, stdout, stderr] = streams.map(|file| file.map(Stdio::from));
        command
            .process_group(0)
            .stdin(stdin.or(self.stdin.take().map(Stdio::from)).unwrap_or(Stdio::null()))
            .stdout(stdout.unwrap_or(self.pipes.stdout.try_clone()?.into()))
            .stderr(stderr.unwrap_or(self.pipes.stderr.try_clone()?.into()));
        let cgroups = match self.order.bundle() {
            Some(_) => self.cgroups.iter().map(File::try_clone).collect::<io::Result<_>>()?,
            None => std::mem::take(&mut self.cgroups),
        };
        #[allow(unsafe_code)]
        // SAFETY: the closure only writes to open files, and this process has a single thread.
        unsafe {
            command.pre_exec(move || join(&cgroups).map_err(|_| CGROUP_REFUSED.into()));
        }
        let started = now();
        ensure!(start_by.is_none_or(|latest| started <= latest), TOO_LATE);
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
    fn attend(
        &self,
        command: Pid,
        has_real_srun: bool,
        tenure: &mut Tenure,
        work: Option<&File>,
    ) -> io::Result<Ending> {
        let (mut ending, mut in_grace) = (None, false);
        loop {
            tenure.clear_alarm();
            let all_gone = loop {
                match tenure.reap() {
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
            let looker = self.looker.as_ref().zip(work);
            let watched = looker.map(|(looker, _)| looker.as_fd()).into_iter();
            process::wait_for(watched.chain([self.channel.as_fd(), tenure.as_fd()]), patience)?;
            looker.inspect(|(looker, work)| looker.serve(work));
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
        let (room, is_checkpoint) = loop {
            if let Instruction::Pack { room, is_checkpoint } = self.channel.receive()? {
                break (room, is_checkpoint);
            }
        };
        let pack = |folders: Folders| match is_checkpoint && !folders.has_places {
            true => outputs::pack_checkpoint(folders, room, &self.pipes.outputs),
            false => outputs::pack(folders, &self.order.outputs, room, &self.pipes.outputs),
        };
        let packed = files.map(pack).transpose()?.unwrap_or_default();
        self.channel.send(&Report::Packed { note: packed.note, overflowed: packed.overflowed });
        Ok(())
    }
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

fn ending_of(status: ExitStatus) -> Ending {
    match status.signal() {
        Some(signal) => Ending::Signalled(signal as u8),
        None => Ending::Exited(status.code().unwrap_or_default() as u8),
    }
}
