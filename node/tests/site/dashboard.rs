//! The dashboard, in a real browser. `dashboard.py` drives it.

use std::process::Command;

use crate::cluster::Cluster;
use crate::harness::{Said, Site, settled, text, until};
use crate::remote::{Remote, token};

pub(crate) fn has_browser() -> bool {
    crate::has("chromium") && crate::has("playwright")
}

/// Runs one of the scripts that drive the browser.
pub(crate) fn drive(site: &Site, script: &str, scene: &str, words: &[String]) {
    let mut command = Command::new("python3");
    command.arg("-B").arg(format!("{}/tests/site/{script}", env!("CARGO_MANIFEST_DIR"))).args(words);
    command
        .env("INTERTIE", env!("CARGO_BIN_EXE_intertie"))
        .env("INTERTIE_DIR", site.dir())
        .env("SCENE", scene);
    Said::from(command.current_dir(site.home()).output().unwrap()).ok();
}

fn browse(site: &Site, scene: &str, words: &[String]) {
    drive(site, "dashboard.py", scene, words);
}

/// The flags with which a command acts as the user `nobody`, over TLS.
fn as_nobody(site: &Site, remote: &Remote) -> String {
    std::fs::write(site.home().join("token"), token(site, "--user nobody")).unwrap();
    format!("--url {} --ca-file site/api.pem --token-file token", remote.url)
}

/// Starts a job that runs until it is cancelled.
pub(crate) fn start(site: &Site, flags: &str) -> String {
    let job = site.submit(&format!("{flags} -- echo up; sleep 600"));
    site.await_output(&job);
    job
}

fn link(site: &Site, flags: &str) -> String {
    text(&site.json(&format!("{flags} dashboard"))["url"])
}

#[test]
fn a_new_sites_pages_say_what_to_do_and_a_link_works_once() {
    let site = Site::serving("north --cpus 4");
    if has_browser() {
        browse(&site, "empty", &[link(&site, "")]);
    }
    site.edit_config("# dashboard = true", "dashboard = false");
    site.say("policy reload").ok();
    site.say("dashboard").refused(&["dashboard = false"]);
}

#[test]
fn an_admin_signs_a_manager_sets_only_their_own_quota_and_markup_stays_text() {
    if !has_browser() {
        return;
    }
    let [mut north, south, east, west] =
        ["north --cpus 16", "south --cpus 32", "east --cpus 64", "west --cpus 8"].map(Site::serving);
    let remote = Remote::open(&mut north, "");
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
    start(&north, "--vo atlas/production --cpus 6 --time 2h --name reco");
    start(&south, "--at north --cpus 4 --time 1h");
    start(&west, "--at north --cpus 2 --time 150m");
    start(&north, "--at south --cpus 16 --time 1h --name simulation");
    north.submit("--vo atlas/production --cpus 4 --name <img/src/onerror=alert(1)> -- true");
    north.submit("--at north --cpus 8 --time 100m --name merge -- true");
    let managers = link(&north, &as_nobody(&north, &remote));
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

#[test]
fn jobs_are_found_and_read_over_tls_and_the_page_keeps_its_place_and_says_what_it_does() {
    if !has_browser() {
        return;
    }
    let (mut north, _south) = Site::pair("cpus=8");
    let remote = Remote::open(&mut north, "");
    let loud =
        north.submit("--at south --name loud -- seq 20000; printf '<b>broken</b> \\033[31m' >&2; exit 3");
    assert_eq!(north.json(&format!("job wait {loud}"))["state"], "failed");
    let endless = north.submit("--at south --name endless -- printf '%020000d up\\n' 7; sleep 600");
    north.await_output(&endless);
    north.say(&format!("{} submit --hold --name theirs -- true", as_nobody(&north, &remote))).ok();
    north.submit("--hold --name r&d#1 -- true");
    // These make the list longer than a phone's screen.
    for _ in 0..20 {
        north.submit("--hold --name filler -- true");
    }
    north.submit("--hold --name sweep --array 1-20000 -- true");
    let link = link(&north, "");
    assert!(link.starts_with("https://"), "{link}");
    browse(&north, "jobs", &[link]);
    north.say(&format!("job cancel {endless}")).ok();
}

#[test]
fn guests_are_named_and_cancelled_over_tls_and_the_map_has_all_three_agreements() {
    if !has_browser() {
        return;
    }
    let [mut north, south, east] = ["north --cpus 8", "south --cpus 1", "east --cpus 4"].map(Site::serving);
    let remote = Remote::open(&mut north, "");
    north.lend("cpus=8", &south);
    east.lend("cpus=4", &north);
    east.lend("cpus=4", &south);
    let (guest, away) = (start(&south, "--at north --cpus 2 --time 2h"), start(&north, "--at east --cpus 4"));
    south.say("reserve --at north --cpus 3 --time 90m --start +3h").ok();
    north.say("reserve --at north --cpus 1 --time 1h --start +4h --name <b>course").ok();
    let user = text(&north.list("guests")[0]["user"]);
    browse(&north, "guests", &[link(&north, ""), link(&north, &as_nobody(&north, &remote)), user]);

    let reason = text(&south.json(&format!("job wait {guest}"))["reason"]);
    assert!(reason.contains("the <b>roof</b> leaks"), "{reason}");
    let is_on_record =
        |deed: &&serde_json::Value| deed["action"] == "guest.cancel" && deed["via"] == "dashboard";
    assert_eq!(north.list("audit").iter().filter(is_on_record).count(), 2);
    north.say(&format!("job cancel {away}")).ok();
}

#[test]
fn a_batch_systems_pools_load_and_guests_are_shown_and_a_guest_is_taken_out_of_it() {
    let Some(cluster) = has_browser().then(|| Cluster::slurm(3)).flatten() else { return };
    let (north, south) = (cluster.site("north", ""), Site::serving("south --cpus 1"));
    north.lend("cpus=8", &south);
    cluster.sh("sbatch --exclusive --nodelist=n1 --time=90 --output=/dev/null --wrap 'sleep 600'");
    until(|| north.json("status")["pools"][0]["in_use"]["cpus"] == 4);
    let greeting = north.submit("--name greeting --gpus 1 -- echo hello from gpu; exit 4");
    assert_eq!(north.json(&format!("job wait {greeting}"))["exit_code"], 4);
    let guest = start(&south, "--at north --cpus 2 --time 1h");
    // A job can print before the site has noted its id in the batch system.
    until(|| north.list("guests")[0]["batch_job"].is_string());
    let batch_job = text(&north.list("guests")[0]["batch_job"]);
    let node = cluster.sh(&format!("squeue -h -j {batch_job} -o %N"));
    browse(&north, "batch", &[link(&north, ""), batch_job.clone(), node]);

    assert!(text(&south.json(&format!("job wait {guest}"))["reason"]).contains("maintenance"));
    until(|| !cluster.sh("squeue -h -o %i").lines().any(|id| id == batch_job));
}
