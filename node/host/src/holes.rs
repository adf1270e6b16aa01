//! Sparse files. A *hole* is a stretch of zeros that takes no room on the disk.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;

/// A shorter hole is treated as data.
const SHORTEST: u64 = 64 << 10;

/// The stretches of a file that are no holes.
pub fn stretches(file: &File, length: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut all, mut at) = (Vec::<Range<u64>>::new(), 0);
    while at < length {
        let start = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(at)) {
            Ok(start) if start < length => start,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(error) => return Err(error.into()),
        };
        at = rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(start))?.clamp(start + 1, length);
        match all.last_mut() {
            Some(last) if start - last.end < SHORTEST => last.end = at,
            _ => all.push(start..at),
        }
    }
    Ok(all)
}

/// Copies a file into an empty one, with its holes, its permissions and its time.
pub fn copy(mut from: &File, mut to: &File) -> io::Result<()> {
    let about = from.metadata()?;
    for stretch in stretches(from, about.len())? {
        from.seek(SeekFrom::Start(stretch.start))?;
        to.seek(SeekFrom::Start(stretch.start))?;
        let mut bytes = from.take(stretch.end - stretch.start);
        // Some file systems, such as NFS before version 4.2, keep holes and cannot say where they are.
        if bytes.limit() > about.blocks() * 512 + SHORTEST {
            write(&mut bytes, to)?
        } else {
            io::copy(&mut bytes, &mut to).map(drop)?
        }
    }
    to.set_len(about.len())?;
    to.set_permissions(about.permissions())?;
    to.set_modified(about.modified()?)
}

pub fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; 4096] = [0; 4096];
    bytes.chunks(ZEROS.len()).all(|part| *part == ZEROS[..part.len()])
}

/// Writes a stream at the end of a file, and leaves holes for long runs of zeros.
pub fn write(from: &mut dyn Read, mut to: &File) -> io::Result<()> {
    let (mut block, mut ends_in_hole) = (Vec::new(), false);
    while from.take(SHORTEST).read_to_end(&mut block)? > 0 {
        ends_in_hole = block.len() as u64 == SHORTEST && is_zero(&block);
        if ends_in_hole { to.seek_relative(SHORTEST as i64) } else { to.write_all(&block) }?;
        block.clear();
    }
    if ends_in_hole { to.stream_position().and_then(|end| to.set_len(end)) } else { Ok(()) }
}
