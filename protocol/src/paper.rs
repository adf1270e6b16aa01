//! What two sites sign about their relationship. Each is a fact that no later one undoes, so two sites that hold
//! the same papers draw the same conclusions, in whatever order they came.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Agreement, Document, Hash, Invalid, Keyring, Offer, Refusal, Settlement, Signed, SiteId, Time};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Paper {
    Offer(Signed<Offer>),
    Agreement(Agreement),
    Decline(Signed<Decline>),
    Termination(Signed<Termination>),
    Settlement(Settlement),
}

/// Closes an offer: its partner rejects it, or its signer withdraws it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decline {
    pub partner: SiteId,
    pub offer: Hash,
    pub issued: Time,
    pub refusal: Refusal,
}

impl Document for Decline {
    const TAG: &'static str = "intertie/decline/1";

    fn check(&self) -> Result<(), Invalid> {
        require(self.refusal.is_brief(), "a refusal's text is too long")
    }
}

/// Ends every version of an agreement. One signature is enough.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Termination {
    pub partner: SiteId,
    pub series: Hash,
    pub issued: Time,
    /// Whether the signer ends its guests after the agreement's notice, instead of letting them finish.
    pub evicts: bool,
    pub reason: String,
}

impl Document for Termination {
    const TAG: &'static str = "intertie/termination/1";

    fn check(&self) -> Result<(), Invalid> {
        require(self.reason.len() <= Offer::LONGEST_NOTE, "a reason is longer than 1024 bytes")
    }
}

impl Paper {
    /// The id of the last signature on it.
    pub fn id(&self) -> Hash {
        match self {
            Self::Offer(offer) => offer.id(),
            Self::Agreement(agreement) => agreement.acceptance.id(),
            Self::Decline(decline) => decline.id(),
            Self::Termination(termination) => termination.id(),
            Self::Settlement(settlement) => settlement.endorsement.id(),
        }
    }

    /// The first signer, and the other site.
    pub fn parties(&self) -> (SiteId, SiteId) {
        match self {
            Self::Offer(offer) | Self::Agreement(Agreement { offer, .. }) => (offer.signer(), offer.partner),
            Self::Decline(decline) => (decline.signer(), decline.partner),
            Self::Termination(termination) => (termination.signer(), termination.partner),
            Self::Settlement(Settlement { statement, .. }) => (statement.signer(), statement.partner),
        }
    }

    /// The party that is not `site`.
    pub fn other(&self, site: SiteId) -> SiteId {
        let (signer, partner) = self.parties();
        if signer == site { partner } else { signer }
    }

    pub fn verify(&self, keys: &Keyring) -> Result<(), Invalid> {
        let (signer, partner) = self.parties();
        require(signer != partner, "a paper needs two sites")?;
        match self {
            Self::Offer(offer) => keys.verify(offer, signer),
            Self::Agreement(agreement) => agreement.verify(keys),
            Self::Decline(decline) => keys.verify(decline, signer),
            Self::Termination(termination) => keys.verify(termination, signer),
            Self::Settlement(settlement) => settlement.verify(keys),
        }
    }
}
