//! The order between scripts that Slurm has as they are. Slurm takes a dependency on an id that it does not know as met.
//! So none of Intertie's ids may reach it, and the site's own records judge a job that Slurm has forgotten.

use anyhow::{Context, Result, bail};
use intertie_api_types::jobs::{JobView, NUMBER_DIGITS};
use intertie_api_types::states::JobStatus;
use intertie_core::SlurmId;

use crate::cli::client::Client;
use crate::cli::job::{tasks_of, whole};
use crate::screen::short;

/// Gives Slurm's id for a job or an array, and the jobs that the site knows under it.
fn resolve(client: &Client, id: &str) -> Result<(String, Vec<JobView>)> {
    let look = |id: &str| client.get::<JobView>(&["jobs", id], &[]).context("in --dependency");
    let array = whole(client, id).ok().filter(|job| job.tasks.is_some());
    let array = array.filter(|job| {
        id.len() >= NUMBER_DIGITS || job.slurm_id.as_deref() == Some(id) || id.parse::<u32>().is_err()
    });
    let tasks = array.iter().flat_map(|array| tasks_of(client, array, false)).collect::<Result<Vec<_>>>()?;
    let (number, is_array) = (id.split('_').next().unwrap_or_default(), array.is_some());
    let is_slurms = number.len() < NUMBER_DIGITS && number.bytes().all(|byte| byte.is_ascii_digit());
    let jobs = match (is_array, is_slurms) {
        (true, _) => tasks,
        (false, false) => vec![look(id)?],
        // These digits may also be the beginning of another job's id.
        (false, true) => {
            let is_meant = |job: &JobView| {
                job.slurm_id
                    .as_ref()
                    .is_some_and(|own| own == id || job.number.is_some_and(|n| n.to_string() == id))
            };
            look(id).ok().filter(is_meant).into_iter().collect()
        }
    };
    let slurms = match jobs.first().map(|job| job.slurm_id.as_deref()) {
        Some(None) => bail!(
            "--dependency names job {}, which Slurm does not order, beside a type of dependency that only Slurm knows",
            short(&jobs[0].id)
        ),
        Some(Some(own)) if is_array => own.split('_').next().unwrap_or(own),
        Some(Some(own)) if !is_slurms => own,
        _ => id,
    };
    Ok((slurms.into(), jobs))
}

/// The job whose end shows that a dependency of this type on these jobs can never be met.
fn obstacle<'a>(kind: &str, jobs: &'a [JobView]) -> Option<&'a JobView> {
    let failed = jobs.iter().find(|job| job.is_over() && job.state != JobStatus::Done);
    match kind {
        "afterok" | "aftercorr" => failed,
        "afternotok" => jobs.first().filter(|_| jobs.iter().all(|job| job.state == JobStatus::Done)),
        _ => None,
    }
}

/// A dependency in Slurm's own ids.
#[derive(Default)]
pub(super) struct Dependency {
    pub(super) list: String,
    /// The ids in it.
    pub(super) parents: Vec<String>,
}

/// Replaces each of Intertie's ids in a list such as `afterok:1f2e:77+5,singleton`. An array may be given by its number,
/// or by its tasks' ids as `submit` has printed them, one on each line.
pub(super) fn in_slurms_ids(
    list: &str,
    client: &Client,
    is_in_slurm: impl Fn(&str) -> bool,
) -> Result<Dependency> {
    let list = list.split_whitespace().collect::<Vec<_>>().join(":");
    let separator = if list.contains('?') { "?" } else { "," };
    let (mut parts, mut parents, mut broken) = (Vec::new(), Vec::new(), None);
    for part in list.split(separator) {
        let mut words = part.split(':').peekable();
        // Slurm reads an id that has no type before it as afterany.
        let is_type =
            |word: &&str| !word.bytes().all(|byte| byte.is_ascii_hexdigit() || b"_+*".contains(&byte));
        let kind = words.next_if(is_type).unwrap_or("afterany").to_ascii_lowercase();
        let (has_ids, mut translated) = (words.peek().is_some(), kind.clone());
        for word in words {
            let (id, delay) = word.split_at(word.find('+').unwrap_or(word.len()));
            let (id, jobs) = resolve(client, id.trim_end_matches("_*"))?;
            let is_over = !jobs.is_empty() && jobs.iter().all(JobView::is_over) && delay.is_empty();
            let obstacle = obstacle(&kind, &jobs);
            let is_forgotten = (is_over || obstacle.is_some()) && !is_in_slurm(&id);
            match obstacle.filter(|_| is_forgotten) {
                Some(job) => broken = Some(format!("job {} has ended as {}", short(&job.id), job.state)),
                // The condition is met. Slurm 24.11 would refuse it, since it no longer knows the job.
                None if is_forgotten && separator == "?" => return Ok(Dependency::default()),
                None if is_forgotten => {}
                None => {
                    translated += &format!(":{id}{delay}");
                    parents.extend(id.parse::<SlurmId>().is_ok().then_some(id));
                }
            }
        }
        parts.extend((!has_ids || translated != kind).then_some(translated));
    }
    match broken {
        Some(why) if separator == "," || parts.is_empty() => {
            bail!("--dependency can never be met, since {why}")
        }
        _ => Ok(Dependency { list: parts.join(separator), parents }),
    }
}
