//! Running a job or an array again at its user's wish. It keeps its id, so whatever names it finds the new results.

use intertie_protocol::{Feature, JobId, Refusal, RuleName};

use super::dependencies::is_left_to_tasks;
use super::{Jobs, wait_ends};
use crate::base::Base;
use crate::consumer::Consumer;
use crate::records::{Binding, Grouping, Job, JobState, TaskCounts};

/// Why a job cannot be retried.
fn obstacle(job: &Job, only_failed: bool) -> Option<&'static str> {
    let request = &job.request;
    let obstacles = [
        (job.needs_care(), "has not ended"),
        (only_failed && matches!(job.state, JobState::Done(_)), "is done, so nothing of it has failed"),
        (job.bundle().is_some() || job.part_of().is_some(), "is only a part of another"),
        (job.is_doubted, "comes from a restored store, which may lack some of its attempts; submit it again"),
        (
            request.binding() == Binding::Slurm,
            "is a script that only your own sbatch can give to Slurm; submit it again",
        ),
        (request.coallocation.is_some(), "was booked for a set start; submit it again"),
        (
            request.features.contains(&Feature::Stdin),
            "has read a standard input that is no longer kept; run it again",
        ),
    ];
    obstacles.into_iter().find(|(holds, _)| *holds).map(|(_, why)| why)
}

impl Jobs {
    pub(crate) fn retry(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        id: JobId,
        only_failed: bool,
    ) -> Result<(), Refusal> {
        let refuse = |why: &str| Refusal::never(RuleName::JobState, format!("job {} {why}", id.short()));
        let mut job = self.look_up(&base.cx, id).ok_or_else(|| refuse("is not known here"))?;
        if let Some(why) = obstacle(&job, only_failed) {
            return Err(refuse(why));
        }
        let array = job.of_array().map(|array| {
            self.stored(&base.cx, array).ok_or_else(|| refuse("has lost its array to an archive"))
        });
        let array = array.transpose()?;
        if array.as_ref().is_none_or(|array| !array.is_live()) {
            self.check_counts(&base.cx.config, &job.request.user, 0)?;
        }
        let before = array
            .as_ref()
            .zip(job.place())
            .and_then(|(array, place)| self.made_task(&base.cx, array, place.position));
        match &mut job.grouping {
            Grouping::Array(array) => {
                array.round += 1;
                array.noted = if only_failed { array.noted } else { 0 };
                array.kept_from = if only_failed { array.kept_from } else { array.round };
                array.ended = TaskCounts {
                    done: if only_failed { array.ended.done } else { 0 },
                    ..TaskCounts::default()
                };
                (array.unmade, array.rest) = (std::iter::once(0..array.spec.series.count()).collect(), None);
            }
            Grouping::Task(place) => {
                place.round = array.as_ref().and_then(Job::array).map_or(0, |array| array.round);
                place.is_bundled = false;
            }
            _ => {}
        }
        if job.place().is_some() && is_left_to_tasks(&job.request) {
            self.give_own_dependency(&base.cx, &mut job);
        }
        // Its parents may have been retried too, so it waits for them and takes their results anew.
        if let Some(dependency) = job.request.dependency.as_ref().filter(|_| !is_left_to_tasks(&job.request))
        {
            (job.unmet, job.lacks_results) = (dependency.conditions.clone(), !dependency.sources.is_empty());
        }
        job.request.inputs = job.own_inputs;
        self.open_conditions(&base.cx, &job)
            .map_err(|why| refuse(&format!("cannot run, as {why}; retry that first")))?;
        if let Some(array) = array.filter(|array| !array.is_live()) {
            self.revive(base, array);
        }
        self.revive(base, job);
        self.count_task(&base.cx, before.as_ref(), &self.job(id).clone());
        self.let_wait(base, consumer, id);
        Ok(())
    }

    fn revive(&mut self, base: &Base, mut job: Job) {
        if let Grouping::Array(array) = &mut job.grouping {
            array.has_lost_for_good = false;
        }
        let (note, last_words, cancelled, is_held, setbacks) = Default::default();
        let wait_until = wait_ends(&base.cx, &job.request);
        let job = Job {
            state: JobState::Waiting,
            wait_until,
            note,
            last_words,
            cancelled,
            is_held,
            setbacks,
            evictions: 0,
            is_resuming: false,
            ..job
        };
        self.count_in(&job);
        self.store(job);
    }
}
