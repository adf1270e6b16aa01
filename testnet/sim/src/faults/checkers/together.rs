//! All parts or none: no part has a permit unless all are booked, each starts at its time and knows the others, and
//! sites that race for the same nodes both get an answer.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::{Job, JobState, Role};
use intertie_protocol::{Contract, Ending, Hash, JobId, Span, Time};

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

/// How long a reservation may wait for its answer. This allows for every try of every request that may be ahead of it
/// at its site.
const ANSWERED_WITHIN: Span = Span::minutes(20);

#[derive(Default)]
pub(super) struct Together {
    permitted: BTreeSet<Hash>,
    /// How each part that has started has ended.
    runs: BTreeMap<JobId, Option<Ending>>,
    started: BTreeMap<usize, Time>,
}

fn all_booked(sites: &[Seen], whole: &Job, parts: &[&Contract]) -> Finding {
    let (joint, id) = (whole.request.coallocation.as_ref().ok_or("a part has no whole")?, whole.id.short());
    let cpus: u64 = parts.iter().map(|part| part.proposal.shape.total().cpus).sum();
    let is_enough = match joint.parts.len() {
        0 => cpus >= joint.least_cpus.unwrap_or(whole.request.demand.cpus),
        count => parts.len() == count,
    };
    require(is_enough, || format!("job {id} has permits for only {} parts, with {cpus} CPUs", parts.len()))?;
    let mut ranks = BTreeSet::new();
    for (part, permit) in parts.iter().filter_map(|part| Some((part, part.permit.as_ref()?))) {
        let held = sites
            .iter()
            .find(|host| host.id == permit.site)
            .is_some_and(|host| host.entries.contains_key(&permit.contract));
        require(held, || {
            format!("contract {} of job {id} has a permit, and its host holds nothing", part.id().short())
        })?;
        let own = permit.fellows.get(permit.rank as usize).map(|fellow| fellow.shape);
        let knows = permit.fellows.len() == parts.len() && own == Some(part.proposal.shape);
        require(ranks.insert(permit.rank) && (knows || !joint.is_split || joint.reserve.is_some()), || {
            format!("contract {} of job {id} has a wrong rank or wrong fellows", part.id().short())
        })?;
    }
    Ok(())
}

impl Checker for Together {
    fn see(&mut self, sites: &[Seen], now: Time, site: usize, fact: &Fact) -> Finding {
        let own = &sites[site];
        match fact {
            Fact::Started(..) => drop(self.started.insert(site, now + own.skew)),
            Fact::Began(proposal, _) if proposal.appointment.is_some() => {
                self.runs.insert(proposal.job, None);
                let is_punctual = (proposal.not_before..=proposal.start_by).contains(&(now + own.skew));
                require(is_punctual, || {
                    format!("contract {} starts at another time", proposal.id().short())
                })?;
            }
            Fact::Finished(proposal, outcome) => drop(self.runs.insert(proposal.job, Some(outcome.ending))),
            Fact::Stepped(daemon, clock) => {
                for job in daemon
                    .live_jobs()
                    .filter(|job| job.request.reserve().is_some() && job.state == JobState::Waiting)
                {
                    let since = job.submitted.max(self.started[&site]);
                    require(*clock <= since + ANSWERED_WITHIN || job.request.within().is_some(), || {
                        format!("reservation {} is neither booked nor refused", job.id.short())
                    })?;
                }
            }
            _ => {}
        }
        let mut wholes = BTreeMap::<_, Vec<_>>::new();
        for contract in entries(fact).map(|entry| &entry.contract) {
            if let Some(Role::SubJob(whole)) = own.jobs.get(&contract.proposal.job).map(|job| &job.role)
                && contract.permit.is_some()
                && contract.proposal.amends().is_none()
                && self.permitted.insert(contract.id())
            {
                wholes.entry((whole, contract.proposal.attempt)).or_default().push(contract);
            }
        }
        wholes.into_iter().try_for_each(|((whole, _), parts)| all_booked(sites, &own.jobs[whole], &parts))
    }

    fn conclude(&mut self, sites: &[Seen]) -> Finding {
        for job in sites.iter().flat_map(|site| site.jobs.values()).filter(|job| job.coallocation().is_some())
        {
            let runs: Vec<_> = job.parts().map(|part| self.runs.get(&part.job)).collect();
            let is_some = runs.iter().any(Option::is_some) && runs.iter().any(Option::is_none);
            let truthful = match job.state {
                JobState::Waiting | JobState::Placed => false,
                JobState::Cancelled(_) => job.cancelled,
                _ if job.request.reserve().is_some() => true,
                JobState::Done(_) => runs.iter().all(|run| *run == Some(&Some(Ending::Exited(0)))),
                JobState::Partial(_) => runs.iter().any(Option::is_some),
                // The job's parts belong to its last attempt, and it may have waited in vain for another attempt.
                JobState::Failed(_) => !is_some || job.request.rerun,
                JobState::Lost(_) => true,
            };
            require(truthful, || {
                format!("job {} is left {:?}, and its parts ran {runs:?}", job.id.short(), job.state)
            })?;
        }
        Ok(())
    }
}
