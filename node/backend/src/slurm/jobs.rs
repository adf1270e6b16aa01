//! Slurm's jobs, as `squeue` and `sacct` show them.

use anyhow::Result;
use intertie_core::SlurmId;
use intertie_host::clock::now;
use intertie_protocol::{Amount, Ending, Hash, Span, Time};
use intertie_slurm_syntax::hostlist;
use intertie_slurm_syntax::indices::Indices;

use super::Slurm;
use super::text::{Gres, number, resources, table, time};
use crate::system::{Record, Run, Stage};
use crate::{Tools, User};

/// How the reasons begin that Slurm gives for a job that may wait only for room. It also gives the last two where nodes are
/// merely busy, or are wanted by a job in another partition.
const WANT_OF_ROOM: [&str; 5] =
    ["None", "Resources", "Priority", "ReqNodeNotAvail", "Nodes required for job"];

pub(super) struct Job {
    pub(super) record: Record,
    /// Its id, or that of its array.
    pub(super) family: u32,
    /// The tasks of that array that it stands for. Slurm shows those that wait for the same reason as one job.
    pub(super) tasks: Option<Indices>,
    /// The contract that its name claims. Any user can give a job any name.
    pub(super) contract: Option<Hash>,
    pub(super) uid: u32,
    pub(super) partitions: Vec<String>,
    pub(super) nodes: u32,
    pub(super) account: String,
    pub(super) qos: String,
    pub(super) reason: String,
    pub(super) amount: Amount,
    /// All that it asks for or has, as a list of trackable resources.
    pub(super) tres: String,
    pub(super) end: Option<Time>,
    /// How many jobs it stands for that wait only for room.
    pub(super) contenders: usize,
}

impl Job {
    pub(super) fn stands_for(&self, id: SlurmId) -> bool {
        self.family == id.job
            && match (id.index, &self.tasks) {
                (Some(index), Some(tasks)) => tasks.contains(index),
                (index, tasks) => index.is_none() && tasks.is_none(),
            }
    }
}

/// Whether a job's start or end may have come between two queries of one survey, so that only one of them shows it.
pub(super) fn is_recent(time: Time) -> bool {
    time + Span::seconds(5) > now()
}

/// The states of `squeue`'s manual. One that is not listed may still run.
fn stage(state: &str, reason: &str) -> Stage {
    match state {
        "PENDING" if reason.starts_with("JobHeld") => Stage::Held,
        "PENDING" | "REQUEUED" | "REQUEUE_FED" => Stage::Waiting,
        "REQUEUE_HOLD" | "RESV_DEL_HOLD" | "SPECIAL_EXIT" => Stage::Held,
        "CANCELLED" => Stage::Over(Some(Ending::Cancelled)),
        "TIMEOUT" | "DEADLINE" => Stage::Over(Some(Ending::TimedOut)),
        "OUT_OF_MEMORY" => Stage::Over(Some(Ending::OutOfMemory)),
        "PREEMPTED" => Stage::Over(Some(Ending::Preempted)),
        "COMPLETED" | "FAILED" | "BOOT_FAIL" | "REVOKED" => Stage::Over(Some(Ending::Lost)),
        "NODE_FAIL" => Stage::Over(None),
        _ => Stage::Active(None),
    }
}

/// `sacct` gives a status and a signal with a colon between them, and `squeue` may give them as `wait` does.
fn exit_status(text: &str) -> Ending {
    let (status, signal) = match text.split_once(':') {
        Some((status, signal)) => (number(status).unwrap_or(0), number(signal).unwrap_or(0)),
        None => number(text).map_or((0, 0), |raw| (raw >> 8, raw & 0x7f)),
    };
    if signal > 0 { Ending::Signalled(signal as u8) } else { Ending::Exited(status as u8) }
}

/// `used` is the time for which the job has run, which leaves out the time for which it was suspended.
fn run(hosts: &str, [start, end, used]: [&str; 3], status: &str, is_over: bool) -> Option<Run> {
    let started = time(start).filter(|_| !["", "None assigned"].contains(&hosts))?;
    let until = time(end).filter(|_| is_over).unwrap_or(now());
    // The three figures are whole seconds, and were not taken at one instant.
    let suspended = used.parse().map(|used: Span| Span((until - started).0.saturating_sub(used.0)));
    let suspended = suspended.ok().filter(|span| *span > Span::seconds(2)).unwrap_or(Span::ZERO);
    Some(Run { started, ended: time(end), suspended, status: exit_status(status) })
}

