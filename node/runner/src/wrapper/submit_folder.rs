//! Makes places in a sandbox whose folders are read-only: for the working folder at the path that it has at the job's home, and
//! for a file that replaces one of an image's.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use intertie_protocol::SubmitFolder;
use rustix::mount::{self, MountFlags, OpenTreeFlags};

use super::view::{PLAIN, attach};

/// Makes a folder at `place` to mount on, and gives its path without links. The job's home chose the place, so it is
/// checked again once the sandbox's own links have been followed.
pub(super) fn make_room(place: &Path) -> Result<PathBuf> {
    let existing = place.ancestors().find(|above| above.exists()).unwrap_or(Path::new("/"));
    let real = existing.canonicalize()?.join(place.strip_prefix(existing)?);
    if let Some(system) = SubmitFolder::obstacle(&real) {
        bail!("it would cover {system}");
    }
    make_folder(&real).map(|()| real)
}

/// Makes a folder, even within one that is read-only. Its path has no links.
pub(super) fn make_folder(real: &Path) -> Result<()> {
    let base = real.ancestors().find(|above| above.exists()).unwrap_or(Path::new("/"));
    match fs::create_dir_all(real) {
        Err(error) if matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied) => {
            cover(base, &[], || fs::create_dir_all(real))
                .with_context(|| format!("cannot add it to {}", base.display()))
        }
        made => Ok(made?),
    }
}

/// Writes a file in place of whatever has its path.
pub(super) fn put_file(path: &Path, text: &str) -> Result<()> {
    let (folder, write) =
        (path.parent().unwrap_or(path), || File::create_new(path).and_then(|_| fs::write(path, text)));
    fs::create_dir_all(folder)?;
    write().or_else(|_| cover(folder, path.file_name().as_slice(), write))
}

/// Covers a read-only folder, such as /opt, with one that has the same entries but `left_out`. `add` may write to that.
pub(super) fn cover(base: &Path, left_out: &[&OsStr], add: impl FnOnce() -> io::Result<()>) -> Result<()> {
    let (covered, entries) = (File::open(base)?, fs::read_dir(base)?.collect::<Result<Vec<_>, _>>()?);
    let entries: Vec<_> =
        entries.iter().map(|entry| (entry.file_name(), entry.path().read_link().ok())).collect();
    mount::mount("tmpfs", base, "tmpfs", PLAIN, c"mode=755,size=1m")?;
    for (name, link) in entries.into_iter().filter(|(name, _)| !left_out.contains(&&**name)) {
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
        match link {
            Some(target) => symlink(target, base.join(name))?,
            None => attach(mount::open_tree(&covered, &name, flags)?.into(), &base.join(name))?,
        }
    }
    add()?;
    Ok(mount::mount_remount(base, PLAIN | MountFlags::BIND | MountFlags::RDONLY, "")?)
}
