//! The provider's side of a contract for a set start: whether it is taken, where it is booked, and quotes for one.

use intertie_policy::{Calendar, Cap, Fit, Planner, Slot, closed, guest_caps, step};
use intertie_protocol::{
    Appointment, Document, Ending, Fellow, Hash, Leg, Message, Progress, Proposal, Quote, Refusal, Room,
    Signed, SiteId, Span, Time,
};

use super::interface::authorise;
use super::profiles::{Cluster, Profile};
use super::tenancies::{Stage, Tenancy};
use super::{Dropped, Entry, Holder, Site};

/// A batch system gets a part of a split job so much early, and its wrapper waits.
pub(super) const PRELUDE: Span = Span::seconds(5);
/// A batch system's reservation lasts so much longer, since the time limits within it are in whole minutes.
pub const TAIL: Span = Span::minutes(3);
/// From a quote to the permit, before which no set-up can begin.
const BOOKING_TAKES: Span = Span::seconds(3);

/// What is kept free before an appointment's start, and after its duration.
struct Pads {
    before: Span,
    after: Span,
}

impl Site {
    fn pads(&self, proposal: &Proposal, profile: Option<&Profile>) -> Pads {
        let is_queued = proposal.within().is_none() && self.has_queue(&proposal.pool);
        let (setup, teardown) = profile.map(|profile| (profile.setup, profile.teardown)).unwrap_or_default();
        match proposal.is_reservation() {
            true => Pads { before: setup, after: if is_queued { teardown.max(TAIL) } else { teardown } },
            false => Pads {
                before: if is_queued { PRELUDE } else { Span::ZERO },
                after: proposal.start_by - proposal.not_before,
            },
        }
    }

    /// Every rule but that there is room.
    fn judge_appointment(&self, proposal: &Proposal) -> Result<Option<&Profile>, Refusal> {
        let is_own = proposal.consumer() == self.me;
        if proposal.within().is_some() {
            return self.judge_within(proposal).map(|()| None);
        }
        let need = match is_own {
            true => self.check_drain(Some(&proposal.pool), false).and_then(|()| self.welcome(proposal))?,
            false => self.judge(proposal)?,
        };
        if proposal.amends().is_some() {
            return Ok(None);
        }
        if proposal.not_before + proposal.duration <= self.now
            || proposal.not_before + self.skew_of(proposal) * 2 + Appointment::LEEWAY < self.now
        {
            return Err(Refusal::later("site.clock", "that start has passed, by the site's clock", None));
        }
        if is_own {
            self.check_ahead(proposal)?;
        }
        self.check_tenancies()?;
        self.profile_for(proposal, &self.policy.pools[need.fits[0].pool])
    }

    fn judge_within(&self, proposal: &Proposal) -> Result<(), Refusal> {
        let over = || Refusal::never("reservation.over", "the reservation is over, or was never confirmed");
        let whole = proposal.within().and_then(|id| self.tenancies.all.get(&id)).ok_or_else(over)?;
        let is_evicted = || self.ledger.entry(whole.proposal.id()).reclaim_at.is_some();
        if !whole.stage.is_confirmed() || is_evicted() {
            return Err(over());
        }
        proposal
            .verify_within(&whole.proposal, &self.peers.keys)
            .map_err(|invalid| Refusal::never("reservation.part", invalid.to_string()))?;
        if proposal.consumer() != self.me {
            self.judge_under_agreement(proposal)?;
        }
        self.check_disk().and(self.check_batch_system())?;
        self.welcome(proposal)?;
        let mut inside =
            self.tenancies.contracts_within(whole.id).map(|id| &self.ledger.entry(id).contract.proposal);
        match proposal.sublease() {
            _ if whole.next.is_some() => Err(Refusal::later("reservation.busy", "it is being amended", None)),
            _ if usize::from(whole.depth) + 1 + usize::from(proposal.is_reservation())
                > Appointment::DEEPEST =>
            {
                Err(Refusal::never("reservation.depth", "reservations lie at most 8 deep"))
            }
            Some(own) if inside.any(|other| other.sublease() == Some(own)) => {
                Err(Refusal::later("reservation.sublet", "that sublease has been taken up already", None))
            }
            _ => self.check_tenancies(),
        }
    }

