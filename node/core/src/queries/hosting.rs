//! Questions about the site's own machines, and about who has them.

use std::collections::BTreeMap;

use intertie_protocol::{Amount, Pool, Proposal, Refusal, Span, Time};

use crate::capacity::Holder;
use crate::eligibility::is_left_to_queue;
use crate::ids::ReservationId;
use crate::interface::Survey;
use crate::provider::{holder_of, is_guest, uncollected_bytes};
use crate::records::{Drain, Entry, HostedReservation, Stage};
use crate::state::State;

/// Four counts of booked CPUs, in this order: for home jobs, for guests, in reservations, and for all else.
pub type Booked = [u64; 4];

impl State {
    /// Each pool with what running jobs hold of it.
    pub fn pools(&self) -> impl Iterator<Item = (&Pool, Amount)> {
        let calendar = self.base.capacity.planner().calendar();
        self.config().pools.iter().enumerate().map(|(index, pool)| (pool, calendar.held(index)))
    }

    pub fn survey(&self) -> &Survey {
        self.base.capacity.survey()
    }

    pub fn drains(&self) -> &[Drain] {
        self.base.capacity.drains()
    }

    /// How many of the jobs and reservations that have a contract here may run into planned maintenance.
    pub fn running_into_maintenance(&self) -> usize {
        let overlaps = |entry: &&Entry| {
            let proposal = &entry.contract.proposal;
            let planned = self.base.capacity.maintenance(Some(&proposal.pool), proposal.path[0] != self.id());
            let is_here = proposal.host() == self.id()
                && entry.contract.receipt.is_none()
                && proposal.within().is_none();
            is_here
                && planned.iter().any(|closed| {
                    let (started, booked, _) = self.whereabouts(entry);
                    let booked = booked.filter(|_| !is_left_to_queue(proposal));
                    let (first, last) = started
                        .or(booked)
                        .map_or((proposal.not_before, proposal.start_by), |start| (start, start));
                    first < closed.end && closed.start < last + proposal.duration
                })
        };
        self.live_entries().filter(overlaps).count()
    }

    pub fn check_disk(&self) -> Result<(), Refusal> {
        self.base.capacity.check_disk()
    }

    /// The reservations on this site's nodes that are not over.
    pub fn reservations(&self) -> impl Iterator<Item = &HostedReservation> {
        self.provider.reservations()
    }

    pub fn reservation(&self, id: ReservationId) -> Option<&HostedReservation> {
        self.provider.reservation(id)
    }

    pub fn clusters_held_back(&self) -> usize {
        self.reservations().filter(|one| matches!(one.stage, Stage::HeldBack(_))).count()
    }

    /// Other sites' jobs and reservations that run or are booked here.
    pub fn guests(&self) -> impl Iterator<Item = &Entry> {
        self.live_entries().filter(|entry| is_guest(self.id(), entry))
    }

    /// How many guests the backend has. After a restore, a guest may be known to have ended while its receipt cannot be
    /// signed yet, and it is then not counted.
    pub fn running_guests(&self) -> usize {
        self.guests().filter(|entry| self.provider.is_launched(entry.contract.id())).count()
    }

    /// The guests that have ended and whose homes have not fetched their results, each with the bytes of its results.
    pub fn uncollected(&self) -> impl Iterator<Item = (&Entry, u64)> {
        self.live_entries().filter_map(|entry| Some((entry, uncollected_bytes(self.id(), entry)?)))
    }

    /// Whether the rules now refuse the proposal's VO, its group, its user or one of the sites that it has come through.
    pub fn is_banned(&self, proposal: &Proposal) -> bool {
        self.base.vos.check_senders(&self.base.peers, proposal).is_err()
    }

    /// Returns when a guest started if it has, the start of its booking, and its nodes by their index in its pool.
    pub fn whereabouts(
        &self,
        Entry { contract, slot, booked, .. }: &Entry,
    ) -> (Option<Time>, Option<Time>, Vec<u32>) {
        let reserved = self.reservation(contract.proposal.tenancy()).map(|reservation| &reservation.slot);
        let planned = || self.base.capacity.planner().slot(holder_of(&self.base, contract));
        let slot = slot.as_ref().or(booked.as_ref()).or(reserved).or_else(planned);
        let nodes = slot.map(|slot| slot.nodes.clone()).unwrap_or_default();
        (self.provider.running_since(contract.id()), slot.map(|slot| slot.start), nodes)
    }

    /// The calendar as its admin sees it. Each pool has a step at `from`, and one for each change within `span`.
    pub fn timelines(&self, from: Time, span: Span) -> Vec<Vec<(Time, Booked)>> {
        let mut pools = vec![BTreeMap::from([(from, [0i64; 4])]); self.config().pools.len()];
        let is_lent =
            |id| self.base.contracts.get(id).is_some_and(|entry| entry.contract.consumer() != self.id());
        for (holder, fit, slot) in
            self.base.capacity.planner().bookings().filter(|(.., slot)| slot.end > from)
        {
            let kind = match holder {
                Some(Holder::Passing(_)) => continue,
                Some(Holder::Job(..)) => 0,
                Some(Holder::Contract(.., id)) => usize::from(is_lent(id)),
                Some(Holder::Reservation(_)) => 2,
                None => 3,
            };
            let Some(changes) = pools.get_mut(fit.pool) else { continue };
            let cpus = fit.shape.each.cpus as i64 * slot.nodes.len() as i64;
            changes.entry(slot.start.max(from)).or_default()[kind] += cpus;
            changes.entry(slot.end).or_default()[kind] -= cpus;
        }
        let sum_up = |changes: &BTreeMap<Time, [i64; 4]>| {
            let steps = changes.range(..from + span).scan([0u64; 4], |booked, (time, change)| {
                *booked = std::array::from_fn(|kind| booked[kind].saturating_add_signed(change[kind]));
                Some((*time, *booked))
            });
            steps.collect()
        };
        pools.iter().map(sum_up).collect()
    }
}
