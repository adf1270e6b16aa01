//! Steps that a script starts together wait for each other's CPUs and GPUs, as they do under Slurm.

use std::env;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use super::signals::Signals;
use super::step::Step;
pub(super) use crate::wrapper::gpus::LISTS as GPU_LISTS;
use crate::wrapper::process::wait_for;
use crate::wrapper::tree::MARK;

/// The job's CPUs are divided into at most this many shares, for which steps take turns. Each share is an open file.
const MOST_SHARES: u64 = 256;
/// The folder that has a file for each of the job's steps so far.
const NUMBERS: &str = "numbers";

pub(super) struct Turn {
    /// The step's number within its job.
    pub(super) number: u64,
    /// The step's GPUs, as positions in the job's list.
    pub(super) gpus: Vec<usize>,
    _locks: Vec<File>,
}

pub(super) fn job_gpus() -> usize {
    let count = |name| env::var(name).map_or(0, |list| list.split_terminator(',').count());
    GPU_LISTS.into_iter().map(count).max().unwrap_or(0)
}

impl Turn {
    /// Waits until the step can have its CPUs and GPUs. The inner error is a signal that has ended the wait.
    pub(super) fn wait(step: &Step, signals: &mut Signals) -> Result<Result<Self, Signal>> {
        let job = env::temp_dir().join(format!(".intertie-steps-{}", env::var(MARK).unwrap_or_default()));
        std::fs::create_dir_all(job.join(NUMBERS))
            .with_context(|| format!("cannot make {}", job.display()))?;
        let gpus: usize = step.pieces.iter().map(|piece| piece.gpus.unwrap_or(0) as usize).sum();
        let all_gpus = job_gpus();
        ensure!(gpus <= all_gpus, "the step needs {gpus} of the job's GPUs, and the job has {all_gpus}");
        let patience = step.options().seconds("immediate")?;
        // A step within a step would wait for ever for the CPUs of the outer one.
        if step.options().has("overlap") || env::var_os("SLURM_STEP_ID").is_some() {
            return Ok(Ok(Self {
                number: next_number(&job)?,
                gpus: (0..gpus).collect(),
                _locks: Vec::new(),
            }));
        }
        let shares = step.job_cpus.min(MOST_SHARES);
        let wanted = (step.cpus.min(step.job_cpus) * shares / step.job_cpus).max(1) as usize;
        let (since, mut random) = (Instant::now(), fastrand::Rng::with_seed(std::process::id().into()));
        loop {
            if let Some(_choosing) = try_lock(&job.join("choosing"))
                && let Some((_, mut locks)) = take(&job, "cpu", wanted, shares as usize)
                && let Some((gpus, more)) = take(&job, "gpu", gpus, all_gpus)
            {
                locks.extend(more);
                return Ok(Ok(Self { number: next_number(&job)?, gpus, _locks: locks }));
            }
            ensure!(
                patience.is_none_or(|patience| since.elapsed() < patience),
                "other steps hold what this one needs, and --immediate does not let it wait"
            );
            wait_for([signals.as_fd()], Some(Duration::from_millis(random.u64(10..50))))?;
            if let Some(signal) = signals.request_to_end() {
                return Ok(Err(signal));
            }
        }
    }
}

/// Locks the file, unless it is locked already. The lock ends with its process.
fn try_lock(path: &Path) -> Option<File> {
    File::create(path).ok().filter(|file| file.try_lock().is_ok())
}

/// Locks `wanted` of the things that are numbered below `all`, or none of them.
fn take(job: &Path, kind: &str, wanted: usize, all: usize) -> Option<(Vec<usize>, Vec<File>)> {
    let lock = |index| Some((index, try_lock(&job.join(format!("{kind}-{index}")))?));
    let (indices, locks): (Vec<_>, Vec<_>) = (0..all).filter_map(lock).take(wanted).unzip();
    (locks.len() == wanted).then_some((indices, locks))
}

/// Takes the first number that no earlier step of the job has taken.
fn next_number(job: &Path) -> Result<u64> {
    let folder = job.join(NUMBERS);
    let earlier = folder.read_dir()?.count() as u64;
    (earlier..earlier + 10_000)
        .find(|number| File::create_new(folder.join(number.to_string())).is_ok())
        .context("cannot number the step")
}
