//! The checks: pure functions from the evidence to what is wrong with it.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use intertie::screen::short;
use serde::Serialize;
use serde_json::Value;

use super::evidence::{Contract, Evidence, Run, Story, View, by_job};
use super::plan::LENT;

#[derive(Debug, Serialize)]
pub(super) struct Violation {
    pub(super) check: &'static str,
    pub(super) what: String,
}

/// Of one job, with its runs in order.
type JobCheck = fn(&Story, &[&Run]) -> Option<String>;
type Check = fn(&Evidence) -> Vec<String>;

const JOB_CHECKS: [(&str, JobCheck); 8] = [
    ("home-unharmed", home_unharmed),
    ("submit-kept", submit_kept),
    ("cancel-kept", cancel_kept),
    ("final-state", final_state),
    ("own-result", own_result),
    ("reasons", reasons),
    ("not-stuck", not_stuck),
    ("once", once),
];

const CHECKS: [(&str, Check); 8] = [
    ("sweeps", super::sweeps::judge),
    ("daemons", daemons),
    ("serving", serving),
    ("capacity", capacity),
    ("permits", permits),
    ("ledgers-valid", ledgers_valid),
    ("ledgers-settled", ledgers_settled),
    ("ledgers-agree", ledgers_agree),
];

pub(super) fn judge(evidence: &Evidence) -> Vec<Violation> {
    let mut violations = Vec::new();
    for (check, apply) in CHECKS {
        violations.extend(apply(evidence).into_iter().map(|what| Violation { check, what }));
    }
    let runs = by_job(&evidence.runs);
    for story in &evidence.stories {
        let (name, id) = (&story.order.name, story.id.as_deref().map_or("no id".into(), short));
        let runs = runs.get(name.as_str()).map_or(&[][..], Vec::as_slice);
        for (check, apply) in JOB_CHECKS {
            violations.extend(
                apply(story, runs).map(|what| Violation { check, what: format!("{name} ({id}) {what}") }),
            );
        }
    }
    violations
}

/// A job at its own site fails only by its own exit status, whatever guests do to the disk.
fn home_unharmed(Story { order, views, .. }: &Story, _: &[&Run]) -> Option<String> {
    let View { state, site, exit_code, reason, .. } = views.last()?;
    let is_harmed =
        state == "failed" && site.as_ref() == Some(&order.home) && *exit_code != Some(order.exit_code);
    is_harmed.then(|| format!("failed at home: {}", reason.as_deref().unwrap_or_default()))
}

fn serving(evidence: &Evidence) -> Vec<String> {
    let is_stop = |line: &&str| ["nearly full", "is full"].iter().any(|words| line.contains(words));
    let logs = evidence.logs.iter();
    logs.filter_map(|(site, log)| Some(format!("{site} stopped serving: {}", log.lines().find(is_stop)?)))
        .collect()
}

fn submit_kept(story: &Story, _: &[&Run]) -> Option<String> {
    let error = story.views.iter().find(|view| view.state.starts_with("error"))?;
    Some(format!("was acknowledged, and later gave the {}", error.state))
}

/// A cancel may come too late for an attempt that has its permit, unless that would never end.
fn cancel_kept(story: &Story, runs: &[&Run]) -> Option<String> {
    let (attempt, state) = (story.cancelled_at?, story.state());
    if let Some(run) = runs.iter().find(|run| run.attempt > attempt) {
        return Some(format!("was cancelled at attempt {attempt}, and started attempt {}", run.attempt));
    }
    let is_ignored = story.order.ticks.is_none() && !matches!(state, "cancelled" | "lost");
    is_ignored.then(|| format!("was cancelled, and is {state}"))
}

fn final_state(story: &Story, _: &[&Run]) -> Option<String> {
    let stands = |old: &View, new: &View| match old.state.as_str() {
        "waiting" | "running" => true,
        "lost" => !new.is_live(),
        _ => old == new,
    };
    let [old, new] = story.views.array_windows().find(|[old, new]| !stands(old, new))?;
    Some(format!("changed from {old:?} to {new:?}"))
}

fn own_result(Story { order, views, stdout, .. }: &Story, runs: &[&Run]) -> Option<String> {
    // A greedy job may end at any point.
    let View { state, contract, exit_code, .. } = views.last().filter(|_| !order.load.is_greedy())?;
    let code = if state == "done" { 0 } else { (*exit_code)? };
    let Some(run) = runs.iter().find(|run| run.has_ended && Some(&run.contract) == contract.as_ref()) else {
        return Some(format!("is {state} with status {code}, but never ran to its end under that contract"));
    };
    if code != order.exit_code {
        return Some(format!("is {state} with status {code}, but exited with {}", order.exit_code));
    }
    let own = format!("{} {}\n{}", order.name, run.contract, if order.has_input { &order.name } else { "" });
    (state == "done" && *stdout != own).then(|| format!("has the output {stdout:?}, but wrote {own:?}"))
}

fn reasons(story: &Story, _: &[&Run]) -> Option<String> {
    if let Some(error) = &story.refusal {
        let says = |text: &Value| text.as_str().is_some_and(|text| !text.is_empty());
        let sites = error["refusals"].as_array().filter(|sites| !sites.is_empty());
        let is_clear =
            sites.is_some_and(|sites| sites.iter().all(|site| says(&site["rule"]) && says(&site["reason"])));
        return (!is_clear).then(|| format!("was turned down without each site's rule and reason: {error}"));
    }
    let is_mute =
        |view: &&View| view.reason.as_deref().unwrap_or("").is_empty() && view.exit_code.unwrap_or(0) == 0;
    let view =
        story.views.iter().filter(is_mute).find(|view| matches!(view.state.as_str(), "failed" | "lost"))?;
    Some(format!("was {} without a reason", view.state))
}

