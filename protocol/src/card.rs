//! What a site says about itself: its card, which lasts, and its adverts, which expire.

use serde::{Deserialize, Serialize};

use crate::codec::{self, Malformed};
use crate::signed::require;
use crate::{Amount, Certificate, Document, Invalid, Keyring, Name, Shape, Signed, SiteId, Span, Time, VoId};

/// Where a site is and what it has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    /// A later card replaces an earlier one.
    pub issued: Time,
    /// When the site last started or reloaded its policy.
    pub configured: Time,
    /// The release that it runs.
    pub version: Name,
    /// The sites with which it has an agreement. Whoever hears this site hears those too.
    pub partners: Vec<SiteId>,
    /// Whether it carries connections between other members.
    pub relays: bool,
    /// The VO that holds the site's own users.
    pub vo: VoId,
    /// Each `host:port`.
    pub addresses: Vec<String>,
    pub pools: Vec<Pool>,
    /// The most bytes that one job may bring.
    pub input_limit: u64,
    /// The most bytes that one job may leave.
    pub output_limit: u64,
    /// The names of its [`crate::Feature`]s. They follow the other fields under the card's second tag, and are no part
    /// of a card that is sent unsigned.
    #[serde(skip)]
    pub features: Vec<Name>,
    /// The most room on its disk that one job may book. It follows the features, and is zero in a card without any.
    #[serde(skip)]
    pub disk_limit: u64,
}

impl Card {
    pub const MOST_ADDRESSES: usize = 16;
    pub const MOST_POOLS: usize = 64;
    pub const MOST_PARTNERS: usize = 1024;
    const TAG_WITH_FEATURES: &str = "intertie/card/2";
}

/// A card that can be checked by itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub certificate: Signed<Certificate>,
    pub card: Signed<Card>,
}

impl Listing {
    pub fn site(&self) -> SiteId {
        self.certificate.signer()
    }

    /// A higher one replaces a lower.
    pub fn rank(&self) -> (u32, Time) {
        (self.certificate.serial, self.card.issued)
    }

    pub fn verify(&self) -> Result<(), Invalid> {
        let mut keys = Keyring::default();
        keys.add(&self.certificate)?;
        keys.verify(&self.card, self.site())
    }
}

pub(crate) fn check_addresses(addresses: &[String]) -> Result<(), Invalid> {
    require(addresses.len() <= Card::MOST_ADDRESSES, "more than 16 addresses")?;
    let plain = |address: &String| address.len() <= 300 && address.bytes().all(|b| b.is_ascii_graphic());
    require(addresses.iter().all(plain), "an address is not host:port")
}

impl Document for Card {
    const TAG: &'static str = "intertie/card/1";

    fn write(&self) -> (&'static str, Vec<u8>) {
        match self.features.is_empty() {
            true => (Self::TAG, codec::encode(self)),
            false => (Self::TAG_WITH_FEATURES, codec::encode(&(self, &self.features, self.disk_limit))),
        }
    }

    fn read(tag: &str, body: &[u8]) -> Option<Result<Self, Malformed>> {
        let with_features = |(card, features, disk_limit): (Self, Vec<Name>, u64)| match features.is_empty() {
            true => Err(Malformed("a card without features has the first tag".into())),
            false => Ok(Self { features, disk_limit, ..card }),
        };
        match tag {
            Self::TAG => Some(codec::decode(body)),
            Self::TAG_WITH_FEATURES => Some(codec::decode(body).and_then(with_features)),
            _ => None,
        }
    }

    fn check(&self) -> Result<(), Invalid> {
        check_addresses(&self.addresses)?;
        require(self.partners.len() <= Self::MOST_PARTNERS, "a card has more than 1024 partners")?;
        require(self.pools.len() <= Self::MOST_POOLS, "a card has more than 64 pools")?;
        require(self.features.len() <= crate::Feature::MOST, "a card has more than 128 features")?;
        self.pools.iter().try_for_each(Pool::check)
    }
}

/// A set of alike nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub name: Name,
    pub nodes: u32,
    pub node: Amount,
    pub attributes: Vec<Name>,
    /// Of a CPU, in MHz.
    pub speed: u32,
    /// The longest job, at home or guest.
    pub longest: Span,
    pub guests: Guests,
    /// `None` where Intertie alone fills the pool.
    pub queue: Option<Queue>,
    /// Whether a part of a split job has the network of its machine, and so can reach the other parts.
    pub is_networked: bool,
}

