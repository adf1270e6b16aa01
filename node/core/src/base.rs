//! The machines on which every contract and job rests, and the questions that take several of them to answer.

use std::collections::BTreeSet;

use intertie_policy::{Bug, Fit, Planner, is_planted};
use intertie_protocol::{
    Card, Contract, Evidence, Offer, Proposal, Refusal, RuleName, Shape, Signed, SiteId, Span, Time, VoId,
};

use crate::accounts::Accounts;
use crate::agreements::Agreements;
use crate::capacity::{Capacity, Holder};
use crate::context::Context;
use crate::contracts::OpenContracts;
use crate::deadlines::{END_MARGIN, skew_over};
use crate::ids::ContractId;
use crate::paths::{Path, paths_under};
use crate::peers::{Contact, Peers};
use crate::records::Entry;
use crate::restore::Restore;
use crate::routes::Routes;
use crate::vos::Vos;

/// The machines that know nothing of the provider, the consumer or the jobs. Each machine may use only the machines that are
/// listed before it.
pub(crate) struct Base {
    pub(crate) cx: Context,
    pub(crate) peers: Peers,
    pub(crate) restore: Restore,
    pub(crate) contracts: OpenContracts,
    pub(crate) agreements: Agreements,
    pub(crate) vos: Vos,
    pub(crate) capacity: Capacity,
    pub(crate) accounts: Accounts,
    pub(crate) routes: Routes,
}

impl Base {
    /// The terms that are in force with the site now.
    pub(crate) fn active_with(&self, site: SiteId) -> impl Iterator<Item = &Signed<Offer>> {
        self.agreements.active_with(site, self.cx.now)
    }

    pub(crate) fn paths_under<'a>(&'a self, offer: &'a Signed<Offer>) -> impl Iterator<Item = Path<'a>> {
        paths_under(&self.cx, &self.peers, &self.agreements, offer)
    }

    /// Returns the planner so that it can be changed, and notes that partners' adverts may need updating.
    pub(crate) fn plan(&mut self) -> &mut Planner<Holder> {
        self.capacity.plan(&mut self.cx)
    }

    /// Returns what a shape takes in the pool with this index, which the config may no longer have.
    pub(crate) fn fit_for(&self, vo: VoId, is_guest: bool, pool: usize, shape: Shape) -> Fit {
        let maintenance =
            self.capacity.maintenance(self.cx.config.pools.get(pool).map(|pool| &pool.name), is_guest);
        self.vos.fit_for(vo, is_guest, maintenance, pool, shape)
    }

    /// The entry of any contract, from the store if it is settled.
    pub(crate) fn look_up(&self, id: ContractId) -> Option<Entry> {
        self.contracts.look_up(&self.cx, id)
    }

    pub(crate) fn is_frozen(&self, id: ContractId) -> bool {
        self.restore.is_frozen(self.contracts.entry(id))
    }

    pub(crate) fn check_forward(&self, vo: VoId, site: SiteId) -> Result<(), Refusal> {
        self.vos.check_forward(&self.cx.config, &self.peers, &self.agreements, vo, site)
    }

    /// Refuses a partner whose clock is too far off. A measurement may be wrong by half of its round trip.
    pub(crate) fn check_skew(&self, site: SiteId) -> Result<(), Refusal> {
        let Some(&Contact { round_trip: Some(round_trip), offset: Some(offset), .. }) =
            self.peers.contact(site)
        else {
            return Ok(());
        };
        let apart = Span(offset.unsigned_abs().saturating_sub(round_trip / 2000));
        let skews = self.active_with(site).map(|offer| offer.skew);
        let Some(skew) = skews.take_while(|_| apart > Span::ZERO).filter(|skew| apart > *skew).min() else {
            return Ok(());
        };
        let reason = format!(
            "the clock of {} is {} {} that of {}, and their agreement allows {skew}; set both clocks",
            self.peers.name_of(site),
            Span::seconds(offset.unsigned_abs().div_ceil(1000)),
            if offset > 0 { "ahead of" } else { "behind" },
            self.peers.name_of(self.cx.me),
        );
        Err(Refusal::later(RuleName::SiteClock, reason, None))
    }

