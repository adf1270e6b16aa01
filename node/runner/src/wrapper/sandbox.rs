//! A guest's namespaces, identity and rights.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{chown, fchown};
use std::path::Path;
use std::rc::Rc;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use intertie_protocol::Amount;
use rustix::io::Errno;
use rustix::process::{
    DumpableBehavior, Gid, Pid, Resource, Rlimit, Uid, getegid, geteuid, getrlimit, set_dumpable_behavior,
    setrlimit,
};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::inputs::TreeSource;
use super::network::{self, Sockets};
use super::space::Space;
use super::view::{Extras, View};
use super::{Host, cgroup, probe, process, syscalls};
use crate::identity::SPARE_IDS;

const NAMESPACES: libc::c_int =
    libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;

/// How the error begins on a machine that allows no sandbox at all.
pub const NO_NAMESPACES: &str = "cannot create namespaces";

/// The guest's user and group as it sees them. Programs that look their user up find this one.
const NOBODY: u32 = 65534;

pub(super) struct Sandbox {
    pub(super) view: View,
    amount: Amount,
    has_network: bool,
    outbound: Option<Rc<OwnedFd>>,
    /// What the sandbox needs open while it is built.
    descriptors: Vec<RawFd>,
    space: Option<Space>,
    /// The guest's user and group on the host. Only a wrapper that is root can give the guest ids other than its own.
    host_id: Option<(u32, u32)>,
}

impl Sandbox {
    /// `scratch` holds the folders that the job may write in, and becomes this process's current folder.
    pub(super) fn new(
        host: &Host,
        scratch: &Path,
        amount: Amount,
        extras: &Extras,
        run_as: Option<(u32, u32)>,
    ) -> Result<Self> {
        env::set_current_dir(scratch)?;
        let host_id = Self::guest_id(extras.cluster, run_as);
        let (user, group) = host_id.unzip();
        for folder in super::view::WRITABLE_FOLDERS {
            chown(folder, user, group).context("cannot give the guest a user id other than root's")?;
        }
        Ok(Self {
            view: View::plan(host, extras)?,
            amount,
            has_network: extras.has_network,
            outbound: extras.outbound.clone(),
            descriptors: extras
                .input_tree
                .iter()
                .flat_map(|tree| &tree.mapped)
                .chain(&extras.outbound)
                .map(|own| own.as_raw_fd())
                .collect(),
            space: extras.space,
            host_id,
        })
    }

    /// The guest's user and group on the host, if they differ from the wrapper's. `cluster` is the number of the job's cluster.
    pub(super) fn guest_id(cluster: Option<u32>, run_as: Option<(u32, u32)>) -> Option<(u32, u32)> {
        // No process has an id of 2^22 or more.
        let spare = || spare_id(cluster.map_or(std::process::id(), |number| (1 << 22) + number));
        geteuid().is_root().then(|| run_as.unwrap_or_else(|| (spare(), spare())))
    }

    /// Makes the guest the owner of a pipe, because opening `/dev/stdout` checks who owns the pipe behind it.
    pub(super) fn hand_over(&self, pipe: impl AsFd) -> io::Result<()> {
        let (user, group) = self.host_id.unzip();
        fchown(pipe, user, group)
    }

    /// Runs `body` as the first process of the sandbox, with no more rights than the guest. It is given the job's
    /// tree of inputs, if the sandbox has that. If it is given an error it is not confined, and must only report that.
    pub(super) fn fork(&self, keep: &[RawFd], body: impl FnOnce(Result<Option<TreeSource>>)) -> Result<Pid> {
        let (mut mapped, mut tell_mapped) = io::pipe()?;
        let keep = [keep, &self.descriptors, &[mapped.as_raw_fd()]].concat();
        let child = process::fork(NAMESPACES, &keep, move || {
            if mapped.read_exact(&mut [0]).is_ok() {
                drop(mapped);
                body(self.confine());
            }
        })
        .map_err(|error| {
            // The kernel's own words for a limit on namespaces are "No space left on device".
            let cause = if error.kind() == io::ErrorKind::StorageFull {
                "the kernel allows no more".into()
            } else {
                error.to_string()
            };
            anyhow::anyhow!("{NO_NAMESPACES}: {cause}; {}", probe::remedy())
        })?;
        self.map_ids(child).context("cannot map the guest's user id")?;
        tell_mapped.write_all(&[0])?;
        Ok(child)
    }

