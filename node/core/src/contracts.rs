//! The stored entries of the contracts that are not yet settled, in either role.
//!
//! This holds only what is stored. The provider and the consumer each keep the state of their own side.

mod subleases;

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Contract, Hash, Proposal, Signed, SiteId};

use crate::context::Context;
use crate::ids::{ContractId, ReservationId};
use crate::records::{Entry, Subleased};
use crate::table::Table;

#[derive(Default)]
pub(crate) struct OpenContracts {
    entries: Table<ContractId, Entry>,
    edits: u64,
    /// The contracts for reservations, each paired with the id that its reservation has at the host.
    reserved: BTreeSet<(ReservationId, ContractId)>,
    /// The subleases that this site has signed, by their ids.
    subleases: BTreeMap<Hash, Subleased>,
}

impl OpenContracts {
    /// Returns the entry of a contract that is in memory. A settled contract stays in memory until the end of its batch.
    pub(crate) fn get(&self, id: ContractId) -> Option<&Entry> {
        self.entries.get(&id)
    }

    /// The entry of a contract that is known to be here.
    pub(crate) fn entry(&self, id: ContractId) -> &Entry {
        &self.entries[&id]
    }

    pub(crate) fn proposal(&self, id: ContractId) -> &Signed<Proposal> {
        &self.entry(id).contract.proposal
    }

    /// The entry of any contract, from the store if it is settled.
    pub(crate) fn look_up(&self, cx: &Context, id: ContractId) -> Option<Entry> {
        self.get(id).cloned().or_else(|| cx.store.entry(id))
    }

    /// The entries that are not settled.
    pub(crate) fn live(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().filter(|entry| entry.is_live())
    }

    /// The entries that have no receipt.
    pub(crate) fn unended(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().filter(|entry| entry.contract.receipt.is_none())
    }

    pub(crate) fn is_unended(&self, id: ContractId) -> bool {
        self.get(id).is_some_and(|entry| entry.contract.receipt.is_none())
    }

    /// A contract that `consumer` has for the reservation.
    pub(crate) fn reservation(&self, id: ReservationId, consumer: SiteId) -> Option<&Contract> {
        let all = self.reserved.range((id, Hash([0; 32]))..=(id, Hash([u8::MAX; 32])));
        all.map(|(_, id)| &self.entry(*id).contract).find(|contract| contract.consumer() == consumer)
    }

    /// A count that rises with each change to a contract.
    pub(crate) fn edits(&self) -> u64 {
        self.edits
    }

    fn index(&mut self, contract: &Contract) {
        if contract.proposal.is_reservation() {
            self.reserved.insert((contract.last().tenancy(), contract.id()));
        }
    }

    /// Adds an entry that is already stored.
    pub(crate) fn restore(&mut self, entry: Entry) {
        self.index(&entry.contract);
        self.entries.restore(entry.contract.id(), entry);
    }

    pub(crate) fn insert(&mut self, entry: Entry) {
        self.edits += 1;
        self.index(&entry.contract);
        self.entries.insert(entry.contract.id(), entry);
    }

    /// Returns the entry so that it can be changed. It is written with the present batch.
    pub(crate) fn edit(&mut self, id: ContractId) -> &mut Entry {
        self.edits += 1;
        self.entries.edit(id)
    }

    /// Gives each entry that has changed to `write`, and removes the settled entries from memory.
    pub(crate) fn flush(&mut self, mut write: impl FnMut(&Entry)) {
        self.entries.flush(Entry::is_live, |entry| {
            if !entry.is_live() {
                self.reserved.remove(&(entry.contract.last().tenancy(), entry.contract.id()));
            }
            write(entry)
        });
    }
}
