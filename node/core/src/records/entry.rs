//! A contract as one of its two sites stores it.

use std::sync::Arc;

use intertie_policy::Slot;
use intertie_protocol::{Contract, Hash, Task, Time, Wish};

/// A contract in the ledger, with what only this site needs to know about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub contract: Contract,
    pub wish: Wish,
    /// The job's task. Only the provider keeps it here, from the permit until the receipt.
    pub task: Option<Arc<Task>>,
    /// The time and the nodes that the job was launched with. The provider keeps this from the launch until the job's files
    /// are given up. No wrapper exists before this is durable.
    pub slot: Option<Slot>,
    /// The time and the nodes that are booked for a job with a set start. The provider keeps this from the grant on.
    pub booked: Option<Slot>,
    /// The time at which the provider preempts a job or reservation that has had its notice.
    pub reclaim_at: Option<Time>,
    /// The id of the upstream contract that this contract backs. It is set only at a site that passes the job on.
    pub upstream: Option<Hash>,
    /// Whether the entry comes from a restored store or from a partner's ledger. Such a contract starts nothing.
    pub is_doubted: bool,
    /// The words for the receipt, if an admin of the provider has cancelled the contract. They include the admin's reason.
    pub dismissal: Option<String>,
    /// Whether an admin has given up waiting for the other site to settle the contract.
    pub is_written_off: bool,
}

impl Entry {
    /// Whether a backend may hold the contract's job.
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
            is_written_off: false,
        }
    }

    /// Returns the key by which contracts are sorted when they are booked again. Launched jobs come first, then
    /// appointments, which cannot move, and then all other contracts.
    pub(crate) fn booking_order(&self) -> (u8, Time) {
        let proposal = &self.contract.proposal;
        (self.slot.as_ref().map_or(1 + u8::from(proposal.appointment.is_none()), |_| 0), proposal.start_by)
    }

    pub fn is_live(&self) -> bool {
        self.contract.received.is_none() && !self.is_written_off
    }

    /// Whether the provider has no more need of what the launch left.
    pub fn is_purged(&self) -> bool {
        !self.is_live() || self.slot.is_none() && self.contract.receipt.is_some()
    }
}
