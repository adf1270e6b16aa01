//! What the end of a contract means for its job: a final state, or another wait.

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Ending, JobId, Outcome, Outlook, Proposal, Refusal, RuleName, Wish};

use super::{Jobs, MOST_SETBACKS, wait_ends};
use crate::base::Base;
use crate::consumer::Consumer;
use crate::eligibility::is_left_to_queue;
use crate::ids::ContractId;
use crate::interface::{Arrival, Output};
use crate::records::{Attempt, Binding, Entry, Job, JobState, Role};
use crate::restore::RESTORED;
use crate::timers::back_off;

/// The most times that the pause is doubled before a job goes back to a batch system that has kept it waiting.
const MOST_DOUBLINGS: u32 = 5;

/// Returns the final state that an outcome gives a job that is not started again, and the cause to tell its user.
pub(super) fn final_state(
    job: &Job,
    outcome: &Outcome,
    has_files: bool,
    is_users_cancel: bool,
) -> (JobState, String) {
    let (done, failed, cancelled) =
        (JobState::Done(outcome.ended), JobState::Failed(outcome.ended), JobState::Cancelled(outcome.ended));
    // Where the host has written a note, that says the cause better.
    let is_noted = !outcome.note.is_empty();
    let (state, cause) = match outcome.ending {
        Ending::NotStarted if job.cancelled => (cancelled, ""),
        Ending::NotStarted if job.role != Role::Single => {
            (failed, if is_noted { "" } else { "it never started" })
        }
        Ending::NotStarted if job.is_doubted => {
            return (JobState::Lost(outcome.ended), format!("{RESTORED}; it may have run"));
        }
        Ending::NotStarted => (failed, "it never started"),
        Ending::Lost => (job.state, "its site lost track of it"),
        _ if job.cancelled && !has_files => (cancelled, ""),
        Ending::Elapsed | Ending::Amended => (done, ""),
        Ending::Exited(0) if has_files => (done, ""),
        Ending::Exited(_) => (failed, ""),
        Ending::Signalled(signal) => return (failed, format!("signal {signal} ended it")),
        Ending::TimedOut if is_planted(Bug::SilentFailure) => (failed, ""),
        Ending::TimedOut => {
            return (failed, format!("it reached its time limit of {}", job.request.duration));
        }
        Ending::OutOfMemory => (failed, "it exceeded its memory; ask for more with --memory"),
        Ending::OutputLimit => (failed, if is_noted { "" } else { "it exceeded its output limit" }),
        Ending::Preempted if is_noted => (failed, "it was preempted, and --rerun would start it again"),
        Ending::Preempted => (failed, RECLAIMED),
        Ending::Cancelled if job.cancelled || is_users_cancel => (cancelled, ""),
        Ending::Cancelled => (failed, "its site ended it"),
    };
    (state, cause.into())
}

const RECLAIMED: &str = "it was preempted, as borrowed quota was reclaimed or its host left the agreement; \
                         --rerun would start it again";

/// Whether a job that was cancelled without this site's asking was cancelled by its user, in the batch system at home.
fn is_users_cancel(base: &Base, job: &Job, Entry { contract, wish, .. }: &Entry, was_overdue: bool) -> bool {
    let proposal = &contract.proposal;
    let is_in_own_queue = proposal.provider == base.cx.me && base.cx.config.has_queue(&proposal.pool);
    let is_portable_there = is_in_own_queue && proposal.appointment.is_none() && !was_overdue;
    *wish == Wish::Run && (job.request.binding() == Binding::Slurm || is_portable_there)
}

