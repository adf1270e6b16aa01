//! A hosted reservation's way through its stages, from the permit to the teardown.

use intertie_policy::{Bug, Slot, is_planted};
use intertie_protocol::{Ending, Outcome, Proposal, Refusal, RuleName, Signed, Span, Time, Wish};

use super::appointments::Booking;
use super::fits::fit_of_sublet;
use super::{Provided, Provider};
use crate::base::Base;
use crate::capacity::Holder;
use crate::facts::Fact;
use crate::ids::{ContractId, ReservationId};
use crate::interface::Output;
use crate::records::{HostedReservation, Stage};
use crate::timers::Timer;

/// The time that the driver has to report on hooks whose own time is up.
const REPORT_WITHIN: Span = Span::minutes(1);
pub(super) const RESERVATION_OVER: &str = "its reservation is over";

/// When the reservation leaves its stage if nothing else happens.
fn stage_ends(base: &Base, reservation: &HostedReservation) -> Time {
    let (cluster, start) = (reservation.cluster.as_ref(), reservation.proposal.not_before);
    let set_up_by = cluster.map(|cluster| cluster.setup.end);
    match reservation.stage {
        Stage::Granted | Stage::HeldBack(_) | Stage::Over => Time::NEVER,
        Stage::Booked => set_up_by.unwrap_or(reservation.end()),
        Stage::SettingUp => set_up_by.unwrap_or(start).max(base.cx.opened) + REPORT_WITHIN,
        Stage::Ready => start,
        Stage::Open => {
            let notice = base.contracts.get(reservation.proposal.id()).and_then(|entry| entry.reclaim_at);
            reservation.end().min(notice.unwrap_or(Time::NEVER))
        }
        Stage::Closing { .. } => base.cx.now,
        Stage::TearingDown(until) => {
            until.max(base.cx.opened + cluster.map_or(Span::ZERO, |one| one.teardown)) + REPORT_WITHIN
        }
    }
}

impl Provider {
    /// Takes up a reservation from the store at start-up. Hooks that a crash may have cut short are asked for again, and the
    /// driver says what became of them.
    pub(crate) fn restore_reservation(&mut self, base: &mut Base, reservation: HostedReservation) {
        match reservation.stage {
            _ if reservation.cluster.is_none() => {}
            Stage::SettingUp | Stage::Ready | Stage::Open => {
                base.cx.emit(Output::SetUp(reservation.clone().into()))
            }
            Stage::TearingDown(_) => base.cx.emit(Output::TearDown(reservation.clone().into())),
            _ => {}
        }
        let id = reservation.id;
        self.reservations.restore(reservation);
        self.book_reservation(base, id);
    }

    /// Books a reservation as its stage calls for.
    pub(super) fn book_reservation(&mut self, base: &mut Base, id: ReservationId) {
        let reservation = self.reservations.known(id);
        let (mut proposal, slot) = (Proposal::clone(reservation.widest()), reservation.booking());
        // Nodes that are held back no longer count against the holder's agreement.
        if let Stage::HeldBack(_) = reservation.stage {
            proposal.agreement = None;
        }
        base.plan().remove(Holder::Passing(id));
        if let Some(fit) = fit_of_sublet(base, &proposal) {
            base.plan().pin(Holder::Passing(id), fit, Slot { nodes: vec![], ..slot.clone() });
        }
        let booking = match reservation.stage {
            _ if reservation.stage.has_begun() => Booking::Running,
            Stage::Booked if !self.reservations.awaits_units(&base.cx, reservation) => Booking::MayStart,
            _ => Booking::Pinned,
        };
        self.rebook(base, Holder::Reservation(id), &proposal, slot, booking);
        base.cx.wake(Timer::Reservation(id));
    }

    fn set_stage(&mut self, base: &mut Base, id: ReservationId, stage: Stage) {
        self.reservations.edit(id).stage = stage;
        self.book_reservation(base, id);
    }

    /// Takes the permit for a reservation's contract.
    pub(super) fn confirm_reservation(&mut self, base: &mut Base, id: ContractId) {
        let proposal = base.contracts.proposal(id).clone();
        self.count_out(&proposal);
        self.set_state(base, id, Provided::Queued);
        if proposal.amends().is_some() {
            self.put_amendment_in_force(base, &proposal);
        } else {
            self.set_stage(base, id, Stage::Booked);
        }
    }

