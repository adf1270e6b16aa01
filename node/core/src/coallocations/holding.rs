//! What the holder of a reservation can do with it: amend it, and sublet a part of it to another site.

use intertie_policy::Demand;
use intertie_protocol::{
    Amendment, Appointment, Charges, Contract, JobId, Pool, Proposal, Refusal, RuleName, Shape, Signed,
    SiteId, Span, Sublease, Time,
};

use super::within::subletting_agreement;
use super::{Booker, Coallocations};
use crate::base::Base;
use crate::deadlines::time_for_permit;
use crate::jobs::Jobs;
use crate::records::{Job, SubJob};

/// A change to a reservation. It is made at all of the reservation's sites or at none of them.
#[derive(Clone, Copy, Debug)]
pub enum Resizing {
    Longer(Span),
    /// Shortens the reservation by this span, and shrinks it to this many CPUs if a number is given. The last parts give up
    /// their CPUs first.
    Smaller(Span, Option<u64>),
}

/// A request to sublet a part of a reservation to another site.
#[derive(Clone, Debug)]
pub struct Sublet {
    pub to: SiteId,
    pub demand: Demand,
    /// The host whose part of the reservation is to be sublet. With `None`, any part that is large enough will do.
    pub at: Option<SiteId>,
    /// By default the sublet runs from now, or from the reservation's start if that is later, until the reservation's end.
    pub start: Option<Time>,
    pub duration: Option<Span>,
}

fn never<T>(reason: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::never(RuleName::ReservationAmendment, reason))
}

/// Shrinks a shape to the fewest alike nodes that together have `cpus`. Each node's memory and GPUs shrink in proportion.
fn shrunk(shape: Shape, cpus: u64) -> Shape {
    let nodes = cpus.div_ceil(shape.each.cpus);
    let of = |all: u64| {
        (u128::from(all) * u128::from(cpus.div_ceil(nodes))).div_ceil(shape.each.cpus.into()) as u64
    };
    Shape { nodes: nodes as u32, each: shape.each.zip(shape.each, |all, _| of(all)) }
}

/// A confirmed reservation with its live parts, each with its contract.
type Held<'a> = (&'a Job, Vec<(&'a SubJob, &'a Contract)>);

fn held<'a>(base: &'a Base, jobs: &'a Jobs, id: JobId) -> Result<Held<'a>, Refusal> {
    let job =
        jobs.get(id).filter(|job| job.request.reserve().is_some() && job.is_confirmed() && !job.cancelled);
    let job =
        job.ok_or(Refusal::never(RuleName::ReservationOver, "the reservation is over, or not confirmed"))?;
    let live = job.parts().filter(|part| part.is_live());
    Ok((job, live.filter_map(|part| Some((part, &base.contracts.get(part.contract)?.contract))).collect()))
}

impl Coallocations {
    /// Proposes the change to the reservation's hosts. [`Output::Booked`] tells how it went.
    pub(crate) fn resize(&mut self, with: &mut Booker, id: JobId, resizing: Resizing) -> Result<(), Refusal> {
        let base = &*with.base;
        let (job, parts) = held(base, with.jobs, id)?;
        if self.drafts.contains_key(&id)
            || job.coallocation().is_some_and(|coallocation| coallocation.parts.len() > job.parts().count())
        {
            return Err(Refusal::later(
                RuleName::ReservationBusy,
                "an earlier amendment is still under way",
                None,
            ));
        }
        let all: u64 = parts.iter().map(|(part, _)| part.shape.total().cpus).sum();
        let mut left = if let Resizing::Smaller(_, Some(cpus)) = resizing { cpus } else { all };
        if left == 0 || left > all {
            return never(format!("it has {all} CPUs, and can shrink to any number from 1 to that"));
        }
        let (mut successors, mut dropped) = (Vec::new(), Vec::new());
        for (part, contract) in parts {
            let (old, cpus) = (&contract.proposal, part.shape.total().cpus.min(left));
            left -= cpus;
            if cpus == 0 {
                if base
                    .contracts
                    .unended()
                    .any(|one| one.contract.proposal.within() == Some(contract.last().tenancy()))
                {
                    let reason =
                        format!("a job or sublet is in its part at {}", base.peers.name_of(part.site));
                    return Err(Refusal::later(RuleName::ReservationUsed, reason, None));
                }
                dropped.push(part.job);
                continue;
            }
            let duration = match resizing {
                Resizing::Longer(by) => old.duration + by,
                Resizing::Smaller(by, _) => Span(old.duration.0.saturating_sub(by.0)),
            };
            if (shrunk(old.shape, cpus), duration) != (old.shape, old.duration) {
                successors.push((successor(base, old, shrunk(old.shape, cpus), duration)?, Some(part.job)));
            }
        }
        let prices = job.parts().filter(|part| part.is_live()).map(|part| {
            let next = successors.iter().find(|(_, amends)| *amends == Some(part.job));
            next.map_or(part.price, |(next, _)| next.price(next.duration))
        });
        if job.request.top_price.is_some_and(|top| prices.fold(0, u64::saturating_add) > top) {
            return Err(Refusal::never(RuleName::JobPrice, "it would cost more than its --max-price"));
        }
        let (job, now) = (job.clone(), base.cx.now);
        self.propose_parts(with, &job, now..now, successors, dropped)
    }
}

