//! `advise`, on logs small enough to work out by hand.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{json, succeed, testnet};

/// The admin's one job needs all 8 CPUs after 100 minutes. A partner of 2 CPUs has five jobs at the start, which each take
/// both for two hours. So any guest makes the admin's job wait for 20 minutes, unless it is evicted.
fn logs() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let job = |submit, cpus| format!("1 {submit} -1 7200 {cpus} -1 -1 {cpus} 7200 -1 1 1 1 -1 -1 -1 -1 -1\n");
    fs::write(dir.path().join("own.swf"), format!("; MaxProcs: 8\n{}", job(6000, 8))).unwrap();
    fs::write(dir.path().join("partner.swf"), job(0, 2).repeat(5)).unwrap();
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
    assert_eq!(figure(&careful["recommended"], "cost_s"), 30);
    let tried = careful["tried"].as_array().unwrap();
    let default = tried.iter().find(|one| one["name"] == "the default").unwrap();
    assert_eq!((figure(default, "cost_s"), &default["tolerable"]), (1200, &false.into()));

    let strict = json(&mut advise(&dir, "own.swf --partner busy=2:partner.swf --tolerate 10s"));
    assert_eq!(strict["recommended"]["name"], "no guests");

    let generous = json(&mut advise(&dir, "own.swf --partner busy=2:partner.swf --tolerate 30m"));
    let best = &generous["recommended"];
    assert_eq!([figure(best, "cost_s"), figure(best, "cpu_hours_lent")], [1200, 16]);
    assert_eq!(figure(&generous["if_no_job_moves"], "mean_wait_s"), 1200);
}

#[test]
fn the_advice_names_its_cost_and_its_limits() {
    let said = succeed(&mut advise(&logs(), "own.swf --partner busy=2:partner.swf --tolerate 30m"));
    for words in
        ["\n    keep = \"0%\"\n", "It lends 16 useful CPU-hours", "20.0 min more than alone", "too short"]
    {
        assert!(said.contains(words), "{said}");
    }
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
    fs::write(dir.path().join("sacct.txt"), "JobID|Submit|Elapsed|NCPUS\n1|2026-03-02T09:00:00|00:10:00|1")
        .unwrap();
    let refused = advise(&dir, "sacct.txt").output().unwrap();
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("with --cpus"));
    let said = succeed(&mut advise(&dir, "sacct.txt --cpus 8"));
    assert!(
        said.contains("on 8 CPUs") && said.contains("were made up") && said.contains("It lends"),
        "{said}"
    );
}
