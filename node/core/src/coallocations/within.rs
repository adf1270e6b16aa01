//! The pools for a request that goes into a reservation: one of this site's own, or a part that another site has sublet.

use intertie_policy::{check_confinement, check_pool};
use intertie_protocol::{
    Appointment, Contract, Group, JobId, Offer, Pool, Proposal, Refusal, RuleName, Signed, SiteId, Span,
    Sublease, VoId, Work,
};

use super::pools::{BookablePool, as_appointment, least_demand, most_nodes};
use crate::base::Base;
use crate::eligibility::{check_features, check_sandbox, draft_at_home};
use crate::jobs::Jobs;
use crate::records::{Job, Request, pool_of};

/// Returns the pools for a request that goes into a reservation or takes up a sublease, and `None` for any other request.
pub(super) fn reserved_pools(
    base: &Base,
    jobs: &Jobs,
    job: &Job,
) -> Option<Result<Vec<BookablePool>, Refusal>> {
    let reserve = job.request.reserve();
    // A holder may sublet to a group without being in it.
    let by_token = job.request.by_token || reserve.is_some_and(|one| one.is_shared);
    let check_member = || base.vos.check_member(&Request { by_token, ..job.request.clone() });
    if let Some(id) = job.request.within() {
        return Some(
            check_member().and_then(|()| pools_within(base, job, reservation_for(jobs, &job.request, id)?)),
        );
    }
    let sublease = reserve?.sublease.as_ref()?;
    Some(check_member().and_then(|()| Ok(vec![sublet_pool(base, job, sublease)?])))
}

/// The reservation, if the request may go into it. It is open to its holder, to an admin, and to the members of a group that
/// it is sublet to.
fn reservation_for<'a>(jobs: &'a Jobs, request: &Request, id: JobId) -> Result<&'a Job, Refusal> {
    let over = || Refusal::never(RuleName::ReservationOver, format!("reservation {} is over", id.short()));
    let reservation = jobs.get(id).filter(|job| job.is_live() && !job.cancelled).ok_or_else(over)?;
    let (held, reserve) = (&reservation.request, reservation.request.reserve().ok_or_else(over)?);
    let is_member = held.vo == request.vo && Group::lineage(&request.group).any(|path| path == held.group);
    if request.confined
        && held.user != request.user
        && !(reserve.is_shared && is_member && request.reserve().is_none())
    {
        return Err(Refusal::never(
            RuleName::ReservationHolder,
            format!("reservation {} is another's", id.short()),
        ));
    }
    if !reservation.is_confirmed() {
        return Err(Refusal::later(
            RuleName::ReservationUnconfirmed,
            "the reservation is not confirmed yet",
            None,
        ));
    }
    Ok(reservation)
}

/// Returns the parts of the reservation that could have the job. If no part could, returns the first part's refusal.
fn pools_within(base: &Base, job: &Job, reservation: &Job) -> Result<Vec<BookablePool>, Refusal> {
    let entries = reservation
        .parts()
        .filter(|part| part.is_live())
        .filter_map(|part| base.contracts.get(part.contract));
    let found: Vec<_> = entries.map(|entry| pool_within(base, job, &entry.contract)).collect();
    match found.first() {
        Some(Err(refusal)) if found.iter().all(Result::is_err) => Err(refusal.clone()),
        _ => Ok(found.into_iter().flatten().collect()),
    }
}