    /// Whether a new contract can be made with a partner, in either role.
    pub(crate) fn check_footing(&self, site: SiteId) -> Result<(), Refusal> {
        self.restore.check_heard(&self.peers, site)?;
        if is_planted(Bug::SkewIgnored) { Ok(()) } else { self.check_skew(site) }
    }

    /// Whether a partner can be asked for anything now.
    pub(crate) fn check_reachable(&self, site: SiteId) -> Result<(), Refusal> {
        if !self.cx.is_connected(site) {
            return Err(Refusal::later(RuleName::SiteUnreachable, "cannot be reached", None));
        }
        self.check_footing(site)
    }

    /// How far the clocks at the two ends of a proposal's chain may differ.
    pub(crate) fn skew_of(&self, proposal: &Proposal) -> Span {
        skew_over(
            proposal.hops(),
            self.agreements.offer_of(proposal).map_or(Offer::DEFAULT_SKEW, |offer| offer.skew),
        )
    }

    /// Returns the time, by this site's clock, at which a job under the contract is surely over by the other site's clock
    /// too. A site that has just started allows a moment more for news of the job to arrive.
    pub(crate) fn surely_over(&self, proposal: &Proposal) -> Time {
        (proposal.end_by() + self.skew_of(proposal) * 2).max(self.cx.opened) + END_MARGIN
    }

    /// The notice that the contract's agreement gives a job before it is preempted.
    pub(crate) fn notice_for(&self, id: ContractId) -> Span {
        self.agreements.offer_of(self.contracts.proposal(id)).map_or(Span::ZERO, |offer| offer.notice)
    }

    /// Returns the sites with which an agreement is in force, and the former partners that still have unsettled contracts.
    pub(crate) fn present_partners(&self) -> Vec<SiteId> {
        let (mut present, former): (BTreeSet<_>, BTreeSet<_>) =
            self.peers.known().partition(|site| self.agreements.is_active_with(*site, self.cx.now));
        if !former.is_empty() {
            let parties = self.contracts.live().map(|entry| entry.contract.other(self.cx.me));
            present.extend(parties.filter(|site| former.contains(site)));
        }
        present.into_iter().take(Card::MOST_PARTNERS).collect()
    }

    /// The card of this site, of a member, or of a site beyond a partner.
    pub(crate) fn card_beyond(&self, site: SiteId) -> Option<Card> {
        let signed = if site == self.cx.me {
            Some(self.peers.own_card().clone())
        } else {
            self.peers.card_of(&self.cx, site)
        };
        let beyond =
            || self.peers.reaches().find(|reach| reach.host() == Some(site)).map(|reach| &reach.card);
        signed.as_deref().or_else(beyond).cloned()
    }

    /// A contract with all that is needed to check it offline.
    pub(crate) fn evidence(&self, id: ContractId) -> Option<Evidence> {
        let contract = self.look_up(id)?.contract;
        // Any site on the route may have signed a part of it, such as a sublease.
        let sites = contract.proposal.route();
        Some(Evidence {
            certificates: sites
                .into_iter()
                .flat_map(|site| self.peers.keys().certificates(site))
                .cloned()
                .collect(),
            charter: self.vos.charter_version(&self.cx, contract.proposal.vo, contract.proposal.charter)?,
            agreement: contract.proposal.agreement.and_then(|id| self.agreements.get(id)).cloned(),
            contract,
        })
    }
}

/// Returns when the files of a contract with a receipt are given up. The files of a job that ran at its own home are never
/// given up, however long the daemon was down.
pub(crate) fn retained_until(contract: &Contract) -> Option<Time> {
    let ended = contract.receipt.as_ref()?.outcome.ended.min(contract.proposal.end_by() + END_MARGIN);
    let until = ended + contract.proposal.work?.retention;
    Some(if contract.provider() == contract.consumer() { Time::NEVER } else { until })
}
