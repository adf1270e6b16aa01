//! Reading `sinfo`, `squeue` and `scontrol`.

use anyhow::{Context, Result};
use intertie_protocol::{Amount, Ending, Hash, Name, Size, Span, Time};

use super::Slurm;
use crate::backend::system::{Record, Run, Stage};
use crate::backend::{User, hostlist};
use crate::jobfile::indices::Indices;
use crate::jobfile::{attribute, gpu_attribute};
use crate::site::SlurmId;

/// A node as a member of one partition.
pub(super) struct Node {
    pub(super) host: String,
    pub(super) partition: String,
    pub(super) is_default: bool,
    pub(super) is_usable: bool,
    pub(super) size: Amount,
    pub(super) threads: u64,
    pub(super) allocated: Amount,
    pub(super) attributes: Vec<Name>,
    pub(super) longest: Option<Span>,
}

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
    pub(super) hosts: Vec<String>,
    pub(super) amount: Amount,
    pub(super) end: Option<Time>,
    pub(super) limit: Option<Span>,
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

pub(super) struct Reservation {
    pub(super) name: String,
    pub(super) hosts: Vec<String>,
    pub(super) users: Vec<String>,
    pub(super) cpus: u64,
    pub(super) start: Time,
    pub(super) end: Time,
}

/// A job's name can hold any text, so the fields are ended by a mark that nobody knows beforehand.
fn table<const N: usize>(
    slurm: &Slurm,
    user: Option<&User>,
    command: &[&str],
    fields: [&str; N],
) -> Result<Vec<[String; N]>> {
    let mark = format!("|{}|", hex::encode(crate::folder::random::<8>()));
    let format = fields.map(|field| format!("{field}:{mark}")).join(",");
    let text = slurm.0.tools.run(
        user,
        &[command, &["--local", "--all", "--noheader", "--Format", &format]].concat(),
        "",
    )?;
    let cells: Vec<_> = text.split(&mark).map(|cell| cell.trim().to_owned()).collect();
    let (rows, rest) = cells.as_chunks();
    (rest == [""])
        .then(|| rows.to_vec())
        .with_context(|| format!("{} printed something unexpected", command[0]))
}

/// The digits that it begins with.
fn number(text: &str) -> Option<u64> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn time(text: &str) -> Option<Time> {
    text.parse().ok().map(|seconds| Time(0) + Span::seconds(seconds))
}

/// The types and counts in `gpu:a100:4(S:0-1),gpu:2`.
fn gpus(gres: &str) -> Vec<(Option<String>, u64)> {
    let bare: String = gres.split(['(', ')']).step_by(2).collect();
    let one = |item: &str| {
        let mut fields = item.split([':', '/', '=']).skip_while(|field| *field == "gres");
        let rest: Vec<_> = fields.next().filter(|name| *name == "gpu").map(|_| fields.collect())?;
        let count = rest.last().and_then(|count| count.parse().ok());
        Some((
            rest.first().filter(|_| rest.len() > usize::from(count.is_some())).map(|kind| kind.to_string()),
            count.unwrap_or(1),
        ))
    };
    bare.split(',').filter_map(one).collect()
}

fn gpu_count(gres: &str) -> u64 {
    gpus(gres).iter().fold(0, |sum, gpu| sum.saturating_add(gpu.1))
}

/// `cpu=4,mem=8G,node=1,gres/gpu=2`.
fn resources(tres: &str) -> Amount {
    let of = |name| tres.split(',').find_map(|item| item.strip_prefix(name));
    Amount {
        cpus: of("cpu=").and_then(number).unwrap_or(0),
        memory: of("mem=").and_then(|size| size.parse::<Size>().ok()).map_or(0, |size| size.0),
        gpus: of("gres/gpu=").and_then(number).unwrap_or(0),
    }
}

