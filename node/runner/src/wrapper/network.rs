//! Keeping a guest from the network.
//!
//! It gets a network namespace of its own, which has only a loopback interface. Many sites turn those namespaces off. There
//! the guest stays in the machine's, and is refused every socket by which it could reach anything outside its sandbox.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use landlock::{CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetError, Scope};
use rustix::net::{AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketType, sendmsg};

use super::gateway::{JOB, LARGEST_PACKET};
use super::process::checked;

/// The device that a wrapper must be able to open in order to give a job the outbound network.
pub const TUN: &str = "/dev/net/tun";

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
        Ok(_) => raise(b"lo").map(|()| true).context("cannot bring up the loopback interface"),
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

/// Sends a request about an interface, with the value that `set` puts into it.
#[allow(unsafe_code)]
fn request(
    to: impl AsFd,
    kind: libc::Ioctl,
    name: &[u8],
    set: impl FnOnce(&mut libc::ifreq),
) -> io::Result<()> {
    // SAFETY: `ifreq` is plain data for which zero is valid, and the call uses only that value.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(name).for_each(|(place, byte)| *place = *byte as libc::c_char);
        set(&mut request);
        libc::ioctl(to.as_fd().as_raw_fd(), kind, &mut request)
    };
    checked(result).map(drop)
}

fn raise(name: &[u8]) -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    request(socket, libc::SIOCSIFFLAGS as _, name, |request| request.ifr_ifru.ifru_flags = libc::IFF_UP as _)
}

fn socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as libc::c_char));
    libc::sockaddr { sa_family: libc::AF_INET as _, sa_data }
}

/// Gives this process's new network an interface to which all that is not local is routed, and sends the other end of that
/// interface over the socket. Whoever gets it decides what becomes of each packet.
#[allow(unsafe_code)]
pub(super) fn route_through(wrapper: &OwnedFd) -> Result<()> {
    const NAME: &CStr = c"out0";
    let device =
        File::options().read(true).write(true).open(TUN).with_context(|| format!("cannot open {TUN}"))?;
    let (socket, name) =
        (rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?, NAME.to_bytes());
    request(&device, libc::TUNSETIFF, name, |request| {
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _
    })?;
    request(&socket, libc::SIOCSIFADDR as _, name, |request| {
        request.ifr_ifru.ifru_addr = socket_address(JOB)
    })?;
    request(&socket, libc::SIOCSIFMTU as _, name, |request| request.ifr_ifru.ifru_mtu = LARGEST_PACKET as _)?;
    raise(name)?;
    // SAFETY: `rtentry` is plain data for which zero is valid. The call reads it and the name, which outlives it.
    checked(unsafe {
        let mut route: libc::rtentry = std::mem::zeroed();
        [route.rt_dst, route.rt_genmask, route.rt_gateway] = [socket_address(Ipv4Addr::UNSPECIFIED); 3];
        (route.rt_flags, route.rt_dev) = (libc::RTF_UP, NAME.as_ptr().cast_mut());
        libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT as _, &route)
    })?;
    let (mut space, devices) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [device.as_fd()]);
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&devices));
    Ok(sendmsg(wrapper, &[io::IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL).map(drop)?)
}
