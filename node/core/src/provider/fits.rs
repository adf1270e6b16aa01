//! What a proposal takes of this site's calendar.

use std::cmp::Reverse;

use intertie_policy::{Bug, Cap, Fit, guest_caps, is_planted};
use intertie_protocol::{Contract, Proposal, Signed, Time};

use crate::base::Base;
use crate::capacity::Holder;

/// The key of a contract's booking.
pub(crate) fn holder_of(base: &Base, contract: &Contract) -> Holder {
    holder_since(base, &contract.proposal, contract.grant.issued)
}

pub(super) fn holder_since(base: &Base, proposal: &Signed<Proposal>, granted: Time) -> Holder {
    Holder::Contract(
        Reverse(base.vos.site_rule(proposal.vo).map_or(0, |rule| rule.priority)),
        granted,
        proposal.id(),
    )
}

/// Returns the nodes and the limits that a proposal counts against, or `None` if the config no longer has the pool.
pub(super) fn fit_of(base: &Base, proposal: &Proposal) -> Option<Fit> {
    let (index, pool) = base.cx.config.pool(&proposal.pool)?;
    let mut fit = base.fit_for(proposal.vo, proposal.path[0] != base.cx.me, index, proposal.shape);
    fit.caps.extend(proposal.gpu_kind.as_ref().and_then(|kind| Cap::of_gpus(index, pool, kind)));
    if let Some(offer) = base.agreements.offer_of(proposal) {
        fit.caps.extend(guest_caps(index, pool, proposal.duration));
        fit.caps.extend((!is_planted(Bug::SkippedLimit)).then(|| base.agreements.cap_under(offer)));
        fit.caps.extend(base.cx.config.needs_lease(&pool.name, proposal.shape).then_some(Cap::Accounts));
    }
    Some(fit)
}

/// Like [`fit_of`], but also works for a job whose pool has left the config. That job still counts against its agreement and
/// its VO.
pub(super) fn lasting_fit_of(base: &Base, proposal: &Proposal) -> Fit {
    fit_of(base, proposal).unwrap_or_else(|| {
        let mut fit = base.fit_for(proposal.vo, proposal.path[0] != base.cx.me, usize::MAX, proposal.shape);
        fit.caps.extend(base.agreements.offer_of(proposal).map(|offer| base.agreements.cap_under(offer)));
        fit
    })
}

/// What a contract for a set start takes of the calendar that it belongs to: the site's, or its reservation's.
pub(super) fn fit_of_appointment(base: &Base, proposal: &Proposal) -> Fit {
    if proposal.within().is_some() {
        return Fit::new(0, proposal.shape);
    }
    let mut fit = lasting_fit_of(base, proposal);
    fit.caps.retain(|cap| *cap != Cap::Accounts || !proposal.is_reservation());
    fit
}

/// Returns the limits that a sublet out of this site's own reservation counts against, which are the same as for any other
/// loan. Returns `None` for a proposal that is no such sublet.
pub(super) fn fit_of_sublet(base: &Base, proposal: &Proposal) -> Option<Fit> {
    let offer = base
        .agreements
        .offer_of(proposal)
        .filter(|_| proposal.within().is_some() && !proposal.is_prepaid())?;
    let (index, pool) = base.cx.config.pool(&proposal.pool)?;
    let caps = guest_caps(index, pool, proposal.duration).chain([base.agreements.cap_under(offer)]).collect();
    Some(Fit { caps, ..Fit::new(usize::MAX, proposal.shape) })
}

/// Returns what a job takes that only passes through this site. It takes a part of the upstream agreement, and no node.
pub(crate) fn fit_of_passage(base: &Base, upstream: &Proposal) -> Fit {
    let offer = base.agreements.offer_of(upstream).filter(|_| !upstream.is_prepaid());
    Fit {
        caps: Vec::from_iter(offer.map(|offer| base.agreements.cap_under(offer))),
        ..Fit::new(usize::MAX, upstream.shape)
    }
}
