//! Booking ahead, amending and subletting.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::harness::{Said, Site, settled, text, until};

/// The id of what is booked.
#[track_caller]
pub(crate) fn reserve(site: &Site, flags: &str) -> String {
    let booked = site.json(&format!("reserve {flags}"));
    assert!(booked["state"] == "booked" || booked["state"] == "open", "{booked}");
    text(&booked["id"])
}

pub(crate) fn shown(site: &Site, id: &str) -> Value {
    site.json(&format!("reservation show {id}"))
}

pub(crate) fn instant(time: &Value) -> jiff::Timestamp {
    text(time).parse().unwrap()
}

/// The CPUs that each site has promised.
fn held<const N: usize>(sites: [&Site; N]) -> [u64; N] {
    sites.map(|site| site.list("cluster list").iter().map(|one| one["cpus"].as_u64().unwrap()).sum())
}

/// Of 4, 8 and 8 CPUs, each lending all to the others.
fn three() -> [Site; 3] {
    let sites = Site::line(["north --cpus 4", "south --cpus 8", "east --cpus 8"], "");
    sites[0].lend("unlimited", &sites[2]);
    sites
}

fn tomorrow() -> String {
    let start = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(24);
    format!("--start {start:.0} --time 4h")
}

#[test]
fn a_split_reservation_is_booked_whole_or_leaves_nothing_held() {
    let [mut north, south, east] = three();
    let when = tomorrow();
    let offer = north.json(&format!("availability --split --cpus 12 {when}"));
    assert_eq!(offer["best"]["parts"].as_array().map(Vec::len), Some(2), "{offer}");
    assert_eq!(held([&north, &south, &east]), [0; 3]);
    north.say(&format!("reserve --cpus 12 {when}")).refused(&["nothing is reserved"]);
    north.say("reserve --split --cpus 13 --time 8h").refused(&["lends no more for longer than 4h"]);

    let first = reserve(&north, &format!("--split --cpus 12 {when}"));
    let before = held([&north, &south, &east]);
    assert_eq!((before.iter().sum::<u64>(), before.iter().filter(|cpus| **cpus > 0).count()), (12, 2));
    north.say(&format!("reserve --split --cpus 9 {when}")).refused(&["nothing is reserved", "pool.busy"]);
    assert_eq!(held([&north, &south, &east]), before);
    reserve(&north, &format!("--split --cpus 8 {when}"));
    assert_eq!(held([&north, &south, &east]), [4, 8, 8]);

    north.end(Signal::KILL);
    north.start();
    south.say(&format!("reserve --cpus 1 {when}")).refused(&["pool.busy"]);
    assert_eq!(north.json(&format!("reservation cancel {first}"))["state"], "cancelled");
    let ranged = reserve(&north, &format!("--split --cpus 10-16 {when}"));
    assert_eq!(shown(&north, &ranged)["cpus"], 12);
    // A window gives the first start that is free.
    let next = reserve(&east, &format!("--cpus 8 {when} --start-by +3d"));
    assert_eq!(shown(&east, &next)["start"], shown(&north, &ranged)["end"]);
    north.say("reserve --at south --cpus 1 --start +61d").refused(&["at most 60d ahead"]);
}

#[test]
fn a_range_keeps_within_price_and_quota_and_a_cancel_costs_nothing_ahead() {
    let (north, south) = (Site::serving("north --cpus 0"), Site::serving("south --cpus 8"));
    south.lend("cpus=8 --price 1", &north);
    let when = tomorrow();
    let booked = north.json(&format!("reserve --cpus 2-8 --max-price 21 {when}"));
    assert_eq!([&booked["cpus"], &booked["price"]], [&json!(5), &json!(20_000_000)], "{booked}");
    assert_eq!(north.json(&format!("reservation cancel {}", text(&booked["id"])))["price"], 0);
    until(|| [&north, &south].iter().all(|site| site.log().contains("a contract is settled")));

    north.say("quota set north cpus=4").ok();
    reserve(&north, &format!("--cpus 1 {when}"));
    assert!(north.json(&format!("availability --cpus 4 {when}"))["best"].is_null());
    assert_eq!(north.json(&format!("reserve --cpus 2-8 {when}"))["cpus"], 3);
}

#[test]
fn at_home_it_has_a_horizon_gives_jobs_all_its_time_and_yields_to_a_smaller_pool() {
    let site = Site::serving("north --cpus 4");
    site.say("reserve --cpus 1 --start +61d").refused(&["at most 60d ahead"]);
    let open = reserve(&site, "--cpus 1 --time 5h");
    let job = site.json(&format!("job show {}", site.submit(&format!("--reservation {open} -- true"))));
    assert_eq!(job["time_s"], 5 * 3600, "{job}");

    let ids = ["+24h", "+25h"].map(|start| reserve(&site, &format!("--cpus 2 --time 4h --start {start}")));
    site.edit_config("cpus = 4", "cpus = 3");
    site.say("policy reload").ok();
    until(|| shown(&site, &ids[1])["state"] == "failed");
    assert_eq!(shown(&site, &ids[0])["state"], "booked");
}

#[test]
fn of_two_sites_that_race_for_the_same_nodes_one_gets_them() {
    let [north, south, east] = three();
    let line = format!("reserve --split --cpus 20 {}", tomorrow());
    let racers = [&south, &east].map(|site| site.command(&line).spawn().unwrap());
    let mut said = racers.map(|racer| Said::from(racer.wait_with_output().unwrap()));
    said.sort_by_key(|one| one.status);
    assert_eq!(said[0].status, 0, "{said:?}");
    said[1].refused(&["nothing is reserved"]);
    until(|| held([&north, &south, &east]) == [4, 8, 8]);
}

