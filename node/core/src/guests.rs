//! Other sites' jobs and reservations on this site's nodes, as its admin sees and ends them.

use intertie_protocol::{Hash, Proposal, Time, Wish};

use super::{Entry, Output, Site};

impl Site {
    fn is_guest(&self, Entry { contract, .. }: &Entry) -> bool {
        contract.receipt.is_none() && contract.proposal.host() == self.me && contract.consumer() != self.me
    }

    /// Those that run or are booked here.
    pub fn guests(&self) -> impl Iterator<Item = &Entry> {
        self.live_entries().filter(|entry| self.is_guest(entry))
    }

    /// The guests that have ended and whose homes have not fetched their results, with the bytes of those.
    pub fn uncollected(&self) -> impl Iterator<Item = (&Entry, u64)> {
        let is_hosted = |entry: &&Entry| {
            entry.contract.proposal.host() == self.me
                && entry.contract.consumer() != self.me
                && !entry.is_purged()
        };
        self.live_entries().filter(is_hosted).filter_map(|entry| {
            let bytes = entry
                .contract
                .receipt
                .as_ref()?
                .outcome
                .files()
                .map(|(_, blob)| blob.size)
                .reduce(u64::saturating_add)?;
            Some((entry, bytes))
        })
    }

    /// Whether the rules now refuse its VO, group, user or one of the sites that it has come through.
    pub fn is_banned(&self, proposal: &Proposal) -> bool {
        self.check_senders(proposal).is_err()
    }

    /// When a guest has started, or else when it is planned to, and on which nodes of its pool.
    pub fn whereabouts(&self, entry: &Entry) -> (Option<Time>, Option<Time>, Vec<u32>) {
        let (id, proposal) = (entry.contract.id(), &entry.contract.proposal);
        let started = match self.ledger.get(id).and_then(|live| live.progress.as_ref()) {
            Some(intertie_protocol::Progress::Running(since)) => Some(*since),
            _ => None,
        };
        let reserved = self.tenancy(proposal.tenancy()).map(|tenancy| &tenancy.slot);
        let planned = || self.planner.slot(self.holder(&entry.contract));
        let slot = entry.slot.as_ref().or(entry.booked.as_ref()).or(reserved).or_else(planned);
        (started, slot.map(|slot| slot.start), slot.map(|slot| slot.nodes.clone()).unwrap_or_default())
    }

    /// Ends a guest, whose receipt then carries the reason, or deletes the results of one that has ended. Does nothing to any other contract.
    pub fn turn_out(&mut self, now: Time, id: Hash, reason: &str) {
        self.set_time(now);
        if self.ledger.get(id).is_some_and(|live| self.is_guest(&live.entry)) {
            let words = format!("an admin of {} has cancelled it", self.name_of(self.me));
            self.ledger.edit(id).dismissal =
                Some(if reason.is_empty() { words } else { format!("{words}: {reason}") });
            self.obey(id, Wish::Cancel);
        } else if self.uncollected().any(|(entry, _)| entry.contract.id() == id) {
            self.ledger.edit(id).slot = None;
            self.emit(Output::Purge(id));
        }
    }
}
