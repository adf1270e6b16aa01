//! Keeps Slurm and the site in step about the [scripts](intertie_core::SlurmId) that no contract follows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use intertie_backend::{Standing, User};
use intertie_core::{Event, Job, JobState, Site, SlurmId, command};
use intertie_host::clock::now;
use intertie_protocol::{JobId, Span};

use super::Daemon;

const LOOK_EVERY: Duration = Duration::from_secs(3);
const LONGEST_GAP: Duration = Duration::from_secs(60);
/// A script that cannot be taken out of Slurm for so long after its job's end stays there, on hold.
const PATIENCE: Span = Span::days(1);

impl Daemon {
    fn owner_of(&self, job: &Job) -> Option<User> {
        self.mandates.proxy(&job.request).map(User::behind)
    }

    pub(super) async fn discard(&self, job: &Job) {
        let mut gap = LOOK_EVERY;
        while let Some((id, user)) = job.request.slurm_id().zip(self.owner_of(job))
            && let Err(error) = self.backend.discard(&user, id, job.cancelled).await
        {
            tracing::warn!("cannot cancel Slurm's job {id}: {:?}", format!("{error:#}"));
            if job.state.ended().is_none_or(|ended| ended + PATIENCE < now()) {
                break;
            }
            tokio::time::sleep(gap).await;
            gap = (gap * 2).min(LONGEST_GAP);
        }
        self.engine.event(Event::Discarded(job.id)).await;
    }

    /// Cancels in Slurm the whole array that the job is a task of. One by one, each task's end would let another start.
    pub(crate) async fn cancel_array_in_slurm(&self, task: &Job) -> Result<()> {
        let Some((id, user)) = task.request.slurm_id().zip(self.owner_of(task)) else { return Ok(()) };
        self.backend.discard(&user, SlurmId { index: None, ..id }, true).await
    }
}

/// One of each user's jobs, and that user's scripts that have no contract, with the attempt that each waits for.
type Waiting = BTreeMap<u32, (Job, Vec<(SlurmId, JobId, u32)>)>;

fn waiting(site: &Site) -> Waiting {
    let mut all = Waiting::new();
    for job in site.scripts().filter(|job| job.state == JobState::Waiting) {
        if let Some((uid, id)) = job.request.uid().zip(job.request.slurm_id()) {
            all.entry(uid).or_insert_with(|| (job.clone(), vec![])).1.push((id, job.id, job.next_attempt()));
        }
    }
    all
}

/// Follows what users do with `scancel` and `scontrol release` to scripts that have no contract.
pub(super) async fn watch(daemon: Arc<Daemon>) {
    loop {
        let (mut asked, mut jobs) = (Vec::new(), Vec::new());
        for (job, scripts) in daemon.engine.query(waiting).await.into_values() {
            if let Some(user) = daemon.owner_of(&job) {
                asked.push((user, scripts.iter().map(|(id, ..)| *id).collect()));
                jobs.extend(scripts);
            }
        }
        let standings = daemon.backend.inspect(&asked).await;
        let follow_suit = move |site: &mut Site| {
            for ((_, id, attempt), standing) in jobs.into_iter().zip(standings) {
                let is_current = || site.job(id).is_some_and(|job| job.next_attempt() == attempt);
                match standing {
                    Standing::Cancelled if is_current() => site.execute(now(), command::Cancel(id)),
                    Standing::Loose if is_current() => drop(site.execute(now(), command::SetHeld(id, false))),
                    _ => {}
                }
            }
        };
        daemon.engine.call(follow_suit).await;
        tokio::time::sleep(LOOK_EVERY).await;
    }
}
