//! What is particular to one batch system.

mod unfit;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use intertie_core::{Billing, SlurmId};
use intertie_policy::Load;
use intertie_protocol::{Amount, Ending, Hash, Name, Refusal, Shape, SiteId, Span, Time};
use intertie_runner::order::Order;
use intertie_runner::wrapper::folder::Folder;
use intertie_runner::wrapper::{Abilities, Starter};

use super::spool::JobFolder;
use super::{Tools, User};
use crate::capabilities::Capabilities;

/// All that Intertie needs of a batch system. To add one, implement this in a module of its own, and list that in
/// [`Kind::ALL`](crate::Kind::ALL).
///
/// Every method blocks. An error leaves it unknown whether the batch system has acted.
pub(super) trait System: Send + Sync {
    fn capabilities() -> &'static Capabilities
    where
        Self: Sized;
    /// This must not call the batch system, which may be down.
    fn new(manner: Manner) -> Self
    where
        Self: Sized;
    /// Tells the wrapper on a node how it has been started.
    fn starter(&self) -> Starter;
    fn manner(&self) -> &Manner;
    /// Says what is enforced on the nodes, given what the wrapper does by itself.
    fn enforces(&self, own: Abilities) -> Abilities {
        own
    }
    /// Says why it would not take such a job from this user. The answer is `None` if it would, or cannot tell.
    fn judge(&self, _: &User, _: &Placement, _is_sandboxed: bool) -> Result<Option<Refusal>> {
        Ok(None)
    }
    /// Returns the batch system's verdict on the job, if that is why [`Self::submit`] has failed.
    fn refusal_in(&self, _: &anyhow::Error) -> Option<Refusal> {
        None
    }
    /// Tries another way for a job that it will never start as it is, and says whether there was one.
    fn rescue(&self, _: &Job, _: &[Record], _: &Refusal) -> Result<bool> {
        Ok(false)
    }
    /// Says whether its accounting has the CPU time of a job's steps, which the wrapper does not see.
    fn counts_cpu_time(&self) -> bool {
        false
    }
    /// Returns its nodes, and whether this user may reserve them.
    fn discover(&self) -> Result<(Vec<Found>, bool)>;
    /// Returns the folders that no sandbox may show.
    fn secrets(&self) -> Vec<PathBuf>;
    /// Looks at all nodes and jobs. It makes a fixed number of queries, however many jobs there are.
    fn survey(&self, pools: &[Territory], followed: &BTreeMap<Hash, Followed>) -> Result<Report>;
    /// Submits the job. However often this is called, the command starts at most once.
    fn submit(&self, job: &Job) -> Result<()>;
    /// Looks after a job that the batch system has.
    fn tend(&self, job: &Job, records: &[Record]) -> Result<()>;
    /// Takes a job out of the queue, and does nothing to one that has started.
    fn withdraw(&self, job: &Job, why: &str) -> Result<()>;
    /// Ends these jobs. Without a user, it acts as the daemon's.
    fn cancel(&self, user: Option<&User>, ids: &[String]) -> Result<()>;
    /// Tells a running job's wrapper to end the job, and leaves it the time for that.
    fn terminate(&self, user: &User, ids: &[String]) -> Result<()>;
    /// Asks as the job's own user about a job that the survey lacks. A cluster may hide its users' jobs from each other.
    fn find(&self, job: &Job) -> Result<Vec<Record>>;
    /// Asks as this user for the records of these scripts of theirs. It is called only if the system takes scripts.
    fn find_scripts(&self, _: &User, _: &[SlurmId]) -> Result<Vec<Option<Record>>> {
        anyhow::bail!("{} has no scripts", self.manner().capabilities.name())
    }
    /// Asks as this user what the accounting has kept of a job, and for the CPU time that it used.
    fn accounted(&self, _: &User, _: SlurmId) -> Result<Option<(Record, Span)>> {
        Ok(None)
    }
    /// Says whether a refusal concerns only the account that has asked, so that another leased one may still serve.
    fn blames_account(&self, _: &Refusal) -> bool {
        false
    }
    /// Readies the reservation that the job runs in, if it has one, and gives its name.
    fn admit(&self, job: &Job) -> Result<Option<String>>;
    /// Finds out what became of a job that has left no outcome, and that the batch system no longer runs or holds.
    fn inquest(&self, job: &Job, records: &[Record]) -> Result<Fate>;
    /// Reserves nodes for the contract. A reservation that is there already is changed.
    fn reserve(&self, contract: Hash, booking: &Booking) -> Result<()>;
    fn unreserve(&self, contract: Hash) -> Result<()>;
}

