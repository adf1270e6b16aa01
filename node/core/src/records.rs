//! What a site stores. The store has its own copies of these types for each format, in `store::format`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use intertie_policy::{Demand, Slot, Traits};
use intertie_protocol::{
    About, Blob, Card, Certificate, Charter, Contract, Feature, Features, Hash, Invitation, JobId, Listing,
    Name, Outcome, Paper, Pool, Release, Shape, Signed, SiteId, Span, Tally, Task, Time, VoId, Wish, codec,
};
use serde::{Deserialize, Serialize};

use super::{Account, Archived, Drain, Joint, Recovery, Role, Stage, Tenancy};
use super::{After, SlurmId};

/// A later record with the same kind and key replaces an earlier one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "nearly all records are of the large kinds")]
pub enum Record {
    /// The site's own card.
    Card(Signed<Card>),
    Peer(Peer),
    Paper(Paper),
    Invitation(Issued),
    Job(Job),
    Entry(Entry),
    /// The newest of a VO.
    Charter(Signed<Charter>),
    /// A version of a charter that a contract names.
    Edition(Signed<Charter>),
    /// The key of a VO that this site keeps.
    Secret(VoId, [u8; 32]),
    /// A site's last that moved an allowance.
    Release(Signed<Release>),
    Spent(Spent),
    /// A member's card; `None` once it is no member.
    Listing(SiteId, Option<Listing>),
    /// Of a site that is known only from a chain of contracts.
    Certificate(Signed<Certificate>),
    Account(Account),
    Drains(Vec<Drain>),
    /// An offer that a standing rule has made or accepted.
    ByRule(Hash),
    Tenancy(Tenancy),
    Recovery(Recovery),
    Archived(Archived),
    /// What a partner has last said of its features.
    Features(Features),
    /// What opens the names of the people of a VO that this site vouches for.
    PeopleKey(VoId, [u8; 32]),
}

/// The time that a group was charged for the permits of one hour, less refunds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spent {
    pub vo: VoId,
    pub group: String,
    pub hour: Time,
    pub time: Tally,
}

impl Record {
    pub const EDITION: u8 = b'h';
    pub const LISTING: u8 = b'm';

    /// A letter for the kind, and the key within it.
    pub fn key(&self) -> (u8, [u8; 32]) {
        match self {
            Self::Card(card) => (b's', card.signer().0),
            Self::Peer(peer) => (b'p', peer.about.card.signer().0),
            Self::Features(features) => (b'f', features.card.signer().0),
            Self::Paper(paper) => (b'a', paper.id().0),
            Self::Listing(site, _) => (Self::LISTING, site.0),
            Self::Certificate(certificate) => (b't', certificate.id().0),
            Self::Account(account) => (b'b', account.partner.0),
            Self::ByRule(offer) => (b'r', offer.0),
            Self::Drains(_) => (b'd', [0; 32]),
            Self::Recovery(_) => (b'w', [0; 32]),
            Self::Archived(archived) => (b'x', archived.partner.0),
            Self::Invitation(issued) => (b'i', issued.invitation.id().0),
            Self::Charter(charter) => (b'v', charter.vo().0),
            Self::Edition(charter) => (Self::EDITION, charter.id().0),
            Self::Secret(vo, _) => (b'k', vo.0),
            Self::PeopleKey(vo, _) => (b'y', vo.0),
            Self::Release(release) => (b'e', Hash::of(&codec::encode(&(release.vo, release.signer()))).0),
            Self::Spent(spent) => (b'u', Hash::of(&codec::encode(&(spent.vo, &spent.group, spent.hour))).0),
            Self::Tenancy(tenancy) => (b'n', tenancy.id.0),
            Self::Job(job) if job.request.reserve().is_some() => (Job::RESERVATION, job.id.0),
            Self::Job(job) => (Job::KIND, job.id.0),
            Self::Entry(entry) => (Entry::KIND, entry.contract.id().0),
        }
    }

