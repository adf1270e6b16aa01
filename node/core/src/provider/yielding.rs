//! Evicting the guests of opportunistic pools.

use intertie_policy::{USUAL_NOTICE, notice_in};
use intertie_protocol::Outcome;

use super::Provider;
use super::eviction::is_guest;
use super::fits::holder_of;
use crate::base::Base;
use crate::capacity::Holder;
use crate::ids::ContractId;
use crate::records::Entry;

impl Provider {
    /// The bookings of the guests that may be evicted, newest first.
    pub(crate) fn yielding(&self, base: &Base) -> Vec<Holder> {
        let may_go = |entry: &&Entry| {
            entry.contract.proposal.yields
                && is_guest(base.cx.me, entry)
                && entry.dismissal.is_none()
                && !entry.is_doubted
                && !base.restore.is_frozen(entry)
        };
        let mut guests: Vec<_> =
            base.contracts.unended().filter(may_go).map(|entry| &entry.contract).collect();
        guests.sort_by_key(|contract| std::cmp::Reverse(contract.grant.issued));
        guests.into_iter().map(|contract| holder_of(base, contract)).collect()
    }

    /// Evicts a guest. One that has been launched gets its signal now, and has the pool's notice to end.
    pub(crate) fn make_yield(&mut self, base: &mut Base, id: ContractId) {
        let (Entry { contract, slot, .. }, now) = (base.contracts.entry(id), base.cx.now);
        let Some(slot) = slot else { return self.close_unstarted(base, id, Outcome::EVICTED) };
        self.preemptible.remove(&(slot.start, id));
        let pool = base.cx.config.pool(&contract.proposal.pool);
        let (holder, notice) = (holder_of(base, contract), pool.and_then(|(_, pool)| notice_in(pool)));
        let entry = base.contracts.edit(id);
        (entry.reclaim_at, entry.dismissal) = (Some(now), Some(Outcome::EVICTED.into()));
        base.plan().cut_short(holder, now + notice.unwrap_or(USUAL_NOTICE));
        self.report(base, id);
        self.watch(base, id);
    }
}
