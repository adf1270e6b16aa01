//! Removes a folder that a job has had its way with: unreadable, or deeper than any path or stack.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, CWD, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Removes the folder and all that it holds. It never descends more than one level: what lies deeper is moved to the
/// top for the next pass. It follows no link and enters no mount. The job's processes must be gone.
pub fn remove(path: &Path) -> io::Result<()> {
    let top = match fs::openat(CWD, path, FOLDER, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        top => top?,
    };
    empty(&top)?;
    std::fs::remove_dir(path)
}

/// Removes a file or a folder from `parent`, in the same way.
pub(super) fn remove_entry(parent: BorrowedFd<'_>, name: &CStr) -> Result<()> {
    if unlink(parent, name)? {
        return Ok(());
    }
    empty(&fs::openat2(parent, name, FOLDER, Mode::empty(), ResolveFlags::NO_XDEV)?)?;
    fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
}

fn empty(top: &OwnedFd) -> Result<()> {
    let mut hoisted = 0u64;
    while each_entry(top, |name| dissolve(top.as_fd(), name, &mut hoisted))? {}
    Ok(())
}

fn dissolve(top: BorrowedFd<'_>, name: &CStr, hoisted: &mut u64) -> Result<()> {
    if unlink(top, name)? {
        return Ok(());
    }
    let folder = fs::openat2(top, name, FOLDER, Mode::empty(), ResolveFlags::NO_XDEV)?;
    each_entry(&folder, |child| {
        if unlink(folder.as_fd(), child)? {
            return Ok(());
        }
        loop {
            *hoisted += 1;
            match fs::renameat(&folder, child, top, hoisted.to_string()) {
                // An interrupted removal left that name.
                Err(Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR) => {}
                moved => return moved,
            }
        }
    })?;
    fs::unlinkat(top, name, AtFlags::REMOVEDIR)
}

/// Removes a file or an empty folder. A full folder is made accessible instead, and gives `false`.
fn unlink(parent: BorrowedFd<'_>, name: &CStr) -> Result<bool> {
    let removed = match fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => fs::unlinkat(parent, name, AtFlags::REMOVEDIR),
        removed => removed,
    };
    match removed {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::NOTEMPTY | Errno::EXIST) => {
            fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty()).map(|()| false)
        }
        Err(error) => Err(error),
    }
}

/// Calls `visit` with the name of each entry, and says whether the folder had any.
pub(super) fn each_entry(folder: impl AsFd, mut visit: impl FnMut(&CStr) -> Result<()>) -> Result<bool> {
    let mut any = false;
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
            visit(entry.file_name())?;
            any = true;
        }
    }
    Ok(any)
}
