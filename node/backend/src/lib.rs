//! What starts a site's jobs: its own machine, Slurm or HTCondor. Each call is safe to repeat, also after a crash.
//!
//! This crate is internal to Intertie, and its items may change in any release.

mod batch;
mod capabilities;
mod condor;
mod errands;
mod follower;
mod kind;
mod leases;
pub mod local;
mod script;
mod slurm;
mod spool;
mod stock;
mod system;
mod tool;
mod trial;
mod turns;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use intertie_core::SlurmId;
use intertie_host::disk::Disk;
use intertie_policy::Load;
use intertie_protocol::{Hash, Outcome, Part, Refusal, SiteId, Span, Time};
use intertie_runner::order::Order;
use intertie_runner::wrapper::Abilities;
use intertie_runner::wrapper::folder::Folder;
use intertie_runner::wrapper::{folder, looks};

use self::batch::Batch;
pub use self::capabilities::{Access, Capabilities};
pub use self::errands::ErrandLimit;
pub use self::kind::Kind;
use self::script::unreleased;
pub use self::script::unreleased::Standing;
pub use self::slurm::words as slurm_words;
pub use self::system::{Booking, Found, Placement, Territory};
use self::system::{Manner, System};
pub use self::tool::{Tools, User};
pub use self::trial::{Tried, smallest_job};
pub use self::turns::Turn;

/// The time that a wrapper gets to pack a job's files, after the job's own time to end.
const PACKING: Span = Span::minutes(2);

/// What a backend tells of a job's start.
pub struct Start {
    pub at: Time,
    /// The `SLURM_JOB_ID` of a user's own script.
    pub number: Option<u32>,
}

/// What a survey has found at the batch system.
#[derive(Default)]
pub struct Seen {
    /// What it holds beside this site's bookings.
    pub load: Load,
    /// By contract: why its job does not run.
    pub reasons: BTreeMap<Hash, String>,
    pub nodes: Vec<Found>,
    /// The least time until the next survey.
    pub rest: std::time::Duration,
}

/// A site's backend. Its local part is always there, since that also holds every finished job's files, and tries the sandbox.
pub struct Backend {
    local: local::Backend,
    batch: Option<Arc<Batch>>,
}

#[derive(Clone)]
pub struct BatchSettings {
    pub kind: Kind,
    pub tools: Tools,
    pub spool: PathBuf,
    pub accounts: Vec<User>,
}

fn system(kind: Kind, tools: Tools, site: SiteId, accounts: &[User]) -> Option<Arc<dyn System>> {
    kind.open(Manner {
        capabilities: *kind,
        tools,
        site,
        accounts: accounts.into(),
        unfit: Default::default(),
    })
}

/// Returns the batch system's nodes, and whether this user may reserve them.
pub fn discover(kind: Kind, tools: Tools) -> Result<(Vec<Found>, bool)> {
    system(kind, tools, SiteId([0; 32]), &[]).map_or(Ok(Default::default()), |system| system.discover())
}

impl BatchSettings {
    /// Returns the disk that holds jobs' working folders. A batch system that transfers files has one on each node, and
    /// matches jobs to those itself.
    pub fn work_disk(&self, site: &Path) -> Disk {
        if self.kind.transfers_files {
            Disk::ENDLESS
        } else if self.kind.is_batch() {
            Disk::of(&self.spool)
        } else {
            Disk::of(&intertie_runner::wrapper::folder::jobs(site))
        }
    }

    /// Fails if the backend was changed while jobs run. Another backend would not find a running job's claim, and would take the job for unstarted.
    pub fn check_unchanged(&self, site: &Path, has_launches: bool) -> Result<()> {
        let (path, kind) = (site.join("backend"), self.kind.word.to_owned());
        let present = if !self.kind.is_batch() {
            kind
        } else {
            format!(
                "{kind}, with the spool {}",
                self.spool.strip_prefix(site).unwrap_or(&self.spool).display()
            )
        };
        match std::fs::read_to_string(&path) {
            Ok(earlier) if earlier == present => Ok(()),
            Ok(earlier) if has_launches => anyhow::bail!(
                "jobs are still with the backend {earlier}; put [backend] back, run `intertie drain`, and change it once they have ended"
            ),
            _ => Ok(std::fs::write(&path, present).and_then(|()| intertie_host::files::sync(&path))?),
        }
    }
}

