//! One booking: proposal, grant, permit, receipt and its countersignature.

pub(crate) mod appointment;

use serde::{Deserialize, Serialize};

use self::appointment::check_hosts;
use crate::codec::{self, Malformed};
use crate::signed::require;
use crate::{
    Appointment, Blob, Document, Ending, Fellow, Hash, InputTree, Invalid, JobId, Keyring, Mount, Name,
    Outcome, Pool, Rates, Shape, Signed, SiteId, Span, Time, VoId,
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
    /// The sites that the provider is to pass it through. The last of them runs it; with none, the provider does.
    pub onward: Vec<SiteId>,
    /// At the site that runs it.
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
    pub appointment: Option<Box<Appointment>>,
    /// The bytes that the job books on its host's disk, besides its inputs. They follow the other fields under the
    /// proposal's second tag, and are no part of a proposal that is sent unsigned.
    #[serde(skip)]
    pub disk: Option<u64>,
    /// The attribute of the kind of GPU that the job needs, in a pool whose nodes have several kinds. It follows `disk`.
    #[serde(skip)]
    pub gpu_kind: Option<Name>,
    /// The trees that the job sees read-only, each by the hash of its manifest and the room that it takes. They follow `gpu_kind`.
    #[serde(skip)]
    pub trees: Vec<Blob>,
    /// It follows `trees`.
    #[serde(skip)]
    pub input_tree: Option<InputTree>,
    /// Whether the job may connect to other machines. It follows `input_tree`.
    #[serde(skip)]
    pub has_outbound: bool,
    /// Whether the host may evict the job whenever one of its own jobs needs the nodes. It follows `has_outbound`.
    #[serde(skip)]
    pub yields: bool,
}

/// The fields that a proposal has only under its second tag.
type Additions = (Option<u64>, Option<Name>, Vec<Blob>, Option<InputTree>, bool, bool);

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
    /// The most agreements that one job crosses.
    pub const MOST_HOPS: usize = 8;
    const SECOND_TAG: &str = "intertie/proposal/2";

    /// The site that runs the job.
    pub fn host(&self) -> SiteId {
        self.onward.last().copied().unwrap_or(self.provider)
    }

    /// The site that makes it, in one that has been checked.
    pub fn consumer(&self) -> SiteId {
        self.path.last().copied().unwrap_or(self.provider)
    }

    /// How many contracts its chain has.
    pub fn hops(&self) -> usize {
        self.path.len() + self.onward.len()
    }

    /// Whether its consumer passes it on for another site.
    pub fn is_forwarded(&self) -> bool {
        self.path.len() > 1
    }

    /// What the provider proposes to the next site: the same request, one step further.
    pub fn passed_on(&self, agreement: Option<Hash>, nonce: u64, rates: Rates) -> Option<Self> {
        let (next, onward) = self.onward.split_first()?;
        let path = self.path.iter().copied().chain([self.provider]).collect();
        Some(Self { provider: *next, agreement, nonce, path, onward: onward.into(), rates, ..self.clone() })
    }

    /// The trees that the job sees read-only, and that of its inputs.
    pub fn all_trees(&self) -> impl Iterator<Item = Blob> {
        self.trees.iter().copied().chain(self.input_tree.map(|inputs| inputs.tree))
    }

    /// The archive of the job's inputs, and all its trees.
    pub fn luggage(&self) -> impl Iterator<Item = Blob> {
        self.work.and_then(|work| work.inputs).into_iter().chain(self.all_trees())
    }

    /// The bytes of all that the job brings.
    pub fn input_bytes(&self) -> u64 {
        self.luggage().fold(0, |sum, blob| sum.saturating_add(blob.size))
    }

    /// The proposal as a site is asked about it. That is sent unsigned and so without trees, whose size counts as inputs.
    pub fn into_question(mut self) -> Box<Self> {
        let (size, first) = (self.input_bytes(), self.all_trees().next());
        if let Some((work, tree)) = self.work.as_mut().zip(first) {
            work.inputs = Some(Blob { size, ..tree });
        }
        (self.trees, self.input_tree) = Default::default();
        self.into()
    }

    /// The instant by which the job is over, wherever it started in its window.
    pub fn end_by(&self) -> Time {
        match self.is_reservation() {
            true => (self.not_before + self.duration).max(self.permit_by),
            false => self.start_by + self.duration,
        }
    }

    /// The time for which an outcome has held its nodes.
    pub fn held(&self, outcome: &Outcome) -> Span {
        outcome.started.map_or(Span::ZERO, |started| outcome.ended - started).min(self.duration)
    }

    /// Whether the outcome is that of a job which has yielded to its host's own jobs. Such a run is free of charge.
    pub fn was_evicted(&self, outcome: &Outcome) -> bool {
        self.yields && outcome.is_eviction()
    }

    /// The time that an outcome takes from budgets and quotas.
    pub fn charged(&self, outcome: &Outcome) -> Span {
        if self.was_evicted(outcome) { Span::ZERO } else { self.held(outcome) }
    }

    /// The charge for an outcome: what was booked, for the time that it was held.
    pub fn cost(&self, outcome: &Outcome) -> u64 {
        let is_free = outcome.ending == Ending::NotStarted || self.was_evicted(outcome);
        if is_free { 0 } else { self.price(self.held(outcome)) }
    }

    /// The charge if it is held for `span`.
    pub fn price(&self, span: Span) -> u64 {
        let charges = self.charges();
        let rates = self.rates.zip(charges.rates, u64::saturating_add);
        rates.price(self.billed(), span).saturating_add(charges.fee)
    }
}

