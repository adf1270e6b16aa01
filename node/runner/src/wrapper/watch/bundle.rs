//! Leads a bundle through its members. Each is watched as a job of its own is. This file adds the claims, the end of the
//! slice, and the decision whether a further member may run.

use std::io;
use std::time::{Duration, Instant};

use intertie_protocol::{Bundle, Ending, Outcome, Span};

use super::{Run, SAMPLING, Stage, Watch};
use crate::journal::frame::Event;
use crate::wrapper::followers::Followers;
use crate::wrapper::suspension::leave_out;
use crate::wrapper::{Starter, now, process, tree};

/// A claim covers the members that are expected to start within this time. A crash loses those that have not ended.
const CLAIMED_AHEAD: Duration = Duration::from_secs(1);
/// A claim covers at most this many members for each one that has run, since a few run times say little.
const CLAIMED_FOR_EACH: usize = 32;
/// No member starts once the journal has this many bytes, or a sixteenth of the output limit if that is less.
const LARGE_JOURNAL: u64 = 64 << 20;
/// How a command ends of SIGTERM, and how a shell reports that.
const TERMINATED: [Ending; 2] =
    [Ending::Signalled(libc::SIGTERM as u8), Ending::Exited(128 + libc::SIGTERM as u8)];

const SLICE_IS_OVER: &str = "its bundle's time for starting tasks was over";

/// How far a bundle has come.
struct Course {
    members: usize,
    /// The number of members that have an outcome, which is also the index of the current one.
    ended: usize,
    claimed: usize,
    handed_back: Option<usize>,
    /// Whether the slice has ended while a member was running.
    is_slice_over: bool,
    slice: Span,
    begun: Instant,
    suspended: Span,
    /// The outcome of the contract.
    outcome: Outcome,
}

