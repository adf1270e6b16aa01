//! Two sites that take no connections, each in a network namespace that leads only to a third.

#[test]
fn two_sites_that_refuse_connections_run_a_job_through_a_relay() {
    let Some(said) = crate::namespaces::run("relay.sh") else { return };
    let lines: Vec<_> = said.lines().collect();
    assert_eq!((lines[0], lines[1]), (lines[2], "south"), "{said}");
    let peers: serde_json::Value = serde_json::from_str(&lines[3..].concat()).unwrap();
    assert_eq!([&peers[1]["name"], &peers[1]["transport"]], ["south", "relay"]);
}
