//! Feeds a job its standard input. The daemon appends frames to a file in the job's folder as they come from the user.
//! A process of the wrapper's reads that file, and writes what the frames hold into the job's pipe.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use intertie_protocol::Part;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::chirp::RemoteFile;
use super::folder::{Folder, name_of};
use super::{Starter, process};

const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// Whoever types at a terminal waits for the echo.
const LONGEST_PAUSE_FOR_KEYS: Duration = Duration::from_millis(10);

/// A file that grows. Reading it waits for more, and never ends.
struct Growing {
    source: Source,
    offset: u64,
    longest_pause: Duration,
    /// The job's standard error, until a failure has been told there.
    complaints: Option<PipeWriter>,
}

enum Source {
    Shared(PathBuf),
    Chirp(Option<RemoteFile>),
}

/// Starts the process, and gives the end of the pipe that the job reads.
pub(super) fn feed(
    folder: &Folder,
    starter: Starter,
    stderr: &PipeWriter,
    is_typed: bool,
) -> io::Result<PipeReader> {
    let longest_pause = if is_typed { LONGEST_PAUSE_FOR_KEYS } else { LONGEST_PAUSE };
    let ((reader, mut writer), complaints) = (io::pipe()?, stderr.try_clone()?);
    let source = if starter == Starter::Condor {
        Source::Chirp(None)
    } else {
        Source::Shared(folder.file(Part::Stdin))
    };
    let keep = [writer.as_raw_fd(), complaints.as_raw_fd()];
    process::fork(0, &keep, move || {
        let _ = set_parent_process_death_signal(Some(Signal::KILL));
        let mut frames = BufReader::with_capacity(
            64 << 10,
            Growing { source, offset: 0, longest_pause, complaints: Some(complaints) },
        );
        let mut length = [0; 4];
        while frames.read_exact(&mut length).is_ok() && length != [0; 4] {
            if io::copy(&mut frames.by_ref().take(u32::from_le_bytes(length).into()), &mut writer).is_err() {
                break;
            }
        }
    })?;
    Ok(reader)
}

impl Read for Growing {
    /// Waits for more input. A read that fails is tried again, since the job would mistake an early end for the end
    /// of its input.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut pause = Duration::from_millis(1);
        loop {
            match self.source.read_at(buffer, self.offset) {
                Ok(0) => {}
                Ok(length) => {
                    self.offset += length as u64;
                    return Ok(length);
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    if let Some(mut stderr) = self.complaints.take() {
                        let _ = writeln!(stderr, "intertie: the job's standard input is held up: {error}");
                    }
                }
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(self.longest_pause);
        }
    }
}

impl Source {
    fn read_at(&mut self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        match self {
            // The file is opened anew each time, since only then does NFS show what has been added.
            Self::Shared(path) => File::open(path)?.read_at(buffer, offset),
            Self::Chirp(open) => {
                let opened = open.take().map_or_else(|| RemoteFile::open(name_of(Part::Stdin)), Ok);
                let mut file = opened?;
                let length = file.read_at(buffer, offset)?;
                *open = Some(file);
                Ok(length)
            }
        }
    }
}
