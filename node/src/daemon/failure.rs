//! How the process ends when its store fails or one of its threads panics.

use super::{finish_log, restart};
use crate::screen::tell;

/// From here on a panic or a failed store ends the process. To go on would leave other threads waiting, whereas a
/// restart loses nothing.
pub(crate) fn end_on_failure() {
    intertie_store::stop_with(stop);
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        finish_log();
        if let Some(damage) = intertie_store::damage_behind(panic) {
            tell(&format!("error: {damage}"));
            std::process::exit(1);
        }
        report(panic);
        std::process::exit(101);
    }));
}

fn stop(error: &anyhow::Error) -> ! {
    // sled must be opened anew after a full disk.
    if intertie_store::is_disk_full(error) {
        restart("the disk is full");
    }
    tracing::error!(
        "the store failed, so the daemon stops: {error:#}; check its disk, then run `intertie store check`"
    );
    finish_log();
    std::process::exit(1)
}
