//! What passes between the state machine and its driver.

mod reports;

use std::sync::Arc;

use intertie_policy::Slot;
use intertie_protocol::{
    Blob, Certificate, Charter, Contract, Edit, Hash, Invalid, JobId, Listing, Message, Offer, Outcome,
    Permit, Place, Proposal, Refusal, Signed, SiteId, Task, Time,
};

pub use self::reports::{Availability, DiskRoom, Plan, Question, Submitter, Survey, Vista};
use crate::config::Billing;
use crate::deadlines::time_for_permit;
use crate::records::{Entry, HostedReservation, Job, Lines, Record};

/// Something that has happened outside the site.
#[derive(Clone, Debug)]
pub enum Event {
    /// A link is up to the holder of the certified key. It may replace an earlier link, whose messages may have been lost.
    Connected(Signed<Certificate>),
    Disconnected(SiteId),
    Message(SiteId, Message),
    /// A link's round trip in microseconds, and the milliseconds by which the other clock is ahead.
    Measured {
        site: SiteId,
        round_trip: u64,
        offset: i64,
    },
    /// The answer to [`Output::Probe`]: the bandwidth in bytes a second, or `None` if the probe has failed.
    Probed(SiteId, Option<u64>),
    /// A file has come from that site at this bandwidth, in bytes a second.
    Transferred(SiteId, u64),
    Surveyed(Survey),
    DiskLow(bool),
    DiskRoom(DiskRoom),
    /// An [`Output::Collect`] waits for room on the disk. The driver reports this every second, with a text that gives the
    /// figures.
    Stalled(Hash, String),
    /// The answers to [`Output::SetUp`] and [`Output::TearDown`].
    SetUp(Hash, Result<(), String>),
    TornDown(Hash, Result<(), String>),
    /// The answer to [`Output::Judge`]. `None` means that the batch system would run the job, or that it could not tell.
    Judged(Question, Option<Refusal>),
    /// The answer to [`Output::Reserve`].
    Reserved(Hash, Result<(), String>),
    /// The answer to [`Output::Stage`].
    Staged(Hash, Result<(), String>),
    /// The answers to [`Output::Launch`].
    Started(Hash, Time),
    Ended(Hash, Outcome),
    /// Slurm has taken a user's own script, and has given it this id.
    Numbered(Hash, u32),
    /// The answer to [`Output::Discard`].
    Discarded(JobId),
    /// The answer to [`Output::Collect`].
    Collected(Hash, Result<Arrival, String>),
    /// The answer to [`Output::Gather`].
    Gathered(JobId, Result<Gathered, String>),
    /// The answer to [`Output::Peek`]. The host will start only so many members of the bundle under this contract.
    HandedBack(Hash, usize),
}

/// What there is to tell a user once a job's files are home.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arrival {
    /// Says which results could not be written under their own names.
    pub note: String,
    /// If the job has failed, the line of its error output that best says why.
    pub last_words: String,
    /// For a bundle, what became of each member.
    pub members: Vec<(Outcome, Result<Arrival, String>)>,
}

/// A job's inputs, with the results of its parents added.
#[derive(Clone, Copy, Debug)]
pub struct Gathered {
    pub inputs: Option<Blob>,
    pub has_links: bool,
}

/// Something that the driver is to do. Each output is safe to repeat, and is repeated after a restart if it still matters.
#[derive(Clone, Debug)]
pub enum Output {
    Send(SiteId, Message),
    /// Keep a link to the site, at these addresses or through a relay.
    Dial(SiteId, Vec<String>),
    /// Stop keeping the link to the site that [`Output::Dial`] asked for.
    HangUp(SiteId),
    /// Tells the driver of a member's newest card. `None` means that the site is no longer a member.
    Member(SiteId, Option<Listing>),
    /// Tells how taking up an invitation has ended. The result is the agreement's id, or the reason why there is no
    /// agreement.
    Joined {
        invitation: Hash,
        result: Result<Hash, Refusal>,
    },
    /// A partner has answered a petition, a question or a statement. An answer without a refusal means yes.
    Answered {
        from: SiteId,
        id: u64,
        refusal: Option<Refusal>,
    },
    /// The site has changed a VO as a manager at that partner asked.
    Petitioned {
        from: SiteId,
        user: String,
        edits: Vec<Edit>,
    },
    /// The site has closed this offer with that partner, for that reason, without an admin's order. [`Output::EndedByRule`]
    /// says the same about ending an agreement.
    DeclinedByRule(SiteId, Hash, String),
    EndedByRule(SiteId, String),
    /// Tells how booking or amending a co-allocation has ended.
    Booked(JobId, Result<(), Vec<(SiteId, Refusal)>>),
    Availability(JobId, Box<Availability>),
    /// Fetch this many bytes from a partner, and measure how long that takes.
    Probe(SiteId, u64),
    /// Run a cluster's set-up hooks unless they were ever begun, and report whether the cluster is set up.
    SetUp(Box<HostedReservation>),
    /// End the set-up if it still runs, and run the teardown hooks.
    TearDown(Box<HostedReservation>),
    /// Fetch a contract's inputs and trees from its consumer, trying until [`Output::Abandon`].
    Stage(Signed<Proposal>),
    /// Ask the batch system whether it would run such a job. Send a fresh survey before the answer.
    Judge(Question),
    /// Have the batch system keep the slot free until the job has run or is purged. A later `Reserve` for the same
    /// reservation replaces the earlier slot.
    Reserve(Signed<Proposal>, Slot),
    /// Run the job unless it was ever started or stopped, and report how it ended.
    Launch(Launch),
    /// Stop the contract's job, but only if it has not started.
    Withdraw(Hash),
    /// End the contract's job. The wrapper of a job that yields takes that for an eviction, unless the job is withdrawn first.
    Stop {
        contract: Hash,
        withdraws_first: bool,
    },
    /// Take the script of this job, which is over, out of Slurm's queue.
    Discard(Box<Job>),
    /// Bring home the outcome's files and deliver them, trying until [`Output::Abandon`].
    Collect {
        contract: Hash,
        from: SiteId,
        outcome: Outcome,
    },
    Abandon(Hash),
    /// Delete the files that an attempt has brought home, since its job has gone on and no command can reach them. If the
    /// job is a task, `position` is its place in the array, which names its files in a bundle's results.
    DropResults {
        contract: Hash,
        position: Option<u32>,
    },
    /// Lay the results of the job's sources over its inputs.
    Gather(Box<Job>),
    /// Read what a running bundle with so many members has written so far. Answer only if it has handed back the rest.
    Peek {
        contract: Hash,
        from: SiteId,
        members: usize,
    },
    /// Delete what a launch left.
    Purge(Hash),
    /// This partner has shown, with this contract, that the store has lost something. Open the site again before any other
    /// output is carried out.
    RolledBack(SiteId, Hash),
}

