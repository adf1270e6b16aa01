//! What every machine works with: who the site is, the time, and the places where its results go.

use std::collections::{BTreeSet, VecDeque};

use intertie_protocol::{Document, Message, Signed, SiteId, Time, VoId};

use crate::config::{Identity, SiteConfig};
use crate::facts::Fact;
use crate::interface::{Effects, Output, StoreReader};
use crate::records::Record;
use crate::timers::{Timer, Timers};

pub(crate) struct Context {
    pub(crate) me: SiteId,
    pub(crate) identity: Identity,
    pub(crate) config: SiteConfig,
    /// The present time. It never runs backwards, even if the clock does.
    pub(crate) now: Time,
    /// When the site was opened.
    pub(crate) opened: Time,
    pub(crate) rng: fastrand::Rng,
    pub(crate) timers: Timers,
    pub(crate) store: Box<dyn StoreReader>,
    connected: BTreeSet<SiteId>,
    effects: Effects,
    facts: VecDeque<Fact>,
}

impl Context {
    pub(crate) fn new(
        identity: Identity,
        config: SiteConfig,
        store: Box<dyn StoreReader>,
        seed: u64,
        now: Time,
    ) -> Self {
        Self {
            me: identity.key.site(),
            identity,
            config,
            now,
            opened: now,
            rng: fastrand::Rng::with_seed(seed),
            timers: Timers::default(),
            store,
            connected: BTreeSet::new(),
            effects: Effects::default(),
            facts: VecDeque::new(),
        }
    }

    pub(crate) fn sign<T: Document>(&self, body: T) -> Signed<T> {
        self.identity.key.sign(body)
    }

    /// The serial number of the newest of this site's keys that has been revoked, or 0.
    pub(crate) fn revoked(&self) -> u32 {
        self.identity.revocation.as_ref().map_or(0, |revocation| revocation.serial)
    }

    /// The VO that holds the site's own users.
    pub(crate) fn own_vo(&self) -> VoId {
        self.identity.charter.vo()
    }

    pub(crate) fn is_connected(&self, site: SiteId) -> bool {
        self.connected.contains(&site)
    }

    pub(crate) fn connected(&self) -> impl Iterator<Item = SiteId> {
        self.connected.iter().copied()
    }

    pub(crate) fn set_connected(&mut self, site: SiteId, is_connected: bool) {
        if is_connected {
            self.connected.insert(site);
        } else {
            self.connected.remove(&site);
        }
    }

    /// Adds a record to the present batch.
    pub(crate) fn write(&mut self, record: Record) {
        self.effects.records.push(record);
    }

    pub(crate) fn emit(&mut self, output: Output) {
        self.effects.outputs.push(output);
    }

    /// Sends a message, or drops it if there is no link to the site. Whatever matters is said again on the next link.
    pub(crate) fn send(&mut self, to: SiteId, message: Message) {
        if self.is_connected(to) {
            self.emit(Output::Send(to, message));
        }
    }

    pub(crate) fn note(&mut self, fact: Fact) {
        self.facts.push_back(fact);
    }

    /// Makes the timer fire in the present step.
    pub(crate) fn wake(&mut self, timer: Timer) {
        self.timers.set(timer, self.now);
    }

    pub(crate) fn next_fact(&mut self) -> Option<Fact> {
        self.facts.pop_front()
    }

    pub(crate) fn take_effects(&mut self) -> Effects {
        assert!(self.facts.is_empty(), "every fact is handed out within its batch");
        std::mem::take(&mut self.effects)
    }
}
