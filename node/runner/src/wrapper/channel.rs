//! What the wrapper and the supervisor say to each other.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use intertie_protocol::{Ending, Span, Time, Warning};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A message from the wrapper to the supervisor.
#[derive(Serialize, Deserialize)]
pub(super) enum Instruction {
    Start,
    /// The time limit is near.
    Warn(Warning),
    Terminate,
    Kill,
    Pack {
        room: u64,
        /// Whether the job has been cut short, and may go on elsewhere with all its files.
        is_checkpoint: bool,
    },
}

/// A message from the supervisor to the wrapper.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// The unpacked inputs take this many bytes.
    Unpacked(u64),
    /// The inputs are in place.
    Ready,
    /// The job's folders are in memory, and take this many bytes.
    Holds(u64),
    /// The command has not run, and the supervisor gives up.
    Failed {
        ending: Ending,
        note: String,
    },
    Started(Time),
    /// Every process of the job is gone.
    Ended {
        ending: Ending,
        cpu_time: Span,
        largest_process: u64,
    },
    Packed {
        note: String,
        overflowed: bool,
    },
}

pub(super) struct Channel<Out, In>(OwnedFd, PhantomData<(Out, In)>);

/// The most bytes in a message. That is enough for the longest note, even if JSON escapes every byte of it.
const LONGEST_MESSAGE: usize = 8 * intertie_protocol::Outcome::LONGEST_NOTE;

pub(super) fn pair<A, B>() -> io::Result<(Channel<A, B>, Channel<B, A>)> {
    let (a, b) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    Ok((Channel(a, PhantomData), Channel(b, PhantomData)))
}

impl<Out: Serialize, In: DeserializeOwned> Channel<Out, In> {
    /// Sends a message and ignores a failure. A dead peer is noticed on receiving, after whatever it said last.
    pub(super) fn send(&self, message: &Out) {
        if let Ok(bytes) = serde_json::to_vec(message) {
            let _ = retry_on_intr(|| net::send(&self.0, &bytes, SendFlags::NOSIGNAL));
        }
    }

    /// Waits for a message. Fails if the peer is gone.
    pub(super) fn receive(&self) -> io::Result<In> {
        self.receive_with(RecvFlags::empty())
    }

    pub(super) fn try_receive(&self) -> io::Result<Option<In>> {
        match self.receive_with(RecvFlags::DONTWAIT) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            message => message.map(Some),
        }
    }

    fn receive_with(&self, flags: RecvFlags) -> io::Result<In> {
        let mut buffer = [0; LONGEST_MESSAGE];
        loop {
            match net::recv(&self.0, &mut buffer, flags) {
                // A peer that left messages unread causes one reset, ahead of its own last words.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                Err(error) => return Err(error.into()),
                Ok((0, _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok((length, _)) => return Ok(serde_json::from_slice(&buffer[..length])?),
            }
        }
    }
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<Out, In> From<OwnedFd> for Channel<Out, In> {
    fn from(socket: OwnedFd) -> Self {
        Self(socket, PhantomData)
    }
}
