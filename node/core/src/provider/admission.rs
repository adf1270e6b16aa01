//! Whether this site takes a proposal, to run it or to pass it on. These are all the rules except that there must be room.

use intertie_policy::{
    Bug, Need, check_firm, check_guest, check_inputs, check_terms, check_yields, is_planted, notice_in, rates,
};
use intertie_protocol::{Grade, Offer, Proposal, Refusal, RuleName, Signed, Terms, Time};

use super::Provider;
use super::fits::fit_of;
use crate::accounts::MOST_UNSETTLED;
use crate::adverts::check_favours;
use crate::base::Base;
use crate::config::SiteConfig;
use crate::deadlines::{RETENTION, check_term, time_for_permit};
use crate::eligibility::{as_booked, check_covered};
use crate::vos::{check_all, check_outbound};

impl Provider {
    /// Judges a guest that would run at this site.
    pub(super) fn judge(&self, base: &Base, proposal: &Proposal) -> Result<Need, Refusal> {
        let terms = self.judge_under_agreement(base, proposal)?.lent_by(base.cx.me);
        if proposal.is_forwarded() && base.agreements.is_active_with(proposal.path[0], base.cx.now) {
            let reason = "the site has its own agreement with the job's home, which no job may go round";
            return Err(Refusal::later(RuleName::TransitBypass, reason, None));
        }
        let need = welcome(base, proposal)?;
        base.capacity.check_serving(Some(&proposal.pool), true)?;
        let (pool, rule) = (need.fits[0].pool, base.vos.rule_for_senders(&base.peers, proposal));
        let price =
            rates(&rule, (terms.rates, terms.top_rates), base.capacity.planner().calendar().load(pool))?;
        if !price.within(proposal.rates) && proposal.amends().is_none() {
            return Err(Refusal::later(
                RuleName::SitePrice,
                format!("the site's price has risen to {price}"),
                None,
            ));
        }
        if proposal.start_by == proposal.permit_by && proposal.appointment.is_none() {
            check_favours(base, proposal, pool)?;
        } else if proposal.yields && notice_in(&base.cx.config.pools[pool]).is_some() {
            let reason = "the pool lends only nodes that are idle, and books none ahead";
            return Err(Refusal::later(RuleName::PoolOpportunistic, reason, None));
        }
        Ok(need)
    }

    /// Judges a proposal by its agreement, whether this site would run it or pass it on.
    pub(crate) fn judge_under_agreement<'a>(
        &self,
        base: &'a Base,
        proposal: &Proposal,
    ) -> Result<&'a Signed<Offer>, Refusal> {
        let offer = agreement_for(base, proposal)?;
        let terms = offer.lent_by(base.cx.me);
        base.check_footing(proposal.consumer())?;
        base.contracts.check_not_revoked(proposal)?;
        check_term(
            if is_planted(Bug::ExpiryIgnored) { Time::NEVER } else { offer.expires },
            proposal.end_by(),
        )?;
        check_form(base, proposal, terms)?;
        check_covered(terms, proposal.vo, proposal.is_forwarded())?;
        base.vos.check_charter(&base.cx, proposal)?;
        check_terms(terms, proposal.shape, proposal.duration)?;
        if self.unstarted.get(&offer.id()).copied().unwrap_or(0) >= terms.open_contracts {
            let reason =
                format!("the agreement allows {} contracts that have not started", terms.open_contracts);
            return Err(Refusal::later(RuleName::AgreementOpenContracts, reason, None));
        }
        if self.unsettled.get(&proposal.consumer()).is_some_and(|count| *count >= MOST_UNSETTLED) {
            let reason = format!("{MOST_UNSETTLED} receipts are waiting for their countersignature");
            return Err(Refusal::later(RuleName::LedgerUnsettled, reason, None));
        }
        base.accounts.check_not_archived(proposal)?;
        base.capacity.check_files(&base.cx.config, proposal)?;
        base.accounts.check(&base.agreements, proposal, base.cx.now).map(|()| offer)
    }
}

