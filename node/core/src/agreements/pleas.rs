//! VO managers' requests for resources. A manager cannot sign for a site, so a *plea* is only the draft of an offer, which
//! the admins of both sites see. When one of them takes it up, it becomes that site's offer to the other.

use intertie_policy::Deal;
use intertie_protocol::{Feature, Hash, Message, Name, Plea, Refusal, RuleName, SiteId, Time, VoId};

use super::Agreements;
use crate::context::Context;
use crate::facts::Fact;
use crate::ids::OfferId;
use crate::interface::{Dropped, authorise};
use crate::peers::Peers;
use crate::records::Record;

/// The most pleas between two sites that have not lapsed, whether they are answered or not.
const MOST_WITH_ONE: usize = 16;
const MOST: usize = 1024;

impl Agreements {
    pub(crate) fn restore_plea(&mut self, cx: &mut Context, plea: Plea) {
        self.pleas.insert(plea.id(), plea);
        self.forget_lapsed_pleas(cx);
    }

    fn forget_lapsed_pleas(&mut self, cx: &mut Context) {
        let now = cx.now;
        for (id, _) in self.pleas.extract_if(.., |_, plea| now >= plea.lapses()) {
            cx.write(Record::Plea(id, None));
        }
    }

    /// The pleas that have not lapsed, and that no admin has made an offer of.
    pub(crate) fn pleas(&self, now: Time) -> impl Iterator<Item = &Plea> {
        let is_taken_up = |id: &Hash, plea: &Plea| {
            self.logs.get(&plea.other(self.me)).is_some_and(|log| log.get(*id).is_some())
        };
        self.pleas
            .iter()
            .filter(move |(id, plea)| now < plea.lapses() && !is_taken_up(id, plea))
            .map(|(_, plea)| plea)
    }

    pub(crate) fn name_in_pleas(&self, vo: VoId) -> Option<&Name> {
        self.pleas.values().find(|plea| plea.terms.vos == [vo]).map(|plea| &plea.vo_name)
    }

    fn has_room_for_plea(&mut self, cx: &mut Context, site: SiteId) -> bool {
        self.forget_lapsed_pleas(cx);
        self.pleas.len() < MOST
            && self.pleas.values().filter(|plea| plea.other(self.me) == site).count() < MOST_WITH_ONE
    }

    fn store_plea(&mut self, cx: &mut Context, plea: Plea) {
        cx.write(Record::Plea(plea.id(), Some(plea.clone())));
        cx.note(Fact::PaperFiled(plea.other(self.me)));
        self.pleas.insert(plea.id(), plea);
    }

    /// Puts a manager's request before this site's admins, and sends it to the other site's.
    pub(crate) fn plead(&mut self, cx: &mut Context, peers: &mut Peers, plea: Plea) -> Result<(), Refusal> {
        plea.check().map_err(|invalid| Refusal::never(RuleName::OfferInvalid, invalid.to_string()))?;
        self.check_member(cx, peers, plea.host)?;
        if !can_read_pleas(peers, plea.host) {
            let reason = format!(
                "{} runs a release that takes no requests; ask its admin by mail",
                peers.name_of(plea.host)
            );
            return Err(Refusal::never(RuleName::SiteFeature, reason));
        }
        if !self.has_room_for_plea(cx, plea.host) {
            let reason = format!("two sites exchange at most {MOST_WITH_ONE} requests in {}", Plea::LASTS);
            return Err(Refusal::never(RuleName::SitePapers, reason));
        }
        self.get_to_know(cx, peers, plea.host)?;
        cx.send(plea.host, Message::Plea(plea.clone()));
        self.store_plea(cx, plea);
        Ok(())
    }

    pub(super) fn send_pleas(&self, cx: &mut Context, site: SiteId) {
        let pleas: Vec<_> = self.pleas(cx.now).filter(|plea| plea.other(self.me) == site).cloned().collect();
        pleas.into_iter().for_each(|plea| cx.send(site, Message::Plea(plea)));
    }

    pub(crate) fn on_plea(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        from: SiteId,
        plea: Plea,
    ) -> Result<(), Dropped> {
        plea.check()?;
        authorise(
            [(from, self.me), (self.me, from)].contains(&(plea.home, plea.host)),
            "a request between other sites",
        )?;
        let is_news = match self.pleas.get(&plea.id()) {
            Some(known) => {
                known.rejection.is_none() && plea.rejection.as_ref().is_some_and(|(by, _)| *by == from)
            }
            None => {
                let is_current = cx.now < plea.lapses() && plea.issued < cx.now + Plea::LASTS;
                let is_welcome = self.check_member(cx, peers, from).is_ok();
                plea.home == from
                    && plea.rejection.is_none()
                    && is_current
                    && is_welcome
                    && self.has_room_for_plea(cx, from)
            }
        };
        if is_news {
            self.store_plea(cx, plea);
        }
        Ok(())
    }

    fn open_plea(&self, id: Hash, now: Time) -> Result<Plea, Refusal> {
        let open = self.pleas(now).find(|plea| plea.id() == id && plea.rejection.is_none());
        open.cloned().ok_or_else(|| {
            Refusal::never(RuleName::OfferClosed, "that request has been answered, or has lapsed")
        })
    }

    /// Offers these terms to the other site of a plea. The offer's series is the plea's id, which closes the plea at both.
    pub(crate) fn take_up_plea(
        &mut self,
        cx: &mut Context,
        peers: &mut Peers,
        id: Hash,
        deal: Deal,
        note: String,
    ) -> Result<OfferId, Refusal> {
        let site = self.open_plea(id, cx.now)?.other(self.me);
        self.open_series(cx, peers, (site, id), deal, note)
    }

    pub(crate) fn reject_plea(&mut self, cx: &mut Context, id: Hash, reason: String) -> Result<(), Refusal> {
        let plea = Plea { rejection: Some((self.me, reason)), ..self.open_plea(id, cx.now)? };
        plea.check().map_err(|invalid| Refusal::never(RuleName::OfferInvalid, invalid.to_string()))?;
        cx.send(plea.other(self.me), Message::Plea(plea.clone()));
        self.store_plea(cx, plea);
        Ok(())
    }
}

/// A member that is no partner has not listed its features, and is taken to have them.
fn can_read_pleas(peers: &Peers, site: SiteId) -> bool {
    peers.has_feature((site, site), Feature::Governance) || !peers.own_card().partners.contains(&site)
}
