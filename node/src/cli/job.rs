//! `intertie job`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use intertie_api_types::jobs::{Bound, JobView, NUMBER_DIGITS, Retrying};
use intertie_api_types::site::Page;
use intertie_api_types::states::JobStatus;
use intertie_protocol::{Size, Span};
use serde_json::json;

use super::client::{Client, Id, patiently};
use super::fetch::fetch;
use super::follow::await_end;
use crate::screen::{Screen, clipped, complain, fields, plain, short, tell, when};

/// Long enough for a job that ignores SIGTERM to be killed.
const CANCELLED_WITHIN_S: u64 = 40;

/// So many of an array's tasks that are not done are named when it is over.
const MOST_TOLD: usize = 5;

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
    /// List a folder of a portable job while it runs
    Ls {
        id: Id,
        /// Relative to the job's working folder [default: that folder]
        path: Option<String>,
    },
    /// Print a file of a portable job while it runs
    Cat {
        id: Id,
        /// Relative to the job's working folder
        path: String,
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
    /// Run a job or an array that is over again, under the same id
    Retry {
        id: Id,
        /// Only the tasks that are not done
        #[arg(long)]
        failed: bool,
    },
}

#[derive(clap::Args)]
pub(super) struct Several {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<Id>,
}

fn is_number(typed: &str) -> bool {
    (1..=NUMBER_DIGITS).contains(&typed.len()) && typed.bytes().all(|byte| byte.is_ascii_digit())
}

/// Looks up a job. An array's number stands for the whole array, as it does in Slurm.
pub(super) fn whole(client: &Client, typed: &str) -> Result<JobView> {
    let array = if is_number(typed) { client.get(&["arrays", typed], &[])? } else { None };
    array.map_or_else(|| client.get(&["jobs", typed], &[]), Ok)
}

/// The tasks of an array in their order, or with `undone` those that are not done. Any other job is its own only task.
pub(super) fn tasks_of<'a>(
    client: &'a Client,
    job: &'a JobView,
    undone: bool,
) -> impl Iterator<Item = Result<JobView>> + 'a {
    let mut after = job.tasks.map(|_| String::new());
    let pages = std::iter::from_fn(move || {
        let query = [("after", after.take()?), ("undone", undone.to_string())];
        let page = patiently(false, || client.get::<Page<JobView>>(&["jobs", &job.id, "tasks"], &query));
        after = page.as_ref().ok().and_then(|page| page.next.clone());
        Some(page.map_or_else(|error| vec![Err(error)], |page| page.items.into_iter().map(Ok).collect()))
    });
    let own = job.tasks.is_none() && !(undone && job.state == JobStatus::Done);
    pages.flatten().chain(own.then(|| Ok(job.clone())))
}

impl Several {
    /// Puts an array's id in place of its number.
    fn with_arrays(self, client: &Client) -> Result<Self> {
        let array = |id: Id| {
            let found: Option<JobView> =
                if is_number(&id.0) { client.get(&["arrays", &id.0], &[])? } else { None };
            Ok(found.map_or(id, |array| Id(array.id)))
        };
        Ok(Self { ids: self.ids.into_iter().map(array).collect::<Result<_>>()? })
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
            Self::Show { id } => screen.show(&whole(client, &id.0)?, details)?,
            Self::Wait(jobs) => {
                let jobs = jobs.with_arrays(client)?.each(screen, look, |job| await_end(client, job))?;
                let failed = jobs
                    .iter()
                    .filter(|job| job.tasks.is_some() && job.state != JobStatus::Done && !screen.json);
                for task in failed.flat_map(|array| tasks_of(client, array, true).take(MOST_TOLD)) {
                    tell(&outcome(&task?));
                }
                return Ok(if jobs.iter().all(|job| job.state == JobStatus::Done) {
                    ExitCode::SUCCESS
                } else {
                    ExitCode::FAILURE
                });
            }
            Self::Logs { id, follow } => {
                let job = whole(client, &id.0)?;
                ensure!(
                    job.tasks.is_none() || !screen.json,
                    "with --json, name one task, such as {}_INDEX",
                    short(&job.id)
                );
                for task in tasks_of(client, &job, false) {
                    super::logs::show(client, &task?, follow, screen)?;
                }
            }
            Self::Ls { id, path } => super::looks::list(client, &id.0, path.unwrap_or_default(), screen)?,
            Self::Cat { id, path } => super::looks::print(client, &id.0, &path, screen)?,
            Self::Retry { id, failed } => {
                let job = whole(client, &id.0)?;
                let earlier = super::retry::keep(client, &job, failed)?;
                let job: JobView = earlier.set_aside_for(|| {
                    client.post(&["jobs", &job.id, "retry"], &Retrying { failed, kept: true })
                })?;
                screen.show(&job, outcome)?;
            }
            Self::Fetch { id, to } => write_results(client, &whole(client, &id.0)?, to.as_deref(), screen)?,
            Self::Cancel(jobs) => {
                let patience = [("wait_s", CANCELLED_WITHIN_S.to_string())];
                let ended = |job: JobView| client.get(&["jobs", &job.id], &patience);
                let jobs = jobs.with_arrays(client)?;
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
                jobs.with_arrays(client)?.each_in_words(screen, ask("delete"), Ok, words)?;
            }
            Self::Hold(jobs) => drop(jobs.with_arrays(client)?.each(screen, ask("hold"), Ok)?),
            Self::Release(jobs) => drop(jobs.with_arrays(client)?.each(screen, ask("release"), Ok)?),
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
        ensure!(
            job.tasks.is_none() || job.is_over(),
            "the array has not ended; wait for it with `intertie job wait`"
        );
        job.note.iter().for_each(|note| tell(&format!("job {} {}: {note}", short(&job.id), job.state)));
        for task in tasks_of(client, job, false) {
            let task = task?;
            if task.started.is_some() || job.tasks.is_none() {
                files.extend(fetch(client, &task, None, into)?);
            }
        }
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
    let reason = Some(job.summary()).filter(|reason| !reason.is_empty()).map(|reason| format!(": {reason}"));
    let code =
        code.filter(|_| !reason.as_ref().is_some_and(|reason| reason.starts_with(": it exited with status")));
    plain(&format!(
        "{} {}{} {}{}",
        if job.tasks.is_some() { "array" } else { "job" },
        short(&job.id),
        job.index.map(|index| format!(" (task {index})")).unwrap_or_default(),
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
        (
            "array",
            job.index
                .zip(job.array.as_ref())
                .map(|(index, array)| format!("{}, as its task {index}", short(array))),
        ),
        ("indices", job.indices.as_deref().map(clipped)),
        ("tasks", job.tasks.map(|tasks| tasks.words())),
        ("dependency", job.dependency.clone()),
        ("inputs from", job.input_from.iter().map(|id| short(id)).reduce(|all, id| format!("{all}, {id}"))),
        ("name", job.name.clone()),
        ("state", Some(job.state.to_string())),
        ("reason", job.reason.clone()),
        ("kind", Some(if job.bound == Bound::Portable { "portable" } else { "home-bound" }.into())),
        ("command", Some(job.command_line())),
        ("user", Some(format!("{} of {}", job.user, job.group))),
        ("asked", Some(asked)),
        ("disk", job.disk_bytes.map(|bytes| Size(bytes).to_string())),
        ("outputs", (!job.outputs.is_empty()).then(|| job.outputs.join(", "))),
        ("with", (!job.with.is_empty()).then(|| job.with.join(", "))),
        ("image", job.image.clone()),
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
