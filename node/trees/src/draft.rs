//! A tree while it arrives. Its chunks are written straight into its files, in a folder whose name ends in `.part`. Whoever
//! goes on with it after a break hashes what is there, so no finished chunk is fetched twice and no torn one is kept.

use std::collections::HashSet;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use intertie_host::disk::{Disk, MEBIBYTE, Whose};
use intertie_protocol::{Blob, Hash, Size, codec};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags};
use sha2::{Digest, Sha256};

use crate::manifest::{BLOCK, Content, Entries, Entry, Kind, LARGEST};
use crate::reuse::Reuse;
use crate::wire::Reader;
use crate::{MANIFEST, ROOT, SIZE, Shelf, Wanted, invalid};

/// A user's command first asks which chunks are missing, and then sends them. This file in the draft keeps the answer in
/// between, so that nothing is hashed twice. It begins with [`THIS_RUN`], since a crash may have torn what an earlier run wrote.
const MISSING: &str = "missing";
static THIS_RUN: LazyLock<[u8; 16]> = LazyLock::new(intertie_host::random);

/// What a site has of a tree whose manifest has come.
pub enum Arrival {
    Held(Blob),
    Partial(Box<Draft>),
}

pub struct Draft {
    shelf: Shelf,
    tree: Blob,
    folder: PathBuf,
    wanted: Wanted,
    wanted_bytes: u64,
    /// The inodes that it shares with older trees. Each has only one name here, or a job would take two files for one.
    shared: HashSet<u64>,
    room: Room,
    /// It keeps other writers and the cache's eviction away.
    _lock: File,
}

/// Looks at the disk's free space before each mebibyte that is written.
struct Room {
    whose: Whose,
    left: u64,
}

impl Room {
    fn spend(&mut self, folder: &Path, bytes: u64) -> io::Result<()> {
        if bytes > self.left {
            self.left = bytes.max(MEBIBYTE);
            Disk::of(folder).require(self.left, self.whose)?;
        }
        self.left -= bytes;
        Ok(())
    }
}

/// Whether a file has the size, time and permissions of a finished one.
fn looks_finished(about: &Metadata, content: &Content) -> bool {
    let is_alike = about.len() == content.length() && about.mode() & 0o777 == content.mode;
    about.is_file() && is_alike && about.modified().ok() == Some(content.modified)
}

pub(crate) fn make_folder(path: &Path, mode: u32) -> io::Result<()> {
    match fs::create_dir(path) {
        // On a file system that ignores letter case, the name could be that of a link.
        Err(error) if error.kind() != ErrorKind::AlreadyExists || !path.symlink_metadata()?.is_dir() => {
            Err(error)
        }
        _ => fs::set_permissions(path, Permissions::from_mode(mode)),
    }
}

fn open_to_write(path: &Path) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    let no_link = OFlags::NOFOLLOW.bits() as i32;
    File::options().read(true).write(true).create(true).truncate(false).custom_flags(no_link).open(path)
}

fn finish_file(file: &File, content: &Content) -> io::Result<()> {
    file.set_len(content.length())?;
    file.set_permissions(Permissions::from_mode(content.mode))?;
    file.set_modified(content.modified)
}

/// Gives a further name to the file at the path `of` within a tree. That path may lead through no link.
fn link_within(top: &File, of: &Path, name: &Path) -> io::Result<()> {
    let (within, flags) = (ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS, OFlags::PATH | OFlags::CLOEXEC);
    let found = rustix::fs::openat2(top, of, flags, Mode::empty(), within).map(File::from);
    if !found.is_ok_and(|file| file.metadata().is_ok_and(|about| about.is_file())) {
        return Err(invalid("a hard link in it leads to no file"));
    }
    match rustix::fs::linkat(top, of, CWD, name, AtFlags::empty()) {
        Err(rustix::io::Errno::MLINK) => {
            Err(invalid("a file in it has more names than the site's disk allows"))
        }
        linked => Ok(linked?),
    }
}

