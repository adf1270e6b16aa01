//! Why one of the site's jobs waits in Slurm's queue, and whether it would wait there for ever.

use std::collections::BTreeMap;

use intertie_protocol::{Amount, Refusal};

use super::jobs::Job;
use super::text::{number, resource, resources};
use super::view::View;
use super::{Slurm, words};
use crate::backend::User;
use crate::backend::system::Stage;

/// What `sacctmgr` has printed during one survey, by its arguments.
type Answers = BTreeMap<Vec<String>, String>;

impl Slurm {
    /// Fills in the obstacle of each of these jobs.
    pub(super) fn weigh<'a>(&self, jobs: impl Iterator<Item = &'a mut Job>, view: &View) {
        let mut answers = Answers::new();
        for job in jobs {
            let words = &job.record.words;
            job.record.obstacle = if words.starts_with("CONFIGURING") {
                Some(Refusal::later(
                    Refusal::BATCH_SYSTEM_WAITS,
                    "Slurm is still powering up its nodes",
                    None,
                ))
            } else if !matches!(job.record.stage, Stage::Waiting | Stage::Held) {
                None
            } else if self.is_hopeless(job, view, &mut answers) {
                Some(Refusal::never(
                    Refusal::BY_BATCH_SYSTEM,
                    format!("Slurm would never start it: {}", job.reason),
                ))
            } else {
                let reason = format!("a limit of Slurm's holds it back: {}", job.reason);
                words::is_limit(&job.reason)
                    .then(|| Refusal::later(Refusal::BATCH_SYSTEM_WAITS, reason, None))
            };
        }
    }

    fn is_hopeless(&self, job: &Job, view: &View, answers: &mut Answers) -> bool {
        // Slurm gives the reason for only one of the partitions that a job names.
        let [name] = &job.partitions[..] else { return false };
        let Some(partition) = view.partition(Some(name)) else { return words::is_final(&job.reason) };
        match job.reason.as_str() {
            "PartitionNodeLimit" if !partition.node_counts.contains(&job.nodes.into()) => true,
            // Slurm holds such a job itself, and never releases it.
            "BadConstraints" if job.record.stage == Stage::Held => true,
            // These also stand for nodes that are down or reserved.
            "PartitionNodeLimit" | "PartitionConfig" | "BadConstraints" => view.is_whole(partition),
            reason if words::is_shared_limit(reason) => self.exceeds_alone(job, view, answers),
            reason => words::is_final(reason),
        }
    }

    /// Whether the job is larger than what its QOS or its association allows to all their jobs together.
    fn exceeds_alone(&self, job: &Job, view: &View, answers: &mut Answers) -> bool {
        let cluster = view.settings.get("ClusterName");
        let question = match job.reason.starts_with("Assoc") {
            true => format!("assoc cluster={cluster} account={} format=User,Partition,GrpTRES", job.account),
            false => format!("qos name={} format=GrpTRES,MaxTRESPU,MaxTRESPA", job.qos),
        };
        let line =
            format!("sacctmgr --noheader --parsable2 show {question}").split(' ').map(String::from).collect();
        let answer = answers
            .entry(line)
            .or_insert_with_key(|line| self.manner.tools.run(None, line, "").unwrap_or_default());
        let user = User::with_id(job.uid).map(|user| user.name).unwrap_or_default();
        let is_exceeded = |limit: &str| {
            !job.amount.within(resources(limit, Amount::UNLIMITED))
                || resource(limit, "node").and_then(number).is_some_and(|nodes| u64::from(job.nodes) > nodes)
        };
        answer.lines().any(|row| match row.split('|').collect::<Vec<_>>()[..] {
            [owner, partition, limit] if job.reason.starts_with("Assoc") => {
                ["", &user].contains(&owner)
                    && ["", &job.partitions[0]].contains(&partition)
                    && is_exceeded(limit)
            }
            ref limits => limits.iter().copied().any(is_exceeded),
        })
    }
}
