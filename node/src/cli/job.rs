//! `intertie job`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use intertie_api_types::jobs::{Bound, JobView, NUMBER_DIGITS};
use intertie_api_types::states::JobStatus;
use intertie_protocol::{Size, Span};
use serde_json::json;

use super::client::{Client, Id};
use super::fetch::fetch;
use super::follow::await_end;
use crate::screen::{Screen, complain, fields, plain, short, tell, when};

/// Long enough for a job that ignores SIGTERM to be killed.
const CANCELLED_WITHIN_S: u64 = 40;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show a job, and why it waits or how it ended
    Show { id: Id },
    /// Wait until jobs are over; fails unless all are done
    Wait(Several),
    /// Print what a job has written: its standard output on standard output, its standard error on standard error
    Logs {
        id: Id,
        /// Keep printing until the job is over
        #[arg(long, short)]
        follow: bool,
    },
    /// Write a finished job's results into a folder; one that would replace a changed file is set aside
    Fetch {
        id: Id,
        /// The folder to write into [default: the current one]
        #[arg(long, value_name = "FOLDER")]
        to: Option<PathBuf>,
    },
    /// Cancel jobs
    Cancel(Several),
    /// Delete what the site keeps of finished jobs' output and results; your own folders stay as they are
    Delete(Several),
    /// Keep jobs from starting
    Hold(Several),
    /// Let held jobs start
    Release(Several),
}

#[derive(clap::Args)]
pub(super) struct Several {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<Id>,
}

fn is_number(typed: &str) -> bool {
    (1..=NUMBER_DIGITS).contains(&typed.len()) && typed.bytes().all(|byte| byte.is_ascii_digit())
}

/// The ids of the tasks of the array that has this number. Any other id has none.
pub(super) fn tasks_of(client: &Client, typed: &str) -> Result<Vec<String>> {
    if !is_number(typed) {
        return Ok(vec![]);
    }
    client.get(&["arrays", typed], &[])
}

impl Several {
    /// An array's number stands for all its tasks, as it does in Slurm. With `only_waiting` it stands for those that
    /// have not started, if it has any.
    fn with_tasks(self, client: &Client, only_waiting: bool) -> Result<Self> {
        let mut ids = Vec::new();
        for id in self.ids {
            let mut tasks = tasks_of(client, &id.0)?;
            let has_started = |id: &&String| {
                client.get(&["jobs", id], &[]).is_ok_and(|job: JobView| job.state != JobStatus::Waiting)
            };
            let waiting: Vec<_> =
                tasks.iter().filter(|id| only_waiting && !has_started(id)).cloned().collect();
            if !waiting.is_empty() {
                tasks = waiting;
            }
            if tasks.is_empty() { ids.push(id) } else { ids.extend(tasks.into_iter().map(Id)) }
        }
        Ok(Self { ids })
    }

    /// Does `first` for every job before it does `then` for any. One that fails does not keep the others from their
    /// turn. With `--json`, one id gives an object and several give an array.
    fn each(
        &self,
        screen: Screen,
        first: impl Fn(&str) -> Result<JobView>,
        then: impl Fn(JobView) -> Result<JobView>,
    ) -> Result<Vec<JobView>> {
        self.each_in_words(screen, first, then, outcome)
    }

