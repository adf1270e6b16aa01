//! A user's own script in Slurm, from handing it over to its end. No wrapper runs, so Slurm's record is all there is.
//!
//! The script is submitted on hold, its id is stored as the contract's claim, and only that job is ever released. So a
//! crash at any point starts it at most once.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use intertie_protocol::{Ending, Hash, Outcome, Span, Time, Wish};

use super::batch::Batch;
use super::slurm::queries::accounted;
use super::system::{Followed, Job, Placement, Record, Stage};
use super::{Progress, Tools, on_disk, pause};
use crate::daemon::now;
use crate::deputy::{Absent, Errand, Turns};
use crate::wrapper::Order;
use crate::wrapper::folder::{Claim, Folder};

/// What `sbatch` prints into, so that the id is not lost if the daemon is killed meanwhile.
const PRINTED: &str = "printed";
/// Exists while the site has last told Slurm to release the job.
const RELEASED: &str = "released";
/// Words in a failure of `sbatch` that say nothing against the script itself.
const PASSING: [&str; 9] = [
    "gave no answer",
    "Unable to contact",
    "Socket timed out",
    "Zero Bytes were",
    "temporarily",
    "Connection re",
    "standby mode",
    "MaxSubmit",
    "GrpSubmit",
];
/// A shell's status for a command that cannot be run.
const REFUSED: Ending = Ending::Exited(126);
const WAITED_TOO_LONG: &str =
    "it waited in Slurm for longer than the site's `longest_wait` or its VO's lease allows; submit it again";
/// A failure of `sacct` is put up with for so long, before a job that Slurm's queue lacks counts as lost.
const ACCOUNTING_WITHIN: Duration = Duration::from_secs(600);

static CALLS: Turns = Turns::new();

struct Script<'a> {
    batch: &'a Batch,
    job: Arc<Job>,
    started: Option<Time>,
    /// Whether the site itself has asked Slurm to drop the job unless it has started.
    is_withdrawn: bool,
    unaccounted_since: Option<Instant>,
}

pub(super) async fn follow(
    batch: &Batch,
    contract: Hash,
    order: Order,
    placement: Placement,
    tell: impl Fn(Progress),
) -> Outcome {
    let user = placement.user.clone().expect("a user's own script has a user");
    let (spool, private) = (batch.spool.of(contract), Folder::of(&batch.host.site, contract));
    let job = Job { contract, order, placement, user, spool, private, program: String::new() };
    let mut script =
        Script { batch, job: Arc::new(job), started: None, is_withdrawn: false, unaccounted_since: None };
    let outcome = loop {
        match script.until_over(&tell).await {
            Ok(outcome) => break outcome,
            Err(error) => pause(contract, "follow", error).await,
        }
    };
    let mut state = batch.state();
    state.followed.remove(&contract);
    state.wishes.remove(&contract);
    state.holds.remove(&contract);
    outcome
}

