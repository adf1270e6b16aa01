//! The consumer's side of a contract: the proposal, the permit, the wishes and the countersignature.
//!
//! It knows nothing of jobs. Whoever wants a contract is its [`Owner`], and hears of it through facts.

mod progress;
mod settlement;
mod wishes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use intertie_protocol::{
    Certificate, Contract, Fellow, JobId, Message, Permit, Progress, Proposal, Refusal, Signed, SiteId, Task,
    Time,
};

use crate::base::Base;
use crate::context::Context;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::interface::{Dropped, authorise, check_brief};
use crate::timers::{Retry, Timer};

/// Where a contract stands at its consumer.
#[derive(Clone, Debug, PartialEq)]
enum Consumed {
    /// The proposal is on its way. Nothing is stored, since the provider's answer brings it back.
    Proposed(Signed<Proposal>),
    /// The contract is stored, and has no permit.
    Granted(Heard),
    /// The permit is signed, and the job is not known to run.
    Permitted(Heard),
    /// If the job has had its notice, this says when it is preempted.
    Running { since: Time, preempted_at: Option<Time> },
    /// The receipt has come, and the files are being fetched. If the disk lacks room for them, `stalled` says when that was
    /// last reported, and gives the figures.
    Collecting { stalled: Option<(Time, String)> },
}

/// What the provider has last said of a contract that has not started.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Heard {
    /// The provider has said nothing about the contract since this site started.
    Nothing,
    Staging,
    Ready,
    /// The provider has the permit, and plans the start for this time.
    Queued(Time),
}

/// Who wants a contract.
#[derive(Clone)]
pub(crate) enum Owner {
    /// The contract is cancelled at the next chance, unless it backs a contract that this site has passed on.
    Nobody,
    /// A waiting job will give the contract a permit once the contract is ready.
    WaitingJob,
    /// This co-allocation will give the contract a permit once all its parts are ready.
    Coallocation(JobId),
    /// The contract is the present attempt of a job with this task.
    Attempt(Arc<Task>),
}

impl Owner {
    fn coallocation(&self) -> Option<JobId> {
        if let Self::Coallocation(id) = self { Some(*id) } else { None }
    }
}

struct Consumption {
    state: Consumed,
    owner: Owner,
    /// Whether the provider says that it has no record of the contract.
    is_denied: bool,
    retry: Retry,
}

impl Consumption {
    fn new(state: Consumed, owner: Owner) -> Self {
        Self { state, owner, is_denied: false, retry: Retry::NEVER }
    }
}

#[derive(Default)]
pub(crate) struct Consumer {
    contracts: BTreeMap<ContractId, Consumption>,
    /// The contracts in the state [`Consumed::Proposed`].
    unanswered: BTreeSet<ContractId>,
}

impl Consumer {
    fn state(&self, id: ContractId) -> Option<&Consumed> {
        self.contracts.get(&id).map(|one| &one.state)
    }

    fn edit(&mut self, id: ContractId) -> &mut Consumption {
        self.contracts.get_mut(&id).expect("a contract that this site consumes has a state")
    }

    /// Begins to follow a contract that is stored. If this site was waiting for the answer to its proposal, the contract
    /// keeps the proposal's owner.
    pub(crate) fn enter(&mut self, contract: &Contract) {
        let state = match (&contract.receipt, &contract.permit) {
            (Some(_), _) => Consumed::Collecting { stalled: None },
            (None, Some(_)) => Consumed::Permitted(Heard::Nothing),
            (None, None) => Consumed::Granted(Heard::Nothing),
        };
        let owner = self.contracts.remove(&contract.id()).map_or(Owner::Nobody, |one| one.owner);
        self.unanswered.remove(&contract.id());
        self.contracts.insert(contract.id(), Consumption::new(state, owner));
    }

    /// Takes up a contract from the store at start-up.
    pub(crate) fn restore(&mut self, cx: &mut Context, contract: &Contract) {
        self.enter(contract);
        if contract.receipt.is_some() {
            cx.note(Fact::ResultsReady(contract.id()));
        }
        cx.wake(Timer::Consumed(contract.id()));
    }

    /// Forgets a contract that is settled and has left memory.
    pub(crate) fn forget(&mut self, id: ContractId) {
        self.contracts.remove(&id);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.unanswered.is_empty() && self.contracts.values().all(|one| one.owner.coallocation().is_none())
    }

    /// Sends a proposal. A job that is passed on comes with the `certificate` of its home.
    pub(crate) fn propose(
        &mut self,
        cx: &mut Context,
        proposal: Signed<Proposal>,
        owner: Owner,
        certificate: Option<Signed<Certificate>>,
    ) {
        self.unanswered.insert(proposal.id());
        self.contracts.insert(proposal.id(), Consumption::new(Consumed::Proposed(proposal.clone()), owner));
        if proposal.provider == cx.me {
            cx.note(Fact::ProposedAtHome(proposal));
        } else {
            cx.send(proposal.provider, Message::Propose { proposal, certificate });
        }
    }