/// What a survey needs to know of a job that the site follows.
#[derive(Clone, Debug)]
pub(super) struct Followed {
    /// What the calendar has booked for it, unless the batch system chooses the nodes.
    pub(super) booked: Option<Booked>,
    /// Its own user, if it has gone in under that name.
    pub(super) user: Option<User>,
    /// Slurm's id for a user's own script, which bears no name of the site's.
    pub(super) id: Option<SlurmId>,
}

/// So much on each of these nodes of a pool, which are given by their indices.
#[derive(Clone, Debug)]
pub(super) struct Booked {
    pub(super) pool: Name,
    pub(super) nodes: Vec<u32>,
    pub(super) each: Amount,
    pub(super) gpu_kind: Option<Name>,
}

impl Followed {
    /// What the calendar has for it on this node. That is nothing once the pool has been renamed, or its hosts have moved.
    pub(super) fn booked_on(&self, pool: &Name, node: u32) -> Option<Amount> {
        self.booked.as_ref().filter(|one| one.pool == *pool && one.nodes.contains(&node)).map(|one| one.each)
    }
}

/// How a site deals with its batch system.
pub(super) struct Manner {
    pub(super) capabilities: Capabilities,
    pub(super) tools: Tools,
    pub(super) site: SiteId,
    pub(super) accounts: Vec<User>,
    pub(super) unfit: unfit::Unfit,
}

impl Manner {
    /// Returns the name for a job or reservation. It holds nothing that a user chose, and tells two sites on one cluster apart.
    pub(super) fn name_of(&self, contract: Hash) -> String {
        format!("intertie-{}-{contract}", self.site.short())
    }

    pub(super) fn contract_of(&self, name: &str) -> Option<Hash> {
        name.strip_prefix("intertie-")?.strip_prefix(&self.site.short())?.strip_prefix('-')?.parse().ok()
    }
}

/// What a node offers to the jobs of one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Found {
    pub host: String,
    pub partition: Option<String>,
    pub size: Amount,
    pub attributes: Vec<Name>,
    /// The attributes that say in which [portions](intertie_policy::Portions) it is handed out.
    pub portions: Vec<Name>,
    pub longest: Option<Span>,
    /// Whether the batch system keeps the partition for some of its users.
    pub is_restricted: bool,
    /// Whether the batch system does not know the node's memory.
    pub is_memory_guessed: bool,
}

impl Found {
    /// Nodes that agree in this can share a pool.
    pub fn kind(&self) -> (&Option<String>, Amount, &[Name], &[Name]) {
        (&self.partition, self.size, &self.attributes, &self.portions)
    }
}

/// A pool, in the batch system's words.
#[derive(Clone, Debug)]
pub struct Territory {
    pub name: Name,
    pub node: Amount,
    pub partition: Option<String>,
    pub hosts: Vec<String>,
    pub longest: Span,
    pub is_opportunistic: bool,
}

/// Nodes for an interval.
#[derive(Clone, Debug)]
pub struct Booking {
    pub pool: Territory,
    pub shape: Shape,
    /// With none, any of the pool's.
    pub hosts: Vec<String>,
    /// Their indices in the pool.
    pub nodes: Vec<u32>,
    pub start: Time,
    pub end: Time,
}

