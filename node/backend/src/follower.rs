//! One job at a batch system, from handing it over to collecting what it has left.

mod ending;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use intertie_host::clock::now;
use intertie_protocol::{Ending, Hash, Outcome, Outlook, Refusal, RuleName, Span, Time, Wish};
use intertie_runner::order::{KILL_GRACE, Order};
use intertie_runner::wrapper::folder::Folder;
use intertie_runner::wrapper::leave_out;

use super::batch::Batch;
use super::system::{Booked, Fate, Followed, Job, Placement, Record, Stage, System};
use super::{PACKING, User, on_disk, pause};

/// Submissions that a batch system which answers has refused or forgotten.
const MOST_SUBMISSIONS: u32 = 3;
const TOO_LATE: &str = "did not start it within its start window";

struct Follower<'a> {
    batch: &'a Batch,
    job: Arc<Job>,
    /// Only a survey that was begun after this says anything new.
    known_until: Instant,
    submissions: u32,
    /// The batch system's last word on why the job has not started.
    cause: String,
    is_refused: bool,
    /// What has last kept the job from starting, if that was the batch system's decision and no fault of the site's.
    obstacle: Option<Refusal>,
    /// Whether that decision stands, so that the job is not kept in the queue or submitted again.
    is_turned_away: bool,
    /// Why the batch system has put the job on hold, if it has.
    hold: Option<String>,
    started: Option<Time>,
    /// Until when it has surely run, less the time for which the batch system has suspended it.
    last_seen_running: Time,
    suspended: Span,
    /// When its wrapper was first told to end it.
    terminated: Option<Time>,
}

pub(super) async fn follow(
    batch: &Arc<Batch>,
    contract: Hash,
    mut order: Order,
    placement: Placement,
    started: impl FnOnce(Time),
) -> Outcome {
    let (private, booking) = (Folder::of(&batch.host.site, contract), &placement.booking);
    (order.amount, order.is_one_node) = (booking.shape.each, true);
    let booked = (!booking.hosts.is_empty()).then(|| Booked {
        pool: booking.pool.name.clone(),
        nodes: booking.nodes.clone(),
        each: booking.shape.each,
        gpu_kind: placement.gpu_kind.clone(),
    });
    batch.state().followed.insert(contract, Followed { booked, user: placement.user.clone(), id: None });
    let mut started = Some(started);
    let mut announce = |time| started.take().map_or((), |started| started(time));
    let outcome = loop {
        let attempt = async {
            if let Some(outcome) = on_disk(&private, Folder::outcome).await? {
                return Ok(outcome);
            }
            let (spool, limit) = (batch.spool.of(contract), order.output_limit);
            let outcome = match Follower::begin(batch, contract, &order, &placement).await? {
                Ok(follower) => follower.until_over(&mut announce).await,
                Err(why) => Outcome::bare(Ending::NotStarted, now(), &why),
            };
            anyhow::Ok(on_disk(&private, move |private| spool.collect(private, outcome, limit)).await?)
        };
        match attempt.await {
            Ok(outcome) => break outcome,
            Err(error) => pause(contract, "collect", error).await,
        }
    };
    outcome.started.map(announce);
    if let Some(deputy) = placement.user.as_ref().and_then(User::deputy).cloned() {
        on_disk(&batch.spool.of(contract), move |spool| spool.clear(&deputy)).await.ok();
    }
    // The job is a stray from now on, and is dismissed once its receipt is signed.
    batch.state().followed.remove(&contract);
    batch.wanted.notify_one();
    outcome
}

impl<'a> Follower<'a> {
    /// The inner error says why the job will never start.
    async fn begin(
        batch: &'a Batch,
        contract: Hash,
        order: &Order,
        placement: &Placement,
    ) -> Result<Result<Self, String>> {
        let (spool, private) = (batch.spool.of(contract), Folder::of(&batch.host.site, contract));
        // The daemon's own folder is made before the job is first submitted. The spool may only be unmounted.
        let is_new = spool.owner().is_none() && !private.exists()?;
        let user = loop {
            let latest = batch.latest.borrow().clone();
            if is_new && *batch.state().wish(contract).borrow() != Wish::Run {
                return Ok(Err("cancelled before it started".into()));
            }
            let survey = latest.as_ref().map(|(begun, report)| (*begun, &**report));
            let leased = placement.is_leased.then(|| batch.state().leases.take(contract, survey));
            match leased {
                Some(Some(account)) => break account,
                Some(None) if is_new && now() > order.start_by => {
                    return Ok(Err("no account came free for it".into()));
                }
                Some(None) if is_new => {}
                // It was submitted before the admin named a user for guests.
                None if placement.user.is_none() && spool.owner() == Some(User::own().uid) => {
                    break User::own();
                }
                _ => break placement.user.as_ref().unwrap_or(&batch.tools.user).clone(),
            }

            tokio::time::sleep(Duration::from_millis(200)).await;
        };
        let job = Job {
            contract,
            order: order.clone(),
            placement: placement.clone(),
            user,
            spool,
            private,
            program: batch.program.clone(),
        };
        let mut follower = Self {
            batch,
            job: Arc::new(job),
            known_until: Instant::now(),
            submissions: 0,
            cause: String::new(),
            is_refused: false,
            obstacle: None,
            is_turned_away: false,
            hold: None,
            started: None,
            last_seen_running: Time(0),
            suspended: Span::ZERO,
            terminated: None,
        };
        if is_new && let Err(error) = batch.stage(&follower.job).await {
            return Ok(Err(format!("the site could not write to its spool: {error}")));
        }
        on_disk(&follower.job, |job| job.private.create().and_then(|()| job.private.sync_entry())).await?;
        if is_new {
            follower.submit().await;
        }
        Ok(Ok(follower))
    }

