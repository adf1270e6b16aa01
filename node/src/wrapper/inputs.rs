//! Unpacks an untrusted archive into the working folder.
//!
//! The folder is new, the job has not started and no link is ever made, so a path without `..`
//! cannot lead out of it.

use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use tar::{Archive, Entry, EntryType};

/// The tar reader holds long names and extended headers in memory, however large they claim to be.
const LONGEST_HEADER: u64 = 256 * 1024;

pub(super) fn unpack(archive: File, work: &Path) -> Result<()> {
    let allowance = Cell::new(LONGEST_HEADER);
    let mut archive = Archive::new(Metered { inner: BufReader::new(archive), allowance: &allowance });
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        allowance.set(u64::MAX);
        place(&mut entry, &name, work).with_context(|| format!("{:?}", abridged(&name)))?;
        allowance.set(LONGEST_HEADER);
    }
    Ok(())
}

/// `path` without its `.` components, if it stays beneath the folder that it is relative to.
pub(super) fn beneath(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// Enough of a name to recognise it in a note.
pub(super) fn abridged(path: &Path) -> String {
    path.to_string_lossy().chars().take(100).collect()
}

fn place(entry: &mut Entry<'_, impl Read>, name: &Path, work: &Path) -> Result<()> {
    let kind = entry.header().entry_type();
    if kind == EntryType::XGlobalHeader {
        return Ok(());
    }
    let path = work.join(beneath(name).context("it leads out of the working folder")?);
    let mode = entry.header().mode()? & 0o777;
    match kind {
        EntryType::Directory => {
            fs::create_dir_all(&path)?;
            // The folder's own files are still to come.
            fs::set_permissions(&path, Permissions::from_mode(mode | 0o700))?;
        }
        EntryType::Regular => {
            fs::create_dir_all(path.parent().unwrap_or(work))?;
            // As with tar, a later entry replaces an earlier one, even a read-only one.
            let _ = fs::remove_file(&path);
            let mut file = File::create_new(&path)?;
            ensure!(io::copy(entry, &mut file)? == entry.size(), "the archive ends within it");
            file.set_permissions(Permissions::from_mode(mode))?;
            let age = entry.header().mtime().ok().map(Duration::from_secs);
            if let Some(modified) = age.and_then(|age| SystemTime::UNIX_EPOCH.checked_add(age)) {
                file.set_modified(modified)?;
            }
        }
        _ => bail!("it is neither a regular file nor a folder"),
    }
    Ok(())
}

struct Metered<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        let left = self.allowance.get().checked_sub(length as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(length)
    }
}
