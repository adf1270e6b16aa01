//! Running short tasks of an array together, so that one contract and one sandbox serve many.
//!
//! A bundle is an ordinary job whose task lists its *members*. Its host runs them one after another, and hands back those
//! that it has not started when the bundle's *slice* of time is over.

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{
    Bundle, Ending, Extra, Feature, Hash, JobId, Member, Outcome, Span, Task, Time, Wish, codec,
};

use super::conclusion::final_state;
use super::{Jobs, MOST_SETBACKS, drop_results, wait_ends};
use crate::base::Base;
use crate::consumer::Consumer;
use crate::eligibility::Eligibility;
use crate::ids::ContractId;
use crate::interface::{Arrival, Output};
use crate::records::{
    Array, Attempt, Binding, Bundled, Grouping, Job, JobState, Lines, Record, Request, bundle_id, with_line,
};
use crate::timers::Timer;

/// A bundle is meant to run for at least the first of these, and at most the second.
const LENGTHS: (Span, Span) = (Span::seconds(1), Span::seconds(10));
/// What a task costs in a bundle besides its run time, which is measured only to the millisecond.
const OVERHEAD: Span = Span(1);
/// A bundle has at most so many members for each task that has been timed, since the first may not be typical.
const MEMBERS_FOR_EACH_TIMED: u64 = 64;
/// Only about so many of the latest tasks count for the mean run time.
const MOST_TIMED: u32 = 2000;
/// A bundle's contract lasts this much longer than its slice and one member's limit.
const MARGIN: Span = Span::seconds(5);
/// How often home looks whether a bundle that has outlasted its slice has handed back the rest.
const PEEK_EVERY: Span = Span::seconds(5);

/// How a member has ended, and what became of its files.
type Ended = (Outcome, Result<Arrival, String>);

pub(super) struct BundlePlan {
    pub(super) size: usize,
    slice: Span,
    request: Request,
}

pub(super) fn note_run_time(array: &mut Array, ran: Span) {
    let (count, total) = array.timed;
    array.timed =
        if count < MOST_TIMED { (count + 1, total + ran) } else { (count / 2 + 1, Span(total.0 / 2) + ran) };
}

/// The request for a bundle of an array's tasks. A price cap holds for each stretch of time as it does for one task.
fn request_for(tasks: &Request, slice: Span) -> Request {
    let duration = tasks.duration + slice + MARGIN;
    let scaled = |price: u64| u128::from(price) * u128::from(duration.0) / u128::from(tasks.duration.0);
    Request {
        duration,
        top_price: tasks.top_price.map(|price| scaled(price).try_into().unwrap_or(u64::MAX)),
        features: tasks
            .features
            .iter()
            .copied()
            .chain([Feature::Bundles])
            .chain(tasks.rerun.then_some(Feature::Eviction))
            .collect(),
        rerun: false,
        deliveries: vec![],
        ..tasks.clone()
    }
}

/// Whether a bundle could run on one node wherever a single task could run.
fn goes_everywhere(base: &Base, task: &Request, bundle: &Request) -> bool {
    let (alone, together) = (Eligibility::of(base, task), Eligibility::of(base, bundle));
    let mut shapes =
        together.home.iter().map(|fit| fit.shape).chain(together.away.iter().map(|pool| pool.shape));
    let is_allowed = |request| base.vos.check_quota_now(request, alone.size(), base.cx.now).is_ok();
    !together.is_hopeless()
        && (alone.home.len(), alone.away.len()) == (together.home.len(), together.away.len())
        && shapes.all(|shape| shape.nodes == 1)
        && is_allowed(task) == is_allowed(bundle)
}

