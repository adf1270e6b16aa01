//! `advise`, on logs small enough to work out by hand.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{json, succeed, testnet};

fn job(submit: u32, cpus: u32, run: u32) -> String {
    format!("1 {submit} -1 {run} {cpus} -1 -1 {cpus} {run} -1 1 1 1 -1 -1 -1 -1 -1\n")
}

/// The admin has a short job at the start and at the end, and between them one that needs all 8 CPUs. 100 minutes before that one,
/// a partner of 2 CPUs has five jobs, which each take both for two hours. So any guest makes the admin's large job wait for 20
/// minutes, unless it is evicted. The partner's last jobs come after the admin's log has ended.
fn logs() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let own = [job(0, 1, 10), job(6100, 8, 7200), job(80_000, 1, 10)].concat();
    fs::write(dir.path().join("own.swf"), format!("; MaxProcs: 8\n{own}")).unwrap();
    let partner = [job(100, 2, 7200).repeat(5), job(90_000, 2, 7200).repeat(5)].concat();
    fs::write(dir.path().join("partner.swf"), partner).unwrap();
    dir
}

fn advise(dir: &TempDir, flags: &str) -> Command {
    let mut command = testnet();
    command.current_dir(dir).arg("advise").args(flags.split_whitespace());
    command
}

fn figure(of: &Value, field: &str) -> u64 {
    of[field].as_f64().unwrap().round() as u64
}

#[test]
fn the_setting_that_lends_most_within_the_tolerated_cost_is_recommended() {
    let dir = logs();
    let careful = json(&mut advise(&dir, "own.swf --partner busy=2:partner.swf"));
    assert_eq!(careful["recommended"]["name"], "only idle nodes");
    assert_eq!(figure(&careful["recommended"], "cost_s"), 10);
    let tried = careful["tried"].as_array().unwrap();
    let default = tried.iter().find(|one| one["name"] == "the default").unwrap();
    assert_eq!((figure(default, "cost_s"), &default["tolerable"]), (400, &false.into()));

    let strict = json(&mut advise(&dir, "own.swf --partner busy=2:partner.swf --tolerate 5s"));
    assert_eq!(strict["recommended"]["name"], "no guests");

    let generous = json(&mut advise(&dir, "own.swf --partner busy=2:partner.swf --tolerate 30m"));
    let best = &generous["recommended"];
    assert_eq!([figure(best, "cost_s"), figure(best, "cpu_hours_lent")], [400, 16]);
    assert_eq!(figure(&generous["if_no_job_moves"], "mean_wait_s"), 400);
}

#[test]
fn the_advice_names_its_cost_and_its_limits() {
    let said = succeed(&mut advise(&logs(), "own.swf --partner busy=2:partner.swf --tolerate 30m"));
    for words in
        ["\n    keep = \"0%\"\n", "It lends 16 useful CPU-hours", "6.7 min more than alone", "too short"]
    {
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn a_replay_without_guests_recommends_nothing_and_a_gap_in_the_log_is_named() {
    let dir = logs();
    fs::write(dir.path().join("gap.swf"), job(0, 1, 10) + &job(700_000, 1, 10)).unwrap();
    let flags = "gap.swf --cpus 8 --partner quiet=64:partner.swf";
    assert_eq!(json(&mut advise(&dir, flags))["recommended"], Value::Null);
    let said = succeed(&mut advise(&dir, flags));
    assert!(
        said.contains("cannot tell") && said.contains("over a week") && !said.contains("guests ="),
        "{said}"
    );
}

#[test]
fn a_site_that_gains_only_if_its_jobs_move_is_told_what_to_begin_with() {
    // The admin's second job finds the guests in its way, and the partner's own 8 CPUs free again.
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("own.swf"), job(0, 1, 10) + &job(2000, 8, 10)).unwrap();
    fs::write(dir.path().join("partner.swf"), job(100, 8, 1000) + &job(110, 8, 3000)).unwrap();
    let advice = json(&mut advise(&dir, "own.swf --cpus 8 --partner busy=8:partner.swf --movable 1"));
    assert_eq!(
        [figure(&advice["recommended"], "cost_s"), figure(&advice["if_no_job_moves"], "cost_s")],
        [0, 555]
    );
    assert_eq!(advice["until_jobs_move"]["name"], "no guests");
}

#[test]
fn the_lines_of_every_setting_are_valid_in_a_sites_config() {
    for tried in json(&mut advise(&logs(), "own.swf"))["tried"].as_array().unwrap() {
        let lines: Vec<_> = tried["lines"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
        let text = format!("[[pool]]\nname = 'main'\ncpus = 8\nmemory = '8G'\n{}", lines.join("\n"));
        assert!(intertie::config::Config::parse(&text, Path::new("")).is_ok(), "{text}");
    }
}

#[test]
fn a_log_of_saccts_needs_the_sites_size_and_gets_a_made_up_partner() {
    let dir = logs();
    let jobs = "1|2026-03-02T09:00:00|00:10:00|1\n2|2026-03-03T09:00:00|00:10:00|1";
    fs::write(dir.path().join("sacct.txt"), format!("JobID|Submit|Elapsed|NCPUS\n{jobs}")).unwrap();
    let refused = advise(&dir, "sacct.txt").output().unwrap();
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("with --cpus"));
    let said = succeed(&mut advise(&dir, "sacct.txt --cpus 8"));
    assert!(said.contains("CPUs: 8") && said.contains("were made up") && said.contains("It lends"), "{said}");
}