    /// In the calendar that it belongs to: the site's, or its reservation's.
    pub(super) fn fit_of_appointment(&self, proposal: &Proposal) -> Fit {
        if proposal.within().is_some() {
            return Fit::new(0, proposal.shape);
        }
        let mut fit = self.fit_of(proposal).unwrap_or_else(|| self.homeless_fit(proposal));
        fit.caps.retain(|cap| *cap != Cap::Accounts || !proposal.is_reservation());
        fit
    }

    /// What a site lends out of its own reservation counts as any other loan does.
    pub(super) fn fit_of_sublet(&self, proposal: &Proposal) -> Option<Fit> {
        let offer =
            self.offer_of(proposal).filter(|_| proposal.within().is_some() && !proposal.is_prepaid())?;
        let (index, pool) =
            self.policy.pools.iter().enumerate().find(|(_, pool)| pool.name == proposal.pool)?;
        let caps = guest_caps(index, pool, proposal.duration).chain([self.cap_under(offer)]).collect();
        Some(Fit { caps, ..Fit::new(usize::MAX, proposal.shape) })
    }

    /// Asks the calendar that the appointment belongs to.
    fn in_calendar<T>(&self, proposal: &Proposal, ask: impl FnOnce(&Planner<Holder>) -> T) -> T {
        match proposal.within() {
            None => ask(&self.planner),
            Some(id) => self.tenancies.with_planner(id, ask),
        }
    }

    /// With the nodes by their index in the pool. No set-up begins before `earliest`.
    fn place_appointment(
        &self,
        proposal: &Proposal,
        profile: Option<&Profile>,
        earliest: Time,
    ) -> Result<(Slot, Option<Cluster>), Refusal> {
        let (fit, Pads { before, after }) = (self.fit_of_appointment(proposal), self.pads(proposal, profile));
        let end = (proposal.not_before + proposal.duration + after).max(self.now + Span(1));
        let place = |start: Time| {
            self.in_calendar(proposal, |planner| planner.place_at(&fit, start.max(self.now), end))
        };
        if let Some(profile) = profile {
            return self
                .plan_cluster(profile, proposal, earliest, place)
                .map(|(cluster, slot)| (slot, Some(cluster)));
        }
        let mut slot = place(proposal.not_before - before)?;
        if let Some(whole) = proposal.within().map(|id| &self.tenancies.all[&id]) {
            slot.nodes.iter_mut().for_each(|node| *node = whole.slot.nodes[*node as usize]);
            slot.end = slot.end.min(whole.end()).max(slot.start);
        }
        self.fit_of_sublet(proposal).iter().try_for_each(|fit| self.check_passage(fit, proposal))?;
        Ok((slot, None))
    }

    /// Books and grants it, or says why not.
    pub(super) fn admit_appointment(&mut self, proposal: &Signed<Proposal>) -> Result<(), Refusal> {
        let (id, profile) = (proposal.id(), self.judge_appointment(proposal)?);
        if proposal.amends().is_some() {
            self.admit_amendment(proposal)?;
            self.grant(proposal.clone(), String::new());
        } else {
            if profile.map(|profile| profile.charges).unwrap_or_default() != proposal.charges() {
                return Err(Refusal::later("site.price", "the profile's charges have changed", None));
            }
            let after = self.pads(proposal, profile).after;
            let (slot, cluster) = self.place_appointment(proposal, profile, self.now)?;
            self.grant(proposal.clone(), self.hosts_of(proposal, &slot.nodes));
            self.ledger.edit(id).contract.wholes = self.wholes_of(proposal);
            self.tenancies.enter(proposal);
            if proposal.is_reservation() {
                self.found_tenancy(proposal, slot, after, cluster);
            } else {
                self.ledger.edit(id).booked = Some(slot);
                self.book_appointment(id);
            }
        }
        self.count_in(proposal);
        if self.needs_reservation(proposal) {
            self.reserve_nodes(id);
        }
        self.await_permit(id);
        self.report(id);
        Ok(())
    }

