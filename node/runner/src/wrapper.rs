//! What runs a job on its node, whichever backend has started it.
//!
//! ```text
//! launcher or batch system
//! └ wrapper         claims the contract, holds the clock and the limits, writes the job's files
//!   └ supervisor    has the job's rights; unpacks, starts the command, reaps, packs
//!     └ command
//! ```

pub mod capture;
pub mod cgroup;
mod channel;
mod chirp;
mod environment;
pub mod etc;
pub mod folder;
mod followers;
mod gateway;
pub mod gpus;
mod home;
mod inputs;
pub mod launcher;
mod layers;
pub mod looks;
mod modules;
mod network;
mod opaque;
mod outputs;
mod places;
pub mod probe;
mod process;
pub mod removal;
pub mod run;
mod sandbox;
pub(crate) mod scontrol;
mod slate;
mod space;
pub(crate) mod srun;
mod stdin;
mod submit_folder;
mod supervisor;
mod suspension;
mod syscalls;
mod tenure;
mod terminal;
pub mod tree;
mod trees;
pub mod view;
mod watch;

use std::io;
use std::path::{Path, PathBuf};

use intertie_host::clock::now;
use serde::{Deserialize, Serialize};

use self::cgroup::Hierarchy;
pub use self::environment::DEFAULT_PATH;
pub use self::home::end_as_user;
pub(crate) use self::home::supervise_for_user;
pub use self::modules::VERBS as MODULE_VERBS;
pub use self::network::TUN;
pub(crate) use self::process::{detach, hang_up};
pub use self::sandbox::NO_NAMESPACES;
pub use self::suspension::leave_out;

/// The name that a wrapper shows in its command line, unless a batch system has started it.
pub const WRAPPER: &str = "intertie-wrapper";
/// The program names under which the daemon starts the binary for this module.
pub const LAUNCHER: &str = "intertie-launcher";
pub const PROBE: &str = "intertie-probe";
/// The argument that starts the wrapper under a batch system, which cannot choose the program's name. The order is in
/// the current folder.
pub const IN_BATCH: &str = "--wrap-batch-job";

/// The commands of Slurm that this binary stands in for.
const STAND_INS: [&str; 2] = ["srun", "scontrol"];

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

/// What this machine can enforce, in words for its admin. A limit that is `None` is not enforced.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Abilities {
    /// Whether a sandbox works here. An error gives the cause and a remedy.
    pub sandbox: Result<(), String>,
    pub memory: Option<String>,
    pub cpu: Option<String>,
    /// How a whole process tree is ended.
    pub processes: Option<String>,
}

/// What a wrapper is told about the machine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Host {
    pub site: PathBuf,
    pub share: Vec<PathBuf>,
    /// The folders that a sandbox hides, besides the site's folder.
    pub hidden: Vec<PathBuf>,
    pub gpus: u64,
    pub cgroups: Vec<Hierarchy>,
    pub starter: Starter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Starter {
    Daemon,
    Slurm,
    Condor,
}
