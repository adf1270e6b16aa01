//! For probes and load balancers. They need no token, so they tell nothing but a yes or a no.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Answer, Failure, State};
use intertie_core::Site;

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, JsonSchema)]
pub(super) struct Healthy {
    ok: bool,
}

pub(super) fn is_ready(site: &Site) -> bool {
    site.check_disk().is_ok() && site.survey().outage.is_none()
}

/// The answer passes the state machine and the thread that syncs.
async fn ask(daemon: State, holds: fn(&Site) -> bool, otherwise: &str) -> Answer<Healthy> {
    let answer = tokio::time::timeout(PATIENCE, daemon.engine.query(holds)).await;
    let no = || Failure::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", otherwise);
    (answer == Ok(true)).then_some(Json(Healthy { ok: true })).ok_or_else(no)
}

pub(super) async fn health(daemon: State) -> Answer<Healthy> {
    ask(daemon, |_| true, "the daemon is stuck or overloaded; see its log").await
}

pub(super) async fn readiness(daemon: State) -> Answer<Healthy> {
    ask(daemon, is_ready, "the site cannot take or start jobs; `intertie doctor` says why").await
}
