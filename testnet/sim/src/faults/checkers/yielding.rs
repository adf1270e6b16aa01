//! Guests of an opportunistic pool yield to home jobs. Only jobs that may run again go there, and an eviction is free.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::{Entry, Job, Site};
use intertie_policy::notice_in;
use intertie_protocol::{Ending, Hash, JobId, Outcome, Span, Time, Week};

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

/// This allows for the notice, and for the time between two looks at the waiting jobs.
const LONGEST_WAIT: Span = Span::minutes(3);

#[derive(Default)]
pub(super) struct Yielding {
    launched: BTreeSet<Hash>,
    /// For each site, the home job that waits only for guests that could be evicted, and since when.
    behind_guests: BTreeMap<usize, (JobId, Time)>,
}

/// Whether the receipt says that the host has evicted the job.
pub(super) fn is_eviction(outcome: &Outcome) -> bool {
    outcome.ending == Ending::Preempted && outcome.note.starts_with(Outcome::EVICTED)
}

/// Finds a site's only waiting job, if nothing but yielding guests runs there and the job is planned for when one of them ends.
fn behind_guests(host: &Seen, daemon: &Site) -> Option<JobId> {
    let could_go = |entry: &Entry| {
        entry.contract.proposal.yields
            && entry.slot.is_some()
            && entry.reclaim_at.is_none()
            && !entry.is_doubted
    };
    let mut waiting = daemon.live_jobs().filter_map(|job: &Job| Some((job, daemon.place_at_home(job)?)));
    let (job, start) = waiting.next().filter(|(job, _)| job.request.vo == daemon.own_vo())?;
    let ends_then = |entry: &Entry| entry.slot.as_ref().is_some_and(|slot| slot.end == start);
    let is_plain = host.policy.pools.iter().all(|pool| pool.queue.is_none() && notice_in(pool).is_some())
        && host.policy.rules.iter().all(|rule| rule.rule.hours == Week::ALWAYS)
        && daemon.drains().is_empty();
    (is_plain && waiting.next().is_none() && host.hosted().all(could_go) && host.hosted().any(ends_then))
        .then_some(job.id)
}

impl Checker for Yielding {
    fn see(&mut self, sites: &[Seen], now: Time, site: usize, fact: &Fact) -> Finding {
        let host = &sites[site];
        match fact {
            Fact::Started(..) | Fact::Reloaded(_) => drop(self.behind_guests.remove(&site)),
            Fact::Stepped(daemon, _) if host.policy.pools.iter().any(|pool| notice_in(pool).is_some()) => {
                let earlier = self.behind_guests.remove(&site);
                if let Some(job) = behind_guests(host, daemon) {
                    let since = earlier.filter(|(same, _)| *same == job).map_or(now, |(_, since)| since);
                    self.behind_guests.insert(site, (job, since));
                    require(now - since < LONGEST_WAIT, || {
                        format!("job {} has waited {} for guests", job.short(), now - since)
                    })?;
                }
            }
            _ => {}
        }
        for entry in entries(fact).filter(|entry| entry.contract.proposal.host() == host.id) {
            let (contract, proposal) = (&entry.contract, &entry.contract.proposal);
            let name = contract.id().short();
            if let Some(receipt) = contract.receipt.as_ref().filter(|receipt| is_eviction(&receipt.outcome)) {
                require(proposal.yields && receipt.cost == 0, || {
                    format!("contract {name} was evicted unasked, or paid for it")
                })?;
            }
            let is_guest = contract.consumer() != host.id && proposal.appointment.is_none();
            if is_guest && entry.is_launched() && self.launched.insert(contract.id()) {
                let is_open =
                    |pool: &intertie_protocol::Pool| pool.name != proposal.pool || notice_in(pool).is_none();
                require(proposal.yields || host.policy.pools.iter().all(is_open), || {
                    format!("contract {name} starts, and would not yield")
                })?;
                let mut own =
                    sites.iter().filter_map(|home| home.jobs.get(&proposal.job).map(|job| (home, job)));
                let may_rerun = |(home, job): (&Seen, &Job)| {
                    job.request.rerun || job.of_array().is_some_and(|array| home.jobs[&array].request.rerun)
                };
                require(!proposal.yields || own.all(may_rerun), || {
                    format!("contract {name} yields without --rerun")
                })?;
            }
        }
        Ok(())
    }
}