/// What the batch system that shares a pool can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    /// Whether it makes reservations, without which no start is firm.
    pub reserves: bool,
    /// Whether a job may have several nodes; and whether a guest, or another confined job, may.
    pub spans: bool,
    pub spans_confined: bool,
}

/// Whether a pool takes guests.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Guests {
    /// With the reason.
    Refused(String),
    Welcome(Protection),
}

/// What a pool holds back from guests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protection {
    /// Guests never use this much.
    pub keep: Amount,
    /// The most that guests longer than `recall` may hold together.
    pub lend: Amount,
    pub recall: Span,
}

impl Pool {
    pub const MOST_NODES: u32 = 100_000;
    /// Small enough that no sum over a pool overflows.
    pub const LARGEST_NODE: Amount = Amount { cpus: 1 << 24, memory: 1 << 46, gpus: 1 << 16 };

    /// These nodes, open to any guest for any time.
    pub fn plain(name: Name, Shape { nodes, each }: Shape) -> Self {
        let guests = Guests::Welcome(Protection {
            keep: Amount::ZERO,
            lend: Amount::UNLIMITED,
            recall: Span::LONGEST,
        });
        Self {
            name,
            nodes,
            node: each,
            attributes: vec![],
            speed: 1000,
            longest: Span::LONGEST,
            guests,
            queue: None,
            is_networked: false,
        }
    }

    pub fn total(&self) -> Amount {
        self.node * u64::from(self.nodes)
    }

    /// Whether a guest of this duration counts against `lend`.
    pub fn is_long(&self, duration: Span) -> bool {
        matches!(self.guests, Guests::Welcome(protection) if duration > protection.recall)
    }

    fn check(&self) -> Result<(), Invalid> {
        require((1..=Self::MOST_NODES).contains(&self.nodes), "a pool has 1 to 100000 nodes")?;
        require(self.node.cpus > 0 && self.node.within(Self::LARGEST_NODE), "a node's size is out of range")?;
        require(self.attributes.len() <= 64, "a pool has more than 64 attributes")?;
        let wordy = matches!(&self.guests, Guests::Refused(reason) if reason.len() > 1024);
        require(!wordy, "a reason is longer than 1024 bytes")
    }
}

/// What one partner's guests could start now. A hint, which binds nobody.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advert {
    /// Counts from its arrival, so that clocks do not matter.
    pub lasts: Span,
    pub pools: Vec<Vacancy>,
    /// What is left now for each VO that the site caps.
    pub capped: Vec<(VoId, Amount)>,
    /// The room at each site of its [`crate::Reach`] that it hears from.
    pub beyond: Vec<(SiteId, Vec<Vacancy>)>,
    /// Whether its own jobs wait for room at that partner.
    pub seeking: bool,
}

/// The room in one pool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vacancy {
    pub pool: Name,
    /// The most that is free on any one node.
    pub widest: Amount,
    /// What stays free from now until each step's end, shrinking from step to step.
    pub steps: Vec<Step>,
    /// What is left of `lend`.
    pub long: Amount,
    /// Thousandths of its CPUs that are in use, which set the price.
    pub load: u16,
    /// The speed that a job would get, as measured on the pool's machines.
    pub pace: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub until: Time,
    pub free: Amount,
}

impl Vacancy {
    pub const MOST_STEPS: usize = 32;
}

impl Advert {
    /// The most sites beyond its sender that it may tell of.
    pub(crate) const MOST_BEYOND: usize = 256;

    pub fn check(&self) -> Result<(), Invalid> {
        let small = |pools: &Vec<Vacancy>| {
            pools.len() <= Card::MOST_POOLS
                && pools.iter().all(|pool| pool.steps.len() <= Vacancy::MOST_STEPS)
        };
        let near =
            self.beyond.len() <= Self::MOST_BEYOND && self.beyond.iter().all(|(_, pools)| small(pools));
        require(small(&self.pools) && near && self.capped.len() <= 8192, "an advert is too large")
    }
}
