//! Making an invitation and taking one up.
//!
//! The joining site stores nothing until it sees the agreement. If it crashes or gives up first, the inviter's next
//! [`Message::Standing`] brings the agreement back with the joiner's own signature on it.

use std::collections::BTreeMap;

use intertie_protocol::{
    About, Acceptance, Agreement, Amount, Invitation, Message, Offer, Paper, Refusal, RuleName, Signed,
    SiteId, Span, Terms, Time,
};

use super::{Agreements, lent_at};
use crate::context::Context;
use crate::facts::Fact;
use crate::ids::{InvitationId, OfferId};
use crate::interface::{Dropped, Output, authorise, check_brief};
use crate::peers::Peers;
use crate::records::{Issued, Record};
use crate::timers::Timer;

const JOIN_WITHIN: Span = Span::seconds(15);
const REPEAT_JOIN: Span = Span::seconds(2);
const ASK_AGAIN: &str = "ask the inviting site for a new one";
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

impl Invite {
    /// Returns the terms for an agreement that is free of charge, covers the two sites' own VOs, and never expires.
    pub fn simple(give: Amount, take: Amount, secret: [u8; 16]) -> Self {
        let [give, take] = [give, take].map(|at_once| Terms::lending(at_once, vec![]));
        Self { give, take, own_vos: true, notice: Span::ZERO, valid_for: Span::days(1), lasts: None, secret }
    }
}

#[derive(Default)]
pub(super) struct Invitations {
    issued: BTreeMap<InvitationId, Issued>,
    joining: BTreeMap<InvitationId, Joining>,
}

struct Joining {
    invitation: Signed<Invitation>,
    offer: Signed<Offer>,
}

impl Agreements {
    /// The sites that are being joined, with their addresses.
    pub(crate) fn inviters(&self) -> impl Iterator<Item = (SiteId, Vec<String>)> {
        let joins = self.invitations.joining.values();
        joins.map(|Joining { invitation, .. }| (invitation.signer(), invitation.addresses.clone()))
    }

    pub(crate) fn restore_invitation(&mut self, issued: Issued) {
        self.invitations.issued.insert(issued.invitation.id(), issued);
    }

    fn store_invitation(
        &mut self,
        cx: &mut Context,
        invitation: Signed<Invitation>,
        used_by: Option<SiteId>,
    ) {
        let issued = Issued { invitation, used_by };
        cx.write(Record::Invitation(issued.clone()));
        self.restore_invitation(issued);
    }

    pub(crate) fn invite(&mut self, cx: &mut Context, invite: Invite) -> Signed<Invitation> {
        let covering = |mut terms: Terms| {
            terms.vos.extend(invite.own_vos.then(|| cx.own_vo()));
            terms
        };
        let invitation = cx.sign(Invitation {
            certificate: cx.identity.key.certificate().clone(),
            addresses: cx.config.addresses.clone(),
            secret: invite.secret,
            expires: cx.now + invite.valid_for,
            give: covering(invite.give),
            take: covering(invite.take),
            joiners_vo: invite.own_vos,
            notice: invite.notice,
            lasts: invite.lasts,
        });
        self.store_invitation(cx, invitation.clone(), None);
        invitation
    }

    /// The invitations that have been neither used nor revoked.
    pub(crate) fn unused_invitations(&self) -> impl Iterator<Item = &Signed<Invitation>> {
        self.invitations.issued.values().filter(|one| one.used_by.is_none()).map(|one| &one.invitation)
    }

    pub(crate) fn revoke_invitation(&mut self, cx: &mut Context, invitation: Signed<Invitation>) {
        self.store_invitation(cx, invitation, Some(Issued::NOBODY));
    }

    /// Starts to take up an invitation. [`Output::Joined`] tells how that ends.
    pub(crate) fn join(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        invitation: Signed<Invitation>,
    ) -> Result<(), Refusal> {
        let (id, inviter) = (invitation.id(), invitation.signer());
        if let Err(invalid) = invitation.verify() {
            let reason = format!("the invitation is damaged ({invalid}); copy the whole line again");
            return Err(Refusal::never(RuleName::InvitationDamaged, reason));
        }
        if inviter == self.me {
            let reason = "this site made the invitation; run `intertie join` at the other site";
            return Err(Refusal::never(RuleName::InvitationOwn, reason));
        }
        let is_used = self.last_with(inviter).any(|agreement| agreement.offer.series == id);
        check_invitation(&invitation, is_used, cx.now)?;
        self.check_newcomer(cx, peers, inviter, &invitation.certificate.name)?;
        if !self.invitations.joining.contains_key(&id) {
            let mut offer = invitation.offer(cx.own_vo(), cx.now);
            offer.give.at_once = lent_at(cx, peers, self.me, offer.give.at_once);
            self.invitations.joining.insert(id, Joining { invitation, offer: cx.sign(offer) });
            cx.note(Fact::JoinsChanged);
            cx.wake(Timer::Join(id));
        }
        Ok(())
    }

    /// Repeats the open requests to join the site, now that there is a new link to it.
    pub(crate) fn resume_joins(&self, cx: &mut Context, site: SiteId) {
        for (id, _) in self.invitations.joining.iter().filter(|(_, joining)| joining.offer.partner == site) {
            cx.wake(Timer::Join(*id));
        }
    }

