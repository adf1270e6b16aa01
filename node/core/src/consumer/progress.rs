//! What the consumer hears from the provider, and what it does if it hears nothing.

use intertie_protocol::{Contract, Message, Progress, Received, SiteId, Span, Status, Time, Wish};

use super::settlement::send_countersignature;
use super::{Consumed, Consumer, Consumption, Heard, Owner};
use crate::base::{Base, retained_until};
use crate::context::Context;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::interface::{Dropped, authorise};
use crate::records::Entry;
use crate::timers::{Retry, Timer};

/// How often the consumer asks after a job that waits at a partner.
const ASK_EVERY: Span = Span::minutes(5);
/// The number of unanswered tries to deliver a permit after which a connected host comes under suspicion.
const SILENCE: u32 = 3;

impl Consumer {
    /// Checks a provider's status, and stores the contract if it is new. Returns the progress to pass to
    /// [`Self::on_progress`]. That call must wait until whoever wants a new contract has claimed it.
    pub(crate) fn on_status(
        &mut self,
        base: &mut Base,
        from: SiteId,
        status: Status,
    ) -> Result<Option<(ContractId, Progress)>, Dropped> {
        let Status { proposal, grant, progress, onward, wholes, original, certificates } = status;
        let (id, me) = (proposal.id(), base.cx.me);
        authorise(proposal.provider == from && proposal.signer() == me, "a status of another's contract")?;
        let known = base.look_up(id);
        let is_new = known.is_none();
        let contract = known.map_or_else(
            || Contract { onward, wholes, ..Contract::new(proposal, grant) },
            |entry| entry.contract,
        );
        if is_new && self.proposed(id) != Some(&contract.proposal) {
            base.peers.keys().verify(&contract.proposal, me)?;
        }
        let keys =
            base.peers.keys_with(&[&[me, from], &contract.proposal.onward[..]].concat(), &certificates)?;
        if is_new {
            contract.verify_grant(&keys)?;
        }
        let receipt = if let (Progress::Ended(receipt), None) = (&progress, &contract.receipt) {
            Some(receipt)
        } else {
            None
        };
        if let Some(receipt) = receipt {
            contract.verify_receipt(receipt, original.as_ref(), &keys)?;
        }
        base.peers.learn(&mut base.cx, &certificates);
        if contract.received.is_some() {
            send_countersignature(base, &contract);
            return Ok(None);
        }
        if is_new && base.accounts.is_archived(&contract) {
            // The provider has missed the countersignature of an archived contract. It is signed again, and nothing is
            // stored.
            let received = receipt.map(|one| base.cx.sign(Received { receipt: one.id() }));
            send_countersignature(base, &Contract { received, ..contract });
            return Ok(None);
        }
        if is_new {
            self.enter(&contract);
            base.contracts.insert(Entry::new(contract));
            base.cx.note(Fact::ContractGranted(id));
        }
        if receipt.is_some() {
            base.contracts.edit(id).contract.original = original;
        }
        Ok(Some((id, progress)))
    }

    pub(crate) fn on_progress(&mut self, base: &mut Base, id: ContractId, progress: Progress) {
        let Some(one) = self.contracts.get_mut(&id) else { return };
        let is_first = match one.state {
            Consumed::Proposed(_) | Consumed::Collecting { .. } => return,
            Consumed::Granted(heard) | Consumed::Permitted(heard) => heard == Heard::Nothing,
            Consumed::Running { .. } => false,
        };
        if let Progress::Ended(receipt) = progress {
            return self.on_receipt(base, id, receipt);
        }
        if let Some(coallocation) = one.owner.coallocation() {
            base.cx.note(Fact::DraftChanged(coallocation));
        }
        one.hear(&progress);
        let Entry { contract, wish, upstream, .. } = base.contracts.entry(id);
        let (wish, is_permitted) = (*wish, contract.permit.is_some());
        if let Some(upstream) = *upstream {
            return base.cx.note(Fact::ProgressToForward(upstream, self.progress(id).unwrap_or(progress)));
        }
        match (&progress, &one.owner) {
            (Progress::Ready, Owner::Coallocation(_)) => one.retry = Retry::NEVER,
            (Progress::Ready, Owner::WaitingJob) => base.cx.note(Fact::ContractReady(id)),
            (Progress::Ready, _) => self.send_want(base, id),
            (Progress::Staging, Owner::Coallocation(_) | Owner::WaitingJob) if is_first => {
                one.retry.again(base.cx.now)
            }
            (Progress::Queued(_), _) if is_permitted && wish == Wish::Run => {
                one.retry = Retry::at(base.cx.now.max(contract.proposal.not_before) + ASK_EVERY);
                base.cx.note(Fact::PermitAcknowledged(contract.proposal.job));
            }
            (Progress::Running(since) | Progress::Noticed(since, _), _) if is_permitted => {
                let is_obeyed = wish != Wish::Reclaim || matches!(progress, Progress::Noticed(..));
                if wish != Wish::Cancel && is_obeyed {
                    one.retry = Retry::NEVER;
                }
                base.cx.note(Fact::JobStarted(id, *since));
            }
            _ if is_first => self.send_want(base, id),
            _ => {}
        }
        self.watch(base, id);
    }

