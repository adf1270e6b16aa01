//! From receipt to countersignature, at both sites.

use intertie_protocol::{Contract, Hash, Progress, Receipt, Received, Refusal, Signed, Time, Want, Wish};

use super::timers::Timer;
use super::{Arrival, Binding, Entry, Output, Site};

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
        if let Some(&whole) = self.bookings.wanted.get(&id) {
            let refusal = Refusal::later("site.lapsed", &receipt.outcome.note, None);
            self.refuse_part(whole, id, refusal);
        }
        self.collect(id);
    }

    /// A job ends only once its files are home, so that whoever sees it done can read them.
    pub(super) fn collect(&mut self, id: Hash) {
        let entry @ Entry { contract, upstream, .. } = self.ledger.entry(id);
        let Some(receipt) = contract.receipt.as_ref().filter(|_| !self.is_frozen(entry)) else { return };
        let is_settled = |upstream| self.ledger.get(upstream).is_none_or(|live| !live.entry.is_live());
        // A job that has printed nothing still leaves an empty slurm-ID.out, and one at home may have last words.
        // At start-up the job is still in the store, since contracts are restored first.
        let touches_folder = || {
            let personal = self.job(contract.proposal.job).and_then(|job| job.request.personal);
            personal.is_some_and(|one| one.is_delivered || one.binding != Binding::Portable)
        };
        let has_files =
            receipt.outcome.files().next().is_some() || receipt.outcome.started.is_some() && touches_folder();
        if !has_files || entry.is_doubted && upstream.is_some_and(is_settled) {
            return self.countersign(id, Ok(Arrival::default()));
        }
        // A site in between has the host keep the files until home has countersigned.
        if upstream.is_none() {
            let outcome = receipt.outcome.clone();
            self.emit(Output::Collect { contract: id, from: contract.provider(), outcome });
        }
        self.watch_consumed(id);
    }

    pub(super) fn countersign(&mut self, id: Hash, files: Result<Arrival, String>) {
        let contract = self.ledger.get(id).map(|live| &live.entry.contract);
        if let Some(Contract { receipt: Some(receipt), received: None, .. }) = contract {
            self.file_countersignature(id, self.identity.key.sign(Received { receipt: receipt.id() }), files);
            let contract = self.ledger.entry(id).contract.clone();
            (contract.provider() != self.me).then(|| self.send_countersignature(&contract));
        }
    }

    pub(super) fn file_countersignature(
        &mut self,
        id: Hash,
        received: Signed<Received>,
        files: Result<Arrival, String>,
    ) {
        let contract = self.ledger.entry(id).contract.clone();
        self.timers.set(Timer::Consumed(id), Time::NEVER);
        if files.is_err() {
            self.emit(Output::Abandon(id));
        }
        if contract.provider() == self.me {
            self.settle(id, received);
        } else {
            self.ledger.edit(id).contract.received = Some(received);
            self.enter_settled(&contract);
        }
        let receipt = contract.receipt.as_ref().expect("only a receipt is countersigned");
        self.conclude(contract.proposal.job, id, &receipt.outcome, files);
    }

    /// With the permit, which a provider lacks if the contract lapsed before it came.
    pub(super) fn send_countersignature(&mut self, contract: &Contract) {
        let (permit, received) = (contract.permit.clone(), contract.received.clone());
        let want = Want { contract: contract.id(), permit, task: None, wish: Wish::Cancel, received };
        self.send_wish(contract.provider(), want);
    }

    /// At the provider, with a countersignature that has been checked.
    pub(super) fn settle(&mut self, id: Hash, received: Signed<Received>) {
        let entry = self.ledger.edit(id);
        entry.contract.received = Some(received);
        let (contract, launched) = (entry.contract.clone(), entry.slot.is_some());
        *self.ledger.unsettled.entry(contract.consumer()).or_default() -= 1;
        self.enter_settled(&contract);
        let downstream = contract.onward.first().map(|leg| leg.proposal.id());
        let is_free = |id: &Hash| self.ledger.get(*id).is_some_and(|live| !self.is_frozen(&live.entry));
        downstream.filter(is_free).into_iter().for_each(|id| self.countersign(id, Ok(Arrival::default())));
        if launched {
            self.emit(Output::Purge(id));
        }
        self.timers.set(Timer::Provided(id), Time::NEVER);
    }
}
