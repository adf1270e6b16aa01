//! Ending guests against their consumer's wish: by preemption, by the admin's word, or when an agreement or a key ends.

use intertie_protocol::{SiteId, Wish};

use super::Provider;
use super::ending::give_up_results;
use super::fits::{fit_of, holder_of};
use crate::agreements::REVOKED;
use crate::base::Base;
use crate::facts::Fact;
use crate::ids::{ContractId, ReservationId};
use crate::records::Entry;
use crate::timers::Timer;

/// Whether the entry is another site's job or reservation that runs or is booked on this site's nodes.
pub(crate) fn is_guest(me: SiteId, Entry { contract, .. }: &Entry) -> bool {
    contract.receipt.is_none() && contract.proposal.host() == me && contract.consumer() != me
}

/// The bytes of a guest's results that its home has not fetched, if the guest has ended and has left any.
pub(crate) fn uncollected_bytes(me: SiteId, entry: &Entry) -> Option<u64> {
    let contract = &entry.contract;
    let is_kept = contract.proposal.host() == me && contract.consumer() != me && !entry.is_purged();
    contract
        .receipt
        .as_ref()
        .filter(|_| is_kept)?
        .outcome
        .files()
        .map(|(_, blob)| blob.size)
        .reduce(u64::saturating_add)
}

impl Provider {
    /// The running guests that may be given notice, newest first.
    pub(crate) fn preemptible(&self) -> impl Iterator<Item = ContractId> {
        self.preemptible.iter().rev().map(|(_, id)| *id)
    }

    /// Gives a guest its notice if it is preemptible, is running, and has had no notice yet.
    pub(crate) fn give_notice(&mut self, base: &mut Base, id: ContractId) {
        if base
            .contracts
            .entry(id)
            .slot
            .as_ref()
            .is_some_and(|slot| self.preemptible.contains(&(slot.start, id)))
        {
            self.serve_notice(base, id);
        }
    }

    /// Gives a job that has been launched its notice, whether or not it is preemptible.
    fn serve_notice(&mut self, base: &mut Base, id: ContractId) {
        let Entry { contract, slot: Some(slot), reclaim_at: None, .. } = base.contracts.entry(id) else {
            return;
        };
        self.preemptible.remove(&(slot.start, id));
        let (holder, at) = (holder_of(base, contract), base.cx.now + base.notice_for(id));
        base.contracts.edit(id).reclaim_at = Some(at);
        base.plan().cut_short(holder, at);
        self.report(base, id);
        self.watch(base, id);
    }

    /// Ends a guest whose agreement this site has ended. A guest that has begun gets the agreement's notice.
    pub(crate) fn evict(&mut self, base: &mut Base, id: ContractId) {
        let Entry { contract, slot, .. } = base.contracts.entry(id);
        let reservation =
            self.reservation(contract.proposal.tenancy()).filter(|one| one.proposal == contract.proposal);
        if let Some(reservation) = reservation.filter(|one| one.opened.is_some()) {
            let at = base.cx.now + base.notice_for(id);
            base.contracts.edit(id).reclaim_at.get_or_insert(at);
            base.cx.wake(Timer::Reservation(reservation.id));
            self.report(base, id);
        } else if slot.is_some() {
            self.serve_notice(base, id);
        } else {
            self.close_unstarted(base, id, "the site has ended the agreement");
        }
    }

    /// Ends a guest, whose receipt then carries the reason. If the guest has already ended, deletes its results instead.
    /// Does nothing to any other contract.
    pub(crate) fn turn_out(&mut self, base: &mut Base, id: ContractId, reason: &str) {
        let (Some(entry), me) = (base.contracts.get(id), base.cx.me) else { return };
        if is_guest(me, entry) {
            let words = format!("an admin of {} has cancelled it", base.peers.name_of(me));
            base.contracts.edit(id).dismissal =
                Some(if reason.is_empty() { words } else { format!("{words}: {reason}") });
            self.obey(base, id, Wish::Cancel);
        } else if uncollected_bytes(me, entry).is_some() {
            give_up_results(base, id);
        }
    }

    /// Cancels what a partner has taken up under a sublease that is revoked.
    pub(crate) fn end_sublet(&mut self, base: &mut Base, id: ContractId) {
        if base.contracts.entry(id).contract.onward.is_empty() {
            let holder = base.peers.name_of(base.cx.me);
            base.contracts.edit(id).dismissal = Some(format!("{holder} has revoked the sublease"));
            self.obey(base, id, Wish::Cancel);
        } else {
            base.cx.note(Fact::SubletUnwanted(id));
        }
    }

    /// Ends the jobs that a partner has proposed with keys that are now revoked, and that have not been launched. The
    /// partner itself cancels the jobs that run.
    pub(crate) fn void(&mut self, base: &mut Base, site: SiteId, revoked: u32) {
        let is_void = |entry: &&Entry| {
            let proposal = &entry.contract.proposal;
            (proposal.signer(), proposal.provider) == (site, base.cx.me)
                && proposal.key_serial() <= revoked
                && proposal.onward.is_empty()
                && proposal.appointment.is_none()
                && entry.slot.is_none()
        };
        for id in
            base.contracts.unended().filter(is_void).map(|entry| entry.contract.id()).collect::<Vec<_>>()
        {
            self.close_unstarted(base, id, REVOKED);
        }
    }

    /// Ends the firm jobs that were planned on the nodes of a reservation that is held back. A firm job cannot move to other
    /// nodes. It would wait for its nodes in vain, and keep the jobs that are planned after it waiting too.
    pub(super) fn turn_out_firm_guests(&mut self, base: &mut Base, held_back: ReservationId) {
        let (taken, planner) = (self.reservations.known(held_back), base.capacity.planner());
        let has_lost_nodes = |Entry { contract, slot, .. }: &&Entry| {
            let proposal = &contract.proposal;
            let is_waiting =
                proposal.host() == base.cx.me && slot.is_none() && proposal.appointment.is_none();
            if !is_waiting
                || proposal.pool != taken.proposal.pool
                || !self.needs_batch_reservation(base, proposal)
            {
                return false;
            }
            let Some((fit, slot)) = fit_of(base, proposal).zip(planner.slot(holder_of(base, contract)))
            else {
                return false;
            };
            let mut shared = slot.nodes.iter().filter(|node| taken.slot.nodes.contains(node));
            shared.any(|node| planner.calendar().is_overbooked(fit.pool, *node, slot))
        };
        for id in base
            .contracts
            .unended()
            .filter(has_lost_nodes)
            .map(|entry| entry.contract.id())
            .collect::<Vec<_>>()
        {
            self.close_unstarted(base, id, "its nodes are held back after a failed teardown");
        }
    }
}
