//! Writing the manifest of a folder, with the rights of whoever calls.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use fastcdc::v2020::StreamCDC;
use intertie_host::stamps::Stamp;
use intertie_protocol::{Hash, Piece, TreeRecord, codec};
use rustix::io::Errno;
use tempfile::NamedTempFile;
use walkdir::{DirEntry, WalkDir};

use crate::manifest::{Entries, read_record, write_record};

/// A larger file has chunks sixteen times as large, so that its pieces take little memory.
const LARGE_FILE: u64 = 1 << 30;
/// A file that has changed so recently could change again without a new stamp, since file systems' clocks are coarse.
const SETTLES: Duration = Duration::from_secs(2);
/// A shorter hole is sent as zeros.
const SHORTEST_HOLE: u64 = 64 << 10;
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
    /// `memos` is a folder of the user's own, with one file for each folder that they have sent.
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

/// The stretches of a file that are no holes.
pub(crate) fn stretches(file: &File, length: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut all, mut at) = (Vec::<Range<u64>>::new(), 0);
    while at < length {
        let start = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(at)) {
            Ok(start) if start < length => start,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(error) => return Err(error.into()),
        };
        at = rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(start))?.clamp(start + 1, length);
        match all.last_mut() {
            Some(last) if start - last.end < SHORTEST_HOLE => last.end = at,
            _ => all.push(start..at),
        }
    }
    Ok(all)
}

fn cut(path: &Path, length: u64) -> io::Result<Vec<Piece>> {
    let (mut file, mut pieces, mut end) = (File::open(path)?, Vec::new(), 0);
    let usual = if length > LARGE_FILE { Piece::LARGEST_CHUNK / 4 } else { 64 << 10 };
    let chunk = |bytes: &[u8]| Piece::Chunk(Hash::of(bytes), bytes.len() as u32);
    for stretch in stretches(&file, length)? {
        pieces.extend((stretch.start > end).then(|| Piece::Hole(stretch.start - end)));
        file.seek(SeekFrom::Start(stretch.start))?;
        let mut bytes = (&file).take(stretch.end - stretch.start);
        if bytes.limit() <= usual as u64 / 4 {
            let mut whole = vec![0; bytes.limit() as usize];
            bytes.read_exact(&mut whole)?;
            pieces.push(chunk(&whole));
        } else {
            for found in StreamCDC::new(&mut bytes, usual / 4, usual, usual * 4) {
                pieces.push(chunk(&found?.data));
            }
        }
        if bytes.limit() > 0 {
            return Err(io::Error::other("it shrank while it was read"));
        }
        end = stretch.end;
    }
    pieces.extend((length > end).then(|| Piece::Hole(length - end)));
    Ok(pieces)
}

struct Describer<'a> {
    folder: &'a Path,
    /// The first path of each file that has several names, by its device and inode.
    linked: HashMap<(u64, u64), Vec<u8>>,
    manifest: BufWriter<NamedTempFile>,
    known: HashMap<Hash, Box<[Piece]>>,
    /// A memo only saves time, so one that cannot be written is given up.
    memo: Option<BufWriter<NamedTempFile>>,
}

impl Describer<'_> {
    fn add(&mut self, entry: &DirEntry, about: &Metadata) -> io::Result<()> {
        let (depth, name) = ((entry.depth() - 1) as u16, entry.file_name().as_bytes().into());
        if about.is_dir() {
            return write_record(&mut self.manifest, &TreeRecord::Folder { depth, name });
        } else if about.is_symlink() {
            let target = entry.path().read_link()?.as_os_str().as_bytes().into();
            return write_record(&mut self.manifest, &TreeRecord::Link { depth, name, target });
        } else if !about.is_file() {
            return Err(io::Error::other("it is neither a file, a folder nor a link"));
        }
        if let Some(of) = self.linked.get(&(about.dev(), about.ino())).cloned() {
            return write_record(&mut self.manifest, &TreeRecord::HardLink { depth, name, of });
        } else if about.nlink() > 1 {
            let within = entry.path().strip_prefix(self.folder).map_err(io::Error::other)?;
            self.linked.insert((about.dev(), about.ino()), within.as_os_str().as_bytes().into());
        }
        let modified = (about.mtime().clamp(0, u32::MAX.into()) as u64, about.mtime_nsec() as u32);
        let file = TreeRecord::File { depth, name, is_program: about.mode() & 0o111 != 0, modified };
        write_record(&mut self.manifest, &file)?;
        let key =
            Hash::of(&codec::encode(&(entry.path().as_os_str().as_bytes(), about.ino(), Stamp::of(about))));
        let changed =
            SystemTime::UNIX_EPOCH + Duration::new(about.ctime().max(0) as u64, about.ctime_nsec() as u32);
        let has_settled = changed.elapsed().is_ok_and(|age| age > SETTLES);
        let pieces =
            self.known.remove(&key).map_or_else(|| cut(entry.path(), about.len()).map(Into::into), Ok)?;
        let remember = |memo: &mut BufWriter<_>| {
            write_record(memo, &(key, pieces.len()))?;
            pieces.iter().try_for_each(|piece| write_record(memo, piece))
        };
        self.memo.take_if(|memo| has_settled && remember(memo).is_err());
        pieces.iter().try_for_each(|piece| write_record(&mut self.manifest, &TreeRecord::Piece(*piece)))
    }
}

/// Lists a folder, and hashes the files that the memo does not know. `inspect` sees each entry first, and may refuse it. If it
/// says no of a folder, that folder is listed as empty.
pub fn describe(
    folder: &Path,
    memo: Option<&Memo>,
    mut inspect: impl FnMut(&Path, &Metadata) -> io::Result<bool>,
) -> io::Result<Described> {
    let mut describer = Describer {
        folder,
        linked: HashMap::new(),
        manifest: BufWriter::new(NamedTempFile::new()?),
        known: memo.and_then(|memo| memo.load().ok()).unwrap_or_default(),
        memo: memo.and_then(|memo| memo.draft().ok()),
    };
    let mut entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
    while let Some(entry) = entries.next() {
        let entry = entry.map_err(io::Error::other)?;
        let mut add = || {
            let about = entry.metadata()?;
            if !inspect(entry.path(), &about)? && about.is_dir() {
                entries.skip_current_dir();
            }
            describer.add(&entry, &about)
        };
        add().map_err(|error| io::Error::other(format!("{}: {error}", entry.path().display())))?;
    }
    if let Some((draft, memo)) = describer.memo.and_then(|draft| draft.into_inner().ok()).zip(memo) {
        draft.persist(&memo.0).ok();
    }
    describer.manifest.flush()?;
    let manifest = describer.manifest.into_inner()?;
    let mut entries = Entries::open(manifest.path())?;
    entries.try_for_each(|entry| entry.map(drop))?;
    Ok(Described { size: entries.size, manifest })
}
