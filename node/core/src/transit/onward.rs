//! Whether this site passes a proposal on, and what it then proposes to the next site.

use intertie_policy::{Hours, check_terms};
use intertie_protocol::{Proposal, Rates, Refusal, RuleName};

use super::MOST_PENDING;
use crate::base::Base;
use crate::deadlines::check_term;
use crate::provider::{Provider, agreement_for, check_passage, fit_of_passage};

/// Checks that the site's drains and rules let it pass the proposal on.
fn check_passing(base: &Base, proposal: &Proposal) -> Result<(), Refusal> {
    let (next, hops) = (proposal.onward[0], base.cx.config.federation.hops);
    if !proposal.is_prepaid() {
        base.capacity.check_serving(None, true)?;
        let (hours, start) = (
            Hours::ALWAYS.except(base.capacity.maintenance(None, true)),
            proposal.not_before.max(base.cx.now),
        );
        hours.check(start, proposal.end_by() - start, hours.earliest(start, proposal.end_by() - start))?;
    }
    base.contracts.check_not_revoked(proposal)?;
    base.vos.check_senders(&base.peers, proposal)?;
    base.check_forward(proposal.vo, next).map_err(|refusal| refusal.at(&base.peers.name_of(next)))?;
    if proposal.hops() > hops {
        return Err(Refusal::never(
            RuleName::TransitHops,
            format!("the site joins chains of at most {hops} contracts"),
        ));
    }
    Ok(())
}

/// Checks again whatever may have changed while the next site was asked.
pub(super) fn check_still_passing(base: &Base, upstream: &Proposal) -> Result<(), Refusal> {
    agreement_for(base, upstream)?;
    base.check_footing(upstream.consumer())?;
    check_passing(base, upstream)?;
    base.accounts.check(&base.agreements, upstream, base.cx.now)
}

/// Returns the proposal for the next site, or the reason why this site would not pass the request on.
pub(super) fn onward_proposal(
    base: &Base,
    provider: &Provider,
    proposal: &Proposal,
    is_busy: bool,
) -> Result<Proposal, Refusal> {
    let (next, upstream) = (proposal.onward[0], provider.judge_under_agreement(base, proposal)?);
    check_passing(base, proposal)?;
    let cap = base.agreements.cap_under(upstream);
    let left = base.capacity.planner().calendar().left_until(cap, base.cx.now, proposal.end_by());
    if proposal.appointment.is_some() {
        check_passage(base, &fit_of_passage(base, proposal), proposal)?;
    } else if !proposal.shape.total().within(left) {
        let reason = format!("needs {}; the agreement has {left} left", proposal.shape.total());
        return Err(Refusal::later(RuleName::AgreementAtOnce, reason, None));
    }
    if is_busy {
        return Err(Refusal::later(
            RuleName::TransitBusy,
            format!("{MOST_PENDING} requests are passing through"),
            None,
        ));
    }
    let onward = base.check_reachable(next).and_then(|()| next_leg(base, proposal));
    onward.map_err(|refusal| refusal.at(&base.peers.name_of(next)))
}

fn next_leg(base: &Base, proposal: &Proposal) -> Result<Proposal, Refusal> {
    let (next, charter) = (proposal.onward[0], base.vos.known_charter(proposal.vo));
    let passed_on = |agreement, rates| proposal.passed_on(agreement, 0, rates).expect("it names a next site");
    if let Some(reservation) = proposal.within() {
        let around =
            base.contracts.reservation(reservation, base.cx.me).filter(|around| around.provider() == next);
        let around = around.ok_or(Refusal::never(RuleName::ReservationOver, "the reservation is over"))?;
        return Ok(passed_on(around.proposal.agreement, Rates::default()));
    }
    let offers = base.active_with(next).filter(|offer| offer.lent_by(next).transit);
    let paths =
        offers.flat_map(|offer| base.paths_under(offer)).filter(|path| path.onward() == proposal.onward[1..]);
    let mut legs = paths.map(|path| {
        check_term(path.expires(), proposal.end_by())?;
        check_terms(&path.terms(), proposal.shape, proposal.duration)?;
        let load = base
            .routes
            .vacancy((next, path.host), &proposal.pool, base.cx.now)
            .map_or(0, |vacancy| vacancy.load);
        // Any more than the upstream rates would be this site's loss. The host decides whether they are enough.
        let price = path.price(path.rule(charter), load)?.zip(proposal.rates, u64::min);
        Ok(passed_on(Some(path.offer.id()), price))
    });
    let gone =
        || Err(Refusal::later(RuleName::TransitWay, "no agreement with transit leads that way now", None));
    legs.next().unwrap_or_else(gone).or_else(|refusal| legs.find_map(Result::ok).ok_or(refusal))
}
