//! Runs one command of a batch system: with no shell, none of the caller's environment, and a time limit.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

const PATIENCE: Duration = Duration::from_secs(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Blocks until the command has succeeded, and returns its standard output and, as one line, its standard error.
///
/// `config` is the variable that names the batch system's config, with its value. `run_as` is a user and a group.
pub fn run(
    line: &[impl AsRef<OsStr>],
    input: &str,
    config: Option<(&str, PathBuf)>,
    run_as: Option<(u32, u32)>,
) -> Result<(String, String)> {
    let program = line[0].as_ref().display();
    let mut command = Command::new(&line[0]);
    command.args(&line[1..]).current_dir("/").env_clear();
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path))).envs(config);
    // Slurm then prints times as seconds, and does not shorten a list of an array's tasks.
    command.envs([("SLURM_TIME_FORMAT", "%s"), ("SLURM_BITSTR_LEN", "0")]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    if let Some((uid, gid)) = run_as.filter(|(uid, _)| *uid != rustix::process::geteuid().as_raw()) {
        command.uid(uid).gid(gid);
    }
    let child = command.spawn().with_context(|| format!("cannot run {program}; is it on the PATH?"))?;
    let output = finish(child, input.as_bytes(), PATIENCE)?;
    let output = output.with_context(|| format!("{program} gave no answer in 20s"))?;
    let complaint = String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        &complaint[..complaint.floor_char_boundary(512)]
    );
    Ok((String::from_utf8_lossy(&output.stdout).into(), complaint))
}

/// Gives the child its input and collects its output. Returns `None`, and kills the child, if it has not ended in time.
fn finish(mut child: Child, input: &[u8], patience: Duration) -> io::Result<Option<Output>> {
    let output = exchange(&mut child, input, Instant::now() + patience);
    if !matches!(output, Ok(Some(_))) {
        child.kill().ok();
        // A process that hangs on a file system dies late, and the caller must not wait for that.
        std::thread::Builder::new().spawn(move || child.wait()).ok();
    }
    output
}

fn without_blocking(pipe: impl Into<OwnedFd>) -> io::Result<File> {
    let pipe = File::from(pipe.into());
    rustix::io::ioctl_fionbio(&pipe, true)?;
    Ok(pipe)
}

/// Serves all three pipes together, since a child may fill one before it turns to another.
fn exchange(child: &mut Child, mut input: &[u8], deadline: Instant) -> io::Result<Option<Output>> {
    let mut stdin = child.stdin.take().map(without_blocking).transpose()?;
    let mut streams = [
        (child.stdout.take().map(without_blocking).transpose()?, Vec::new()),
        (child.stderr.take().map(without_blocking).transpose()?, Vec::new()),
    ];
    loop {
        if let Some(pipe) = &mut stdin {
            match pipe.write(input) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(written) if written < input.len() => input = &input[written..],
                // A command that exits without reading its input reports the reason itself.
                _ => stdin = None,
            }
        }
        for (pipe, bytes) in &mut streams {
            match pipe.as_mut().map(|pipe| pipe.read_to_end(bytes)) {
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                Some(Err(error)) => return Err(error),
                _ => *pipe = None,
            }
        }
        let readers = streams.iter().flat_map(|(pipe, _)| pipe).map(|pipe| PollFd::new(pipe, PollFlags::IN));
        let mut open: Vec<_> =
            stdin.iter().map(|pipe| PollFd::new(pipe, PollFlags::OUT)).chain(readers).collect();
        if open.is_empty() {
            break;
        }
        let Some(left) = deadline.checked_duration_since(Instant::now()) else { return Ok(None) };
        match poll(&mut open, Some(&left.try_into().map_err(io::Error::other)?)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    // The pipes usually close as the process ends, so the first pauses are short.
    let ([(_, stdout), (_, stderr)], mut pause) = (streams, Duration::from_micros(50));
    loop {
        match child.try_wait()? {
            Some(status) => return Ok(Some(Output { status, stdout, stderr })),
            None if Instant::now() > deadline => return Ok(None),
            None => std::thread::sleep(pause),
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_may_print_more_than_a_pipe_holds_before_it_has_read_its_input() {
        let input = "x".repeat(1 << 20);
        let line = ["sh", "-c", "head -c 300000 /dev/zero; cat; echo ' all\n done' >&2"];
        let (printed, complaint) = run(&line, &input, None, None).unwrap();
        assert_eq!((printed.len(), complaint.as_str()), (300_000 + input.len(), "all done"));
    }

    #[test]
    fn a_command_that_fails_without_reading_gives_its_own_words() {
        let line = ["sh", "-c", "echo no $CONF >&2; exit 1"];
        let failed = run(&line, &"x".repeat(1 << 20), Some(("CONF", "/config".into())), None);
        assert_eq!(failed.unwrap_err().to_string(), "sh failed: no /config");
    }

    #[test]
    fn a_command_that_hangs_is_given_up_whether_or_not_its_pipes_are_open() {
        for stdout in [Stdio::piped(), Stdio::null()] {
            let child = Command::new("sleep").arg("600").stdout(stdout).spawn().unwrap();
            assert!(finish(child, &[], Duration::from_millis(50)).unwrap().is_none());
        }
    }
}
