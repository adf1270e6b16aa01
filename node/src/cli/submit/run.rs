//! `intertie run`: submits one job, and stays with it as if it ran here.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use intertie_api_types::jobs::{JobView, NewJob};
use intertie_api_types::states::JobStatus;
use intertie_host::stamps::Before;
use intertie_jobfile::Way;

use super::plan::Purpose;
use super::send::send_first;
use super::{Jobs, Origin};
use crate::cli::client::Client;
use crate::cli::fetch::{Known, fetch};
use crate::cli::follow::{attend, copy_further_parts};
use crate::cli::{stdin, terminal};
use crate::screen::{Relay, Screen, short, tell};

impl Jobs {
    pub(in crate::cli) fn run(&self, client: &Client, screen: Screen) -> Result<ExitCode> {
        let count = self.file.count();
        let or_one = if self.array().is_some() { ", or try one task with `--array INDEX`" } else { "" };
        ensure!(count == 1, "this makes {count} jobs, and `run` follows one; use `intertie submit`{or_one}");
        self.has_terminal.then(terminal::require).transpose()?;
        ensure!(!self.has_terminal || !screen.json, "--pty does not go with --json");
        if client.has_token() {
            // A token that cannot follow the job must not leave one behind. This asks for the page after the last.
            client.open(&["jobs"], &[("after", "ff".repeat(40))])?;
        }
        let mut plan = self.plan(client)?;
        let names_input = self.file.script().is_some_and(|script| script.streams.input.is_some());
        let has_input = !self.no_stdin
            && self.array().is_none()
            && !names_input
            && self.origin != Origin::Stdin
            && stdin::is_given();
        let stored = (has_input && plan.way == Way::HomeSlurm)
            .then(|| stdin::store(&plan.folder))
            .transpose()?
            .flatten();
        let stdin_file = stored.as_ref().and_then(|path| path.file_name()).map(|name| plan.folder.join(name));
        plan.purpose =
            Purpose { is_run: true, streams_stdin: has_input && plan.way != Way::HomeSlurm, stdin_file };
        let mut common = plan.prepare()?;
        let mut request = NewJob::default();
        let submit = || {
            let job;
            (request, job) = send_first(client, &plan, &mut common)?;
            Ok(job)
        };
        let job = match self.has_terminal {
            true => terminal::attend(client, submit)?,
            false => attend(client, screen, plan.purpose.streams_stdin, submit)?,
        };
        match screen.json {
            true => copy_further_parts(client, &job, &mut Relay::new(std::io::stderr()))?,
            false => copy_further_parts(client, &job, &mut Relay::new(std::io::stdout()))?,
        }
        if plan.way == Way::Portable && !request.deliver && job.started.is_some() {
            // What is written here is what was asked for, whatever the site says.
            let before = Before { outputs: request.outputs, ..common.mandate.before };
            fetch(client, &job, Some(Known { before, deliveries: request.deliveries }), None)?;
        }
        if let Some(note) = &job.note {
            tell(&format!("job {} {}: {note}", short(&job.id), job.state));
        }
        screen.show(&job, |_| String::new())?;
        Ok(exit_status(&job).into())
    }
}

/// The job's own, or what a shell or `timeout` would give.
pub(super) fn exit_status(job: &JobView) -> u8 {
    match (job.exit_code, job.ending.as_deref()) {
        (Some(0), _) if job.state != JobStatus::Done => 1,
        (Some(code), _) => code,
        _ if job.state == JobStatus::Cancelled => 130,
        (None, Some("timed-out")) => 124,
        (None, Some("out-of-memory")) => 137,
        _ => 1,
    }
}
