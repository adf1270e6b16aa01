//! A whole whose permits are signed: confirming it, calling it off, and what its parts' ends come to.

use intertie_protocol::{Ending, JobId, Progress, Refusal, Span, Time};

use super::jobs::MOST_SETBACKS;
use super::timers::Timer;
use super::{Job, JobState, Output, Portion, Role, Site};

/// How often a split job that is booked ahead looks for an earlier start, and by how much that must end sooner.
const LOOK_EVERY: Span = Span::minutes(5);

impl Site {
    pub(super) fn review_whole(&mut self, id: JobId) {
        if self.inquiries.dry_runs.contains_key(&id) {
            return self.review_dry_run(id);
        }
        match self.jobs.get(&id).map(|job| job.state) {
            Some(JobState::Waiting) if !self.queue.deferred.contains(&id) => self.review_waiting_whole(id),
            Some(JobState::Placed) => self.review_placed_whole(id),
            _ => {}
        }
    }

    fn is_acknowledged(&self, part: &Portion) -> bool {
        let progress = self.ledger.get(part.contract).and_then(|live| live.progress.as_ref());
        part.started.is_some()
            || matches!(progress, Some(Progress::Queued(_) | Progress::Running(_) | Progress::Noticed(..)))
    }

    fn review_placed_whole(&mut self, id: JobId) {
        let job = self.jobs[&id].clone();
        let whole = job.whole().expect("it is a whole");
        if whole.parts.iter().all(|part| !part.is_live()) {
            return self.conclude_whole(job);
        }
        if self.bookings.drafts.contains_key(&id) {
            return self.review_draft(id);
        }
        if whole.is_called_off || job.cancelled {
            return;
        }
        // A reservation that has been confirmed goes on with the parts that it still has.
        let is_all_or_none = job.request.reserve().is_none() || whole.confirm_by.is_some();
        let has_failed = |part: &&Portion| {
            !part.is_live() && (part.started.is_none() || matches!(part.state, JobState::Lost(_)))
        };
        let silent = whole.parts.iter().find(|part| !self.is_acknowledged(part));
        match (whole.parts.iter().find(has_failed).filter(|_| is_all_or_none), whole.confirm_by, silent) {
            (Some(part), ..) => self.call_off(id, self.words_on(part)),
            (_, Some(by), Some(part)) if by <= self.now => {
                self.call_off(id, format!("{} did not acknowledge its part in time", self.name_of(part.site)))
            }
            (_, Some(by), Some(_)) => self.timers.no_later_than(Timer::Whole(id), by),
            (_, Some(_), None) => {
                self.jobs.edit(id).whole_mut().confirm_by = None;
                self.emit(Output::Booked(id, Ok(())));
                self.wake_lane(id);
                self.stir(id);
            }
            (None, None, _) => self.look_for_earlier(&job),
        }
    }

    /// Those before it seldom take all their time. Its own booking is let go first, and may be lost to another.
    fn look_for_earlier(&mut self, job: &Job) {
        let (id, Some(start)) = (job.id, job.parts().map(|part| part.start).min()) else { return };
        if job.is_doubted
            || job.request.reserve().is_some()
            || job.request.within().is_some()
            || start < self.now + LOOK_EVERY
        {
            self.drop_inquiry(id);
            return;
        }
        let due = *self.bookings.looks.entry(id).or_insert(self.now + LOOK_EVERY);
        let finish = job.whole().map_or(start, |whole| whole.finish);
        if let Some(inquiry) = self.take_inquiry(id)
            && self
                .quoted(job, inquiry)
                .choose()
                .is_ok_and(|plan| plan.finish + LOOK_EVERY < finish && plan.start < start)
        {
            return self.call_off(id, String::new());
        }
        if due <= self.now && !self.inquiries.open.contains_key(&id) {
            self.bookings.looks.insert(id, self.now + LOOK_EVERY.max(Span((start - self.now).0 / 16)));
            self.inquire(job, job.setbacks, &Default::default());
        }
        self.timers.no_later_than(Timer::Whole(id), self.bookings.looks[&id].max(self.now + Span(1)));
    }

