//! Backups, restores and archives.

use std::fs;

use rustix::process::Signal;

use crate::clocks::fake;
use crate::harness::{Site, settled, text, until};

/// Both have room for the other's jobs, and neither hides the test's folders from them.
fn open_pair() -> [Site; 2] {
    Site::line(["north --cpus 4 --isolation none", "south --cpus 4 --isolation none"], "")
}

/// A job that notes each of its starts in the file `starts` of `site`.
fn noted(site: &Site, name: &str, then: &str) -> String {
    format!("-- echo {name} >> {}; echo begun; {then}", site.home().join("starts").display())
}

fn starts(site: &Site) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_to_string(site.home().join("starts")).unwrap().lines().map(String::from).collect();
    names.sort();
    names
}

fn catch_up(site: &mut Site, partner: &Site) {
    site.start();
    until(|| {
        site.json("status")["recovering"] == serde_json::json!([]) && site.json("status")["connected"] == 1
    });
    until(|| site.say("ledger compare south").status == 0);
    settled(site, partner);
    let balance = |site: &Site| site.list("ledger balance")[0]["balance"].as_i64().unwrap();
    assert_eq!(balance(site), -balance(partner));
}

#[test]
fn a_site_restored_from_an_old_backup_reruns_nothing_and_catches_up() {
    let [mut north, south] = open_pair();
    north.say(&format!("run --at south {}", noted(&north, "before", "true"))).ok();
    // In the backup one job runs, one waits to run there, and one waits to run here.
    let running =
        north.submit(&format!("--at south --cpus 4 --rerun {}", noted(&north, "running", "sleep 2")));
    north.await_output(&running);
    let blocker = north.submit("--at north --cpus 4 -- sleep 600");
    let waiting =
        ["south", "north"].map(|at| north.submit(&format!("--at {at} {}", noted(&north, at, "true"))));
    north.say("backup old").ok();
    north.say(&format!("job cancel {blocker}")).ok();
    waiting.iter().for_each(|job| drop(north.say(&format!("job wait {job}")).ok()));
    south.say(&format!("run --at north {}", noted(&north, "guest", "true"))).ok();
    let late = north.submit(&format!("--at south {}", noted(&north, "late", "sleep 3; echo ended")));
    north.await_output(&late);

    north.say("restore old").refused(&["a daemon already serves"]);
    north.end(Signal::KILL);
    north.say("restore old").ok();
    catch_up(&mut north, &south);

    let state = |job: &str| text(&north.json(&format!("job wait {job}"))["state"]);
    assert_eq!(
        [&running, &waiting[0], &waiting[1], &late].map(|job| state(job)),
        ["done", "done", "lost", "done"]
    );
    assert_eq!(north.say(&format!("job logs {late}")).ok(), "begun\nended\n");
    assert_eq!(settled(&north, &south).len(), 5);
    north.say("run --at south -- true").ok();
    assert_eq!(starts(&north), ["before", "guest", "late", "north", "running", "south"]);
}

#[test]
fn a_site_comes_back_from_nothing_but_its_keys() {
    let [mut north, south] = open_pair();
    north.say("run --at south -- true").ok();
    south.say("run --at north -- true").ok();
    let ledger = settled(&north, &south);
    north.end(Signal::KILL);
    north.shell("mv site gone; mkdir site; mv gone/keys site");
    north.say("init east").refused(&["holds the keys of the site north"]);
    north.say("init north --cpus 4 --isolation none --listen 127.0.0.1:0").ok();
    north.say(&format!("restore --from-partners --call {}", south.address())).ok();
    catch_up(&mut north, &south);
    assert_eq!(settled(&north, &south), ledger);
    assert_eq!(north.list("agreement list")[0]["id"], south.list("agreement list")[0]["id"]);
    assert_eq!(south.say("run --at north -- echo $INTERTIE_SITE").ok(), "north\n");
}

#[test]
fn a_partner_shows_that_the_whole_folder_was_rolled_back() {
    let [mut north, south] = open_pair();
    south.say("drain").ok();
    let job = north.submit(&format!("--at south {}", noted(&north, "once", "true")));
    north.end(Signal::TERM);
    north.shell("cp -a site snapshot");
    north.start();
    south.say("resume").ok();
    north.say(&format!("job wait {job}")).ok();
    settled(&north, &south);
    north.end(Signal::TERM);
    north.shell("rm -r site; mv snapshot site");
    north.start();
    until(|| north.log().contains("rolled back") && north.say("ledger compare south").status == 0);
    assert_eq!(north.json(&format!("job wait {job}"))["state"], "done");
    assert_eq!(starts(&north), ["once"]);
}

