//! VOs and their quotas, over real daemons.

use serde_json::json;

use crate::harness::{Site, most_at_once, settled, text, until};

/// North keeps the VO atlas, which its partners take as a guest. `flags` are those of the invitation.
fn atlas<const N: usize>(partners: [&str; N], flags: &str) -> (Site, [Site; N]) {
    let north = Site::serving("north --cpus 2");
    north.say("vo create atlas").ok();
    let partners = partners.map(Site::serving);
    partners.iter().for_each(|partner| north.lend(&format!("cpus=2 --vo atlas {flags}"), partner));
    (north, partners)
}

fn running(site: &Site) -> usize {
    site.list("jobs").iter().filter(|job| job["state"] == "running").count()
}

#[test]
fn a_fixed_quota_holds_over_home_and_two_partners() {
    let (north, _partners) = atlas(["south --cpus 4", "east --cpus 4"], "");
    north.say("quota set /atlas cpus=4").ok();
    let jobs: Vec<_> =
        (0..16).map(|_| north.submit("--vo atlas -- date +%s%N; sleep 2; date +%s%N")).collect();
    let verdicts = north.list(&format!("explain {}", jobs[15]));
    assert_eq!(verdicts.len(), 3);
    for verdict in verdicts {
        assert!(verdict["fits"] == "later" && text(&verdict["reason"]).contains("/atlas"), "{verdict}");
    }
    assert_eq!(most_at_once(&north, &jobs), 4);
    assert!(north.list("jobs").iter().any(|job| job["site"] != "north"));
    north.say("run --vo atlas --cpus 5 -- true").refused(&["the quota of /atlas allows 4 CPUs"]);
}

#[test]
fn lowering_or_removing_a_quota_ends_nothing_and_hides_nothing() {
    let (mut north, _south) = atlas(["south --cpus 8"], "");
    north.say("quota set atlas/a cpus=4").ok();
    let jobs: Vec<_> = (0..6).map(|_| north.submit("--vo atlas/a -- sleep 60")).collect();
    until(|| running(&north) == 4);
    assert_eq!(north.list("quota set atlas/a cpus=2")[0]["used"]["cpus"], 4);
    north.say(&format!("job cancel {}", jobs[0])).ok();
    north.reconfigure("", "");
    let reason = text(&north.json(&format!("job show {}", jobs[4]))["reason"]);
    assert!(reason.contains("allows 2 CPUs, with 3 CPUs in use"), "{reason}");

    assert_eq!(north.list("quota remove atlas/a")[0]["mode"], "none");
    until(|| running(&north) == 5);
    north.say("vo group remove atlas/a").ok();
    assert_eq!(north.list("quota show atlas")[0]["used"]["cpus"], 5);
    north.say("vo dissolve atlas").ok();
    north.say("submit --vo atlas -- true").refused(&["no VO atlas"]);
    assert_eq!(running(&north), 5);
    jobs.iter().for_each(|job| drop(north.say(&format!("job cancel {job}")).ok()));
}

#[test]
fn a_budget_refunds_what_was_not_used_and_survives_a_restart() {
    let (mut north, []) = atlas([], "");
    north.say("quota set atlas cpu-hours=1.5 --mode none --period 366d").ok();
    north.say("run --vo atlas --time 1h -- true").ok();
    let long = north.submit("--vo atlas --time 1h -- sleep 60");
    north.reconfigure("", "");
    let verdict = &north.list("explain --vo atlas --time 1h")[0];
    assert!(verdict["rule"] == "quota.budget" && verdict["earliest_start"].is_string(), "{verdict}");
    north.say(&format!("job cancel {long}")).ok();
    assert_eq!(north.list("explain --vo atlas --time 1h")[0]["fits"], "now");
}

#[test]
fn a_second_site_gets_what_it_needs_unless_the_split_leaves_it_out() {
    let (north, [south]) = atlas(["south --cpus 8"], "");
    let me = text(&north.json("vo show atlas")["groups"][0]["managers"][0]).replace("north", "south");
    for line in ["quota set atlas cpus=4", "vo site add atlas south"] {
        north.say(line).ok();
    }
    until(|| south.list("quota show").len() == 2);
    south.say("run --vo atlas -- true").refused(&["no member of /atlas"]);
    south.say("quota set atlas cpus=9").refused(&["manager of /atlas"]);
    north.say(&format!("vo manager add atlas {me}")).ok();
    until(|| south.say("run --vo atlas -- true").status == 0);

    south.say("quota split atlas north=1").ok();
    let job = south.submit("--vo atlas --cpus 4 -- true");
    assert_eq!(south.list(&format!("explain {job}"))[0]["rule"], "quota.allowance");
    south.say("quota rebalance atlas").ok();
    assert_eq!(south.json(&format!("job wait {job}"))["state"], "done");
    let allowance =
        |site: usize| north.list("quota show atlas")[0]["allowances"][site]["allowance"]["cpus"].clone();
    until(|| [0, 1].map(allowance) == [2, 2]);
}

