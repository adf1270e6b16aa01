//! Making an invitation and taking one up.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::Path;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use intertie_api_types::agreements::{AgreementView, InvitationView, Join, NewTerms, OpenInvitation};
use intertie_core::{Invite, Site, command};
use intertie_host::clock::now;
use intertie_host::random;
use intertie_protocol::{Hash, Invitation, Refusal, RuleName, Signed, Span, Time};
use tokio::sync::broadcast::error::RecvError;

use super::access::Who;
use super::agreements::show;
use super::naming::vo_label;
use super::{Answer, Failure, Given, State, audit, complete, terms};
use crate::daemon::Notice;

const PREFIX: &str = "intertie1-";

/// White space and quotes are what mail and chat add to a long line.
pub(crate) fn invitation_from_text(text: &str) -> Result<Signed<Invitation>, String> {
    let line = super::pasted(text);
    let encoded = line
        .strip_prefix(PREFIX)
        .ok_or(format!("that is no invitation: one is a line that begins with {PREFIX}"))?;
    let invitation =
        URL_SAFE_NO_PAD.decode(encoded).ok().and_then(|bytes| Signed::<Invitation>::from_bytes(bytes).ok());
    let sound = invitation.filter(|invitation| invitation.verify().is_ok());
    sound.ok_or_else(|| "the invitation is damaged or cut short; copy the whole line again".into())
}

/// An invitation's own id admits whoever knows it, so it is listed under that id's hash.
fn public_id(invitation: &Signed<Invitation>) -> Hash {
    Hash::of(&invitation.id().0)
}

pub(crate) fn invitation_view(invitation: &Signed<Invitation>) -> InvitationView {
    InvitationView {
        invitation: format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(invitation.bytes())),
        id: public_id(invitation).to_string(),
        site: invitation.certificate.name.to_string(),
        site_id: invitation.signer().to_string(),
        addresses: invitation.addresses.clone(),
        give: terms::view(&invitation.give, |vo| vo.to_string()),
        take: terms::view(&invitation.take, |vo| vo.to_string()),
        covers_joiners_vo: invitation.joiners_vo,
        notice_s: invitation.notice.0 / 1000,
        expires: invitation.expires.to_string(),
        lasts_s: invitation.lasts.map(|lasts| lasts.0 / 1000),
    }
}

/// For the audit log, which must not hold the invitation itself.
fn in_words(made: &InvitationView) -> (String, String) {
    let terms = format!("lends {}, borrows {}", made.give.at_once(), made.take.at_once());
    (format!("invitation {}", &made.id[..12]), format!("{terms}; good until {}", made.expires))
}

pub(super) async fn invite(
    daemon: State,
    caller: Who,
    Given(asked): Given<NewTerms>,
) -> Answer<InvitationView> {
    terms::only(&asked, &["expires_in_s"])?;
    let valid_for = asked
        .expires_in_s
        .map_or(Ok(Span::days(1)), |seconds| terms::span(seconds, "an invitation's term"))?;
    let own_vos = asked.give.vos.is_none();
    if own_vos != asked.take.vos.is_none() {
        return Err(Failure::invalid("an invitation names VOs for both directions, or for neither"));
    }
    let invite = move |site: &mut Site| {
        let deal = terms::deal(site, None, terms::plain_deal(vec![], &asked)?, &asked, Time(0))?;
        let lasts = (deal.expires != Time::NEVER).then_some(Span(deal.expires.0));
        let invite = Invite {
            give: deal.give,
            take: deal.take,
            own_vos,
            notice: deal.notice,
            valid_for,
            lasts,
            secret: random(),
        };
        Ok(Json(invitation_view(&site.execute(now(), invite))))
    };
    audit::change(&daemon, (&caller, "agreement.invite"), in_words, invite).await
}

fn open_view(site: &Site, invitation: &Signed<Invitation>) -> OpenInvitation {
    let [give, take] =
        [&invitation.give, &invitation.take].map(|terms| terms::view(terms, |vo| vo_label(site, vo)));
    OpenInvitation {
        id: public_id(invitation).to_string(),
        expires: invitation.expires.to_string(),
        give,
        take,
    }
}

pub(super) async fn list(daemon: State) -> Json<Vec<OpenInvitation>> {
    let read = |site: &Site| site.open_invitations(now()).map(|one| open_view(site, one)).collect::<Vec<_>>();
    let mut all = daemon.engine.query(read).await;
    all.sort_by(|one, other| one.expires.cmp(&other.expires));
    Json(all)
}

pub(super) async fn revoke(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<OpenInvitation> {
    let revoke = move |site: &mut Site| {
        let open: BTreeMap<_, _> =
            site.open_invitations(now()).map(|one| (public_id(one).0, one.clone())).collect();
        let matching =
            |digits: &str| open.keys().copied().filter(|id| hex::encode(id).starts_with(digits)).collect();
        let invitation = open[&complete("open invitation", &typed, matching)?].clone();
        let view = open_view(site, &invitation);
        site.execute(now(), command::RevokeInvitation(invitation));
        Ok(Json(view))
    };
    let words = |gone: &OpenInvitation| (format!("invitation {}", &gone.id[..12]), String::new());
    audit::change(&daemon, (&caller, "agreement.revoke-invitation"), words, revoke).await
}

pub(super) async fn join(daemon: State, caller: Who, Given(asked): Given<Join>) -> Answer<AgreementView> {
    let invitation = invitation_from_text(&asked.invitation).map_err(Failure::invalid)?;
    let (id, inviter) = (invitation.id(), invitation.certificate.name.to_string());
    let site = invitation.signer();
    let refused = |refusal| {
        let foreign = daemon.net.why_foreign(site).map(|why| Refusal::never(RuleName::SiteVersion, why));
        Failure::refusal(inviter.clone(), foreign.unwrap_or(refusal))
    };
    let mut notices = daemon.dispatcher.notices.subscribe();
    let (own, terms) = (daemon.0.clone(), invitation_view(&invitation));
    let detail = format!("asks to lend {}, and to borrow {}", terms.take.at_once(), terms.give.at_once());
    let deed = caller.actor().did("agreement.join", &inviter, detail);
    let join =
        move |site: &mut Site| site.execute(now(), command::Join(invitation)).map(|()| own.audit.note(deed));
    daemon.engine.call(join).await.map_err(refused)?;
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
