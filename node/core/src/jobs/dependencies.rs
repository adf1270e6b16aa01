//! Jobs that wait for other jobs. Home judges each dependency from its own records, so the parents may run at any site.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Extra, Feature, JobId, Refusal, RuleName, Time};

use super::{Jobs, wait_ends};
use crate::base::Base;
use crate::consumer::Consumer;
use crate::context::Context;
use crate::interface::{Gathered, Output};
use crate::records::{Binding, Condition, Job, JobState, Request};
use crate::timers::Timer;

#[derive(Default)]
pub(super) struct Dependents {
    /// Each pair is a parent, and a job that waits for it.
    waiting: BTreeSet<(JobId, JobId)>,
    /// The same pairs, by the job that waits.
    parents: BTreeMap<JobId, Vec<JobId>>,
    /// The live jobs that have a name, by their user, that name and their order.
    namesakes: BTreeMap<(String, String, u64), JobId>,
    /// The jobs for which the driver has been asked to gather results.
    gathering: BTreeSet<JobId>,
}

impl Dependents {
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.namesakes.is_empty() && self.gathering.is_empty()
    }

    fn key(job: &Job) -> Option<(String, String, u64)> {
        Some((job.request.user.clone(), job.request.name.clone()?, job.order))
    }

    pub(super) fn enter(&mut self, job: &Job) {
        self.namesakes.extend(Self::key(job).map(|key| (key, job.id)));
    }

    pub(super) fn leave(&mut self, job: &Job) {
        if let Some(key) = Self::key(job) {
            self.namesakes.remove(&key);
        }
    }

    /// Forgets what a job waits for.
    pub(super) fn forget(&mut self, id: JobId) {
        for parent in self.parents.remove(&id).unwrap_or_default() {
            self.waiting.remove(&(parent, id));
        }
    }

    pub(super) fn stop_gathering(&mut self, id: JobId) -> bool {
        self.gathering.remove(&id)
    }

    /// The user's last job of the same name that was submitted before this one and is not over.
    fn namesake_before(&self, job: &Job) -> Option<JobId> {
        let key = Self::key(job)?;
        self.namesakes.range((key.0.clone(), key.1.clone(), 0)..key).next_back().map(|(_, id)| *id)
    }
}

enum Judgement {
    Met,
    /// The condition waits for this parent, or for a time that follows from it.
    Open {
        parent: Box<Job>,
        until: Time,
    },
    /// The condition can never be met, for this reason.
    Broken(String),
}

/// Whether the tasks of an array with this request wait for the dependency each by itself, and the array does not.
pub(super) fn is_left_to_tasks(request: &Request) -> bool {
    request.binding() == Binding::Slurm
        || request.dependency.as_ref().is_some_and(|one| one.is_for_each_task())
}

/// Whether a job is lost, and a receipt that comes late may still say how it ended.
fn may_turn_out_done(job: &Job) -> bool {
    matches!(job.state, JobState::Lost(_))
        && job.attempt.as_ref().is_none_or(|attempt| attempt.outcome.is_none())
        && job.array().is_none_or(|array| !array.has_lost_for_good)
}

fn has_ended_as(parent: &Job) -> String {
    let word = match parent.state {
        JobState::Done(_) => "is done",
        JobState::Cancelled(_) => "was cancelled",
        JobState::Lost(_) => "is lost",
        _ => "has failed",
    };
    format!("{} {} {word}", if parent.array().is_some() { "array" } else { "job" }, parent.id.short())
}

impl Jobs {
    fn judge(&self, cx: &Context, job: &Job, condition: Condition) -> Judgement {
        let Some(id) = condition.parent().or_else(|| self.dependents.namesake_before(job)) else {
            return Judgement::Met;
        };
        let Some(parent) = self.look_up(cx, id) else {
            return Judgement::Broken(format!("the site has no record of job {}", id.short()));
        };
        let is_done = matches!(parent.state, JobState::Done(_));
        let is_settled =
            !parent.is_live() && (!may_turn_out_done(&parent) || is_planted(Bug::LostTakenForFailed));
        let started = parent.current_attempt().and_then(|attempt| attempt.started).or(parent.state.ended());
        let until = match condition {
            Condition::Started(_, delay) => started.map_or(Time::NEVER, |started| started + delay),
            _ => Time::NEVER,
        };
        match condition {
            Condition::Started(..) if until <= cx.now => Judgement::Met,
            Condition::Ended(_) if !parent.is_live() => Judgement::Met,
            Condition::Succeeded(_) | Condition::Corresponding(_) if is_done => Judgement::Met,
            Condition::Failed(_) if is_settled && !is_done => Judgement::Met,
            Condition::Succeeded(_) | Condition::Corresponding(_) | Condition::Failed(_) if is_settled => {
                Judgement::Broken(has_ended_as(&parent))
            }
            _ => Judgement::Open { parent: parent.into(), until },
        }
    }

