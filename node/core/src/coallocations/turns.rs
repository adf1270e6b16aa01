//! A co-allocation that is not booked yet: its turn, its tries, and giving up.

use intertie_protocol::{Appointment, JobId, Outlook, Refusal, RuleName, Span, Time};

use super::quotes::{Quoted, only_plan};
use super::{Booker, Coallocations, Line, Pending};
use crate::context::Context;
use crate::ids::Refusals;
use crate::interface::Output;
use crate::jobs::found_no_place;
use crate::records::{Job, JobState};
use crate::timers::{Timer, back_off};

/// The most times that a reservation is tried when its proposals keep being refused, as when it races with another request.
pub(super) const MOST_TRIES: u32 = 6;

fn turn(job: &Job) -> (Line, bool, u64, JobId) {
    (job.request.within(), job.request.reserve().is_none(), job.order, job.id)
}

impl Coallocations {
    /// Lets a waiting co-allocation begin its booking afresh.
    pub(crate) fn line_up(&mut self, with: &mut Booker, id: JobId) {
        if with.jobs.job(id).state != JobState::Waiting {
            return;
        }
        self.let_go(with, id);
        if !with.jobs.defer(&mut with.base.cx, id) {
            let job = with.jobs.job(id);
            self.waiting.insert(id, Pending { lapses: job.setbacks, ..Pending::default() });
            self.turns.insert(turn(job));
            with.base.cx.wake(Timer::Coallocation(id));
        }
    }

    /// Lets go of all that a co-allocation has asked for, and of its turn.
    pub(super) fn let_go(&mut self, with: &mut Booker, id: JobId) {
        self.inquiries.close(id);
        self.abandon_draft(with, id);
        self.waiting.remove(&id);
        self.looks.remove(&id);
        self.step_aside(&mut with.base.cx, with.jobs.job(id));
    }

    /// Gives up the co-allocation's turn, so that the next in its line can be booked.
    pub(super) fn step_aside(&mut self, cx: &mut Context, job: &Job) {
        self.turns.remove(&turn(job));
        self.free_line(cx, job);
    }

    fn first_in(&self, line: Line) -> Option<JobId> {
        let first = self.turns.range((line, false, 0, JobId([0; 32]))..).next();
        first.filter(|turn| turn.0 == line).map(|turn| turn.3)
    }

    fn free_line(&mut self, cx: &mut Context, job: &Job) {
        let line = job.request.within();
        if self.busy.get(&line) == Some(&job.id) {
            self.busy.remove(&line);
        }
        if let Some(first) = self.first_in(line).filter(|first| *first != job.id) {
            cx.wake(Timer::Coallocation(first));
        }
    }

    /// Lets the first job that waits for a reservation try at once, since the reservation or something in it has changed.
    pub(super) fn wake_line(&mut self, cx: &mut Context, reservation: JobId) {
        if let Some(first) = self.first_in(Some(reservation)) {
            self.waiting.entry(first).and_modify(|pending| (pending.due, pending.tries) = (Time(0), 0));
            cx.wake(Timer::Coallocation(first));
        }
    }

    pub(super) fn review_waiting(&mut self, with: &mut Booker, id: JobId) {
        let (job, now) = (with.jobs.job(id).clone(), with.base.cx.now);
        if now >= job.wait_until {
            let note = found_no_place(&with.base.cx.config, &self.why_waiting(&with.base.peers, &job).0);
            with.jobs.end(with.base, with.consumer, id, JobState::Failed(now), note);
            return with.base.cx.emit(Output::Booked(id, Err(self.refusals_of(id).to_vec())));
        }
        with.base.cx.timers.no_later_than(Timer::Coallocation(id), job.wait_until);
        if self.drafts.contains_key(&id) {
            self.review_draft(with, id);
        } else if !self.inquiries.is_open(id) {
            self.begin_try(with, &job);
        } else if let Some(inquiry) = self.inquiries.take_finished(with, &job) {
            let mut lacking = None;
            let plan = Quoted::new(with.base, with.links, &job, inquiry).choose_allowed(&mut lacking);
            // What has been moved here for a plan must stay until the plan's permits are signed.
            if plan.is_err() {
                with.base.vos.set_shortfall(&mut with.base.cx, &job, lacking);
            }
            let me = with.base.cx.me;
            if let Err(refusals) = plan
                .and_then(|plan| self.propose_plan(with, &job, plan).map_err(|refusal| vec![(me, refusal)]))
            {
                self.set_back(with, id, refusals);
            }
        }
    }

