//! What a site remembers of the contracts that have left its store.

use std::collections::BTreeMap;

use intertie_protocol::{Contract, Offer, Proposal, Refusal, SiteId, Time, Totals};
use serde::{Deserialize, Serialize};

use super::{Record, Site};

/// All the contracts with one site, or with itself, that were granted before a time.
///
/// A ledger file holds this as JSON, so the names of its fields and of those of `Totals` must stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Archived {
    pub partner: SiteId,
    pub before: Time,
    /// None of their proposals could be granted after this.
    pub lapsed: Time,
    pub lent: Totals,
    pub borrowed: Totals,
}

impl Archived {
    pub fn add(&mut self, contract: &Contract) {
        let totals = if contract.consumer() == self.partner { &mut self.lent } else { &mut self.borrowed };
        *totals = totals.plus(Totals::of(contract));
        self.lapsed = self.lapsed.max(contract.proposal.permit_by);
    }
}

impl Site {
    pub fn archived(&self, partner: SiteId) -> Archived {
        let (before, lapsed, lent, borrowed) = Default::default();
        self.archived.get(&partner).copied().unwrap_or(Archived { partner, before, lapsed, lent, borrowed })
    }

    pub fn all_archived(&self) -> impl Iterator<Item = &Archived> {
        self.archived.values()
    }

    pub fn is_archived(&self, contract: &Contract) -> bool {
        contract.grant.issued < self.archived(contract.other(self.me)).before
    }

    /// A proposal that is repeated after its contract was archived must not get a second one.
    pub(super) fn check_not_archived(&self, proposal: &Proposal) -> Result<(), Refusal> {
        let stale = || Refusal::later("site.clock", "the proposal is older than the site's archive", None);
        (proposal.permit_by > self.archived(proposal.consumer()).lapsed).then_some(()).ok_or_else(stale)
    }

    /// For each site, how far its archive could reach towards `before`: up to the first contract that is not settled.
    /// The driver must also stop at the first contract on which the partner's ledger differs, since a site can no longer
    /// send its countersignature for a contract that has left its store. So a partner that is away is left out.
    pub fn archivable(&self, before: Time) -> BTreeMap<SiteId, Time> {
        let is_in_step = |site: &SiteId| self.peers.is_connected(*site) && self.check_footing(*site).is_ok();
        let partners = self.peers.known.keys().copied().filter(is_in_step);
        let mut reach: BTreeMap<_, _> =
            partners.chain([self.me]).map(|site| (site, before.min(self.now))).collect();
        // What a partner's clock dates earlier, or its grant that is on its way, must not fall behind the line.
        for (site, until) in &mut reach {
            let unmeasured = if *site == self.me { 0 } else { -(Offer::DEFAULT_SKEW.0 as i64) };
            let offset =
                self.peers.contacts.get(site).and_then(|contact| contact.offset).unwrap_or(unmeasured);
            *until = (*until).min(Time(self.now.0.saturating_add_signed(offset.min(0))));
        }
        let granted =
            self.live_entries().map(|entry| &entry.contract).map(|one| (&one.proposal, one.grant.issued));
        let passed_on = self.forwarding.pending.values().map(|(_, sent)| sent);
        let asked = self.queue.unanswered.values().chain(passed_on).map(|sent| (sent, Time(0)));
        for (proposal, since) in granted.chain(asked) {
            let partner =
                if proposal.consumer() == self.me { proposal.provider } else { proposal.consumer() };
            let since = if since == Time(0) {
                proposal.not_before.min(self.now - self.skew_of(proposal))
            } else {
                since
            };
            reach.entry(partner).and_modify(|until| *until = since.min(*until));
        }
        reach
    }

    /// For when the contracts are safely elsewhere. The driver then deletes them.
    pub fn note_archived(&mut self, archived: Archived) {
        self.effects.records.push(Record::Archived(archived));
        self.archived.insert(archived.partner, archived);
    }
}