    /// The conditions that a job still waits for, each with its parent and its time. It fails with the reason if the
    /// dependency can never be met.
    pub(super) fn open_conditions(
        &self,
        cx: &Context,
        job: &Job,
    ) -> Result<Vec<(Condition, Box<Job>, Time)>, String> {
        let is_any = job.request.dependency.as_ref().is_some_and(|dependency| dependency.is_any);
        let (mut open, mut broken) = (Vec::new(), None);
        for &condition in &job.unmet {
            match self.judge(cx, job, condition) {
                Judgement::Met if is_any => return Ok(vec![]),
                Judgement::Met => {}
                Judgement::Open { parent, until } => open.push((condition, parent, until)),
                Judgement::Broken(why) => broken = Some(why),
            }
        }
        match broken.filter(|_| !is_any || open.is_empty()) {
            Some(why) => Err(format!("its dependency can never be met, since {why}")),
            None => Ok(open),
        }
    }

    /// Strikes off what is met of a job's dependency, and has the job woken for the rest. It fails with the reason if the
    /// dependency can never be met.
    pub(super) fn review_dependency(&mut self, cx: &mut Context, id: JobId) -> Result<(), String> {
        self.strike_off(cx, id)?;
        if self.job(id).unmet.is_empty() && self.await_live_sources(cx, id) {
            self.strike_off(cx, id)?;
        }
        Ok(())
    }

    /// Has a job wait for each of its sources that is not over, and says whether there is one. That happens when a parent
    /// is retried after it has met its condition.
    fn await_live_sources(&mut self, cx: &Context, id: JobId) -> bool {
        let job = self.job(id);
        let Some(dependency) = job.request.dependency.as_ref().filter(|_| job.lacks_results) else {
            return false;
        };
        let must_succeed =
            |source| !dependency.is_any && dependency.conditions.contains(&Condition::Succeeded(source));
        let condition = |source| {
            if must_succeed(source) { Condition::Succeeded(source) } else { Condition::Ended(source) }
        };
        let is_live = |source: &JobId| self.look_up(cx, *source).is_some_and(|parent| parent.is_live());
        let Some(unmet) = dependency.sources.iter().copied().find(is_live).map(condition) else {
            return false;
        };
        self.all.edit(id).unmet = vec![unmet];
        true
    }

    fn strike_off(&mut self, cx: &mut Context, id: JobId) -> Result<(), String> {
        if self.job(id).unmet.is_empty() {
            return Ok(());
        }
        self.dependents.forget(id);
        let open = self.open_conditions(cx, self.job(id))?;
        // A task that was never made changes its state when its array does.
        let parents: Vec<_> =
            open.iter().flat_map(|(_, parent, _)| [Some(parent.id), parent.of_array()]).flatten().collect();
        self.dependents.waiting.extend(parents.iter().map(|parent| (*parent, id)));
        self.dependents.parents.extend((!parents.is_empty()).then_some((id, parents)));
        // A parent that is live has deadlines of its own, so the time spent waiting for it does not count.
        let has_hope = open.iter().all(|(_, parent, until)| parent.is_live() || *until < Time::NEVER);
        let job = self.job(id);
        if open.len() < job.unmet.len() || has_hope && !job.is_held && job.wait_until <= cx.now {
            let job = self.all.edit(id);
            job.unmet = open.iter().map(|(condition, ..)| *condition).collect();
            job.wait_until = wait_ends(cx, &job.request);
        }
        Ok(())
    }

