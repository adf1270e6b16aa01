//! The JSON of jobs, which `--json` prints as it is. Fields may be added, never changed.

use std::collections::BTreeMap;

use intertie_protocol::Name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::types::Problem;
use crate::mandate::{Before, Raw};

/// What a command must know before it prepares a job.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Submitting {
    pub(crate) site: String,
    /// `local`, `slurm` or `htcondor`.
    pub(crate) backend: String,
    pub(crate) input_limit_bytes: u64,
    /// Why the site cannot act as your Unix user. It is null if the site can.
    pub(crate) cannot_act_as_you: Option<String>,
    /// Whether the site acts as you through its deputy, which needs a proof for each mandate.
    pub(crate) needs_proof: bool,
    /// The `slurm.conf` of the site's Slurm. It is null if that is where Slurm's commands look by default.
    pub(crate) slurm_config: Option<Raw>,
}

/// Where a job may run.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Bound {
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
pub(crate) struct SeenAs {
    pub(crate) path: String,
    /// The user's home folder, unless it lies beneath `path`.
    pub(crate) home: Option<String>,
    /// Whether the job cannot run where the folder would have another path.
    pub(crate) is_needed: bool,
    pub(crate) umask: u32,
}

/// A signal that warns a job of its time limit.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Signal {
    pub(crate) number: u8,
    pub(crate) before_s: u16,
    /// Whether it goes to the command itself. Otherwise it goes to the tasks that `srun` has started.
    pub(crate) to_command: bool,
}

/// What a command needs to fetch a job's results or to show its log files.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct SubmitFolderView {
    /// Null if the site has no mandate for the job, or if the job is another user's.
    pub(crate) path: Option<Raw>,
    pub(crate) before: Before,
    /// The files to which a home-bound job prints its standard output and its standard error.
    pub(crate) logs: [Option<Raw>; 2],
    /// Whether the job is the caller's own.
    pub(crate) is_yours: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct StdinView {
    /// The site has so many bytes, and takes the next ones at this offset.
    pub(crate) bytes: u64,
    pub(crate) is_ended: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Uploaded {
    pub(crate) inputs: String,
    pub(crate) bytes: u64,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NewJob {
    pub(crate) key: Option<String>,
    pub(crate) command: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) name: Option<String>,
    pub(crate) vo: Option<String>,
    pub(crate) cpus: Option<u64>,
    pub(crate) nodes: Option<u32>,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) gpus: Option<u64>,
    /// In place of those four.
    pub(crate) parts: Vec<super::part::Part>,
    /// The room that it books on its host's disk, besides its inputs.
    pub(crate) disk_bytes: Option<u64>,
    pub(crate) slurm_variables: bool,
    #[schemars(with = "Vec<Vec<String>>")]
    pub(crate) constraint: Vec<Vec<Name>>,
    pub(crate) cpu_mhz: Vec<(u32, u32)>,
    pub(crate) firm: bool,
    pub(crate) time_s: Option<u64>,
    pub(crate) at: Option<String>,
    pub(crate) transit: bool,
    /// In millionths of a credit.
    pub(crate) max_price: Option<u64>,
    pub(crate) rerun: bool,
    pub(crate) split: bool,
    /// That each part of a split job exchanges with the others.
    pub(crate) exchange_bytes: Option<u64>,
    pub(crate) reservation: Option<String>,
    pub(crate) inputs: Option<String>,
    /// In a dry run, which uploads nothing.
    pub(crate) input_bytes: Option<u64>,
    /// Whether the inputs hold symbolic links.
    pub(crate) has_links: bool,
    /// Names and patterns. `.` selects every new or changed file.
    pub(crate) outputs: Vec<String>,
    pub(crate) deliveries: Vec<intertie_core::Delivery>,
    /// The variables that are not UTF-8, each as the bytes of its name and of its value.
    pub(crate) env_bytes: Vec<(Vec<u8>, Vec<u8>)>,
    pub(crate) seen_as: Option<SeenAs>,
    /// Whether the job reads what is posted to its `stdin` route.
    pub(crate) stdin: bool,
    pub(crate) signal: Option<Signal>,
    /// The job does not start before this time, in RFC 3339.
    pub(crate) begin: Option<String>,
    /// The job does not start until it is released.
    pub(crate) hold: bool,
    /// Nine digits, with which the job's id will begin.
    pub(crate) number: Option<u32>,
    /// Options of `sbatch`, such as `--account=a`, for when the job runs in the home Slurm under your name.
    pub(crate) batch_options: Vec<String>,
    /// This and the fields after it are for the `intertie` command, which alone writes mandates.
    pub(crate) bound: Bound,
    /// The hash of an upload that describes the submit folder.
    pub(crate) mandate: Option<String>,
    /// Whether the site writes the results into the submit folder.
    pub(crate) deliver: bool,
    /// A hash that stands in for the inputs when a `key` is used again.
    pub(crate) script: Option<String>,
    /// What Slurm calls the script, which waits in its queue on hold. Without it, a new job whose `bound` is `slurm` is only judged.
    pub(crate) slurm_id: Option<String>,
    /// Slurm's ids of the scripts that it depends on, and whether one of them is enough.
    pub(crate) slurm_after: Vec<String>,
    pub(crate) slurm_after_any: bool,
    /// Whether it also depends on your earlier scripts of the same name.
    pub(crate) slurm_singleton: bool,
}

