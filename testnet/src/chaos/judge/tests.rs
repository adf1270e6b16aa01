//! Each check must fire, and no other with it, on evidence that is sound but for one thing.

use serde_json::json;

use super::*;
use crate::chaos::evidence::{Ledger, runs};
use crate::chaos::plan::Order;

/// North's `again` is lost at south and run anew; then `plain` runs there beside south's own `endless`.
const TRACE: &str = "\
start again south c1 1 10
alive again south c1 1 10
start again south c2 2 11
end again south c2 2 11
start endless south c3 1 12
start plain south c4 1 13
alive endless south c3 1 12
end plain south c4 1 13
";
const AGAIN: usize = 0;
const ENDLESS: usize = 1;
const PLAIN: usize = 2;
const REFUSED: usize = 3;

fn view(state: &str, contract: &str) -> View {
    let reason = (state == "lost").then(|| "its site lost track of it".into());
    View { state: state.into(), reason, contract: Some(contract.into()), ..View::default() }
}

fn sound() -> Evidence {
    let story = |name: &str, home: &str, contract, states: &[&str]| Story {
        order: Order { name: name.into(), home: home.into(), cpus: 2, ticks: Some(1), ..Order::default() },
        id: Some(format!("id-{name}")),
        views: states.iter().map(|state| view(state, contract)).collect(),
        stdout: format!("{name} {contract}\n"),
        ..Story::default()
    };
    let mut stories = vec![
        story("again", "north", "c2", &["running", "waiting", "done"]),
        story("endless", "south", "c3", &["running", "cancelled"]),
        story("plain", "north", "c4", &["waiting", "lost", "done"]),
        story("refused", "north", "", &[]),
    ];
    stories[AGAIN].order.rerun = true;
    (stories[ENDLESS].order.ticks, stories[ENDLESS].cancelled_at) = (None, Some(1));
    let refusal = json!({ "refusals": [{ "rule": "pool.size", "reason": "needs 3 CPUs" }] });
    (stories[REFUSED].id, stories[REFUSED].refusal) = (None, Some(refusal));

    let (runs, blank) =
        (runs(TRACE).unwrap(), Ledger { papers: vec!["agreement".into()], ..Ledger::default() });
    let mut ledgers = BTreeMap::from(["north", "south"].map(|site| (site.to_owned(), blank.clone())));
    for run in &runs {
        let home = if run.job == "endless" { "south" } else { "north" };
        let contract = Contract {
            state: "settled".into(),
            consumer: home.into(),
            provider: "south".into(),
            job: format!("id-{}", run.job),
            attempt: run.attempt,
            permit: Some("permit".into()),
            bytes: run.contract.clone(),
        };
        for site in [home, "south"] {
            ledgers.get_mut(site).unwrap().contracts.insert(run.contract.clone(), contract.clone());
        }
    }
    Evidence {
        cpus: [("north".into(), 2), ("south".into(), 4)].into(),
        stories,
        runs,
        ledgers,
        ..Evidence::default()
    }
}

#[track_caller]
fn fires<T>(check: &str, doctor: impl FnOnce(&mut Evidence) -> T) {
    let mut evidence = sound();
    doctor(&mut evidence);
    let found = judge(&evidence);
    assert!(!found.is_empty() && found.iter().all(|violation| violation.check == check), "{found:?}");
}

fn ledger<'a>(evidence: &'a mut Evidence, site: &str) -> &'a mut Ledger {
    evidence.ledgers.get_mut(site).unwrap()
}

/// North's copy of the contract for `plain`.
fn contract(evidence: &mut Evidence) -> &mut Contract {
    ledger(evidence, "north").contracts.get_mut("c4").unwrap()
}

#[test]
fn sound_evidence_passes() {
    let found = judge(&sound());
    assert!(found.is_empty(), "{found:?}");
}

#[test]
fn a_forgotten_submit_or_cancel_is_found() {
    fires("submit-kept", |e| e.stories[PLAIN].views[2] = view("error `missing`", ""));
    fires("cancel-kept", |e| e.stories[AGAIN].cancelled_at = Some(1));
    fires("cancel-kept", |e| {
        e.stories[ENDLESS].views[1] = View { state: "failed".into(), ..view("lost", "c3") }
    });
}

