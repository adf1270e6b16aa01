//! Making, showing, amending and cancelling reservations.

use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use intertie_api_types::jobs::NewJob;
use intertie_api_types::reservations::{NewReservation, ReservationView, Resize};
use intertie_api_types::site::Page;
use intertie_api_types::states::BookingStatus;
use intertie_core::{Job, JobState, Record, Request, Reserve, Resizing, Site, SubJob, Submission, command};
use intertie_host::clock::now;
use intertie_host::random;
use intertie_protocol::{Contract, JobId, Span, Task, Time};
use tokio::sync::broadcast::Receiver;

use super::access::{Caller, Who};
use super::job_views::portions;
use super::jobs::{changed, gone};
use super::requests::{rejected, request};
use super::{Answer, Failure, Given, Paging, Params, State, complete, page, subleases};
use crate::daemon::{Daemon, Notice};
use crate::tokens::Right;

/// Longer than the state machine takes to give up.
const DECIDED_WITHIN: Duration = Duration::from_secs(180);
const CANCELLED_WITHIN: Duration = Duration::from_secs(10);

/// What a part's contracts have been charged, and what the one in force will be.
fn cost(site: &Site, part: &SubJob) -> u64 {
    let contract = |id| site.entry(id).map(|entry| entry.contract);
    let earlier = |one: &Contract| contract(one.proposal.amends()?.last);
    let charge = |one: Contract| match &one.receipt {
        Some(receipt) => receipt.cost,
        None => {
            let amended = earlier(&one).and_then(|before| Some(before.receipt?.outcome.ended));
            one.proposal.price(part.end - amended.unwrap_or(part.start).max(part.start))
        }
    };
    std::iter::successors(contract(part.contract), earlier)
        .map(charge)
        .reduce(u64::saturating_add)
        .unwrap_or(part.price)
}

fn view(site: &Site, job: &Job) -> ReservationView {
    let (reserve, parts) =
        (job.request.reserve(), || job.parts().filter(|part| part.is_live() || !job.is_live()));
    let state = match job.state {
        JobState::Placed if job.cancelled => BookingStatus::Closing,
        JobState::Placed if job.is_confirmed() => {
            if parts().all(|part| part.started.is_some()) {
                BookingStatus::Open
            } else {
                BookingStatus::Booked
            }
        }
        JobState::Waiting | JobState::Placed => BookingStatus::Booking,
        JobState::Done(_) => BookingStatus::Over,
        JobState::Cancelled(_) => BookingStatus::Cancelled,
        JobState::Failed(_) | JobState::Partial(_) => BookingStatus::Failed,
        JobState::Lost(_) => BookingStatus::Lost,
    };
    let is_whole = matches!(state, BookingStatus::Booked | BookingStatus::Open)
        && job.parts().all(|part| part.is_live());
    let reason = if job.is_live() { site.why_waiting(job).0 } else { job.note.clone() };
    ReservationView {
        id: job.id.to_string(),
        name: job.request.name.clone(),
        user: job.request.user.clone(),
        group: job.request.group.clone(),
        state,
        reason: Some(reason).filter(|reason| !reason.is_empty() && !is_whole),
        start: parts().map(|part| part.start).min().map(|time| time.to_string()),
        end: parts().map(|part| part.end).max().map(|time| time.to_string()),
        cpus: parts().map(|part| part.shape.total().cpus).sum(),
        price: job.parts().fold(0, |sum, part| sum.saturating_add(cost(site, part))),
        profile: reserve.and_then(|one| one.profile.clone()),
        within: job.request.within().map(|id| id.to_string()),
        sublet_by: reserve
            .and_then(|one| one.sublease.as_ref())
            .map(|sublease| site.name_of(sublease.signer())),
        parts: portions(site, job),
        subleases: subleases::of(site, job.id),
    }
}

/// One that is sublet to a group can be seen by all.
fn may_see(caller: &Caller, job: &Job) -> bool {
    caller.owns(&job.request.user) || job.request.reserve().is_some_and(|reserve| reserve.is_shared)
}

pub(super) fn find(daemon: &Daemon, caller: &Caller, typed: &str) -> Result<JobId, Failure> {
    let visible = |record: &Record| matches!(record, Record::Job(job) if may_see(caller, job));
    complete("reservation", typed, |digits| daemon.store.complete(Job::RESERVATION, digits, visible))
        .map(JobId)
}