    /// Asks the sites for quotes, once the co-allocation's pause is over and its turn has come.
    fn begin_try(&mut self, with: &mut Booker, job: &Job) {
        let (id, line, now) = (job.id, job.request.within(), with.base.cx.now);
        let pending = self.waiting.get_mut(&id).expect("it is waiting");
        if pending.due > now {
            return with.base.cx.timers.no_later_than(Timer::Coallocation(id), pending.due);
        }
        // A request that leaves nothing to choose is first proposed without a quote. That spares a round trip, and lets many
        // requests be on their way together. If it is refused, it waits for its turn and asks for quotes like any other
        // request.
        if !std::mem::replace(&mut pending.has_begun, true)
            && let Some(plan) = only_plan(with, job)
            && self.propose_plan(with, job, plan).is_ok()
        {
            self.mark_as_guess(id);
            return self.step_aside(&mut with.base.cx, job);
        }
        self.turns.insert(turn(job));
        if job
            .request
            .reserve()
            .is_some_and(|one| one.sublease.is_none() && one.by + Appointment::LEEWAY < now)
        {
            fail(
                with,
                id,
                vec![(with.base.cx.me, Refusal::never(RuleName::RequestStart, "its start has passed"))],
            );
        } else if !self.busy.contains_key(&line) && self.first_in(line) == Some(id) {
            self.busy.insert(line, id);
            let pending = &self.waiting[&id];
            self.inquiries.open(with, job, pending.lapses, &pending.shunned);
        }
    }

    /// Ends a try that has failed. A job tries again for as long as it may wait. A reservation fails at once, unless it has
    /// collided with another request or has met a refusal that will soon pass.
    pub(super) fn set_back(&mut self, with: &mut Booker, id: JobId, mut refusals: Refusals) {
        const PASSING: [RuleName; 5] = [
            RuleName::QuotaAllowance,
            RuleName::VoCharter,
            RuleName::AgreementUnknown,
            RuleName::SitePrice,
            RuleName::ReservationBusy,
        ];
        let job = with.jobs.job(id);
        let (pending, is_reservation) =
            (self.waiting.get_mut(&id).expect("it is waiting"), job.request.reserve().is_some());
        refusals.extend(
            pending.grudges.iter().filter(|grudge| !refusals.contains(grudge)).cloned().collect::<Vec<_>>(),
        );
        let is_hopeless = refusals.iter().all(|(_, refusal)| refusal.outlook == Outlook::Never);
        let is_worth_retrying =
            pending.collisions > 0 || refusals.iter().any(|(_, refusal)| refusal.is_by_any(&PASSING));
        pending.tries += 1;
        if is_reservation && (!is_worth_retrying || pending.tries >= MOST_TRIES)
            || is_hopeless && pending.shunned.is_empty()
        {
            return fail(with, id, refusals);
        }
        if !is_reservation && pending.tries.is_multiple_of(MOST_TRIES) {
            (pending.shunned, pending.grudges) = Default::default();
        }
        let cx = &mut with.base.cx;
        let pause = if is_reservation { Span(100 << pending.tries) } else { back_off(pending.tries - 1) };
        (pending.due, pending.refusals) = (cx.now + Span(cx.rng.u64(pause.0 / 4..=pause.0)), refusals);
        cx.timers.no_later_than(Timer::Coallocation(id), pending.due);
        // Jobs enter a reservation in their order, so that a large one does not starve.
        if is_reservation || job.request.within().is_none() {
            self.turns.remove(&turn(job));
        }
        self.free_line(cx, job);
    }
}

/// Ends a co-allocation that cannot be booked, and tells whoever waits for the answer.
pub(super) fn fail(with: &mut Booker, id: JobId, refusals: Refusals) {
    let (state, note) = (JobState::Failed(with.base.cx.now), with.base.peers.list_refusals(&refusals));
    with.jobs.end(with.base, with.consumer, id, state, note);
    with.base.cx.emit(Output::Booked(id, Err(refusals)));
}
