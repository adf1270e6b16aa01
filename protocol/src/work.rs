//! What a job runs, and how that ended.

use serde::{Deserialize, Serialize};

use crate::{Hash, Refusal, RuleName, Span, Time};

/// A file, named by its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blob {
    pub hash: Hash,
    pub size: u64,
}

/// The files that belong to a contract.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    /// A tar archive that is unpacked into the working folder.
    Inputs,
    Stdout,
    Stderr,
    /// A tar archive of the files that the task names.
    Outputs,
    /// The job's standard input, which grows while the job runs. It is a series of frames, each a `u32` length and
    /// that many bytes, and an empty frame ends it.
    Stdin,
}

/// Why a contract ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// The command has not run and never will under this contract.
    NotStarted,
    Exited(u8),
    Signalled(u8),
    TimedOut,
    OutOfMemory,
    /// The job wrote more than its contract's output limit.
    OutputLimit,
    Cancelled,
    Preempted,
    /// The command may have run, and nothing is known of its end.
    Lost,
    /// A reservation has had its time.
    Elapsed,
    /// A reservation goes on under another contract.
    Amended,
}

/// What became of a contract.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub ending: Ending,
    /// For the user: why it did not start, or which outputs were left out. Often empty.
    pub note: String,
    pub started: Option<Time>,
    pub ended: Time,
    pub cpu_time: Span,
    pub peak_memory: u64,
    /// An empty file is `None`.
    pub stdout: Option<Blob>,
    pub stderr: Option<Blob>,
    pub outputs: Option<Blob>,
}

impl Outcome {
    /// The longest `note` in bytes.
    pub const LONGEST_NOTE: usize = 1024;
    /// The words with which a host begins the note of a job that it has evicted. They are a part of the protocol, since the cost
    /// follows from them.
    pub const EVICTED: &str = "its host needed the nodes back";

    /// Whether the host says that it has evicted the job.
    #[doc(hidden)]
    pub fn is_eviction(&self) -> bool {
        self.ending == Ending::Preempted && self.note.starts_with(Self::EVICTED)
    }

    /// An outcome with no usage and no files.
    pub fn bare(ending: Ending, ended: Time, note: &str) -> Self {
        Self {
            ending,
            note: note[..note.floor_char_boundary(Self::LONGEST_NOTE)].to_owned(),
            started: None,
            ended,
            cpu_time: Span::ZERO,
            peak_memory: 0,
            stdout: None,
            stderr: None,
            outputs: None,
        }
    }

    /// The outcome of a job that its host's batch system has not started, through no fault of that host. The note ends
    /// with the refusal's rule in square brackets.
    pub fn refused(refusal: &Refusal, ended: Time) -> Self {
        let room = Self::LONGEST_NOTE.saturating_sub(refusal.rule.len() + 3);
        let reason = refusal.reason[..refusal.reason.floor_char_boundary(room)].to_owned();
        Self::bare(Ending::NotStarted, ended, &Refusal { reason, ..refusal.clone() }.to_string())
    }

    /// What [`Self::refused`] has made this outcome of.
    pub fn refusal(&self) -> Option<Refusal> {
        let (reason, rule) = self.note.strip_suffix(']')?.rsplit_once(" [")?;
        let refusals = [
            Refusal::never(RuleName::BatchRefused, reason),
            Refusal::later(RuleName::BatchLater, reason, None),
        ];
        refusals.into_iter().find(|refusal| self.ending == Ending::NotStarted && refusal.rule == rule)
    }

    /// The files that the job left.
    pub fn files(&self) -> impl Iterator<Item = (Part, Blob)> + use<> {
        [(Part::Stdout, self.stdout), (Part::Stderr, self.stderr), (Part::Outputs, self.outputs)]
            .into_iter()
            .filter_map(|(part, blob)| Some((part, blob?)))
    }
}

impl Ending {
    /// Returns the word by which listings and exports name it.
    #[doc(hidden)]
    pub fn name(self) -> &'static str {
        match self {
            Self::NotStarted => "not-started",
            Self::Exited(_) => "exited",
            Self::Signalled(_) => "signalled",
            Self::TimedOut => "timed-out",
            Self::OutOfMemory => "out-of-memory",
            Self::OutputLimit => "output-limit",
            Self::Cancelled => "cancelled",
            Self::Preempted => "preempted",
            Self::Lost => "lost",
            Self::Elapsed => "elapsed",
            Self::Amended => "amended",
        }
    }
}