/// All that a backend needs in order to run a job.
#[derive(Clone, Debug)]
pub struct Launch {
    pub proposal: Signed<Proposal>,
    pub permit: Signed<Permit>,
    pub task: Arc<Task>,
    /// If the job runs in a reservation, the outermost reservation around it, which has its nodes from the site itself.
    pub reservation: Option<Box<HostedReservation>>,
    /// Whether the job must not have the daemon's rights.
    pub confined: bool,
    /// The job's user and group ids on this machine, if its VO has an account.
    pub account: Option<(u32, u32)>,
    /// Whether the job is confined by a leased account, in place of a sandbox.
    pub leased: bool,
    pub billing: Billing,
    /// The time and the nodes that the calendar has given the job. If it lists no nodes, the batch system chooses them.
    pub slot: Slot,
    /// Whether the contract is doubted after a restore. The job is then withdrawn first, so that the backend follows it if
    /// it has started, and never starts it.
    pub is_doubted: bool,
    /// The job, if this site is its home.
    pub own: Option<Box<Job>>,
}

impl Launch {
    /// Returns the latest time at which the job may start. A guest that has waited for its place has a long window, but the
    /// calendar has given it one time within that window. If it started much later, as after a crash, it would hold its
    /// nodes while other jobs are planned on them.
    pub fn start_by(&self) -> Time {
        let Proposal { start_by, permit_by, appointment, agreement, .. } = &*self.proposal;
        if start_by == permit_by || appointment.is_some() || agreement.is_none() {
            return *start_by;
        }
        let unpacking = time_for_permit(self.proposal.input_bytes());
        (self.slot.start + Offer::DEFAULT_SKEW + unpacking).min(*start_by)
    }
}

/// What one step has produced. The records must be durable before any output is carried out.
#[derive(Debug, Default)]
pub struct Effects {
    pub records: Vec<Record>,
    pub outputs: Vec<Output>,
}

/// Reads the records that the site has written, whether or not they are synced. The site keeps only live records in memory.
pub trait StoreReader: Send {
    fn listing(&self, site: SiteId) -> Option<Listing>;
    fn job(&self, id: JobId) -> Option<Job>;
    fn lines(&self, key: Hash) -> Option<Lines>;
    fn entry(&self, id: Hash) -> Option<Entry>;
    fn edition(&self, id: Hash) -> Option<Signed<Charter>>;
    /// Returns at most `most` contracts that come after the place `after`, in the order of their places in the ledger.
    fn contracts(&self, after: Option<Place>, most: usize) -> Vec<Contract>;
}

/// Why a message was ignored.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Dropped {
    #[error("unauthorised: {0}")]
    Unauthorised(&'static str),
    #[error("invalid: {0}")]
    Invalid(#[from] Invalid),
    #[error("oversized: {0}")]
    Oversized(&'static str),
}

pub(crate) fn authorise(allowed: bool, otherwise: &'static str) -> Result<(), Dropped> {
    if allowed { Ok(()) } else { Err(Dropped::Unauthorised(otherwise)) }
}

/// Drops a message whose refusal is too long to keep.
pub(crate) fn check_brief(refusal: Option<&Refusal>) -> Result<(), Dropped> {
    if refusal.is_none_or(Refusal::is_brief) { Ok(()) } else { Err(Dropped::Oversized("a refusal's text")) }
}
