//! VO managers' requests for resources, which admins answer as they would an offer.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::agreements::{AgreementView, NewTerms};
use intertie_api_types::states::AgreementStatus;
use intertie_core::{Governor, OfferStatus, Site, command};
use intertie_host::clock::now;
use intertie_policy::Deal;
use intertie_protocol::{Amount, Change, Offer, Plea, Terms, Time};

use super::{in_words, latest, refused, with_history};
use crate::api::access::Who;
use crate::api::naming::{group_named, site_named, vo_label};
use crate::api::vos::changes::check_token;
use crate::api::{Answer, Failure, Given, State, audit, terms};
use crate::config::DEFAULT_NOTICE;

/// The terms of a request, from this site's side.
fn deal(site: &Site, plea: &Plea) -> Deal {
    let (asked, nothing) = (plea.terms.clone(), Terms::lending(Amount::ZERO, plea.terms.vos.clone()));
    let (give, take) = if plea.host == site.id() { (asked, nothing) } else { (nothing, asked) };
    Deal { give, take, expires: plea.expires, notice: DEFAULT_NOTICE }
}

pub(in crate::api) fn in_short(site: &Site, plea: &Plea) -> String {
    let (amount, vo) =
        (terms::view(&plea.terms, |_| String::new()).at_once(), vo_label(site, plea.terms.vos[0]));
    format!(
        "{}@{} asks {} for {amount} for the VO {vo}",
        plea.user,
        site.name_of(plea.home),
        site.name_of(plea.host)
    )
}

pub(super) fn view(site: &Site, plea: &Plea) -> AgreementView {
    let (Deal { give, take, expires, notice }, partner) = (deal(site, plea), plea.other(site.id()));
    let (state, reason) = match &plea.rejection {
        None => (
            AgreementStatus::Proposed,
            format!("{}; it waits for the admins of both sites", in_short(site, plea)),
        ),
        Some((by, reason)) => {
            let because = if reason.is_empty() { String::new() } else { format!(": {reason}") };
            (AgreementStatus::Rejected, format!("{} has turned the request down{because}", site.name_of(*by)))
        }
    };
    AgreementView {
        id: plea.id().to_string(),
        partner: site.name_of(partner),
        partner_id: partner.to_string(),
        state,
        countered: false,
        is_request: true,
        reason: Some(reason),
        version: 0,
        offered_by: format!("{}@{}", plea.user, site.name_of(plea.home)),
        offered: plea.issued.to_string(),
        note: plea.note.clone(),
        give: terms::view(&give, |vo| vo_label(site, vo)),
        take: terms::view(&take, |vo| vo_label(site, vo)),
        notice_s: notice.0 / 1000,
        signed: None,
        expires: (expires != Time::NEVER).then(|| expires.to_string()),
        history: vec![],
        warnings: vec![],
    }
}

/// A partner's name means its one open request, unless an offer is open too.
pub(super) fn find(site: &Site, typed: &str) -> Option<Plea> {
    let typed = typed.trim().to_ascii_lowercase();
    let has_name = |id| site.name_of(id).eq_ignore_ascii_case(&typed);
    let mut named = site.all_versions().filter(|(partner, _)| has_name(*partner));
    let has_offer =
        named.any(|(_, series)| latest(series).any(|offer| series.status(offer, now()) == OfferStatus::Open));
    let is_meant = |plea: &&Plea| {
        typed.len() >= 4 && plea.id().to_string().starts_with(&typed)
            || !has_offer && plea.rejection.is_none() && has_name(plea.other(site.id()))
    };
    let mut found = site.pleas().filter(is_meant);
    found.next().filter(|_| found.next().is_none()).cloned()
}

/// Makes this site's offer of a request, with the terms that `asked` names in place of the manager's.
pub(super) fn take_up(site: &mut Site, plea: &Plea, asked: NewTerms) -> Answer<AgreementView> {
    let deal = terms::deal(site, Some(plea.other(site.id())), deal(site, plea), &asked, now())?;
    let mut note =
        asked.note.unwrap_or_else(|| format!("{}. {}", in_short(site, plea), plea.note).trim().into());
    note.truncate(note.floor_char_boundary(Offer::LONGEST_NOTE));
    let offer = site.execute(now(), command::TakeUpPlea { plea: plea.id(), deal, note });
    with_history(site, offer.map_err(|refusal| refused(site, refusal))?)
}

pub(super) fn reject(site: &mut Site, plea: Plea, reason: String) -> Answer<AgreementView> {
    site.execute(now(), command::RejectPlea(plea.id(), reason.clone()))
        .map_err(|refusal| refused(site, refusal))?;
    Ok(Json(view(site, &Plea { rejection: Some((site.id(), reason)), ..plea })))
}

pub(in crate::api) async fn make(
    daemon: State,
    caller: Who,
    Path(vo): Path<String>,
    Given(asked): Given<NewTerms>,
) -> Answer<AgreementView> {
    check_token(&caller)?;
    terms::only(&asked, &["site", "note"])?;
    if asked.take.cpus.is_none()
        || asked.take.vos.is_some()
        || asked.notice_s.is_some()
        || serde_json::json!(asked.give) != serde_json::json!(NewTerms::default().give)
    {
        return Err(Failure::invalid(
            "a request has a `site`, a `take` with `cpus` and without `vos`, and may have `lasts_s` and a `note`",
        ));
    }
    let who = Governor { user: caller.user.clone(), is_admin: caller.is_admin };
    let make = move |site: &mut Site| {
        let (charter, _) = group_named(site, &vo)?;
        site.check_governor(&who, charter, &charter.groups[0].path, &Change::SetLease(charter.lease))
            .map_err(|refusal| refused(site, refusal))?;
        let host = site_named(site, asked.site.as_deref().ok_or_else(|| Failure::invalid("name a `site`"))?)?;
        if host == site.id() {
            return Err(Failure::invalid("that is this site; name another from `intertie peers`"));
        }
        let Deal { take, expires, .. } =
            terms::deal(site, Some(host), terms::plain_deal(vec![charter.vo()], &asked)?, &asked, now())?;
        let plea = Plea {
            home: site.id(),
            host,
            user: who.user,
            vo_name: charter.name.clone(),
            terms: take,
            expires,
            note: asked.note.unwrap_or_default(),
            issued: now(),
            rejection: None,
        };
        site.execute(now(), plea.clone()).map_err(|refusal| refused(site, refusal))?;
        Ok(Json(view(site, &plea)))
    };
    audit::change(&daemon, (&caller, "vo.request"), in_words, make).await
}
