//! Home jobs: from submission to a permit, and from a receipt to their end.

use std::sync::Arc;

use intertie_protocol::{
    Blob, Ending, Extra, Hash, JobId, Outcome, Outlook, Proposal, Refusal, SiteId, Span, Task, Time, Wish,
    codec,
};

use super::batch::is_left_to_queue;
use super::recovery::RESTORED;
use super::timers::back_off;
use super::{Arrival, Job, JobState, Request, Role, Site};

/// So many lost or unstarted attempts end a job, since the cause is then likely its own.
pub(super) const MOST_SETBACKS: u32 = 20;

/// The pause before a job goes back to a batch system that has kept it waiting doubles so often.
const MOST_DOUBLINGS: u32 = 5;

/// The rule that refuses a script which the site would take once Slurm has it.
pub const NOT_IN_SLURM: &str = "job.not-in-slurm";

#[derive(Clone, Debug)]
pub struct Submission {
    /// The same user and key name the same job, so that a retry is safe.
    pub key: String,
    pub request: Request,
    pub task: Task,
}

/// Why a submission made no job.
#[derive(Clone, Debug)]
pub enum Rejection {
    Invalid(String),
    /// The key belongs to this other job.
    KeyReused(JobId),
    Refused(Vec<(SiteId, Refusal)>),
}

impl Site {
    pub fn submit(&mut self, now: Time, submission: Submission) -> Result<JobId, Rejection> {
        self.set_time(now);
        let Submission { key, request, task } = submission;
        let request = Request { features: Extra::features(&task.extras), ..request };
        let plain = JobId(Hash::of(&codec::encode(&(self.me, &request.user, key))).0);
        let id = request.number.map_or(plain, |number| numbered(plain, number));
        if let Some(job) = self.job(id).or_else(|| (id != plain).then(|| self.job(plain))?) {
            let same = essence(&job.request) == essence(&request)
                && *job.task == Task { salt: job.task.salt, ..task };
            return if same || job.is_doubted { Ok(job.id) } else { Err(Rejection::KeyReused(job.id)) };
        }
        if request.reserve().is_none() {
            task.check().map_err(|invalid| Rejection::Invalid(invalid.to_string()))?;
        }
        check_request(&request)?;
        let has_room = self.check_disk().and_then(|()| self.check_user(&request.user));
        has_room.map_err(|refusal| Rejection::Refused(vec![(self.me, refusal)]))?;
        if self.queue.waiting.len() + self.queue.deferred.len() + self.bookings.waiting.len()
            >= self.policy.most_waiting
        {
            let reason =
                format!("{} jobs are waiting, the most that the site allows", self.policy.most_waiting);
            return Err(Rejection::Refused(vec![(self.me, Refusal::later("jobs.waiting", reason, None))]));
        }
        // Tied to the clock, so that it keeps rising after a restart that finds no live job.
        self.queue.last_order = (self.queue.last_order + 1).max(self.now.0 << 12);
        let job = self.new_job(id, request, task);
        // A command asks first without Slurm's id, so that Slurm never sees a job that is repeated or refused.
        let is_question = job.request.binding() == super::Binding::Slurm && job.request.slurm_id().is_none();
        let not_yet = Refusal::later(
            NOT_IN_SLURM,
            "Slurm must have the script, on hold, before the site takes it",
            None,
        );
        let in_slurm = if is_question { Err(Rejection::Refused(vec![(self.me, not_yet)])) } else { Ok(()) };
        if job.whole().is_some() {
            self.check_ever(&job).map_err(Rejection::Refused)?;
            in_slurm?;
            self.enter_script(&job);
            self.tallies.enter_job(&job);
            self.jobs.insert(id, job);
            self.line_up_whole(id);
            return Ok(id);
        }
        let prospects = self.prospects(&job.request);
        if prospects.is_hopeless() {
            return Err(Rejection::Refused(prospects.refusals));
        }
        in_slurm?;
        self.enter_script(&job);
        self.tallies.enter_job(&job);
        self.jobs.insert(id, job);
        self.enqueue(id, prospects, Time(0));
        Ok(id)
    }

    pub(super) fn new_job(&self, id: JobId, request: Request, task: Task) -> Job {
        Job {
            id,
            order: self.queue.last_order,
            submitted: self.now,
            role: request.joint.as_ref().map_or(Role::Single, |_| Role::Whole(Default::default())),
            wait_until: self.now.max(request.begin.unwrap_or_default()) + self.policy.longest_wait,
            is_held: request.hold,
            batch_id: request.slurm_id().filter(|id| id.index.is_none()).map(|id| id.job),
            is_left_in_slurm: false,
            request,
            task: Arc::new(task),
            state: JobState::Waiting,
            last_words: String::new(),
            cancelled: false,
            attempt: None,
            setbacks: 0,
            is_doubted: false,
            note: String::new(),
        }
    }

