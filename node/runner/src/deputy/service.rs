//! `intertie deputy`: the service that starts errands for a daemon that is not root. It reads nothing that the daemon
//! sends. It only checks who calls, and hands the connection to a new process.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags, mkdirat, openat};
use rustix::io::Errno;

use super::proofs;

/// The deputy's folder within the site's folder. It belongs to root.
pub(super) const FOLDER: &str = "deputy";
pub(super) const SOCKET: &str = "socket";
/// The most errands that may run at once. Each home-bound job that runs on the daemon's machine is one errand.
const MOST_ERRANDS: usize = 4096;

/// Opens a folder of root's within one that the daemon may be able to change.
fn own_folder(within: &File, name: &str) -> Result<File> {
    match mkdirat(within, name, Mode::RWXU) {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(error) => return Err(error.into()),
    }
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = File::from(openat(within, name, flags, Mode::empty())?);
    ensure!(folder.metadata()?.uid() == 0, "it does not belong to root; remove it");
    Ok(folder)
}

pub fn require_root() -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the deputy must run as root, or it could not act as any user"
    );
    Ok(())
}

/// Serves the daemon of the site in this folder until the process is ended. The process must be root's.
pub fn serve(site: &Path) -> Result<()> {
    let (top, place) = (File::open(site)?, site.join(FOLDER).display().to_string());
    let (daemon, group) = (top.metadata()?.uid(), top.metadata()?.gid());
    ensure!(daemon != 0, "{} belongs to root, and a daemon that is root needs no deputy", site.display());
    let own_group = uzers::get_user_by_uid(daemon).map(|user| user.primary_group_id());
    ensure!(
        own_group == Some(group),
        "{} must belong to the daemon's user and to that user's own group; set both with `chown`",
        site.display()
    );
    let folder = own_folder(&top, FOLDER).with_context(|| format!("cannot use {place}"))?;
    ensure!(folder.try_lock().is_ok(), "a deputy already serves {}", site.display());
    folder.set_permissions(Permissions::from_mode(0o711))?;
    let proofs = own_folder(&folder, proofs::FOLDER).with_context(|| format!("cannot use {place}/proofs"))?;
    // The daemon's group has no rights here, and all others may add files.
    fchown(&proofs, None, Some(group))?;
    proofs.set_permissions(Permissions::from_mode(0o1703))?;

    let socket = format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd());
    fs::remove_file(&socket).ok();
    let listener = UnixListener::bind(&socket)?;
    fs::set_permissions(&socket, Permissions::from_mode(0o600))?;
    chown(&socket, Some(daemon), None)?;
    eprintln!("the deputy serves the daemon of {}", site.display());
    sd_notify::notify(&[sd_notify::NotifyState::Ready]).ok();

    let running = Arc::new(());
    for link in listener.incoming().flatten() {
        let caller = rustix::net::sockopt::socket_peercred(&link);
        if !caller.is_ok_and(|caller| caller.uid.as_raw() == daemon)
            || Arc::strong_count(&running) > MOST_ERRANDS
        {
            continue;
        }
        let start = || {
            let (mut errand, counted) =
                (super::spawn(link.into(), Some(proofs.try_clone()?.into()))?, running.clone());
            std::thread::Builder::new().stack_size(64 << 10).spawn(move || (errand.wait(), drop(counted)))
        };
        if let Err(error) = start() {
            eprintln!("cannot start an errand: {error}");
        }
    }
    Ok(())
}
