//! Users' own scripts that are on hold in Slurm, and that no contract follows. Their users may still act on them there.

use std::time::Instant;

use anyhow::Result;
use intertie_core::SlurmId;
use intertie_protocol::Ending;

use super::{SHOWN_FOR, command, find};
use crate::User;
use crate::batch::Batch;
use crate::system::{Record, Stage};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// It is on hold, or Slurm could not be asked.
    Unchanged,
    Cancelled,
    /// Its user has released it, or Slurm has forgotten it. A contract would find out how it has ended.
    Loose,
}

pub(crate) async fn inspect(batch: &Batch, scripts: &[(User, Vec<SlurmId>)]) -> Vec<Standing> {
    let (begun, mut is_whole, mut all) = (Instant::now(), true, Vec::new());
    // `scancel` leaves no record of a task that has never been released, while one that has run stays in sight for a while.
    let were_just_held = batch.state().inspected.is_some_and(|at| at.elapsed() < SHOWN_FOR);
    let standing = |(id, record): (&SlurmId, Option<Record>)| match record {
        Some(Record { stage: Stage::Held, .. }) => Standing::Unchanged,
        Some(Record { stage: Stage::Over(Some(Ending::Cancelled)), run: None, .. }) => Standing::Cancelled,
        None if id.index.is_some() && were_just_held => Standing::Cancelled,
        _ => Standing::Loose,
    };
    for (user, ids) in scripts {
        match find(batch, user, ids.clone()).await {
            Ok(records) => all.extend(ids.iter().zip(records).map(standing)),
            Err(_) => {
                is_whole = false;
                all.extend(ids.iter().map(|_| Standing::Unchanged));
            }
        }
    }
    // One that has run without a contract will vanish too, and must not then be taken for cancelled.
    if is_whole && !all.contains(&Standing::Loose) {
        batch.state().inspected = Some(begun);
    }
    all
}

pub(crate) async fn discard(batch: &Batch, user: &User, id: SlurmId, even_if_started: bool) -> Result<()> {
    let name = id.to_string();
    if id.index.is_some() {
        // This gives the task a record of its own. Without one it would vanish, and a dependency on it count as met.
        command(batch, user, &["scontrol", "uhold", &name]).await.ok();
    }
    let line = ["scancel", "--quiet", &name, "--state=PENDING"];
    let cancelled = command(batch, user, &line[..if even_if_started { 3 } else { 4 }]).await;
    batch.wanted.notify_one();
    let is_waiting = |record: &Record| record.is_live() && record.run.is_none();
    match cancelled {
        // With a state to match, `scancel` fails for a job that is gone.
        Err(_)
            if !even_if_started && !find(batch, user, vec![id]).await?.iter().flatten().any(is_waiting) =>
        {
            Ok(())
        }
        other => other,
    }
}
