//! Booking a whole: every part is proposed for one start, and only when all are ready are the permits signed, in one
//! batch. Nothing waits while it holds anything: at the first no, all is let go and tried again after a random pause,
//! so two sites that race for the same nodes cannot deadlock.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use intertie_policy::Demand;
use intertie_protocol::{
    Amount, Appointment, Fellow, Hash, JobId, Message, Name, Outlook, Progress, Proposal, Ranks, Refusal,
    Signed, SiteId, Span, Tally, Task, Time, codec,
};

use super::placement::ANSWER_WITHIN;
use super::quotes::Plan;
use super::timers::{Timer, back_off};
use super::venues::Refusals;
use super::{Job, JobState, Output, Portion, Request, Role, Site};

/// Of a reservation that has met another on its way.
const MOST_TRIES: u32 = 6;
/// Before a common start: the last moment for the permits, and for their acknowledgement.
const PERMIT_MARGIN: Span = Span::seconds(1);
const CONFIRM_MARGIN: Span = Span(250);
const CONFIRM_WITHIN: Span = Span::seconds(30);

/// A reservation, or with `None` the open federation. Each books one whole at a time, or they would get in each
/// other's way.
type Lane = Option<JobId>;

#[derive(Default)]
pub(super) struct Bookings {
    pub(super) waiting: BTreeMap<JobId, Pending>,
    /// Those whose turn can come: reservations first, since their users are waiting, and then the oldest.
    turns: BTreeSet<(Lane, bool, u64, JobId)>,
    busy: BTreeMap<Lane, JobId>,
    pub(super) drafts: BTreeMap<JobId, Draft>,
    /// The drafts' contracts, each with its whole.
    pub(super) wanted: BTreeMap<Hash, JobId>,
    /// When each that is booked ahead next looks for an earlier start.
    pub(super) looks: BTreeMap<JobId, Time>,
}

#[derive(Default)]
pub(super) struct Pending {
    due: Time,
    has_begun: bool,
    tries: u32,
    /// How often a proposal was refused, and how often it came too late.
    collisions: u32,
    lapses: u32,
    /// Pools that have refused for another reason than room.
    shunned: BTreeSet<(SiteId, Name)>,
    /// Of the last try; and those of `shunned`.
    pub(super) refusals: Refusals,
    grudges: Refusals,
}

/// Proposals that are on their way, or granted. Their parts are stored only with their permits.
pub(super) struct Draft {
    parts: Vec<(Signed<Proposal>, Job, Option<JobId>)>,
    /// Parts that an amendment does without.
    dropped: Vec<JobId>,
    /// As they are expected.
    run: Range<Time>,
    answer_by: Time,
    permit_by: Time,
    pub(super) refused: Option<(Hash, Refusal)>,
    /// Whether it was proposed without a quote, and out of turn.
    is_guess: bool,
}

fn turn(job: &Job) -> (Lane, bool, u64, JobId) {
    (job.request.within(), job.request.reserve().is_none(), job.order, job.id)
}

/// What a part's `srun` starts.
fn task_of(job: &Job, rank: usize, proposal: &Proposal) -> Arc<Task> {
    let joint = job.request.joint.as_deref().filter(|joint| joint.is_split);
    let ranks = joint.and_then(|joint| job.task.parts.get(if joint.parts.is_empty() { 0 } else { rank }));
    let Some(&Ranks { cpus, .. }) = ranks else { return job.task.clone() };
    let count = (proposal.shape.total().cpus / u64::from(cpus)).clamp(1, u32::MAX.into()) as u32;
    Arc::new(Task {
        parts: vec![Ranks { count, cpus, nodes: proposal.shape.nodes }],
        ..Task::clone(&job.task)
    })
}

impl Site {
    pub(super) fn stir(&mut self, id: JobId) {
        self.timers.set(Timer::Whole(id), self.now);
    }

    /// For a whole that is waiting.
    pub(super) fn line_up_whole(&mut self, id: JobId) {
        if self.defer(id) {
            return;
        }
        let lapses = self.jobs[&id].setbacks;
        self.bookings.waiting.insert(id, Pending { lapses, ..Pending::default() });
        self.bookings.turns.insert(turn(&self.jobs[&id]));
        self.stir(id);
    }

