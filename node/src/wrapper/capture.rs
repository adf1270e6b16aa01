//! The job's stdout, stderr and outputs. The job only ever holds pipes; the wrapper owns the files.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use intertie_protocol::{Blob, Hash, Part};
use sha2::{Digest, Sha256};

use super::folder::Folder;

const CHUNK: usize = 64 * 1024;

/// The ends that the keeper and the job write to.
pub(super) struct Pipes {
    pub(super) stdout: PipeWriter,
    pub(super) stderr: PipeWriter,
    pub(super) outputs: PipeWriter,
}

pub(super) struct Capture {
    /// Stdout, stderr and outputs.
    streams: [Stream; 3],
    buffer: Vec<u8>,
    /// What is left of the output limit.
    pub(super) room: u64,
    /// Something was dropped, for want of room or because the disk failed.
    pub(super) overflowed: bool,
    pub(super) failure: Option<io::Error>,
}

struct Stream {
    pipe: Option<PipeReader>,
    file: File,
    hasher: Sha256,
    size: u64,
}

impl Capture {
    /// With `streams`, stdout and stderr go to the wrapper's own, which its batch system sends home.
    pub(super) fn new(folder: &Folder, limit: u64, streams: bool) -> io::Result<(Self, Pipes)> {
        let open = |part| -> io::Result<_> {
            let (reader, writer) = io::pipe()?;
            rustix::io::ioctl_fionbio(&reader, true)?;
            let file = match part {
                Part::Stdout if streams => io::stdout().as_fd().try_clone_to_owned()?.into(),
                Part::Stderr if streams => io::stderr().as_fd().try_clone_to_owned()?.into(),
                _ => File::create_new(folder.file(part))?,
            };
            Ok((Stream { pipe: Some(reader), file, hasher: Sha256::new(), size: 0 }, writer))
        };
        let ((out, stdout), (err, stderr)) = (open(Part::Stdout)?, open(Part::Stderr)?);
        let (archive, outputs) = open(Part::Outputs)?;
        let streams = [out, err, archive];
        let capture = Self { streams, buffer: vec![0; CHUNK], room: limit, overflowed: false, failure: None };
        Ok((capture, Pipes { stdout, stderr, outputs }))
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.streams.iter().filter_map(|stream| Some(stream.pipe.as_ref()?.as_fd()))
    }

    /// Moves at most one chunk of each stream, so that a flood delays no deadline. Says whether
    /// anything was stored.
    pub(super) fn pump(&mut self) -> bool {
        let room = self.room;
        for stream in &mut self.streams {
            let Some(pipe) = &mut stream.pipe else { continue };
            match pipe.read(&mut self.buffer) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Ok(0) | Err(_) => stream.pipe = None,
                Ok(_) if self.overflowed => {}
                Ok(length) => {
                    let kept = &self.buffer[..self.room.min(length as u64) as usize];
                    self.failure = stream.store(kept).err();
                    self.room -= kept.len() as u64;
                    self.overflowed = kept.len() < length || self.failure.is_some();
                }
            }
        }
        self.room < room
    }

    /// Takes what is in the pipes once their writers are done.
    pub(super) fn drain(&mut self) {
        while self.pump() {}
    }

    /// Half an archive is of no use to anyone.
    pub(super) fn discard_outputs(&mut self) {
        let [_, _, outputs] = &mut self.streams;
        outputs.size = 0;
    }

    /// Syncs stdout, stderr and outputs, and describes them.
    pub(super) fn finish(self) -> [io::Result<Option<Blob>>; 3] {
        self.streams.map(|stream| {
            if !stream.file.metadata()?.is_file() {
                return Ok(None);
            }
            // A failed write may have left a tail that the hash does not cover.
            if stream.file.metadata()?.len() != stream.size {
                stream.file.set_len(stream.size)?;
            }
            seal(&stream.file, stream.hasher, stream.size)
        })
    }
}

impl Stream {
    fn store(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
        Ok(())
    }
}

/// Syncs and describes a file that a dead wrapper was writing.
pub(crate) fn salvage(path: &Path) -> io::Result<Option<Blob>> {
    let mut file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let (mut hasher, mut size, mut buffer) = (Sha256::new(), 0, vec![0; CHUNK]);
    while let length @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
        size += length as u64;
    }
    seal(&file, hasher, size)
}

fn seal(file: &File, hasher: Sha256, size: u64) -> io::Result<Option<Blob>> {
    if size == 0 {
        return Ok(None);
    }
    file.sync_all()?;
    Ok(Some(Blob { hash: Hash(hasher.finalize().into()), size }))
}