    /// Does nothing to a job that is over. A part stands for its whole.
    pub fn cancel(&mut self, now: Time, id: JobId) {
        self.set_time(now);
        match self.jobs.get(&id) {
            Some(&Job { role: Role::Part(whole), .. }) => self.cancel(now, whole),
            Some(Job { role: Role::Whole(_), state: JobState::Placed, .. }) => {
                self.jobs.edit(id).cancelled = true;
                self.cancel_parts(id);
            }
            _ => self.cancel_single(id),
        }
    }

    pub(super) fn cancel_single(&mut self, id: JobId) {
        if !self.jobs.get(&id).is_some_and(Job::is_live) {
            return;
        }
        let job = self.jobs.edit(id);
        job.cancelled = true;
        match (job.state, &job.attempt) {
            (JobState::Placed, Some(attempt)) => {
                let contract = attempt.contract;
                self.wish(contract, Wish::Cancel);
                self.give_up_if_stalled(contract);
            }
            _ => self.end_job(id, JobState::Cancelled(self.now), String::new()),
        }
    }

    pub(super) fn restore_job(&mut self, job: Job) {
        let (id, state) = (job.id, job.state);
        self.queue.last_order = self.queue.last_order.max(job.order);
        if !job.is_live() {
            self.jobs.restore(id, job.clone());
            return self.emit(super::Output::Discard(job.into()));
        }
        let contract = job
            .attempt
            .as_ref()
            .and_then(|attempt| self.ledger.get(attempt.contract))
            .map(|live| &live.entry.contract);
        let open =
            contract.filter(|contract| contract.receipt.is_none()).map(|contract| contract.proposal.clone());
        let is_whole = job.whole().is_some();
        self.enter_script(&job);
        self.tallies.enter_job(&job);
        self.jobs.restore(id, job);
        if is_whole {
            if state == JobState::Waiting { self.line_up_whole(id) } else { self.stir(id) }
        } else if state == JobState::Waiting {
            self.wait_again(id, Time(0));
        } else if let Some(proposal) = open {
            self.hold(id, proposal.id(), self.held_under(&proposal));
        }
    }

    pub(super) fn end_job(&mut self, id: JobId, state: JobState, note: String) {
        self.dequeue(id);
        self.verdicts.forget_job(id);
        let job = self.jobs.edit(id);
        self.tallies.leave_job(job);
        (job.state, job.note) = (state, note);
        self.discard_script(id);
        match self.jobs[&id].role {
            Role::Single => {}
            Role::Part(_) => self.on_part_changed(id),
            Role::Whole(_) => {
                self.leave_off(id);
                self.wake_lane(id);
                self.timers.set(super::Timer::Whole(id), Time::NEVER);
            }
        }
    }

