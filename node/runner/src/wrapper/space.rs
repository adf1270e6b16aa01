//! How much a job's files may take, and the watch on them. It needs no quotas of the file system.
//!
//! A thread adds up the job's files now and then, and looks at the disk's free space often. A small disk could fill
//! between two looks, so there a sandbox has its folders in memory, with a fixed size.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use intertie_host::disk::{Disk, MEBIBYTE, Whose};
use intertie_protocol::Size;
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use super::{Starter, cgroup, tree};
use crate::order::{Allowance, Order};

/// A disk up to this size is small.
const SMALL_DISK: u64 = 1024 * MEBIBYTE;
/// This many bytes may be kept in memory for a job, or a quarter of the job's memory if that is more.
const IN_MEMORY: u64 = 128 * MEBIBYTE;
/// The bytes that are allowed on top for folders, and for the rounding of files to blocks.
const SLACK: u64 = 64 << 10;
/// The most bytes a second that jobs can write. It decides how often the disk must be looked at.
const FASTEST: u64 = 4 << 30;
/// The disk is never looked at more often than this.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
/// A job that is not itself filling the disk is ended only if the shortage lasts so long.
pub(super) const SHORTAGE_PATIENCE: Duration = Duration::from_secs(10);
/// Files that lie deeper than this in a job's folders are not counted.
const DEEPEST: usize = 256;

/// What a job's allowance comes to on the disk where the job runs.
#[derive(Clone, Copy)]
pub(super) struct Space {
    allowance: Allowance,
    /// The bytes that the job may add to its inputs.
    limit: u64,
    /// The size of the file system in memory that holds its folders, if one does.
    pub(super) in_memory: Option<u64>,
    /// The kernel refuses to let one file grow beyond this.
    pub(super) largest_file: u64,
}

/// Why a job must end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Excess {
    OverLimit,
    /// The job holds more than its share of a disk that is running out.
    Shortage,
}

impl Space {
    /// Fails if the disk has no room for the inputs, which have `archive` bytes, and for what the job has booked.
    pub(super) fn plan(
        order: &Order,
        starter: Starter,
        folder: &Path,
        archive: u64,
    ) -> std::io::Result<Self> {
        let (disk, allowance) = (Disk::of(folder), order.disk);
        let limit = allowance.booked.unwrap_or(disk.part(4).min(allowance.most.unwrap_or(u64::MAX)));
        // A batch system counts files in memory against the job's memory.
        let least = if starter == Starter::Daemon { IN_MEMORY } else { 0 };
        let spare = cgroup::memory_limit(order.amount).map_or(least, |memory| least.max(memory / 4));
        let fits = order.sandbox && disk.size <= SMALL_DISK && limit.saturating_add(archive) <= spare;
        // Small files take up to three times as much unpacked as in the archive.
        let in_memory = fits.then(|| limit + 3 * archive + 4 * SLACK);
        let needed = archive.saturating_add(allowance.booked.unwrap_or(0));
        if !fits && needed > Size::SMALL_FILE {
            disk.require(needed, allowance.whose)?;
        }
        // The kernel's limit also binds shared memory, of which a job may have as much as it has memory.
        let largest = limit.max(disk.part(4)).max(cgroup::memory_limit(order.amount).unwrap_or(0));
        let largest_file = if fits { u64::MAX } else { largest.saturating_add(archive + 4 * SLACK) };
        Ok(Self { allowance, limit, in_memory, largest_file })
    }

    pub(super) fn is_exceeded(&self, bytes: u64, inputs: u64) -> bool {
        bytes.saturating_sub(inputs + inputs / 64 + SLACK) > self.limit
    }

    pub(super) fn words(&self, excess: Excess) -> String {
        match excess {
            Excess::OverLimit => {
                format!("it exceeded its disk limit of {}; ask for more with --disk", Size(self.limit))
            }
            Excess::Shortage if self.allowance.booked.is_some() => {
                "the site's disk was running out, and its own jobs come first".into()
            }
            Excess::Shortage => {
                "the site's disk was running out, and the job held much of it; --disk books room beforehand"
                    .into()
            }
        }
    }
}

/// What a job's files take.
#[derive(Clone, Copy, Default)]
struct Usage {
    bytes: u64,
    files: u64,
    /// Whether some files are out of sight, in a folder that is closed or too deep.
    is_partial: bool,
}

impl Usage {
    /// Counts the files that have a name, which are all that a job has once its processes are gone.
    fn named(scratch: &Path) -> Self {
        let mut usage = Self::default();
        usage.add_folder(open_folder(CWD, scratch), 0);
        usage
    }

    fn of(scratch: &Path, supervisor: Pid) -> Self {
        let mut usage = Self::named(scratch);
        usage.bytes += tree::nameless_bytes(supervisor, scratch);
        usage
    }

