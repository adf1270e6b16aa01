//! Home jobs, and each with why it waits.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::jobs::JobView;
use intertie_api_types::site::VerdictView;
use intertie_protocol::{Size, Span};
use maud::{Markup, html};
use serde_json::Value;

use super::parts::{Shown, done, fields, frame, gather, link, state, table, text, time};
use super::printed;
use super::search::Search;
use crate::api::access::Who;
use crate::api::arrays::{self, Which};
use crate::api::finding::find;
use crate::api::{Answer, Params, State, jobs, requests};
use crate::screen::{clipped, short};
use crate::tokens::Right;

const HEADINGS: [&str; 9] =
    ["Job", "Name or command", "State", "User", "Group", "Site", "CPUs", "Submitted", "Reason"];
const TASKS_SHOWN: usize = 20;

fn row(job: &JobView) -> Markup {
    html! {
        td { (link("jobs", &job.id)) } td { (text(clipped(&job.title()))) } td { (state(job.state.as_str())) }
        td { (text(clipped(&job.user))) } td { (job.group) } td { (job.sites().unwrap_or_default()) } td { (job.cpus) }
        td { (time(&job.submitted)) } td.faint { (text(clipped(&job.summary()))) }
    }
}

/// The job that these words name as an id. It may be a task of an array, or older than a listing reaches.
async fn named(daemon: &State, caller: &Who, words: &str) -> Option<JobView> {
    let id = find(daemon, caller, Right::Read, words).ok()?;
    jobs::look(daemon, id).await.ok().map(|Json(job)| job)
}

pub(super) async fn list(daemon: State, caller: Who, Params(search): Params<Search>) -> Shown {
    let read = |paging| jobs::list(daemon.clone(), caller.clone(), Params(paging));
    let is_wanted = |job: &JobView| search.lets_through(job) && search.finds(job);
    let (mut jobs, older) = gather(search.after.clone(), is_wanted, read).await?;
    if search.after.is_none()
        && let Some(job) = named(&daemon, &caller, &search.words).await
        && search.lets_through(&job)
        && jobs.iter().all(|listed| listed.id != job.id)
    {
        jobs.insert(0, job);
    }
    let none = html! {
        @if search.is_for_all() && search.after.is_none() && older.is_none() {
            "No jobs yet. Run one with " code { "intertie run -- hostname" } ", and it appears here."
        } @else { "No such jobs" @if older.is_some() { " among the newest" } "." }
    };
    let body = html! {
        (search.form(caller.is_admin))
        (table(&HEADINGS, jobs.iter().map(row), none))
        @if let Some(older) = older { a href=(search.older(&older)) { "Older jobs" } }
    };
    frame(&daemon, &caller, "jobs", if caller.is_admin { "Jobs" } else { "Your jobs" }, body)
}

/// The status as a shell would give it, and how the job ended unless it exited by itself.
fn exit_status(job: &JobView) -> Option<Markup> {
    Some(text(match (job.exit_code, job.ending.as_deref()?) {
        (Some(code), "exited") => code.to_string(),
        (Some(code), ending) => format!("{code} ({ending})"),
        (None, ending) => format!("none ({ending})"),
    }))
}

fn verdict(one: &VerdictView) -> Markup {
    html! {
        td { (one.site) } td { (state(&one.fits)) }
        td { @if let Some(start) = one.earliest_start.as_ref().filter(|_| one.fits == "later") { (time(start)) } }
        td { code { (text(one.rule.as_deref().unwrap_or_default())) } } td { (text(&one.reason)) }
    }
}

pub(super) async fn show(daemon: State, caller: Who, Path(typed): Path<String>) -> Shown {
    let Json(job) = jobs::look(&daemon, find(&daemon, &caller, Right::Read, &typed)?).await?;
    let Json(verdicts) = requests::explain(daemon.clone(), caller.clone(), Path(typed)).await?;
    let undone = match job.tasks {
        Some(_) => {
            let which = Params(Which { undone: true, ..Which::default() });
            Some(arrays::tasks(daemon.clone(), caller.clone(), Path(job.id.clone()), which).await?.0.items)
        }
        None => None,
    };
    let memory = job.memory_bytes.map(|bytes| format!(",memory={}", Size(bytes))).unwrap_or_default();
    let asked = format!("cpus={}{memory},gpus={} for {}", job.cpus, job.gpus, Span::seconds(job.time_s));
    let facts = fields([
        ("State", Some(state(job.state.as_str()))),
        ("Exit status", exit_status(&job)),
        ("Reason", job.reason.as_ref().map(text)),
        ("Tasks", job.tasks.map(|tasks| text(tasks.words()))),
        ("Array", job.index.and(job.array.as_ref()).map(|id| link("jobs", id))),
        ("Dependency", job.dependency.as_ref().map(text)),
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
    ]);
    let printed = printed::both(&daemon, &caller, &job).await;
    let body = html! {
        (facts)
        @if let Some(tasks) = undone {
            h2 { "The first tasks that are not done" }
            (table(&HEADINGS, tasks.iter().take(TASKS_SHOWN).map(row), html! { "There are none at the beginning of the array." }))
        }
        @if !verdicts.is_empty() {
            h2 { "Site by site" }
            (table(&["Site", "Fits", "Earliest start", "Rule", "Reason"], verdicts.iter().map(verdict), html! {}))
        }
        @if !job.is_over() {
            form data-to={ "/dashboard/jobs/" (job.id) "/cancel" } data-confirm="Cancel this job?" { button { "Cancel the job" } }
        }
        (printed)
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
