//! The only way to open the state machine and to change it.

use std::collections::BTreeSet;

use intertie_protocol::Time;

use crate::base::Base;
use crate::config::{Identity, SiteConfig};
use crate::context::Context;
use crate::ids::ContractId;
use crate::interface::{Dropped, Effects, Event, StoreReader};
use crate::records::Record;
use crate::router::command::Command;
use crate::router::{do_what_is_due, hand_out_facts, on_event, start_up};
use crate::state::State;

/// One site. Events and commands go in with the time, and records and outputs come out.
///
/// It dereferences to [`State`], which answers queries and can change nothing.
pub struct Site {
    state: State,
}

impl Site {
    /// Resumes from the live records of a store. `seed` must differ from one opening to the next.
    pub fn open(
        identity: Identity,
        config: SiteConfig,
        store: Box<dyn StoreReader>,
        records: Vec<Record>,
        seed: u64,
        now: Time,
    ) -> Self {
        Self::open_sparing(identity, config, store, (records, &BTreeSet::new()), seed, now)
    }

    /// Opens a site as [`Self::open`] does. If a restore is due, the contracts in `current` and their jobs are known to be
    /// up to date, so they go on and are not doubted.
    pub fn open_sparing(
        identity: Identity,
        config: SiteConfig,
        store: Box<dyn StoreReader>,
        (records, current): (Vec<Record>, &BTreeSet<ContractId>),
        seed: u64,
        now: Time,
    ) -> Self {
        Self { state: start_up(Context::new(identity, config, store, seed, now), records, current) }
    }

    /// Takes in something that has happened. A message that is dropped has changed nothing.
    pub fn handle(&mut self, now: Time, event: Event) -> Result<(), Dropped> {
        self.step(now, |state| on_event(state, event))
    }

    /// Does what a user, an admin or the driver asks for.
    pub fn execute<C: Command>(&mut self, now: Time, command: C) -> C::Reply {
        self.step(now, |state| command.run(state))
    }

    /// Does all that is due. Call it after each batch of events and commands, and at [`Self::next_wake`].
    pub fn advance(&mut self, now: Time) {
        self.step(now, do_what_is_due)
    }

    fn step<T>(&mut self, now: Time, work: impl FnOnce(&mut State) -> T) -> T {
        let cx = &mut self.state.base.cx;
        cx.now = cx.now.max(now);
        let result = work(&mut self.state);
        hand_out_facts(&mut self.state);
        result
    }

    pub fn next_wake(&self) -> Option<Time> {
        let Base { cx, capacity, .. } = &self.state.base;
        cx.timers.next().into_iter().chain(capacity.planner().next_start(cx.now)).min()
    }

    /// Takes the records and outputs that have been produced since the last call. The records are one atomic batch, which
    /// the store's reader must show before the site is called again.
    pub fn take_effects(&mut self) -> Effects {
        let State { base, consumer, provider, jobs, .. } = &mut self.state;
        let Base { cx, peers, contracts, capacity, accounts, .. } = base;
        peers.flush();
        jobs.flush(cx);
        contracts.flush(|entry| {
            capacity.count_files(cx.me, entry);
            cx.write(Record::Entry(entry.clone()));
            if !entry.is_live() {
                consumer.forget(entry.contract.id());
                provider.forget(entry.contract.id());
            }
        });
        provider.flush(cx);
        accounts.flush(cx);
        cx.take_effects()
    }
}

impl std::ops::Deref for Site {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}
