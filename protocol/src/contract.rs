//! One booking: proposal, grant, permit, receipt and its countersignature.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{
    Blob, Document, Ending, Hash, Invalid, JobId, Keyring, Name, Outcome, Pool, Rates, Shape, Signed, SiteId,
    Span, Time, VoId,
};

/// The consumer's half of a contract. Its id is the contract's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    pub provider: SiteId,
    /// `None` for a site's contract with itself.
    pub agreement: Option<Hash>,
    pub job: JobId,
    /// Counts the job's permits from 1.
    pub attempt: u32,
    /// Tells apart two proposals for one attempt.
    pub nonce: u64,
    pub vo: VoId,
    pub charter: Hash,
    pub group: String,
    pub user: String,
    /// The sites that the request has come through: its home first, the consumer last.
    pub path: Vec<SiteId>,
    /// How many more sites may pass it on.
    pub hops_left: u8,
    pub pool: Name,
    pub shape: Shape,
    pub grade: Grade,
    pub not_before: Time,
    pub start_by: Time,
    pub duration: Span,
    /// Without a permit by then, the contract lapses free of charge.
    pub permit_by: Time,
    pub rates: Rates,
    pub preemptible: bool,
    /// `None` for a reservation.
    pub work: Option<Work>,
}

/// How sure a start is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grade {
    Firm,
    BestEffort,
}

/// A job's command and files, by hash, so that ledgers hold no secrets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    pub task: Hash,
    pub inputs: Option<Blob>,
    pub output_limit: u64,
    /// How long after the end the provider keeps files that home has not collected.
    pub retention: Span,
}

impl Proposal {
    /// The instant by which the job is over, wherever it started in its window.
    pub fn end_by(&self) -> Time {
        self.start_by + self.duration
    }

    /// The charge for an outcome: what was booked, for the time that it was held.
    pub fn cost(&self, outcome: &Outcome) -> u64 {
        let held = outcome.started.map_or(Span::ZERO, |started| outcome.ended - started);
        self.rates.price(self.shape.total(), held.min(self.duration))
    }
}

impl Document for Proposal {
    const TAG: &'static str = "intertie/proposal/1";

    fn check(&self) -> Result<(), Invalid> {
        let Shape { nodes, each } = self.shape;
        require((1..=Pool::MOST_NODES).contains(&nodes), "a proposal names 1 to 100000 nodes")?;
        require(each.cpus > 0 && each.within(Pool::LARGEST_NODE), "a proposal's size is out of range")?;
        require(self.duration > Span::ZERO && self.duration <= Span::LONGEST, "a duration is out of range")?;
        require(self.not_before <= self.start_by, "a start window is empty")?;
        require(self.permit_by <= self.start_by, "a permit may not come after the start window")?;
        require(
            self.group.len() <= 255 && self.user.len() <= 255,
            "a user or group is longer than 255 bytes",
        )?;
        require((1..=16).contains(&self.path.len()), "a path has 1 to 16 sites")
    }
}

/// The provider's half of a contract.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub contract: Hash,
    pub issued: Time,
    /// The contract that backs this one, when the provider passes the request on.
    pub downstream: Option<Hash>,
}

impl Document for Grant {
    const TAG: &'static str = "intertie/grant/1";
}

/// The home site's leave to start one job under one contract.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permit {
    pub contract: Hash,
    /// The site that runs the job.
    pub site: SiteId,
    pub job: JobId,
    pub attempt: u32,
    pub issued: Time,
}

impl Document for Permit {
    const TAG: &'static str = "intertie/permit/1";
}

/// The provider's last word on a contract.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub contract: Hash,
    /// The permit that the provider held.
    pub permit: Option<Hash>,
    pub outcome: Outcome,
    /// In millionths of a credit.
    pub cost: u64,
}

impl Document for Receipt {
    const TAG: &'static str = "intertie/receipt/1";

    fn check(&self) -> Result<(), Invalid> {
        require(self.outcome.note.len() <= Outcome::LONGEST_NOTE, "a note is longer than 1024 bytes")?;
        if self.outcome.ending == Ending::NotStarted {
            require(self.outcome.started.is_none(), "a job that did not start has a start time")
        } else {
            require(self.permit.is_some(), "a job was started without a permit")
        }
    }
}

/// The consumer's countersignature: it holds the receipt and needs no more files. It admits nothing else.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Received {
    pub receipt: Hash,
}

impl Document for Received {
    const TAG: &'static str = "intertie/received/1";
}

/// A contract and what has been signed under it so far. Both sites end up with the same bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contract {
    pub proposal: Signed<Proposal>,
    pub grant: Signed<Grant>,
    pub permit: Option<Signed<Permit>>,
    pub receipt: Option<Signed<Receipt>>,
    pub received: Option<Signed<Received>>,
}

impl Contract {
    pub fn new(proposal: Signed<Proposal>, grant: Signed<Grant>) -> Self {
        Self { proposal, grant, permit: None, receipt: None, received: None }
    }

    pub fn id(&self) -> Hash {
        self.proposal.id()
    }

    pub fn consumer(&self) -> SiteId {
        self.proposal.signer()
    }

    pub fn provider(&self) -> SiteId {
        self.proposal.provider
    }

    pub fn verify_grant(&self, keys: &Keyring) -> Result<(), Invalid> {
        keys.verify(&self.grant, self.provider())?;
        require(self.grant.contract == self.id(), "the grant is for another proposal")
    }

    pub fn verify_permit(&self, permit: &Signed<Permit>, keys: &Keyring) -> Result<(), Invalid> {
        let proposal = &self.proposal;
        keys.verify(permit, proposal.path.first().copied().unwrap_or(self.consumer()))?;
        require(
            permit.contract == self.id() && permit.site == self.provider(),
            "the permit is for another contract",
        )?;
        require(
            permit.job == proposal.job && permit.attempt == proposal.attempt,
            "the permit is for another attempt",
        )
    }

    pub fn verify_receipt(&self, receipt: &Signed<Receipt>, keys: &Keyring) -> Result<(), Invalid> {
        keys.verify(receipt, self.provider())?;
        require(receipt.contract == self.id(), "the receipt is for another contract")?;
        let permit = self.permit.as_ref().map(Signed::id);
        require(receipt.permit.is_none() || receipt.permit == permit, "the receipt names another permit")?;
        require(
            receipt.cost == self.proposal.cost(&receipt.outcome),
            "the cost does not follow from the rates",
        )?;
        let bytes = receipt.outcome.files().fold(0, |sum: u64, (_, blob)| sum.saturating_add(blob.size));
        require(
            bytes <= self.proposal.work.map_or(0, |work| work.output_limit),
            "the files exceed the output limit",
        )
    }

    pub fn verify_received(&self, received: &Signed<Received>, keys: &Keyring) -> Result<(), Invalid> {
        keys.verify(received, self.consumer())?;
        let receipt = self.receipt.as_ref().map(Signed::id);
        require(Some(received.receipt) == receipt, "the countersignature is for another receipt")
    }
}