impl Document for Proposal {
    const TAG: &'static str = "intertie/proposal/1";

    fn write(&self) -> (&'static str, Vec<u8>) {
        let more: Additions = (
            self.disk,
            self.gpu_kind.clone(),
            self.trees.clone(),
            self.input_tree,
            self.has_outbound,
            self.yields,
        );
        match more == Additions::default() {
            true => (Self::TAG, codec::encode(self)),
            false => (Self::SECOND_TAG, codec::encode(&(self, more))),
        }
    }

    fn read(tag: &str, body: &[u8]) -> Option<Result<Self, Malformed>> {
        let with_more = |(proposal, more): (Self, Additions)| {
            if more == Additions::default() {
                return Err(Malformed("a proposal that adds nothing has the first tag".into()));
            }
            let (disk, gpu_kind, trees, input_tree, has_outbound, yields) = more;
            Ok(Self { disk, gpu_kind, trees, input_tree, has_outbound, yields, ..proposal })
        };
        match tag {
            Self::TAG => Some(codec::decode(body)),
            Self::SECOND_TAG => Some(codec::decode(body).and_then(with_more)),
            _ => None,
        }
    }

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
        require(!self.path.is_empty() && self.hops() <= Self::MOST_HOPS, "a chain has 1 to 8 contracts")?;
        let sites: std::collections::BTreeSet<_> =
            self.path.iter().chain(&self.onward).chain([&self.provider]).collect();
        require(self.hops() == 1 || sites.len() > self.hops(), "a chain comes to a site twice")?;
        require(self.trees.len() <= Mount::MOST, "a job has at most 32 trees")?;
        require(self.work.is_some() || self.all_trees().next().is_none(), "a reservation has no trees")?;
        require(!self.yields || self.appointment.is_none(), "a set start does not yield")?;
        self.check_appointment()
    }
}

/// The provider's half of a contract.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub contract: Hash,
    pub issued: Time,
    /// The contract that backs this one, when the provider passes the request on.
    pub downstream: Option<Hash>,
    /// The first machines of an appointment, with commas between them. Empty for any other contract.
    pub hosts: String,
}

impl Document for Grant {
    const TAG: &'static str = "intertie/grant/1";

    fn check(&self) -> Result<(), Invalid> {
        check_hosts(&self.hosts)
    }
}

/// The home site's leave to start one job under one contract.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permit {
    /// The last of a chain.
    pub contract: Hash,
    /// The site that runs the job.
    pub site: SiteId,
    pub job: JobId,
    pub attempt: u32,
    pub issued: Time,
    /// Of a split job: this part's place among `fellows`, which are all its parts. Other jobs have none.
    pub rank: u32,
    pub fellows: Vec<Fellow>,
}

impl Document for Permit {
    const TAG: &'static str = "intertie/permit/1";

    fn check(&self) -> Result<(), Invalid> {
        require(self.fellows.len() <= Fellow::MOST, "a job is split into more than 64 parts")?;
        self.fellows.iter().try_for_each(|fellow| check_hosts(&fellow.hosts))
    }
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

/// A further contract of a chain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leg {
    pub proposal: Signed<Proposal>,
    pub grant: Signed<Grant>,
}

