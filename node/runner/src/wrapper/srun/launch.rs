//! Starts a step's tasks, each with its variables, its streams and its PMI socket.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use intertie_slurm_syntax::pattern;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{self, Pid, Resource, Rlimit, Signal};

use super::input::Inputs;
use super::output::{Outputs, Stream};
use super::step::{Piece, Step};
use super::turn::{GPU_LISTS, Turn};
use super::{complain, hooks, pmi, programs};

pub(super) type Variables = BTreeMap<OsString, OsString>;

/// A task gets the variables whose names start like this, whatever `--export` says.
const ALWAYS_EXPORTED: [&str; 5] = ["SLURM", "INTERTIE_", "TMPDIR", "CUDA_", "ROCR_"];
const PMI_VARIABLES: [&str; 4] = ["PMI_FD", "PMI_JOBID", "PMI_RANK", "PMI_SIZE"];

pub(super) struct Launcher<'a> {
    step: &'a Step<'a>,
    turn: &'a Turn,
    outputs: Outputs,
    /// The limit of open files that `srun` was started with.
    open_files: Rlimit,
    /// The tasks that have an epilog.
    epilogs: Vec<(&'a Piece<'a>, Variables)>,
}

struct Task<'a> {
    piece: &'a Piece<'a>,
    rank: u32,
    /// The task's place among the tasks of its piece.
    index: u32,
    /// The GPUs of the task's piece.
    gpus: &'a [usize],
}

impl<'a> Launcher<'a> {
    pub(super) fn new(step: &'a Step, turn: &'a Turn) -> Result<Self> {
        // Each task costs `srun` up to six open files.
        let open_files = process::getrlimit(Resource::Nofile);
        process::setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files })?;
        Ok(Self { step, turn, outputs: Outputs::default(), open_files, epilogs: Vec::new() })
    }

    /// Returns the tasks in the order of their ranks.
    pub(super) fn start_all(&mut self) -> Result<(Vec<Pid>, Option<pmi::Server>)> {
        let job = env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse::<u64>().ok()).unwrap_or(0);
        let mut pmi = self.step.has_pmi.then(|| pmi::Server::new(format!("{job}.{}", self.turn.number)));
        let commands = self.step.pieces.iter().map(programs::of).collect::<Result<Vec<_>>>()?;
        let (mut started, mut inputs, mut free_gpus) = (Vec::new(), Inputs::default(), &self.turn.gpus[..]);
        for (piece, commands) in self.step.pieces.iter().zip(commands) {
            let gpus;
            (gpus, free_gpus) = free_gpus.split_at(piece.gpus.unwrap_or(0) as usize);
            for (index, words) in (0..).zip(commands) {
                let task = Task { piece, rank: started.len() as u32, index, gpus };
                started.push(self.start(&task, &words, &mut inputs, pmi.as_mut())?);
            }
        }
        inputs.start()?;
        self.outputs.start()?;
        Ok((started, pmi))
    }

    /// Does what is left to do when all tasks have ended.
    pub(super) fn finish(self) {
        self.outputs.finish();
        for (piece, variables) in self.epilogs {
            if let Err(error) = hooks::of_task(piece, "task-epilog", &variables) {
                complain(format_args!("{error:#}"));
            }
        }
    }

    fn start(
        &mut self,
        task: &Task<'a>,
        words: &[OsString],
        inputs: &mut Inputs,
        pmi: Option<&mut pmi::Server>,
    ) -> Result<Pid> {
        let (options, rank, tasks) = (&task.piece.options, task.rank, self.step.tasks);
        let mut variables = self.variables(task);
        let printed = hooks::before_task(task.piece, &mut variables)?;
        let variable = |name: &str| variables.get(&OsString::from(name))?.to_str().map(str::to_owned);
        let stream = |value| Stream::of(value, rank, tasks, &|name| pattern::expand(name, rank, &variable));
        let stdin = inputs.open(stream(options.value("input")), tasks)?;
        let names = [options.value("output"), options.value("error").or(options.value("output"))];
        let [stdout, stderr] = self.outputs.open(options, rank, names.map(stream), printed)?;
        if options.has("task-epilog") {
            self.epilogs.push((task.piece, variables.clone()));
        }

        let mut command = programs::command(&words[0], options.value("chdir"));
        command.args(&words[1..]).env_clear().envs(variables).stdin(stdin).stdout(stdout).stderr(stderr);
        let mut socket = None;
        if let Some(pmi) = pmi {
            let descriptor = socket.insert(pmi.connect()?).as_raw_fd();
            let values = [descriptor.to_string(), pmi.name().into(), rank.to_string(), tasks.to_string()];
            command.envs(PMI_VARIABLES.into_iter().zip(values));
        }
        prepare_process(&mut command, socket, self.open_files);
        let child = command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
        Ok(Pid::from_child(&child))
    }

    fn variables(&self, task: &Task) -> Variables {
        let Piece { options, ranks, gpus, .. } = task.piece;
        let mut variables = exported(options.value("export").unwrap_or("ALL"));
        // The PMI variables of an outer step would lead an MPI program to the wrong ranks.
        variables.retain(|name, _| !PMI_VARIABLES.iter().any(|own| name == own));
        let (per_node, tasks) = (ranks.count.div_ceil(ranks.nodes), u64::from(self.step.tasks));
        let mut facts = vec![
            ("PROCID", task.rank.into()),
            ("LOCALID", (task.index % per_node).into()),
            ("NODEID", (task.index / per_node).into()),
            ("STEP_NUM_TASKS", tasks),
            ("STEP_NUM_NODES", ranks.nodes.into()),
            ("CPUS_PER_TASK", ranks.cpus.into()),
            ("STEP_ID", self.turn.number),
            ("STEPID", self.turn.number),
        ];
        if !options.has("preserve-env") {
            facts.extend([("NTASKS", tasks), ("NPROCS", tasks), ("NNODES", ranks.nodes.into())]);
        }
        for (name, value) in facts {
            variables.insert(format!("SLURM_{name}").into(), value.to_string().into());
        }
        if let Some(name) = options.value("job-name") {
            variables.insert("SLURM_JOB_NAME".into(), name.into());
        }
        for name in GPU_LISTS.into_iter().filter(|_| gpus.is_some()) {
            let Ok(list) = env::var(name) else { continue };
            let own: Vec<_> =
                task.own_gpus().iter().filter_map(|place| list.split(',').nth(*place)).collect();
            variables.insert(name.into(), own.join(",").into());
        }
        variables
    }
}

