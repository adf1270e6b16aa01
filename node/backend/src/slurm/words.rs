//! What Slurm's own words about a job mean: whether waiting can help it.

use intertie_protocol::{Refusal, RuleName};

/// What `sbatch` says if it finds no nodes for a job. With `--test-only` it also says so while some are only down or reserved.
pub const NO_SUCH_NODES: &str = "Requested node configuration is not available";

/// Parts of the errors of `sbatch` that say nothing about the job itself.
const OF_THE_MOMENT: [&str; 16] = [
    "unable to contact",
    "timed out",
    "temporarily",
    "rate limit",
    "standby",
    "shutting down",
    "try again",
    "zero bytes",
    "connection re",
    "socket error",
    "authentication",
    "credential",
    "munge",
    "i/o error",
    "unexpected message",
    "requested reservation",
];

/// Parts of the errors of `sbatch` about a state of the cluster that passes.
const FOR_NOW: [&str; 8] = [
    "maxsubmit",
    "grpsubmit",
    "maxjobcount",
    "submissions disabled",
    "inactive or drain",
    "node not available",
    "nodes are busy",
    "not available now",
];

/// What it means that `sbatch` has failed with these words. `None` if the controller has not judged the job.
pub(crate) fn of_failure(said: &str) -> Option<Refusal> {
    let lower = said.to_ascii_lowercase();
    let has_any = |parts: &[&str]| parts.iter().any(|part| lower.contains(part));
    if !has_any(&["submission failed:", "allocation failure:"]) || has_any(&OF_THE_MOMENT) {
        return None;
    }
    let noise = ["sbatch failed:", "sbatch: error:", "Batch job submission failed:", "allocation failure:"];
    let words = noise.into_iter().fold(said.to_owned(), |text, noise| text.replace(noise, "\n"));
    let words = words.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join("; ");
    Some(match has_any(&FOR_NOW) {
        true => Refusal::later(RuleName::BatchLater, format!("Slurm does not take it now: {words}"), None),
        false => Refusal::never(RuleName::BatchRefused, format!("Slurm refuses it: {words}")),
    })
}

/// Whether a job that waits for this reason of `squeue` asks for more than any one job may have.
pub(super) fn is_final(reason: &str) -> bool {
    let whole = ["PartitionTimeLimit", "MaxMemPerLimit", "AccountNotAllowed", "QOSNotAllowed"];
    let of_one_job = ["PerJob", "PerNode", "QOSMin"].into_iter().any(|part| reason.contains(part));
    whole.contains(&reason)
        || is_limit(reason) && of_one_job
        || reason.contains("permitted to use this partition")
}

/// Whether the reason is a limit of Slurm's accounting.
pub(super) fn is_limit(reason: &str) -> bool {
    reason.starts_with("QOS") || reason.starts_with("Assoc") || reason.starts_with("Max")
}

/// Whether the reason is a limit on what several jobs may hold together.
pub(super) fn is_shared_limit(reason: &str) -> bool {
    let is_on_size = ["Cpu", "Mem", "Node", "GRES", "Billing"].into_iter().any(|part| reason.contains(part));
    is_limit(reason) && is_on_size && !reason.contains("Min") && !is_final(reason)
}

/// Whether a shorter time limit might have passed.
pub(crate) fn is_about_time(words: &str) -> bool {
    ["Wall", "TimeLimit", "MinutesPerJob", "time limit is invalid"]
        .into_iter()
        .any(|part| words.contains(part))
}

pub fn is_about_association(words: &str) -> bool {
    ["Invalid account", "Invalid qos"].into_iter().any(|part| words.contains(part))
}

#[cfg(test)]
mod tests {
    use intertie_protocol::Outlook;

    use super::*;

    #[test]
    fn only_a_verdict_on_the_job_is_final() {
        let failure = |words: &str| of_failure(&format!("sbatch failed: sbatch: error: {words}"));
        let policy = "Batch job submission failed: Job violates accounting/QOS policy (job submit limit)";
        assert_eq!(
            failure(&format!("QOSMaxCpuPerJobLimit sbatch: error: {policy}")).unwrap().to_string(),
            "Slurm refuses it: QOSMaxCpuPerJobLimit; Job violates accounting/QOS policy (job submit limit) [batch.refused]"
        );
        let full = failure(&format!("AssocMaxSubmitJobLimit sbatch: error: {policy}"));
        assert_eq!(full.unwrap().outlook, Outlook::Later(None));
        assert_eq!(
            failure("Batch job submission failed: Unable to contact slurm controller (connect failure)"),
            None
        );
        assert_eq!(failure("Batch job submission failed: Socket timed out on send/recv operation"), None);
        assert_eq!(of_failure("sbatch gave no answer in 20s"), None);
        let reasons = [
            "QOSMaxCpuPerJobLimit",
            "AssocMaxWallDurationPerJobLimit",
            "QOSGrpCpuLimit",
            "QOSMaxJobsPerUserLimit",
        ];
        assert_eq!(reasons.map(is_final), [true, true, false, false]);
        assert_eq!(reasons.map(is_shared_limit), [false, false, true, false]);
    }
}