    /// The proposal with this id, if it has had no answer.
    pub(crate) fn proposed(&self, id: ContractId) -> Option<&Signed<Proposal>> {
        if let Consumed::Proposed(proposal) = self.state(id)? { Some(proposal) } else { None }
    }

    pub(crate) fn unanswered(&self) -> impl Iterator<Item = &Signed<Proposal>> {
        self.unanswered.iter().filter_map(|id| self.proposed(*id))
    }

    pub(crate) fn on_refuse(
        &mut self,
        cx: &mut Context,
        from: SiteId,
        id: ContractId,
        refusal: Refusal,
    ) -> Result<(), Dropped> {
        check_brief(Some(&refusal))?;
        if let Some(proposal) = self.proposed(id) {
            authorise(proposal.provider == from, "a refusal of another site's proposal")?;
            self.refuse(cx, id, refusal);
        }
        Ok(())
    }

    /// Ends a proposal that its provider has refused.
    pub(crate) fn refuse(&mut self, cx: &mut Context, id: ContractId, refusal: Refusal) {
        if let Some(proposal) = self.proposed(id) {
            cx.note(Fact::ProposalRefused(
                proposal.clone(),
                self.contracts[&id].owner.coallocation(),
                refusal,
            ));
            self.release(id);
        }
    }

    /// Says who wants a contract from now on.
    pub(crate) fn claim(&mut self, id: ContractId, owner: Owner) {
        if let Some(one) = self.contracts.get_mut(&id) {
            one.owner = owner;
        }
    }

    /// Notes that nobody wants the contract any more, without telling its provider. A mere proposal is forgotten.
    pub(crate) fn release(&mut self, id: ContractId) {
        if self.unanswered.remove(&id) {
            self.contracts.remove(&id);
        }
        self.claim(id, Owner::Nobody);
    }

    /// Signs the permit for a contract with a partner or with this site itself. No permit is signed anywhere else.
    pub(crate) fn permit(
        &mut self,
        base: &mut Base,
        id: ContractId,
        task: Arc<Task>,
        rank: u32,
        fellows: Vec<Fellow>,
    ) {
        let contract = &base.contracts.entry(id).contract;
        let (site, job, attempt) =
            (contract.proposal.host(), contract.proposal.job, contract.proposal.attempt);
        let permit =
            Permit { contract: contract.last().id(), site, job, attempt, issued: base.cx.now, rank, fellows };
        base.accounts.note_permit(site, base.cx.now);
        let permit = base.cx.sign(permit);
        self.keep_permit(base, id, permit);
        self.claim(id, Owner::Attempt(task));
        self.watch(base, id);
    }

    /// Stores a permit. It is this site's own, or one that it passes on.
    pub(crate) fn keep_permit(&mut self, base: &mut Base, id: ContractId, permit: Signed<Permit>) {
        base.contracts.edit(id).contract.permit = Some(permit);
        let one = self.edit(id);
        if let Consumed::Granted(heard) = one.state {
            one.state = Consumed::Permitted(heard);
        }
    }

    /// What the provider has last said of a contract that has no receipt.
    pub(crate) fn progress(&self, id: ContractId) -> Option<Progress> {
        match self.state(id)? {
            Consumed::Granted(heard) | Consumed::Permitted(heard) => match heard {
                Heard::Nothing => None,
                Heard::Staging => Some(Progress::Staging),
                Heard::Ready => Some(Progress::Ready),
                Heard::Queued(start) => Some(Progress::Queued(*start)),
            },
            Consumed::Running { since, preempted_at: None } => Some(Progress::Running(*since)),
            Consumed::Running { since, preempted_at: Some(at) } => Some(Progress::Noticed(*since, *at)),
            Consumed::Proposed(_) | Consumed::Collecting { .. } => None,
        }
    }

    /// Whether the contract is proposed or granted, and neither running nor over.
    pub(crate) fn is_yet_to_start(&self, id: ContractId) -> bool {
        matches!(self.state(id), Some(Consumed::Proposed(_) | Consumed::Granted(_) | Consumed::Permitted(_)))
    }

    /// Whether the provider has shown that it has the permit.
    pub(crate) fn is_acknowledged(&self, id: ContractId) -> bool {
        matches!(self.progress(id), Some(Progress::Queued(_) | Progress::Running(_) | Progress::Noticed(..)))
    }

    pub(crate) fn planned_start(&self, id: ContractId) -> Option<Time> {
        if let Progress::Queued(start) = self.progress(id)? { Some(start) } else { None }
    }

    pub(crate) fn is_denied(&self, id: ContractId) -> bool {
        self.contracts.get(&id).is_some_and(|one| one.is_denied)
    }

    pub(crate) fn is_attempt(&self, id: ContractId) -> bool {
        self.contracts.get(&id).is_some_and(|one| matches!(one.owner, Owner::Attempt(_)))
    }
}
