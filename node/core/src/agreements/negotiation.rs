//! Making, answering and ending offers, for an admin or a standing rule.

use intertie_policy::Deal;
use intertie_protocol::{
    Acceptance, Agreement, Decline, Document, Hash, Offer, Paper, Refusal, RuleName, Signed, SiteId,
    Termination, codec,
};

use super::Agreements;
use super::log::{AgreementVersions, OfferStatus};
use crate::context::Context;
use crate::ids::{OfferId, SeriesId};
use crate::interface::Output;
use crate::peers::Peers;

pub(crate) const REVOKED: &str = "it was signed with a key that has been revoked";

impl Agreements {
    pub(crate) fn find_offer(&self, id: OfferId) -> Result<(&AgreementVersions, &Signed<Offer>), Refusal> {
        let found = self.logs.values().find_map(|log| log.find(id));
        found.ok_or_else(|| {
            Refusal::never(RuleName::OfferUnknown, "this site holds no such offer or agreement")
        })
    }

    pub(super) fn check_member(&self, cx: &Context, peers: &Peers, site: SiteId) -> Result<(), Refusal> {
        self.check_newcomer(cx, peers, site, peers.certified_name(site).ok_or_else(|| stranger(site))?)
    }

    /// Offers a new agreement to a member of the federation, which need not be reachable now.
    pub(crate) fn propose(
        &mut self,
        cx: &mut Context,
        peers: &mut Peers,
        site: SiteId,
        deal: Deal,
        note: String,
    ) -> Result<OfferId, Refusal> {
        // Two sites that propose at once pick the same series, so that one offer prevails.
        let is_used = |series: &SeriesId| self.logs.get(&site).is_some_and(|log| log.get(*series).is_some());
        let mut all = (0u32..).map(|number| Hash::of(&codec::encode(&number)));
        let series = all.find(|series| !is_used(series)).expect("a log is finite");
        self.open_series(cx, peers, (site, series), deal, note)
    }

    /// Makes the first offer of a series.
    pub(super) fn open_series(
        &mut self,
        cx: &mut Context,
        peers: &mut Peers,
        (site, series): (SiteId, SeriesId),
        deal: Deal,
        note: String,
    ) -> Result<OfferId, Refusal> {
        self.check_member(cx, peers, site)?;
        let offer = self.draft_offer(cx, site, deal, note, (series, 1, 0))?;
        self.get_to_know(cx, peers, site)?;
        Ok(self.make_offer(cx, offer))
    }

    /// Keeps a record of a member, so that it is dialled.
    pub(super) fn get_to_know(
        &self,
        cx: &mut Context,
        peers: &mut Peers,
        site: SiteId,
    ) -> Result<(), Refusal> {
        if peers.get(site).is_none() {
            let peer = peers.first_impression(cx, site).ok_or_else(|| stranger(site))?;
            peers.remember(cx, peer);
        }
        Ok(())
    }

    /// Answers an offer with other terms, or offers to amend or renew an agreement.
    pub(crate) fn counter(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        id: OfferId,
        deal: Deal,
        note: String,
    ) -> Result<OfferId, Refusal> {
        let (versions, offer) = self.find_offer(id)?;
        let status = versions.status(offer, cx.now);
        if !versions.terminations().is_empty()
            || matches!(status, OfferStatus::Countered(_) | OfferStatus::Amended(_))
        {
            return Err(too_late(peers, status));
        }
        let last = versions.offers().next_back().unwrap_or(offer);
        let round = if status == OfferStatus::Open { offer.round.saturating_add(1) } else { 0 };
        let place = (offer.series, last.version.saturating_add(1), round);
        let offer = self.draft_offer(cx, offer.other(self.me), deal, note, place)?;
        Ok(self.make_offer(cx, offer))
    }

    fn draft_offer(
        &self,
        cx: &Context,
        partner: SiteId,
        Deal { give, take, expires, notice }: Deal,
        note: String,
        (series, version, round): (SeriesId, u32, u8),
    ) -> Result<Offer, Refusal> {
        self.check_room_for_paper(partner)?;
        let (issued, skew, invitation) = (cx.now, Offer::DEFAULT_SKEW, None);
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
        offer.check().map_err(|invalid| Refusal::never(RuleName::OfferInvalid, invalid.to_string()))?;
        if expires <= cx.now {
            return Err(Refusal::never(
                RuleName::OfferInvalid,
                "the agreement would be over; give it a term with --for",
            ));
        }
        Ok(offer)
    }

    fn make_offer(&mut self, cx: &mut Context, offer: Offer) -> OfferId {
        let offer = cx.sign(offer);
        self.file(cx, Paper::Offer(offer.clone()));
        offer.id()
    }

    /// Accepts an offer. Accepting it a second time does nothing.
    pub(crate) fn accept(&mut self, cx: &mut Context, peers: &Peers, id: OfferId) -> Result<(), Refusal> {
        let (versions, offer) = self.find_offer(id)?;
        match versions.status(offer, cx.now) {
            OfferStatus::Active => return Ok(()),
            OfferStatus::Open if offer.partner == self.me => {}
            OfferStatus::Open => {
                let reason =
                    format!("this site made the offer; {} can accept it", peers.name_of(offer.partner));
                return Err(Refusal::never(RuleName::OfferOwn, reason));
            }
            status => return Err(too_late(peers, status)),
        }
        if versions.in_force(cx.now).is_none() {
            self.check_member(cx, peers, offer.signer())?;
        }
        let acceptance = cx.sign(Acceptance { offer: id, issued: cx.now });
        self.file(cx, Paper::Agreement(Agreement { offer: offer.clone(), acceptance }));
        Ok(())
    }