/// What the accounting has kept of a job, and the CPU time that it used. A cluster without accounting has nothing.
pub(crate) fn accounted(tools: &Tools, user: &User, id: SlurmId) -> Result<Option<(Record, Span)>> {
    let line = [
        "sacct",
        "--noheader",
        "--parsable2",
        "--jobs",
        &id.to_string(),
        "--format=JobIDRaw,State,NodeList,Start,End,Elapsed,ExitCode,TotalCPU",
    ];
    let text = match tools.run(Some(user), &line, "") {
        Err(error) if error.to_string().contains("accounting storage is disabled") => return Ok(None),
        text => text?,
    };
    let fields: Vec<_> = text.lines().next().unwrap_or_default().split('|').collect();
    let [id, words, hosts, start, end, elapsed, status, used] = fields[..] else { return Ok(None) };
    let stage = stage(words.split(' ').next().unwrap_or(words), "");
    let (seconds, fraction) = used.split_once('.').unwrap_or((used, "0"));
    let used = seconds.parse().unwrap_or(Span::ZERO) + Span(number(fraction).unwrap_or(0));
    let run = run(hosts, [start, end, elapsed], status, true);
    Ok(Some((Record { run, ..Record::new(id.into(), stage, words.into()) }, used)))
}

/// The highest priority first. With a user, they are that user's own jobs as that user sees them.
pub(super) fn list(slurm: &Slurm, user: Option<&User>) -> Result<Vec<Job>> {
    let fields = [
        "JobID",
        "State",
        "Reason",
        "UserID",
        "Partition",
        "NumNodes",
        "NodeList",
        "tres-alloc",
        "tres-per-node",
        "tres-per-job",
        "EndTime",
        "TimeLimit",
        "Reservation",
        "ArrayJobID",
        "ArrayTaskID",
        "StartTime",
        "exit_code",
        "PriorityLong",
        "TimeUsed",
        "Account",
        "QOS",
        "Name",
    ];
    let job = |[
        id,
        state,
        reason,
        uid,
        partitions,
        nodes,
        hosts,
        tres,
        per_node,
        per_job,
        end,
        limit,
        reservation,
        array,
        tasks,
        start,
        status,
        priority,
        used,
        account,
        qos,
        name,
    ]: [String; 22]| {
        let (nodes, counted) = (number(&nodes).unwrap_or(1).clamp(1, u32::MAX.into()), resources(&tres));
        // A cluster counts GPUs among a job's resources only if its accounting does.
        let asked = (Gres::count_gpus(&per_node).saturating_mul(nodes)).max(Gres::count_gpus(&per_job));
        let uid = uid.parse().unwrap_or(u32::MAX);
        let contends = state == "PENDING"
            && WANT_OF_ROOM.iter().any(|words| reason.starts_with(words))
            && reservation == "(null)";
        let tasks = tasks.split('%').next().and_then(|list| Indices::parse(list).ok());
        // The reason of a job on hold may name another cause that it has for waiting.
        let stage = if state == "PENDING" && priority == "0" { Stage::Held } else { stage(&state, &reason) };
        Job {
            contract: slurm.manner.contract_of(&name),
            uid,
            partitions: partitions.split(',').map(Into::into).collect(),
            nodes: nodes as u32,
            account,
            qos,
            amount: Amount { gpus: counted.gpus.max(asked), ..counted },
            tres,
            end: time(&end),
            contenders: if contends { tasks.as_ref().map_or(1, Indices::count) as usize } else { 0 },
            family: number(if tasks.is_some() { &array } else { &id }).unwrap_or(0) as u32,
            tasks,
            record: Record {
                run: run(
                    &hosts,
                    [&start, &end, &used],
                    &status,
                    matches!(stage, Stage::Over(_)) || state == "COMPLETING",
                )
                .filter(|_| state != "PENDING"),
                hosts: hostlist::expand(&hosts).unwrap_or_default(),
                limit: limit.parse().ok(),
                ..Record::new(id, stage, if reason == "None" { state } else { format!("{state} ({reason})") })
            },
            reason,
        }
    };
    let line = ["squeue", "--states=all", "--sort=-p,i"].into_iter().chain(user.map(|_| "--me"));
    Ok(table(&slurm.manner.tools, user, &line.collect::<Vec<_>>(), fields)?.into_iter().map(job).collect())
}