impl Jobs {
    /// Says how the array's next tasks are bundled, if they are. Bundles shrink as the tasks run out, so that all the places
    /// which the array holds finish at about the same time.
    pub(super) fn plan_bundle(&self, base: &Base, id: JobId) -> Option<BundlePlan> {
        let (request, array) = (&self.job(id).request, self.job(id).array()?);
        let (timed, total) = array.timed;
        let is_plain = request.binding() == Binding::Portable
            && request.coallocation.is_none()
            && request.dependency.as_ref().is_none_or(|dependency| !dependency.is_for_each_task());
        let mean =
            total.0.checked_div(timed.into()).filter(|_| is_plain && !array.is_unbundled)? + OVERHEAD.0;
        let left: u64 = array.unmade.iter().map(|span| span.len() as u64).sum();
        let share = left / (2 * self.arrays.count(id).1.max(1) as u64);
        let size = share.clamp(LENGTHS.0.0 / mean, LENGTHS.1.0 / mean).min(left);
        let size = size.min(MEMBERS_FOR_EACH_TIMED * u64::from(timed)).min(Bundle::MOST_MEMBERS as u64);
        let slice = Span::seconds((2 * size * mean).max(2 * LENGTHS.0.0).div_ceil(1000));
        let plan = (size > 1).then(|| BundlePlan {
            size: size as usize,
            slice,
            request: request_for(request, slice),
        });
        plan.filter(|plan| goes_everywhere(base, request, &plan.request))
    }

    /// The task that runs as many of these positions as fit into one. It fails only if the array has no such position.
    fn bundled_task(&self, base: &Base, array: &Job, positions: &[u32], slice: Span) -> Option<Task> {
        let (spec, mut line_of) = (&array.array()?.spec, self.lines_of(&base.cx, array));
        let mut task = Task::clone(&array.task_at(positions[0], line_of(positions[0]).as_deref())?.task);
        let names = [
            "INTERTIE_JOB",
            "SLURM_JOB_ID",
            "SLURM_JOBID",
            "SLURM_ARRAY_TASK_ID",
            "INTERTIE_ATTEMPT",
            Lines::VARIABLE,
        ];
        let variables =
            names[..5 + usize::from(spec.has_lines)].iter().map(|name| name.to_string()).collect();
        let mut bundle = Bundle { limit: array.request.duration, slice, variables, members: vec![] };
        let mut room =
            Task::LARGEST.saturating_sub(codec::encode(&(&task, &task.extras, &bundle)).len() + 64);
        for &position in positions {
            let (line, number) = (line_of(position), (spec.series.first + position).to_string());
            let index = spec.series.indices.as_ref()?.get(position)?;
            let id = array.task_id(position)?;
            let attempt = self.stored(&base.cx, id).map_or(1, |earlier| earlier.next_attempt());
            let own = [id.to_string(), number.clone(), number, index.to_string(), attempt.to_string()];
            let command = line.as_ref().map(|line| with_line(&array.task.command, line));
            let member = Member { values: own.into_iter().chain(line).collect(), command };
            let Some(left) = room.checked_sub(codec::encode(&member).len()) else { break };
            room = left;
            bundle.members.push(member);
        }
        task.extras.push(Extra::Bundle(bundle));
        Some(task)
    }

    pub(super) fn make_bundle(
        &mut self,
        base: &mut Base,
        array: JobId,
        plan: BundlePlan,
        mut positions: Vec<u32>,
    ) {
        let task = self.bundled_task(base, self.job(array), &positions, plan.slice).unwrap_or_default();
        let Some(own) = self.edit_array(&base.cx, array) else { return };
        own.give_back(&positions.split_off(task.bundle().map_or(0, |bundle| bundle.members.len())));
        let Some(first) = positions.first() else {
            // The command alone is nearly as large as a task may be.
            own.is_unbundled = true;
            return;
        };
        own.bundles += 1;
        let unique = JobId(Hash::of(&codec::encode(&(array, own.bundles))).0);
        let id = bundle_id(unique, own.spec.series.first + first);
        let bundled = Bundled { array, positions, cancelled: vec![], is_closed: false };
        let job = Job {
            order: self.job(array).order,
            wait_until: wait_ends(&base.cx, &plan.request),
            grouping: Grouping::Bundle(bundled.into()),
            is_held: false,
            unmet: vec![],
            lacks_results: false,
            ..self.new_job(&base.cx, id, plan.request, task)
        };
        self.count_in(&job);
        self.store(job);
        self.wait_again(base, id, Time(0));
    }

    /// The live bundle that holds the task at this position.
    pub(super) fn bundle_with(&self, array: JobId, position: u32) -> Option<JobId> {
        let holds = |bundle: &Bundled| bundle.positions.binary_search(&position).is_ok();
        self.arrays.children_of(array).find(|id| self.job(*id).bundle().is_some_and(holds))
    }

