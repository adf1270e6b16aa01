//! Ganglia's dumps, a real gmond, and what a site makes of them.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::process::Command;

use serde_json::json;

use crate::harness::{Site, until};

#[test]
fn every_public_dump_is_read() {
    let Some(data) = crate::public_data("ganglia") else { return };
    let site = Site::new("north");
    for dump in fs::read_dir(&data).unwrap() {
        let hosts = site.list(&format!("hosts {}", dump.unwrap().path().display()));
        assert!(
            !hosts.is_empty()
                && hosts
                    .iter()
                    .all(|host| host["cpus"].as_u64() > Some(0) && host["speed_mhz"].as_u64() > Some(0)),
            "{hosts:?}"
        );
    }
    let sums = site.list(&format!("hosts {}/alexdean-gmetad-1-filter-summary.xml", data.display()));
    assert_eq!(
        [&sums[3]["name"], &sums[3]["up"], &sums[3]["speed_mhz"]],
        [&json!("Grid1"), &json!(8), &json!(2494)]
    );
}

#[test]
fn a_broken_dump_is_refused_with_its_line() {
    let site = Site::new("north");
    let deep = format!("<GANGLIA_XML>\n{}", "<GRID>".repeat(100_000));
    for (dump, cause) in [
        ("<GANGLIA_XML>\n<CLUSTER>", "line 2: it ends"),
        (&deep, "line 2: elements are nested"),
        ("<html>", "no <GANGLIA_XML>"),
    ] {
        fs::write(site.home().join("dump"), dump).unwrap();
        site.say("hosts dump").refused(&["dump", cause]);
    }
}

#[test]
fn a_live_gmond_is_read() {
    let Some(usual) =
        fs::read_to_string("/etc/ganglia/gmond.conf").ok().filter(|_| crate::cluster::is_installed("gmond"))
    else {
        return crate::skipped(format_args!("it needs gmond (Debian: ganglia-monitor)"));
    };
    let (site, port) = (Site::new("north"), crate::cluster::ports(8));
    // The package's own channels are multicast, so only its metrics are taken.
    let modules = usual.split_once("\nmodules {").unwrap().1.split_once("\n}").unwrap().0;
    let metrics =
        ["cpu_num", "cpu_speed", "load_one"].map(|name| format!("metric {{ name = {name} }}\n")).concat();
    let channel = format!("{{ bind = 127.0.0.1 port = {port} }}");
    let config = format!(
        "globals {{ daemonize = no setuid = no override_hostname = \"node1.example.org\" override_ip = \"127.0.0.1\" }}\n\
         cluster {{ name = test }}\nudp_send_channel {{ host = 127.0.0.1 port = {port} }}\nudp_recv_channel {channel}\n\
         tcp_accept_channel {channel}\nmodules {{{modules}\n}}\ncollection_group {{ collect_every = 1 time_threshold = 1\n{metrics}}}"
    );
    fs::write(site.home().join("gmond.conf"), config).unwrap();
    let mut gmond = Command::new("timeout")
        .args(["100", "/usr/sbin/gmond", "--foreground", "--conf"])
        .arg(site.home().join("gmond.conf"))
        .spawn()
        .unwrap();
    let host = || site.json(&format!("hosts 127.0.0.1:{port}"))[0].clone();
    until(|| host()["cpus"].is_u64() && host()["load"].is_f64());
    assert_eq!([&host()["name"], &host()["up"]], [&json!("node1.example.org"), &json!(1)]);
    crate::harness::signal(&gmond, rustix::process::Signal::TERM);
    gmond.wait().unwrap();
}

#[test]
fn hosts_that_are_down_are_not_advertised_and_faster_idle_ones_are_preferred() {
    let site = |name: &str, mhz: u32, load: u32| {
        let host = |name, silent| {
            let metrics = [("cpu_num", 4), ("cpu_speed", mhz), ("load_one", load)]
                .map(|(name, value)| format!("<METRIC NAME='{name}' VAL='{value}'/>"));
            format!("<HOST NAME='{name}.example.org' TN='{silent}' TMAX='20'>{}</HOST>", metrics.concat())
        };
        let (dump, gmond) = (
            format!("<GANGLIA_XML><CLUSTER>{}{}</CLUSTER></GANGLIA_XML>", host("n1", 79), host("n2", 80)),
            TcpListener::bind("127.0.0.1:0").unwrap(),
        );
        let mut site = Site::new(&format!("{name} --cpus 4"));
        site.edit_config("# nodes = 1", "hosts = 'n[1-2]'");
        site.edit_config(
            "# ganglia = \"localhost:8649\"",
            &format!("ganglia = '{}'", gmond.local_addr().unwrap()),
        );
        std::thread::spawn(move || {
            gmond.incoming().take(20).for_each(|peer| peer.unwrap().write_all(dump.as_bytes()).unwrap())
        });
        site.start();
        site
    };
    let (north, partners) = (
        Site::serving("north --cpus 1"),
        [site("slow", 1000, 0), site("fast", 2000, 1), site("crowded", 3000, 16)],
    );
    partners.iter().for_each(|partner| partner.lend("unlimited", &north));
    until(|| north.list("peers").iter().all(|peer| peer["free"]["cpus"] == 4));
    assert_eq!(partners[2].json("status")["pools"][0]["unusable"], "n2");
    assert_eq!(north.say("run --cpus 2 -- echo $INTERTIE_SITE").ok(), "fast\n");
}
