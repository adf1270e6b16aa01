//! The dashboard, in a real browser. `dashboard.py` drives it.

use std::process::Command;

use crate::harness::{Said, Site, settled, text, until};
use crate::remote::token;

fn browse(site: &Site, scene: &str, links: &[String]) {
    let mut command = Command::new("python3");
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/site/dashboard.py")).arg(scene).args(links);
    command.env("INTERTIE", env!("CARGO_BIN_EXE_intertie")).env("INTERTIE_DIR", site.dir());
    Said::from(command.current_dir(site.home()).output().unwrap()).ok();
}

fn link(site: &Site, flags: &str) -> String {
    text(&site.json(&format!("{flags} dashboard"))["url"])
}

#[test]
fn a_new_sites_pages_say_what_to_do_and_a_link_works_once() {
    let site = Site::serving("north --cpus 4");
    if crate::has("chromium") && crate::has("playwright") {
        browse(&site, "empty", &[link(&site, "")]);
    }
    site.edit_config("# dashboard = true", "dashboard = false");
    site.say("policy reload").ok();
    site.say("dashboard").refused(&["dashboard = false"]);
}

#[test]
fn an_admin_signs_a_manager_sets_only_their_own_quota_and_markup_stays_text() {
    if !crate::has("chromium") || !crate::has("playwright") {
        return;
    }
    let [mut north, south, east, west] =
        ["north --cpus 16", "south --cpus 32", "east --cpus 64", "west --cpus 8"].map(Site::serving);
    let remote = crate::remote::Remote::open(&mut north, "");
    south.lend("cpus=24 --take cpus=8 --price 36", &north);
    north.lend("cpus=4 --take cpus=8", &west);
    south.lend("cpus=8", &east);
    until(|| {
        east.say("agreement propose north --give cpus=32 --take cpus=4 --for 90d --note <b>spring</b>").status
            == 0
    });
    west.say("agreement amend north --give cpus=8,memory=1500M").ok();
    for line in [
        "vo create atlas",
        "vo create cms",
        "vo manager add atlas nobody",
        "quota set atlas cpus=12",
        "quota set atlas/production cpus=8,memory=150000M,cpu-hours=1000",
        "quota set cms cpus=6",
        "run --at south --cpus 8 --name <script> -- sleep 1",
        "reserve --at north --cpus 8 --time 90m --start +3h --name workshop",
    ] {
        north.say(line).ok();
    }
    settled(&north, &south);
    let start =
        |site: &Site, flags: &str| site.await_output(&site.submit(&format!("{flags} -- echo up; sleep 300")));
    start(&north, "--vo atlas/production --cpus 6 --time 2h --name reco");
    start(&south, "--at north --cpus 4 --time 1h");
    start(&west, "--at north --cpus 2 --time 150m");
    start(&north, "--at south --cpus 16 --time 1h --name simulation");
    north.submit("--vo atlas/production --cpus 4 --name <img/src/onerror=alert(1)> -- true");
    north.submit("--at north --cpus 8 --time 100m --name merge -- true");
    std::fs::write(north.home().join("token"), token(&north, "--user nobody")).unwrap();
    let managers = link(&north, &format!("--url {} --ca-file site/api.pem --token-file token", remote.url));
    browse(&north, "busy", &[text(&north.json("dashboard --local")["url"]), managers]);

    until(|| east.list("agreement list").iter().all(|one| one["state"] == "active"));
    let cpus = |group| north.list(&format!("quota show {group}"))[0]["limit"]["cpus"].clone();
    assert_eq!([cpus("atlas/production"), cpus("cms")], [7, 6]);
    assert_eq!(north.list("quota show atlas/production")[0]["limit"]["memory_bytes"], 150_000_u64 << 20);
    until(|| {
        west.list("agreement list").iter().any(|one| one["take"]["cpus"] == 5 && one["state"] == "rejected")
    });
    assert!(west.list("agreement list").iter().any(|one| one["give"]["memory_bytes"] == 1500 << 20));
    let is_on_record = |deed: &serde_json::Value| deed["who"] == "nobody" && deed["via"] == "dashboard";
    assert_eq!(north.list("audit").iter().filter(|deed| is_on_record(deed)).count(), 1);
    for site in [&north, &south, &west] {
        site.list("jobs")
            .iter()
            .rev()
            .for_each(|job| drop(site.say(&format!("job cancel {}", text(&job["id"])))));
    }
}
