//! Acting as a job's user. An *errand* is one thing done with a user's rights, in a process of its own: steering a
//! job in Slurm, running a home-bound job, or delivering results.
//!
//! A daemon starts that process itself if it is root, or if the user is its own. Any other daemon asks the *deputy*,
//! a small service that runs as root. The deputy does not trust the daemon: it acts only on a [mandate](crate::mandate)
//! for which the user has left a [proof](proofs).

pub mod last_words;
pub mod proofs;
pub mod service;
pub mod tool;

use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use intertie_host::files::SocketPath;
use intertie_protocol::JobId;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::identity;
use crate::mandate::Numbers;
use crate::order::Order;

/// The program name under which the binary runs an errand.
pub(crate) const ERRAND: &str = "intertie-errand";
/// The most files that an errand takes along: a mandate, a job's pipes and its cgroups.
pub(crate) const MOST_FILES: usize = 16;
/// How long an errand may take to answer, since its user can stop it and so can a file system that hangs. Only an
/// errand that moves files or runs the user's own command may take longer.
const ANSWERS_WITHIN: Duration = Duration::from_secs(40);

/// The argument of an errand that the deputy has started.
pub(crate) const GUARDED: &str = "guarded";

/// The name of the folder that [`Errand::MakeFolder`] makes.
pub const MADE: &str = "job";

#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// Runs a command of the batch system, and answers with what it has printed.
    Tool { line: Vec<String>, input: String, config: Option<PathBuf> },
    /// Makes a job's folder in this draft of the spool. It belongs to the user, and inherits the daemon's group.
    MakeFolder(PathBuf),
    /// Removes what a wrapper that was killed has left in this folder of the spool.
    Clear(PathBuf),
    /// Becomes the supervisor of a home-bound job, and answers with its process id.
    #[serde(rename = "Keep")]
    Supervise { order: Box<Order>, variables: Vec<(String, String)> },
    /// Kills the processes of the run with this mark, whose supervisor is gone.
    End(String),
    /// Writes results into the submit folder. Standard output, standard error and the archive come along.
    Deliver { job: JobId, number: Option<u32>, rank: usize },
    /// Answers with the line of a home-bound script's errors that best says why it failed.
    LastWords(Numbers),
    /// Runs the command and sends the mail that the mandate asks for.
    AtEnd(crate::at_end::Ended),
    /// Has the program's [`Stager`] read or write a task's files. `site` is the site's folder, which stays closed.
    Stage { site: PathBuf, request: serde_json::Value },
    /// Removes the mandate's proof, since its jobs are over.
    Retire,
}

/// Does the work of [`Errand::Stage`], for which this crate lacks the libraries. It is given the request, the site's folder,
/// the mandate if there is one, and the files that have come along.
pub type Stager =
    fn(serde_json::Value, &Path, Option<&crate::mandate::Mandate>, Vec<File>) -> Result<serde_json::Value>;

/// The means to act as one user, for one job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proxy {
    /// The site's folder.
    pub site: PathBuf,
    pub uid: u32,
    pub mandate: Option<PathBuf>,
}

/// The deputy does not answer, which says nothing about the errand.
#[derive(Debug, thiserror::Error)]
#[error("the site's deputy is not running ({0}); its admin can start it with `intertie deputy`, as root")]
pub struct Absent(io::Error);

/// Whether this process can become the user by itself.
pub fn is_direct(uid: u32) -> bool {
    geteuid().is_root() || geteuid().as_raw() == uid
}

fn connect(site: &Path) -> Result<UnixStream, Absent> {
    let connect = || UnixStream::connect(SocketPath::new(&site.join(service::FOLDER), service::SOCKET)?.path);
    connect().map_err(Absent)
}

/// Says why this daemon cannot act as the user, if it cannot.
pub fn check(site: &Path, uid: u32) -> Result<()> {
    if is_direct(uid) {
        return Ok(());
    }
    identity::check_ordinary(uid)?;
    check_service(site)
}