    async fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn System, &Job) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let job = self.job.clone();
        self.batch.ask(move |system| call(system, &job)).await
    }

    /// A failure may have been a refusal, an outage or a lost answer. The next survey tells which.
    async fn submit(&mut self) {
        let submitted = self.ask(|system, job| system.submit(job)).await;
        self.is_refused = submitted.is_err();
        if let Err(error) = submitted {
            self.cause = format!("{error:#}");
            self.obstacle = self.batch.system.refusal_in(&error).map(|refusal| {
                match self.job.placement.is_leased && self.batch.bars_account(self.job.user.uid, &refusal) {
                    true => Refusal::later(RuleName::BatchLater, refusal.reason, None),
                    false => refusal,
                }
            });
            self.is_turned_away = self.obstacle.is_some();
            self.batch.wanted.notify_one();
        }
        (self.submissions, self.known_until) = (self.submissions + 1, Instant::now());
    }

    async fn until_over(mut self, announce: &mut impl FnMut(Time)) -> Outcome {
        let (contract, mut surveys) = (self.job.contract, self.batch.latest.subscribe());
        let mut wishes = self.batch.state().wish(contract).subscribe();
        let (begun, mut is_barred) = (Instant::now(), false);
        loop {
            let wish = *wishes.borrow_and_update();
            let survey = surveys.borrow_and_update().clone().filter(|(begun, _)| *begun > self.known_until);
            let records = survey.map(|(begun, report)| {
                self.known_until = begun;
                report.jobs.get(&contract).cloned().unwrap_or_default()
            });
            let is_too_late = wish != Wish::Run || now() > self.job.order.start_by || self.is_turned_away;
            let must_not_start = self.started.is_none() && is_too_late;
            if must_not_start && (!is_barred || records.is_some()) {
                let why = self.why_not_started(wish);
                is_barred = self.ask(move |system, job| system.withdraw(job, &why)).await.is_ok();
                self.batch.wanted.notify_one();
            }
            match self.look(wish, records).await {
                Ok(Some(outcome)) => {
                    let outcome = self.conclude(outcome, wish).await;
                    if outcome.ending == Ending::NotStarted && self.job.placement.user.is_some() {
                        self.clear_from_queue().await;
                    }
                    return outcome;
                }
                Ok(None) => self.started.into_iter().for_each(&mut *announce),
                Err(error) => pause(contract, "follow", error).await,
            }
            // A short job is noticed soon, and a long one costs little.
            let gap = (begun.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_secs(2));
            tokio::select! {
                () = tokio::time::sleep(gap) => {}
                Ok(()) = surveys.changed() => {}
                Ok(()) = wishes.changed() => self.batch.wanted.notify_one(),
            }
        }
    }

    /// A job under its user's name that has been withdrawn would wait on, since no later sweep could cancel it.
    async fn clear_from_queue(&self) {
        let cancel = |system: &dyn System, job: &Job| {
            let ids: Vec<_> =
                system.find(job)?.into_iter().filter(Record::is_live).map(|record| record.id).collect();
            if ids.is_empty() { Ok(()) } else { system.cancel(Some(&job.user), &ids) }
        };
        self.ask(cancel).await.ok();
    }

    fn why_not_started(&self, wish: Wish) -> String {
        let cause = if self.cause.is_empty() { String::new() } else { format!(": {}", self.cause) };
        match wish {
            Wish::Run if now() > self.job.order.start_by => {
                format!("{} {TOO_LATE}{cause}", self.batch.system.manner().capabilities.name())
            }
            Wish::Run => format!("{} did not take it{cause}", self.batch.system.manner().capabilities.name()),
            _ => "cancelled before it started".into(),
        }
    }

    /// `records` are those of a survey that has not been looked at yet.
    async fn look(&mut self, wish: Wish, mut records: Option<Vec<Record>>) -> Result<Option<Outcome>> {
        if records.as_ref().is_some_and(Vec::is_empty) && self.job.user.deputy().is_some() {
            records = Some(self.ask(|system, job| system.find(job)).await?);
        }
        let (started, outcome) =
            on_disk(&self.job, |job| Ok((job.spool.started(), job.spool.outcome()))).await?;
        self.started = self.started.or(started);
        let live: Vec<_> = records.iter().flatten().filter(|record| record.is_live()).cloned().collect();
        // Files that are sent back arrive in no set order.
        let is_whole = !self.batch.capabilities().transfers_files || records.is_some() && live.is_empty();
        if let Some(outcome) = outcome.filter(|_| is_whole) {
            return Ok(Some(outcome));
        }
        let Some(records) = records else { return Ok(None) };
        let is_gone = self.job.spool.owner().is_none();
        if live.is_empty() && is_gone {
            let is_over = now() > self.surely_over()
                || records.iter().any(|record| matches!(record.stage, Stage::Over(Some(_))));
            return Ok(is_over
                .then(|| Outcome::bare(Ending::Lost, now(), "its folder has gone from the site's spool")));
        } else if live.is_empty() {
            return self.inquest(wish, records).await;
        }
        self.is_refused = false;
        match live[0].stage {
            Stage::Active(since) => self.started = self.started.or(since),
            _ => self.cause = live[0].words.clone(),
        }
        if live[0].stage == Stage::Held && !live[0].words.is_empty() {
            self.hold = Some(live[0].words.clone());
        }
        self.suspended = live[0].run.map_or(Span::ZERO, |run| run.suspended);
        let seen_at = now() - Span(self.known_until.elapsed().as_millis() as u64);
        self.last_seen_running = self.started.map_or(Time(0), |_| seen_at - self.suspended);
        if !self.is_turned_away {
            self.heed_obstacle(&live).await?;
        }
        match wish {
            Wish::Cancel => {
                let is_patient = self.started.is_some()
                    && now() < *self.terminated.get_or_insert(now()) + self.job.order.grace + PACKING;
                let ids: Vec<_> = live.into_iter().map(|record| record.id).collect();
                self.ask(move |system, job| match is_patient {
                    true => system.terminate(&job.user, &ids),
                    false => system.cancel(Some(&job.user), &ids),
                })
                .await?
            }
            _ if live.iter().any(|record| record.stage == Stage::Held) => {
                self.ask(move |system, job| system.tend(job, &live)).await?
            }
            _ => {}
        }
        Ok(None)
    }

    async fn heed_obstacle(&mut self, live: &[Record]) -> Result<()> {
        let obstacles = live.iter().filter_map(|record| record.obstacle.clone());
        self.obstacle = obstacles.max_by_key(|obstacle| obstacle.outlook == Outlook::Never);
        if let Some(refusal) = self.obstacle.take_if(|obstacle| obstacle.outlook == Outlook::Never) {
            let (records, asked) = (live.to_vec(), refusal.clone());
            self.is_turned_away = !self.ask(move |system, job| system.rescue(job, &records, &asked)).await?;
            self.obstacle = self.is_turned_away.then_some(refusal);
            self.known_until = Instant::now();
        }
        Ok(())
    }

    fn surely_over(&self) -> Time {
        self.started.unwrap_or(self.job.order.start_by) + self.job.order.duration + KILL_GRACE * 2
    }

    async fn inquest(&mut self, wish: Wish, records: Vec<Record>) -> Result<Option<Outcome>> {
        let order = &self.job.order;
        let may_submit = self.submissions < MOST_SUBMISSIONS && !self.is_turned_away;
        let may_start = wish == Wish::Run && now() <= order.start_by && may_submit;
        let (ending, note) = match self.ask(move |system, job| system.inquest(job, &records)).await? {
            Fate::Unsubmitted if self.started.is_some() => return Err(anyhow!("its claim has gone")),
            Fate::Unsubmitted if may_start => {
                self.submit().await;
                return Ok(None);
            }
            Fate::Unsubmitted => {
                let why = self.why_not_started(wish);
                return self.ask(move |system, job| system.withdraw(job, &why)).await.map(|()| None);
            }
            Fate::Refused(refusal) => {
                self.obstacle = Some(refusal);
                return Ok(None);
            }
            Fate::Vanished(_) if now() < self.surely_over() => return Ok(None),
            Fate::Vanished(note) => (Ending::Lost, note),
            Fate::Ended(Ending::NotStarted, _) if wish != Wish::Run || now() > order.start_by => {
                (Ending::NotStarted, self.why_not_started(wish))
            }
            Fate::Ended(ending, note) => (ending, note),
        };
        // The inquest has written to the folder, so a file system that caches its entries shows them afresh.
        let recorded = on_disk(&self.job, |job| Ok(job.spool.outcome())).await?;
        let found = Outcome { started: self.started, ..Outcome::bare(ending, now(), &note) };
        Ok(Some(recorded.unwrap_or(leave_out(self.suspended, found))))
    }
}
