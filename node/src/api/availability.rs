//! When and where a request could be booked. Nothing is held.

use std::time::Duration;

use axum::Json;
use intertie_api_types::reservations::{
    AvailabilityView, NewReservation, PlanView, PlannedPart, TimelineStep, VistaView,
};
use intertie_api_types::site::{RefusalView, VerdictView};
use intertie_core::{Availability, Plan, Request, Site, Vista, command};
use intertie_host::clock::now;
use intertie_protocol::{Outlook, Refusal, RuleName, SiteId};

use super::access::Who;
use super::requests::rejected;
use super::{Answer, Failure, Given, State, reservations};
use crate::daemon::{Daemon, Notice};

/// Longer than the state machine waits for the longest chain.
const ANSWERED_WITHIN: Duration = Duration::from_secs(60);

async fn survey(
    daemon: &Daemon,
    request: impl FnOnce(&Site) -> Result<Request, Failure> + Send + 'static,
) -> Result<Availability, Failure> {
    let mut notices = daemon.dispatcher.notices.subscribe();
    let ask = move |site: &mut Site| {
        site.execute(now(), command::DryRun(request(site)?))
            .map_err(|rejection| rejected(site, rejection, "nobody was asked"))
    };
    let id = daemon.engine.call(ask).await?;
    let answer = async {
        loop {
            if let Ok(Notice::Availability(asked, availability)) = notices.recv().await
                && asked == id
            {
                return *availability;
            }
        }
    };
    tokio::time::timeout(ANSWERED_WITHIN, answer)
        .await
        .map_err(|_| Failure::failed("the site is too busy; ask again"))
}

fn plan_view(site: &Site, plan: &Plan) -> PlanView {
    let part = |part: &intertie_protocol::Proposal| PlannedPart {
        site: site.name_of(part.host()),
        pool: part.pool.clone(),
        size: part.shape.into(),
    };
    let end = plan.start + plan.parts.iter().map(|part| part.duration).max().unwrap_or_default();
    PlanView {
        start: plan.start.to_string(),
        end: end.to_string(),
        price: plan.price(),
        parts: plan.parts.iter().map(part).collect(),
    }
}

pub(super) async fn show(
    daemon: State,
    caller: Who,
    Given(asked): Given<NewReservation>,
) -> Answer<AvailabilityView> {
    let asked = reservations::prepare(&daemon, &caller, asked)?;
    let Availability { plan, vistas, refusals } =
        survey(&daemon, move |site| asked.request(site, &caller)).await?;
    let name = move |site: &Site| {
        let step = |&(from, cpus): &(intertie_protocol::Time, u64)| TimelineStep {
            from: jiff::Timestamp::from_millisecond(from.0.try_into().unwrap_or(i64::MAX))
                .unwrap_or(jiff::Timestamp::MAX),
            cpus,
        };
        let vista = |vista: &Vista| VistaView {
            site: site.name_of(vista.site),
            pool: vista.pool.clone(),
            alone: vista.alone.as_ref().map(|plan| plan_view(site, plan)),
            timeline: vista.steps.iter().map(step).collect(),
        };
        let mut pools: Vec<_> = vistas.iter().map(vista).collect();
        pools.sort_by_cached_key(|pool| (pool.site != site.name_of(site.id()), pool.site.clone()));
        let refusals =
            refusals.into_iter().map(|(id, refusal)| RefusalView::of(site.name_of(id), refusal)).collect();
        AvailabilityView { best: plan.map(|plan| plan_view(site, &plan)), pools, refusals }
    };
    Ok(Json(daemon.engine.query(name).await))
}

/// For a job that is split, or goes into a reservation.
pub(super) async fn explain(daemon: &Daemon, request: Request) -> Answer<Vec<VerdictView>> {
    let Availability { plan, vistas, refusals } = survey(daemon, |_| Ok(request)).await?;
    let mut verdicts: Vec<(SiteId, Refusal)> = Vec::new();
    for (plan, part) in plan.iter().flat_map(|plan| plan.parts.iter().map(move |part| (plan, part))) {
        let (cpus, until) = (part.shape.total().cpus, plan.finish);
        let reason = format!(
            "the broker would book {cpus} CPUs of pool {}, and expects the end by {until:.0}",
            part.pool
        );
        verdicts.push((part.host(), Refusal::later(RuleName::BrokerChosen, reason, Some(plan.start))));
    }
    verdicts.extend(refusals);
    for vista in vistas {
        let start = vista.alone.map(|plan| plan.start);
        verdicts.push((
            vista.site,
            Refusal::later(RuleName::BrokerPassedOver, "the broker expects an earlier end without it", start),
        ));
    }
    let name = move |site: &Site| {
        let mut seen = std::collections::BTreeSet::new();
        verdicts.retain(|(id, _)| seen.insert(*id));
        let view = |(id, refusal): (SiteId, Refusal)| {
            let is_soon = matches!(refusal.outlook, Outlook::Later(Some(start)) if start < now() + intertie_protocol::Appointment::LEEWAY);
            let is_now = is_soon && refusal.rule == RuleName::BrokerChosen;
            let view = VerdictView::of(site.name_of(id), Some(refusal), now());
            VerdictView { fits: if is_now { "now".into() } else { view.fits.clone() }, ..view }
        };
        verdicts.into_iter().map(view).collect()
    };
    Ok(Json(daemon.engine.query(name).await))
}
