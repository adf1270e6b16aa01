//! The wrapper's loop: follows the supervisor, holds the job to its limits, and decides how it ended.

mod bundle;
mod ending;

use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use intertie_protocol::{Ending, Outcome, Span, Warning};
use rustix::process::{Pid, Signal, kill_process};

use super::capture::Capture;
use super::cgroup::{self, Cgroups};
use super::channel::{Channel, Instruction, Report};
use super::folder::Folder;
use super::followers::Followers;
use super::looks::Porter;
use super::space::{Excess, Gauge, Space};
use super::supervisor::TOO_LATE;
use super::suspension::Suspension;
use super::tree::{self, PATIENCE};
use super::{Starter, now, process};
use crate::order::{KILL_GRACE, Order};

/// How often memory and the wall clock are looked at.
pub(super) const SAMPLING: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The command cannot have run.
    Preparing,
    Running,
    Terminating,
    Killing,
    Packing,
    Done,
}

pub(super) struct Watch<'a> {
    order: &'a Order,
    folder: &'a Folder,
    cgroups: &'a Cgroups,
    starter: Starter,
    supervisor: Pid,
    channel: Channel<Instruction, Report>,
    capture: Capture,
    /// The time limit of one command.
    limit: Span,
    /// What the job's folders may take. A home-bound job has none.
    space: Option<Space>,
    /// The watch on the job's folders, with the pipe by which it wakes this thread.
    gauge: Option<(Gauge, PipeReader)>,
    pub(super) porter: Option<Porter>,
    /// The bytes of the unpacked inputs.
    inputs: u64,
    /// Only a batch system suspends jobs.
    suspension: Option<Suspension>,
    /// When the slice of a bundle ends. It is known once the first member has started.
    closes: Option<Instant>,
    has_started: bool,
    is_cancelled: bool,
    /// Whether the job's files have ever taken too much, even if that was too late to change a command's ending.
    is_short_of_space: bool,
    /// The CPU time that the cgroups had counted before the present command.
    earlier_cpu_time: Span,
    run: Run,
}

/// One run of a command. A job has one, and a bundle has one for each member.
struct Run {
    stage: Stage,
    /// The time at which this stage will have lasted too long.
    due: Option<Instant>,
    next_sample: Instant,
    /// Why the wrapper ended the job. It overrides the command's own ending.
    verdict: Option<Ending>,
    /// The signal that the job has asked for, until it is sent.
    warning: Option<Warning>,
    /// Whether the job is being ended in order to go on elsewhere.
    is_evicted: bool,
    /// When an evicted job that has had its own signal gets SIGTERM too.
    terminate_at: Option<Instant>,
    /// Whether the supervisor has been told to start the command.
    is_let_go: bool,
    is_packed: bool,
    is_abandoned: bool,
    notes: Vec<String>,
    /// The bytes that the job has added to its folders, if those are in memory.
    files_in_memory: u64,
    excess: Option<Excess>,
    suspended: Span,
    outcome: Outcome,
}

impl Run {
    fn new(order: &Order) -> Self {
        Self {
            stage: Stage::Preparing,
            due: None,
            next_sample: Instant::now() + SAMPLING,
            verdict: None,
            warning: order.warning(),
            is_evicted: false,
            terminate_at: None,
            is_let_go: false,
            is_packed: false,
            is_abandoned: false,
            notes: Vec::new(),
            files_in_memory: 0,
            excess: None,
            suspended: Span::ZERO,
            outcome: Outcome::bare(Ending::Lost, now(), ""),
        }
    }
}

impl<'a> Watch<'a> {
    pub(super) fn new(
        order: &'a Order,
        folder: &'a Folder,
        cgroups: &'a Cgroups,
        supervisor: Pid,
        channel: Channel<Instruction, Report>,
        capture: Capture,
        starter: Starter,
    ) -> Self {
        Self {
            order,
            folder,
            cgroups,
            starter,
            supervisor,
            channel,
            capture,
            limit: order.duration,
            space: None,
            gauge: None,
            porter: None,
            inputs: 0,
            suspension: (starter != Starter::Daemon).then(Suspension::watch).and_then(Result::ok),
            closes: None,
            has_started: false,
            is_cancelled: false,
            is_short_of_space: false,
            earlier_cpu_time: Span::ZERO,
            run: Run::new(order),
        }
    }

