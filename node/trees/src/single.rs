//! A single file that travels in pieces, such as the archive of a job's results. The sender lists its pieces, the receiver takes
//! what it can from files that it has, and the sender gives the chunks that are left.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use intertie_host::holes::is_zero;
use intertie_protocol::{Hash, Piece};

use crate::cutting::{chunk, cut_stretch};
use crate::manifest::{Content, read_record, write_record};
use crate::reuse::Reuse;
use crate::wire::Reader;
use crate::{Wanted, Writer, invalid};

const MOST_PIECES: u64 = 1 << 22;
/// In a file larger than this all chunks are large, so that it has fewer pieces than the limit.
const HUGE: u64 = 32 << 30;
/// The list is sent on each time that it stands for so many more bytes, so that the receiver sees the work go on.
const LISTED_EVERY: u64 = 32 << 20;

/// The pieces of a single file.
#[derive(Clone)]
pub struct Pieces(Arc<Content>);

impl Pieces {
    /// A larger file cannot travel in pieces.
    pub const LARGEST_FILE: u64 = 1 << 39;
    /// Only so many of the files within an archive are cut by themselves.
    pub const MOST_INNER: usize = 200_000;

    pub fn count(&self) -> usize {
        self.0.pieces.len()
    }

    /// Cuts a file, and sends the list. `inner` says in their order where the files within an archive lie. Each is cut as it
    /// would be in a tree, so that its chunks can be found there.
    pub fn offer(file: &File, inner: &[Range<u64>], to: &mut Writer<impl Write>) -> io::Result<Self> {
        let (length, mut pieces, mut records, mut unsent) =
            (file.metadata()?.len(), Vec::new(), Vec::new(), 0);
        let ends = inner.iter().flat_map(|within| [within.start, within.end]).chain([length]);
        let mut start = 0;
        for end in ends {
            let stretch = start..end.clamp(start, length);
            let sized_for = if length > HUGE { length } else { stretch.end - start };
            start = stretch.end;
            cut_stretch(file, stretch, sized_for, |bytes| {
                let piece = if is_zero(bytes) { Piece::Hole(bytes.len() as u64) } else { chunk(bytes) };
                pieces.push(piece);
                write_record(&mut records, &piece)?;
                unsent += piece.length();
                if unsent > LISTED_EVERY || records.len() > 1 << 20 {
                    unsent = 0;
                    to.block_at_once(&std::mem::take(&mut records))?;
                }
                Ok(())
            })?;
        }
        to.blocks(&records[..]).map(|()| Self(Content::alone(pieces).into()))
    }

    /// Sends the chunks that the receiver wants.
    pub fn send(&self, file: &File, wanted: &Wanted, to: &mut Writer<impl Write>) -> io::Result<()> {
        let mut buffer = Vec::new();
        for chunk in self.0.chunks().filter(|chunk| wanted.has(chunk.position)) {
            buffer.resize(chunk.size, 0);
            file.read_exact_at(&mut buffer, chunk.offset)?;
            to.chunk(chunk.position, &buffer, false)?;
        }
        to.end_chunks()
    }

    /// Reads the list of a file that must have `length` bytes.
    pub fn read(from: &mut impl Read, length: u64) -> io::Result<Self> {
        let (mut pieces, mut left, most) = (Vec::new(), length, (length / 1024 + 16).min(MOST_PIECES));
        Reader::new(from)?.blocks(most * 64, |mut records| {
            while let Some(piece) = read_record::<Piece>(&mut records)? {
                let is_sound = (1..=Piece::LARGEST_CHUNK as u64).contains(&piece.length())
                    && (pieces.len() as u64) < most;
                left = left
                    .checked_sub(piece.length())
                    .filter(|_| is_sound)
                    .ok_or_else(|| invalid("its pieces are out of range"))?;
                pieces.push(piece);
            }
            Ok(())
        })?;
        if left == 0 {
            Ok(Self(Content::alone(pieces).into()))
        } else {
            Err(invalid("it is shorter than was signed for"))
        }
    }

    /// Writes into `file` all the chunks that it lacks and that these trees or single files have. Gives those that are left, and
    /// their bytes. The sender learns from that what the sources hold, so they must be such as it knows already.
    pub fn gather(
        &self,
        file: &File,
        trees: &[PathBuf],
        singles: &[(PathBuf, Self)],
    ) -> io::Result<(Wanted, u64)> {
        let singles = singles.iter().map(|(path, pieces)| (path.as_path(), &*pieces.0));
        let (mut reuse, mut buffer) = (Reuse::for_single(&self.0, trees, singles), Vec::new());
        let (mut wanted, mut bytes, written) = (Wanted::default(), 0, file.metadata()?.len());
        for chunk in self.0.chunks() {
            if chunk.offset < written && chunk.is_at(file, chunk.offset, &mut buffer) {
                continue;
            } else if reuse.read(chunk, &mut buffer) {
                file.write_all_at(&buffer, chunk.offset)?;
            } else {
                wanted.add(chunk.position);
                bytes += chunk.size as u64;
            }
        }
        Ok((wanted, bytes))
    }

    /// Reads the wanted chunks into `file`, which is then whole.
    pub fn fill(&self, file: &File, wanted: &Wanted, from: &mut impl Read) -> io::Result<()> {
        let mut reader = Reader::new(from)?;
        for chunk in self.0.chunks().filter(|chunk| wanted.has(chunk.position)) {
            if reader.position()? != Some(chunk.position) {
                return Err(invalid("a chunk is left out, or out of order"));
            }
            let bytes = reader.block()?;
            if bytes.len() != chunk.size || Hash::of(bytes) != chunk.hash {
                return Err(invalid("a chunk does not match its hash"));
            }
            file.write_all_at(bytes, chunk.offset)?;
        }
        file.set_len(self.0.length())
    }
}
