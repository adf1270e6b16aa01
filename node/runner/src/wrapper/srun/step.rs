//! What a command line asks for: how many tasks, of which size, and under which rules.

use std::env;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use intertie_protocol::{Ranks, Span};
use intertie_slurm_syntax::hostlist;

use super::options::{self, Options};
use super::{PARTS, turn};

const MOST_TASKS_PER_CPU: u64 = 512;

pub(super) enum Request<'a> {
    Run(Step<'a>),
    Print(String),
}

pub(super) struct Step<'a> {
    /// The step has at least one piece. In a heterogeneous job it may have several, with `:` between them.
    pub(super) pieces: Vec<Piece<'a>>,
    pub(super) tasks: u32,
    pub(super) cpus: u64,
    pub(super) job_cpus: u64,
    pub(super) has_pmi: bool,
    pub(super) time_limit: Option<Duration>,
    /// How long the other tasks may go on after the first has ended.
    pub(super) wait: Option<Duration>,
}

/// Tasks that share their options and their command.
pub(super) struct Piece<'a> {
    pub(super) options: Options,
    pub(super) command: &'a [OsString],
    pub(super) ranks: Ranks,
    /// The number of GPUs for the piece. With `None`, its tasks have all the job's GPUs.
    pub(super) gpus: Option<u32>,
}

impl<'a> Request<'a> {
    pub(super) fn read(arguments: &'a [OsString]) -> Result<Self> {
        let job = env::var(PARTS).ok().and_then(|json| serde_json::from_str::<(u64, Vec<Ranks>)>(&json).ok());
        let (job_cpus, mut parts) = job.context("this stand-in works only within an Intertie job")?;
        if parts.is_empty() {
            parts.push(Ranks { count: 1, cpus: 1, nodes: 1 });
        }
        let (mut pieces, mut has_pmi) = (Vec::new(), true);
        for (group, words) in arguments.split(|word| parts.len() > 1 && word == ":").enumerate() {
            let text: Vec<_> = words.iter().map(|word| word.to_string_lossy().into_owned()).collect();
            let (options, rest) = Options::read(&text)?;
            if let Some(text) = information(&options) {
                return Ok(Self::Print(text));
            }
            has_pmi &= wants_pmi(&options)?;
            check_place(&options)?;
            pieces.push(Piece::new(options, &words[words.len() - rest..], &parts, group)?);
        }
        let cpus_of = |ranks: &Ranks| u64::from(ranks.count) * u64::from(ranks.cpus);
        let tasks = pieces.iter().map(|piece| piece.ranks.count).fold(0, u32::saturating_add);
        let cpus = pieces.iter().map(|piece| cpus_of(&piece.ranks)).fold(0, u64::saturating_add);
        let options = &pieces[0].options;
        let overcommits = (options.has("overcommit") || cpus <= parts.iter().map(cpus_of).sum())
            && u64::from(tasks) <= job_cpus.saturating_mul(MOST_TASKS_PER_CPU);
        ensure!(cpus <= job_cpus || overcommits, "the step needs {cpus} CPUs, and the job has {job_cpus}");
        let time_limit = time_limit(options)?;
        let wait = options.seconds("wait")?.filter(|wait| !wait.is_zero());
        Ok(Self::Run(Step { pieces, tasks, cpus, job_cpus, has_pmi, time_limit, wait }))
    }
}

impl Step<'_> {
    /// The options that hold for the whole step are those of its first piece.
    pub(super) fn options(&self) -> &Options {
        &self.pieces[0].options
    }
}