    /// Lets go of all that a whole is after.
    pub(super) fn leave_off(&mut self, id: JobId) {
        self.drop_inquiry(id);
        self.abandon_draft(id);
        self.bookings.waiting.remove(&id);
        self.bookings.looks.remove(&id);
        self.bookings.turns.remove(&turn(&self.jobs[&id]));
        self.free_lane(id);
    }

    fn first_in(&self, lane: Lane) -> Option<JobId> {
        let first = self.bookings.turns.range((lane, false, 0, JobId([0; 32]))..).next();
        first.filter(|turn| turn.0 == lane).map(|turn| turn.3)
    }

    fn free_lane(&mut self, id: JobId) {
        let lane = self.jobs[&id].request.within();
        if self.bookings.busy.get(&lane) == Some(&id) {
            self.bookings.busy.remove(&lane);
        }
        self.first_in(lane).into_iter().filter(|first| *first != id).for_each(|first| self.stir(first));
    }

    /// Something in a reservation has ended, or the reservation itself has changed.
    pub(super) fn wake_lane(&mut self, reservation: JobId) {
        if let Some(first) = self.first_in(Some(reservation)) {
            self.bookings
                .waiting
                .entry(first)
                .and_modify(|pending| (pending.due, pending.tries) = (Time(0), 0));
            self.stir(first);
        }
    }

    pub(super) fn review_waiting_whole(&mut self, id: JobId) {
        let job = self.jobs[&id].clone();
        if self.now >= job.wait_until {
            let note = format!(
                "it found no place within {}: {}",
                self.policy.longest_wait,
                self.why_waiting(&job).0
            );
            let refusals = self.bookings.waiting[&id].refusals.clone();
            return self.refuse_whole(id, refusals, note);
        }
        self.timers.no_later_than(Timer::Whole(id), job.wait_until);
        if self.bookings.drafts.contains_key(&id) {
            return self.review_draft(id);
        }
        if self.inquiries.open.contains_key(&id) {
            match self.take_inquiry(id).map(|inquiry| self.quoted(&job, inquiry).choose_allowed()) {
                Some(Ok(plan)) => self.propose_plan(&job, plan),
                Some(Err(refusals)) => self.set_back(id, refusals),
                None => {}
            }
            return;
        }
        let (pending, lane) = (&self.bookings.waiting[&id], job.request.within());
        if pending.due > self.now {
            return self.timers.no_later_than(Timer::Whole(id), pending.due);
        }
        let (lapses, shunned) = (pending.lapses, pending.shunned.clone());
        if self.guess(&job) {
            return;
        }
        self.bookings.turns.insert(turn(&job));
        if job
            .request
            .reserve()
            .is_some_and(|one| one.sublease.is_none() && one.by + Appointment::LEEWAY < self.now)
        {
            let passed = vec![(self.me, Refusal::never("request.start", "its start has passed"))];
            self.refuse_whole(id, passed.clone(), self.list_refusals(&passed));
        } else if !self.bookings.busy.contains_key(&lane) && self.first_in(lane) == Some(id) {
            self.bookings.busy.insert(lane, id);
            self.inquire(&job, lapses, &shunned);
        }
    }

    /// Proposes at once what leaves nothing to choose, and says whether it did. That spares a round trip, and lets
    /// many be on their way together. If it is refused, the whole takes its turn and asks like any other.
    fn guess(&mut self, job: &Job) -> bool {
        let pending = self.bookings.waiting.get_mut(&job.id).expect("it is waiting");
        let plan = (!std::mem::replace(&mut pending.has_begun, true)).then(|| self.only_plan(job)).flatten();
        let Some(Plan { start, finish, parts }) = plan else { return false };
        let parts = parts.into_iter().map(|proposal| (proposal, None)).collect();
        let is_proposed = self.propose_parts(job, start..finish, parts, vec![]).is_ok();
        if is_proposed {
            self.bookings.drafts.entry(job.id).and_modify(|draft| draft.is_guess = true);
            self.step_aside(job.id);
        }
        is_proposed
    }

    fn refuse_whole(&mut self, id: JobId, refusals: Refusals, note: String) {
        self.end_job(id, JobState::Failed(self.now), note);
        self.emit(Output::Booked(id, Err(refusals)));
    }