impl Task<'_> {
    fn own_gpus(&self) -> &[usize] {
        let (options, index) = (&self.piece.options, self.index as usize);
        if options.has("gpus-per-task") {
            let each = self.gpus.len() / self.piece.ranks.count as usize;
            &self.gpus[index * each..][..each]
        } else if let Ok(Some(sharing)) = options.number("ntasks-per-gpu") {
            &self.gpus[index / sharing as usize..][..1]
        } else {
            self.gpus
        }
    }
}

/// Returns the variables that the value of `--export` asks for.
fn exported(list: &str) -> Variables {
    let items: Vec<_> = list.split(',').collect();
    let wants_all = items.iter().any(|item| item.eq_ignore_ascii_case("all"));
    let is_wanted = |name: &str| {
        wants_all || items.contains(&name) || ALWAYS_EXPORTED.iter().any(|start| name.starts_with(start))
    };
    let kept = env::vars_os().filter(|(name, _)| is_wanted(&name.to_string_lossy()));
    let set = items.iter().filter_map(|item| item.split_once('='));
    kept.chain(set.map(|(name, value)| (name.into(), value.into()))).collect()
}

fn prepare_process(command: &mut Command, socket: Option<OwnedFd>, open_files: Rlimit) {
    // In a group of its own, a task gets a signal to the script's group only once, from `srun`.
    command.process_group(0);
    let prepare = move || {
        if let Some(socket) = &socket {
            fcntl_setfd(socket, FdFlags::empty())?;
        }
        process::setrlimit(Resource::Nofile, open_files)?;
        // If `srun` is killed outright, its tasks must not keep the CPUs that other steps now take.
        Ok(process::set_parent_process_death_signal(Some(Signal::TERM))?)
    };
    #[allow(unsafe_code)]
    // SAFETY: the closure only makes system calls, and neither allocates nor takes a lock.
    unsafe {
        command.pre_exec(prepare);
    }
}