impl Backend {
    pub async fn new(site: SiteId, local: local::Settings, batch: BatchSettings) -> Result<Self> {
        let local = local::Backend::new(local)?;
        let batch = match system(batch.kind, batch.tools.clone(), site, &batch.accounts) {
            // The site has a folder of its own, since it sweeps all that it finds there.
            Some(system) => Some(
                Batch::open(
                    system,
                    BatchSettings { spool: batch.spool.join(site.short()), ..batch },
                    local.host(),
                )
                .await?,
            ),
            None => None,
        };
        Ok(Self { local, batch })
    }

    pub async fn probe(&self) -> Abilities {
        let abilities = self.local.probe().await;
        let Some(batch) = &self.batch else { return abilities };
        // The wrapper makes no cgroups on a node.
        let own = intertie_runner::wrapper::probe::abilities(&batch.host, abilities.sandbox);
        let unasked = own.clone();
        batch.ask(move |system| Ok(system.enforces(own))).await.unwrap_or(unasked)
    }

    pub async fn survey(&self, pools: Vec<Territory>) -> Result<Seen> {
        match &self.batch {
            Some(batch) => batch.survey(pools).await,
            None => Ok(Seen::default()),
        }
    }

    /// Says why the batch system would not start such a job. The answer is `None` if it would, or cannot tell.
    pub async fn judge(&self, placement: Placement, is_sandboxed: bool) -> Option<Refusal> {
        self.batch.as_ref()?.judge(placement, is_sandboxed).await
    }

    /// Runs a job that does nothing. The result is `None` without a batch system.
    pub async fn try_out(&self, placement: Placement, is_sandboxed: bool) -> Option<Tried> {
        let contract = Hash(intertie_host::random());
        let tried = trial::run(self.batch.as_ref()?, contract, placement, is_sandboxed).await;
        self.purge(contract).await;
        Some(tried)
    }

    /// Says what has lately kept jobs from starting on some of these nodes.
    pub fn faults_of(&self, hosts: &[String]) -> Vec<String> {
        self.batch.as_ref().map_or(vec![], |batch| batch.system.manner().unfit.in_words(hosts, true))
    }

    /// Says whether anything of the site's is at the batch system.
    pub fn is_busy(&self) -> bool {
        self.batch
            .as_ref()
            .is_some_and(|batch| !batch.with_jobs().is_empty() || !batch.state().followed.is_empty())
    }

    pub fn want_survey(&self) {
        self.batch.iter().for_each(|batch| batch.wanted.notify_one());
    }

    /// Returns when a job has a reason to want a survey.
    pub async fn survey_wanted(&self) {
        match &self.batch {
            Some(batch) => batch.wanted.notified().await,
            None => std::future::pending().await,
        }
    }

    pub async fn reserve(&self, contract: Hash, booking: Booking) -> Result<()> {
        match &self.batch {
            Some(batch) => batch.ask(move |system| system.reserve(contract, &booking)).await,
            None => Ok(()),
        }
    }

    /// Starts the job unless it was ever started or stopped, and follows it to its end. Every call for one contract
    /// gives the same outcome, until it is purged.
    pub async fn run(
        &self,
        contract: Hash,
        order: Order,
        placement: Placement,
        turn: Option<Turn>,
        tell: impl Fn(Start) + Send + Sync,
    ) -> Outcome {
        let started = |at| tell(Start { at, number: None });
        match &self.batch {
            Some(batch) if let Some(id) = placement.script => {
                script::follow(batch, id, contract, order, placement, turn, &tell).await
            }
            Some(batch) => follower::follow(batch, contract, order, placement, started).await,
            None => self.local.run(contract, order, started).await,
        }
    }

    /// Keeps a job from starting, and `even_if_started` ends it. `run` tells what came of that.
    pub async fn stop(&self, contract: Hash, even_if_started: bool) {
        match &self.batch {
            Some(batch) => batch.stop(contract, even_if_started),
            None if even_if_started => self.local.stop(contract).await,
            None => self.local.withdraw(contract).await,
        }
        if !even_if_started {
            let folder = match &self.batch {
                Some(batch) => Folder::at(batch.spool.of(contract).0),
                None => Folder::of(&self.local.host().site, contract),
            };
            tokio::task::spawn_blocking(move || folder.say_enough()).await.ok();
        }
    }

    /// Gives a user's own script its place in the order of releases.
    pub fn line_up(&self, id: SlurmId) -> Option<Turn> {
        self.batch.as_ref().map(|batch| batch.line.join(id))
    }

