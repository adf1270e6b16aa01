//! Nothing is stuck: deadlines pass on time whoever is silent, and after the healing all is over, as it really went.

use std::collections::BTreeMap;

use intertie_core::{Job, JobState};
use intertie_protocol::{Ending, JobId, Span, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

/// How long after its deadline something must be over. This allows for twice the skew, and the margin for a job's end.
const SURELY_OVER: Span = Span::minutes(4);

#[derive(Default)]
pub(super) struct Progress {
    /// When each daemon started.
    started: BTreeMap<usize, Time>,
    /// How each job's last run ended.
    endings: BTreeMap<JobId, Ending>,
}

impl Checker for Progress {
    fn see(&mut self, sites: &[Seen], now: Time, site: usize, fact: &Fact) -> Finding {
        match fact {
            Fact::Started(..) => drop(self.started.insert(site, now + sites[site].skew)),
            Fact::Finished(proposal, outcome) => drop(self.endings.insert(proposal.job, outcome.ending)),
            Fact::Ran(task, _, ending) => drop(self.endings.insert(*task, *ending)),
            Fact::Stepped(daemon, clock) => {
                // A batch system may start a job late, which then outlasts its booking.
                let is_overrun = sites[site].policy.pools.iter().any(|pool| pool.queue.is_some())
                    && sites[site]
                        .hosted()
                        .any(|entry| entry.slot.as_ref().is_some_and(|slot| slot.end < *clock));
                for job in
                    daemon.live_jobs().filter(|job| job.state == JobState::Waiting && job.array().is_none())
                {
                    let due = daemon.place_at_home(job).is_some_and(|start| start + SURELY_OVER < *clock);
                    require(!due || is_overrun, || {
                        let (reason, start) = daemon.why_waiting(job);
                        format!("job {} does not start at its place, {start:?}: {reason}", job.id.short())
                    })?;
                    require(job.wait_until > *clock, || {
                        format!("job {} waits past its deadline", job.id.short())
                    })?;
                }
                for entry in daemon.live_entries().filter(|entry| entry.contract.receipt.is_none()) {
                    let (id, proposal) = (entry.contract.id(), &entry.contract.proposal);
                    require(proposal.attempt < 100, || {
                        format!("job {} is placed again and again", proposal.job.short())
                    })?;
                    let is_tenancy = proposal.is_reservation() && entry.contract.permit.is_some();
                    let deadline = if proposal.host() == daemon.id() && entry.slot.is_none() && !is_tenancy {
                        if entry.contract.permit.is_some() { proposal.start_by } else { proposal.permit_by }
                    } else {
                        proposal.end_by().max(self.started[&site]) + SURELY_OVER * proposal.hops() as u64
                    };
                    let waits_on_it = || {
                        let job = daemon.job(proposal.job).filter(|job| job.state == JobState::Placed);
                        proposal.host() == daemon.id()
                            || job.and_then(|job| job.attempt).is_some_and(|attempt| attempt.contract == id)
                    };
                    require(*clock <= deadline || !waits_on_it(), || {
                        format!("contract {} is still open past its deadline", id.short())
                    })?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn conclude(&mut self, sites: &[Seen]) -> Finding {
        for site in sites {
            // A co-allocation is left out, since its state follows from its parts.
            // So are an array and a bundle, whose tasks have states of their own.
            let is_plain =
                |job: &&Job| job.coallocation().is_none() && job.array().is_none() && job.bundle().is_none();
            for job in site.jobs.values().filter(is_plain) {
                let ending = self.endings.get(&job.id);
                let truthful = match job.state {
                    JobState::Waiting | JobState::Placed | JobState::Partial(_) => false,
                    // A job that is done without having run must be a part of a reservation.
                    JobState::Done(_) if ending.is_none() => job
                        .attempt
                        .iter()
                        .flat_map(|one| &one.outcome)
                        .any(|outcome| matches!(outcome.ending, Ending::Elapsed | Ending::Amended)),
                    JobState::Done(_) => ending == Some(&Ending::Exited(0)),
                    // Whoever cancels an array on a full disk gives up the journal that says how a bundle's tasks have ended.
                    JobState::Lost(_)
                        if job.of_array().is_some() && job.note.contains("results were given up") =>
                    {
                        true
                    }
                    JobState::Lost(_) => matches!(ending, None | Some(Ending::Lost)) || job.request.rerun,
                    JobState::Cancelled(_) => job.cancelled || !job.unmet.is_empty() && ending.is_none(),
                    JobState::Failed(_) => ending != Some(&Ending::Exited(0)) || job.request.rerun,
                };
                require(truthful, || {
                    format!("job {} is left {:?}, and its run ended {ending:?}", job.id.short(), job.state)
                })?;
            }
            for (id, entry) in &site.entries {
                require(!entry.is_live(), || {
                    format!("contract {} is never settled at {}", id.short(), site.name)
                })?;
            }
        }
        Ok(())
    }
}