    /// Begins a reservation whose nodes are free and whose time has come. A cluster is first set up.
    pub(super) fn begin_reservation(&mut self, base: &mut Base, id: ReservationId) {
        let reservation = self.reservations.known(id);
        if reservation.cluster.is_none() {
            self.set_stage(base, id, Stage::Ready);
        } else if self.reservations.awaits_units(&base.cx, reservation) {
            self.book_reservation(base, id);
        } else {
            self.set_stage(base, id, Stage::SettingUp);
            base.cx.emit(Output::SetUp(self.reservations.known(id).clone().into()));
        }
    }

    pub(crate) fn on_set_up(&mut self, base: &mut Base, id: ReservationId, result: Result<(), String>) {
        match (self.reservations.get(id).map(|one| &one.stage), result) {
            (Some(Stage::SettingUp), Ok(())) => self.set_stage(base, id, Stage::Ready),
            (Some(Stage::SettingUp | Stage::Ready), Err(cause)) => {
                self.wind_up(base, id, Ending::NotStarted, &format!("its set-up failed: {cause}"))
            }
            (Some(Stage::Open), Err(cause)) => self.wind_up(base, id, Ending::Lost, &cause),
            _ => {}
        }
    }

    pub(crate) fn on_torn_down(&mut self, base: &mut Base, id: ReservationId, result: Result<(), String>) {
        if !self
            .reservations
            .get(id)
            .is_some_and(|one| matches!(one.stage, Stage::TearingDown(_) | Stage::HeldBack(_)))
        {
            return;
        }
        let Err(cause) = result else { return self.vacate(base, id) };
        self.set_stage(base, id, Stage::HeldBack(cause));
        // Jobs that were planned on its nodes would wait for them, and be offered to nobody.
        base.capacity.enter_load(&mut base.cx);
        self.turn_out_firm_guests(base, id);
        base.cx.note(Fact::NodesHeldBack);
    }

    /// Tries a held-back cluster's teardown again, or takes its admin's word that its nodes are clean.
    pub(crate) fn release_cluster(
        &mut self,
        base: &mut Base,
        id: ReservationId,
        is_clean: bool,
    ) -> Result<(), Refusal> {
        if !self.reservation(id).is_some_and(|one| matches!(one.stage, Stage::HeldBack(_))) {
            return Err(Refusal::never(
                RuleName::ClusterStage,
                "only a cluster that is held back can be released",
            ));
        }
        if is_clean {
            self.vacate(base, id);
        } else {
            self.tear_down(base, id);
        }
        Ok(())
    }

    /// Does what the consumer wishes of the contract in force. Only a cancel ends a reservation that is open.
    pub(super) fn obey_for_reservation(&mut self, base: &mut Base, contract: ContractId, wish: Wish) {
        let id = base.contracts.proposal(contract).tenancy();
        match self.reservations.known(id).stage {
            _ if wish == Wish::Run => {}
            Stage::Open if wish != Wish::Cancel => {}
            Stage::Booked => self.wind_up(base, id, Ending::NotStarted, ""),
            _ => {
                base.contracts.edit(contract).wish = Wish::Cancel;
                self.wind_up(base, id, Ending::Cancelled, "");
            }
        }
    }

    /// Begins to close a reservation. Does nothing if the reservation is already closing, or was never confirmed.
    pub(super) fn wind_up(&mut self, base: &mut Base, id: ReservationId, ending: Ending, note: &str) {
        let stage = &self.reservations.known(id).stage;
        if stage.is_confirmed() {
            self.set_stage(
                base,
                id,
                Stage::Closing { ending, note: note.into(), has_begun: stage.has_begun() },
            );
        }
    }

    /// Undoes the booking of a reservation's contract that has been closed without its permit.
    pub(super) fn on_reservation_lapsed(&mut self, base: &mut Base, proposal: &Signed<Proposal>) {
        let id = proposal.tenancy();
        if proposal.amends().is_none() {
            return self.vacate(base, id);
        }
        self.reservations.edit(id).next = None;
        self.book_reservation(base, id);
        if self.needs_batch_reservation(base, proposal) {
            self.reserve_nodes(base, self.reservations.known(id).proposal.id());
        }
    }

