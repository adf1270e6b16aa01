//! The papers between this site and one other, and what follows from them.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Agreement, Decline, Hash, Offer, Paper, Settlement, Signed, Termination, Time};

use crate::ids::SeriesId;

/// An agreement with the offers that led to it and its amendments, or offers that have led to no agreement.
#[derive(Default)]
pub struct AgreementVersions {
    /// All the offers, signed by one site or by both, keyed by their rank: the version, and then the id.
    offers: BTreeMap<(u32, Hash), Signed<Offer>>,
    signed: BTreeMap<(u32, Hash), Agreement>,
    declines: Vec<Signed<Decline>>,
    terminations: Vec<Signed<Termination>>,
}

/// What has become of an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OfferStatus<'a> {
    Open,
    /// The offer was not accepted, and this offer of a higher rank has followed it.
    Countered(&'a Signed<Offer>),
    Declined(&'a Signed<Decline>),
    /// The offer had not been accepted when its time was up, or when the agreement that it would amend was ended.
    Lapsed,
    Active,
    /// The offer was accepted, and this later version of the agreement has replaced it.
    Amended(&'a Signed<Offer>),
    Expired,
    Terminated(&'a Signed<Termination>),
}

impl AgreementVersions {
    /// Returns all the offers, from the lowest rank to the highest.
    pub fn offers(&self) -> impl DoubleEndedIterator<Item = &Signed<Offer>> {
        self.offers.values()
    }

    pub fn agreement(&self, offer: &Signed<Offer>) -> Option<&Agreement> {
        self.signed.get(&offer.rank())
    }

    /// The highest version that both sites have signed.
    pub fn current(&self) -> Option<&Agreement> {
        self.signed.values().next_back()
    }

    pub fn in_force(&self, now: Time) -> Option<&Agreement> {
        self.current().filter(|agreement| self.terminations.is_empty() && agreement.offer.expires > now)
    }

    pub fn open_offer(&self, now: Time) -> Option<&Signed<Offer>> {
        self.offers().next_back().filter(|offer| self.status(offer, now) == OfferStatus::Open)
    }

    pub(crate) fn terminations(&self) -> &[Signed<Termination>] {
        &self.terminations
    }

    pub(crate) fn decline_of(&self, offer: Hash) -> Option<&Signed<Decline>> {
        self.declines.iter().filter(|decline| decline.offer == offer).min_by_key(|one| (one.issued, one.id()))
    }

    pub fn status(&self, offer: &Signed<Offer>, now: Time) -> OfferStatus<'_> {
        let is_higher = |other: &&Signed<Offer>| other.rank() > offer.rank();
        let ended = self.terminations.iter().min_by_key(|one| (one.issued, one.id()));
        if self.agreement(offer).is_some() {
            let amended = self.signed.values().map(|agreement| &agreement.offer).find(is_higher);
            let lasting = if offer.expires > now { OfferStatus::Active } else { OfferStatus::Expired };
            return amended
                .map(OfferStatus::Amended)
                .or(ended.map(OfferStatus::Terminated))
                .unwrap_or(lasting);
        }
        let is_over = ended.is_some() || offer.expires.min(offer.issued + Offer::OPEN_FOR) <= now;
        let countered = || self.offers().find(is_higher).map(OfferStatus::Countered);
        let closed = self.decline_of(offer.id()).map(OfferStatus::Declined).or_else(countered);
        closed.unwrap_or(if is_over { OfferStatus::Lapsed } else { OfferStatus::Open })
    }
}

#[derive(Default)]
pub(super) struct AgreementLog {
    series: BTreeMap<SeriesId, AgreementVersions>,
    settlements: Vec<Settlement>,
    ids: BTreeSet<Hash>,
    /// The exclusive or of the papers' ids. Two sites compare it to see whether they hold the same papers.
    digest: [u8; 32],
}

impl AgreementLog {
    pub(super) fn all(&self) -> impl Iterator<Item = (SeriesId, &AgreementVersions)> {
        self.series.iter().map(|(id, versions)| (*id, versions))
    }

    pub(super) fn get(&self, series: SeriesId) -> Option<&AgreementVersions> {
        self.series.get(&series)
    }

    pub(super) fn settlements(&self) -> &[Settlement] {
        &self.settlements
    }

    pub(super) fn digest(&self) -> Hash {
        Hash(self.digest)
    }

    pub(super) fn len(&self) -> usize {
        self.ids.len()
    }

    /// Finds an offer by its id. Returns all the versions in the offer's series, and the offer itself.
    pub(super) fn find(&self, id: Hash) -> Option<(&AgreementVersions, &Signed<Offer>)> {
        self.series
            .values()
            .find_map(|series| Some((series, series.offers().find(|offer| offer.id() == id)?)))
    }

    /// Whether the paper adds anything to the log. A decline must name a known offer, and a termination a known series. Only
    /// each site's first decline of an offer, and its first termination of a series, count.
    pub(super) fn is_news(&self, paper: &Paper) -> bool {
        !self.ids.contains(&paper.id())
            && match paper {
                Paper::Offer(_) => true,
                Paper::Agreement(Agreement { offer, .. }) => {
                    self.series.get(&offer.series).is_none_or(|series| series.agreement(offer).is_none())
                }
                Paper::Decline(new) => self.find(new.offer).is_some_and(|(series, _)| {
                    !series.declines.iter().any(|old| (old.offer, old.signer()) == (new.offer, new.signer()))
                }),
                Paper::Termination(new) => self
                    .series
                    .get(&new.series)
                    .is_some_and(|series| series.terminations.iter().all(|old| old.signer() != new.signer())),
                Paper::Settlement(new) => {
                    self.settlements.iter().all(|old| old.statement.id() != new.statement.id())
                }
            }
    }

    /// Adds a paper to the log. The caller must have checked it with [`Self::is_news`].
    pub(super) fn add(&mut self, paper: Paper) {
        if let Paper::Agreement(agreement) = &paper {
            self.add(Paper::Offer(agreement.offer.clone()));
        }
        let id = paper.id();
        if !self.ids.insert(id) {
            return;
        }
        self.digest.iter_mut().zip(id.0).for_each(|(sum, byte)| *sum ^= byte);
        match paper {
            Paper::Offer(offer) => {
                drop(self.series.entry(offer.series).or_default().offers.insert(offer.rank(), offer))
            }
            Paper::Agreement(agreement) => {
                let series = self.series.entry(agreement.offer.series).or_default();
                series.signed.insert(agreement.offer.rank(), agreement);
            }
            Paper::Decline(decline) => {
                let series = self.find(decline.offer).map(|(_, offer)| offer.series);
                series
                    .into_iter()
                    .for_each(|id| self.series.entry(id).or_default().declines.push(decline.clone()));
            }
            Paper::Termination(ended) => {
                self.series.entry(ended.series).or_default().terminations.push(ended)
            }
            Paper::Settlement(settlement) => self.settlements.push(settlement),
        }
    }

    /// Returns all the papers, each after the papers that it names. Within a series, higher offers come before lower offers,
    /// so that the receiver does not answer an offer that has been superseded.
    pub(super) fn papers(&self) -> Vec<Paper> {
        let mut papers = Vec::new();
        for series in self.series.values() {
            papers.extend(series.signed.values().rev().cloned().map(Paper::Agreement));
            let unsigned = series.offers().rev().filter(|offer| series.agreement(offer).is_none());
            papers.extend(unsigned.cloned().map(Paper::Offer));
            papers.extend(series.declines.iter().cloned().map(Paper::Decline));
            papers.extend(series.terminations.iter().cloned().map(Paper::Termination));
        }
        papers.extend(self.settlements.iter().cloned().map(Paper::Settlement));
        papers
    }
}