    /// Without a cause it is no setback.
    fn call_off(&mut self, id: JobId, cause: String) {
        let job = self.jobs.edit(id);
        (job.whole_mut().is_called_off, job.note) = (true, cause.clone());
        self.emit(Output::Booked(id, Err(vec![(self.me, Refusal::later("site.silent", cause, None))])));
        self.cancel_parts(id);
    }

    pub(super) fn cancel_parts(&mut self, id: JobId) {
        self.leave_off(id);
        let parts = self.jobs[&id].whole().into_iter().flat_map(|whole| &whole.parts).map(|part| part.job);
        parts.collect::<Vec<_>>().into_iter().for_each(|part| self.cancel_single(part));
        self.wake_lane(id);
        self.stir(id);
    }

    /// For a part that has started, is acknowledged, or is over. A late receipt may change a whole that is over too.
    pub(super) fn on_part_changed(&mut self, id: JobId) {
        let Some(part @ Job { role: Role::Part(whole), .. }) = self.jobs.get(&id).cloned() else { return };
        let Some(mut job) = self.job(whole).filter(|job| job.state != JobState::Waiting) else { return };
        let parts = &mut job.whole_mut().parts;
        let (Some(rank), Some(attempt)) = (parts.iter().position(|one| one.job == id), &part.attempt) else {
            return;
        };
        let (before, ending) = (parts[rank].clone(), attempt.outcome.as_ref().map(|outcome| outcome.ending));
        let started = before.started.or(attempt.started);
        parts[rank] =
            Portion { state: part.state, started, ending, note: part.note.clone(), ..before.clone() };
        if parts[rank] == before {
            return self.stir(whole);
        }
        let successor = parts.iter().position(|one| one.amends == Some(id)).filter(|_| !part.is_live());
        let mut answer = None;
        if let Some(next) = successor.map(|next| parts[next].clone()).filter(Portion::is_live) {
            self.hold(next.job, next.contract, next.shape.total());
        }
        if let (Some(next), Some(Ending::Amended)) = (successor, ending) {
            let next = parts.remove(next);
            parts[rank] = Portion { amends: None, started: started.or(next.started), ..next };
            answer = parts.iter().all(|one| one.amends.is_none()).then_some(Ok(()));
        } else if before.amends.is_some()
            && ending == Some(Ending::NotStarted)
            && !self.had_permit(attempt.contract)
        {
            let lapsed = parts.remove(rank);
            answer = Some(Err(vec![(lapsed.site, Refusal::later("site.lapsed", lapsed.note, None))]));
        }
        if let Some(own) = &mut job.attempt {
            own.started = own.started.or(started);
            own.outcome =
                if own.contract == attempt.contract { attempt.outcome.clone() } else { own.outcome.take() };
        }
        let (is_over, within) = (!job.is_live(), job.request.within());
        self.jobs.insert(whole, job.clone());
        answer.into_iter().for_each(|answer| self.emit(Output::Booked(whole, answer)));
        if !part.is_live() {
            within.into_iter().chain([whole]).for_each(|reservation| self.wake_lane(reservation));
        }
        if is_over { self.conclude_whole(job) } else { self.stir(whole) }
    }

    fn had_permit(&self, contract: intertie_protocol::Hash) -> bool {
        self.entry(contract)
            .and_then(|entry| entry.contract.receipt)
            .is_some_and(|receipt| receipt.permit.is_some())
    }

    fn words_on(&self, part: &Portion) -> String {
        let what = match part.ending {
            Some(Ending::NotStarted) => "did not start".into(),
            Some(Ending::Exited(status)) => format!("exited with status {status}"),
            _ => "was cut short".into(),
        };
        let note = if part.note.is_empty() { String::new() } else { format!(": {}", part.note) };
        format!("its part at {} {what}{note}", self.name_of(part.site))
    }