    /// Takes a user's own script or whole array out of Slurm's queue, and `even_if_started` ends it.
    pub async fn discard(&self, user: &User, id: SlurmId, even_if_started: bool) -> Result<()> {
        match &self.batch {
            Some(batch) => unreleased::discard(batch, user, id, even_if_started).await,
            None => Ok(()),
        }
    }

    /// Says what has become of each user's scripts that have no contract, in the same order.
    pub async fn inspect(&self, scripts: &[(User, Vec<SlurmId>)]) -> Vec<Standing> {
        match &self.batch {
            Some(batch) => unreleased::inspect(batch, scripts).await,
            None => vec![],
        }
    }

    /// Opens the file to which a job's standard input is appended. It is not found until the job has its folder.
    pub fn stdin(&self, contract: Hash) -> io::Result<File> {
        self.append(contract, folder::name_of(Part::Stdin))
    }

    fn append(&self, contract: Hash, name: &str) -> io::Result<File> {
        match &self.batch {
            Some(batch) => batch.spool.of(contract).append(name),
            None => File::options()
                .create(true)
                .append(true)
                .open(self.file(contract, Part::Stdin).with_file_name(name)),
        }
    }

    /// Leaves a question about a running job's working folder for its wrapper, in place of any earlier one.
    pub fn ask(&self, contract: Hash, question: &[u8]) -> io::Result<()> {
        let mut file = self.append(contract, looks::QUESTION)?;
        file.set_len(0).and_then(|()| io::Write::write_all(&mut file, question))
    }

    /// Opens the wrapper's latest answer.
    pub fn answer(&self, contract: Hash) -> io::Result<File> {
        match &self.batch {
            Some(batch) => batch.spool.of(contract).open(looks::ANSWER),
            None => File::open(self.file(contract, Part::Stdin).with_file_name(looks::ANSWER)),
        }
    }

    /// Opens what a job has written so far.
    pub fn open(&self, contract: Hash, part: Part) -> io::Result<File> {
        match self.batch.as_ref().filter(|batch| batch.state().followed.contains_key(&contract)) {
            Some(batch) => batch.spool.of(contract).read(part),
            None => File::open(self.file(contract, part)),
        }
    }

    /// Says where a finished job's file is. An empty one may be absent.
    pub fn file(&self, contract: Hash, part: Part) -> PathBuf {
        self.local.file(contract, part)
    }

    /// Removes all that is left of a contract that is over, or that the site does not know.
    pub async fn purge(&self, contract: Hash) {
        if let Some(batch) = &self.batch {
            batch.dismiss(contract).await;
        }
        self.local.purge(contract).await;
    }

    /// Returns the batch system's id for the contract's job, as of the last survey.
    pub fn batch_id(&self, contract: Hash) -> Option<String> {
        let report = self.batch.as_ref()?.report();
        report.jobs.get(&contract)?.iter().find(|record| record.is_live()).map(|record| record.id.clone())
    }

    /// Lists the contracts that have a folder.
    pub fn contracts(&self) -> io::Result<Vec<Hash>> {
        self.local.contracts()
    }

    /// Lists the contracts that have a job, a reservation or a folder at the batch system, and that nothing follows.
    pub fn strays(&self) -> Vec<Hash> {
        self.batch.as_ref().map_or(vec![], |batch| batch.strays())
    }

    /// Lists the contracts that have a job or a folder at the batch system.
    pub fn with_jobs(&self) -> BTreeSet<Hash> {
        self.batch.as_ref().map(|batch| batch.with_jobs()).unwrap_or_default()
    }

    /// Takes a stray contract away from the batch system.
    pub async fn dismiss(&self, contract: Hash) {
        if let Some(batch) = &self.batch {
            batch.dismiss(contract).await;
        }
    }
}

fn contracts_in(folder: &Path) -> io::Result<Vec<Hash>> {
    let mut contracts = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        contracts.extend(entry?.file_name().to_str().and_then(|name| name.parse::<Hash>().ok()));
    }
    contracts.sort();
    Ok(contracts)
}

async fn on_disk<F: Clone + Send + 'static, T: Send + 'static>(
    folder: &F,
    work: impl FnOnce(&F) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let folder = folder.clone();
    tokio::task::spawn_blocking(move || work(&folder)).await?
}

/// A full disk or descriptor table says nothing about a job, so the step is tried again.
async fn pause(contract: Hash, step: &str, error: impl std::fmt::Display) {
    tracing::warn!(
        "cannot {step} the job of contract {}, and will try again: {:?}",
        contract.short(),
        format!("{error:#}")
    );
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
}