    fn edit_bundle(&mut self, id: JobId) -> &mut Bundled {
        let Grouping::Bundle(bundle) = &mut self.all.edit(id).grouping else {
            unreachable!("it is a bundle")
        };
        bundle
    }

    /// Sets the time at which home looks into a running bundle, since one long member would hold up all the others.
    pub(super) fn watch_bundle(&self, base: &mut Base, id: JobId) {
        if let Some(bundle) = self.job(id).task.bundle() {
            base.cx.timers.set(Timer::Job(id), base.cx.now + bundle.slice + Span::seconds(1));
        }
    }

    pub(super) fn peek_into(&self, base: &mut Base, id: JobId) {
        let Some(job) = self.get(id).filter(|job| job.is_running()) else { return };
        if let (Some(Bundled { is_closed: false, .. }), Some(bundle), Some(attempt)) =
            (job.bundle(), job.task.bundle(), &job.attempt)
        {
            base.cx.emit(Output::Peek {
                contract: attempt.contract,
                from: attempt.provider,
                members: bundle.members.len(),
            });
            base.cx.timers.set(Timer::Job(id), base.cx.now + PEEK_EVERY);
        }
    }

    /// The host will start only the first `kept` members of a running bundle, so the others may run elsewhere.
    pub(crate) fn on_handed_back(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        contract: ContractId,
        kept: usize,
    ) {
        let job = base.contracts.get(contract).and_then(|entry| self.get(entry.contract.proposal.job));
        let is_open = |job: &&Job| {
            job.is_running()
                && job.attempt_under(contract).is_some()
                && job.bundle().is_some_and(|bundle| !bundle.is_closed)
        };
        let Some(id) = job.filter(is_open).map(|job| job.id) else { return };
        let bundle = self.edit_bundle(id);
        let kept =
            (kept - usize::from(kept > 0 && is_planted(Bug::MemberTakenBack))).min(bundle.positions.len());
        bundle.is_closed = true;
        let rest = bundle.positions.split_off(kept);
        self.return_members(base, id, rest);
        self.cancel_if_unwanted(base, consumer, id);
    }

    /// Asks the host to start no further member of a bundle that has been sent to run.
    pub(super) fn cut_short(&self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        if let Some(attempt) = self.job(id).current_attempt()
            && base.contracts.get(attempt.contract).is_some_and(|entry| entry.wish == Wish::Run)
        {
            consumer.wish(base, attempt.contract, Wish::Withdraw);
            base.cx.timers.no_later_than(Timer::Job(id), base.cx.now + Span::seconds(1));
        }
    }

    /// Cancels a task whose bundle has been sent to run. The members that the host hands back run in another bundle.
    pub(crate) fn cancel_member(&mut self, base: &mut Base, consumer: &mut Consumer, task: JobId) {
        let found = self
            .array_with(&base.cx, task)
            .and_then(|(array, position)| Some((self.bundle_with(array.id, position)?, position)));
        let Some((id, position)) = found else { return };
        let cancelled = &mut self.edit_bundle(id).cancelled;
        cancelled.extend((!cancelled.contains(&position)).then_some(position));
        self.cut_short(base, consumer, id);
        self.cancel_if_unwanted(base, consumer, id);
    }

    /// Once a bundle is closed, only its last member can still be running.
    fn cancel_if_unwanted(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        let is_unwanted = |bundle: &Bundled| {
            bundle.is_closed && bundle.positions.last().is_some_and(|last| bundle.cancelled.contains(last))
        };
        if self.job(id).bundle().is_some_and(is_unwanted) {
            self.cancel(base, consumer, id);
        }
    }

    /// Gives members that have not run back to their array. One that its user has cancelled ends instead.
    fn return_members(&mut self, base: &mut Base, id: JobId, positions: Vec<u32>) {
        let Some(Bundled { array, cancelled, .. }) = self.job(id).bundle().cloned() else { return };
        let forgets = is_planted(Bug::MembersForgotten);
        let (unwanted, wanted): (Vec<_>, Vec<_>) =
            positions.into_iter().partition(|position| cancelled.contains(position) || forgets);
        let state = if forgets { JobState::Done(base.cx.now) } else { JobState::Cancelled(base.cx.now) };
        self.end_members(base, id, unwanted.into_iter().map(|position| (position, None)), |task, _| {
            task.state = state
        });
        if let Some(array) = self.edit_array(&base.cx, array) {
            array.give_back(&wanted);
        }
        self.fill_soon(array);
    }

