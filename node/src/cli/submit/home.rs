//! All that a home-bound job runs, as its mandate records it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, ensure};
use intertie_api_types::component::Model;
use intertie_jobfile::{Described, Way};
use intertie_runner::mandate::HomeJob;

use super::Jobs;
use super::plan::Plan;

/// `first` is the first of the jobs.
pub(super) fn job(jobs: &Jobs, plan: &Plan, first: &Described) -> Result<HomeJob> {
    let script = jobs.file.script().context("a JSDL job is always portable")?;
    ensure!(jobs.asked.model != Some(Model::Virtual), "--model virtual needs a sandbox; add --portable");
    let is_slurms = plan.way == Way::HomeSlurm;
    let of_directives =
        first.env.iter().filter(|_| !is_slurms).map(|(name, value)| (name.into(), value.into()));
    let raw = |(name, value): (OsString, OsString)| (name.into(), value.into());
    Ok(HomeJob {
        text: jobs.is_script().then(|| OsString::from_vec(script.text.to_vec()).into()),
        words: jobs.words.clone(),
        variables: std::env::vars_os().filter(|_| !is_slurms).map(raw).collect(),
        export: script.export.clone(),
        settings: of_directives.chain(jobs.asked.env.iter().cloned()).map(raw).collect(),
        limits: HomeJob::present_limits(),
        is_slurms,
        is_captured: plan.keeps_streams_apart(),
    })
}
