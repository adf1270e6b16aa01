//! From receipt to countersignature, at both sites.

use intertie_protocol::{
    Contract, Hash, Message, Progress, Receipt, Received, Refusal, Signed, Time, Want, Wish,
};

use super::timers::Timer;
use super::{Output, Site};

impl Site {
    /// At the consumer, with a receipt that has been checked.
    pub(super) fn on_receipt(&mut self, id: Hash, receipt: Signed<Receipt>) {
        let contract = &mut self.ledger.edit(id).contract;
        contract.receipt = Some(receipt.clone());
        let (job, provider) = (contract.proposal.job, contract.provider());
        let live = self.ledger.annotate(id);
        live.progress = Some(Progress::Ended(receipt.clone()));
        live.answered();
        self.queue.worth_offering = true;
        self.refund(id);
        if self.is_pursued(job, id) {
            self.stop_pursuing(job);
            self.rebuff(job, provider, Refusal::later("site.lapsed", &receipt.outcome.note, None));
        }
        self.collect(id);
    }

    /// A job ends only once its files are home, so that whoever sees it done can read them.
    pub(super) fn collect(&mut self, id: Hash) {
        let contract = &self.ledger.entry(id).contract;
        let Some(receipt) = &contract.receipt else { return };
        if receipt.outcome.files().next().is_none() {
            return self.countersign(id, Ok(()));
        }
        self.emit(Output::Collect {
            contract: id,
            from: contract.provider(),
            outcome: receipt.outcome.clone(),
        });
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
        let (consumer, launched) = (entry.contract.consumer(), entry.slot.is_some());
        *self.ledger.unsettled.entry(consumer).or_default() -= 1;
        if launched {
            self.emit(Output::Purge(id));
        }
        self.timers.set(Timer::Provided(id), Time::NEVER);
    }
}
