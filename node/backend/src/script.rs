//! A user's own script in Slurm, for as long as one contract lasts. No wrapper runs, so Slurm's record is all there is.
//!
//! The script is in Slurm's queue already, on hold. The contract releases it, and if the contract ends first, the script is
//! put on hold again. It keeps its one id throughout, so it starts at most once, and jobs that depend on it go on waiting.

pub(super) mod unreleased;

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use intertie_core::{JUST_SUBMITTED, STAYS_AWAY, SlurmId};
use intertie_host::clock::now;
use intertie_protocol::{Ending, Hash, Outcome, Outlook, Refusal, Span, Time, Wish};
use intertie_runner::order::Order;
use intertie_runner::wrapper::folder::Folder;
use intertie_runner::wrapper::leave_out;

use super::batch::Batch;
use super::system::{Followed, Job, Placement, Record, Stage};
use super::{Start, Tools, Turn, User, on_disk, pause};
use crate::ErrandLimit;

/// Exists once the site has told Slurm to release the job.
const RELEASED: &str = "released";
/// A shell's status for a command that cannot be run.
const REFUSED: Ending = Ending::Exited(126);
/// A failure of `sacct` is put up with for so long, before a job that Slurm's queue lacks counts as lost.
const ACCOUNTING_WITHIN: Duration = Duration::from_secs(600);
/// Slurm shows a job that has run for longer than this after its end, unless its `MinJobAge` has been lowered.
pub(super) const SHOWN_FOR: Duration = Duration::from_secs(60);

/// So often, a second apart, the accounting is asked for a job that has just ended.
const ACCOUNTING_LOOKS: u32 = 10;

static CALLS: ErrandLimit = ErrandLimit::new();

struct Script<'a> {
    batch: &'a Batch,
    id: SlurmId,
    job: Arc<Job>,
    started: Option<Time>,
    /// Whether the site has put the job on hold in order to end the contract.
    is_withdrawn: bool,
    /// A survey that was begun before this may be out of date.
    known_until: Instant,
    /// When Slurm last showed the job as held.
    seen_held: Option<Instant>,
    /// Its place in the order of releases, until it has been released once.
    turn: Option<Turn>,
    unaccounted_since: Option<Instant>,
    /// Since when Slurm has shown that it would never start the job.
    hopeless_since: Option<Time>,
    /// Why the site has cancelled the job for that.
    refusal: Option<String>,
}

async fn as_user<T: Send + 'static>(
    batch: &Batch,
    user: &User,
    call: impl FnOnce(&Tools, &User) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (tools, user, _turn) = (batch.tools.clone(), user.clone(), CALLS.take(user.uid).await?);
    batch.ask(move |_| call(&tools, &user)).await
}

pub(super) async fn command(batch: &Batch, user: &User, line: &[&str]) -> Result<()> {
    let line: Vec<_> = line.iter().map(ToString::to_string).collect();
    as_user(batch, user, move |tools, user| tools.run(Some(user), &line, "").map(drop)).await
}

pub(super) async fn find(batch: &Batch, user: &User, ids: Vec<SlurmId>) -> Result<Vec<Option<Record>>> {
    let (user, _turn) = (user.clone(), CALLS.take(user.uid).await?);
    batch.ask(move |system| system.find_scripts(&user, &ids)).await
}

async fn accounted(batch: &Batch, user: &User, id: SlurmId) -> Result<Option<(Record, Span)>> {
    let (user, _turn) = (user.clone(), CALLS.take(user.uid).await?);
    batch.ask(move |system| system.accounted(&user, id)).await
}