    /// Applies a contract's outcome to its job, unless a newer attempt has been made. A receipt that comes after
    /// the job was taken for lost replaces that.
    pub(super) fn conclude(
        &mut self,
        id: JobId,
        contract: Hash,
        outcome: &Outcome,
        files: Result<Arrival, String>,
    ) {
        let Some(job) = self.job(id).filter(|job| job.attempt_under(contract).is_some()) else { return };
        let state = job.state;
        let unfinished = matches!(outcome.ending, Ending::NotStarted | Ending::Lost | Ending::Preempted);
        if !(matches!(state, JobState::Placed | JobState::Lost(_))
            || state == JobState::Waiting && !unfinished)
        {
            return;
        }
        // Users may cancel their jobs in the batch system itself. Then this site has not asked for the end.
        let is_users_cancel = self.ledger.get(contract).is_some_and(|live| {
            let proposal = &live.entry.contract.proposal;
            let is_in_own_queue = proposal.provider == self.me && self.has_queue(&proposal.pool);
            let is_portable_there =
                is_in_own_queue && proposal.appointment.is_none() && live.overdue_since.is_none();
            live.entry.wish == Wish::Run
                && (job.request.binding() == super::Binding::Slurm || is_portable_there)
        });
        self.jobs.insert(id, job);
        let job = self.jobs.edit(id);
        if let Some(attempt) = &mut job.attempt {
            attempt.started = outcome.started.or(attempt.started);
            attempt.outcome = Some(outcome.clone());
        }
        let (cancelled, ended) = (job.cancelled, outcome.ended);
        let (state, cause) = match outcome.ending {
            Ending::NotStarted if cancelled => (JobState::Cancelled(ended), String::new()),
            Ending::NotStarted if job.role != Role::Single => (JobState::Failed(ended), if outcome.note.is_empty() { "it never started".into() } else { String::new() }),
Ending::NotStarted if job.is_doubted => (JobState::Lost(ended), format!("{RESTORED}; it may have run")),
            Ending::NotStarted if state == JobState::Placed => {
                return self.on_not_started(id, contract, outcome);
            }
            Ending::NotStarted => (JobState::Failed(ended), "it never started".into()),
            Ending::Lost if state == JobState::Placed => {
                let cause = if outcome.note.is_empty() { String::new() } else { format!(": {}", outcome.note) };
                return self.lose(id, &format!("its site lost track of it{cause}"));
            }
            Ending::Lost => (state, "its site lost track of it".into()),
            _ if cancelled && files.is_err() => (JobState::Cancelled(ended), String::new()),
            Ending::Elapsed | Ending::Amended => (JobState::Done(ended), String::new()),
Ending::Exited(0) if files.is_ok() => (JobState::Done(ended), String::new()),
            Ending::Exited(_) => (JobState::Failed(ended), String::new()),
            Ending::Signalled(signal) => (JobState::Failed(ended), format!("signal {signal} ended it")),
            Ending::TimedOut => {
                (JobState::Failed(ended), format!("it reached its time limit of {}", job.request.duration))
            }
            Ending::OutOfMemory => {
                (JobState::Failed(ended), "it exceeded its memory; ask for more with --memory".into())
            }
            // The host's note says which of its limits on files that was.
            Ending::OutputLimit if !outcome.note.is_empty() => (JobState::Failed(ended), String::new()),
            Ending::OutputLimit => (JobState::Failed(ended), "it exceeded its output limit".into()),
            Ending::Preempted if job.may_rerun() && !cancelled && state == JobState::Placed => {
                return self.try_again(id, false, "");
            }
            // The host's note says why its batch system has ended the job.
            Ending::Preempted if !outcome.note.is_empty() => {
                (JobState::Failed(ended), "it was preempted, and --rerun would start it again".into())
            }
            Ending::Preempted => (
                JobState::Failed(ended),
                "it was preempted, as borrowed quota was reclaimed or its host left the agreement; --rerun would start it again".into(),
            ),
            Ending::Cancelled if cancelled || is_users_cancel => (JobState::Cancelled(ended), String::new()),
            Ending::Cancelled => (JobState::Failed(ended), "its site ended it".into()),
        };
        let arrival = files.unwrap_or_else(|note| Arrival { note, ..Arrival::default() });
        job.last_words = arrival.last_words;
        let notes = [cause, outcome.note.clone(), arrival.note];
        let note = notes.into_iter().filter(|note| !note.is_empty()).collect::<Vec<_>>().join("; ");
        self.end_job(id, state, note);
    }

    /// For a placed job that is surely not running any more, and of whose end nothing is known.
    pub(super) fn lose(&mut self, id: JobId, cause: &str) {
        self.let_go(id);
        let job = &self.jobs[&id];
        if job.may_rerun() && !job.cancelled && job.setbacks < MOST_SETBACKS {
            return self.try_again(id, true, cause);
        }
        self.end_job(id, JobState::Lost(self.now), format!("{cause}; it may have run"));
    }

    fn on_not_started(&mut self, id: JobId, contract: Hash, outcome: &Outcome) {
        let live = self.ledger.annotate(contract);
        let (proposal, bound_for) = (live.entry.contract.proposal.clone(), live.bound_for);
        let is_unasked = live.entry.wish == Wish::Run;
        let is_overtaken_at_home = proposal.provider == self.me
            && self.has_queue(&proposal.pool)
            && !is_left_to_queue(&proposal)
            && self.now >= proposal.start_by;
        let overtaken = || Refusal::later(Refusal::BATCH_SYSTEM_WAITS, &outcome.note, None);
        let refusal = outcome.refusal().or_else(|| is_overtaken_at_home.then(overtaken));
        if let Some(refusal) = refusal.filter(|refusal| is_unasked || refusal.outlook == Outlook::Never) {
            self.on_batch_refusal(&proposal, refusal);
        } else if is_left_to_queue(&proposal) && !(is_unasked && self.now < proposal.start_by) {
            // It has only been waiting, so its deadline stands.
            self.jobs.edit(id).state = JobState::Waiting;
            self.wait_again(id, self.now);
        } else {
            self.try_again(id, is_unasked, &outcome.note);
        }
        self.queue.waiting.get_mut(&id).into_iter().for_each(|waiting| waiting.bound_for = bound_for);
    }

