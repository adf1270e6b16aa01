//! Offers, standing rules, amendments and leaving.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Site, text, until};

/// Two members that have only a third as their partner.
fn strangers(rules: [&str; 2]) -> [Site; 3] {
    let hub = Site::serving("hub --cpus 0");
    let (north, south) =
        (Site::configured("north --cpus 1", rules[0]), Site::configured("south --cpus 8", rules[1]));
    [&north, &south].into_iter().for_each(|site| hub.lend("cpus=0", site));
    until(|| north.json("status")["members"] == 2 && south.json("status")["members"] == 2);
    [north, south, hub]
}

/// The one offer or agreement with the partner, once it is in that state.
fn once(site: &Site, partner: &str, state: &str) -> Value {
    let with_it = || {
        site.list("agreement list").into_iter().filter(|one| one["partner"] == partner).collect::<Vec<_>>()
    };
    until(|| matches!(&with_it()[..], [only] if only["state"] == state));
    site.json(&format!("agreement show {partner}"))
}

#[test]
fn rules_agree_on_a_price_within_both_ranges_or_stop_and_say_why() {
    let pays = |range| format!("[[standing]]\nsites = ['south']\ntake = 'unlimited'\ntake_price = '{range}'");
    let [north, south, _hub] = strangers([
        &pays("0.01..0.03"),
        "[[standing]]\nsites = ['north']\ngive = 'unlimited'\ngive_price = '0.04..0.09'",
    ]);
    for (site, partner) in [(&north, "south"), (&south, "north")] {
        let reason = text(&once(site, partner, "rejected")["reason"]);
        assert!(["do not overlap", "0.03", "0.04"].iter().all(|words| reason.contains(words)), "{reason}");
    }
    let deeds = [north.list("audit"), south.list("audit")].concat();
    assert!(deeds.iter().any(|deed| deed["via"] == "standing rule" && deed["action"] == "agreement.reject"));
    north.append_config(&pays("0.02..0.06"));
    north.say("policy reload").ok();
    until(|| north.json("agreement show south")["state"] == "active");
    let terms = &north.json("agreement show south")["take"];
    assert_eq!([&terms["price"]["cpu_hour"], &terms["top_price"]["cpu_hour"]], [40_000, 60_000]);
    north.say("run --cpus 2 --time 1h --max-price 0.07 -- true").refused(&["could cost 0.08 credits"]);
    north.say("run --cpus 2 --time 1h --max-price 0.08 -- true").ok();
}

#[test]
fn an_offer_waits_in_the_inbox_and_is_countered_accepted_amended_and_renewed() {
    let [north, south, _hub] = strangers(["", ""]);
    let offer = north.json("agreement propose south --give cpus=1 --take cpus=8 --for 30d --note hello");
    assert_eq!(offer["state"], "proposed");
    north.say("agreement accept south").refused(&["this site made the offer"]);
    until(|| south.json("status")["inbox"][0]["id"] == offer["id"]);
    assert!(south.say("status").ok().contains("no standing rule names the site"));
    north.say("run --at south -- true").refused(&["no agreement"]);
    let counter = text(&south.json("agreement counter north --give cpus=4 --give-longest 2h")["id"]);
    south.say(&format!("agreement accept {}", text(&offer["id"]))).refused(&["has followed it"]);
    until(|| north.say(&format!("agreement accept {counter}")).status == 0);
    let shown = north.say("agreement show south").ok();
    assert!(
        shown.contains("borrows: at once: cpus=8,")
            && shown.contains("-> cpus=4,")
            && shown.contains("note: hello"),
        "{shown}"
    );
    assert_eq!(once(&south, "north", "active")["id"], counter);
    north.say("run --cpus 6 -- true").refused(&["agreement"]);

    north.say("agreement amend south --take cpus=2").ok();
    until(|| south.say("agreement reject north --reason no").status == 0);
    north.say("run --cpus 4 -- true").ok();
    north.say("agreement renew south --take cpus=6 --for 60d").ok();
    until(|| south.json("agreement show north")["state"] == "proposed");
    south.say("agreement accept north").ok();
    let history = once(&north, "south", "active")["history"].clone();
    let states: Vec<_> = history.as_array().unwrap().iter().map(|version| text(&version["state"])).collect();
    assert_eq!(states, ["rejected", "ended", "rejected", "active"]);
    north.say("run --cpus 6 -- true").ok();
}