/// Returns the CPU time of a job that is over, or none if the accounting lacks it. That may take a moment to hear of the end.
pub(super) async fn cpu_time(batch: &Batch, user: &User, id: SlurmId) -> Span {
    for _ in 0..ACCOUNTING_LOOKS {
        match accounted(batch, user, id).await {
            Ok(Some((record, used))) if !record.is_live() => return used,
            Ok(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            Err(_) => break,
        }
    }
    Span::ZERO
}

pub(super) async fn follow(
    batch: &Batch,
    id: SlurmId,
    contract: Hash,
    order: Order,
    placement: Placement,
    turn: Option<Turn>,
    tell: impl Fn(Start),
) -> Outcome {
    let user = placement.user.clone().expect("a user's own script has a user");
    let (spool, private) = (batch.spool.of(contract), Folder::of(&batch.host.site, contract));
    let job = Job { contract, order, placement, user, spool, private, program: String::new() };
    let mut script = Script {
        batch,
        id,
        job: Arc::new(job),
        started: None,
        is_withdrawn: false,
        known_until: Instant::now(),
        seen_held: batch.state().inspected,
        turn,
        unaccounted_since: None,
        hopeless_since: None,
        refusal: None,
    };
    let outcome = loop {
        match script.until_over(&tell).await {
            Ok(outcome) => break outcome,
            Err(error) => pause(contract, "follow", error).await,
        }
    };
    let mut state = batch.state();
    state.followed.remove(&contract);
    state.wishes.remove(&contract);
    outcome
}

impl Script<'_> {
    fn wish(&self) -> Wish {
        *self.batch.state().wish(self.job.contract).borrow()
    }

    /// Whether the job may no longer start under this contract.
    fn is_too_late(&self) -> bool {
        self.wish() != Wish::Run || now() > self.job.order.start_by
    }

    async fn scontrol(&mut self, verb: &str) -> Result<()> {
        let done = command(self.batch, &self.job.user, &["scontrol", verb, &self.id.to_string()]).await;
        // A release that has failed may still have had its effect.
        self.known_until = Instant::now();
        done
    }

    /// An empty name takes the job out of its reservation.
    async fn set_reservation(&self, name: &str) -> Result<()> {
        let line = ["scontrol", "update", &format!("JobId={}", self.id), &format!("ReservationName={name}")];
        command(self.batch, &self.job.user, &line).await
    }

    async fn accounted(&self) -> Result<Option<(Record, Span)>> {
        accounted(self.batch, &self.job.user, self.id).await
    }

    async fn until_over(&mut self, tell: &impl Fn(Start)) -> Result<Outcome> {
        let private = self.job.private.clone();
        if let Some(outcome) =
            on_disk(&private, |private| private.create().and_then(|()| private.outcome())).await?
        {
            return Ok(outcome);
        }
        let outcome = self.watch(tell).await?;
        Ok(on_disk(&private, move |private| private.record(&outcome).map(|()| outcome)).await?)
    }

    async fn watch(&mut self, tell: &impl Fn(Start)) -> Result<Outcome> {
        let (contract, mut surveys) = (self.job.contract, self.batch.latest.subscribe());
        let followed = Followed { booked: None, user: Some(self.job.user.clone()), id: Some(self.id) };
        self.batch.state().followed.insert(contract, followed);
        self.known_until = Instant::now();
        let mut wishes = self.batch.state().wish(contract).subscribe();
        // The first release comes at once. Later a failure must not keep the job's end from being seen.
        let turn = self.turn.take();
        if let Some(turn) = &turn {
            turn.come().await;
        }
        self.steer().await.ok();
        drop(turn);
        loop {
            tokio::select! {
                Ok(()) = surveys.changed() => {}
                Ok(()) = wishes.changed() => self.batch.wanted.notify_one(),
            }
            let survey = surveys.borrow_and_update().clone().filter(|(begun, _)| *begun > self.known_until);
            if let Some((_, report)) = survey {
                let record = match report.scripts.get(&contract) {
                    Some(record) => Some(record.clone()),
                    None => self.look_up().await?,
                };
                if let Some(outcome) = self.consider(record, tell).await {
                    return Ok(outcome);
                }
            }
            if let Err(error) = self.steer().await {
                pause(contract, "steer", error).await;
            }
        }
    }

    /// Gives the contract's outcome if this record, or the lack of one, shows that it is over.
    async fn consider(&mut self, record: Option<Record>, tell: &impl Fn(Start)) -> Option<Outcome> {
        let Some(record) = record else { return Some(self.vanished()) };
        // A job whose nodes are still powering up has them already, and an obstacle.
        if let Some(run) = record.run.filter(|_| self.started.is_none() && record.obstacle.is_none()) {
            self.started = Some(run.started);
            tell(Start { at: run.started, number: record.id.parse().ok() });
        }
        if !record.is_live() {
            return Some(self.outcome(record).await);
        }
        self.heed(record.obstacle.clone()).await;
        let is_held = self.started.is_none() && (record.stage == Stage::Held || self.is_withdrawn);
        self.seen_held = is_held.then(Instant::now);
        if !is_held || !self.is_too_late() {
            return None;
        }
        if self.job.placement.reservation.is_some() {
            // Slurm deletes no reservation that a waiting job names.
            self.set_reservation("").await.ok();
        }
        let why = match self.wish() {
            Wish::Run => "Slurm did not start it in time",
            _ => "cancelled before it started",
        };
        Some(Outcome::bare(Ending::NotStarted, now(), why))
    }

    /// Cancels a job that Slurm would never start. One that has waited for a while outlasts a limit that is soon lifted.
    /// The job may start just before the cancel, so only a later survey tells how it has ended.
    async fn heed(&mut self, obstacle: Option<Refusal>) {
        let Some(refusal) =
            obstacle.filter(|refusal| refusal.outlook == Outlook::Never && !self.is_too_late())
        else {
            return self.hopeless_since = None;
        };
        let since = *self.hopeless_since.get_or_insert(now());
        if since < self.job.placement.booking.start + JUST_SUBMITTED || since + STAYS_AWAY < now() {
            unreleased::discard(self.batch, &self.job.user, self.id, false).await.ok();
            self.refusal = Some(refusal.reason);
        }
    }

    /// `scancel` leaves no record of a task that has never been released.
    fn vanished(&self) -> Outcome {
        if let Some(why) = self.refusal.as_ref().filter(|_| self.started.is_none()) {
            return Outcome::bare(REFUSED, now(), why);
        }
        let was_just_held = self.seen_held.is_some_and(|at| at.elapsed() < SHOWN_FOR);
        if self.id.index.is_some() && was_just_held && !self.job.private.beside(RELEASED).exists() {
            return Outcome::bare(
                Ending::Cancelled,
                now(),
                &format!("its task {} was cancelled in Slurm", self.id),
            );
        }
        let lost = Outcome::bare(Ending::Lost, now(), &format!("Slurm has forgotten its job {}", self.id));
        Outcome { started: self.started, ..lost }
    }

    /// For a job that the survey lacks: it may be hidden from the daemon, or so long over that only the accounting has it.
    async fn look_up(&mut self) -> Result<Option<Record>> {
        if let Some(Some(record)) = find(self.batch, &self.job.user, vec![self.id]).await?.pop() {
            return Ok(Some(record));
        }
        match self.accounted().await {
            Err(error)
                if self.unaccounted_since.get_or_insert(Instant::now()).elapsed() < ACCOUNTING_WITHIN =>
            {
                Err(error)
            }
            // The accounting may still list a cancelled task among those of its array that wait.
            found => Ok(found.ok().flatten().map(|(record, _)| record).filter(|record| !record.is_live())),
        }
    }

    /// Passes on what the user wishes. A hold that the user has set in Slurm itself is left alone.
    async fn steer(&mut self) -> Result<()> {
        let marker = self.job.private.beside(RELEASED);
        if self.started.is_some() {
            if self.wish() == Wish::Cancel {
                command(self.batch, &self.job.user, &["scancel", "--quiet", &self.id.to_string()]).await?;
            } else if std::mem::take(&mut self.is_withdrawn) {
                // It has started just before the hold, which would otherwise catch it if Slurm requeued it.
                self.scontrol("release").await?;
            }
        } else if self.is_too_late() {
            if !self.is_withdrawn {
                self.scontrol("uhold").await?;
                self.is_withdrawn = true;
                self.batch.wanted.notify_one();
            }
        } else if !marker.exists() && self.refusal.is_none() {
            let job = self.job.clone();
            if let Some(name) = self.batch.ask(move |system| system.admit(&job)).await? {
                self.set_reservation(&name).await?;
            }
            self.scontrol("release").await?;
            fs::write(marker, "")?;
        }
        Ok(())
    }

    async fn outcome(&self, Record { stage, words, run, .. }: Record) -> Outcome {
        let note = format!("Slurm ended its job {} as {words}", self.id);
        let Some(run) = run else {
            if let Some(why) = &self.refusal {
                return Outcome::bare(REFUSED, now(), why);
            }
            let is_cancelled = stage == Stage::Over(Some(Ending::Cancelled));
            return Outcome::bare(if is_cancelled { Ending::Cancelled } else { REFUSED }, now(), &note);
        };
        let (ending, note) = match stage {
            _ if words.starts_with("COMPLETED")
                || words.starts_with("FAILED") && run.status != Ending::Exited(0) =>
            {
                (run.status, String::new())
            }
            Stage::Over(Some(ending @ (Ending::TimedOut | Ending::OutOfMemory))) => (ending, String::new()),
            Stage::Over(Some(Ending::Cancelled)) if self.wish() == Wish::Cancel => {
                (Ending::Cancelled, String::new())
            }
            Stage::Over(Some(ending)) => (ending, note),
            _ => (Ending::Lost, note),
        };
        let is_accounted = self.batch.ask(|system| Ok(system.counts_cpu_time())).await.unwrap_or(false);
        let cpu_time =
            if is_accounted { cpu_time(self.batch, &self.job.user, self.id).await } else { Span::ZERO };
        let outcome = leave_out(run.suspended, Outcome::bare(ending, run.ended.unwrap_or(now()), &note));
        Outcome { started: Some(run.started), cpu_time, ..outcome }
    }
}