    /// A job tries again for as long as it may wait. A reservation's user is told at once, unless it has collided.
    fn set_back(&mut self, id: JobId, mut refusals: Refusals) {
        let job = &self.jobs[&id];
        let (is_reservation, own_turn) = (job.request.reserve().is_some(), turn(job));
        let pending = self.bookings.waiting.get_mut(&id).expect("it is waiting");
        refusals.extend(
            pending.grudges.iter().filter(|grudge| !refusals.contains(grudge)).cloned().collect::<Vec<_>>(),
        );
        let is_hopeless = refusals.iter().all(|(_, refusal)| refusal.outlook == Outlook::Never);
        let is_transient = |rule: &str| {
            ["vo.charter", "agreement.unknown", "site.price", "reservation.busy"].contains(&rule)
        };
        let is_worth_retrying =
            pending.collisions > 0 || refusals.iter().any(|(_, refusal)| is_transient(&refusal.rule));
        pending.tries += 1;
        if is_reservation && (!is_worth_retrying || pending.tries >= MOST_TRIES)
            || is_hopeless && pending.shunned.is_empty()
        {
            return self.refuse_whole(id, refusals.clone(), self.list_refusals(&refusals));
        }
        if !is_reservation && pending.tries.is_multiple_of(MOST_TRIES) {
            (pending.shunned, pending.grudges) = Default::default();
        }
        let pause = if is_reservation { Span(100 << pending.tries) } else { back_off(pending.tries - 1) };
        (pending.due, pending.refusals) = (self.now + Span(self.rng.u64(pause.0 / 4..=pause.0)), refusals);
        self.timers.no_later_than(Timer::Whole(id), pending.due);
        // Jobs enter a reservation in their order, so that a large one does not starve.
        if is_reservation || own_turn.0.is_none() {
            self.bookings.turns.remove(&own_turn);
        }
        self.free_lane(id);
    }

    pub(super) fn check_quota_of(&self, request: &Request, parts: &[&Proposal]) -> Result<(), Refusal> {
        let ask = |part: &Proposal| {
            let held = if part.amends().is_some() { Amount::ZERO } else { part.billed() };
            Tally::holding(held) + Tally::spending(part.billed(), part.added())
        };
        let asked = parts.iter().fold(Tally::ZERO, |sum, part| sum + ask(part));
        let until = parts.iter().map(|part| part.end_by()).max().unwrap_or(self.now);
        let quotas = &self.vos[&request.vo].quotas;
        if asked == Tally::ZERO {
            Ok(())
        } else {
            quotas.check(&request.group, asked, until).map_err(|denial| denial.refusal)
        }
    }

    fn propose_plan(&mut self, job: &Job, Plan { start, finish, parts }: Plan) {
        let parts = parts.into_iter().map(|proposal| (proposal, None)).collect();
        if let Err(refusal) = self.propose_parts(job, start..finish, parts, vec![]) {
            self.set_back(job.id, vec![(self.me, refusal)]);
        }
    }

    /// Each with the part that it amends.
    pub(super) fn propose_parts(
        &mut self,
        job: &Job,
        run: Range<Time>,
        parts: Vec<(Proposal, Option<JobId>)>,
        dropped: Vec<JobId>,
    ) -> Result<(), Refusal> {
        self.check_quota_of(&job.request, &parts.iter().map(|(part, _)| part).collect::<Vec<_>>())?;
        let hops = parts.iter().map(|(part, _)| part.hops()).max().unwrap_or(1);
        let mut permit_by = self.now + super::ledger::time_for_permit(job.request.inputs);
        if job.request.reserve().is_none() {
            permit_by = permit_by.min(if parts.len() > 1 {
                run.start - PERMIT_MARGIN
            } else {
                run.start + Appointment::LEEWAY
            });
        }
        let answer_by = self.now + ANSWER_WITHIN * hops as u64;
        let mut draft =
            Draft { parts: vec![], dropped, run, answer_by, permit_by, refused: None, is_guess: false };
        self.archive_charter(job.request.vo);
        for (rank, (mut proposal, amends)) in parts.into_iter().enumerate() {
            let (task, nonce) = (task_of(job, rank, &proposal), self.rng.u64(..));
            let id = JobId(Hash::of(&codec::encode(&(job.id, nonce))).0);
            (proposal.job, proposal.nonce, proposal.attempt) = (id, nonce, job.next_attempt());
            proposal.work.iter_mut().for_each(|work| work.task = task.hash());
            // The charter may have changed while the sites were asked, and only the present version is sure to be kept.
            proposal.charter = self.vos[&proposal.vo].charter().id();
            let Amount { cpus, memory, gpus } = proposal.shape.total();
            let request = Request {
                demand: Demand::new(cpus, proposal.shape.nodes, Some(memory), gpus),
                duration: proposal.duration,
                at: Some(proposal.host()),
                transit: proposal.hops() > 1,
                rerun: false,
                deliveries: vec![],
                joint: None,
                hold: false,
                ..job.request.clone()
            };
            let part = Job { task, role: Role::Part(job.id), ..self.new_job(id, request, Task::default()) };
            draft.parts.push((self.identity.key.sign(proposal), part, amends));
        }
        for (proposal, ..) in &draft.parts {
            self.bookings.wanted.insert(proposal.id(), job.id);
            if proposal.provider != self.me {
                self.queue.unanswered.insert(proposal.id(), proposal.clone());
                self.send(
                    proposal.provider,
                    Message::Propose { proposal: proposal.clone(), certificate: None },
                );
            } else if let Err(refusal) = self.admit_appointment(proposal) {
                draft.refused = Some((proposal.id(), refusal));
            }
        }
        self.bookings.drafts.insert(job.id, draft);
        self.stir(job.id);
        Ok(())
    }

