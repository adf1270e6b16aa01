//! Ledgers agree: no two copies of a document ever differ, and in the end both sites hold all of them.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::Record;
use intertie_protocol::{Hash, Signed, Time};

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Ledgers {
    /// The first copy of each contract's documents, wherever it was written.
    documents: BTreeMap<(Hash, &'static str), Hash>,
    /// The versions of charters that each site has kept. A contract can be neither exported nor recalled without its
    /// charter.
    editions: BTreeSet<(usize, Hash)>,
}

impl Checker for Ledgers {
    fn see(&mut self, _: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        if let Fact::Wrote(records) = fact {
            let id = |record: &Record| {
                if let Record::Edition(one) = record { Some((site, one.id())) } else { None }
            };
            self.editions.extend(records.iter().filter_map(id));
        }
        for contract in entries(fact).map(|entry| &entry.contract) {
            require(self.editions.contains(&(site, contract.proposal.charter)), || {
                format!("contract {} is stored without its charter", contract.id().short())
            })?;
            let documents = [
                ("grant", Some(contract.grant.id())),
                ("permit", contract.permit.as_ref().map(Signed::id)),
                ("receipt", contract.receipt.as_ref().map(Signed::id)),
            ];
            for (kind, id) in documents.into_iter().filter_map(|(kind, id)| Some((kind, id?))) {
                let first = *self.documents.entry((contract.id(), kind)).or_insert(id);
                require(first == id, || format!("contract {} has a second {kind}", contract.id().short()))?;
            }
        }
        Ok(())
    }

    fn conclude(&mut self, sites: &[Seen]) -> Finding {
        agree(sites)
    }
}

pub(super) fn agree(sites: &[Seen]) -> Finding {
    for (one, other) in sites.iter().flat_map(|one| sites.iter().map(move |other| (one, other))) {
        let differs =
            |what, id: &Hash| format!("{} and {} differ on {what} {}", one.name, other.name, id.short());

        for (id, entry) in &one.entries {
            let shared = [entry.contract.consumer(), entry.contract.provider()].contains(&other.id);
            // A contract that lapsed unheard of, in a time that has been archived since, counts for nothing and is
            // not stored.
            let is_void = entry.contract.permit.is_none()
                && other.archived.get(&one.id) > Some(&entry.contract.grant.issued);
            let same = other.entries.get(id).map_or(is_void, |theirs| theirs.contract == entry.contract);
            require(same || !shared, || differs("contract", id))?;
        }
    }
    Ok(())
}