impl Shelf {
    /// Reads a manifest from a stream, and takes all that it can from the owner's other trees. `admit` may refuse the tree
    /// by its hash and size, and `most` bounds the manifest until those are known.
    pub fn receive(
        &self,
        from: &mut impl Read,
        (most, whose): (u64, Whose),
        admit: impl FnOnce(Blob) -> io::Result<()>,
    ) -> io::Result<Arrival> {
        let (mut manifest, mut hasher) = (self.temporary_file()?, Sha256::new());
        let mut room = Room { whose, left: Size::SMALL_FILE };
        Reader::new(from)?.blocks(most.min(LARGEST), |block| {
            room.spend(self.path(), block.len() as u64)?;
            hasher.update(block);
            manifest.write_all(block)
        })?;
        let hash = Hash(hasher.finalize().into());
        if let Some(tree) = self.renew(hash) {
            return Ok(Arrival::Held(tree));
        }
        let tree = Blob { hash, size: Entries::open(manifest.path())?.measure()? };
        admit(tree)?;
        let (folder, lock) = self.lock_draft(hash)?;
        // Another writer may have finished while this one waited.
        if let Some(tree) = self.renew(hash) {
            fs::remove_dir(folder).ok();
            return Ok(Arrival::Held(tree));
        }
        manifest.persist(folder.join(MANIFEST))?;
        fs::write(folder.join(SIZE), tree.size.to_string())?;
        let mut draft = Draft {
            shelf: self.clone(),
            tree,
            folder,
            wanted: Wanted::default(),
            wanted_bytes: 0,
            shared: HashSet::new(),
            room,
            _lock: lock,
        };
        if !draft.recall()? {
            draft.prepare()?;
        }
        Ok(Arrival::Partial(draft.into()))
    }
}

impl Draft {
    pub fn tree(&self) -> Blob {
        self.tree
    }

    pub fn wanted(&self) -> &Wanted {
        &self.wanted
    }

    pub fn wanted_bytes(&self) -> u64 {
        self.wanted_bytes
    }

    /// Takes up what [`Self::fill`] has just found to be missing, and says whether it could.
    fn recall(&mut self) -> io::Result<bool> {
        let Ok(bytes) = fs::read(self.folder.join(MISSING)) else { return Ok(false) };
        fs::remove_file(self.folder.join(MISSING))?;
        let Ok((run, wanted, wanted_bytes)) = codec::decode::<([u8; 16], Vec<u8>, u64)>(&bytes) else {
            return Ok(false);
        };
        if run == *THIS_RUN {
            (self.wanted, self.wanted_bytes) = (Wanted(wanted), wanted_bytes);
        }
        Ok(run == *THIS_RUN)
    }

    fn prepare(&mut self) -> io::Result<()> {
        let (manifest, root) = (self.folder.join(MANIFEST), self.folder.join(ROOT));
        // The index of a large tree takes much memory, so only one is made at a time.
        static LARGE: Mutex<()> = Mutex::new(());
        let _turn = (manifest.metadata()?.len() > 16 * MEBIBYTE).then(|| LARGE.lock());
        let (mut reuse, mut buffer) = (Reuse::find(&manifest, &self.shelf.newest())?, Vec::new());
        // A guest has another user id than the daemon. The folders above the tree keep others out.
        make_folder(&root, 0o755)?;
        for entry in Entries::open(&manifest)? {
            let entry = entry?;
            let path = root.join(entry.path);
            self.room.spend(&root, BLOCK)?;
            match entry.kind {
                Kind::Folder(mode) => make_folder(&path, mode)?,
                Kind::Link(target) if path.read_link().is_ok_and(|there| there == target) => {}
                Kind::Link(target) => symlink(target, path)?,
                // It is made last. One from an earlier try could be a name for a torn file.
                Kind::HardLink(_) => drop(fs::remove_file(path)),
                Kind::File(content) => self.prepare_file(&path, &content, &mut reuse, &mut buffer)?,
            }
        }
        Ok(())
    }

