//! A job that is bound to its home never leaves it: it is offered to no other site, and starts at none.

use intertie_core::{Binding, Output, Record, Role};
use intertie_protocol::{JobId, Message, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct HomeBound {
    /// The jobs that have been offered to a partner. A part is stored only once its co-allocation is booked.
    offered: std::collections::BTreeSet<JobId>,
}

fn is_bound(site: &Seen, job: JobId) -> bool {
    let Some(job) = site.jobs.get(&job) else { return false };
    job.request.binding() != Binding::Portable
        || matches!(job.role, Role::SubJob(whole) if is_bound(site, whole))
}

impl Checker for HomeBound {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let stays = |job: JobId, has_left: bool| {
            require(!has_left, || format!("job {} leaves the home that it is bound to", job.short()))
        };
        match fact {
            Fact::Spoke(Output::Send(_, Message::Propose { proposal, .. })) => {
                self.offered.insert(proposal.job);
                stays(proposal.job, is_bound(&sites[site], proposal.job))
            }
            Fact::Wrote(records) => records.iter().try_for_each(|record| match record {
                Record::Job(job) => {
                    stays(job.id, self.offered.contains(&job.id) && is_bound(&sites[site], job.id))
                }
                _ => Ok(()),
            }),
            Fact::Began(proposal, _) => {
                let mut others = sites.iter().filter(|other| other.id != sites[site].id);
                stays(proposal.job, others.any(|home| is_bound(home, proposal.job)))
            }
            _ => Ok(()),
        }
    }
}