    /// For a whole of which every part is over.
    fn conclude_whole(&mut self, job: Job) {
        let (id, whole) = (job.id, job.whole().expect("it is a whole"));
        let parts: Vec<_> = whole.parts.iter().collect();
        let ended = parts.iter().filter_map(|part| part.state.ended()).max().unwrap_or(self.now);
        let worst = parts.iter().filter(|part| !matches!(part.state, JobState::Done(_)));
        let worst = worst.min_by_key(|part| matches!(part.state, JobState::Cancelled(_)));
        let note = match worst {
            _ if whole.is_called_off => job.note.clone(),
            Some(only) if parts.len() == 1 && only.ending != Some(Ending::NotStarted) => only.note.clone(),
            Some(part) => self.words_on(part),
            None => parts.iter().map(|part| part.note.clone()).max().unwrap_or_default(),
        };
        let (is_job, is_lost) = (
            job.request.reserve().is_none(),
            parts.iter().any(|part| matches!(part.state, JobState::Lost(_))),
        );
        let none_ran = parts.iter().all(|part| part.ending == Some(Ending::NotStarted));
        let is_partial = is_job
            && parts.iter().any(|part| part.started.is_some())
            && parts.iter().any(|part| part.started.is_none());
        let may_repeat = none_ran || job.request.rerun && (is_lost || is_partial || whole.is_called_off);
        if is_job
            && may_repeat
            && !job.is_doubted
            && job.is_live()
            && !job.cancelled
            && job.setbacks < MOST_SETBACKS
        {
            self.leave_off(id);
            let job = self.jobs.edit(id);
            job.setbacks += u32::from(!note.is_empty());
            (job.state, job.note, job.wait_until) =
                (JobState::Waiting, note, self.now + self.policy.longest_wait);
            return self.line_up_whole(id);
        }
        let (state, note) = match worst {
            None => (JobState::Done(ended), if whole.is_called_off { String::new() } else { note }),
            Some(_) if job.cancelled => (JobState::Cancelled(ended), String::new()),
            Some(part) if whole.is_called_off && note.is_empty() => (
                if is_partial { JobState::Partial(ended) } else { JobState::Failed(ended) },
                format!("as it was being moved to an earlier start, {}", self.words_on(part)),
            ),
            Some(_) if is_partial => (JobState::Partial(ended), note),
            Some(_) if is_lost || is_job && may_repeat && job.is_doubted => (JobState::Lost(ended), note),
            Some(_) => (JobState::Failed(ended), note),
        };
        let outcome = self.jobs.edit(id).attempt.as_mut().and_then(|attempt| attempt.outcome.as_mut());
        if let (Some(outcome), Some(ending)) = (outcome, worst.and_then(|part| part.ending)) {
            outcome.ending = ending;
        }
        self.end_job(id, state, note);
    }

    /// Why it has not started or ended, and when it starts.
    pub(super) fn why_whole_waits(&self, job: &Job) -> (String, Option<Time>) {
        if let Some(pending) = self.bookings.waiting.get(&job.id) {
            let earliest = pending.refusals.iter().find_map(|(_, refusal)| match refusal.outlook {
                intertie_protocol::Outlook::Later(start) => start,
                intertie_protocol::Outlook::Never => None,
            });
            return match pending.refusals.is_empty() || self.bookings.drafts.contains_key(&job.id) {
                true => ("it is being booked, or waits for its turn to be".into(), None),
                false => (self.list_refusals(&pending.refusals), earliest),
            };
        }
        let sites = |parts: Vec<&Portion>| {
            parts.iter().map(|part| self.name_of(part.site)).collect::<Vec<_>>().join(", ")
        };
        let live = sites(job.parts().filter(|part| part.is_live()).collect());
        let reason =
            match job.parts().find(|part| !part.is_live() && !matches!(part.state, JobState::Done(_))) {
                _ if job.cancelled => format!("being cancelled at {live}"),
                _ if job.whole().is_some_and(|whole| whole.is_called_off) => {
                    format!("being called off at {live}: {}", job.note)
                }
                Some(part) => self.words_on(part),
                None if job.is_running() => String::new(),
                None if job.is_confirmed() => format!("booked at {live}"),
                None => format!("waiting for {live} to acknowledge"),
            };
        (reason, job.parts().map(|part| part.start).min().filter(|_| !job.is_running()))
    }
}
