//! `intertie submit`: hands the jobs to the site, and prints their ids.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, Result};
use intertie_api_types::jobs::{JobView, MOST_IN_BATCH, NUMBER_DIGITS, NewJob, Submitted};
use intertie_api_types::site::Problem;
use intertie_api_types::states::JobStatus;
use intertie_core::{SlurmId, task_id};
use intertie_jobfile::Way;
use intertie_protocol::{JobId, RuleName};
use serde::Serialize;

use super::Jobs;
use super::dependency::Dependency;
use super::plan::{Common, Plan};
use super::run::exit_status;
use crate::cli::client::{Client, patiently};
use crate::cli::follow::await_end;
use crate::cli::job::tasks_of;
use crate::screen::{Screen, short, tell};

#[derive(Serialize)]
struct All {
    #[serde(flatten)]
    first: JobView,
    ids: Vec<String>,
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

/// Submits the first job, after its script has gone to Slurm if it goes there. The proof and the script stay unless the
/// site has refused that job. For an array it gives the first task.
pub(super) fn send_first(client: &Client, plan: &Plan, common: &mut Common) -> Result<(NewJob, JobView)> {
    let send = |common: &mut Common| {
        let request = plan.requests(common).next().context("the file describes no job")??;
        anyhow::Ok((client.submit::<JobView>("jobs", &request), request))
    };
    let ((mut answer, mut request), mut ours) = (send(common)?, None);
    if let Some(sbatch) = &common.sbatch {
        let problem = answer.as_ref().err().and_then(|error| error.downcast_ref::<Problem>());
        let is_new = problem
            .is_some_and(|problem| problem.refusals.iter().any(|one| one.rule == RuleName::JobNotInSlurm));
        let dependency = sbatch.dependency(common.slurms_dependency.as_ref(), client);
        // A command that is repeated with its key finds the job of its first run, whose dependency may have failed since.
        let Dependency { list, parents } = if is_new { dependency? } else { dependency.unwrap_or_default() };
        (common.template.slurm_after, common.template.slurm_after_any) = (parents, list.contains('?'));
        common.template.slurm_singleton = list.contains("singleton");
        if is_new {
            ours = Some(sbatch.submit(&list)?);
            common.slurms_id = ours;
            (answer, request) = send(common)?;
        }
    }
    let is_refused = answer.as_ref().is_err_and(|error| error.is::<Problem>());
    if !is_refused {
        common.proof.take().map(tempfile::TempPath::keep).transpose()?;
    }
    let known = answer.as_ref().ok().and_then(|job| job.slurm_id.as_ref()?.parse::<SlurmId>().ok());
    common.slurms_id = known.map(|id| id.job).or(ours);
    if let Some((sbatch, id)) = common.sbatch.as_ref().zip(ours) {
        if is_refused || common.slurms_id != ours {
            sbatch.cancel(id);
        } else if answer.is_err() {
            tell(&format!(
                "Slurm keeps its job {id} on hold; unless `intertie jobs` lists it, run `scancel {id}`"
            ));
        }
    }
    let job = answer?;
    let first_task = |number| client.get(&["jobs", &task_id(job.id.parse()?, number).to_string()], &[]);
    Ok((
        request.clone(),
        request.number.filter(|_| job.tasks.is_some()).map(first_task).transpose()?.unwrap_or(job),
    ))
}

impl Jobs {
    pub(in crate::cli) fn submit(&self, client: &Client, screen: Screen) -> Result<ExitCode> {
        anyhow::ensure!(!self.has_terminal, "--pty is for `intertie run`");
        let plan = self.plan(client)?;
        let mut common = plan.prepare()?;
        let (count, (_, first)) = (self.file.count(), send_first(client, &plan, &mut common)?);
        let slurms_id = common.slurms_id;
        let mut requests = plan.requests(&mut common).skip(1);
        let (mut ids, key) = (vec![first.id.clone()], &self.key);
        while ids.len() < count && first.array.is_none() {
            send_more(client, &mut requests, &mut ids).with_context(|| {
                format!(
                    "only {} of {count} jobs were submitted; to go on, repeat the command with --key {key:?}",
                    ids.len()
                )
            })?;
        }
        let array = first.array.as_deref().map(str::parse::<JobId>).transpose()?;
        let numbers =
            self.array().map_or(0..0, |script| script.series.first..script.series.first + count as u32);
        let tasks = || {
            numbers
                .clone()
                .zip(std::iter::repeat(array))
                .filter_map(|(number, array)| Some(task_id(array?, number)))
        };
        if let Some(why) = plan.site.cannot_act_as_you.as_ref().filter(|_| plan.wants_delivery()) {
            tell(&format!(
                "`intertie job fetch ID` brings the results here. The site cannot write them itself: {why}"
            ));
        }
        let has = |option| self.file.script().is_some_and(|script| script.has(option));
        if has("verbose") {
            let kind = if plan.way == Way::Portable { "portable" } else { "home-bound" };
            tell(&format!("the job is {kind}, and its submit folder is {}", plan.folder.display()));
        }
        let awaited = first.array.clone().map_or(ids.clone(), |array| vec![array]);
        let shown = |all: &All| match slurms_id {
            _ if has("quiet") => String::new(),
            Some(id) if has("parsable") => id.to_string(),
            _ if array.is_some() && has("parsable") => all.first.id[..NUMBER_DIGITS].to_owned(),
            _ if array.is_some() => tasks().map(|id| id.short()).collect::<Vec<_>>().join("\n"),
            _ => all.ids.iter().map(|id| short(id)).collect::<Vec<_>>().join("\n"),
        };
        if array.is_some() && screen.json {
            ids = tasks().map(|id| id.to_string()).collect();
        }
        screen.show(&All { first, ids }, shown)?;
        if let Some(array) =
            array.filter(|_| !has("quiet") && !screen.json && std::io::stderr().is_terminal())
        {
            tell(&format!(
                "these are the {count} tasks of array {0}; `intertie job wait {0}` waits for them all",
                array.short()
            ));
        }
        let mut status = 0;
        for id in awaited.iter().filter(|_| self.file.script().is_some_and(|script| script.wait)) {
            let whole = await_end(client, patiently(true, || client.get(&["jobs", id], &[]))?)?;
            let must_fetch = plan.wants_delivery() && !whole.delivered;
            for job in tasks_of(client, &whole, !must_fetch && whole.tasks.is_some()) {
                let job = job?;
                if must_fetch {
                    crate::cli::fetch::fetch(client, &job, None, None)?;
                }
                if job.state != JobStatus::Done || job.reason.is_some() {
                    tell(&crate::cli::job::outcome(&job));
                }
                status = status.max(exit_status(&job));
            }
        }
        Ok(status.into())
    }
}
