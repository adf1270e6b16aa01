//! Why one of the site's jobs waits in Slurm's queue, and whether it would wait there for ever.

use std::collections::BTreeMap;

use intertie_protocol::{Refusal, RuleName};

use super::cluster::Partition;
use super::jobs::Job;
use super::text::{quantity, resource};
use super::view::View;
use super::{Slurm, words};
use crate::User;
use crate::system::Stage;

/// What `sacctmgr` has printed during one survey, by its arguments.
type Answers = BTreeMap<Vec<String>, String>;

impl Slurm {
    /// Fills in the obstacle of each of these jobs.
    pub(super) fn weigh<'a>(&self, jobs: impl Iterator<Item = &'a mut Job>, view: &View) {
        let mut answers = Answers::new();
        for job in jobs {
            let words = &job.record.words;
            job.record.obstacle = if words.starts_with("CONFIGURING") {
                Some(Refusal::later(RuleName::BatchLater, "Slurm is still powering up its nodes", None))
            } else if !matches!(job.record.stage, Stage::Waiting | Stage::Held) {
                None
            } else if self.is_hopeless(job, view, &mut answers) {
                Some(Refusal::never(
                    RuleName::BatchRefused,
                    format!("Slurm would never start it: {}", job.reason),
                ))
            } else {
                let reason = format!("a limit of Slurm's holds it back: {}", job.reason);
                words::is_limit(&job.reason).then(|| Refusal::later(RuleName::BatchLater, reason, None))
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
            reason if words::is_shared_limit(reason) => self.exceeds_alone(job, partition, view, answers),
            reason => words::is_final(reason),
        }
    }

    /// Whether the job is larger than what its QOS or its association allows to all their jobs together.
    fn exceeds_alone(&self, job: &Job, partition: &Partition, view: &View, answers: &mut Answers) -> bool {
        let mut ask = |question: String| {
            let line = format!("sacctmgr --noheader --parsable2 show {question}")
                .split(' ')
                .map(String::from)
                .collect();
            answers
                .entry(line)
                .or_insert_with_key(|line| self.manner.tools.run(None, line, "").unwrap_or_default())
                .clone()
        };
        if job.reason.starts_with("Assoc") {
            let (cluster, user) =
                (view.settings.get("ClusterName"), User::with_id(job.uid).map(|user| user.name));
            let rows =
                ask(format!("assoc cluster={cluster} account={} format=User,Partition,GrpTRES", job.account));
            return rows.lines().any(|row| match row.split('|').collect::<Vec<_>>()[..] {
                [owner, only_in, limits] => {
                    (owner.is_empty() || Some(owner) == user.as_deref())
                        && ["", &partition.name].contains(&only_in)
                        && exceeds(job, limits)
                }
                _ => false,
            });
        }
        let mut of = |qos: &String| ask(format!("qos name={qos} format=GrpTRES,MaxTRESPU,MaxTRESPA,Flags"));
        let (mut first, mut second) = (partition.qos.as_ref().map(&mut of).unwrap_or_default(), of(&job.qos));
        if second.contains("OverPartQOS") {
            (first, second) = (second, first);
        }
        // For each kind of limit, that of the first QOS comes before that of the second on the same resource.
        let column = |row: &str, index| row.trim().split('|').nth(index).unwrap_or_default().to_owned();
        (0..3).any(|index| exceeds(job, &format!("{},{}", column(&first, index), column(&second, index))))
    }
}

/// Whether the job asks for more than a list of limits allows. A limit of zero only pauses an account.
fn exceeds(job: &Job, limits: &str) -> bool {
    let is_over = |(name, asked): (&str, &str)| {
        let read = |text| quantity(name, text);
        resource(limits, name)
            .and_then(read)
            .zip(read(asked))
            .is_some_and(|(most, asked)| most > 0 && asked > most)
    };
    job.tres.split(',').filter_map(|item| item.split_once('=')).any(is_over)
}
