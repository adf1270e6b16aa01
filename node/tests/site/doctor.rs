//! `intertie doctor`, on sites that are broken in each way that it knows.

use rustix::process::Signal;

use crate::harness::{Site, text, until};

/// Of the first finding under that check with that state: its words and its remedy.
#[track_caller]
fn found(site: &Site, check: &str, state: &str) -> String {
    let all = site.list("doctor");
    let one = all.iter().find(|one| one["check"] == check && one["state"] == state);
    let one = one.unwrap_or_else(|| panic!("{check} is not {state}: {all:#?}"));
    format!("{} {}", text(&one["finding"]), text(&one["remedy"]))
}

#[test]
fn a_sound_site_passes_and_each_fault_has_a_remedy_that_works() {
    let (mut north, mut south) = Site::pair("cpus=8");
    north.say("doctor").ok();
    north.shell("chmod 644 site/keys/working.key");
    assert_eq!(north.say("doctor").status, 1);
    let words = found(&north, "keys", "failed");
    north.shell(&words[words.find("chmod").unwrap()..words.find(';').unwrap()]);
    north.say("doctor").ok();

    north.append_config("[[vo]]\nname = 'atlas'");
    assert!(found(&north, "config", "warning").contains("policy reload"));
    north.append_config("[[vo]]\nnmae = 'atlas'");
    assert!(found(&north, "config", "failed").contains("nmae"));
    north.append_config("");
    south.end(Signal::TERM);
    until(|| north.list("peers")[0]["connected"] == false);
    assert!(found(&north, "reachability", "warning").contains("partner south"));

    let address = north.address();
    north.end(Signal::TERM);
    north.say("doctor").ok();
    let squatter = std::net::TcpListener::bind(&address).unwrap();
    assert!(found(&north, "ports", "failed").contains(&address));
    drop(squatter);
    north.shell("echo '{' > site/tokens.json");
    assert!(found(&north, "keys", "failed").contains("tokens.json"));
    north.shell("truncate -s 100 site/store/db; rm site/store/snap*");
    assert!(found(&north, "store", "failed").contains("intertie restore"));
}

#[test]
fn it_finds_a_silent_address_a_missing_sandbox_and_a_missing_batch_system() {
    let mut site = Site::serving(&format!(
        "north --cpus 1 --isolation none --advertise 127.0.0.1:{}",
        crate::cluster::ports(1)
    ));
    assert!(found(&site, "reachability", "warning").contains("advertise"));
    assert!(found(&site, "sandbox", "warning").contains("not isolated"));
    site.end(Signal::TERM);
    site.edit_config("isolation = \"none\"", "isolation = \"sandbox\"");
    site.edit_config("# share = []", "share = ['/no/such/folder']");
    assert!(found(&site, "sandbox", "failed").contains("/no/such/folder"));
    site.edit_config("kind = \"local\"", "kind = 'slurm'");
    site.edit_config("name = \"main\"", "name = 'main'\nhosts = 'one'");
    site.prefix = ["env", "PATH=/nowhere"].map(String::from).into();
    assert!(found(&site, "batch system", "failed").contains("sinfo"));
}

#[test]
fn it_finds_a_partner_whose_clock_is_off() {
    let (north, mut south) = Site::pair("cpus=8");
    if crate::clocks::fake(&mut south, "+300") {
        until(|| north.list("peers")[0]["clock_offset_ms"].as_i64() > Some(200_000));
        assert!(found(&north, "clock", "failed").contains("clock of south"));
    }
}
