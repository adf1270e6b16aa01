//! Virtual private clusters, and their hooks.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Site, text, until};
use crate::reservations::{instant, reserve, shown};

/// Its hooks note what they are told, wait while the file `stall` exists, and fail while `fail-PHASE` does.
const NOTED: &str = r#"
[[resource]]
name = "accounts"
names = "guest[1-3]"
[[profile]]
name = "noted"
start_pad = "5s"
end_pad = "20s"
needs = [{ resource = "accounts", count = 2 }]
setup = [["sh", "-c", "cat >>told; while [ -e stall ]; do sleep 0.1; done; ! [ -e fail-setup ]"]]
teardown = [["sh", "-c", "cat >>told; ! [ -e fail-teardown ]"]]
[[profile]]
name = "closed"
sites = ["west"]
"#;

fn told(site: &Site) -> Vec<Value> {
    let lines = fs::read_to_string(site.dir().join("told")).unwrap_or_default();
    lines.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn phases(site: &Site) -> Vec<String> {
    told(site).iter().map(|data| text(&data["phase"])).collect()
}

#[test]
fn a_teardown_follows_an_end_a_failed_set_up_and_a_crash() {
    let (north, mut south) = (Site::serving("north --cpus 1"), Site::configured("south --cpus 8", NOTED));
    south.lend("cpus=8", &north);
    north.say("reserve --at south --cpus 1 --profile gold").refused(&["it offers noted"]);
    north.say("reserve --at south --cpus 1 --profile closed").refused(&["profile.access"]);
    let await_end = |id: &str, south: &Site| {
        until(|| north.list("reservation list").is_empty() && south.list("cluster list").is_empty());
        shown(&north, id)
    };

    let id = reserve(&north, "--at south --cpus 2 --time 1s --profile noted");
    assert_eq!(await_end(&id, &south)["state"], "over");
    let data = &told(&south)[0];
    assert_eq!(data["resources"]["accounts"]["values"], json!(["guest1", "guest2"]));
    assert_eq!([&data["home"], &data["cpus"]], [&json!("north"), &json!(2)]);

    fs::write(south.dir().join("fail-setup"), "").unwrap();
    let failed = await_end(&reserve(&north, "--at south --cpus 2 --profile noted"), &south);
    assert!(failed["state"] == "failed" && text(&failed["reason"]).contains("the hook sh"), "{failed}");

    assert!(south.dir().join("clusters/noted.failed-setup.log").exists());
    fs::rename(south.dir().join("fail-setup"), south.dir().join("stall")).unwrap();
    let id = reserve(&north, "--at south --cpus 2 --profile noted");
    until(|| told(&south).len() == 5);
    south.end(Signal::KILL);
    south.start();
    assert_eq!(await_end(&id, &south)["state"], "failed");
    assert_eq!(phases(&south), ["setup", "teardown"].repeat(3));
}

#[test]
fn nodes_are_held_back_until_their_teardown_works() {
    let mut site = Site::configured("north --cpus 2", NOTED);
    fs::write(site.dir().join("fail-teardown"), "").unwrap();
    let id = reserve(&site, "--cpus 2 --profile noted");
    until(|| !told(&site).is_empty());
    site.say(&format!("reservation cancel {id}")).ok();
    until(|| site.list("cluster list")[0]["state"] == "held-back");
    site.end(Signal::KILL);
    site.start();
    site.say("reserve --cpus 1 --start +1d").refused(&["pool.busy"]);
    let release = format!("cluster release {}", text(&site.list("cluster list")[0]["id"]));
    site.say(&release).refused(&["still held back"]);
    fs::remove_file(site.dir().join("fail-teardown")).unwrap();
    site.say(&release).ok();
    site.say("run --cpus 2 -- true").ok();
}

#[test]
fn an_overrun_teardown_goes_on_and_its_ids_reach_no_other_cluster() {
    let config = r#"
        [[resource]]
        name = "vlan"
        ids = "7"
        [[profile]]
        name = "stuck"
        start_pad = "1s"
        end_pad = "1s"
        needs = [{ resource = "vlan", during = "run" }]
        teardown = [["sleep", "60"], ["touch", "swept"]]
    "#;
    let site = Site::configured("north --cpus 2", config);
    let first = reserve(&site, "--cpus 1 --profile stuck --time 1s");
    let start = instant(&shown(&site, &first)["end"]) + jiff::SignedDuration::from_secs(10);
    let second = reserve(&site, &format!("--cpus 1 --profile stuck --start {start}"));
    until(|| site.list("reservation list").is_empty());
    assert!(text(&shown(&site, &second)["reason"]).contains("not free in time"));
    assert!(site.dir().join("swept").exists());
}

#[test]
fn two_clusters_are_set_up_in_turn_and_cannot_reach_each_other() {
    if !rustix::process::geteuid().is_root() {
        return crate::skipped(format_args!("it needs root"));
    }
    let Some(said) = crate::namespaces::run("clusters-apart.sh") else { return };
    let (clusters, jobs) = said.split_once("\n--\n").unwrap();
    let [one, other] = serde_json::from_str::<[Value; 2]>(clusters).unwrap();
    assert_eq!(one["start"], other["start"]);
    assert!(instant(&one["setup"]).duration_since(instant(&other["setup"])).abs().as_secs() >= 5);
    for resource in ["vlan", "addresses"] {
        let [own, others] = [&one, &other].map(|cluster| cluster["resources"][resource].as_array().unwrap());
        assert!(!own.is_empty() && own.iter().all(|value| !others.contains(value)), "{said}");
    }
    let lines: Vec<_> = jobs.lines().collect();
    let (opened, rest) = lines.split_at(2);
    for time in opened {
        assert!(instant(&json!(time)).duration_since(instant(&one["start"])).as_secs() < 2, "{said}");
    }
    let hooks = ["begin", "end", "begin", "end"];
    assert_eq!(
        rest,
        [&hooks[..], &["reached, and sees: note", "not reached, and sees:", "left: 0"]].concat()
    );
}