/// The proposal that would replace one part of a reservation.
fn successor(base: &Base, old: &Signed<Proposal>, shape: Shape, duration: Span) -> Result<Proposal, Refusal> {
    if old.hops() > 1 || old.within().is_some() {
        return never("a sublet, or a reservation that is reached by transit, can only be cancelled");
    }
    if old.not_before + duration <= base.cx.now.max(old.not_before) || duration > Span::LONGEST {
        return never("it would have no time left, or more than 3650d; cancel it to end it now");
    }
    let agreement = base.agreements.offer_of(old).map(|offer| {
        let name = base.peers.name_of(old.provider);
        base.check_reachable(old.provider).map_err(|refusal| refusal.at(&name))?;
        let current = base.active_with(old.provider).find(|other| other.series == offer.series);
        current
            .map(Signed::id)
            .ok_or(Refusal::never(RuleName::AgreementEnded, format!("the agreement with {name} is over")))
    });
    let longer_by = Span(duration.0.saturating_sub(old.duration.0));
    let appointment = Appointment {
        amends: Some(Amendment { first: old.tenancy(), last: old.id(), longer_by }),
        profile: old.profile().cloned(),
        charges: Charges { fee: 0, ..old.charges() },
        ..Appointment::default()
    };
    let permit_by = base.cx.now + base.skew_of(old) + time_for_permit(0);
    Ok(Proposal {
        agreement: agreement.transpose()?,
        charter: base.vos.cited(old.vo),
        shape,
        duration,
        permit_by,
        start_by: permit_by.max(old.not_before + Appointment::LEEWAY),
        appointment: Some(appointment.into()),
        ..Proposal::clone(old)
    })
}

/// Signs a sublease from the first part of the reservation that is large enough. Nothing is booked yet.
pub(crate) fn sign_sublease(
    base: &mut Base,
    jobs: &Jobs,
    id: JobId,
    sublet: &Sublet,
) -> Result<Signed<Sublease>, Refusal> {
    base.contracts.make_room_for_sublease(&mut base.cx)?;
    let nonce = base.cx.rng.u64(..);
    let (_, parts) = held(base, jobs, id)?;
    let named = parts.iter().filter(|(part, _)| sublet.at.is_none_or(|at| at == part.site));
    let mut found = named.map(|(_, contract)| sublease_of(base, contract, sublet, nonce));
    let first =
        found.next().unwrap_or(Err(Refusal::never(RuleName::ReservationSize, "it has no part at that site")));
    let sublease = base.cx.sign(first.or_else(|refusal| found.find_map(Result::ok).ok_or(refusal))?);
    base.contracts.note_sublease(&mut base.cx, id, sublease.clone(), false);
    Ok(sublease)
}

fn sublease_of(base: &Base, contract: &Contract, sublet: &Sublet, nonce: u64) -> Result<Sublease, Refusal> {
    let (around, to, now) = (&contract.proposal, sublet.to, base.cx.now);
    let too_much = |reason| Refusal::never(RuleName::ReservationSize, reason);
    let (start, end) =
        (sublet.start.unwrap_or(now.max(around.not_before)), around.not_before + around.duration);
    let duration = sublet.duration.unwrap_or(end - start);
    if start < around.not_before || start + duration > end || start + duration <= now.max(start) {
        return Err(too_much(format!("the reservation is from {:.0} to {end:.0}", around.not_before)));
    }
    if around.route().contains(&to) {
        return Err(Refusal::never(
            RuleName::AgreementSublet,
            "that site already has a part in the reservation's chain",
        ));
    }
    let onward = around.route().split_off(1);
    subletting_agreement(base, base.cx.me, to, !onward.is_empty(), None)?;
    if base.agreements.offer_of(around).is_some_and(|offer| !offer.lent_by(around.provider).transit) {
        let provider = base.peers.name_of(around.provider);
        let reason = format!("subletting needs transit in the reservation's agreement with {provider}");
        return Err(Refusal::never(RuleName::AgreementSublet, reason));
    }
    let (pool, host) = (Pool::plain(around.pool.clone(), around.shape), base.peers.name_of(around.host()));
    let Some(shape) = sublet.demand.cut(&pool) else {
        return Err(too_much(format!("that is more than its part at {host} has: {}", pool.total())));
    };
    Ok(Sublease {
        to,
        within: contract.last().tenancy(),
        onward,
        pool: pool.name,
        shape,
        start,
        duration,
        nonce,
    })
}
