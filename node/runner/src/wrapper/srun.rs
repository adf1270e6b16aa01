//! The stand-in for `srun`. It starts a step's tasks beside the script, since the real one would leave the sandbox.

mod hooks;
mod input;
mod launch;
mod options;
mod output;
mod pmi;
mod programs;
mod signals;
mod step;
mod supervise;
mod turn;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;

use self::launch::Launcher;
use self::signals::Signals;
use self::step::{Request, Step};
use self::supervise::Supervisor;
use self::turn::Turn;

/// The variable with the job's CPUs and parts.
pub(super) const PARTS: &str = "INTERTIE_STEPS";

pub(crate) fn main(arguments: Vec<OsString>) -> ExitCode {
    run(&arguments).map(ExitCode::from).unwrap_or_else(|error| {
        complain(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn run(arguments: &[OsString]) -> Result<u8> {
    // This comes first, so that a signal meant for running tasks does not kill a step that is still waiting.
    let mut signals = Signals::catch()?;
    let step = match Request::read(arguments)? {
        Request::Run(step) => step,
        Request::Print(text) => {
            std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes())?;
            return Ok(0);
        }
    };
    match Turn::wait(&step, &mut signals)? {
        Ok(turn) => run_in_turn(&step, &turn, signals),
        Err(signal) => Ok(128 + signal.as_raw() as u8),
    }
}

fn run_in_turn(step: &Step, turn: &Turn, signals: Signals) -> Result<u8> {
    hooks::of_step(step, "prolog")?;
    let mut launcher = Launcher::new(step, turn)?;
    let (tasks, pmi) = launcher.start_all()?;
    let status = Supervisor::new(step, tasks, pmi, signals).run()?;
    launcher.finish();
    if let Err(error) = hooks::of_step(step, "epilog") {
        complain(format_args!("{error:#}"));
    }
    Ok(status)
}

/// Unlike `eprintln!`, this does not panic when whatever reads the messages has ended.
fn complain(message: impl std::fmt::Display) {
    let line = format!("srun: error: {message}\n");
    let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
}
