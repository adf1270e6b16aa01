//! What one machine tells the others.
//!
//! A machine may call only the machines that it rests on. When it has done something that others must react to, it notes a
//! fact. The router hands out the facts in the order in which they were noted, before the next event and within the same
//! atomic batch. Other facts may have been handed out in between, so whoever reacts to one looks at the present state.

use std::sync::Arc;

use intertie_protocol::{
    JobId, Permit, Progress, Proposal, Refusal, Signed, SiteId, Task, Time, VoId, Want, Wish,
};

use crate::ids::ContractId;
use crate::interface::Arrival;

pub(crate) enum Fact {
    // From `peers`.
    /// A site has said something new of itself. With `serves_alike`, nothing that matters to jobs has changed.
    PeerChanged {
        site: SiteId,
        serves_alike: bool,
    },
    /// A newer card of a member has been stored.
    CardListed(SiteId),
    /// This site has signed a new card.
    CardIssued,
    /// A partner has told of other features than it did before.
    FeaturesChanged,

    // From `agreements`.
    /// A paper between this site and the named site has been stored.
    PaperFiled(SiteId),
    /// An agreement with that site has been signed or ended, or has run out.
    AgreementChanged(SiteId),
    /// This site has begun or ceased to join another site.
    JoinsChanged,
    /// A site that has already joined this site has asked again, so it has missed the answer.
    JoinRepeated(SiteId),

    // From `vos`.
    /// A newer charter has been stored. It is a new edition if the VO was unknown, or if a manager has changed the charter.
    CharterAdopted {
        vo: VoId,
        is_new_edition: bool,
    },
    /// The site can now read the names of the VO's people.
    PeopleOpened(VoId),
    /// The VO's quotas may allow more than they did.
    QuotaFreed(VoId),

    // From `capacity` and `routes`.
    /// What partners could start here has changed.
    CapacityChanged,
    /// A drain, a full disk or an outage of the batch system has begun or ended.
    ServiceChanged,
    /// The batch system's own jobs have been entered into the calendar anew.
    LoadEntered,
    /// That partner's copy of this site's advert can no longer be trusted, as when it has subtracted a proposal from it.
    AdvertOutdated(SiteId),

    // From `consumer`.
    /// A sub-job has been proposed to this site itself.
    ProposedAtHome(Signed<Proposal>),
    /// A proposal of this site's has been refused. If it is for a sub-job, the co-allocation is named.
    ProposalRefused(Signed<Proposal>, Option<JobId>, Refusal),
    /// A partner has granted a proposal, and the contract is stored.
    ContractGranted(ContractId),
    /// A contract that a waiting job has asked for is ready for its permit.
    ContractReady(ContractId),
    /// The permit is signed for a sub-job that this site runs itself.
    PermitSigned(ContractId, Arc<Task>),
    /// This site wants a contract with itself to end.
    WishedAtHome(ContractId, Wish),
    /// A host has said that it holds the job's permit.
    PermitAcknowledged(JobId),
    /// There is news of a contract that this co-allocation has asked for.
    DraftChanged(JobId),
    JobStarted(ContractId, Time),
    /// There is news of a downstream contract. The id names the upstream contract, whose consumer is to be told.
    ProgressToForward(ContractId, Progress),
    /// A contract that this site consumes has its receipt.
    ContractEnded(ContractId),
    /// The files of a contract with a receipt can be brought home.
    ResultsReady(ContractId),
    /// A contract that this site consumes is countersigned, and its files have come or been given up.
    ContractSettled(ContractId, Result<Arrival, String>),
    /// The job of this contract is surely over, and no receipt has come.
    ReceiptOverdue(ContractId),

    // From `provider`.
    /// The provider reports progress on a contract whose consumer is this site itself.
    ReportedAtHome(ContractId, Progress),
    /// The job of this contract is to go to the backend.
    Launched(ContractId),
    /// A contract that has not begun has no place since a restart or reload, for this reason.
    PlaceLost(ContractId, String),
    /// A job or reservation has given back its nodes.
    NodesFreed,
    /// A reservation keeps its nodes after a failed teardown.
    NodesHeldBack,
    /// A consumer has said what it wants of a contract that this site has passed on. If the want brings a new permit, that
    /// permit has been checked and is given too.
    WantToForward(Box<Want>, Option<Signed<Permit>>),
    /// That partner has given up a proposal of which this site has no contract.
    ProposalDisowned(SiteId, ContractId),
    /// This site passes a sublet on to the owner of its nodes, and has revoked its sublease.
    SubletUnwanted(ContractId),
    /// An upstream contract is settled. The id names the downstream contract that backs it.
    UpstreamSettled(ContractId),

    // From `jobs`.
    /// A co-allocation is to be booked from the beginning.
    CoallocationWaits(JobId),
    /// A sub-job has started.
    SubJobStarted(JobId),
    JobEnded(JobId),
    /// This task or bundle is to be cancelled, since its array has been.
    JobUnwanted(JobId),
}
