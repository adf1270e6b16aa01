//! An *appointment* is a contract for a set start. This module decides whether the site takes an appointment, and where it
//! is booked.

use intertie_policy::{Planner, Slot};
use intertie_protocol::{Appointment, Fellow, Leg, Proposal, Refusal, RuleName, Signed, Span, Time};

use super::Provider;
use super::admission::{check_ahead, welcome};
use super::clusters::profile_for;
use super::fits::{fit_of_appointment, fit_of_sublet, holder_of};
use super::passages::check_passage;
use crate::base::Base;
use crate::capacity::Holder;
use crate::config::{Profile, SiteConfig};
use crate::deadlines::{PRELUDE, TAIL};
use crate::ids::ContractId;
use crate::records::{Cluster, Entry, HostedReservation};
use crate::timers::Timer;

/// The time that is kept free before an appointment's start, and after its duration.
pub(super) struct Pads {
    pub(super) before: Span,
    pub(super) after: Span,
}

impl Pads {
    pub(super) fn of(config: &SiteConfig, proposal: &Proposal, profile: Option<&Profile>) -> Self {
        let is_queued = proposal.within().is_none() && config.has_queue(&proposal.pool);
        let (setup, teardown) = profile.map(|profile| (profile.setup, profile.teardown)).unwrap_or_default();
        if proposal.is_reservation() {
            Self { before: setup, after: if is_queued { teardown.max(TAIL) } else { teardown } }
        } else {
            Self {
                before: if is_queued { PRELUDE } else { Span::ZERO },
                after: proposal.start_by - proposal.not_before,
            }
        }
    }
}

