//! What a daemon tells a wrapper to run. An order lies in a running job's folder, so later releases must read it.

use std::path::PathBuf;

use intertie_host::disk::Whose;
use intertie_protocol::{Amount, Blob, Bundle, Extra, Ranks, Span, SubmitFolder, Time, Warning};
use serde::{Deserialize, Serialize};

/// The usual time between SIGTERM and SIGKILL, which is also Slurm's default.
pub const KILL_GRACE: Span = Span::seconds(30);

/// The most that `--signal` stretches that time to.
pub const LONGEST_GRACE: Span = Span::minutes(5);

/// What to run, and within which bounds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    /// The path of an untrusted tar archive of inputs, or for a home-bound job the path of its mandate.
    pub inputs: Option<PathBuf>,
    /// The files or folders to send back, as untrusted relative paths.
    pub outputs: Vec<String>,
    /// The most bytes that stdout, stderr and the archive of outputs may have together.
    pub output_limit: u64,
    /// The resources that the job may use. A memory of zero sets no limit.
    pub amount: Amount,
    /// The wrapper does not start the job before this time.
    pub not_before: Time,
    pub start_by: Time,
    pub duration: Span,
    pub sandbox: bool,
    /// The user and group that a sandboxed job has on the host, in place of spare ids.
    #[serde(rename = "account")]
    pub run_as: Option<(u32, u32)>,
    /// The job's groups of tasks, each with its count of nodes.
    pub parts: Vec<Ranks>,
    /// Whether `amount` describes one of those nodes, and not all of them together.
    pub is_one_node: bool,
    pub is_virtual: bool,
    /// Whether a sandboxed job keeps the machine's network.
    pub is_networked: bool,
    pub cluster: Option<Surroundings>,
    /// The site's time, for a wrapper on the daemon's machine.
    pub clock: Option<intertie_host::clock::Anchor>,
    /// The time between SIGTERM and SIGKILL. An order that the first release wrote lacks this field and the fields below.
    #[serde(default = "usual_grace")]
    pub grace: Span,
    #[serde(default)]
    pub extras: Vec<Extra>,
    #[serde(default)]
    pub personal: Option<AsUser>,
    #[serde(default)]
    pub disk: Allowance,
    #[serde(default)]
    pub trees: Vec<Tree>,
    /// Whether the site's admin has forbidden images.
    #[serde(default)]
    pub forbids_images: bool,
    /// The tree with which the working folder begins. The archive of inputs is unpacked over it.
    #[serde(default)]
    pub input_tree: Option<InputTree>,
    /// The site's modules, for a job that loads some.
    #[serde(default)]
    pub modules: Option<ModuleSystem>,
    /// It is set for a job that may connect to other machines, and lists the addresses that the site keeps from it. Private
    /// ranges and the addresses of the job's own node are closed without being listed.
    #[serde(default)]
    pub outbound: Option<Vec<ipnet::Ipv4Net>>,
    /// Whether the job may be evicted. If it is ended from outside and has not been withdrawn, it gets the signal that it has asked for, and its whole
    /// folder comes home.
    #[serde(default)]
    pub yields: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InputTree {
    pub tree: Tree,
    /// Whether the job may get it as a layer that it shares with other jobs, in place of a copy of its own.
    pub is_shared: bool,
}

/// A site's environment modules.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleSystem {
    /// The program behind the shell function `module`.
    pub command: PathBuf,
    /// The folders of modulefiles.
    pub paths: Vec<PathBuf>,
    /// The folders of the software itself.
    pub folders: Vec<PathBuf>,
}

/// One of the job's trees, as the site has it. The extras say where the job sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tree {
    pub blob: Blob,
    /// The folder with its files. For a job that could not read that folder, it is an archive of them.
    pub path: PathBuf,
}

fn usual_grace() -> Span {
    KILL_GRACE
}

/// The user of a job that runs under that user's own account.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AsUser {
    pub uid: u32,
    /// The job's number, which picks its task from a mandate.
    pub number: Option<u32>,
    pub is_home_bound: bool,
}

impl Order {
    pub(crate) fn submit_folder(&self) -> Option<&SubmitFolder> {
        self.extras
            .iter()
            .find_map(|extra| if let Extra::Folder(folder) = extra { Some(folder) } else { None })
    }

    pub fn warning(&self) -> Option<Warning> {
        self.extras
            .iter()
            .find_map(|extra| if let Extra::Signal(warning) = extra { Some(*warning) } else { None })
    }

    pub fn bundle(&self) -> Option<&Bundle> {
        self.extras
            .iter()
            .find_map(|extra| if let Extra::Bundle(bundle) = extra { Some(bundle) } else { None })
    }

    /// Whether a sandboxed job keeps the machine's network or joins its cluster's.
    pub(crate) fn shares_network(&self) -> bool {
        self.is_networked || self.cluster.as_ref().is_some_and(|cluster| cluster.netns.is_some())
    }

    pub(crate) fn has_terminal(&self) -> bool {
        self.extras.contains(&Extra::Terminal)
    }

    pub fn has_stdin(&self) -> bool {
        self.extras.contains(&Extra::Stdin)
    }
}

/// What the jobs of one virtual private cluster share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Surroundings {
    /// The cluster's number, which has 24 bits. It gives the jobs one user id, so that they can change each other's files.
    pub number: u32,
    pub netns: Option<PathBuf>,
    pub scratch: Option<PathBuf>,
}

/// What the site allows one job.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Allowance {
    /// What the job has booked. Without a booking it may fill a quarter of the disk, as long as there is room.
    pub booked: Option<u64>,
    /// What the site's admin allows any job.
    pub most: Option<u64>,
    pub whose: Whose,
}