    pub(super) fn measure(&mut self, space: Space) -> io::Result<()> {
        self.space = Some(space);
        if space.in_memory.is_none() {
            let (woken, waker) = io::pipe()?;
            let gauge = Gauge::start(space, self.folder.scratch(), self.supervisor, move || drop(waker))?;
            self.gauge = Some((gauge, woken));
        }
        Ok(())
    }

    fn end_for(&mut self, excess: Excess) {
        self.is_short_of_space = true;
        let ending =
            if self.run.stage == Stage::Preparing { Ending::NotStarted } else { Ending::OutputLimit };
        if self.run.verdict.is_none() && self.run.stage != Stage::Packing {
            self.run.excess = Some(excess);
        }
        self.end(ending, Stage::Killing);
    }

    /// Returns when the job's processes are gone and its files are synced. If the supervisor fails, `end_others` must kill
    /// those that are not this process's descendants.
    pub(super) fn run(mut self, followers: &mut Followers, end_others: impl FnOnce()) -> Outcome {
        while self.run.stage != Stage::Done {
            self.turn(followers, None);
        }
        if self.run.is_abandoned {
            end_others();
        }
        self.finish()
    }

    /// Waits until something happens or is due, but not beyond `latest`, and deals with it.
    fn turn(&mut self, followers: &mut Followers, latest: Option<Instant>) {
        let looks = self.porter.iter().map(|porter| porter.due);
        let wake =
            self.run.due.into_iter().chain(latest).chain(looks).fold(self.run.next_sample, Instant::min);
        let descriptors = self.capture.descriptors().chain(followers.descriptors());
        let descriptors = descriptors.chain(self.gauge.iter().map(|(_, woken)| woken.as_fd()));
        let timeout = wake.saturating_duration_since(Instant::now());
        if let Err(error) = process::wait_for(descriptors.chain([self.channel.as_fd()]), Some(timeout)) {
            self.abandon(&format!("the wrapper failed: {error}"));
        }
        self.allow_for_suspension();
        if followers.serve() {
            self.note_cancel();
            self.end(Ending::Cancelled, Stage::Terminating);
        }
        if self.capture.pump() && self.run.stage == Stage::Packing {
            self.enter(Stage::Packing);
        }
        self.listen(followers);
        self.porter.iter_mut().for_each(|porter| porter.serve(self.folder));
        if let Some(excess) = self.gauge.as_ref().and_then(|(gauge, _)| gauge.excess()) {
            self.gauge = None;
            self.end_for(excess);
        }
        if self.capture.overflowed {
            self.end(Ending::OutputLimit, Stage::Killing);
        }
        self.allow_for_suspension();
        if Instant::now() >= self.run.next_sample {
            self.sample();
            self.run.next_sample = Instant::now() + SAMPLING;
        }
        if self.run.due.is_some_and(|due| Instant::now() >= due) {
            self.overdue();
        }
    }

    fn note_cancel(&mut self) {
        self.is_cancelled = true;
        self.run.is_evicted =
            self.order.yields && self.order.bundle().is_none() && !self.folder.has_had_enough();
    }

    /// Whether it is too late for a further member of a bundle to start.
    fn is_closed(&self) -> bool {
        // The slice runs on a clock that stops while the machine sleeps, and the contract does not.
        let outlasts_contract = || now() + self.limit > self.order.start_by + self.order.duration;
        self.closes.is_some_and(|closes| {
            Instant::now() >= closes || outlasts_contract() || self.folder.has_had_enough()
        })
    }

    fn allow_for_suspension(&mut self) {
        let gap = self.suspension.as_mut().map_or(Duration::ZERO, Suspension::take);
        self.run.due = self.run.due.and_then(|due| due.checked_add(gap));
        if matches!(self.run.stage, Stage::Running | Stage::Terminating) {
            self.run.suspended = self.run.suspended + Span(gap.as_millis() as u64);
        }
    }

