//! The time for which a batch system has suspended a job. It is neither counted against the job's limit nor charged.
//!
//! A batch system stops the wrapper together with the job. So the wrapper finds out afterwards: it has been sent SIGCONT,
//! and its loop has missed its turns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use intertie_protocol::{Outcome, Span};

/// The shortest gap that counts as a suspension. The wrapper's loop normally comes round four times in this time.
const SHORTEST: Duration = Duration::from_secs(1);

pub(super) struct Suspension {
    was_continued: Arc<AtomicBool>,
    last_turn: Instant,
}

impl Suspension {
    pub(super) fn watch() -> std::io::Result<Self> {
        let was_continued = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(libc::SIGCONT, was_continued.clone())?;
        Ok(Self { was_continued, last_turn: Instant::now() })
    }

    /// Returns for how long this process has been stopped since the last call.
    pub(super) fn take(&mut self) -> Duration {
        let turn = Instant::now();
        let gap = turn - std::mem::replace(&mut self.last_turn, turn);
        if gap >= SHORTEST && self.was_continued.swap(false, Ordering::Relaxed) {
            gap
        } else {
            Duration::ZERO
        }
    }
}

/// A receipt charges for the time from a job's start to its end, so the end is brought forward by the suspended time.
pub fn leave_out(suspended: Span, outcome: Outcome) -> Outcome {
    if suspended == Span::ZERO {
        return outcome;
    }
    let words = format!(
        "it was suspended for {}, which is left out of its time",
        Span::seconds(suspended.0.div_ceil(1000))
    );
    let note = if outcome.note.is_empty() { words } else { format!("{}; {words}", outcome.note) };
    let ended = (outcome.ended - suspended).max(outcome.started.unwrap_or_default());
    Outcome { ended, note: Outcome::bare(outcome.ending, ended, &note).note, ..outcome }
}
