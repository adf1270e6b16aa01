//! A chain is whole: a site in between holds both contracts, repeats the host's receipt, and never pays more than
//! it gets. No job goes further than its user and each site allow.

use std::collections::BTreeSet;

use intertie_protocol::{Hash, Time};

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Chains {
    granted: BTreeSet<Hash>,
}

impl Checker for Chains {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let own = &sites[site];
        let passed_on =
            entries(fact).map(|entry| &entry.contract).filter(|one| !one.proposal.onward.is_empty());
        for contract in passed_on.filter(|contract| contract.provider() == own.id) {
            let (proposal, id) = (&contract.proposal, contract.id().short());
            let backing = contract.grant.downstream.and_then(|downstream| own.entries.get(&downstream));
            let backing =
                &backing.ok_or(format!("contract {id} is granted without the one that backs it"))?.contract;
            let is_faithful =
                (backing.provider(), backing.proposal.job) == (proposal.onward[0], proposal.job);
            require(is_faithful, || format!("contract {id} is backed by one for another job or site"))?;
            require(backing.proposal.rates.within(proposal.rates), || {
                format!("contract {id} is passed on at a loss")
            })?;
            if let Some(receipt) = &contract.receipt {
                let repeats =
                    backing.receipt.as_ref().is_some_and(|further| further.outcome == receipt.outcome);
                require(repeats, || format!("contract {id} has a receipt that its host did not give"))?;
            }
            if self.granted.insert(contract.id()) {
                let chain = [&proposal.path[..], &[own.id], &proposal.onward].concat();
                require(BTreeSet::from_iter(&chain).len() == chain.len(), || {
                    format!("contract {id} goes in a loop")
                })?;
                require(chain.len() <= own.policy.federation.hops + 1, || {
                    format!("contract {id} has too many hops")
                })?;
                // A part is stored only with its permit.
                let job = sites.iter().find_map(|home| home.jobs.get(&proposal.job));
                require(job.map_or(proposal.appointment.is_some(), |job| job.request.transit), || {
                    format!("contract {id} passes on a job without transit")
                })?;
            }
        }
        Ok(())
    }
}
