//! Other sites' jobs and reservations on this site's nodes, and the form with which an admin ends one.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::guests::{Dismissal, GuestView};
use intertie_api_types::states::GuestStatus;
use intertie_protocol::{Size, Span};
use maud::{Markup, html};
use serde_json::Value;

use super::parts::{Shown, done, fields, frame, link, state, table, text, time};
use crate::api::access::Who;
use crate::api::{Answer, Failure, Given, State, guests};
use crate::screen::{clipped, short};

const MOST_LISTED: usize = 1000;

fn standing(guest: &GuestView) -> Markup {
    html! { (state(guest.state.as_str())) @if guest.banned { " " (state("banned")) } }
}

fn nodes(guest: &GuestView) -> String {
    guest.hosts.clone().unwrap_or_else(|| format!("{} of {}", guest.nodes, guest.pool))
}

fn row(guest: &GuestView) -> Markup {
    let (id, action) =
        (short(&guest.contract), if guest.state == GuestStatus::Ended { "Delete" } else { "Cancel" });
    html! {
        td { (link("guests", &guest.contract)) } td { (guest.site) } td { (standing(guest)) } td { (guest.kind) }
        td { (text(clipped(&guest.user))) } td { (guest.vo) } td { (guest.cpus) } td { (clipped(&nodes(guest))) }
        td { @if let Some(start) = &guest.start { (time(start)) } } td { (Span::seconds(guest.time_s)) }
        td { a href={ "#/guests/" (guest.contract) } aria-label={ (action) " " (id) } { (action) "…" } }
    }
}

pub(super) async fn list(daemon: State, caller: Who) -> Shown {
    let Json(all) = guests::list(daemon.clone()).await;
    let headings =
        ["Guest", "Home", "State", "Kind", "User", "VO", "CPUs", "Nodes", "Start", "For", "End it"];
    let none = html! {
        "No guest runs or is booked here. Partners' jobs and reservations appear here once an "
        a href="#/agreements" { "agreement" } " lends them nodes."
    };
    let body = html! {
        (table(&headings, all.iter().take(MOST_LISTED).map(row), none))
        @if all.len() > MOST_LISTED {
            p.faint { "These are the first " (MOST_LISTED) " of " (all.len()) "; " code { "intertie guests" } " lists all." }
        }
    };
    frame(&daemon, &caller, "guests", "Guests", body)
}

fn cancelling(guest: &GuestView) -> Markup {
    let to = format!("/dashboard/guests/{}/cancel", guest.contract);
    html! {
        @match guest.state {
            GuestStatus::Ending => p.faint { "The guest has been told to end." },
            GuestStatus::Ended => form.card data-to=(to) data-confirm="Delete this guest's results?" {
                p { "The guest has ended, and its home has not fetched its results." }
                button { "Delete its results" }
            },
            GuestStatus::Booked | GuestStatus::Running => form.card data-to=(to) data-confirm="Cancel this guest?" {
                label { "Reason, which its user will read" input name="reason" maxlength="512"; }
                button { "Cancel the guest" }
            },
        }
    }
}

pub(super) async fn show(daemon: State, caller: Who, Path(id): Path<String>) -> Shown {
    let Json(all) = guests::list(daemon.clone()).await;
    let gone = || Failure::missing("there is no such guest here; if it has ended, Contracts has its receipt");
    let guest = all.iter().find(|guest| guest.contract == id).ok_or_else(gone)?;
    let (memory, time_limit) = (Size(guest.memory_bytes), Span::seconds(guest.time_s));
    let booked = format!("cpus={}, memory={memory}, gpus={} for {time_limit}", guest.cpus, guest.gpus);
    let body = html! {
        (fields([
            ("State", Some(standing(guest))),
            ("User", Some(text(format!("{} of {}", guest.user, guest.group)))),
            ("VO", Some(text(&guest.vo))),
            ("Through", guest.via.as_ref().map(text)),
            ("Booked", Some(text(booked))),
            ("Pool", Some(text(&guest.pool))),
            ("Nodes", Some(text(guest.hosts.clone().unwrap_or_else(|| guest.nodes.to_string())))),
            ("Batch job", guest.batch_job.as_ref().map(text)),
            ("Disk", guest.disk_bytes.map(|bytes| text(Size::roughly(bytes).to_string()))),
            ("Start", guest.start.as_ref().map(time)),
            ("Contract", Some(link("contracts", &guest.contract))),
            ("Agreement", guest.agreement.as_ref().map(|id| link("agreements", id))),
        ]))
        (cancelling(guest))
    };
    frame(&daemon, &caller, "guests", &format!("Guest {} from {}", guest.kind, guest.site), body)
}

pub(super) async fn cancel(
    daemon: State,
    caller: Who,
    id: Path<String>,
    asked: Given<Dismissal>,
) -> Answer<Value> {
    let Json(guest) = guests::cancel(daemon, caller, id, asked).await?;
    let (id, site) = (short(&guest.contract), guest.site);
    let message = match guest.state {
        GuestStatus::Ended => format!("The results of guest {id} are deleted."),
        _ => format!("Guest {id} is being cancelled, and {site} is told."),
    };
    done(message, "#/guests".into())
}
