//! An array's life: making a few tasks at a time, counting how they end, and ending when they all have.
//!
//! An array's *children* are its tasks and bundles that are live. Each goes the way of any other job. Only a few of them wait
//! at any time, so an array of any size takes little memory and few places in the calendar.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{JobId, Refusal, RuleName, Span, Time};

use super::{Jobs, wait_ends};
use crate::base::Base;
use crate::consumer::Consumer;
use crate::context::Context;
use crate::facts::Fact;
use crate::records::{Array, Binding, Grouping, Job, JobState, Lines, TaskCounts, possible_arrays};
use crate::timers::Timer;

/// So many children of an array wait in the site's queue, and at most so many more in that of its batch system.
pub(super) const WINDOW: usize = 4;
/// The most tasks of one array that are made and wait for parents of their own.
const MOST_DEFERRED: usize = 1000;
/// The most positions of one array that are looked at before the site turns to other work.
const MOST_AT_ONE_TIME: u32 = 4096;

#[derive(Default)]
pub(super) struct Arrays {
    children: BTreeMap<JobId, Children>,
    /// The arrays that may need more children, or may be over.
    to_fill: BTreeSet<JobId>,
}

#[derive(Default)]
struct Children {
    all: BTreeSet<JobId>,
    /// The children that had not had a permit when the array was last filled.
    fresh: BTreeSet<JobId>,
}

impl Arrays {
    pub(super) fn is_idle(&self) -> bool {
        self.children.is_empty()
    }

    pub(super) fn adopt(&mut self, array: JobId, child: JobId) {
        let children = self.children.entry(array).or_default();
        children.all.insert(child);
        children.fresh.insert(child);
    }

    /// Notes that a child waits again after it has had a permit.
    pub(super) fn freshen(&mut self, array: JobId, child: JobId) {
        if let Some(children) = self.children.get_mut(&array) {
            children.fresh.insert(child);
        }
    }

    pub(super) fn let_go(&mut self, array: JobId, child: JobId) {
        if let Some(children) = self.children.get_mut(&array) {
            children.all.remove(&child);
            children.fresh.remove(&child);
            if children.all.is_empty() {
                self.children.remove(&array);
            }
        }
        self.to_fill.insert(array);
    }

    pub(super) fn children_of(&self, array: JobId) -> impl Iterator<Item = JobId> + use<'_> {
        self.children.get(&array).into_iter().flat_map(|children| &children.all).copied()
    }

    fn fresh_of(&self, array: JobId) -> impl Iterator<Item = JobId> + use<'_> {
        self.children.get(&array).into_iter().flat_map(|children| &children.fresh).copied()
    }

    /// How many children the array has, and how many of them have had a permit.
    pub(super) fn count(&self, array: JobId) -> (usize, usize) {
        self.children.get(&array).map_or((0, 0), |own| (own.all.len(), own.all.len() - own.fresh.len()))
    }
}

impl Jobs {
    pub(crate) fn fill_soon(&mut self, array: JobId) {
        self.arrays.to_fill.insert(array);
    }

    pub(crate) fn has_arrays_to_fill(&self) -> bool {
        !self.arrays.to_fill.is_empty()
    }

    /// Has a job's array make up for it, if the job is a child that no longer waits for a place.
    pub(super) fn replace_soon(&mut self, child: JobId) {
        self.arrays.to_fill.extend(self.get(child).and_then(Job::of_array));
    }

    /// The array is written with the present batch. One that is over is read from the store, unless it has been archived.
    pub(super) fn edit_array(&mut self, cx: &Context, id: JobId) -> Option<&mut Array> {
        if self.get(id).is_none() {
            self.all.restore(id, cx.store.job(id)?);
        }
        if let Grouping::Array(array) = &mut self.all.edit(id).grouping { Some(array) } else { None }
    }

    pub(super) fn store_lines(&mut self, array: JobId, lines: &[String]) {
        for (first, lines) in (0..).step_by(Lines::EACH as usize).zip(lines.chunks(Lines::EACH as usize)) {
            self.lines.insert(Lines::key(array, first), Lines { array, first, lines: lines.into() });
        }
    }

