//! What travels between two sites. Every message is safe to lose, repeat or reorder.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Advert, Agreement, Card, Certificate, Charter, Contract, Extra, Features, Grant, Hash, Leg, Listing,
    Offer, Paper, Part, Permit, Petition, Place, Proposal, Quote, Reach, Receipt, Received, Recollection,
    Refusal, Release, Revocation, Rule, Signed, SiteId, Statement, Task, Time,
};

/// The first frame on a stream. Its layout never changes, so that any two versions can compare theirs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Opening {
    /// Starts the stream of [`Message`]s; the other site answers with its own.
    Hello { oldest: u32, newest: u32, certificate: Signed<Certificate> },
    /// Asks for a contract's file from `offset`. With `follow`, the answer waits a while for more bytes.
    Fetch { contract: Hash, part: Part, offset: u64, follow: bool },
    /// Asks for the other site's [`Time`].
    Clock,
    /// Asks for the contracts between the two sites that were granted then or later. The answer is that time, or a
    /// later one before which the other site has archived them, with the [`crate::Totals`] of all before it; then an
    /// optional [`Fingerprint`] a frame, the last none.
    Ledger { since: Time },
    /// Asks for so many bytes, to time them. The answer is a [`Delivery`].
    Probe { bytes: u64 },
    /// Asks for the manifest of one of a contract's trees. The answer is whether the other site has it, and then its blocks.
    Manifest { contract: Hash, tree: Hash },
    /// Asks for chunks of that tree. Once the other site has said that it has the tree, the asker says which it wants.
    Chunks { contract: Hash, tree: Hash },
    /// Asks for a contract's file in pieces. The answer is whether the other site gives it so, and then the list of its pieces.
    /// The asker says which it wants, and gets their chunks.
    Pieces { contract: Hash, part: Part },
    /// Asks about the working folder of a contract's job. The answer is a [`crate::Sight`].
    Look { contract: Hash, look: crate::Look },
    /// Asks what a VO's jobs have used in a span of time. The keeper answers for all home sites, and any other for itself. The
    /// answer is a [`crate::Census`].
    Census { vo: crate::VoId, during: std::ops::Range<Time> },
}

/// A contract's documents by their ids, which is enough to compare two ledgers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub contract: Hash,
    /// Grant, permit, receipt and countersignature.
    pub documents: [Option<Hash>; 4],
}

impl Fingerprint {
    pub fn of(contract: &Contract) -> Self {
        let Contract { grant, permit, receipt, received, .. } = contract;
        let (permit, receipt) = (permit.as_ref().map(Signed::id), receipt.as_ref().map(Signed::id));
        let documents = [Some(grant.id()), permit, receipt, received.as_ref().map(Signed::id)];
        Self { contract: contract.id(), documents }
    }
}

/// The wire version that this release speaks.
pub const WIRE_VERSION: u32 = 1;

