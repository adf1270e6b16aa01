//! The signals that `srun` catches, and which of them it passes on to its tasks.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::process::Signal;
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
const OTHERS: [Signal; 6] =
    [Signal::USR1, Signal::USR2, Signal::ALARM, Signal::CONT, Signal::URG, Signal::XCPU];
/// The longest time between the SIGTERM and the SIGCONT that end a job.
const PAIRED_WITHIN: Duration = Duration::from_millis(500);

/// The wrapper and Slurm both end a job by sending SIGTERM and SIGCONT to each of its processes. To forward that
/// SIGTERM would give a task two, and many programs give up their checkpoint at the second. So a SIGTERM from
/// outside the job is held back for a moment, and is dropped if a SIGCONT comes with it.
pub(super) struct Signals {
    delivery: SignalDelivery<UnixStream, WithRawSiginfo>,
    /// When the SIGTERM came that is being held back.
    held: Option<Instant>,
    /// When a SIGCONT last came from outside the job.
    continued: Option<Instant>,
    /// Whether any signal has come that the tasks may be answering.
    pub(super) any_came: bool,
}

impl Signals {
    pub(super) fn catch() -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        let all = ENDING.into_iter().chain(OTHERS).chain([Signal::CHILD]).map(Signal::as_raw);
        let delivery = SignalDelivery::with_pipe(read, write, WithRawSiginfo, all)?;
        Ok(Self { delivery, held: None, continued: None, any_came: false })
    }

    /// Returns a signal that asks the step to end, if one has come, and drops other signals. It is for a step that
    /// has no tasks yet.
    pub(super) fn request_to_end(&mut self) -> Option<Signal> {
        self.delivery.pending().find_map(|info| ENDING.into_iter().find(|one| one.as_raw() == info.si_signo))
    }

    /// Returns the signals that the tasks should get now.
    pub(super) fn due(&mut self) -> Vec<Signal> {
        let (mut due, now) = (Vec::new(), Instant::now());
        for info in self.delivery.pending() {
            let Some(signal) = Signal::from_named_raw(info.si_signo).filter(|one| *one != Signal::CHILD)
            else {
                continue;
            };
            self.any_came = true;
            if signal == Signal::TERM && is_from_outside(&info) {
                self.held.get_or_insert(now);
                continue;
            }
            if signal == Signal::CONT && is_from_outside(&info) {
                self.continued = Some(now);
            }
            due.push(signal);
        }
        if let Some(held) = self.held {
            if self.continued.is_some_and(|continued| continued + PAIRED_WITHIN >= held) {
                self.held = None;
            } else if now >= held + PAIRED_WITHIN {
                self.held = None;
                due.push(Signal::TERM);
            }
        }
        due
    }

    /// Tells when `due` must be called even if no signal comes.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.held.map(|held| held + PAIRED_WITHIN)
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.delivery.get_read().as_fd()
    }
}

/// Says whether a signal comes from outside the job. A sender outside the sandbox has the id 0. The supervisor has
/// the same name as the wrapper.
fn is_from_outside(info: &libc::siginfo_t) -> bool {
    #[allow(unsafe_code)]
    // SAFETY: the kernel fills in the whole structure, and any bits are a valid process id.
    let sender = unsafe { info.si_pid() };
    sender == 0 || fs::read(format!("/proc/{sender}/comm")).is_ok_and(|name| name == b"intertie-wrap\n")
}
