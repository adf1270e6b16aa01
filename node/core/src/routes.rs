//! What lies beyond each partner: the paths that this site has told its partners of, and the adverts that they have sent.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::subtract;
use intertie_protocol::{
    About, Advert, Amount, Card, Feature, Features, Message, Name, Proposal, Reach, Signed, SiteId, Time,
    Vacancy, VoId, codec,
};

use crate::agreements::Agreements;
use crate::capacity::Capacity;
use crate::context::Context;
use crate::facts::Fact;
use crate::ids::{ContractId, PathEnds};
use crate::interface::Dropped;
use crate::paths::paths_under;
use crate::peers::Peers;
use crate::vos::Vos;

/// The most bytes of paths that one partner is told of. The nearest come first.
const MOST_BYTES: usize = 192 << 10;

#[derive(Default)]
pub(crate) struct Routes {
    /// The paths that each partner was last told of.
    told: BTreeMap<SiteId, Vec<Reach>>,
    revision: u64,
    /// Whether an agreement, a card, a link or a partner's reach has changed since `told` was last checked.
    needs_review: bool,
    /// Each partner's advert with its expiry, less what this site has proposed since.
    heard: BTreeMap<SiteId, (Time, Advert)>,
    /// The room that is kept for jobs which are being taken out of a queue, by the contract that each has there. It is
    /// subtracted from the adverts too.
    kept: BTreeMap<ContractId, Proposal>,
    /// For each partner at which room is kept, its advert without that subtraction.
    unkept: BTreeMap<SiteId, Advert>,
}

/// One path to each site that this one could pass the partner's jobs on to. The partner's own partners are left out, since
/// its agreements with them are not to be bypassed.
fn reach_for(cx: &Context, peers: &Peers, agreements: &Agreements, partner: SiteId) -> Vec<Reach> {
    let offers = agreements.active_with(partner, cx.now).filter(|offer| offer.lent_by(cx.me).transit);
    let Some(notice) = offers.map(|offer| offer.notice).max() else { return vec![] };
    let Some(card) = peers.card_of(cx, partner) else { return vec![] };
    let open = agreements.all_active(cx.now).filter(|offer| offer.lent_by(offer.other(cx.me)).transit);
    let mut paths: Vec<_> = open.flat_map(|offer| paths_under(cx, peers, agreements, offer)).collect();
    paths.retain(|path| path.hops() < cx.config.federation.hops && !path.card.pools.is_empty());
    paths.sort_by_key(|path| (!cx.is_connected(path.site), path.hops()));
    let mut served: BTreeSet<_> = card.partners.iter().copied().collect();
    let (mut reaches, mut bytes) = (Vec::new(), 0);
    for path in paths {
        let is_wanted =
            path.site != partner && !path.onward().contains(&partner) && !served.contains(&path.host);
        let name = peers.certified_name(path.site).filter(|_| is_wanted);
        let Some(mut reach) = name.and_then(|name| path.told(name.clone())) else { continue };
        reach.terms.preemptible &= path.offer.notice >= notice;
        bytes += codec::encode(&reach).len();
        if bytes > MOST_BYTES || reaches.len() == Reach::MOST {
            break;
        }
        served.insert(path.host);
        reaches.push(reach);
    }
    reaches
}

impl Routes {
    pub(crate) fn told(&self, partner: SiteId) -> &[Reach] {
        self.told.get(&partner).map_or(&[], Vec::as_slice)
    }

    /// Returns what this site says of itself to the site `to`. The paths in it count as told from now on.
    pub(crate) fn about(
        &mut self,
        cx: &Context,
        peers: &Peers,
        agreements: &Agreements,
        vos: &Vos,
        to: SiteId,
    ) -> About {
        let reach = reach_for(cx, peers, agreements, to);
        let earlier =
            if reach.is_empty() { self.told.remove(&to) } else { self.told.insert(to, reach.clone()) };
        self.revision += u64::from(earlier.unwrap_or_default() != reach);
        About {
            card: peers.own_card().clone(),
            revision: self.revision,
            rules: vos.rules_for(peers, to),
            reach,
        }
    }

    /// Sends this site's features, and the features of the hosts that it has told the partner of.
    ///
    /// The card that all members pass around lists no features, since one site that could not read it would drop every
    /// message that holds it. Only partners place jobs here, so they alone get the card with its list.
    pub(crate) fn send_features(
        &self,
        cx: &mut Context,
        peers: &Peers,
        vos: &Vos,
        capacity: &Capacity,
        to: SiteId,
    ) {
        let features = Feature::names(cx.config.features.iter().copied());
        let card =
            cx.sign(Card { features, disk_limit: cx.config.disk_limit, ..Card::clone(peers.own_card()) });
        let passed_on = |reach: &Reach| {
            let (next, host) = (reach.via.first()?.0, reach.host()?);
            let known =
                peers.features_of((next, host)).iter().filter_map(|name| Feature::named(name.as_str()));
            Some((host, Feature::names(known)))
        };
        let beyond = self.told(to).iter().filter_map(passed_on).collect();
        let (outbound, modules) = (vos.labels_with_outbound(), cx.config.modules.clone());
        let (revision, maintenance) = (self.revision, capacity.announced_maintenance());
        cx.send(to, Message::Features(Features { card, revision, beyond, outbound, modules, maintenance }));
    }

    /// Passes on that a partner's features have changed.
    pub(crate) fn on_features_changed(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        vos: &Vos,
        capacity: &Capacity,
    ) {
        self.revision += 1;
        for partner in self.told.keys() {
            self.send_features(cx, peers, vos, capacity, *partner);
        }
    }