    /// What a batch system decides is no setback, and the job's deadline stands.
    fn on_batch_refusal(&mut self, proposal: &Proposal, refusal: Refusal) {
        let (id, pause) = (proposal.job, back_off(proposal.attempt.min(MOST_DOUBLINGS)));
        let job = self.jobs.edit(id);
        (job.state, job.note) = (JobState::Waiting, refusal.reason.clone());
        if refusal.outlook == Outlook::Never {
            self.stay_away(proposal, refusal);
            self.wait_again(id, self.now);
        } else if proposal.provider == self.me {
            self.wait_again(id, self.now + pause);
            self.leave_to_queue(id, self.now + pause);
        } else {
            self.wait_again(id, self.now);
            self.avoid(id, (proposal.provider, proposal.host()), refusal, pause);
        }
    }

    /// Keeps a job whose quota was reclaimed from borrowing it again before its owner has taken it.
    fn give_way(&mut self, id: JobId) {
        let pause = back_off(self.jobs[&id].next_attempt());
        self.wait_again(id, self.now + pause);
        let refusal = Refusal::later("quota.reclaimed", "it gives way to the group whose quota it had", None);
        for route in self.queue.waiting.get(&id).map(|waiting| waiting.routes.clone()).unwrap_or_default() {
            self.avoid(id, route.lead(), refusal.clone(), pause);
        }
    }

    fn try_again(&mut self, id: JobId, setback: bool, cause: &str) {
        let job = self.jobs.edit(id);
        job.setbacks += u32::from(setback);
        if setback {
            job.note = cause.into();
        }
        if job.setbacks > MOST_SETBACKS {
            let note = format!("it did not start in {MOST_SETBACKS} attempts; the last: {cause}");
            return self.end_job(id, JobState::Failed(self.now), note);
        }
        job.state = JobState::Waiting;
        job.wait_until = self.now.max(job.request.begin.unwrap_or_default()) + self.policy.longest_wait;
        let last = job.attempt.as_ref().map(|attempt| (attempt.provider, attempt.site)).filter(|_| setback);
        let pause = back_off(job.setbacks);
        let entry = self.jobs[&id].attempt.as_ref().and_then(|attempt| self.ledger.get(attempt.contract));
        if entry.is_some_and(|live| live.entry.wish == Wish::Reclaim) {
            return self.give_way(id);
        }
        self.wait_again(id, if last == Some((self.me, self.me)) { self.now + pause } else { self.now });
        if let Some(lead) = last {
            self.avoid(id, lead, Refusal::later("site.attempt", cause, None), pause);
        }
    }
}

/// The id with its first nine digits replaced by those of the number, so that the number names the job too. A letter
/// follows them, so that Slurm refuses the id. It would take a dependency on a number that it does not know as met.
fn numbered(id: JobId, number: u32) -> JobId {
    let letter = char::from(b'a' + id.0[4] % 6);
    format!("{number:09}{letter}{}", &id.to_string()[10..]).parse().unwrap_or(id)
}

/// A request without what differs when the same command is repeated later.
fn essence(request: &Request) -> Request {
    let mut request = Request { begin: request.begin.map(|_| Time(0)), ..request.clone() };
    let script = request.personal.take().and_then(|personal| personal.script);
    request.inputs = script.map(|hash| Blob { hash, size: 0 }).or(request.inputs);
    request
}

pub(super) fn check_request(request: &Request) -> Result<(), Rejection> {
    let Request { demand, traits, deliveries, .. } = request;
    let rules = [
        (demand.cpus > 0 && demand.nodes > 0, "a job needs at least one CPU and one node"),
        (request.disk != Some(0), "a job needs some disk; name none to get the site's default"),
        (demand.memory != Some(0), "a job needs some memory; name none to get its CPUs' share"),
        (
            codec::encode(&(&traits.attributes, &traits.speeds, deliveries)).len() <= 64 << 10,
            "a job's constraint and deliveries may have 64K",
        ),
        // The store cannot read a record of more than 1M.
        (
            request.personal.as_ref().is_none_or(|one| codec::encode(&one.batch_options).len() <= 64 << 10),
            "a job's options for the batch system may have 64K",
        ),
        (request.duration >= Span::seconds(1), "a job's time must be at least 1s"),
        (request.duration <= Span::LONGEST, "a job's time may be 3650d"),
        (request.joint.as_ref().is_none_or(|joint| joint.parts.len() <= 64), "a split has at most 64 parts"),
        (
            request.number.is_none_or(|number| (100_000_000..1_000_000_000).contains(&number)),
            "a job's number has nine digits",
        ),
        (request.user.len() <= 255, "a user's name may have 255 bytes"),
        (request.name.as_ref().is_none_or(|name| name.len() <= 255), "a job's name may have 255 bytes"),
    ];
    rules
        .into_iter()
        .find(|(holds, _)| !holds)
        .map_or(Ok(()), |(_, cause)| Err(Rejection::Invalid(cause.into())))
}
