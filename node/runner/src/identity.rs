//! Who the deputy may act as, and how a process becomes that user.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

/// Sandboxes take their ids from here, since neither distributions nor systemd hand these out.
pub(crate) const SPARE_IDS: std::ops::Range<u32> = 0x7000_0000..0x7200_0000;
/// The ids of `nobody`, on systems with 16 and with 32 bits.
const NOBODY: [u32; 3] = [65_534, 65_535, u32::MAX - 1];

/// The first id that the system gives to people.
fn first_ordinary() -> u32 {
    let settings = std::fs::read_to_string("/etc/login.defs").unwrap_or_default();
    let first = settings.lines().find_map(|line| line.strip_prefix("UID_MIN")?.trim().parse().ok());
    first.unwrap_or(1000).max(1)
}

/// Whether the id is a person's, and neither a service's nor one that a sandbox has been given.
pub fn is_ordinary(uid: u32) -> bool {
    uid >= first_ordinary() && !NOBODY.contains(&uid) && !SPARE_IDS.contains(&uid)
}

pub(crate) fn check_ordinary(uid: u32) -> Result<()> {
    ensure!(
        is_ordinary(uid),
        "the daemon is not root, and the site's deputy never acts as root or as a system account"
    );
    Ok(())
}

/// Takes the user's ids and groups for good. This process must have only one thread.
#[allow(unsafe_code)]
pub(crate) fn assume(uid: u32) -> Result<()> {
    if geteuid().as_raw() == uid {
        return Ok(());
    }
    let user = uzers::get_user_by_uid(uid).with_context(|| format!("this machine has no user {uid}"))?;
    let (name, group) = (CString::new(user.name().as_bytes())?, user.primary_group_id());
    // SAFETY: the name is a C string that outlives the call.
    let has_groups = unsafe { libc::initgroups(name.as_ptr(), group) } == 0;
    ensure!(has_groups, "cannot take the user's groups: {}", std::io::Error::last_os_error());
    let (user, group) = (Uid::from_raw(uid), Gid::from_raw(group));
    set_thread_res_gid(group, group, group)?;
    Ok(set_thread_res_uid(user, user, user)?)
}
