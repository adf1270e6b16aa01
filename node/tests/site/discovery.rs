//! Finding the rest of a federation, and reaching it.

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Site, text, until};

fn names(site: &Site) -> Vec<String> {
    site.list("peers").iter().map(|peer| text(&peer["name"])).collect()
}

fn peer(site: &Site, name: &str) -> Value {
    site.list("peers").into_iter().find(|peer| peer["name"] == name).unwrap_or_default()
}

#[test]
fn twenty_sites_with_one_invitation_each_agree_unattended_and_need_no_hub() {
    let start = |number| {
        Site::configured(
            &format!("site{number} --cpus 1"),
            "[[standing]]\nsites = ['*']\ngive = 'cpus=1'\ntake = 'cpus=1'",
        )
    };
    let mut hub = start(0);
    let sites: Vec<_> = (1..20).map(start).collect();
    sites.iter().for_each(|site| hub.lend("cpus=1", site));
    let counts = |site: &Site| {
        ["members", "partners", "connected"].map(|key| site.json("status")[key].as_u64().unwrap())
    };
    sites.iter().for_each(|site| until(|| counts(site) == [19; 3]));
    hub.end(Signal::KILL);
    for site in &sites {
        until(|| counts(site) == [19, 19, 18]);
        let states: Vec<_> = site.list("agreement list").iter().map(|one| text(&one["state"])).collect();
        assert_eq!(states, ["active"; 19]);
    }
    assert_eq!(sites[0].say("run --at site19 -- echo $INTERTIE_SITE").ok(), "site19\n");
    let late = start(20);
    sites[7].lend("cpus=1", &late);
    until(|| counts(&late) == [20, 19, 19]);
    until(|| peer(&late, "site3")["round_trip_ms"].as_f64() > Some(0.0));
    let seen = peer(&late, "site3");
    assert!(
        seen["clock_offset_ms"].as_i64().unwrap().abs() < 30_000 && seen["last_contact"].is_string(),
        "{seen}"
    );
    assert_eq!((&seen["version"], &seen["pools"][0]["cpus"]), (&env!("CARGO_PKG_VERSION").into(), &1.into()));
}

#[test]
fn discovery_grants_nothing_and_a_site_that_leaves_is_forgotten() {
    let [north, mid, south] = Site::line(["north --cpus 1", "mid --cpus 1", "south --cpus 8"], "");
    until(|| names(&north) == ["mid", "south"]);
    north.say("run --at south --transit -- true").refused(&["south: there is no agreement"]);
    mid.say("agreement end south").ok();
    until(|| names(&north) == ["mid"] && names(&south) == ["mid"]);
    south.say("agreement propose north --give cpus=1").refused(&["knows no site"]);
}

#[test]
fn a_gateway_passes_jobs_between_two_federations_and_no_cards() {
    let sites = ["far --cpus 1", "north --cpus 1", "gate --gateway", "south --cpus 8"];
    let [far, north, gate, south] = Site::line(sites, "--transit");
    until(|| names(&gate).len() == 3);
    until(|| far.say("run --transit --cpus 4 -- echo $INTERTIE_SITE").stdout == "south\n");
    assert_eq!((names(&north), names(&south)), (vec!["far".into(), "gate".into()], vec!["gate".into()]));
}

#[test]
fn sites_that_speak_only_quic_share_work() {
    let [mut north, south] = ["north --cpus 1", "south --cpus 8"].map(Site::serving);
    north.reconfigure("# transports = [\"tcp\", \"quic\"]", "transports = [\"QUIC\"]");
    north.lend("cpus=1", &south);
    std::fs::write(north.home().join("data"), vec![7; 3 << 20]).unwrap();
    assert_eq!(north.say("run --cpus 2 --input data -- wc -c < data").ok(), "3145728\n");
    assert_eq!(peer(&south, "north")["transport"], "quic");
}

#[test]
fn a_site_whose_card_has_a_dead_address_is_found_where_a_member_has_seen_it() {
    let mut hub = Site::serving("hub --cpus 1");
    hub.reconfigure("# relay = true", "relay = false");
    let [north, _south] = ["north --cpus 1", "south --cpus 8"].map(|flags| {
        let mut site =
            Site::configured(flags, "[[standing]]\nsites = ['*']\ngive = 'cpus=8'\ntake = 'cpus=8'");
        let dead = site.address().replace("127.0.0.1", "127.0.0.2");
        site.reconfigure("advertise = []", &format!("advertise = [\"{dead}\"]"));
        hub.lend("cpus=1", &site);
        site
    });
    until(|| north.say("run --cpus 4 -- echo $INTERTIE_SITE").stdout == "south\n");
    assert_eq!(peer(&north, "south")["transport"], "tcp");
}
