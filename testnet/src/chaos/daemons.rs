//! The processes of a run. All descend from this one, which adopts orphans, so no other is ever signalled.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use intertie_runner::wrapper::WRAPPER;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait, waitpid};

use super::network::Network;
use crate::federation::link_program;
use crate::member::Member;
use crate::process::{Process, descendants, end_descendants};

/// For each step of an orderly end.
const GRACE: Duration = Duration::from_secs(10);

pub(super) struct Daemons<'a> {
    members: &'a [Member],
    network: Option<&'a Network>,
    program: PathBuf,
    /// Not yet reaped, so the id cannot be another's.
    running: Vec<Option<Pid>>,
    /// Jobs go on while this file exists.
    lifeline: PathBuf,
    /// Of daemons that ended by themselves.
    pub(super) deaths: Vec<String>,
}

impl<'a> Daemons<'a> {
    /// Starts none yet.
    pub(super) fn new(
        dir: &Path,
        shared: &Path,
        members: &'a [Member],
        network: Option<&'a Network>,
    ) -> Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        let (program, lifeline) = (link_program(dir)?, shared.join("lifeline"));
        std::fs::write(&lifeline, "")?;
        Ok(Self { members, network, program, running: vec![None; members.len()], lifeline, deaths: vec![] })
    }

    /// Continues the daemon, or starts it without waiting, so that a kill can hit its recovery.
    pub(super) fn revive(&mut self, site: usize) -> Result<()> {
        if !self.signal(site, Signal::CONT) {
            let inside = self.network.map(|network| network.command(site, &self.program));
            let child = self.members[site].serve(inside.unwrap_or_else(|| Command::new(&self.program)))?;
            self.running[site] = Some(Pid::from_child(&child));
        }
        Ok(())
    }

    pub(super) fn revive_all(&mut self) -> Result<()> {
        (0..self.members.len()).try_for_each(|site| self.revive(site))
    }

    /// Returns whether there was a daemon to get it.
    pub(super) fn signal(&mut self, site: usize, signal: Signal) -> bool {
        self.reap();
        self.running[site].is_some_and(|daemon| kill_process(daemon, signal).is_ok())
    }

    pub(super) fn kill(&mut self, site: usize) -> bool {
        self.signal(site, Signal::KILL)
            && self.running[site]
                .take()
                .is_some_and(|daemon| waitpid(Some(daemon), WaitOptions::empty()).is_ok())
    }

    /// A job's supervisor has the same name, and is as likely to be hit.
    pub(super) fn kill_wrapper(&self, pick: usize) -> bool {
        let mut wrappers = descendants();
        wrappers.retain(|pid| Process(pid.as_raw_pid().unsigned_abs()).is_named(WRAPPER));
        !wrappers.is_empty() && kill_process(wrappers[pick % wrappers.len()], Signal::KILL).is_ok()
    }

    /// Takes any child that has ended, so no other thread may be waiting for one.
    pub(super) fn reap(&mut self) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let Some(site) = self.running.iter().position(|daemon| *daemon == Some(pid)) else { continue };
            self.running[site] = None;
            let (member, code) =
                (&self.members[site], status.terminating_signal().map(|signal| 128 + signal));
            let log = std::fs::read_to_string(member.log()).unwrap_or_default();
            self.deaths.push(format!(
                "the daemon of {} ended by itself with status {}, after: {}",
                member.name,
                code.or(status.exit_status()).unwrap_or_default(),
                log.lines().last().unwrap_or_default()
            ));
        }
    }

    pub(super) fn all_run(&self) -> bool {
        self.running.iter().all(Option::is_some)
    }

    fn wait_until(&mut self, mut is_so: impl FnMut(&Self) -> bool) {
        let since = Instant::now();
        while !is_so(self) && since.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(20));
            self.reap();
        }
    }
}

/// A killed wrapper leaves its job's cgroups to the daemon. So the daemons get to recover, and wrappers to finish.
impl Drop for Daemons<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.lifeline);
        if self.revive_all().is_ok() {
            self.wait_until(|daemons| !daemons.all_run() || daemons.members.iter().all(Member::is_up));
            std::thread::sleep(Duration::from_millis(500));
        }
        for site in 0..self.members.len() {
            self.kill(site);
        }
        self.wait_until(|_| descendants().is_empty());
        end_descendants();
    }
}
