//! A site can leave on its own: it grants nothing under an agreement that it knows to be ended or amended, nothing
//! under a sublease that it has revoked, and nothing while it is drained or that would run into its maintenance.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use intertie_core::{Drain, Record};
use intertie_protocol::{Hash, Paper, SiteId, Span, Time};

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

/// What the sites had stored before the batch that is being checked.
#[derive(Default)]
pub(super) struct Leaving {
    granted: BTreeSet<Hash>,
    revoked: BTreeSet<(usize, Hash)>,
    drains: BTreeMap<usize, Vec<Drain>>,
    /// The lowest version of a series with a partner that still holds.
    lowest: BTreeMap<(usize, SiteId, Hash), u32>,
}

impl Checker for Leaving {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let (own, Fact::Wrote(records)) = (&sites[site], fact) else { return Ok(()) };
        let changes_drains = records.iter().any(|record| matches!(record, Record::Drains(_)));
        let provided =
            entries(fact).map(|entry| &entry.contract).filter(|contract| contract.provider() == own.id);
        for contract in
            provided.filter(|contract| contract.consumer() != own.id && self.granted.insert(contract.id()))
        {
            let (proposal, id) = (&contract.proposal, contract.id().short());
            let offer =
                proposal.agreement.and_then(|id| own.agreements.get(&id)).map(|agreement| &agreement.offer);
            let holds = offer.is_none_or(|offer| {
                self.lowest
                    .get(&(site, contract.consumer(), offer.series))
                    .is_none_or(|lowest| offer.version >= *lowest)
            });
            require(holds || proposal.is_prepaid(), || {
                format!("contract {id} is granted under an agreement that is over")
            })?;
            // A job that passes through was taken on when its proposal came.
            let applies = |drain: &Drain| drain.pool.as_ref().is_none_or(|pool| *pool == proposal.pool);
            // Even the earliest and the latest start that the contract allows would run into the maintenance.
            let overlaps = |drain: &Drain| {
                let first = proposal.not_before.max(contract.grant.issued);
                let is_caught = |closed: &Range<Time>| {
                    closed.start < first + proposal.duration && proposal.start_by < closed.end
                };
                drain.window.as_ref().is_none_or(|closed| {
                    is_caught(closed) && first < closed.end && proposal.amends().is_none()
                })
            };
            let is_drained = self
                .drains
                .get(&site)
                .is_some_and(|all| all.iter().any(|drain| applies(drain) && overlaps(drain)))
                && proposal.onward.is_empty();
            let is_revoked = proposal.sublease().is_some_and(|one| self.revoked.contains(&(site, one.id())));
            require(!is_revoked, || format!("contract {id} is granted under a sublease that is revoked"))?;
            // What has been reserved stays its holder's to use, and to give back.
            let is_new = proposal.within().is_none() && proposal.added() > Span::ZERO;
            require(changes_drains || !is_drained || !is_new, || {
                format!("contract {id} is granted in a drain")
            })?;
        }
        for record in *records {
            let (paper, series, version) = match record {
                Record::Paper(paper @ Paper::Termination(ended)) => (paper, ended.series, u32::MAX),
                Record::Paper(paper @ Paper::Agreement(new)) => (paper, new.offer.series, new.offer.version),
                Record::Subleased(one) if one.is_revoked => {
                    self.revoked.insert((site, one.sublease.id()));
                    continue;
                }
                Record::Drains(drains) => {
                    self.drains.insert(site, drains.clone());
                    continue;
                }
                _ => continue,
            };
            let lowest = self.lowest.entry((site, paper.other(own.id), series)).or_default();
            *lowest = version.max(*lowest);
        }
        Ok(())
    }
}
