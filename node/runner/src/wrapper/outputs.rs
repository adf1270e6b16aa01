//! Packs the new and changed files that a job's outputs select, trusting neither the names nor what the job left under them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use intertie_host::paths::{abridged, beneath};
use intertie_protocol::{Outcome, Size};
use rustix::fs::{Dir, FallocateFlags, Mode, OFlags, ResolveFlags, openat2, readlinkat};
use rustix::io::Errno;
use tar::Builder;
use walkdir::WalkDir;

use super::inputs::Unpacked;
use super::layers::path_of;
use crate::checkpoint;
use crate::selection::{EVERYTHING, FROM_HOME, Selection};
use crate::tarball::{BLOCK, Item, Kind};

const MOST_ENTRIES: usize = 100_000;
/// The most entries that are looked at for matches of the patterns, and for what is left behind.
const MOST_SEARCHED: usize = 2_000_000;
const DEEPEST: usize = 64;
const TRAILER: u64 = 2 * BLOCK;

#[derive(Default)]
pub(super) struct Packed {
    /// A note that names what was left out.
    pub(super) note: String,
    /// Something did not fit.
    pub(super) overflowed: bool,
}

/// Where a job may have written.
#[derive(Clone, Copy)]
pub(super) struct Folders<'a> {
    pub(super) work: &'a File,
    /// The job's home folder, if that is not its working folder. It was empty at the start.
    pub(super) home: Option<&'a File>,
    /// The path from the home folder to the working folder. Hidden names on it are the user's own, and no program's cache.
    pub(super) from_home: &'a Path,
    pub(super) inputs: &'a Unpacked<'a>,
    /// What the job's outputs select in these folders.
    pub(super) selection: &'a Selection,
    /// Whether the job has [`intertie_protocol::Places`]. Its home then takes any note for a loss, so only losses are noted.
    /// Unless the whole folder comes back, a link to a file is packed as that file.
    pub(super) has_places: bool,
}

/// Writes a whole archive of at most `room` bytes, or nothing if there is nothing to put in it.
pub(super) fn pack(folders: Folders, names: &[String], room: u64, sink: impl Write) -> io::Result<Packed> {
    pack_selection(folders, names, room, false, sink)?.finish()
}

/// Packs all that is new or changed, and marks the archive as a [`checkpoint`] if nothing is left out.
pub(super) fn pack_checkpoint(folders: Folders, room: u64, sink: impl Write) -> io::Result<Packed> {
    let (names, Folders { work, inputs, .. }) = ([EVERYTHING.to_owned()], folders);
    let (selection, mut deleted) = (Selection::new(&names), Vec::new());
    for name in inputs.deleted_from(&path_of(work)) {
        deleted.extend(name.as_os_str().as_bytes().iter().chain(&[0]));
    }
    let mut packer = pack_selection(Folders { selection: &selection, ..folders }, &names, room, true, sink)?;
    if !packer.lacks_a_file {
        packer.is_in_home = false;
        let mark =
            Item::new(Path::new(checkpoint::MARK), Kind::File(deleted.len() as u64), &work.metadata()?);
        packer.append(mark, deleted.as_slice())?;
    }
    packer.finish()
}

fn pack_selection<'a, W: Write>(
    Folders { work, home, from_home, inputs, selection, has_places }: Folders<'a>,
    names: &[String],
    room: u64,
    is_checkpoint: bool,
    sink: W,
) -> io::Result<Packer<'a, W>> {
    let mut packer = Packer {
        work,
        inputs,
        selection,
        has_places,
        sink: Some(BufWriter::with_capacity(64 * 1024, sink)),
        archive: None,
        room: room.saturating_sub(TRAILER),
        is_in_home: false,
        is_checkpoint,
        lacks_a_file: false,
        from_home,
        visited: 0,
        packed: BTreeSet::new(),
        links: None,
        omitted: List::default(),
        left_behind: List::default(),
        overflowed: false,
    };
    for name in names.iter().map(Path::new).filter(|name| beneath(name).is_none()) {
        packer.omit(name, "outside the working folder");
    }
    for path in selection.names() {
        let is_missing = packer.open(path).is_err_and(|error| error == Errno::NOENT);
        if is_missing && !selection.has_pattern(path) {
            packer.omit(path, "missing");
        } else if !is_missing && !path.ancestors().skip(1).any(|folder| selection.names().contains(folder)) {
            packer.visit(path)?;
        }
    }
    if !names.is_empty() && !selection.names().contains(Path::new("")) {
        packer.search()?;
    }
    if let Some(home) = home {
        (packer.work, packer.is_in_home, packer.links) = (home, true, None);
        packer.visit(Path::new(""))?;
    }
    Ok(packer)
}

