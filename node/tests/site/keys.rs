//! New working keys.

use std::fs;

use rustix::process::Signal;

use crate::harness::{Site, settled, text, until};

#[test]
fn after_a_rotation_jobs_finish_contracts_verify_and_the_old_key_is_of_no_use() {
    let (mut north, south) = Site::pair("cpus=8");
    north.say("run --cpus 2 -- true").ok();
    let running = north.submit("--cpus 2 -- echo begun; sleep 3; echo ended");
    north.await_output(&running);
    north.shell("cp -a site/keys old-keys; mv site/keys/root.key offline");
    north.say("key rotate").refused(&["needs the root key", "--root"]);
    north
        .say(&format!("key rotate --root {}", south.dir().join("keys/root.key").display()))
        .refused(&["not the root key"]);
    assert_eq!(north.json("key rotate --root offline")["in_use"], true);
    south.say("key rotate").ok();

    assert_eq!(north.json(&format!("job wait {running}"))["state"], "done");
    assert_eq!(north.say(&format!("job logs {running}")).ok(), "begun\nended\n");
    north.say("run --cpus 2 -- true").ok();
    let ledger = settled(&north, &south);
    assert_eq!(ledger.len(), 3);
    for site in [&north, &south] {
        let exports = ledger.iter().map(|contract| format!("contract export {}", text(&contract["id"])));
        for export in exports.chain(["ledger export".into()]) {
            fs::write(site.home().join("export"), site.say(&export).ok()).unwrap();
            site.say("verify export").ok();
        }
    }

    // Whoever holds the old key and a copy of everything else.
    north.end(Signal::TERM);
    north.shell("rm -r site/keys; mv old-keys site/keys");
    north.start();
    let job = north.submit("--cpus 2 -- true");
    until(|| south.log().contains("a key that has been replaced"));
    assert_eq!(north.json(&format!("job show {job}"))["state"], "waiting");
    assert_eq!(south.list("contract list"), ledger);
}

#[test]
fn a_partner_that_was_away_learns_of_a_revocation_and_drops_what_has_not_begun() {
    let (north, mut south) = Site::pair("cpus=8");
    let blocker = south.submit("--cpus 8 -- echo begun; sleep 600");
    south.await_output(&blocker);
    north.submit("--cpus 2 -- true");
    until(|| {
        south
            .list("contract list")
            .iter()
            .any(|one| one["consumer"] == "north" && one["state"] == "permitted")
    });
    north.say("agreement amend south --take cpus=16").ok();
    until(|| south.json("status")["inbox"][0].is_object());
    south.end(Signal::TERM);
    north.say("key rotate").ok();
    north.say("key revoke").ok();
    let states: Vec<_> = north.list("key list").iter().map(|key| text(&key["state"])).collect();
    assert_eq!(states, ["revoked", "revoked", "current"]);

    south.start();
    let guests = || south.list("contract list").into_iter().filter(|one| one["consumer"] == "north");
    until(|| guests().any(|one| one["receipt"]["ending"] == "not-started"));
    assert!(south.list("audit").iter().any(|deed| deed["action"] == "agreement.reject"));
    south.say(&format!("job cancel {blocker}")).ok();
    // The site itself still wants the job, and asks again with its new key.
    assert_eq!(north.json(&format!("job wait {}", text(&north.list("jobs")[0]["id"])))["state"], "done");
    assert_eq!(settled(&north, &south).iter().filter(|one| one["receipt"]["ending"] == "exited").count(), 1);
}

#[test]
fn a_site_with_only_a_stale_copy_of_its_keys_comes_back_by_a_rotation() {
    let (mut north, south) = (Site::serving("north --cpus 1"), Site::serving("south --cpus 8"));
    north.shell("cp -a site/keys stale");
    let lost = north.json("key rotate")["serial"].as_u64().unwrap();
    south.lend("cpus=8", &north);
    north.say("run --cpus 2 -- true").ok();
    north.end(Signal::TERM);
    north.shell("rm -r site/keys; mv stale site/keys");
    // Serials count seconds.
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert!(north.json("key rotate")["serial"].as_u64().unwrap() > lost);
    north.say("restore --from-partners").ok();
    north.start();
    until(|| north.list("contract list").len() == 1);
    until(|| north.say("run --cpus 2 -- true").status == 0);
    assert_eq!(settled(&north, &south).len(), 2);
}
