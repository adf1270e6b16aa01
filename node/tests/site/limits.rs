//! What one user or one partner may take up.

use std::fs;
use std::io::Read;
use std::os::unix::net::UnixStream;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::{Site, until};

fn limit(site: &Site, key: &str, value: &str) {
    let path = site.dir().join("site.toml");
    let text = fs::read_to_string(&path).unwrap();
    fs::write(path, text.replace("[limits]", &format!("[limits]\n{key} = {value}"))).unwrap();
    site.say("policy reload").ok();
}

#[test]
fn a_user_has_only_so_many_jobs_inputs_and_results() {
    let site = Site::serving("north --cpus 1");
    limit(&site, "user_jobs", "2");
    let jobs = [(); 2].map(|()| site.submit("-- sleep 600"));
    site.say("submit -- true").refused(&["has 2 jobs that are not over", "limits.user_jobs"]);
    for job in jobs {
        site.say(&format!("job cancel {job}")).ok();
        site.say(&format!("job wait {job}"));
    }

    limit(&site, "user_inputs", "\"1M\"");
    site.shell("head -c 600K /dev/urandom > one; head -c 600K /dev/urandom > two");
    site.say("run --input one --output back -- cat one one > back").ok();
    site.say("run --input two -- true").refused(&["user_inputs"]);

    site.say("run -- true").ok();
    limit(&site, "user_results", "\"1M\"");
    until(|| site.say("submit -- true").stderr.contains("user_results"));
}

#[test]
fn a_partner_keeps_only_so_many_bytes_here() {
    let (north, south) = Site::pair("cpus=8");
    limit(&south, "partner_files", "\"1M\"");
    north.shell("head -c 600K /dev/urandom > one; head -c 600K /dev/urandom > two");
    let first = north.submit("--cpus 2 --input one -- echo begun; sleep 600");
    north.await_output(&first);
    let second = north.submit("--cpus 2 --input two -- true");
    until(|| north.say(&format!("explain {second}")).ok().contains("at most 1M of files"));
    north.say(&format!("job cancel {first}")).ok();
    assert_eq!(north.json(&format!("job wait {second}"))["state"], "done");
}

#[test]
fn a_user_has_only_so_many_connections() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let site = Site::serving("north --cpus 1");
    let connect = || UnixStream::connect(site.dir().join("api.sock")).unwrap();
    let held: Vec<_> = (0..2048).map(|_| connect()).collect();
    let mut answer = String::new();
    connect().read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 429") && answer.contains("2048 connections"), "{answer}");
    drop(held);
    until(|| site.say("status").status == 0);
}

/// Counts the heaps that glibc has made for single threads. Each is a mapping that begins at a multiple of 64M, and is
/// followed by a reserve without access that ends at the next multiple.
#[cfg(target_env = "gnu")]
fn heaps_of_threads(pid: u32) -> usize {
    const HEAP: u64 = 64 << 20;
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let mappings = maps.lines().map(|line| {
        let fields: Vec<_> = line.splitn(4, ['-', ' ']).collect();
        let [start, end] = [0, 1].map(|index| u64::from_str_radix(fields[index], 16).unwrap());
        (start, end, line.contains(" ---p "))
    });
    let is_heap = |pair: &&[(u64, u64, bool)]| {
        let ((start, ..), (_, end, is_reserve)) = (pair[0], pair[1]);
        is_reserve && start % HEAP == 0 && end == start + HEAP
    };
    mappings.collect::<Vec<_>>().windows(2).filter(is_heap).count()
}

#[test]
#[cfg(target_env = "gnu")]
fn a_daemons_threads_share_one_heap_so_that_freed_memory_is_used_again() {
    let site = Site::serving("north --cpus 1");
    site.say("run -- true").ok();
    assert_eq!(heaps_of_threads(site.pid()), 0);
    assert!(
        heaps_of_threads(std::process::id()) > 0,
        "such heaps are not seen even in the tests' own process"
    );
}
