//! The files with which an evicted job goes on.
//!
//! An evicted job's archive of results has all that is new or changed in its folder. If that is whole, its last entry is the
//! *mark*, a file that lists the inputs which the job has deleted, each ended by a NUL byte. The next attempt's archive of
//! inputs has the job's first inputs, then the mark, and then those files. A wrapper counts all that follows the mark as the
//! job's own work, so it comes home with the results.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use intertie_host::paths::beneath;

use crate::selection::FROM_HOME;
use crate::tarball::{self, Item, Kind};

pub(crate) const MARK: &str = ".intertie-resume";
/// The most bytes of the mark.
pub(crate) const LONGEST_MARK: u64 = 16 << 20;

pub(crate) fn is_mark(item: &Item) -> bool {
    item.path == Path::new(MARK)
}

/// Gives `take` the entries of the next attempt's inputs. `inputs` are those of the attempt that has left `results`.
pub fn resume(
    inputs: Option<File>,
    mut results: File,
    mut take: impl FnMut(Item, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let mut mark = None;
    tarball::read(&results, |item, content| {
        if let (true, Kind::File(size)) = (is_mark(&item), &item.kind) {
            ensure!(*size <= LONGEST_MARK, "it has deleted too many of its inputs");
            let mut deleted = Vec::new();
            content.read_to_end(&mut deleted)?;
            mark = Some((item, deleted));
        }
        Ok(())
    })?;
    let (mark, deleted) = mark.context("some were unreadable, or they exceed the host's output limit")?;
    // The new results have all that is still wanted of an earlier attempt's.
    let mut is_earlier_work = false;
    if let Some(inputs) = inputs {
        tarball::read(inputs, |item, content| {
            is_earlier_work |= is_mark(&item);
            if is_earlier_work { Ok(()) } else { take(item, content) }
        })?;
    }
    take(mark, &mut deleted.as_slice())?;
    results.rewind()?;
    tarball::read(&results, |item, content| {
        // The host has chosen the names, and must not replace the job's script.
        let is_plain = |path: &Path| {
            !path.as_os_str().as_encoded_bytes().starts_with(b".intertie-") || path.starts_with(FROM_HOME)
        };
        match beneath(&item.path).filter(|path| is_plain(path) && !path.as_os_str().is_empty()) {
            Some(path) if item.kind != Kind::Other => take(Item { path, ..item }, content),
            _ => Ok(()),
        }
    })
}
