//! The site's own jobs, from their submission to a permit and from a receipt to their end.

mod arrays;
mod at_home;
mod batch;
mod bundles;
mod conclusion;
mod deferral;
mod dependencies;
mod evicted;
mod explain;
mod holdings;
mod offers;
mod placement;
mod queue;
mod quotas;
mod refusals;
mod retry;
mod savings;
mod scripts;
mod submission;
mod taking_back;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::Demand;
use intertie_protocol::{Fellow, Hash, JobId, Permit, Proposal, Signed, SiteId, Task, Time, Wish};

use self::arrays::Arrays;
use self::batch::InBatchSystem;
use self::dependencies::Dependents;
pub use self::explain::Verdict;
use self::queue::WaitingJobs;
use self::quotas::QuotaReviews;
use self::refusals::Refused;
pub use self::refusals::{JUST_SUBMITTED, STAYS_AWAY};
pub use self::submission::{ArraySubmission, Rejection, Submission, id_for_key};
pub(crate) use self::submission::{Submitted, check_request};
pub(crate) use self::waiting::found_no_place;
use crate::base::Base;
use crate::consumer::{Consumer, Owner};
use crate::context::Context;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::interface::Output;
use crate::records::{Attempt, Binding, Grouping, Job, JobState, Lines, Record, Request, Role};
use crate::table::Table;
use crate::timers::Timer;

/// The most attempts of one job that may be lost or not started. Beyond that the job ends, since the cause likely lies with
/// the job itself.
pub(crate) const MOST_SETBACKS: u32 = 20;

#[derive(Default)]
pub(crate) struct Jobs {
    all: Table<JobId, Job>,
    /// The order of the last job that was submitted.
    last_order: u64,
    /// How many jobs and reservations each user has that are not over.
    by_user: BTreeMap<String, usize>,
    queue: WaitingJobs,
    /// The waiting jobs that are held, or whose begin time has not come. They are not in the queue.
    deferred: BTreeSet<JobId>,
    blocked: QuotaReviews,
    batch: InBatchSystem,
    /// For each waiting job, the pools whose batch systems have refused it for good.
    refused: BTreeMap<JobId, Vec<Refused>>,
    /// The last contract for a later start that each host was asked for.
    ahead: BTreeMap<SiteId, ContractId>,
    /// For each live job that has been taken out of a queue for a partner's room, how often a partner has then refused it.
    vain_moves: BTreeMap<JobId, u32>,
    holdings: holdings::Holdings,
    savings: savings::Savings,
    arrays: Arrays,
    /// The lines of the arrays that have been submitted in the present batch.
    lines: Table<Hash, Lines>,
    dependents: Dependents,
}

impl Jobs {
    /// Returns a job that is in memory. A job that is over stays in memory until the end of its batch.
    pub(crate) fn get(&self, id: JobId) -> Option<&Job> {
        self.all.get(&id)
    }

    /// Returns a job that is known to be in memory.
    pub(crate) fn job(&self, id: JobId) -> &Job {
        &self.all[&id]
    }

    /// Returns any job, and reads it from the store if it has left memory.
    pub(crate) fn look_up(&self, cx: &Context, id: JobId) -> Option<Job> {
        match self.array_with(cx, id) {
            Some((array, position)) => self.task(cx, &array, position),
            None => self.stored(cx, id),
        }
    }

    /// Returns a job's own record. A task has none until it is made, and keeps an outdated one when its array is retried.
    fn stored(&self, cx: &Context, id: JobId) -> Option<Job> {
        self.get(id).cloned().or_else(|| cx.store.job(id))
    }

    /// The live jobs, and the jobs that are over but whose scripts are still in Slurm's queue.
    pub(crate) fn in_care(&self) -> impl Iterator<Item = &Job> {
        self.all.values().filter(|job| job.needs_care())
    }

    /// Returns the job so that it can be changed. It is written with the present batch.
    pub(crate) fn edit(&mut self, id: JobId) -> &mut Job {
        self.all.edit(id)
    }

    /// Stores a job in place of its earlier record.
    pub(crate) fn store(&mut self, job: Job) {
        self.all.insert(job.id, job);
    }

    /// Stores a sub-job, which gets its permit at once.
    pub(crate) fn add_sub_job(&mut self, job: Job) {
        self.last_order += 1;
        self.store(Job { order: self.last_order, ..job });
    }

    pub(crate) fn flush(&mut self, cx: &mut Context) {
        self.lines.flush(|_| false, |lines| cx.write(Record::Lines(lines.clone())));
        self.all.flush(Job::needs_care, |job| cx.write(Record::Job(job.clone())));
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.in_care().next().is_none()
            && self.by_user.is_empty()
            && self.deferred.is_empty()
            && self.queue.is_empty()
            && self.batch.is_idle()
            && self.arrays.is_idle()
            && self.dependents.is_idle()
            && self.vain_moves.is_empty()
    }

