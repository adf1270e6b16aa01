//! A contract as one of its two sites stores it.

use std::sync::Arc;

use intertie_policy::Slot;
use intertie_protocol::{Contract, Hash, Task, Time, Wish};

/// A contract in the ledger, with what only this site needs to know about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub contract: Contract,
    pub wish: Wish,
    /// At the provider, from the permit until the receipt.
    pub task: Option<Arc<Task>>,
    /// At the provider, from the launch until its files are given up. No wrapper exists before this is durable.
    pub slot: Option<Slot>,
    /// At the provider: where a job's appointment is booked, from the grant on.
    pub booked: Option<Slot>,
    /// At the provider: when a job that has had its notice is preempted.
    pub reclaim_at: Option<Time>,
    /// At a site that passes the job on: the contract that this one backs.
    pub upstream: Option<Hash>,
    /// It comes from a restored store or from a partner's ledger, and starts nothing.
    pub is_doubted: bool,
    /// At the provider: what its admin has said in ending the contract.
    pub dismissal: Option<String>,
}

impl Entry {
    /// Whether a backend may hold its job.
    pub fn is_launched(&self) -> bool {
        self.slot.is_some() && self.contract.receipt.is_none()
    }

    pub const KIND: u8 = b'c';

    pub fn new(contract: Contract) -> Self {
        Self {
            contract,
            wish: Wish::Run,
            task: None,
            slot: None,
            booked: None,
            reclaim_at: None,
            upstream: None,
            is_doubted: false,
            dismissal: None,
        }
    }

    /// What runs comes first, and then what cannot move.
    pub(crate) fn booking_order(&self) -> (u8, Time) {
        let proposal = &self.contract.proposal;
        (self.slot.as_ref().map_or(1 + u8::from(proposal.appointment.is_none()), |_| 0), proposal.start_by)
    }

    pub fn is_live(&self) -> bool {
        self.contract.received.is_none()
    }

    /// Whether the provider has no more need of what the launch left.
    pub fn is_purged(&self) -> bool {
        !self.is_live() || self.slot.is_none() && self.contract.receipt.is_some()
    }
}
