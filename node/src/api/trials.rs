//! Trial jobs, which show whether the pools of a batch system can run the site's jobs.

use axum::Json;
use intertie_api_types::trials::{TrialResult, TrialView, Turned};
use intertie_backend::Tried;

use super::State;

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
