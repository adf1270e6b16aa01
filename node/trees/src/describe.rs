//! Writing the manifest of a folder, with the rights of whoever calls.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use intertie_host::stamps::Stamp;
use intertie_protocol::{Hash, Piece, TreeRecord, codec};
use tempfile::NamedTempFile;
use walkdir::WalkDir;

use crate::cutting::cut;
use crate::manifest::{Entries, read_record, write_record};

/// A file that has changed so recently could change again without a new stamp, since file systems' clocks are coarse.
const SETTLES: Duration = Duration::from_secs(2);
const MEMOS_LAST: Duration = Duration::from_secs(30 * 24 * 3600);

/// A folder's manifest, in a temporary file.
pub struct Described {
    pub manifest: NamedTempFile,
    /// The room that the tree takes at a site.
    pub size: u64,
}

/// Where the pieces of a folder's files are remembered, so that a file which has not changed is not read again.
pub struct Memo(PathBuf);

impl Memo {
    /// `memos` is a folder of the user's own, with one file for each set of files that they have sent. `folder` names the set.
    pub fn of(memos: &Path, folder: &Path) -> Self {
        Self(memos.join(Hash::of(folder.as_os_str().as_bytes()).to_string()))
    }

    pub fn forget(&self) {
        fs::remove_file(&self.0).ok();
    }

    /// The pieces of each file, by the hash of its path and stamp.
    fn load(&self) -> io::Result<HashMap<Hash, Box<[Piece]>>> {
        let (mut from, mut known) = (BufReader::new(File::open(&self.0)?), HashMap::new());
        while let Some((key, count)) = read_record::<(Hash, usize)>(&mut from)? {
            let piece = |_| read_record(&mut from)?.ok_or(io::ErrorKind::UnexpectedEof.into());
            known.insert(key, (0..count).map(piece).collect::<io::Result<_>>()?);
        }
        Ok(known)
    }

    /// Begins its next version, and removes the memos that have long been unused.
    fn draft(&self) -> io::Result<BufWriter<NamedTempFile>> {
        let memos = self.0.parent().unwrap_or(&self.0);
        intertie_host::files::make_private(memos)?;
        for other in fs::read_dir(memos)?.flatten() {
            if other.metadata()?.modified()?.elapsed().is_ok_and(|age| age > MEMOS_LAST) {
                fs::remove_file(other.path())?;
            }
        }
        NamedTempFile::new_in(memos).map(BufWriter::new)
    }
}

/// Writes a manifest from entries that come in its order: depth first, and by their names' bytes.
pub struct Describer<'a> {
    manifest: BufWriter<NamedTempFile>,
    known: HashMap<Hash, Box<[Piece]>>,
    /// The next version of the memo. A memo only saves time, so one that cannot be written is given up.
    memo: Option<(BufWriter<NamedTempFile>, &'a Memo)>,
}

fn depth_and_name(place: &Path) -> (u16, Vec<u8>) {
    let depth = place.components().count().saturating_sub(1).try_into().unwrap_or(u16::MAX);
    (depth, place.file_name().unwrap_or_default().as_bytes().into())
}

impl<'a> Describer<'a> {
    pub fn new(memo: Option<&'a Memo>) -> io::Result<Self> {
        Ok(Self {
            manifest: BufWriter::new(NamedTempFile::new()?),
            known: memo.and_then(|memo| memo.load().ok()).unwrap_or_default(),
            memo: memo.and_then(|memo| Some((memo.draft().ok()?, memo))),
        })
    }

    pub fn add_folder(&mut self, place: &Path, mode: u32) -> io::Result<()> {
        let (depth, name) = depth_and_name(place);
        write_record(&mut self.manifest, &TreeRecord::Folder { depth, name, mode: mode as u16 & 0o777 })
    }

    /// Adds the entry at `source`, as `place` within the tree. It hashes a file that the memo does not know.
    pub fn add(&mut self, place: &Path, source: &Path, about: &Metadata, mode: u32) -> io::Result<()> {
        let (depth, name) = depth_and_name(place);
        if about.is_dir() {
            return self.add_folder(place, mode);
        } else if about.is_symlink() {
            let target = source.read_link()?.as_os_str().as_bytes().into();
            return write_record(&mut self.manifest, &TreeRecord::Link { depth, name, target });
        } else if !about.is_file() {
            return Err(io::Error::other("it is neither a file, a folder nor a link"));
        }
        let modified = (about.mtime().clamp(0, u32::MAX.into()) as u64, about.mtime_nsec() as u32);
        write_record(
            &mut self.manifest,
            &TreeRecord::File { depth, name, mode: mode as u16 & 0o777, modified },
        )?;
        let key = Hash::of(&codec::encode(&(source.as_os_str().as_bytes(), about.ino(), Stamp::of(about))));
        let changed =
            SystemTime::UNIX_EPOCH + Duration::new(about.ctime().max(0) as u64, about.ctime_nsec() as u32);
        let has_settled = changed.elapsed().is_ok_and(|age| age > SETTLES);
        let pieces = self.known.remove(&key).map_or_else(|| cut(source, about.len()).map(Into::into), Ok)?;
        let remember = |memo: &mut BufWriter<_>| {
            write_record(memo, &(key, pieces.len()))?;
            pieces.iter().try_for_each(|piece| write_record(memo, piece))
        };
        self.memo.take_if(|(memo, _)| has_settled && remember(memo).is_err());
        pieces.iter().try_for_each(|piece| write_record(&mut self.manifest, &TreeRecord::Piece(*piece)))
    }

    fn add_hard_link(&mut self, place: &Path, of: &Path) -> io::Result<()> {
        let ((depth, name), of) = (depth_and_name(place), of.as_os_str().as_bytes().into());
        write_record(&mut self.manifest, &TreeRecord::HardLink { depth, name, of })
    }

    pub fn finish(mut self) -> io::Result<Described> {
        if let Some((Ok(draft), memo)) = self.memo.map(|(draft, memo)| (draft.into_inner(), memo)) {
            draft.persist(&memo.0).ok();
        }
        self.manifest.flush()?;
        let manifest = self.manifest.into_inner()?;
        Ok(Described { size: Entries::open(manifest.path())?.measure()?, manifest })
    }
}

/// Describes a whole folder that a job is to see read-only, and so lets everyone read it. `inspect` sees each entry first, and
/// may refuse it. If it says no of a folder, that folder is listed as empty.
pub fn describe(
    folder: &Path,
    memo: Option<&Memo>,
    mut inspect: impl FnMut(&Path, &Metadata) -> io::Result<bool>,
) -> io::Result<Described> {
    // The first place of each file that has several names, by its device and inode.
    let (mut describer, mut linked) = (Describer::new(memo)?, HashMap::<(u64, u64), PathBuf>::new());
    let mut entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let entry = entry.map_err(io::Error::other)?;
        let mut add = || {
            let (about, place) =
                (entry.metadata()?, entry.path().strip_prefix(folder).map_err(io::Error::other)?);
            if !inspect(entry.path(), &about)? && about.is_dir() {
                entries.skip_current_dir();
            }
            if let Some(of) = linked.get(&(about.dev(), about.ino())) {
                return describer.add_hard_link(place, of);
            } else if about.is_file() && about.nlink() > 1 {
                linked.insert((about.dev(), about.ino()), place.into());
            }
            let mode = if about.is_dir() || about.mode() & 0o111 != 0 { 0o755 } else { 0o644 };
            describer.add(place, entry.path(), &about, mode)
        };
        add().map_err(|error| io::Error::other(format!("{}: {error}", entry.path().display())))?;
    }
    describer.finish()
}
