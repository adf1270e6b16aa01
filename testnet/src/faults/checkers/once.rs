//! No job runs twice, and one that may be rerun never runs in two places at once.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Ending, Hash, JobId, Time};

use super::{Checker, Finding, Seen, entries, require};
use crate::sim::Fact;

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
        for permit in entries(fact)
            .filter_map(|entry| entry.contract.permit.as_ref())
            .filter(|permit| permit.signer() == home.id)
        {
            let permits = self.permits.entry(permit.job).or_default();
            permits.insert(permit.contract);
            let open = permits.iter().filter(|contract| {
                let receipt = home.entries[contract].contract.receipt.as_ref();
                receipt.is_none_or(|receipt| receipt.outcome.ending != Ending::NotStarted)
            });
            require(open.count() <= 1 || may_rerun(permit.job), || {
                format!("job {} has a second open permit", permit.job.short())
            })?;
        }
        Ok(())
    }
}
