//! What runs a job on its node, whichever backend has started it.
//!
//! ```text
//! daemon or batch system
//! └ wrapper    claims the contract, holds the clock and the limits, writes the job's files
//!   └ keeper      has the job's rights; unpacks, starts the command, reaps, packs
//!     └ command
//! ```

pub(crate) mod capture;
pub(crate) mod cgroup;
mod channel;
mod chirp;
mod environment;
pub(crate) mod etc;
pub(crate) mod folder;
pub(crate) mod followers;
pub(crate) mod gpus;
mod home;
mod inputs;
mod keeper;
mod network;
mod opaque;
mod outputs;
pub(crate) mod probe;
mod process;
pub(crate) mod removal;
mod run;
mod sandbox;
mod scontrol;
mod space;
mod srun;
mod stdin;
mod submit_folder;
mod suspension;
mod syscalls;
pub(crate) mod tree;
pub(crate) mod view;
mod watch;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use intertie_host::clock::now;
pub use intertie_host::disk::Whose;
use intertie_protocol::{Amount, Extra, Ranks, Span, SubmitFolder, Time, Warning};
use serde::{Deserialize, Serialize};

use self::cgroup::Hierarchy;
pub(crate) use self::home::{end_as_user, keep_for_user};
pub(crate) use self::process::{detach, hang_up};
pub(crate) use self::sandbox::{NO_NAMESPACES, SPARE_IDS};
pub use self::space::Allowance;
pub(crate) use self::suspension::leave_out;

/// The usual time between SIGTERM and SIGKILL, which is also Slurm's default.
pub(crate) const KILL_GRACE: Span = Span::seconds(30);
/// The most that `--signal` stretches that time to.
pub(crate) const LONGEST_GRACE: Span = Span::minutes(5);
/// The program names under which the daemon starts the binary for this module.
pub(crate) const WRAPPER: &str = "intertie-wrapper";
pub(crate) const PROBE: &str = "intertie-probe";
/// A batch system cannot choose the program's name, so this is its argument. The order is in the current folder.
pub(crate) const IN_BATCH: &str = "--wrap-batch-job";

/// The commands of Slurm that this binary stands in for.
const STAND_INS: [&str; 2] = ["srun", "scontrol"];

/// What to run, and within which bounds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    /// An untrusted tar archive, or for a home-bound job its mandate.
    pub inputs: Option<PathBuf>,
    /// Untrusted relative paths of files or folders.
    pub outputs: Vec<String>,
    /// In bytes, for stdout, stderr and the outputs archive together.
    pub output_limit: u64,
    /// A memory of zero sets no limit.
    pub amount: Amount,
    /// The wrapper waits until then.
    pub not_before: Time,
    pub start_by: Time,
    pub duration: Span,
    pub sandbox: bool,
    /// A sandboxed job's user and group on the host, in place of ids of its own.
    pub account: Option<(u32, u32)>,
    /// Each with its nodes.
    pub parts: Vec<Ranks>,
    /// Whether `amount` is that of one of those nodes, and not of all.
    pub is_one_node: bool,
    pub is_virtual: bool,
    /// Whether a sandbox leaves it the machine's network.
    pub is_networked: bool,
    pub cluster: Option<Surroundings>,
    /// The site's time, for a wrapper on the daemon's machine.
    pub clock: Option<intertie_host::clock::Anchor>,
    /// The time between SIGTERM and SIGKILL. An order that was written by the first release lacks this and what follows.
    #[serde(default = "usual_grace")]
    pub grace: Span,
    #[serde(default)]
    pub extras: Vec<Extra>,
    #[serde(default)]
    pub personal: Option<AsUser>,
    #[serde(default)]
    pub disk: Allowance,
}

fn usual_grace() -> Span {
    KILL_GRACE
}

/// For a job that runs under its user's own account.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AsUser {
    pub uid: u32,
    /// The job's number, which picks its task from a mandate.
    pub number: Option<u32>,
    pub is_home_bound: bool,
}

impl Order {
    fn submit_folder(&self) -> Option<&SubmitFolder> {
        self.extras
            .iter()
            .find_map(|extra| if let Extra::Folder(folder) = extra { Some(folder) } else { None })
    }

    pub(crate) fn warning(&self) -> Option<Warning> {
        self.extras
            .iter()
            .find_map(|extra| if let Extra::Signal(warning) = extra { Some(*warning) } else { None })
    }

    pub(crate) fn has_stdin(&self) -> bool {
        self.extras.contains(&Extra::Stdin)
    }
}

pub(crate) fn lacks_interpreter(program: &Path) -> String {
    format!(
        "the script's first line names the interpreter {}, which does not exist where the job ran",
        crate::tarball::abridged(program)
    )
}

/// The path of this binary. After an upgrade it names the new binary, which serves as well.
fn own_program() -> io::Result<PathBuf> {
    Ok(std::env::current_exe()?.to_string_lossy().trim_end_matches(" (deleted)").into())
}

/// Makes a folder of the stand-ins within `folder`, for a job that has no sandbox.
fn link_stand_ins(folder: &Path, program: &Path) -> io::Result<PathBuf> {
    let tools = folder.join("bin");
    std::fs::create_dir(&tools)?;
    for name in STAND_INS {
        std::os::unix::fs::symlink(program, tools.join(name))?;
    }
    Ok(tools)
}

/// What the jobs of one virtual private cluster share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Surroundings {
    /// Of 24 bits. It gives them one user id, so that they can change each other's files.
    pub number: u32,
    pub netns: Option<PathBuf>,
    pub scratch: Option<PathBuf>,
}

/// What this machine can enforce, in words for its admin. A limit that is `None` is not enforced.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Abilities {
    /// An error gives the cause and a remedy.
    pub sandbox: Result<(), String>,
    pub memory: Option<String>,
    pub cpu: Option<String>,
    /// How a whole process tree is ended.
    pub processes: Option<String>,
}

/// What a wrapper is told about the machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Host {
    pub(crate) site: PathBuf,
    pub(crate) share: Vec<PathBuf>,
    /// Folders besides the site's that a sandbox covers.
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) gpus: u64,
    pub(crate) cgroups: Vec<Hierarchy>,
    pub(crate) starter: Starter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Starter {
    Daemon,
    Slurm,
    Condor,
}

/// Acts as the wrapper, the probe or a stand-in if this process was started as one. It forks, so `main` must
/// call it before any thread exists.
pub fn main() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let program = arguments.next()?;
    if Path::new(&program).ends_with("srun") {
        return Some(srun::main(arguments.collect()));
    }
    if Path::new(&program).ends_with("scontrol") {
        return Some(scontrol::main(arguments.collect()));
    }
    let first = arguments.next()?.into_string().ok()?;
    let (result, mut complaints): (_, Box<dyn Write>) = match program.to_str()? {
        WRAPPER => (run::for_daemon(&first), Box::new(io::stdout())),
        PROBE => (probe::main(&first), Box::new(io::stdout())),
        crate::deputy::ERRAND => (crate::deputy::errand::main(&first), Box::new(io::sink())),
        _ if first == IN_BATCH => (run::for_batch_system(), Box::new(io::stderr())),
        _ => return None,
    };
    let Err(error) = result else { return Some(ExitCode::SUCCESS) };
    write!(complaints, "{error:#}").ok();
    Some(ExitCode::FAILURE)
}
