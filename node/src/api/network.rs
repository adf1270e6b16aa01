//! What the site and its partners forecast for their links.

use axum::Json;
use intertie_api_types::reservations::LinkView;
use intertie_core::{LinkState, Site, command};

use super::{LOOK_EVERY, State};

pub(super) async fn show(daemon: State) -> Json<Vec<LinkView>> {
    let read = |site: &Site| {
        let view = |LinkState { from, to, forecast, prediction }| LinkView {
            from: site.name_of(from),
            to: site.name_of(to),
            bytes_per_s: forecast.bandwidth,
            round_trip_ms: forecast.round_trip.map(|micros| micros as f64 / 1000.0),
            samples: prediction.map(|one| one.samples),
            predictor: prediction.map(|one| one.method.into()),
            error: prediction.and_then(|one| one.error),
        };
        let (mut links, own): (Vec<_>, _) =
            (site.links().into_iter().map(view).collect(), site.name_of(site.id()));
        links.sort_by_cached_key(|link| (link.to != own, link.to.clone(), link.from.clone()));
        links
    };
    Json(daemon.engine.query(read).await)
}

/// Answers once each link has had its turn, or the budget is spent.
pub(super) async fn probe(daemon: State) -> Json<Vec<LinkView>> {
    daemon.engine.execute(command::ProbeLinks).await;
    while daemon.engine.query(|site| site.is_probing()).await {
        tokio::time::sleep(LOOK_EVERY).await;
    }
    show(daemon).await
}
