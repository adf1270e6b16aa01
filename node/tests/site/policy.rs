//! A site's own rules, reloading them, and the roles of its users.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Said, Site, arguments, settled, text, until};

/// Puts these lines in force in place of the last such, and waits until the partner knows.
fn rule(host: &Site, lines: &str, partner: &Site, expected: &str) {
    host.append_config(lines);
    host.say("policy reload").ok();
    let verdict = || partner.list("explain --cpus 2 --time 2h").pop().unwrap();
    until(|| verdict()["rule"].as_str().unwrap_or("now") == expected);
}

#[test]
fn each_rule_of_the_host_refuses_with_its_own_reason() {
    let (north, south) = Site::pair("cpus=8");
    let me = text(&north.json("submit -- true")["user"]);
    let closed = jiff::Timestamp::now().as_second() / 3600 % 24 + 6;
    let later = format!("hours = '{}-{}'", closed % 24, (closed + 3) % 24);
    let cases = [
        ("welcome = false", "site.ban"),
        ("pools = []", "site.pools"),
        ("ban_groups = ['north']", "site.ban"),
        ("cap = 'cpus=1'", "site.cap"),
        ("ban_sites = ['NORTH']", "site.ban"),
        ("longest = '1h'", "site.longest"),
        (&format!("ban_users = ['{me}@north']"), "site.ban"),
        ("hours = 'Mon 09:00-10:00'", "site.hours"),
        (&format!("ban_users = ['{me}@elsewhere']"), "now"),
        (&later, "site.hours"),
        ("price = 0.5", "site.price"),
    ];
    for (line, expected) in cases {
        rule(&south, &format!("[[vo]]\nname = '*'\n{line}"), &north, expected);
        assert_eq!(south.list("explain --cpus 2")[0]["fits"], "now", "its own VO under {line}");
    }
    rule(&south, "", &north, "now");
    rule(&north, "[[vo]]\nname = 'north'\nforward = ['east']", &north, "site.forward");
}

#[test]
fn a_guest_pays_the_hosts_price_within_the_agreed_range() {
    let (north, south) = Site::pair("cpus=8 --price 0..5000");
    rule(&south, "[[vo]]\nname = 'north'\nprice = 3600", &north, "now");
    north.say("run --cpus 2 -- sleep 1").ok();
    let cost = settled(&north, &south)[0]["receipt"]["cost"].as_u64().unwrap();
    assert!(cost >= 2_000_000 && cost.is_multiple_of(2000), "{cost}");
}

#[test]
fn a_reload_is_all_or_nothing_and_ends_no_job() {
    let (north, south) = Site::pair("cpus=8");
    let job = north.submit("--cpus 4 -- echo up; sleep 60");
    north.await_output(&job);
    let version = || text(&south.json("status")["policy"]["version"]);
    let first = version();
    south.append_config("[[vo]]\nname = 'north'\ncap = 'cpus=4'\npools = ['other']");
    south.say("policy check").refused(&["site.toml:", "no [[pool]]"]);
    south.say("policy reload").refused(&["nothing has changed", &first]);

    south.append_config("[[vo]]\nname = 'nroth'");
    assert!(south.say("policy check").stderr.contains("names the VO nroth, which this site does not know"));
    south.append_config("[[vo]]\nname = 'north'\ncap = 'cpus=4'");
    let checked = south.json("policy check");
    assert_eq!(
        [&checked["changes"][0]["key"], &checked["changes"][0]["new"]],
        ["vo.north.cap", "\"cpus=4\""]
    );
    assert_eq!(version(), first);
    kill_process(Pid::from_raw(south.pid() as i32).unwrap(), Signal::HUP).unwrap();
    until(|| version() == checked["version"]);
    let verdict = north.list("explain --cpus 2").pop().unwrap();
    assert!(verdict["rule"] == "site.cap" && verdict["earliest_start"].is_string(), "{verdict}");

    rule(&south, "[[vo]]\nname = 'north'\nwelcome = false", &north, "site.ban");
    assert_eq!(north.json(&format!("job show {job}"))["state"], "running");
    south.edit_config("listen = \"127.0.0.1", "listen = \"127.0.0.2");
    south.say("policy reload").refused(&["network.listen", "restart"]);
    north.say(&format!("job cancel {job}")).ok();
}

