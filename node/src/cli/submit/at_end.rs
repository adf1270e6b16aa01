//! `--on-end` and `--mail`, as the job's mandate records them.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use intertie_api_types::jobs::Submitting;
use intertie_runner::mandate::AtEnd;

use super::Jobs;

fn sendmail() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders =
        std::env::split_paths(&path).filter(|folder| folder.is_absolute()).chain(["/usr/sbin".into()]);
    folders.map(|folder| folder.join("sendmail")).find(|program| program.is_file())
}

pub(super) fn of(jobs: &Jobs, site: &Submitting) -> Result<Option<AtEnd>> {
    let (command, mail) = (jobs.asked.on_end.clone(), jobs.asked.mail.clone());
    if command.is_none() && mail.is_none() {
        return Ok(None);
    } else if let Some(why) = &site.cannot_act_as_you {
        bail!("--on-end and --mail need the site to act as you, and it cannot: {why}");
    }
    ensure!(
        jobs.file.count() == 1 || jobs.array().is_some(),
        "--on-end and --mail are for one job or one array, and this file makes several jobs"
    );
    let with_program = |address| {
        sendmail()
            .map(|program| (address, program))
            .context("--mail needs the program `sendmail`, which this machine lacks")
    };
    let variables = std::env::vars_os().map(|(name, value)| (name.into(), value.into())).collect();
    Ok(Some(AtEnd { command, mail: mail.map(with_program).transpose()?, variables }))
}
