//! The results of trial jobs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TrialView {
    pub pool: String,
    pub result: TrialResult,
    /// Why the job has not run.
    pub reason: Option<String>,
    /// The VOs and leased accounts whose jobs the batch system would refuse in this pool.
    pub refused: Vec<Turned>,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TrialResult {
    Ran,
    /// The batch system did not start it within 20 seconds.
    Waited,
    Failed,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Turned {
    pub whose: String,
    pub reason: String,
}
