//! Keeping a guest from the network.
//!
//! It gets a network namespace of its own, which has only a loopback interface. Many sites turn those namespaces off. There
//! the guest stays in the machine's, and is refused every socket by which it could reach anything outside its sandbox.

use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use landlock::{CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetError, Scope};
use rustix::net::{AddressFamily, SocketType};

use super::process::checked;

/// The sockets that a guest may make.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sockets {
    Usual,
    /// The guest may make only sockets of the Unix family.
    Unix,
    /// The guest may make only pairs of sockets that are connected to each other for good.
    Pairs,
}

/// Moves this process into a new network namespace, and says whether the machine allows that.
#[allow(unsafe_code)]
pub(super) fn leave() -> Result<bool> {
    // SAFETY: this flag changes nothing that the program relies on.
    match checked(unsafe { libc::unshare(libc::CLONE_NEWNET) }) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EINVAL | libc::EPERM)) => {
            Ok(false)
        }
        Err(error) => Err(error).context("cannot create a network namespace"),
        Ok(_) => raise_loopback().map(|()| true).context("cannot bring up the loopback interface"),
    }
}

/// Confines a process that must stay in the machine's network namespace, and returns the sockets that it may make.
/// Unix sockets with abstract names belong to that namespace, and only Landlock (Linux 6.12 and later) can keep a
/// process from the sockets of other processes.
pub(super) fn do_without() -> Sockets {
    let restrict = || -> Result<_, RulesetError> {
        let rules = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        rules.scope(Scope::AbstractUnixSocket)?.create()?.restrict_self()
    };
    if restrict().is_ok() { Sockets::Unix } else { Sockets::Pairs }
}

#[allow(unsafe_code)]
fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: `ifreq` is plain data for which zero is valid, and the call reads only that value.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    checked(result).map(drop)
}
