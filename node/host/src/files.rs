//! Private folders, and writes that survive a crash.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

/// Creates a folder and any missing parents, so that only their owner can enter them.
pub fn make_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Makes a file's content or a folder's entries durable.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Replaces a file atomically. Only the folder's owner can read the new file, even if root writes it.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    std::os::unix::fs::fchown(&file, Some(folder.metadata()?.uid()), None)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync(folder)
}

/// A path to a socket that is short however deep the folder is: an address holds only 107 bytes.
pub struct SocketPath {
    pub path: PathBuf,
    _folder: File,
}

impl SocketPath {
    pub fn new(folder: &Path, name: &str) -> io::Result<Self> {
        // Other users may pass through the folder, but not list it.
        let folder = File::options().read(true).custom_flags(OFlags::PATH.bits() as i32).open(folder)?;
        Ok(Self { path: format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into(), _folder: folder })
    }
}