    /// Writes the records of members that are over. `end` gives each its state.
    fn end_members(
        &mut self,
        base: &mut Base,
        id: JobId,
        members: impl Iterator<Item = (u32, Option<Ended>)>,
        end: impl Fn(&mut Job, Option<Ended>),
    ) {
        let bundle = self.job(id).clone();
        let Some(array) = bundle.of_array().and_then(|array| self.stored(&base.cx, array)) else { return };
        let mut tasks = Vec::new();
        let mut line_of = self.lines_of(&base.cx, &array);
        let mut replaced = Vec::new();
        for (position, result) in members {
            let before = self.made_task(&base.cx, &array, position);
            // A late receipt replaces only the verdict of lost that this bundle has left.
            let is_open = match (&before, &bundle.attempt) {
                (Some(task), Some(own)) => {
                    matches!(task.state, JobState::Lost(_)) && task.attempt_under(own.contract).is_some()
                }
                (task, _) => task.is_none() && bundle.is_live(),
            };
            let Some(mut task) = array.task_at(position, line_of(position).as_deref()).filter(|_| is_open)
            else {
                continue;
            };
            task.cancelled =
                bundle.cancelled || bundle.bundle().is_some_and(|own| own.cancelled.contains(&position));
            task.is_held = false;
            end(&mut task, result);
            // A task counts its own attempts, and not those of its bundle.
            let stored = self.stored(&base.cx, task.id);
            let earlier = stored.as_ref().and_then(|stored| stored.attempt.as_ref());
            if let Some(attempt) = &mut task.attempt {
                attempt.number = earlier
                    .map_or(1, |earlier| earlier.number + u32::from(earlier.contract != attempt.contract));
            }
            if let Grouping::Task(place) = &mut task.grouping {
                place.is_bundled = task.attempt.is_some();
            }
            // A member that has not run in this round keeps its earlier attempt, as a cancelled job does after a retry.
            if let (None, Some(stored), Grouping::Task(place)) = (&task.attempt, &stored, &mut task.grouping)
            {
                place.is_bundled = stored.place().is_some_and(|place| place.is_bundled);
                task.attempt = stored.attempt.clone();
            }
            let contract_of = |job: &Job| job.attempt.as_ref().map(|attempt| attempt.contract);
            replaced.extend(stored.filter(|stored| contract_of(stored) != contract_of(&task)));
            tasks.push((before, task));
        }
        drop(line_of);
        replaced.iter().for_each(|task| drop_results(&mut base.cx, task));
        for (before, task) in tasks {
            self.count_task(&base.cx, before.as_ref(), &task);
            self.wake_dependents(&mut base.cx, task.id);
            self.store(task);
        }
    }

    /// Whether members that were cut short may run again. Each time that they do counts against bundling.
    fn may_rerun_members(&mut self, base: &Base, id: JobId) -> bool {
        let bundle = self.job(id);
        let is_wanted = bundle.is_live() && !bundle.cancelled && !bundle.is_doubted;
        let Some(array) =
            bundle.of_array().filter(|array| is_wanted && self.get(*array).is_some_and(Job::may_rerun))
        else {
            return false;
        };
        let job = self.all.edit(array);
        job.setbacks += 1;
        if job.setbacks >= MOST_SETBACKS
            && let Some(array) = self.edit_array(&base.cx, array)
        {
            array.is_unbundled = true;
        }
        true
    }

