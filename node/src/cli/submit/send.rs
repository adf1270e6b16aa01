//! `intertie submit`: hands the jobs to the site, and prints their ids.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::Jobs;
use super::run::exit_status;
use crate::api::job_types::{Bound, JobView, MOST_IN_BATCH, NUMBER_DIGITS, NewJob, Submitted};
use crate::cli::client::{Client, patiently};
use crate::cli::follow::await_end;
use crate::cli::screen::{Screen, short, tell};
use crate::jobfile::Way;

/// A Slurm that takes longer to answer is left to the daemon.
const SLURM_ANSWERS_WITHIN: Duration = Duration::from_secs(20);
/// A job that has no contract by then waits for something else, such as its quota.
const PLACED_WITHIN: Duration = Duration::from_millis(500);

#[derive(Serialize)]
struct All {
    #[serde(flatten)]
    first: JobView,
    ids: Vec<String>,
}

/// Waits until Slurm has taken or refused a script that it gets as it is.
pub(super) fn await_number(client: &Client, mut job: JobView) -> Result<JobView> {
    let asked = Instant::now();
    let is_due = |job: &JobView| {
        asked.elapsed() < if job.contract.is_some() { SLURM_ANSWERS_WITHIN } else { PLACED_WITHIN }
    };
    while job.bound == Bound::Slurm && job.number.is_none() && !job.is_over() && is_due(&job) {
        std::thread::sleep(Duration::from_millis(10));
        job = patiently(true, || client.get(&["jobs", &job.id], &[]))?;
    }
    Ok(job)
}

/// Submits the next batch, and adds the ids of its jobs.
fn send_more(
    client: &Client,
    requests: &mut impl Iterator<Item = Result<NewJob>>,
    ids: &mut Vec<String>,
) -> Result<()> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while batch.len() < MOST_IN_BATCH
        && bytes < 1 << 20
        && let Some(request) = requests.next().transpose()?
    {
        bytes += serde_json::to_vec(&request)?.len();
        batch.push(request);
    }
    let done: Submitted = client.submit("job-batches", &batch)?;
    ids.extend(done.ids);
    done.error.map_or(Ok(()), |problem| Err(problem.into()))
}

/// Submits the first job. The proof stays unless the site has refused that job.
pub(super) fn send_first(
    client: &Client,
    request: &NewJob,
    proof: Option<tempfile::TempPath>,
) -> Result<JobView> {
    let answer = client.submit("jobs", request);
    if !answer.as_ref().is_err_and(|error| error.is::<crate::api::types::Problem>()) {
        proof.map(tempfile::TempPath::keep).transpose()?;
    }
    answer
}

impl Jobs {
    pub(in crate::cli) fn submit(&self, client: &Client, screen: Screen) -> Result<ExitCode> {
        let plan = self.plan(client)?;
        let mut common = plan.prepare()?;
        let (count, proof) = (self.file.count(), common.proof.take());
        let mut requests = plan.requests(&mut common);
        let first = send_first(client, &requests.next().context("the file describes no job")??, proof)?;
        let first = await_number(client, first)?;
        let is_refused = first.bound == Bound::Slurm && first.number.is_none() && first.state == "failed";
        ensure!(!is_refused, "{}", first.note.as_deref().unwrap_or("Slurm has refused the job"));
        let (mut ids, key) = (vec![first.id.clone()], &self.key);
        while ids.len() < count {
            send_more(client, &mut requests, &mut ids).with_context(|| {
                format!(
                    "only {} of {count} jobs were submitted; to go on, repeat the command with --key {key:?}",
                    ids.len()
                )
            })?;
        }
        if let Some(why) = plan.site.cannot_act_as_you.as_ref().filter(|_| plan.wants_delivery()) {
            tell(&format!(
                "`intertie job fetch ID` brings the results here. The site cannot write them itself: {why}"
            ));
        }
        let all = All { first, ids };
        let has = |option| self.file.script().is_some_and(|script| script.has(option));
        if has("verbose") {
            let kind = if plan.way == Way::Portable { "portable" } else { "home-bound" };
            tell(&format!("the job is {kind}, and its submit folder is {}", plan.folder.display()));
        }
        let shown = match self.file.script().map(|script| &script.series) {
            _ if has("quiet") => vec![],
            Some(series) if has("parsable") && series.indices.is_some() => {
                vec![all.first.id[..NUMBER_DIGITS].to_owned()]
            }
            _ => all.ids.iter().map(|id| short(id)).collect(),
        };
        screen.show(&all, |_| shown.join("\n"))?;
        let mut status = 0;
        for id in all.ids.iter().filter(|_| self.file.script().is_some_and(|script| script.wait)) {
            let job = await_end(client, patiently(true, || client.get(&["jobs", id], &[]))?)?;
            if plan.wants_delivery() && !job.delivered {
                crate::cli::fetch::fetch(client, &job, None, None)?;
            }
            if job.state != "done" || job.reason.is_some() {
                tell(&crate::cli::job::outcome(&job));
            }
            status = status.max(exit_status(&job));
        }
        Ok(status.into())
    }
}