    pub(crate) fn review_soon(&mut self) {
        self.needs_review = true;
    }

    /// Returns the connected partners whose paths have changed since they were last told of them.
    pub(crate) fn take_outdated(
        &mut self,
        cx: &Context,
        peers: &Peers,
        agreements: &Agreements,
    ) -> Vec<SiteId> {
        if !std::mem::take(&mut self.needs_review) {
            return vec![];
        }
        let mut partners = agreements.connected_partners(cx);
        partners.retain(|site| reach_for(cx, peers, agreements, *site) != self.told(*site));
        partners
    }

    /// Takes in an advert. The partner made it before the `unanswered` proposals arrived there, so they are subtracted from
    /// it.
    pub(crate) fn on_advert<'a>(
        &mut self,
        cx: &mut Context,
        peers: &Peers,
        from: SiteId,
        advert: Advert,
        unanswered: impl Iterator<Item = &'a Signed<Proposal>>,
    ) -> Result<(), Dropped> {
        advert.check()?;
        self.heard.insert(from, (cx.now + advert.lasts, advert));
        self.unkept.remove(&from);
        for crossed in unanswered.filter(|sent| sent.provider == from && sent.appointment.is_none()) {
            self.subtract_from_advert(peers, crossed);
        }
        self.apply_kept(peers, from);
        // This site's own adverts tell of the room beyond it.
        if !self.told.is_empty() {
            cx.note(Fact::CapacityChanged);
        }
        Ok(())
    }

    pub(crate) fn forget_advert(&mut self, cx: &mut Context, site: SiteId) {
        self.unkept.remove(&site);
        if self.heard.remove(&site).is_some() {
            cx.note(Fact::CapacityChanged);
        }
    }

    pub(crate) fn subtract_from_advert(&mut self, peers: &Peers, proposal: &Proposal) {
        let heard = self.heard.get_mut(&proposal.provider).map(|(_, advert)| advert);
        for advert in heard.into_iter().chain(self.unkept.get_mut(&proposal.provider)) {
            subtract_proposal(advert, peers, proposal);
        }
    }

    /// Keeps other jobs out of the room that this draft would take, until the job is back from its present contract.
    pub(crate) fn keep_room(&mut self, peers: &Peers, contract: ContractId, draft: Proposal) {
        let site = draft.provider;
        self.kept.insert(contract, draft);
        self.apply_kept(peers, site);
    }

    /// Gives up the room that is kept for the job of this contract, which is back or has started after all.
    pub(crate) fn release_room(&mut self, peers: &Peers, contract: ContractId) {
        if let Some(draft) = self.kept.remove(&contract) {
            self.apply_kept(peers, draft.provider);
        }
    }

    fn apply_kept(&mut self, peers: &Peers, site: SiteId) {
        let Some((_, advert)) = self.heard.get_mut(&site) else { return };
        if let Some(whole) = self.unkept.remove(&site) {
            *advert = whole;
        }
        for draft in self.kept.values().filter(|draft| draft.provider == site) {
            self.unkept.entry(site).or_insert_with(|| advert.clone());
            subtract_proposal(advert, peers, draft);
        }
    }

    /// What is advertised of each pool at the end of a path.
    pub(crate) fn vacancies(&self, (site, host): PathEnds, now: Time) -> Option<&[Vacancy]> {
        let (_, advert) = self.heard.get(&site).filter(|(expires, _)| *expires > now)?;
        let beyond = || advert.beyond.iter().find(|(other, _)| *other == host).map(|(_, pools)| &pools[..]);
        if site == host { Some(&advert.pools) } else { beyond() }
    }

    pub(crate) fn vacancy(&self, ends: PathEnds, pool: &Name, now: Time) -> Option<&Vacancy> {
        self.vacancies(ends, now)?.iter().find(|vacancy| vacancy.pool == *pool)
    }

    /// The partners whose jobs wait for room here.
    pub(crate) fn seekers(&self, now: Time) -> impl Iterator<Item = SiteId> {
        self.heard
            .iter()
            .filter(move |(_, (expires, advert))| *expires > now && advert.seeking)
            .map(|(site, _)| *site)
    }

    /// How much more the VO's jobs may hold at the partner, by the cap in the partner's advert.
    pub(crate) fn left_for(&self, site: SiteId, vo: VoId) -> Amount {
        let capped =
            self.heard.get(&site).and_then(|(_, advert)| advert.capped.iter().find(|capped| capped.0 == vo));
        capped.map_or(Amount::UNLIMITED, |capped| capped.1)
    }
}

fn subtract_proposal(advert: &mut Advert, peers: &Peers, proposal: &Proposal) {
    let (site, host) = (proposal.provider, proposal.host());
    let Some(peer) = peers.get(site) else { return };
    let (card, vacancies) = if site == host {
        for (_, left) in advert.capped.iter_mut().filter(|(vo, _)| *vo == proposal.vo) {
            *left = *left - proposal.shape.total();
        }
        (Some(&*peer.about.card), Some(&mut advert.pools))
    } else {
        let reach = peer.about.reach.iter().find(|reach| reach.host() == Some(host));
        let beyond = advert.beyond.iter_mut().find(|(other, _)| *other == host);
        (reach.map(|reach| &reach.card), beyond.map(|(_, pools)| pools))
    };
    if let Some(pool) = card.iter().flat_map(|card| &card.pools).find(|pool| pool.name == proposal.pool)
        && let Some(vacancy) = vacancies.into_iter().flatten().find(|vacancy| vacancy.pool == pool.name)
    {
        subtract(vacancy, pool, proposal.shape, proposal.duration);
    }
}
