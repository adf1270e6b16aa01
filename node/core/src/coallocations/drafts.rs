//! A *draft* is the proposals for all the parts of one try, from when they are sent until their permits are signed.

use std::ops::Range;
use std::sync::Arc;

use intertie_policy::{Bug, Demand, is_planted};
use intertie_protocol::{
    Amount, Appointment, Fellow, Hash, JobId, Progress, Proposal, Ranks, Refusal, RuleName, Signed, Span,
    Task, Time, codec,
};

use super::turns::{MOST_TRIES, fail};
use super::{Booker, Coallocations, spec_of};
use crate::consumer::Owner;
use crate::context::Context;
use crate::deadlines::{ANSWER_WITHIN, time_for_permit};
use crate::ids::ContractId;
use crate::interface::{Output, Plan};
use crate::records::{Coallocation, Job, JobState, Request, Role, SubJob};
use crate::timers::Timer;

/// How long before a common start the permits must be signed, and how long before that start the hosts must have
/// acknowledged them.
const PERMIT_MARGIN: Span = Span::seconds(1);
const CONFIRM_MARGIN: Span = Span(250);
/// How long a reservation's hosts have to acknowledge their permits.
const CONFIRM_WITHIN: Span = Span::seconds(30);

pub(super) struct Draft {
    parts: Vec<DraftPart>,
    /// The parts that are cancelled because an amendment shrinks the reservation.
    dropped: Vec<JobId>,
    /// The expected start and end of the co-allocation.
    run: Range<Time>,
    answer_by: Time,
    permit_by: Time,
    refused: Option<(ContractId, Refusal)>,
    /// Whether the draft was proposed without a quote, and without waiting for its turn.
    is_guess: bool,
}

struct DraftPart {
    proposal: Signed<Proposal>,
    /// The sub-job for this part. It is stored only when its permit is signed.
    job: Job,
    /// If this part is an amendment, the sub-job that it is to replace.
    amends: Option<JobId>,
}

/// Returns the task for one part. For a split job, the task says how many ranks `srun` starts in that part.
fn task_of(job: &Job, rank: usize, proposal: &Proposal) -> Arc<Task> {
    let spec = spec_of(job);
    let ranks = job.task.parts.get(if spec.parts.is_empty() { 0 } else { rank }).filter(|_| spec.is_split);
    let Some(&Ranks { cpus, .. }) = ranks else { return job.task.clone() };
    let count = (proposal.shape.total().cpus / u64::from(cpus)).clamp(1, u32::MAX.into()) as u32;
    Arc::new(Task {
        parts: vec![Ranks { count, cpus, nodes: proposal.shape.nodes }],
        ..Task::clone(&job.task)
    })
}

/// Makes the sub-job for one part, and signs its proposal.
fn draft_part(
    with: &mut Booker,
    job: &Job,
    rank: usize,
    mut proposal: Proposal,
    amends: Option<JobId>,
) -> DraftPart {
    let (task, nonce) = (task_of(job, rank, &proposal), with.base.cx.rng.u64(..));
    let id = JobId(Hash::of(&codec::encode(&(job.id, nonce))).0);
    (proposal.job, proposal.nonce, proposal.attempt) = (id, nonce, job.next_attempt());
    proposal.work.iter_mut().for_each(|work| work.task = task.hash());
    // The charter may have changed while the sites were asked, and only the present version is sure to be kept.
    proposal.charter = with.base.vos.cited(proposal.vo);
    with.base.vos.archive_charter(&mut with.base.cx, &proposal);
    let Amount { cpus, memory, gpus } = proposal.shape.total();
    let request = Request {
        demand: Demand::new(cpus, proposal.shape.nodes, Some(memory), gpus),
        duration: proposal.duration,
        at: Some(proposal.host()),
        transit: proposal.hops() > 1,
        rerun: false,
        deliveries: vec![],
        coallocation: None,
        hold: false,
        ..job.request.clone()
    };
    let part = Job {
        task,
        role: Role::SubJob(job.id),
        grouping: Default::default(),
        ..with.jobs.new_job(&with.base.cx, id, request, Task::default())
    };
    DraftPart { proposal: with.base.cx.sign(proposal), job: part, amends }
}

impl Draft {
    /// Returns `None` for a part that is ready. For any other part, returns the time until which the draft waits for it, and
    /// the refusal that applies after that time.
    fn obstacle(&self, with: &Booker, id: ContractId) -> Option<(Time, Refusal)> {
        let late = |rule, reason: &str| Refusal::later(rule, reason, None);
        if let Some((_, refusal)) = self.refused.as_ref().filter(|(contract, _)| *contract == id) {
            return Some((Time(0), refusal.clone()));
        }
        if let Some(receipt) = with.base.look_up(id).and_then(|entry| entry.contract.receipt) {
            return Some((Time(0), late(RuleName::SiteLapsed, &receipt.outcome.note)));
        }
        match with.consumer.progress(id) {
            Some(Progress::Ready) if with.base.cx.now < self.permit_by => None,
            Some(_) => {
                Some((self.permit_by, late(RuleName::SiteSlow, "it was not ready in time for the start")))
            }
            None => Some((
                self.answer_by.min(self.permit_by),
                late(RuleName::SiteSilent, "it did not answer in time"),
            )),
        }
    }
}

