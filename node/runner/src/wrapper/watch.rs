//! The wrapper's loop: follows the supervisor, holds the job to its limits, and decides how it ended.

use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use intertie_protocol::{Ending, Outcome, Size, Span, Warning};
use rustix::process::{Pid, Signal, kill_process};

use super::capture::Capture;
use super::cgroup::{self, Cgroups};
use super::channel::{Channel, Instruction, Report};
use super::folder::Folder;
use super::followers::Followers;
use super::space::{Excess, Gauge, Space};
use super::supervisor::TOO_LATE;
use super::suspension::{Suspension, leave_out};
use super::tree::{self, PATIENCE};
use super::{Starter, now, process};
use crate::order::{KILL_GRACE, Order};

/// How often memory and the wall clock are looked at.
pub(super) const SAMPLING: Duration = Duration::from_millis(250);
/// How a command ends that the kernel has refused a larger file, and how a shell reports that.
const FILE_TOO_LARGE: [Ending; 2] =
    [Ending::Signalled(libc::SIGXFSZ as u8), Ending::Exited(128 + libc::SIGXFSZ as u8)];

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
    stage: Stage,
    /// The time at which this stage will have lasted too long.
    due: Option<Instant>,
    /// Why the wrapper ended the job. It overrides the command's own ending.
    verdict: Option<Ending>,
    /// The signal that the job has asked for, until it is sent.
    warning: Option<Warning>,
    packed: bool,
    is_abandoned: bool,
    notes: Vec<String>,
    /// What the job's folders may take. A home-bound job has none.
    space: Option<Space>,
    /// The watch on the job's folders, with the pipe by which it wakes this thread.
    gauge: Option<(Gauge, PipeReader)>,
    /// The bytes of the unpacked inputs.
    inputs: u64,
    /// The bytes that the job has added to its folders, if those are in memory.
    files_in_memory: u64,
    excess: Option<Excess>,
    /// Only a batch system suspends jobs.
    suspension: Option<Suspension>,
    suspended: Span,
    outcome: Outcome,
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
            stage: Stage::Preparing,
            due: None,
            verdict: None,
            warning: order.warning(),
            packed: false,
            is_abandoned: false,
            notes: Vec::new(),
            space: None,
            gauge: None,
            inputs: 0,
            files_in_memory: 0,
            excess: None,
            suspension: (starter != Starter::Daemon).then(Suspension::watch).and_then(Result::ok),
            suspended: Span::ZERO,
            outcome: Outcome::bare(Ending::Lost, now(), ""),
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
        let ending = if self.stage == Stage::Preparing { Ending::NotStarted } else { Ending::OutputLimit };
        if self.verdict.is_none() && self.stage != Stage::Packing {
            self.excess = Some(excess);
        }
        self.end(ending, Stage::Killing);
    }

    /// Returns when the job's processes are gone and its files are synced. If the supervisor fails, `end_others` must kill
    /// those that are not this process's descendants.
    pub(super) fn run(mut self, followers: &mut Followers, end_others: impl FnOnce()) -> Outcome {
        let mut next_sample = Instant::now() + SAMPLING;
        while self.stage != Stage::Done {
            let wake = self.due.map_or(next_sample, |due| due.min(next_sample));
            let descriptors = self.capture.descriptors().chain(followers.descriptors());
            let descriptors = descriptors.chain(self.gauge.iter().map(|(_, woken)| woken.as_fd()));
            let timeout = wake.saturating_duration_since(Instant::now());
            if let Err(error) = process::wait_for(descriptors.chain([self.channel.as_fd()]), Some(timeout)) {
                self.abandon(&format!("the wrapper failed: {error}"));
            }
            self.allow_for_suspension();
            if followers.serve() {
                self.end(Ending::Cancelled, Stage::Terminating);
            }
            if self.capture.pump() && self.stage == Stage::Packing {
                self.enter(Stage::Packing);
            }
            self.listen(followers);
            if let Some(excess) = self.gauge.as_ref().and_then(|(gauge, _)| gauge.excess()) {
                self.gauge = None;
                self.end_for(excess);
            }
            if self.capture.overflowed {
                self.end(Ending::OutputLimit, Stage::Killing);
            }
            self.allow_for_suspension();
            if Instant::now() >= next_sample {
                self.sample();
                next_sample = Instant::now() + SAMPLING;
            }
            if self.due.is_some_and(|due| Instant::now() >= due) {
                self.overdue();
            }
        }
        if self.is_abandoned {
            end_others();
        }
        self.finish()
    }

    fn allow_for_suspension(&mut self) {
        let gap = self.suspension.as_mut().map_or(Duration::ZERO, Suspension::take);
        self.due = self.due.and_then(|due| due.checked_add(gap));
        if matches!(self.stage, Stage::Running | Stage::Terminating) {
            self.suspended = self.suspended + Span(gap.as_millis() as u64);
        }
    }

    fn listen(&mut self, followers: &mut Followers) {
        while self.stage != Stage::Done {
            match self.channel.try_receive() {
                Ok(None) => return,
                Err(_) => self.abandon("the job's keeper was killed"),
                Ok(Some(Report::Unpacked(bytes))) => {
                    self.inputs = bytes;
                    self.gauge.iter().for_each(|(gauge, _)| gauge.note_inputs(bytes));
                }
                Ok(Some(Report::Holds(bytes))) => {
                    self.files_in_memory = bytes.saturating_sub(self.inputs);
                    if self.space.is_some_and(|space| space.is_exceeded(bytes, self.inputs)) {
                        self.end_for(Excess::OverLimit);
                    }
                }
                Ok(Some(Report::Ready)) => self.enter(Stage::Running),
                Ok(Some(Report::Failed { ending, note })) => {
                    self.verdict.get_or_insert(ending);
                    self.notes.push(note);
                    self.enter(Stage::Done);
                }
                Ok(Some(Report::Started(time))) => {
                    self.outcome.started = Some(time);
                    self.folder.note_start(time);
                    followers.announce(time);
                    if self.stage == Stage::Running {
                        // The duration counts from here.
                        self.enter(Stage::Running);
                    }
                }
                Ok(Some(Report::Ended { ending, cpu_time, largest_process })) => {
                    self.outcome.ending = ending;
                    self.outcome.ended = now();
                    self.outcome.cpu_time = cpu_time;
                    self.outcome.peak_memory = self.outcome.peak_memory.max(largest_process);
                    if self.gauge.take().is_some_and(|(gauge, _)| gauge.is_over_limit()) {
                        self.end_for(Excess::OverLimit);
                    }
                    self.capture.drain();
                    self.capture.begin_packing();
                    // Packing the files of a job that has run the disk short would only take more.
                    self.enter(if self.excess == Some(Excess::Shortage) {
                        Stage::Done
                    } else {
                        Stage::Packing
                    });
                }
                Ok(Some(Report::Packed { note, overflowed })) => {
                    self.capture.drain();
                    self.packed = !self.capture.overflowed;
                    self.capture.overflowed |= overflowed;
                    self.notes.push(note);
                    self.enter(Stage::Done);
                }
            }
        }
    }

    fn enter(&mut self, stage: Stage) {
        let (instruction, allowed) = match stage {
            Stage::Preparing | Stage::Done => (None, None),
            Stage::Running => (Some(Instruction::Start), Some(self.order.duration.into())),
            Stage::Terminating => (Some(Instruction::Terminate), Some(self.grace().into())),
            Stage::Killing => (Some(Instruction::Kill), Some(PATIENCE)),
            Stage::Packing => (Some(Instruction::Pack { room: self.capture.room }), Some(4 * PATIENCE)),
        };
        if let Some(instruction) = instruction.filter(|_| stage != self.stage) {
            self.channel.send(&instruction);
            // A job outside a sandbox can stop its supervisor. The id is good, since the supervisor is an unreaped
            // child. One that the deputy has started is not, but no process of its user takes this one's signals.
            let _ = kill_process(self.supervisor, Signal::CONT);
        }
        self.stage = stage;
        self.due = allowed.and_then(|allowed| Instant::now().checked_add(allowed));
    }

    /// The time between SIGTERM and SIGKILL. It never reaches further past the time limit than the usual one does.
    fn grace(&self) -> Span {
        let limit = self.outcome.started.unwrap_or(now()) + self.order.duration + self.suspended;
        self.order.grace.min(limit + KILL_GRACE - now()).max(self.order.grace.min(KILL_GRACE))
    }

    /// Ends the job by way of `stage`. The first reason stands.
    fn end(&mut self, why: Ending, stage: Stage) {
        match (self.stage, stage) {
            (Stage::Preparing, _) => self.enter(Stage::Done),
            (Stage::Running, _) | (Stage::Terminating, Stage::Killing) => self.enter(stage),
            _ => return,
        }
        self.verdict.get_or_insert(why);
    }

    fn sample(&mut self) {
        match self.stage {
            Stage::Preparing if now() > self.order.start_by => {
                self.notes.push(format!("{TOO_LATE} before its inputs were unpacked"));
                self.end(Ending::NotStarted, Stage::Done);
            }
            Stage::Running | Stage::Terminating => {
                let limit = cgroup::memory_limit(self.order.amount).unwrap_or(u64::MAX);
                // A cgroup counts files in memory too, and the supervisor's figure for them comes a moment later.
                let in_memory = self.space.and_then(|space| space.in_memory).unwrap_or(0);
                let (used, surely_used) = match self.cgroups.memory() {
                    Some(all) => (all.saturating_sub(self.files_in_memory), all.saturating_sub(in_memory)),
                    None => [tree::memory_below(self.supervisor, limit); 2].into(),
                };
                self.outcome.peak_memory = self.outcome.peak_memory.max(used);
                if surely_used > limit || self.cgroups.ran_out_of_memory() {
                    self.end(Ending::OutOfMemory, Stage::Killing);
                }
                let ran =
                    self.outcome.started.map_or(Span::ZERO, |started| now() - (started + self.suspended));
                // A job gets a moment to set its trap, even if it has asked for a warning from its start on.
                let is_due = |warning: &mut Warning| {
                    ran + warning.before >= self.order.duration && ran >= Span::seconds(1)
                };
                if let Some(warning) = self.warning.take_if(is_due).filter(|_| self.stage == Stage::Running) {
                    self.channel.send(&Instruction::Warn(warning));
                }
                // The duration runs on a clock that stops while the machine sleeps; this one does not.
                // No job runs beyond its contract, since its home may then start it elsewhere.
                if now() >= self.order.start_by + self.order.duration {
                    let has_time_left = self.suspended > Span::ZERO && ran < self.order.duration;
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
        match self.stage {
            Stage::Running => self.end(Ending::TimedOut, Stage::Terminating),
            Stage::Terminating => self.enter(Stage::Killing),
            _ => self.abandon("the job's keeper stopped answering"),
        }
    }

    fn abandon(&mut self, why: &str) {
        match self.stage {
            Stage::Preparing => self.outcome.ending = Ending::NotStarted,
            // A job whose results are gone is not done.
            Stage::Packing if !self.order.outputs.is_empty() => {
                self.outcome.ending = Ending::Lost;
                self.notes.push("the outputs could not be packed".to_owned());
            }
            _ => {}
        }
        self.notes.push(why.to_owned());
        self.is_abandoned = true;
        self.enter(Stage::Done);
    }

    fn finish(mut self) -> Outcome {
        if !tree::end_descendants() {
            self.notes.push("some of the job's processes could not be killed".to_owned());
        }
        self.capture.drain();
        if !self.packed {
            self.capture.discard_outputs();
        }
        let mut outcome = self.outcome;
        if outcome.ending == Ending::Lost || outcome.started.is_none() {
            outcome.ended = now();
        }
        let out_of_memory = (self.cgroups.ran_out_of_memory()
            || self.starter == Starter::Slurm && cgroup::step_ran_out_of_memory())
        .then_some(Ending::OutOfMemory);
        let overflow = self.capture.overflowed.then_some(Ending::OutputLimit);
        outcome.ending = self.verdict.or(out_of_memory).or(overflow).unwrap_or(outcome.ending);
        // The supervisor's figure misses children that nobody waited for.
        outcome.cpu_time = outcome.cpu_time.max(self.cgroups.cpu_time().unwrap_or_default());

        let excess = self.space.zip(self.excess).map(|(space, excess)| space.words(excess));
        let cause = match (outcome.ending, self.capture.failure.take()) {
            (Ending::NotStarted, _) if excess.is_some() => "the site has no room for the inputs".into(),
            _ if let Some(words) = excess => words,
            (_, Some(error)) if intertie_host::disk::is_full(&error) => {
                "the site's disk had no room for its output; run it again once \
                     `intertie job delete` or the site's admin has made room"
                    .into()
            }
            (_, Some(error)) => format!("the site could not store the job's output: {error}"),
            (Ending::OutputLimit, _) => {
                format!(
                    "it exceeded its output limit of {}, which the sites' \
                     admins set; --output selects what comes back",
                    Size(self.order.output_limit)
                )
            }
            (ending, _) if let Some(space) = self.space.filter(|_| FILE_TOO_LARGE.contains(&ending)) => {
                format!(
                    "a file reached {}, the largest size that the job \
                     may give one; ask for more with --disk",
                    Size::roughly(space.largest_file)
                )
            }
            _ => String::new(),
        };
        self.notes.insert(0, cause);
        [outcome.stdout, outcome.stderr, outcome.outputs] = self.capture.finish().map(|blob| {
            blob.inspect_err(|error| self.notes.push(format!("the site could not sync a file: {error}")))
                .ok()?
        });
        self.notes.retain(|note| !note.is_empty());
        let note = Outcome::bare(outcome.ending, outcome.ended, &self.notes.join("; ")).note;
        leave_out(self.suspended, Outcome { note, ..outcome })
    }
}
