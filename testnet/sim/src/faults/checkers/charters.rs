//! A VO's charters form one line, whoever keeps it, and a site that has left a VO permits no job of it.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::Record;
use intertie_protocol::{Hash, Span, Time, VoId};

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Charters {
    /// The id of every version of each VO's charter.
    versions: BTreeMap<VoId, BTreeMap<u64, Hash>>,
    /// The sites that have left each VO.
    left: BTreeSet<(usize, VoId)>,
    permits: BTreeSet<Hash>,
}

impl Checker for Charters {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let Fact::Wrote(records) = fact else { return Ok(()) };
        let left_before = self.left.clone();
        for record in *records {
            match record {
                // A version is first written by the site that signs it.
                Record::Charter(charter) => {
                    let (known, name, version) =
                        (self.versions.entry(charter.vo()).or_default(), &charter.name, charter.version);
                    let newest = known.keys().next_back().copied().unwrap_or(0);
                    match known.insert(version, charter.id()) {
                        Some(first) => require(first == charter.id(), || {
                            format!("version {version} of {name} was signed twice")
                        })?,
                        None => require(version > newest, || {
                            format!("version {version} of {name} was signed after version {newest}")
                        })?,
                    }
                }
                Record::Stance(stance) if stance.has_left => drop(self.left.insert((site, stance.vo))),
                Record::Stance(stance) => drop(self.left.remove(&(site, stance.vo))),
                _ => {}
            }
        }
        for contract in entries(fact).map(|entry| &entry.contract) {
            let (proposal, stance) = (&contract.proposal, (site, contract.proposal.vo));
            let is_new = contract
                .permit
                .iter()
                .any(|permit| permit.signer() == sites[site].id && self.permits.insert(permit.id()));
            // A co-allocation or a reservation that is under way may go on, since it takes nothing more from the VO.
            let takes_more = !proposal.is_prepaid() && proposal.added() > Span::ZERO;
            require(
                !(is_new && takes_more && left_before.contains(&stance) && self.left.contains(&stance)),
                || format!("it permits contract {} for a VO that it has left", contract.id().short()),
            )?;
        }
        Ok(())
    }
}
