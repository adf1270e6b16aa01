//! Cutting a file into chunks, at places that depend on its content.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use fastcdc::v2020::StreamCDC;
use intertie_host::holes::stretches;
use intertie_protocol::{Hash, Piece};

/// A larger file has chunks sixteen times as large, so that its pieces take little memory.
const LARGE_FILE: u64 = 1 << 30;

pub(crate) fn chunk(bytes: &[u8]) -> Piece {
    Piece::Chunk(Hash::of(bytes), bytes.len() as u32)
}

/// Gives `take` the bytes of each chunk of a stretch. Their size is that for a file of `length` bytes.
pub(crate) fn cut_stretch(
    mut file: &File,
    stretch: Range<u64>,
    length: u64,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let usual = if length > LARGE_FILE { Piece::LARGEST_CHUNK / 4 } else { 64 << 10 };
    file.seek(SeekFrom::Start(stretch.start))?;
    let mut bytes = file.take(stretch.end - stretch.start);
    if (1..=usual as u64 / 4).contains(&bytes.limit()) {
        let mut whole = vec![0; bytes.limit() as usize];
        bytes.read_exact(&mut whole)?;
        take(&whole)?;
    } else {
        for found in StreamCDC::new(&mut bytes, usual / 4, usual, usual * 4) {
            take(&found?.data)?;
        }
    }
    if bytes.limit() > 0 { Err(io::Error::other("it shrank while it was read")) } else { Ok(()) }
}

pub(crate) fn cut(path: &Path, length: u64) -> io::Result<Vec<Piece>> {
    let (file, mut pieces, mut end) = (File::open(path)?, Vec::new(), 0);
    for stretch in stretches(&file, length)? {
        pieces.extend((stretch.start > end).then(|| Piece::Hole(stretch.start - end)));
        end = stretch.end;
        cut_stretch(&file, stretch, length, |bytes| {
            pieces.push(chunk(bytes));
            Ok(())
        })?;
    }
    pieces.extend((length > end).then(|| Piece::Hole(length - end)));
    Ok(pieces)
}
