//! Whether this site takes a proposal, to run it or to pass it on: every rule but that there is room.

use intertie_policy::{
    Cap, Fit, Need, check_firm, check_guest, check_inputs, check_terms, check_welcome, guest_caps, rates,
};
use intertie_protocol::{Grade, Offer, Proposal, Refusal, Rule, Signed, Terms, VoId, Work};

use super::Site;
use super::ledger::{RETENTION, time_for_permit};
use super::prospects::check_term;
use super::rules::check_all;

/// A receipt stays in memory until it is countersigned.
pub(super) const MOST_UNSETTLED: u32 = 16_384;

pub(super) fn check_covered(terms: &Terms, vo: VoId, forwarded: bool) -> Result<(), Refusal> {
    let refusal = || Refusal::never("agreement.vo", "the agreement does not cover the job's VO");
    terms.covers(vo, forwarded).then_some(()).ok_or_else(refusal)
}

impl Site {
    /// For a guest of this site.
    pub(super) fn judge(&self, proposal: &Proposal) -> Result<Need, Refusal> {
        let terms = self.judge_under_agreement(proposal)?.lent_by(self.me);
        if proposal.is_forwarded() && self.peers.active_with(proposal.path[0], self.now).next().is_some() {
            let reason = "the site has its own agreement with the job's home, which no job may go round";
            return Err(Refusal::later("transit.bypass", reason, None));
        }
        let need = self.welcome(proposal)?;
        self.check_drain(Some(&proposal.pool), true)?;
        let (pool, range) = (need.fits[0].pool, (terms.rates, terms.top_rates));
        let price = rates(&self.rule_for_senders(proposal), range, self.planner.calendar().load(pool))?;
        if !price.within(proposal.rates) && proposal.amends().is_none() {
            return Err(Refusal::later("site.price", format!("the site's price has risen to {price}"), None));
        }
        if proposal.start_by == proposal.permit_by && proposal.appointment.is_none() {
            self.check_favours(proposal.consumer(), proposal, pool)?;
        }
        Ok(need)
    }

    /// Only the version in force makes new contracts, except within a reservation, which is paid for.
    pub(super) fn agreement_for(&self, proposal: &Proposal) -> Result<&Signed<Offer>, Refusal> {
        let mut active = self.peers.active_with(proposal.consumer(), self.now);
        // The proposal may have overtaken an acceptance, or crossed an amendment or the end.
        let stale =
            || Refusal::later("agreement.unknown", "that agreement is not in force at the site", None);
        let earlier = || {
            let offer = self.offer_of(proposal).filter(|_| proposal.is_prepaid());
            offer.filter(|offer| offer.is_between(self.me, proposal.consumer()))
        };
        active.find(|offer| Some(offer.id()) == proposal.agreement).or_else(earlier).ok_or_else(stale)
    }

    pub(super) fn judge_under_agreement(&self, proposal: &Proposal) -> Result<&Signed<Offer>, Refusal> {
        let offer = self.agreement_for(proposal)?;
        let terms = offer.lent_by(self.me);
        self.check_footing(proposal.consumer())?;
        check_term(offer.expires, proposal.end_by())?;
        self.check_form(proposal, terms)?;
        check_covered(terms, proposal.vo, proposal.is_forwarded())?;
        self.check_charter(proposal)?;
        check_terms(terms, proposal.shape, proposal.duration)?;
        if self.ledger.unstarted.get(&offer.id()).copied().unwrap_or(0) >= terms.open_contracts {
            let reason =
                format!("the agreement allows {} contracts that have not started", terms.open_contracts);
            return Err(Refusal::later("agreement.open-contracts", reason, None));
        }
        if self.ledger.unsettled.get(&proposal.consumer()).is_some_and(|count| *count >= MOST_UNSETTLED) {
            let reason = format!("{MOST_UNSETTLED} receipts are waiting for their countersignature");
            return Err(Refusal::later("ledger.unsettled", reason, None));
        }
        self.check_not_archived(proposal)?;
        self.check_files(proposal)?;
        self.check_account(proposal).map(|()| offer)
    }

    /// A banned site can neither send jobs through others nor bring theirs.
    fn rule_for_senders(&self, proposal: &Proposal) -> Rule {
        let mut rule = self.own_rule(proposal.vo, proposal.path[0]);
        rule.welcome &= proposal.path[1..].iter().all(|site| self.own_rule(proposal.vo, *site).welcome);
        rule
    }

