//! Feeds a job its standard input. The daemon appends frames to a file in the job's folder as they come from the user.
//! A process of the wrapper's reads that file, and writes what the frames hold into the job's pipe.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use intertie_protocol::Part;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::folder::{Folder, name_of};
use super::{Starter, process};

const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// A file that grows. Reading it waits for more, and never ends.
struct Growing {
    source: Source,
    offset: u64,
    /// The job's standard error, until a failure has been told there.
    complaints: Option<PipeWriter>,
}

enum Source {
    Shared(PathBuf),
    /// HTCondor's machines share no folder with the daemon. Its starter reads the submit folder for a job, by the
    /// protocol Chirp. This holds the connection, and the number of the open file.
    Chirp(Option<(BufReader<TcpStream>, i64)>),
}

/// Starts the process, and gives the end of the pipe that the job reads.
pub(super) fn feed(folder: &Folder, starter: Starter, stderr: &PipeWriter) -> io::Result<PipeReader> {
    let ((reader, mut writer), complaints) = (io::pipe()?, stderr.try_clone()?);
    let source = if starter == Starter::Condor {
        Source::Chirp(None)
    } else {
        Source::Shared(folder.file(Part::Stdin))
    };
    let keep = [writer.as_raw_fd(), complaints.as_raw_fd()];
    process::fork(0, &keep, move || {
        let _ = set_parent_process_death_signal(Some(Signal::KILL));
        let mut frames =
            BufReader::with_capacity(64 << 10, Growing { source, offset: 0, complaints: Some(complaints) });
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
    /// A failure is tried again, since the job would take an early end for all of its input.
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
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

impl Source {
    fn read_at(&mut self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        match self {
            // It is opened anew each time, since only then does NFS show what has been added.
            Self::Shared(path) => File::open(path)?.read_at(buffer, offset),
            Self::Chirp(open) => {
                let (mut link, file) = open.take().map_or_else(open_by_chirp, Ok)?;
                let length = ask(&mut link, &format!("pread {file} {} {offset}", buffer.len()))? as usize;
                link.read_exact(buffer.get_mut(..length).ok_or(ErrorKind::InvalidData)?)?;
                *open = Some((link, file));
                Ok(length)
            }
        }
    }
}

fn open_by_chirp() -> io::Result<(BufReader<TcpStream>, i64)> {
    let config =
        fs::read_to_string(".chirp.config").map_err(|_| io::Error::other("HTCondor's Chirp is off"))?;
    let [host, port, cookie] = config.split_whitespace().collect::<Vec<_>>()[..] else {
        return Err(ErrorKind::InvalidData.into());
    };
    let mut link = BufReader::new(TcpStream::connect((host, port.parse().map_err(io::Error::other)?))?);
    ask(&mut link, &format!("cookie {cookie}"))?;
    let file = ask(&mut link, &format!("open {} r 0", name_of(Part::Stdin)))?;
    // A line about the file follows.
    link.read_line(&mut String::new())?;
    Ok((link, file))
}

/// Chirp answers each request with a number, which is negative for an error.
fn ask(link: &mut BufReader<TcpStream>, request: &str) -> io::Result<i64> {
    const DOES_NOT_EXIST: i64 = -3;
    let mut line = String::new();
    link.get_mut().write_all(format!("{request}\n").as_bytes())?;
    link.read_line(&mut line)?;
    match line.trim().parse().map_err(io::Error::other)? {
        DOES_NOT_EXIST => Err(ErrorKind::NotFound.into()),
        code @ ..0 => Err(io::Error::other(format!("HTCondor's Chirp answers {code}"))),
        number => Ok(number),
    }
}