pub(super) fn find_own(
    daemon: &Daemon,
    caller: &Caller,
    right: Right,
    typed: &str,
) -> Result<JobId, Failure> {
    caller.may(right)?;
    let id = find(daemon, caller, typed)?;
    let job = intertie_core::StoreReader::job(&daemon.store, id).ok_or_else(gone)?;
    let foreign = || Failure::forbidden("only its holder may change a reservation");
    caller.owns(&job.request.user).then_some(id).ok_or_else(foreign)
}

pub(super) async fn look(daemon: &Daemon, id: JobId) -> Answer<ReservationView> {
    daemon.engine.query(move |site| site.job(id).map(|job| Json(view(site, &job)))).await.ok_or_else(gone)
}

pub(super) fn instant(time: jiff::Timestamp) -> Time {
    Time(time.as_millisecond().max(0) as u64)
}

/// Checks what needs no site, and gives the job that it would be if it had a command.
pub(super) fn prepare(daemon: &Daemon, caller: &Caller, asked: NewReservation) -> Result<Asked, Failure> {
    caller.may(Right::Create)?;
    let sublease = asked.sublease.as_deref().map(subleases::from_text).transpose()?;
    let (from, by) = (asked.start.map(instant), asked.start_by.or(asked.start).map_or(Time::NEVER, instant));
    let is_sized =
        asked.cpus.or(asked.memory_bytes).or(asked.gpus).or(asked.time_s).is_some() || asked.nodes.is_some();
    let is_placed = by != Time::NEVER || asked.at.is_some() || asked.split || !asked.parts.is_empty();
    let rules = [
        (
            from.is_none_or(|from| from <= by),
            "the window of starts is empty: its end is before its beginning",
        ),
        (by + Span::seconds(30) >= now(), "that start has passed; write `now` for the present"),
        (
            asked.least_cpus.is_none_or(|least| (1..=asked.cpus.unwrap_or(0)).contains(&least)),
            "a range of CPUs is from 1 or more up to its end",
        ),
        (asked.parts.len() <= 1 || asked.split, "a reservation of several parts needs --split"),
        (
            asked.profile.is_none() || asked.within.is_none() && sublease.is_none(),
            "a sublet has the profile of its reservation",
        ),
        (
            sublease.is_none() || !is_sized && !is_placed && asked.within.is_none(),
            "a sublease gives the size, the site and the times",
        ),
    ];
    rules
        .into_iter()
        .try_for_each(|(holds, cause)| holds.then_some(()).ok_or_else(|| Failure::invalid(cause)))?;
    let job = NewJob {
        name: asked.name,
        vo: asked.vo,
        cpus: asked.cpus.or(sublease.as_ref().map(|one| one.shape.total().cpus)),
        nodes: asked.nodes,
        memory_bytes: asked.memory_bytes,
        gpus: asked.gpus,
        parts: asked.parts,
        constraint: asked.constraint,
        time_s: asked.time_s,
        at: asked.at,
        split: asked.split,
        transit: asked.transit,
        max_price: asked.max_price,
        reservation: asked
            .within
            .map(|typed| find_own(daemon, caller, Right::Create, &typed))
            .transpose()?
            .map(|id| id.to_string()),
        ..NewJob::default()
    };
    let reserve = Reserve {
        from: from.unwrap_or_default(),
        by,
        profile: asked.profile,
        is_shared: job.reservation.is_some(),
        sublease,
    };
    Ok(Asked { key: asked.key, job, reserve, least_cpus: asked.least_cpus })
}

pub(super) struct Asked {
    key: Option<String>,
    job: NewJob,
    reserve: Reserve,
    least_cpus: Option<u64>,
}

impl Asked {
    pub(super) fn request(&self, site: &Site, caller: &Caller) -> Result<Request, Failure> {
        let mut request = request(site, caller, &self.job, None)?;
        let coallocation = request.coallocation.get_or_insert_default();
        (coallocation.reserve, coallocation.least_cpus) = (Some(self.reserve.clone()), self.least_cpus);
        if let Some(sublease) = &self.reserve.sublease {
            request.duration = sublease.duration;
        }
        Ok(request)
    }
}