    /// Rejects another site's offer, or withdraws this site's own.
    pub(crate) fn reject(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        id: OfferId,
        refusal: Refusal,
    ) -> Result<(), Refusal> {
        let (versions, offer) = self.find_offer(id)?;
        match versions.status(offer, cx.now) {
            OfferStatus::Open if refusal.is_brief() => self.decline(cx, offer.other(self.me), id, refusal),
            OfferStatus::Open => {
                return Err(Refusal::never(RuleName::OfferInvalid, "a reason has at most 2048 bytes"));
            }
            OfferStatus::Declined(_) => {}
            status => return Err(too_late(peers, status)),
        }
        Ok(())
    }

    fn decline(&mut self, cx: &mut Context, partner: SiteId, offer: OfferId, refusal: Refusal) {
        let decline = cx.sign(Decline { partner, offer, issued: cx.now, refusal });
        self.file(cx, Paper::Decline(decline));
    }

    /// Declines or withdraws an offer without an admin's order, and tells the driver so.
    pub(crate) fn decline_by_rule(
        &mut self,
        cx: &mut Context,
        partner: SiteId,
        offer: OfferId,
        refusal: Refusal,
    ) {
        cx.emit(Output::DeclinedByRule(partner, offer, refusal.reason.clone()));
        self.decline(cx, partner, offer, refusal);
    }

    /// Closes the open offers that a partner has signed with keys that it has since revoked.
    pub(crate) fn void_offers(&mut self, cx: &mut Context, site: SiteId, revoked: u32) {
        let open = self.versions_with(site).filter_map(|(_, versions)| versions.open_offer(cx.now));
        let void = open.filter(|offer| offer.signer() == site && offer.key_serial() <= revoked);
        for offer in void.map(Signed::id).collect::<Vec<_>>() {
            self.decline_by_rule(cx, site, offer, Refusal::never(RuleName::KeyRevoked, REVOKED));
        }
    }

    /// Ends every version of an agreement, which needs nobody's consent. Returns the agreement's other site and its series.
    pub(crate) fn end(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        id: OfferId,
        evicts: bool,
        reason: String,
    ) -> Result<(SiteId, SeriesId), Refusal> {
        let (versions, offer) = self.find_offer(id)?;
        let status = versions.status(offer, cx.now);
        if versions.agreement(offer).is_none() {
            return Err(too_late(peers, status));
        }
        if reason.len() > Offer::LONGEST_NOTE {
            return Err(Refusal::never(RuleName::OfferInvalid, "a reason has at most 1024 bytes"));
        }
        let (site, series) = (offer.other(self.me), offer.series);
        if evicts || !matches!(status, OfferStatus::Terminated(_)) {
            self.terminate(cx, site, series, evicts, reason);
        }
        Ok((site, series))
    }

    /// Signs, stores and sends a termination. Returns false if this site had already ended the agreement.
    pub(super) fn terminate(
        &mut self,
        cx: &mut Context,
        partner: SiteId,
        series: SeriesId,
        evicts: bool,
        reason: String,
    ) -> bool {
        let termination = cx.sign(Termination { partner, series, issued: cx.now, evicts, reason });
        self.file(cx, Paper::Termination(termination))
    }
}

fn too_late(peers: &Peers, status: OfferStatus) -> Refusal {
    Refusal::never(RuleName::OfferClosed, status_in_words(peers, status))
}

pub(crate) fn status_in_words(peers: &Peers, status: OfferStatus) -> String {
    let because = |reason: &str| if reason.is_empty() { String::new() } else { format!(": {reason}") };
    match status {
        OfferStatus::Open => "it has not been accepted; `intertie agreement reject` closes it".into(),
        OfferStatus::Active => "it is in force; `intertie agreement end` ends it".into(),
        OfferStatus::Countered(next) => {
            let (by, id) = (peers.name_of(next.signer()), next.id().short());
            format!("{by} has followed it with the offer {id}{}", because(&next.note))
        }
        OfferStatus::Declined(decline) => {
            format!("{} has closed it{}", peers.name_of(decline.signer()), because(&decline.refusal.reason))
        }
        OfferStatus::Lapsed => "it was not accepted in time".into(),
        OfferStatus::Amended(next) => format!("the version {} has replaced it", next.id().short()),
        OfferStatus::Expired => "its term is over; `intertie agreement renew` offers another".into(),
        OfferStatus::Terminated(end) => {
            format!("{} ended it at {:.0}{}", peers.name_of(end.signer()), end.issued, because(&end.reason))
        }
    }
}

fn stranger(site: SiteId) -> Refusal {
    Refusal::never(
        RuleName::SiteUnknown,
        format!("this site has no card of {}, or no room for it", site.short()),
    )
}
