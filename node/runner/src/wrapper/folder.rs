//! A contract's folder: the claim that lets it start at most once, and the record of its end.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use intertie_protocol::{Ending, Hash, Outcome, Part, Time};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::cgroup::Cgroups;
use super::{capture, now, removal, tree};

pub const CLAIM: &str = "claim";
const SOCKET: &str = "socket";
pub const STARTED: &str = "started";
pub const OUTCOME: &str = "outcome";
/// While a file of this name exists, a bundle starts no further member, and a job that is stopped has not been evicted.
const ENOUGH: &str = "enough";
/// The name of the file that holds the order. Only the folder of a batch system's job has it.
pub const ORDER: &str = "order";

#[derive(Serialize, Deserialize)]
pub enum Claim {
    /// The daemon came first, so the command never runs.
    Withdrawn(Outcome),
    /// A wrapper came first. The mark and the cgroups serve to find what it leaves behind if it is killed.
    Wrapper { mark: String, cgroups: Cgroups },
    /// The batch system's job of this number came first.
    Batch(String),
}

#[derive(Clone)]
pub struct Folder(PathBuf);

/// A path to the wrapper's socket that fits a socket address however long the site's path is.
pub struct Address {
    pub path: PathBuf,
    _folder: File,
}

pub fn jobs(site: &Path) -> PathBuf {
    site.join("jobs")
}

pub fn name_of(part: Part) -> &'static str {
    match part {
        Part::Inputs => "inputs.tar",
        Part::Stdout => "stdout",
        Part::Stderr => "stderr",
        Part::Outputs => "outputs.tar",
        Part::Stdin => "stdin",
    }
}

pub fn create_jobs(site: &Path) -> io::Result<()> {
    create_private(&jobs(site))?;
    File::open(site)?.sync_all()
}