    /// Returns a function that gives the line of the task at a position. It reads each record once if positions rise.
    pub(super) fn lines_of<'a>(
        &'a self,
        cx: &'a Context,
        array: &Job,
    ) -> impl FnMut(u32) -> Option<String> + use<'a> {
        let (id, mut last) =
            (array.array().filter(|array| array.spec.has_lines).map(|_| array.id), None::<Lines>);
        move |position| {
            if last.as_ref().is_none_or(|last| last.first / Lines::EACH != position / Lines::EACH) {
                let key = Lines::key(id?, position);
                last = self.lines.get(&key).cloned().or_else(|| cx.store.lines(key));
            }
            last.as_ref()?.lines.get((position % Lines::EACH) as usize).cloned()
        }
    }

    /// The record of the task at this position, if the task has been made since the array was last retried.
    pub(super) fn made_task(&self, cx: &Context, array: &Job, position: u32) -> Option<Job> {
        self.stored(cx, array.task_id(position)?)
            .filter(|task| array.array().is_some_and(|array| array.is_current(task)))
    }

    pub(crate) fn task(&self, cx: &Context, array: &Job, position: u32) -> Option<Job> {
        self.made_task(cx, array, position).or_else(|| {
            let mut task = array.task_at(position, self.lines_of(cx, array)(position).as_deref())?;
            if let Some(rest) =
                array.array()?.rest.clone().filter(|_| self.bundle_with(array.id, position).is_none())
            {
                (task.state, task.note) = rest;
            }
            Some(task)
        })
    }

    /// The array that has a task with this id, and the task's position there.
    pub(super) fn array_with(&self, cx: &Context, task: JobId) -> Option<(Job, u32)> {
        let has_it = |(id, position)| {
            Some((self.stored(cx, id).filter(|array| array.task_id(position) == Some(task))?, position))
        };
        possible_arrays(task).find_map(has_it)
    }

    pub(crate) fn count_tasks(&self, job: &Job) -> Option<TaskCounts> {
        let Array { spec, ended, rest, .. } = job.array()?;
        let mut counts = *ended;
        for child in self.arrays.children_of(job.id).map(|id| self.job(id)) {
            let running = u32::from(child.is_running());
            counts.running += running;
            counts.waiting +=
                child.bundle().map_or(1, |bundle| bundle.positions.len() as u32).saturating_sub(running);
        }
        let unmade = spec.series.count().saturating_sub(counts.total());
        *counts.of(rest.as_ref().map_or(JobState::Waiting, |(state, _)| *state)) += unmade;
        Some(counts)
    }

    /// A child of the array that waits in the queue, and has no proposal open.
    pub(super) fn unplaced_child(&self, array: JobId) -> Option<JobId> {
        self.arrays
            .fresh_of(array)
            .find(|id| self.queue.get(*id).is_some_and(|waiting| waiting.proposal.is_none()))
    }

    pub(crate) fn fill_arrays(&mut self, base: &mut Base, consumer: &mut Consumer) {
        for id in std::mem::take(&mut self.arrays.to_fill) {
            if self.get(id).is_some_and(Job::is_live) {
                self.fill(base, consumer, id);
            }
            self.sum_up(base, consumer, id);
        }
    }

    fn wants_a_child(&self, id: JobId) -> bool {
        let (job, Some(array)) = (self.job(id), self.job(id).array()) else { return false };
        if array.unmade.is_empty() || array.rest.is_some() || self.is_deferred(id) {
            return false;
        }
        // Slurm has each task of its own array already, and keeps to its limit itself.
        if job.request.binding() == Binding::Slurm {
            return true;
        }
        let deferred = self.arrays.fresh_of(id).filter(|child| self.is_deferred(*child)).count();
        let is_proposed =
            |child: &JobId| self.queue.get(*child).is_some_and(|waiting| waiting.proposal.is_some());
        let unplaced = self.arrays.fresh_of(id).filter(|child| !is_proposed(child)).count() - deferred;
        unplaced < WINDOW && deferred < MOST_DEFERRED && self.limit_reached(id, None).is_none()
    }

    /// The array's limit on tasks at once, if its children have reached that. Those that are set aside do not count, and nor
    /// does the one that asks.
    pub(super) fn limit_reached(&self, id: JobId, asking: Option<JobId>) -> Option<u32> {
        let most =
            self.get(id).filter(|job| job.request.binding() != Binding::Slurm)?.array()?.spec.at_once?;
        let counts = |child: &JobId| Some(*child) != asking && !self.is_deferred(*child);
        self.arrays.children_of(id).filter(counts).nth(most as usize - 1).map(|_| most)
    }

    fn fill(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        if let Some(children) = self.arrays.children.get_mut(&id) {
            children.fresh.retain(|child| self.all[child].state == JobState::Waiting);
        }
        // A task that only the array's limit has kept back comes before any new one.
        let is_ready = |job: &Job| !job.is_held && job.unmet.is_empty() && !job.lacks_results;
        let has_limit = self.job(id).array().is_some_and(|array| array.spec.at_once.is_some());
        let kept_back = self
            .arrays
            .fresh_of(id)
            .filter(|child| has_limit && self.is_deferred(*child) && is_ready(self.job(*child)));
        for child in kept_back.collect::<Vec<_>>() {
            if self.limit_reached(id, None).is_some() {
                break;
            }
            self.look_again(base, consumer, child);
        }
        let is_slurms = self.job(id).request.binding() == Binding::Slurm;
        let mut budget = if is_slurms { u32::MAX } else { MOST_AT_ONE_TIME };
        while self.wants_a_child(id) {
            if budget == 0 {
                self.arrays.to_fill.remove(&id);
                return base.cx.timers.set(Timer::Array(id), base.cx.now + Span(1));
            }
            let plan = self.plan_bundle(base, id);
            let positions =
                self.take_unmade(&base.cx, id, plan.as_ref().map_or(1, |plan| plan.size), &mut budget);
            match (&positions[..], plan) {
                ([], _) => {}
                ([_, _, ..], Some(plan)) => self.make_bundle(base, id, plan, positions),
                ([position, ..], _) => self.make_task(base, consumer, id, *position),
            }
        }
    }

    /// Takes up to `most` positions from the first span of those that are still to be made.
    fn take_unmade(&mut self, cx: &Context, id: JobId, most: usize, budget: &mut u32) -> Vec<u32> {
        let (job, mut positions) = (self.job(id), Vec::new());
        let mut span = job.array().and_then(|array| array.unmade.first().cloned()).unwrap_or_default();
        while positions.len() < most
            && *budget > 0
            && let Some(position) = span.next()
        {
            *budget -= 1;
            positions.extend(self.made_task(cx, job, position).is_none().then_some(position));
        }
        if let Some(array) = self.edit_array(cx, id) {
            array.unmade.splice(..1, Some(span).filter(|span| !span.is_empty()));
        }
        positions
    }

    /// Makes a task a job of its own.
    pub(super) fn make_task(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        array: JobId,
        position: u32,
    ) {
        let (cx, array) = (&base.cx, self.job(array));
        let Some(mut task) = array.task_at(position, self.lines_of(cx, array)(position).as_deref()) else {
            return;
        };
        // The attempts of a task that is retried go on counting.
        task.attempt = self.stored(cx, task.id).and_then(|earlier| earlier.attempt);
        task.wait_until = wait_ends(cx, &task.request);
        self.give_own_dependency(cx, &mut task);
        let id = task.id;
        self.count_in(&task);
        self.store(task);
        self.look_again(base, consumer, id);
    }

    /// Gives a task a record of its own, so that it can be cancelled or held alone. It does nothing to any other job, and
    /// fails for a task whose bundle has been sent to run.
    pub(crate) fn single_out(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        id: JobId,
    ) -> Result<(), Refusal> {
        let Some((array, position)) = self.array_with(&base.cx, id).filter(|(array, _)| array.is_live())
        else {
            return Ok(());
        };
        match self.bundle_with(array.id, position) {
            Some(bundle) if self.job(bundle).state == JobState::Placed => {
                let reason = format!(
                    "job {} has been sent to run with other tasks; it can only be cancelled",
                    id.short()
                );
                return Err(Refusal::never(RuleName::JobState, reason));
            }
            Some(bundle) => self.cancel(base, consumer, bundle),
            None => {}
        }
        if self.made_task(&base.cx, &array, position).is_none()
            && array.array().is_some_and(|array| array.rest.is_none())
        {
            self.make_task(base, consumer, array.id, position);
        }
        Ok(())
    }

    /// Holds or releases the children of an array that have not started.
    pub(super) fn set_children_held(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        array: JobId,
        is_held: bool,
    ) {
        for child in self.arrays.children_of(array).collect::<Vec<_>>() {
            // A child that refuses has started. Of a bundle, only the present member goes on.
            if self.set_held(base, consumer, child, is_held).is_err()
                && is_held
                && self.job(child).bundle().is_some()
            {
                self.cut_short(base, consumer, child);
            }
        }
    }

    /// Makes no more of an array's tasks, and gives this state to those that were never made.
    pub(super) fn close_array(&mut self, base: &mut Base, id: JobId, state: JobState, note: String) {
        if let Some(array) = self.edit_array(&base.cx, id) {
            array.rest.get_or_insert((state, note));
        }
        // The last go first, since Slurm would start a later task of its own array in place of an earlier one.
        for child in self.arrays.children_of(id).collect::<Vec<_>>().into_iter().rev() {
            if self.job(id).cancelled
                || self.job(child).bundle().is_some() && self.job(child).state == JobState::Waiting
            {
                base.cx.note(Fact::JobUnwanted(child));
            }
        }
        self.wake_dependents(&mut base.cx, id);
        self.fill_soon(id);
    }

    /// Counts a task whose state has changed. `before` is its earlier record, if it had one.
    pub(super) fn count_task(&mut self, cx: &Context, before: Option<&Job>, task: &Job) {
        let Some((place, array)) =
            task.place().and_then(|place| Some((place, self.edit_array(cx, place.array)?)))
        else {
            return;
        };
        let noted = |task: &Job| u32::from(matches!(task.state, JobState::Done(_)) && !task.note.is_empty());
        if let Some(before) = before.filter(|before| !before.is_live() && array.is_current(before)) {
            array.noted = array.noted.saturating_sub(noted(before));
            *array.ended.of(before.state) = array.ended.of(before.state).saturating_sub(1);
        }
        if !task.is_live() && array.is_current(task) {
            *array.ended.of(task.state) += 1;
            array.noted += noted(task);
            let has_receipt = task.attempt.as_ref().is_some_and(|attempt| attempt.outcome.is_some());
            array.has_lost_for_good |= has_receipt && matches!(task.state, JobState::Lost(_));
            if let Some((started, ended)) = task
                .attempt
                .as_ref()
                .and_then(|attempt| Some((attempt.started?, attempt.outcome.as_ref()?.ended)))
            {
                array.started = Some(array.started.map_or(started, |first| first.min(started)));
                super::bundles::note_run_time(array, ended - started);
            }
        }
        self.fill_soon(place.array);
    }

    /// Ends an array that has nothing left to run. The state of one that is over follows a task's late receipt.
    fn sum_up(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        let Some((job, counts)) = self.get(id).and_then(|job| Some((job, self.count_tasks(job)?))) else {
            return;
        };
        if self.arrays.count(id).0 > 0 || counts.waiting > 0 {
            return;
        }
        let at = job.state.ended().unwrap_or(base.cx.now);
        let kinds = [
            (counts.failed, "failed", JobState::Failed(at)),
            (counts.cancelled, "cancelled", JobState::Cancelled(at)),
            (counts.partial, "partial", JobState::Partial(at)),
            (counts.lost, "lost", JobState::Lost(at)),
        ];
        let undone: Vec<_> = kinds.into_iter().filter(|(count, ..)| *count > 0).collect();
        let state = match undone.first() {
            None => JobState::Done(at),
            // All that is undone is lost, so the array may yet turn out done, even if it was cancelled.
            Some((.., JobState::Lost(_))) => JobState::Lost(at),
            Some(_) if job.cancelled => JobState::Cancelled(at),
            Some((.., state)) => *state,
        };
        let words: Vec<_> = undone.iter().map(|(count, word, _)| format!("{count} {word}")).collect();
        let summary =
            (!undone.is_empty()).then(|| format!("of {} tasks, {}", counts.total(), words.join(", ")));
        let cause = job
            .array()
            .and_then(|array| Some(array.rest.as_ref()?.1.clone()))
            .filter(|cause| !cause.is_empty());
        let noted = job.array().map(|array| array.noted).filter(|count| *count > 0);
        let noted = noted.map(|count| {
            format!("{count} of its tasks have a note on their files, which `intertie jobs --tasks` shows")
        });
        let failure = summary.into_iter().chain(cause).reduce(|summary, cause| format!("{summary}: {cause}"));
        let note = failure.into_iter().chain(noted).collect::<Vec<_>>().join("; ");
        base.cx.timers.set(Timer::Array(id), Time::NEVER);
        self.finish(base, consumer, id, state, note);
    }
}