/// Finds the agreement that a proposal names. Only the version in force allows new contracts. An earlier version still
/// serves for a contract within a reservation, since that is already paid for.
pub(crate) fn agreement_for<'a>(base: &'a Base, proposal: &Proposal) -> Result<&'a Signed<Offer>, Refusal> {
    let active = base.active_with(proposal.consumer()).find(|offer| Some(offer.id()) == proposal.agreement);
    let earlier = || {
        let offer = base.agreements.offer_of(proposal).filter(|_| proposal.is_prepaid());
        offer.filter(|offer| offer.is_between(base.cx.me, proposal.consumer()))
    };
    // The proposal may have overtaken an acceptance, or crossed an amendment or the end.
    let stale =
        || Refusal::later(RuleName::AgreementUnknown, "that agreement is not in force at the site", None);
    active.or_else(earlier).ok_or_else(stale)
}

/// Checks the rules that the admin can change. A guest must still meet them when it starts.
pub(super) fn welcome(base: &Base, proposal: &Proposal) -> Result<Need, Refusal> {
    let fit = fit_of(base, proposal)
        .ok_or_else(|| Refusal::never(RuleName::PoolNone, "the site has no such pool"))?;
    let (pool, Proposal { shape, duration, group, user, .. }) = (&base.cx.config.pools[fit.pool], proposal);
    if let Some(offer) = base.agreements.offer_of(proposal) {
        check_guest(
            &as_booked(pool, proposal.is_reservation()),
            offer.lent_by(base.cx.me),
            *shape,
            *duration,
        )?;
    }
    if proposal.agreement.is_some() && proposal.within().is_none() {
        check_yields(pool, proposal.yields)?;
    }
    if proposal.grade == Grade::Firm {
        check_firm(pool)?;
    }
    check_all(&base.vos.rule_for_senders(&base.peers, proposal), (group, user), pool, *shape, *duration)?;
    check_outbound(proposal.has_outbound, || {
        base.vos.allows_outbound(proposal.vo) || is_planted(Bug::OutboundUnchecked)
    })?;
    Ok(Need { fits: vec![fit], duration: *duration, not_before: proposal.not_before })
}

fn check_form(base: &Base, proposal: &Proposal, terms: &Terms) -> Result<(), Refusal> {
    let files = proposal.work.map(|work| (work.output_limit, work.retention));
    let ((output_limit, retention), inputs, cx) =
        (files.unwrap_or_default(), proposal.input_bytes(), &base.cx);
    if proposal.hops() > 1 && !terms.transit {
        return Err(Refusal::never(RuleName::AgreementTransit, "the agreement does not allow transit"));
    }
    if !proposal.is_prepaid() && !terms.allow(proposal.rates, proposal.preemptible) {
        return Err(Refusal::never(
            RuleName::AgreementRates,
            "the rates or preemption are outside the agreement's",
        ));
    }
    // A site that passes files on keeps none.
    let keeps_files = proposal.onward.is_empty();
    check_inputs(if keeps_files { inputs } else { 0 }, cx.config.input_limit)?;
    if keeps_files && output_limit > cx.config.output_limit || retention > RETENTION {
        return Err(Refusal::never(
            RuleName::FilesOutput,
            "the job may leave more, or for longer, than the site keeps",
        ));
    }
    let skew = base.skew_of(proposal);
    if proposal.permit_by <= cx.now || proposal.permit_by > cx.now + skew * 2 + time_for_permit(inputs) {
        let reason = format!("the proposal is stale, or the sites' clocks differ by more than {skew}");
        return Err(Refusal::later(RuleName::SiteClock, reason, None));
    }
    check_ahead(&cx.config, proposal)
}

pub(super) fn check_ahead(config: &SiteConfig, proposal: &Proposal) -> Result<(), Refusal> {
    let most = config.longest_wait * 2;
    if proposal.start_by > proposal.permit_by + most {
        return Err(Refusal::later(
            RuleName::RequestAhead,
            format!("the site books at most {most} ahead"),
            None,
        ));
    }
    Ok(())
}
