//! Each mistake gives one message, which says what to do.

use std::net::TcpListener;

use rustix::process::Signal;

use crate::harness::{Site, until};

#[test]
fn a_mistake_in_the_config_gives_file_line_and_hint() {
    let cases = [
        ("cpus = 2", "cpsu = 2", "did you mean `cpus`?"),
        ("cpus = 2", "cpus = 0", "1 to 16777216 CPUs"),
        ("cpus = 2", "cpus = \"two\"", "whole number"),
        ("cpus = 2", "cpus =\u{a0} 2", "no-break or other special space (U+00A0)"),
        ("# recall = \"4h\"", "recall = “4h”", "typographic quote"),
        ("[[pool]]", "[pool]", "[[pool]]"),
        ("# half_life = \"7d\"", "half_life = \"1m\"", "at least"),
        ("[jobs]", "[job]", "did you mean `jobs`?"),
        ("# recall = \"4h\"", "recall = 4h", "double quotes"),
        ("# recall = \"4h\"", "recall = \"soon\"", "1h30m"),
        ("# lend = \"50%\"", "lend = \"150%\"", "0% to 100%"),
    ];
    let site = Site::new("north --cpus 2");
    let path = site.dir().join("site.toml");
    let sound = std::fs::read_to_string(&path).unwrap();
    for (old, new, hint) in cases {
        let line = sound.lines().position(|line| line == old).unwrap() + 1;
        site.edit_config(old, new);
        site.say("serve").refused(&[&format!("site.toml:{line}:"), new, hint]);
        std::fs::write(&path, &sound).unwrap();
    }
}

#[test]
fn a_config_saved_on_windows_is_read() {
    let mut site = Site::new("north --cpus 2 --memory 4G");
    site.edit_config("\"4G\"", "\" 6 gib \"");
    let path = site.dir().join("site.toml");
    let text = std::fs::read_to_string(&path).unwrap().replace('\n', "\r\n");
    std::fs::write(path, format!("\u{feff}{text}")).unwrap();
    site.start();
    assert_eq!(site.json("status")["pools"][0]["memory_bytes"], 6u64 << 30);
}

#[test]
fn a_port_in_use_and_a_daemon_that_is_down() {
    let mut site = Site::serving("north --cpus 1");
    site.say("serve").refused(&["already serves"]);
    site.say("init again").refused(&["already holds a site"]);
    let address = site.address();
    site.end(Signal::KILL);
    site.say("status").refused(&["not running", "serve"]);
    site.say("--dir elsewhere jobs").refused(&["no site in", "intertie init"]);
    let _taken = TcpListener::bind(&address).unwrap();
    site.say("serve").refused(&[&address, "in use", "`listen`"]);
}

#[test]
fn an_invitation_works_once_whole_and_in_time() {
    let [north, south, east] = ["north", "south", "east"].map(Site::serving);
    let brief = north.json("invite --give cpus=1 --expires 1s");
    let line = north.say("invite --give cpus=1").ok().trim().to_owned();
    south.say(&format!("join {}", &line[..line.len() - 9])).refused(&["damaged", "copy the whole line"]);
    let swapped = if &line[400..401] == "A" { "B" } else { "A" };
    south.say(&format!("join {}{swapped}{}", &line[..400], &line[401..])).refused(&["damaged"]);
    north.say(&format!("join {line}")).refused(&["at the other site"]);

    let wrapped = format!("{}\r\n {}", &line[..70], &line[70..]);
    assert!(south.command("join").arg(wrapped).output().unwrap().status.success());
    for site in [&south, &east] {
        site.say(&format!("join {line}")).refused(&["already been used", "a new one"]);
    }
    let expires: jiff::Timestamp = brief["expires"].as_str().unwrap().parse().unwrap();
    until(|| jiff::Timestamp::now() > expires);
    east.say(&format!("join {}", brief["invitation"].as_str().unwrap())).refused(&["expired"]);
    assert_eq!([&north, &east].map(|site| site.list("agreement list").len()), [1, 0]);
}

#[test]
fn a_request_that_no_site_can_ever_serve_gives_each_reason() {
    let (north, _south) = Site::pair("cpus=3");
    north
        .say("run --cpus 4 -- true")
        .refused(&["north: needs 4 CPUs", "south: needs 4 CPUs; the agreement allows 3"]);
    north.say("submit --gpus 1 -- true").refused(&["needs 1 GPU"]);
    north.say("submit --time 30d -- true").refused(&["allows 7d"]);
    north.say("submit --output ../up -- true").refused(&["relative path"]);
    assert_eq!(north.json("submit --cpus 4 -- true")["error"]["refusals"][1]["rule"], "agreement.at-once");
    assert_eq!(north.say("submit --time soon -- true").status, 2);
    assert!(north.list("jobs").is_empty());
}

#[test]
fn a_local_time_is_refused_under_a_zone_that_is_not_understood() {
    let site = Site::serving("north --cpus 2");
    let under_zone =
        |line| crate::harness::Said::from(site.command(line).env("TZ", "Europe/Berlim").output().unwrap());
    for line in ["reserve --cpus 1 --time 5m --start 09:00", "submit --begin 16:00 -- true"] {
        let said = under_zone(line);
        assert!(said.status != 0 && said.stderr.contains("TZ=Europe/Berlim names no time zone"), "{said:?}");
    }
    under_zone("reserve --cpus 1 --time 5m --start +2h").ok();
}

#[test]
fn no_command_waits_for_ever_on_a_daemon_that_is_stopped() {
    let site = Site::serving("north --cpus 2");
    let daemon = rustix::process::Pid::from_raw(site.pid() as i32).unwrap();
    rustix::process::kill_process(daemon, Signal::STOP).unwrap();
    for command in ["status", "doctor", "submit -- true"].map(|line| site.command(line).spawn().unwrap()) {
        let said = crate::harness::Said::from(command.wait_with_output().unwrap());
        assert!(said.status == 1 && format!("{said:?}").contains("SIGCONT"), "{said:?}");
    }
}
