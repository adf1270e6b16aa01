//! The reservations on this site's nodes, with the calendar and the contents of each.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Fit, Planner, Slot};
use intertie_protocol::{Hash, Proposal, Refusal, RuleName, Signed, Span, Time};

use super::Provider;
use crate::capacity::Holder;
use crate::context::Context;
use crate::ids::{ContractId, ReservationId};
use crate::records::{Cluster, HostedReservation, Record, Stage, pool_of};
use crate::table::Table;

/// The most reservations that a site hosts at once.
const MOST_RESERVATIONS: usize = 100_000;

#[derive(Default)]
pub(super) struct Reservations {
    all: Table<ReservationId, HostedReservation>,
    /// The reservations that have a profile.
    clusters: BTreeSet<ReservationId>,
    /// The calendar of each reservation that has had anything in it.
    planners: BTreeMap<ReservationId, Planner<Holder>>,
    /// Every open contract that is within a reservation, paired with that reservation's id.
    contents: BTreeSet<(ReservationId, ContractId)>,
}

impl Reservations {
    /// Returns a reservation that is in memory. A reservation that is over stays in memory until the end of its batch.
    pub(super) fn get(&self, id: ReservationId) -> Option<&HostedReservation> {
        self.all.get(&id)
    }

    /// Returns a reservation that is known to be in memory.
    pub(super) fn known(&self, id: ReservationId) -> &HostedReservation {
        &self.all[&id]
    }

    pub(super) fn edit(&mut self, id: ReservationId) -> &mut HostedReservation {
        self.all.edit(id)
    }

    pub(super) fn clusters(&self) -> impl ExactSizeIterator<Item = &HostedReservation> + Clone {
        self.clusters.iter().map(|id| &self.all[id])
    }

    /// The reservations that a proposal lies within, from the innermost outwards.
    pub(super) fn around(&self, proposal: &Proposal) -> impl Iterator<Item = &HostedReservation> {
        let around = |part: &Proposal| self.get(part.within()?);
        std::iter::successors(around(proposal), move |inner| around(&inner.proposal))
    }

    /// The outermost reservation around a proposal, which has its nodes from the site itself.
    pub(super) fn outermost(&self, proposal: &Proposal) -> Option<&HostedReservation> {
        self.around(proposal).last()
    }

    pub(super) fn check_count(&self) -> Result<(), Refusal> {
        if self.all.len() < MOST_RESERVATIONS {
            return Ok(());
        }
        Err(Refusal::later(
            RuleName::ReservationCount,
            format!("the site has {MOST_RESERVATIONS} reservations"),
            None,
        ))
    }

    /// Stores the reservation for a contract that has just been granted.
    pub(super) fn found(
        &mut self,
        proposal: &Signed<Proposal>,
        slot: Slot,
        after: Span,
        cluster: Option<Cluster>,
    ) {
        let (id, depth) = (proposal.id(), proposal.within().map_or(0, |around| self.all[&around].depth + 1));
        self.clusters.extend(cluster.as_ref().map(|_| id));
        let (proposal, stage) = (proposal.clone(), Stage::Granted);
        self.all.insert(
            id,
            HostedReservation { id, proposal, next: None, slot, after, depth, stage, opened: None, cluster },
        );
    }

    pub(super) fn restore(&mut self, reservation: HostedReservation) {
        self.clusters.extend(reservation.cluster.as_ref().map(|_| reservation.id));
        self.all.restore(reservation.id, reservation);
    }

    /// Marks a reservation as over, and says whether it had a profile.
    pub(super) fn end(&mut self, id: ReservationId) -> bool {
        self.all.edit(id).stage = Stage::Over;
        self.planners.remove(&id);
        self.clusters.remove(&id)
    }

    pub(super) fn with_planner<T>(&self, id: ReservationId, ask: impl FnOnce(&Planner<Holder>) -> T) -> T {
        match self.planners.get(&id) {
            Some(planner) => ask(planner),
            None => ask(&Planner::new(&[pool_of(&self.all[&id].proposal)], 0)),
        }
    }

    pub(super) fn planner_mut(&mut self, id: ReservationId) -> &mut Planner<Holder> {
        self.planners.entry(id).or_insert_with(|| Planner::new(&[pool_of(&self.all[&id].proposal)], 0))
    }

    /// Takes out of a reservation's calendar one booking whose time has come.
    pub(super) fn take_due(&mut self, id: ReservationId, now: Time) -> Option<(Holder, Fit, Slot)> {
        self.planners.get_mut(&id)?.take_due(now)
    }

    pub(super) fn next_start(&self, id: ReservationId, now: Time) -> Option<Time> {
        self.planners.get(&id)?.next_start(now)
    }

    pub(super) fn forget_calendar(&mut self, id: ReservationId) {
        self.planners.remove(&id);
    }

    /// Drops the calendars of all reservations. A guest's booking is keyed by its priority, which a new config may change.
    pub(super) fn forget_calendars(&mut self) {
        self.planners.clear();
    }

    pub(super) fn contracts_within(&self, id: ReservationId) -> impl Iterator<Item = ContractId> {
        self.contents.range((id, Hash([0; 32]))..=(id, Hash([u8::MAX; 32]))).map(|(_, contract)| *contract)
    }

    /// Notes that a contract is open within its reservation, if it is in a reservation.
    pub(super) fn enter(&mut self, proposal: &Signed<Proposal>) {
        self.contents.extend(proposal.within().map(|around| (around, proposal.id())));
    }

    pub(super) fn leave(&mut self, proposal: &Signed<Proposal>) {
        if let Some(around) = proposal.within() {
            self.contents.remove(&(around, proposal.id()));
        }
    }
}

impl Provider {
    /// The reservations that are not over.
    pub(crate) fn reservations(&self) -> impl Iterator<Item = &HostedReservation> {
        self.reservations.all.values().filter(|one| one.stage != Stage::Over)
    }

    pub(crate) fn reservation(&self, id: ReservationId) -> Option<&HostedReservation> {
        self.reservations.get(id).filter(|one| one.stage != Stage::Over)
    }

    pub(crate) fn flush(&mut self, cx: &mut Context) {
        self.reservations
            .all
            .flush(|one| one.stage != Stage::Over, |one| cx.write(Record::Reservation(one.clone())));
    }
}
