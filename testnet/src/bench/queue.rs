//! What a submission and a completion cost the home daemon while very many jobs wait, for it or for its partner.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Size;
use super::bed::{Bed, await_done, submit};
use super::figure::Figure;
use crate::api::Session;
use crate::member::{Member, eventually};

const BATCH: usize = 256;

/// Returns their ids.
fn fill(home: &Member, job: &Value, count: usize) -> Result<Vec<String>> {
    let (session, mut ids) = (Session::open(home)?, Vec::new());
    for batch in vec![job; count].chunks(BATCH) {
        let mut answer = session.post("job-batches", &json!(batch))?;
        ensure!(answer["error"].is_null(), "a job was refused: {}", answer["error"]);
        ids.extend(serde_json::from_value::<Vec<String>>(answer["ids"].take())?);
    }
    Ok(ids)
}

/// In microseconds of the daemon's CPU time.
fn cost_of_each(home: &Member, count: usize, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let before = home.process()?.cpu_time()?;
    work()?;
    Ok((home.process()?.cpu_time()? - before) * 1e6 / count as f64)
}

fn costs(waiting: usize, timed: usize) -> Result<[f64; 2]> {
    let (bed, job) = (Bed::pair(2)?, json!({ "command": ["true"], "time_s": 60 }));
    let home = bed.home();
    let blockers = [("home", 1), ("partner", 2)]
        .map(|(site, cpus)| submit(home, &json!({ "command": ["sleep", "600"], "at": site, "cpus": cpus })));
    let queued = fill(home, &job, waiting).and_then(|ids| {
        let submitting =
            cost_of_each(home, timed, || (0..timed).try_for_each(|_| submit(home, &job).map(drop)))?;
        Ok((ids, submitting))
    });
    blockers.into_iter().try_for_each(|id| home.text(&["job", "cancel", &id?]).map(drop))?;
    let (ids, submitting) = queued?;
    let steps = ids.get(..timed).context("too few jobs wait")?.iter().rev().step_by(100).rev();
    let completing =
        cost_of_each(home, timed, || { steps }.try_for_each(|id| await_done(home, id).map(drop)))?;
    // Jobs outlive their daemons, and would write in the folder as it is removed.
    for site in &bed.sites {
        site.text(&["drain"])?;
        eventually("the last jobs", || {
            Ok((site.json(&["status"])?["pools"][0]["in_use"]["cpus"] == 0).then_some(()))
        })?;
    }
    Ok([submitting, completing])
}

pub(super) fn run(size: Size) -> Result<Vec<Figure>> {
    let (few, many, timed) = (size.of(10_000), size.of(100_000), size.of(2000));
    let (short, long) = (costs(few, timed)?, costs(many, timed)?);
    let figure = |(index, what)| {
        Figure::new(format!("{what}, {many} waiting"), long[index], "us")
            .beside(few, short[index])
            .ratio_at_most(3.0)
    };
    Ok(["CPU for a submission", "CPU for a completion"].into_iter().enumerate().map(figure).collect())
}