/// Keeps one call from holding up the state machine.
pub(crate) const MOST_IN_BATCH: usize = 256;

/// The jobs of a batch up to the first that failed.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Submitted {
    pub(crate) ids: Vec<String>,
    pub(crate) error: Option<Problem>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct JobView {
    pub(crate) id: String,
    /// What a script sees as `SLURM_JOB_ID` and `%j`. It names the job too.
    pub(crate) number: Option<u32>,
    /// What Slurm's own commands call a script that Slurm has as it is, such as `77`, or `77_3` for a task of an array.
    pub(crate) slurm_id: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) user: String,
    pub(crate) vo: String,
    pub(crate) vo_id: String,
    pub(crate) group: String,
    pub(crate) state: String,
    /// Why it waits, or why it ended as it did.
    pub(crate) reason: Option<String>,
    /// Of a job that is over: the part of `reason` that its exit status and its own output do not tell.
    pub(crate) note: Option<String>,
    pub(crate) held: bool,
    pub(crate) bound: Bound,
    /// Whether the site writes its results into its submit folder.
    pub(crate) delivered: bool,
    pub(crate) site: Option<String>,
    /// The partner through which that site is reached, if it is another.
    pub(crate) via: Option<String>,
    pub(crate) contract: Option<String>,
    pub(crate) attempt: u32,
    pub(crate) ending: Option<String>,
    pub(crate) exit_code: Option<u8>,
    pub(crate) submitted: String,
    pub(crate) planned_start: Option<String>,
    pub(crate) started: Option<String>,
    pub(crate) ended: Option<String>,
    /// How long it has run.
    pub(crate) elapsed_s: Option<u64>,
    pub(crate) cpus: u64,
    pub(crate) nodes: u32,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) gpus: u64,
    /// The room that it has booked on its host's disk.
    pub(crate) disk_bytes: Option<u64>,
    pub(crate) time_s: u64,
    /// When the site deletes what the job printed and its results. Null if it keeps none.
    pub(crate) results_expire: Option<String>,
    pub(crate) rerun: bool,
    pub(crate) command: Vec<String>,
    pub(crate) outputs: Vec<String>,
    pub(crate) has_deliveries: bool,
    pub(crate) reservation: Option<String>,
    /// Of a job that is split, or in a reservation. The job's own site, contract and files are those of the first.
    pub(crate) parts: Vec<super::reservation_types::PortionView>,
}

impl JobView {
    pub(crate) fn title(&self) -> String {
        self.name.clone().unwrap_or_else(|| crate::jobfile::as_typed(&self.command).join(" "))
    }

    /// As it would be typed, so that its words stay apart. No job's word holds the NUL that cannot be quoted.
    pub(crate) fn command_line(&self) -> String {
        shlex::try_join(crate::jobfile::as_typed(&self.command).iter().map(String::as_str))
            .unwrap_or_default()
    }

    /// Of all its parts.
    pub(crate) fn sites(&self) -> Option<String> {
        let parts = self.parts.iter().map(|part| part.site.clone());
        parts.reduce(|all, site| format!("{all}+{site}")).or(self.site.clone())
    }

    pub(crate) fn is_over(&self) -> bool {
        !matches!(self.state.as_str(), "waiting" | "running")
    }
}

/// On a job's file: `true` once the body reaches the end of all that there will ever be.
pub(crate) const COMPLETE_HEADER: &str = "intertie-complete";
/// On a job's file: the attempt that wrote it.
pub(crate) const ATTEMPT_HEADER: &str = "intertie-attempt";

/// Of the number that `submit` picks for a job. The job's id begins with them.
pub(crate) const NUMBER_DIGITS: usize = 9;