#[test]
fn a_final_state_that_changes_is_found() {
    fires("final-state", |e| e.stories[PLAIN].views[1] = view("cancelled", "c4"));
    fires("final-state", |e| e.stories[PLAIN].views.insert(2, view("running", "c4")));
    fires("final-state", |e| e.stories[AGAIN].views[1] = view("done", "c1"));
}

#[test]
fn a_result_that_is_not_the_jobs_own_is_found() {
    fires("own-result", |e| e.stories[AGAIN].stdout = "again c1\n".into());
    fires("own-result", |e| e.stories[PLAIN].order.has_input = true);
    fires("own-result", |e| e.stories[PLAIN].order.exit_code = 3);
    fires("own-result", |e| e.stories[PLAIN].views[2] = View { exit_code: Some(1), ..view("failed", "c4") });
    fires("own-result", |e| e.runs[3].has_ended = false);
}

#[test]
fn a_no_without_a_reason_is_found() {
    fires("reasons", |e| e.stories[PLAIN].views[1].reason = None);
    fires("reasons", |e| e.stories[PLAIN].views[2] = view("failed", "c4"));
    for sites in [json!([]), json!([{ "rule": "pool.size", "reason": "" }])] {
        fires("reasons", |e| e.stories[REFUSED].refusal = Some(json!({ "refusals": sites })));
    }
}

#[test]
fn a_job_that_is_left_over_is_found() {
    fires("not-stuck", |e| e.stories[AGAIN].views.truncate(1));
    fires("not-stuck", |e| e.stories[AGAIN].views.truncate(2));
    fires("not-stuck", |e| e.stories[REFUSED].refusal = None);
}

#[test]
fn a_second_start_is_found() {
    fires("once", |e| e.stories[AGAIN].order.rerun = false);
    fires("once", |e| e.runs = runs(&format!("{TRACE}start again south c2 2 14\n")).unwrap());
    fires("once", |e| {
        e.stories[AGAIN].order.cpus = 1;
        e.runs = runs(&TRACE.replace("end again", "alive again south c1 1 10\nend again")).unwrap();
    });
}

#[test]
fn too_many_cpus_at_a_site_or_under_an_agreement_are_found() {
    fires("capacity", |e| e.cpus.insert("south".into(), 3));
    fires("capacity", |e| {
        e.cpus.insert("south".into(), 99);
        e.runs[1].last = 7;
    });
}

#[test]
fn a_start_without_its_permit_is_found() {
    fires("permits", |e| contract(e).permit = None);
    fires("permits", |e| contract(e).job = "id-again".into());
    fires("permits", |e| contract(e).attempt = 2);
    fires("permits", |e| e.runs[3].site = "north".into());
    fires("permits", |e| e.runs = runs(&format!("{TRACE}start refused north c5 1 14\n")).unwrap());
}

#[test]
fn a_ledger_that_is_invalid_open_or_unlike_its_partners_is_found() {
    fires("ledgers-valid", |e| ledger(e, "north").fault = Some("it has no seal".into()));
    fires("ledgers-settled", |e| contract(e).state = "ended".into());
    fires("ledgers-agree", |e| contract(e).bytes.push('0'));
    fires("ledgers-agree", |e| ledger(e, "south").contracts.remove("c4"));
    fires("ledgers-agree", |e| ledger(e, "south").papers.clear());
}

#[test]
fn a_daemon_that_ends_or_panics_is_found() {
    fires("daemons", |e| e.failures.push("the daemon of north ended by itself".into()));
    fires("daemons", |e| e.logs.insert("north".into(), "thread 'main' (7) panicked at site.rs:1:1:".into()));
}

#[test]
fn a_home_job_or_a_site_that_a_full_disk_has_stopped_is_found() {
    fires("serving", |e| e.logs.insert("north".into(), "WARN the disk is nearly full".into()));
    let failed = View { state: "failed".into(), site: Some("north".into()), ..view("lost", "c4") };
    fires("home-unharmed", |e| e.stories[PLAIN].views[2] = failed);
}
