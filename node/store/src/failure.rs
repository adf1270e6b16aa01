//! Explains why a store has failed, and hands a failure that cannot be returned to the program.

use std::io;
use std::panic::PanicHookInfo;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow};

const REMEDY: &str =
    "nothing is served from it; `intertie restore --help` shows the ways to bring the site back";

/// Whether a store is being opened. sled panics on some damaged files, and may do so on any of its threads.
static IS_OPENING: AtomicBool = AtomicBool::new(false);

static STOP: OnceLock<fn(&anyhow::Error) -> !> = OnceLock::new();

fn kind_of(error: &anyhow::Error) -> Option<io::ErrorKind> {
    match error.downcast_ref() {
        Some(sled::Error::Io(error)) => Some(error.kind()),
        _ => error.downcast_ref().map(io::Error::kind),
    }
}

pub fn is_disk_full(error: &anyhow::Error) -> bool {
    matches!(kind_of(error), Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}

pub(super) fn diagnose(error: anyhow::Error, store: &std::path::Path) -> anyhow::Error {
    match kind_of(&error) {
        kind if is_disk_full(&error) || kind == Some(io::ErrorKind::PermissionDenied) => {
            error.context(format!("cannot open the store {}", store.display()))
        }
        _ if matches!(error.downcast_ref(), Some(sled::Error::Corruption { .. })) => {
            anyhow!("the store {} is damaged: a part of it fails its checksum; {REMEDY}", store.display())
        }
        _ => anyhow!("the store {} is damaged: {error:#}; {REMEDY}", store.display()),
    }
}

pub(super) fn opening<T>(open: impl FnOnce() -> T) -> T {
    IS_OPENING.store(true, Ordering::SeqCst);
    let opened = open();
    IS_OPENING.store(false, Ordering::SeqCst);
    opened
}

/// Returns what to tell the admin if this panic means that the store is damaged.
pub fn damage_behind(panic: &PanicHookInfo) -> Option<String> {
    let is_in_sled = panic.location().is_some_and(|at| at.file().contains("/sled-"));
    (IS_OPENING.load(Ordering::SeqCst) || is_in_sled)
        .then(|| format!("the store is damaged: it cannot be read; {REMEDY}"))
}

/// Says how the process ends when [`or_stop`] meets an error. Only the first call has an effect.
pub fn stop_with(stop: fn(&anyhow::Error) -> !) {
    STOP.get_or_init(|| stop);
}

/// Ends the process on an error, because a site that cannot read or write its store can keep no promise.
///
/// # Panics
///
/// It panics on an error if the program has not called [`stop_with`].
pub fn or_stop<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| match STOP.get() {
        Some(stop) => stop(&error),
        None => panic!("the store failed: {error:#}"),
    })
}
