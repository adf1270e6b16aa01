//! Offline verification of one contract.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Agreement, Certificate, Charter, Contract, Invalid, Keyring, Signed};

/// A contract with all that is needed to check it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    pub certificates: Vec<Signed<Certificate>>,
    pub charter: Signed<Charter>,
    pub agreement: Option<Agreement>,
    pub contract: Contract,
}

impl Evidence {
    /// Checks every signature and every link between the documents. The keyring gives the sites' names.
    pub fn verify(&self) -> Result<Keyring, Invalid> {
        let mut keys = Keyring::default();
        self.certificates.iter().try_for_each(|certificate| keys.add(certificate))?;
        let contract = &self.contract;
        let proposal = &contract.proposal;
        keys.verify(proposal, contract.consumer())?;
        require(proposal.path.last() == Some(&contract.consumer()), "the path does not end at the consumer")?;
        contract.verify_grant(&keys)?;

        self.charter.verify_root()?;
        let named = self.charter.id() == proposal.charter && self.charter.vo() == proposal.vo;
        require(named, "the contract names another charter")?;
        require(
            self.charter.vouchers.contains(&proposal.path[0]),
            "the home site may not vouch for this VO",
        )?;
        self.verify_agreement(&keys)?;

        contract.permit.iter().try_for_each(|permit| contract.verify_permit(permit, &keys))?;
        let original = contract.original.as_ref();
        contract.receipt.iter().try_for_each(|receipt| contract.verify_receipt(receipt, original, &keys))?;
        require(original.is_none() || contract.receipt.is_some(), "a further receipt backs none")?;
        contract.received.iter().try_for_each(|received| contract.verify_received(received, &keys))?;
        Ok(keys)
    }

    fn verify_agreement(&self, keys: &Keyring) -> Result<(), Invalid> {
        let (consumer, provider) = (self.contract.consumer(), self.contract.provider());
        let proposal = &self.contract.proposal;
        let named = proposal.agreement == self.agreement.as_ref().map(Agreement::id);
        require(named, "the contract names another agreement")?;
        let Some(agreement) = &self.agreement else {
            return require(consumer == provider, "a contract between two sites needs an agreement");
        };
        agreement.verify(keys)?;
        require(agreement.offer.is_between(consumer, provider), "the agreement is between other sites")?;
        let terms = agreement.offer.lent_by(provider);
        require(terms.transit || proposal.hops() == 1, "the agreement does not allow transit")?;
        require(terms.covers(proposal.vo, proposal.is_forwarded()), "the agreement does not cover the VO")?;
        require(
            proposal.shape.total().within(terms.at_once),
            "the contract is larger than the agreement allows",
        )?;
        require(proposal.duration <= terms.longest, "the contract is longer than the agreement allows")?;
        require(proposal.end_by() <= agreement.offer.expires, "the contract outlasts the agreement")?;
        require(
            proposal.is_prepaid() || terms.allow(proposal.rates, proposal.preemptible),
            "the contract's rates or preemption are outside the agreement's",
        )
    }
}
