//! Agreements and offers, and an admin's answers to them.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::agreements::{AgreementView, NewTerms, Parting, TermsChange, Version};
use intertie_api_types::states::AgreementStatus;
use intertie_protocol::Span;
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::Value;

use super::parts::{Shown, done, fields, frame, link, state, table, text, time};
use crate::api::access::Who;
use crate::api::{Answer, Failure, Given, State, agreements};

/// The API calls an offer rejected even if it was answered with other terms.
fn standing(status: AgreementStatus, is_countered: bool) -> Markup {
    state(if is_countered { "countered" } else { status.as_str() })
}

fn row(one: &AgreementView) -> Markup {
    html! {
        td { (link("agreements", &one.id)) } td { (one.partner) } td { (standing(one.state, one.countered)) }
        td { (one.give.at_once()) } td { (one.take.at_once()) }
        td { @if let Some(end) = &one.expires { (time(end)) } @else { "never" } }
        td.faint { (text(one.reason.as_deref().unwrap_or_default())) }
    }
}

pub(super) async fn list(daemon: State, caller: Who) -> Shown {
    let Json(mut all) = agreements::list(daemon.clone()).await;
    all.reverse();
    all.sort_by_key(|one| (one.state != AgreementStatus::Proposed, one.state != AgreementStatus::Active));
    let none = html! {
        "No agreements yet. The first comes from " code { "intertie invite" } " or " code { "intertie join" }
        ". Offers from other members then appear here, for an admin to answer."
    };
    let headings = ["Id", "Partner", "State", "This site lends", "This site borrows", "Expires", "Reason"];
    frame(&daemon, &caller, "agreements", "Agreements", table(&headings, all.iter().map(row), none))
}

fn version(one: &Version) -> Markup {
    html! {
        td { (link("agreements", &one.id)) } td { (one.offered_by) } td { (time(&one.offered)) } td { (standing(one.state, one.countered)) }
        td { @for change in &one.changes { div { (change.term) ": " (change.old) " → " (change.new) } } }
        td { (text(&one.note)) }
    }
}

/// Each form names this version by its whole id, so an admin signs only what they have read.
fn answers(offer: &AgreementView) -> Markup {
    let (to, is_theirs) = (
        |how| format!("/dashboard/agreements/{}/{how}", offer.id),
        offer.is_request || offer.offered_by == offer.partner,
    );
    html! {
        h2 { "Answer" }
        @if is_theirs {
            form.card data-to=(to("accept")) { button.first { "Accept and sign" } span.faint { @if offer.is_request { "The terms hold once the other site's admin has signed too." } @else { "The terms above hold at once." } } }
            form.card data-to=(to("counter")) {
                label { "This site lends" input name="give" value=(offer.give.at_once()) required; }
                label { "This site borrows" input name="take" value=(offer.take.at_once()) required; }
                label { "Note" input name="note" maxlength="1024"; }
                button { "Counter" }
            }
        }
        form.card data-to=(to("reject")) {
            label { "Reason" input name="reason" maxlength="1024"; }
            button { @if is_theirs { "Reject" } @else { "Withdraw" } }
        }
    }
}

pub(super) async fn show(daemon: State, caller: Who, id: Path<String>) -> Shown {
    let Json(one) = agreements::show(daemon.clone(), id).await?;
    let terms = one.give.in_words().into_iter().zip(one.take.in_words());
    let terms =
        terms.map(|((term, give), (_, take))| html! { td.faint { (term) } td { (give) } td { (take) } });
    let body = html! {
        (fields([
            ("State", Some(html! { (standing(one.state, one.countered)) " " (text(one.reason.as_deref().unwrap_or_default())) })),
            ("Id", Some(html! { code { (one.id) } })),
            ("Partner's id", Some(html! { code { (one.partner_id) } })),
            ("Note", Some(&one.note).filter(|note| !note.is_empty()).map(text)),
            ("Signed", one.signed.as_ref().map(time)),
            ("Expires", Some(one.expires.as_ref().map_or_else(|| text("never"), time))),
            ("Notice", Some(text(Span::seconds(one.notice_s).to_string()))),
        ]))
        (table(&["Term", "This site lends", "This site borrows"], terms, html! {}))
        @if one.state == AgreementStatus::Proposed {
            @if caller.is_admin { (answers(&one)) } @else { p.faint { "Only the site's admins can answer an offer." } }
        }
        @if one.history.len() > 1 {
            h2 { "Versions" }
            (table(&["Id", "Offered by", "Offered", "State", "Changes", "Note"], one.history.iter().map(version), html! {}))
        }
    };
    let title = match &one.signed {
        Some(_) => format!("Agreement with {}", one.partner),
        None if one.is_request => format!("Request from {}", one.offered_by),
        None => {
            format!("Offer {} {}", if one.offered_by == one.partner { "from" } else { "to" }, one.partner)
        }
    };
    frame(&daemon, &caller, "agreements", &title, body)
}

fn answered(Json(one): Json<AgreementView>, words: &str) -> Answer<Value> {
    done(words.replace("SITE", &one.partner), format!("#/agreements/{}", one.id))
}

pub(super) async fn accept(daemon: State, caller: Who, id: Path<String>) -> Answer<Value> {
    let one = agreements::accept(daemon, caller, id).await?;
    let words = if one.signed.is_some() {
        "The agreement with SITE is signed."
    } else {
        "Your terms are offered to SITE."
    };
    answered(one, words)
}

pub(super) async fn reject(
    daemon: State,
    caller: Who,
    id: Path<String>,
    asked: Given<Parting>,
) -> Answer<Value> {
    answered(agreements::reject(daemon, caller, id, asked).await?, "The offer is closed, and SITE is told.")
}

#[derive(Deserialize)]
pub(super) struct Counter {
    give: String,
    take: String,
    note: String,
}

pub(super) async fn counter(
    daemon: State,
    caller: Who,
    id: Path<String>,
    Given(form): Given<Counter>,
) -> Answer<Value> {
    let amounts = |typed: &str| typed.parse().map(TermsChange::at_once).map_err(Failure::invalid);
    let asked = NewTerms {
        give: amounts(&form.give)?,
        take: amounts(&form.take)?,
        note: Some(form.note),
        ..NewTerms::default()
    };
    answered(agreements::counter(daemon, caller, id, Given(asked)).await?, "Your terms are offered to SITE.")
}
