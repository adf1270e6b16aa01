//! Real processes, sockets and stores. One binary, since each takes long to link.

#![allow(clippy::unwrap_used, reason = "the helpers of tests may fail as tests do")]

mod backend;
mod crashes;
mod discovery;
mod files;
mod forwarding;
mod harness;
mod manual;
mod mistakes;
mod negotiation;
mod policy;
mod quotas;
mod relay;
mod settlement;
mod sharing;
mod tokens;
mod wire;

/// Written past the test runner, which hides what a passing test prints.
fn skipped(why: std::fmt::Arguments) {
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or("a test"));
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).ok();
}