/// Says why this daemon cannot act as any user but its own, if it cannot.
pub fn check_service(site: &Path) -> Result<()> {
    if !geteuid().is_root() {
        connect(site).context("the daemon is not root")?;
    }
    Ok(())
}

/// Returns the path of a batch system's config, if it can be trusted. A config can name programs to load, so no other
/// user is given a config that the daemon could have written.
pub fn trusted_config(named: &Path, daemon: u32) -> Result<PathBuf> {
    let real = named.canonicalize().with_context(|| format!("cannot read {}", named.display()))?;
    let is_daemons = |path: &Path| path.metadata().map_or(true, |about| about.uid() == daemon);
    anyhow::ensure!(
        !real.ancestors().any(is_daemons),
        "{} must not belong to the daemon's user",
        real.display()
    );
    Ok(real)
}

/// Starts this binary for an errand, which it reads from `link`. Only the deputy gives it `proofs`.
fn spawn(link: OwnedFd, proofs: Option<OwnedFd>) -> io::Result<Child> {
    let kept = ["PATH", "SLURM_CONF", "CONDOR_CONFIG"];
    Command::new("/proc/self/exe")
        .arg0(ERRAND)
        .arg(if proofs.is_some() { GUARDED } else { "direct" })
        .env_clear()
        .envs(kept.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
        .current_dir("/")
        .stdin(link)
        .stdout(proofs.map_or(Stdio::null(), Stdio::from))
        .stderr(Stdio::null())
        .spawn()
}

impl Proxy {
    /// Runs the errand, and blocks until it is done.
    pub fn call<T: DeserializeOwned>(&self, errand: &Errand, files: &[BorrowedFd]) -> Result<T> {
        let (answer, child) = self.begin(errand, files)?;
        child.map(|mut child| child.kill().and_then(|()| child.wait())).transpose()?;
        answer
    }

    /// Starts the errand and returns its answer, though its process may go on. That process is a child of this
    /// process, unless the deputy has started it.
    pub(crate) fn begin<T: DeserializeOwned>(
        &self,
        errand: &Errand,
        files: &[BorrowedFd],
    ) -> Result<(Result<T>, Option<Child>)> {
        let mandate =
            self.mandate.as_ref().map(File::open).transpose().context("the job's mandate is gone")?;
        let (link, child) = if is_direct(self.uid) {
            let (ours, theirs) = UnixStream::pair()?;
            (ours, Some(spawn(theirs.into(), None)?))
        } else {
            (connect(&self.site)?, None)
        };
        let files: Vec<_> = mandate.iter().map(AsFd::as_fd).chain(files.iter().copied()).collect();
        let exchange = || {
            let moves_files = matches!(
                errand,
                Errand::Deliver { .. } | Errand::Clear(_) | Errand::AtEnd(_) | Errand::Stage { .. }
            );
            link.set_read_timeout((!moves_files).then_some(ANSWERS_WITHIN))?;
            link.set_write_timeout(Some(ANSWERS_WITHIN))?;
            // The user comes first and by itself, so that the rest is read only with that user's rights.
            let header = [&self.uid.to_le_bytes()[..], &[mandate.is_some().into()]].concat();
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
            let mut passed = SendAncillaryBuffer::new(&mut space);
            anyhow::ensure!(
                passed.push(SendAncillaryMessage::ScmRights(&files)),
                "an errand has too many files"
            );
            sendmsg(&link, &[IoSlice::new(&header)], &mut passed, SendFlags::NOSIGNAL)?;
            // An errand that is refused may have hung up by now, and has said why.
            (&link).write_all(&[serde_json::to_vec(errand)?, b"\n".into()].concat()).ok();
            let mut line = String::new();
            BufReader::new(io::Read::take(&link, 64 << 20))
                .read_line(&mut line)
                .context("the errand gave no answer")?;
            let answer: Result<T, String> =
                serde_json::from_str(&line).context("the errand ended without an answer")?;
            answer.map_err(|words| anyhow!(words))
        };
        Ok((exchange(), child))
    }
}
