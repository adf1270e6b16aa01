//! Clocks that are off, or that jump.

use std::fs;

use rustix::process::Signal;

use crate::harness::{Site, settled, until};

/// Starts the daemon anew, with a clock that follows [`set`]. `false` without libfaketime.
pub(crate) fn fake(site: &mut Site, time: &str) -> bool {
    let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    if !fs::exists(&library).unwrap() {
        crate::skipped(format_args!("it needs libfaketime"));
        return false;
    }
    site.end(Signal::TERM);
    set(site, time);
    let file = format!("FAKETIME_TIMESTAMP_FILE={}", site.home().join("time").display());
    let library = format!("LD_PRELOAD={library}");
    site.prefix = ["env", &library, &file, "FAKETIME_NO_CACHE=1", "DONT_FAKE_MONOTONIC=1", "NO_FAKE_STAT=1"]
        .map(String::from)
        .into();
    site.start();
    site.prefix.clear();
    true
}

fn set(site: &Site, time: &str) {
    site.shell(&format!("echo '{time}' > next; mv next time"));
}

fn warnings(site: &Site) -> String {
    site.json("status")["warnings"].to_string()
}

#[test]
fn skew_beyond_the_agreements_refuses_new_contracts_and_says_so() {
    let (mut north, south) = Site::pair("cpus=8");
    if !fake(&mut north, "+10m") {
        return;
    }
    until(|| {
        warnings(&north).contains("behind that of north")
            && warnings(&south).contains("ahead of that of south")
    });
    let job = north.submit("--cpus 2 -- true");
    let explained = north.say(&format!("explain {job}")).ok();
    assert!(explained.contains("set both clocks"), "{explained}");
    assert_eq!(south.list("contract list").len(), 0);

    // Its partner agrees with the clock as it is set now, so the site follows it.
    set(&north, "+0");
    until(|| north.say(&format!("--json job show {job}")).stdout.contains("\"done\""));
    assert_eq!([warnings(&north), warnings(&south)], ["[]", "[]"]);
}

#[test]
fn a_jump_forward_or_back_expires_and_reruns_nothing() {
    let (mut north, mut south) = Site::pair("cpus=8");
    if !fake(&mut north, "+0") || !fake(&mut south, "+0") {
        return;
    }
    for (jump, words) in [("+400d", "jumped forward by 400d"), ("-400d", "jumped back by 400d")] {
        let script = "echo $INTERTIE_ATTEMPT; sleep 3";
        let jobs = [(); 2].map(|()| north.submit(&format!("--cpus 8 --time 1m --rerun -- {script}")));
        north.await_output(&jobs[0]);
        for site in [&north, &south] {
            set(site, jump);
            until(|| warnings(site).contains(words));
        }
        south.say("restart").ok();
        for job in jobs {
            assert_eq!(north.json(&format!("job wait {job}"))["state"], "done");
            assert_eq!(north.say(&format!("job logs {job}")).ok(), "1\n");
        }
    }
    let ran = settled(&north, &south).into_iter().filter(|one| one["receipt"]["ending"] != "not-started");
    assert_eq!(ran.count(), 4);
    north.say("restart --take-clock").ok();
    assert!(!warnings(&north).contains("jumped"));
}
