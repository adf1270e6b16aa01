//! Real processes, sockets and stores. One binary, since each takes long to link.

#![allow(clippy::unwrap_used, reason = "the helpers of tests may fail as tests do")]

mod arrays;
mod backend;
mod clocks;
mod cluster;
mod condor;
mod crashes;
mod damage;
mod dashboard;
mod directives;
mod discovery;
mod disks;
mod doctor;
mod files;
mod forwarding;
mod ganglia;
mod governance;
mod harness;
mod home_bound;
mod images;
mod inputs;
mod jsdl;
mod keys;
mod lending;
mod limits;
mod links;
mod manual;
mod mistakes;
mod modules;
mod monitoring;
mod namespaces;
mod negotiation;
mod opportunistic;
mod outbound;
mod people;
mod policy;
mod portable;
mod profiles;
mod quotas;
mod real_clusters;
mod recovery;
mod relay;
mod releases;
mod remote;
mod report;
mod reservations;
mod room;
mod scripts;
mod settlement;
mod sharing;
mod slurm;
mod slurm_ids;
mod slurm_queue;
mod software;
mod split;
mod steps;
mod submitting;
mod tes;
mod tokens;
mod upkeep;
mod watching;
mod wire;
mod workflows;

/// Written past the test runner, which hides what a passing test prints.
fn skipped(why: std::fmt::Arguments) {
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or("a test"));
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).ok();
}

/// Whether a program is on the `PATH`. If not, the test is said to be skipped.
fn has(program: &str) -> bool {
    let is_there =
        std::env::split_paths(&std::env::var_os("PATH").unwrap()).any(|folder| folder.join(program).exists());
    is_there || (skipped(format_args!("it needs {program}")), false).1
}

/// A folder of other projects' files, which are not part of this one.
fn public_data(name: &str) -> Option<std::path::PathBuf> {
    let folder = std::env::var_os("INTERTIE_TEST_DATA").map(|data| std::path::Path::new(&data).join(name));
    folder.filter(|folder| folder.is_dir()).or_else(|| {
        skipped(format_args!("INTERTIE_TEST_DATA names no folder with {name}/"));
        None
    })
}