    fn prepare_file(
        &mut self,
        path: &Path,
        content: &Content,
        reuse: &mut Reuse,
        buffer: &mut Vec<u8>,
    ) -> io::Result<()> {
        let mut there = path.symlink_metadata().ok();
        // A file with several names belongs to a finished tree too, so it is whole and is never written to.
        if let Some(about) = there.take_if(|about| about.nlink() > 1) {
            if looks_finished(&about, content) && self.shared.insert(about.ino()) {
                return Ok(());
            }
            fs::remove_file(path)?;
        }
        if there.as_ref().is_some_and(|about| about.is_file() && about.mode() & 0o200 == 0) {
            fs::set_permissions(path, Permissions::from_mode(0o600))?;
        }
        let twin = reuse.twin_of(content);
        let is_free = |twin: &&PathBuf| {
            twin.symlink_metadata()
                .is_ok_and(|about| looks_finished(&about, content) && self.shared.insert(about.ino()))
        };
        if there.is_none() && twin.iter().find(is_free).is_some_and(|twin| fs::hard_link(twin, path).is_ok())
        {
            return Ok(());
        }
        let twin = twin.and_then(|twin| File::open(twin).ok());
        let (mut file, mut is_whole) = (there.is_some().then(|| open_to_write(path)).transpose()?, true);
        for chunk in content.chunks() {
            if there.is_some() && file.as_ref().is_some_and(|file| chunk.is_at(file, chunk.offset, buffer)) {
                continue;
            } else if twin.as_ref().is_some_and(|twin| chunk.is_at(twin, chunk.offset, buffer))
                || reuse.read(chunk, buffer)
            {
                self.room.spend(path, chunk.size as u64)?;
                let opened = file.take().map_or_else(|| open_to_write(path), Ok)?;
                file.insert(opened).write_all_at(buffer, chunk.offset)?;
            } else {
                self.wanted.add(chunk.position);
                self.wanted_bytes += chunk.size as u64;
                is_whole = false;
            }
        }
        if is_whole { finish_file(&file.map_or_else(|| open_to_write(path), Ok)?, content) } else { Ok(()) }
    }

    /// Reads a series of chunks. If it had all that were wanted, the tree is now in the cache.
    pub fn fill(mut self, from: &mut impl Read) -> io::Result<Result<Blob, Wanted>> {
        let (mut reader, mut missing, root) = (Reader::new(from)?, Wanted::default(), self.folder.join(ROOT));
        let (mut next, mut missing_bytes) = (reader.position()?, 0);
        for file in Entries::open(&self.folder.join(MANIFEST))?.files() {
            let ((path, content), mut file, mut is_whole) = (file?, None, true);
            for chunk in content.chunks() {
                let is_wanted = self.wanted.has(chunk.position);
                if next == Some(chunk.position) {
                    let bytes = reader.block()?;
                    if bytes.len() != chunk.size || Hash::of(bytes) != chunk.hash {
                        return Err(invalid("a chunk does not match its hash"));
                    } else if is_wanted {
                        self.room.spend(&root, chunk.size as u64)?;
                        let opened = file.take().map_or_else(|| open_to_write(&root.join(&path)), Ok)?;
                        file.insert(opened).write_all_at(bytes, chunk.offset)?;
                    }
                    next = reader.position()?;
                } else if is_wanted {
                    missing.add(chunk.position);
                    missing_bytes += chunk.size as u64;
                    is_whole = false;
                }
            }
            file.filter(|_| is_whole).map_or(Ok(()), |file| finish_file(&file, &content))?;
        }
        if next.is_some() {
            return Err(invalid("a chunk is out of order"));
        } else if missing != Wanted::default() {
            fs::write(self.folder.join(MISSING), codec::encode(&(*THIS_RUN, &missing.0, missing_bytes))).ok();
            return Ok(Err(missing));
        }
        // The files that are linked must not be torn by a power cut, since a file with several names is taken to be whole.
        let (top, mut is_synced) = (File::open(&root)?, false);
        for entry in Entries::open(&self.folder.join(MANIFEST))? {
            if let Entry { path, kind: Kind::HardLink(of) } = entry? {
                if !std::mem::replace(&mut is_synced, true) {
                    rustix::fs::syncfs(&top)?;
                }
                link_within(&top, &of, &root.join(path))?;
            }
        }
        self.shelf.publish(&self.folder, self.tree.hash).map(|()| Ok(self.tree))
    }
}