    fn wholes_of(&self, proposal: &Proposal) -> Vec<Leg> {
        let around = |part: &Proposal| Some(&self.tenancies.all[&part.within()?].proposal);
        let leg = |whole: &Signed<Proposal>| Leg {
            proposal: whole.clone(),
            grant: self.ledger.entry(whole.id()).contract.grant.clone(),
        };
        std::iter::successors(around(proposal), |whole| around(whole)).map(leg).collect()
    }

    /// As many as a grant holds. A pool that names no hosts is the site's own machine.
    fn hosts_of(&self, proposal: &Proposal, nodes: &[u32]) -> String {
        let hosts = self
            .policy
            .addresses
            .iter()
            .filter_map(|address| Some(address.rsplit_once(':')?.0.trim_matches(['[', ']'])));
        let own = hosts.min_by_key(|host| host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()));
        let named = self.policy.hosts.get(&proposal.pool);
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

    /// Replaces a holder's booking, in the calendar that it belongs to. Only nodes that exist can be started on.
    pub(super) fn rebook(
        &mut self,
        holder: Holder,
        proposal: &Proposal,
        mut slot: Slot,
        may_start: bool,
        runs: bool,
    ) {
        let fit = self.fit_of_appointment(proposal);
        if let Some(whole) = proposal.within().map(|id| &self.tenancies.all[&id]) {
            slot.nodes = slot
                .nodes
                .iter()
                .filter_map(|node| Some(whole.slot.nodes.binary_search(node).ok()? as u32))
                .collect();
        }
        let planner = self.unbook(holder, proposal);
        if runs {
            return planner.occupy(holder, fit, slot);
        }
        let may_start = may_start && planner.calendar().has_nodes(&fit, &slot);
        planner.pin(holder, fit, slot);
        may_start.then(|| planner.bind(holder));
    }

    pub(super) fn unbook(&mut self, holder: Holder, proposal: &Proposal) -> &mut Planner<Holder> {
        self.adverts.stale = true;
        proposal.within().into_iter().for_each(|id| self.stir_tenancy(id));
        let planner = match proposal.within() {
            None => &mut self.planner,
            Some(id) => self.tenancies.planner_mut(id),
        };
        planner.remove(holder);
        planner
    }

    /// For a job, as far as it has come.
    pub(super) fn book_appointment(&mut self, id: Hash) {
        let Entry { contract, slot, booked, .. } = self.ledger.entry(id).clone();
        let runs = slot.is_some();
        let slot = slot.or(booked).expect("an appointment is booked with its grant");
        self.rebook(self.holder(&contract), &contract.proposal, slot, contract.permit.is_some(), runs);
    }

