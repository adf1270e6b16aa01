//! Files on their way between sites. The sending site decides, as the real one does, whether it gives them.

use intertie_core::{Event, Source, TreeSource, command};
use intertie_protocol::{Hash, Outcome, Part, Proposal, Signed, SiteId, Span, Time};

use super::{Happening, Observer, World};

const RETRY: Span = Span::seconds(30);

#[derive(Clone, Copy)]
pub(super) struct Transfer {
    from: usize,
    part: Part,
}

impl<O: Observer> World<O> {
    /// Inputs resume where an earlier contract has left them, as they do between real sites.
    pub(super) fn fetch_inputs(&mut self, site: usize, proposal: &Signed<Proposal>) {
        let (contract, from) = (proposal.id(), self.places[&proposal.consumer()]);
        let (mut at, mut bytes) = (self.end_of_transfer(site, from, 0), 0);
        for blob in proposal.luggage() {
            let whole = self.end_of_transfer(site, from, bytes + blob.size);
            let arrives = *self.fetched.entry((site, from, blob.hash)).or_insert(whole);
            (at, bytes) = (at.max(arrives), bytes + if arrives == whole { blob.size } else { 0 });
        }
        self.begin_transfer(site, contract, Transfer { from, part: Part::Inputs }, at);
    }

    pub(super) fn fetch_results(&mut self, site: usize, contract: Hash, from: SiteId, outcome: &Outcome) {
        let (from, bytes) = (self.places[&from], outcome.files().map(|(_, blob)| blob.size).sum());
        self.begin_transfer(
            site,
            contract,
            Transfer { from, part: Part::Stdout },
            self.end_of_transfer(site, from, bytes),
        );
    }

    fn end_of_transfer(&self, site: usize, from: usize, bytes: u64) -> Time {
        let wire = self.network.wire(site, from);
        let takes = wire.latency * 2 + Span(bytes.saturating_mul(1000) / wire.bandwidth);
        if from == site { self.now } else { self.now + takes }
    }

    fn begin_transfer(&mut self, site: usize, contract: Hash, transfer: Transfer, ends: Time) {
        self.daemon(site).transfers.insert(contract, transfer);
        self.schedule(site, ends, Happening::Transfer(contract));
    }

    pub(super) fn probe(&mut self, site: usize, other: usize, bytes: u64) {
        let wire = self.network.wire(site, other);
        let takes = wire.latency * 2 + Span(bytes * 1000 / wire.bandwidth);
        self.schedule(site, self.now + takes, Happening::Probe(other, bytes));
    }

    /// A probe finds the wire's rate exactly, and takes none of it from transfers.
    pub(super) fn finish_probe(&mut self, site: usize, other: usize, bytes: u64) {
        let (asker, asked) = (self.plan(site).id(), self.plan(other).id());
        let is_served = self.network.carries(site, other)
            && self
                .call(other, |other, now| other.execute(now, command::ServeProbe(asker, bytes)))
                .flatten()
                .is_some();
        self.event(site, Event::Probed(asked, is_served.then_some(self.network.wire(site, other).bandwidth)));
    }

    /// Says whether the file is given, through any sites in between. Returns `None` while a link on its way is down.
    fn gives(&self, site: usize, Transfer { from, part }: Transfer, contract: Hash) -> Option<bool> {
        let sender = self.site(from).filter(|_| from == site || self.network.carries(site, from))?;
        match sender.file_for(self.plan(site).id(), contract, part) {
            Some(Source::Onward(next, further)) => {
                self.gives(from, Transfer { from: self.places[&next], part }, further)
            }
            Some(Source::Backend) => Some(self.nodes[from].machine.has_files(contract)),
            source => Some(source.is_some()),
        }
    }

    /// The same for a tree.
    fn gives_tree(&self, site: usize, from: usize, contract: Hash, tree: Hash) -> Option<bool> {
        let sender = self.site(from).filter(|_| self.network.carries(site, from))?;
        match sender.tree_for(self.plan(site).id(), contract, tree) {
            Some((_, TreeSource::Onward(next, further))) => {
                self.gives_tree(from, self.places[&next], further, tree)
            }
            source => Some(source.is_some()),
        }
    }

    /// The same for all that a transfer fetches. Staging fetches the inputs if there are any, and each tree.
    fn gives_all(&self, site: usize, transfer: Transfer, contract: Hash) -> Option<bool> {
        let staged =
            self.site(site).filter(|_| transfer.part == Part::Inputs).and_then(|own| own.entry(contract));
        let Some(proposal) = staged.map(|entry| entry.contract.proposal) else {
            return self.gives(site, transfer, contract);
        };
        let inputs = proposal.work.and_then(|work| work.inputs).map(|_| self.gives(site, transfer, contract));
        let trees =
            proposal.all_trees().map(|tree| self.gives_tree(site, transfer.from, contract, tree.hash));
        inputs.into_iter().chain(trees).try_fold(true, |all, one| Some(all && one?))
    }

    pub(super) fn continue_transfer(&mut self, site: usize, contract: Hash) {
        let Some(&transfer @ Transfer { part, .. }) = self.daemon(site).transfers.get(&contract) else {
            return;
        };
        let size = |entry: intertie_core::Entry| {
            Some(entry.contract.receipt?.outcome.files().map(|(_, blob)| blob.size).sum::<u64>())
        };
        let is_fetched = part != Part::Inputs && transfer.from != site;
        let results = self.site(site).filter(|_| is_fetched).and_then(|own| size(own.entry(contract)?));
        if results.is_some_and(|bytes| bytes > self.nodes[site].room) {
            self.schedule(site, self.now + Span::seconds(2), Happening::Transfer(contract));
            return self.event(site, Event::Stalled(contract, "the disk has no room".into()));
        }
        let Some(is_given) = self.gives_all(site, transfer, contract) else {
            self.schedule(site, self.now + RETRY, Happening::Transfer(contract));
            return;
        };
        self.daemon(site).transfers.remove(&contract);
        let result = if is_given { Ok(()) } else { Err("its files went missing".into()) };
        let event = if part == Part::Inputs {
            Event::Staged(contract, result)
        } else {
            Event::Collected(contract, result.map(|()| self.files_found(site, contract)))
        };
        self.event(site, event);
    }
}
