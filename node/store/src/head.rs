//! How a store shows that it is whole. sled opens a damaged file as a shorter store, so the store carries a count of
//! its commits and a sum over its content, and a file outside it repeats the count.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Head {
    /// A random number that changes with each restore.
    pub(super) epoch: u64,
    pub(super) commits: u64,
    /// The sum of [`weigh`] over all keys except those that hold the head and the format.
    pub(super) sum: u64,
}

pub(super) fn weigh(key: &[u8], value: &[u8]) -> u64 {
    let mut sum = crc32fast::Hasher::new();
    sum.update(key);
    sum.update(value);
    1 << 32 | u64::from(sum.finalize())
}

/// The file beside the store that repeats its epoch and its count of commits. It is written after each sync and is
/// not synced itself, so it may lag behind the store but is never ahead.
pub(super) struct Mark(File);

fn path_of(store: &Path) -> PathBuf {
    store.with_extension("mark")
}

impl Mark {
    pub(super) fn open(store: &Path) -> Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path_of(store));
        Ok(Self(file.with_context(|| format!("cannot write {}", path_of(store).display()))?))
    }

    /// Overwrites the mark. The text always has the same length, so the write needs no room on a full disk.
    pub(super) fn write(&self, head: Head) -> std::io::Result<()> {
        self.0.write_all_at(format!("{:020} {:020}\n", head.epoch, head.commits).as_bytes(), 0)
    }

    pub(super) fn replace(&self, head: Head) -> std::io::Result<()> {
        self.0.set_len(0).and_then(|()| self.write(head)).and_then(|()| self.0.sync_all())
    }

    pub(super) fn check(store: &Path, head: Head) -> Result<()> {
        let text = std::fs::read_to_string(path_of(store)).unwrap_or_default();
        let mut numbers = text.split_whitespace().map(|number| number.parse::<u64>().ok());
        let (epoch, commits) =
            (numbers.next().flatten().zip(numbers.next().flatten())).with_context(|| {
                format!("{}, which counts its commits, cannot be read", path_of(store).display())
            })?;
        ensure!(epoch == head.epoch, "it is not the one that this site last used");
        ensure!(
            commits <= head.commits,
            "it has {} commits of {commits}, so it was cut short or replaced by an older copy",
            head.commits
        );
        Ok(())
    }
}
