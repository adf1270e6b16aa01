//! Finding, measuring and ending the processes of a job, through `/proc`.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};

use super::WRAPPER;

/// The variable that marks a job's processes, for when its wrapper and supervisor are both killed.
pub const MARK: &str = "INTERTIE_RUN";

/// How long a killed process may take to go. A process that is stuck in a dead file system never goes.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(super) struct Process {
    pid: Pid,
    parent: i32,
    /// When the process started, which tells it from a later process with the same id.
    born: u64,
    dead: bool,
}

impl Process {
    pub(super) fn find(pid: &str) -> Option<Self> {
        let pid = Pid::from_raw(pid.parse().ok()?)?;
        // The name in brackets is the job's choice: any bytes, brackets included.
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let (state, parent, threads, born) =
            (fields.first()?, fields.get(1)?, fields.get(17)?, fields.get(19)?);
        let dead = matches!(*state, "Z" | "X") && matches!(*threads, "0" | "1");
        Some(Self { pid, parent: parent.parse().ok()?, born: born.parse().ok()?, dead })
    }

    pub(super) fn signal(&self, signal: Signal) {
        // The descriptor pins one process; the second look shows that it is still the one meant.
        if let Ok(pinned) = process::pidfd_open(self.pid, PidfdFlags::empty())
            && Self::find(&self.pid.to_string()).is_some_and(|now| now.born == self.born)
        {
            let _ = process::pidfd_send_signal(pinned, signal);
        }
    }

    fn read(&self, file: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(format!("/proc/{}/{file}", self.pid)).ok()?).into_owned())
    }

    /// The sum of some `name: N kB` lines, in bytes.
    fn memory(&self, file: &str, names: [&str; 2]) -> Option<u64> {
        let text = self.read(file)?;
        names.into_iter().map(|name| Some(figure(&text, name)? * 1024)).sum()
    }

    fn is_marked(&self, mark: &str) -> bool {
        // A supervisor's environment cannot be read, but it has its wrapper's arguments.
        let variable = format!("{MARK}={mark}");
        self.read("cmdline").is_some_and(|line| line == format!("{WRAPPER}\0{mark}\0"))
            || self.read("environ").is_some_and(|all| all.split('\0').any(|entry| entry == variable))
    }
}

/// The number after `name` on a line of a kernel's table.
pub(super) fn figure(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

pub(super) fn descendants(root: Pid) -> Vec<Process> {
    // Not every kernel lists children; reading every process instead costs more on a busy machine.
    let table = (!Path::new("/proc/thread-self/children").exists()).then(everyone);
    let (mut found, mut seen, mut parents) = (Vec::new(), BTreeSet::new(), vec![root]);
    while let Some(parent) = parents.pop() {
        let listed = if table.is_none() { children(parent) } else { Vec::new() };
        for child in table.as_ref().unwrap_or(&listed) {
            if child.parent == parent.as_raw_pid() && seen.insert(child.pid.as_raw_pid()) {
                parents.push(child.pid);
                found.push(*child);
            }
        }
    }
    found
}

/// The processes that a stand-in for `srun` has started beneath this one.
pub(super) fn tasks_of_steps() -> Vec<Pid> {
    let all = descendants(process::getpid());
    let is_srun = |process: &&Process| process.read("comm").is_some_and(|name| name.trim() == "srun");
    let steps: BTreeSet<_> = all.iter().filter(is_srun).map(|step| step.pid.as_raw_pid()).collect();
    all.iter().filter(|process| steps.contains(&process.parent)).map(|task| task.pid).collect()
}

/// The memory of `root`'s descendants that no file backs.
pub(super) fn memory_below(root: Pid, limit: u64) -> u64 {
    let processes = descendants(root);
    let resident = |process: &Process| process.memory("status", ["RssAnon:", "RssShmem:"]);
    let rough = processes.iter().filter_map(resident).sum();
    if rough <= limit {
        return rough;
    }
    // Forked workers share pages. Counting each once is slow, so it is done only to spare a job.
    let share = |process: &Process| process.memory("smaps_rollup", ["Pss_Anon:", "Pss_Shmem:"]);
    processes.iter().filter_map(|process| share(process).or_else(|| resident(process))).sum()
}

/// The bytes of the deleted files that `root`'s descendants keep open on the disk of `folder`.
pub(super) fn nameless_bytes(root: Pid, folder: &Path) -> u64 {
    let device = folder.metadata().map(|about| about.dev()).ok();
    let open = |process: Process| fs::read_dir(format!("/proc/{}/fd", process.pid)).into_iter().flatten();
    // A working folder with layers is a device of its own.
    let is_layered =
        |path: &Path| rustix::fs::statfs(path).is_ok_and(|about| about.f_type == libc::OVERLAYFS_SUPER_MAGIC);
    let nameless = descendants(root).into_iter().flat_map(open).filter_map(|file| {
        let path = file.ok()?.path();
        path.metadata()
            .ok()
            .filter(|about| about.nlink() == 0 && (Some(about.dev()) == device || is_layered(&path)))
    });
    nameless.map(|about| (about.ino(), about.blocks() * 512)).collect::<BTreeMap<_, _>>().values().sum()
}

/// Signals all descendants of this process, which must be a subreaper or a sandbox's first process.
pub(super) fn signal_descendants(signal: Signal) {
    if process::getpid().is_init() {
        // `kill(-1)` reaches exactly this sandbox, and no fork can outrun it.
        let _ = process::kill_process_group(Pid::INIT, signal);
    } else {
        descendants(process::getpid()).iter().for_each(|process| process.signal(signal));
    }
}

/// Kills and reaps all descendants of this process. Says whether they are gone.
pub(super) fn end_descendants() -> bool {
    repeat(|| {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                Err(Errno::CHILD) => return true,
                _ => break,
            }
        }
        signal_descendants(Signal::KILL);
        false
    })
}

/// Kills what a dead wrapper left.
pub fn end_marked(mark: &str) {
    let mut doomed: Vec<Process> = Vec::new();
    repeat(|| {
        let marked: Vec<_> = everyone().into_iter().filter(|process| process.is_marked(mark)).collect();
        // Descendants go first: once its marked ancestor is dead, an unmarked one cannot be found.
        let below = marked.iter().flat_map(|process| descendants(process.pid));
        let mut victims: Vec<_> = below.filter(|process| !process.dead).collect();
        if victims.is_empty() {
            victims = marked;
        }
        // A dying process loses its mark before it is gone.
        doomed
            .retain(|old| Process::find(&old.pid.to_string()).is_some_and(|p| p.born == old.born && !p.dead));
        victims.iter().for_each(|process| process.signal(Signal::KILL));
        doomed.extend(victims);
        doomed.is_empty()
    });
}

/// Repeats a round of killing until it says that nothing is left, or patience runs out.
pub(super) fn repeat(mut round: impl FnMut() -> bool) -> bool {
    let (begun, mut pause) = (Instant::now(), Duration::from_micros(200));
    while !round() {
        if begun.elapsed() > PATIENCE {
            return false;
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
    true
}

fn everyone() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Process::find(entry.file_name().to_str()?)).collect()
}

fn children(parent: Pid) -> Vec<Process> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(Process::find).collect()
}
