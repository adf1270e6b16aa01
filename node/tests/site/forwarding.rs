//! Jobs that cross several agreements, and the choice among partners.

use std::fs;

use serde_json::json;

use crate::harness::{Site, text, until};

#[test]
fn a_job_with_transit_runs_two_hops_away_and_the_middle_holds_both_contracts() {
    let [north, mid, south] =
        Site::line(["north --cpus 1", "mid --cpus 1", "south --cpus 8"], "--transit --price 36");
    until(|| north.say("explain --cpus 4 --transit --at south").stdout.contains("nothing stands"));
    north
        .say("run --cpus 4 -- true")
        .refused(&["south: it is reached only through mid, which --transit allows"]);
    fs::write(north.home().join("data"), "text").unwrap();
    let said = north.say(
        "run --cpus 4 --transit --input data --output copy -- cp data copy; sleep 1; echo $INTERTIE_SITE",
    );
    assert_eq!(
        (said.ok().as_str(), fs::read_to_string(north.home().join("copy")).unwrap().as_str()),
        ("south\n", "text")
    );
    assert_eq!([&north.list("jobs")[0]["site"], &north.list("jobs")[0]["via"]], ["south", "mid"]);

    until(|| mid.list("contract list").iter().all(|contract| contract["state"] == "settled"));
    let mut parties: Vec<_> = mid
        .list("contract list")
        .iter()
        .map(|one| [text(&one["consumer"]), text(&one["provider"])])
        .collect();
    parties.sort();
    assert_eq!(parties, [["mid", "south"], ["north", "mid"]]);
    let [owed, owes] = [0, 1].map(|partner| mid.list("ledger balance")[partner]["balance"].as_i64().unwrap());
    assert!(owed >= 40_000 && owed + owes == 0, "{owed} and {owes}");
    for site in [&north, &south] {
        let contract = text(&site.list("contract list")[0]["id"]);
        fs::write(site.home().join("export"), site.say(&format!("contract export {contract}")).ok()).unwrap();
        assert_eq!(site.json("verify export")["contract"]["path"], json!(["north", "mid", "south"]));
    }

    south.say("drain").ok();
    let explained = north.say("explain --cpus 4 --transit").ok();
    assert!(explained.contains("mid: south: the site is drained"), "{explained}");
}

#[test]
fn on_a_ring_of_ten_full_sites_a_proposal_dies_out() {
    let flags: [_; 10] = std::array::from_fn(|number| format!("site{number} --cpus 1"));
    let ring = Site::line(flags.each_ref().map(String::as_str), "--transit");
    ring[9].lend("unlimited --transit", &ring[0]);
    let blockers = ring.each_ref().map(|site| site.submit("-- sleep 600"));
    // Four hops each way, which leaves out the site opposite.
    until(|| ring[0].list("explain --transit").len() == 9);
    let job = ring[0].submit("--transit -- echo $INTERTIE_SITE");
    let verdicts = ring[0].list(&format!("explain {job}"));
    assert!(
        verdicts.iter().all(|verdict| verdict["fits"] == "later" && verdict["site"] != "site5"),
        "{verdicts:?}"
    );
    let furthest = verdicts.iter().find(|verdict| verdict["site"] == "site4").unwrap();
    assert!(text(&furthest["reason"]).starts_with("site1: site2: site3: site4: "), "{furthest}");
    ring[0].say("run --transit --at site5 -- true").refused(&["no partner passes jobs on to it"]);
    assert!(ring.iter().all(|site| site.list("contract list").len() == 1));
    ring[7].say(&format!("job cancel {}", blockers[7])).ok();
    assert_eq!(ring[0].json(&format!("job wait {job}"))["site"], "site7");
    ring.iter().zip(blockers).for_each(|(site, job)| drop(site.say(&format!("job cancel {job}"))));
}

#[test]
fn the_rule_of_choice_picks_the_partner() {
    let [mut home, dear, cheap] = ["home --cpus 1", "dear --cpus 16", "cheap --cpus 4"].map(Site::serving);
    dear.lend("unlimited --price 2", &home);
    cheap.lend("unlimited --price 1", &home);
    let place = |home: &Site| {
        until(|| home.list("peers").iter().all(|peer| peer["free"]["cpus"] == peer["pools"][0]["cpus"]));
        home.say("run --cpus 2 -- echo $INTERTIE_SITE").ok()
    };
    assert_eq!(place(&home), "dear\n");
    home.reconfigure("# choice = \"soonest\"", "choice = \"cheapest\"");
    assert_eq!(place(&home), "cheap\n");
    dear.say("run --at home -- sleep 2").ok();
    until(|| home.list("ledger balance")[1]["lent"]["contracts"] == 1);
    home.reconfigure("choice = \"cheapest\"", "choice = \"favours\"");
    assert_eq!(place(&home), "dear\n");
}
