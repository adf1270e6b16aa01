//! How much of a disk may be filled, and by whom. Guests stop first and the site's own jobs next, so that the store
//! always has room.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;

use intertie_protocol::Size;
use rustix::fs::{FallocateFlags, StatVfs};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub const MEBIBYTE: u64 = 1 << 20;

/// A file system at one moment. A file system that does not report its size counts as endless.
#[derive(Clone, Copy, Debug)]
pub struct Disk {
    pub size: u64,
    /// The free bytes. If a smaller share of the inodes is free, this is that share of the size instead.
    pub free: u64,
    /// The file system's size divided by the most files that it can hold.
    pub bytes_a_file: u64,
}

/// Whose files are to be written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Whose {
    /// The files of one of the site's own jobs that runs here.
    #[default]
    Home,
    /// Inputs that the site's users upload, and results that come back. Unlike a running job, these can wait for room.
    Arriving,
    Guest,
}

impl Disk {
    pub const ENDLESS: Self = Self { size: u64::MAX, free: u64::MAX, bytes_a_file: 0 };

    /// The disk that holds the path, or that will hold it once it is made.
    pub fn of(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_default();
        Self::read(path.ancestors().find_map(|place| rustix::fs::statvfs(place).ok()))
    }

    pub fn holding(file: impl AsFd) -> Self {
        Self::read(rustix::fs::fstatvfs(file).ok())
    }

    fn read(about: Option<StatVfs>) -> Self {
        let Some(about) = about.filter(|about| about.f_blocks > 0) else { return Self::ENDLESS };
        let [size, free] = [about.f_blocks, about.f_bavail].map(|count| count.saturating_mul(about.f_frsize));
        let by_files = (u128::from(size) * u128::from(about.f_favail)).checked_div(about.f_files.into());
        let free = by_files.map_or(free, |bytes| free.min(bytes.try_into().unwrap_or(free)));
        Self { size, free, bytes_a_file: size.checked_div(about.f_files).unwrap_or(0) }
    }

    /// Returns the free bytes below which the site takes nothing new.
    pub fn low_mark(self) -> u64 {
        (self.size / 50).clamp(8 * MEBIBYTE, 256 * MEBIBYTE)
    }

    pub fn is_low(self) -> bool {
        self.free < self.low_mark()
    }

    /// Returns the bytes that must stay free when files of this kind are written.
    pub fn floor(self, whose: Whose) -> u64 {
        match whose {
            Whose::Home => self.low_mark() * 3 / 2,
            Whose::Arriving => self.floor(Whose::Home).midpoint(self.floor(Whose::Guest)),
            Whose::Guest => (self.size / 4).clamp(self.low_mark() * 3, 2048 * MEBIBYTE),
        }
    }

    pub fn room(self, whose: Whose) -> u64 {
        self.free.saturating_sub(self.floor(whose))
    }

    /// Says whether a job that holds `held` unbooked bytes must give way. The more it holds, the earlier it must.
    pub fn is_short_for(self, whose: Whose, held: u64) -> bool {
        let (floor, held) = (u128::from(self.floor(whose)), u128::from(held));
        u128::from(self.free) < floor + floor * held / (held + 4 * floor)
    }

    /// Returns the disk's size divided by `of`, rounded down to whole mebibytes. The result is at least one mebibyte.
    pub fn part(self, of: u64) -> u64 {
        (self.size / of / MEBIBYTE).max(1) * MEBIBYTE
    }

    /// Fails unless this many further bytes fit.
    pub fn require(self, bytes: u64, whose: Whose) -> io::Result<()> {
        if bytes <= self.room(whose) {
            return Ok(());
        }
        let [needed, room] = [bytes, self.room(whose)].map(Size::roughly);
        Err(io::Error::new(
            ErrorKind::StorageFull,
            format!("{needed} are needed, and the disk has room for {room}"),
        ))
    }
}

/// Gives a file the blocks that it needs to reach `size`, unless they would go below the floor. Its length stays.
pub fn allot(file: &File, size: u64, whose: Whose) -> io::Result<()> {
    // Two threads that looked at the same moment would both count on the same room.
    static TURN: Mutex<()> = Mutex::new(());
    let missing = size.saturating_sub(file.metadata()?.blocks() * 512);
    if size <= Size::SMALL_FILE || missing == 0 {
        return Ok(());
    }
    let _turn = TURN.lock();
    Disk::holding(file).require(missing, whose)?;
    match rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, size) {
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guests_stop_before_home_jobs_and_the_largest_holder_before_the_others() {
        for size in [16 << 20, 200 << 20, 20 << 30, 1 << 50, u64::MAX] {
            let disk = |free| Disk { size, free, bytes_a_file: 0 };
            let [guests, home] = [Whose::Guest, Whose::Home].map(|whose| disk(0).floor(whose));
            assert!(guests > home && home > disk(0).low_mark());
            let tight = disk(guests + guests / 10);
            assert!(
                tight.is_short_for(Whose::Guest, guests) && !tight.is_short_for(Whose::Guest, guests / 4)
            );
            assert!(!tight.is_short_for(Whose::Home, u64::MAX));
        }
    }
}
