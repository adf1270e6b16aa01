//! From receipt to countersignature, at both sites.

use intertie_protocol::{
    Contract, Hash, Message, Progress, Receipt, Received, Refusal, Signed, Time, Want, Wish,
};

use super::timers::Timer;
use super::{Entry, Output, Site};

impl Site {
    /// At the consumer, with a receipt that has been checked.
    pub(super) fn on_receipt(&mut self, id: Hash, receipt: Signed<Receipt>) {
        let contract = &mut self.ledger.edit(id).contract;
        contract.receipt = Some(receipt.clone());
        let proposal = contract.proposal.clone();
        let live = self.ledger.annotate(id);
        live.progress = Some(Progress::Ended(receipt.clone()));
        live.answered();
        self.queue.worth_offering = true;
        let entry = self.ledger.entry(id).clone();
        if let Some(upstream) = entry.upstream {
            self.pass_receipt(id, upstream);
        } else if !proposal.is_forwarded() {
            self.refund(id);
            self.judge_host(&entry);
        }
        if self.is_pursued(proposal.job, id) {
            self.stop_pursuing(proposal.job);
            let refusal = Refusal::later("site.lapsed", &receipt.outcome.note, None);
            self.rebuff(proposal.job, (proposal.provider, proposal.host()), refusal);
        }
        self.collect(id);
    }

    /// A job ends only once its files are home, so that whoever sees it done can read them.
    pub(super) fn collect(&mut self, id: Hash) {
        let Entry { contract, upstream, .. } = self.ledger.entry(id);
        let Some(receipt) = &contract.receipt else { return };
        if receipt.outcome.files().next().is_none() {
            return self.countersign(id, Ok(()));
        }
        // A site in between has the host keep the files until home has countersigned.
        if upstream.is_none() {
            let outcome = receipt.outcome.clone();
            self.emit(Output::Collect { contract: id, from: contract.provider(), outcome });
        }
        self.watch_consumed(id);
    }

    pub(super) fn countersign(&mut self, id: Hash, files: Result<(), String>) {
        let contract = self.ledger.get(id).map(|live| &live.entry.contract);
        let Some(contract @ Contract { receipt: Some(receipt), received: None, .. }) = contract else {
            return;
        };
        let (mut contract, receipt) = (contract.clone(), receipt.clone());
        let received = self.identity.key.sign(Received { receipt: receipt.id() });
        contract.received = Some(received.clone());
        self.timers.set(Timer::Consumed(id), Time::NEVER);
        if files.is_err() {
            self.emit(Output::Abandon(id));
        }
        if contract.provider() == self.me {
            self.settle(id, received);
        } else {
            self.ledger.edit(id).contract.received = Some(received);
            self.enter_settled(&contract);
            self.send_countersignature(&contract);
        }
        self.conclude(contract.proposal.job, id, &receipt.outcome, files);
    }

    /// With the permit, which a provider lacks if the contract lapsed before it came.
    pub(super) fn send_countersignature(&mut self, contract: &Contract) {
        let (permit, received) = (contract.permit.clone(), contract.received.clone());
        let want = Want { contract: contract.id(), permit, task: None, wish: Wish::Cancel, received };
        self.send(contract.provider(), Message::Want(want));
    }

    /// At the provider, with a countersignature that has been checked.
    pub(super) fn settle(&mut self, id: Hash, received: Signed<Received>) {
        let entry = self.ledger.edit(id);
        entry.contract.received = Some(received);
        let (contract, launched) = (entry.contract.clone(), entry.slot.is_some());
        *self.ledger.unsettled.entry(contract.consumer()).or_default() -= 1;
        self.enter_settled(&contract);
        contract.onward.first().into_iter().for_each(|leg| self.countersign(leg.proposal.id(), Ok(())));
        if launched {
            self.emit(Output::Purge(id));
        }
        self.timers.set(Timer::Provided(id), Time::NEVER);
    }
}
