//! Making an invitation and taking one up.
//!
//! The joining site stores nothing until it sees the agreement. If it crashes or gives up first, the inviter's
//! next [`Message::Standing`] brings the agreement back with the joiner's own signature on it.

use std::collections::BTreeMap;

use intertie_protocol::{
    About, Acceptance, Agreement, Amount, Card, Hash, Invitation, Message, Name, Offer, Paper, Refusal,
    Signed, SiteId, Span, Terms, Time,
};

use super::interface::authorise;
use super::peers::MOST_AGREEMENTS;
use super::timers::Timer;
use super::{Dropped, Issued, Output, Record, Site};

const JOIN_WITHIN: Span = Span::seconds(15);
const REPEAT_JOIN: Span = Span::seconds(2);
const MOST_PARTNERS: usize = Card::MOST_PARTNERS;
const ASK_AGAIN: &str = "ask the inviting site for a new one";

/// An invitation that has been revoked counts as used by this site, whose id no key has.
pub(super) const NOBODY: SiteId = SiteId([0; 32]);

/// The terms of an invitation.
#[derive(Clone, Debug)]
pub struct Invite {
    pub give: Terms,
    pub take: Terms,
    /// Whether the two sites' own VOs are added to those that the terms cover.
    pub own_vos: bool,
    pub notice: Span,
    pub valid_for: Span,
    pub lasts: Option<Span>,
    pub secret: [u8; 16],
}

#[derive(Default)]
pub(super) struct Invitations {
    issued: BTreeMap<Hash, Issued>,
    joining: BTreeMap<Hash, Joining>,
}

struct Joining {
    invitation: Signed<Invitation>,
    offer: Signed<Offer>,
}

impl Invitations {
    /// The sites that are being joined, with their addresses.
    pub(super) fn inviters(&self) -> impl Iterator<Item = (SiteId, Vec<String>)> {
        self.joining
            .values()
            .map(|Joining { invitation, .. }| (invitation.signer(), invitation.addresses.clone()))
    }
}

impl Invite {
    /// Free of charge, for the two sites' own VOs, without end.
    pub fn simple(give: Amount, take: Amount, secret: [u8; 16]) -> Self {
        let [give, take] = [give, take].map(|at_once| Terms::lending(at_once, vec![]));
        Self { give, take, own_vos: true, notice: Span::ZERO, valid_for: Span::days(1), lasts: None, secret }
    }
}

impl Site {
    pub(super) fn restore_invitation(&mut self, issued: Issued) {
        self.invitations.issued.insert(issued.invitation.id(), issued);
    }

    fn store_invitation(&mut self, issued: Issued) {
        self.effects.records.push(Record::Invitation(issued.clone()));
        self.restore_invitation(issued);
    }

    pub fn invite(&mut self, now: Time, invite: Invite) -> Signed<Invitation> {
        self.set_time(now);
        let covering = |mut terms: Terms| {
            terms.vos.extend(invite.own_vos.then_some(self.card.vo));
            terms
        };
        let invitation = self.identity.key.sign(Invitation {
            certificate: self.identity.key.certificate().clone(),
            addresses: self.policy.addresses.clone(),
            secret: invite.secret,
            expires: self.now + invite.valid_for,
            give: covering(invite.give),
            take: covering(invite.take),
            joiners_vo: invite.own_vos,
            notice: invite.notice,
            lasts: invite.lasts,
        });
        self.store_invitation(Issued { invitation: invitation.clone(), used_by: None });
        invitation
    }

    /// Those that can still be used.
    pub fn open_invitations(&self, now: Time) -> impl Iterator<Item = &Signed<Invitation>> {
        let unused =
            self.invitations.issued.values().filter(|one| one.used_by.is_none()).map(|one| &one.invitation);
        unused.filter(move |one| one.expires > now && one.key_serial() > self.revoked())
    }

    pub fn revoke_invitation(&mut self, invitation: Signed<Invitation>) {
        self.store_invitation(Issued { invitation, used_by: Some(NOBODY) });
    }

    /// Starts to take up an invitation. [`Output::Joined`] tells how it ends.
    pub fn join(&mut self, now: Time, invitation: Signed<Invitation>) -> Result<(), Refusal> {
        self.set_time(now);
        let (id, inviter) = (invitation.id(), invitation.signer());
        if let Err(invalid) = invitation.verify() {
            let reason = format!("the invitation is damaged ({invalid}); copy the whole line again");
            return Err(Refusal::never("invitation.damaged", reason));
        }
        if inviter == self.me {
            let reason = "this site made the invitation; run `intertie join` at the other site";
            return Err(Refusal::never("invitation.own", reason));
        }
        let used = self.peers.agreements_with(inviter).any(|agreement| agreement.offer.series == id);
        self.check_invitation(&invitation, used)?;
        self.check_newcomer(inviter, &invitation.certificate.name)?;
        if !self.invitations.joining.contains_key(&id) {
            let mut offer = invitation.offer(self.card.vo, self.now);
            offer.give.at_once = self.lent_at(self.me, offer.give.at_once);
            let offer = self.identity.key.sign(offer);
            self.directory.stale = true;
            self.invitations.joining.insert(id, Joining { invitation, offer });
            self.review_join(id);
        }
        Ok(())
    }

    fn check_invitation(&self, invitation: &Invitation, used: bool) -> Result<(), Refusal> {
        if used {
            let reason = format!("the invitation has already been used, and works only once; {ASK_AGAIN}");
            return Err(Refusal::never("invitation.used", reason));
        }
        if invitation.expires <= self.now {
            let reason = format!("the invitation expired at {:.0}; {ASK_AGAIN}", invitation.expires);
            return Err(Refusal::never("invitation.expired", reason));
        }
        Ok(())
    }

