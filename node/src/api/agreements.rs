//! Offers and agreements.

pub(super) mod requests;

use axum::Json;
use axum::extract::Path;
use intertie_api_types::agreements::{AgreementView, Changed, NewTerms, Parting, Version};
use intertie_api_types::states::AgreementStatus;
use intertie_core::{AgreementVersions, OfferStatus, Site, command};
use intertie_host::clock::now;
use intertie_policy::Deal;
use intertie_protocol::{Hash, Offer, Refusal, RuleName, Signed, Span, Time};

use super::access::Who;
use super::naming::{site_named, vo_label};
use super::{Answer, Failure, Given, State, audit, complete, terms};

fn view(site: &Site, series: &AgreementVersions, offer: &Signed<Offer>) -> AgreementView {
    let (partner, fate) = (offer.other(site.id()), series.status(offer, now()));
    let (state, reason) = match fate {
        OfferStatus::Open => {
            (AgreementStatus::Proposed, Some(format!("it waits for {}", site.name_of(offer.partner))))
        }
        OfferStatus::Active => (AgreementStatus::Active, None),
        OfferStatus::Countered(_) | OfferStatus::Declined(_) | OfferStatus::Lapsed => {
            (AgreementStatus::Rejected, Some(site.status_in_words(fate)))
        }
        OfferStatus::Amended(_) | OfferStatus::Expired | OfferStatus::Terminated(_) => {
            (AgreementStatus::Ended, Some(site.status_in_words(fate)))
        }
    };
    AgreementView {
        id: offer.id().to_string(),
        partner: site.name_of(partner),
        partner_id: partner.to_string(),
        state,
        countered: matches!(fate, OfferStatus::Countered(_)),
        reason,
        version: offer.version,
        offered_by: site.name_of(offer.signer()),
        offered: offer.issued.to_string(),
        note: offer.note.clone(),
        give: terms::view(offer.lent_by(site.id()), |vo| vo_label(site, vo)),
        take: terms::view(offer.lent_by(partner), |vo| vo_label(site, vo)),
        notice_s: offer.notice.0 / 1000,
        signed: series.agreement(offer).map(|agreement| agreement.acceptance.issued.to_string()),
        expires: (offer.expires != Time::NEVER).then(|| offer.expires.to_string()),
        history: vec![],
        is_request: false,
        warnings: vec![],
    }
}

fn changes(old: &AgreementView, new: &AgreementView) -> Vec<Changed> {
    let words = |view: &AgreementView| {
        let give = view.give.in_words().map(|(term, words)| (format!("lends: {term}"), words));
        let take = view.take.in_words().map(|(term, words)| (format!("borrows: {term}"), words));
        let rest = [
            ("notice".into(), Span::seconds(view.notice_s).to_string()),
            ("expires".into(), view.expires.clone().unwrap_or("never".into())),
        ];
        give.into_iter().chain(take).chain(rest)
    };
    let pairs = words(old).zip(words(new)).filter(|(old, new)| old != new);
    pairs.map(|((term, old), (_, new))| Changed { term, old, new }).collect()
}

fn with_history(site: &Site, id: Hash) -> Answer<AgreementView> {
    let (series, offer) = site.find_offer(id).map_err(|refusal| refused(site, refusal))?;
    let (mut history, mut earlier) = (Vec::new(), None::<AgreementView>);
    for new in series.offers().map(|offer| view(site, series, offer)) {
        history.push(Version {
            id: new.id.clone(),
            version: new.version,
            offered_by: new.offered_by.clone(),
            offered: new.offered.clone(),
            state: new.state,
            countered: new.countered,
            reason: new.reason.clone(),
            note: new.note.clone(),
            changes: earlier.iter().flat_map(|old| changes(old, &new)).collect(),
        });
        if new.signed.is_some() || earlier.as_ref().is_none_or(|old| old.signed.is_none()) {
            earlier = Some(new);
        }
    }
    let warnings = super::vos::warnings::of_partner(site, offer.other(site.id()));
    Ok(Json(AgreementView { history, warnings, ..view(site, series, offer) }))
}