    pub(super) fn check_senders(&self, proposal: &Proposal) -> Result<(), Refusal> {
        check_welcome(&self.rule_for_senders(proposal), &proposal.group, &proposal.user)
    }

    /// The rules that the admin can change, which a guest must still meet when it starts.
    pub(super) fn welcome(&self, proposal: &Proposal) -> Result<Need, Refusal> {
        let fit =
            self.fit_of(proposal).ok_or_else(|| Refusal::never("pool.none", "the site has no such pool"))?;
        let (pool, Proposal { shape, duration, group, user, .. }) = (&self.policy.pools[fit.pool], proposal);
        if let Some(offer) = self.offer_of(proposal) {
            let pool = super::prospects::as_booked(pool, proposal.is_reservation());
            check_guest(&pool, offer.lent_by(self.me), *shape, *duration)?;
        }
        if proposal.grade == Grade::Firm {
            check_firm(pool)?;
        }
        check_all(&self.rule_for_senders(proposal), (group, user), pool, *shape, *duration)?;
        Ok(Need { fits: vec![fit], duration: *duration, not_before: proposal.not_before })
    }

    fn check_form(&self, proposal: &Proposal, terms: &Terms) -> Result<(), Refusal> {
        let never = |rule, reason: &str| Err(Refusal::never(rule, reason));
        let files = proposal
            .work
            .map(|Work { inputs, output_limit, retention, .. }| (inputs, output_limit, retention));
        let (inputs, output_limit, retention) = files.unwrap_or_default();
        if proposal.hops() > 1 && !terms.transit {
            return never("agreement.transit", "the agreement does not allow transit");
        }
        if !proposal.is_prepaid() && !terms.allow(proposal.rates, proposal.preemptible) {
            return never("agreement.rates", "the rates or preemption are outside the agreement's");
        }
        // A site that passes files on keeps none.
        let keeps = proposal.onward.is_empty();
        check_inputs(inputs.filter(|_| keeps).map_or(0, |inputs| inputs.size), self.policy.input_limit)?;
        if keeps && output_limit > self.policy.output_limit || retention > RETENTION {
            return never("files.output", "the job may leave more, or for longer, than the site keeps");
        }
        let skew = self.skew_of(proposal);
        if proposal.permit_by <= self.now
            || proposal.permit_by > self.now + skew * 2 + time_for_permit(inputs)
        {
            let reason = format!("the proposal is stale, or the sites' clocks differ by more than {skew}");
            return Err(Refusal::later("site.clock", reason, None));
        }
        self.check_ahead(proposal)
    }

    pub(super) fn check_ahead(&self, proposal: &Proposal) -> Result<(), Refusal> {
        if proposal.start_by > proposal.permit_by + self.policy.longest_wait * 2 {
            let reason = format!("the site books at most {} ahead", self.policy.longest_wait * 2);
            return Err(Refusal::later("request.ahead", reason, None));
        }
        Ok(())
    }

    /// A job whose pool has left the config still counts against its agreement and its VO.
    pub(super) fn homeless_fit(&self, proposal: &Proposal) -> Fit {
        let mut fit = self.fit_for(proposal.vo, usize::MAX, proposal.shape);
        fit.caps.extend(self.offer_of(proposal).map(|offer| self.cap_under(offer)));
        fit
    }

    /// `None` if the config no longer has the pool.
    pub(super) fn fit_of(&self, proposal: &Proposal) -> Option<Fit> {
        let (index, pool) =
            self.policy.pools.iter().enumerate().find(|(_, pool)| pool.name == proposal.pool)?;
        let mut fit = self.fit_for(proposal.vo, index, proposal.shape);
        fit.caps.extend(proposal.gpu_kind.as_ref().and_then(|kind| Cap::of_gpus(index, pool, kind)));
        if let Some(offer) = self.offer_of(proposal) {
            fit.caps.extend(guest_caps(index, pool, proposal.duration).chain([self.cap_under(offer)]));
            fit.caps.extend(self.needs_lease(&pool.name, proposal.shape).then_some(Cap::Accounts));
        }
        Some(fit)
    }
}
