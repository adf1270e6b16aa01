//! Decides how a command has ended, and puts the reason into words.

use intertie_protocol::{Ending, Outcome, Size};

use super::Watch;
use crate::wrapper::capture::Capture;
use crate::wrapper::suspension::leave_out;
use crate::wrapper::{Starter, cgroup, now, tree};

/// How a command ends that the kernel has refused a larger file, and how a shell reports that.
const FILE_TOO_LARGE: [Ending; 2] =
    [Ending::Signalled(libc::SIGXFSZ as u8), Ending::Exited(128 + libc::SIGXFSZ as u8)];

pub(super) const UNKILLABLE: &str = "some of the job's processes could not be killed";

impl Watch<'_> {
    /// Returns the outcome of a job that is no bundle.
    pub(super) fn finish(mut self) -> Outcome {
        self.end_processes();
        self.capture.drain();
        if !self.run.is_packed {
            self.capture.discard_outputs();
        }
        let mut outcome = self.conclude();
        let notes = vec![std::mem::take(&mut outcome.note)];
        leave_out(self.run.suspended, seal(outcome, self.capture, notes))
    }

    /// Kills the supervisor and whatever is left beneath it.
    pub(super) fn end_processes(&mut self) {
        if !tree::end_descendants() {
            self.run.notes.push(UNKILLABLE.to_owned());
        }
    }

    /// Returns the outcome of the present command, without its files.
    pub(super) fn conclude(&mut self) -> Outcome {
        let mut outcome = self.run.outcome.clone();
        if outcome.ending == Ending::Lost || outcome.started.is_none() {
            outcome.ended = now();
        }
        let out_of_memory = (self.cgroups.ran_out_of_memory()
            || self.starter == Starter::Slurm && cgroup::step_ran_out_of_memory())
        .then_some(Ending::OutOfMemory);
        let overflow = self.capture.overflowed.then_some(Ending::OutputLimit);
        outcome.ending = self.run.verdict.or(out_of_memory).or(overflow).unwrap_or(outcome.ending);
        // The supervisor's figure misses children that nobody waited for.
        let counted = self.cgroups.cpu_time().unwrap_or_default();
        outcome.cpu_time =
            outcome.cpu_time.max(counted - std::mem::replace(&mut self.earlier_cpu_time, counted));

        let excess = self.space.zip(self.run.excess).map(|(space, excess)| space.words(excess));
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
        self.run.notes.insert(0, cause);
        with_notes(outcome, std::mem::take(&mut self.run.notes))
    }
}

/// Syncs the contract's files, and adds them and the notes to its outcome.
pub(super) fn seal(mut outcome: Outcome, capture: Capture, mut notes: Vec<String>) -> Outcome {
    [outcome.stdout, outcome.stderr, outcome.outputs] = capture.finish().map(|blob| {
        blob.inspect_err(|error| notes.push(format!("the site could not sync a file: {error}"))).ok()?
    });
    with_notes(outcome, notes)
}

fn with_notes(outcome: Outcome, mut notes: Vec<String>) -> Outcome {
    notes.retain(|note| !note.is_empty());
    Outcome { note: Outcome::bare(outcome.ending, outcome.ended, &notes.join("; ")).note, ..outcome }
}