/// The last version that both have signed, and the last offer if it is later.
fn latest(series: &AgreementVersions) -> impl Iterator<Item = &Signed<Offer>> {
    let current = series.current().map(|agreement| &agreement.offer);
    current.into_iter().chain(series.offers().next_back().filter(|last| Some(*last) != current))
}

/// A partner's name means its one offer or agreement that best `suits`.
fn find(site: &Site, typed: &str, suits: fn(OfferStatus) -> u8) -> Result<Hash, Failure> {
    let with_it =
        site.all_versions().filter(|(partner, _)| site.name_of(*partner).eq_ignore_ascii_case(typed.trim()));
    let rated = with_it
        .flat_map(|(_, series)| latest(series).map(|offer| (suits(series.status(offer, now())), offer.id())));
    let mut found: Vec<_> = rated.collect();
    let best = found.iter().map(|(rating, _)| *rating).max();
    found.retain(|(rating, _)| Some(*rating) == best);
    match found[..] {
        [(_, only)] => Ok(only),
        [] => complete("agreement", typed, |digits| {
            let ids = site.all_versions().flat_map(|(_, series)| series.offers()).map(Signed::id);
            ids.filter(|id| id.to_string().starts_with(digits)).take(2).collect()
        }),
        _ => {
            let ids: Vec<_> = found.iter().take(20).map(|(_, id)| id.short()).collect();
            Err(Failure::invalid(format!("there are several with {typed}; name one of {}", ids.join(", "))))
        }
    }
}

fn open_first(fate: OfferStatus) -> u8 {
    u8::from(fate == OfferStatus::Open) * 2 + u8::from(fate == OfferStatus::Active)
}

fn in_force_first(fate: OfferStatus) -> u8 {
    u8::from(fate == OfferStatus::Active) * 2 + u8::from(fate == OfferStatus::Expired)
}

/// For the audit log.
fn in_words(agreement: &AgreementView) -> (String, String) {
    let AgreementView { partner, id, give, take, reason, .. } = agreement;
    let reason = reason.iter().map(|reason| format!("; {reason}")).collect::<String>();
    (partner.clone(), format!("{}: lends {}, borrows {}{reason}", &id[..12], give.at_once(), take.at_once()))
}

fn refused(site: &Site, refusal: Refusal) -> Failure {
    Failure::refusal(site.name_of(site.id()), refusal)
}

pub(super) async fn list(daemon: State) -> Json<Vec<AgreementView>> {
    let read = |site: &Site| {
        let all =
            site.all_versions().flat_map(|(_, series)| latest(series).map(|offer| view(site, series, offer)));
        all.chain(site.pleas().map(|plea| requests::view(site, plea))).collect::<Vec<_>>()
    };
    let mut agreements = daemon.engine.query(read).await;
    agreements.sort_by(|one, other| one.offered.cmp(&other.offered));
    Json(agreements)
}

pub(super) async fn show(daemon: State, Path(typed): Path<String>) -> Answer<AgreementView> {
    let show = move |site: &Site| match requests::find(site, &typed) {
        Some(plea) => Ok(Json(requests::view(site, &plea))),
        None => with_history(site, find(site, &typed, open_first)?),
    };
    daemon.engine.query(show).await
}

pub(super) async fn propose(
    daemon: State,
    caller: Who,
    Given(asked): Given<NewTerms>,
) -> Answer<AgreementView> {
    terms::only(&asked, &["site", "note"])?;
    let propose = move |site: &mut Site| {
        let partner =
            site_named(site, asked.site.as_deref().ok_or_else(|| Failure::invalid("name a `site`"))?)?;
        if partner == site.id() {
            return Err(Failure::invalid("that is this site; name another from `intertie peers`"));
        }
        let vos = [site.own_vo()].into_iter().chain(site.card_of(partner).map(|card| card.vo)).collect();
        let deal = terms::deal(site, Some(partner), terms::plain_deal(vos, &asked)?, &asked, now())?;
        let id = site
            .execute(now(), command::Propose { site: partner, deal, note: asked.note.unwrap_or_default() });
        with_history(site, id.map_err(|refusal| refused(site, refusal))?)
    };
    audit::change(&daemon, (&caller, "agreement.propose"), in_words, propose).await
}

