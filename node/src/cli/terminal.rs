//! `intertie run --pty`: the user's terminal stands for that of a job.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use intertie_api_types::jobs::{JobView, StdinView};
use intertie_protocol::Typed;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::client::{Client, patiently};
use super::follow::{await_end, copy_output};
use crate::screen::{short, tell};

const LOOK_EVERY: Duration = Duration::from_millis(50);
/// Ctrl-]. So many of them in a row end a job that no longer answers.
const LEAVE: (u8, usize) = (0x1d, 3);

pub(super) fn require() -> Result<()> {
    ensure!(io::stdin().is_terminal(), "--pty needs a terminal, and standard input is none");
    Ok(())
}

/// While it lasts, every key goes to the job, Ctrl-C too.
struct RawMode(Termios);

impl RawMode {
    fn begin() -> io::Result<Self> {
        let usual = tcgetattr(io::stdin())?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        tcsetattr(io::stdin(), OptionalActions::Now, &self.0).ok();
    }
}

struct Keyboard<'a> {
    client: &'a Client,
    job: &'a str,
    sent: u64,
    size: Option<Typed>,
}

impl Keyboard<'_> {
    /// Sends the keys, and before them the size of the window if that has changed.
    fn send(&mut self, keys: &[u8]) -> Result<()> {
        let size = tcgetwinsize(io::stdin())
            .ok()
            .map(|size| Typed::Size { rows: size.ws_row, columns: size.ws_col });
        let (changed, mut bytes) =
            (size.filter(|_| std::mem::replace(&mut self.size, size) != size), Vec::new());
        changed
            .into_iter()
            .chain(keys.iter().copied().map(Typed::Key))
            .for_each(|typed| typed.encode(&mut bytes));
        if !bytes.is_empty() {
            let (route, place) = (["jobs", self.job, "stdin"], [("offset", self.sent.to_string())]);
            self.sent =
                patiently(false, || self.client.upload::<StdinView>(&route, &place, bytes.clone().into()))?
                    .bytes;
        }
        Ok(())
    }

    /// Returns when `goes_on` says no, the terminal is gone, or the user wants to leave.
    fn forward(&mut self, goes_on: impl Fn() -> bool) -> Result<()> {
        let (stdin, mut keys, mut in_a_row) = (io::stdin(), [0; 4096], 0);
        while goes_on() && in_a_row < LEAVE.1 {
            let is_ready =
                poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Timespec::try_from(LOOK_EVERY).ok().as_ref())
                    == Ok(1);
            let count = if is_ready { rustix::io::read(&stdin, &mut keys).unwrap_or(0) } else { 0 };
            for key in &keys[..count] {
                in_a_row = if *key == LEAVE.0 || in_a_row >= LEAVE.1 { in_a_row + 1 } else { 0 };
            }
            if is_ready && count == 0 {
                break;
            }
            self.send(&keys[..count])?;
        }
        Ok(())
    }
}

/// Submits a job and stays with it. A job whose user has gone is cancelled, since nobody could reach it again.
pub(super) fn attend(client: &Client, submit: impl FnOnce() -> Result<JobView>) -> Result<JobView> {
    let must_leave = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, must_leave.clone())?;
    }
    let mut job = submit()?;
    let (id, stays, mut said) = (job.id.clone(), || !must_leave.load(Ordering::Relaxed), None);
    let mut keyboard = Keyboard { client, job: &id, sent: 0, size: None };
    let mut talk = || {
        keyboard.send(&[])?;
        for turn in 0.. {
            if job.started.is_some() || job.is_over() || !stays() {
                break;
            }
            if turn > 20 && job.reason != said {
                said = job.reason.clone();
                tell(&format!("job {} is waiting: {}", short(&id), said.as_deref().unwrap_or_default()));
            }
            std::thread::sleep(LOOK_EVERY * 2);
            job = patiently(true, || client.get(&["jobs", &id], &[]))?;
        }
        let _raw = RawMode::begin().context("cannot take over the terminal")?;
        std::thread::scope(|scope| {
            let screen = scope.spawn(|| copy_output(client, &id, "stdout", true, &mut io::stdout()));
            let typed = keyboard.forward(|| stays() && !screen.is_finished());
            if !screen.is_finished() {
                drop(_raw);
                client.post::<JobView>(&["jobs", &id, "cancel"], &())?;
                tell("");
                tell(&format!("cancelling job {}; press Ctrl-C to leave without waiting", short(&id)));
                signal_hook::flag::register_conditional_shutdown(SIGINT, 130, Arc::new(true.into()))?;
            }
            typed.and(screen.join().expect("copying does not panic"))
        })
    };
    talk().inspect_err(|_| drop(client.post::<JobView>(&["jobs", &id, "cancel"], &())))?;
    await_end(client, job)
}
