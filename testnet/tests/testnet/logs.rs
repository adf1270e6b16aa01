//! Replays of public logs, against the figures of other simulators.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{json, testnet};

fn data() -> Option<PathBuf> {
    let data = std::env::var_os("INTERTIE_TEST_DATA").map(PathBuf::from);
    data.is_none().then(|| crate::skipped(format_args!("INTERTIE_TEST_DATA names no folder of public logs")));
    data
}

fn wait(of: &Value) -> f64 {
    of["mean_wait_s"].as_f64().unwrap()
}

fn site(name: &str, cpus: u64, log: &Path) -> String {
    format!("--site={name}={cpus}:{}", log.display())
}

#[test]
fn one_site_alone_waits_as_it_does_in_pyss() {
    let Some(data) = data() else { return };
    let kth = site("kth", 100, &data.join("swf/KTH-SP2-filtered.swf.gz"));
    let run = json(testnet().args(["replay", "--mode", "isolated", "--set", "order=arrival", &kth]));
    assert_eq!(run["jobs"], 28_481);
    assert!((wait(&run) / 7310.55 - 1.0).abs() < 0.01, "{}", wait(&run));
}

#[test]
fn five_sites_wait_no_longer_than_in_a_central_queue_and_none_is_worse_off() {
    let Some(data) = data() else { return };
    let sites = [("kth", 100), ("ctc", 338), ("hpc2n", 240), ("blue", 1152), ("lanl", 1024)];
    let sites = sites.map(|(name, cpus)| site(name, cpus, &data.join(format!("five-sites/{name}.swf.gz"))));
    let report = json(testnet().arg("replay").args(sites));
    let [isolated, federated, central, shortest] = [0, 1, 2, 3].map(|mode| &report["runs"][mode]);
    assert_eq!((&federated["jobs"], &federated["unfinished"]), (&79_252.into(), &0.into()));
    assert!((wait(central) / 295.6 - 1.0).abs() < 0.05, "{}", wait(central));
    assert!((wait(shortest) / 241.5 - 1.0).abs() < 0.05, "{}", wait(shortest));
    assert!(wait(federated) <= 241.5, "{}", wait(federated));
    for index in 0..5 {
        assert!(wait(&federated["sites"][index]) <= wait(&isolated["sites"][index]), "site {index}");
    }
}

#[test]
fn a_quiet_site_with_an_opportunistic_pool_lends_and_hardly_waits() {
    let Some(data) = data() else { return };
    let nasa = site("nasa", 128, &data.join("swf/NASA-iPSC-1993-3.1-cln.swf.gz"));
    let kth = site("kth", 100, &data.join("five-sites/kth.swf.gz"));
    let flags = ["--mode=isolated,federated", "--set=rerun=true", "--set=site.nasa.pool.opportunistic=true"];
    let report = json(testnet().args(["replay", &nasa, &kth]).args(flags));
    assert!(wait(&report["sites"][0]) < 60.0, "{}", wait(&report["sites"][0]));
    assert!(wait(&report["sites"][1]) < wait(&report["runs"][0]["sites"][1]));
    assert_eq!(report["unfinished"], 0);
}

#[test]
fn every_public_log_is_read_without_an_unreadable_line() {
    let Some(data) = data() else { return };
    let logs: Vec<_> = ["swf", "sacct"].iter().flat_map(|kind| data.join(kind).read_dir().unwrap()).collect();
    assert!(logs.len() > 2);
    for log in logs.into_iter().map(|log| log.unwrap().path()) {
        let flags = ["replay", "--mode", "central", "--set", "site.one.for=60d", &site("one", 1 << 20, &log)];
        let run = json(testnet().args(flags));
        assert!(
            run["jobs"].as_u64() > Some(0) && run["skipped_by_reason"]["unreadable"].is_null(),
            "{log:?}: {run}"
        );
    }
}
