//! Standing terms between two sites, and the invitation that leads to them.

use serde::{Deserialize, Serialize};

use crate::card::check_addresses;
use crate::signed::require;
use crate::{
    Amount, Certificate, Document, Hash, Invalid, Keyring, ParseError, Signed, SiteId, Span, Time, VoId,
};

/// What one site lends to the other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// Whose jobs are covered.
    pub vos: Vec<VoId>,
    pub at_once: Amount,
    /// The longest job.
    pub longest: Span,
    /// The most contracts that may be granted and not yet started.
    pub open_contracts: u32,
    pub budget: Option<Budget>,
    /// The lender's price for a contract is from `rates` to `top_rates`.
    pub rates: Rates,
    pub top_rates: Rates,
    /// Whether a job that runs on borrowed quota may be ended after the notice.
    pub preemptible: bool,
    /// Whether the lender may pass jobs on to its own partners.
    pub transit: bool,
}

/// The most that may be used in each period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget {
    pub period: Span,
    pub cpu_hours: u64,
    pub gpu_hours: u64,
}

/// Prices in millionths of a credit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rates {
    pub cpu_hour: u64,
    pub gpu_hour: u64,
}

/// `cpu-hour=0.02,gpu-hour=1.5`, in credits.
impl std::fmt::Display for Rates {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cpu-hour={},gpu-hour={}", self.cpu_hour as f64 / 1e6, self.gpu_hour as f64 / 1e6)
    }
}

/// A bare number is the price of a CPU-hour.
impl std::str::FromStr for Rates {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let add = |rates: Self, part: &str| {
            let (key, value) = part.split_once('=').unwrap_or(("cpu-hour", part));
            let credits = value.trim().parse().ok().filter(|credits| (0.0..=1e6).contains(credits));
            let price = credits.map(|credits: f64| (credits * 1e6).round() as u64)?;
            match key.trim().to_ascii_lowercase().replace('_', "-").trim_end_matches('s') {
                "cpu-hour" => Some(Self { cpu_hour: price, ..rates }),
                "gpu-hour" => Some(Self { gpu_hour: price, ..rates }),
                _ => None,
            }
        };
        let hint = "write up to 1000000 credits, like 0.02 or cpu-hour=0.02,gpu-hour=1.5";
        text.split(',').try_fold(Self::default(), add).ok_or_else(|| ParseError::new(text, "a price", hint))
    }
}

impl Rates {
    pub fn within(self, top: Self) -> bool {
        self.cpu_hour <= top.cpu_hour && self.gpu_hour <= top.gpu_hour
    }

    /// The price of holding `amount` for `span`, rounded down.
    pub fn price(self, amount: Amount, span: Span) -> u64 {
        let times = |rate: u64, count: u64| u128::from(rate) * u128::from(count);
        let hourly = times(self.cpu_hour, amount.cpus).saturating_add(times(self.gpu_hour, amount.gpus));
        (hourly.saturating_mul(span.0.into()) / u128::from(Span::hours(1).0)).try_into().unwrap_or(u64::MAX)
    }
}

impl Terms {
    pub const MOST_VOS: usize = 256;

    /// Free of charge, and limited only in what is held at once.
    pub fn lending(at_once: Amount, vos: Vec<VoId>) -> Self {
        Self {
            vos,
            at_once,
            longest: Span::LONGEST,
            open_contracts: 1024,
            budget: None,
            rates: Rates::default(),
            top_rates: Rates::default(),
            preemptible: false,
            transit: false,
        }
    }

    /// Whether a contract's price and preemption are within these terms.
    pub fn allow(&self, rates: Rates, preemptible: bool) -> bool {
        self.rates.within(rates) && rates.within(self.top_rates) && (self.preemptible || !preemptible)
    }

    fn check(&self) -> Result<(), Invalid> {
        require(self.vos.len() <= Self::MOST_VOS, "terms cover more than 256 VOs")
    }
}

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
    /// The agreement that this one amends or renews.
    pub replaces: Option<Hash>,
}

impl Offer {
    pub const DEFAULT_SKEW: Span = Span::seconds(60);
}

impl Document for Offer {
    const TAG: &'static str = "intertie/offer/1";

    fn check(&self) -> Result<(), Invalid> {
        require(self.skew <= Span::hours(1), "the skew is more than an hour")?;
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
            replaces: None,
        }
    }
}