impl Coallocations {
    pub(super) fn propose_plan(
        &mut self,
        with: &mut Booker,
        job: &Job,
        Plan { start, finish, parts }: Plan,
    ) -> Result<(), Refusal> {
        let parts = parts.into_iter().map(|proposal| (proposal, None)).collect();
        self.propose_parts(with, job, start..finish, parts, vec![])
    }

    /// Sends the proposals for all parts. In `parts`, a proposal that is an amendment comes with the sub-job that it
    /// replaces.
    pub(super) fn propose_parts(
        &mut self,
        with: &mut Booker,
        job: &Job,
        run: Range<Time>,
        parts: Vec<(Proposal, Option<JobId>)>,
        dropped: Vec<JobId>,
    ) -> Result<(), Refusal> {
        let now = with.base.cx.now;
        with.base.vos.check_quota_of(
            &job.request,
            &parts.iter().map(|(part, _)| part).collect::<Vec<_>>(),
            now,
        )?;
        let answer_by =
            now + ANSWER_WITHIN * parts.iter().map(|(part, _)| part.hops()).max().unwrap_or(1) as u64;
        let mut permit_by = now + time_for_permit(job.request.input_bytes());
        if job.request.reserve().is_none() {
            permit_by = permit_by.min(if parts.len() > 1 {
                run.start - PERMIT_MARGIN
            } else {
                run.start + Appointment::LEEWAY
            });
        }
        let mut draft =
            Draft { parts: vec![], dropped, run, answer_by, permit_by, refused: None, is_guess: false };
        for (rank, (proposal, amends)) in parts.into_iter().enumerate() {
            let part = draft_part(with, job, rank, proposal, amends);
            with.consumer.propose(
                &mut with.base.cx,
                part.proposal.clone(),
                Owner::Coallocation(job.id),
                None,
            );
            draft.parts.push(part);
        }
        self.drafts.insert(job.id, draft);
        with.base.cx.wake(Timer::Coallocation(job.id));
        Ok(())
    }

    pub(super) fn mark_as_guess(&mut self, id: JobId) {
        self.drafts.entry(id).and_modify(|draft| draft.is_guess = true);
    }

    /// Notes that a host has refused the proposal for one part.
    pub(crate) fn on_refused(&mut self, cx: &mut Context, id: JobId, contract: ContractId, refusal: Refusal) {
        self.drafts.entry(id).and_modify(|draft| draft.refused = Some((contract, refusal)));
        cx.wake(Timer::Coallocation(id));
    }

    pub(super) fn abandon_draft(&mut self, with: &mut Booker, id: JobId) {
        for DraftPart { proposal, .. } in self.drafts.remove(&id).into_iter().flat_map(|draft| draft.parts) {
            with.consumer.disown(with.base, proposal.provider, proposal.id());
        }
    }

    /// Signs the permits if all parts are ready, and gives the draft up if any part has failed.
    pub(super) fn review_draft(&mut self, with: &mut Booker, id: JobId) {
        let (draft, now) = (&self.drafts[&id], with.base.cx.now);
        let obstacle =
            |part: &DraftPart| Some((draft.obstacle(with, part.proposal.id())?, part.proposal.clone()));
        let obstacles: Vec<_> = draft.parts.iter().filter_map(obstacle).collect();
        // A refusal says more than a part that is merely late.
        let refused = obstacles.iter().rfind(|((until, _), _)| *until == Time(0));
        if let Some(((_, refusal), proposal)) =
            refused.or(obstacles.iter().find(|((until, _), _)| *until <= now))
        {
            if is_planted(Bug::PartRefused)
                && obstacles.len() < draft.parts.len()
                && draft.parts[0].amends.is_none()
            {
                let is_ready =
                    |part: &DraftPart| obstacles.iter().all(|(_, failed)| *failed != part.proposal);
                self.drafts.entry(id).and_modify(|draft| draft.parts.retain(is_ready));
                return self.commit(with, id);
            }
            return self.fail_draft(with, id, Some(proposal), refusal.clone());
        }
        if let Some(next) = obstacles.iter().map(|((until, _), _)| *until).min() {
            with.base.cx.timers.no_later_than(Timer::Coallocation(id), next);
            // Once the hosts' calendars show all the parts, the next co-allocation can be booked while the inputs travel.
            if draft.parts.iter().all(|part| with.consumer.progress(part.proposal.id()).is_some()) {
                self.step_aside(&mut with.base.cx, with.jobs.job(id));
            }
            return;
        }
        let parts: Vec<_> = draft.parts.iter().map(|part| &*part.proposal).collect();
        match with.base.vos.check_quota_of(&with.jobs.job(id).request, &parts, now) {
            Ok(()) => {
                with.base.vos.forget_shortfall(&mut with.base.cx, id);
                self.commit(with, id)
            }
            Err(refusal) => self.fail_draft(with, id, None, refusal),
        }
    }

