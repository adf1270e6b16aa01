//! Runs a benchmark in a process of its own, so that nothing of it is left however it ends.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, ExitCode};

use anyhow::{Result, bail};
use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, wait};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::process::end_descendants;

/// The hidden flag with which the command is run again.
pub(super) const FLAG: &str = "in-custody";

/// Runs this command again. Afterwards, or on a signal, it ends all that the command has started and removes its files.
pub(super) fn run() -> Result<ExitCode> {
    let scratch = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o711)).tempdir()?;
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM])?;
    // Wrappers and the peers' daemons leave their parents, and so become children of this process.
    set_child_subreaper(Some(getpid()))?;
    let mut again = Command::new(std::env::current_exe()?);
    again.args(std::env::args_os().skip(1)).arg(format!("--{FLAG}")).env("TMPDIR", scratch.path());
    let (benchmark, mut status) = (Pid::from_child(&again.spawn()?), None);
    while status.is_none() && signals.forever().next() == Some(SIGCHLD) {
        while let Ok(Some((child, ending))) = wait(WaitOptions::NOHANG) {
            status = status.or(Some(ending).filter(|_| child == benchmark));
        }
    }
    end_descendants();
    match status.and_then(|status| status.exit_status()) {
        Some(code) => Ok(ExitCode::from(code as u8)),
        None => bail!("interrupted; all that the benchmark had started is stopped"),
    }
}
