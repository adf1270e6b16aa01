//! What a site says on a new link, and says again now and then in case a message was lost.

use intertie_protocol::{Certificate, Message, Signed, SiteId};

use super::write_offs::take_up_again;
use crate::adverts::REFRESH;
use crate::base::Base;
use crate::ids::InvitationId;
use crate::interface::Dropped;
use crate::records::Entry;
use crate::recovery::send_latest;
use crate::state::State;
use crate::timers::Timer;

pub(super) fn on_connected(state: &mut State, certificate: Signed<Certificate>) -> Result<(), Dropped> {
    let (site, base) = (certificate.signer(), &mut state.base);
    base.peers.on_connected(&mut base.cx, certificate)?;
    take_up_again(state, site);
    let base = &mut state.base;
    send_latest(base, site);
    base.agreements.resume_joins(&mut base.cx, site);
    state.transit.on_link_changed(site);
    state.base.peers.send_directory(&mut state.base.cx, site);
    state.base.peers.ask_about_stranger(&mut state.base.cx, site);
    refresh_link(state, site);
    let State { base, links, consumer, provider, .. } = state;
    if !base.agreements.is_partner(site) {
        return Ok(());
    }
    base.routes.review_soon();
    base.vos.send_charters(&mut base.cx, &base.peers, &base.agreements, site);
    links.resume(&mut base.cx, site);
    links.send_forecasts(&mut base.cx, site);
    for Entry { contract, .. } in base.contracts.live() {
        if contract.consumer() == site {
            provider.resume(&mut base.cx, contract.id());
        } else if contract.provider() == site {
            consumer.resume(&mut base.cx, contract.id());
        }
    }
    Ok(())
}

pub(super) fn on_disconnected(State { base, transit, .. }: &mut State, site: SiteId) {
    base.peers.on_disconnected(&mut base.cx, site);
    base.routes.forget_advert(&mut base.cx, site);
    base.vos.on_disconnected(&mut base.cx, site);
    transit.on_link_changed(site);
    if base.agreements.is_partner(site) {
        base.routes.review_soon();
    }
}

fn refresh_link(State { base, adverts, catch_up, .. }: &mut State, site: SiteId) {
    let me = base.cx.me;
    base.peers.send_keys(&mut base.cx, site, me);
    base.peers.send_keys(&mut base.cx, site, site);
    send_standing(base, site);
    catch_up.recall(base, site);
    base.agreements.send_open_offers(&mut base.cx, site);
    adverts.send_afresh(site);
    base.cx.timers.no_later_than(Timer::Refresh, base.cx.now + REFRESH);
}

pub(super) fn refresh_links(state: &mut State) {
    // Agreements expire and contracts drain, so the card may have to change too.
    state.base.peers.review_directory_soon();
    state.base.peers.compare_directories(&mut state.base.cx);
    for site in state.base.cx.connected().collect::<Vec<_>>() {
        refresh_link(state, site);
    }
}

/// Tells a site with which there are papers what this site is, and which agreements are in force between them.
pub(super) fn send_standing(
    Base { cx, peers, agreements, vos, capacity, routes, .. }: &mut Base,
    site: SiteId,
) {
    if let Some((in_force, papers)) = agreements.standing_with(site, cx.now) {
        let about = routes.about(cx, peers, agreements, vos, site);
        cx.send(site, Message::Standing { about, agreements: in_force, papers });
        routes.send_features(cx, peers, vos, capacity, site);
    }
}

/// Sends the request to join to the inviting site, for the first time or again.
pub(super) fn send_join(
    Base { cx, peers, agreements, vos, capacity, routes, .. }: &mut Base,
    invitation: InvitationId,
) {
    if let Some(offer) = agreements.review_join(cx, invitation) {
        let (inviter, about) = (offer.partner, routes.about(cx, peers, agreements, vos, offer.partner));
        cx.send(inviter, Message::Join { offer, about });
        routes.send_features(cx, peers, vos, capacity, inviter);
    }
}