    /// A host has refused the proposal for one part of a whole, or has ended that contract before its permit.
    pub(super) fn refuse_part(&mut self, whole: JobId, contract: Hash, refusal: Refusal) {
        self.bookings.drafts.entry(whole).and_modify(|draft| draft.refused = Some((contract, refusal)));
        self.stir(whole);
    }

    fn abandon_draft(&mut self, id: JobId) {
        for (proposal, ..) in self.bookings.drafts.remove(&id).into_iter().flat_map(|draft| draft.parts) {
            let contract = proposal.id();
            self.bookings.wanted.remove(&contract);
            self.queue.unanswered.remove(&contract);
            if proposal.provider != self.me {
                self.disown(proposal.provider, contract);
            } else if self.ledger.get(contract).is_some_and(|live| live.entry.contract.receipt.is_none()) {
                self.close_unstarted(contract, "");
            }
        }
    }

    pub(super) fn review_draft(&mut self, id: JobId) {
        let draft = &self.bookings.drafts[&id];
        let (mut failure, mut next, mut are_granted) = (None, Time::NEVER, true);
        for (proposal, ..) in &draft.parts {
            let refused = draft.refused.iter().find(|(contract, _)| *contract == proposal.id());
            let late = |rule, reason: &str| Refusal::later(rule, reason, None);
            let (deadline, refusal) =
                match self.ledger.get(proposal.id()).and_then(|live| live.progress.as_ref()) {
                    _ if refused.is_some() => (Time(0), refused.map(|(_, refusal)| refusal.clone())),
                    Some(Progress::Ended(receipt)) => {
                        (Time(0), Some(late("site.lapsed", &receipt.outcome.note)))
                    }
                    Some(Progress::Ready) if self.now < draft.permit_by => (Time::NEVER, None),
                    Some(_) => {
                        (draft.permit_by, Some(late("site.slow", "it was not ready in time for the start")))
                    }
                    None => {
                        are_granted = false;
                        (
                            draft.answer_by.min(draft.permit_by),
                            Some(late("site.silent", "it did not answer in time")),
                        )
                    }
                };
            next = next.min(deadline);
            let is_news = deadline == Time(0) || failure.is_none();
            failure = refusal
                .filter(|_| deadline <= self.now && is_news)
                .map(|refusal| (proposal.clone(), refusal))
                .or(failure);
        }
        let parts: Vec<_> = draft.parts.iter().map(|(proposal, ..)| &**proposal).collect();
        match failure {
            Some((proposal, refusal)) => self.fail_draft(id, Some(&proposal), refusal),
            None if next != Time::NEVER => {
                self.timers.no_later_than(Timer::Whole(id), next);
                are_granted.then(|| self.step_aside(id));
            }
            None => match self.check_quota_of(&self.jobs[&id].request, &parts) {
                Ok(()) => self.commit(id),
                Err(refusal) => self.fail_draft(id, None, refusal),
            },
        }
    }

    /// The hosts' calendars show its parts, so the next can be booked while its inputs travel.
    fn step_aside(&mut self, id: JobId) {
        self.bookings.turns.remove(&turn(&self.jobs[&id]));
        self.free_lane(id);
    }