#[test]
fn users_managers_and_admins_have_their_own_rights() {
    let site = Site::serving("north --cpus 4");
    if !rustix::process::geteuid().is_root() || !site.has_sandbox() {
        return crate::skipped(format_args!("it takes root and a sandbox"));
    }
    fs::set_permissions(site.home(), Permissions::from_mode(0o755)).unwrap();
    let program = site.home().join("intertie");
    assert!(
        Command::new("install").arg(env!("CARGO_BIN_EXE_intertie")).arg(&program).status().unwrap().success()
    );
    let nobody = |line: &str| {
        let mut command = Command::new(&program);
        Said::from(
            command
                .uid(65534)
                .gid(65534)
                .env("INTERTIE_DIR", site.dir())
                .args(arguments(line))
                .output()
                .unwrap(),
        )
    };
    nobody("submit -- true").refused(&["leaves out system accounts"]);
    site.edit_config("# admins = []", "users = ['nobody']\n# admins = []");
    site.say("policy reload").ok();
    let others = site.submit("-- true");
    assert_eq!(
        nobody(&format!("run -- pwd; cat {}/keys/* 2> /dev/null; true", site.dir().display())).ok(),
        "/work\n"
    );
    assert_eq!([nobody("jobs").ok().lines().count(), site.list("jobs").len()], [2, 2]);
    assert_eq!(nobody("contract list").ok().lines().count(), 2);
    for line in ["job show", "job cancel", "job logs", "explain", "contract export"] {
        nobody(&format!("{line} {others}")).refused(&["you have no"]);
    }
    for line in ["invite --give cpus=1", "policy reload", "vo create mine"] {
        nobody(line).refused(&["only the site's admins"]);
    }

    for line in ["vo create atlas", "vo group add atlas/a", "vo manager add atlas/a nobody"] {
        site.say(line).ok();
    }
    for line in ["quota set atlas/a/x cpus=1", "run --vo atlas/a/x -- true"] {
        nobody(line).ok();
    }
    for line in ["quota set atlas/a cpus=9", "vo member add atlas nobody"] {
        nobody(line).refused(&["manager of /atlas,"]);
    }
    nobody("run --vo atlas -- true").refused(&["no member"]);

    site.append_config("[[vo]]\nname = 'atlas'\naccount = 'daemon'");
    site.say("policy check").refused(&["NAME@ID"]);
    site.append_config(&format!(
        "[[vo]]\nname = 'atlas@{}'\naccount = 'daemon'",
        &text(&site.json("vo show atlas")["id"])[..12]
    ));
    site.edit_config("users = ['nobody']", "users = [\"@root\", \"daemon\"]");
    site.say("policy reload").ok();
    nobody("jobs").refused(&["nobody may not use this site"]);
    let job = site.submit("--vo atlas -- touch mark; echo up; sleep 60");
    site.await_output(&job);
    let contract = text(&site.json(&format!("job show {job}"))["contract"]);
    let owner = site.dir().join("jobs").join(contract).join("scratch/work/mark").metadata().unwrap().uid();
    assert_eq!(owner, uzers::get_user_by_name("daemon").unwrap().uid());
    site.say(&format!("job cancel {job}")).ok();
}

#[test]
fn a_renamed_pool_stays_drained() {
    let mut north = Site::serving("north --cpus 8");
    north.say("drain --pool main").ok();
    north.reconfigure("name = \"main\"", "name = \"second\"");
    north.edit_config("name = \"second\"", "name = \"third\"");
    assert!(north.say("explain").ok().contains("pool second is drained"));
    north.say("policy reload").ok();
    assert!(north.say("explain").ok().contains("pool third is drained"));
    north.say("resume --pool third").ok();
    north.say("run -- true").ok();
}

#[test]
fn the_jobs_of_a_renamed_pool_still_count() {
    let mut north = Site::serving("north --cpus 8");
    let first = north.submit("--cpus 8 -- echo begun; sleep 600");
    north.await_output(&first);
    north.edit_config("name = \"main\"", "name = \"other\"");
    north.say("policy reload").ok();
    let second = north.submit("--cpus 8 -- true");
    for _ in 0..2 {
        assert!(north.json(&format!("job show {second}"))["contract"].is_null());
        assert_eq!(north.json("status")["pools"][0]["in_use"]["cpus"], 8);
        north.reconfigure("", "");
    }
    north.say(&format!("job cancel {first}")).ok();
    north.say(&format!("job wait {second}")).ok();
}