    /// Enters a job that has become live. An array counts as one job against its user's limit.
    fn count_in(&mut self, job: &Job) {
        self.batch.enter_script(job);
        if let Some(array) = job.of_array() {
            self.arrays.adopt(array, job.id);
        } else if job.part_of().is_none() {
            *self.by_user.entry(job.request.user.clone()).or_default() += 1;
            self.dependents.enter(job);
        }
    }

    /// Undoes that for a job that is about to end.
    fn count_out(&mut self, job: &Job) {
        if let Some(array) = job.of_array() {
            self.arrays.let_go(array, job.id);
        } else if job.part_of().is_none() {
            self.dependents.leave(job);
            if let Some((user, count @ 2..)) = self.by_user.remove_entry(&job.request.user) {
                self.by_user.insert(user, count - 1);
            }
        }
    }

    /// Takes up a job from the store at start-up, after all contracts.
    pub(crate) fn restore(&mut self, base: &mut Base, consumer: &mut Consumer, job: Job) {
        let id = job.id;
        self.last_order = self.last_order.max(job.order);
        self.all.restore(id, job.clone());
        if !job.is_live() {
            return base.cx.emit(Output::Discard(job.into()));
        }
        self.count_in(&job);
        self.replace_soon(id);
        self.watch_bundle(base, id);
        match (job.state, job.coallocation(), &job.attempt) {
            // The job's parents may not have been restored yet.
            (JobState::Waiting, ..) if !job.unmet.is_empty() || job.lacks_results || job.is_resuming => {
                self.deferred.insert(id);
                base.cx.wake(Timer::Job(id));
            }
            (JobState::Waiting, Some(_), _) => base.cx.note(Fact::CoallocationWaits(id)),
            (_, Some(_), _) => base.cx.wake(Timer::Coallocation(id)),
            (JobState::Waiting, None, _) => {
                self.wait_again(base, id, Time(0));
                self.restore_pause(base, id);
            }
            (_, None, Some(Attempt { contract, .. })) => {
                consumer.claim(*contract, Owner::Attempt(job.task.clone()));
                if base.contracts.is_unended(*contract) {
                    base.vos.hold_permitted(&mut base.cx, &base.contracts, &job, *contract);
                }
            }
            (_, None, None) => {}
        }
    }

    /// Has the permit for a waiting job signed. The job leaves the queue in the same batch, so it never has two permits.
    pub(crate) fn permit(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        contract: ContractId,
        rank: u32,
        fellows: Vec<Fellow>,
    ) {
        let proposal = base.contracts.proposal(contract).clone();
        assert_eq!(self.job(proposal.job).state, JobState::Waiting, "a job has at most one open permit");
        self.dequeue(base, consumer, proposal.job);
        self.replace_soon(proposal.job);
        let job = self.all.edit(proposal.job);
        consumer.permit(base, contract, job.task.clone(), rank, fellows);
        drop_results(&mut base.cx, job);
        (job.state, job.attempt) = (JobState::Placed, Some(Attempt::under(&proposal)));
        base.vos.hold_permitted(&mut base.cx, &base.contracts, job, contract);
        let now = base.cx.now;
        base.vos.charge(&mut base.cx, &proposal, now);
    }

    /// Takes up a permit that this site had signed as a job's home, and has lost. A job of which the site has no record is
    /// made anew, without its command.
    pub(crate) fn take_permit_back(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        proposal: &Signed<Proposal>,
        permit: &Signed<Permit>,
    ) {
        base.vos.charge(&mut base.cx, proposal, permit.issued);
        if proposal.appointment.is_some() || permit.key_serial() <= base.cx.revoked() {
            return;
        }
        let job = self.look_up(&base.cx, proposal.job).unwrap_or_else(|| {
            let size = proposal.shape.total();
            let demand = Demand::new(size.cpus, proposal.shape.nodes, Some(size.memory), size.gpus);
            let request = Request::simple(proposal.vo, proposal.group.clone(), demand, proposal.duration);
            let request = Request { user: proposal.user.clone(), ..request };
            let job = self.new_job(&base.cx, proposal.job, request, Task::default());
            let (submitted, state) = (permit.issued, JobState::Lost(base.cx.now));
            Job { order: Job::order_at(submitted), submitted, state, is_doubted: true, ..job }
        });
        if !job.is_doubted || job.role != Role::Single || job.next_attempt() > permit.attempt {
            return;
        }
        if let Some(earlier) = &job.attempt {
            consumer.release(earlier.contract);
        }
        if !job.is_live() {
            self.count_in(&job);
        }
        let (id, attempt) = (proposal.id(), Some(Attempt::under(proposal)));
        base.contracts.edit(id).wish = if job.cancelled { Wish::Cancel } else { Wish::Run };
        base.vos.hold(&mut base.cx, &base.contracts, &job, id, proposal.billed());
        consumer.claim(id, Owner::Attempt(job.task.clone()));
        consumer.watch(base, id);
        let (before, job) = (
            self.stored(&base.cx, job.id),
            Job { state: JobState::Placed, attempt, note: String::new(), ..job },
        );
        self.count_task(&base.cx, before.as_ref(), &job);
        self.store(job);
    }

