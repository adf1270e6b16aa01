//! Reading and writing manifests. A reader trusts nothing. Each entry has one plain name within a folder that the manifest
//! has listed before, and no name comes twice, so no path can lead out of the tree or through a link.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use intertie_host::paths::beneath;
use intertie_protocol::{Hash, Piece, TreeRecord, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::invalid;

const MOST_ENTRIES: u64 = 2_000_000;
pub(crate) const MOST_PIECES: u64 = 1 << 24;
/// The pieces of one file are in memory together.
const MOST_IN_FILE: usize = 1 << 20;
/// With the path of the cache, it stays within what the kernel takes.
const LONGEST_PATH: usize = 3072;
const DEEPEST: usize = 128;
const LONGEST_FILE: u64 = 1 << 43;
pub(crate) const LARGEST: u64 = 1 << 30;
/// What an entry is counted as beyond its content, and twice that for a hole. It covers an inode, rounding to blocks, and the
/// entry's record.
pub(crate) const BLOCK: u64 = 4096;

pub(crate) struct Entry {
    pub(crate) path: PathBuf,
    pub(crate) kind: Kind,
}

pub(crate) enum Kind {
    /// With the permissions that it has in the cache.
    Folder(u32),
    Link(PathBuf),
    File(Content),
    /// Its path is plain, and whoever makes the link must see that it leads to a file and through no link.
    HardLink(PathBuf),
}

pub(crate) struct Content {
    /// The permissions that it has in the cache.
    pub(crate) mode: u32,
    pub(crate) modified: SystemTime,
    pub(crate) pieces: Vec<Piece>,
    /// How many pieces of the manifest come before this file's.
    pub(crate) first: u64,
}

/// A piece that is no hole.
#[derive(Clone, Copy)]
pub(crate) struct Chunk {
    /// Its place among all the pieces of its manifest.
    pub(crate) position: u64,
    pub(crate) offset: u64,
    pub(crate) hash: Hash,
    pub(crate) size: usize,
}

impl Content {
    /// The content of a file that is no part of a tree.
    pub(crate) fn alone(pieces: Vec<Piece>) -> Self {
        Self { mode: 0, modified: SystemTime::UNIX_EPOCH, pieces, first: 0 }
    }

    pub(crate) fn length(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.length()).sum()
    }

    pub(crate) fn chunks(&self) -> impl Iterator<Item = Chunk> {
        let mut end = 0;
        self.pieces.iter().zip(self.first..).filter_map(move |(piece, position)| {
            let offset = end;
            end += piece.length();
            let Piece::Chunk(hash, size) = *piece else { return None };
            Some(Chunk { position, offset, hash, size: size as usize })
        })
    }

    /// Files with the same key can be one file with two names.
    pub(crate) fn key(&self) -> Hash {
        let pieces = self.pieces.iter().flat_map(codec::encode);
        Hash::of(&codec::encode(&(self.mode, self.modified)).into_iter().chain(pieces).collect::<Vec<_>>())
    }
}

impl Chunk {
    /// Reads it into `buffer` from a place in a file, and says whether it is really there.
    pub(crate) fn is_at(&self, file: &File, offset: u64, buffer: &mut Vec<u8>) -> bool {
        buffer.resize(self.size, 0);
        std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset).is_ok()
            && Hash::of(buffer) == self.hash
    }
}

/// The daemon needs the bits `own` in order to keep an entry, and no other user may write to one.
fn kept_mode(mode: u16, own: u32) -> u32 {
    u32::from(mode) & 0o775 | own
}

/// Writes a length of two bytes and the value.
pub(crate) fn write_record(to: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let bytes = codec::encode(value);
    to.write_all(&u16::try_from(bytes.len()).map_err(invalid)?.to_le_bytes())?;
    to.write_all(&bytes)
}

pub(crate) fn read_record<T: DeserializeOwned>(from: &mut impl BufRead) -> io::Result<Option<T>> {
    if from.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut length = [0; 2];
    let cut_short = |_| invalid("the manifest is cut short");
    from.read_exact(&mut length).map_err(cut_short)?;
    let mut bytes = vec![0; u16::from_le_bytes(length).into()];
    from.read_exact(&mut bytes).map_err(cut_short)?;
    codec::decode(&bytes).map(Some).map_err(invalid)
}

/// The entries of a manifest, one at a time.
pub(crate) struct Entries<R> {
    from: BufReader<R>,
    /// The record that has ended the last file's pieces.
    ahead: Option<TreeRecord>,
    /// The names on the way to the last entry, and its own.
    names: Vec<Vec<u8>>,
    was_folder: bool,
    entries: u64,
    pieces: u64,
    /// The room that the entries so far take on a disk, or somewhat more.
    size: u64,
}

impl Entries<File> {
    pub(crate) fn open(manifest: &Path) -> io::Result<Self> {
        File::open(manifest).map(Self::new)
    }
}

