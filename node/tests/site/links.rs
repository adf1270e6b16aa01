//! Forecasts of links that `tc` has shaped.

use serde_json::Value;

#[test]
fn forecasts_follow_shaped_links_and_the_broker_avoids_the_slow_one() {
    let Some(said) = crate::namespaces::run("links.sh") else { return };
    let lines: Vec<_> = said.lines().collect();
    assert_eq!(lines[..2], ["east+home", "home+south"], "{said}");
    let [before, after]: [Vec<Value>; 2] = serde_json::from_str(&lines[2..].concat()).unwrap();
    for (links, from, rate) in
        [(&before, "south", 1e6), (&before, "east", 1e7), (&after, "south", 1e7), (&after, "east", 1e6)]
    {
        let link = links.iter().find(|link| link["from"] == from && link["to"] == "home").unwrap();
        let part = link["bytes_per_s"].as_f64().unwrap() / rate;
        eprintln!("{from} is forecast at {part:.3} of {rate} bytes a second");
        assert!((0.8..1.2).contains(&part), "{link}");
    }
    // A partner has shared what it has measured.
    assert!(after.iter().any(|link| link["to"] == "south" && link["bytes_per_s"].is_u64()), "{said}");
}

#[test]
fn large_results_move_over_a_slow_link_and_a_small_one_passes_them() {
    let Some(said) = crate::namespaces::run("slow-link.sh") else { return };
    assert_eq!(said, "small\nmoving\n");
}
