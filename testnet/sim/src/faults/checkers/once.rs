//! No job runs twice, and one that may be rerun never runs in two places at once.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Ending, Hash, JobId, Span, Time};

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Once {
    /// Each job's last start, and whether that still runs.
    starts: BTreeMap<JobId, (Hash, bool)>,
    permits: BTreeMap<JobId, BTreeSet<Hash>>,
}

impl Checker for Once {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let may_rerun =
            |job| sites.iter().any(|home| home.jobs.get(&job).is_some_and(|job| job.request.rerun));
        match fact {
            Fact::Finished(proposal, _) => drop(self.starts.insert(proposal.job, (proposal.id(), false))),
            Fact::Began(proposal, _) => {
                let job = proposal.job;
                if let Some((earlier, running)) = self.starts.insert(job, (proposal.id(), true)) {
                    require(!running, || format!("job {} runs in two places at once", job.short()))?;
                    require(may_rerun(job) && earlier != proposal.id(), || {
                        format!("job {} started a second time", job.short())
                    })?;
                }
            }
            _ => {}
        }
        let home = &sites[site];
        for (id, permit) in entries(fact)
            .filter_map(|entry| Some((entry.contract.id(), entry.contract.permit.as_ref()?)))
            .filter(|(_, permit)| permit.signer() == home.id)
        {
            let permits = self.permits.entry(permit.job).or_default();
            let closed = |contract: &Hash| {
                let contract = &home.entries[contract].contract;
                let over = permit.issued >= contract.proposal.end_by() + Span::minutes(2);
                match contract.receipt.as_ref().map(|receipt| receipt.outcome.ending) {
                    Some(Ending::NotStarted) => true,
                    Some(Ending::Lost | Ending::Preempted) => may_rerun(permit.job),
                    _ => over && may_rerun(permit.job),
                }
            };
            let new = permits.insert(id);
            require(!new || permits.iter().all(|other| *other == id || closed(other)), || {
                format!("job {} has a second open permit", permit.job.short())
            })?;
        }
        Ok(())
    }
}
