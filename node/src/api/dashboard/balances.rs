//! Who owes whom.

use axum::Json;
use intertie_api_types::ledger::BalanceView;
use intertie_protocol::Credits;
use maud::{Markup, html};

use super::parts::{Shown, frame, table, time};
use crate::api::access::Who;
use crate::api::{State, ledger};

fn row(one: &BalanceView) -> Markup {
    html! {
        td { (one.partner) } td { strong { (one.in_words()) } }
        @for totals in [&one.lent, &one.borrowed] {
            td { (format!("{:.2}", totals.cpu_hours)) " CPU-hours" span.faint { ", contracts: " (totals.contracts) } }
        }
        @for sum in [one.lent.cost.into(), one.borrowed.cost.into(), one.paid] { td { (Credits(sum)) } }
        td { @if let Some(last) = &one.statement { (time(&last.issued)) } @else { span.faint { "none" } } }
    }
}

pub(super) async fn show(daemon: State, caller: Who) -> Shown {
    let Json(all) = ledger::balances(daemon.clone()).await;
    let headings =
        ["Partner", "Balance", "Lent", "Borrowed", "Earned", "Spent", "It has paid", "Last statement"];
    let none = html! { "No balances yet. Each partner gets one with its first " a href="#/agreements" { "agreement" } "." };
    let body = html! {
        (table(&headings, all.iter().map(row), none))
        p.faint {
            "In credits, over settled contracts. An admin has a partner sign its balance with "
            code { "intertie ledger statement SITE" } "."
        }
    };
    frame(&daemon, &caller, "balances", "Balances", body)
}
