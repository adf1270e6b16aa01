//! Runs a user's command, or sends their mail, once their job is over.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use intertie_protocol::JobId;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};

use crate::mandate::{AtEnd, Mandate};

const LONGEST: Duration = Duration::from_secs(600);

/// How a job has ended. A host chooses some of these words, so they are only ever data.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ended {
    pub job: JobId,
    pub name: String,
    pub state: String,
    pub exit_code: Option<u8>,
    pub site: String,
    pub reason: String,
}

impl Ended {
    fn facts(&self) -> [(&'static str, String); 6] {
        let line =
            |text: &str| text.chars().take(200).map(|one| if one.is_control() { ' ' } else { one }).collect();
        [
            ("INTERTIE_JOB", self.job.to_string()),
            ("INTERTIE_NAME", line(&self.name)),
            ("INTERTIE_STATE", line(&self.state)),
            ("INTERTIE_EXIT_CODE", self.exit_code.map(|code| code.to_string()).unwrap_or_default()),
            ("INTERTIE_SITE", line(&self.site)),
            ("INTERTIE_REASON", line(&self.reason)),
        ]
    }

    fn mail(&self, address: &str) -> String {
        let [job, name, state, code, site, reason] = self.facts().map(|(_, value)| value);
        let rows = [
            ("Job", &job),
            ("Name", &name),
            ("State", &state),
            ("Exit status", &code),
            ("Site", &site),
            ("Reason", &reason),
        ];
        let rows = rows
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(label, value)| format!("{label}: {value}\n"));
        // A header holds only ASCII.
        let label: String = name.chars().filter(char::is_ascii).take(60).collect();
        let label = if label.is_empty() { label } else { format!(" ({label})") };
        format!(
            "To: {address}\nSubject: Intertie job {}{label} is {state}\nAuto-Submitted: auto-generated\n\
             MIME-Version: 1.0\nContent-Type: text/plain; charset=utf-8\nContent-Transfer-Encoding: 8bit\n\n{}",
            self.job.short(),
            rows.collect::<String>()
        )
    }
}

fn run(command: &mut Command, at_end: &AtEnd, ended: &Ended, log: &File) -> Result<()> {
    let variables = at_end.variables.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()));
    command.env_clear().envs(variables).envs(ended.facts()).process_group(0);
    let (mut child, begun) =
        (command.stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?, Instant::now());
    while begun.elapsed() < LONGEST {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "{status}");
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    kill_process_group(Pid::from_child(&child), Signal::KILL)?;
    child.wait()?;
    bail!("it was ended after 10 minutes")
}

/// What the two print, and why one has failed, is appended to a file in the submit folder.
pub(crate) fn carry_out(mandate: &Mandate, ended: &Ended) -> Result<()> {
    let (at_end, mut log) =
        (mandate.at_end.as_ref().context("the job asks for nothing at its end")?, tempfile::tempfile()?);
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(mandate.umask));
    if let Some((address, sendmail)) = &at_end.mail {
        let mut text = tempfile::tempfile()?;
        text.write_all(ended.mail(address).as_bytes()).and_then(|()| text.rewind())?;
        if let Err(error) =
            run(Command::new(sendmail).args(["-i", "--", address]).stdin(text), at_end, ended, &log)
        {
            writeln!(log, "intertie: the mail to {address} has failed: {error}")?;
        }
    }
    if let Some(line) = &at_end.command {
        let mut shell = Command::new("/bin/sh");
        if let Err(error) = run(
            shell.args(["-c", line]).current_dir(mandate.folder()).stdin(Stdio::null()),
            at_end,
            ended,
            &log,
        ) {
            writeln!(log, "intertie: the command of --on-end has failed: {error}")?;
        }
    }
    if log.metadata()?.len() > 0 {
        let path = mandate.folder().join(format!("intertie-{}-end.log", ended.job.short()));
        // A result may have taken this name.
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let open = || {
            std::os::unix::fs::OpenOptionsExt::custom_flags(File::options().create(true).append(true), flags)
                .open(&path)
        };
        log.rewind()
            .and_then(|()| io::copy(&mut log, &mut open()?))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
