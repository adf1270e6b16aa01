//! The reservations that have this site's nodes, for its admins.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::reservations::{ClusterView, Release};
use intertie_core::{Assigned, Site, Stage, Tenancy};
use intertie_host::clock::now;

use super::{Answer, Failure, Given, State, complete};
use crate::daemon::cluster_name;

fn view(site: &Site, tenancy: &Tenancy) -> ClusterView {
    let (proposal, cluster) = (&tenancy.proposal, tenancy.cluster.as_ref());
    let (state, reason) = match &tenancy.stage {
        Stage::Granted => ("granted", None),
        Stage::Booked => ("booked", None),
        Stage::SettingUp => ("setting-up", None),
        Stage::Ready => ("ready", None),
        Stage::Open => ("open", None),
        Stage::Closing { .. } | Stage::Over => ("closing", None),
        Stage::TearingDown(_) => ("tearing-down", None),
        Stage::HeldBack(cause) => ("held-back", Some(cause.clone())),
    };
    let resource = |Assigned { claim, values, .. }: &Assigned| {
        (
            claim.resource.clone(),
            if values.is_empty() { vec![claim.count.to_string()] } else { values.clone() },
        )
    };
    ClusterView {
        id: tenancy.id.to_string(),
        home: site.name_of(proposal.path[0]),
        user: proposal.user.clone(),
        pool: proposal.pool.clone(),
        size: proposal.shape.into(),
        state: state.into(),
        reason,
        setup: cluster.map(|cluster| cluster.setup.start.to_string()),
        start: proposal.not_before.to_string(),
        end: tenancy.end().to_string(),
        profile: cluster.map(|cluster| cluster.profile.clone()),
        name: cluster.map(|_| cluster_name(tenancy.id)),
        resources: cluster.iter().flat_map(|cluster| &cluster.assigned).map(resource).collect(),
        within: proposal.within().map(|id| id.to_string()),
    }
}

pub(super) async fn list(daemon: State) -> Json<Vec<ClusterView>> {
    let mut all: Vec<_> =
        daemon.engine.call(|site| site.tenancies().map(|tenancy| view(site, tenancy)).collect()).await;
    all.sort_by(|one, other| one.start.cmp(&other.start));
    Json(all)
}

/// Answers once the teardown is over: with null, or with the cluster if that has failed again.
pub(super) async fn release(
    daemon: State,
    Path(typed): Path<String>,
    Given(asked): Given<Release>,
) -> Answer<Option<ClusterView>> {
    let release = move |site: &mut Site| {
        let ids = |digits: &str| {
            site.tenancies().map(|one| one.id).filter(|id| id.to_string().starts_with(digits)).collect()
        };
        let id = complete("cluster", &typed, ids)?;
        site.release_cluster(now(), id, asked.clean)
            .map_err(|refusal| Failure::refusal(site.name_of(site.id()), refusal))?;
        Ok(id)
    };
    let id = daemon.engine.call(release).await?;
    loop {
        match daemon.engine.call(move |site| site.tenancy(id).map(|tenancy| view(site, tenancy))).await {
            Some(cluster) if cluster.state == "tearing-down" => tokio::time::sleep(super::LOOK_EVERY).await,
            left => return Ok(Json(left)),
        }
    }
}
