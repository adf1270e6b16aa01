//! What the consumer tells the provider before the receipt: that the job is to run, or to be withdrawn or cancelled.

use intertie_protocol::{Progress, SiteId, Want, Wish};

use super::{Consumer, Owner};
use crate::base::Base;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::records::Entry;
use crate::timers::Retry;

impl Consumer {
    /// Withdraws or cancels a contract that has a permit. A contract that has already ended is left to bring its files home.
    pub(crate) fn wish(&mut self, base: &mut Base, id: ContractId, wish: Wish) {
        let contract = &base.contracts.entry(id).contract;
        if contract.receipt.is_some() {
            return;
        }
        if contract.provider() == base.cx.me {
            return base.cx.note(Fact::WishedAtHome(id, wish));
        }
        base.contracts.edit(id).wish = wish;
        self.edit(id).retry = Retry::NEVER;
        self.send_want(base, id);
    }

    /// Frees what `provider` holds, or is about to hold, for a proposal that nobody wants any more.
    pub(crate) fn disown(&mut self, base: &mut Base, provider: SiteId, id: ContractId) {
        self.release(id);
        if base.contracts.get(id).is_none() {
            let want = Want { contract: id, permit: None, task: None, wish: Wish::Cancel, received: None };
            base.peers.send_want(&mut base.cx, provider, want);
        } else if provider == base.cx.me {
            self.wish(base, id, Wish::Cancel);
        } else {
            self.send_want(base, id);
        }
    }

    /// Gives the provider a permit that has just been signed.
    pub(crate) fn deliver_permit(&mut self, base: &mut Base, id: ContractId) {
        match &self.contracts[&id].owner {
            Owner::Attempt(task) if base.contracts.proposal(id).provider == base.cx.me => {
                base.cx.note(Fact::PermitSigned(id, task.clone()))
            }
            _ => self.send_want(base, id),
        }
    }

    /// Tells a partner what this site wants of the contract now, and repeats that until it is answered.
    pub(crate) fn send_want(&mut self, base: &mut Base, id: ContractId) {
        let Entry { contract, wish, upstream, .. } = base.contracts.entry(id);
        let (is_ready, is_acknowledged) =
            (self.progress(id) == Some(Progress::Ready), self.is_acknowledged(id));
        let one = self.edit(id);
        if contract.receipt.is_some() || base.is_frozen(id) || !base.cx.is_connected(contract.provider()) {
            one.retry = Retry::NEVER;
            return self.watch(base, id);
        }
        // A site in between only asks for the status, and asks once. Only the job's home makes wishes and repeats them,
        // except for the holder that ends a sublet.
        if upstream.is_some() && *wish == Wish::Run {
            one.retry = Retry::NEVER;
        } else {
            one.retry.again(base.cx.now);
        }
        let task = if let Owner::Attempt(task) = &one.owner { Some(task) } else { None };
        // A job that is known only from a partner's ledger has no command, so a host that waits for one is let go.
        let is_blank = contract.proposal.work.is_some() && task.is_some_and(|task| task.command.is_empty());
        let is_unwanted = matches!(one.owner, Owner::Nobody) && upstream.is_none() || is_blank && is_ready;
        let want = Want {
            contract: id,
            permit: contract.permit.clone(),
            task: task.filter(|_| !is_acknowledged && !is_blank).cloned(),
            wish: if is_unwanted { Wish::Cancel } else { *wish },
            received: None,
        };
        base.peers.send_want(&mut base.cx, contract.provider(), want);
        self.watch(base, id);
    }
}
