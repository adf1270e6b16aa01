//! The ledger, and one contract with its signatures checked.

use axum::extract::Path;
use intertie_core::Site;
use intertie_protocol::{Credits, Evidence, Keyring, Signed, SiteId, Size, Span, Time};
use maud::{Markup, html};
use serde::Deserialize;

use super::parts::{Shown, fields, frame, gather, link, state, table, text, time};
use crate::api::access::Who;
use crate::api::{Params, State, contracts};
use crate::export::Summary;
use crate::screen::{clipped, short};

#[derive(Deserialize)]
pub(super) struct Asked {
    after: Option<String>,
}

/// What a contract's documents do not tell: when it has started and when it is planned to, until it has a receipt, and
/// whether it has been written off.
#[derive(Clone, Copy, Default)]
struct Standing {
    actual: Option<Time>,
    planned: Option<Time>,
    is_written_off: bool,
}

impl Standing {
    fn of(site: &Site, id: &str) -> Self {
        let Some(entry) = id.parse().ok().and_then(|id| site.entry(id)) else { return Self::default() };
        let is_open = entry.is_live() && entry.contract.receipt.is_none();
        let (actual, planned) = if is_open { site.start_of(&entry) } else { (None, None) };
        Self { actual, planned, is_written_off: entry.is_written_off }
    }

    fn state(self, one: &Summary) -> Markup {
        state(match (&one.receipt, self.actual) {
            _ if self.is_written_off => "written-off",
            (Some(_), _) => &one.state,
            (None, Some(_)) => "running",
            (None, None) => "booked",
        })
    }

    fn start(self, one: &Summary) -> Markup {
        match (&one.receipt, self.actual, self.planned) {
            (Some(receipt), ..) => {
                receipt.started.as_ref().map_or_else(|| html! { span.faint { "never" } }, time)
            }
            _ if self.is_written_off => html! { span.faint { "not known" } },
            (None, Some(actual), _) => time(actual.to_string()),
            (None, None, Some(planned)) => html! { (time(planned.to_string())) span.faint { ", planned" } },
            (None, None, None) => html! { span.faint { "by " } (time(&one.start_by)) },
        }
    }
}

fn row((one, standing): (&Summary, Standing)) -> Markup {
    html! {
        td { (link("contracts", &one.id)) } td { (standing.state(one)) } td { (one.kind) } td { (one.consumer) }
        td { (one.provider) } td { (text(clipped(&one.user))) } td { (one.vo) } td { (one.cpus) }
        td { (standing.start(one)) } td { @if let Some(receipt) = &one.receipt { (receipt.ending) } }
    }
}

pub(super) async fn list(daemon: State, caller: Who, Params(asked): Params<Asked>) -> Shown {
    let read = |paging| contracts::list(daemon.clone(), caller.clone(), Params(paging));
    let (all, older) = gather(asked.after, |_| true, read).await?;
    let open: Vec<_> = all.iter().map(|one| one.receipt.is_none().then(|| one.id.clone())).collect();
    let look_up = move |site: &Site| {
        open.iter()
            .map(|id| id.as_ref().map(|id| Standing::of(site, id)).unwrap_or_default())
            .collect::<Vec<_>>()
    };
    let standings = daemon.engine.query(look_up).await;
    let headings =
        ["Contract", "State", "Kind", "Consumer", "Provider", "User", "VO", "CPUs", "Start", "Ending"];
    let none = html! { "No contracts to show. Each job that starts has one, and so has each reservation." };
    let body = html! {
        (table(&headings, all.iter().zip(standings).map(row), none))
        @if let Some(older) = older { a href={ "#/contracts?after=" (older) } { "Older contracts" } }
    };
    frame(&daemon, &caller, "contracts", if caller.is_admin { "Contracts" } else { "Your contracts" }, body)
}

fn name_of(keys: &Keyring, site: SiteId) -> String {
    keys.name(site).map_or_else(|| site.short(), ToString::to_string)
}