    pub(crate) fn on_started(&mut self, base: &mut Base, contract: ContractId, since: Time) {
        self.leave_batch_queue(&mut base.cx, contract);
        base.routes.release_room(&base.peers, contract);
        let id = base.contracts.proposal(contract).job;
        if self
            .get(id)
            .and_then(|job| job.attempt_under(contract))
            .is_some_and(|attempt| attempt.started.is_none())
        {
            let job = self.all.edit(id);
            job.attempt.iter_mut().for_each(|attempt| attempt.started = Some(since));
            if job.part_of().is_some() {
                base.cx.note(Fact::SubJobStarted(id));
            }
            if let Some(array) = job.of_array().and_then(|array| self.edit_array(&base.cx, array)) {
                array.started.get_or_insert(since);
            }
            self.savings.count(&mut base.cx, id, since);
            self.watch_bundle(base, id);
            self.wake_dependents(&mut base.cx, id);
            self.offer_soon();
        }
    }

    /// Cancels a job that is not a placed co-allocation. It does nothing to a job that is over.
    pub(crate) fn cancel(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId) {
        if !self.get(id).is_some_and(Job::is_live) {
            return;
        }
        let job = self.all.edit(id);
        job.cancelled = true;
        match job.current_attempt().map(|attempt| attempt.contract) {
            Some(contract) => {
                consumer.wish(base, contract, Wish::Cancel);
                self.give_up_if_stalled(base, consumer, contract);
            }
            None => self.end(base, consumer, id, JobState::Cancelled(base.cx.now), String::new()),
        }
    }

    /// Gives up the results of a cancelled job if the disk has no room for them. Otherwise a cancelled job still brings its
    /// files home.
    pub(crate) fn give_up_if_stalled(&self, base: &mut Base, consumer: &mut Consumer, contract: ContractId) {
        if let Some(why) = consumer.why_stalled(contract, base.cx.now)
            && self.get(base.contracts.proposal(contract).job).is_some_and(|job| job.cancelled)
        {
            let cause = format!("its results were given up, since {why}");
            consumer.countersign(base, contract, Err(cause));
        }
    }

    /// Whether a job that has started changes its user's folder even if it leaves no files. A job that has printed nothing
    /// still leaves an empty slurm-ID.out, and a home-bound job may have last words to report.
    pub(crate) fn touches_folder(&self, cx: &Context, id: JobId) -> bool {
        let personal = self.look_up(cx, id).and_then(|job| job.request.personal);
        personal.is_some_and(|one| one.is_delivered || one.binding != Binding::Portable)
    }

    /// Puts a job into a final state.
    pub(crate) fn end(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        id: JobId,
        state: JobState,
        note: String,
    ) {
        match self.job(id).grouping {
            Grouping::Array(_) => {
                self.dequeue(base, consumer, id);
                self.dependents.stop_gathering(id);
                return self.close_array(base, id, state, note);
            }
            Grouping::Bundle(_) => self.dissolve(base, id, state, &note),
            Grouping::Alone | Grouping::Task(_) => {}
        }
        self.finish(base, consumer, id, state, note);
    }

    /// Does that to the job's own record. The tasks of an array or of a bundle must have been dealt with.
    fn finish(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId, state: JobState, note: String) {
        self.dequeue(base, consumer, id);
        self.refused.remove(&id);
        base.cx.timers.set(Timer::Refused(id), Time::NEVER);
        self.vain_moves.remove(&id);
        self.dependents.stop_gathering(id);
        let before = self.job(id).clone();
        if before.is_live() {
            self.count_out(&before);
        }
        let job = Job { state, note, ..before.clone() };
        self.count_task(&base.cx, Some(&before), &job);
        self.store(job);
        self.discard_script(&mut base.cx, id);
        self.wake_dependents(&mut base.cx, id);
        base.cx.note(Fact::JobEnded(id));
    }
}

impl Attempt {
    fn under(proposal: &Signed<Proposal>) -> Self {
        let (number, site, provider) = (proposal.attempt, proposal.host(), proposal.provider);
        Self { number, contract: proposal.id(), site, provider, started: None, outcome: None }
    }
}

/// Has the files of a job's last attempt deleted, as another attempt takes its place.
fn drop_results(cx: &mut Context, job: &Job) {
    if let Some(Attempt { contract, outcome: Some(outcome), .. }) = &job.attempt
        && outcome.files().next().is_some()
    {
        cx.emit(Output::DropResults {
            contract: *contract,
            position: job.place().map(|place| place.position),
        });
    }
}

/// Returns the time at which a job that begins to wait now fails if it is still waiting.
fn wait_ends(cx: &Context, request: &Request) -> Time {
    cx.now.max(request.begin.unwrap_or_default()) + cx.config.longest_wait
}
