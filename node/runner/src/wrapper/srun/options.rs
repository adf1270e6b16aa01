//! Which of `srun`'s options the stand-in honours, which it passes over, and which it refuses.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use intertie_slurm_syntax::options::{Given, SRUN};

const HONOURED: &str = "chdir cpus-per-gpu cpus-per-task epilog error exclude export gpus gpus-per-node \
    gpus-per-task gres help het-group immediate input job-name jobid kill-on-bad-exit label mpi multi-prog \
    nodelist nodes ntasks ntasks-per-gpu ntasks-per-node open-mode output overcommit overlap preserve-env prolog \
    task-epilog task-prolog time usage version wait";

/// These options say where or how fast tasks run, and not what they do.
const HINTS: &str = "accel-bind compress contiguous core-spec cores-per-socket cpu-bind cpu_bind cpu-freq \
    distribution exact exclusive extra-node-info gpu-bind gpu-freq gres-flags hint mem mem-bind mem-per-cpu \
    mem-per-gpu mincpus network ntasks-per-core ntasks-per-socket oversubscribe relative sockets-per-node \
    spread-job switches thread-spec threads threads-per-core tres-bind use-min-nodes";

/// These options describe a new job, what Slurm records or prints, or what the stand-in does in any case.
const WITHOUT_EFFECT: &str = "account acctg-freq bb bbf begin cluster cluster-constraint clusters comment \
    constraint deadline delay-boot dependency disable-status hold licenses mail-type mail-user mcs-label nice \
    no-kill partition power prefer priority profile propagate qos quiet quit-on-interrupt reboot reservation \
    signal slurmd-debug time-min tmp unbuffered verbose wckey";

/// Each variable stands for an option. A later one overrides an earlier one, and the command line overrides all.
const VARIABLES: [(&str, &str); 21] = [
    ("SLURM_MPI_TYPE", "mpi"),
    ("SRUN_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_EXPORT_ENV", "export"),
    ("SRUN_EXPORT_ENV", "export"),
    ("SLURM_KILL_BAD_EXIT", "kill-on-bad-exit"),
    ("SLURM_LABELIO", "label"),
    ("SLURM_OVERCOMMIT", "overcommit"),
    ("SLURM_OVERLAP", "overlap"),
    ("SLURM_OPEN_MODE", "open-mode"),
    ("SLURM_STDINMODE", "input"),
    ("SLURM_STDOUTMODE", "output"),
    ("SLURM_STDERRMODE", "error"),
    ("SLURM_PROLOG", "prolog"),
    ("SLURM_EPILOG", "epilog"),
    ("SLURM_TASK_PROLOG", "task-prolog"),
    ("SLURM_TASK_EPILOG", "task-epilog"),
    ("SLURM_TIMELIMIT", "time"),
    ("SLURM_WAIT", "wait"),
    ("SLURM_REMOTE_CWD", "chdir"),
    ("SLURM_WORKING_DIR", "chdir"),
    ("SRUN_CONTAINER", "container"),
];

pub(super) struct Options(Vec<Given>);

impl Options {
    /// Returns the options and the number of words after them.
    pub(super) fn read(words: &[String]) -> Result<(Self, usize)> {
        let (given, rest) = SRUN.read(words).map_err(anyhow::Error::msg)?;
        let from_variable = |&(variable, name): &(&str, &str)| {
            let value = env::var(variable).ok().filter(|value| !value.is_empty())?;
            Some(Given { name: name.into(), value })
        };
        let all = VARIABLES.iter().filter_map(from_variable).chain(given);
        Ok((Self(all.map(admit).collect::<Result<_>>()?), rest.len()))
    }

    pub(super) fn value(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|option| option.name == name).map(|option| option.value.as_str())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.value(name).is_some()
    }

    /// Reads a count. Of a range such as `2-4`, it takes the least.
    pub(super) fn number(&self, name: &str) -> Result<Option<u32>> {
        match self.value(name).map(|text| text.split('-').next().unwrap_or(text).parse()) {
            Some(Ok(0) | Err(_)) => bail!("--{name} needs a whole number from 1 up"),
            number => Ok(number.transpose()?),
        }
    }

    /// Reads a number of seconds, which is 1 if the option has no value.
    pub(super) fn seconds(&self, name: &str) -> Result<Option<Duration>> {
        let Some(text) = self.value(name) else { return Ok(None) };
        let seconds: u32 = if text.is_empty() { Ok(1) } else { text.parse() }
            .with_context(|| format!("--{name} needs a whole number of seconds"))?;
        Ok(Some(Duration::from_secs(seconds.into())))
    }

    /// Reads a number of GPUs, which may follow their type as in `a100:2`.
    pub(super) fn gpus(&self, name: &str) -> Result<Option<u32>> {
        let Some(text) = self.value(name) else { return Ok(None) };
        let count = |item: &str| item.rsplit(':').next().and_then(|count| count.parse::<u32>().ok());
        let mut sum = 0u32;
        for item in text.split(',') {
            let more = match item.split(':').next() {
                _ if name != "gres" => {
                    count(item).ok_or_else(|| anyhow!("--{name} needs a number of GPUs"))?
                }
                Some("gpu") => count(item).unwrap_or(1),
                _ if item.eq_ignore_ascii_case("none") => 0,
                _ => bail!("--gres={item} cannot be honoured here, since GPUs are the job's only resource"),
            };
            sum = sum.saturating_add(more);
        }
        Ok(Some(sum))
    }
}

/// Refuses every option that is not listed above, so that none is passed over by accident.
fn admit(Given { name: written, value }: Given) -> Result<Given> {
    let name = written.trim_start_matches('-');
    let is_listed =
        [HONOURED, HINTS, WITHOUT_EFFECT].iter().any(|list| list.split(' ').any(|one| one == name));
    // Without a destination, `--bcast` copies the program to where it can already be run.
    if is_listed || (name == "bcast" && value.is_empty()) {
        return Ok(Given { name: name.into(), value });
    }
    let remedy = match name {
        _ if name != written => bail!("{written} is not an option that this job's srun knows"),
        "bcast" => "all tasks share the job's files, so copy the program with cp",
        "container" => "start the container's runtime as the step's command",
        "gid" | "uid" => "every task runs as the job's user",
        "gpus-per-socket" => "use --gpus, --gpus-per-node or --gpus-per-task",
        "nodefile" => "all tasks run on one machine, so give their number with --ntasks",
        "pty" => "a batch job has no terminal",
        "tres-per-task" => "use --cpus-per-task and --gpus-per-task",
        _ => "leave it out",
    };
    bail!("--{name} cannot be honoured here; {remedy}")
}

pub(super) fn help() -> String {
    let list = |names: &str| names.split(' ').map(|name| format!(" --{name}")).collect::<String>();
    format!(
        "Usage: srun [OPTIONS] PROGRAM [ARGUMENTS]\n\n\
         This is Intertie's stand-in for srun. It starts a step's tasks on the machine of the job's script.\n\n\
         It honours:{}\n\nIt passes over:{}{}\n",
        list(HONOURED),
        list(HINTS),
        list(WITHOUT_EFFECT)
    )
}
