//! Sending the chunks that a receiver wants.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::manifest::Entries;
use crate::{Wanted, Writer};

/// A file is no longer what its manifest says. The path is the one within the tree.
#[derive(Debug)]
pub struct Changed(pub PathBuf);

/// Reads each wanted chunk of a manifest, checks it, and sends it. `locate` says where the file is that has a path within the tree,
/// and `sent` hears of each chunk's size.
pub fn send_chunks(
    (manifest, locate): (&Path, impl Fn(&Path) -> PathBuf),
    wanted: &Wanted,
    to: &mut Writer<impl Write>,
    mut sent: impl FnMut(usize),
) -> io::Result<Result<(), Changed>> {
    let mut buffer = Vec::new();
    for file in Entries::open(manifest)?.files() {
        let (path, content) = file?;
        let mut chunks = content.chunks().filter(|chunk| wanted.has(chunk.position)).peekable();
        if chunks.peek().is_none() {
            continue;
        }
        // Without NONBLOCK, a FIFO that has taken the file's place would wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = match rustix::fs::open(locate(&path), flags, Mode::empty()) {
            Ok(file) => File::from(file),
            Err(rustix::io::Errno::NOENT | rustix::io::Errno::LOOP) => return Ok(Err(Changed(path))),
            Err(error) => return Err(error.into()),
        };
        for (index, chunk) in chunks.enumerate() {
            if !chunk.is_at(&file, chunk.offset, &mut buffer) {
                return Ok(Err(Changed(path)));
            }
            to.chunk(chunk.position, &buffer, index == 0)?;
            sent(chunk.size);
        }
    }
    to.end_chunks().map(Ok)
}
