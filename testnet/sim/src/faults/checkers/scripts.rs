//! A script that the batch system has as it is either runs or is taken out of the queue, and that only once its job is over.

use std::collections::BTreeSet;

use intertie_core::Role;
use intertie_protocol::{JobId, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Scripts {
    /// The jobs whose scripts have started or have been taken back.
    gone: BTreeSet<JobId>,
}

impl Checker for Scripts {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        match fact {
            Fact::Began(proposal, _) => {
                let role = sites[site].jobs.get(&proposal.job).map(|job| &job.role);
                self.gone.insert(if let Some(Role::SubJob(whole)) = role { *whole } else { proposal.job });
                Ok(())
            }
            Fact::Discarded(job) => {
                self.gone.insert(*job);
                require(sites[site].jobs.get(job).is_some_and(|job| !job.is_live()), || {
                    format!("the script of job {} is taken back before the job is over", job.short())
                })
            }
            _ => Ok(()),
        }
    }

    fn conclude(&mut self, sites: &[Seen]) -> Finding {
        let jobs = sites.iter().flat_map(|site| site.jobs.values());
        let mut scripts =
            jobs.filter(|job| job.request.slurm_id().is_some() && !matches!(job.role, Role::SubJob(_)));
        scripts.try_for_each(|job| {
            require(self.gone.contains(&job.id) && !job.is_left_in_slurm, || {
                format!("the script of job {} stays in the batch system's queue", job.id.short())
            })
        })
    }
}
