//! The first page: what needs attention, the map, and the other sites.

use std::collections::{BTreeMap, BTreeSet};

use intertie_api_types::site::Status;
use intertie_core::Site;
use intertie_host::clock::now;
use intertie_protocol::SiteId;
use maud::{Markup, html};

use super::map::{self, Place, Tie};
use super::parts::{Shown, frame, state, table, text};
use crate::api::State;
use crate::api::access::Who;
use crate::api::site::whole_status;

/// Partners come first.
const MOST_LISTED: usize = 200;

fn places(site: &Site) -> Vec<Place> {
    let (me, mut flows) = (site.id(), BTreeMap::<SiteId, [u64; 2]>::new());
    let open = site.live_entries().map(|entry| &entry.contract);
    let is_due = |proposal: &intertie_protocol::Proposal| proposal.not_before <= now();
    for contract in open.filter(|one| one.permit.is_some() && one.receipt.is_none() && is_due(&one.proposal))
    {
        let flow = &mut flows.entry(contract.other(me)).or_default()[usize::from(contract.consumer() == me)];
        *flow = flow.saturating_add(contract.proposal.billed().cpus);
    }
    let offered = site.all_versions().filter(|(_, series)| series.open_offer(now()).is_some());
    let offered: BTreeSet<_> = offered.map(|(partner, _)| partner).collect();
    let mut peers: Vec<_> = site.peers().collect();
    peers.sort_by_key(|(id, peer)| (peer.agreements == 0, !offered.contains(id)));
    let place = |(id, peer): (SiteId, intertie_core::PeerState)| {
        let (card, [lent, borrowed]) = (site.card_of(id)?, flows.get(&id).copied().unwrap_or_default());
        Some(Place {
            id,
            name: site.name_of(id),
            cpus: card.pools.iter().fold(0, |sum, pool| pool.total().cpus.saturating_add(sum)),
            tie: match peer.agreements {
                0 if offered.contains(&id) => Tie::Offered,
                0 => Tie::Member,
                _ => Tie::Partner,
            },
            is_linked: peer.connected,
            free: peer.free.map(|free| free.cpus),
            round_trip: peer.contact.and_then(|contact| contact.round_trip),
            partners: card.partners.clone(),
            lent,
            borrowed,
        })
    };
    let mut places: Vec<_> = peers.into_iter().take(MOST_LISTED).filter_map(place).collect();
    places.sort_by(|one, other| (one.tie, &one.name).cmp(&(other.tie, &other.name)));
    places
}

fn attention(status: &Status) -> Markup {
    let problems = [&status.backend_problem, &status.enforced.sandbox_problem].into_iter().flatten();
    html! {
        @for offer in &status.inbox {
            p.warning.waits { a href={ "#/agreements/" (offer.id) } { "An offer from " (offer.partner) } " waits for an admin: " (text(&offer.reason)) }
        }
        @for warning in problems.chain(&status.warnings) { p.warning { (text(warning)) } }
        @for drain in &status.drains {
            p.warning.waits {
                @if drain.until.is_some() { "Planned maintenance: " } @else { "Drained: " } (text(drain.to_string()))
                ". An admin lifts that with " code {
                    "intertie resume" @if drain.from.is_some_and(|from| from > jiff::Timestamp::now()) { " --planned" }
                } "."
            }
        }
    }
}

fn row(place: &Place) -> Markup {
    html! {
        td { (place.name) }
        td {
            @match place.tie {
                Tie::Partner => (state(if place.is_linked { "connected" } else { "away" })),
                Tie::Offered => (state("proposed")),
                Tie::Member => (state("no agreement")),
            }
        }
        td { (place.cpus) }
        td { @if let Some(free) = place.free { (free) } }
        td { (place.lent) }
        td { (place.borrowed) }
        td { @if let Some(micros) = place.round_trip { (format!("{:.1} ms", micros as f64 / 1e3)) } }
    }
}

pub(super) async fn show(daemon: State, caller: Who) -> Shown {
    let (status, places) = (whole_status(daemon.clone()).await, daemon.engine.query(places).await);
    let cpus: u64 = status.pools.iter().map(|pool| pool.cpus).sum();
    let used: u64 = status.pools.iter().filter_map(|pool| pool.in_use?.cpus).sum();
    let tiles = [
        (format!("{used} of {cpus}"), "CPUs in use here"),
        (status.running_jobs.to_string(), "home jobs running"),
        (status.waiting_jobs.to_string(), "home jobs waiting"),
        (status.running_guests.to_string(), "guests running"),
        (format!("{} of {}", status.connected, status.partners), "partners connected"),
    ];
    let headings =
        ["Site", "Agreement", "CPUs", "Offered now", "Lent to it", "Borrowed from it", "Round trip"];
    let alone = html! {
        "This site is on its own. An admin invites another with " code { "intertie invite" }
        ", or takes up an invitation with " code { "intertie join" } "."
    };
    let body = html! {
        (attention(&status))
        .tiles { @for (figure, meaning) in tiles { p.card { strong { (figure) } span.faint { (meaning) } } } }
        @if !places.is_empty() { .card { (map::draw(&status.name, cpus, &places)) } }
        (table(&headings, places.iter().map(row), alone))
        @if status.members > places.len() {
            p.faint { "These are " (places.len()) " of " (status.members) " members; " code { "intertie peers" } " lists all." }
        }
    };
    frame(&daemon, &caller, "", "Federation", body)
}
