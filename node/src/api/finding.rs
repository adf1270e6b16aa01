//! Finding a job, an array or a task from what its user has typed. Another user's job is as good as missing.

use intertie_api_types::jobs::NUMBER_DIGITS;
use intertie_core::{Job, Record, StoreReader};
use intertie_protocol::JobId;
use intertie_slurm_syntax::array::possible_firsts;

use super::access::Caller;
use super::{Failure, complete};
use crate::daemon::Daemon;
use crate::tokens::Right;

/// Slurm's own id is looked for among so many of the newest jobs, and as many tasks.
const MOST_SEARCHED: usize = 50_000;

pub(super) fn is_own(caller: &Caller, record: &Record) -> bool {
    matches!(record, Record::Job(job) if caller.owns(&job.request.user))
}

/// The newest of the caller's scripts that passes the test. Slurm gives an id again after it has run out of them.
fn newest_in_slurm(
    daemon: &Daemon,
    caller: &Caller,
    kinds: &[u8],
    test: impl Fn(&Job) -> bool,
) -> Option<Job> {
    let most = if daemon.loaded().config.backend.kind().takes_scripts { MOST_SEARCHED } else { 0 };
    let newest = |kind: &u8| {
        daemon.store.page_back(*kind, &[]).take(most).find_map(|(_, record)| match record {
            Record::Job(job) if caller.owns(&job.request.user) && test(&job) => Some(job),
            _ => None,
        })
    };
    kinds.iter().filter_map(newest).max_by_key(|job| job.order)
}

/// The caller's arrays with this number whose ids go on with these digits after the tenth.
fn arrays_with(daemon: &Daemon, caller: &Caller, number: u32, rest: &str) -> Vec<Job> {
    let is_array = |record: &Record| {
        is_own(caller, record) && matches!(record, Record::Job(job) if job.array().is_some())
    };
    let ids = daemon.store.complete(Job::KIND, &format!("{number:09}a{rest}"), is_array);
    ids.into_iter().filter_map(|id| daemon.store.job(JobId(id))).collect()
}

/// The caller's newest array that has this number, or for which this is Slurm's own id.
pub(super) fn array_numbered(daemon: &Daemon, caller: &Caller, number: u32) -> Option<Job> {
    if number.to_string().len() < NUMBER_DIGITS {
        let is_meant =
            |job: &Job| job.array().is_some() && job.request.slurm_id().is_some_and(|id| id.job == number);
        return newest_in_slurm(daemon, caller, &[Job::KIND], is_meant);
    }
    arrays_with(daemon, caller, number, "").into_iter().max_by_key(|array| array.order)
}

/// The tasks whose ids begin with these digits, of which there must be at least nine. A task need not have a record.
fn tasks_with(daemon: &Daemon, caller: &Caller, digits: &str) -> Vec<JobId> {
    let Some(number) = digits.get(..NUMBER_DIGITS).and_then(|number| number.parse::<u32>().ok()) else {
        return vec![];
    };
    let rest = digits.get(NUMBER_DIGITS + 1..).unwrap_or_default();
    let of = |first| {
        arrays_with(daemon, caller, first, rest)
            .into_iter()
            .filter_map(move |array| array.task_id(number - first))
    };
    possible_firsts(number).into_iter().flat_map(of).filter(|id| id.to_string().starts_with(digits)).collect()
}

/// The job or task for which this is Slurm's own id. The last task of an array has the array's id, and until that task starts
/// the id stands for the first.
pub(super) fn known_to_slurm(daemon: &Daemon, caller: &Caller, id: u32) -> Option<JobId> {
    let numbered =
        newest_in_slurm(daemon, caller, &[Job::KIND, Job::OF_ARRAY], |job| job.batch_id == Some(id));
    numbered.map(|job| job.id).or_else(|| array_numbered(daemon, caller, id)?.task_id(0))
}

/// Finds a job by the beginning of its id, by Slurm's own id for it, or as `ARRAY_INDEX`. An array's number alone is also
/// that of its first task, and names that task.
pub(super) fn find(daemon: &Daemon, caller: &Caller, right: Right, typed: &str) -> Result<JobId, Failure> {
    caller.may(right)?;
    let typed = typed.trim();
    if let Some((array, Ok(index))) = typed.split_once('_').map(|(array, index)| (array, index.parse())) {
        let found = match array.parse().ok().filter(|_| array.len() <= NUMBER_DIGITS) {
            Some(number) => array_numbered(daemon, caller, number),
            None => by_id(daemon, caller, array).ok().and_then(|id| daemon.store.job(id)),
        };
        let task = found.and_then(|array| {
            array.task_id(array.array()?.spec.series.indices.as_ref()?.position_of(index)?)
        });
        return task
            .ok_or_else(|| Failure::missing(format!("you have no array {array} here with a task {index}")));
    }
    let slurms = typed.parse().ok().filter(|_| typed.len() < NUMBER_DIGITS);
    slurms.and_then(|id| known_to_slurm(daemon, caller, id)).map_or_else(|| by_id(daemon, caller, typed), Ok)
}

fn by_id(daemon: &Daemon, caller: &Caller, typed: &str) -> Result<JobId, Failure> {
    complete("job", typed, |digits| {
        let is_shown = |record: &Record| {
            let is_hidden =
                |job: &Job| job.bundle().is_some() || job.array().is_some() && digits.len() == NUMBER_DIGITS;
            matches!(record, Record::Job(job) if caller.owns(&job.request.user) && !is_hidden(job))
        };
        let stored =
            |kind| daemon.store.complete(kind, digits, is_shown).into_iter().map(JobId).collect::<Vec<_>>();
        match stored(Job::KIND) {
            jobs if digits.len() >= NUMBER_DIGITS => [jobs, tasks_with(daemon, caller, digits)].concat(),
            jobs if jobs.is_empty() => stored(Job::OF_ARRAY),
            jobs => jobs,
        }
    })
}
