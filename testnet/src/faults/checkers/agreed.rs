//! No agreement, no service.

use intertie_protocol::Time;

use super::{Checker, Finding, Seen, entries, require};
use crate::sim::Fact;

pub(super) struct Agreed;

impl Checker for Agreed {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let host = &sites[site];
        if let Fact::Began(proposal, _) = fact {
            let home = sites.iter().find(|home| home.id == proposal.path[0]);
            let permit = home.and_then(|home| home.entries.get(&proposal.id())?.contract.permit.as_ref());
            return require(permit.is_some(), || {
                format!("contract {} started without its home's permit", proposal.id().short())
            });
        }
        let guests =
            entries(fact).map(|entry| &entry.contract).filter(|contract| contract.consumer() != host.id);
        for contract in guests {
            let proposal = &contract.proposal;
            let offer =
                proposal.agreement.and_then(|id| host.agreements.get(&id)).map(|agreement| &agreement.offer);
            let covered = offer.is_some_and(|offer| {
                let terms = offer.lent_by(host.id);
                offer.is_between(host.id, contract.consumer())
                    && terms.vos.contains(&proposal.vo)
                    && proposal.shape.total().within(terms.at_once)
                    && proposal.start_by + proposal.duration <= offer.expires
            });
            require(covered, || {
                format!("contract {} was granted, and no agreement covers it", contract.id().short())
            })?;
        }
        Ok(())
    }
}
