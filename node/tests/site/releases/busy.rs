//! A site of format 1 that was killed with one job running and two waiting.

use jiff::{SignedDuration, Timestamp};

use super::{fixture, start_at, unpacked};
use crate::harness::{Site, text, until};

/// A minute after the daemon was killed.
const RECORDED: &str = "2026-12-31T08:42:47Z";

fn west() -> Site {
    unpacked("west --cpus 1", &fixture("busy-site.tar.gz"))
}

/// The daemon's clock is set, so that the jobs have not outwaited their limit whenever the test is run.
fn start_after(site: &mut Site, days: i64) {
    let then = RECORDED.parse::<Timestamp>().unwrap() + SignedDuration::from_hours(24 * days);
    if !start_at(site, then) {
        site.start();
    }
}

/// Waits for the job of that name to end in that state, and returns its id.
#[track_caller]
fn ended(site: &Site, name: &str, state: &str) -> String {
    let id = text(&site.list("jobs").iter().find(|job| job["name"] == name).unwrap()["id"]);
    let job = site.json(&format!("job wait {id}"));
    assert_eq!(job["state"], state, "{job}");
    id
}

fn assert_the_running_job_is_whole(site: &Site) {
    let running = ended(site, "running", "done");
    assert_eq!(site.say(&format!("job logs {running}")).ok(), "before\nafter\n");
    site.say(&format!("job fetch {running}")).ok();
    assert_eq!(site.shell("cat kept.txt"), "kept\n");
}

#[test]
fn a_site_with_waiting_and_running_jobs_opens_and_finishes_them() {
    // After six days every start window has closed. After seven, the running job's files would be given up.
    for days in [0, 6] {
        let mut site = west();
        start_after(&mut site, days);
        assert_the_running_job_is_whole(&site);
        site.say(&format!("job fetch {}", ended(&site, "script", "done"))).ok();
        assert_eq!(site.shell("cat out.txt sorted.log"), "a\nb\na\nb\n");
        assert_eq!(site.say(&format!("job logs {}", ended(&site, "command", "done"))).ok(), "waited\n");
        until(|| site.list("contract list").iter().all(|one| one["state"] == "settled"));
        assert_eq!(site.list("contract list").len(), 3);
        site.say("store check").ok();
    }
}

#[test]
fn its_backup_restores_and_its_archive_verifies() {
    let mut site = west();
    assert_eq!(site.json("restore backup.jsonl")["records"], 8);
    start_after(&mut site, 0);
    assert_the_running_job_is_whole(&site);
    // A job that waited in a backup may have run since, so no restore runs it.
    ended(&site, "script", "lost");
    ended(&site, "command", "lost");
    assert_eq!(site.json("verify ledger.json")["ledger"]["archived"], 1);
    site.say(&format!("verify {}", site.shell("ls site/archive/*"))).ok();
}

#[test]
fn its_store_keeps_format_1_until_a_daemon_writes_to_it() {
    let mut site = west();
    let format = |site: &Site| {
        site.shell("rm -rf copy; cp -a site/store copy");
        sled::open(site.home().join("copy")).unwrap().get("format").unwrap().unwrap()[0]
    };
    let mark = site.shell("cat site/store.mark");
    site.say("doctor");
    site.say("store check").ok();
    site.say("backup new.jsonl").ok();
    assert_eq!((format(&site), site.shell("cat site/store.mark")), (1, mark));
    start_after(&mut site, 0);
    ended(&site, "command", "done");
    site.end(rustix::process::Signal::KILL);
    assert_eq!(format(&site), 2);
}
