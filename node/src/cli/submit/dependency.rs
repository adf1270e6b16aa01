//! The order between scripts that Slurm gets as they are. Each task of an array is a job of its own there, and Slurm
//! takes a dependency on an id that it does not know as met. So an array's number must never reach Slurm.

use anyhow::{Context, Result, bail, ensure};

use super::send::await_number;
use crate::api::job_types::{Bound, JobView, NUMBER_DIGITS};
use crate::cli::client::Client;
use crate::cli::job::tasks_of;
use crate::cli::screen::short;
use crate::mandate::Condition;

/// With these words a script orders or changes the job whose id it gives to Slurm.
const ORDERS: [&str; 10] = [
    "after:",
    "afterany:",
    "aftercorr:",
    "afternotok:",
    "afterok:",
    "scancel",
    "scontrol hold",
    "scontrol release",
    "scontrol requeue",
    "scontrol update",
];

pub(super) fn check_array_script(text: &[u8]) -> Result<()> {
    for (number, line) in (1..).zip(String::from_utf8_lossy(text).lines()) {
        let is_order = !line.trim_start().starts_with('#') && ORDERS.iter().any(|words| line.contains(words));
        ensure!(
            !is_order || !line.contains("SLURM_ARRAY_JOB_ID"),
            "line {number} gives $SLURM_ARRAY_JOB_ID to Slurm, which would not know it, since each task is a job of its \
             own there; write $SLURM_JOB_ID for the task itself, or submit the script with `sbatch`"
        );
    }
    Ok(())
}

/// A dependency in Slurm's own ids.
#[derive(Default)]
pub(super) struct Dependency {
    pub(super) list: String,
    pub(super) conditions: Vec<Condition>,
}

/// Gives Slurm's id for the job, and its whole id here.
fn slurms_id(client: &Client, id: &str) -> Result<(u32, String)> {
    let job = await_number(client, client.get::<JobView>(&["jobs", id], &[]).context("in --dependency")?)?;
    match (job.bound, job.number) {
        (Bound::Slurm, Some(number)) => Ok((number, job.id)),
        (Bound::Slurm, None) => bail!(
            "--dependency names job {}, which Slurm has not taken: {}",
            short(&job.id),
            job.reason.unwrap_or(job.state)
        ),
        _ => bail!(
            "--dependency names job {0}, which Slurm does not order; run `intertie job wait {id}` first",
            short(&job.id)
        ),
    }
}

/// Replaces each of Intertie's ids in a list such as `afterok:1f2e:77+5,singleton`. An array may be given by its number,
/// or by its tasks' ids as `submit` has printed them, one on each line.
pub(super) fn in_slurms_ids(list: &str, is_for_array: bool, client: &Client) -> Result<Dependency> {
    const NO_PAIRS: &str = "--dependency=aftercorr cannot be honoured, because each task is a job of its own to Slurm; \
                            write afterok to wait for the whole array";
    let list = list.split_whitespace().collect::<Vec<_>>().join(":");
    let separator = if list.contains('?') { "?" } else { "," };
    let (mut parts, mut conditions) = (Vec::new(), Vec::new());
    for part in list.split(separator) {
        let mut words = part.split(':').peekable();
        // Slurm reads an id that has no type before it as afterany.
        let is_type =
            |word: &&str| !word.bytes().all(|byte| byte.is_ascii_hexdigit() || b"_+".contains(&byte));
        let mut translated = words.next_if(is_type).unwrap_or("afterany").to_ascii_lowercase();
        let kind = translated.clone();
        ensure!(kind != "aftercorr" || !is_for_array, NO_PAIRS);
        for word in words {
            let (id, delay) = word.split_at(word.find('+').unwrap_or(word.len()));
            let job = id.split('_').next().unwrap_or_default();
            let mut known = Vec::new();
            if job.len() < NUMBER_DIGITS && job.bytes().all(|byte| byte.is_ascii_digit()) {
                translated += &format!(":{word}");
                let is_meant = |job: &JobView| job.bound == Bound::Slurm && job.number == id.parse().ok();
                known.extend(client.get(&["jobs", id], &[]).ok().filter(is_meant).map(|job| job.id));
            } else {
                let mut jobs = tasks_of(client, id)?;
                ensure!(jobs.is_empty() || kind != "aftercorr", NO_PAIRS);
                ensure!(
                    jobs.len() < 2 || separator == "," && kind != "afternotok",
                    "--dependency cannot name the array {id} with afternotok or `?`, because each task is a job of its \
                     own to Slurm; run `intertie job wait {id}` first"
                );
                jobs.extend(jobs.is_empty().then(|| id.to_owned()));
                for job in jobs {
                    let (number, id) = slurms_id(client, &job)?;
                    translated += &format!(":{number}{delay}");
                    known.push(id);
                }
            }
            for id in known.iter().filter(|_| separator == "," && ["afterok", "afternotok"].contains(&&*kind))
            {
                conditions.push(Condition { job: id.parse()?, must_succeed: kind == "afterok" });
            }
        }
        parts.push(translated);
    }
    Ok(Dependency { list: parts.join(separator), conditions })
}
