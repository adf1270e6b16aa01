//! The wrapper's end of the socket by which daemons follow it.
//!
//! The wrapper sends the start time; any byte from the daemon cancels; the kernel closes the socket
//! when the wrapper ends. No process id is involved, so none can be stale.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use intertie_protocol::Time;

#[derive(Default)]
pub(super) struct Followers {
    listener: Option<UnixListener>,
    connected: Vec<UnixStream>,
    started: Option<Time>,
    signalled: Arc<AtomicBool>,
}

impl Followers {
    pub(super) fn new(listener: UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener: Some(listener), ..Self::default() })
    }

    /// Listens for signals instead of daemons, for a wrapper that a batch system cancels. The batch system signals
    /// the supervisor too, which inherits the handler and so lives on.
    pub(super) fn of_signals() -> io::Result<Self> {
        let followers = Self::default();
        signal_hook::flag::register(libc::SIGTERM, followers.signalled.clone())?;
        Ok(followers)
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.connected.iter().map(AsFd::as_fd).chain(self.listener.as_ref().map(AsFd::as_fd))
    }

    pub(super) fn announce(&mut self, started: Time) {
        self.started = Some(started);
        self.connected.iter().for_each(|follower| tell(follower, started));
    }

    /// Greets newcomers, forgets those who left, and says whether anyone has cancelled.
    pub(super) fn serve(&mut self) -> bool {
        while let Some(Ok((follower, _))) = self.listener.as_ref().map(UnixListener::accept) {
            if follower.set_nonblocking(true).is_ok() {
                self.started.inspect(|started| tell(&follower, *started));
                self.connected.push(follower);
            }
        }
        let mut cancelled = self.signalled.swap(false, Ordering::Relaxed);
        self.connected.retain_mut(|follower| match follower.read(&mut [0]) {
            Ok(length) => {
                cancelled |= length > 0;
                false
            }
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });
        cancelled
    }
}

fn tell(mut follower: &UnixStream, started: Time) {
    let _ = follower.write_all(&started.0.to_be_bytes());
}