#[test]
fn a_reservation_keeps_others_out_runs_its_jobs_and_is_amended() {
    let (north, south) = Site::pair("cpus=8");
    let id = reserve(&north, "--at south --cpus 8 --time 1h");
    assert_eq!(north.say(&format!("run --reservation {id} --cpus 8 -- echo $INTERTIE_SITE")).ok(), "south\n");
    north.say(&format!("run --reservation {id} --cpus 9 -- true")).refused(&["reservation.size"]);

    let inside = north.submit(&format!("--reservation {id} --cpus 6 --time 30m -- echo up; sleep 600"));
    north.await_output(&inside);
    let end = |line: &str| {
        north.say(&format!("reservation {line}")).ok();
        instant(&shown(&north, &id)["end"])
    };
    let first = end(&format!("show {id}"));
    assert_eq!(end(&format!("extend {id} --by 2h")).duration_since(first).as_mins(), 120);
    assert_eq!(end(&format!("shrink {id} --by 1h")).duration_since(first).as_mins(), 60);
    let outsider = south.submit("--at south --cpus 2 --time 5m -- true");
    north.say(&format!("reservation extend {id} --by 1h")).refused(&["2 CPUs booked"]);
    north.say(&format!("reservation shrink {id} --cpus 4")).refused(&["reservation.used"]);
    assert_eq!(south.json(&format!("job show {outsider}"))["state"], "waiting");
    assert_eq!(north.json(&format!("reservation shrink {id} --cpus 6"))["cpus"], 6);
    assert_eq!(south.json(&format!("job wait {outsider}"))["state"], "done");
    assert_eq!(north.json(&format!("job show {inside}"))["state"], "running");

    north.say(&format!("reservation cancel {id}")).ok();
    assert_ne!(north.json(&format!("job wait {inside}"))["state"], "done");
    let endings: Vec<_> = settled(&north, &south).iter().map(|one| text(&one["receipt"]["ending"])).collect();
    assert_eq!(endings.iter().filter(|ending| *ending == "amended").count(), 3, "{endings:?}");
    north.say(&format!("run --reservation {id} -- true")).refused(&["is over"]);
}

#[test]
fn a_sublet_runs_jobs_and_verifies_offline_back_to_the_owner() {
    let [east, north, _south] =
        Site::line(["east --cpus 0", "north --cpus 0", "south --cpus 8"], "--transit");
    let whole = reserve(&north, "--at south --cpus 6 --time 1h");
    let sublease = |cpus: u32| north.say(&format!("reservation sublet {whole} --to east --cpus {cpus}"));
    sublease(7).refused(&["cpus=6"]);
    let [first, second] = [4, 3].map(|cpus| sublease(cpus).ok());
    let part = east.json(&format!("reservation accept {first}"));
    assert_eq!([&part["cpus"], &part["sublet_by"]], [&json!(4), &json!("north")], "{part}");
    east.say(&format!("reservation accept {second}")).refused(&["nothing is reserved"]);
    east.say(&format!("reservation accept {first}")).refused(&["taken up"]);
    let id = text(&part["id"]);
    assert_eq!(east.say(&format!("run --reservation {id} --cpus 4 -- echo $INTERTIE_SITE")).ok(), "south\n");

    north.say("vo group add north/team").ok();
    north
        .say(&format!("reservation sublet {whole} --vo north/team --cpus 3 --start now"))
        .refused(&["nothing"]);
    let shared = north.json(&format!("reservation sublet {whole} --vo north/team --cpus 2"));

    let line = format!("run --reservation {} -- echo $INTERTIE_GROUP", text(&shared["id"]));
    north.say(&line).refused(&["vo.member"]);
    north.say(&format!("vo member add north/team {}", text(&shared["user"]))).ok();
    assert_eq!(north.say(&line).ok(), "/north/team\n");

    north.say(&format!("reservation cancel {whole}")).ok();
    until(|| east.list("reservation list").is_empty());
    let exported = east.say(&format!("contract export {}", text(&part["parts"][0]["contract"]))).ok();
    let nobody = Site::new("nobody");
    fs::write(nobody.home().join("contract"), exported).unwrap();
    let verdict = nobody.say("verify contract").ok();
    assert!(verdict.contains("Valid") && verdict.contains("(6 CPUs of north)"), "{verdict}");
}

#[test]
fn at_a_slurm_site_it_is_slurms_own_reservation() {
    let Some(cluster) = Cluster::slurm(3) else { return };
    let (north, south) = (Site::serving("north --cpus 1"), cluster.site("south", ""));
    south.lend("unlimited", &north);
    let field =
        |name: &str| cluster.sh(&format!("scontrol show reservation | grep -o ' {name}=[^ ]*' || true"));
    let id = reserve(&north, "--at south --cpus 8 --time 20m");
    assert_eq!(field("TRES"), "TRES=cpu=8");
    assert_ne!(cluster.try_sh("srun --immediate=2 --time=1 true").status, 0);
    north.say(&format!("run --reservation {id} --cpus 2 -- true")).ok();
    assert_eq!(cluster.sh("squeue -h -t all -o %v | grep -c intertie-"), "1");
    north.say(&format!("run --reservation {id} --nodes 2 --cpus 8 -- true")).refused(&["no accounts"]);

    let before = field("EndTime");
    north.say(&format!("reservation extend {id} --by 10m")).ok();
    assert!(field("EndTime") > before, "{before}");
    north.say(&format!("reservation shrink {id} --cpus 4")).ok();
    until(|| field("TRES") == "TRES=cpu=4");
    assert_eq!(cluster.sh("srun --time=1 echo local"), "local");
    north.say(&format!("run --reservation {id} --cpus 4 -- true")).ok();
    north.say(&format!("reservation cancel {id}")).ok();
    until(|| field("TRES").is_empty());
}
