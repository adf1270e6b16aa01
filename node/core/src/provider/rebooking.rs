//! Putting the open contracts into a new calendar, after a restart or a reload. What runs goes on and still counts, and all
//! else is judged again.

use intertie_policy::{Calendar, Fit, Slot};
use intertie_protocol::{Ending, Outcome, Proposal, Refusal, RuleName, Span};

use super::admission::welcome;
use super::fits::{fit_of_appointment, holder_of, lasting_fit_of};
use super::{Provided, Provider};
use crate::base::Base;
use crate::eligibility::is_left_to_queue;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::records::Entry;
use crate::timers::Timer;

fn lost_its_place(why: impl std::fmt::Display) -> String {
    format!("it lost its place in a restart or reload: {why}")
}

impl Provider {
    /// Takes up a contract from the store at start-up. A doubted contract waits for [`Self::resume_doubted`].
    pub(crate) fn restore(&mut self, base: &mut Base, id: ContractId) {
        let entry = base.contracts.entry(id).clone();
        self.follow(base, &entry);
        let Entry { contract, slot, is_doubted, .. } = entry;
        if contract.receipt.is_some() {
            *self.unsettled.entry(contract.consumer()).or_default() += 1;
            return base.cx.wake(Timer::Provided(id));
        }
        if is_doubted || !self.book_again(base, id) {
            return;
        }
        if slot.is_some() {
            self.launch(base, id);
        } else if contract.permit.is_none() && contract.onward.is_empty() {
            self.await_permit(base, id);
        }
    }

    /// Forgets what was counted for the old calendar. Every booking is then made again.
    pub(crate) fn start_afresh(&mut self) {
        self.reservations.forget_calendars();
        self.unstarted.clear();
        self.unstarted_passages.clear();
    }

    /// Books everything again after a reload. What runs comes first, and then what cannot move.
    pub(crate) fn book_all_again(&mut self, base: &mut Base) {
        let provided = base.contracts.unended().filter(|entry| entry.contract.provider() == base.cx.me);
        let mut provided: Vec<_> =
            provided.map(|entry| (entry.booking_order(), entry.contract.id())).collect();
        provided.sort();
        for id in self.reservations().map(|reservation| reservation.id).collect::<Vec<_>>() {
            self.book_reservation(base, id);
        }
        let (running, booked) = provided.split_at(provided.partition_point(|((stage, _), _)| *stage == 0));
        for (_, id) in running {
            self.book_again(base, *id);
        }
        self.rehouse(base);
        for (_, id) in booked {
            self.book_again(base, *id);
        }
        self.shed_reservations(base);
        // The batch system's queue is planned around the reservations.
        if self.reservations().next().is_some() {
            base.capacity.enter_load(&mut base.cx);
        }
    }

    /// Books one open contract again. If it has not started and has no place any more, it is ended, and the result is false.
    fn book_again(&mut self, base: &mut Base, id: ContractId) -> bool {
        let Entry { contract, slot, is_doubted, .. } = base.contracts.entry(id).clone();
        let proposal = &contract.proposal;
        match slot {
            _ if is_doubted => self.resume_doubted(base, id),
            _ if !contract.onward.is_empty() => self.book_passage_again(base, id),
            _ if proposal.appointment.is_some() => self.book_appointment_again(base, id),
            _ if is_left_to_queue(proposal) => {}
            Some(slot) => self.occupy(base, id, lasting_fit_of(base, proposal), slot),
            None => {
                let holder = holder_of(base, &contract);
                if let Err(refusal) = welcome(base, proposal)
                    .and_then(|need| self.book(base, holder, proposal, need, proposal.start_by))
                {
                    self.close(
                        base,
                        id,
                        Outcome::bare(Ending::NotStarted, base.cx.now, &lost_its_place(refusal)),
                    );
                    return false;
                }
                if self.needs_batch_reservation(base, proposal) {
                    self.reserve_nodes(base, id);
                }
                if contract.permit.is_some() {
                    self.confirm(base, id);
                }
            }
        }
        true
    }

