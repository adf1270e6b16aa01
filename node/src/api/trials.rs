//! Trial jobs, which show whether the pools of a batch system can run the site's jobs.

use axum::Json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::State;
use crate::backend::Tried;

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct TrialView {
    pub(crate) pool: String,
    pub(crate) result: TrialResult,
    /// Why the job has not run.
    pub(crate) reason: Option<String>,
    /// The VOs and leased accounts whose jobs the batch system would refuse in this pool.
    pub(crate) refused: Vec<Turned>,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum TrialResult {
    Ran,
    /// The batch system did not start it within 20 seconds.
    Waited,
    Failed,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Turned {
    pub(crate) whose: String,
    pub(crate) reason: String,
}

pub(super) async fn run(daemon: State) -> Json<Vec<TrialView>> {
    // A caller that leaves must not cut a trial short, since its job would stay in the queue.
    let trials = tokio::spawn(async move { daemon.try_pools().await }).await.unwrap_or_default();
    let views = trials.into_iter().map(|trial| {
        let (result, reason) = match trial.tried {
            Tried::Ran => (TrialResult::Ran, None),
            Tried::Waited(why) => (TrialResult::Waited, Some(why)),
            Tried::Failed(why) => (TrialResult::Failed, Some(why)),
        };
        let refused = trial.refused.into_iter().map(|(whose, reason)| Turned { whose, reason }).collect();
        TrialView { pool: trial.pool.to_string(), result, reason, refused }
    });
    Json(views.collect())
}