/// The answer to [`Opening::Fetch`] and [`Opening::Probe`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Delivery {
    /// So many raw bytes follow.
    Bytes(u64),
    /// The file is gone, or is not the asker's.
    Missing,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    /// Takes up an invitation.
    Join {
        offer: Signed<Offer>,
        about: About,
    },
    JoinRefused {
        offer: Hash,
        refusal: Refusal,
    },
    Standing {
        about: About,
        /// Those in force between the two sites.
        agreements: Vec<Agreement>,
        /// A digest of all the papers between them. A site whose own differs sends its papers.
        papers: Hash,
    },
    Advert(Advert),
    Propose {
        proposal: Signed<Proposal>,
        /// Of a forwarded job's home.
        certificate: Option<Signed<Certificate>>,
    },
    Refuse {
        contract: Hash,
        refusal: Refusal,
    },
    Want(Want),
    Status(Status),
    /// The provider has no record of the contract. This says nothing of whether the job ran.
    Unknown {
        contract: Hash,
    },
    Charter(Signed<Charter>),
    Release(Signed<Release>),
    Petition(Petition),
    /// Whether a proposal would be granted. It is not signed, and books nothing.
    Ask {
        id: u64,
        proposal: Box<Proposal>,
    },
    /// To a petition, a question or a statement; no refusal is yes.
    Answer {
        id: u64,
        refusal: Option<Refusal>,
    },
    Paper(Paper),
    /// Asks for an endorsement.
    Statement {
        id: u64,
        statement: Signed<Statement>,
        /// The sender's receipts that it has not seen countersigned, by contract, and so has not counted.
        unsettled: Vec<Hash>,
    },
    /// The sender's own card, and a digest of all that it holds. A site whose own differs sends its cards.
    Directory {
        own: Listing,
        digest: Hash,
    },
    /// Each after one that lists it as a partner.
    Cards(Vec<Listing>),
    /// What could be booked in place of this appointment, for any start up to `until`. It books nothing.
    Inquire {
        id: u64,
        proposal: Box<Proposal>,
        until: Time,
    },
    Quote {
        id: u64,
        quote: Result<Quote, Refusal>,
    },
    /// For the sender's links to its partners.
    Forecasts(Vec<Forecast>),
    /// Of a site that has had more than one working key: the sender, or the home of a job that it passes on.
    Keys {
        certificates: Vec<Signed<Certificate>>,
        revocation: Option<Signed<Revocation>>,
    },
    /// The last contracts between the two sites. One that lacks its own signature on any has lost part of its store.
    Latest(Vec<Contract>),
    /// Asks for the contracts between the two sites that follow a place in the ledger.
    Recall {
        id: u64,
        after: Option<Place>,
    },
    Recollection(Recollection),
    /// Follows each `Join` and `Standing`.
    Features(Features),
    /// A `Want` whose task has these extras.
    WantWith(Want, Vec<Extra>),
    /// Follows a `Charter` from its keeper to a vouching site. It opens the names of the VO's people.
    PeopleKey(crate::VoId, [u8; 32]),
    /// Takes the place of `Release` between sites that have the feature `governance`, as the next messages need too.
    Report(crate::Report),
    Overview(crate::Overview),
    /// A petition with further edits, which are all made in one version or not at all.
    PetitionWith(Petition, Vec<crate::Edit>),
    /// The VO's own key, for its keeper or its heir.
    VoKey(crate::VoId, [u8; 32]),
    Plea(crate::Plea),
    /// Takes the place of `Directory` and `Cards` between sites that have the feature `on-demand`.
    Gossip(crate::Gossip),
    /// Asks a partner to measure its links from these sites, unless it has done so lately. The answer is `Forecasts`.
    Measure(Vec<SiteId>),
}

impl From<Want> for Message {
    fn from(want: Want) -> Self {
        match want.task.as_ref().map(|task| task.extras.clone()).filter(|extras| !extras.is_empty()) {
            Some(extras) => Self::WantWith(want, extras),
            None => Self::Want(want),
        }
    }
}

/// What a site expects of its link to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forecast {
    pub site: SiteId,
    /// Bytes a second from that site.
    pub bandwidth: Option<u64>,
    /// In microseconds.
    pub round_trip: Option<u64>,
}

/// What a site tells a partner of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct About {
    pub card: Signed<Card>,
    /// Orders those with the same card.
    pub revision: u64,
    /// For that partner's jobs.
    pub rules: Vec<Rule>,
    /// Where that partner's jobs could be passed on to.
    pub reach: Vec<Reach>,
}

/// All that a consumer has to say about a contract: permit, question, cancel and countersignature in one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Want {
    pub contract: Hash,
    pub permit: Option<Signed<Permit>>,
    /// Accompanies the permit until the provider has it.
    pub task: Option<Arc<Task>>,
    pub wish: Wish,
    pub received: Option<Signed<Received>>,
}

impl Want {
    /// Puts together the two halves of a [`Message::WantWith`].
    pub fn with(self, extras: Vec<Extra>) -> Self {
        Self { task: self.task.map(|task| Arc::new(Task { extras, ..Task::clone(&task) })), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wish {
    Run,
    /// End the contract unless the job has started.
    Withdraw,
    Cancel,
    /// Withdraw a job that has not been launched, and give a preemptible one that has been launched its notice.
    Reclaim,
}

/// All that a provider has to say about a contract.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// Returned because a consumer stores no proposal before it is granted.
    pub proposal: Signed<Proposal>,
    pub grant: Signed<Grant>,
    pub progress: Progress,
    /// As in [`Contract`].
    pub onward: Vec<Leg>,
    pub wholes: Vec<Leg>,
    pub original: Option<Signed<Receipt>>,
    /// Of the sites further on.
    pub certificates: Vec<Signed<Certificate>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Progress {
    /// The provider is fetching the inputs.
    Staging,
    /// It lacks only the permit.
    Ready,
    /// It holds the permit, and plans to start then.
    Queued(Time),
    Running(Time),
    Ended(Signed<Receipt>),
    /// It has run since the first time, and is preempted at the second.
    Noticed(Time, Time),
}
