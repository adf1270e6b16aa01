//! `faults`.

use crate::{json, testnet};

#[test]
fn fixed_seeds_break_no_promise_and_every_kind_of_fault_bites() {
    let report = json(testnet().args(["faults", "--seeds", "0..200"]));
    assert_eq!((&report["seeds"], &report["violations"]), (&200.into(), &serde_json::json!([])));
    let kinds =
        ["crashes", "power cuts", "partitions", "silences", "forged proposals", "jobs lost", "refusals"];
    for kind in kinds.into_iter().chain([
        "releases of allowances",
        "reloads",
        "starts at the end of a chain",
        "counter-offers",
        "offers and amendments signed",
        "agreements ended",
        "statements signed",
        "reservations at batch systems",
        "withdrawals from a backend",
        "starts at a partner",
        "starts of a later attempt",
        "bookings refused or called off",
        "launches in a reservation",
        "launches of a part of a split job",
        "set-ups of clusters",
        "new keys",
        "restores",
        "contracts recalled",
        "contracts archived",
        "disks that fill or empty",
        "holds",
        "releases of jobs",
        "holds and releases at a batch system",
        "launches at a partner with extras",
        "launches of a home-bound job",
        "scripts given to a batch system",
    ]) {
        assert!(report["counts"][kind].as_u64() > Some(20), "{kind}: {}", report["counts"]);
    }
}

#[test]
fn a_seed_always_has_the_same_history() {
    let history = |seed| json(testnet().args(["faults", "--history", "--seeds", seed]))["history"].clone();
    assert_eq!(history("7"), history("7"));
    assert_ne!(history("7"), history("8"));
}