impl Watch<'_> {
    /// Returns when the bundle's processes are gone and its journal is synced.
    pub(crate) fn run_bundle(mut self, bundle: &Bundle, followers: &mut Followers) -> Outcome {
        // Whatever the bundle says, its last member must have its whole limit within the contract's duration.
        self.limit = bundle.limit.min(self.order.duration);
        let mut course = Course {
            members: bundle.members.len(),
            ended: 0,
            claimed: 0,
            handed_back: None,
            is_slice_over: false,
            slice: bundle.slice.min(self.order.duration - self.limit),
            begun: Instant::now(),
            suspended: Span::ZERO,
            outcome: Outcome::bare(Ending::Exited(0), now(), ""),
        };
        let why = loop {
            if let Some(why) = self.run_member(&mut course, followers) {
                break why;
            }
        };
        self.close(course, &why)
    }

    /// Runs the current member if it may start. Returns the reason if no further member may.
    fn run_member(&mut self, course: &mut Course, followers: &mut Followers) -> Option<String> {
        self.run = Run::new(self.order);
        self.capture.begin_member(self.order.output_limit);
        if let Err(error) = self.claim(course) {
            return Some(format!("the site could not write the bundle's claim: {error}"));
        }
        self.follow_member(course, followers);
        if self.run.is_abandoned {
            self.end_processes();
        }
        self.capture.drain();
        self.capture.flush();
        let (is_let_go, is_packed) = (self.run.is_let_go, self.run.is_packed);
        let outcome = leave_out(self.run.suspended, self.conclude());
        if outcome.ending == Ending::NotStarted || !is_let_go && !matches!(outcome.ending, Ending::Exited(_))
        {
            return Some(self.obstacle(course).map_or(outcome.note, str::to_owned));
        }
        let ending = self.name_cancellation(outcome.ending, followers);
        course.count(&Outcome { ending, ..outcome.clone() }, self.run.suspended);
        let Outcome { ended: at, cpu_time, peak_memory, note, .. } = outcome;
        if let Err(error) =
            self.capture.record(&Event::Ended { ending, at, cpu_time, peak_memory, is_packed, note })
        {
            // A reader would take the next member's frames for this one's, so none may follow.
            return Some(course.lose(&error));
        }
        let why = match ending {
            // The kernel's count of its kills cannot be reset, so the next member would seem to run out of memory too.
            Ending::OutOfMemory => Some("the task before it in its bundle ran out of memory"),
            Ending::OutputLimit => Some("the task before it in its bundle wrote too much"),
            _ if self.run.is_abandoned => Some("its bundle's keeper was lost"),
            _ => None,
        };
        why.or(self.obstacle(course)).map(str::to_owned)
    }

    fn follow_member(&mut self, course: &mut Course, followers: &mut Followers) {
        let mut is_start_recorded = false;
        while self.run.stage != Stage::Done {
            self.turn(followers, self.closes.filter(|_| !course.is_slice_over));
            if let Some(started) = self.run.outcome.started.filter(|_| !is_start_recorded) {
                // Without this frame the member only lacks its start time.
                let _ = self.capture.record(&Event::Started(started));
                is_start_recorded = true;
            }
            if self.closes.is_none() && (is_start_recorded || self.run.stage == Stage::Done) {
                course.begun = Instant::now();
                self.closes = course.begun.checked_add(course.slice.into());
            }
            if !course.is_slice_over && self.run.stage != Stage::Done && self.is_closed() {
                if self.run.is_let_go {
                    // If the frame cannot be written now, it is tried again at the bundle's end.
                    let _ = self.hand_back(course, course.ended + 1, SLICE_IS_OVER);
                    course.is_slice_over = true;
                } else {
                    self.end(Ending::NotStarted, Stage::Done);
                }
            }
        }
    }

    /// A batch system signals a member as well as the wrapper, so the member may end before the wrapper has heard why.
    fn name_cancellation(&mut self, ending: Ending, followers: &mut Followers) -> Ending {
        if self.starter == Starter::Daemon || !TERMINATED.contains(&ending) {
            return ending;
        }
        self.is_cancelled |= followers.serve();
        if !self.is_cancelled {
            let _ = process::wait_for([], Some(SAMPLING));
            self.is_cancelled |= followers.serve();
        }
        if self.is_cancelled { Ending::Cancelled } else { ending }
    }

    /// Returns the reason why the current member must not start, if there is one.
    fn obstacle(&self, course: &Course) -> Option<&'static str> {
        let large = LARGE_JOURNAL.min(self.order.output_limit / 16);
        if course.ended >= course.members {
            Some("")
        } else if self.is_cancelled {
            Some("its bundle was ended before its turn")
        } else if course.is_slice_over || self.is_closed() && course.ended > 0 {
            Some(SLICE_IS_OVER)
        } else if self.capture.journal_size() > large {
            Some("its bundle had too little room left for output")
        } else if self.capture.overflowed || self.is_short_of_space && course.ended > 0 {
            Some("its bundle had too little room left on the disk")
        } else {
            None
        }
    }

    /// Sees to it that a durable claim covers the current member.
    fn claim(&mut self, course: &mut Course) -> io::Result<()> {
        if course.ended < course.claimed {
            return Ok(());
        }
        if course.claimed == 0 {
            // A journal whose name is not durable could vanish with its claims.
            self.folder.sync_names()?;
        }
        let expected =
            CLAIMED_AHEAD.as_micros() * course.ended as u128 / course.begun.elapsed().as_micros().max(1);
        let count = match self.starter {
            // HTCondor sends the journal home as a stream, of which nobody knows how much would survive a crash.
            Starter::Condor => course.members,
            _ => expected.min((course.ended * CLAIMED_FOR_EACH) as u128).max(1) as usize,
        };
        course.claimed = course.members.min(course.ended + count);
        self.capture.record_durably(&Event::Claimed(course.claimed as u32))
    }

    /// Promises that no member from `from` on will start, unless the journal says so already.
    fn hand_back(&mut self, course: &mut Course, from: usize, why: &str) -> io::Result<()> {
        if course.handed_back.is_some_and(|earlier| earlier <= from) {
            return Ok(());
        }
        let Outcome { ended: at, note, .. } = Outcome::bare(Ending::NotStarted, now(), why);
        self.capture.record_durably(&Event::HandedBack { from: from as u32, at, note })?;
        course.handed_back = Some(from);
        Ok(())
    }

    /// Hands back the members that are left, and returns the outcome of the contract.
    fn close(mut self, mut course: Course, why: &str) -> Outcome {
        let (from, are_gone) = (course.ended, tree::end_descendants());
        if self.is_cancelled && from < course.members {
            course.outcome.ending = Ending::Cancelled;
        }
        if from == 0 && !self.is_cancelled {
            self.capture.discard_journal();
            course.outcome = Outcome::bare(Ending::NotStarted, now(), why);
        } else if let Err(error) = self.hand_back(&mut course, from, why) {
            course.lose(&error);
        }
        let mut outcome = Outcome { ended: now(), ..course.outcome };
        outcome.cpu_time = outcome.cpu_time.max(self.cgroups.cpu_time().unwrap_or_default());
        let mut notes = vec![std::mem::take(&mut outcome.note)];
        if !are_gone {
            notes.push(super::ending::UNKILLABLE.to_owned());
        }
        leave_out(course.suspended, super::ending::seal(outcome, self.capture, notes))
    }
}

impl Course {
    /// Adds a member's outcome to that of the contract.
    fn count(&mut self, member: &Outcome, suspended: Span) {
        (self.ended, self.suspended) = (self.ended + 1, self.suspended + suspended);
        let all = &mut self.outcome;
        all.started = all.started.or(member.started);
        all.cpu_time = all.cpu_time + member.cpu_time;
        all.peak_memory = all.peak_memory.max(member.peak_memory);
        if matches!(member.ending, Ending::Cancelled | Ending::Preempted | Ending::Lost) {
            (all.ending, all.note) = (member.ending, member.note.clone());
        }
    }

    /// Makes the contract lost because its journal is incomplete, and returns the note that says so.
    fn lose(&mut self, error: &io::Error) -> String {
        let note = format!("the site could not write the bundle's journal: {error}");
        (self.outcome.ending, self.outcome.note) = (Ending::Lost, note.clone());
        note
    }
}
