//! Packs the files that a job names, trusting neither the names nor what the job left under them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use intertie_protocol::Outcome;
use rustix::fs::{Dir, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use tar::{Builder, EntryType, Header};
use walkdir::WalkDir;

use super::inputs::{abridged, beneath};

const MOST_ENTRIES: usize = 100_000;
const DEEPEST: usize = 64;
const BLOCK: u64 = 512;
const TRAILER: u64 = 2 * BLOCK;

pub(super) struct Packed {
    /// Names what was left out.
    pub(super) note: String,
    /// Something did not fit.
    pub(super) overflowed: bool,
}

/// Writes a whole archive of at most `room` bytes, or nothing if there is nothing to put in it.
pub(super) fn pack(work: &File, names: &[String], room: u64, sink: impl Write) -> io::Result<Packed> {
    let mut packer = Packer {
        work,
        sink: Some(BufWriter::with_capacity(64 * 1024, sink)),
        archive: None,
        room: room.saturating_sub(TRAILER),
        visited: 0,
        links: None,
        omissions: Vec::new(),
        unnamed_omissions: 0,
        overflowed: false,
    };
    let mut paths = BTreeSet::new();
    for name in names.iter().map(Path::new) {
        match beneath(name) {
            Some(path) => drop(paths.insert(path)),
            None => packer.omit(name, "outside the working folder"),
        }
    }
    for path in &paths {
        if !path.ancestors().skip(1).any(|folder| paths.contains(folder)) {
            packer.visit(path)?;
        } else if let Err(Errno::NOENT) = packer.open(path) {
            packer.omit(path, "missing");
        }
    }
    packer.finish()
}

struct Packer<'a, W: Write> {
    work: &'a File,
    /// Moves into `archive` with the first entry.
    sink: Option<W>,
    archive: Option<Builder<W>>,
    room: u64,
    visited: usize,
    /// How often each inode with several names is named in the working folder.
    links: Option<BTreeMap<u64, u64>>,
    omissions: Vec<String>,
    unnamed_omissions: u64,
    overflowed: bool,
}

impl<W: Write> Packer<'_, W> {
    fn open(&self, path: &Path) -> Result<File, Errno> {
        // Without NONBLOCK, opening a FIFO would wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        openat2(self.work, Path::new(".").join(path), flags, Mode::empty(), within).map(File::from)
    }

    /// Fails only if the archive itself is spoilt.
    fn visit(&mut self, path: &Path) -> io::Result<()> {
        self.visited += 1;
        let opened = self.open(path);
        let why = match opened {
            _ if self.visited > MOST_ENTRIES => "too many files; so are all after it",
            _ if path.components().count() > DEEPEST => "nested too deeply",
            Err(Errno::NOENT | Errno::NOTDIR) => "missing",
            Err(Errno::LOOP) => "a symbolic link, or behind one",
            Err(Errno::XDEV) => "outside the working folder",
            Err(Errno::NXIO) => "not a regular file",
            Err(_) => "unreadable",
            Ok(file) => match file.metadata()? {
                about if about.is_dir() => return self.visit_folder(path, file, &about),
                about if !about.is_file() => "not a regular file",
                about if self.is_linked_outside(&about) => "a hard link to a file outside",
                about => return self.append(path, &about, file),
            },
        };
        self.omit(path, why);
        Ok(())
    }

    fn visit_folder(&mut self, path: &Path, folder: File, about: &Metadata) -> io::Result<()> {
        if !path.as_os_str().is_empty() {
            self.append(path, about, io::empty())?;
        }
        for entry in Dir::new(folder)? {
            if self.visited > MOST_ENTRIES {
                break;
            }
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if !matches!(name, b"." | b"..") {
                self.visit(&path.join(OsStr::from_bytes(name)))?;
            }
        }
        Ok(())
    }

    fn append(&mut self, path: &Path, about: &Metadata, content: impl Read) -> io::Result<()> {
        let (kind, size) =
            if about.is_dir() { (EntryType::Directory, 0) } else { (EntryType::Regular, about.len()) };
        let name = path.as_os_str().len() as u64;
        let long_name = if name > 100 { BLOCK + (name + 1).next_multiple_of(BLOCK) } else { 0 };
        let Some(room) = self.room.checked_sub(long_name + BLOCK + size.next_multiple_of(BLOCK)) else {
            self.overflowed = true;
            self.omit(path, "past the output limit");
            return Ok(());
        };
        self.room = room;
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(about.mode() & 0o777);
        header.set_mtime(about.mtime().try_into().unwrap_or(0));
        header.set_uid(0);
        header.set_gid(0);
        if let Some(sink) = self.sink.take() {
            self.archive = Some(Builder::new(sink));
        }
        // Exactly the size in the header, even if something outside the job changes the file.
        let content = content.chain(io::repeat(0)).take(size);
        self.archive.as_mut().map_or(Ok(()), |archive| archive.append_data(&mut header, path, content))
    }

    /// Build tools link their own products, so only a name outside the folder counts against a file.
    fn is_linked_outside(&mut self, about: &Metadata) -> bool {
        if about.nlink() == 1 {
            return false;
        }
        let links = self.links.get_or_insert_with(|| {
            let work = format!("/proc/self/fd/{}/.", self.work.as_raw_fd());
            let walk = WalkDir::new(work).max_depth(DEEPEST).same_file_system(true);
            let mut links = BTreeMap::new();
            for about in walk.into_iter().take(MOST_ENTRIES).filter_map(|entry| entry.ok()?.metadata().ok()) {
                if about.is_file() && about.nlink() > 1 {
                    *links.entry(about.ino()).or_default() += 1;
                }
            }
            links
        });
        links.get(&about.ino()) != Some(&about.nlink())
    }

    fn omit(&mut self, path: &Path, why: &str) {
        let omission = format!("{:?} ({why})", abridged(path));
        let used: usize = self.omissions.iter().map(|earlier| earlier.len() + 2).sum();
        // A quarter is left for the words around the list and for the wrapper's own notes.
        if used + omission.len() <= Outcome::LONGEST_NOTE * 3 / 4 {
            self.omissions.push(omission);
        } else {
            self.unnamed_omissions += 1;
        }
    }

    fn finish(mut self) -> io::Result<Packed> {
        if let Some(archive) = self.archive {
            archive.into_inner()?.flush()?;
        }
        if self.unnamed_omissions > 0 {
            self.omissions.push(format!("{} more", self.unnamed_omissions));
        }
        let list = self.omissions.join(", ");
        let note = if list.is_empty() { list } else { format!("outputs left out: {list}") };
        Ok(Packed { note, overflowed: self.overflowed })
    }
}
