//! Usage, balances, statements, and whole ledgers.

use std::fs;

use crate::harness::{Site, settled, text};

#[test]
fn a_debt_stops_at_the_credit_limit_until_a_statement_says_that_it_is_paid() {
    // A credit for each CPU-second.
    let (north, south) = Site::pair("cpus=8 --price 3600 --credit 21");
    north.say("run --cpus 2 --time 10s -- sleep 1").ok();
    let cost = settled(&north, &south)[0]["receipt"]["cost"].as_i64().unwrap();
    let balances =
        || [&north, &south].map(|site| site.list("ledger balance")[0]["balance"].as_i64().unwrap());
    assert!(cost >= 2_000_000 && balances() == [-cost, cost]);
    let job = north.submit("--cpus 2 --time 10s -- true");
    assert!(north.say(&format!("explain {job}")).ok().contains("allows a debt of 21"));

    let stated = south.json(&format!("ledger statement north --paid {}", cost as f64 / 1e6));
    assert_eq!([&stated["paid"], &stated["statement"]["balance"]], [cost, 0]);
    assert_eq!(north.list("ledger balance")[0]["statement"]["id"], stated["statement"]["id"]);
    north.say(&format!("job wait {job}")).ok();

    north.say("run -- true").ok();
    let usage = |flags| {
        let rows = north.list(&format!("usage {flags}"));
        rows.iter()
            .map(|row| format!("{} {} {}", text(&row["partner"]), text(&row["direction"]), row["contracts"]))
            .collect::<Vec<_>>()
    };
    assert_eq!(usage("--vo north --since 1h"), ["north home 1", "south borrowed 2"]);
    assert_eq!(usage("--partner south --since 2020-01-01"), ["south borrowed 2"]);
    assert!(usage("--until 1h").is_empty() && usage("--vo south").is_empty());
    assert_eq!(
        text(&south.list("usage --per month")[0]["period"]),
        text(&north.list("jobs")[0]["ended"])[..7]
    );
    north.say("usage --since soon").refused(&["is no time"]);
}

#[test]
fn a_budget_holds_jobs_back_once_it_is_drawn() {
    let (north, _south) = Site::pair("cpus=8 --budget cpu-hours=3,period=365d");
    let first = north.submit("--cpus 2 --time 1h -- echo begun; sleep 600");
    north.await_output(&first);
    assert!(north.say("explain --cpus 2 --time 1h").ok().contains("with 2.00 drawn"));
    north.say(&format!("job cancel {first}")).ok();
    north.say("run --cpus 2 --time 1h -- true").ok();
}

#[test]
fn an_exported_ledger_is_valid_only_whole() {
    let (north, south) = Site::pair("cpus=8 --price 3600");
    (1..=3).for_each(|cpus| drop(north.say(&format!("run --cpus {cpus} -- true")).ok()));
    settled(&north, &south);
    north.say("ledger statement south").ok();
    let whole = north.say("ledger export").ok();
    let verify =
        |text: &str| fs::write(south.home().join("file"), text).map(|()| south.json("verify file")).unwrap();
    let found = verify(&whole)["ledger"].clone();
    assert_eq!((&found["contracts"], &found["balances"]), (&3.into(), &north.json("ledger balance")));
    assert_eq!(verify(&format!("\u{feff}\n{}", whole.replace('\n', "\r\n")))["ledger"], found);
    let lines: Vec<_> = whole.lines().collect();
    for index in 0..lines.len() {
        for kept in [[&lines[..index], &lines[index + 1..]], [&lines[..=index], &lines[index..]]] {
            assert_eq!(verify(&kept.concat().join("\n"))["valid"], false, "line {index}");
        }
    }
}
