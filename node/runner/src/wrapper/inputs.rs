//! Unpacks an untrusted archive into the working folder.
//!
//! The folder is new and the job has not started, so only the archive's own links could lead out of it. No entry is
//! written through one.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use intertie_host::paths::beneath;
use intertie_host::stamps::Stamp;
use rustix::io::Errno;

use crate::tarball;
use crate::tarball::{Item, Kind};

/// The most entries that are remembered, which is as many as a job may bring. Any further entry would come back as if
/// it were new.
const MOST_REMEMBERED: usize = 1_000_000;

/// What was unpacked, by which the job's own files are told from it afterwards.
pub(super) type Unpacked = BTreeMap<PathBuf, Stamp>;

/// Whether unpacking has failed for a cause that lies with the site, and not with the archive.
pub(super) fn is_sites_fault(error: &anyhow::Error) -> bool {
    const OF_THE_SITE: [Errno; 8] = [
        Errno::NOSPC,
        Errno::DQUOT,
        Errno::IO,
        Errno::ROFS,
        Errno::STALE,
        Errno::NOMEM,
        Errno::MFILE,
        Errno::NFILE,
    ];
    let mut causes = error.chain().filter_map(|cause| Errno::from_io_error(cause.downcast_ref()?));
    causes.any(|cause| OF_THE_SITE.contains(&cause))
}

/// Unpacks the archive into `work`. Returns what was unpacked, and the bytes that the files take. The paths in `covered`
/// are read-only mounts.
pub(super) fn unpack(mut archive: &File, work: &Path, covered: &[&Path]) -> Result<(Unpacked, u64)> {
    let (mut unpacked, mut bytes) = (Unpacked::new(), 0);
    archive.rewind()?;
    tarball::read(archive, |item, content| {
        let name = beneath(&item.path).context("it leads out of the working folder")?;
        let path = work.join(&name);
        if covered.iter().any(|mount| path.starts_with(mount)) {
            ensure!(item.kind == Kind::Folder, "it would lie in a folder of --with, which is read-only");
            return Ok(());
        }
        let passed = name.ancestors().skip(usize::from(item.kind != Kind::Folder));
        ensure!(
            { passed }.all(|above| above.as_os_str().is_empty() || !work.join(above).is_symlink()),
            "it lies behind a link"
        );
        place(&item, content, &path)?;
        let about = path.symlink_metadata()?;
        // Some file systems count a file's blocks only once they are written out.
        bytes += about.len().next_multiple_of(4096).max(about.blocks() * 512);
        if unpacked.len() < MOST_REMEMBERED {
            unpacked.insert(name, Stamp::of(&about));
        }
        Ok(())
    })?;
    Ok((unpacked, bytes))
}

pub(super) fn place(item: &Item, content: &mut dyn Read, path: &Path) -> Result<()> {
    if item.kind == Kind::Folder {
        fs::create_dir_all(path)?;
        // The folder's own files are still to come.
        return Ok(fs::set_permissions(path, Permissions::from_mode(item.mode | 0o700))?);
    }
    path.parent().map(fs::create_dir_all).transpose()?;
    // As with tar, a later entry replaces an earlier one, even a read-only one.
    let _ = fs::remove_file(path);
    match &item.kind {
        Kind::File(_) => {
            let mut file = File::create_new(path)?;
            io::copy(content, &mut file)?;
            file.set_permissions(Permissions::from_mode(item.mode))?;
            Ok(file.set_modified(item.time())?)
        }
        Kind::Link(target) => Ok(symlink(target, path)?),
        _ => bail!("it is neither a regular file, a folder nor a symbolic link"),
    }
}
