//! Shows a sandboxed job's working folder at the path that it has at the job's home.

use std::fs::{self, File};
use std::io::ErrorKind;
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
    let (base, rest) = (existing.canonicalize()?, place.strip_prefix(existing)?);
    let real = base.join(rest);
    if let Some(system) = SubmitFolder::obstacle(&real) {
        bail!("it would cover {system}");
    }
    match fs::create_dir_all(&real) {
        Err(error) if matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied) => {
            add_folder(&base, rest).with_context(|| format!("cannot add it to {}", base.display()))?
        }
        made => made?,
    }
    Ok(real)
}

/// Covers a read-only folder, such as /opt, with one that has the same entries and `rest` besides.
fn add_folder(base: &Path, rest: &Path) -> Result<()> {
    let (covered, entries) = (File::open(base)?, fs::read_dir(base)?.collect::<Result<Vec<_>, _>>()?);
    let entries: Vec<_> =
        entries.iter().map(|entry| (entry.file_name(), entry.path().read_link().ok())).collect();
    mount::mount("tmpfs", base, "tmpfs", PLAIN, c"mode=755,size=1m")?;
    for (name, link) in entries {
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
        match link {
            Some(target) => symlink(target, base.join(name))?,
            None => attach(mount::open_tree(&covered, &name, flags)?.into(), &base.join(name))?,
        }
    }
    fs::create_dir_all(base.join(rest))?;
    Ok(mount::mount_remount(base, PLAIN | MountFlags::BIND | MountFlags::RDONLY, "")?)
}
