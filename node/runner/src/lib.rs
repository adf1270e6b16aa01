//! All of Intertie that runs a job or acts with a user's rights. It talks to no other site, and has no asynchronous runtime and
//! no state machine, so that it can be audited alone.
//!
//! A [`wrapper`] runs one [`order`] on its node, for a guest in a sandbox. The [`deputy`] starts errands as a job's user,
//! and those take their orders from the user's own [`mandate`]. [`delivery`] writes results into the user's folder.
//!
//! This crate is internal to Intertie, and its items may change in any release.

pub mod at_end;
pub mod checkpoint;
pub mod delivery;
pub mod deputy;
mod errand;
pub mod identity;
pub mod journal;
pub mod mandate;
pub mod order;
pub mod selection;
pub mod tarball;
pub mod tree_archive;
pub mod wrapper;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use self::wrapper::{IN_BATCH, LAUNCHER, PROBE, launcher, probe, run, scontrol, srun};

/// Acts as the launcher, a wrapper, the probe, an errand or a stand-in if this process was started as one. It forks, so `main` must
/// call it before any thread exists.
pub fn main(stager: deputy::Stager) -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let program = arguments.next()?;
    if Path::new(&program).ends_with("srun") {
        return Some(srun::main(arguments.collect()));
    }
    if Path::new(&program).ends_with("scontrol") {
        return Some(scontrol::main(arguments.collect()));
    }
    let first = arguments.next()?.into_string().ok()?;
    let (result, mut complaints): (_, Box<dyn Write>) = match program.to_str()? {
        LAUNCHER => (launcher::main(), Box::new(io::stdout())),
        PROBE => (probe::main(&first), Box::new(io::stdout())),
        deputy::ERRAND => (errand::main(&first, stager), Box::new(io::sink())),
        _ if first == IN_BATCH => (run::for_batch_system(), Box::new(io::stderr())),
        _ => return None,
    };
    let Err(error) = result else { return Some(ExitCode::SUCCESS) };
    write!(complaints, "{error:#}").ok();
    Some(ExitCode::FAILURE)
}