    pub(super) fn check_newcomer(&self, site: SiteId, name: &Name) -> Result<(), Refusal> {
        let own = self.name_of(self.me);
        if self.bans_for_all().any(|label| label.matches(name, &site.0)) {
            return Err(Refusal::never("site.ban", format!("{own} has banned the site {name}")));
        }
        if self.site_named(name.as_str()).is_some_and(|known| known != site) {
            let reason =
                format!("{own} already knows another site as {name}; sites that meet need different names");
            return Err(Refusal::never("site.name", reason));
        }
        let crowded = !self.card.partners.contains(&site) && self.card.partners.len() >= MOST_PARTNERS;
        if crowded || self.peers.active_with(site, self.now).count() >= MOST_AGREEMENTS {
            let reason = format!(
                "{own} holds at most {MOST_PARTNERS} partners and {MOST_AGREEMENTS} agreements with each"
            );
            return Err(Refusal::never("site.partners", reason));
        }
        Ok(())
    }

    pub(super) fn resume_joins(&mut self, site: SiteId) {
        for (id, _) in self.invitations.joining.iter().filter(|(_, joining)| joining.offer.partner == site) {
            self.timers.set(Timer::Join(*id), self.now);
        }
    }

    pub(super) fn review_join(&mut self, id: Hash) {
        let Some(Joining { invitation, offer }) = self.invitations.joining.get(&id) else { return };
        if self.now >= offer.issued + JOIN_WITHIN {
            let reason = format!(
                "{} did not answer at {} within {JOIN_WITHIN}; check that its daemon runs and can be reached, then join again",
                invitation.certificate.name,
                invitation.addresses.join(", "),
            );
            return self.end_join(id, Err(Refusal::later("site.unreachable", reason, None)));
        }
        self.timers.set(Timer::Join(id), (self.now + REPEAT_JOIN).min(offer.issued + JOIN_WITHIN));
        let offer = offer.clone();
        let (inviter, about) = (offer.partner, self.about(offer.partner));
        self.send(inviter, Message::Join { offer, about });
        self.send_features(inviter);
    }

    pub(super) fn finish_join(&mut self, agreement: &Agreement) {
        if let Some(invitation) = agreement.offer.invitation {
            self.end_join(invitation, Ok(agreement.id()));
        }
    }

    fn end_join(&mut self, invitation: Hash, result: Result<Hash, Refusal>) {
        if self.invitations.joining.remove(&invitation).is_some() {
            self.timers.set(Timer::Join(invitation), Time::NEVER);
            self.directory.stale = true;
            self.emit(Output::Joined { invitation, result });
        }
    }

    pub(super) fn on_join_refused(
        &mut self,
        from: SiteId,
        offer: Hash,
        refusal: Refusal,
    ) -> Result<(), Dropped> {
        if !refusal.is_brief() {
            return Err(Dropped::Oversized("a refusal's text"));
        }
        let mut joins = self.invitations.joining.iter();
        let refused = joins.find(|(_, joining)| joining.offer.id() == offer && joining.offer.partner == from);
        if let Some((&invitation, _)) = refused {
            self.end_join(invitation, Err(refusal));
        }
        Ok(())
    }

    pub(super) fn on_join(
        &mut self,
        from: SiteId,
        offer: Signed<Offer>,
        about: About,
    ) -> Result<(), Dropped> {
        // Looked up before any signature is checked, so that a stranger without an invitation costs little.
        let issued = offer.invitation.and_then(|id| self.invitations.issued.get(&id)).cloned();
        let Issued { invitation, used_by } = issued.ok_or(Dropped::Unauthorised("an unknown invitation"))?;
        let (peer, keys) = self.peers.vet(from, about, self.me)?;
        keys.verify(&offer, from)?;
        let mut invited = invitation.offer(peer.about.card.vo, offer.issued);
        if invited.give.at_once.memory == Terms::MEMORY_IN_PROPORTION {
            invited.give.at_once.memory = offer.give.at_once.memory;
        }
        authorise(*offer == invited, "an offer that differs from its invitation")?;
        if used_by != Some(from) {
            let name = keys.name(from).expect("vetting found a certificate");
            let checked = match invitation.key_serial() <= self.revoked() {
                true => Err(Refusal::never("key.revoked", format!("its key has been revoked; {ASK_AGAIN}"))),
                false if used_by == Some(NOBODY) => Err(Refusal::never(
                    "invitation.revoked",
                    format!("the invitation has been revoked; {ASK_AGAIN}"),
                )),
                false => self.check_invitation(&invitation, used_by.is_some()),
            };
            if let Err(refusal) = checked.and(self.check_newcomer(from, name)).and(self.check_clock(&offer)) {
                self.send(from, Message::JoinRefused { offer: offer.id(), refusal });
                return Ok(());
            }
            self.store_invitation(Issued { invitation, used_by: Some(from) });
            let acceptance = self.identity.key.sign(Acceptance { offer: offer.id(), issued: self.now });
            self.remember(peer);
            self.keep(Paper::Agreement(Agreement { offer, acceptance }));
        } else {
            self.send_standing(from);
        }
        Ok(())
    }

    fn check_clock(&self, offer: &Offer) -> Result<(), Refusal> {
        let apart = (self.now - offer.issued).max(offer.issued - self.now);
        if apart <= offer.skew + JOIN_WITHIN {
            return Ok(());
        }
        let reason = format!(
            "the two sites' clocks differ by {apart}; set both to within {}, then join again",
            offer.skew
        );
        Err(Refusal::later("site.clock", reason, None))
    }
}
