//! Home jobs, and each with why it waits.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::jobs::JobView;
use intertie_api_types::site::VerdictView;
use intertie_protocol::{Size, Span};
use maud::{Markup, Render, html};
use serde::Deserialize;
use serde_json::Value;

use super::parts::{Shown, done, fields, frame, gather, link, state, table, tabs, text, time};
use crate::api::access::Who;
use crate::api::{Answer, Params, State, jobs, requests};
use crate::screen::{clipped, short};
use crate::tokens::Right;

#[derive(Deserialize)]
pub(super) struct Asked {
    state: Option<String>,
    after: Option<String>,
}

fn row(job: &JobView) -> Markup {
    html! {
        td { (link("jobs", &job.id)) } td { (text(clipped(&job.title()))) } td { (state(job.state.as_str())) }
        td { (text(clipped(&job.user))) } td { (job.group) } td { (job.sites().unwrap_or_default()) } td { (job.cpus) }
        td { (time(&job.submitted)) } td.faint { (text(clipped(job.reason.as_deref().unwrap_or_default()))) }
    }
}

pub(super) async fn list(daemon: State, caller: Who, Params(asked): Params<Asked>) -> Shown {
    let (chosen, is_first) = (asked.state.as_deref().unwrap_or("all"), asked.after.is_none());
    let read = |paging| jobs::list(daemon.clone(), caller.clone(), Params(paging));
    let (jobs, older) =
        gather(asked.after, |job: &JobView| ["all", job.state.as_str()].contains(&chosen), read).await?;
    let none = html! {
        @if chosen == "all" && is_first && older.is_none() {
            "No jobs yet. Run one with " code { "intertie run -- hostname" } ", and it appears here."
        } @else { "No such jobs" @if older.is_some() { " among the newest" } "." }
    };
    let headings =
        ["Job", "Name or command", "State", "User", "Group", "Site", "CPUs", "Submitted", "Reason"];
    let body = html! {
        (tabs("State", "#/jobs?state=", ["all", "waiting", "running", "done", "failed", "cancelled", "lost", "partial"], chosen))
        (table(&headings, jobs.iter().map(row), none))
        @if let Some(older) = older { a href={ "#/jobs?state=" (chosen) "&after=" (older) } { "Older jobs" } }
    };
    frame(&daemon, &caller, "jobs", if caller.is_admin { "Jobs" } else { "Your jobs" }, body)
}

fn verdict(one: &VerdictView) -> Markup {
    html! {
        td { (one.site) } td { (state(&one.fits)) }
        td { @if let Some(start) = one.earliest_start.as_ref().filter(|_| one.fits == "later") { (time(start)) } }
        td { code { (text(one.rule.as_deref().unwrap_or_default())) } } td { (text(&one.reason)) }
    }
}

pub(super) async fn show(daemon: State, caller: Who, Path(typed): Path<String>) -> Shown {
    let Json(job) = jobs::look(&daemon, jobs::find(&daemon, &caller, Right::Read, &typed)?).await?;
    let Json(verdicts) = requests::explain(daemon.clone(), caller.clone(), Path(typed)).await?;
    let memory = job.memory_bytes.map(|bytes| format!(",memory={}", Size(bytes))).unwrap_or_default();
    let asked = format!("cpus={}{memory},gpus={} for {}", job.cpus, job.gpus, Span::seconds(job.time_s));
    let facts = fields([
        ("State", Some(state(job.state.as_str()))),
        ("Reason", job.reason.as_ref().map(text)),
        ("Id", Some(html! { code { (job.id) } })),
        ("Command", Some(html! { code { (text(job.command_line())) } })),
        ("User", Some(text(format!("{} of {}", job.user, job.group)))),
        ("Asked for", Some(text(asked))),
        ("Site", job.sites().map(text)),
        ("Through", job.via.as_ref().map(text)),
        ("Contract", job.contract.as_ref().map(|id| link("contracts", id))),
        ("Submitted", Some(time(&job.submitted))),
        ("Planned start", job.planned_start.as_ref().map(time)),
        ("Started", job.started.as_ref().map(time)),
        ("Ended", job.ended.as_ref().map(time)),
        ("Exit status", job.exit_code.as_ref().map(Render::render)),
    ]);
    let over =
        html! { "The job is over. " code { "intertie job logs " (short(&job.id)) } " prints what it wrote." };
    let body = html! {
        (facts)
        h2 { "Site by site" }
        (table(&["Site", "Fits", "Earliest start", "Rule", "Reason"], verdicts.iter().map(verdict), over))
        @if !job.is_over() {
            form data-to={ "/dashboard/jobs/" (job.id) "/cancel" } data-confirm="Cancel this job?" { button { "Cancel the job" } }
        }
    };
    frame(
        &daemon,
        &caller,
        "jobs",
        &format!("Job {}", job.name.clone().unwrap_or_else(|| short(&job.id))),
        body,
    )
}

pub(super) async fn cancel(daemon: State, caller: Who, id: Path<String>) -> Answer<Value> {
    let Json(job) = jobs::cancel(daemon, caller, id).await?;
    let outcome = if job.is_over() { job.state.as_str() } else { "being cancelled" };
    done(format!("Job {} is {outcome}.", short(&job.id)), format!("#/jobs/{}", job.id))
}