impl Jobs {
    /// Applies a settled contract's outcome to its job, unless a newer attempt has been made. If the job was already taken
    /// for lost, the late receipt replaces that state. `was_overdue` says whether this site has stopped the job because its
    /// time was over.
    pub(crate) fn conclude(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        contract: ContractId,
        files: Result<Arrival, String>,
        was_overdue: bool,
    ) {
        base.routes.release_room(&base.peers, contract);
        self.offer_soon();
        let entry = base.contracts.entry(contract).clone();
        let (id, outcome) =
            (entry.contract.proposal.job, &entry.contract.receipt.as_ref().expect("it is settled").outcome);
        let Some(mut job) = self.stored(&base.cx, id) else { return };
        // A short job may end before its start is reported.
        match outcome.started {
            _ if job.attempt_under(contract).is_none() => {}
            Some(started) => self.savings.count(&mut base.cx, id, started),
            None => self.savings.forget(id),
        }
        let is_unfinished = matches!(outcome.ending, Ending::NotStarted | Ending::Lost | Ending::Preempted);
        let is_placed = job.state == JobState::Placed;
        let is_open = is_placed
            || matches!(job.state, JobState::Lost(_))
            || job.state == JobState::Waiting && !is_unfinished;
        if !is_open || job.attempt_under(contract).is_none() {
            // The job has gone on without this receipt, so nothing will ever name its files.
            let has_gone_on = |last: &Attempt| {
                last.number > entry.contract.proposal.attempt
                    || last.contract == contract && last.outcome.is_none()
            };
            if job.attempt.as_ref().is_some_and(has_gone_on) && outcome.files().next().is_some() {
                base.cx.emit(Output::DropResults { contract, position: None });
            }
            return;
        }
        if let Some(attempt) = &mut job.attempt {
            (attempt.started, attempt.outcome) = (outcome.started.or(attempt.started), Some(outcome.clone()));
        }
        let may_wait_again = is_placed && !job.cancelled && !job.is_doubted && job.role == Role::Single;
        let reruns = is_placed && !job.cancelled && job.may_rerun();
        let (state, cause) =
            final_state(&job, outcome, files.is_ok(), is_users_cancel(base, &job, &entry, was_overdue));
        let is_bundle = job.bundle().is_some();
        self.store(job);
        match outcome.ending {
            // A bundle that home has taken back is made anew, since its array may have changed.
            ending
                if is_bundle
                    && !(ending == Ending::NotStarted && may_wait_again && entry.wish == Wish::Run) =>
            {
                self.conclude_bundle(base, consumer, id, outcome, files)
            }
            Ending::NotStarted if may_wait_again => {
                self.on_not_started(base, consumer, &entry, outcome);
                self.replace_soon(id);
            }
            Ending::Lost if is_placed => {
                let why = if outcome.note.is_empty() { String::new() } else { format!(": {}", outcome.note) };
                self.lose(base, consumer, id, &format!("its site lost track of it{why}"));
            }
            Ending::Preempted if reruns && entry.contract.proposal.yields => {
                self.on_yielded(base, consumer, &entry, files.is_ok())
            }
            Ending::Preempted if reruns => self.try_again(base, consumer, id, None),
            _ => {
                let arrival = files.unwrap_or_else(|note| Arrival { note, ..Arrival::default() });
                self.all.edit(id).last_words = arrival.last_words;
                let notes =
                    [cause, outcome.note.clone(), arrival.note].into_iter().filter(|note| !note.is_empty());
                self.end(base, consumer, id, state, notes.collect::<Vec<_>>().join("; "));
            }
        }
    }

    pub(crate) fn on_receipt_overdue(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        contract: ContractId,
    ) {
        base.routes.release_room(&base.peers, contract);
        let proposal = base.contracts.proposal(contract);
        let (id, cause) =
            (proposal.job, format!("{} sent no receipt in time", base.peers.name_of(proposal.host())));
        self.savings.forget(id);
        if self
            .get(id)
            .is_some_and(|job| job.state == JobState::Placed && job.attempt_under(contract).is_some())
        {
            self.lose(base, consumer, id, &cause);
        }
    }

    /// Gives up on a placed job that is surely not running any more, and of whose end nothing is known.
    fn lose(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId, cause: &str) {
        base.vos.let_go(&mut base.cx, id);
        let job = self.job(id);
        if (job.may_rerun() || is_planted(Bug::SecondPermit))
            && !job.cancelled
            && job.setbacks < MOST_SETBACKS
        {
            return self.try_again(base, consumer, id, Some(cause));
        }
        self.end(base, consumer, id, JobState::Lost(base.cx.now), format!("{cause}; it may have run"));
    }

