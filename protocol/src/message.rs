//! What travels between two sites. Every message is safe to lose, repeat or reorder.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Advert, Agreement, Card, Certificate, Charter, Grant, Hash, Offer, Part, Permit, Petition, Proposal,
    Receipt, Received, Refusal, Release, Rule, Signed, Task, Time,
};

/// The first frame on a stream. Its layout never changes, so that any two versions can compare theirs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Opening {
    /// Starts the stream of [`Message`]s; the other site answers with its own.
    Hello { oldest: u32, newest: u32, certificate: Signed<Certificate> },
    /// Asks for a contract's file from `offset`. With `follow`, the answer waits a while for more bytes.
    Fetch { contract: Hash, part: Part, offset: u64, follow: bool },
}

/// The wire version that this release speaks.
pub const WIRE_VERSION: u32 = 1;

/// The answer to [`Opening::Fetch`].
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
    /// With every agreement between the two sites.
    Standing {
        about: About,
        agreements: Vec<Agreement>,
    },
    Advert(Advert),
    Propose(Signed<Proposal>),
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
    /// To a petition or a question; no refusal is yes.
    Answer {
        id: u64,
        refusal: Option<Refusal>,
    },
}

/// What a site tells a partner of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct About {
    pub card: Signed<Card>,
    /// For that partner's jobs, as of the card's time.
    pub rules: Vec<Rule>,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wish {
    Run,
    /// End the contract unless the job has started.
    Withdraw,
    Cancel,
    /// The same, and give a preemptible job that has started its notice.
    Reclaim,
}

/// All that a provider has to say about a contract.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// Returned because a consumer stores no proposal before it is granted.
    pub proposal: Signed<Proposal>,
    pub grant: Signed<Grant>,
    pub progress: Progress,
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
