//! What is particular to one batch system.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use intertie_policy::Load;
use intertie_protocol::{Amount, Ending, Hash, Name, Refusal, Shape, SiteId, Span, Time};

use super::spool::JobFolder;
use super::{Tools, User};
use crate::wrapper::folder::Folder;
use crate::wrapper::{Abilities, Order, Starter};
use intertie_core::{Billing, SlurmId};

/// Every method blocks. An error leaves it unknown whether the batch system has acted.
pub(super) trait System: Send + Sync {
    fn name(&self) -> &'static str;
    fn starter(&self) -> Starter;
    fn manner(&self) -> &Manner;
    /// What is enforced on the nodes, given what the wrapper does by itself.
    fn enforces(&self, own: Abilities) -> Abilities {
        own
    }
    /// Whether it would take such a job from this user. `None` if it would, or cannot tell.
    fn judge(&self, _: &User, _: &Placement, _is_sandboxed: bool) -> Result<Option<Refusal>> {
        Ok(None)
    }
    /// The batch system's verdict on the job, if that is why [`Self::submit`] has failed.
    fn refusal_in(&self, _: &anyhow::Error) -> Option<Refusal> {
        None
    }
    /// Tries another way for a job that it will never start as it is, and says whether there was one.
    fn rescue(&self, _: &Job, _: &[Record], _: &Refusal) -> Result<bool> {
        Ok(false)
    }
    /// Whether its accounting has the CPU time of a job's steps, which the wrapper does not see.
    fn counts_cpu_time(&self) -> bool {
        false
    }
    /// Its nodes, and whether this user may reserve them.
    fn discover(&self) -> Result<(Vec<Found>, bool)>;
    /// Folders that no sandbox may show.
    fn secrets(&self) -> Vec<PathBuf>;
    /// A fixed number of queries, however many jobs there are.
    fn survey(&self, pools: &[Territory], followed: &BTreeMap<Hash, Followed>) -> Result<Report>;
    /// However often it is called, the command starts at most once.
    fn submit(&self, job: &Job) -> Result<()>;
    /// Looks after a job that the batch system has.
    fn tend(&self, job: &Job, records: &[Record]) -> Result<()>;
    /// Does nothing to a job that has started.
    fn withdraw(&self, job: &Job, why: &str) -> Result<()>;
    /// Without a user, it acts as the daemon's.
    fn cancel(&self, user: Option<&User>, ids: &[String]) -> Result<()>;
    /// Tells a running job's wrapper to end the job, and leaves it the time for that.
    fn terminate(&self, user: &User, ids: &[String]) -> Result<()>;
    /// Asks as the job's own user about a job that the survey lacks. A cluster may hide its users' jobs from each other.
    fn find(&self, job: &Job) -> Result<Vec<Record>>;
    /// Asks as this user for the records of these scripts of theirs. Only Slurm takes scripts as they are.
    fn find_scripts(&self, _: &User, _: &[SlurmId]) -> Result<Vec<Option<Record>>> {
        anyhow::bail!("{} has no scripts", self.name())
    }
    /// Readies the reservation that the job runs in, if it has one, and gives its name.
    fn admit(&self, job: &Job) -> Result<Option<String>>;
    /// For a job that has left no outcome, and that the batch system no longer runs or holds.
    fn inquest(&self, job: &Job, records: &[Record]) -> Result<Fate>;
    /// One that is there already is changed.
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
    pub(super) tools: Tools,
    pub(super) site: SiteId,
    pub(super) accounts: Vec<User>,
    pub(super) unfit: super::unfit::Unfit,
}

impl Manner {
    /// Of a job or reservation. It holds nothing that a user chose, and tells two sites on one cluster apart.
    pub(super) fn name_of(&self, contract: Hash) -> String {
        format!("intertie-{}-{contract}", self.site.short())
    }

    pub(super) fn contract_of(&self, name: &str) -> Option<Hash> {
        name.strip_prefix("intertie-")?.strip_prefix(&self.site.short())?.strip_prefix('-')?.parse().ok()
    }
}

/// What a node offers to the jobs of one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Found {
    pub(crate) host: String,
    pub(crate) partition: Option<String>,
    pub(crate) size: Amount,
    pub(crate) attributes: Vec<Name>,
    /// The attributes that say in which [portions](intertie_policy::Portions) it is handed out.
    pub(crate) portions: Vec<Name>,
    pub(crate) longest: Option<Span>,
    /// Whether the batch system keeps the partition for some of its users.
    pub(crate) is_restricted: bool,
    /// Whether the batch system does not know the node's memory.
    pub(crate) is_memory_guessed: bool,
}

impl Found {
    /// Nodes that agree in this can share a pool.
    pub(crate) fn kind(&self) -> (&Option<String>, Amount, &[Name], &[Name]) {
        (&self.partition, self.size, &self.attributes, &self.portions)
    }
}

/// A pool, in the batch system's words.
#[derive(Clone, Debug)]
pub(crate) struct Territory {
    pub(crate) name: Name,
    pub(crate) node: Amount,
    pub(crate) partition: Option<String>,
    pub(crate) hosts: Vec<String>,
    pub(crate) longest: Span,
}

/// Nodes for an interval.
#[derive(Clone, Debug)]
pub(crate) struct Booking {
    pub(crate) pool: Territory,
    pub(crate) shape: Shape,
    /// With none, any of the pool's.
    pub(crate) hosts: Vec<String>,
    /// Their indices in the pool.
    pub(crate) nodes: Vec<u32>,
    pub(crate) start: Time,
    pub(crate) end: Time,
}

/// Where a job goes, and on whose account.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    pub(crate) booking: Booking,
    /// The contract whose reservation it runs in: its own, or another's.
    pub(crate) reservation: Option<Hash>,
    pub(crate) is_leased: bool,
    pub(crate) gpu_kind: Option<Name>,
    pub(crate) billing: Billing,
    pub(crate) vo: String,
    /// The job's own user, if it goes in under that name, and the options of `sbatch` that the user has given.
    pub(crate) user: Option<User>,
    pub(crate) options: Vec<String>,
    /// Slurm's id for the user's script if Slurm has that as it is.
    pub(crate) script: Option<SlurmId>,
}

impl Placement {
    /// For a job that is only asked about or tried, under the name of the site's `user`.
    pub(crate) fn unplanned(booking: Booking, billing: Billing) -> Self {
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
