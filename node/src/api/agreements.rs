//! Invitations and agreements.

use axum::Json;
use axum::extract::Path;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use intertie_protocol::{Agreement, Invitation, Label, Signed, Span, Terms, Time, VoId};
use tokio::sync::broadcast::error::RecvError;

use super::naming::{vo_label, vo_named};
use super::types::{AgreementView, Amounts, InvitationView, Join, NewInvitation, TermsView};
use super::{Answer, Failure, Given, State, complete};
use crate::daemon::{Notice, now};
use crate::folder::random;
use crate::site::{Invite, Site};

const PREFIX: &str = "intertie1-";

/// White space and quotes are what mail and chat add to a long line.
pub(crate) fn invitation_from_text(text: &str) -> Result<Signed<Invitation>, String> {
    let line: String = text.split(|c: char| c.is_whitespace() || "\"'`<>\u{feff}".contains(c)).collect();
    let encoded = line
        .strip_prefix(PREFIX)
        .ok_or(format!("that is no invitation: one is a line that begins with {PREFIX}"))?;
    let invitation =
        URL_SAFE_NO_PAD.decode(encoded).ok().and_then(|bytes| Signed::<Invitation>::from_bytes(bytes).ok());
    let sound = invitation.filter(|invitation| invitation.verify().is_ok());
    sound.ok_or_else(|| "the invitation is damaged or cut short; copy the whole line again".into())
}

pub(crate) fn invitation_view(invitation: &Signed<Invitation>) -> InvitationView {
    InvitationView {
        invitation: format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(invitation.bytes())),
        site: invitation.certificate.name.to_string(),
        site_id: invitation.signer().to_string(),
        addresses: invitation.addresses.clone(),
        give: invitation.give.at_once.into(),
        take: invitation.take.at_once.into(),
        vos: invitation.take.vos.iter().map(VoId::to_string).collect(),
        notice_s: invitation.take.preemptible.then_some(invitation.notice.0 / 1000),
        top_price: invitation.give.top_rates.into(),
        covers_joiners_vo: invitation.joiners_vo,
        expires: invitation.expires.to_string(),
        lasts_s: invitation.lasts.map(|lasts| lasts.0 / 1000),
    }
}

/// A VO that this site has not heard of is named by its whole id.
fn vo_typed(site: &Site, typed: &str) -> Result<VoId, Failure> {
    let label: Label = typed.parse().map_err(Failure::invalid)?;
    label.whole_id().map_or_else(|| vo_named(site, &label).map(|charter| charter.vo()), Ok)
}

pub(super) async fn invite(daemon: State, Given(asked): Given<NewInvitation>) -> Answer<InvitationView> {
    let valid_for = asked.expires_in_s.map_or(Span::days(1), Span::seconds);
    let lasts = asked.lasts_s.map(Span::seconds);
    if [Some(valid_for), lasts].into_iter().flatten().any(|span| span == Span::ZERO || span > Span::LONGEST) {
        return Err(Failure::invalid("an invitation and its agreement each last from 1s to 3650d"));
    }
    if asked.vos.len() > Terms::MOST_VOS {
        return Err(Failure::invalid("an invitation covers at most 256 VOs"));
    }
    let invite = move |site: &mut Site| {
        let vos: Vec<_> = asked.vos.iter().map(|name| vo_typed(site, name)).collect::<Result<_, _>>()?;
        let terms = |at_once: Amounts| Terms {
            top_rates: asked.top_price.map(Into::into).unwrap_or_default(),
            preemptible: asked.notice_s.is_some(),
            ..Terms::lending(at_once.into(), vos.clone())
        };
        let (give, take, notice) =
            (terms(asked.give), terms(asked.take), Span::seconds(asked.notice_s.unwrap_or(0)));
        let invite =
            Invite { give, take, own_vos: vos.is_empty(), notice, valid_for, lasts, secret: random() };
        Ok(Json(invitation_view(&site.invite(now(), invite))))
    };
    daemon.engine.call(invite).await
}

pub(super) async fn join(daemon: State, Given(asked): Given<Join>) -> Answer<AgreementView> {
    let invitation = invitation_from_text(&asked.invitation).map_err(Failure::invalid)?;
    let (id, inviter) = (invitation.id(), invitation.certificate.name.to_string());
    let refused = |refusal| Failure::refusal(inviter.clone(), refusal);
    let mut notices = daemon.dispatcher.notices.subscribe();
    daemon.engine.call(move |site| site.join(now(), invitation)).await.map_err(refused)?;
    let agreement = loop {
        match notices.recv().await {
            Ok(Notice::Joined(invitation, result)) if invitation == id => break result.map_err(refused)?,
            Ok(_) => {}
            Err(RecvError::Lagged(_) | RecvError::Closed) => {
                return Err(Failure::failed("the site is too busy to tell; see `intertie agreement list`"));
            }
        }
    };
    show(daemon, Path(agreement.to_string())).await
}

fn view(site: &Site, agreement: &Agreement) -> AgreementView {
    let (offer, partner) = (&agreement.offer, agreement.offer.other(site.id()));
    let terms = |terms: &Terms| {
        let Amounts { cpus, memory_bytes, gpus } = terms.at_once.into();
        TermsView {
            cpus,
            memory_bytes,
            gpus,
            vos: terms.vos.iter().map(|vo| vo_label(site, *vo)).collect(),
            notice_s: terms.preemptible.then_some(offer.notice.0 / 1000),
            top_price: terms.top_rates.into(),
        }
    };
    AgreementView {
        id: agreement.id().to_string(),
        partner: site.name_of(partner),
        partner_id: partner.to_string(),
        state: if offer.expires > now() { "active" } else { "ended" }.into(),
        give: terms(offer.lent_by(site.id())),
        take: terms(offer.lent_by(partner)),
        signed: agreement.acceptance.issued.to_string(),
        expires: (offer.expires != Time::NEVER).then(|| offer.expires.to_string()),
    }
}

pub(super) async fn list(daemon: State) -> Json<Vec<AgreementView>> {
    let read = |site: &mut Site| site.agreements().map(|agreement| view(site, agreement)).collect::<Vec<_>>();
    let mut agreements = daemon.engine.call(read).await;
    agreements.sort_by(|one, other| one.signed.cmp(&other.signed));
    Json(agreements)
}

pub(super) async fn show(daemon: State, Path(typed): Path<String>) -> Answer<AgreementView> {
    let read = move |site: &mut Site| {
        let find = |digits: &str| {
            site.agreements().filter(|known| known.id().to_string().starts_with(digits)).collect()
        };
        complete("agreement", &typed, find).map(|agreement| Json(view(site, agreement)))
    };
    daemon.engine.call(read).await
}