/// Where a job goes, and on whose account.
#[derive(Clone, Debug)]
pub struct Placement {
    pub booking: Booking,
    /// The contract whose reservation it runs in: its own, or another's.
    pub reservation: Option<Hash>,
    pub is_leased: bool,
    pub gpu_kind: Option<Name>,
    pub billing: Billing,
    pub vo: String,
    /// The job's own user, if it goes in under that name, and the options of `sbatch` that the user has given.
    pub user: Option<User>,
    pub options: Vec<String>,
    /// Slurm's id for the user's script if Slurm has that as it is.
    pub script: Option<SlurmId>,
}

impl Booking {
    /// Returns the memory to ask for on each node, in mebibytes. The wrapper counts against it, so it has a floor.
    pub(super) fn mebibytes_a_node(&self) -> u64 {
        const LEAST: u64 = 64;
        self.shape.each.memory.div_ceil(1 << 20).max(LEAST).min(self.pool.node.memory >> 20)
    }
}

impl Placement {
    /// Places a job that is only asked about or tried, under the name of the site's `user`.
    pub fn unplanned(booking: Booking, billing: Billing) -> Self {
        let (reservation, is_leased, gpu_kind, user, options, script) = Default::default();
        Self { booking, reservation, is_leased, gpu_kind, billing, vo: "trial".into(), user, options, script }
    }
}

pub(super) struct Job {
    pub(super) contract: Hash,
    pub(super) order: Order,
    pub(super) placement: Placement,
    pub(super) user: User,
    /// The one that the job's user can write in, and the daemon's own.
    pub(super) spool: JobFolder,
    pub(super) private: Folder,
    /// The file name of the wrapper's binary, beside the job's folder.
    pub(super) program: String,
}

#[derive(Debug, Default)]
pub(super) struct Report {
    pub(super) jobs: BTreeMap<Hash, Vec<Record>>,
    /// The users' own scripts that the site follows.
    pub(super) scripts: BTreeMap<Hash, Record>,
    pub(super) reservations: BTreeSet<Hash>,
    /// The leased accounts that have jobs, and the jobs that they have submitted by themselves.
    pub(super) busy_accounts: BTreeSet<u32>,
    pub(super) trespassers: Vec<String>,
    pub(super) load: Load,
    pub(super) nodes: Vec<Found>,
    /// The least time until the next survey that the batch system's limit on calls allows.
    pub(super) rest: std::time::Duration,
}

#[derive(Clone, Debug)]
pub(super) struct Record {
    pub(super) id: String,
    pub(super) stage: Stage,
    /// The state and its reason, as the batch system words them.
    pub(super) words: String,
    /// Slurm's account of a job that has been given nodes.
    pub(super) run: Option<Run>,
    pub(super) hosts: Vec<String>,
    /// Its time limit.
    pub(super) limit: Option<Span>,
    /// What keeps it from starting, if that is something else than other jobs on its nodes.
    pub(super) obstacle: Option<Refusal>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub(super) started: Time,
    pub(super) ended: Option<Time>,
    pub(super) suspended: Span,
    /// How its script has ended, once it is over.
    pub(super) status: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Waiting,
    Held,
    /// Any state that is not known to be one of the others. With its start, if that is the command's.
    Active(Option<Time>),
    /// `None` if its processes may live on, as on a node that has stopped answering.
    Over(Option<Ending>),
}

impl Record {
    pub(super) fn new(id: String, stage: Stage, words: String) -> Self {
        Self { id, stage, words, run: None, hosts: vec![], limit: None, obstacle: None }
    }

    /// Why the job is in the batch system and does not run.
    pub(super) fn why_idle(&self) -> Option<String> {
        let is_idle =
            matches!(self.stage, Stage::Waiting | Stage::Held) || self.words.starts_with("SUSPENDED");
        let words = || Some(self.words.clone()).filter(|words| is_idle && !words.is_empty());
        self.obstacle.as_ref().map(|obstacle| obstacle.reason.clone()).or_else(words)
    }

    pub(super) fn is_live(&self) -> bool {
        !matches!(self.stage, Stage::Over(_))
    }
}

pub(super) enum Fate {
    Unsubmitted,
    /// It has been withdrawn, and would fare no better another time.
    Refused(Refusal),
    Ended(Ending, String),
    /// It may still run.
    Vanished(String),
}