#[test]
fn two_vos_with_one_name_are_told_apart() {
    let (north, south) = (Site::serving("north --cpus 1"), Site::serving("south --cpus 8"));
    let ids = [&north, &south].map(|site| text(&site.json("vo create atlas")["id"]));
    south.lend("cpus=8 --vo atlas", &north);
    until(|| north.list("vo list").len() == 3);
    assert!(north.say("vo list").ok().contains(&format!("atlas@{}", &ids[1][..12])));
    south.say("vo site add atlas north").ok();
    until(|| north.list("quota show").len() == 3);
    north.say("run --vo atlas --cpus 2 -- true").refused(&["south: the agreement does not cover"]);
    north.say(&format!("quota set atlas@{} cpus=1", &ids[1][..8])).refused(&["manager"]);
    assert_eq!(north.list("quota set atlas cpus=1")[0]["vo_id"], json!(ids[0]));
}

#[test]
fn borrowed_quota_goes_back_to_its_group_and_to_the_host_newest_first() {
    let (north, [south]) = atlas(["south --cpus 4"], "--preemptible --notice 1s");
    for line in ["quota set atlas/a cpus=1 --mode extensible", "quota set atlas/b cpus=2"] {
        north.say(line).ok();
    }
    let start = |_| {
        Some(north.submit("--vo atlas/a --at south -- echo up; sleep 60"))
            .inspect(|job| north.await_output(job))
            .unwrap()
    };
    let [own, older, newer] = [0, 1, 2].map(start);
    let show = |job: &str| north.json(&format!("job show {job}"));

    north.say("run --vo atlas/b --at north -- true").ok();
    assert_eq!([&show(&newer)["ending"], &show(&older)["state"]], ["preempted", "running"]);
    south.say("run --cpus 3 -- true").ok();
    assert_eq!(
        [&north.json(&format!("job wait {older}"))["ending"], &show(&own)["state"]],
        ["preempted", "running"]
    );

    let waits = south.submit("--cpus 4 -- true");
    assert_eq!(south.list(&format!("explain {waits}"))[0]["rule"], "pool.busy");
    north.say(&format!("job cancel {own}")).ok();
    let endings: Vec<_> =
        settled(&north, &south).iter().map(|contract| text(&contract["receipt"]["ending"])).collect();
    assert_eq!(endings, ["cancelled", "preempted", "preempted"]);
}

#[test]
fn a_site_that_vouched_before_the_first_quota_is_leased_and_its_jobs_count() {
    let (north, [south]) = atlas(["south --cpus 8"], "");
    for line in ["vo lease atlas 2h", "vo site add atlas south", "vo member add atlas *@south"] {
        north.say(line).ok();
    }
    until(|| south.say("run --vo atlas -- true").status == 0);
    south.say("run --vo atlas --time 3h -- true").refused(&["lease to this site is 2h"]);
    let job = south.submit("--vo atlas --cpus 2 -- echo up; sleep 60");
    south.await_output(&job);
    north.say("vo site remove atlas south").ok();
    north.say("quota set atlas cpus=2").ok();
    until(|| north.list("explain --vo atlas")[0]["rule"] == "quota.allowance");
    assert_eq!(north.list("quota show atlas")[0]["used"]["cpus"], 2);
    south.say(&format!("job cancel {job}")).ok();
    north.say("run --vo atlas --cpus 2 -- true").ok();
}

#[test]
fn setting_a_quota_changes_only_what_is_named() {
    let north = Site::serving("north --cpus 2");
    let set = |words: &str| north.list(&format!("quota set north/a {words}")).remove(0);
    set("cpus=4,gpus=2,gpu-hours=10.5 --mode extensible --borrow cpus=1,gpus=1 --lend cpus=2 --period 7d");
    let quota = set("cpus=6");
    assert_eq!([&quota["limit"]["cpus"], &quota["limit"]["gpu_hours"]], [&json!(6), &json!(10.5)]);
    assert_eq!([&quota["mode"], &quota["period_s"]], [&json!("extensible"), &json!(604_800)]);
    assert_eq!([&quota["borrow"]["cpus"], &quota["lend"]["cpus"]], [1, 2]);
    let quota = set("GPUs=Unlimited");
    assert!(quota["limit"]["gpus"].is_null() && quota["limit"]["cpus"] == 6);

    // A cap outlasts a time in which it has no effect, and a new one must have an effect.
    set("cpus=unlimited");
    let shown = north.say("quota show north/a").ok().to_owned();
    assert!(shown.contains("borrow cpus=1,gpus=1 (not in effect); lend cpus=2 (not in effect)"), "{shown}");
    assert_ne!(north.say("quota set north/a --borrow cpus=2").status, 0);
    set("cpus=6 --mode fixed");
    let quota = set("--mode extensible");
    assert_eq!([&quota["borrow"]["cpus"], &quota["lend"]["cpus"]], [1, 2]);

    assert_eq!(set("--mode commitment --borrow unlimited")["borrow"]["cpus"], 6);
    assert_eq!(set("cpus=3")["borrow"]["cpus"], 3);
    assert_eq!(set("cpus=50")["borrow"]["cpus"], 3);
    set("cpus=3 --mode fixed");
    assert_eq!(set("--mode extensible")["borrow"]["cpus"], 3);

    // Changes that are made at once are all kept.
    let all =
        ["jobs=5", "memory=1G", "cpu-hours=9"].map(|one| north.command(&format!("quota set north/a {one}")));
    for child in all.map(|mut command| command.spawn().unwrap()) {
        crate::harness::Said::from(child.wait_with_output().unwrap()).ok();
    }
    let limit = north.list("quota show north/a")[0]["limit"].clone();
    assert_eq!(
        [&limit["jobs"], &limit["memory_bytes"], &limit["cpu_hours"]],
        [&json!(5), &json!(1 << 30), &json!(9.0)]
    );
}
