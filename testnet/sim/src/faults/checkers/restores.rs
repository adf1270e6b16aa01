//! A restored site reruns nothing, and ends with the same ledger as its partners.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::Record;
use intertie_protocol::{Hash, JobId, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Restores {
    /// The jobs that may be rerun. They are noted here because a restored home site may forget them.
    rerunnable: BTreeSet<JobId>,
    running: BTreeSet<JobId>,
    starts: BTreeMap<JobId, BTreeSet<Hash>>,
}

impl Checker for Restores {
    fn see(&mut self, _: &[Seen], _: Time, _: usize, fact: &Fact) -> Finding {
        match fact {
            Fact::Wrote(records) => {
                self.rerunnable.extend(records.iter().filter_map(|record| match record {
                    Record::Job(job) if job.request.rerun => Some(job.id),
                    _ => None,
                }))
            }
            Fact::Finished(proposal, _) => drop(self.running.remove(&proposal.job)),
            Fact::Began(proposal, _) => {
                let (job, starts) = (proposal.job, self.starts.entry(proposal.job).or_default());
                let is_allowed =
                    starts.insert(proposal.id()) && (starts.len() == 1 || self.rerunnable.contains(&job));
                require(self.running.insert(job) && is_allowed, || {
                    format!("job {} runs again", job.short())
                })?;
            }
            _ => {}
        }
        Ok(())
    }

    fn conclude(&mut self, sites: &[Seen]) -> Finding {
        for site in sites {
            for job in site.jobs.values() {
                require(!job.is_live(), || format!("job {} never ends at {}", job.id.short(), site.name))?;
            }
            for (id, entry) in &site.entries {
                require(!entry.is_live(), || {
                    format!("contract {} is never settled at {}", id.short(), site.name)
                })?;
            }
        }
        super::ledgers::agree(sites).and_then(|()| super::balances::sum_to_zero(sites))
    }
}
