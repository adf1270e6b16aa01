//! The job's stdout, stderr and outputs. The job only ever holds pipes; the wrapper owns the files.

mod journal;

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use intertie_host::disk;
use intertie_host::disk::{Disk, MEBIBYTE, Whose};
use intertie_protocol::{Blob, Hash, Part, Size};
use sha2::{Digest, Sha256};

use self::journal::Framer;
use super::folder::Folder;
use super::space::SHORTAGE_PATIENCE;
use crate::order::Order;

const CHUNK: usize = 64 * 1024;

/// The ends that the supervisor and the job write to.
pub(super) struct Pipes {
    pub(super) stdout: PipeWriter,
    pub(super) stderr: PipeWriter,
    pub(super) outputs: PipeWriter,
}

pub(super) struct Capture {
    /// The pipes for stdout, stderr and outputs, each until its last writer has closed it.
    pipes: [Option<PipeReader>; 3],
    files: [Stored; 3],
    /// A bundle has this, and it puts all three streams into the first file.
    framer: Option<Framer>,
    buffer: Vec<u8>,
    /// What is left of the output limit.
    pub(super) room: u64,
    /// Something was dropped, for want of room or because the disk failed.
    pub(super) overflowed: bool,
    pub(super) failure: Option<io::Error>,
    ration: Ration,
}

/// How long the output of a site's own job waits for room, which guests and transfers may be about to give back.
const HOME_PATIENCE: Duration = Duration::from_secs(100);

/// Keeps the job's output from filling the disk. While the disk is short, the job waits at its pipes.
struct Ration {
    whose: Whose,
    stored: u64,
    /// The disk is looked at again once `stored` reaches this number.
    look_at: u64,
    short_since: Option<Instant>,
    /// Whether the outputs are being packed. The job's files give back their room as they are packed, so the job then
    /// takes no more than it held.
    is_packing: bool,
}

impl Ration {
    /// Whether more may be stored beside this file now. It fails once the disk has been short for too long.
    fn allows(&mut self, file: &File) -> io::Result<bool> {
        if self.stored < self.look_at {
            return Ok(true);
        }
        let disk = Disk::holding(file);
        let is_short = match (self.is_packing, self.whose) {
            (false, whose) => disk.is_short_for(whose, self.stored),
            (true, Whose::Guest) => disk.room(Whose::Arriving) == 0,
            (true, whose) => disk.room(whose) == 0,
        };
        if !is_short {
            self.look_at = self.stored + (disk.room(self.whose) / 64).min(64 * MEBIBYTE);
            self.short_since = None;
            return Ok(true);
        }
        let patience = if self.whose == Whose::Guest { SHORTAGE_PATIENCE } else { HOME_PATIENCE };
        match self.short_since.get_or_insert_with(Instant::now).elapsed() < patience {
            true => Ok(false),
            false => Err(ErrorKind::StorageFull.into()),
        }
    }
}

/// Runs a write, and tries it again if the disk is full. Another job may be filling the disk, and is then about to be ended.
fn with_patience<T>(mut write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let until = Instant::now() + SHORTAGE_PATIENCE;
    loop {
        match write() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if disk::is_full(&error) && Instant::now() < until => {
                std::thread::sleep(Duration::from_millis(50))
            }
            written => return written,
        }
    }
}

/// One of the contract's files, as far as it is written.
struct Stored {
    file: File,
    hasher: Sha256,
    size: u64,
}