    /// Notes that the provider says it has no record of the contract. A site in between passes that on to the site before
    /// it.
    pub(crate) fn on_unknown(
        &mut self,
        base: &mut Base,
        from: SiteId,
        id: ContractId,
    ) -> Result<(), Dropped> {
        let Some(Entry { contract, upstream, .. }) = base.contracts.get(id) else { return Ok(()) };
        authorise(contract.provider() == from, "a word on another site's contract")?;
        self.edit(id).is_denied = true;
        if let (Some(upstream), [.., earlier, _]) = (upstream, &contract.proposal.path[..]) {
            base.cx.send(*earlier, Message::Unknown { contract: *upstream });
        }
        Ok(())
    }

    /// When the contract is given up if the provider says nothing more.
    fn deadline(&self, base: &Base, id: ContractId) -> Time {
        let contract = &base.contracts.entry(id).contract;
        match retained_until(contract) {
            _ if contract.received.is_some() => Time::NEVER,
            Some(until) => until.max(base.surely_over(&contract.proposal)),
            None if self.is_attempt(id) => base.surely_over(&contract.proposal),
            None => Time::NEVER,
        }
    }

    /// Sets the contract's timer for whatever is next due.
    pub(crate) fn watch(&self, base: &mut Base, id: ContractId) {
        let next = self.deadline(base, id).min(self.contracts[&id].retry.at);
        base.cx.timers.set(Timer::Consumed(id), next);
    }

    /// Whether the contract's job is surely over, and nothing at this site waits for it any more.
    pub(crate) fn is_given_up(&self, base: &Base, id: ContractId) -> bool {
        matches!(self.contracts[&id].owner, Owner::Nobody)
            && base.surely_over(base.contracts.proposal(id)) <= base.cx.now
    }

    pub(crate) fn stop_watching(&self, base: &mut Base, id: ContractId) {
        base.cx.timers.set(Timer::Consumed(id), Time::NEVER);
    }

    /// Says everything about the contract again, as on a new link.
    pub(crate) fn resume(&mut self, cx: &mut Context, id: ContractId) {
        self.edit(id).retry = Retry::at(cx.now);
        cx.wake(Timer::Consumed(id));
    }

    pub(crate) fn review(&mut self, base: &mut Base, id: ContractId) {
        let Some(Entry { contract, wish, .. }) = base.contracts.get(id) else { return };
        let Retry { tries, at } = self.contracts[&id].retry;
        let repeats = at <= base.cx.now;
        if repeats
            && tries >= SILENCE
            && *wish == Wish::Run
            && self.is_yet_to_start(id)
            && self.is_attempt(id)
        {
            base.accounts.suspect(&mut base.cx, contract);
        }
        if self.deadline(base, id) <= base.cx.now {
            if contract.receipt.is_some() {
                return self.countersign(
                    base,
                    id,
                    Err("its files could not be fetched while they were kept".into()),
                );
            }
            base.accounts.suspect(&mut base.cx, contract);
            self.release(id);
            base.cx.note(Fact::ReceiptOverdue(id));
        }
        if repeats {
            self.send_want(base, id);
        }
        self.watch(base, id);
    }
}

impl Consumption {
    /// Takes in what the provider has said. Messages may overtake each other, so a job that runs does not go back to
    /// waiting.
    fn hear(&mut self, progress: &Progress) {
        self.is_denied = false;
        match (&mut self.state, progress) {
            (_, Progress::Noticed(since, at)) => {
                self.state = Consumed::Running { since: *since, preempted_at: Some(*at) }
            }
            (Consumed::Granted(heard) | Consumed::Permitted(heard), progress) => match progress {
                Progress::Staging => *heard = Heard::Staging,
                Progress::Ready => *heard = Heard::Ready,
                Progress::Queued(start) => *heard = Heard::Queued(*start),
                Progress::Running(since) => {
                    self.state = Consumed::Running { since: *since, preempted_at: None }
                }
                Progress::Noticed(..) | Progress::Ended(_) => {}
            },
            _ => {}
        }
    }
}