    pub(crate) fn review_reservation(&mut self, base: &mut Base, id: ReservationId) {
        let Some(reservation) = self.reservation(id) else { return };
        let (due, now) = (stage_ends(base, reservation), base.cx.now);
        let (contract, end) = (reservation.proposal.id(), reservation.end());
        match reservation.stage.clone() {
            Stage::Open if due > now => {
                while let Some((holder, fit, slot)) = self.reservations.take_due(id, now) {
                    self.start_due(base, holder, fit, slot);
                }
                let next = self.reservations.next_start(id, now);
                base.cx.timers.set(Timer::Reservation(id), next.map_or(due, |next| next.min(due)));
            }
            _ if due > now => base.cx.timers.set(Timer::Reservation(id), due),
            Stage::Booked => {
                self.wind_up(base, id, Ending::NotStarted, "its nodes or resources were not free in time")
            }
            Stage::SettingUp => self.on_set_up(base, id, Err("it did not report in time".into())),
            Stage::Ready if end <= now => self.wind_up(base, id, Ending::NotStarted, "its time had passed"),
            Stage::Ready => {
                self.reservations.edit(id).opened = Some(now);
                self.set_stage(base, id, Stage::Open);
                if base.contracts.is_unended(contract) {
                    self.set_state(base, contract, Provided::Open(now));
                    self.report(base, contract);
                }
            }
            Stage::Open if due < end => self.wind_up(base, id, Ending::Preempted, ""),
            Stage::Open => self.wind_up(base, id, Ending::Elapsed, ""),
            Stage::Closing { ending, note, has_begun } => self.clear_out(base, id, ending, &note, has_begun),
            Stage::TearingDown(_) => self.on_torn_down(base, id, Err("it did not report in time".into())),
            Stage::Granted | Stage::HeldBack(_) | Stage::Over => {}
        }
    }

    /// Ends all that is in a closing reservation. The reservation's receipt is signed once nothing runs in it any more.
    /// Until then, each contract that ends in it causes another review.
    fn clear_out(&mut self, base: &mut Base, id: ReservationId, ending: Ending, note: &str, has_begun: bool) {
        if let Some(next) = self.reservations.known(id).next.as_ref().map(Signed::id) {
            self.close_unstarted(base, next, RESERVATION_OVER);
        }
        for contract in self.reservations.contracts_within(id).collect::<Vec<_>>() {
            self.end_content(base, contract);
        }
        if self.reservations.contracts_within(id).next().is_some() {
            return;
        }
        let reservation = self.reservations.known(id);
        let outcome = Outcome {
            started: reservation.opened,
            ..Outcome::bare(ending, base.cx.now.min(reservation.end()), note)
        };
        let is_overlooked = reservation.opened.is_none() && is_planted(Bug::NoTeardown);
        let contract = reservation.proposal.id();
        if has_begun && reservation.cluster.is_some() && !is_overlooked {
            self.tear_down(base, id);
        } else {
            self.vacate(base, id);
        }
        self.close(base, contract, outcome);
    }

    /// Ends a job or a sublet whose reservation is closing.
    fn end_content(&mut self, base: &mut Base, id: ContractId) {
        let entry = base.contracts.entry(id);
        match self.reservations.get(id).map(|inner| (&inner.stage, inner.end())) {
            Some((Stage::Open, end)) if end <= base.cx.now => self.wind_up(base, id, Ending::Elapsed, ""),
            Some((Stage::Open, _)) => {
                base.contracts.edit(id).wish = Wish::Cancel;
                self.wind_up(base, id, Ending::Cancelled, RESERVATION_OVER);
            }
            Some(_) if entry.contract.permit.is_some() => {
                self.wind_up(base, id, Ending::NotStarted, RESERVATION_OVER)
            }
            _ if entry.slot.is_none() => self.close_unstarted(base, id, RESERVATION_OVER),
            _ => {
                self.obey(base, id, Wish::Cancel);
            }
        }
    }

    fn tear_down(&mut self, base: &mut Base, id: ReservationId) {
        let takes =
            self.reservations.known(id).cluster.as_ref().map_or(Span::ZERO, |cluster| cluster.teardown);
        self.set_stage(base, id, Stage::TearingDown(base.cx.now + takes));
        base.cx.emit(Output::TearDown(self.reservations.known(id).clone().into()));
    }

    /// Gives back the reservation's nodes and resources.
    fn vacate(&mut self, base: &mut Base, id: ReservationId) {
        let proposal = self.reservations.known(id).proposal.clone();
        let was_cluster = self.reservations.end(id);
        self.unbook(base, Holder::Reservation(id), &proposal);
        base.plan().remove(Holder::Passing(id));
        base.cx.timers.set(Timer::Reservation(id), Time::NEVER);
        base.cx.note(Fact::NodesFreed);
        if proposal.within().is_none() && base.cx.config.has_queue(&proposal.pool) {
            base.cx.emit(Output::Purge(id));
        }
        if was_cluster {
            // Other clusters may have been waiting for its resources.
            let waiting = self.reservations.clusters().filter(|other| other.stage == Stage::Booked);
            for other in waiting.map(|other| other.id).collect::<Vec<_>>() {
                self.book_reservation(base, other);
            }
        }
    }
}
