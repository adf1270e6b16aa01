//! Keeps Slurm and the site in step about the [scripts](crate::site::SlurmId) that no contract follows.

use std::sync::Arc;
use std::time::Duration;

use intertie_protocol::Span;

use super::{Daemon, now};
use crate::backend::User;
use crate::site::{Event, Job, JobState, Site};

const LOOK_EVERY: Duration = Duration::from_secs(2);
const LONGEST_GAP: Duration = Duration::from_secs(60);
/// A script that cannot be taken out of Slurm for so long after its job's end stays there, on hold.
const PATIENCE: Span = Span::days(1);

impl Daemon {
    pub(super) async fn discard(&self, job: &Job) {
        let mut gap = LOOK_EVERY;
        while let Some((id, proxy)) = job.request.slurm_id().zip(self.mandates.proxy(&job.request))
            && let Err(error) = self.backend.discard(User::behind(proxy), id, job.cancelled).await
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
}

/// Cancels the jobs that wait for a contract, and whose scripts their users have cancelled in Slurm.
pub(super) async fn watch(daemon: Arc<Daemon>) {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let Some(is_cancelled) = daemon.backend.cancellations() else { continue };
        let follow_suit = move |site: &mut Site| {
            let is_gone = |job: &&Job| {
                let script = job.request.uid().zip(job.request.slurm_id());
                job.state == JobState::Waiting && script.is_some_and(|(uid, id)| is_cancelled(uid, id))
            };
            let gone: Vec<_> = site.live_jobs().filter(is_gone).map(|job| job.id).collect();
            gone.into_iter().for_each(|id| site.cancel(now(), id));
        };
        daemon.engine.call(follow_suit).await;
    }
}
