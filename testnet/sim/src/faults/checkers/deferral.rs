//! No permit is signed for a job that is held, or before its begin time.

use std::collections::BTreeSet;

use intertie_core::{Job, Record, Role};
use intertie_protocol::{Hash, JobId, Time};

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Deferral {
    permits: BTreeSet<Hash>,
    /// The jobs that were held when they were last stored.
    held: BTreeSet<JobId>,
    known: BTreeSet<JobId>,
}

/// Returns the job that the user has submitted. For a part, that is its co-allocation.
fn submitted(home: &Seen, job: JobId) -> Option<&Job> {
    let job = home.jobs.get(&job)?;
    if let Role::SubJob(whole) = job.role { home.jobs.get(&whole) } else { Some(job) }
}

fn has_begun(job: &Job, clock: Time) -> bool {
    job.request.begin.is_none_or(|begin| begin <= clock)
}

impl Deferral {
    fn see_permits(&mut self, home: &Seen, fact: &Fact) -> Finding {
        let permits = entries(fact).filter_map(|entry| entry.contract.permit.as_ref());
        for permit in permits.filter(|permit| permit.signer() == home.id) {
            let Some(job) = submitted(home, permit.job).filter(|_| self.permits.insert(permit.id())) else {
                continue;
            };
            // A hold that is stored with the permit may have come just after it.
            let was_held =
                if self.known.contains(&job.id) { self.held.contains(&job.id) } else { job.request.hold };
            require(!(was_held && job.is_held), || {
                format!("job {} gets a permit while it is held", job.id.short())
            })?;
            require(has_begun(job, permit.issued), || {
                format!("job {} gets a permit before its begin time", job.id.short())
            })?;
        }
        Ok(())
    }

    fn note(&mut self, job: &Job) {
        self.known.insert(job.id);
        if job.is_held {
            self.held.insert(job.id);
        } else {
            self.held.remove(&job.id);
        }
    }
}

impl Checker for Deferral {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        if let Fact::Wrote(records) = fact {
            self.see_permits(&sites[site], fact)?;
            for record in *records {
                if let Record::Job(job) = record {
                    self.note(job);
                }
            }
        }
        Ok(())
    }
}
