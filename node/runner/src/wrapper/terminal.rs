//! Gives a command a terminal. A process of the job's own stands between that terminal and the job's pipes.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::time::Duration;

use intertie_protocol::Typed;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, ioctl_tiocsctty, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::{process, supervisor};

/// How often the command is looked at while nothing is typed or printed.
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// How much is still passed on after the command's end. What it has left running may print for ever.
const MOST_LAST_READS: usize = 64;

struct Relay {
    keys: Option<PipeReader>,
    screen: PipeWriter,
    terminal: File,
    /// What has come from the user and is not yet whole, and the keys that the terminal has not yet taken.
    unread: Vec<u8>,
    untyped: Vec<u8>,
}

/// Starts the process, which exits as a shell would report the command's end.
pub(super) fn start(
    command: Command,
    keys: PipeReader,
    screen: PipeWriter,
    cgroups: Vec<File>,
) -> io::Result<Pid> {
    let terminal = File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?);
    let own = [keys.as_raw_fd(), screen.as_raw_fd(), terminal.as_raw_fd()];
    let keep: Vec<_> = cgroups.iter().map(File::as_raw_fd).chain(own).collect();
    process::fork(0, &keep, move || {
        let mut relay = Relay { keys: Some(keys), screen, terminal, unread: vec![], untyped: vec![] };
        let program = intertie_host::paths::abridged(command.get_program().as_ref());
        let status = supervisor::join(&cgroups).and_then(|()| relay.run(command)).unwrap_or_else(|error| {
            let _ = write!(relay.screen, "intertie: {program}: {error}\r\n");
            if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
        });
        std::process::exit(status)
    })
}

impl Relay {
    fn run(&mut self, mut command: Command) -> io::Result<i32> {
        unlockpt(&self.terminal)?;
        rustix::io::ioctl_fionbio(&self.terminal, true)?;
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let inner = ioctl_tiocgptpeer(&self.terminal, flags)?;
        command.stdin(inner.try_clone()?).stdout(inner.try_clone()?).stderr(inner.try_clone()?);
        #[allow(unsafe_code)]
        // SAFETY: the closure only makes system calls, and this process has a single thread.
        unsafe {
            command.pre_exec(|| Ok(setsid().and_then(|_| ioctl_tiocsctty(io::stdin()))?));
        }
        // The user's command sends the size of its window first, and programs ask for that as they start.
        process::wait_for(self.keys.iter().map(std::os::fd::AsFd::as_fd), Some(Duration::from_secs(2)))?;
        self.turn(Duration::ZERO)?;
        let mut child = command.spawn()?;
        loop {
            self.turn(LOOK_EVERY)?;
            if let Some(status) = child.try_wait()? {
                (0..MOST_LAST_READS).take_while(|_| self.print().unwrap_or(false)).count();
                return Ok(status.code().unwrap_or(128 + status.signal().unwrap_or_default()));
            }
        }
    }

    /// Passes on what the command has printed, and says whether there was anything.
    fn print(&mut self) -> io::Result<bool> {
        let mut buffer = [0; 4096];
        let count = self.terminal.read(&mut buffer).unwrap_or(0);
        self.screen.write_all(&buffer[..count]).map(|()| count > 0)
    }

    fn turn(&mut self, patience: Duration) -> io::Result<()> {
        let wanted = if self.untyped.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        let mut watched = vec![PollFd::new(&self.terminal, wanted)];
        watched.extend(
            self.keys.iter().filter(|_| self.untyped.is_empty()).map(|keys| PollFd::new(keys, PollFlags::IN)),
        );
        let _ = poll(&mut watched, Timespec::try_from(patience).ok().as_ref());
        let has_keys = watched.get(1).is_some_and(|keys| !keys.revents().is_empty());
        self.print()?;
        if let Some(keys) = self.keys.as_mut().filter(|_| has_keys) {
            let mut buffer = [0; 4096];
            match keys.read(&mut buffer)? {
                0 => self.keys = None,
                count => self.unread.extend(&buffer[..count]),
            }
        }
        let mut rest = &self.unread[..];
        while let Some(typed) = Typed::take(&mut rest) {
            match typed {
                Typed::Key(key) => self.untyped.push(key),
                Typed::Size { rows, columns } => tcsetwinsize(
                    &self.terminal,
                    Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
                )?,
            }
        }
        self.unread = rest.into();
        self.untyped.drain(..self.terminal.write(&self.untyped).unwrap_or(0));
        Ok(())
    }
}