    /// Whether [`super::Site::open`] needs it.
    pub fn is_live(&self) -> bool {
        match self {
            Self::Job(job) => job.needs_care(),
            Self::Entry(entry) => entry.is_live(),
            Self::Tenancy(tenancy) => tenancy.stage != Stage::Over,
            Self::Edition(_) | Self::Listing(_, None) => false,
            Self::Spent(spent) => spent.time != Tally::ZERO,
            _ => true,
        }
    }
}

/// A site with which this one has exchanged a paper.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub certificates: Vec<Signed<Certificate>>,
    pub about: About,
}

impl Peer {
    pub(super) fn listing(&self) -> Option<Listing> {
        let card = self.about.card.clone();
        let certificate = self.certificates.iter().find(|one| one.serial == card.key_serial())?.clone();
        Some(Listing { certificate, card })
    }
}

/// An invitation that this site made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Issued {
    pub invitation: Signed<Invitation>,
    pub used_by: Option<SiteId>,
}

/// What a user asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub user: String,
    pub vo: VoId,
    pub group: String,
    /// Whether a token, and not the charter, made the user a member.
    pub by_token: bool,
    /// Whether it needs a sandbox at home too, its user being no admin.
    pub confined: bool,
    pub name: Option<String>,
    pub demand: Demand,
    pub traits: Traits,
    pub duration: Span,
    /// The only site that may run it.
    pub at: Option<SiteId>,
    /// Whether partners may pass it on.
    pub transit: bool,
    /// The most that it may cost if it uses all its time, in millionths of a credit.
    pub top_price: Option<u64>,
    /// Whether it may start again after being lost.
    pub rerun: bool,
    pub inputs: Option<Blob>,
    pub deliveries: Vec<Delivery>,
    /// Makes it a whole, which is booked for a set start.
    pub joint: Option<Box<Joint>>,
    /// Whether it gets a sandbox at home wherever there is one, even if its user is an admin.
    pub is_isolated: bool,
    /// What its task needs of a host.
    pub features: Vec<Feature>,
    /// The number of nine digits that it sees as `SLURM_JOB_ID`. Its id begins with those digits.
    pub number: Option<u32>,
    /// It does not start before then.
    pub begin: Option<Time>,
    /// Whether it is held from its submission on.
    pub hold: bool,
    pub personal: Option<Box<Personal>>,
    /// The bytes that it books on its host's disk, besides its inputs.
    pub disk: Option<u64>,
}

/// What ties a job to its user's own account and files at home.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Personal {
    /// The Unix user, if the site can act as that user for this job.
    pub uid: Option<u32>,
    /// Names the file in which the user's command has described the job's folder.
    pub mandate: Option<Hash>,
    pub binding: Binding,
    /// Whether the site writes the results into the submit folder when the job ends.
    pub is_delivered: bool,
    /// Of the script, where the inputs are whatever the submit folder held and so cannot tell a retry from another job.
    pub script: Option<Hash>,
    /// Options of `sbatch`, such as the account, for when a portable job runs in the home Slurm.
    pub batch_options: Vec<String>,
    /// What Slurm calls a script that it has as it is.
    pub slurm_id: Option<SlurmId>,
    /// The scripts that such a script depends on.
    pub after: After,
}

/// Whether a job may leave its home site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Binding {
    #[default]
    Portable,
    /// It runs at home, as its user and in its folder.
    Home,
    /// The same, and Slurm has the script as it is.
    Slurm,
}

/// Where a job file wants one of its results. The user's own command writes it there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Delivery {
    pub from: Origin,
    pub to: String,
    /// Whether it follows what is there; else whether it may replace that.
    pub append: bool,
    pub overwrite: bool,
}

