//! The prologs and epilogs of a step and of its tasks.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::launch::Variables;
use super::programs;
use super::step::{Piece, Step};

/// Runs the program of `--prolog` or `--epilog`, with the step's command as its arguments.
pub(super) fn of_step(step: &Step, option: &str) -> Result<()> {
    let Some(program) = step.options().value(option).filter(|program| *program != "none") else {
        return Ok(());
    };
    let mut command = programs::command(program.as_ref(), None);
    run(command.args(step.pieces[0].command).stdout(Stdio::inherit()), option, program).map(drop)
}

/// Runs the program of `--task-prolog`, which may change the task's variables. Returns what it wants printed.
pub(super) fn before_task(piece: &Piece, variables: &mut Variables) -> Result<Vec<u8>> {
    let mut printed = Vec::new();
    for line in of_task(piece, "task-prolog", variables)?.split(|byte| *byte == b'\n') {
        if let Some(setting) = line.strip_prefix(b"export ")
            && let Some(at) = setting.iter().position(|byte| *byte == b'=')
        {
            let (name, value) = (setting[..at].trim_ascii(), &setting[at + 1..]);
            variables.insert(OsStr::from_bytes(name).into(), OsStr::from_bytes(value).into());
        } else if let Some(name) = line.strip_prefix(b"unset ") {
            variables.remove(OsStr::from_bytes(name.trim_ascii()));
        } else if let Some(text) = line.strip_prefix(b"print ") {
            printed.extend([text, b"\n"].concat());
        }
    }
    Ok(printed)
}

/// Runs the program that `option` names with a task's variables, and returns its output.
pub(super) fn of_task(piece: &Piece, option: &str, variables: &Variables) -> Result<Vec<u8>> {
    let Some(program) = piece.options.value(option).filter(|program| *program != "none") else {
        return Ok(Vec::new());
    };
    let mut command = programs::command(program.as_ref(), piece.options.value("chdir"));
    run(command.env_clear().envs(variables), option, program)
}

fn run(command: &mut Command, option: &str, program: &str) -> Result<Vec<u8>> {
    let output = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run --{option}={program}"))?;
    ensure!(output.status.success(), "--{option}={program} has failed ({})", output.status);
    Ok(output.stdout)
}