/// A result that gives its blocks back as it is read. The disk may have no room for it beside its copy in the archive.
struct Consumed {
    file: File,
    /// The same file opened for writing, if it is large and has no other name.
    writable: Option<File>,
    read: u64,
    freed: u64,
}

impl Consumed {
    const STEP: u64 = 1 << 20;

    /// A file that `is_shared` with other jobs, or with links that are packed as files, has no blocks to give back.
    fn of(file: File, about: &Metadata, is_shared: bool) -> Self {
        let reopen = || File::options().write(true).open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok();
        let writable =
            (about.len() > Size::SMALL_FILE && about.nlink() == 1 && !is_shared).then(reopen).flatten();
        Self { file, writable, read: 0, freed: 0 }
    }

    fn free(&mut self) {
        if let Some(file) = &self.writable {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(file, hole, self.freed, self.read - self.freed).ok();
        }
        self.freed = self.read;
    }
}

impl Read for Consumed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        self.read += length as u64;
        if self.read - self.freed >= Self::STEP {
            self.free();
        }
        Ok(length)
    }
}

impl Drop for Consumed {
    fn drop(&mut self) {
        self.free();
    }
}

/// As many names as a note has room for, and the count of the others.
#[derive(Default)]
struct List {
    named: Vec<String>,
    unnamed: u64,
}

impl List {
    fn add(&mut self, entry: String, room: usize) {
        let used: usize = self.named.iter().map(|earlier| earlier.len() + 2).sum();
        if used + entry.len() <= room { self.named.push(entry) } else { self.unnamed += 1 }
    }

    fn note(mut self, heading: &str) -> Option<String> {
        self.named.extend((self.unnamed > 0).then(|| format!("{} more", self.unnamed)));
        (!self.named.is_empty()).then(|| format!("{heading}: {}", self.named.join(", ")))
    }
}

struct Packer<'a, W: Write> {
    work: &'a File,
    inputs: &'a Unpacked<'a>,
    selection: &'a Selection,
    has_places: bool,
    /// Where the archive is written. It moves into `archive` with the first entry.
    sink: Option<BufWriter<W>>,
    archive: Option<Builder<BufWriter<W>>>,
    room: u64,
    /// Whether `work` is by now the job's home folder, of which only plain names count.
    is_in_home: bool,
    /// Whether hidden names in the home folder count too, since the job is to go on with them.
    is_checkpoint: bool,
    /// Whether something that could hold the job's work has been left out.
    lacks_a_file: bool,
    from_home: &'a Path,
    visited: usize,
    /// Files with one name that are in the archive. Their content is gone, and a name and a pattern may both select one.
    packed: BTreeSet<(u64, u64)>,
    /// How often each inode with several names is named in the working folder.
    links: Option<BTreeMap<u64, u64>>,
    /// What was asked for and cannot come back, and what was written and not asked for.
    omitted: List,
    left_behind: List,
    overflowed: bool,
}

