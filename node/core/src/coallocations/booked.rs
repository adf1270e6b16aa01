//! A co-allocation whose permits are signed: confirming it, calling it off, and what the ends of its parts come to.

use std::collections::BTreeSet;

use intertie_protocol::{Ending, JobId, Refusal, RuleName, Span, Time};

use super::quotes::Quoted;
use super::{Booker, Coallocations, words_on};
use crate::base::Base;
use crate::ids::ContractId;
use crate::interface::Output;
use crate::jobs::MOST_SETBACKS;
use crate::records::{Job, JobState, SubJob};
use crate::timers::Timer;

/// How often a split job that is booked ahead looks for an earlier start. It moves only if it would then finish more than
/// this much sooner.
const LOOK_EVERY: Span = Span::minutes(5);

impl Coallocations {
    pub(super) fn review_booked(&mut self, with: &mut Booker, id: JobId) {
        let job = with.jobs.job(id).clone();
        let coallocation = job.coallocation().expect("it is a co-allocation");
        if coallocation.parts.iter().all(|part| !part.is_live()) {
            return self.conclude(with, &job);
        }
        if self.drafts.contains_key(&id) {
            return self.review_draft(with, id);
        }
        if coallocation.is_called_off || job.cancelled {
            return;
        }
        // A reservation that has been confirmed goes on with the parts that it still has.
        let is_all_or_none = job.request.reserve().is_none() || coallocation.confirm_by.is_some();
        let has_failed = |part: &&SubJob| {
            !part.is_live() && (part.started.is_none() || matches!(part.state, JobState::Lost(_)))
        };
        let silent = coallocation
            .parts
            .iter()
            .find(|part| part.started.is_none() && !with.consumer.is_acknowledged(part.contract));
        match (
            coallocation.parts.iter().find(has_failed).filter(|_| is_all_or_none),
            coallocation.confirm_by,
            silent,
        ) {
            (Some(part), ..) => self.call_off(with, id, words_on(&with.base.peers, part)),
            (_, Some(by), Some(part)) if by <= with.base.cx.now => {
                let cause =
                    format!("{} did not acknowledge its part in time", with.base.peers.name_of(part.site));
                self.call_off(with, id, cause)
            }
            (_, Some(by), Some(_)) => with.base.cx.timers.no_later_than(Timer::Coallocation(id), by),
            (_, Some(_), None) => {
                with.jobs.edit(id).coallocation_mut().confirm_by = None;
                with.base.cx.emit(Output::Booked(id, Ok(())));
                self.wake_line(&mut with.base.cx, id);
                with.base.cx.wake(Timer::Coallocation(id));
            }
            (None, None, _) => self.look_for_earlier(with, &job, coallocation.finish),
        }
    }

    /// Looks for an earlier start for a split job, since the jobs before it seldom take all their time. The present booking
    /// is let go before the new booking is made, so the job may lose its place to another job.
    fn look_for_earlier(&mut self, with: &mut Booker, job: &Job, finish: Time) {
        let (id, now, Some(start)) = (job.id, with.base.cx.now, job.parts().map(|part| part.start).min())
        else {
            return;
        };
        if job.is_doubted
            || job.request.reserve().is_some()
            || job.request.within().is_some()
            || start < now + LOOK_EVERY
        {
            self.inquiries.close(id);
            return;
        }
        let due = *self.looks.entry(id).or_insert(now + LOOK_EVERY);
        if let Some(inquiry) = self.inquiries.take_finished(with, job)
            && let Ok(plan) = Quoted::new(with.base, with.links, job, inquiry).choose()
            && plan.finish + LOOK_EVERY < finish
            && plan.start < start
        {
            return self.call_off(with, id, String::new());
        }
        if due <= now && !self.inquiries.is_open(id) {
            self.looks.insert(id, now + LOOK_EVERY.max(Span((start - now).0 / 16)));
            self.inquiries.open(with, job, job.setbacks, &BTreeSet::new());
        }
        with.base.cx.timers.no_later_than(Timer::Coallocation(id), self.looks[&id].max(now + Span(1)));
    }

    /// Cancels all parts although the user has not asked for that. With an empty `cause`, this does not count as a setback.
    fn call_off(&mut self, with: &mut Booker, id: JobId, cause: String) {
        let job = with.jobs.edit(id);
        (job.coallocation_mut().is_called_off, job.note) = (true, cause.clone());
        let refusals = vec![(with.base.cx.me, Refusal::later(RuleName::SiteSilent, cause, None))];
        with.base.cx.emit(Output::Booked(id, Err(refusals)));
        self.cancel_parts(with, id);
    }

    pub(super) fn cancel_parts(&mut self, with: &mut Booker, id: JobId) {
        self.let_go(with, id);
        let parts = with.jobs.job(id).coallocation().into_iter().flat_map(|coallocation| &coallocation.parts);
        for part in parts.map(|part| part.job).collect::<Vec<_>>() {
            with.jobs.cancel(with.base, with.consumer, part);
        }
        self.wake_line(&mut with.base.cx, id);
        with.base.cx.wake(Timer::Coallocation(id));
    }