#[test]
fn amendments_that_cross_end_in_one_version() {
    let (mut north, mut south) = Site::pair("cpus=8");
    south.end(Signal::KILL);
    north.say("agreement amend south --take cpus=3").ok();
    north.end(Signal::KILL);
    south.start();
    south.say("agreement amend north --give cpus=5").ok();
    north.start();
    let shown = [(&north, "south"), (&south, "north")]
        .map(|(site, other)| move || site.json(&format!("agreement show {other}")));
    until(|| shown.iter().all(|show| show()["history"].as_array().unwrap().len() == 3));
    let accepted = [north.say("agreement accept south").status, south.say("agreement accept north").status];
    assert!(accepted.contains(&0));
    assert_eq!(once(&north, "south", "active")["id"], once(&south, "north", "active")["id"]);
}

#[test]
fn a_site_leaves_a_dead_partner_and_its_guest_finishes_unless_it_leaves_now() {
    for (flags, ending) in [("", "exited"), ("--now", "preempted")] {
        let (mut north, south) = Site::pair("cpus=8 --notice 1s");
        let job = north
            .submit(&format!("--cpus 2 -- echo begun; sleep {}", if flags.is_empty() { 2 } else { 600 }));
        north.await_output(&job);
        north.end(Signal::KILL);
        assert_eq!(south.json(&format!("agreement end north --reason closing {flags}"))["state"], "ended");
        north.start();
        assert_eq!(north.json(&format!("job wait {job}"))["ending"], ending);
        once(&north, "south", "ended");
        north.say("run --cpus 2 -- true").refused(&["south ended it", "closing"]);
    }
}

#[test]
fn a_drain_holds_new_jobs_back_over_a_restart_until_resume() {
    let (north, mut south) = Site::pair("cpus=8");
    south.say("drain --pool spare").refused(&["no pool"]);
    assert_eq!(south.json("drain --pool MAIN --guests"), json!([{ "pool": "main", "guests_only": true }]));
    south.end(Signal::KILL);
    south.start();
    let guest = north.submit("--cpus 2 -- true");
    until(|| north.say(&format!("explain {guest}")).ok().contains("pool main is drained"));
    south.say("run --cpus 2 -- true").ok();
    south.say("drain").ok();
    let own = south.submit("--cpus 2 -- true");
    assert!(text(&south.json(&format!("job show {own}"))["reason"]).contains("the site is drained"));
    assert_eq!(south.json("resume"), json!([]));
    south.say(&format!("job wait {own}")).ok();
    north.say(&format!("job wait {guest}")).ok();
}

#[test]
fn a_rule_leaves_alone_what_an_admin_or_an_invitation_has_signed() {
    let mut south = Site::configured(
        "south --cpus 8",
        "[[standing]]\nsites = ['*']\ngive = 'unlimited'\napproach = false",
    );
    let north = Site::serving("north --cpus 1");
    south.lend("cpus=2 --price 3", &north);
    south.end(rustix::process::Signal::KILL);
    south.start();
    north.say("agreement amend south --take cpus=8 --take-price 0").ok();
    until(|| south.say("status").stdout.contains("an admin has signed"));
    north.say("run --cpus 4 -- true").refused(&["the agreement allows 2 CPUs"]);
    assert_eq!(north.say("agreement propose south --give cpus=1 --price 0,05").status, 2);
    north.say("ledger statement south --paid 1").refused(&["more than"]);
}
