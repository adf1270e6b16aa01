//! Files on their way between sites. The sending site decides, as the real one does, whether it gives them.

use intertie::site::Event;
use intertie_protocol::{Blob, Hash, Outcome, Part, SiteId, Span};

use super::{Happening, Observer, World};

const RETRY: Span = Span::seconds(30);

#[derive(Clone, Copy)]
pub(super) struct Transfer {
    from: usize,
    part: Part,
}

impl<O: Observer> World<O> {
    pub(super) fn fetch_inputs(&mut self, site: usize, contract: Hash, from: SiteId, inputs: Blob) {
        self.begin_transfer(
            site,
            contract,
            Transfer { from: self.places[&from], part: Part::Inputs },
            inputs.size,
        );
    }

    pub(super) fn fetch_results(&mut self, site: usize, contract: Hash, from: SiteId, outcome: &Outcome) {
        let bytes = outcome.files().map(|(_, blob)| blob.size).sum();
        self.begin_transfer(site, contract, Transfer { from: self.places[&from], part: Part::Stdout }, bytes);
    }

    fn begin_transfer(&mut self, site: usize, contract: Hash, transfer: Transfer, bytes: u64) {
        let wire = self.network.wire(site, transfer.from);
        let takes = wire.latency * 2 + Span(bytes.saturating_mul(1000) / wire.bandwidth);
        self.daemon(site).transfers.insert(contract, transfer);
        let at = if transfer.from == site { self.now } else { self.now + takes };
        self.schedule(site, at, Happening::Transfer(contract));
    }

    pub(super) fn continue_transfer(&mut self, site: usize, contract: Hash) {
        let Some(&Transfer { from, part }) = self.daemon(site).transfers.get(&contract) else { return };
        if from != site && !self.network.carries(site, from) {
            self.schedule(site, self.now + RETRY, Happening::Transfer(contract));
            return;
        }
        self.daemon(site).transfers.remove(&contract);
        let asker = self.plan(site).id();
        let allowed = self.site(from).is_some_and(|sender| sender.file_for(asker, contract, part).is_some());
        let kept = part == Part::Inputs || self.nodes[from].machine.has_files(contract);
        let result = if allowed && kept { Ok(()) } else { Err("its files went missing".into()) };
        let event = if part == Part::Inputs {
            Event::Staged(contract, result)
        } else {
            Event::Collected(contract, result)
        };
        self.event(site, event);
    }
}