fn pool_within(base: &Base, job: &Job, contract: &Contract) -> Result<BookablePool, Refusal> {
    let (request, around, host) = (&job.request, &contract.proposal, contract.proposal.host());
    let card = base.card_beyond(host);
    let real = card.as_ref().and_then(|card| card.pools.iter().find(|pool| pool.name == around.pool));
    let pool = real.map_or(pool_of(around), |real| Pool {
        nodes: around.shape.nodes,
        node: around.shape.each,
        ..real.clone()
    });
    let share = pool.total();
    let model = as_appointment(job, draft_at_home(base, job, &pool, least_demand(job).shape(&pool, share)));
    let output_limit =
        card.as_ref().map_or(u64::MAX, |card| card.output_limit).min(base.cx.config.output_limit);
    let appointment = Appointment { within: Some(contract.last().tenancy()), ..Appointment::default() };
    let model = Proposal {
        provider: around.provider,
        onward: around.onward.clone(),
        agreement: around.agreement,
        work: model.work.map(|work| Work { output_limit, ..work }),
        appointment: Some(appointment.into()),
        ..model
    };
    if request.at.is_some_and(|at| at != host) {
        let reason = format!("the reservation's nodes are at {}", base.peers.name_of(host));
        return Err(Refusal::never(RuleName::ReservationSite, reason));
    }
    request.traits.check(&pool)?;
    let fits = check_pool(&Pool { longest: Span::LONGEST, ..pool.clone() }, model.shape, request.duration);
    fits.map_err(|refusal| {
        Refusal::never(RuleName::ReservationSize, format!("in the reservation it {}", refusal.reason))
    })?;
    let most_nodes = most_nodes(base, request, &pool, host);
    if model.shape.nodes > most_nodes {
        check_confinement(&pool, model.shape)?;
    }
    check_features(base, request, (around.provider, host), &pool, model.shape)?;
    if host == base.cx.me {
        check_sandbox(&base.cx.config, request, &pool)?;
    }
    let term = (around.not_before, around.not_before + around.duration);
    Ok(BookablePool { model, most_nodes, pool, share, term, offset: 0 })
}

fn sublet_pool(base: &Base, job: &Job, sublease: &Signed<Sublease>) -> Result<BookablePool, Refusal> {
    let holder = sublease.signer();
    if sublease.to != base.cx.me || base.peers.keys().verify(sublease, holder).is_err() {
        return Err(Refusal::never(
            RuleName::ReservationSublease,
            "the sublease is for another site, or no partner has signed it",
        ));
    }
    let offer =
        subletting_agreement(base, holder, base.cx.me, !sublease.onward.is_empty(), Some(job.request.vo))?;
    let pool = Pool::plain(sublease.pool.clone(), sublease.shape);
    let appointment = Appointment {
        within: Some(sublease.within),
        sublease: Some(sublease.clone()),
        ..Appointment::default()
    };
    let model = Proposal {
        provider: holder,
        onward: sublease.onward.clone(),
        agreement: Some(offer.id()),
        rates: offer.lent_by(holder).rates,
        appointment: Some(appointment.into()),
        ..as_appointment(job, draft_at_home(base, job, &pool, sublease.shape))
    };
    let term = (sublease.start, sublease.start + sublease.duration);
    Ok(BookablePool { model, most_nodes: pool.nodes, share: pool.total(), pool, term, offset: 0 })
}

/// Finds the agreement under which a holder lends a part of its reservation. `is_further` says that the nodes belong to
/// another site than the holder, so the agreement must allow transit.
pub(super) fn subletting_agreement(
    base: &Base,
    holder: SiteId,
    to: SiteId,
    is_further: bool,
    vo: Option<VoId>,
) -> Result<&Signed<Offer>, Refusal> {
    let other = if holder == base.cx.me { to } else { holder };
    let allows = |offer: &&Signed<Offer>| {
        let terms = offer.lent_by(holder);
        (terms.transit || !is_further) && vo.is_none_or(|vo| terms.covers(vo, false))
    };
    base.active_with(other).find(allows).ok_or_else(|| {
        let transit = if is_further { " that allows transit" } else { "" };
        let for_vo = if vo.is_some() { " for this VO" } else { "" };
        let reason =
            format!("subletting needs an agreement with {}{transit}{for_vo}", base.peers.name_of(other));
        Refusal::never(RuleName::AgreementSublet, reason)
    })
}