    /// After a restart or reload. One that has not begun, and has no place any more, is ended.
    pub(super) fn book_appointment_again(&mut self, id: Hash) {
        let Entry { contract, slot, booked, .. } = self.ledger.entry(id).clone();
        let proposal = &contract.proposal;
        self.tenancies.enter(proposal);
        let waiting = match self.tenancies.all.get(&proposal.tenancy()) {
            Some(tenancy) => Some(tenancy.slot.clone()).filter(|_| !tenancy.stage.has_begun()),
            None => {
                self.book_appointment(id);
                booked.filter(|_| slot.is_none())
            }
        };
        if slot.is_none() && (contract.permit.is_none() || !proposal.is_reservation()) {
            self.count_in(proposal);
        }
        let has_nodes = |slot: Slot| {
            let exist = proposal.within().is_some()
                || self.planner.calendar().has_nodes(&self.fit_of_appointment(proposal), &slot);
            exist.then_some(()).ok_or(Refusal::never("pool.size", "its pool has shrunk"))
        };
        let lost = waiting.and_then(|slot| self.welcome(proposal).and_then(|_| has_nodes(slot)).err());
        let opened = self
            .tenancies
            .all
            .get(&proposal.tenancy())
            .filter(|one| one.proposal == *proposal)
            .and_then(|one| one.opened);
        let live = self.ledger.annotate(id);
        live.doomed = lost.map(|refusal| format!("it lost its place in a restart or reload: {refusal}"));
        if contract.permit.is_some() && slot.is_none() {
            live.progress = Some(opened.map_or(Progress::Queued(proposal.not_before), Progress::Running));
        } else if contract.permit.is_none() && self.needs_reservation(proposal) {
            self.reserve_nodes(id);
        }
        self.watch_provided(id);
    }

    /// After a restart or reload. Of reservations that no longer fit side by side, those that start later are ended.
    pub(super) fn shed_reservations(&mut self) {
        let counts = |one: &&Tenancy| one.depth == 0 && one.stage.is_confirmed();
        let mut all: Vec<_> = self.tenancies().filter(counts).collect();
        all.sort_by_key(|one| (!one.stage.has_begun(), one.slot.start));
        let (mut calendar, mut lost) = (Calendar::new(&self.policy.pools), Vec::new());
        for tenancy in all {
            let Fit { pool, shape, .. } = self.fit_of_appointment(&tenancy.proposal);
            let (fit, slot) = (Fit::new(pool, shape), tenancy.booking());
            if calendar.has_room(&fit, &slot) {
                calendar.book(&fit, &slot);
            } else if !tenancy.stage.has_begun() {
                lost.push(tenancy.id);
            }
        }
        for id in lost {
            self.wind_up(
                id,
                Ending::NotStarted,
                "it lost its place in a restart or reload: its pool has shrunk",
            );
        }
    }

    pub(super) fn quote(&self, proposal: &Proposal, until: Time) -> Result<Quote, Refusal> {
        if proposal.appointment.is_none() || proposal.amends().is_some() {
            return Err(Refusal::never("request.quote", "only a new appointment has a quote"));
        }
        let profile = self.judge_appointment(proposal)?;
        let (fit, Pads { before, after }) = (self.fit_of_appointment(proposal), self.pads(proposal, profile));
        let earliest = self.now + BOOKING_TAKES;
        let from = proposal.not_before.max(profile.map_or(Time(0), |_| earliest + before));
        let until = until.min(self.now + self.policy.longest_wait * 2).max(from);
        let (span, first) = (before + proposal.duration + after, (from - before).max(self.now));
        let mut rooms = self.in_calendar(proposal, |planner| {
            planner.calendar().rooms(&fit, span, first, (until - before).max(first))
        });
        rooms.iter_mut().for_each(|room| room.from = room.from + before);
        rooms[0].from = from;
        if let Some(profile) = profile {
            let stock = self.stock(|_| true);
            let freed = stock
                .0
                .iter()
                .map(|(_, held)| held.end + before)
                .filter(|time| (from..=until).contains(time));
            let times: std::collections::BTreeSet<_> =
                freed.chain(rooms.iter().map(|room| room.from)).collect();
            let room_at = |from: Time| {
                let then = Proposal { not_before: from, ..proposal.clone() };
                let room = &rooms[rooms.partition_point(|room| room.from <= from) - 1];
                self.place_appointment(&then, Some(profile), earliest)
                    .map_or(closed(from), |_| Room { from, ..room.clone() })
            };
            rooms = times.into_iter().take(Quote::MOST_ROOMS - 1).map(room_at).collect();
        }
        rooms.truncate(Quote::MOST_ROOMS - 1);
        rooms.retain(|room| room.from <= until);
        rooms.push(closed(until + Span(1)));
        let nominal =
            self.policy.pools.iter().find(|pool| pool.name == proposal.pool).map_or(1, |pool| pool.speed);
        Ok(Quote {
            rooms,
            charges: profile.map(|profile| profile.charges).unwrap_or_default(),
            pace: self.batch.survey.paces.get(&proposal.pool).copied().unwrap_or(nominal),
            obstacle: self.place_appointment(proposal, profile, earliest).err(),
        })
    }

