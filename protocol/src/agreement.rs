//! Standing terms between two sites, and the invitation that leads to them.

use serde::{Deserialize, Serialize};

use crate::card::check_addresses;
use crate::signed::require;
use crate::{Certificate, Document, Hash, Invalid, Keyring, Signed, SiteId, Span, Terms, Time, VoId};

/// One site's half of an agreement. Its id is the agreement's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub partner: SiteId,
    /// What the signer lends.
    pub give: Terms,
    /// What the signer may borrow.
    pub take: Terms,
    pub issued: Time,
    /// No contract may end later.
    pub expires: Time,
    /// How far the two sites' clocks may differ.
    pub skew: Span,
    /// The warning that a preemptible guest gets.
    pub notice: Span,
    pub invitation: Option<Hash>,
    /// Shared by an agreement, the offers that led to it, and its amendments.
    pub series: Hash,
    /// Rises with each offer of a series.
    pub version: u32,
    /// How many counter-offers have led to this one.
    pub round: u8,
    /// For the partner's admin.
    pub note: String,
}

impl Offer {
    pub const DEFAULT_SKEW: Span = Span::seconds(60);
    /// In bytes.
    pub const LONGEST_NOTE: usize = 1024;
    /// How long an offer can be accepted.
    pub const OPEN_FOR: Span = Span::days(14);
}

impl Document for Offer {
    const TAG: &'static str = "intertie/offer/1";

    fn check(&self) -> Result<(), Invalid> {
        require(self.skew <= Span::hours(1), "the skew is more than an hour")?;
        // Home cannot see the agreements further on, and must know when a forwarded job is surely over.
        let transit = self.give.transit || self.take.transit;
        require(!transit || self.skew <= Self::DEFAULT_SKEW, "transit needs a skew of at most 60 s")?;
        require(self.note.len() <= Self::LONGEST_NOTE, "a note is longer than 1024 bytes")?;
        self.give.check().and(self.take.check())
    }
}

/// The partner's half of an agreement.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acceptance {
    pub offer: Hash,
    pub issued: Time,
}

impl Document for Acceptance {
    const TAG: &'static str = "intertie/acceptance/1";
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agreement {
    pub offer: Signed<Offer>,
    pub acceptance: Signed<Acceptance>,
}

impl Signed<Offer> {
    /// Of two offers of a series the higher prevails, also where they have crossed.
    pub fn rank(&self) -> (u32, Hash) {
        (self.version, self.id())
    }

    /// The party that is not `site`.
    pub fn other(&self, site: SiteId) -> SiteId {
        if self.signer() == site { self.partner } else { self.signer() }
    }

    pub fn is_between(&self, one: SiteId, other: SiteId) -> bool {
        [(one, other), (other, one)].contains(&(self.signer(), self.partner))
    }

    /// What the party `provider` lends.
    pub fn lent_by(&self, provider: SiteId) -> &Terms {
        if self.signer() == provider { &self.give } else { &self.take }
    }
}

impl Agreement {
    pub fn id(&self) -> Hash {
        self.offer.id()
    }

    pub fn verify(&self, keys: &Keyring) -> Result<(), Invalid> {
        require(self.offer.signer() != self.offer.partner, "an agreement needs two sites")?;
        keys.verify(&self.offer, self.offer.signer())?;
        keys.verify(&self.acceptance, self.offer.partner)?;
        require(self.acceptance.offer == self.offer.id(), "the acceptance is for another offer")
    }
}

/// A promise to accept one matching offer from whoever holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invitation {
    pub certificate: Signed<Certificate>,
    pub addresses: Vec<String>,
    /// Makes the invitation's id unguessable.
    pub secret: [u8; 16],
    pub expires: Time,
    /// What the inviter lends.
    pub give: Terms,
    pub take: Terms,
    /// Whether the joining site's own VO is added to both directions.
    pub joiners_vo: bool,
    /// How long the agreement lasts; `None` is until it is ended.
    pub lasts: Option<Span>,
    pub notice: Span,
}

impl Document for Invitation {
    const TAG: &'static str = "intertie/invitation/1";

    fn check(&self) -> Result<(), Invalid> {
        check_addresses(&self.addresses).and(self.give.check()).and(self.take.check())
    }
}

impl Signed<Invitation> {
    /// Checks an invitation against the certificate inside it.
    pub fn verify(&self) -> Result<(), Invalid> {
        let mut keys = Keyring::default();
        keys.add(&self.certificate)?;
        keys.verify(self, self.certificate.signer())
    }

    /// The only offer that the inviter will accept from a site whose own VO is `vo`.
    pub fn offer(&self, vo: VoId, issued: Time) -> Offer {
        let covering = |terms: &Terms| {
            let mut terms = terms.clone();
            terms.vos.extend(self.joiners_vo.then_some(vo));
            terms
        };
        Offer {
            partner: self.signer(),
            give: covering(&self.take),
            take: covering(&self.give),
            issued,
            expires: self.lasts.map_or(Time::NEVER, |lasts| issued + lasts),
            skew: Offer::DEFAULT_SKEW,
            notice: self.notice,
            invitation: Some(self.id()),
            series: self.id(),
            version: 1,
            round: 0,
            note: String::new(),
        }
    }
}