impl<'a> Piece<'a> {
    fn new(options: Options, command: &'a [OsString], parts: &[Ranks], group: usize) -> Result<Self> {
        ensure!(!command.is_empty(), "no command was given");
        let groups = match options.value("het-group") {
            Some(list) => intertie_slurm_syntax::indices::read(list).map_err(anyhow::Error::msg)?,
            None => vec![group as u32],
        };
        let part =
            |group: &u32| parts.get(*group as usize).with_context(|| format!("the job has no part {group}"));
        let chosen = groups.iter().map(part).collect::<Result<Vec<_>>>()?;
        let all = chosen.iter().map(|part| part.count).fold(0, u32::saturating_add);
        let held = chosen.iter().map(|part| part.nodes).fold(0, u32::saturating_add);
        let nodes = options.number("nodes")?.unwrap_or(held);
        ensure!(nodes <= held, "the step needs {nodes} nodes, and the job has {held}");

        let on_node = options.gpus("gpus-per-node")?.or(options.gpus("gres")?);
        let named_gpus = options.gpus("gpus")?.or(on_node.map(|each| each.saturating_mul(nodes)));
        let (per_gpu, job_gpus) = (options.number("ntasks-per-gpu")?, turn::job_gpus() as u32);
        let by_gpu = per_gpu.map(|each| each.saturating_mul(named_gpus.unwrap_or(job_gpus)));
        ensure!(by_gpu != Some(0), "--ntasks-per-gpu needs a GPU, and the step has none");
        let by_node = options.number("ntasks-per-node")?.map(|each| each.saturating_mul(nodes));
        // A script may change the variable to give all its steps another number of tasks.
        let by_variable = env::var("SLURM_NTASKS").ok().and_then(|text| text.parse().ok());
        let by_variable = by_variable.filter(|count| parts.len() == 1 && ![0, all].contains(count));
        let usual = if all == held { nodes } else { all };
        let count = options.number("ntasks")?.or(by_node).or(by_gpu).or(by_variable).unwrap_or(usual);

        let by_task = options.gpus("gpus-per-task")?.map(|each| each.saturating_mul(count));
        let gpus = by_task.or(per_gpu.map(|each| count.div_ceil(each))).or(named_gpus);
        let for_gpus = |each: u32| each.saturating_mul(gpus.unwrap_or(job_gpus)).div_ceil(count).max(1);
        let usual = if chosen.len() == 1 && count <= all { chosen[0].cpus } else { 1 };
        let cpus = options.number("cpus-per-task")?.or(options.number("cpus-per-gpu")?.map(for_gpus));
        let ranks = Ranks { count, cpus: cpus.unwrap_or(usual), nodes: nodes.min(count) };
        Ok(Self { options, command, ranks, gpus })
    }
}

/// Answers the options that ask a question in place of starting a step.
fn information(options: &Options) -> Option<String> {
    if options.has("help") || options.has("usage") {
        Some(options::help())
    } else if options.has("version") {
        Some(format!("intertie {} (a stand-in for srun)\n", env!("CARGO_PKG_VERSION")))
    } else if options.value("mpi") == Some("list") {
        Some("MPI plugin types are...\n\tnone\n\tpmi2\n".into())
    } else {
        None
    }
}

fn wants_pmi(options: &Options) -> Result<bool> {
    match options.value("mpi") {
        None | Some("pmi2") => Ok(true),
        Some("none") => Ok(false),
        Some(other) => bail!(
            "the MPI type {other:?}, from --mpi or SLURM_MPI_TYPE, cannot be served here; use --mpi=pmi2 if the \
             program's MPI speaks PMI-1 or PMI-2, as MPICH does, and otherwise start the program with mpiexec"
        ),
    }
}

/// Refuses a step that is meant for another job, another machine or a missing folder.
fn check_place(options: &Options) -> Result<()> {
    if let Some(folder) = options.value("chdir") {
        ensure!(std::path::Path::new(folder).is_dir(), "--chdir={folder} names no folder");
    }
    if let Some(job) = options.value("jobid") {
        ensure!(env::var("SLURM_JOB_ID").is_ok_and(|own| own == job), "--jobid can name only this job");
    }
    let mut own = hostlist::expand(&env::var("SLURM_JOB_NODELIST").unwrap_or_default()).unwrap_or_default();
    own.extend(["localhost".into(), rustix::system::uname().nodename().to_string_lossy().into_owned()]);
    for (name, must_be_own) in [("nodelist", true), ("exclude", false)] {
        let hosts = hostlist::expand(options.value(name).unwrap_or_default())
            .map_err(|why| anyhow::anyhow!("--{name}: {why}"))?;
        if let Some(host) = hosts.iter().find(|host| own.contains(host) != must_be_own) {
            bail!("--{name}={host} cannot be honoured here, since all tasks run on {}", own[0]);
        }
    }
    Ok(())
}

fn time_limit(options: &Options) -> Result<Option<Duration>> {
    let is_endless =
        |text: &str| ["unlimited", "infinite", "-1"].contains(&text.to_ascii_lowercase().as_str());
    let Some(text) = options.value("time").filter(|text| !is_endless(text)) else { return Ok(None) };
    let limit: Span = text.parse().context("--time")?;
    Ok((limit > Span::ZERO).then(|| limit.into()))
}