    /// Adds up the files beneath a folder. It follows no link, so the job cannot lead it out of its folders.
    fn add_folder(&mut self, folder: rustix::io::Result<OwnedFd>, depth: usize) {
        let opened = folder.and_then(|folder| Ok((Dir::read_from(&folder)?, folder)));
        let (entries, folder) = match opened {
            Ok(opened) if depth < DEEPEST => opened,
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return,
            _ => return self.is_partial = true,
        };
        for entry in entries.map_while(Result::ok) {
            let name = entry.file_name();
            match rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                _ if matches!(name.to_bytes(), b"." | b"..") => {}
                Ok(about) if FileType::from_raw_mode(about.st_mode).is_dir() => {
                    self.count(about.st_blocks as u64 * 512);
                    self.add_folder(open_folder(&folder, name), depth + 1);
                }
                // A file with several names is counted in equal shares, one for each name.
                Ok(about) => self.count((about.st_blocks as u64 * 512).div_ceil(about.st_nlink.max(1) as _)),
                Err(error) => self.is_partial |= error == Errno::ACCESS,
            }
        }
    }

    fn count(&mut self, bytes: u64) {
        (self.bytes, self.files) = (self.bytes.saturating_add(bytes), self.files + 1);
    }
}

fn open_folder(parent: impl std::os::fd::AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// The watch on a job whose folders are on the disk. Its thread ends when it is dropped.
pub(super) struct Gauge {
    watched: Watched,
    found: Receiver<Excess>,
    _alive: Sender<()>,
}

#[derive(Clone)]
struct Watched {
    space: Space,
    scratch: PathBuf,
    supervisor: Pid,
    /// What the inputs take, once they are unpacked.
    inputs: Arc<OnceLock<u64>>,
}

impl Gauge {
    /// Starts the thread. `wake` is called when the job must end. No process may be forked after this.
    pub(super) fn start(
        space: Space,
        scratch: PathBuf,
        supervisor: Pid,
        wake: impl FnOnce() + Send + 'static,
    ) -> std::io::Result<Self> {
        let watched = Watched { space, scratch, supervisor, inputs: Arc::default() };
        let ((tell, found), (alive, is_alive), own) = (mpsc::channel(), mpsc::channel(), watched.clone());
        std::thread::Builder::new().spawn(move || {
            if own.until_excess(&is_alive).is_some_and(|excess| tell.send(excess).is_ok()) {
                wake();
            }
        })?;
        Ok(Self { watched, found, _alive: alive })
    }

    pub(super) fn note_inputs(&self, bytes: u64) {
        self.watched.inputs.set(bytes).ok();
    }

    pub(super) fn excess(&self) -> Option<Excess> {
        self.found.try_recv().ok()
    }

    /// Measures the job's files now. This is for a job that has ended, perhaps between two of the thread's looks.
    pub(super) fn is_over_limit(&self) -> bool {
        self.watched.is_over_limit(Usage::named(&self.watched.scratch))
    }
}

impl Watched {
    fn is_over_limit(&self, usage: Usage) -> bool {
        self.inputs.get().is_some_and(|inputs| self.space.is_exceeded(usage.bytes, *inputs))
    }

    /// What the job holds beyond its inputs and its booking. Many small files weigh as their share of the disk's files.
    fn unbooked(&self, usage: Usage, disk: Disk) -> u64 {
        // A guest's booking gives way before the site's own jobs must.
        let Allowance { booked, whose, .. } = self.space.allowance;
        let booked = booked.filter(|_| whose != Whose::Guest || disk.room(Whose::Arriving) > 0);
        let granted = self.inputs.get().unwrap_or(&0).saturating_add(booked.unwrap_or(0));
        let weight = usage.bytes.max(usage.files.saturating_mul(disk.bytes_a_file));
        if usage.is_partial { disk.size } else { weight.saturating_sub(granted) }
    }

    fn until_excess(&self, is_alive: &Receiver<()>) -> Option<Excess> {
        let (whose, begun) = (self.space.allowance.whose, Instant::now());
        let (mut usage, mut count_at, mut free_at_count) = (Usage::default(), begun, u64::MAX);
        // What the job held when the disk last had room, and when that was.
        let (mut held_before, mut had_room) = (0, begun);
        // There is nothing to see at first, and a look would compete with the job's start.
        let mut pause = SHORTEST_PAUSE;
        while is_alive.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            let disk = Disk::of(&self.scratch);
            let (floor, now) = (disk.floor(whose), Instant::now());
            let is_filling = disk.room(whose) < floor && free_at_count.saturating_sub(disk.free) > floor / 16;
            if is_filling || now >= count_at {
                (usage, free_at_count) = (Usage::of(&self.scratch, self.supervisor), disk.free);
                let usual = (begun.elapsed() / 20).clamp(Duration::from_millis(250), Duration::from_secs(10));
                count_at = Instant::now() + usual.max(now.elapsed() * 50);
            }
            let held = self.unbooked(usage, disk);
            if self.is_over_limit(usage) {
                return Some(Excess::OverLimit);
            } else if held < floor / 64 || !disk.is_short_for(whose, held) {
                (held_before, had_room) = (held, now);
            } else if usage.is_partial
                || held.saturating_sub(held_before) > floor / 16
                || now - had_room > SHORTAGE_PATIENCE
            {
                return Some(Excess::Shortage);
            }
            let until_floor = Duration::from_secs_f64(disk.room(whose) as f64 / FASTEST as f64);
            pause = until_floor.min(count_at.saturating_duration_since(now)).max(SHORTEST_PAUSE);
        }
        None
    }
}