fn not_stuck(story: &Story, _: &[&Run]) -> Option<String> {
    let reason = story.views.last().and_then(|view| view.reason.as_deref()).unwrap_or("no reason is given");
    (!story.is_over()).then(|| format!("is still {} after healing: {reason}", story.state()))
}

fn once(story: &Story, runs: &[&Run]) -> Option<String> {
    runs.array_windows().find_map(|[one, next]| {
        let how = match story.order.rerun {
            false => "started twice without --rerun",
            true if next.first < one.last => "ran twice at once",
            true if next.attempt <= one.attempt => "started again without a new attempt",
            true => return None,
        };
        Some(format!(
            "{how}: at {} and {}, trace lines {} and {}",
            one.site, next.site, one.first, next.first
        ))
    })
}

fn daemons(evidence: &Evidence) -> Vec<String> {
    let panics = evidence.logs.iter().flat_map(|(site, log)| {
        log.lines().filter(|line| line.contains("panicked at")).map(move |line| format!("at {site}: {line}"))
    });
    evidence.failures.iter().cloned().chain(panics).collect()
}

fn stories(evidence: &Evidence) -> BTreeMap<&str, &Story> {
    evidence.stories.iter().map(|story| (story.order.name.as_str(), story)).collect()
}

/// Use only rises at a start, so it is summed at each.
fn capacity(evidence: &Evidence) -> Vec<String> {
    let (stories, mut live, mut found) = (stories(evidence), Vec::new(), Vec::new());
    for run in &evidence.runs {
        let Some(Story { order, .. }) = stories.get(run.job.as_str()) else { continue };
        live.push((run, order));
        live.retain(|(other, _)| other.last >= run.first);
        let here = live.iter().filter(|(other, _)| other.site == run.site).map(|(_, order)| order);
        let all: u64 = here.clone().map(|order| order.cpus).sum();
        let lent: u64 = here.filter(|other| other.home == order.home).map(|order| order.cpus).sum();
        let (site, has) = (&run.site, evidence.cpus.get(&run.site).copied().unwrap_or(0));
        if all > has {
            found.push(format!("{site} has {has} CPUs, and ran {all} at trace line {}", run.first));
        }
        if *site != order.home && lent > LENT {
            found.push(format!(
                "{site} lends {} {LENT} CPUs, and ran {lent} at trace line {}",
                order.home, run.first
            ));
        }
    }
    found
}

/// In the ledger of the job's home, which alone may sign one.
fn permits(evidence: &Evidence) -> Vec<String> {
    let stories = stories(evidence);
    let is_permitted = |run: &Run| {
        let story = stories.get(run.job.as_str())?;
        let Contract { permit, job, provider, attempt, .. } =
            evidence.ledgers.get(&story.order.home)?.contracts.get(&run.contract)?;
        Some(
            permit.is_some()
                && (Some(job), provider, *attempt) == (story.id.as_ref(), &run.site, run.attempt),
        )
    };
    let unpermitted = evidence.runs.iter().filter(|run| is_permitted(run) != Some(true));
    unpermitted
        .map(|run| {
            format!("{} started at {} without a permit, at trace line {}", run.job, run.site, run.first)
        })
        .collect()
}

fn ledgers_valid(evidence: &Evidence) -> Vec<String> {
    let faults = evidence.ledgers.iter().filter_map(|(site, ledger)| Some((site, ledger.fault.as_ref()?)));
    faults.map(|(site, fault)| format!("the ledger of {site}: {fault}")).collect()
}

/// Each with the site that holds it, and its id.
fn contracts(evidence: &Evidence) -> impl Iterator<Item = (&String, &String, &Contract)> {
    let ledgers = evidence.ledgers.iter();
    ledgers.flat_map(|(site, ledger)| ledger.contracts.iter().map(move |(id, contract)| (site, id, contract)))
}

fn ledgers_settled(evidence: &Evidence) -> Vec<String> {
    let open = contracts(evidence).filter(|(.., contract)| contract.state != "settled");
    open.map(|(site, id, contract)| format!("contract {} is still {} at {site}", short(id), contract.state))
        .collect()
}

fn ledgers_agree(evidence: &Evidence) -> Vec<String> {
    let mut found = Vec::new();
    for (site, id, contract) in contracts(evidence) {
        let partner = if *site == contract.consumer { &contract.provider } else { &contract.consumer };
        match evidence.ledgers.get(partner).and_then(|ledger| ledger.contracts.get(id)) {
            None => found.push(format!("{site} has contract {}, and {partner} lacks it", short(id))),
            Some(copy) if copy.bytes != contract.bytes && site < partner => {
                found.push(format!("{site} and {partner} hold different bytes for contract {}", short(id)));
            }
            Some(_) => {}
        }
    }
    for (site, ledger) in &evidence.ledgers {
        let holders = |paper| evidence.ledgers.values().filter(|other| other.papers.contains(paper)).count();
        if ledger.papers.iter().any(|paper| holders(paper) != 2) {
            found.push(format!("{site} has an agreement that its partner does not hold in the same bytes"));
        }
    }
    found
}
