//! The JSON of jobs, which `--json` prints as it is. Fields may be added, never changed.

use std::collections::BTreeMap;

use intertie_host::raw::Raw;
use intertie_host::stamps::Before;
use intertie_protocol::Name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::site::Problem;
use crate::states::JobStatus;

/// What a command must know before it prepares a job.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Submitting {
    pub site: String,
    /// `local`, `slurm` or `htcondor`.
    pub backend: String,
    pub input_limit_bytes: u64,
    /// Why the site cannot act as your Unix user. It is null if the site can.
    pub cannot_act_as_you: Option<String>,
    /// Whether the site acts as you through its deputy, which needs a proof for each mandate.
    pub needs_proof: bool,
    /// The `slurm.conf` of the site's Slurm. It is null if that is where Slurm's commands look by default.
    pub slurm_config: Option<Raw>,
}

/// Where a job may run.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Bound {
    /// Wherever it fits, in a sandbox.
    #[default]
    Portable,
    /// At its home site, as its user and in its folder.
    Home,
    /// The same, and Slurm has its script as it is.
    Slurm,
}

/// The folder at whose path a portable job sees its working folder.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SeenAs {
    pub path: String,
    /// The user's home folder, unless it lies beneath `path`.
    pub home: Option<String>,
    /// Whether the job cannot run where the folder would have another path.
    pub is_needed: bool,
    pub umask: u32,
}

/// A signal that warns a job of its time limit.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Signal {
    pub number: u8,
    pub before_s: u16,
    /// Whether it goes to the command itself. Otherwise it goes to the tasks that `srun` has started.
    pub to_command: bool,
}