impl Capture {
    /// Creates the pipes and their files. With `streams`, stdout and stderr go to the wrapper's own streams, which
    /// its batch system sends home.
    pub(super) fn new(folder: &Folder, order: &Order, streams: bool) -> io::Result<(Self, Pipes)> {
        let open = |part| -> io::Result<_> {
            let (reader, writer) = io::pipe()?;
            rustix::io::ioctl_fionbio(&reader, true)?;
            let file = match part {
                Part::Stdout if streams => io::stdout().as_fd().try_clone_to_owned()?.into(),
                Part::Stderr if streams => io::stderr().as_fd().try_clone_to_owned()?.into(),
                _ => File::create_new(folder.file(part))?,
            };
            Ok(((reader, Stored { file, hasher: Sha256::new(), size: 0 }), writer))
        };
        let ((out, stdout), (err, stderr)) = (open(Part::Stdout)?, open(Part::Stderr)?);
        let (archive, outputs) = open(Part::Outputs)?;
        let (pipes, files) = ([out.0, err.0, archive.0].map(Some), [out.1, err.1, archive.1]);
        let framer = order.bundle().map(|_| Framer::default());
        let (room, ration) = (
            order.output_limit,
            Ration {
                whose: order.disk.whose,
                stored: 0,
                look_at: Size::SMALL_FILE,
                short_since: None,
                is_packing: false,
            },
        );
        let capture = Self {
            pipes,
            files,
            framer,
            buffer: vec![0; CHUNK],
            room,
            overflowed: false,
            failure: None,
            ration,
        };
        Ok((capture, Pipes { stdout, stderr, outputs }))
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let is_reading = self.ration.short_since.is_none() || self.overflowed;
        self.pipes.iter().flatten().filter(move |_| is_reading).map(AsFd::as_fd)
    }

    /// Moves at most one chunk of each stream, so that a flood delays no deadline. Says whether
    /// anything was stored.
    pub(super) fn pump(&mut self) -> bool {
        let [.., outputs] = &self.files;
        // A job that has nothing to write does not wait, however short the disk is.
        let has_bytes = |pipe: &PipeReader| rustix::io::ioctl_fionread(pipe) != Ok(0);
        if !self.overflowed && self.pipes.iter().flatten().any(has_bytes) {
            match self.ration.allows(&outputs.file) {
                Ok(true) => {}
                Ok(false) => return false,
                Err(error) => (self.failure, self.overflowed) = (Some(error), true),
            }
        }
        self.move_chunks()
    }

    fn move_chunks(&mut self) -> bool {
        let room = self.room;
        for (index, slot) in self.pipes.iter_mut().enumerate() {
            let Some(pipe) = slot else { continue };
            match pipe.read(&mut self.buffer) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Ok(0) | Err(_) => *slot = None,
                Ok(_) if self.overflowed => {}
                Ok(length) => {
                    let kept = &self.buffer[..self.room.min(length as u64) as usize];
                    let stored = match &mut self.framer {
                        Some(framer) => framer.push(&mut self.files[0], index, kept),
                        None => self.files[index].store(kept),
                    };
                    self.failure = stored.err();
                    self.room -= kept.len() as u64;
                    self.overflowed = kept.len() < length || self.failure.is_some();
                }
            }
        }
        self.ration.stored += room - self.room;
        self.room < room
    }

    /// Takes what is in the pipes once their writers are done, which is too little to wait for.
    pub(super) fn drain(&mut self) {
        self.ration.short_since = None;
        while self.move_chunks() {}
    }

    pub(super) fn begin_packing(&mut self) {
        self.ration.is_packing = true;
    }

    /// Discards the archive of outputs, since half an archive is of no use to anyone.
    pub(super) fn discard_outputs(&mut self) {
        let [_, _, outputs] = &mut self.files;
        outputs.size = 0;
    }

    /// Syncs stdout, stderr and outputs, and describes them.
    pub(super) fn finish(self) -> [io::Result<Option<Blob>>; 3] {
        self.files.map(|stream| {
            if !stream.file.metadata()?.is_file() {
                return Ok(None);
            }
            if stream.file.metadata()?.len() != stream.size {
                stream.file.set_len(stream.size)?;
            }
            seal(&stream.file, stream.hasher, stream.size)
        })
    }
}

impl Stored {
    fn store(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let count @ 1.. = with_patience(|| self.file.write(bytes))? else {
                return Err(ErrorKind::WriteZero.into());
            };
            self.hasher.update(&bytes[..count]);
            (self.size, bytes) = (self.size + count as u64, &bytes[count..]);
        }
        Ok(())
    }
}

/// Syncs and describes a file that a dead wrapper was writing.
pub fn salvage(path: &Path) -> io::Result<Option<Blob>> {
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
