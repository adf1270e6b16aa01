//! Ending an agreement, and draining a site or a pool. Neither needs anybody's consent.

use intertie_protocol::{Hash, Name, Offer, Paper, Pool, Refusal, SiteId, Termination, Time, Wish};

use super::dossier::Fate;
use super::{Record, Site};

/// Nothing new is granted or planned there. What has a contract goes on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drain {
    /// `None` is the whole site, which then passes no jobs on either.
    pub pool: Option<Name>,
    /// Whether home jobs still start.
    pub guests_only: bool,
}

impl Site {
    /// Ends every version of an agreement. With `evicts`, guests under it get its notice instead of their full time.
    pub fn end(&mut self, now: Time, id: Hash, evicts: bool, reason: String) -> Result<(), Refusal> {
        self.set_time(now);
        let (series, offer) = self.find_offer(id)?;
        if series.agreement(offer).is_none() {
            return Err(self.too_late(series.fate(offer, self.now)));
        }
        if reason.len() > Offer::LONGEST_NOTE {
            return Err(Refusal::never("offer.invalid", "a reason has at most 1024 bytes"));
        }
        let is_over = matches!(series.fate(offer, self.now), Fate::Terminated(_));
        let (site, series) = (offer.other(self.me), offer.series);
        if evicts || !is_over {
            self.terminate(site, series, evicts, reason);
        }
        if evicts {
            self.evict(site, series);
        }
        Ok(())
    }

    /// False if this site had ended it already.
    pub(super) fn terminate(&mut self, partner: SiteId, series: Hash, evicts: bool, reason: String) -> bool {
        let termination = Termination { partner, series, issued: self.now, evicts, reason };
        self.file(Paper::Termination(self.identity.key.sign(termination)))
    }

    /// Jobs that only pass through hold no machine here, and are left alone.
    fn evict(&mut self, site: SiteId, series: Hash) {
        let under = |agreement| {
            let offer = &self.peers.agreements[&agreement].offer;
            offer.series == series && offer.other(self.me) == site
        };
        let open = self.ledger.all().map(|live| &live.entry).filter(|entry| entry.contract.receipt.is_none());
        let concerned = open.filter(|entry| entry.contract.proposal.agreement.is_some_and(under));
        for entry in concerned.cloned().collect::<Vec<_>>() {
            let (id, proposal) = (entry.contract.id(), &entry.contract.proposal);
            let tenancy = self.tenancy(proposal.tenancy()).filter(|tenancy| tenancy.proposal == *proposal);
            match (proposal.host() == self.me, entry.slot) {
                _ if self.ledger.entry(id).contract.receipt.is_some() => {}
                (true, _) if tenancy.is_some_and(|tenancy| tenancy.opened.is_some()) => {
                    let notice = self.now + self.notice_for(id);
                    self.ledger.edit(id).reclaim_at.get_or_insert(notice);
                    self.stir_tenancy(proposal.tenancy());
                    self.report(id);
                }
                (true, Some(_)) => self.serve_notice(id),
                (true, None) => self.close_unstarted(id, "the site has ended the agreement"),
                _ if self.placed_under(proposal.job, id) && entry.wish == Wish::Run => {
                    self.wish(id, Wish::Withdraw)
                }
                _ => {}
            }
        }
    }

    pub fn drains(&self) -> &[Drain] {
        &self.drains
    }

    pub fn drain(&mut self, now: Time, drain: Drain) {
        self.drains.retain(|earlier| earlier.pool != drain.pool);
        self.drains.push(drain);
        self.store_drains(now);
    }

    /// Without a pool, everything.
    pub fn resume(&mut self, now: Time, pool: Option<&Name>) {
        self.drains.retain(|drain| pool.is_some() && drain.pool.as_ref() != pool);
        self.store_drains(now);
    }

    /// A drained pool that gives way to new ones may only have been renamed, so they are drained in its place.
    pub(super) fn pass_drains_on(&mut self, earlier: &[Pool]) {
        let has = |pools: &[Pool], name: &Name| pools.iter().any(|pool| pool.name == *name);
        let is_gone = |drain: &&Drain| {
            drain.pool.as_ref().is_some_and(|name| has(earlier, name) && !has(&self.policy.pools, name))
        };
        let Some(guests_only) = self.drains.iter().filter(is_gone).map(|drain| drain.guests_only).min()
        else {
            return;
        };
        let new = self.policy.pools.iter().filter(|pool| !has(earlier, &pool.name));
        let heirs: Vec<_> = new.map(|pool| Drain { pool: Some(pool.name.clone()), guests_only }).collect();
        self.drains.retain(|drain| heirs.iter().all(|heir| heir.pool != drain.pool));
        self.drains.extend(heirs);
        self.effects.records.push(Record::Drains(self.drains.clone()));
    }

    fn store_drains(&mut self, now: Time) {
        self.set_time(now);
        self.effects.records.push(Record::Drains(self.drains.clone()));
        self.adverts.stale = true;
        self.reroute_waiting_jobs(None);
    }

    /// Without a pool, for a job that would only pass through.
    pub(super) fn check_drain(&self, pool: Option<&Name>, is_guest: bool) -> Result<(), Refusal> {
        self.check_disk()?;
        pool.iter().try_for_each(|_| self.check_batch_system())?;
        let applies = |drain: &&Drain| {
            (drain.pool.is_none() || drain.pool.as_ref() == pool) && (is_guest || !drain.guests_only)
        };
        let Some(drain) = self.drains.iter().find(applies) else { return Ok(()) };
        let what = drain.pool.as_ref().map_or("the site".into(), |pool| format!("pool {pool}"));
        Err(Refusal::later("site.drained", format!("{what} is drained until its admin resumes it"), None))
    }
}
