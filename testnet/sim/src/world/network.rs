//! Links, and what can go wrong on them.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::Event;
use intertie_protocol::{Amount, Message, Span, Step, Time, codec};

use super::{Fact, Happening, Observer, World};

/// How long the daemon bears with a link that has gone quiet.
const SILENCE: Span = Span::seconds(30);

#[derive(Clone, Copy, Debug)]
pub struct Wire {
    /// The time that a message takes in one direction.
    pub latency: Span,
    /// The bytes a second at which each file travels.
    pub bandwidth: u64,
}

/// The chances that things go wrong, mostly for each message. TCP is kinder than this, but a link that breaks and is
/// made again can lose, repeat and reorder messages.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub loss: f64,
    pub duplication: f64,
    /// The chance that a message is held up by as much as `longest_delay`, and so is overtaken.
    pub delay: f64,
    pub longest_delay: Span,
    /// The chance that an advert promises endless room, which leaves the provider alone to keep its limits.
    pub boasting: f64,
    /// The chance that a cluster's set-up or teardown fails.
    pub failing_hooks: f64,
}

type Pair = (usize, usize);

fn pair(one: usize, other: usize) -> Pair {
    (one.min(other), one.max(other))
}

pub(super) struct Network {
    usual: Wire,
    wires: BTreeMap<Pair, Wire>,
    /// The pairs of sites that have a link. Each pair is listed both ways round.
    linked: BTreeSet<Pair>,
    /// The number of cuts on the way from the first site of each pair to the second.
    cuts: BTreeMap<Pair, u32>,
}

impl Network {
    pub(super) fn new(usual: Wire) -> Self {
        Self { usual, wires: BTreeMap::new(), linked: BTreeSet::new(), cuts: BTreeMap::new() }
    }

    pub(super) fn wire(&self, one: usize, other: usize) -> Wire {
        self.wires.get(&pair(one, other)).copied().unwrap_or(self.usual)
    }

    pub(super) fn linked_to(&self, site: usize) -> Vec<usize> {
        self.linked.range((site, 0)..(site + 1, 0)).map(|link| link.1).collect()
    }

    fn is_clear(&self, one: usize, other: usize) -> bool {
        !self.cuts.contains_key(&(one, other)) && !self.cuts.contains_key(&(other, one))
    }

    pub(super) fn carries(&self, one: usize, other: usize) -> bool {
        self.linked.contains(&(one, other)) && self.is_clear(one, other)
    }
}

impl<O: Observer> World<O> {
    pub fn lay(&mut self, one: usize, other: usize, wire: Wire) {
        self.network.wires.insert(pair(one, other), wire);
    }

    /// Drops all that goes one way. Unless the sites `notice`, they keep their link, as with a peer that sends
    /// heartbeats and nothing else.
    pub fn cut(&mut self, from: usize, to: usize, notice: bool) {
        *self.network.cuts.entry((from, to)).or_default() += 1;
        if notice {
            self.schedule(from, self.now + SILENCE, Happening::Link(to));
        }
    }

    pub fn mend(&mut self, from: usize, to: usize) {
        match self.network.cuts.remove(&(from, to)) {
            Some(cuts @ 2..) => drop(self.network.cuts.insert((from, to), cuts - 1)),
            _ => self.try_link(from, to),
        }
    }

    pub fn dial(&mut self, site: usize, other: usize, wanted: bool) {
        let Some(daemon) = &mut self.nodes[site].daemon else { return };
        daemon.dialling.retain(|known| *known != other);
        if wanted {
            daemon.dialling.push(other);
            self.try_link(site, other);
        }
    }

    fn try_link(&mut self, site: usize, other: usize) {
        if !self.network.linked.contains(&(site, other)) {
            let handshake = self.network.wire(site, other).latency * 6;
            self.schedule(site, self.now + handshake, Happening::Link(other));
        }
    }

    pub(super) fn review_links(&mut self, site: usize) {
        let callers: Vec<_> = (0..self.nodes.len()).filter(|&other| self.dials(other, site)).collect();
        callers.into_iter().for_each(|other| self.try_link(other, site));
    }

    fn dials(&self, site: usize, other: usize) -> bool {
        self.nodes[site].daemon.as_ref().is_some_and(|daemon| daemon.dialling.contains(&other))
    }

    pub(super) fn review_link(&mut self, one: usize, other: usize) {
        if !self.network.is_clear(one, other) {
            return self.unlink(one, other);
        }
        let wanted = self.dials(one, other) || self.dials(other, one);
        if wanted && self.site(one).and(self.site(other)).is_some() && !self.network.carries(one, other) {
            for (site, peer) in [(one, other), (other, one)] {
                self.network.linked.insert((site, peer));
                self.event(site, Event::Connected(self.plan(peer).identity.key.certificate().clone()));
                let round_trip = self.network.wire(site, peer).latency.0 * 2000;
                let offset = self.clock(peer).0 as i64 - self.clock(site).0 as i64;
                self.event(site, Event::Measured { site: self.plan(peer).id(), round_trip, offset });
            }
        }
    }

    fn unlink(&mut self, one: usize, other: usize) {
        for (site, peer) in [(one, other), (other, one)] {
            if self.network.linked.remove(&(site, peer)) {
                self.event(site, Event::Disconnected(self.plan(peer).id()));
            }
        }
    }

    pub(super) fn drop_links(&mut self, site: usize) {
        self.network.linked_to(site).into_iter().for_each(|peer| self.unlink(site, peer));
    }

    pub(super) fn chance(&mut self, of: f64) -> bool {
        of > 0.0 && self.rng.f64() < of
    }

    pub(super) fn gets_through(&mut self, from: usize, to: usize) -> bool {
        self.network.linked.contains(&(from, to))
            && !self.network.cuts.contains_key(&(from, to))
            && !self.chance(self.weather.loss)
    }

    pub fn send(&mut self, from: usize, to: usize, mut message: Message) {
        let Weather { duplication, boasting, .. } = self.weather;
        if !self.gets_through(from, to) {
            return;
        }
        if let Message::Advert(advert) = &mut message
            && self.chance(boasting)
        {
            advert.capped.clear();
            for pool in advert.pools.iter_mut().chain(advert.beyond.iter_mut().flat_map(|(_, pools)| pools)) {
                (pool.widest, pool.long) = (Amount::UNLIMITED, Amount::UNLIMITED);
                pool.steps = vec![Step { until: Time::NEVER, free: Amount::UNLIMITED }];
            }
        }
        if self.chance(duplication) {
            // The copy also shows that every message survives its encoding.
            self.carry(
                from,
                to,
                codec::decode(&codec::encode(&message)).expect("a message can be read back"),
            );
        }
        self.carry(from, to, message);
    }

    pub(super) fn arrival(&mut self, from: usize, to: usize) -> Time {
        let held = self.chance(self.weather.delay);
        let delay = Span(if held { self.rng.u64(..=self.weather.longest_delay.0) } else { 0 });
        self.now + self.network.wire(from, to).latency + delay
    }

    fn carry(&mut self, from: usize, to: usize, message: Message) {
        let at = self.arrival(from, to);
        self.schedule(to, at, Happening::Arrival(from, Box::new(message)));
    }

    pub(super) fn arrive(&mut self, from: usize, to: usize, message: Message) {
        if self.network.linked.contains(&(from, to)) {
            self.observer.see(self.now, to, Fact::Heard(from, &message));
            self.event(to, Event::Message(self.plan(from).id(), message));
        }
    }
}