    /// Returns the offer that is to be sent to the inviter now. Returns `None` if the join is over or has just timed out.
    pub(crate) fn review_join(&mut self, cx: &mut Context, id: InvitationId) -> Option<Signed<Offer>> {
        let Joining { invitation, offer } = self.invitations.joining.get(&id)?;
        if cx.now < offer.issued + JOIN_WITHIN {
            cx.timers.set(Timer::Join(id), (cx.now + REPEAT_JOIN).min(offer.issued + JOIN_WITHIN));
            return Some(offer.clone());
        }
        let reason = format!(
            "{} did not answer at {} within {JOIN_WITHIN}; check that its daemon runs and can be reached, \
             then join again",
            invitation.certificate.name,
            invitation.addresses.join(", "),
        );
        self.end_join(cx, id, Err(Refusal::later(RuleName::SiteUnreachable, reason, None)));
        None
    }

    pub(super) fn finish_join(&mut self, cx: &mut Context, agreement: &Agreement) {
        if let Some(invitation) = agreement.offer.invitation {
            self.end_join(cx, invitation, Ok(agreement.id()));
        }
    }

    fn end_join(&mut self, cx: &mut Context, invitation: InvitationId, result: Result<OfferId, Refusal>) {
        if self.invitations.joining.remove(&invitation).is_some() {
            cx.timers.set(Timer::Join(invitation), Time::NEVER);
            cx.note(Fact::JoinsChanged);
            cx.emit(Output::Joined { invitation, result });
        }
    }

    pub(crate) fn on_join_refused(
        &mut self,
        cx: &mut Context,
        from: SiteId,
        offer: OfferId,
        refusal: Refusal,
    ) -> Result<(), Dropped> {
        check_brief(Some(&refusal))?;
        let mut joins = self.invitations.joining.iter();
        let refused = joins.find(|(_, joining)| joining.offer.id() == offer && joining.offer.partner == from);
        if let Some((&invitation, _)) = refused {
            self.end_join(cx, invitation, Err(refusal));
        }
        Ok(())
    }

    pub(crate) fn on_join(
        &mut self,
        cx: &mut Context,
        peers: &mut Peers,
        from: SiteId,
        offer: Signed<Offer>,
        about: About,
    ) -> Result<(), Dropped> {
        // The invitation is looked up before any signature is checked, so that a stranger without an invitation costs
        // little.
        let issued = offer.invitation.and_then(|id| self.invitations.issued.get(&id)).cloned();
        let Issued { invitation, used_by } = issued.ok_or(Dropped::Unauthorised("an unknown invitation"))?;
        let (peer, keys) = peers.vet(from, about)?;
        keys.verify(&offer, from)?;
        let mut invited = invitation.offer(peer.about.card.vo, offer.issued);
        if invited.give.at_once.memory == Terms::MEMORY_IN_PROPORTION {
            invited.give.at_once.memory = offer.give.at_once.memory;
        }
        authorise(*offer == invited, "an offer that differs from its invitation")?;
        if used_by == Some(from) {
            cx.note(Fact::JoinRepeated(from));
            return Ok(());
        }
        let name = keys.name(from).expect("vetting found a certificate");
        let checked = if invitation.key_serial() <= cx.revoked() {
            Err(Refusal::never(RuleName::KeyRevoked, format!("its key has been revoked; {ASK_AGAIN}")))
        } else if used_by == Some(Issued::NOBODY) {
            Err(Refusal::never(
                RuleName::InvitationRevoked,
                format!("the invitation has been revoked; {ASK_AGAIN}"),
            ))
        } else {
            check_invitation(&invitation, used_by.is_some(), cx.now)
        };
        if let Err(refusal) =
            checked.and(self.check_newcomer(cx, peers, from, name)).and(check_clock(&offer, cx.now))
        {
            cx.send(from, Message::JoinRefused { offer: offer.id(), refusal });
            return Ok(());
        }
        self.store_invitation(cx, invitation, Some(from));
        let acceptance = cx.sign(Acceptance { offer: offer.id(), issued: cx.now });
        peers.remember(cx, peer);
        self.keep(cx, Paper::Agreement(Agreement { offer, acceptance }));
        Ok(())
    }
}

fn check_invitation(invitation: &Invitation, is_used: bool, now: Time) -> Result<(), Refusal> {
    if is_used {
        let reason = format!("the invitation has already been used, and works only once; {ASK_AGAIN}");
        return Err(Refusal::never(RuleName::InvitationUsed, reason));
    }
    if invitation.expires <= now {
        let reason = format!("the invitation expired at {:.0}; {ASK_AGAIN}", invitation.expires);
        return Err(Refusal::never(RuleName::InvitationExpired, reason));
    }
    Ok(())
}

fn check_clock(offer: &Offer, now: Time) -> Result<(), Refusal> {
    let apart = (now - offer.issued).max(offer.issued - now);
    if apart <= offer.skew + JOIN_WITHIN {
        return Ok(());
    }
    let reason = format!(
        "the two sites' clocks differ by {apart}; set both to within {}, then join again",
        offer.skew
    );
    Err(Refusal::later(RuleName::SiteClock, reason, None))
}
