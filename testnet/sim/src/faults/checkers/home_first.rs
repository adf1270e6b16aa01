//! Home users come first: nothing moves a home job's place back, and guests stay out of what a pool holds back.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::{Drain, Entry, Stage};
use intertie_protocol::{Ending, Guests, Hash, JobId, Time, Wish};

use super::overcommitment::fits;
use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct HomeFirst {
    /// For each site, the start that each waiting job was last shown since its last attempt.
    planned: BTreeMap<usize, BTreeMap<(JobId, Option<u32>), Time>>,
    /// For each site, its drains and the clusters whose nodes are held back. Either takes room away from home jobs too.
    closed: BTreeMap<usize, (Vec<Drain>, Vec<Hash>)>,
    launched: BTreeSet<Hash>,
}

fn protects(host: &Seen, entry: &Entry) -> Finding {
    let proposal = &entry.contract.proposal;
    let Some(pool) = host.policy.pools.iter().find(|pool| pool.name == proposal.pool) else { return Ok(()) };
    let Guests::Welcome(protection) = pool.guests else {
        return Err(format!("contract {} starts in a pool that takes no guests", proposal.id().short()));
    };
    let is_guest =
        |other: &&Entry| other.contract.consumer() != host.id && other.contract.proposal.pool == pool.name;
    let guests = || host.provided().filter(is_guest).filter(|other| host.nodes_of(other).is_some());
    fits(entry, guests(), pool.total() - protection.keep).map_err(|what| format!("{what}, by `keep`"))?;
    let is_long = |other: &&Entry| other.contract.proposal.duration > protection.recall;
    if is_long(&entry) {
        fits(entry, guests().filter(is_long), protection.lend)
            .map_err(|what| format!("{what}, by `lend`"))?;
    }
    Ok(())
}

impl Checker for HomeFirst {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let host = &sites[site];
        if let Fact::Stepped(daemon, _) = fact {
            let held_back = daemon.reservations().filter(|one| matches!(one.stage, Stage::HeldBack(_)));
            let closed = (daemon.drains().into(), held_back.map(|one| one.id).collect());
            if self.closed.insert(site, closed.clone()) != Some(closed) {
                self.planned.remove(&site);
            }
        }
        match fact {
            Fact::Started(..) | Fact::Reloaded(_) => drop(self.planned.remove(&site)),
            // A batch system's own jobs may go ahead.
            Fact::Surveyed(..) => drop(self.planned.remove(&site)),
            // Fair share and quotas reorder a site's own jobs, which they leave alone while all are of its own VO.
            Fact::Stepped(daemon, _) if daemon.live_jobs().any(|job| job.request.vo != daemon.own_vo()) => {
                drop(self.planned.remove(&site))
            }
            Fact::Stepped(daemon, _) => {
                let planned = daemon
                    .live_jobs()
                    .filter_map(|job| {
                        Some((
                            (job.id, job.attempt.as_ref().map(|attempt| attempt.number)),
                            daemon.place_at_home(job)?,
                        ))
                    })
                    .collect();
                let earlier = self.planned.insert(site, planned).unwrap_or_default();
                for (job, start) in &self.planned[&site] {
                    let kept = earlier.get(job).is_none_or(|earlier| start <= earlier);
                    require(kept, || {
                        format!("job {} was moved back by {}", job.0.short(), *start - earlier[job])
                    })?;
                }
            }
            _ => {}
        }
        for entry in entries(fact).filter(|entry| entry.contract.proposal.host() == host.id) {
            let contract = &entry.contract;
            let Some(outcome) = contract.receipt.as_ref().map(|receipt| &receipt.outcome) else { continue };
            let rightful = match outcome.ending {
                Ending::Preempted => {
                    let offer = contract.proposal.agreement.and_then(|id| host.agreements.get(&id));
                    let has_left = offer.is_some_and(|agreement| host.has_ended(&agreement.offer));
                    (contract.proposal.preemptible || contract.proposal.yields || has_left)
                        && entry.reclaim_at.is_some_and(|at| at <= outcome.ended)
                }
                Ending::Cancelled => entry.wish == Wish::Cancel,
                _ => true,
            };
            require(rightful, || {
                format!("contract {} was ended unasked, or without its notice", contract.id().short())
            })?;
        }
        let guests = host
            .touched(fact)
            .filter(|entry| entry.contract.consumer() != host.id && host.nodes_of(entry).is_some());
        guests
            .filter(|entry| self.launched.insert(entry.contract.proposal.tenancy()))
            .try_for_each(|entry| protects(host, entry))
    }
}