impl<W: Write> Packer<'_, W> {
    /// Opens a path in the working folder. It opens a symbolic link itself, and nothing that lies behind a link.
    fn open(&self, path: &Path) -> Result<File, Errno> {
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let open = |flags| {
            openat2(self.work, Path::new(".").join(path), flags | OFlags::CLOEXEC, Mode::empty(), within)
        };
        // Without NONBLOCK, opening a FIFO would wait for a writer.
        match open(OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY) {
            Err(Errno::LOOP) => open(OFlags::PATH | OFlags::NOFOLLOW),
            opened => opened,
        }
        .map(File::from)
    }

    /// Opens the file to which a link leads in the job's own view, if that is packed in place of the link.
    fn file_behind(&self, link: &Path) -> Option<(File, Metadata)> {
        (self.has_places && !self.selection.names().contains(Path::new(""))).then_some(())?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file =
            File::from(openat2(self.work, link, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS).ok()?);
        file.metadata().ok().filter(Metadata::is_file).map(|about| (file, about))
    }

    fn is_unchanged(&self, path: &Path, about: &Metadata) -> bool {
        !self.is_in_home && self.inputs.is_unchanged(path, about)
    }

    fn walk(&self) -> (PathBuf, WalkDir) {
        let work = PathBuf::from(format!("/proc/self/fd/{}/.", self.work.as_raw_fd()));
        (work.clone(), WalkDir::new(work).min_depth(1).max_depth(DEEPEST).same_file_system(true))
    }

    /// Goes through all that no output names. It packs what a pattern matches, and notes what else the job has written.
    fn search(&mut self) -> io::Result<()> {
        let ((work, walk), selection) = (self.walk(), self.selection);
        let (mut entries, mut matched) = (walk.into_iter(), BTreeSet::new());
        for _ in 0..MOST_SEARCHED {
            let Some(entry) = entries.next() else { break };
            let Ok(entry) = entry else { continue };
            let path = entry.path().strip_prefix(&work).unwrap_or(entry.path());
            if entry.file_type().is_dir() && self.open(path).is_err_and(|error| error == Errno::XDEV) {
                entries.skip_current_dir();
                continue;
            }
            let patterns: Vec<_> = selection.matching(path).map(Path::to_owned).collect();
            let is_named = selection.names().contains(path);
            if !is_named && !patterns.is_empty() {
                self.visit(path)?;
            }
            if is_named || !patterns.is_empty() {
                matched.extend(patterns.into_iter().chain(is_named.then(|| path.into())));
                if entry.file_type().is_dir() {
                    entries.skip_current_dir();
                }
            } else if entry.metadata().is_ok_and(|about| !about.is_dir() && !self.is_unchanged(path, &about))
            {
                self.left_behind.add(format!("{:?}", abridged(path)), Outcome::LONGEST_NOTE / 4);
            }
        }
        let is_within_named =
            |name: &Path| name.ancestors().skip(1).any(|above| selection.names().contains(above));
        for name in selection.names().iter().filter(|name| selection.has_pattern(name)) {
            if !matched.contains(name) && !is_within_named(name) {
                self.omit(name, "nothing matches it");
            }
        }
        if entries.next().is_some() {
            self.omit(Path::new("."), "too many files to search them all");
        }
        Ok(())
    }

    /// Packs the file or folder at `path`, or notes why it is left out. It fails only if the archive itself is spoilt.
    fn visit(&mut self, path: &Path) -> io::Result<()> {
        let opened = self.open(path).map(|file| (file.metadata(), file));
        let is_unchanged = matches!(&opened, Ok((Ok(about), _)) if self.is_unchanged(path, about));
        self.visited += usize::from(!is_unchanged);
        let why = match opened {
            _ if self.visited > MOST_ENTRIES => "too many files; so are all after it",
            _ if path.components().count() > DEEPEST => "nested too deeply",
            Err(Errno::NOENT | Errno::NOTDIR) => "missing",
            Err(Errno::LOOP) => "behind a symbolic link",
            // The working folder may be mounted within the home folder, and a tree within either.
            Err(Errno::XDEV) if self.is_in_home || !self.selection.names().contains(path) => return Ok(()),
            Err(Errno::XDEV) => "outside the working folder",
            Err(Errno::NXIO) => "not a regular file",
            Err(_) => "unreadable",
            Ok((about, file)) => match about? {
                about if about.is_dir() => return self.visit_folder(path, file, &about),
                _ if self.is_in_home && !self.selection.names().contains(Path::new("")) => {
                    self.left_behind
                        .add(format!("\"~/{}\"", abridged(path).escape_debug()), Outcome::LONGEST_NOTE / 4);
                    return Ok(());
                }
                // A job file may stage a file in and out again under another name, so an unchanged file that is named
                // comes back.
                _ if is_unchanged && !self.selection.names().contains(path) => return Ok(()),
                about
                    if about.is_symlink()
                        && let Some((file, about)) = self.file_behind(path) =>
                {
                    let content = file.chain(io::repeat(0)).take(about.len());
                    return self.append(Item::new(path, Kind::File(about.len()), &about), content);
                }
                about if about.is_symlink() => {
                    let target = OsString::from_vec(readlinkat(&file, "", Vec::new())?.into_bytes());
                    return self.append(Item::new(path, Kind::Link(target.into()), &about), io::empty());
                }
                about if !about.is_file() => "not a regular file",
                about if self.is_linked_outside(&about) => "a hard link to a file outside",
                about if about.nlink() == 1 && !self.packed.insert((about.dev(), about.ino())) => {
                    return Ok(());
                }
                // Exactly the size in the header is written, even if something outside the job changes the file.
                about => {
                    let content = Consumed::of(
                        file,
                        &about,
                        self.has_places || is_unchanged && self.inputs.layers.is_some(),
                    )
                    .chain(io::repeat(0))
                    .take(about.len());
                    return self.append(Item::new(path, Kind::File(about.len()), &about), content);
                }
            },
        };
        self.omit(path, why);
        Ok(())
    }

    fn visit_folder(&mut self, path: &Path, folder: File, about: &Metadata) -> io::Result<()> {
        if !self.is_in_home && !path.as_os_str().is_empty() && !self.is_unchanged(path, about) {
            self.append(Item::new(path, Kind::Folder, about), io::empty())?;
        }
        for entry in Dir::new(folder)? {
            if self.visited > MOST_ENTRIES {
                break;
            }
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            let inner = path.join(OsStr::from_bytes(name));
            let is_cache = self.is_in_home && name.starts_with(b".") && !self.from_home.starts_with(&inner);
            // A program must be able to do without `~/.cache`, which is often too large to travel.
            let is_needed = self.is_checkpoint && inner != Path::new(".cache");
            if !(matches!(name, b"." | b"..") || is_cache && !is_needed) {
                self.visit(&inner)?;
            }
        }
        Ok(())
    }

    fn append(&mut self, mut item: Item, content: impl Read) -> io::Result<()> {
        if self.is_in_home {
            item.path = Path::new(FROM_HOME).join(item.path);
        }
        let Some(room) = self.room.checked_sub(item.bytes()) else {
            self.overflowed = true;
            self.omit(&item.path, "past the output limit");
            return Ok(());
        };
        self.room = room;
        if let Some(sink) = self.sink.take() {
            self.archive = Some(Builder::new(sink));
        }
        self.archive.as_mut().map_or(Ok(()), |archive| item.append(archive, content))
    }

    /// Says whether the file also has a name outside the working folder. Build tools link their own products, so
    /// further names within the folder do not count against a file.
    fn is_linked_outside(&mut self, about: &Metadata) -> bool {
        // No link can lead out of an overlay, and its names of one file may differ in their inodes.
        if about.nlink() == 1 || self.inputs.layers.is_some() {
            return false;
        }
        let (_, walk) = self.walk();
        let links = self.links.get_or_insert_with(|| {
            let mut links = BTreeMap::new();
            for about in walk.into_iter().take(MOST_SEARCHED).filter_map(|entry| entry.ok()?.metadata().ok())
            {
                if about.is_file() && about.nlink() > 1 {
                    *links.entry(about.ino()).or_default() += 1;
                }
            }
            links
        });
        links.get(&about.ino()) != Some(&about.nlink())
    }

    fn omit(&mut self, path: &Path, why: &str) {
        self.lacks_a_file |= why != "not a regular file";
        if self.has_places && ["missing", "nothing matches it", "not a regular file"].contains(&why) {
            return;
        }
        // The rest of a note is for what is left behind, and for the wrapper's own words.
        self.omitted.add(format!("{:?} ({why})", abridged(path)), Outcome::LONGEST_NOTE / 2);
    }

    fn finish(self) -> io::Result<Packed> {
        if let Some(archive) = self.archive {
            archive.into_inner()?.flush()?;
        }
        let notes = [
            self.omitted.note("outputs left out"),
            self.left_behind.note("left behind").filter(|_| !self.has_places),
        ];
        Ok(Packed {
            note: notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
            overflowed: self.overflowed,
        })
    }
}