impl<R: Read> Entries<R> {
    pub(crate) fn new(from: R) -> Self {
        let from = BufReader::with_capacity(64 << 10, from);
        Self { from, ahead: None, names: vec![], was_folder: false, entries: 0, pieces: 0, size: BLOCK }
    }

    /// Checks the whole manifest, and gives the room that its tree takes.
    pub(crate) fn measure(mut self) -> io::Result<u64> {
        self.try_for_each(|entry| entry.map(drop)).map(|()| self.size)
    }

    /// The files alone, each with its path.
    pub(crate) fn files(self) -> impl Iterator<Item = io::Result<(PathBuf, Content)>> {
        self.filter_map(|entry| match entry {
            Ok(Entry { path, kind: Kind::File(content) }) => Some(Ok((path, content))),
            other => other.err().map(Err),
        })
    }

    fn path(&mut self, depth: u16, name: Vec<u8>) -> io::Result<PathBuf> {
        let depth = usize::from(depth);
        let is_plain =
            !matches!(&name[..], b"" | b"." | b"..") && !name.iter().any(|byte| b"/\0".contains(byte));
        let is_next = match self.names.get(depth) {
            Some(before) => *before < name,
            None => depth == self.names.len() && (self.was_folder || depth == 0),
        };
        if !is_plain || name.len() > 255 || !is_next {
            return Err(invalid("the manifest has a name that is not plain, or is out of order"));
        }
        self.names.truncate(depth);
        self.names.push(name);
        (self.entries, self.size) = (self.entries + 1, self.size + BLOCK);
        let path: PathBuf = self.names.iter().map(|name| OsStr::from_bytes(name)).collect();
        if self.entries > MOST_ENTRIES {
            return Err(invalid(format!("it has more than {MOST_ENTRIES} entries")));
        } else if depth >= DEEPEST || path.as_os_str().len() > LONGEST_PATH {
            return Err(invalid(format!(
                "a path in it is deeper than {DEEPEST} folders, or longer than {LONGEST_PATH} bytes"
            )));
        }
        Ok(path)
    }

    fn pieces(&mut self) -> io::Result<Vec<Piece>> {
        let (mut pieces, mut length) = (Vec::new(), 0u64);
        loop {
            let piece = match read_record(&mut self.from)? {
                Some(TreeRecord::Piece(piece)) => piece,
                other => {
                    self.ahead = other;
                    return Ok(pieces);
                }
            };
            self.size += match piece {
                Piece::Chunk(_, size @ 1..) if size as usize <= Piece::LARGEST_CHUNK => u64::from(size) + 64,
                Piece::Hole(1..) => 2 * BLOCK,
                _ => return Err(invalid("the manifest has a piece that is empty or too large")),
            };
            (length, self.pieces) = (length.saturating_add(piece.length()), self.pieces + 1);
            if length > LONGEST_FILE || pieces.len() == MOST_IN_FILE || self.pieces > MOST_PIECES {
                return Err(invalid("a file in it is longer than 8T, or the files have too many pieces"));
            }
            pieces.push(piece);
        }
    }

    fn entry(&mut self, record: TreeRecord) -> io::Result<Entry> {
        let entry = match record {
            TreeRecord::Folder { depth, name, mode: mode @ ..=0o777 } => {
                Entry { path: self.path(depth, name)?, kind: Kind::Folder(kept_mode(mode, 0o700)) }
            }
            TreeRecord::Link { depth, name, target }
                if (1..4096).contains(&target.len()) && !target.contains(&0) =>
            {
                self.size += target.len() as u64;
                Entry { path: self.path(depth, name)?, kind: Kind::Link(OsStr::from_bytes(&target).into()) }
            }
            TreeRecord::File {
                depth,
                name,
                mode: mode @ ..=0o777,
                modified: (seconds @ ..0x3_0000_0000, nanos @ ..1_000_000_000),
            } => {
                let (path, first) = (self.path(depth, name)?, self.pieces);
                let modified = SystemTime::UNIX_EPOCH + Duration::new(seconds, nanos);
                Entry {
                    path,
                    kind: Kind::File(Content {
                        mode: kept_mode(mode, 0o400),
                        modified,
                        pieces: self.pieces()?,
                        first,
                    }),
                }
            }
            TreeRecord::HardLink { depth, name, of } if of.len() <= LONGEST_PATH && !of.contains(&0) => {
                self.size += of.len() as u64;
                let of = beneath(OsStr::from_bytes(&of).as_ref())
                    .ok_or_else(|| invalid("a hard link leads out of it"))?;
                Entry { path: self.path(depth, name)?, kind: Kind::HardLink(of) }
            }
            _ => return Err(invalid("the manifest has a record that is out of range or out of place")),
        };
        self.was_folder = matches!(entry.kind, Kind::Folder(_));
        Ok(entry)
    }
}

impl<R: Read> Iterator for Entries<R> {
    type Item = io::Result<Entry>;

    fn next(&mut self) -> Option<Self::Item> {
        let record = self.ahead.take().map(Ok).or_else(|| read_record(&mut self.from).transpose())?;
        Some(record.and_then(|record| self.entry(record)))
    }
}
