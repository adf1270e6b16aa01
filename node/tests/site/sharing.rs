//! Agreements, and where jobs run under them.

use std::io::{BufRead, BufReader};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Said, Site, most_at_once, settled, signal, text, until};

#[test]
fn a_job_too_large_for_home_runs_at_the_partner() {
    let (north, south) = (Site::serving("north --cpus 1"), Site::serving("south --cpus 8"));
    let invitation = north.say("invite --give cpus=2 --take cpus=8").ok();
    assert_eq!(invitation.lines().count(), 1);
    let terms = south.say(&format!("join {invitation}")).ok();
    assert!(
        terms.split_whitespace().collect::<Vec<_>>().join(" ").contains("BORROWS at once cpus=8,memory="),
        "{terms}"
    );

    let said =
        north.say("run --cpus 4 --time 5m -- echo $INTERTIE_SITE $INTERTIE_CPUS; echo warning >&2; exit 3");
    assert_eq!((said.status, said.stdout.as_str(), said.stderr.as_str()), (3, "south 4\n", "warning\n"));
    let job = &north.list("jobs")[0];
    assert_eq!(
        [&job["state"], &job["site"], &job["exit_code"]],
        [&json!("failed"), &json!("south"), &json!(3)]
    );
    assert_eq!(settled(&north, &south)[0]["id"], job["contract"]);
    assert_eq!(north.list("agreement list")[0]["id"], south.json("agreement show north")["id"]);

    assert_eq!(north.say("run -- echo $INTERTIE_SITE").ok(), "north\n");
    assert_eq!(north.say("run --at SOUTH -- echo $INTERTIE_SITE").ok(), "south\n");
}

#[test]
fn twelve_jobs_never_hold_more_than_the_agreement_allows() {
    let (north, south) = Site::pair("cpus=3");
    let submit = |_| north.submit("--at south -- date +%s%N; sleep 1; date +%s%N");
    let jobs: Vec<_> = (0..12).map(submit).collect();
    assert_eq!(most_at_once(&north, &jobs), 3);
    let ran = |contract: &&Value| contract["receipt"]["ending"] == "exited";
    assert_eq!(settled(&north, &south).iter().filter(ran).count(), 12);
}

#[test]
fn a_partner_of_a_partner_gets_nothing() {
    let (north, south) = Site::pair("cpus=8");
    let east = Site::serving("east --cpus 1");
    north.lend("cpus=1", &east);
    east.say("run --cpus 4 -- true").refused(&["east: needs 4 CPUs", "north: needs 4 CPUs"]);
    until(|| east.json("status")["members"] == 2);
    east.say("run --at south -- true").refused(&["no agreement", "south"]);
    assert!(south.list("contract list").is_empty());
}

#[test]
fn a_waiting_job_moves_when_a_partner_has_room() {
    let (north, south) = Site::pair("cpus=8");
    let blockers = [north.submit("-- sleep 60"), south.submit("--cpus 8 -- sleep 60")];
    let job = north.submit("-- echo $INTERTIE_SITE");
    until(|| {
        let reason = text(&north.json(&format!("job show {job}"))["reason"]);
        reason.contains("north: needs 1 CPU") && reason.contains("south: ")
    });
    south.say(&format!("job cancel {}", blockers[1])).ok();
    assert_eq!(north.json(&format!("job wait {job}"))["site"], "south");
    assert_eq!(north.json(&format!("job cancel {}", blockers[0]))["state"], "cancelled");
}

#[test]
fn run_shows_output_at_once_and_ctrl_c_cancels() {
    let (north, south) = Site::pair("cpus=8");
    let mut run = north.command("run --cpus 2 -- echo begun; sleep 600").spawn().unwrap();
    let mut lines = BufReader::new(run.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "begun");
    assert_eq!(south.json("status")["running_guests"], 1);
    signal(&run, Signal::INT);
    assert_eq!(Said::from(run.wait_with_output().unwrap()).status, 130);
    assert_eq!(north.list("jobs")[0]["state"], "cancelled");
    assert_eq!(settled(&north, &south)[0]["receipt"]["ending"], "cancelled");
}

#[test]
fn a_retry_with_the_same_key_is_the_same_job() {
    let mut north = Site::serving("north --cpus 1");
    let job = north.submit("--key nightly -- echo once");
    north.end(Signal::KILL);
    north.start();
    assert_eq!(north.submit("--key nightly -- echo once"), job);
    north.say("submit --key nightly -- echo other").refused(&["different job", &job]);
    north.say(&format!("job wait {job}")).ok();
    assert_eq!(north.list("jobs").len(), 1);
}

#[test]
fn a_site_is_joined_although_its_first_addresses_accept_a_connection_and_stay_silent() {
    let (north, mut south) = (Site::serving("north --cpus 1"), Site::serving("south --cpus 8"));
    let silent = [(); 3].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = silent.iter().map(|one| one.local_addr().unwrap().to_string()).chain([south.address()]);
    south.reconfigure("advertise = []", &format!("advertise = {:?}", Vec::from_iter(addresses)));
    south.lend("cpus=8", &north);
    assert_eq!(north.say("run --cpus 2 -- echo $INTERTIE_SITE").ok(), "south\n");
}

#[test]
fn a_partner_is_found_by_its_dns_name() {
    let (north, mut south) = (Site::serving("north --cpus 1"), Site::serving("south --cpus 8"));
    let named = south.address().replace("127.0.0.1", "localhost");
    south.reconfigure("advertise = []", &format!("advertise = [\"{named}\"]"));
    south.lend("cpus=8", &north);
    assert_eq!(north.list("peers")[0]["addresses"], json!([named]));
    assert_eq!(north.say("run --cpus 2 -- echo $INTERTIE_SITE").ok(), "south\n");
}

#[test]
fn a_pool_that_takes_no_guests_says_why() {
    let (north, mut south) = Site::pair("cpus=8");
    south.reconfigure("# guests = true", "guests = false");
    until(|| !north.list("peers")[0]["pools"][0]["no_guests"].is_null());
    north.say("run --cpus 2 -- true").refused(&["south: pool main takes no guests", "guests = false"]);
}

#[test]
fn a_busy_partner_is_waited_for_near_the_end_of_the_agreement() {
    let (north, south) = (Site::serving("north --cpus 1"), Site::serving("south --cpus 4"));
    south.lend("cpus=4 --for 15m", &north);
    south.submit("--cpus 4 --time 5s -- sleep 2");
    assert_eq!(north.say("run --cpus 4 --time 5m -- echo ran").ok(), "ran\n");
}

#[test]
fn a_waiting_job_outlasts_a_partners_brief_closure() {
    let (north, mut south) = Site::pair("cpus=8");
    south.end(Signal::TERM);
    let job = north.submit("--cpus 2 -- true");
    south.reconfigure("# guests = true", "guests = false");
    until(|| text(&north.json(&format!("job show {job}"))["reason"]).contains("unless that changes"));
    south.reconfigure("guests = false", "keep = \"20%\"");
    assert_eq!(north.json(&format!("job wait {job}"))["state"], "done");
    north.say("run --cpus 7 -- true").refused(&["guests of pool main may hold 6 CPUs"]);
    north.say("run --cpus 6 -- true").ok();
}