    /// Updates a co-allocation when one of its sub-jobs has started, has been acknowledged, or has ended. A late receipt may
    /// even change a co-allocation that is over. Does nothing for a job that is no sub-job.
    pub(crate) fn on_part_changed(&mut self, with: &mut Booker, id: JobId) {
        let Some(owner) = with.jobs.get(id).and_then(Job::part_of) else { return };
        let (part, base) = (with.jobs.job(id).clone(), &mut *with.base);
        let Some(mut job) = with.jobs.look_up(&base.cx, owner).filter(|job| job.state != JobState::Waiting)
        else {
            return;
        };
        let parts = &mut job.coallocation_mut().parts;
        let (Some(rank), Some(attempt)) = (parts.iter().position(|one| one.job == id), &part.attempt) else {
            return;
        };
        let (before, ending) = (parts[rank].clone(), attempt.outcome.as_ref().map(|outcome| outcome.ending));
        let started = before.started.or(attempt.started);
        parts[rank] =
            SubJob { state: part.state, started, ending, note: part.note.clone(), ..before.clone() };
        if parts[rank] == before {
            return base.cx.wake(Timer::Coallocation(owner));
        }
        let successor = parts.iter().position(|one| one.amends == Some(id)).filter(|_| !part.is_live());
        // An amendment holds no quota until the part before it is over.
        if let Some(next) = successor.map(|next| &parts[next]).filter(|next| next.is_live())
            && let Some(next_job) =
                with.jobs.get(next.job).filter(|_| base.contracts.is_unended(next.contract))
        {
            base.vos.hold(&mut base.cx, &base.contracts, next_job, next.contract, next.shape.total());
        }
        if let (Some(next), Some(Ending::Amended)) = (successor, ending) {
            let next = parts.remove(next);
            parts[rank] = SubJob { amends: None, started: started.or(next.started), ..next };
            if parts.iter().all(|one| one.amends.is_none()) {
                base.cx.emit(Output::Booked(owner, Ok(())));
            }
        } else if before.amends.is_some()
            && ending == Some(Ending::NotStarted)
            && !had_permit(base, attempt.contract)
        {
            let lapsed = parts.remove(rank);
            base.cx.emit(Output::Booked(
                owner,
                Err(vec![(lapsed.site, Refusal::later(RuleName::SiteLapsed, lapsed.note, None))]),
            ));
        }
        if let Some(own) = &mut job.attempt {
            own.started = own.started.or(started);
            if own.contract == attempt.contract {
                own.outcome = attempt.outcome.clone();
            }
        }
        with.jobs.store(job.clone());
        for reservation in job.request.within().into_iter().chain([owner]).filter(|_| !part.is_live()) {
            self.wake_line(&mut base.cx, reservation);
        }
        if job.is_live() { base.cx.wake(Timer::Coallocation(owner)) } else { self.conclude(with, &job) }
    }

    /// Ends a co-allocation of which every part is over, or books it again.
    fn conclude(&mut self, with: &mut Booker, job: &Job) {
        let (id, coallocation, peers) =
            (job.id, job.coallocation().expect("it is a co-allocation"), &with.base.peers);
        let (parts, is_job) = (&coallocation.parts, job.request.reserve().is_none());
        let ended = parts.iter().filter_map(|part| part.state.ended()).max().unwrap_or(with.base.cx.now);
        let failed = parts.iter().filter(|part| !matches!(part.state, JobState::Done(_)));
        let worst = failed.min_by_key(|part| matches!(part.state, JobState::Cancelled(_)));
        let note = match worst {
            _ if coallocation.is_called_off => job.note.clone(),
            Some(only) if parts.len() == 1 && only.ending != Some(Ending::NotStarted) => only.note.clone(),
            Some(part) => words_on(peers, part),
            None => parts.iter().map(|part| part.note.clone()).max().unwrap_or_default(),
        };
        let is_lost = parts.iter().any(|part| matches!(part.state, JobState::Lost(_)));
        let none_ran = parts.iter().all(|part| part.ending == Some(Ending::NotStarted));
        let is_partial = is_job
            && parts.iter().any(|part| part.started.is_some())
            && parts.iter().any(|part| part.started.is_none());
        let may_repeat = is_job
            && (none_ran || job.request.rerun && (is_lost || is_partial || coallocation.is_called_off));
        if may_repeat && !job.is_doubted && job.is_live() && !job.cancelled && job.setbacks < MOST_SETBACKS {
            let job = with.jobs.edit(id);
            job.setbacks += u32::from(!note.is_empty());
            (job.state, job.note) = (JobState::Waiting, note);
            job.wait_until = with.base.cx.now + with.base.cx.config.longest_wait;
            return self.line_up(with, id);
        }
        let failed = if is_partial { JobState::Partial(ended) } else { JobState::Failed(ended) };
        let (state, note) = match worst {
            None => (JobState::Done(ended), if coallocation.is_called_off { String::new() } else { note }),
            Some(_) if job.cancelled => (JobState::Cancelled(ended), String::new()),
            Some(part) if coallocation.is_called_off && note.is_empty() => {
                (failed, format!("as it was being moved to an earlier start, {}", words_on(peers, part)))
            }
            Some(_) if !is_partial && (is_lost || may_repeat && job.is_doubted) => {
                (JobState::Lost(ended), note)
            }
            Some(_) => (failed, note),
        };
        let outcome = with.jobs.edit(id).attempt.as_mut().and_then(|attempt| attempt.outcome.as_mut());
        if let (Some(outcome), Some(ending)) = (outcome, worst.and_then(|part| part.ending)) {
            outcome.ending = ending;
        }
        with.jobs.end(with.base, with.consumer, id, state, note);
    }
}

/// Whether the provider had got the permit when it ended the contract.
fn had_permit(base: &Base, contract: ContractId) -> bool {
    base.look_up(contract)
        .and_then(|entry| entry.contract.receipt)
        .is_some_and(|receipt| receipt.permit.is_some())
}
