//! From the receipt to the countersignature, at the consumer.

use intertie_protocol::{Contract, JobId, Receipt, Received, Signed, Span, Time, Want, Wish};

use super::{Consumed, Consumer, Consumption};
use crate::base::Base;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::interface::{Arrival, Output};
use crate::records::Entry;
use crate::timers::{Retry, Timer};

/// How long a report stands that a fetch lacks room. A fetch that still lacks room reports again well within this time.
const STALLED_FOR: Span = Span::seconds(5);

impl Consumer {
    /// Takes a receipt that has been checked.
    pub(super) fn on_receipt(&mut self, base: &mut Base, id: ContractId, receipt: Signed<Receipt>) {
        if let Some(coallocation) = self.contracts[&id].owner.coallocation() {
            base.cx.note(Fact::DraftChanged(coallocation));
        }
        self.keep_receipt(base, id, receipt);
        base.cx.note(Fact::ContractEnded(id));
        base.cx.note(Fact::ResultsReady(id));
    }

    pub(crate) fn keep_receipt(&mut self, base: &mut Base, id: ContractId, receipt: Signed<Receipt>) {
        base.contracts.edit(id).contract.receipt = Some(receipt);
        let one = self.edit(id);
        (one.state, one.retry) = (Consumed::Collecting { stalled: None }, Retry::NEVER);
    }

    /// Has the files of a contract brought home, or countersigns at once if there are none. A job ends only once its files
    /// are home, so that whoever sees it done can read them.
    ///
    /// `touches_folder` says whether a job that has started changes its user's folder even if it has left no files.
    pub(crate) fn collect(
        &mut self,
        base: &mut Base,
        id: ContractId,
        touches_folder: impl FnOnce(&Base, JobId) -> bool,
    ) {
        let Entry { contract, upstream, is_doubted, .. } = base.contracts.entry(id);
        let is_due = contract.received.is_none() && !base.is_frozen(id);
        let Some(outcome) = contract.receipt.as_ref().map(|receipt| &receipt.outcome).filter(|_| is_due)
        else {
            return;
        };
        let is_settled = |upstream| base.contracts.get(upstream).is_none_or(|entry| !entry.is_live());
        let has_files = outcome.files().next().is_some()
            || outcome.started.is_some() && touches_folder(base, contract.proposal.job);
        if !has_files || *is_doubted && upstream.is_some_and(is_settled) {
            return self.countersign(base, id, Ok(Arrival::default()));
        }
        // A site in between has the host keep the files until the job's home has countersigned.
        if upstream.is_none() {
            base.cx.emit(Output::Collect {
                contract: id,
                from: contract.provider(),
                outcome: outcome.clone(),
            });
        }
        self.watch(base, id);
    }

    /// Notes that the results of a contract cannot be fetched for lack of room.
    pub(crate) fn on_stalled(&mut self, id: ContractId, why: String, now: Time) {
        if let Some(Consumption { state: Consumed::Collecting { stalled }, .. }) = self.contracts.get_mut(&id)
        {
            *stalled = Some((now, why));
        }
    }

    pub(crate) fn why_stalled(&self, id: ContractId, now: Time) -> Option<&str> {
        match self.state(id)? {
            Consumed::Collecting { stalled: Some((since, why)) } if now < *since + STALLED_FOR => Some(why),
            _ => None,
        }
    }

    /// Signs that the receipt and the files have come. If `files` is an error, the files are given up for that reason.
    pub(crate) fn countersign(&mut self, base: &mut Base, id: ContractId, files: Result<Arrival, String>) {
        let contract = base.contracts.get(id).map(|entry| &entry.contract);
        let Some(Contract { receipt: Some(receipt), received: None, .. }) = contract else { return };
        let received = base.cx.sign(Received { receipt: receipt.id() });
        self.keep_countersignature(base, id, received, files);
        let contract = base.contracts.entry(id).contract.clone();
        if contract.provider() != base.cx.me {
            send_countersignature(base, &contract);
        }
    }

    pub(crate) fn keep_countersignature(
        &mut self,
        base: &mut Base,
        id: ContractId,
        received: Signed<Received>,
        files: Result<Arrival, String>,
    ) {
        base.cx.timers.set(Timer::Consumed(id), Time::NEVER);
        if files.is_err() {
            base.cx.emit(Output::Abandon(id));
        }
        let contract = &mut base.contracts.edit(id).contract;
        contract.received = Some(received);
        base.accounts.enter_settled(contract);
        base.cx.note(Fact::ContractSettled(id, files));
    }
}

/// Sends the countersignature together with the permit. The provider lacks the permit if the contract lapsed before it came.
pub(super) fn send_countersignature(base: &mut Base, contract: &Contract) {
    let (permit, received) = (contract.permit.clone(), contract.received.clone());
    let want = Want { contract: contract.id(), permit, task: None, wish: Wish::Cancel, received };
    base.peers.send_want(&mut base.cx, contract.provider(), want);
}
