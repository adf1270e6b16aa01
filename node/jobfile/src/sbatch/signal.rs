//! The signal that `--signal` asks for ahead of a job's time limit.

use intertie_protocol::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Warning {
    pub number: u8,
    /// How long before the time limit the signal is sent.
    pub before: Span,
    /// Whether only the script's own shell gets the signal. Otherwise only the steps that `srun` started get it.
    pub is_for_shell: bool,
}

const NAMES: [(&str, i32); 18] = [
    ("HUP", libc::SIGHUP),
    ("INT", libc::SIGINT),
    ("QUIT", libc::SIGQUIT),
    ("ABRT", libc::SIGABRT),
    ("KILL", libc::SIGKILL),
    ("USR1", libc::SIGUSR1),
    ("USR2", libc::SIGUSR2),
    ("PIPE", libc::SIGPIPE),
    ("ALRM", libc::SIGALRM),
    ("TERM", libc::SIGTERM),
    ("CHLD", libc::SIGCHLD),
    ("CONT", libc::SIGCONT),
    ("STOP", libc::SIGSTOP),
    ("TSTP", libc::SIGTSTP),
    ("TTIN", libc::SIGTTIN),
    ("TTOU", libc::SIGTTOU),
    ("URG", libc::SIGURG),
    ("XCPU", libc::SIGXCPU),
];

/// Reads `[R][B]:SIGNAL[@SECONDS]`. The `R` only lets a job overlap one of Slurm's reservations, so it is not kept.
pub(super) fn read(text: &str) -> Result<Warning, &'static str> {
    let text = text.to_ascii_uppercase();
    let rest = text.trim_start_matches(['R', 'B']);
    let is_for_shell = text[..text.len() - rest.len()].contains('B');
    let rest = rest.strip_prefix(':').unwrap_or(rest);
    let (signal, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
    let name = signal.strip_prefix("SIG").unwrap_or(signal);
    let named = NAMES.into_iter().find(|(known, _)| *known == name).map(|(_, number)| number as u8);
    match (named.or(signal.parse().ok()), seconds.parse::<u16>()) {
        (Some(number @ 1..=64), Ok(seconds)) => {
            Ok(Warning { number, before: Span::seconds(seconds.into()), is_for_shell })
        }
        _ => Err("write it like USR1@120 or B:TERM@60, with at most 65535 seconds"),
    }
}