    fn listen(&mut self, followers: &mut Followers) {
        while self.run.stage != Stage::Done {
            match self.channel.try_receive() {
                Ok(None) => return,
                Err(_) => self.abandon("the job's keeper was killed"),
                Ok(Some(Report::Unpacked(bytes))) => {
                    self.inputs = bytes;
                    self.gauge.iter().for_each(|(gauge, _)| gauge.note_inputs(bytes));
                }
                Ok(Some(Report::Holds(bytes))) => {
                    self.run.files_in_memory = bytes.saturating_sub(self.inputs);
                    if self.space.is_some_and(|space| space.is_exceeded(bytes, self.inputs)) {
                        self.end_for(Excess::OverLimit);
                    }
                }
                Ok(Some(Report::Ready)) if self.is_closed() => self.end(Ending::NotStarted, Stage::Done),
                Ok(Some(Report::Ready)) => {
                    self.run.is_let_go = true;
                    self.enter(Stage::Running);
                }
                Ok(Some(Report::Failed { ending, note })) => {
                    self.run.verdict.get_or_insert(ending);
                    self.run.notes.push(note);
                    self.enter(Stage::Done);
                }
                Ok(Some(Report::Started(time))) => {
                    self.run.outcome.started = Some(time);
                    if !std::mem::replace(&mut self.has_started, true) {
                        self.folder.note_start(time);
                        followers.announce(time);
                    }
                    if self.run.stage == Stage::Running {
                        // The duration counts from here.
                        self.enter(Stage::Running);
                    }
                }
                Ok(Some(Report::Ended { ending, cpu_time, largest_process })) => {
                    // A batch system signals the command too. One that then saves its work and exits has not finished.
                    if self.order.yields && followers.serve() {
                        self.note_cancel();
                        self.run.verdict.get_or_insert(Ending::Cancelled);
                    }
                    self.run.outcome.ending = ending;
                    self.run.outcome.ended = now();
                    self.run.outcome.cpu_time = cpu_time;
                    self.run.outcome.peak_memory = self.run.outcome.peak_memory.max(largest_process);
                    if self.gauge.as_ref().is_some_and(|(gauge, _)| gauge.is_over_limit()) {
                        self.end_for(Excess::OverLimit);
                    }
                    self.capture.drain();
                    self.capture.begin_packing();
                    // Packing the files of a job that has run the disk short would only take more.
                    self.enter(if self.run.excess == Some(Excess::Shortage) {
                        Stage::Done
                    } else {
                        Stage::Packing
                    });
                }
                Ok(Some(Report::Packed { note, overflowed })) => {
                    self.capture.drain();
                    self.run.is_packed = !self.capture.overflowed;
                    self.capture.overflowed |= overflowed;
                    self.run.notes.push(note);
                    self.enter(Stage::Done);
                }
            }
        }
    }

    fn enter(&mut self, stage: Stage) {
        let (instruction, allowed) = match stage {
            Stage::Preparing | Stage::Done => (None, None),
            Stage::Running => (Some(Instruction::Start), Some(self.limit.into())),
            Stage::Terminating => {
                // The job's own signal may reach nothing that saves its work, so the last third of the notice is left for SIGTERM.
                let own = self.run.warning.filter(|_| self.run.is_evicted);
                self.run.terminate_at = own.map(|_| Instant::now() + Duration::from(self.grace()) * 2 / 3);
                (Some(own.map_or(Instruction::Terminate, Instruction::Warn)), Some(self.grace().into()))
            }
            Stage::Killing => (Some(Instruction::Kill), Some(PATIENCE)),
            Stage::Packing => {
                let is_checkpoint = self.run.is_evicted && self.run.verdict == Some(Ending::Cancelled);
                (Some(Instruction::Pack { room: self.capture.room, is_checkpoint }), Some(4 * PATIENCE))
            }
        };
        if let Some(instruction) = instruction.filter(|_| stage != self.run.stage) {
            self.channel.send(&instruction);
            // A job outside a sandbox can stop its supervisor. The id is good, since the supervisor is an unreaped
            // child. One that the deputy has started is not, but no process of its user takes this one's signals.
            let _ = kill_process(self.supervisor, Signal::CONT);
        }
        self.run.stage = stage;
        self.run.due = allowed.and_then(|allowed| Instant::now().checked_add(allowed));
    }

