//! Draining a site or a pool, which needs nobody's consent.

use std::ops::Range;

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Maintenance, Name, Pool, Refusal, RuleName, Time};

use super::Capacity;
use crate::context::Context;
use crate::facts::Fact;
use crate::records::{Drain, Record};
use crate::timers::Timer;

impl Drain {
    /// Whether it keeps such work out of the pool. Without a pool, this asks about a job that would only pass through.
    fn applies_to(&self, pool: Option<&Name>, is_guest: bool) -> bool {
        (self.pool.is_none() || self.pool.as_ref() == pool) && (is_guest || !self.guests_only)
    }

    /// Whether it is maintenance that has not begun.
    pub fn lies_ahead(&self, now: Time) -> bool {
        self.window.as_ref().is_some_and(|window| now < window.start)
    }
}

impl Capacity {
    pub(crate) fn drains(&self) -> &[Drain] {
        &self.drains
    }

    /// Takes up the stored drains at start-up. `earlier` are the pools that the site had when it last ran.
    pub(crate) fn restore_drains(&mut self, cx: &mut Context, drains: Vec<Drain>, earlier: &[Pool]) {
        self.drains = drains;
        self.pass_drains_on(cx, earlier);
        cx.wake(Timer::Maintenance);
    }

    pub(crate) fn drain(&mut self, cx: &mut Context, drain: Drain) -> Result<(), Refusal> {
        if drain.window.is_some() && self.announced_maintenance().len() >= Maintenance::MOST {
            let reason = format!("a site plans at most {} times of maintenance", Maintenance::MOST);
            return Err(Refusal::never(RuleName::SiteDrained, reason));
        }
        self.drains.retain(|earlier| (&earlier.pool, &earlier.window) != (&drain.pool, &drain.window));
        self.drains.push(drain);
        self.store_drains(cx);
        Ok(())
    }

    /// Lifts the drains of one pool, or if none is given every drain. With `planned` it takes back the maintenance that lies
    /// ahead, and otherwise it ends what is in force.
    pub(crate) fn resume(
        &mut self,
        cx: &mut Context,
        pool: Option<&Name>,
        planned: bool,
        from: Option<Time>,
    ) {
        self.drains.retain(|drain| {
            // Times are shown to the second.
            let second = |time: Time| time.0 / 1000;
            let begins = drain.window.as_ref().map(|window| second(window.start));
            let is_other = pool.is_some() && drain.pool.as_ref() != pool
                || from.is_some_and(|from| begins != Some(second(from)));
            is_other || drain.lies_ahead(cx.now) != planned
        });
        self.store_drains(cx);
    }

    fn store_drains(&self, cx: &mut Context) {
        cx.write(Record::Drains(self.drains.clone()));
        cx.note(Fact::ServiceChanged);
        cx.wake(Timer::Maintenance);
    }

    /// Forgets the maintenance that is over.
    pub(crate) fn review_maintenance(&mut self, cx: &mut Context) {
        let end = |drain: &Drain| drain.window.as_ref().map_or(Time::NEVER, |window| window.end);
        if self.drains.iter().any(|drain| end(drain) <= cx.now) {
            self.drains.retain(|drain| end(drain) > cx.now);
            self.store_drains(cx);
        }
        cx.timers.set(Timer::Maintenance, self.drains.iter().map(end).min().unwrap_or(Time::NEVER));
    }

    /// The times of maintenance that such work must keep out of.
    pub(crate) fn maintenance(&self, pool: Option<&Name>, is_guest: bool) -> Vec<Range<Time>> {
        let drains = self.drains.iter().filter(|drain| drain.applies_to(pool, is_guest));
        drains
            .filter_map(|drain| drain.window.clone())
            .filter(|_| !is_planted(Bug::MaintenanceIgnored))
            .collect()
    }

    /// The maintenance as partners are told of it.
    pub(crate) fn announced_maintenance(&self) -> Vec<Maintenance> {
        let announced = |Drain { pool, window, .. }: &Drain| {
            window.as_ref().map(|window| Maintenance {
                pool: pool.clone(),
                from: window.start,
                until: window.end,
            })
        };
        self.drains.iter().filter_map(announced).take(Maintenance::MOST).collect()
    }

    /// Drains the new pools if a drained pool has left the config, since that pool may only have been renamed.
    pub(super) fn pass_drains_on(&mut self, cx: &mut Context, earlier: &[Pool]) {
        let had = |name: &Name| earlier.iter().any(|pool| pool.name == *name);
        let is_gone = |drain: &&Drain| {
            drain.pool.as_ref().is_some_and(|name| had(name) && cx.config.pool(name).is_none())
        };
        let mut gone: Vec<_> = self.drains.iter().filter(is_gone).cloned().collect();
        if gone.is_empty() {
            return;
        }
        // Of two drains for the same time, the one that keeps home jobs out too comes last, and so prevails.
        gone.sort_by_key(|drain| !drain.guests_only);
        for pool in cx.config.pools.iter().filter(|pool| !had(&pool.name)) {
            for heir in gone.iter().map(|drain| Drain { pool: Some(pool.name.clone()), ..drain.clone() }) {
                self.drains.retain(|drain| (&drain.pool, &drain.window) != (&heir.pool, &heir.window));
                self.drains.push(heir);
            }
        }
        cx.write(Record::Drains(self.drains.clone()));
    }

    /// Whether the pool takes new work now. Without a pool, this asks about a job that would only pass through.
    pub(crate) fn check_serving(&self, pool: Option<&Name>, is_guest: bool) -> Result<(), Refusal> {
        self.check_disk()?;
        if pool.is_some() && !is_planted(Bug::OutageIgnored) {
            self.check_batch_system()?;
        }
        let applies = |drain: &&Drain| drain.window.is_none() && drain.applies_to(pool, is_guest);
        let Some(drain) = self.drains.iter().find(applies).filter(|_| !is_planted(Bug::DrainIgnored)) else {
            return Ok(());
        };
        let what = drain.pool.as_ref().map_or("the site".into(), |pool| format!("pool {pool}"));
        Err(Refusal::later(
            RuleName::SiteDrained,
            format!("{what} is drained until its admin resumes it"),
            None,
        ))
    }
}
