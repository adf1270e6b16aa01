//! How manifests and chunks are put on a stream. All travels in blocks. A block has a length of four bytes, whose top bit says
//! that the bytes are compressed with zstd.

use std::io::{self, Read, Write};

use intertie_protocol::Piece;

use crate::invalid;
use crate::manifest::MOST_PIECES;

const COMPRESSED: u32 = 1 << 31;
/// The position that ends a series of chunks.
const END: u64 = u64::MAX;
/// After a block that did not shrink, so many are sent without trying.
const UNTRIED: u8 = 7;

/// Which pieces of a manifest the receiver lacks, as one bit for each position.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted(pub Vec<u8>);

impl Wanted {
    pub(crate) fn add(&mut self, position: u64) {
        let index = (position / 8) as usize;
        self.0.resize(self.0.len().max(index + 1), 0);
        self.0[index] |= 1 << (position % 8);
    }

    pub(crate) fn has(&self, position: u64) -> bool {
        self.0.get((position / 8) as usize).is_some_and(|byte| byte >> (position % 8) & 1 == 1)
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut bits = Vec::new();
        Reader::new(from)?.blocks(MOST_PIECES / 8, |block| bits.write_all(block))?;
        Ok(Self(bits))
    }
}

/// The sending end of a stream.
pub struct Writer<W> {
    to: W,
    compressor: Option<zstd::bulk::Compressor<'static>>,
    untried: u8,
}

impl<W: Write> Writer<W> {
    /// Compressing does not pay on a stream that stays within one machine.
    pub fn new(to: W, compresses: bool) -> io::Result<Self> {
        let compressor = compresses.then(|| zstd::bulk::Compressor::new(1)).transpose()?;
        Ok(Self { to, compressor, untried: 0 })
    }

    fn block(&mut self, bytes: &[u8]) -> io::Result<()> {
        let compressor = self.compressor.as_mut().filter(|_| self.untried == 0 && bytes.len() > 64);
        let packed = compressor.map(|compressor| compressor.compress(bytes)).transpose()?;
        let (bytes, flag) = match &packed {
            Some(packed) if packed.len() < bytes.len() / 10 * 9 => (&packed[..], COMPRESSED),
            _ => (bytes, 0),
        };
        self.untried = if packed.is_some() && flag == 0 { UNTRIED } else { self.untried.saturating_sub(1) };
        self.to.write_all(&(bytes.len() as u32 | flag).to_le_bytes())?;
        self.to.write_all(bytes)
    }

    pub(crate) fn block_at_once(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.block(bytes).and_then(|()| self.to.flush())
    }

    /// Sends all that `from` has, and then an empty block.
    pub fn blocks(&mut self, mut from: impl Read) -> io::Result<()> {
        let mut buffer = Vec::new();
        loop {
            buffer.clear();
            from.by_ref().take(2 << 20).read_to_end(&mut buffer)?;
            self.block(&buffer)?;
            if buffer.is_empty() {
                return self.to.flush();
            }
        }
    }

    pub(crate) fn chunk(&mut self, position: u64, bytes: &[u8], begins_file: bool) -> io::Result<()> {
        self.untried = if begins_file { 0 } else { self.untried };
        self.to.write_all(&position.to_le_bytes())?;
        self.block(bytes)
    }

    pub(crate) fn end_chunks(&mut self) -> io::Result<()> {
        self.to.write_all(&END.to_le_bytes())?;
        self.to.flush()
    }
}

/// The receiving end. It reads no byte beyond what it is asked for.
pub(crate) struct Reader<R> {
    from: R,
    decompressor: zstd::bulk::Decompressor<'static>,
    sent: Vec<u8>,
    unpacked: Vec<u8>,
}

impl<R: Read> Reader<R> {
    pub(crate) fn new(from: R) -> io::Result<Self> {
        let unpacked = Vec::with_capacity(Piece::LARGEST_CHUNK);
        Ok(Self { from, decompressor: zstd::bulk::Decompressor::new()?, sent: vec![], unpacked })
    }

    pub(crate) fn block(&mut self) -> io::Result<&[u8]> {
        let mut head = [0; 4];
        self.from.read_exact(&mut head)?;
        let head = u32::from_le_bytes(head);
        let length = (head & !COMPRESSED) as usize;
        if length > Piece::LARGEST_CHUNK {
            return Err(invalid("a block is larger than 4M"));
        }
        self.sent.resize(length, 0);
        self.from.read_exact(&mut self.sent)?;
        if head & COMPRESSED == 0 {
            return Ok(&self.sent);
        }
        // It fails if the buffer's capacity is too small, so a block cannot unpack to any size.
        self.unpacked.clear();
        self.decompressor.decompress_to_buffer(&self.sent, &mut self.unpacked).map_err(invalid)?;
        Ok(&self.unpacked)
    }

    /// Gives `take` each block up to the empty one, and fails once they have more than `most` bytes.
    pub(crate) fn blocks(
        &mut self,
        mut most: u64,
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        loop {
            let block = self.block()?;
            if block.is_empty() {
                return Ok(());
            }
            most = most
                .checked_sub(block.len() as u64)
                .ok_or_else(|| invalid("its list of files is too long"))?;
            take(block)?;
        }
    }

    /// The position of the chunk whose block comes next, unless the series has ended.
    pub(crate) fn position(&mut self) -> io::Result<Option<u64>> {
        let mut bytes = [0; 8];
        self.from.read_exact(&mut bytes)?;
        Ok(Some(u64::from_le_bytes(bytes)).filter(|position| *position != END))
    }
}
