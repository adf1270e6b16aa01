//! Draining a site or a pool, which needs nobody's consent.

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Name, Pool, Refusal, RuleName};

use super::Capacity;
use crate::context::Context;
use crate::facts::Fact;
use crate::records::{Drain, Record};

impl Capacity {
    pub(crate) fn drains(&self) -> &[Drain] {
        &self.drains
    }

    /// Takes up the stored drains at start-up. `earlier` are the pools that the site had when it last ran.
    pub(crate) fn restore_drains(&mut self, cx: &mut Context, drains: Vec<Drain>, earlier: &[Pool]) {
        self.drains = drains;
        self.pass_drains_on(cx, earlier);
    }

    pub(crate) fn drain(&mut self, cx: &mut Context, drain: Drain) {
        self.drains.retain(|earlier| earlier.pool != drain.pool);
        self.drains.push(drain);
        self.store_drains(cx);
    }

    /// Ends the drain of one pool. If no pool is given, it ends every drain.
    pub(crate) fn resume(&mut self, cx: &mut Context, pool: Option<&Name>) {
        self.drains.retain(|drain| pool.is_some() && drain.pool.as_ref() != pool);
        self.store_drains(cx);
    }

    fn store_drains(&self, cx: &mut Context) {
        cx.write(Record::Drains(self.drains.clone()));
        cx.note(Fact::ServiceChanged);
    }

    /// Drains the new pools if a drained pool has left the config, since that pool may only have been renamed.
    pub(super) fn pass_drains_on(&mut self, cx: &mut Context, earlier: &[Pool]) {
        let had = |name: &Name| earlier.iter().any(|pool| pool.name == *name);
        let is_gone = |drain: &&Drain| {
            drain.pool.as_ref().is_some_and(|name| had(name) && cx.config.pool(name).is_none())
        };
        let Some(guests_only) = self.drains.iter().filter(is_gone).map(|drain| drain.guests_only).min()
        else {
            return;
        };
        let new = cx.config.pools.iter().filter(|pool| !had(&pool.name));
        let heirs: Vec<_> = new.map(|pool| Drain { pool: Some(pool.name.clone()), guests_only }).collect();
        self.drains.retain(|drain| heirs.iter().all(|heir| heir.pool != drain.pool));
        self.drains.extend(heirs);
        cx.write(Record::Drains(self.drains.clone()));
    }

    /// Whether the pool takes new work now. Without a pool, this asks about a job that would only pass through.
    pub(crate) fn check_serving(&self, pool: Option<&Name>, is_guest: bool) -> Result<(), Refusal> {
        self.check_disk()?;
        if pool.is_some() && !is_planted(Bug::OutageIgnored) {
            self.check_batch_system()?;
        }
        let applies = |drain: &&Drain| {
            (drain.pool.is_none() || drain.pool.as_ref() == pool) && (is_guest || !drain.guests_only)
        };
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