/// A contract and what has been signed under it so far. Both sites end up with the same bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contract {
    pub proposal: Signed<Proposal>,
    pub grant: Signed<Grant>,
    /// The contracts that back this one, where the provider passes the job on.
    pub onward: Vec<Leg>,
    /// The host's contracts for the reservations that it lies within, the innermost first.
    pub wholes: Vec<Leg>,
    pub permit: Option<Signed<Permit>>,
    /// The receipt of the last of those, which `receipt` repeats at this contract's rates.
    pub original: Option<Signed<Receipt>>,
    pub receipt: Option<Signed<Receipt>>,
    pub received: Option<Signed<Received>>,
}

impl Contract {
    pub fn new(proposal: Signed<Proposal>, grant: Signed<Grant>) -> Self {
        let (onward, wholes, permit, original, receipt, received) = Default::default();
        Self { proposal, grant, onward, wholes, permit, original, receipt, received }
    }

    pub fn id(&self) -> Hash {
        self.proposal.id()
    }

    pub fn place(&self) -> Place {
        (self.grant.issued, self.id())
    }

    pub fn consumer(&self) -> SiteId {
        self.proposal.signer()
    }

    pub fn provider(&self) -> SiteId {
        self.proposal.provider
    }

    /// The party that is not `site`; `site` itself if the contract is with itself.
    pub fn other(&self, site: SiteId) -> SiteId {
        if self.consumer() == site { self.provider() } else { self.consumer() }
    }

    /// The proposal under which the job runs.
    pub fn last(&self) -> &Signed<Proposal> {
        self.onward.last().map_or(&self.proposal, |leg| &leg.proposal)
    }

    /// The host's grant.
    pub fn last_grant(&self) -> &Signed<Grant> {
        self.onward.last().map_or(&self.grant, |leg| &leg.grant)
    }

    /// With the whole chain that backs it, and the reservations around it.
    pub fn verify_grant(&self, keys: &Keyring) -> Result<(), Invalid> {
        let (mut proposal, mut grant, mut legs) = (&self.proposal, &self.grant, self.onward.iter());
        loop {
            keys.verify(grant, proposal.provider)?;
            require(grant.contract == proposal.id(), "the grant is for another proposal")?;
            let next = legs.next();
            let named = grant.downstream == next.map(|leg| leg.proposal.id());
            require(
                named && next.is_none() == proposal.onward.is_empty(),
                "the chain of contracts is broken",
            )?;
            let Some(leg) = next else { return proposal.verify_wholes(&self.wholes, keys) };
            keys.verify(&leg.proposal, proposal.provider)?;
            let Proposal { agreement, nonce, rates, .. } = *leg.proposal;
            let faithful = proposal.passed_on(agreement, nonce, rates).as_ref() == Some(&*leg.proposal);
            require(faithful, "a further contract is for another request")?;
            (proposal, grant) = (&leg.proposal, &leg.grant);
        }
    }

    pub fn verify_permit(&self, permit: &Signed<Permit>, keys: &Keyring) -> Result<(), Invalid> {
        let proposal = &self.proposal;
        keys.verify(permit, proposal.path.first().copied().unwrap_or(self.consumer()))?;
        require(
            permit.contract == self.last().id() && permit.site == proposal.host(),
            "the permit is for another contract",
        )?;
        require(
            permit.job == proposal.job && permit.attempt == proposal.attempt,
            "the permit is for another attempt",
        )
    }

    /// A site in between can only repeat what the host has signed as `original`.
    pub fn verify_receipt(
        &self,
        receipt: &Signed<Receipt>,
        original: Option<&Signed<Receipt>>,
        keys: &Keyring,
    ) -> Result<(), Invalid> {
        keys.verify(receipt, self.provider())?;
        original.iter().try_for_each(|original| keys.verify(original, self.proposal.host()))?;
        let repeats = |original: &Signed<Receipt>| {
            original.contract == self.last().id()
                && (original.permit, &original.outcome) == (receipt.permit, &receipt.outcome)
        };
        let backed = if self.onward.is_empty() { original.is_none() } else { original.is_some_and(repeats) };
        require(backed, "the receipt differs from that of the site that had the job")?;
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

/// A contract's place in a ledger: when it was granted, and its id.
pub type Place = (Time, Hash);
