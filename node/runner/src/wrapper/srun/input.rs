//! The tasks' standard input. Unless a step says otherwise, every task gets all that `srun` can read.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, PipeWriter, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::process::Stdio;
use std::thread;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio, read, retry_on_intr};

use super::output::Stream;

/// The fastest reader waits when it is this many bytes ahead of the slowest. Often only one rank reads at all.
const MOST_AHEAD: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Inputs {
    readers: Vec<Reader>,
}

struct Reader {
    pipe: PipeWriter,
    /// How much of the backlog this task has been given.
    given: usize,
}

impl Inputs {
    pub(super) fn open(&mut self, stream: Stream, tasks: u32) -> Result<Stdio> {
        match stream {
            Stream::File(path) => {
                Ok(File::open(&path).with_context(|| format!("cannot read {path}"))?.into())
            }
            Stream::Shared if tasks > 1 => Ok(self.copy()?),
            Stream::Shared | Stream::Alone => Ok(Stdio::inherit()),
        }
    }

    /// Starts to copy the input to the tasks that need it. The copying ends with the process.
    pub(super) fn start(self) -> io::Result<()> {
        if !self.readers.is_empty() {
            thread::Builder::new().spawn(move || broadcast(self.readers))?;
        }
        Ok(())
    }

    fn copy(&mut self) -> io::Result<Stdio> {
        let mut own = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let kind = own.metadata()?.file_type();
        if kind.is_char_device() {
            return Ok(Stdio::inherit());
        }
        // A file that is opened anew has its own position, so no task has to wait for another.
        if kind.is_file()
            && let Ok(mut again) = File::open("/proc/self/fd/0")
        {
            again.seek(SeekFrom::Start(own.stream_position()?))?;
            return Ok(again.into());
        }
        let (theirs, pipe) = io::pipe()?;
        ioctl_fionbio(&pipe, true)?;
        self.readers.push(Reader { pipe, given: 0 });
        Ok(theirs.into())
    }
}

fn broadcast(mut readers: Vec<Reader>) -> io::Result<()> {
    let (stdin, mut backlog, mut has_ended) = (io::stdin(), VecDeque::new(), false);
    let mut buffer = vec![0; 64 << 10];
    loop {
        readers.retain_mut(|reader| reader.give(&backlog) && !(has_ended && reader.given == backlog.len()));
        let Some(given_to_all) = readers.iter().map(|reader| reader.given).min() else { return Ok(()) };
        backlog.drain(..given_to_all);
        for reader in &mut readers {
            reader.given -= given_to_all;
        }
        let is_behind = |reader: &&Reader| reader.given < backlog.len();
        let mut waits: Vec<_> = readers
            .iter()
            .filter(is_behind)
            .map(|reader| PollFd::new(&reader.pipe, PollFlags::OUT))
            .collect();
        let wants_more = !has_ended && waits.len() < readers.len() && backlog.len() < MOST_AHEAD;
        if wants_more {
            waits.push(PollFd::new(&stdin, PollFlags::IN));
        }
        retry_on_intr(|| poll(&mut waits, None))?;
        if wants_more && waits.last().is_some_and(|wait| !wait.revents().is_empty()) {
            match read(&stdin, &mut buffer[..]) {
                Ok(length @ 1..) => backlog.extend(&buffer[..length]),
                Err(Errno::INTR | Errno::AGAIN) => {}
                Ok(0) | Err(_) => has_ended = true,
            }
        }
    }
}

impl Reader {
    /// Writes what the pipe has room for. Returns whether the task still has it open.
    fn give(&mut self, backlog: &VecDeque<u8>) -> bool {
        let (front, back) = backlog.as_slices();
        let next =
            if self.given < front.len() { &front[self.given..] } else { &back[self.given - front.len()..] };
        match self.pipe.write(next) {
            Ok(length) => self.given += length,
            Err(error) => return matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
        true
    }
}
