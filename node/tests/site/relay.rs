//! Two sites that take no connections, each in a network namespace that leads only to a third.

use std::process::Command;

use crate::harness::Said;

#[test]
fn two_sites_that_refuse_connections_run_a_job_through_a_relay() {
    let confined = || {
        let mut command = Command::new("unshare");
        command.args([
            "--map-root-user",
            "--net",
            "--mount",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
        ]);
        command
    };
    let probe = confined().args(["ip", "link", "add", "one", "type", "veth"]).output();
    if !probe.is_ok_and(|output| output.status.success()) {
        return crate::skipped(format_args!("it needs user and network namespaces, and `ip`"));
    }
    let folder = tempfile::tempdir().unwrap();
    let mut script = confined();
    script.args(["timeout", "300", "bash", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/site/relay.sh")]);
    let said =
        Said::from(script.arg(env!("CARGO_BIN_EXE_intertie")).current_dir(&folder).output().unwrap()).ok();
    let lines: Vec<_> = said.lines().collect();
    assert_eq!((lines[0], lines[1]), (lines[2], "south"), "{said}");
    let peers: serde_json::Value = serde_json::from_str(&lines[3..].concat()).unwrap();
    assert_eq!([&peers[1]["name"], &peers[1]["transport"]], ["south", "relay"]);
}