impl Provider {
    /// Checks every rule except that there must be room, and gives the profile that the proposal asks for.
    pub(super) fn judge_appointment<'a>(
        &self,
        base: &'a Base,
        proposal: &Proposal,
    ) -> Result<Option<&'a Profile>, Refusal> {
        let (is_own, now) = (proposal.consumer() == base.cx.me, base.cx.now);
        if proposal.within().is_some() {
            return self.judge_within(base, proposal).map(|()| None);
        }
        let need = if is_own {
            base.capacity.check_serving(Some(&proposal.pool), false)?;
            welcome(base, proposal)?
        } else {
            self.judge(base, proposal)?
        };
        if proposal.amends().is_some() {
            return Ok(None);
        }
        let last_start = proposal.not_before + base.skew_of(proposal) * 2 + Appointment::LEEWAY;
        if proposal.not_before + proposal.duration <= now || last_start < now {
            return Err(Refusal::later(
                RuleName::SiteClock,
                "that start has passed, by the site's clock",
                None,
            ));
        }
        if is_own {
            check_ahead(&base.cx.config, proposal)?;
        }
        self.reservations.check_count()?;
        profile_for(base, proposal, &base.cx.config.pools[need.fits[0].pool])
    }

    /// Judges what would go into a reservation.
    fn judge_within(&self, base: &Base, proposal: &Proposal) -> Result<(), Refusal> {
        let over =
            || Refusal::never(RuleName::ReservationOver, "the reservation is over, or was never confirmed");
        let around = proposal.within().and_then(|id| self.reservations.get(id)).ok_or_else(over)?;
        if !around.stage.is_confirmed() || base.contracts.entry(around.proposal.id()).reclaim_at.is_some() {
            return Err(over());
        }
        let is_sound = proposal.verify_within(&around.proposal, base.peers.keys());
        is_sound.map_err(|invalid| Refusal::never(RuleName::ReservationPart, invalid.to_string()))?;
        if proposal.consumer() != base.cx.me {
            self.judge_under_agreement(base, proposal)?;
        }
        base.capacity.check_disk().and(base.capacity.check_batch_system())?;
        welcome(base, proposal)?;
        if around.next.is_some() {
            return Err(Refusal::later(RuleName::ReservationBusy, "it is being amended", None));
        }
        if usize::from(around.depth) + 1 + usize::from(proposal.is_reservation()) > Appointment::DEEPEST {
            return Err(Refusal::never(RuleName::ReservationDepth, "reservations lie at most 8 deep"));
        }
        let mut inside = self.reservations.contracts_within(around.id).map(|id| base.contracts.proposal(id));
        if proposal.sublease().is_some_and(|own| inside.any(|other| other.sublease() == Some(own))) {
            return Err(Refusal::later(
                RuleName::ReservationSublet,
                "that sublease has been taken up already",
                None,
            ));
        }
        self.reservations.check_count()
    }

    /// Calls `ask` with the planner that the appointment belongs in. That is its reservation's planner, or else the site's.
    pub(super) fn in_calendar<T>(
        &self,
        base: &Base,
        proposal: &Proposal,
        ask: impl FnOnce(&Planner<Holder>) -> T,
    ) -> T {
        match proposal.within() {
            None => ask(base.capacity.planner()),
            Some(id) => self.reservations.with_planner(id, ask),
        }
    }

    /// Finds the nodes for an appointment, by their index in the pool, and plans its cluster if it has a profile. No set-up
    /// begins before `earliest`.
    pub(super) fn place_appointment(
        &self,
        base: &Base,
        proposal: &Proposal,
        profile: Option<&Profile>,
        earliest: Time,
    ) -> Result<(Slot, Option<Cluster>), Refusal> {
        let (fit, now) = (fit_of_appointment(base, proposal), base.cx.now);
        let Pads { before, after } = Pads::of(&base.cx.config, proposal, profile);
        let end = (proposal.not_before + proposal.duration + after).max(now + Span(1));
        let place = |start: Time| {
            self.in_calendar(base, proposal, |planner| planner.place_at(&fit, start.max(now), end))
        };
        if let Some(profile) = profile {
            let (cluster, slot) =
                self.reservations.plan_cluster(profile, proposal, (now, earliest), place)?;
            return Ok((slot, Some(cluster)));
        }
        let mut slot = place(proposal.not_before - before)?;
        if let Some(around) = proposal.within().map(|id| self.reservations.known(id)) {
            slot.nodes.iter_mut().for_each(|node| *node = around.slot.nodes[*node as usize]);
            slot.end = slot.end.min(around.end()).max(slot.start);
        }
        if let Some(fit) = fit_of_sublet(base, proposal) {
            check_passage(base, &fit, proposal)?;
        }
        Ok((slot, None))
    }

    /// Books and grants an appointment, or says why not.
    pub(super) fn admit_appointment(
        &mut self,
        base: &mut Base,
        proposal: &Signed<Proposal>,
    ) -> Result<(), Refusal> {
        let (id, profile) = (proposal.id(), self.judge_appointment(base, proposal)?);
        if proposal.amends().is_some() {
            self.admit_amendment(base, proposal)?;
            self.grant(base, proposal.clone(), String::new());
        } else {
            if profile.map(|profile| profile.charges).unwrap_or_default() != proposal.charges() {
                return Err(Refusal::later(RuleName::SitePrice, "the profile's charges have changed", None));
            }
            let after = Pads::of(&base.cx.config, proposal, profile).after;
            let (slot, cluster) = self.place_appointment(base, proposal, profile, base.cx.now)?;
            self.grant(base, proposal.clone(), hosts_of(&base.cx.config, proposal, &slot.nodes));
            let leg = |around: &HostedReservation| Leg {
                proposal: around.proposal.clone(),
                grant: base.contracts.entry(around.proposal.id()).contract.grant.clone(),
            };
            base.contracts.edit(id).contract.wholes = self.reservations.around(proposal).map(leg).collect();
            self.reservations.enter(proposal);
            if proposal.is_reservation() {
                self.reservations.found(proposal, slot, after, cluster);
                self.book_reservation(base, id);
            } else {
                base.contracts.edit(id).booked = Some(slot);
                self.book_appointment(base, id);
            }
        }
        self.count_in(proposal);
        Ok(())
    }

    /// Books a job with a set start as running, free to start or only pinned, depending on whether it has been launched and
    /// has its permit.
    pub(super) fn book_appointment(&mut self, base: &mut Base, id: ContractId) {
        let Entry { contract, slot, booked, .. } = base.contracts.entry(id).clone();
        let hold = match (&slot, &contract.permit) {
            (Some(_), _) => Booking::Running,
            (None, Some(_)) => Booking::MayStart,
            (None, None) => Booking::Pinned,
        };
        let slot = slot.or(booked).expect("an appointment is booked with its grant");
        self.rebook(base, holder_of(base, &contract), &contract.proposal, slot, hold);
    }

    /// Replaces a holder's booking in the calendar that it belongs to.
    pub(super) fn rebook(
        &mut self,
        base: &mut Base,
        holder: Holder,
        proposal: &Proposal,
        mut slot: Slot,
        booking: Booking,
    ) {
        let fit = fit_of_appointment(base, proposal);
        if let Some(around) = proposal.within().map(|id| self.reservations.known(id)) {
            slot.nodes = slot
                .nodes
                .iter()
                .filter_map(|node| Some(around.slot.nodes.binary_search(node).ok()? as u32))
                .collect();
        }
        let planner = self.unbook(base, holder, proposal);
        if booking == Booking::Running {
            return planner.occupy(holder, fit, slot);
        }
        // Only nodes that exist can be started on.
        let may_start = booking == Booking::MayStart && planner.calendar().has_nodes(&fit, &slot);
        planner.pin(holder, fit, slot);
        if may_start {
            planner.bind(holder);
        }
    }

    /// Removes a holder's booking, and gives the planner that it was in.
    pub(super) fn unbook<'a>(
        &'a mut self,
        base: &'a mut Base,
        holder: Holder,
        proposal: &Proposal,
    ) -> &'a mut Planner<Holder> {
        let planner = match proposal.within() {
            None => base.plan(),
            Some(id) => {
                base.cx.wake(Timer::Reservation(id));
                self.reservations.planner_mut(id)
            }
        };
        planner.remove(holder);
        planner
    }
}

/// How an appointment holds its nodes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Booking {
    /// The appointment's place is kept, but it does not start yet.
    Pinned,
    MayStart,
    Running,
}

/// Returns the host names of these nodes, as many as fit into a grant. For a pool that names no hosts, the site's own
/// address is used.
fn hosts_of(config: &SiteConfig, proposal: &Proposal, nodes: &[u32]) -> String {
    let hosts = config
        .addresses
        .iter()
        .filter_map(|address| Some(address.rsplit_once(':')?.0.trim_matches(['[', ']'])));
    let own = hosts.min_by_key(|host| host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()));
    let named = config.hosts.get(&proposal.pool);
    let mut list = String::new();
    for host in nodes
        .iter()
        .filter_map(|node| named.and_then(|all| all.get(*node as usize)).map(String::as_str).or(own))
    {
        if list.len() + host.len() >= Fellow::LONGEST_HOSTS {
            break;
        }
        list.extend([if list.is_empty() { "" } else { "," }, host]);
    }
    list
}
