//! Waits for a step's tasks. Meanwhile it forwards signals, serves PMI and ends a step that must not go on.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, wait};

use super::signals::Signals;
use super::step::Step;
use super::{complain, pmi};
use crate::order::KILL_GRACE;
use crate::wrapper::process::wait_for;

/// How long the other ranks may go on when one has left without finalizing, but perhaps on purpose.
const STRAGGLERS_GRACE: Duration = Duration::from_secs(30);

pub(super) struct Supervisor<'a> {
    step: &'a Step<'a>,
    /// The running tasks by their process ids, each with its rank.
    running: BTreeMap<i32, (Pid, usize)>,
    pmi: Option<pmi::Server>,
    signals: Signals,
    worst: u8,
    state: State,
}

enum State {
    Running(Option<End>),
    /// The tasks have had SIGTERM, and get SIGKILL at the time of the `End`.
    Ending(End),
    Killed(End),
}

#[derive(Clone)]
struct End {
    at: Instant,
    why: String,
    /// This replaces the tasks' statuses, which would tell only that they were ended.
    status: Option<u8>,
}

impl<'a> Supervisor<'a> {
    pub(super) fn new(step: &'a Step, tasks: Vec<Pid>, pmi: Option<pmi::Server>, signals: Signals) -> Self {
        let running = (0..).zip(tasks).map(|(rank, pid)| (pid.as_raw_pid(), (pid, rank))).collect();
        Self { step, running, pmi, signals, worst: 0, state: State::Running(None) }
    }

    /// Returns the step's exit status.
    pub(super) fn run(mut self) -> Result<u8> {
        if let Some(limit) = self.step.time_limit {
            self.end_after(limit, "the step has reached its --time limit".into(), None);
        }
        loop {
            for signal in self.signals.due() {
                self.signal_tasks(signal);
            }
            self.reap()?;
            if let Some(failure) = self.pmi.as_mut().and_then(pmi::Server::serve) {
                self.end_after(Duration::ZERO, failure.why, Some(failure.status));
            }
            if self.running.is_empty() {
                break;
            }
            let deadline = self.advance().into_iter().chain(self.signals.deadline()).min();
            let sockets = self.pmi.iter().flat_map(pmi::Server::sockets);
            let timeout = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            wait_for(sockets.chain([self.signals.as_fd()]), timeout)?;
        }
        Ok(match self.state {
            State::Running(_) => self.worst,
            State::Ending(end) | State::Killed(end) => end.status.unwrap_or(self.worst),
        })
    }

    fn reap(&mut self) -> Result<()> {
        while !self.running.is_empty()
            && let Some((pid, status)) = wait(WaitOptions::NOHANG)?
        {
            let Some((_, rank)) = self.running.remove(&pid.as_raw_pid()) else { continue };
            let status = status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0)) as u8;
            self.worst = self.worst.max(status);
            let ended = format!("task {rank} ended with status {status}");
            if status != 0 && self.step.options().value("kill-on-bad-exit").is_some_and(|flag| flag != "0") {
                self.end_after(Duration::ZERO, format!("{ended}, and the step has --kill-on-bad-exit"), None);
            }
            if let Some(wait) = self.step.wait {
                self.end_after(wait, format!("{ended}, and the step's --wait is over"), None);
            }
            if self.pmi.as_mut().is_some_and(|pmi| pmi.task_ended(rank, status)) {
                // After a signal, the other ranks may still be writing their checkpoints.
                let is_crash = status != 0 && !self.signals.any_came;
                let grace = if is_crash { Duration::ZERO } else { STRAGGLERS_GRACE };
                self.end_after(grace, format!("{ended} without finalizing MPI"), Some(status.max(1)));
            }
        }
        Ok(())
    }

    /// Plans the step's end, unless an earlier one is planned.
    fn end_after(&mut self, delay: Duration, why: String, status: Option<u8>) {
        let at = Instant::now() + delay;
        if let State::Running(planned) = &mut self.state
            && planned.as_ref().is_none_or(|planned| at < planned.at)
        {
            *planned = Some(End { at, why, status });
        }
    }

    /// Sends the signal that is due for the step's end, and tells when the next is due.
    fn advance(&mut self) -> Option<Instant> {
        let now = Instant::now();
        match &self.state {
            State::Running(Some(end)) if end.at <= now => {
                complain(format_args!("{}; ending the step", end.why));
                self.signal_tasks(Signal::TERM);
                self.signal_tasks(Signal::CONT);
                self.state = State::Ending(End { at: now + Duration::from(KILL_GRACE), ..end.clone() });
            }
            State::Ending(end) if end.at <= now => {
                self.signal_tasks(Signal::KILL);
                self.state = State::Killed(end.clone());
            }
            _ => {}
        }
        match &self.state {
            State::Running(Some(end)) | State::Ending(end) => Some(end.at),
            State::Running(None) | State::Killed(_) => None,
        }
    }

    /// Each task leads a process group, so the signal also reaches a program that a task's shell has started.
    fn signal_tasks(&self, signal: Signal) {
        for &(pid, _) in self.running.values() {
            let _ = kill_process_group(pid, signal).or_else(|_| kill_process(pid, signal));
        }
    }
}
