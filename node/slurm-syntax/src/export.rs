//! What `--export` lets through to a job.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    /// Whether sbatch would pass on the submitter's whole environment. It does with `ALL`, and without `--export`.
    pub all: bool,
    /// Whether `--export` was given.
    pub is_explicit: bool,
    /// The variables that are named, with their values. Neither need be UTF-8.
    pub named: Vec<(Vec<u8>, Vec<u8>)>,
}
