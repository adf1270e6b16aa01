//! How a job has ended, from what its wrapper has recorded and what the batch system says.

use std::time::{Duration, Instant};

use intertie_core::SlurmId;
use intertie_host::clock::now;
use intertie_protocol::{Ending, Outcome, Span, Wish};
use intertie_runner::wrapper::NO_NAMESPACES;

use super::Follower;
use crate::script::cpu_time;
use crate::system::{Record, Stage};

/// How long the batch system's last word on a job is waited for, once its wrapper has finished.
const LAST_WORD_WITHIN: Duration = Duration::from_secs(15);

/// The batch system signals the command as well as the wrapper, so the command may end before the wrapper has heard.
fn is_by_signal(ending: Ending) -> bool {
    matches!(ending, Ending::Cancelled | Ending::Signalled(9 | 15) | Ending::Exited(137 | 143))
}

impl Follower<'_> {
    pub(super) async fn conclude(&mut self, mut outcome: Outcome, wish: Wish) -> Outcome {
        // What the site has seen for itself outweighs the record, which a job under a leased account can write.
        if self.job.placement.is_leased && self.started.is_some() {
            outcome.ending = if outcome.ending == Ending::NotStarted { Ending::Lost } else { outcome.ending };
            (outcome.started, outcome.ended) =
                (self.started, outcome.ended.max(self.last_seen_running).min(now()));
        }
        if outcome.ending == Ending::NotStarted {
            return self.explain_no_start(outcome, wish).await;
        }
        let was_killed = outcome.ending == Ending::Lost && self.job.spool.owner().is_some();
        if wish == Wish::Cancel && (is_by_signal(outcome.ending) || was_killed) {
            outcome.ending = Ending::Cancelled;
        }
        if self.batch.capabilities().explains_endings {
            self.agree_with_records(&mut outcome, wish).await;
        } else if outcome.ending == Ending::Cancelled && wish != Wish::Cancel {
            let cause = self.hold.as_deref().unwrap_or("it was evicted or removed");
            (outcome.ending, outcome.note) =
                (Ending::Lost, format!("{} ended it: {cause}", self.batch.capabilities().name()));
        }
        if !self.job.placement.is_leased {
            self.batch.state().finished.insert(self.job.contract, Instant::now());
        }
        outcome
    }

    async fn explain_no_start(&self, mut outcome: Outcome, wish: Wish) -> Outcome {
        let (unfit, job) = (&self.batch.system.manner().unfit, &self.job);
        let mut hosts = self.records().into_iter().flat_map(|record| record.hosts).collect::<Vec<_>>();
        if let Some(at) = outcome.note.find(NO_NAMESPACES).filter(|_| job.order.sandbox) {
            hosts = self.last_records().await.into_iter().flat_map(|record| record.hosts).collect();
            unfit.mark(hosts.first(), &outcome.note[at..], true);
        }
        let is_nodes_fault = hosts.first().is_some_and(|host| unfit.cause(host, job.order.sandbox).is_some());
        let of_node = unfit.refusal(&job.placement.booking, job.order.sandbox).filter(|_| is_nodes_fault);
        if let Some(refusal) = of_node.or(self.obstacle.clone()).filter(|_| wish == Wish::Run) {
            return Outcome::refused(&refusal, outcome.ended);
        }
        // Slurm may keep a failed record of what it has refused, which says less.
        if self.is_refused || outcome.refusal().is_some() {
            outcome.note = self.why_not_started(wish);
        }
        outcome
    }

    /// Only the batch system knows why it has ended a job, and how much CPU time the job's steps have used.
    async fn agree_with_records(&self, outcome: &mut Outcome, wish: Wish) {
        let order = &self.job.order;
        let is_unexplained = is_by_signal(outcome.ending) && wish != Wish::Cancel;
        let may_have_steps =
            !order.sandbox && (!order.parts.is_empty() || self.job.placement.booking.shape.nodes > 1);
        let is_accounted =
            may_have_steps && self.ask(|system, _| Ok(system.counts_cpu_time())).await.unwrap_or(false);
        if !is_unexplained && !is_accounted {
            return;
        }
        let mut records = self.last_records().await;
        records.retain(|record| record.run.is_some());
        if let Some(Record { stage: Stage::Over(Some(ending)), words, .. }) = records.first()
            && is_unexplained
            && *ending != Ending::Lost
        {
            outcome.ending = *ending;
            let notes = [
                format!("{} ended it as {words}", self.batch.capabilities().name()),
                std::mem::take(&mut outcome.note),
            ];
            outcome.note = notes.into_iter().filter(|note| !note.is_empty()).collect::<Vec<_>>().join("; ");
        }
        let mut used = Span::ZERO;
        for job in records.iter().filter(|_| is_accounted).filter_map(|record| record.id.parse().ok()) {
            used = used + cpu_time(self.batch, &self.job.user, SlurmId { job, index: None }).await;
        }
        outcome.cpu_time = outcome.cpu_time.max(used);
    }

    fn records(&self) -> Vec<Record> {
        self.batch.report().jobs.get(&self.job.contract).cloned().unwrap_or_default()
    }

    /// The job's records once the batch system has ended it too, or after a while as they are.
    async fn last_records(&self) -> Vec<Record> {
        let (mut surveys, mut records) = (self.batch.latest.subscribe(), self.records());
        let wait = async {
            while records.is_empty() || records.iter().any(Record::is_live) {
                self.batch.wanted.notify_one();
                surveys.changed().await.ok();
                records = self.records();
                if records.is_empty() {
                    records = self.ask(|system, job| system.find(job)).await.unwrap_or_default();
                    if records.is_empty() {
                        break;
                    }
                }
            }
        };
        tokio::time::timeout(LAST_WORD_WITHIN, wait).await.ok();
        records
    }
}