    /// Gives each member of a bundle its own ending. `files` has those endings, unless the bundle's journal is missing.
    pub(super) fn conclude_bundle(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        id: JobId,
        outcome: &Outcome,
        files: Result<Arrival, String>,
    ) {
        let (job, Some(Bundled { positions, .. })) = (self.job(id), self.job(id).bundle().cloned()) else {
            return;
        };
        let (attempt, is_live) = (job.attempt.clone(), job.is_live());
        let ending = if outcome.ending == Ending::NotStarted { Ending::NotStarted } else { Ending::Lost };
        let unknown = Outcome::bare(ending, outcome.ended, files.as_ref().err().unwrap_or(&outcome.note));
        let has_journal = files.as_ref().is_ok_and(|files| !files.members.is_empty());
        let results = files
            .unwrap_or_default()
            .members
            .into_iter()
            .chain(std::iter::repeat((unknown, Ok(Arrival::default()))));
        let members: Vec<_> = positions.into_iter().zip(results).collect();
        let is_cut_short = |own: &Outcome| {
            matches!(own.ending, Ending::Lost | Ending::Preempted)
                || own.ending == Ending::Cancelled && outcome.ending == Ending::Preempted
        };
        let reruns =
            members.iter().any(|(_, (own, _))| is_cut_short(own)) && self.may_rerun_members(base, id);
        let (back, over): (Vec<_>, Vec<_>) = members.into_iter().partition(|(_, (own, _))| {
            is_live && own.ending == Ending::NotStarted || reruns && is_cut_short(own)
        });
        // Without the journal nobody knows how many have run, so no number is kept.
        if let Some(attempt) = attempt.as_ref().filter(|_| has_journal || over.is_empty()) {
            let ran = over.iter().filter(|(_, (own, _))| own.started.is_some()).count();
            base.cx.write(Record::TasksRun(attempt.contract, ran as u32));
        }
        // A host that keeps starting nothing would be sent the same members for ever.
        if over.is_empty()
            && outcome.ending == Ending::Exited(0)
            && let Some(array) = self.job(id).of_array()
        {
            self.edit_array(&base.cx, array).into_iter().for_each(|array| array.is_unbundled = true);
        }
        self.end_members(
            base,
            id,
            over.into_iter().map(|(position, result)| (position, Some(result))),
            |task, result| {
                let Some((mut own, files)) = result else { return };
                if own.ending == Ending::Cancelled && outcome.ending == Ending::Preempted {
                    own.ending = Ending::Preempted;
                }
                let (state, cause) = final_state(task, &own, files.is_ok(), false);
                let arrival = files.unwrap_or_else(|note| Arrival { note, ..Arrival::default() });
                let is_lost = own.ending == Ending::Lost;
                let doubt = if is_lost { "it may have run".into() } else { String::new() };
                let notes = [cause, own.note.clone(), arrival.note, doubt]
                    .into_iter()
                    .filter(|note| !note.is_empty());
                task.state = if is_lost { JobState::Lost(own.ended) } else { state };
                (task.note, task.last_words) = (notes.collect::<Vec<_>>().join("; "), arrival.last_words);
                task.attempt = attempt.clone().map(|attempt| Attempt {
                    started: own.started,
                    outcome: Some(own),
                    ..attempt
                });
            },
        );
        for (position, _) in back.iter().filter(|(_, (own, _))| own.files().next().is_some()) {
            let dropped = |attempt: &Attempt| Output::DropResults {
                contract: attempt.contract,
                position: Some(*position),
            };
            attempt.iter().for_each(|attempt| base.cx.emit(dropped(attempt)));
        }
        self.return_members(base, id, back.into_iter().map(|(position, _)| position).collect());
        self.finish(base, consumer, id, JobState::Done(outcome.ended), String::new());
    }

    /// Deals with the members of a bundle that ends without a receipt. Unless the bundle is lost, it has never started.
    pub(super) fn dissolve(&mut self, base: &mut Base, id: JobId, state: JobState, note: &str) {
        let (job, Some(Bundled { array, positions, .. })) = (self.job(id), self.job(id).bundle().cloned())
        else {
            return;
        };
        let attempt = job.attempt.clone().map(|attempt| Attempt { started: None, ..attempt });
        if matches!(state, JobState::Lost(_)) && !self.may_rerun_members(base, id) {
            let lose = |task: &mut Job, _| {
                (task.state, task.note, task.attempt) = (state, note.into(), attempt.clone())
            };
            return self.end_members(base, id, positions.into_iter().map(|position| (position, None)), lose);
        }
        if let (JobState::Failed(_), Some(array)) = (state, self.edit_array(&base.cx, array)) {
            array.is_unbundled = true;
        }
        self.return_members(base, id, positions);
    }
}
