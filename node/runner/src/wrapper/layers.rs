//! Shows a sandboxed job a tree of inputs that it shares with other jobs. The tree is the *lower* layer of an overlay file system,
//! and the job's own folder is the *upper* one, which takes all that the job writes.
//!
//! The job can change a file of the lower layer only if it owns that file. A guest under a daemon that is root owns none, so its
//! wrapper makes a mount on which the daemon's files appear as the guest's.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Result, ensure};
use intertie_host::disk::Whose;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, XattrFlags, openat2};
use rustix::mount::{self, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::{WaitOptions, getegid, geteuid, waitpid};
use walkdir::WalkDir;

use super::inputs::TreeSource;
use super::view::{PLAIN, READ_ONLY, restrict};
use super::{folder, process, removal, trees};
use crate::order::InputTree;
use crate::tree_archive;

/// The folder that overlayfs needs beside the upper layer, within the job's scratch folder.
const SPARE: &str = "overlay";
/// The attributes that overlayfs gives to a folder in which the job has only added entries.
const HARMLESS: [&[u8]; 3] = [b"user.overlay.impure", b"user.overlay.origin", b"user.overlay.uuid"];

pub(super) fn path_of(folder: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}/.", folder.as_fd().as_raw_fd()).into()
}

/// A mount of its own with this folder as its top, so that `..` leads nowhere from it.
fn clone_mount(folder: &Path) -> io::Result<OwnedFd> {
    Ok(mount::open_tree(CWD, folder, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?)
}

/// The tree of a job's inputs, as its sandbox is to take it.
#[derive(Clone)]
pub(super) struct Lower {
    /// It leads from the scratch folder to the tree.
    way: PathBuf,
    /// The mount on which the tree is the guest's.
    pub(super) mapped: Option<Rc<OwnedFd>>,
    is_shared: bool,
}

/// How a sandboxed job comes by its tree of inputs.
pub(super) enum Access {
    Mounted(Lower),
    Packed(File),
}

/// Gives a mount of `folder` on which its owner's files belong to `guest`. That takes root.
fn map_owner(folder: &Path, (user, group): (u32, u32)) -> io::Result<OwnedFd> {
    let (about, (mut ended, end)) = (folder.metadata()?, io::pipe()?);
    // The kernel takes such a map only from a user namespace, which only a process can make.
    let helper =
        process::fork(libc::CLONE_NEWUSER, &[ended.as_raw_fd()], move || drop(ended.read(&mut [0])))?;
    let namespace = fs::write(format!("/proc/{helper}/uid_map"), format!("{} {user} 1", about.uid()))
        .and_then(|()| fs::write(format!("/proc/{helper}/gid_map"), format!("{} {group} 1", about.gid())))
        .and_then(|()| File::open(format!("/proc/{helper}/ns/user")));
    drop(end);
    waitpid(Some(helper), WaitOptions::empty())?;
    let tree = clone_mount(folder)?;
    restrict(&tree, READ_ONLY, Some(&namespace?)).map(|()| tree)
}

impl Access {
    /// `guest` has the job's user and group ids, if they differ from the wrapper's. With `unpacks`, an archive is unpacked beside
    /// itself, so that the members of a bundle can share it.
    pub(super) fn find(
        inputs: &InputTree,
        scratch: &Path,
        guest: Option<(u32, u32)>,
        unpacks: bool,
    ) -> Result<Self> {
        let path = if unpacks { trees::folder_of(&inputs.tree)? } else { inputs.tree.path.canonicalize()? };
        let about = path.metadata()?;
        if !about.is_dir() {
            return Ok(Self::Packed(File::open(path)?));
        }
        let Ok(mapped) = guest.map(|guest| map_owner(&path, guest)).transpose() else {
            // This file system cannot change owners on a mount, and the guest could not read the tree as it is.
            let archive = tempfile::tempfile_in(scratch)?;
            return Ok(tree_archive::pack(&path, &archive, Whose::Arriving).map(|()| Self::Packed(archive))?);
        };
        let is_own =
            guest.is_some() || (about.uid(), about.gid()) == (geteuid().as_raw(), getegid().as_raw());
        let is_shared = inputs.is_shared && is_own;
        if is_shared {
            folder::create_private(&scratch.join(SPARE))?;
            chown(scratch.join(SPARE), guest.map(|ids| ids.0), guest.map(|ids| ids.1))?;
        }
        Ok(Self::Mounted(Lower {
            way: trees::way(&scratch.canonicalize()?, &path),
            mapped: mapped.map(Rc::new),
            is_shared,
        }))
    }
}

/// What the sandbox has opened of the host's folders, while it could still reach them.
pub(super) struct Opened {
    lower: OwnedFd,
    /// The upper layer and the spare folder. A path could lead from these to all of the host's files, so no job may find them open.
    own: Option<[File; 2]>,
}

impl Lower {
    /// It runs in the sandbox's mount namespace and in the scratch folder, with the wrapper's access.
    pub(super) fn open(&self) -> io::Result<Opened> {
        let lower = match &self.mapped {
            Some(mapped) => mapped.try_clone()?,
            None => {
                clone_mount(&self.way).and_then(|tree| restrict(&tree, READ_ONLY, None).map(|()| tree))?
            }
        };
        let own = self.is_shared.then(|| io::Result::Ok([File::open("work")?, File::open(SPARE)?]));
        Ok(Opened { lower, own: own.transpose()? })
    }
}

/// Mounts the overlay at `place` in the current folder.
fn mount_overlay(lower: &OwnedFd, [upper, spare]: &[File; 2], place: &str) -> io::Result<()> {
    const BENEATH: &str = "lower";
    // Without such attributes the mount would succeed, and the job could not replace a folder.
    rustix::fs::fsetxattr(spare, "user.intertie", b"", XattrFlags::empty())?;
    let [upper_path, spare_path] = [upper, spare].map(|folder| path_of(folder).display().to_string());
    // What a job leaves is synced once it is packed, so `volatile` loses nothing. It spares a sync of the whole disk at the end.
    let options = CString::new(format!(
        "lowerdir={BENEATH},upperdir={upper_path},workdir={spare_path},userxattr,volatile"
    ))?;
    fs::create_dir(BENEATH)?;
    let mounted = mount::move_mount(lower, "", CWD, BENEATH, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .and_then(|()| {
            let mounted = mount::mount("overlay", place, "overlay", PLAIN, options.as_c_str());
            mount::unmount(BENEATH, UnmountFlags::DETACH).and(mounted)
        });
    fs::remove_dir(BENEATH)?;
    // The wrapper could not count the job's files beside a folder that is closed to it.
    rustix::fs::chmodat(spare, "work", Mode::RWXU, AtFlags::empty()).ok();
    Ok(mounted?)
}

impl Opened {
    /// Replaces each of the mounts of the working folder by one that has the tree beneath it. Where that is not wanted or the
    /// kernel refuses it, it gives the tree to be copied. It runs as the guest, in an empty folder that it may write in.
    pub(super) fn lay_beneath(self, works: Vec<&mut OwnedFd>) -> io::Result<TreeSource> {
        const PLACE: &str = "layers";
        fs::create_dir(PLACE)?;
        let mut upper = None;
        if self.own.is_some_and(|own| !works.is_empty() && mount_overlay(&self.lower, &own, PLACE).is_ok()) {
            for work in works {
                upper = Some(std::mem::replace(work, clone_mount(PLACE.as_ref())?));
            }
            mount::unmount(PLACE, UnmountFlags::DETACH)?;
        }
        fs::remove_dir(PLACE)?;
        let lower = File::from(self.lower);
        Ok(match upper {
            Some(upper) => TreeSource::Beneath(Layers { lower, upper: upper.into() }),
            None => TreeSource::Folder(lower),
        })
    }
}

/// The two layers of a working folder. They are only ever read, since overlayfs must make all changes itself.
pub(super) struct Layers {
    lower: File,
    upper: File,
}

/// The folders of the upper layer that are there before any input is unpacked, each with its permissions.
pub(super) struct Bare(BTreeMap<PathBuf, u32>);

fn entry_of(layer: &File, name: &Path) -> rustix::io::Result<File> {
    let (flags, within) = (
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
    );
    openat2(layer, Path::new(".").join(name), flags, Mode::empty(), within).map(File::from)
}

impl Layers {
    fn beneath(&self, name: &Path) -> Option<Metadata> {
        entry_of(&self.lower, name).ok()?.metadata().ok()
    }

    /// Whether an entry of the working folder is the tree's own.
    pub(super) fn is_unchanged(&self, name: &Path, about: &Metadata) -> bool {
        match about.is_dir() {
            true => self.beneath(name).is_some_and(|about| about.is_dir()),
            false => entry_of(&self.upper, name).is_err_and(|error| error == rustix::io::Errno::NOENT),
        }
    }

    pub(super) fn note(&self) -> io::Result<Bare> {
        let top = path_of(&self.upper);
        let noted = |entry: walkdir::Result<walkdir::DirEntry>| {
            let entry = entry?;
            Ok((entry.path().strip_prefix(&top).map_err(io::Error::other)?.into(), entry.metadata()?.mode()))
        };
        WalkDir::new(&top).into_iter().map(noted).collect::<io::Result<_>>().map(Bare)
    }

    /// Removes from the working folder all that has been added to it. A change to the tree's own entries cannot be undone.
    pub(super) fn wipe(&self, Bare(bare): &Bare, work: &Path) -> Result<()> {
        const CHANGED: &str = "one of the inputs was changed";
        let (top, mut added, mut kept) = (path_of(&self.upper), Vec::new(), 0);
        let mut entries = WalkDir::new(&top).into_iter();
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let (name, about) = (entry.path().strip_prefix(&top)?, entry.metadata()?);
            kept += usize::from(bare.contains_key(name));
            let Some(mode) = bare.get(name).copied().or_else(|| self.beneath(name).map(|about| about.mode()))
            else {
                added.push(work.join(name));
                about.is_dir().then(|| entries.skip_current_dir());
                continue;
            };
            let mut names = [0; 256];
            let length = rustix::fs::llistxattr(entry.path(), &mut names)?;
            let is_harmless =
                |name: &[u8]| name.is_empty() || name.starts_with(b"security.") || HARMLESS.contains(&name);
            ensure!(
                about.is_dir()
                    && about.mode() == mode
                    && names[..length].split(|byte| *byte == 0).all(is_harmless),
                CHANGED
            );
        }
        ensure!(kept == bare.len(), CHANGED);
        for (parent, name) in added.iter().filter_map(|path| path.parent().zip(path.file_name())) {
            removal::remove_entry(File::open(parent)?.as_fd(), &CString::new(name.as_bytes())?)?;
        }
        Ok(())
    }
}
