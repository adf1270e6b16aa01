//! Intertie federations on one machine.

mod advise;
mod api;
mod bench;
mod chaos;
mod demo;
mod faults;
mod federation;
mod member;
mod ports;
mod process;
mod replay;
mod up;
mod workload;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use intertie::cli::manual;
use intertie::screen;
use intertie::screen::Screen;

/// Try Intertie on one machine
#[derive(Parser)]
#[command(name = "intertie-testnet", version)]
struct Arguments {
    /// Print one JSON value, and nothing else, on standard output
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start three sites, give the smallest too much work, show where it ran, and clean up
    Demo,
    /// Start real daemons on loopback, with agreements between them, and leave them running
    Up(up::Up),
    /// Cancel the jobs and stop the daemons that `up` started; their folders stay
    Down {
        /// The folder that was given to `up`
        #[arg(long, value_name = "FOLDER")]
        dir: PathBuf,
    },
    /// Simulate sites with their logs, alone and federated, and compare how long jobs wait
    Replay(replay::Replay),
    /// Try the lending settings on your own job log, and recommend one
    Advise(advise::Advise),
    /// Simulate sites under random faults, and check every promise
    Faults(faults::Faults),
    /// Run real daemons and jobs under random kills, pauses and network faults, and judge them from outside
    Chaos(chaos::Chaos),
    /// Run one benchmark beside what it is compared with
    Bench(bench::Bench),
    /// Print a script that completes commands in your shell
    Completions { shell: manual::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    ManualPages { folder: PathBuf },
}

/// `7`, `0..200` or `1..=200`.
fn seeds(text: &str) -> Result<Range<u64>, &'static str> {
    let number = |text: &str| text.trim().parse::<u64>().ok();
    let (start, end) = match (text.split_once("..="), text.split_once("..")) {
        (Some((first, last)), _) => (number(first), number(last).and_then(|last| last.checked_add(1))),
        (None, Some((first, end))) => (number(first), number(end)),
        (None, None) => (number(text), number(text).and_then(|only| only.checked_add(1))),
    };
    let range = start.zip(end).map(|(start, end)| start..end).filter(|range| !range.is_empty());
    range.ok_or("write one seed, or a range such as 0..200, which ends before its second number")
}

fn main() -> ExitCode {
    if let Some(status) = intertie_runner::main(intertie::cli::stage) {
        return status;
    }
    // Under that name this program is `intertie`, so a testnet needs no second one to be built or found.
    if std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with(member::PROGRAM)) {
        return intertie::cli::main();
    }
    let Arguments { json, command } = Arguments::parse();
    run(command, Screen { json }).unwrap_or_else(|error| screen::fail(&error, Screen { json }))
}

fn run(command: Command, screen: Screen) -> Result<ExitCode> {
    match command {
        Command::Demo => demo::run(screen)?,
        Command::Replay(replay) => replay.run(screen)?,
        Command::Advise(advise) => advise.run(screen)?,
        Command::Faults(faults) => return faults.run(screen),
        Command::Chaos(chaos) => return chaos.run(screen),
        Command::Bench(bench) => return bench.run(screen),
        Command::Completions { shell } => manual::complete(shell, Arguments::command())?,
        Command::ManualPages { folder } => manual::write_pages(Arguments::command(), &folder)?,
        Command::Up(up) => up.run(screen)?,
        Command::Down { dir } => up::down(&dir, screen)?,
    }
    Ok(ExitCode::SUCCESS)
}
