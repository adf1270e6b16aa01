//! How members tell each other of new cards, and find the cards in which their directories differ.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Card, Hash, Invalid, Listing, Signed, SiteId, Time};

/// What two members say to keep their directories alike. A card travels only when it has been asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gossip {
    /// A digest of all the cards that the sender holds. A site whose own digest differs answers with `Compare`.
    Summary(Hash),
    /// What the sender holds in some sectors, which are in rising order and do not overlap.
    Compare(Vec<(Sector, Sketch)>),
    /// The sender holds these cards.
    News(Vec<Mark>),
    /// Asks for the card of each site. The second prefix is that of the card which the sender holds now, if it has one.
    Request(Vec<(Prefix, Option<Prefix>)>),
    Supply(Vec<Supplied>),
}

impl Gossip {
    /// The most sectors in one `Compare`.
    pub const MOST_SECTORS: usize = 256;
    /// The most entries in one `News`, `Request` or `Supply`.
    pub const MOST_ENTRIES: usize = 1024;

    pub fn check(&self) -> Result<(), Invalid> {
        let entries = match self {
            Self::Summary(_) => 0,
            Self::Compare(sectors) => return check_comparison(sectors),
            Self::News(marks) => marks.len(),
            Self::Request(sites) => {
                require(sites.is_sorted_by(|one, next| one.0 < next.0), "a request is not in rising order")?;
                sites.len()
            }
            Self::Supply(cards) => cards.len(),
        };
        require(entries <= Self::MOST_ENTRIES, "gossip has more than 1024 entries")
    }
}

fn check_comparison(sectors: &[(Sector, Sketch)]) -> Result<(), Invalid> {
    require(sectors.len() <= Gossip::MOST_SECTORS, "a comparison has more than 256 sectors")?;
    for (sector, sketch) in sectors {
        let is_sound = sector.depth <= Sector::DEEPEST && sector.first.0 & sector.free_bits() == 0;
        require(is_sound, "a sector is too deep, or has more digits than its depth")?;
        match sketch {
            Sketch::Marks(marks) => {
                require(marks.len() <= Sketch::MOST_MARKS, "a sketch has more than 4 marks")?
            }
            Sketch::Sums(_) => require(sector.depth < Sector::DEEPEST, "the deepest sector has no parts")?,
        }
    }
    let is_apart = sectors.is_sorted_by(|one, next| one.0.last() < next.0.first);
    require(is_apart, "sectors overlap, or are not in rising order")
}

/// The first eight bytes of an id, read as a big-endian number so that prefixes have the order of their ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Prefix(pub u64);

impl Prefix {
    pub fn of(id: &[u8; 32]) -> Self {
        Self(u64::from_be_bytes(std::array::from_fn(|index| id[index])))
    }

    /// All the ids that begin with this prefix.
    pub fn sites(self) -> RangeInclusive<SiteId> {
        self.filled_with(0)..=self.filled_with(u8::MAX)
    }

    fn filled_with(self, byte: u8) -> SiteId {
        let first = self.0.to_be_bytes();
        SiteId(std::array::from_fn(|index| first.get(index).copied().unwrap_or(byte)))
    }
}

/// Says which of a site's cards the sender holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub site: Prefix,
    /// The card's [rank](Listing::rank).
    pub rank: (u32, Time),
}

/// The sites whose ids begin with the first `depth` hexadecimal digits of `first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sector {
    pub first: Prefix,
    pub depth: u8,
}

impl Sector {
    pub const ALL: Self = Self { first: Prefix(0), depth: 0 };
    pub const DEEPEST: u8 = 15;

    fn free_bits(self) -> u64 {
        u64::MAX >> (4 * self.depth)
    }

    fn last(self) -> Prefix {
        Prefix(self.first.0 | self.free_bits())
    }

    pub fn sites(self) -> RangeInclusive<SiteId> {
        self.first.filled_with(0)..=self.last().filled_with(u8::MAX)
    }

    /// Returns one of the sector's 16 parts, by its next digit.
    pub fn part(self, digit: usize) -> Self {
        Self { first: Prefix(self.first.0 | (digit as u64) << (60 - 4 * self.depth)), depth: self.depth + 1 }
    }

    /// Returns the digit of the part that holds the site.
    pub fn digit_of(self, site: SiteId) -> usize {
        (Prefix::of(&site.0).0 >> (60 - 4 * self.depth)) as usize % 16
    }
}

/// What a site holds in one sector.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sketch {
    /// Every card, if there are few.
    Marks(Vec<Mark>),
    /// For each part of the sector, the exclusive or of the prefixes of its cards' ids.
    Sums([u64; 16]),
}

impl Sketch {
    pub const MOST_MARKS: usize = 4;
}

/// The answer to one entry of a [`Gossip::Request`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Supplied {
    Whole(Listing),
    Revised(Revision),
    /// The sender has no other card of this site to give.
    Lacking(Prefix),
}

/// A card, told as its difference from an earlier card. Most new cards come from a restart or a new partner, and so differ
/// in nothing but these fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    pub site: SiteId,
    /// The prefix of the earlier card's id.
    pub base: Prefix,
    pub issued: Time,
    pub configured: Time,
    /// The partners that are on one of the two cards and not on the other.
    pub partners: Vec<SiteId>,
    /// The new card's signature, in two halves.
    pub signature: [[u8; 32]; 2],
}

impl Revision {
    /// Returns `None` if the cards differ in more than a revision can tell.
    pub fn between(old: &Listing, new: &Listing) -> Option<Self> {
        let (first, second) = new.card.bytes().split_last_chunk()?;
        let revision = Self {
            site: new.site(),
            base: Prefix::of(&old.card.id().0),
            issued: new.card.issued,
            configured: new.card.configured,
            partners: in_only_one(&old.card.partners, &new.card.partners),
            signature: [*first.last_chunk()?, *second],
        };
        (old.certificate == new.certificate && revision.bytes_after(&old.card) == new.card.bytes())
            .then_some(revision)
    }

    /// Makes the new card, whose signature is yet to be checked. Returns `None` if `old` is not the revision's base.
    pub fn apply(&self, old: &Listing) -> Option<Listing> {
        if self.base != Prefix::of(&old.card.id().0) {
            return None;
        }
        let card = Signed::from_bytes(self.bytes_after(&old.card)).ok()?;
        Some(Listing { certificate: old.certificate.clone(), card })
    }

    fn bytes_after(&self, old: &Signed<Card>) -> Vec<u8> {
        let partners = in_only_one(&old.partners, &self.partners);
        let card = Card { issued: self.issued, configured: self.configured, partners, ..Card::clone(old) };
        let mut bytes = Signed::bytes_to_sign(&card, old.signer().0, old.key_serial());
        bytes.extend(self.signature.as_flattened());
        bytes
    }
}

/// Returns the sites that are in exactly one of the two lists, in rising order.
fn in_only_one(one: &[SiteId], other: &[SiteId]) -> Vec<SiteId> {
    let [one, other] = [one, other].map(std::collections::BTreeSet::from_iter);
    one.symmetric_difference(&other).map(|site| **site).collect()
}