    fn fail_draft(&mut self, with: &mut Booker, id: JobId, part: Option<&Proposal>, refusal: Refusal) {
        const LACK_OF_ROOM: [RuleName; 7] = [
            RuleName::PoolBusy,
            RuleName::PoolKeep,
            RuleName::PoolLend,
            RuleName::AgreementAtOnce,
            RuleName::SiteCap,
            RuleName::ProfileBusy,
            RuleName::SitePrice,
        ];
        const LACK_OF_TIME: [RuleName; 4] =
            [RuleName::SiteClock, RuleName::SiteSlow, RuleName::SiteSilent, RuleName::ProfilePad];
        let is_guess = self.drafts[&id].is_guess;
        self.abandon_draft(with, id);
        let refusals = vec![(part.map_or(with.base.cx.me, Proposal::host), refusal.clone())];
        if is_guess && refusal.rule == RuleName::SiteSilent {
            return fail(with, id, refusals);
        } else if is_guess {
            return with.base.cx.wake(Timer::Coallocation(id));
        }
        // If the co-allocation is not waiting, it is a booked reservation whose amendment has failed.
        let Some(pending) = self.waiting.get_mut(&id) else {
            return with.base.cx.emit(Output::Booked(id, Err(refusals)));
        };
        if let Some(part) = part {
            pending.collisions += 1;
            if refusal.is_by_any(&LACK_OF_TIME) {
                pending.lapses += 1;
            } else if !refusal.is_by_any(&LACK_OF_ROOM) || pending.collisions > MOST_TRIES / 2 {
                pending.shunned.insert((part.host(), part.pool.clone()));
                pending.grudges.extend(refusals.clone());
            }
        }
        self.set_back(with, id, refusals);
    }

    /// Signs the permits of all parts in one batch.
    fn commit(&mut self, with: &mut Booker, id: JobId) {
        let Draft { parts, dropped, run, .. } = self.drafts.remove(&id).expect("it has a draft");
        self.let_go(with, id);
        let (job, now) = (with.jobs.job(id), with.base.cx.now);
        let (is_new, is_job) = (job.state == JobState::Waiting, job.request.reserve().is_none());
        let fellow = |DraftPart { proposal, .. }: &DraftPart| Fellow {
            site: with
                .base
                .peers
                .name_of(proposal.host())
                .parse()
                .expect("a site's name, or its id, is a name"),
            hosts: with.base.contracts.entry(proposal.id()).contract.last_grant().hosts.clone(),
            shape: proposal.shape,
        };
        let fellows: Vec<_> = parts.iter().filter(|_| is_job && spec_of(job).is_split).map(fellow).collect();
        let mut booked = Vec::new();
        for (rank, DraftPart { proposal, job, amends }) in (0..).zip(parts) {
            with.jobs.add_sub_job(job);
            with.jobs.permit(with.base, with.consumer, proposal.id(), rank, fellows.clone());
            with.consumer.deliver_permit(with.base, proposal.id());
            booked.push(SubJob::placed(
                &proposal,
                if is_job { run.start } else { proposal.not_before },
                amends,
            ));
        }
        let first = booked.first().and_then(|part| with.jobs.job(part.job).attempt.clone());
        let job = with.jobs.edit(id);
        if is_new {
            let confirm_by = match is_job {
                true => {
                    (booked.len() > 1).then(|| (run.start - CONFIRM_MARGIN).min(now + CONFIRM_WITHIN * 4))
                }
                false => Some(now + CONFIRM_WITHIN),
            };
            (job.state, job.attempt, job.note) = (JobState::Placed, first, String::new());
            *job.coallocation_mut() =
                Coallocation { parts: booked, confirm_by, is_called_off: false, finish: run.end };
        } else {
            if booked.is_empty() {
                with.base.cx.emit(Output::Booked(id, Ok(())));
            }
            job.coallocation_mut().parts.retain(|part| !dropped.contains(&part.job));
            job.coallocation_mut().parts.extend(booked);
        }
        for part in dropped {
            with.jobs.cancel(with.base, with.consumer, part);
        }
        with.base.cx.wake(Timer::Coallocation(id));
    }
}

impl SubJob {
    fn placed(proposal: &Signed<Proposal>, start: Time, amends: Option<JobId>) -> Self {
        Self {
            job: proposal.job,
            contract: proposal.id(),
            site: proposal.host(),
            pool: proposal.pool.clone(),
            shape: proposal.shape,
            start,
            end: start + proposal.duration,
            price: proposal.price(proposal.duration),
            amends,
            state: JobState::Placed,
            started: None,
            ending: None,
            note: String::new(),
        }
    }
}