/// Of evidence that has been verified, which gave `keys`.
fn signatures(Evidence { agreement, contract, charter, .. }: &Evidence, keys: &Keyring) -> Vec<Markup> {
    fn row<T: intertie_protocol::Document>(
        what: &str,
        document: Option<&Signed<T>>,
        keys: &Keyring,
    ) -> Option<Markup> {
        let document = document?;
        let signer = format!("{}, key {}", name_of(keys, document.signer()), document.key_serial());
        Some(
            html! { td { (what) } td { (signer) } td { code { (document.id().short()) } } td { (state("valid")) } },
        )
    }
    let vo = html! { td { "Charter" } td { "the VO " (charter.name) } td { code { (charter.id().short()) } } td { (state("valid")) } };
    let first = [
        Some(vo),
        row("Offer", agreement.as_ref().map(|both| &both.offer), keys),
        row("Acceptance", agreement.as_ref().map(|both| &both.acceptance), keys),
        row("Proposal", Some(&contract.proposal), keys),
        row("Grant", Some(&contract.grant), keys),
    ];
    let onward = contract.onward.iter().flat_map(|leg| {
        [row("Onward proposal", Some(&leg.proposal), keys), row("Onward grant", Some(&leg.grant), keys)]
    });
    let last = [
        row("Permit", contract.permit.as_ref(), keys),
        row("The host's receipt", contract.original.as_ref(), keys),
        row("Receipt", contract.receipt.as_ref(), keys),
        row("Countersignature", contract.received.as_ref(), keys),
    ];
    first.into_iter().chain(onward).chain(last).flatten().collect()
}

fn facts(one: &Summary, standing: Standing, is_home: bool) -> Markup {
    let (receipt, memory, time_limit) =
        (one.receipt.as_ref(), Size(one.memory_bytes), Span::seconds(one.time_s));
    let booked =
        format!("cpus={},memory={memory},gpus={} of pool {} for {time_limit}", one.cpus, one.gpus, one.pool);
    fields([
        ("State", Some(standing.state(one))),
        ("Id", Some(html! { code { (one.id) } })),
        ("Way", Some(text(one.path.join(" → ")))),
        ("Agreement", one.agreement.as_ref().map(|id| link("agreements", id))),
        ("Job", (is_home && one.kind == "job").then(|| link("jobs", &one.job))),
        ("User", Some(text(format!("{} of the VO {}", one.user, one.vo)))),
        ("Booked", Some(text(booked))),
        ("Granted", Some(time(&one.granted))),
        ("Start", Some(standing.start(one))),
        ("Ended", receipt.map(|receipt| html! { (time(&receipt.ended)) ", " (receipt.ending) })),
        ("Cost", receipt.map(|receipt| html! { (Credits(receipt.cost.into())) " credits" })),
    ])
}

pub(super) async fn show(daemon: State, caller: Who, Path(typed): Path<String>) -> Shown {
    let evidence = contracts::evidence(&daemon, &caller, &typed).await?;
    let (contract, id) = (&evidence.contract, evidence.contract.id().to_string());
    let asked = id.clone();
    let standing = daemon.engine.query(move |site| Standing::of(site, &asked)).await;
    let body = html! {
        @match evidence.verify() {
            Ok(keys) => {
                p.warning.good { "Every signature, and every link between the documents, has just been checked and holds." }
                @let summary = Summary::of(contract, evidence.charter.name.to_string(), |site| name_of(&keys, site));
                (facts(&summary, standing, contract.proposal.path[0] == daemon.net.id()))
                (table(&["Document", "Signed by", "Id", "Signature"], signatures(&evidence, &keys), html! {}))
                p {
                    button data-from={ "/v1/contracts/" (id) "/export" } data-file={ "contract-" (short(&id)) ".json" } { "Download" }
                    span.faint { " Anyone can check the file with " code { "intertie verify" } ", without trusting this site." }
                }
            }
            Err(cause) => p.warning { "This contract does not verify: " (cause) ". Run " code { "intertie store check" } "." },
        }
    };
    frame(&daemon, &caller, "contracts", &format!("Contract {}", short(&id)), body)
}
