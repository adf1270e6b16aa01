//! The `intertie-testnet` command, as its users run it.

#![allow(clippy::unwrap_used, reason = "the helpers of tests may fail as tests do")]

mod advise;
mod bench;
mod daemons;
mod faults;
mod layers;
mod logs;
mod manual;
mod model;
mod package;
mod replay;

use std::process::Command;

use serde_json::Value;

fn testnet() -> Command {
    Command::new(env!("CARGO_BIN_EXE_intertie-testnet"))
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [said, complaints] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{said}{complaints}");
    said
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command.arg("--json"))).unwrap()
}

/// Written past the test runner, which hides what a passing test prints.
fn skipped(why: std::fmt::Arguments) {
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or("a test"));
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).ok();
}