/// What a command needs to fetch a job's results or to show its log files.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct SubmitFolderView {
    /// Null if the site has no mandate for the job, or if the job is another user's.
    pub path: Option<Raw>,
    pub before: Before,
    /// The files to which a home-bound job prints its standard output and its standard error.
    pub logs: [Option<Raw>; 2],
    /// Whether the job is the caller's own.
    pub is_yours: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StdinView {
    /// The site has so many bytes, and takes the next ones at this offset.
    pub bytes: u64,
    pub is_ended: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Uploaded {
    pub inputs: String,
    pub bytes: u64,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewJob {
    pub key: Option<String>,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub name: Option<String>,
    pub vo: Option<String>,
    pub cpus: Option<u64>,
    pub nodes: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub gpus: Option<u64>,
    /// In place of those four.
    pub parts: Vec<crate::component::Component>,
    /// The room that it books on its host's disk, besides its inputs.
    pub disk_bytes: Option<u64>,
    pub slurm_variables: bool,
    #[schemars(with = "Vec<Vec<String>>")]
    pub constraint: Vec<Vec<Name>>,
    pub cpu_mhz: Vec<(u32, u32)>,
    pub firm: bool,
    pub time_s: Option<u64>,
    pub at: Option<String>,
    pub transit: bool,
    /// In millionths of a credit.
    pub max_price: Option<u64>,
    pub rerun: bool,
    pub split: bool,
    /// That each part of a split job exchanges with the others.
    pub exchange_bytes: Option<u64>,
    pub reservation: Option<String>,
    pub inputs: Option<String>,
    /// The hash of an uploaded tree with which the working folder begins. `inputs` is unpacked over it.
    pub input_tree: Option<String>,
    /// The modules that the job loads, which its pool must share. A job that names any has the command `module` in bash.
    pub modules: Vec<String>,
    /// Whether the job may connect to public addresses. It then runs only where its VO is allowed that.
    pub internet: bool,
    /// In a dry run, which uploads nothing.
    pub input_bytes: Option<u64>,
    /// The folders that the job sees read-only. A dry run counts their size in `input_bytes`.
    pub with: Vec<crate::cache::With>,
    pub image: Option<crate::cache::NewImage>,
    /// Whether the inputs hold symbolic links.
    pub has_links: bool,
    /// Names and patterns. `.` selects every new or changed file.
    pub outputs: Vec<String>,
    pub deliveries: Vec<intertie_core::Delivery>,
    /// The variables that are not UTF-8, each as the bytes of its name and of its value.
    pub env_bytes: Vec<(Vec<u8>, Vec<u8>)>,
    pub seen_as: Option<SeenAs>,
    /// Whether the job reads what is posted to its `stdin` route.
    pub stdin: bool,
    /// Whether the command has a terminal. Its `stdin` then holds keys and the window's size, as the protocol describes.
    pub terminal: bool,
    /// Only a task of GA4GH TES has these.
    #[serde(skip)]
    pub places: Option<intertie_protocol::Places>,
    pub signal: Option<Signal>,
    /// The job does not start before this time, in RFC 3339.
    pub begin: Option<String>,
    /// The job does not start until it is released.
    pub hold: bool,
    /// Makes the job an array. Everything else then describes each of its tasks.
    pub array: Option<NewArray>,
    /// The jobs and arrays that it waits for, in Slurm's syntax, such as `afterok:ID:ID,singleton`.
    pub dependency: Option<String>,
    /// The jobs and arrays whose results are added to its inputs. Unless `dependency` covers one, it must succeed first.
    pub input_from: Vec<String>,
    /// Nine digits, with which the job's id will begin.
    pub number: Option<u32>,
    /// Options of `sbatch`, such as `--account=a`, for when the job runs in the home Slurm under your name.
    pub batch_options: Vec<String>,
    /// This and the fields after it are for the `intertie` command, which alone writes mandates.
    pub bound: Bound,
    /// The hash of an upload that describes the submit folder.
    pub mandate: Option<String>,
    /// Whether the site writes the results into the submit folder.
    pub deliver: bool,
    /// Whether the mandate asks for a command or a mail once the job is over.
    pub at_end: bool,
    /// A hash that stands in for the inputs when a `key` is used again.
    pub script: Option<String>,
    /// What Slurm calls the script, which waits in its queue on hold. Without it, a new job whose `bound` is `slurm` is only judged.
    pub slurm_id: Option<String>,
    /// Slurm's ids of the scripts that it depends on, and whether one of them is enough.
    pub slurm_after: Vec<String>,
    pub slurm_after_any: bool,
    /// Whether it also depends on your earlier scripts of the same name.
    pub slurm_singleton: bool,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewArray {
    /// As `--array` takes them, such as `1-100` or `0-15:4`.
    pub indices: String,
    /// The most tasks that may run at once. A `%N` in `indices` says the same.
    pub at_once: Option<u32>,
    /// The hash of an upload with one line of UTF-8 for each task.
    pub lines: Option<String>,
    /// Slurm's patterns for the files that take each task's standard output and standard error. They replace `deliveries`.
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    /// Whether those files are appended to.
    pub append: bool,
    /// The folder from which those patterns start.
    pub chdir: Option<String>,
    /// The tasks' `SLURM_JOB_NAME` and `SLURM_JOB_USER`.
    pub job_name: Option<String>,
    pub job_user: Option<String>,
}

/// The most bytes that the lines of one array may have together.
pub const MOST_LINE_BYTES: u64 = 16 << 20;

/// How many of an array's tasks are in each state.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct TasksView {
    pub waiting: u32,
    pub running: u32,
    pub done: u32,
    pub failed: u32,
    pub cancelled: u32,
    pub lost: u32,
    pub partial: u32,
}

impl TasksView {
    pub fn by_state(&self) -> [(JobStatus, u32); 7] {
        let Self { waiting, running, done, failed, cancelled, lost, partial } = *self;
        [
            (JobStatus::Done, done),
            (JobStatus::Failed, failed),
            (JobStatus::Cancelled, cancelled),
            (JobStatus::Lost, lost),
            (JobStatus::Partial, partial),
            (JobStatus::Running, running),
            (JobStatus::Waiting, waiting),
        ]
    }

    pub fn total(&self) -> u32 {
        self.by_state().iter().map(|(_, count)| count).sum()
    }

    /// Such as `97 done, 3 running`.
    pub fn words(&self) -> String {
        let words = self
            .by_state()
            .into_iter()
            .filter(|(_, count)| *count > 0)
            .map(|(state, count)| format!("{count} {state}"));
        words.collect::<Vec<_>>().join(", ")
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Retrying {
    /// Whether the tasks that are done stay so.
    pub failed: bool,
    /// Whether you have kept all that you want of the earlier attempt. A retry deletes the results that the site holds, and a
    /// home-bound script writes its log anew, so without this the site refuses to retry a job that has left either.
    pub kept: bool,
}

/// Keeps one call from holding up the state machine.
pub const MOST_IN_BATCH: usize = 256;

/// The jobs of a batch up to the first that failed.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Submitted {
    pub ids: Vec<String>,
    pub error: Option<Problem>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct JobView {
    pub id: String,
    /// What a script sees as `SLURM_JOB_ID` and `%j`. It names the job too.
    pub number: Option<u32>,
    /// What Slurm's own commands call a script that Slurm has as it is, such as `77`, or `77_3` for a task of an array.
    pub slurm_id: Option<String>,
    /// The id of the array that the job is a task of. An array has its own id here.
    pub array: Option<String>,
    /// A task's index in its array.
    pub index: Option<u32>,
    /// An array's indices, as `--array` takes them.
    pub indices: Option<String>,
    /// For an array, how many of its tasks are in each state.
    pub tasks: Option<TasksView>,
    /// The job's dependency, in Slurm's syntax, unless Slurm judges that.
    pub dependency: Option<String>,
    /// The jobs and arrays whose results it gets as inputs.
    #[serde(default)]
    pub input_from: Vec<String>,
    pub name: Option<String>,
    pub user: String,
    pub vo: String,
    pub vo_id: String,
    pub group: String,
    #[schemars(with = "String")]
    pub state: JobStatus,
    /// Why it waits, or why it ended as it did.
    pub reason: Option<String>,
    /// Of a job that is over: the part of `reason` that its exit status and its own output do not tell.
    pub note: Option<String>,
    pub held: bool,
    pub bound: Bound,
    /// Whether the site writes its results into its submit folder.
    pub delivered: bool,
    /// The paths of the folders that it has brought with `--with`.
    pub with: Vec<String>,
    /// Its image as it was named, and the digest of that image's config.
    pub image: Option<String>,
    pub site: Option<String>,
    /// The partner through which that site is reached, if it is another.
    pub via: Option<String>,
    pub contract: Option<String>,
    pub attempt: u32,
    pub ending: Option<String>,
    pub exit_code: Option<u8>,
    pub submitted: String,
    pub planned_start: Option<String>,
    pub started: Option<String>,
    pub ended: Option<String>,
    /// How long it has run.
    pub elapsed_s: Option<u64>,
    pub cpus: u64,
    pub nodes: u32,
    pub memory_bytes: Option<u64>,
    pub gpus: u64,
    /// The room that it has booked on its host's disk.
    pub disk_bytes: Option<u64>,
    pub time_s: u64,
    /// When the site deletes what the job printed and its results. Null if it keeps none.
    pub results_expire: Option<String>,
    pub rerun: bool,
    pub command: Vec<String>,
    pub outputs: Vec<String>,
    pub has_deliveries: bool,
    pub reservation: Option<String>,
    /// Of a job that is split, or in a reservation. The job's own site, contract and files are those of the first.
    pub parts: Vec<crate::reservations::PortionView>,
}

impl JobView {
    pub fn title(&self) -> String {
        let title = self.name.clone().unwrap_or_else(|| crate::preamble::as_typed(&self.command).join(" "));
        match (self.tasks, self.index) {
            (Some(tasks), _) => format!("[{} tasks] {title}", tasks.total()),
            (None, Some(index)) => format!("[{index}] {title}"),
            (None, None) => title,
        }
    }

    /// The reason, which for an array that is not over begins with the counts of its tasks.
    pub fn summary(&self) -> String {
        let counts = self.tasks.filter(|_| !self.is_over()).map(|tasks| tasks.words());
        counts.into_iter().chain(self.reason.clone()).collect::<Vec<_>>().join("; ")
    }

    /// Whether the job is in this state, or is an array with a task that is.
    pub fn has_state(&self, word: &str) -> bool {
        let of_tasks = self.tasks.iter().flat_map(TasksView::by_state).filter(|(_, count)| *count > 0);
        of_tasks
            .map(|(state, _)| state)
            .chain([self.state])
            .any(|state| word.eq_ignore_ascii_case(state.as_str()))
    }

    /// As it would be typed, so that its words stay apart. No job's word holds the NUL that cannot be quoted.
    pub fn command_line(&self) -> String {
        shlex::try_join(crate::preamble::as_typed(&self.command).iter().map(String::as_str))
            .unwrap_or_default()
    }

    /// Of all its parts.
    pub fn sites(&self) -> Option<String> {
        let parts = self.parts.iter().map(|part| part.site.clone());
        parts.reduce(|all, site| format!("{all}+{site}")).or(self.site.clone())
    }

    pub fn is_over(&self) -> bool {
        !matches!(self.state, JobStatus::Waiting | JobStatus::Running)
    }
}

/// On a job's file: `true` once the body reaches the end of all that there will ever be.
pub const COMPLETE_HEADER: &str = "intertie-complete";
/// On a job's file: the attempt that wrote it.
pub const ATTEMPT_HEADER: &str = "intertie-attempt";

/// Of the number that `submit` picks for a job. The job's id begins with them.
pub const NUMBER_DIGITS: usize = 9;

/// An entry of a running job's folder.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct EntryView {
    pub name: String,
    /// `file`, `folder`, `link` or `other`.
    pub kind: String,
    pub bytes: u64,
    pub modified: String,
}

/// On a piece of a running job's file: the size of the whole file.
pub const SIZE_HEADER: &str = "intertie-size";
