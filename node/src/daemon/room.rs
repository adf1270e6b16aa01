//! Watching the disk: its figures for the state machine, and the reserve that keeps the store going when it fills.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use intertie_core::{DiskRoom, Event};
use intertie_host::disk::{Disk, MEBIBYTE, Whose};
use rustix::fs::FallocateFlags;

use super::Daemon;
use crate::config::Loaded;
use crate::folder::Folder;

const LOOK_EVERY: Duration = Duration::from_millis(200);

/// Whether the site's own disk is nearly full, and what jobs may still fill.
pub(super) fn look(folder: &Folder, loaded: &Loaded) -> (bool, DiskRoom) {
    let (own, work) = (Disk::of(folder.path()), loaded.batch.work_disk(folder.path()));
    let room = DiskRoom {
        inputs: own.room(Whose::Guest),
        guests: work.room(Whose::Guest),
        home: work.room(Whose::Home),
    };
    (own.is_low(), room)
}

/// Whether the state machine needs to hear of the difference.
fn differs(old: DiskRoom, new: DiskRoom) -> bool {
    let pairs = [(old.inputs, new.inputs), (old.guests, new.guests), (old.home, new.home)];
    pairs.into_iter().any(|(old, new)| old.abs_diff(new) > old.min(new) / 128)
}

/// Holds some of the disk in a file without a name, and lets go of it when the rest is gone. A daemon that starts anew
/// after a failed write lets go of it too.
fn keep_reserve(folder: &Folder, reserve: &mut Option<File>) {
    let disk = Disk::of(folder.path());
    let bytes = (disk.low_mark() / 2).min(16 * MEBIBYTE);
    if disk.free < disk.low_mark() / 4 {
        *reserve = None;
    } else if reserve.is_none() && disk.free > disk.low_mark() + 2 * bytes {
        // A file system that cannot allocate beforehand has no reserve, and is not asked again.
        *reserve = tempfile::tempfile_in(folder.path()).ok();
        reserve.iter().for_each(|file| _ = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes));
    }
}

/// `told` is what the state machine knows already.
pub(super) async fn watch(daemon: Arc<Daemon>, mut told: (bool, DiskRoom)) {
    let mut reserve = None;
    loop {
        let own = daemon.clone();
        // A spool on another machine may be slow to answer.
        let seen = tokio::task::spawn_blocking(move || {
            keep_reserve(&own.folder, &mut reserve);
            (look(&own.folder, &own.loaded()), reserve)
        });
        let Ok(((is_low, room), kept)) = seen.await else { return };
        reserve = kept;
        if std::mem::replace(&mut told.0, is_low) != is_low {
            tracing::warn!("{}", if is_low { "the disk is nearly full" } else { "the disk has room again" });
            daemon.engine.event(Event::DiskLow(is_low)).await;
        }
        if differs(told.1, room) {
            told.1 = room;
            daemon.engine.event(Event::DiskRoom(room)).await;
        }
        let is_ample = room.inputs.min(room.guests) > 8 << 30;
        tokio::time::sleep(if is_ample { LOOK_EVERY * 5 } else { LOOK_EVERY }).await;
    }
}