#[test]
fn compare_names_what_a_partner_lacks_and_an_import_brings_it() {
    let [mut north, mut south] = open_pair();
    // A contract from about the time of a restore would be taken for a rollback, and fetched unasked.
    if !fake(&mut north, "-10m") || !fake(&mut south, "-10m") {
        return;
    }
    south.say("backup early").ok();
    north.say("run --at south -- true").ok();
    let lost = settled(&north, &south)[0]["id"].clone();
    south.say("backup late").ok();
    // Both lose the contract, and only afterwards does one find it again.
    assert_eq!([north.end(Signal::TERM), south.end(Signal::TERM)], [Some(0); 2]);
    north.say("restore --from-partners").ok();
    south.say("restore early").ok();
    south.start();
    catch_up(&mut north, &south);
    south.end(Signal::TERM);
    south.say("restore late").ok();
    south.start();
    for (site, other, problem) in [(&north, "south", "missing-here"), (&south, "north", "missing-there")] {
        until(|| site.json(&format!("ledger compare {other}"))["agree"] == false);
        let found = site.json(&format!("ledger compare {other}"))["differences"].clone();
        assert_eq!(found, serde_json::json!([{ "contract": lost, "problem": problem }]));
    }
    north.say("ledger statement south").refused(&["has not signed", "ledger compare"]);
    // A contract that the partner still needs does not leave the store.
    let moved = south.json("store archive --before 0s");
    assert_eq!((&moved["contracts"], &moved["held_back"][0]), (&0.into(), &"north".into()));

    fs::write(north.home().join("theirs"), south.say("ledger export").ok()).unwrap();
    north.say("store import theirs").ok();
    north.say("ledger statement south").ok();
    assert_eq!(north.list("contract list")[0]["id"], lost);
}

#[test]
fn a_backup_is_read_however_it_was_saved_and_only_whole() {
    let mut site = Site::serving("north --cpus 1");
    site.say("run -- true").ok();
    let jobs = site.list("jobs");
    site.say("backup file").ok();
    site.end(Signal::TERM);
    let whole = fs::read_to_string(site.home().join("file")).unwrap();
    let restore = |text: &str| {
        fs::write(site.home().join("edited"), text).map(|()| site.say("restore edited")).unwrap()
    };
    let lines: Vec<_> = whole.lines().collect();
    restore(&lines[..lines.len() - 1].join("\n")).refused(&["cut short", "nothing has changed"]);
    restore(&[&lines[..1], &lines[2..]].concat().join("\n")).refused(&["checksum"]);
    restore(&whole.replace(lines[1], lines[2])).refused(&["checksum"]);
    restore("").refused(&["cut short"]);
    let other = Site::new("south --cpus 1");
    other.say(&format!("restore {}", site.home().join("file").display())).refused(&["is of the site"]);
    restore(&format!("\u{feff}{}\r\n", whole.replace('\n', "\r\n"))).ok();
    site.start();
    assert_eq!(site.list("jobs"), jobs);
}

#[test]
fn archived_contracts_leave_the_store_and_still_verify_and_count() {
    let (north, south) = Site::pair("cpus=8 --price 3600");
    (1..=3).for_each(|cpus| drop(north.say(&format!("run --cpus {cpus} -- true")).ok()));
    settled(&north, &south);
    let (balance, records) = (north.json("ledger balance"), north.json("store check")["records"].clone());
    assert_eq!(north.json("store archive --before 1d")["contracts"], 0);
    let running = north.submit("--cpus 2 -- echo begun; sleep 600");
    north.await_output(&running);

    let usage = || [north.json("usage --per day"), north.json("usage --jobs")].map(|rows| rows.to_string());
    let sums = north.json("usage --per day");
    let moved = north.json("store archive --before 0s");
    assert_eq!([&moved["contracts"], &moved["jobs"]], [3, 3]);
    assert_eq!((north.json("usage --per day"), north.list("usage --jobs").len()), (sums, 3));
    // Usage needs the ledger file or its extract, and says so if it has neither.
    let (whole, archive) = (usage(), north.dir().join("archive"));
    fs::remove_dir_all(archive.join("extracts")).unwrap();
    assert_eq!(usage(), whole);
    fs::rename(&archive, north.home().join("aside")).unwrap();
    north.say("usage").refused(&["3 archived contracts are not in"]);
    fs::rename(north.home().join("aside"), &archive).unwrap();
    assert_eq!(south.json(&format!("verify {}", text(&moved["file"])))["ledger"]["contracts"], 3);
    assert!(north.json("store check")["records"].as_u64() < records.as_u64());
    assert_eq!((north.list("jobs").len(), north.json("ledger balance")), (1, balance));

    north.say(&format!("job cancel {running}")).ok();
    until(|| north.list("contract list")[0]["state"] == "settled");
    for (site, other) in [(&north, "south"), (&south, "north")] {
        until(|| site.say(&format!("ledger compare {other}")).status == 0);
        site.say(&format!("ledger statement {other}")).ok();
        fs::write(site.home().join("ledger"), site.say("ledger export").ok()).unwrap();
        site.say("verify ledger").ok();
    }
}