    /// The time between SIGTERM and SIGKILL. It never reaches further past the time limit than the usual one does.
    fn grace(&self) -> Span {
        let limit = self.run.outcome.started.unwrap_or(now()) + self.limit + self.run.suspended;
        self.order.grace.min(limit + KILL_GRACE - now()).max(self.order.grace.min(KILL_GRACE))
    }

    /// Ends the job by way of `stage`. The first reason stands.
    fn end(&mut self, why: Ending, stage: Stage) {
        match (self.run.stage, stage) {
            (Stage::Preparing, _) => self.enter(Stage::Done),
            (Stage::Running, _) | (Stage::Terminating, Stage::Killing) => self.enter(stage),
            _ => return,
        }
        self.run.verdict.get_or_insert(why);
    }

    fn sample(&mut self) {
        match self.run.stage {
            Stage::Preparing if self.closes.is_none() && now() > self.order.start_by => {
                self.run.notes.push(format!("{TOO_LATE} before its inputs were unpacked"));
                self.end(Ending::NotStarted, Stage::Done);
            }
            Stage::Running | Stage::Terminating => {
                if self.run.terminate_at.take_if(|at| *at <= Instant::now()).is_some() {
                    self.channel.send(&Instruction::Terminate);
                }
                self.capture.flush_early();
                let limit = cgroup::memory_limit(self.order.amount).unwrap_or(u64::MAX);
                // A cgroup counts files in memory too, and the supervisor's figure for them comes a moment later.
                let in_memory = self.space.and_then(|space| space.in_memory).unwrap_or(0);
                let (used, surely_used) = match self.cgroups.memory() {
                    Some(all) => {
                        (all.saturating_sub(self.run.files_in_memory), all.saturating_sub(in_memory))
                    }
                    None => [tree::memory_below(self.supervisor, limit); 2].into(),
                };
                self.run.outcome.peak_memory = self.run.outcome.peak_memory.max(used);
                if surely_used > limit || self.cgroups.ran_out_of_memory() {
                    self.end(Ending::OutOfMemory, Stage::Killing);
                }
                let ran = self
                    .run
                    .outcome
                    .started
                    .map_or(Span::ZERO, |started| now() - (started + self.run.suspended));
                // A job gets a moment to set its trap, even if it has asked for a warning from its start on.
                let is_due =
                    |warning: &mut Warning| ran + warning.before >= self.limit && ran >= Span::seconds(1);
                if let Some(warning) =
                    self.run.warning.take_if(is_due).filter(|_| self.run.stage == Stage::Running)
                {
                    self.channel.send(&Instruction::Warn(warning));
                }
                // The duration runs on a clock that stops while the machine sleeps; this one does not.
                // No job runs beyond its contract, since its home may then start it elsewhere.
                if now() >= self.order.start_by + self.order.duration {
                    let has_time_left = self.run.suspended > Span::ZERO && ran < self.limit;
                    self.end(
                        if has_time_left { Ending::Preempted } else { Ending::TimedOut },
                        Stage::Terminating,
                    );
                }
            }
            _ => {}
        }
    }

    fn overdue(&mut self) {
        match self.run.stage {
            Stage::Running => self.end(Ending::TimedOut, Stage::Terminating),
            Stage::Terminating => self.enter(Stage::Killing),
            _ => self.abandon("the job's keeper stopped answering"),
        }
    }

    fn abandon(&mut self, why: &str) {
        match self.run.stage {
            Stage::Preparing => self.run.outcome.ending = Ending::NotStarted,
            // A job whose results are gone is not done.
            Stage::Packing if !self.order.outputs.is_empty() => {
                self.run.outcome.ending = Ending::Lost;
                self.run.notes.push("the outputs could not be packed".to_owned());
            }
            _ => {}
        }
        self.run.notes.push(why.to_owned());
        self.run.is_abandoned = true;
        self.enter(Stage::Done);
    }
}
