//! The stand-in for `srun`. It starts a step's tasks beside the script, since the real one would leave the sandbox.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use intertie_protocol::Ranks;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, wait};

use super::opaque::try_lock;
use super::tree::MARK;
use crate::jobfile::options::{Given, SRUN};
use crate::jobfile::pattern::expand;

/// The variable with the job's CPUs and parts.
pub(super) const PARTS: &str = "INTERTIE_STEPS";
/// Steps take turns by at most so many shares of the job, each an open file.
const MOST_SHARES: u64 = 256;

struct Step<'a> {
    options: Vec<Given>,
    command: &'a [OsString],
    ranks: Ranks,
}

/// What the names of a step's files depend on, and those that its tasks have already emptied.
struct Files {
    step: u64,
    opened: BTreeSet<String>,
}

pub(super) fn main(arguments: Vec<OsString>) -> ExitCode {
    run(&arguments).map(ExitCode::from).unwrap_or_else(|error| {
        eprintln!("srun: error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(arguments: &[OsString]) -> Result<u8> {
    let job = env::var(PARTS).ok().and_then(|json| serde_json::from_str::<(u64, Vec<Ranks>)>(&json).ok());
    let (cpus, mut parts) = job.context("this stand-in works only within an Intertie job")?;
    if parts.is_empty() {
        parts.push(Ranks { count: 1, cpus: 1, nodes: 1 });
    }
    let pieces = arguments.split(|word| parts.len() > 1 && word == ":").enumerate();
    let steps = pieces.map(|(group, words)| Step::read(words, &parts, group)).collect::<Result<Vec<_>>>()?;
    let tasks: u64 = steps.iter().map(|step| u64::from(step.ranks.count)).sum();
    let wanted: u64 = steps.iter().map(|step| u64::from(step.ranks.count) * u64::from(step.ranks.cpus)).sum();
    let usual: u64 = parts.iter().map(|part| u64::from(part.count) * u64::from(part.cpus)).sum();
    let overcommits = (steps[0].has("overcommit") || wanted <= usual) && tasks <= cpus.saturating_mul(512);
    ensure!(wanted <= cpus || overcommits, "the step needs {wanted} CPUs, and the job has {cpus}");
    let _turn = (!steps[0].has("overlap") && env::var_os("SLURM_STEP_ID").is_none())
        .then(|| await_cpus(wanted, cpus));
    let ranks = steps.iter().flat_map(|step| (0..step.ranks.count).map(move |local| (step, local)));
    let mut files = Files { step: step_number()?, opened: BTreeSet::new() };
    let started = (0..).zip(ranks).map(|(rank, (step, local))| step.start(rank, local, tasks, &mut files));
    let mut children = started.collect::<Result<Vec<_>>>()?;
    let ends_all = steps[0].value("kill-on-bad-exit").is_some_and(|flag| flag != "0");
    thread::scope(|scope| {
        for (rank, child) in children.iter_mut().enumerate() {
            child.stdout.take().map(|pipe| scope.spawn(move || label(rank, pipe, io::stdout())));
            child.stderr.take().map(|pipe| scope.spawn(move || label(rank, pipe, io::stderr())));
        }
        let mut worst = 0;
        while !children.is_empty()
            && let Some((ended, status)) = wait(WaitOptions::empty())?
        {
            children.retain(|child| Pid::from_child(child) != ended);
            worst = worst
                .max(status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0)) as u8);
            children
                .iter()
                .filter(|_| ends_all && worst > 0)
                .try_for_each(|child| kill_process(Pid::from_child(child), Signal::TERM))?;
        }
        Ok(worst)
    })
}

/// The first that no earlier step of the job has taken.
fn step_number() -> Result<u64> {
    let folder = env::temp_dir().join(format!(".intertie-steps-{}", env::var(MARK).unwrap_or_default()));
    std::fs::create_dir_all(&folder)?;
    let earlier = folder.read_dir()?.count() as u64;
    (earlier..earlier + 10_000)
        .find(|number| File::create_new(folder.join(number.to_string())).is_ok())
        .context("cannot number the step")
}

/// Steps that a script starts together wait for each other's CPUs, as under Slurm.
fn await_cpus(wanted: u64, all: u64) -> Vec<UnixDatagram> {
    let (job, shares) = (env::var(MARK).unwrap_or_default(), all.min(MOST_SHARES));
    let wanted = (wanted.min(all) * shares / all).max(1) as usize;
    loop {
        if let Some(_choosing) = try_lock(&job) {
            let taken: Vec<_> =
                (0..shares).filter_map(|share| try_lock(&format!("{job}-{share}"))).take(wanted).collect();
            if taken.len() == wanted {
                return taken;
            }
        }
        thread::sleep(Duration::from_millis(fastrand::Rng::with_seed(std::process::id().into()).u64(10..50)));
    }
}

fn label(rank: usize, from: impl Read, mut to: impl Write) -> io::Result<()> {
    BufReader::new(from)
        .split(b'\n')
        .try_for_each(|line| to.write_all(&[format!("{rank}: ").as_bytes(), &line?, b"\n"].concat()))
}

impl<'a> Step<'a> {
    fn read(words: &'a [OsString], parts: &[Ranks], group: usize) -> Result<Self> {
        let text: Vec<_> = words.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        let (options, rest) = SRUN.read(&text).map_err(anyhow::Error::msg)?;
        let mut step = Self { options, command: &words[words.len() - rest.len()..], ranks: parts[0] };
        ensure!(!step.command.is_empty(), "no command was given");
        ensure!(!step.has("multi-prog"), "--multi-prog is not supported in a sandbox");
        let groups = match step.value("het-group") {
            Some(list) => crate::jobfile::indices::read(list).map_err(anyhow::Error::msg)?,
            None => vec![group as u32],
        };
        let part =
            |group: &u32| parts.get(*group as usize).with_context(|| format!("the job has no part {group}"));
        let chosen = groups.iter().map(part).collect::<Result<Vec<_>>>()?;
        let (all, held) = chosen.iter().fold((0, 0), |sum: (u32, u32), part| {
            (sum.0.saturating_add(part.count), sum.1.saturating_add(part.nodes))
        });
        let asked = step.number("nodes")?;
        let nodes = asked.unwrap_or(held);
        ensure!(nodes <= held, "the step needs {nodes} nodes, and the job has {held}");
        let by_node = step.number("ntasks-per-node")?.map(|each| each.saturating_mul(nodes));
        let count = step.number("ntasks")?.or(by_node).unwrap_or(if all == held { nodes } else { all });
        step.ranks =
            Ranks { count, cpus: step.number("cpus-per-task")?.unwrap_or(1), nodes: nodes.min(count) };
        if !step.has("cpus-per-task") && chosen.len() == 1 && count <= all {
            step.ranks.cpus = chosen[0].cpus;
        }
        Ok(step)
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.options.iter().rfind(|option| option.name == name).map(|option| option.value.as_str())
    }

    fn has(&self, name: &str) -> bool {
        self.value(name).is_some()
    }

    /// Of a range, the least.
    fn number(&self, name: &str) -> Result<Option<u32>> {
        match self.value(name).map(|text| text.split('-').next().unwrap_or(text).parse()) {
            Some(Ok(0) | Err(_)) => bail!("--{name} needs a whole number from 1 up"),
            number => Ok(number.transpose()?),
        }
    }

    fn start(&self, rank: u32, local: u32, tasks: u64, files: &mut Files) -> Result<Child> {
        let per_node = self.ranks.count.div_ceil(self.ranks.nodes);
        let facts = [
            ("PROCID", rank.into()),
            ("LOCALID", (local % per_node).into()),
            ("NODEID", (local / per_node).into()),
            ("NTASKS", tasks),
            ("NPROCS", tasks),
            ("STEP_NUM_TASKS", tasks),
            ("STEP_NUM_NODES", self.ranks.nodes.into()),
            ("CPUS_PER_TASK", self.ranks.cpus.into()),
            ("STEP_ID", files.step),
        ];
        let mut command = Command::new(&self.command[0]);
        // Slurm looks in the current folder too.
        command.env("PATH", [env::var_os("PATH").unwrap_or_default(), ".".into()].join(":".as_ref()));
        #[allow(unsafe_code)]
        // SAFETY: the closure makes one system call, and no other thread exists yet.
        unsafe {
            command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?));
        }
        command
            .args(&self.command[1..])
            .envs(facts.map(|(name, value): (_, u64)| (format!("SLURM_{name}"), value.to_string())));
        command.envs(
            self.value("export")
                .into_iter()
                .flat_map(|list| list.split(','))
                .filter_map(|one| one.split_once('=')),
        );
        self.value("chdir").map(|folder| command.current_dir(folder));
        let step = files.step.to_string();
        let variable =
            |name: &str| if name == "SLURM_STEP_ID" { Some(step.clone()) } else { env::var(name).ok() };
        let file = |name| {
            self.value(name).map(|pattern| {
                if pattern == "none" { "/dev/null".into() } else { expand(pattern, rank, &variable) }
            })
        };
        let mut sink = |path: Option<String>| -> Result<Stdio> {
            let Some(path) = path.filter(|path| path != "all") else {
                return Ok(if self.has("label") { Stdio::piped() } else { Stdio::inherit() });
            };
            let empties = files.opened.insert(path.clone()) && self.value("open-mode") != Some("append");
            let open = || {
                empties
                    .then(|| File::create(&path))
                    .transpose()
                    .and_then(|_| File::options().create(true).append(true).open(&path))
            };
            Ok(open().with_context(|| format!("cannot write {path}"))?.into())
        };
        command.stdout(sink(file("output"))?).stderr(sink(file("error").or(file("output")))?);
        match file("input").filter(|name| !["all", "0"].contains(&name.as_str())) {
            Some(path) => command.stdin(File::open(&path).with_context(|| format!("cannot read {path}"))?),
            None => command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() }),
        };
        command.spawn().with_context(|| format!("cannot run {}", self.command[0].display()))
    }
}
