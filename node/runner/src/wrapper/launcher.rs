//! The *launcher* is a small process that stays beside the daemon and forks each wrapper, so that no job waits for the whole
//! program to be loaded.
//!
//! For each job the daemon passes it one end of a new socket. The order then goes through that socket to the wrapper. The
//! launcher never reads an order, so no wrapper inherits another job's secrets.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

use super::{LAUNCHER, WRAPPER, process, run};

/// The bytes of a wrapper's random mark.
const MARK_BYTES: usize = 16;

/// Returns the command that starts a launcher, and the socket on which that takes requests. It ends when the socket closes.
pub fn command(program: &Path) -> io::Result<(Command, UnixStream)> {
    let (own, its) = UnixStream::pair()?;
    let mut command = Command::new(program);
    // The argument makes the command line as long as that of a wrapper, which is written over it.
    command.arg0(LAUNCHER).arg(" ".repeat(WRAPPER.len() + 2 * MARK_BYTES - LAUNCHER.len()));
    command.stdin(OwnedFd::from(its)).stdout(Stdio::null());
    Ok((command, own))
}

/// Asks for a wrapper. It reads its order from `wire` to the end, and closes that once it has claimed the contract or has
/// written why it could not.
pub fn request(launcher: impl AsFd, wire: impl AsFd) -> io::Result<()> {
    let (mut space, wires) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [wire.as_fd()]);
    let mut passed = SendAncillaryBuffer::new(&mut space);
    passed.push(SendAncillaryMessage::ScmRights(&wires));
    sendmsg(launcher, &[IoSlice::new(&[0])], &mut passed, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Returns the socket of the next request, or `None` when the daemon has gone.
fn next_request() -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut passed = RecvAncillaryBuffer::new(&mut space);
    recvmsg(io::stdin(), &mut [IoSliceMut::new(&mut [0])], &mut passed, RecvFlags::CMSG_CLOEXEC)?;
    Ok(passed.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut wires) => wires.next(),
        _ => None,
    }))
}

/// The launcher returns from this when the daemon has gone, and each wrapper when its job is over.
pub(crate) fn main() -> Result<()> {
    process::detach()?;
    process::leave_children_to_the_kernel();
    while let Some(wire) = next_request()? {
        match process::split() {
            Ok(Some(_)) => {}
            Ok(None) => {
                let mark = hex::encode(intertie_host::random::<MARK_BYTES>());
                process::talk_over(wire)?;
                process::rewrite_command_line(&[WRAPPER, &mark])?;
                return run::for_daemon(&mark);
            }
            // The daemon learns of it from the socket, and lets the job wait again.
            Err(error) => drop(rustix::io::write(wire, error.to_string().as_bytes())),
        }
    }
    Ok(())
}
