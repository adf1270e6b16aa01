//! The log on standard error. A thread of its own writes it, so that a reader who stalls costs lines and no jobs.

use std::sync::Mutex;

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::{LogConfig, LogFormat};

const MOST_WAITING_LINES: usize = 8192;

static WRITER: Mutex<Option<WorkerGuard>> = Mutex::new(None);

pub(crate) fn start(config: &LogConfig) {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(MOST_WAITING_LINES).thread_name("log");
    let (writer, guard) = builder.finish(std::io::stderr());
    *WRITER.lock().expect("a panic ends the process") = Some(guard);
    let lines =
        tracing_subscriber::fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
    let lines = match config.format.0 {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let levels = Targets::new().with_target("intertie", config.level.0.0).with_default(Level::ERROR);
    tracing_subscriber::registry().with(lines).with(levels).init();
}

/// Waits up to a second for the last lines. Call it before the process ends.
pub(crate) fn finish() {
    drop(WRITER.lock().map(|mut guard| drop(guard.take())));
}