/// `counter`, `amend` and `renew` each offer a further version.
fn follow(site: &mut Site, typed: &str, asked: NewTerms, how: &str) -> Answer<AgreementView> {
    terms::only(&asked, &["note"])?;
    if let Some(plea) = requests::find(site, typed).filter(|_| how == "counter") {
        return requests::take_up(site, &plea, asked);
    }
    let id = find(site, typed, if how == "counter" { open_first } else { in_force_first })?;
    let (_, offer) = site.find_offer(id).map_err(|refusal| refused(site, refusal))?;
    let [give, take] = [site.id(), offer.other(site.id())].map(|lender| offer.lent_by(lender).clone());
    let old = Deal { give, take, expires: offer.expires, notice: offer.notice };
    let mut deal = terms::deal(site, Some(offer.other(site.id())), old.clone(), &asked, now())?;
    if how == "renew" && asked.lasts_s.is_none() && offer.expires != Time::NEVER {
        deal.expires = now() + (offer.expires - offer.issued);
    }
    if deal == old && how != "counter" {
        return Err(Failure::invalid("that would change nothing; name the terms that should differ"));
    }
    let id = site.execute(now(), command::Counter { offer: id, deal, note: asked.note.unwrap_or_default() });
    with_history(site, id.map_err(|refusal| refused(site, refusal))?)
}

pub(super) async fn counter(
    daemon: State,
    caller: Who,
    Path(id): Path<String>,
    Given(asked): Given<NewTerms>,
) -> Answer<AgreementView> {
    audit::change(&daemon, (&caller, "agreement.counter"), in_words, move |site| {
        follow(site, &id, asked, "counter")
    })
    .await
}

pub(super) async fn amend(
    daemon: State,
    caller: Who,
    Path(id): Path<String>,
    Given(asked): Given<NewTerms>,
) -> Answer<AgreementView> {
    audit::change(&daemon, (&caller, "agreement.amend"), in_words, move |site| {
        follow(site, &id, asked, "amend")
    })
    .await
}

pub(super) async fn renew(
    daemon: State,
    caller: Who,
    Path(id): Path<String>,
    Given(asked): Given<NewTerms>,
) -> Answer<AgreementView> {
    audit::change(&daemon, (&caller, "agreement.renew"), in_words, move |site| {
        follow(site, &id, asked, "renew")
    })
    .await
}

fn decide(
    site: &mut Site,
    (typed, suits): (&str, fn(OfferStatus) -> u8),
    decision: impl FnOnce(&mut Site, Hash) -> Result<(), Refusal>,
) -> Answer<AgreementView> {
    let id = find(site, typed, suits)?;
    decision(site, id).map_err(|refusal| refused(site, refusal))?;
    with_history(site, id)
}

pub(super) async fn accept(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<AgreementView> {
    let accept = move |site: &mut Site| match requests::find(site, &typed) {
        Some(plea) => requests::take_up(site, &plea, NewTerms::default()),
        None => decide(site, (&typed, open_first), |site, id| site.execute(now(), command::Accept(id))),
    };
    audit::change(&daemon, (&caller, "agreement.accept"), in_words, accept).await
}

pub(super) async fn reject(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Given(asked): Given<Parting>,
) -> Answer<AgreementView> {
    if asked.now || asked.reason.len() > Offer::LONGEST_NOTE {
        return Err(Failure::invalid("a rejection has only a reason, of at most 1024 bytes"));
    }
    let reject = move |site: &mut Site| match requests::find(site, &typed) {
        Some(plea) => requests::reject(site, plea, asked.reason),
        None => {
            let refusal = Refusal::never(RuleName::OfferRejected, asked.reason);
            decide(site, (&typed, open_first), |site, id| site.execute(now(), command::Reject(id, refusal)))
        }
    };
    audit::change(&daemon, (&caller, "agreement.reject"), in_words, reject).await
}

pub(super) async fn end(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Given(asked): Given<Parting>,
) -> Answer<AgreementView> {
    let end = move |site: &mut Site, agreement| {
        site.execute(now(), command::End { agreement, evicts: asked.now, reason: asked.reason })
    };
    audit::change(&daemon, (&caller, "agreement.end"), in_words, move |site| {
        decide(site, (&typed, in_force_first), end)
    })
    .await
}
