//! Making a hosted reservation longer or smaller. Each change is a new contract that replaces the contract before it.

use intertie_policy::{Bug, Fit, Planner, Slot, is_planted, step};
use intertie_protocol::{Ending, Outcome, Proposal, Refusal, RuleName, Signed, Span};

use super::fits::fit_of_appointment;
use super::{Provided, Provider};
use crate::base::Base;
use crate::capacity::Holder;
use crate::records::{HostedReservation, Stage, pool_of};

fn never(reason: impl Into<String>) -> Result<(), Refusal> {
    Err(Refusal::never(RuleName::ReservationAmendment, reason))
}

/// Refuses an amendment that changes more than a reservation's length or size.
fn check_change(base: &Base, reservation: &HostedReservation, proposal: &Proposal) -> Result<(), Refusal> {
    let (old, new) = (&reservation.proposal, proposal.shape);
    let essence = |one: &Proposal| {
        (
            one.route(),
            one.within(),
            one.vo,
            one.pool.clone(),
            one.not_before,
            one.profile().cloned(),
            one.charges().rates,
        )
    };
    let is_longer = proposal.duration > old.duration;
    let may_shrink = !is_longer
        && reservation.cluster.is_none()
        && new.nodes <= old.shape.nodes
        && new.each.within(old.shape.each);
    if essence(proposal) != essence(old) || proposal.charges().fee > 0 || new != old.shape && !may_shrink {
        return never("an amendment only lengthens or shrinks, and a cluster keeps its nodes");
    }
    let core = base.cx.config.pool(&proposal.pool).map_or(1, |(_, pool)| step(pool).cpus);
    if new.each.cpus < old.shape.each.cpus && !new.each.cpus.is_multiple_of(core) {
        return never(format!("the batch system reserves the CPUs of a node in multiples of {core}"));
    }
    if proposal.not_before + proposal.duration <= base.cx.now
        || base.contracts.entry(old.id()).reclaim_at.is_some()
    {
        return never("the reservation would be over already");
    }
    if reservation.next.is_some() || reservation.stage == Stage::SettingUp && !is_longer {
        return Err(Refusal::later(RuleName::ReservationBusy, "it is being amended or set up", None));
    }
    Ok(())
}

impl Provider {
    /// Checks that the reservation could go on under the new contract, and books it for the longer of the two contracts.
    pub(super) fn admit_amendment(
        &mut self,
        base: &mut Base,
        proposal: &Signed<Proposal>,
    ) -> Result<(), Refusal> {
        let is_named = |old: &Signed<Proposal>| {
            let longer_by = Span(proposal.duration.0.saturating_sub(old.duration.0));
            proposal.amends().is_some_and(|one| one.last == old.id() && one.longer_by == longer_by)
        };
        let (id, now) = (proposal.tenancy(), base.cx.now);
        let Some(reservation) =
            self.reservations.get(id).filter(|one| is_named(&one.proposal) && one.stage.is_confirmed())
        else {
            return never("the reservation is over, or has been amended since");
        };
        check_change(base, reservation, proposal)?;
        self.reservations.check_retimed(&base.cx, reservation, proposal)?;
        if !is_planted(Bug::ShrinkIgnoresContents) {
            self.check_contents(base, reservation, proposal)?;
        }
        if proposal.duration > reservation.proposal.duration {
            let end = proposal.not_before + proposal.duration + reservation.after;
            let slot =
                Slot { start: reservation.slot.start.max(now), end, nodes: reservation.slot.nodes.clone() };
            let (fit, planner) = (fit_of_appointment(base, proposal), base.plan());
            planner.remove(Holder::Reservation(id));
            if !planner.calendar().has_room(&fit, &slot) {
                let refusal = planner.refusal(&fit, end - slot.start, slot.start, None);
                self.book_reservation(base, id);
                return Err(refusal);
            }
        }
        self.reservations.edit(id).next = Some(proposal.clone());
        self.book_reservation(base, id);
        Ok(())
    }

    /// Whether all that is in a reservation would still fit under another contract.
    fn check_contents(
        &self,
        base: &Base,
        reservation: &HostedReservation,
        proposal: &Proposal,
    ) -> Result<(), Refusal> {
        let (mut planner, nodes) = (Planner::new(&[pool_of(proposal)], 0), &reservation.slot.nodes);
        for id in self.reservations.contracts_within(reservation.id) {
            let (entry, inner) = (base.contracts.entry(id), self.reservations.get(id));
            let slot = entry.booked.clone().or(inner.map(HostedReservation::booking));
            let (part, mut slot) =
                (&entry.contract.proposal, slot.expect("an appointment is booked with its grant"));
            slot.nodes.iter_mut().for_each(|node| *node = nodes.partition_point(|own| own < node) as u32);
            let (fit, end) = (Fit::new(0, part.shape), part.not_before + part.duration);
            if end > proposal.not_before + proposal.duration || !planner.calendar().has_room(&fit, &slot) {
                let reason =
                    format!("a job or sublet in it has {} CPUs until {end:.0}", part.shape.total().cpus);
                return Err(Refusal::later(RuleName::ReservationUsed, reason, None));
            }
            planner.pin(id, fit, slot);
        }
        Ok(())
    }

    /// Puts an amendment that has just got its permit in the place of the contract before it.
    pub(super) fn put_amendment_in_force(&mut self, base: &mut Base, proposal: &Signed<Proposal>) {
        let (id, now) = (proposal.tenancy(), base.cx.now);
        let reservation = self.reservations.edit(id);
        let (old, started) =
            (std::mem::replace(&mut reservation.proposal, proposal.clone()), reservation.opened);
        (reservation.next, reservation.opened) = (None, started.map(|_| now));
        reservation.slot.nodes.truncate(proposal.shape.nodes as usize);
        if started.is_some() {
            self.set_state(base, proposal.id(), Provided::Open(now));
        }
        self.book_reservation(base, id);
        self.reservations.forget_calendar(id);
        for contract in self.reservations.contracts_within(id).collect::<Vec<_>>() {
            if self.reservations.get(contract).is_some() {
                self.book_reservation(base, contract);
            } else {
                self.book_appointment(base, contract);
            }
        }
        if proposal.duration <= old.duration && base.cx.config.has_queue(&proposal.pool) {
            self.reserve_nodes(base, proposal.id());
        }
        self.close(base, old.id(), Outcome { started, ..Outcome::bare(Ending::Amended, now, "") });
    }
}