impl Delivery {
    /// Cuts paths to their last part, so that they stay in the folder that is fetched into. Two that differed still do.
    /// Gives each old path with its new one.
    pub fn keep_names_only(all: &mut [Self], cuts: impl Fn(&Path) -> bool) -> BTreeMap<String, String> {
        let (cut, kept): (Vec<_>, Vec<_>) = all.iter_mut().partition(|one| cuts(Path::new(&one.to)));
        let mut taken: BTreeSet<_> = kept.iter().map(|one| one.to.clone()).collect();
        let mut renamed = BTreeMap::new();
        for one in cut {
            let free_name = |old: &String| {
                let mut name = Path::new(old)
                    .file_name()
                    .map_or("output".into(), |name| name.to_string_lossy().into_owned());
                while !taken.insert(name.clone()) {
                    name = format!("{name}.{}", taken.len() + 1);
                }
                name
            };
            one.to = renamed.entry(one.to.clone()).or_insert_with_key(free_name).clone();
        }
        renamed
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Stdout,
    Stderr,
    /// One of the task's outputs.
    Output(String),
}

impl Request {
    /// Of a nameless admin, for any site, without files.
    pub fn simple(vo: VoId, group: String, demand: Demand, duration: Span) -> Self {
        let (user, name, at, inputs) = Default::default();
        Self {
            user,
            vo,
            group,
            by_token: false,
            confined: false,
            name,
            demand,
            duration,
            at,
            transit: false,
            top_price: None,
            rerun: false,
            inputs,
            traits: Traits::default(),
            deliveries: vec![],
            joint: None,
            is_isolated: false,
            features: vec![],
            number: None,
            begin: None,
            hold: false,
            personal: None,
            disk: None,
        }
    }

    /// The kind that its GPUs must have in a pool whose nodes have several kinds.
    pub(super) fn gpu_kind(&self, pool: &Pool, shape: Shape) -> Option<Name> {
        self.traits.gpu_kind(pool).filter(|_| shape.each.gpus > 0)
    }

    pub fn binding(&self) -> Binding {
        self.personal.as_ref().map_or(Binding::Portable, |personal| personal.binding)
    }

    /// The Unix user whose rights the job has at home, or under whose name it goes into the batch system.
    pub fn uid(&self) -> Option<u32> {
        self.personal.as_ref()?.uid
    }

    pub fn mandate(&self) -> Option<Hash> {
        self.personal.as_ref()?.mandate
    }

    pub fn slurm_id(&self) -> Option<SlurmId> {
        self.personal.as_ref()?.slurm_id
    }
}

/// A job at its home site.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub id: JobId,
    /// Rises with each submission.
    pub order: u64,
    pub submitted: Time,
    pub request: Request,
    pub task: Arc<Task>,
    pub state: JobState,
    /// When it fails if it is waiting.
    pub wait_until: Time,
    pub cancelled: bool,
    /// The last permit that was signed; for a whole, that of its first part.
    pub attempt: Option<Attempt>,
    /// Attempts that were lost or that a provider did not start.
    pub setbacks: u32,
    /// For the user: why it ended as it did, or until then its last setback.
    pub note: String,
    pub role: Role,
    /// It comes from a restored store or from a partner's ledger, and gets no further attempt.
    pub is_doubted: bool,
    /// It does not start until its user releases it.
    pub is_held: bool,
    /// The `SLURM_JOB_ID` of a script that Slurm has as it is. A task of an array has one from its start on.
    pub batch_id: Option<u32>,
    /// It is over, and its script has yet to be taken out of Slurm's queue.
    pub is_left_in_slurm: bool,
    /// The line of its errors that best says why it has failed.
    pub last_words: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobState {
    /// It has no open permit.
    Waiting,
    /// Its last permit is open.
    Placed,
    Done(Time),
    Failed(Time),
    Cancelled(Time),
    Lost(Time),
    /// Some parts of a split job have started, and some have not.
    Partial(Time),
}

impl JobState {
    /// As users know it.
    pub fn word(self, has_started: bool) -> &'static str {
        match self {
            Self::Placed if has_started => "running",
            Self::Waiting | Self::Placed => "waiting",
            Self::Done(_) => "done",
            Self::Failed(_) => "failed",
            Self::Cancelled(_) => "cancelled",
            Self::Lost(_) => "lost",
            Self::Partial(_) => "partial",
        }
    }