pub(crate) fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Folder {
    pub fn of(site: &Path, contract: Hash) -> Self {
        Self(jobs(site).join(contract.to_string()))
    }

    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    /// Creates the folder. Only the daemon does so, so a wrapper that comes after a purge finds nothing to claim.
    pub fn create(&self) -> io::Result<()> {
        create_private(&self.0)
    }

    pub fn file(&self, part: Part) -> PathBuf {
        self.0.join(name_of(part))
    }

    /// Returns the path of a file that the backend keeps in this folder for its own use.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Returns the folder that holds all that the job may write.
    pub fn scratch(&self) -> PathBuf {
        self.0.join("scratch")
    }

    pub fn address(&self) -> io::Result<Address> {
        let folder = File::open(&self.0)?;
        Ok(Address { path: format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into(), _folder: folder })
    }

    pub fn exists(&self) -> io::Result<bool> {
        self.0.try_exists()
    }

    /// Has a running bundle hand back the members that it has not started. If this fails, they only run after all.
    pub fn say_enough(&self) {
        let _ = File::create_new(self.0.join(ENOUGH));
    }

    pub(crate) fn has_had_enough(&self) -> bool {
        self.0.join(ENOUGH).exists()
    }

    pub fn is_claimed(&self) -> io::Result<bool> {
        self.0.join(CLAIM).try_exists()
    }

    /// Claims the contract for a wrapper, unless it is taken. The socket is bound first, so a claim
    /// with nobody listening always means that the wrapper is dead.
    pub(crate) fn claim(&self, mark: &str, cgroups: &Cgroups) -> io::Result<Option<UnixListener>> {
        let _lock = self.lock()?;
        if self.is_claimed()? {
            return Ok(None);
        }
        let _ = fs::remove_file(self.0.join(SOCKET));
        let listener = UnixListener::bind(&self.address()?.path)?;
        self.write_claim(&Claim::Wrapper { mark: mark.to_owned(), cgroups: cgroups.clone() })?;
        Ok(Some(listener))
    }

    /// Claims the contract for a wrapper on another machine than the daemon's, where neither a lock nor a socket
    /// would reach. Returns whether the contract was still unclaimed.
    pub(crate) fn claim_alone(&self) -> io::Result<bool> {
        let number = std::env::var("SLURM_JOB_ID").unwrap_or_default();
        match self.draft(&Claim::Batch(number))?.persist_noclobber(self.0.join(CLAIM)) {
            Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => Ok(false),
            claim => claim?.sync_all().and_then(|()| File::open(&self.0)?.sync_all()).map(|()| true),
        }
    }

    /// Claims the contract so that it never starts, unless it is taken.
    pub fn withdraw(&self, note: &str) -> io::Result<()> {
        self.take_claim(&Claim::Withdrawn(Outcome::bare(Ending::NotStarted, now(), note))).map(drop)
    }

    /// Writes the claim unless the contract is already claimed. Returns whether it wrote the claim.
    pub fn take_claim(&self, claim: &Claim) -> io::Result<bool> {
        if self.is_claimed()? {
            return Ok(false);
        }
        self.create()?;
        let _lock = self.lock()?;
        if self.is_claimed()? {
            return Ok(false);
        }
        self.write_claim(claim).map(|()| true)
    }

    pub fn claimant(&self) -> io::Result<Option<Claim>> {
        self.read(CLAIM)
    }

    pub fn outcome(&self) -> io::Result<Option<Outcome>> {
        self.read(OUTCOME)
    }

    /// Records when the job started. Only a lost job's outcome needs this, so it is not worth a sync.
    pub(crate) fn note_start(&self, time: Time) {
        let _ = fs::write(self.0.join(STARTED), time.0.to_string());
    }

    pub fn record(&self, outcome: &Outcome) -> io::Result<()> {
        let draft = self.draft(outcome)?;
        draft.as_file().sync_all()?;
        draft.persist(self.0.join(OUTCOME))?;
        self.sync_names()
    }

    /// The outcome of a claimed contract whose wrapper, if it had one, is gone.
    pub fn settle(&self) -> io::Result<Outcome> {
        let lock = self.lock()?;
        let outcome = match (self.read(OUTCOME)?, self.read(CLAIM)?) {
            (Some(outcome), _) | (None, Some(Claim::Withdrawn(outcome))) => outcome,
            (None, claim) => {
                end_leftovers(claim);
                let _ = removal::remove(&self.scratch());
                let _ = fs::remove_file(self.file(Part::Outputs));
                let outcome = Outcome {
                    started: self.read(STARTED)?,
                    stdout: capture::salvage(&self.file(Part::Stdout))?,
                    stderr: capture::salvage(&self.file(Part::Stderr))?,
                    ..Outcome::bare(
                        Ending::Lost,
                        now(),
                        "the job's wrapper was killed, or its machine went down",
                    )
                };
                self.record(&outcome)?;
                outcome
            }
        };
        // Whoever wrote it may have died before syncing.
        lock.sync_all()?;
        Ok(outcome)
    }

    pub fn purge(&self) -> io::Result<()> {
        let _lock = match self.lock() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            lock => lock?,
        };
        match UnixStream::connect(&self.address()?.path) {
            Ok(_) => return Err(io::Error::other("the job is still running")),
            Err(error) if !nobody_listens(&error) => return Err(error),
            Err(_) if self.0.join(OUTCOME).try_exists()? => {}
            Err(_) => end_leftovers(self.read(CLAIM)?),
        }
        // The slow part goes first, so that a crash in it leaves the claim and the outcome whole.
        removal::remove(&self.scratch())?;
        removal::remove(&self.0)
    }

    fn lock(&self) -> io::Result<File> {
        let folder = File::open(&self.0)?;
        folder.lock()?;
        Ok(folder)
    }

    fn write_claim(&self, claim: &Claim) -> io::Result<()> {
        self.draft(claim)?.persist_noclobber(self.0.join(CLAIM))?.sync_all()?;
        self.sync_entry()
    }

    /// Makes the names in the folder durable.
    pub(crate) fn sync_names(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }

    /// Makes the folder itself durable, with the names in it.
    pub fn sync_entry(&self) -> io::Result<()> {
        self.0.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())
    }

    /// Writes a file for the daemon, which a crash may lose.
    pub(super) fn leave(&self, name: &str, content: &[u8]) -> io::Result<()> {
        Ok(self.draft_of(content)?.persist(self.0.join(name)).map(drop)?)
    }

    fn draft(&self, content: &impl Serialize) -> io::Result<NamedTempFile> {
        self.draft_of(&serde_json::to_vec(content)?)
    }

    fn draft_of(&self, content: &[u8]) -> io::Result<NamedTempFile> {
        // A daemon that is not root reads a user's records by its group.
        let mut draft =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o640)).tempfile_in(&self.0)?;
        draft.write_all(content)?;
        Ok(draft)
    }

    /// Reads one of the folder's records. A file that a power loss left torn counts as missing, which leads to the
    /// safe answer that the job is lost.
    fn read<T: DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        match fs::read(self.0.join(name)) {
            Ok(bytes) => Ok(serde_json::from_slice(&bytes).ok()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }
}

pub fn nobody_listens(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound)
}

fn end_leftovers(claim: Option<Claim>) {
    if let Some(Claim::Wrapper { mark, cgroups }) = claim {
        tree::end_marked(&mark);
        cgroups.remove();
    }
}
