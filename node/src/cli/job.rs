//! `intertie jobs` and `intertie job`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use intertie_protocol::{Size, Span};
use serde_json::json;

use super::client::{Client, Id};
use super::delivery::{fetch, kept};
use super::follow::{await_end, copy_further_parts, copy_output};
use super::screen::{Relay, Screen, clipped, fields, or_dash, plain, short, table, tell, when};
use crate::api::types::JobView;

/// `--json` holds the whole text in memory.
const LARGEST_JSON_LOG: usize = 16 << 20;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show a job, and why it waits or how it ended
    Show { id: Id },
    /// Wait until a job is over; fails unless it is done
    Wait { id: Id },
    /// Print what a job has written: its standard output on standard output, its standard error on standard error
    Logs {
        id: Id,
        /// Keep printing until the job is over
        #[arg(long, short)]
        follow: bool,
    },
    /// Write a finished job's --output files and those that its job file names, replacing any of the same name
    Fetch {
        id: Id,
        /// The folder to write into
        #[arg(long, default_value = ".", value_name = "FOLDER")]
        to: PathBuf,
    },
    /// Cancel a job
    Cancel { id: Id },
}

impl Command {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<ExitCode> {
        let (Self::Show { id }
        | Self::Wait { id }
        | Self::Logs { id, .. }
        | Self::Fetch { id, .. }
        | Self::Cancel { id }) = &self;
        let job: JobView = client.get(&["jobs", &id.0], &[])?;
        match self {
            Self::Show { .. } => screen.show(&job, details)?,
            Self::Wait { .. } => {
                let job = await_end(client, job)?;
                screen.show(&job, outcome)?;
                return Ok(if job.state == "done" { ExitCode::SUCCESS } else { ExitCode::FAILURE });
            }
            Self::Logs { follow, .. } => logs(client, &job, follow, screen)?,
            Self::Fetch { to, .. } => {
                if job.outputs.is_empty() && !job.has_deliveries {
                    bail!(
                        "job {} named no --output; `intertie job logs` has what it printed",
                        short(&job.id)
                    );
                }
                let files: Vec<_> = fetch(client, &job, &kept(client, &job)?, &to)?
                    .iter()
                    .map(|path| path.display().to_string())
                    .collect();
                job.reason.iter().for_each(|reason| tell(reason));
                let lines = |_: &_| files.iter().map(|file| plain(file)).collect::<Vec<_>>().join("\n");
                screen.show(&json!({ "id": job.id, "files": files }), lines)?;
            }
            Self::Cancel { .. } => {
                client.post::<JobView>(&["jobs", &job.id, "cancel"], &())?;
                // Long enough for a job that ignores SIGTERM to be killed.
                screen.show(&client.get(&["jobs", &job.id], &[("wait_s", "8".into())])?, outcome)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn logs(client: &Client, job: &JobView, follow: bool, screen: Screen) -> Result<()> {
    if screen.json {
        let text = |part| -> Result<String> {
            let mut buffer = std::io::Cursor::new(vec![0; LARGEST_JSON_LOG].into_boxed_slice());
            let ids = [&job.id].into_iter().chain(job.parts.iter().skip(1).map(|further| &further.id));
            let copied = { ids }.try_for_each(|id| copy_output(client, id, part, follow, &mut buffer));
            if copied.is_err() && buffer.position() == LARGEST_JSON_LOG as u64 {
                bail!("the job's {part} is larger than 16M; read it without --json");
            }
            copied.map(|()| String::from_utf8_lossy(&buffer.get_ref()[..buffer.position() as usize]).into())
        };
        return screen
            .show(&json!({ "id": job.id, "stdout": text("stdout")?, "stderr": text("stderr")? }), |_| {
                String::new()
            });
    }
    let stderr = || copy_output(client, &job.id, "stderr", follow, &mut Relay::new(std::io::stderr()));
    std::thread::scope(|scope| {
        let alongside = follow.then(|| scope.spawn(stderr));
        copy_output(client, &job.id, "stdout", follow, &mut Relay::new(std::io::stdout()))?;
        alongside.map_or_else(stderr, |copier| copier.join().expect("copying does not panic"))
    })?;
    let job = if follow { &client.get(&["jobs", &job.id], &[])? } else { job };
    copy_further_parts(client, job, &mut Relay::new(std::io::stdout()))
}

/// Of the finished jobs in a table. JSON has all, since a program would not notice that some are missing.
const RECENT: usize = 2000;

pub(super) fn list(client: &Client, all: bool, screen: Screen) -> Result<()> {
    let recent = (!all && !screen.json).then(|| ("recent", RECENT.to_string()));
    let pages = client.pages(&["jobs"], recent.as_slice()).collect::<Result<Vec<_>>>()?;
    let partial = pages.iter().any(|page| page.partial);
    let jobs = pages.into_iter().flat_map(|page| page.items).collect();
    if partial {
        super::screen::tell(&format!(
            "of the finished jobs only the site's last {RECENT} or so are listed; --all lists all"
        ));
    }
    screen.show(&jobs, |jobs: &Vec<JobView>| {
        if jobs.is_empty() && !partial {
            return "No jobs yet. Try `intertie run -- hostname`.".into();
        }
        let row = |job: &JobView| {
            vec![
                short(&job.id),
                job.state.clone(),
                clipped(&job.user),
                job.group.clone(),
                or_dash(job.sites()),
                job.cpus.to_string(),
                or_dash(job.exit_code),
                when(&job.submitted),
                clipped(&job.title()),
                clipped(job.reason.as_deref().unwrap_or_default()),
            ]
        };
        table(
            &["id", "state", "user", "group", "site", "cpus", "exit", "submitted", "job", "reason"],
            jobs.iter().map(row),
        )
    })
}

pub(super) fn outcome(job: &JobView) -> String {
    let site = job.sites().map(|site| format!(" at {site}"));
    let code = job.exit_code.map(|code| format!(", exit status {code}"));
    let reason = job.reason.as_ref().map(|reason| format!(": {reason}"));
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
        ("name", job.name.clone()),
        ("state", Some(job.state.clone())),
        ("reason", job.reason.clone()),
        ("command", Some(job.command_line())),
        ("user", Some(format!("{} of {}", job.user, job.group))),
        ("asked", Some(asked)),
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
        ("exit status", job.exit_code.map(|code| code.to_string())),
    ]);
    if job.parts.len() > 1 { format!("{head}\n\n{}", super::reservation::portions(&job.parts)) } else { head }
}