    fn fail_draft(&mut self, id: JobId, part: Option<&Proposal>, refusal: Refusal) {
        let is_guess = self.bookings.drafts[&id].is_guess;
        self.abandon_draft(id);
        let refusals = vec![(part.map_or(self.me, Proposal::host), refusal.clone())];
        match is_guess {
            true if refusal.rule == "site.silent" => {
                return self.refuse_whole(id, refusals.clone(), self.list_refusals(&refusals));
            }
            true => return self.stir(id),
            false => {}
        }
        let Some(pending) = self.bookings.waiting.get_mut(&id) else {
            return self.emit(Output::Booked(id, Err(refusals)));
        };
        const ROOM: [&str; 7] = [
            "pool.busy",
            "pool.keep",
            "pool.lend",
            "agreement.at-once",
            "site.cap",
            "profile.busy",
            "site.price",
        ];
        if let Some(part) = part {
            pending.collisions += 1;
            if ["site.clock", "site.slow", "site.silent", "profile.pad"].contains(&refusal.rule.as_str()) {
                pending.lapses += 1;
            } else if !ROOM.contains(&refusal.rule.as_str()) || pending.collisions > MOST_TRIES / 2 {
                pending.shunned.insert((part.host(), part.pool.clone()));
                pending.grudges.extend(refusals.clone());
            }
        }
        self.set_back(id, refusals);
    }

    fn commit(&mut self, id: JobId) {
        let Draft { parts, dropped, run: Range { start, end: finish }, .. } =
            self.bookings.drafts.remove(&id).expect("it has a draft");
        self.leave_off(id);
        let (is_new, is_job) =
            (self.jobs[&id].state == JobState::Waiting, self.jobs[&id].request.reserve().is_none());
        let fellow = |(proposal, ..): &(Signed<Proposal>, _, _)| Fellow {
            site: self.name_of(proposal.host()).parse().expect("a site's name, or its id, is a name"),
            hosts: self.ledger.entry(proposal.id()).contract.last_grant().hosts.clone(),
            shape: proposal.shape,
        };
        let is_split = self.jobs[&id].request.joint.as_ref().is_some_and(|joint| joint.is_split);
        let fellows: Vec<_> = parts.iter().filter(|_| is_job && is_split).map(fellow).collect();
        let mut portions = Vec::new();
        for (rank, (proposal, part, amends)) in (0..).zip(&parts) {
            self.bookings.wanted.remove(&proposal.id());
            self.queue.last_order += 1;
            self.jobs.insert(part.id, Job { order: self.queue.last_order, ..part.clone() });
            self.permit(proposal.id(), rank, fellows.clone());
            let start = if is_job { start } else { proposal.not_before };
            portions.push(Portion {
                job: part.id,
                contract: proposal.id(),
                site: proposal.host(),
                pool: proposal.pool.clone(),
                shape: proposal.shape,
                start,
                end: start + proposal.duration,
                price: proposal.price(proposal.duration),
                amends: *amends,
                state: JobState::Placed,
                started: None,
                ending: None,
                note: String::new(),
            });
        }
        let first = parts.first().and_then(|(_, part, _)| self.jobs[&part.id].attempt.clone());
        let job = self.jobs.edit(id);
        if is_new {
            let confirm_by = match is_job {
                true => {
                    (portions.len() > 1).then(|| (start - CONFIRM_MARGIN).min(self.now + CONFIRM_WITHIN * 4))
                }
                false => Some(self.now + CONFIRM_WITHIN),
            };
            (job.state, job.attempt, job.note) = (JobState::Placed, first, String::new());
            *job.whole_mut() = super::Whole { parts: portions, confirm_by, is_called_off: false, finish };
        } else {
            job.whole_mut().parts.retain(|part| !dropped.contains(&part.job));
            job.whole_mut().parts.extend(portions);
            parts.is_empty().then(|| self.emit(Output::Booked(id, Ok(()))));
        }
        for (proposal, part, _) in parts {
            if proposal.provider == self.me {
                self.ledger.edit(proposal.id()).task = proposal.work.map(|_| part.task);
                self.confirm(proposal.id());
                self.report(proposal.id());
            } else {
                self.send_want(proposal.id());
            }
        }
        dropped.into_iter().for_each(|part| self.cancel_single(part));
        self.stir(id);
    }
}