    fn map_ids(&self, child: Pid) -> io::Result<()> {
        let write = |file: &str, text: &str| fs::write(format!("/proc/{child}/{file}"), text);
        if self.host_id.is_none() {
            write("setgroups", "deny")?;
        }
        let (user, group) = self.host_id.unwrap_or((geteuid().as_raw(), getegid().as_raw()));
        write("uid_map", &format!("{NOBODY} {user} 1"))?;
        write("gid_map", &format!("{NOBODY} {group} 1"))
    }

    fn confine(&self) -> Result<Option<TreeSource>> {
        // When the machine itself runs out of memory, guests should go first.
        let _ = fs::write("/proc/self/oom_score_adj", "500");
        let has_network = self.has_network || network::leave()?;
        if let Some(wrapper) = &self.outbound {
            ensure!(has_network, "the job has --internet, and the machine allows no network namespace");
            network::route_through(wrapper).context("cannot give the job its outbound network")?;
        }
        let gathered = self.view.gather()?;
        self.become_guest().context("cannot become the guest's user")?;
        let inputs = self.view.enter(gathered, cgroup::memory_limit(self.amount), self.space)?;
        // Every /etc/hosts resolves this name.
        rustix::system::sethostname(b"localhost")?;
        // A nested user namespace would hand back the capabilities that are dropped below.
        fs::write("/proc/sys/user/max_user_namespaces", "0").context("cannot forbid nested namespaces")?;
        leave_keyring();
        lower(Resource::Nproc, cgroup::process_limit(self.amount))?;
        lower(Resource::Core, 0)?;
        lower(Resource::Fsize, self.space.map_or(u64::MAX, |space| space.largest_file))?;
        drop_capabilities().context("cannot drop capabilities")?;
        // The job has the same user id; this keeps it from this process's memory and descriptors.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        thread::set_no_new_privs(true)?;
        syscalls::restrict(if has_network { Sockets::Usual } else { network::do_without() })
            .context("cannot filter system calls")?;
        Ok(inputs)
    }

    fn become_guest(&self) -> Result<(), Errno> {
        if self.host_id.is_some() {
            thread::set_thread_groups(&[])?;
        }
        let (user, group) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        thread::set_thread_res_gid(group, group, group)?;
        thread::set_thread_res_uid(user, user, user)
    }
}

/// Returns the spare id with this number, or the id of `nobody` in a container that has too few ids.
fn spare_id(number: u32) -> u32 {
    let id = SPARE_IDS.start + number;
    let covers = |line: &str| {
        let numbers: Vec<u64> = line.split_whitespace().filter_map(|number| number.parse().ok()).collect();
        matches!(numbers[..], [first, _, count] if (first..first + count).contains(&id.into()))
    };
    let exists = |map| fs::read_to_string(map).is_ok_and(|map| map.lines().any(covers));
    if exists("/proc/self/uid_map") && exists("/proc/self/gid_map") { id } else { NOBODY }
}

fn lower(resource: Resource, limit: u64) -> Result<(), Errno> {
    let limit = Some(getrlimit(resource).maximum.map_or(limit, |maximum| maximum.min(limit)));
    setrlimit(resource, Rlimit { current: limit, maximum: limit })
}

fn drop_capabilities() -> Result<(), Errno> {
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            Err(Errno::INVAL) if bit > 0 => break,
            removed => removed?,
        }
    }
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
}

/// Keeps file systems from using the daemon's keys on the guest's behalf. It fails where the kernel
/// has no keyrings or a container forbids them; the guest cannot ask for a key itself either way.
#[allow(unsafe_code)]
fn leave_keyring() {
    // SAFETY: a null name asks for a new anonymous keyring.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0usize) };
}
