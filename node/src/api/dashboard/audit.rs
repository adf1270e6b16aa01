//! The newest lines of the audit log.

use maud::html;

use super::parts::{Shown, frame, table, text, time};
use crate::api::State;
use crate::api::access::Who;
use crate::api::audit::unreadable;
use crate::daemon::Deed;

const MOST_SHOWN: usize = 200;

pub(super) async fn show(daemon: State, caller: Who) -> Shown {
    let deeds = tokio::task::block_in_place(|| daemon.audit.newest()).map_err(unreadable)?;
    let row = |deed: &Deed| {
        let words = [&deed.who, &deed.via, &deed.action, &deed.subject, &deed.detail];
        html! { td { (time(&deed.time)) } @for words in words { td { (text(words)) } } }
    };
    let none =
        html! { "Nothing is on record. Changes to the policy, agreements, VOs and tokens appear here." };
    let body = html! {
        (table(&["Time", "Who", "Via", "Action", "Subject", "Detail"], deeds.iter().rev().take(MOST_SHOWN).map(row), none))
        p.faint { "The newest come first; " code { "intertie audit" } " prints all." }
    };
    frame(&daemon, &caller, "audit", "Audit log", body)
}
