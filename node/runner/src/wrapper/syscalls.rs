//! The system calls that a guest is refused, because namespaces do not confine them.

use std::collections::BTreeMap;

use anyhow::Result;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::network::Sockets;

const REFUSED: [libc::c_long; 10] = [
    // Keys belong to a host user, who may be the daemon's.
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    // These show the host, or are the usual ways into its kernel.
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_syslog,
    libc::SYS_userfaultfd,
    // What is done through a ring passes no filter.
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

/// The families of sockets that a guest may use. Other families, such as vsock, reach past a network namespace.
const SOCKET_FAMILIES: [libc::c_int; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];

/// On x86-64, a call has a second number with this bit set.
const X32: libc::c_long = 0x4000_0000;

/// Filters this process and all that it starts. A call of another architecture kills the caller.
pub(super) fn restrict(sockets: Sockets) -> Result<()> {
    let first = |is, value| SeccompCondition::new(0, SeccompCmpArgLen::Dword, is, value);
    let families = if sockets == Sockets::Usual { &SOCKET_FAMILIES[..] } else { &[libc::AF_UNIX] };
    let unknown_family = families.iter().map(|family| first(SeccompCmpOp::Ne, *family as u64));
    let unknown_family = SeccompRule::new(unknown_family.collect::<Result<_, _>>()?)?;
    // A datagram socket can send to any name even if it is one of a pair. The Unix family treats a raw socket as a
    // datagram socket.
    let of_type = |kind| {
        SeccompRule::new(vec![SeccompCondition::new(
            1,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::MaskedEq(0xf),
            kind as u64,
        )?])
    };
    let (refused_sockets, refused_pairs) = match sockets {
        Sockets::Pairs => {
            (vec![], vec![unknown_family, of_type(libc::SOCK_DGRAM)?, of_type(libc::SOCK_RAW)?])
        }
        _ => (vec![unknown_family.clone()], vec![unknown_family]),
    };
    // The supervisor has the job's user id, which is all that the kernel asks before lowering its limits.
    let on_supervisor = SeccompRule::new(vec![first(SeccompCmpOp::Eq, 1)?])?;

    let mut rules = BTreeMap::from(REFUSED.map(|call| (call, Vec::new())));
    rules.insert(libc::SYS_socket, refused_sockets);
    rules.insert(libc::SYS_socketpair, refused_pairs);
    rules.insert(libc::SYS_prlimit64, vec![on_supervisor]);
    if cfg!(target_arch = "x86_64") {
        rules.extend(rules.clone().into_iter().map(|(call, rule)| (call | X32, rule)));
    }
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
