//! Where the tasks' standard output and error go.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail};

use super::options::Options;

/// A line with more bytes than this is labelled as several lines.
const LONGEST_LINE: u64 = 64 << 10;

#[derive(Default)]
pub(super) struct Outputs {
    /// The files that an earlier task of the step has opened, and that must not be emptied again.
    opened: BTreeSet<String>,
    /// Each entry has a task's rank, what the task writes, and where that goes.
    to_label: Vec<(u32, Box<dyn Read + Send>, File)>,
    labellers: Vec<JoinHandle<io::Result<()>>>,
}

/// What the value of `--input`, `--output` or `--error` means for one task.
pub(super) enum Stream {
    /// The task shares the stream of `srun` with all other tasks.
    Shared,
    /// The task alone has the stream of `srun`.
    Alone,
    File(String),
}

impl Stream {
    /// `expand` turns a pattern into the name of the task's file.
    pub(super) fn of(value: Option<&str>, rank: u32, tasks: u32, expand: &dyn Fn(&str) -> String) -> Self {
        let value = value.unwrap_or("all");
        match value.parse::<u32>() {
            Ok(chosen) if chosen == rank => Self::Alone,
            Ok(chosen) if chosen < tasks => Self::File("/dev/null".into()),
            _ if value.eq_ignore_ascii_case("none") => Self::File("/dev/null".into()),
            _ if value.eq_ignore_ascii_case("all") => Self::Shared,
            _ => Self::File(expand(value)),
        }
    }
}

impl Outputs {
    /// Opens a task's standard output, which begins with `first`, and its standard error.
    pub(super) fn open(
        &mut self,
        options: &Options,
        rank: u32,
        [out, error]: [Stream; 2],
        first: Vec<u8>,
    ) -> Result<[File; 2]> {
        let mut out = self.open_one(options, out, io::stdout().as_fd())?;
        let error = self.open_one(options, error, io::stderr().as_fd())?;
        if options.has("label") {
            return Ok([self.labelled(rank, first, out)?, self.labelled(rank, Vec::new(), error)?]);
        }
        out.write_all(&first)?;
        Ok([out, error])
    }

    /// Starts to label lines. This waits until all tasks are started, since every thread makes a fork slower.
    pub(super) fn start(&mut self) -> io::Result<()> {
        for (rank, from, to) in self.to_label.drain(..) {
            self.labellers.push(thread::Builder::new().spawn(move || label(rank, from, to))?);
        }
        Ok(())
    }

    /// Waits until all labelled lines are written.
    pub(super) fn finish(self) {
        for labeller in self.labellers {
            let _ = labeller.join();
        }
    }

    fn open_one(&mut self, options: &Options, stream: Stream, own: BorrowedFd) -> Result<File> {
        let truncates = match options.value("open-mode").map(|mode| mode.chars().next()) {
            None | Some(Some('t' | 'T')) => true,
            Some(Some('a' | 'A')) => false,
            Some(_) => bail!("--open-mode is either append or truncate"),
        };
        Ok(match stream {
            Stream::Shared | Stream::Alone => own.try_clone_to_owned()?.into(),
            Stream::File(path) => {
                let cannot = || format!("cannot write {path}");
                if self.opened.insert(path.clone()) && truncates {
                    File::create(&path).with_context(cannot)?;
                }
                File::options().create(true).append(true).open(&path).with_context(cannot)?
            }
        })
    }

    fn labelled(&mut self, rank: u32, first: Vec<u8>, to: File) -> io::Result<File> {
        let (reader, writer) = io::pipe()?;
        self.to_label.push((rank, Box::new(io::Cursor::new(first).chain(reader)), to));
        Ok(OwnedFd::from(writer).into())
    }
}

fn label(rank: u32, from: impl Read, mut to: File) -> io::Result<()> {
    // A pipe would mix long lines that are written at the same time.
    static WRITING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let mut from = BufReader::new(from);
    loop {
        let mut line = format!("{rank}: ").into_bytes();
        if from.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        let _writing = WRITING.lock();
        to.write_all(&line)?;
    }
}
