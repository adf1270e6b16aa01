//! Who owes whom: totals over settled contracts, and a statement of them that both sites sign.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Contract, Document, Hash, Invalid, Keyring, Signed, SiteId, Time};

/// Sums over contracts. They wrap around, so that what was added can always be taken out again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub contracts: u64,
    /// What was booked, times the milliseconds for which it was held.
    pub cpu_ms: u64,
    pub gpu_ms: u64,
    /// In millionths of a credit.
    pub cost: u64,
    /// The exclusive or of the receipts' ids.
    pub digest: [u8; 32],
}

impl Totals {
    /// Nothing until the contract has a receipt. Nor for one that lapsed without a permit: its consumer may first hear
    /// of that when it has archived the time, and then cannot tell whether it has counted it.
    pub fn of(contract: &Contract) -> Self {
        let Some(receipt) = contract.receipt.as_ref().filter(|receipt| receipt.permit.is_some()) else {
            return Self::default();
        };
        let (held, amount) = (contract.proposal.held(&receipt.outcome), contract.proposal.billed());
        Self {
            contracts: 1,
            cpu_ms: amount.cpus.saturating_mul(held.0),
            gpu_ms: amount.gpus.saturating_mul(held.0),
            cost: receipt.cost,
            digest: receipt.id().0,
        }
    }

    fn zip(self, other: Self, f: fn(u64, u64) -> u64) -> Self {
        Self {
            contracts: f(self.contracts, other.contracts),
            cpu_ms: f(self.cpu_ms, other.cpu_ms),
            gpu_ms: f(self.gpu_ms, other.gpu_ms),
            cost: f(self.cost, other.cost),
            digest: std::array::from_fn(|index| self.digest[index] ^ other.digest[index]),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        self.zip(other, u64::wrapping_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.zip(other, u64::wrapping_sub)
    }
}

/// All that is settled between two sites since they met, as the signer holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statement {
    pub partner: SiteId,
    pub issued: Time,
    pub lent: Totals,
    pub borrowed: Totals,
    /// What the partner has paid the signer outside Intertie, and no earlier statement names.
    pub paid: u64,
    /// What the partner owes the signer after every payment, this one too; below zero, the signer owes.
    pub balance: i128,
}

impl Document for Statement {
    const TAG: &'static str = "intertie/statement/1";
}

/// The partner's word that its own ledger says the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endorsement {
    pub statement: Hash,
}

impl Document for Endorsement {
    const TAG: &'static str = "intertie/endorsement/1";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settlement {
    pub statement: Signed<Statement>,
    pub endorsement: Signed<Endorsement>,
}

impl Settlement {
    pub fn verify(&self, keys: &Keyring) -> Result<(), Invalid> {
        keys.verify(&self.statement, self.statement.signer())?;
        keys.verify(&self.endorsement, self.statement.partner)?;
        require(self.endorsement.statement == self.statement.id(), "the endorsement is for another statement")
    }
}

/// Ends an exported ledger, so that nothing can be left out of the file or added to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seal {
    pub issued: Time,
    /// The hash of all that comes before it.
    pub content: Hash,
}

impl Document for Seal {
    const TAG: &'static str = "intertie/seal/1";
}
