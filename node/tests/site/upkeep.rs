//! A site admin's routine: hours, the guests' share, planned maintenance, and partners that do not return.

use jiff::{SignedDuration, Timestamp};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Site, settled, text, until};

fn in_minutes(minutes: i64) -> Timestamp {
    Timestamp::now() + SignedDuration::from_mins(minutes)
}

/// Puts these lines in the place of those that `init` has written under `[site]`.
fn set_site(site: &Site, lines: &str) {
    site.edit_config("\ntime_zone = ", "\n# time_zone = ");
    site.edit_config("[site]\n", lines);
}

#[test]
fn guests_together_get_the_share_that_the_recipe_shows() {
    let (north, south) = Site::pair("cpus=8");
    set_site(&south, &crate::manual::examples("guides/lend-a-quarter.md", "ini").concat());
    south.say("policy reload").ok();
    let east = Site::serving("east --cpus 1");
    south.lend("cpus=8", &east);
    let guest = north.submit("--at south --cpus 2 -- echo up; sleep 60");
    north.await_output(&guest);
    assert_eq!(east.list("explain --at south")[0]["fits"], "later");
    east.say("run --at south --cpus 3 -- true").refused(&["2"]);
    south.say("run --cpus 6 -- true").ok();
    north.say(&format!("job cancel {guest}")).ok();
    east.say("run --at south --cpus 2 -- true").ok();
}

#[test]
fn hours_for_guests_hold_to_the_minute_in_the_sites_zone_and_leave_home_users_alone() {
    let (north, south) = Site::pair("cpus=8");
    let there = |minutes| in_minutes(minutes).in_tz("Asia/Kathmandu").unwrap().strftime("%H:%M").to_string();
    set_site(&south, "[site]\ntime_zone = 'Asia/Kathmandu'\n");
    south.append_config(&format!("[[vo]]\nname = '*'\nguest_hours = '{}-{}'\n", there(-60), there(20)));
    south.say("policy reload").ok();
    north.say("run --at south --time 15m -- true").ok();
    let verdict = north.list("explain --at south --time 25m").remove(0);
    assert!(verdict["fits"] == "later" && verdict["rule"] == "site.hours", "{verdict}");
    south.say("run --time 5h -- true").ok();
}

#[test]
fn partners_see_maintenance_ahead_and_send_only_what_ends_before_it() {
    let (north, mut south) = Site::pair("cpus=8");
    south.say(&format!("drain --from {} --until {}", in_minutes(30), in_minutes(90))).ok();
    south.reconfigure("", "");
    until(|| north.list("peers")[0]["maintenance"].as_array().unwrap().len() == 1);
    north.say("run --at south --time 20m -- true").ok();
    let long = north.submit("--cpus 2 --time 40m -- true");
    until(|| {
        let start = north.list(&format!("explain {long}"))[1]["earliest_start"].clone();
        start.is_string() && crate::reservations::instant(&start) > in_minutes(85)
    });
    assert_eq!(south.list("explain --time 40m --at south")[0]["fits"], "later");
    south.say("drain --from 2035-03-01T08:00:00.25Z --until 2035-03-02").ok();
    south.say("resume --planned --from 2035-03-01T09:00").refused(&["no such maintenance"]);
    let left = south.list("resume --planned --from 2035-03-01T08:00:00Z");
    assert!(left.len() == 1 && !text(&left[0]["from"]).starts_with("2035"), "{left:?}");
    assert_eq!(south.json("resume --planned"), json!([]));
    assert_eq!(north.json(&format!("job wait {long}"))["state"], "done");

    let end = Timestamp::now() + SignedDuration::from_secs(3);
    south.say(&format!("drain --until {end}")).ok();
    south.say("run --at south -- true").ok();
    assert!(Timestamp::now() >= end);
}

#[test]
fn a_partner_that_stays_away_is_written_off_and_its_return_undoes_that() {
    let (mut north, mut south) = Site::pair("cpus=8");
    let [silent, loud] =
        ["sleep 3", "echo up; sleep 3"].map(|script| north.submit(&format!("--at south -- {script}")));
    north.await_output(&loud);
    until(|| north.json(&format!("job show {silent}"))["state"] == "running");
    south.say("ledger write-off north").refused(&["is connected"]);
    north.end(Signal::KILL);
    until(|| south.say("ledger write-off north").stderr.contains("agreement end north"));
    crate::manual::run(
        &south,
        &crate::manual::examples("guides/site-admin.md", "text").concat().replace("west", "north"),
    );
    until(|| south.list("guests").iter().all(|guest| guest["state"] != "running"));
    let done = south.json("ledger write-off north")["written_off"].clone();
    assert_eq!([&done["contracts"], &done["still_open"]], [1, 1], "the results that are owed are kept");
    south.reconfigure("", "");
    assert_eq!(south.list("contract list").iter().filter(|one| one["state"] == "written-off").count(), 1);

    north.start();
    assert_eq!(settled(&north, &south).len(), 2);
    assert_eq!(north.say(&format!("job logs {loud}")).ok(), "up\n");
    assert!(south.list("ledger balance")[0]["written_off"].is_null());
}

#[test]
fn a_revoked_sublease_cannot_be_taken_up_also_after_a_restart() {
    let [east, mut north, _south] =
        Site::line(["east --cpus 0", "north --cpus 0", "south --cpus 8"], "--transit");
    let whole = crate::reservations::reserve(&north, "--at south --cpus 6 --time 1h");
    let [taken, open] =
        [2, 3].map(|cpus| north.say(&format!("reservation sublet {whole} --to east --cpus {cpus}")).ok());
    let part = text(&east.json(&format!("reservation accept {taken}"))["id"]);
    north.say(&format!("reservation revoke {whole}")).ok();
    north.reconfigure("", "");
    until(|| east.say(&format!("reservation accept {open}")).stderr.contains("revoked"));
    east.say(&format!("run --reservation {part} -- true")).ok();
    north.say(&format!("reservation revoke {whole} east --now")).ok();
    until(|| east.list("reservation list").is_empty());
    north.say(&format!("reservation cancel {whole}")).ok();
}