pub(super) fn nodes(slurm: &Slurm) -> Result<Vec<Node>> {
    let fields = [
        "NodeList",
        "Partition",
        "Available",
        "StateComplete",
        "CPUs",
        "CPUsState",
        "Threads",
        "Memory",
        "AllocMem",
        "Gres",
        "GresUsed",
        "Features",
        "Time",
    ];
    let node = |[
        host,
        partition,
        available,
        state,
        cpus,
        busy,
        threads,
        memory,
        held,
        gres,
        used,
        features,
        longest,
    ]: [String; 13]| {
        let amount = |cpus, memory, gres| Amount {
            cpus: number(cpus).unwrap_or(0),
            memory: number(memory).unwrap_or(0) << 20,
            gpus: gpu_count(gres),
        };
        let usable = [
            "idle",
            "mixed",
            "allocated",
            "completing",
            "planned",
            "reserved",
            "cloud",
            "dynamic_norm",
            "powered_down",
            "powering_up",
        ];
        let features = features.split(',').filter(|feature| *feature != "(null)").filter_map(attribute);
        Node {
            is_default: partition.ends_with('*'),
            partition: partition.trim_end_matches('*').into(),
            is_usable: available == "up" && state.split('+').all(|part| usable.contains(&part)),
            size: amount(&cpus, &memory, &gres),
            threads: number(&threads).unwrap_or(1).max(1),
            allocated: amount(&busy, &held, &used),
            attributes: features
                .chain(gpus(&gres).into_iter().filter_map(|gpu| gpu_attribute(&gpu.0?)))
                .collect(),
            longest: longest.parse().ok(),
            host,
        }
    };
    Ok(table(slurm, None, &["sinfo", "--Node"], fields)?.into_iter().map(node).collect())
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

fn run(hosts: &str, start: &str, end: &str, status: &str) -> Option<Run> {
    let started = time(start).filter(|_| !["", "None assigned"].contains(&hosts))?;
    Some(Run { started, ended: time(end), status: exit_status(status) })
}

/// What the accounting has kept of a job, and the CPU time that it used. A cluster without accounting has nothing.
pub(in crate::backend) fn accounted(
    tools: &crate::backend::Tools,
    user: &User,
    id: SlurmId,
) -> Result<Option<(Record, Span)>> {
    let line = [
        "sacct",
        "--noheader",
        "--parsable2",
        "--jobs",
        &id.to_string(),
        "--format=JobIDRaw,State,NodeList,Start,End,ExitCode,TotalCPU",
    ];
    let text = match tools.run(Some(user), &line, "") {
        Err(error) if error.to_string().contains("accounting storage is disabled") => return Ok(None),
        text => text?,
    };
    let fields: Vec<_> = text.lines().next().unwrap_or_default().split('|').collect();
    let [id, words, hosts, start, end, status, used] = fields[..] else { return Ok(None) };
    let stage = stage(words.split(' ').next().unwrap_or(words), "");
    let (seconds, fraction) = used.split_once('.').unwrap_or((used, "0"));
    let used = seconds.parse().unwrap_or(Span::ZERO) + Span(number(fraction).unwrap_or(0));
    Ok(Some((
        Record { id: id.into(), stage, words: words.into(), run: run(hosts, start, end, status) },
        used,
    )))
}

/// The highest priority first. With a user, they are that user's own jobs as that user sees them.
pub(super) fn jobs(slurm: &Slurm, user: Option<&User>) -> Result<Vec<Job>> {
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
        name,
    ]: [String; 19]| {
        let (nodes, counted) = (number(&nodes).unwrap_or(1).clamp(1, u32::MAX.into()), resources(&tres));
        // A cluster counts GPUs among a job's resources only if its accounting does.
        let asked = (gpu_count(&per_node).saturating_mul(nodes)).max(gpu_count(&per_job));
        let uid = uid.parse().unwrap_or(u32::MAX);
        let contends = state == "PENDING"
            && ["None", "Resources", "Priority"].contains(&reason.as_str())
            && reservation == "(null)";
        let tasks = tasks.split('%').next().and_then(|list| Indices::parse(list).ok());
        Job {
            contract: slurm.0.contract_of(&name),
            uid,
            partitions: partitions.split(',').map(Into::into).collect(),
            nodes: nodes as u32,
            hosts: hostlist::expand(&hosts).unwrap_or_default(),
            amount: Amount { gpus: counted.gpus.max(asked), ..counted },
            end: time(&end),
            limit: limit.parse().ok(),
            contenders: if contends { tasks.as_ref().map_or(1, Indices::count) as usize } else { 0 },
            family: number(if tasks.is_some() { &array } else { &id }).unwrap_or(0) as u32,
            tasks,
            record: Record {
                id,
                // The reason of a job on hold may name another cause that it has for waiting.
                stage: if state == "PENDING" && priority == "0" {
                    Stage::Held
                } else {
                    stage(&state, &reason)
                },
                run: run(&hosts, &start, &end, &status).filter(|_| state != "PENDING"),
                words: if reason == "None" { state } else { format!("{state} ({reason})") },
            },
        }
    };
    let line = ["squeue", "--states=all", "--sort=-p,i"].into_iter().chain(user.map(|_| "--me"));
    Ok(table(slurm, user, &line.collect::<Vec<_>>(), fields)?.into_iter().map(job).collect())
}

pub(super) fn reservations(slurm: &Slurm) -> Result<Vec<Reservation>> {
    let one = |line: &str| {
        let of = |key: &str| line.split(' ').find_map(|field| field.strip_prefix(key)?.strip_prefix('='));
        Some(Reservation {
            name: of("ReservationName")?.into(),
            hosts: hostlist::expand(of("Nodes")?).ok()?,
            users: of("Users").unwrap_or_default().split(',').map(Into::into).collect(),
            cpus: resources(of("TRES")?).cpus,
            start: time(of("StartTime")?)?,
            end: time(of("EndTime")?)?,
        })
    };
    Ok(slurm.run(&["scontrol", "--oneliner", "show", "reservation"])?.lines().filter_map(one).collect())
}

pub(super) fn setting(slurm: &Slurm, key: &str) -> Result<String> {
    let config = slurm.run(&["scontrol", "show", "config"])?;
    let mut settings = config.lines().filter_map(|line| line.split_once('='));
    Ok(settings.find(|(name, _)| name.trim() == key).map_or("", |(_, value)| value.trim()).into())
}