/// Waits for the state machine's word. `notices` must be from before it was asked.
async fn decided(
    daemon: &Daemon,
    mut notices: Receiver<Notice>,
    id: JobId,
    what: &'static str,
) -> Answer<ReservationView> {
    let word = async {
        loop {
            if let Ok(Notice::Booked(booked, result)) = notices.recv().await
                && booked == id
            {
                return result;
            }
        }
    };
    let unknown = |_| {
        Failure::unanswered(format!(
            "not every site has answered yet; see `intertie reservation show {}`",
            id.short()
        ))
    };
    match tokio::time::timeout(DECIDED_WITHIN, word).await.map_err(unknown)? {
        Ok(()) => look(daemon, id).await,
        Err(refusals) => {
            Err(daemon.engine.query(move |site| Failure::refused_by(site, what, refusals)).await)
        }
    }
}

pub(super) async fn reserve(
    daemon: State,
    caller: Who,
    Given(asked): Given<NewReservation>,
) -> Answer<ReservationView> {
    const REFUSED: &str = "nothing is reserved";
    let (asked, notices) = (prepare(&daemon, &caller, asked)?, daemon.dispatcher.notices.subscribe());
    let enter = move |site: &mut Site| {
        let key = asked.key.clone().unwrap_or_else(|| hex::encode(random::<16>()));
        let submission = Submission { key, request: asked.request(site, &caller)?, task: Task::default() };
        let id = site.execute(now(), submission).map_err(|rejection| rejected(site, rejection, REFUSED))?;
        Ok(view(site, &site.job(id).ok_or_else(gone)?)).map(|view| (id, view))
    };
    match daemon.engine.call(enter).await? {
        (id, view) if view.state == BookingStatus::Booking => decided(&daemon, notices, id, REFUSED).await,
        (_, view) if view.is_over() => {
            let reason = view.reason.map(|reason| format!(": {reason}")).unwrap_or_default();
            Err(Failure::refused(format!("the reservation with this key is {}{reason}", view.state), vec![]))
        }
        (_, view) => Ok(Json(view)),
    }
}

/// Without those that were refused.
pub(super) async fn list(
    daemon: State,
    caller: Who,
    Params(paging): Params<Paging>,
) -> Answer<Page<ReservationView>> {
    caller.may(Right::Read)?;
    let view = move |site: &Site, record| {
        let Record::Job(stored) = record else { return None };
        let job = site.job(stored.id).filter(|job| may_see(&caller, job) && job.parts().next().is_some())?;
        Some(view(site, &job))
    };
    page(&daemon, Job::RESERVATION, paging, view).await
}

pub(super) async fn show(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<ReservationView> {
    caller.may(Right::Read)?;
    look(&daemon, find(&daemon, &caller, &typed)?).await
}

pub(super) async fn cancel(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<ReservationView> {
    let (id, mut notices) =
        (find_own(&daemon, &caller, Right::Cancel, &typed)?, daemon.dispatcher.notices.subscribe());
    daemon.engine.execute(command::Cancel(id)).await;
    let until = tokio::time::Instant::now() + CANCELLED_WITHIN;
    loop {
        let reservation = look(&daemon, id).await?;
        if reservation.is_over() || tokio::time::timeout_at(until, changed(&mut notices, id)).await.is_err() {
            return Ok(reservation);
        }
    }
}

async fn resize(
    daemon: &Daemon,
    caller: &Caller,
    typed: &str,
    resizing: Resizing,
) -> Answer<ReservationView> {
    const REFUSED: &str = "the reservation is not amended";
    let (id, notices) =
        (find_own(daemon, caller, Right::Create, typed)?, daemon.dispatcher.notices.subscribe());
    let ask = move |site: &mut Site| {
        site.execute(now(), command::Resize(id, resizing))
            .map_err(|refusal| Failure::refused_by(site, REFUSED, vec![(site.id(), refusal)]))
    };
    daemon.engine.call(ask).await?;
    decided(daemon, notices, id, REFUSED).await
}

pub(super) async fn extend(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Given(asked): Given<Resize>,
) -> Answer<ReservationView> {
    let (Some(seconds @ 1..), None) = (asked.by_s, asked.cpus) else {
        return Err(Failure::invalid("a reservation is extended by at least 1s, and gets no more CPUs"));
    };
    resize(&daemon, &caller, &typed, Resizing::Longer(Span::seconds(seconds))).await
}

pub(super) async fn shrink(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Given(asked): Given<Resize>,
) -> Answer<ReservationView> {
    resize(&daemon, &caller, &typed, Resizing::Smaller(Span::seconds(asked.by_s.unwrap_or(0)), asked.cpus))
        .await
}