    fn book_appointment_again(&mut self, base: &mut Base, id: ContractId) {
        let Entry { contract, slot, booked, .. } = base.contracts.entry(id).clone();
        let proposal = &contract.proposal;
        self.reservations.enter(proposal);
        let (waiting, opened) = match self.reservations.get(proposal.tenancy()) {
            Some(one) => (
                (!one.stage.has_begun()).then(|| one.slot.clone()),
                one.opened.filter(|_| one.proposal == *proposal),
            ),
            None => {
                self.book_appointment(base, id);
                (booked.filter(|_| slot.is_none()), None)
            }
        };
        if slot.is_none() && (contract.permit.is_none() || !proposal.is_reservation()) {
            self.count_in(proposal);
        }
        if let Some(Err(refusal)) = waiting.map(|slot| check_place(base, proposal, &slot)) {
            // The contract is ended only once all else is booked again, since its end may change its reservation.
            base.cx.note(Fact::PlaceLost(id, lost_its_place(refusal)));
        }
        if contract.permit.is_some() && slot.is_none() {
            self.set_state(base, id, opened.map_or(Provided::Queued, Provided::Open));
            if contract.consumer() == base.cx.me {
                self.report(base, id);
            }
        } else if contract.permit.is_none() && self.needs_batch_reservation(base, proposal) {
            self.reserve_nodes(base, id);
        }
    }

    pub(crate) fn on_place_lost(&mut self, base: &mut Base, id: ContractId, cause: &str) {
        if base.contracts.is_unended(id) && !self.is_launched(id) {
            self.close_unstarted(base, id, cause);
        }
    }

    /// Counts the running jobs whose pool has been renamed or removed against the pools that are there now, since they still
    /// use the daemon's own machine. With a batch system this is not needed, because the survey finds such jobs on their
    /// nodes.
    pub(crate) fn rehouse(&mut self, base: &mut Base) {
        if base.cx.config.has_batch_system() {
            return;
        }
        let homeless = |Entry { contract, slot, .. }: &Entry| {
            let proposal = &contract.proposal;
            let is_homeless = proposal.host() == base.cx.me
                && proposal.within().is_none()
                && base.cx.config.pool(&proposal.pool).is_none();
            let slot = slot.clone().filter(|_| is_homeless)?;
            Some((contract.id(), holder_of(base, contract), lasting_fit_of(base, proposal), slot))
        };
        for (id, holder, fit, slot) in base.contracts.unended().filter_map(homeless).collect::<Vec<_>>() {
            base.plan().remove(holder);
            let (start, end) = (base.cx.now, slot.end.max(base.cx.now + Span(1)));
            let place = |pool| {
                Some((
                    pool,
                    base.capacity.planner().place_at(&Fit::new(pool, fit.shape), start, end).ok()?.nodes,
                ))
            };
            let (pool, nodes) = (0..base.cx.config.pools.len()).find_map(place).unwrap_or((0, slot.nodes));
            self.occupy(base, id, Fit { pool, ..fit }, Slot { nodes, ..slot });
        }
    }

    /// Ends reservations that no longer fit side by side. The reservations that have begun, or that start first, are kept.
    pub(crate) fn shed_reservations(&mut self, base: &mut Base) {
        let mut all: Vec<_> =
            self.reservations().filter(|one| one.depth == 0 && one.stage.is_confirmed()).collect();
        all.sort_by_key(|one| (!one.stage.has_begun(), one.slot.start));
        let (mut calendar, mut lost) = (Calendar::new(&base.cx.config.pools), Vec::new());
        for reservation in all {
            let Fit { pool, shape, .. } = fit_of_appointment(base, &reservation.proposal);
            let (fit, slot) = (Fit::new(pool, shape), reservation.booking());
            if calendar.has_room(&fit, &slot) {
                calendar.book(&fit, &slot);
            } else if !reservation.stage.has_begun() {
                lost.push(reservation.id);
            }
        }
        for id in lost {
            self.wind_up(base, id, Ending::NotStarted, &lost_its_place("its pool has shrunk"));
        }
    }
}

/// Whether a contract for a set start is still welcome, and its nodes still exist.
fn check_place(base: &Base, proposal: &Proposal, slot: &Slot) -> Result<(), Refusal> {
    welcome(base, proposal)?;
    if proposal.within().is_some()
        || base.capacity.planner().calendar().has_nodes(&fit_of_appointment(base, proposal), slot)
    {
        return Ok(());
    }
    Err(Refusal::never(RuleName::PoolSize, "its pool has shrunk"))
}
