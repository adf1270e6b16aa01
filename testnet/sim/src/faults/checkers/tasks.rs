//! No task of an array runs twice or vanishes, whether it runs alone or in a bundle, and no array exceeds its limit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use intertie_core::{Job, JobState, Record};
use intertie_protocol::{Ending, JobId, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Tasks {
    /// When the jobs that run alone have started.
    started: BTreeMap<JobId, Time>,
    runs: BTreeMap<JobId, Vec<(Range<Time>, Ending)>>,
    /// The arrays, as they were last stored. A restored site may forget one.
    arrays: BTreeMap<JobId, Job>,
    restored: BTreeSet<usize>,
}

impl Tasks {
    fn check_runs(&self, array: &Job) -> Finding {
        let mut changes = Vec::new();
        for id in (0..).map_while(|position| array.task_id(position)) {
            let mut runs = self.runs.get(&id).cloned().unwrap_or_default();
            runs.sort_by_key(|(time, _)| time.start);
            require(runs.len() < 2 || array.request.rerun, || {
                format!("task {} has run {} times", id.short(), runs.len())
            })?;
            require(runs.windows(2).all(|pair| pair[0].0.end <= pair[1].0.start), || {
                format!("task {} has run in two places at once", id.short())
            })?;
            changes.extend(runs.into_iter().flat_map(|(time, _)| [(time.start, 1), (time.end, -1)]));
        }
        changes.sort_unstable();
        let most = changes
            .iter()
            .scan(0, |count, (_, change)| Some(*count + change).inspect(|new| *count = *new))
            .max();
        let limit = array.array().and_then(|array| array.spec.at_once);
        require(limit.is_none_or(|limit| most.unwrap_or(0) <= i64::from(limit)), || {
            format!("array {} has run {most:?} tasks at once, and its limit is {limit:?}", array.id.short())
        })
    }

    fn check_records(&self, home: &Seen, job: &Job) -> Finding {
        let Some(array) = job.array() else { return Ok(()) };
        let mut done = 0;
        for id in (0..).map_while(|position| job.task_id(position)) {
            let (state, runs) = (home.jobs.get(&id).map(|task| task.state), self.runs.get(&id));
            let has_succeeded =
                runs.is_some_and(|runs| runs.iter().any(|(_, ending)| *ending == Ending::Exited(0)));
            done += u32::from(matches!(state, Some(JobState::Done(_))));
            let is_truthful = match state {
                None => array.rest.is_some() && (runs.is_none() || job.request.rerun),
                Some(JobState::Done(_)) => has_succeeded,
                Some(state) => state.ended().is_some(),
            };
            require(is_truthful, || {
                format!(
                    "task {} of job {} is left {state:?}, and its runs were {runs:?}",
                    id.short(),
                    job.id.short()
                )
            })?;
        }
        let is_done = matches!(job.state, JobState::Done(_));
        require(
            !job.is_live() && array.ended.done == done && is_done == (done == array.spec.series.count()),
            || {
                format!(
                    "job {} is left {:?} with {:?}, and {done} of its tasks are done",
                    job.id.short(),
                    job.state,
                    array.ended
                )
            },
        )
    }
}

impl Checker for Tasks {
    fn see(&mut self, _: &[Seen], now: Time, site: usize, fact: &Fact) -> Finding {
        match fact {
            Fact::Began(proposal, _) => drop(self.started.insert(proposal.job, now)),
            Fact::Finished(proposal, outcome) if let Some(start) = self.started.remove(&proposal.job) => {
                self.runs.entry(proposal.job).or_default().push((start..now, outcome.ending))
            }
            Fact::Ran(task, time, ending) => {
                self.runs.entry(*task).or_default().push((time.clone(), *ending))
            }
            Fact::Restored(_) => drop(self.restored.insert(site)),
            Fact::Wrote(records) => {
                for record in *records {
                    if let Record::Job(job) = record
                        && job.array().is_some()
                    {
                        self.arrays.insert(job.id, job.clone());
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn conclude(&mut self, sites: &[Seen]) -> Finding {
        self.arrays.values().try_for_each(|array| self.check_runs(array))?;
        let homes = sites.iter().filter(|_| self.restored.is_empty());
        { homes }.try_for_each(|home| home.jobs.values().try_for_each(|job| self.check_records(home, job)))
    }
}