    pub fn ended(self) -> Option<Time> {
        match self {
            Self::Waiting | Self::Placed => None,
            Self::Done(at) | Self::Failed(at) | Self::Cancelled(at) | Self::Lost(at) | Self::Partial(at) => {
                Some(at)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub number: u32,
    pub contract: Hash,
    /// The site that runs it, and the partner through which that is reached.
    pub site: SiteId,
    pub provider: SiteId,
    pub started: Option<Time>,
    pub outcome: Option<Outcome>,
}

impl Job {
    pub const KIND: u8 = b'j';
    /// The kind of one without a command.
    pub const RESERVATION: u8 = b'g';

    pub fn is_live(&self) -> bool {
        matches!(self.state, JobState::Waiting | JobState::Placed)
    }

    /// Whether the site has anything left to do for it.
    pub fn needs_care(&self) -> bool {
        self.is_live() || self.is_left_in_slurm
    }

    pub fn is_running(&self) -> bool {
        self.state == JobState::Placed
            && self.attempt.as_ref().is_some_and(|attempt| attempt.started.is_some())
    }

    /// The last attempt, unless the job has gone back to waiting since.
    pub fn current_attempt(&self) -> Option<&Attempt> {
        self.attempt.as_ref().filter(|_| self.state != JobState::Waiting)
    }

    pub(super) fn may_rerun(&self) -> bool {
        self.request.rerun && !self.is_doubted
    }

    pub fn next_attempt(&self) -> u32 {
        self.attempt.as_ref().map_or(1, |attempt| attempt.number + 1)
    }

    /// The last attempt, if it is under this contract.
    pub(super) fn attempt_under(&self, contract: Hash) -> Option<&Attempt> {
        self.attempt.as_ref().filter(|attempt| attempt.contract == contract)
    }
}

/// A contract in the ledger, with what only this site needs to know about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub contract: Contract,
    pub wish: Wish,
    /// At the provider, from the permit until the receipt.
    pub task: Option<Arc<Task>>,
    /// At the provider, from the launch until its files are given up. No wrapper exists before this is durable.
    pub slot: Option<Slot>,
    /// At the provider: where a job's appointment is booked, from the grant on.
    pub booked: Option<Slot>,
    /// At the provider: when a job that has had its notice is preempted.
    pub reclaim_at: Option<Time>,
    /// At a site that passes the job on: the contract that this one backs.
    pub upstream: Option<Hash>,
    /// It comes from a restored store or from a partner's ledger, and starts nothing.
    pub is_doubted: bool,
    /// At the provider: what its admin has said in ending the contract.
    pub dismissal: Option<String>,
}

impl Entry {
    /// Whether a backend may hold its job.
    pub fn is_launched(&self) -> bool {
        self.slot.is_some() && self.contract.receipt.is_none()
    }

    pub const KIND: u8 = b'c';

    pub fn new(contract: Contract) -> Self {
        Self {
            contract,
            wish: Wish::Run,
            task: None,
            slot: None,
            booked: None,
            reclaim_at: None,
            upstream: None,
            is_doubted: false,
            dismissal: None,
        }
    }

    /// What runs comes first, and then what cannot move.
    pub(super) fn booking_order(&self) -> (u8, Time) {
        let proposal = &self.contract.proposal;
        (self.slot.as_ref().map_or(1 + u8::from(proposal.appointment.is_none()), |_| 0), proposal.start_by)
    }

    pub fn is_live(&self) -> bool {
        self.contract.received.is_none()
    }

    /// Whether the provider has no more need of what the launch left.
    pub fn is_purged(&self) -> bool {
        !self.is_live() || self.slot.is_none() && self.contract.receipt.is_some()
    }
}
