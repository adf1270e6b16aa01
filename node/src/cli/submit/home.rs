//! All that a home-bound job runs, as its mandate records it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, ensure};

use super::dependency::{self, Dependency};
use super::plan::Plan;
use super::{Jobs, Origin};
use crate::api::part::Model;
use crate::cli::client::Client;
use crate::jobfile::options::Given;
use crate::jobfile::{Described, Script, Way};
use crate::mandate::HomeJob;

/// The site or this command does what these options of `sbatch` ask.
const NOT_PASSED: [&str; 9] =
    ["array", "dependency", "hold", "job-name", "parsable", "quiet", "verbose", "wait", "wrap"];

/// `first` is the first of the jobs.
pub(super) fn job(jobs: &Jobs, plan: &Plan, client: &Client, first: &Described) -> Result<HomeJob> {
    let script = jobs.file.script().context("a JSDL job is always portable")?;
    ensure!(jobs.asked.model != Some(Model::Virtual), "--model virtual needs a sandbox; add --portable");
    let is_slurms = plan.way == Way::HomeSlurm;
    let of_directives =
        first.env.iter().filter(|_| !is_slurms).map(|(name, value)| (name.into(), value.into()));
    let raw = |(name, value): (OsString, OsString)| (name.into(), value.into());
    let translate = |list: &String| dependency::in_slurms_ids(list, script.series.indices.is_some(), client);
    let Dependency { list, conditions } =
        script.dependency.as_ref().filter(|_| is_slurms).map(translate).transpose()?.unwrap_or_default();
    Ok(HomeJob {
        text: jobs.is_script().then(|| OsString::from_vec(script.text.to_vec()).into()),
        path: if let Origin::File(path) = &jobs.origin {
            Some(path.as_os_str().to_owned().into())
        } else {
            None
        },
        words: jobs.words.clone(),
        variables: std::env::vars_os().map(raw).collect(),
        export: script.export.clone(),
        settings: of_directives.chain(jobs.asked.env.iter().cloned()).map(raw).collect(),
        limits: HomeJob::present_limits(),
        sbatch: is_slurms.then(|| sbatch_options(jobs, plan, script, &list, first)).transpose()?,
        conditions,
        is_captured: plan.keeps_streams_apart(),
    })
}

/// The command line in sbatch's own words.
fn sbatch_options(
    jobs: &Jobs,
    plan: &Plan,
    script: &Script,
    dependency: &str,
    first: &Described,
) -> Result<Vec<String>> {
    let (asked, part) = (&jobs.asked, &first.parts[0]);
    ensure!(
        !script.has("clusters"),
        "--clusters hands the job to another Slurm, where Intertie cannot follow it; use `sbatch`, or --at SITE"
    );
    ensure!(
        asked.part.is_empty(),
        "Slurm gets this script as it is, so write `#SBATCH hetjob` in place of --part, or add --portable"
    );
    ensure!(
        asked.env.is_empty() || script.export.all,
        "the script's --export would drop what --env sets; name the variable in --export"
    );
    let counts_gpus =
        ["gres", "gpus-per-node", "gpus-per-socket", "gpus-per-task"].iter().any(|name| script.has(name));
    ensure!(
        asked.gpus.is_none() || !counts_gpus,
        "the script counts its GPUs in another way than --gpus; override that option instead, as in --gres=gpu:2"
    );

    if script.series.indices.is_some() {
        dependency::check_array_script(&script.text)?;
    }

    let written = |Given { name, value }| {
        if value.is_empty() && !takes_value(&name) {
            format!("--{name}")
        } else {
            format!("--{name}={value}")
        }
    };
    let passed = asked.options().into_iter().filter(|given| !NOT_PASSED.contains(&given.name.as_str()));
    let mut options: Vec<_> = passed.map(written).collect();
    if let Some(cpus) = asked.cpus {
        let each = part.cpus_per_task.unwrap_or(1);
        options.extend([format!("--ntasks={}", cpus / each), format!("--cpus-per-task={each}")]);
    }
    options.extend(
        asked.memory.map(|size| format!("--mem={}M", size.0.div_ceil(u64::from(part.least_nodes()) << 20))),
    );
    options.extend(asked.gpus.map(|gpus| format!("--gpus={gpus}")));
    options.extend(asked.constraint.as_ref().map(|text| format!("--constraint={text}")));
    options.extend((asked.model == Some(Model::Physical)).then(|| "--exclusive".into()));
    options.extend(plan.purpose.stdin_file.as_ref().map(|path| format!("--input={}", path.display())));
    if !dependency.is_empty() {
        options.push(format!("--dependency={dependency}"));
        // A job that can never start would otherwise keep its place in the VO's quota for good.
        options.extend((!script.has("kill-on-invalid-dep")).then(|| "--kill-on-invalid-dep=yes".into()));
    }
    Ok(options)
}

fn takes_value(name: &str) -> bool {
    use crate::jobfile::options::{Kind, SBATCH};
    SBATCH.entries().any(|entry| entry.name == name && entry.kind == Kind::Value)
}
