//! What passes between the state machine and its driver.

mod reports;

use std::sync::Arc;

use intertie_policy::Slot;
use intertie_protocol::{
    Blob, Certificate, Charter, Contract, Hash, Invalid, JobId, Listing, Message, Offer, Outcome, Permit,
    Petition, Place, Proposal, Refusal, Signed, SiteId, Task, Time,
};

pub use self::reports::{Availability, DiskRoom, Plan, Question, Submitter, Survey, Vista};
use crate::config::Billing;
use crate::deadlines::time_for_permit;
use crate::records::{Entry, HostedReservation, Job, Record};

/// Something that has happened outside the site.
#[derive(Clone, Debug)]
pub enum Event {
    /// A link is up to the holder of the certified key. It may replace an earlier one, whose messages may be lost.
    Connected(Signed<Certificate>),
    Disconnected(SiteId),
    Message(SiteId, Message),
    /// A link's round trip in microseconds, and the milliseconds by which the other clock is ahead.
    Measured {
        site: SiteId,
        round_trip: u64,
        offset: i64,
    },
    /// The answer to [`Output::Probe`], in bytes a second.
    Probed(SiteId, Option<u64>),
    /// The same of a file that has come from that site.
    Transferred(SiteId, u64),
    Surveyed(Survey),
    DiskLow(bool),
    DiskRoom(DiskRoom),
    /// An [`Output::Collect`] waits for room on the disk. It says so every second, with the figures.
    Stalled(Hash, String),
    /// The answers to [`Output::SetUp`] and [`Output::TearDown`].
    SetUp(Hash, Result<(), String>),
    TornDown(Hash, Result<(), String>),
    /// The answer to [`Output::Judge`]. No refusal means yes, or that the batch system could not tell.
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
}

/// What there is to tell a user once a job's files are home.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arrival {
    /// Says which results could not be written under their own names.
    pub note: String,
    /// The line of its errors that best says why the job has failed, if it has.
    pub last_words: String,
}

/// Something that the driver is to do. Each is safe to repeat, and is repeated after a restart if it still matters.
#[derive(Clone, Debug)]
pub enum Output {
    Send(SiteId, Message),
    /// Keep a link to the site, at these addresses or through a relay.
    Dial(SiteId, Vec<String>),
    /// Stop trying.
    HangUp(SiteId),
    /// A member's newest card; `None` once it is no member.
    Member(SiteId, Option<Listing>),
    /// Gossip these cards, which others take in with [`Hear`](crate::command::Hear).
    Publish(Vec<Listing>),
    /// How taking up an invitation ended: the agreement's id, or why there is none.
    Joined {
        invitation: Hash,
        result: Result<Hash, Refusal>,
    },
    /// A partner's answer to a petition, a question or a statement; no refusal is yes.
    Answered {
        from: SiteId,
        id: u64,
        refusal: Option<Refusal>,
    },
    /// The site has changed a VO as a manager at that partner asked.
    Petitioned(SiteId, Box<Petition>),
    /// With no admin's word the site has closed this offer, or ended an agreement, with that partner and for that reason.
    DeclinedByRule(SiteId, Hash, String),
    EndedByRule(SiteId, String),
    /// How booking or amending a whole has ended.
    Booked(JobId, Result<(), Vec<(SiteId, Refusal)>>),
    Availability(JobId, Box<Availability>),
    /// Fetch so many bytes from a partner, and time them.
    Probe(SiteId, u64),
    /// Run a cluster's set-up hooks unless they were ever begun, and report whether it stands.
    SetUp(Box<HostedReservation>),
    /// End the set-up if it still runs, and run the teardown hooks.
    TearDown(Box<HostedReservation>),
    /// Fetch a contract's inputs, trying until [`Output::Abandon`].
    Stage {
        contract: Hash,
        from: SiteId,
        home: SiteId,
        inputs: Blob,
    },
    /// Ask the batch system whether it would run such a job. Before the answer, bring its survey up to date.
    Judge(Question),
    /// Have the batch system keep the slot free, until the job has run or is purged. A later one for the same reservation replaces it.
    Reserve(Signed<Proposal>, Slot),
    /// Run the job unless it was ever started or stopped, and report how it ended.
    Launch(Launch),
    /// Stop it only if it has not started.
    Withdraw(Hash),
    Stop(Hash),
    /// Take the script of this job, which is over, out of Slurm's queue.
    Discard(Box<Job>),
    /// Bring home the outcome's files and deliver them, trying until [`Output::Abandon`].
    Collect {
        contract: Hash,
        from: SiteId,
        outcome: Outcome,
    },
    Abandon(Hash),
    /// Delete what a launch left.
    Purge(Hash),
    /// This partner has shown, with this contract, that the store has lost something. Open the site again, before
    /// any other output is carried out.
    RolledBack(SiteId, Hash),
}

/// All that a backend needs in order to run a job.
#[derive(Clone, Debug)]
pub struct Launch {
    pub proposal: Signed<Proposal>,
    pub permit: Signed<Permit>,
    pub task: Arc<Task>,
    /// The reservation that has its nodes from the site.
    pub reservation: Option<Box<HostedReservation>>,
    /// Whether it may not have the daemon's rights.
    pub confined: bool,
    /// Its user and group ids on this machine, if its VO has an account.
    pub account: Option<(u32, u32)>,
    /// Whether it is confined by a leased account, in place of a sandbox.
    pub leased: bool,
    pub billing: Billing,
    /// Where the calendar has it. With no nodes, the batch system chooses.
    pub slot: Slot,
    /// The job is withdrawn first, so that it is only followed if it has started.
    pub is_doubted: bool,
    /// The job, if this site is its home.
    pub own: Option<Box<Job>>,
}

impl Launch {
    /// The latest start. A guest that has waited for its place has a long window, but the calendar has given it one time
    /// within that. If it started much later, as after a crash, it would hold its nodes while others are planned on them.
    pub fn start_by(&self) -> Time {
        let Proposal { start_by, permit_by, work, appointment, agreement, .. } = &*self.proposal;
        if start_by == permit_by || appointment.is_some() || agreement.is_none() {
            return *start_by;
        }
        let unpacking = time_for_permit(work.and_then(|work| work.inputs));
        (self.slot.start + Offer::DEFAULT_SKEW + unpacking).min(*start_by)
    }
}

/// What one step has produced. The records must be durable before any output is carried out.
#[derive(Debug, Default)]
pub struct Effects {
    pub records: Vec<Record>,
    pub outputs: Vec<Output>,
}

/// Reads the records that the site has written, whether or not they are synced. The site keeps only live ones in memory.
pub trait StoreReader: Send {
    fn listing(&self, site: SiteId) -> Option<Listing>;
    fn job(&self, id: JobId) -> Option<Job>;
    fn entry(&self, id: Hash) -> Option<Entry>;
    fn edition(&self, id: Hash) -> Option<Signed<Charter>>;
    /// In the order of their places.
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
