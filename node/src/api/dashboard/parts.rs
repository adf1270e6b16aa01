//! What all pages are made of. maud escapes every value, so text from users and peers stays text.

use axum::Json;
use axum::response::Html;
use intertie_api_types::site::Page;
use maud::{Markup, Render, html};
use serde_json::{Value, json};

use crate::api::access::Caller;
use crate::api::{Answer, Failure};
use crate::daemon::Daemon;
use crate::screen::{plain, short, when};

pub(super) type Shown = Result<Html<String>, Failure>;

/// A listing shows at least so many rows, unless that would take more pages of the store than so many.
const ROWS: usize = 50;
const MOST_PAGES: usize = 25;

const SECTIONS: [(&str, &str); 9] = [
    ("Federation", ""),
    ("Calendar", "calendar"),
    ("Jobs", "jobs"),
    ("Guests", "guests"),
    ("Agreements", "agreements"),
    ("Quotas", "quotas"),
    ("Balances", "balances"),
    ("Contracts", "contracts"),
    ("Audit", "audit"),
];

pub(super) fn frame(daemon: &Daemon, caller: &Caller, section: &str, title: &str, body: Markup) -> Shown {
    let sections = SECTIONS.iter().filter(|(_, path)| caller.is_admin || !["guests", "audit"].contains(path));
    let page = html! {
        header {
            button #skip { "Skip to the content" }
            strong { "Intertie · " (daemon.net.name()) }
            nav aria-label="Sections" {
                @for (name, path) in sections {
                    a href={ "#/" (path) } aria-current=[(*path == section).then_some("page")] { (name) }
                }
            }
            form #sign-out data-to="/dashboard/sign-out" {
                (plain(&caller.user)) @if caller.is_admin { ", admin" } " " button { "Sign out" }
            }
        }
        main { h1 tabindex="-1" { (plain(title)) } (body) }
    };
    Ok(Html(page.into_string()))
}

/// What a form is answered with. The browser goes to `next`.
pub(super) fn done(message: String, next: String) -> Answer<Value> {
    Ok(Json(json!({ "message": message, "next": next })))
}

/// `empty` stands in for a table without rows, and says how to get some.
pub(super) fn table(headings: &[&str], rows: impl IntoIterator<Item = Markup>, empty: Markup) -> Markup {
    let rows: Vec<_> = rows.into_iter().collect();
    html! {
        @if rows.is_empty() { p.empty { (empty) } } @else {
            .rows { table {
                thead { tr { @for heading in headings { th scope="col" { (heading) } } } }
                tbody { @for row in rows { tr { (row) } } }
            } }
        }
    }
}

/// A line for each label that has a value.
pub(super) fn fields<'a>(pairs: impl IntoIterator<Item = (&'a str, Option<Markup>)>) -> Markup {
    html! { dl { @for (label, value) in pairs { @if let Some(value) = value { dt { (label) } dd { (value) } } } } }
}

/// With controls and marks that reorder text spelled out.
pub(super) fn text(text: impl AsRef<str>) -> Markup {
    plain(text.as_ref()).render()
}

pub(super) fn time(time: impl AsRef<str>) -> Markup {
    html! { time datetime=(time.as_ref()) { (when(time.as_ref()).replace('T', " ").replace('Z', " UTC")) } }
}

pub(super) fn link(section: &str, id: &str) -> Markup {
    html! { a href={ "#/" (section) "/" (id) } { code { (short(id)) } } }
}

pub(super) fn state(word: &str) -> Markup {
    let tone = match word {
        "done" | "active" | "settled" | "now" | "connected" | "valid" => "good",
        "running" | "open" => "live",
        "waiting" | "proposed" | "later" | "booked" => "waits",
        "failed" | "lost" | "partial" | "never" | "away" | "banned" | "held-back" => "bad",
        _ => "",
    };
    html! { span class={ "state " (tone) } { (word) } }
}

/// Links to the variants of one page.
pub(super) fn tabs<'a>(
    label: &str,
    base: &str,
    all: impl IntoIterator<Item = &'a str>,
    chosen: &str,
) -> Markup {
    html! {
        nav aria-label=(label) {
            @for one in all { a href={ (base) (one) } aria-current=[(one == chosen).then_some("true")] { (one) } }
        }
    }
}

/// Reads on from a cursor until there are enough rows. Gives them, and the cursor of those that follow.
pub(super) async fn gather<T, F: Future<Output = Answer<Page<T>>>>(
    mut after: Option<String>,
    is_wanted: impl Fn(&T) -> bool,
    read: impl Fn(crate::api::Paging) -> F,
) -> Result<(Vec<T>, Option<String>), Failure> {
    let mut rows = Vec::new();
    for _ in 0..MOST_PAGES {
        let Json(page) = read(crate::api::Paging { after, recent: None, newest_first: true }).await?;
        rows.extend(page.items.into_iter().filter(&is_wanted));
        after = page.next;
        if after.is_none() || rows.len() >= ROWS {
            break;
        }
    }
    Ok((rows, after))
}
