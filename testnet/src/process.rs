//! What the kernel shows of a process, and ending those that this one has started.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use procfs::ProcResult;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};

#[derive(Clone, Copy)]
pub(crate) struct Process(pub(crate) u32);

impl Process {
    fn read<T>(self, read: impl FnOnce(&procfs::process::Process) -> ProcResult<T>) -> Result<T> {
        procfs::process::Process::new(self.0.try_into()?)
            .and_then(|process| read(&process))
            .context("a process has ended")
    }

    /// Returns the bytes that it has resident.
    pub(crate) fn memory(self) -> Result<u64> {
        Ok(self.read(|process| process.status())?.vmrss.context("the kernel does not show VmRSS")? << 10)
    }

    /// Returns the most bytes that it has had resident.
    pub(crate) fn peak_memory(self) -> Result<u64> {
        Ok(self.read(|process| process.status())?.vmhwm.context("the kernel does not show VmHWM")? << 10)
    }

    /// Returns the seconds of CPU time that it has used, without its children's.
    pub(crate) fn cpu_time(self) -> Result<f64> {
        let stat = self.read(|process| process.stat())?;
        Ok((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64)
    }

    pub(crate) fn threads(self) -> Result<usize> {
        self.read(|process| Ok(process.tasks()?.count()))
    }

    pub(crate) fn descriptors(self) -> Result<usize> {
        self.read(|process| process.fd_count())
    }

    /// Says whether it was started under this program name.
    pub(crate) fn is_named(self, name: &str) -> bool {
        self.read(|process| process.cmdline())
            .is_ok_and(|words| words.first().is_some_and(|first| first == name))
    }

    pub(crate) fn descendants(self) -> Vec<Self> {
        let all = procfs::process::all_processes().into_iter().flatten().flatten();
        let stats = all.filter_map(|process| process.stat().ok());
        let mut others: Vec<_> =
            stats.map(|stat| (stat.pid.unsigned_abs(), stat.ppid.unsigned_abs())).collect();
        let mut family = vec![self.0];
        while let Some(index) = others.iter().position(|(_, parent)| family.contains(parent)) {
            family.push(others.swap_remove(index).0);
        }
        family.into_iter().skip(1).map(Self).collect()
    }
}

pub(crate) fn descendants() -> Vec<Pid> {
    let all = Process(std::process::id()).descendants();
    all.into_iter().filter_map(|process| Pid::from_raw(process.0.try_into().ok()?)).collect()
}

/// Kills and reaps all that this process has started. It must be a subreaper, so that none gets away by losing its parent.
pub(crate) fn end_descendants() {
    let until = Instant::now() + Duration::from_secs(10);
    while descendants().into_iter().filter_map(|pid| kill_process(pid, Signal::KILL).ok()).count() > 0
        && Instant::now() < until
    {
        std::thread::sleep(Duration::from_millis(20));
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
    }
}