    /// Why a job's dependency keeps it from starting, with the time at which that ends by itself.
    pub(super) fn dependency_in_the_way(&self, cx: &Context, job: &Job) -> Option<(Refusal, Time)> {
        let later = |reason: String| Refusal::later(RuleName::JobDependency, reason, None);
        if job.is_resuming {
            return Some((
                later("the files of its last attempt are being added to its inputs".into()),
                Time::NEVER,
            ));
        } else if job.unmet.is_empty() {
            return job
                .lacks_results
                .then(|| (later("its parents' results are being added to its inputs".into()), Time::NEVER));
        }
        let open = self.open_conditions(cx, job).unwrap_or_default();
        let Some((condition, parent, until)) = open.first() else {
            return Some((later("its dependency is being looked at".into()), cx.now));
        };
        let what = match condition {
            Condition::Started(..) if *until < Time::NEVER => "have started long enough ago",
            Condition::Started(..) if parent.array().is_none() => "start",
            Condition::Succeeded(_) | Condition::Corresponding(_) => "succeed",
            Condition::Failed(_) => "fail",
            Condition::Started(..) | Condition::Ended(_) | Condition::Singleton => "end",
        };
        let doubt = if may_turn_out_done(parent) { "; that is lost, and may yet turn out done" } else { "" };
        let others =
            if open.len() > 1 { format!(", and for {} more", open.len() - 1) } else { String::new() };
        let reason = format!("it waits for job {} to {what}{others}{doubt}", parent.id.short());
        Some((later(reason), open.iter().map(|(.., until)| *until).min()?))
    }

    /// Has the jobs that wait for this one looked at again.
    pub(super) fn wake_dependents(&self, cx: &mut Context, parent: JobId) {
        for (_, id) in
            self.dependents.waiting.range((parent, JobId([0; 32]))..=(parent, JobId([u8::MAX; 32])))
        {
            cx.wake(Timer::Job(*id));
        }
    }

    /// Gives a new task the dependency that its array leaves to it. Where the parent has no task of the same index, the task
    /// waits for the whole parent.
    pub(super) fn give_own_dependency(&self, cx: &Context, task: &mut Job) {
        let (Some(place), true) = (task.place(), is_left_to_tasks(&task.request)) else {
            // The task is singled out while its array may still be waiting.
            let array = task.of_array().and_then(|array| self.get(array));
            (task.unmet, task.lacks_results) =
                array.map(|array| (array.unmet.clone(), array.lacks_results)).unwrap_or_default();
            return;
        };
        let Some(dependency) = &mut task.request.dependency else { return };
        for condition in &mut dependency.conditions {
            let Condition::Corresponding(whole) = *condition else { continue };
            let of_index = |parent: Job| {
                parent.task_id(parent.array()?.spec.series.indices.as_ref()?.position_of(place.index)?)
            };
            let parent = self.stored(cx, whole).and_then(of_index).unwrap_or(whole);
            *condition = Condition::Succeeded(parent);
            dependency
                .sources
                .iter_mut()
                .filter(|source| **source == whole)
                .for_each(|source| *source = parent);
        }
        (task.unmet, task.lacks_results) = (dependency.conditions.clone(), !dependency.sources.is_empty());
    }

    /// Asks the driver for the inputs of a job whose dependency is met, or that goes on after an eviction.
    pub(super) fn gather_if_due(&mut self, cx: &mut Context, id: JobId) {
        let job = &self.all[&id];
        if (job.lacks_results && job.unmet.is_empty() || job.is_resuming)
            && self.dependents.gathering.insert(id)
        {
            cx.emit(Output::Gather(job.clone().into()));
        }
    }

    pub(crate) fn on_gathered(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        id: JobId,
        result: Result<Gathered, String>,
    ) {
        if !self.dependents.stop_gathering(id) {
            return;
        }
        if self.job(id).is_resuming {
            return self.resume(base, consumer, id, result);
        }
        if self.await_live_sources(&base.cx, id) {
            return self.let_wait(base, consumer, id);
        }
        let gathered = match result {
            Ok(gathered) => gathered,
            Err(cause) => {
                let note = format!("its parents' results could not be added to its inputs: {cause}");
                return self.end(base, consumer, id, JobState::Failed(base.cx.now), note);
            }
        };
        self.all.edit(id).lacks_results = false;
        self.replace_inputs(id, gathered);
        self.let_wait(base, consumer, id);
    }

    pub(super) fn replace_inputs(&mut self, id: JobId, Gathered { inputs, has_links }: Gathered) {
        let job = self.all.edit(id);
        job.request.inputs = inputs;
        if has_links && !job.task.extras.contains(&Extra::Links) {
            Arc::make_mut(&mut job.task).extras.push(Extra::Links);
            job.request.features.push(Feature::Links);
        }
    }
}