    pub(super) fn on_inquiry(
        &mut self,
        from: SiteId,
        id: u64,
        proposal: &Proposal,
        until: Time,
    ) -> Result<(), Dropped> {
        proposal.check()?;
        authorise(
            proposal.consumer() == from && proposal.provider == self.me,
            "a question between other sites",
        )?;
        let quote = match proposal.onward.is_empty() {
            true => Some(self.quote(proposal, until)),
            false => self.pass_question(from, id, proposal, Some(until)).err().map(Err),
        };
        quote.into_iter().for_each(|quote| self.send(from, Message::Quote { id, quote }));
        Ok(())
    }

    /// Whether the reservation that a proposal amends could go on under it. It is booked for the longer of the two.
    fn admit_amendment(&mut self, proposal: &Signed<Proposal>) -> Result<(), Refusal> {
        let never = |reason: &str| Err(Refusal::never("reservation.amendment", reason));
        let is_named = |old: &Signed<Proposal>| {
            proposal.amends().is_some_and(|one| {
                one.last == old.id()
                    && one.longer_by == Span(proposal.duration.0.saturating_sub(old.duration.0))
            })
        };
        let tenancy = self.tenancies.all.get(&proposal.tenancy());
        let Some(tenancy) = tenancy.filter(|one| is_named(&one.proposal) && one.stage.is_confirmed()) else {
            return never("the reservation is over, or has been amended since");
        };
        let (id, old, new) = (tenancy.id, &tenancy.proposal, proposal.shape);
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
            && tenancy.cluster.is_none()
            && new.nodes <= old.shape.nodes
            && new.each.within(old.shape.each);
        if essence(proposal) != essence(old) || proposal.charges().fee > 0 || new != old.shape && !may_shrink
        {
            return never("an amendment only lengthens or shrinks, and a cluster keeps its nodes");
        }
        let core = self.fit_of(proposal).map_or(1, |fit| step(&self.policy.pools[fit.pool]).cpus);
        if new.each.cpus < old.shape.each.cpus && !new.each.cpus.is_multiple_of(core) {
            return never(&format!("the batch system reserves the CPUs of a node in multiples of {core}"));
        }
        if proposal.not_before + proposal.duration <= self.now
            || self.ledger.entry(old.id()).reclaim_at.is_some()
        {
            return never("the reservation would be over already");
        }
        if tenancy.next.is_some() || tenancy.stage == Stage::SettingUp && !is_longer {
            return Err(Refusal::later("reservation.busy", "it is being amended or set up", None));
        }
        self.check_retimed(tenancy, proposal)?;
        self.check_contents(tenancy, proposal)?;
        if is_longer {
            let end = proposal.not_before + proposal.duration + tenancy.after;
            let slot =
                Slot { start: tenancy.slot.start.max(self.now), end, nodes: tenancy.slot.nodes.clone() };
            let fit = self.fit_of_appointment(proposal);
            self.planner.remove(Holder::Tenancy(id));
            let refusal = (!self.planner.calendar().has_room(&fit, &slot))
                .then(|| self.planner.refusal(&fit, end - slot.start, slot.start, None));
            self.book_tenancy(id);
            refusal.map_or(Ok(()), Err)?;
        }
        self.tenancies.all.edit(id).next = Some(proposal.clone());
        self.book_tenancy(id);
        Ok(())
    }
}
