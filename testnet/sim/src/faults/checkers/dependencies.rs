//! No job gets a permit before its dependency is met, and none is given up for a dependency that is met after all.

use std::collections::BTreeSet;

use intertie_core::{Condition, Job, JobState};
use intertie_protocol::{Hash, JobId, Time};

use super::{Checker, Finding, Seen, entries, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Dependencies {
    permits: BTreeSet<Hash>,
    /// The jobs that have been given a permit.
    permitted: BTreeSet<JobId>,
}

/// The state of a job. A task that was never made has that of the rest of its array.
fn state_of(home: &Seen, id: JobId) -> Option<JobState> {
    let of_rest = || {
        let has_it = |job: &&Job| (0..).map_while(|position| job.task_id(position)).any(|task| task == id);
        Some(home.jobs.values().find(has_it)?.array()?.rest.as_ref()?.0)
    };
    home.jobs.get(&id).map(|job| job.state).or_else(of_rest)
}

fn is_met(home: &Seen, job: &Job, condition: Condition, clock: Time) -> bool {
    let state = condition.parent().and_then(|parent| state_of(home, parent));
    let (is_done, ended) = (matches!(state, Some(JobState::Done(_))), state.and_then(JobState::ended));
    match condition {
        Condition::Succeeded(_) | Condition::Corresponding(_) => is_done,
        Condition::Ended(_) => ended.is_some(),
        Condition::Failed(_) => ended.is_some() && !is_done,
        Condition::Started(parent, delay) => {
            let has_tried = home.jobs.get(&parent).is_some_and(|parent| parent.attempt.is_some());
            has_tried || ended.is_some_and(|ended| ended + delay <= clock)
        }
        Condition::Singleton => !home.jobs.values().any(|other| {
            other.is_live()
                && other.order < job.order
                && other.of_array().is_none()
                && other.request.name == job.request.name
        }),
    }
}

fn holds(home: &Seen, job: &Job, clock: Time) -> bool {
    job.request.dependency.as_ref().is_none_or(|dependency| {
        let mut met = dependency.conditions.iter().map(|condition| is_met(home, job, *condition, clock));
        if dependency.is_any { met.any(|is_met| is_met) } else { met.all(|is_met| is_met) }
    })
}

impl Checker for Dependencies {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let (home, permits) =
            (&sites[site], entries(fact).filter_map(|entry| entry.contract.permit.as_ref()));
        for permit in permits.filter(|permit| permit.signer() == home.id) {
            if let Some(job) = home.jobs.get(&permit.job).filter(|_| self.permits.insert(permit.id())) {
                self.permitted.insert(job.id);
                require(holds(home, job, permit.issued) && !job.lacks_results, || {
                    format!("job {} gets a permit before {:?} is met", job.id.short(), job.request.dependency)
                })?;
            }
        }
        Ok(())
    }

    fn conclude(&mut self, sites: &[Seen]) -> Finding {
        for (home, job) in sites.iter().flat_map(|home| home.jobs.values().map(move |job| (home, job))) {
            let (is_met, was_given_up) =
                (holds(home, job, Time::NEVER), job.note.contains("can never be met"));
            require(is_met || !self.permitted.contains(&job.id), || {
                format!("job {} has run, and its dependency is not met in the end", job.id.short())
            })?;
            require(!is_met || !was_given_up, || {
                format!("job {} was given up, and its dependency is met in the end", job.id.short())
            })?;
        }
        Ok(())
    }
}
