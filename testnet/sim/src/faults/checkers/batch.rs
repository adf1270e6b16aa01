//! The batch system is the authority: nothing is granted for now on nodes that it has filled or while it is down, and
//! no start is firm without its reservation. A job that it has refused for good is not given to it again soon.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::Record;
use intertie_protocol::{Grade, Hash, JobId, Name, Outcome, Outlook, SiteId, Span, Time};

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

/// A job's home, the job, a host, and a pool there.
type Place = (usize, JobId, SiteId, Name);

#[derive(Default)]
pub(super) struct Batch {
    /// For each site and time on its clock, whether the site was told that its batch system is down, and whether it
    /// was told that it is full.
    told: BTreeMap<(usize, Time), (bool, bool)>,
    reserved: BTreeSet<Hash>,
    /// When a job's home has learnt that the batch system of a pool refuses the job.
    refused: BTreeMap<Place, Time>,
    /// The contracts that have had a permit. Each has its place until its refusal is noted.
    permitted: BTreeMap<Hash, Option<Place>>,
}

impl Batch {
    fn see_refusals(&mut self, home: &Seen, now: Time, site: usize, fact: &Fact) -> Finding {
        let Fact::Wrote(records) = fact else { return Ok(()) };
        let jobs =
            records.iter().filter_map(|record| if let Record::Job(job) = record { Some(job) } else { None });
        for attempt in jobs.filter_map(|job| job.attempt.as_ref()) {
            let refusal = attempt.outcome.as_ref().and_then(Outcome::refusal);
            if refusal.is_some_and(|refusal| refusal.outlook == Outlook::Never) {
                let place = self.permitted.get_mut(&attempt.contract).and_then(Option::take);
                self.refused.extend(place.map(|place| (place, now)));
            }
        }
        for contract in entries(fact).map(|entry| &entry.contract) {
            let proposal = &contract.proposal;
            if proposal.path != [home.id]
                || contract.permit.is_none()
                || self.permitted.contains_key(&contract.id())
            {
                continue;
            }
            let place = (site, proposal.job, proposal.host(), proposal.pool.clone());
            require(self.refused.get(&place).is_none_or(|since| *since + Span::minutes(50) < now), || {
                format!("contract {} goes to a batch system that has refused its job", contract.id().short())
            })?;
            self.permitted.insert(contract.id(), Some(place));
        }
        Ok(())
    }
}

impl Checker for Batch {
    fn see(&mut self, sites: &[Seen], now: Time, site: usize, fact: &Fact) -> Finding {
        let host = &sites[site];
        match fact {
            Fact::Surveyed(survey, clock) => drop(
                self.told.insert((site, *clock), (survey.outage.is_some(), !survey.load.taken.is_empty())),
            ),
            // After a reload the site may have other pools, of which it has heard nothing.
            Fact::Reloaded(_) => drop(self.told.insert((site, now + host.skew), (false, false))),
            // A site remembers the refusals only while it runs.
            Fact::Started(..) => self.refused.retain(|(home, ..), _| *home != site),
            Fact::Reserved(contract) => drop(self.reserved.insert(*contract)),
            Fact::Began(proposal, _) if proposal.grade == Grade::Firm && proposal.agreement.is_some() => {
                let is_shared =
                    host.policy.pools.iter().any(|pool| pool.name == proposal.pool && pool.queue.is_some());
                let around = |id: &Hash| host.tenancies.get(id)?.proposal.within();
                let outermost = std::iter::successors(proposal.within(), around).last();
                require(!is_shared || self.reserved.contains(&outermost.unwrap_or(proposal.id())), || {
                    format!("contract {} is firm without a reservation", proposal.id().short())
                })?;
            }
            _ => {}
        }
        self.see_refusals(host, now, site, fact)?;
        for contract in
            entries(fact).map(|entry| &entry.contract).filter(|contract| contract.proposal.host() == host.id)
        {
            let (at, proposal) = (contract.grant.issued, &contract.proposal);
            // What happens in the instant of a survey may have come before it.
            let last = self
                .told
                .range((site, Time(0))..=(site, at))
                .next_back()
                .filter(|((_, since), _)| *since < at);
            let (is_down, is_full) = last.map_or((false, false), |(_, state)| *state);
            require(!is_down || proposal.added() == Span::ZERO, || {
                format!("contract {} is granted while the batch system is down", contract.id().short())
            })?;
            require(
                !is_full || proposal.appointment.is_some() || proposal.start_by > proposal.permit_by,
                || format!("contract {} is granted on nodes that are taken", contract.id().short()),
            )?;
        }
        Ok(())
    }
}