    fn each_in_words(
        &self,
        screen: Screen,
        first: impl Fn(&str) -> Result<JobView>,
        then: impl Fn(JobView) -> Result<JobView>,
        outcome: fn(&JobView) -> String,
    ) -> Result<Vec<JobView>> {
        if let [only] = &self.ids[..] {
            let job = then(first(&only.0)?)?;
            return screen.show(&job, outcome).map(|()| vec![job]);
        }
        let begun: Vec<_> = self.ids.iter().map(|id| first(&id.0)).collect();
        let jobs: Vec<_> =
            begun.into_iter().filter_map(|job| job.and_then(&then).inspect_err(complain).ok()).collect();
        let (failed, all) = (self.ids.len() - jobs.len(), self.ids.len());
        if failed == 0 || !screen.json {
            screen.show(&jobs, |jobs| jobs.iter().map(outcome).collect::<Vec<_>>().join("\n"))?;
        }
        ensure!(failed == 0, "that failed for {failed} of the {all} jobs");
        Ok(jobs)
    }
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<ExitCode> {
        let look = |id: &str| client.get::<JobView>(&["jobs", id], &[]);
        let ask = |deed| move |id: &str| client.post::<JobView>(&["jobs", id, deed], &());
        match self {
            Self::Show { id } => screen.show(&look(&id.0)?, details)?,
            Self::Wait(jobs) => {
                let jobs =
                    jobs.with_tasks(client, false)?.each(screen, look, |job| await_end(client, job))?;
                return Ok(if jobs.iter().all(|job| job.state == JobStatus::Done) {
                    ExitCode::SUCCESS
                } else {
                    ExitCode::FAILURE
                });
            }
            Self::Logs { id, follow } => super::logs::show(client, &look(&id.0)?, follow, screen)?,
            Self::Fetch { id, to } => write_results(client, &look(&id.0)?, to.as_deref(), screen)?,
            Self::Cancel(jobs) => {
                let patience = [("wait_s", CANCELLED_WITHIN_S.to_string())];
                let ended = |job: JobView| client.get(&["jobs", &job.id], &patience);
                for array in jobs.ids.iter().filter(|id| is_number(&id.0)) {
                    client.post::<Vec<String>>(&["arrays", &array.0, "cancel"], &())?;
                }
                let jobs = jobs.with_tasks(client, false)?;
                // Those that wait go first, or the end of one that runs would let them start.
                let others = jobs.ids.iter().filter(|_| jobs.ids.len() > 1).filter_map(|id| look(&id.0).ok());
                let waiting: Vec<_> = others.filter(|job| job.state == JobStatus::Waiting).collect();
                let asked: Vec<_> =
                    waiting.iter().rev().filter_map(|job| ask("cancel")(&job.id).ok()).collect();
                asked
                    .into_iter()
                    .filter(|job| job.bound == Bound::Slurm)
                    .try_for_each(|job| ended(job).map(drop))?;
                jobs.each(screen, ask("cancel"), ended)?;
            }
            Self::Delete(jobs) => {
                let words = |job: &JobView| format!("the results of job {} are deleted", short(&job.id));
                jobs.with_tasks(client, false)?.each_in_words(screen, ask("delete"), Ok, words)?;
            }
            Self::Hold(jobs) => drop(jobs.with_tasks(client, true)?.each(screen, ask("hold"), Ok)?),
            Self::Release(jobs) => drop(jobs.with_tasks(client, true)?.each(screen, ask("release"), Ok)?),
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn write_results(client: &Client, job: &JobView, into: Option<&Path>, screen: Screen) -> Result<()> {
    let mut files = Vec::new();
    if job.bound == Bound::Portable {
        let has_results = !job.outputs.is_empty() || job.has_deliveries;
        ensure!(
            has_results,
            "job {} named no --output; `intertie job logs` has what it printed",
            short(&job.id)
        );
        job.note.iter().for_each(|note| tell(&format!("job {} {}: {note}", short(&job.id), job.state)));
        files = fetch(client, job, None, into)?;
    } else {
        tell(&format!(
            "job {} is home-bound, so it writes its files in its submit folder itself",
            short(&job.id)
        ));
    }
    let lines = |_: &_| files.iter().map(|file| plain(file)).collect::<Vec<_>>().join("\n");
    screen.show(&json!({ "id": job.id, "files": files }), lines)
}

pub(super) fn outcome(job: &JobView) -> String {
    let site = job.sites().map(|site| format!(" at {site}"));
    let code = job.exit_code.map(|code| format!(", exit status {code}"));
    let reason = job.reason.as_ref().map(|reason| format!(": {reason}"));
    let code =
        code.filter(|_| !reason.as_ref().is_some_and(|reason| reason.starts_with(": it exited with status")));
    plain(&format!(
        "job {} {}{}",
        short(&job.id),
        job.state,
        [site, code, reason].into_iter().flatten().collect::<String>()
    ))
}

fn details(job: &JobView) -> String {
    let memory = job.memory_bytes.map(|bytes| format!(",memory={}", Size(bytes))).unwrap_or_default();
    let time = |time: &Option<String>| time.as_deref().map(when);
    let asked = format!(
        "cpus={}{memory},gpus={} for {}, nodes={}",
        job.cpus,
        job.gpus,
        Span::seconds(job.time_s),
        job.nodes
    );
    let head = fields([
        ("job", Some(job.id.clone())),
        ("number", job.number.map(|number| number.to_string())),
        ("Slurm's id", job.slurm_id.clone().filter(|id| id.contains('_'))),
        ("name", job.name.clone()),
        ("state", Some(job.state.to_string())),
        ("reason", job.reason.clone()),
        ("kind", Some(if job.bound == Bound::Portable { "portable" } else { "home-bound" }.into())),
        ("command", Some(job.command_line())),
        ("user", Some(format!("{} of {}", job.user, job.group))),
        ("asked", Some(asked)),
        ("disk", job.disk_bytes.map(|bytes| Size(bytes).to_string())),
        ("outputs", (!job.outputs.is_empty()).then(|| job.outputs.join(", "))),
        ("reservation", job.reservation.as_deref().map(short)),
        ("site", job.sites()),
        ("through", job.via.clone()),
        ("contract", job.contract.clone()),
        ("attempt", (job.attempt > 1).then(|| job.attempt.to_string())),
        ("submitted", Some(when(&job.submitted))),
        ("planned start", time(&job.planned_start)),
        ("started", time(&job.started)),
        ("ended", time(&job.ended)),
        ("elapsed", job.elapsed_s.map(super::jobs::elapsed)),
        ("exit status", job.exit_code.map(|code| code.to_string())),
        ("results kept until", time(&job.results_expire)),
    ]);
    if job.parts.len() > 1 { format!("{head}\n\n{}", super::reservation::portions(&job.parts)) } else { head }
}
