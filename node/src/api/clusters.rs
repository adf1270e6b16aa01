//! The reservations that have this site's nodes, for its admins.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::reservations::{ClusterView, Release};
use intertie_api_types::states::ClusterStatus;
use intertie_core::{Assigned, HostedReservation, Site, Stage, command};
use intertie_host::clock::now;

use super::{Answer, Failure, Given, State, complete};
use crate::daemon::cluster_name;

fn view(site: &Site, reservation: &HostedReservation) -> ClusterView {
    let (proposal, cluster) = (&reservation.proposal, reservation.cluster.as_ref());
    let (state, reason) = match &reservation.stage {
        Stage::Granted => (ClusterStatus::Granted, None),
        Stage::Booked => (ClusterStatus::Booked, None),
        Stage::SettingUp => (ClusterStatus::SettingUp, None),
        Stage::Ready => (ClusterStatus::Ready, None),
        Stage::Open => (ClusterStatus::Open, None),
        Stage::Closing { .. } | Stage::Over => (ClusterStatus::Closing, None),
        Stage::TearingDown(_) => (ClusterStatus::TearingDown, None),
        Stage::HeldBack(cause) => (ClusterStatus::HeldBack, Some(cause.clone())),
    };
    let resource = |Assigned { claim, values, .. }: &Assigned| {
        (
            claim.resource.clone(),
            if values.is_empty() { vec![claim.count.to_string()] } else { values.clone() },
        )
    };
    ClusterView {
        id: reservation.id.to_string(),
        home: site.name_of(proposal.path[0]),
        user: proposal.user.clone(),
        pool: proposal.pool.clone(),
        size: proposal.shape.into(),
        state,
        reason,
        setup: cluster.map(|cluster| cluster.setup.start.to_string()),
        start: proposal.not_before.to_string(),
        end: reservation.end().to_string(),
        profile: cluster.map(|cluster| cluster.profile.clone()),
        name: cluster.map(|_| cluster_name(reservation.id)),
        resources: cluster.iter().flat_map(|cluster| &cluster.assigned).map(resource).collect(),
        within: proposal.within().map(|id| id.to_string()),
    }
}

pub(super) async fn list(daemon: State) -> Json<Vec<ClusterView>> {
    let mut all: Vec<_> = daemon
        .engine
        .query(|site| site.reservations().map(|reservation| view(site, reservation)).collect())
        .await;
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
            site.reservations().map(|one| one.id).filter(|id| id.to_string().starts_with(digits)).collect()
        };
        let id = complete("cluster", &typed, ids)?;
        site.execute(now(), command::ReleaseCluster { id, is_clean: asked.clean })
            .map_err(|refusal| Failure::refusal(site.name_of(site.id()), refusal))?;
        Ok(id)
    };
    let id = daemon.engine.call(release).await?;
    loop {
        match daemon
            .engine
            .query(move |site| site.reservation(id).map(|reservation| view(site, reservation)))
            .await
        {
            Some(cluster) if cluster.state == ClusterStatus::TearingDown => {
                tokio::time::sleep(super::LOOK_EVERY).await
            }
            left => return Ok(Json(left)),
        }
    }
}