impl Script<'_> {
    fn wish(&self) -> Wish {
        *self.batch.state().wish(self.job.contract).borrow()
    }

    async fn as_user<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Tools, &Job) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (tools, job, _turn) =
            (self.batch.tools.clone(), self.job.clone(), CALLS.take(self.job.user.uid).await?);
        self.batch.ask(move |_| call(&tools, &job)).await
    }

    async fn command(&self, line: &[&str]) -> Result<()> {
        let line: Vec<_> = line.iter().map(ToString::to_string).collect();
        self.as_user(move |tools, job| tools.run(Some(&job.user), &line, "").map(drop)).await
    }

    async fn until_over(&mut self, tell: &impl Fn(Progress)) -> Result<Outcome> {
        let private = self.job.private.clone();
        if let Some(outcome) =
            on_disk(&private, |private| private.create().and_then(|()| private.outcome())).await?
        {
            return Ok(outcome);
        }
        let outcome = match self.submit().await? {
            Ok(id) => {
                id.parse().into_iter().for_each(|number| tell(Progress::Numbered(number)));
                self.watch(id, tell).await?
            }
            Err(outcome) => outcome,
        };
        Ok(on_disk(&private, move |private| private.record(&outcome).map(|()| outcome)).await?)
    }

    /// Gives Slurm's id for the job, or why it will never have one.
    async fn submit(&self) -> Result<Result<String, Outcome>> {
        let (mut cause, mut gap) = (String::new(), Duration::from_secs(1));
        let mut wishes = self.batch.state().wish(self.job.contract).subscribe();
        loop {
            match on_disk(&self.job.private, Folder::claimant).await? {
                Some(Claim::Batch(id)) => return Ok(Ok(id)),
                Some(Claim::Withdrawn(outcome)) => return Ok(Err(outcome)),
                Some(Claim::Wrapper { .. }) => anyhow::bail!("another backend has started it"),
                None => {}
            }
            if let Some(why) = &self.job.placement.obstacle {
                return Ok(Err(Outcome::bare(Ending::Cancelled, now(), why)));
            }
            let why_not = match self.wish() {
                Wish::Run if now() <= self.job.order.start_by => None,
                Wish::Run => Some(format!("Slurm did not take it in time: {cause}")),
                _ => Some("cancelled before it started".into()),
            };
            let (job, config) = (self.job.clone(), self.batch.tools.config());
            let hand_over = move |system: &dyn super::System| {
                let path = job.private.beside(PRINTED);
                let printed = File::options().read(true).append(true).create(true).open(path)?;
                // An `sbatch` that an earlier daemon has started holds this lock until it ends.
                if printed.try_lock().is_err() {
                    return Ok(Err(anyhow::anyhow!("an earlier sbatch gave no answer yet")));
                }
                if let (None, Some(why)) = (last_id(&printed)?, &why_not) {
                    return Ok(job.private.withdraw(why).map(Ok)?);
                }
                if last_id(&printed)?.is_none() {
                    let (number, reservation) =
                        (job.order.personal.and_then(|user| user.number), system.admit(&job)?);
                    let errand = Errand::Submit { number, config, reservation, facts: job.order.env.clone() };
                    let proxy = job.user.proxy.as_ref().context("the job has no user")?;
                    if let Err(error) = proxy.call::<()>(&errand, &[printed.as_fd()]) {
                        return Ok(Err(error));
                    }
                }
                let id = last_id(&printed)?.context("sbatch printed no id")?;
                job.private.take_claim(&Claim::Batch(id))?;
                Ok(Ok(()))
            };
            let turn = CALLS.take(self.job.user.uid).await?;
            let Err(error) = self.batch.ask(hand_over).await? else { continue };
            drop(turn);
            cause = format!("{error:#}");
            if !error.is::<Absent>() && !PASSING.iter().any(|words| cause.contains(words)) {
                return Ok(Err(Outcome::bare(REFUSED, now(), &format!("Slurm did not take it: {cause}"))));
            }
            tracing::warn!(
                "the script of contract {} will be submitted again: {cause:?}",
                self.job.contract.short()
            );
            tokio::time::timeout(gap, wishes.changed()).await.ok();
            gap = (gap * 2).min(Duration::from_secs(60));
        }
    }

    async fn watch(&mut self, id: String, tell: &impl Fn(Progress)) -> Result<Outcome> {
        let (contract, mut surveys) = (self.job.contract, self.batch.latest.subscribe());
        let followed = Followed { booked: None, user: Some(self.job.user.clone()), id: Some(id.clone()) };
        self.batch.state().followed.insert(contract, followed);
        let (mut wishes, known_until) = (self.batch.state().wish(contract).subscribe(), Instant::now());
        // The first release comes at once. Later a failure must not keep the job's end from being seen.
        self.steer(&id).await.ok();
        loop {
            tokio::select! {
                Ok(()) = surveys.changed() => {}
                Ok(()) = wishes.changed() => self.batch.wanted.notify_one(),
            }
            let survey = surveys.borrow_and_update().clone().filter(|(begun, _)| *begun > known_until);
            if let Some((_, report)) = survey {
                let record = match report.jobs.get(&contract).and_then(|records| records.first()) {
                    Some(record) => Some(record.clone()),
                    None => self.look_up(&id).await?,
                };
                let Some(record) = record else {
                    let lost =
                        Outcome::bare(Ending::Lost, now(), &format!("Slurm has forgotten its job {id}"));
                    return Ok(Outcome { started: self.started, ..lost });
                };
                if let Some(run) = record.run.filter(|_| self.started.is_none()) {
                    self.started = Some(run.started);
                    tell(Progress::Started(run.started));
                }
                if !record.is_live() {
                    return Ok(self.outcome(record).await);
                }
            }
            if let Err(error) = self.steer(&id).await {
                pause(contract, "steer", error).await;
            }
        }
    }

    /// For a job that the survey lacks: it may be hidden from the daemon, or so long over that only the accounting has it.
    async fn look_up(&mut self, id: &str) -> Result<Option<Record>> {
        let (job, id) = (self.job.clone(), id.to_owned());
        if let Some(record) = self.batch.ask(move |system| system.find(&job)).await?.pop() {
            return Ok(Some(record));
        }
        match self.as_user(move |tools, job| accounted(tools, &job.user, &id)).await {
            Err(error)
                if self.unaccounted_since.get_or_insert(Instant::now()).elapsed() < ACCOUNTING_WITHIN =>
            {
                Err(error)
            }
            found => Ok(found.ok().flatten().map(|(record, _)| record)),
        }
    }

    /// Passes on what the user wishes. A hold that the user has set in Slurm itself is left alone.
    async fn steer(&mut self, id: &str) -> Result<()> {
        let (wish, marker) = (self.wish(), self.job.private.beside(RELEASED));
        let changed = self.batch.state().holds.get(&self.job.contract).copied();
        let is_held = changed.or(self.job.placement.script_is_held) == Some(true);
        if wish == Wish::Cancel {
            self.command(&["scancel", "--quiet", id]).await
        } else if self.started.is_some() {
            Ok(())
        } else if wish != Wish::Run || now() > self.job.order.start_by {
            self.is_withdrawn = true;
            self.command(&["scancel", "--quiet", "--state=PENDING", id]).await
        } else if is_held == marker.exists() {
            self.command(&["scontrol", if is_held { "uhold" } else { "release" }, id]).await?;
            Ok(if is_held { fs::remove_file(marker) } else { fs::write(marker, "") }?)
        } else {
            Ok(())
        }
    }

    async fn outcome(&self, Record { id, stage, words, run }: Record) -> Outcome {
        let note = format!("Slurm ended its job {id} as {words}");
        let Some(run) = run else {
            return match self.wish() {
                // It is not submitted anew, since jobs that depend on its id have by now been told that it is over.
                Wish::Run if self.is_withdrawn => Outcome::bare(REFUSED, now(), WAITED_TOO_LONG),
                Wish::Run if stage == Stage::Over(Some(Ending::Cancelled)) => {
                    Outcome::bare(Ending::Cancelled, now(), &note)
                }
                Wish::Run => Outcome::bare(REFUSED, now(), &note),
                _ => Outcome::bare(Ending::NotStarted, now(), "cancelled before it started"),
            };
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
        let used = self.as_user(move |tools, job| accounted(tools, &job.user, &id)).await;
        let (cpu_time, ended) =
            (used.ok().flatten().map_or(Span::ZERO, |found| found.1), run.ended.unwrap_or(now()));
        Outcome { started: Some(run.started), cpu_time, ..Outcome::bare(ending, ended, &note) }
    }
}

/// `sbatch --parsable` prints the id, and on a cluster of a federation a semicolon and its name.
pub(crate) fn last_id(printed: &File) -> io::Result<Option<String>> {
    let mut bytes = vec![0; printed.metadata()?.len().min(1 << 20) as usize];
    printed.read_exact_at(&mut bytes, 0)?;
    let text = String::from_utf8_lossy(&bytes);
    let ids = text.lines().filter_map(|line| line.split(';').next()?.trim().parse::<u32>().ok());
    Ok({ ids }.next_back().map(|id| id.to_string()))
}
