//! The tar archives in which a job's files travel. They hold files, folders and symbolic links, and times with their
//! fractions of a second. Whoever reads one does not trust whoever wrote it.

use std::cell::Cell;
use std::fs::Metadata;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use intertie_host::paths::abridged;
use tar::{Archive, Builder, EntryType, Header};

pub(crate) const BLOCK: u64 = 512;
/// The most bytes that an entry's headers may take. The tar reader holds long names and extended headers in memory,
/// however large they claim to be.
const LONGEST_HEADER: u64 = 256 * 1024;
/// The longest name or link target that fits a plain header. Anything longer takes a header of its own.
const LONGEST_PLAIN_NAME: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    Folder,
    /// A regular file, with its size.
    File(u64),
    /// A symbolic link, with its target.
    Link(PathBuf),
    /// A hard link, a device or a FIFO, which Intertie never writes.
    Other,
}

/// What an entry of the kind [`Kind::Other`] is, if an image's layer has a use for it.
pub enum Special {
    /// A further name for the entry at this path.
    HardLink(PathBuf),
    /// A file whose holes the archive leaves out. Its content has them as zeros.
    Sparse,
}

/// One entry of an archive, without its content.
#[derive(Clone, Debug)]
pub struct Item {
    pub path: PathBuf,
    pub kind: Kind,
    /// The permission bits, without the set-id bits.
    pub mode: u32,
    /// The time of the entry's last change, counted from 1970.
    pub modified: Duration,
}

impl Item {
    pub fn new(path: &Path, kind: Kind, about: &Metadata) -> Self {
        let modified = Duration::new(about.mtime().try_into().unwrap_or(0), about.mtime_nsec() as u32);
        Self { path: path.into(), kind, mode: about.mode() & 0o777, modified }
    }

    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH.checked_add(self.modified).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    fn has_fraction(&self) -> bool {
        matches!(self.kind, Kind::File(_)) && self.modified.subsec_nanos() > 0
    }

    /// Returns the bytes that the entry takes in an archive.
    pub(crate) fn bytes(&self) -> u64 {
        let long = |name: &Path| match name.as_os_str().len() {
            ..=LONGEST_PLAIN_NAME => 0,
            length => BLOCK + (length as u64 + 1).next_multiple_of(BLOCK),
        };
        let content = match &self.kind {
            Kind::File(size) => size.next_multiple_of(BLOCK),
            Kind::Link(target) => long(target),
            Kind::Folder | Kind::Other => 0,
        };
        BLOCK + long(&self.path) + content + if self.has_fraction() { 2 * BLOCK } else { 0 }
    }

    /// Adds the entry to an archive. For a file, `content` must give exactly the file's size.
    pub fn append(&self, archive: &mut Builder<impl Write>, content: impl Read) -> io::Result<()> {
        self.append_fraction(archive)?;
        self.append_plain(archive, content)
    }

    pub(crate) fn append_fraction(&self, archive: &mut Builder<impl Write>) -> io::Result<()> {
        if self.has_fraction() {
            let time = format!("{}.{:09}", self.modified.as_secs(), self.modified.subsec_nanos());
            archive.append_pax_extensions([("mtime", time.as_bytes())])?;
        }
        Ok(())
    }

    fn append_plain(&self, archive: &mut Builder<impl Write>, content: impl Read) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_mode(self.mode);
        header.set_mtime(self.modified.as_secs());
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(0);
        match &self.kind {
            Kind::File(size) => header.set_size(*size),
            Kind::Link(target) => {
                header.set_entry_type(EntryType::Symlink);
                if target.as_os_str().len() > LONGEST_PLAIN_NAME {
                    return archive.append_link(&mut header, &self.path, target);
                }
                header.set_link_name_literal(target.as_os_str().as_bytes())?;
            }
            Kind::Folder => header.set_entry_type(EntryType::Directory),
            Kind::Other => return Err(io::ErrorKind::Unsupported.into()),
        }
        archive.append_data(&mut header, &self.path, content)
    }
}

/// Gives `take` each entry with its content. Reading a file's content fails if the archive ends within it.
pub fn read(from: impl Read, mut take: impl FnMut(Item, &mut dyn Read) -> Result<()>) -> Result<()> {
    read_any(from, |item, _, content| take(item, content))
}

/// The same for an archive that another program has written.
pub fn read_any(
    from: impl Read,
    mut take: impl FnMut(Item, Option<Special>, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    walk(from, |item, special, _, content| take(item, special, content))
}

/// Gives `take` each entry with the position of its content in the archive.
pub fn locate(from: impl Read, mut take: impl FnMut(Item, u64) -> Result<()>) -> Result<()> {
    walk(from, |item, _, position, _| take(item, position))
}

fn walk(
    from: impl Read,
    mut take: impl FnMut(Item, Option<Special>, u64, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let allowance = Cell::new(LONGEST_HEADER);
    let inner = BufReader::with_capacity(64 << 10, from);
    let mut archive = Archive::new(Metered { inner, allowance: &allowance });
    for entry in archive.entries()? {
        let mut entry = entry?;
        let kind = match entry.header().entry_type() {
            EntryType::XGlobalHeader => continue,
            EntryType::Directory => Kind::Folder,
            EntryType::Regular => Kind::File(entry.size()),
            EntryType::Symlink => entry.link_name()?.map_or(Kind::Other, |target| Kind::Link(target.into())),
            _ => Kind::Other,
        };
        let special = match entry.header().entry_type() {
            EntryType::Link => entry.link_name()?.map(|other| Special::HardLink(other.into())),
            other => other.is_gnu_sparse().then_some(Special::Sparse),
        };
        let mut extensions = entry.pax_extensions()?.into_iter().flatten().flatten();
        let exact =
            extensions.find(|one| one.key() == Ok("mtime")).and_then(|one| exact_time(one.value().ok()?));
        let modified = exact.unwrap_or(Duration::from_secs(entry.header().mtime().unwrap_or(0)));
        let item = Item { path: entry.path()?.into(), kind, mode: entry.header().mode()? & 0o777, modified };
        let (name, position) = (abridged(&item.path), entry.raw_file_position());
        allowance.set(u64::MAX);
        let mut content = Whole { left: entry.size(), inner: &mut entry };
        take(item, special, position, &mut content)
            .and_then(|()| Ok(io::copy(&mut content, &mut io::sink())?))
            .with_context(|| format!("{name:?}"))?;
        allowance.set(LONGEST_HEADER);
    }
    Ok(())
}

/// Reads seconds with a decimal fraction.
pub(crate) fn exact_time(text: &str) -> Option<Duration> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some(Duration::new(seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?))
}

struct Whole<R> {
    inner: R,
    left: u64,
}

impl<R: Read> Read for Whole<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.left = self.left.saturating_sub(length as u64);
        if length == 0 && self.left > 0 && !buffer.is_empty() {
            return Err(io::Error::other("the archive ends within it"));
        }
        Ok(length)
    }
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
