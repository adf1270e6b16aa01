//! Making and answering offers, for an admin or a standing rule.

use intertie_policy::Deal;
use intertie_protocol::{
    Acceptance, Agreement, Decline, Document, Hash, Offer, Paper, Refusal, Signed, SiteId, Time, codec,
};

use super::dossier::{Fate, Series};
use super::papers::MOST_PAPERS;
use super::{Peer, Site};

impl Site {
    /// An amount that the site would lend, with a figure for memory that was left to be in proportion.
    pub fn lent_at(&self, lender: SiteId, amount: intertie_protocol::Amount) -> intertie_protocol::Amount {
        match self.card_of(lender).filter(|_| lender != self.me) {
            Some(card) => intertie_policy::with_memory(amount, &card.pools),
            None if lender == self.me => intertie_policy::with_memory(amount, &self.policy.pools),
            None => intertie_policy::with_memory(amount, &[]),
        }
    }

    /// With the other site of each.
    pub fn all_series(&self) -> impl Iterator<Item = (SiteId, &Series)> {
        let dossiers = self.peers.dossiers.iter();
        dossiers.flat_map(|(site, dossier)| dossier.series.values().map(|series| (*site, series)))
    }

    pub fn find_offer(&self, id: Hash) -> Result<(&Series, &Signed<Offer>), Refusal> {
        let found = self.peers.dossiers.values().find_map(|dossier| dossier.find(id));
        found.ok_or_else(|| Refusal::never("offer.unknown", "this site holds no such offer or agreement"))
    }

    /// Offers a new agreement to a member of the federation, which need not be reachable now.
    pub fn propose(&mut self, now: Time, site: SiteId, deal: Deal, note: String) -> Result<Hash, Refusal> {
        self.set_time(now);
        self.check_newcomer(site, &self.certified_name(site).ok_or_else(|| stranger(site))?)?;
        // Two sites that propose at once pick the same series, so that one offer prevails.
        let used =
            |series: &Hash| self.peers.dossiers.get(&site).is_some_and(|all| all.series.contains_key(series));
        let mut all = (0u32..).map(|number| Hash::of(&codec::encode(&number)));
        let series = all.find(|series| !used(series)).expect("a dossier is finite");
        let offer = self.draft_offer(site, deal, note, (series, 1, 0))?;
        if self.peers.get(site).is_none() {
            let about = self.first_impression(site).ok_or_else(|| stranger(site))?;
            let certificates = self.member(site).map(|listing| listing.certificate).into_iter().collect();
            self.remember(Peer { certificates, about });
        }
        Ok(self.make_offer(offer))
    }

    /// Answers an offer with other terms, or offers to amend or renew an agreement.
    pub fn counter(&mut self, now: Time, id: Hash, deal: Deal, note: String) -> Result<Hash, Refusal> {
        self.set_time(now);
        let (series, offer) = self.find_offer(id)?;
        let fate = series.fate(offer, self.now);
        if !series.terminations().is_empty() || matches!(fate, Fate::Countered(_) | Fate::Amended(_)) {
            return Err(self.too_late(fate));
        }
        let last = series.offers().next_back().unwrap_or(offer);
        let round = if fate == Fate::Open { offer.round.saturating_add(1) } else { 0 };
        let place = (offer.series, last.version.saturating_add(1), round);
        let offer = self.draft_offer(offer.other(self.me), deal, note, place)?;
        Ok(self.make_offer(offer))
    }

    fn draft_offer(
        &self,
        partner: SiteId,
        Deal { give, take, expires, notice }: Deal,
        note: String,
        (series, version, round): (Hash, u32, u8),
    ) -> Result<Offer, Refusal> {
        self.check_room_for_paper(partner)?;
        let (issued, skew, invitation) = (self.now, Offer::DEFAULT_SKEW, None);
        let offer = Offer {
            partner,
            give,
            take,
            issued,
            expires,
            skew,
            notice,
            invitation,
            series,
            version,
            round,
            note,
        };
        offer.check().map_err(|invalid| Refusal::never("offer.invalid", invalid.to_string()))?;
        if expires <= self.now {
            return Err(Refusal::never(
                "offer.invalid",
                "the agreement would be over; give it a term with --for",
            ));
        }
        Ok(offer)
    }

