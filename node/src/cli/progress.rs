//! The bars that a large transfer and an array show on a terminal.

use std::io::Read;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A smaller transfer is over before a bar could be read.
const SHOWN_FROM: u64 = 8 << 20;

/// The bar is on standard error, and is removed when it is dropped.
pub(super) fn of_bytes(what: &'static str, bytes: u64) -> ProgressBar {
    let bar = if bytes < SHOWN_FROM { ProgressBar::hidden() } else { ProgressBar::new(bytes) };
    let style = ProgressStyle::with_template(
        "{msg} {wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}",
    );
    bar.with_style(style.expect("it is a template")).with_message(what).with_finish(ProgressFinish::AndClear)
}

/// Counts what is read.
pub(super) fn shown<R: Read>(what: &'static str, bytes: u64, reader: R) -> impl Read + use<R> {
    of_bytes(what, bytes).wrap_read(reader)
}

/// The bar that counts the tasks of an array which are over.
pub(super) fn of_tasks(count: u32) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos} of {len} tasks: {msg}");
    ProgressBar::new(count.into())
        .with_style(style.expect("it is a template"))
        .with_finish(ProgressFinish::AndClear)
}
