//! Which program each task runs.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, anyhow};
use intertie_slurm_syntax::indices;
use rustix::fs::{Access, access};

use super::step::Piece;

/// Returns the words of each task's command.
pub(super) fn of(piece: &Piece) -> Result<Vec<Vec<OsString>>> {
    let count = piece.ranks.count as usize;
    if !piece.options.has("multi-prog") {
        return Ok(vec![piece.command.to_vec(); count]);
    }
    let path = Path::new(&piece.command[0]);
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut commands = vec![None; count];
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.starts_with('#')) {
        let wrong =
            || anyhow!("{}:{number}: write ranks and a program, as in `0,2-3 ./a %t`", path.display());
        let words = shlex::split(line).ok_or_else(wrong)?;
        let (ranks, words) = match &words[..] {
            [] => continue,
            [_] => return Err(wrong()),
            [all, words @ ..] if all == "*" => {
                ((0..piece.ranks.count).filter(|rank| commands[*rank as usize].is_none()).collect(), words)
            }
            [list, words @ ..] => (indices::read(list).map_err(|_| wrong())?, words),
        };
        for (offset, rank) in ranks.into_iter().enumerate() {
            let fill =
                |word: &String| word.replace("%t", &rank.to_string()).replace("%o", &offset.to_string());
            let words = words.iter().map(fill).map(OsString::from).chain(piece.command[1..].iter().cloned());
            let Some(command) = commands.get_mut(rank as usize) else { continue };
            command.get_or_insert(words.collect());
        }
    }
    let missing = |rank| format!("{} names no program for task {rank}", path.display());
    (0..).zip(commands).map(|(rank, command): (u32, _)| command.with_context(|| missing(rank))).collect()
}

/// Looks for the program on `srun`'s own `PATH`, which a task may not have, and then in the task's folder.
pub(super) fn command(program: &OsStr, folder: Option<&str>) -> Command {
    let path = env::var_os("PATH").unwrap_or_default();
    let places = env::split_paths(&path).chain([".".into()]).filter(|_| !program.as_bytes().contains(&b'/'));
    let found = places.map(|place| Path::new(".").join(place).join(program)).find(|file| {
        let file = Path::new(folder.unwrap_or(".")).join(file);
        file.is_file() && access(&file, Access::EXEC_OK).is_ok()
    });
    let mut command = Command::new(found.as_deref().map_or(program, Path::as_os_str));
    command.arg0(program);
    if let Some(folder) = folder {
        command.current_dir(folder);
    }
    command
}