    pub(super) fn check_room_for_paper(&self, site: SiteId) -> Result<(), Refusal> {
        // Leaves room for what the other site has signed meanwhile.
        if self.peers.dossiers.get(&site).is_none_or(|dossier| dossier.len() < MOST_PAPERS - 96) {
            return Ok(());
        }
        Err(Refusal::never("site.papers", "two sites keep at most 4000 offers, answers and statements"))
    }

    fn make_offer(&mut self, offer: Offer) -> Hash {
        let offer = self.identity.key.sign(offer);
        self.file(Paper::Offer(offer.clone()));
        offer.id()
    }

    /// Accepting twice is accepting once.
    pub fn accept(&mut self, now: Time, id: Hash) -> Result<(), Refusal> {
        self.set_time(now);
        let (series, offer) = self.find_offer(id)?;
        match series.fate(offer, self.now) {
            Fate::Active => return Ok(()),
            Fate::Open if offer.partner == self.me => {}
            Fate::Open => {
                let reason =
                    format!("this site made the offer; {} can accept it", self.name_of(offer.partner));
                return Err(Refusal::never("offer.own", reason));
            }
            fate => return Err(self.too_late(fate)),
        }
        let site = offer.signer();
        if series.in_force(self.now).is_none() {
            self.check_newcomer(site, &self.certified_name(site).ok_or_else(|| stranger(site))?)?;
        }
        let acceptance = self.identity.key.sign(Acceptance { offer: id, issued: self.now });
        self.file(Paper::Agreement(Agreement { offer: offer.clone(), acceptance }));
        Ok(())
    }

    /// Rejects another site's offer, or withdraws this site's own.
    pub fn reject(&mut self, now: Time, id: Hash, refusal: Refusal) -> Result<(), Refusal> {
        self.set_time(now);
        let (series, offer) = self.find_offer(id)?;
        match series.fate(offer, self.now) {
            Fate::Open if refusal.is_brief() => self.decline(offer.other(self.me), id, refusal),
            Fate::Open => return Err(Refusal::never("offer.invalid", "a reason has at most 2048 bytes")),
            Fate::Declined(_) => {}
            fate => return Err(self.too_late(fate)),
        }
        Ok(())
    }

    pub(super) fn decline(&mut self, partner: SiteId, offer: Hash, refusal: Refusal) {
        let decline = self.identity.key.sign(Decline { partner, offer, issued: self.now, refusal });
        self.file(Paper::Decline(decline));
    }

    pub(super) fn too_late(&self, fate: Fate) -> Refusal {
        Refusal::never("offer.closed", self.fate_in_words(fate))
    }

    pub fn fate_in_words(&self, fate: Fate) -> String {
        let because = |reason: &str| if reason.is_empty() { String::new() } else { format!(": {reason}") };
        match fate {
            Fate::Open => "it has not been accepted; `intertie agreement reject` closes it".into(),
            Fate::Active => "it is in force; `intertie agreement end` ends it".into(),
            Fate::Countered(next) => {
                let (by, id) = (self.name_of(next.signer()), next.id().short());
                format!("{by} has followed it with the offer {id}{}", because(&next.note))
            }
            Fate::Declined(decline) => {
                format!(
                    "{} has closed it{}",
                    self.name_of(decline.signer()),
                    because(&decline.refusal.reason)
                )
            }
            Fate::Lapsed => "it was not accepted in time".into(),
            Fate::Amended(next) => format!("the version {} has replaced it", next.id().short()),
            Fate::Expired => "its term is over; `intertie agreement renew` offers another".into(),
            Fate::Terminated(end) => {
                format!(
                    "{} ended it at {:.0}{}",
                    self.name_of(end.signer()),
                    end.issued,
                    because(&end.reason)
                )
            }
        }
    }
}

fn stranger(site: SiteId) -> Refusal {
    Refusal::never("site.unknown", format!("this site has no card of {}, or no room for it", site.short()))
}
