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
        "changes of the room on a disk",
        "holds",
        "releases of jobs",
        "launches at a partner with extras",
        "launches of a home-bound job",
        "scripts given to a batch system",
        "scripts taken back from a batch system",
    ]) {
        assert!(report["counts"][kind].as_u64() > Some(20), "{kind}: {}", report["counts"]);
    }
}

/// Each seed has once broken a promise, for the cause beside it. A change to what seeds pick makes them harmless.
#[test]
fn seeds_that_have_found_a_fault_break_no_promise() {
    for (seed, cause) in [
        ("3100004600", "a crash between a home-bound job's receipt and its countersignature left it placed"),
        ("3100009429", "the same crash put a job that may rerun into the queue twice"),
        ("3100004491", "a script that its site had ended was said to be cancelled"),
        ("3100002725", "a restored site in between passed a wish on without its permit, for ever"),
        ("6000001580", "jobs were planned before those of a removed pool were counted"),
        ("6000024853", "a site in between granted what a reload had forbidden while it asked the next"),
        ("6000101751", "a reservation whose only pool was ruled out made the site panic"),
        ("7000014328", "a site counted as idle while it was taking a script out of the queue"),
        ("8000003012", "a site sent a paper that it did not store, since it had one like it"),
        ("8000003615", "a reservation named a version of its charter that its home had not kept"),
        ("8000025976", "a home job was planned on nodes that a firm guest, long held up, was about to take"),
        ("9000090243", "a split job of which one part ran while it was being moved was not called partial"),
        ("19000004491", "a job never went back to pools that had refused it, while it had another"),
        ("20000010501", "a job kept asking under an agreement with no credit left, and under no other"),
        ("20000054254", "a job that was refused for credit kept the jobs behind it from being offered"),
        ("21000055280", "a cancelled array with a lost task counted as failed, and then turned out done"),
        ("22000030690", "a booking that a batch system's load had moved back counted against its agreement"),
        ("22000078313", "a contract's evidence lacked the certificate of the site that had sublet it"),
        ("22000087681", "a site that had left a VO gave the permits of a split job in it"),
        ("23000036556", "a job kept leaving its batch system's queue for a pool that would never take it"),
    ] {
        let report = testnet().args(["faults", "--seeds", seed]).output().unwrap();
        assert!(report.status.success(), "{cause}: {}", String::from_utf8_lossy(&report.stdout));
    }
}

#[test]
fn a_seed_always_has_the_same_history() {
    let history = |seed| json(testnet().args(["faults", "--history", "--seeds", seed]))["history"].clone();
    assert_eq!(history("7"), history("7"));
    assert_ne!(history("7"), history("8"));
}