/// It may lack the countersignature, which a site cannot repeat for a contract that has left its store.
#[test]
fn contracts_with_a_partner_that_is_away_are_not_archived() {
    let (north, mut south) = Site::pair("cpus=8");
    north.say("run --at south -- true").ok();
    south.end(Signal::KILL);
    until(|| north.json("peers")[0]["state"] != "connected");
    assert_eq!(north.json("store archive --before 0s")["contracts"], 0);
    south.start();
    until(|| north.json("store archive --before 0s")["contracts"] == 1);
}

#[test]
fn what_a_partner_has_archived_comes_back_from_its_file() {
    let (mut north, south) = Site::pair("cpus=8 --price 3600");
    let running = north.submit("--cpus 2 -- echo begun; sleep 1");
    north.await_output(&running);
    north.say("backup old").ok();
    north.say("run --cpus 2 -- true").ok();
    north.say(&format!("job wait {running}")).ok();
    settled(&north, &south);
    let file = text(&south.json("store archive --before 0s")["file"]);
    north.end(Signal::KILL);
    north.say("restore old").ok();
    north.start();
    until(|| north.json("ledger compare south")["archives_differ"] == true);
    assert!(north.say("ledger compare south").stdout.contains("store import"));

    north.say("store import old").refused(&["no sound ledger file"]);
    assert_eq!([(); 2].map(|()| north.json(&format!("store import {file}"))["contracts"].clone()), [2, 0]);
    north.say("ledger compare south").ok();
    north.say("ledger statement south").ok();
    assert_eq!(north.json(&format!("job wait {running}"))["state"], "done");
}

#[test]
fn a_restore_voids_invitations_and_outlasts_a_partner_that_has_gone() {
    let [mut north, mut south] = open_pair();
    let guest = south.submit("--at north -- echo begun; sleep 1");
    south.await_output(&guest);
    let invitation = north.say("invite --give cpus=1").ok();
    north.say("backup site/keys/root.key").refused(&["no earlier backup"]);
    (0..2).for_each(|_| drop(north.say("backup old").ok()));
    assert_eq!([south.end(Signal::TERM), north.end(Signal::TERM)], [Some(0); 2]);
    north.say("restore old").ok();
    north.start();
    Site::serving("east --cpus 1").say(&format!("join {}", invitation.trim())).refused(&["has been revoked"]);
    assert_eq!(north.json("status")["recovering"][0], "south");
    north.say("agreement end south --now").ok();
    assert_eq!(north.json("status")["recovering"], serde_json::json!([]));
    until(|| north.json("status")["running_guests"] == 0);
}

#[test]
fn an_archive_made_by_a_clock_that_was_ahead_costs_no_later_contract() {
    let mut site = Site::new("north --cpus 1");
    site.start();
    for clock in ["+365d", "+0"] {
        if !fake(&mut site, clock) {
            return;
        }
        site.say("run -- true").ok();
        assert_eq!(site.json("store archive --before 90d")["contracts"], 0);
        assert_eq!(site.list("contract list").len(), 1);
        assert_eq!(site.json("store archive --before 0s")["contracts"], 1);
    }
}

#[test]
fn home_jobs_that_were_submitted_since_the_backup_go_on() {
    let cluster = crate::cluster::Cluster::slurm(2);
    let sites =
        [Some(Site::serving("north --cpus 4")), cluster.as_ref().map(|cluster| cluster.site("north", ""))];
    for mut north in sites.into_iter().flatten() {
        north.say("backup old").ok();
        north.say("vo create atlas").ok();
        let portable = north.submit("--vo atlas -- echo begun; sleep 8; echo ended");
        let bound = north.submit("--home -- echo begun; until [ -e go ]; do sleep 0.1; done; echo ended");
        north.await_output(&portable);
        north.await_output(&bound);
        north.end(Signal::KILL);
        assert_eq!(north.json("restore old")["home_jobs"], 2);
        north.start();
        north.shell("touch go");
        for job in [portable, bound] {
            assert_eq!(north.json(&format!("job wait {job}"))["state"], "done");
            assert_eq!(north.say(&format!("job logs {job}")).ok(), "begun\nended\n");
        }
        fs::write(north.home().join("ledger"), north.say("ledger export").ok()).unwrap();
        north.say("verify ledger").ok();
        until(|| fs::read_dir(north.dir().join("launches")).unwrap().next().is_none());
    }
}