    fn on_not_started(&mut self, base: &mut Base, consumer: &mut Consumer, entry: &Entry, outcome: &Outcome) {
        let (proposal, is_unasked, now) = (&entry.contract.proposal, entry.wish == Wish::Run, base.cx.now);
        let is_overtaken_at_home = proposal.provider == base.cx.me
            && base.cx.config.has_queue(&proposal.pool)
            && !is_left_to_queue(proposal)
            && now >= proposal.start_by;
        let overtaken = || Refusal::later(RuleName::BatchLater, &outcome.note, None);
        let refusal = outcome.refusal().or_else(|| is_overtaken_at_home.then(overtaken));
        if let Some(refusal) = refusal.filter(|refusal| is_unasked || refusal.outlook == Outlook::Never) {
            self.on_batch_refusal(base, proposal, refusal);
        } else if is_left_to_queue(proposal) && !(is_unasked && now < proposal.start_by) {
            // The job has only been waiting in the batch system's queue, so its deadline stays as it was.
            self.all.edit(proposal.job).state = JobState::Waiting;
            self.wait_again(base, proposal.job, now);
        } else {
            self.try_again(base, consumer, proposal.job, is_unasked.then_some(&outcome.note));
        }
    }

    /// Lets a job wait again after a batch system has refused or delayed it. That does not count as a setback, and the job's
    /// deadline stays as it was.
    fn on_batch_refusal(&mut self, base: &mut Base, proposal: &Proposal, refusal: Refusal) {
        let (id, now, pause) = (proposal.job, base.cx.now, back_off(proposal.attempt.min(MOST_DOUBLINGS)));
        let job = self.all.edit(id);
        (job.state, job.note) = (JobState::Waiting, refusal.reason.clone());
        if refusal.outlook == Outlook::Never {
            self.stay_away(&mut base.cx, proposal, refusal);
            self.wait_again(base, id, now);
        } else if proposal.provider == base.cx.me {
            self.wait_again(base, id, now + pause);
            self.leave_to_queue(base, id, now + pause);
        } else {
            self.wait_again(base, id, now);
            self.avoid(&mut base.cx, id, (proposal.provider, proposal.host()), refusal, pause);
        }
    }

    /// Lets a job wait for another attempt. If `setback` gives a cause, the last attempt counts against the job.
    fn try_again(&mut self, base: &mut Base, consumer: &mut Consumer, id: JobId, setback: Option<&str>) {
        let (job, now) = (self.all.edit(id), base.cx.now);
        if let Some(cause) = setback {
            (job.setbacks, job.note) = (job.setbacks + 1, cause.into());
            if job.setbacks > MOST_SETBACKS {
                let note = format!("it did not start in {MOST_SETBACKS} attempts; the last: {cause}");
                return self.end(base, consumer, id, JobState::Failed(now), note);
            }
        }
        (job.state, job.wait_until) = (JobState::Waiting, wait_ends(&base.cx, &job.request));
        let Some(Attempt { contract, provider, site, .. }) = job.attempt else {
            unreachable!("it has had an attempt")
        };
        let pause = back_off(job.setbacks);
        if base.contracts.get(contract).is_some_and(|entry| entry.wish == Wish::Reclaim) {
            return self.give_way(base, id);
        }
        self.wait_again(base, id, if setback.is_some() && site == base.cx.me { now + pause } else { now });
        if let Some(cause) = setback {
            self.avoid(
                &mut base.cx,
                id,
                (provider, site),
                Refusal::later(RuleName::SiteAttempt, cause, None),
                pause,
            );
        }
    }

    /// Keeps a job whose quota was reclaimed from borrowing it again before its owner has taken it.
    pub(super) fn give_way(&mut self, base: &mut Base, id: JobId) {
        let pause = back_off(self.job(id).next_attempt());
        self.wait_again(base, id, base.cx.now + pause);
        let refusal =
            Refusal::later(RuleName::QuotaReclaimed, "it gives way to the group whose quota it had", None);
        for pool in self.queue.get(id).map(|waiting| waiting.away.clone()).unwrap_or_default() {
            self.avoid(&mut base.cx, id, pool.ends(), refusal.clone(), pause);
        }
    }
}
