//! What the process does when its store fails.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow};

const REMEDY: &str =
    "nothing is served from it; `intertie restore --help` shows the ways to bring the site back";

/// sled panics on some damaged files, and on any of its threads.
static IS_OPENING: AtomicBool = AtomicBool::new(false);

fn kind_of(error: &anyhow::Error) -> Option<io::ErrorKind> {
    match error.downcast_ref() {
        Some(sled::Error::Io(error)) => Some(error.kind()),
        _ => error.downcast_ref().map(io::Error::kind),
    }
}

pub(crate) fn is_disk_full(error: &anyhow::Error) -> bool {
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

/// From here on a panic ends the process: it would leave other threads waiting, whereas a restart loses nothing.
pub(crate) fn end_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        crate::daemon::finish_log();
        if IS_OPENING.load(Ordering::SeqCst)
            || panic.location().is_some_and(|at| at.file().contains("/sled-"))
        {
            crate::cli::screen::tell(&format!("error: the store is damaged: it cannot be read; {REMEDY}"));
            std::process::exit(1);
        }
        report(panic);
        std::process::exit(101);
    }));
}

pub(super) fn opening<T>(open: impl FnOnce() -> T) -> T {
    IS_OPENING.store(true, Ordering::SeqCst);
    (open(), IS_OPENING.store(false, Ordering::SeqCst)).0
}

/// A site that cannot read or write its store can keep no promise. After a full disk sled must be opened anew.
pub(crate) fn or_stop<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        if is_disk_full(&error) {
            crate::daemon::restart("the disk is full");
        }
        tracing::error!("the store failed, so the daemon stops: {error:#}; check its disk, then run `intertie store check`");
        crate::daemon::finish_log();
        std::process::exit(1)
    })
}
