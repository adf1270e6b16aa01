//! A reservation at the site that owns its nodes: a pool of its own from its start to its end, with a set-up before
//! and a teardown after if it has a profile.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Fit, Planner, Slot};
use intertie_protocol::{Ending, Hash, Outcome, Pool, Progress, Proposal, Refusal, Signed, Span, Time, Wish};

use super::profiles::Cluster;
use super::table::Table;
use super::timers::Timer;
use super::{Holder, Output, Site};

/// That a site hosts at once, past ones aside.
const MOST_TENANCIES: usize = 100_000;
/// For the driver to report on hooks whose time is up.
const REPORT_WITHIN: Span = Span::minutes(1);
/// Stands for "until the admin has seen to it".
const HELD_BACK_FOR: Span = Span::days(3650);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tenancy {
    /// That of its first contract.
    pub id: Hash,
    /// Of the contract in force.
    pub proposal: Signed<Proposal>,
    /// Of an amendment that is granted, and lacks its permit.
    pub next: Option<Signed<Proposal>>,
    /// From its set-up on. Its end is `after` past that of its contract.
    pub slot: Slot,
    pub after: Span,
    /// How many reservations it lies within.
    pub depth: u8,
    pub stage: Stage,
    /// Since when the contract in force is charged.
    pub opened: Option<Time>,
    pub cluster: Option<Cluster>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It lacks its permit.
    Granted,
    Booked,
    SettingUp,
    /// It has its nodes, and waits for its start.
    Ready,
    Open,
    /// It waits for what is in it to end, and has had its nodes or not.
    Closing {
        ending: Ending,
        note: String,
        has_begun: bool,
    },
    /// Its contract has ended. The hooks have until then.
    TearingDown(Time),
    /// Its teardown has failed, for this reason.
    HeldBack(String),
    Over,
}

impl Stage {
    /// Whether it has its nodes.
    pub fn has_begun(&self) -> bool {
        !matches!(self, Self::Granted | Self::Booked | Self::Closing { has_begun: false, .. } | Self::Over)
    }

    /// Whether anything may go into it.
    pub(super) fn is_confirmed(&self) -> bool {
        matches!(self, Self::Booked | Self::SettingUp | Self::Ready | Self::Open)
    }
}

impl Tenancy {
    pub fn end(&self) -> Time {
        self.proposal.not_before + self.proposal.duration
    }

    /// Of its contracts, the one that needs more.
    pub(super) fn widest(&self) -> &Signed<Proposal> {
        self.next.as_ref().filter(|next| next.duration > self.proposal.duration).unwrap_or(&self.proposal)
    }

    pub(super) fn booking(&self) -> Slot {
        let end = match self.stage {
            Stage::TearingDown(until) => until,
            Stage::HeldBack(_) => self.slot.start + HELD_BACK_FOR,
            _ => self.widest().not_before + self.widest().duration + self.after,
        };
        Slot { end: end.max(self.slot.start), ..self.slot.clone() }
    }
}

/// The nodes that a reservation has, as a pool.
pub(super) fn pool_of(proposal: &Proposal) -> Pool {
    Pool::plain(proposal.pool.clone(), proposal.shape)
}

#[derive(Default)]
pub(super) struct Tenancies {
    pub(super) all: Table<Hash, Tenancy>,
    /// Those that have a profile.
    pub(super) clusters: BTreeSet<Hash>,
    /// Of those that have had anything in them.
    pub(super) planners: BTreeMap<Hash, Planner<Holder>>,
    /// Each with an open contract that is within it.
    contents: BTreeSet<(Hash, Hash)>,
}

impl Tenancies {
    pub(super) fn with_planner<T>(&self, id: Hash, ask: impl FnOnce(&Planner<Holder>) -> T) -> T {
        match self.planners.get(&id) {
            Some(planner) => ask(planner),
            None => ask(&Planner::new(&[pool_of(&self.all[&id].proposal)], 0)),
        }
    }

    pub(super) fn planner_mut(&mut self, id: Hash) -> &mut Planner<Holder> {
        self.planners.entry(id).or_insert_with(|| Planner::new(&[pool_of(&self.all[&id].proposal)], 0))
    }

    pub(super) fn contracts_within(&self, id: Hash) -> impl Iterator<Item = Hash> {
        self.contents.range((id, Hash([0; 32]))..=(id, Hash([u8::MAX; 32]))).map(|(_, contract)| *contract)
    }

    pub(super) fn enter(&mut self, proposal: &Signed<Proposal>) {
        self.contents.extend(proposal.within().map(|whole| (whole, proposal.id())));
    }

    pub(super) fn leave(&mut self, proposal: &Signed<Proposal>) {
        proposal.within().map(|whole| self.contents.remove(&(whole, proposal.id())));
    }
}

impl Site {
    /// Those that are not over.
    pub fn tenancies(&self) -> impl Iterator<Item = &Tenancy> {
        self.tenancies.all.values().filter(|tenancy| tenancy.stage != Stage::Over)
    }

    pub fn tenancy(&self, id: Hash) -> Option<&Tenancy> {
        self.tenancies.all.get(&id).filter(|tenancy| tenancy.stage != Stage::Over)
    }

    /// The one that has the nodes from the site itself.
    pub(super) fn outermost(&self, proposal: &Proposal) -> Option<&Tenancy> {
        let around = |part: &Proposal| self.tenancies.all.get(&part.within()?);
        std::iter::successors(around(proposal), |whole| around(&whole.proposal)).last()
    }

    pub(super) fn check_tenancies(&self) -> Result<(), Refusal> {
        let full = || {
            Refusal::later("reservation.count", format!("the site has {MOST_TENANCIES} reservations"), None)
        };
        (self.tenancies.all.len() < MOST_TENANCIES).then_some(()).ok_or_else(full)
    }

    pub(super) fn found_tenancy(
        &mut self,
        proposal: &Signed<Proposal>,
        slot: Slot,
        after: Span,
        cluster: Option<Cluster>,
    ) {
        let (id, depth) =
            (proposal.id(), proposal.within().map_or(0, |whole| self.tenancies.all[&whole].depth + 1));
        self.tenancies.clusters.extend(cluster.as_ref().map(|_| id));
        let (proposal, stage) = (proposal.clone(), Stage::Granted);
        self.tenancies.all.insert(
            id,
            Tenancy { id, proposal, next: None, slot, after, depth, stage, opened: None, cluster },
        );
        self.book_tenancy(id);
    }

    /// Hooks that a crash may have cut short are asked for again, and the driver says what became of them.
    pub(super) fn restore_tenancy(&mut self, tenancy: Tenancy) {
        let id = tenancy.id;
        if tenancy.cluster.is_some() {
            self.tenancies.clusters.insert(id);
            match tenancy.stage {
                Stage::SettingUp | Stage::Ready | Stage::Open => {
                    self.emit(Output::SetUp(tenancy.clone().into()))
                }
                Stage::TearingDown(_) => self.emit(Output::TearDown(tenancy.clone().into())),
                _ => {}
            }
        }
        self.tenancies.all.restore(id, tenancy);
        self.book_tenancy(id);
    }

    pub(super) fn book_tenancy(&mut self, id: Hash) {
        let tenancy = &self.tenancies.all[&id];
        let (mut proposal, slot, stage) =
            (Proposal::clone(tenancy.widest()), tenancy.booking(), tenancy.stage.clone());
        if let Stage::HeldBack(_) = stage {
            proposal.agreement = None;
        }
        self.planner.remove(Holder::Passing(id));
        if let Some(fit) = self.fit_of_sublet(&proposal) {
            self.planner.pin(Holder::Passing(id), fit, Slot { nodes: vec![], ..slot.clone() });
        }
        let may_start = stage == Stage::Booked && !self.awaits_units(&self.tenancies.all[&id]);
        self.rebook(Holder::Tenancy(id), &proposal, slot, may_start, stage.has_begun());
        self.stir_tenancy(id);
    }

    pub(super) fn stir_tenancy(&mut self, id: Hash) {
        self.timers.set(Timer::Tenancy(id), self.now);
    }

    fn set_stage(&mut self, id: Hash, stage: Stage) {
        self.tenancies.all.edit(id).stage = stage;
        self.book_tenancy(id);
    }

    /// For a reservation's contract that has just got its permit.
    pub(super) fn confirm_reservation(&mut self, id: Hash) {
        let proposal = self.ledger.entry(id).contract.proposal.clone();
        self.count_out(id);
        self.ledger.annotate(id).progress = Some(Progress::Queued(proposal.not_before));
        self.watch_provided(id);
        if proposal.amends().is_none() {
            return self.set_stage(id, Stage::Booked);
        }
        let tenancy = self.tenancies.all.edit(proposal.tenancy());
        let (old, started) = (std::mem::replace(&mut tenancy.proposal, proposal.clone()), tenancy.opened);
        (tenancy.next, tenancy.opened) = (None, started.map(|_| self.now));
        tenancy.slot.nodes.truncate(proposal.shape.nodes as usize);
        if started.is_some() {
            self.ledger.annotate(id).progress = Some(Progress::Running(self.now));
        }
        self.book_tenancy(proposal.tenancy());
        self.book_contents_again(proposal.tenancy());
        if proposal.duration <= old.duration && self.has_queue(&proposal.pool) {
            self.reserve_nodes(id);
        }
        self.close(old.id(), Outcome { started, ..Outcome::bare(Ending::Amended, self.now, "") });
    }

    fn book_contents_again(&mut self, id: Hash) {
        self.tenancies.planners.remove(&id);
        for contract in self.tenancies.contracts_within(id).collect::<Vec<_>>() {
            match self.tenancies.all.contains_key(&contract) {
                true => self.book_tenancy(contract),
                false => self.book_appointment(contract),
            }
        }
    }

    /// Whether all that is in a reservation would still fit under another contract.
    pub(super) fn check_contents(&self, tenancy: &Tenancy, proposal: &Proposal) -> Result<(), Refusal> {
        let (mut planner, nodes) = (Planner::new(&[pool_of(proposal)], 0), &tenancy.slot.nodes);
        for contract in self.tenancies.contracts_within(tenancy.id) {
            let (entry, inner) = (self.ledger.entry(contract), self.tenancies.all.get(&contract));
            let (part, slot) =
                (&entry.contract.proposal, entry.booked.clone().or(inner.map(Tenancy::booking)));
            let mut slot = slot.expect("an appointment is booked with its grant");
            slot.nodes.iter_mut().for_each(|node| *node = nodes.partition_point(|own| own < node) as u32);
            let (fit, end) = (Fit::new(0, part.shape), part.not_before + part.duration);
            if end > proposal.not_before + proposal.duration || !planner.calendar().has_room(&fit, &slot) {
                let reason =
                    format!("a job or sublet in it has {} CPUs until {end:.0}", part.shape.total().cpus);
                return Err(Refusal::later("reservation.used", reason, None));
            }
            planner.pin(contract, fit, slot);
        }
        Ok(())
    }

    /// Its nodes are free, and its time has come.
    pub(super) fn begin_tenancy(&mut self, id: Hash) {
        let tenancy = &self.tenancies.all[&id];
        match &tenancy.cluster {
            None => self.set_stage(id, Stage::Ready),
            Some(_) if self.awaits_units(tenancy) => self.book_tenancy(id),
            Some(_) => {
                self.set_stage(id, Stage::SettingUp);
                self.emit(Output::SetUp(self.tenancies.all[&id].clone().into()));
            }
        }
    }

    pub(super) fn on_set_up(&mut self, id: Hash, result: Result<(), String>) {
        match (self.tenancies.all.get(&id).map(|tenancy| &tenancy.stage), result) {
            (Some(Stage::SettingUp), Ok(())) => self.set_stage(id, Stage::Ready),
            (Some(Stage::SettingUp | Stage::Ready), Err(cause)) => {
                self.wind_up(id, Ending::NotStarted, &format!("its set-up failed: {cause}"))
            }
            (Some(Stage::Open), Err(cause)) => self.wind_up(id, Ending::Lost, &cause),
            _ => {}
        }
    }

    pub(super) fn on_torn_down(&mut self, id: Hash, result: Result<(), String>) {
        if self
            .tenancies
            .all
            .get(&id)
            .is_some_and(|one| matches!(one.stage, Stage::TearingDown(_) | Stage::HeldBack(_)))
        {
            match result {
                Ok(()) => self.vacate(id),
                Err(cause) => {
                    self.set_stage(id, Stage::HeldBack(cause));
                    // Those that were planned on its nodes would wait for them, and be offered to nobody.
                    self.enter_load();
                    self.turn_out_firm_guests(id);
                    self.queue.worth_offering = true;
                }
            }
        }
    }

    /// A firm job cannot move to other nodes. One whose nodes have been taken would wait for them in vain, and keep the
    /// jobs that are planned after it waiting too.
    fn turn_out_firm_guests(&mut self, held_back: Hash) {
        let taken = &self.tenancies.all[&held_back];
        let has_lost_nodes = |entry: &&super::Entry| {
            let (contract, proposal) = (&entry.contract, &entry.contract.proposal);
            let is_waiting =
                entry.slot.is_none() && contract.receipt.is_none() && proposal.appointment.is_none();
            let is_overbooked = || {
                let (fit, slot) = (self.fit_of(proposal)?, self.planner.slot(self.holder(contract))?);
                let is_taken =
                    |node: &&u32| proposal.pool == taken.proposal.pool && taken.slot.nodes.contains(node);
                Some(
                    slot.nodes
                        .iter()
                        .filter(is_taken)
                        .any(|node| self.planner.calendar().is_overbooked(fit.pool, *node, slot)),
                )
            };
            proposal.host() == self.me
                && is_waiting
                && self.needs_reservation(proposal)
                && is_overbooked() == Some(true)
        };
        let lost: Vec<_> =
            self.live_entries().filter(has_lost_nodes).map(|entry| entry.contract.id()).collect();
        for id in lost {
            self.close_unstarted(id, "its nodes are held back after a failed teardown");
        }
    }

    /// Tries a held-back cluster's teardown again, or takes its admin's word that its nodes are clean.
    pub fn release_cluster(&mut self, now: Time, id: Hash, is_clean: bool) -> Result<(), Refusal> {
        self.set_time(now);
        if !self.tenancy(id).is_some_and(|tenancy| matches!(tenancy.stage, Stage::HeldBack(_))) {
            return Err(Refusal::never("cluster.stage", "only a cluster that is held back can be released"));
        }
        if is_clean {
            self.vacate(id)
        } else {
            self.tear_down(id)
        }
        Ok(())
    }

    /// A consumer's wish, for the contract in force. Only a cancel ends a reservation that is open.
    pub(super) fn obey_for_reservation(&mut self, proposal: &Signed<Proposal>, wish: Wish) {
        let id = proposal.tenancy();
        match self.tenancies.all[&id].stage {
            _ if wish == Wish::Run => {}
            Stage::Open if wish != Wish::Cancel => {}
            Stage::Booked => self.wind_up(id, Ending::NotStarted, ""),
            _ => {
                self.ledger.edit(proposal.id()).wish = Wish::Cancel;
                self.wind_up(id, Ending::Cancelled, "");
            }
        }
    }

    /// Does nothing to one that is closing already.
    pub(super) fn wind_up(&mut self, id: Hash, ending: Ending, note: &str) {
        let stage = &self.tenancies.all[&id].stage;
        if stage.is_confirmed() {
            self.set_stage(id, Stage::Closing { ending, note: note.into(), has_begun: stage.has_begun() });
        }
    }

    /// For a reservation's contract that has been closed without its permit.
    pub(super) fn on_reservation_lapsed(&mut self, proposal: &Signed<Proposal>) {
        let id = proposal.tenancy();
        if proposal.amends().is_none() {
            return self.vacate(id);
        }
        self.tenancies.all.edit(id).next = None;
        self.book_tenancy(id);
        if self.needs_reservation(proposal) {
            self.reserve_nodes(self.tenancies.all[&id].proposal.id());
        }
    }

    pub(super) fn review_tenancy(&mut self, id: Hash) {
        let Some(tenancy) = self.tenancy(id) else { return };
        let (contract, start) = (tenancy.proposal.id(), tenancy.proposal.not_before);
        let notice = self.ledger.get(contract).and_then(|live| live.entry.reclaim_at).unwrap_or(Time::NEVER);
        let set_up_by = tenancy.cluster.as_ref().map(|cluster| cluster.setup.end);
        let due = match tenancy.stage {
            Stage::Granted | Stage::HeldBack(_) | Stage::Over => Time::NEVER,
            Stage::Booked => set_up_by.unwrap_or(tenancy.end()),
            Stage::SettingUp => set_up_by.unwrap_or(start).max(self.opened) + REPORT_WITHIN,
            Stage::Ready => start,
            Stage::Open => tenancy.end().min(notice),
            Stage::Closing { .. } => self.now,
            Stage::TearingDown(until) => {
                until.max(self.opened + tenancy.cluster.as_ref().map_or(Span::ZERO, |one| one.teardown))
                    + REPORT_WITHIN
            }
        };
        match tenancy.stage.clone() {
            Stage::Open if due > self.now => {
                while let Some((holder, ..)) =
                    self.tenancies.planners.get_mut(&id).and_then(|one| one.take_due(self.now))
                {
                    self.start_appointment(holder);
                }
                let next = self.tenancies.planners.get(&id).and_then(|planner| planner.next_start(self.now));
                self.timers.set(Timer::Tenancy(id), next.map_or(due, |next| next.min(due)));
            }
            _ if due > self.now => self.timers.set(Timer::Tenancy(id), due),
            Stage::Booked => {
                self.wind_up(id, Ending::NotStarted, "its nodes or resources were not free in time")
            }
            Stage::SettingUp => self.on_set_up(id, Err("it did not report in time".into())),
            Stage::Ready if tenancy.end() <= self.now => {
                self.wind_up(id, Ending::NotStarted, "its time had passed")
            }
            Stage::Ready => {
                self.tenancies.all.edit(id).opened = Some(self.now);
                self.set_stage(id, Stage::Open);
                self.on_started(contract, self.now);
            }
            Stage::Open if notice < tenancy.end() => self.wind_up(id, Ending::Preempted, ""),
            Stage::Open => self.wind_up(id, Ending::Elapsed, ""),
            Stage::Closing { ending, note, has_begun } => self.clear_out(id, ending, &note, has_begun),
            Stage::TearingDown(_) => self.on_torn_down(id, Err("it did not report in time".into())),
            Stage::Granted | Stage::HeldBack(_) | Stage::Over => {}
        }
    }

    /// The receipt comes once nothing runs in it. Whatever ends there has it looked at again.
    fn clear_out(&mut self, id: Hash, ending: Ending, note: &str, has_begun: bool) {
        const OVER: &str = "its reservation is over";
        if let Some(next) = self.tenancies.all[&id].next.as_ref().map(Signed::id) {
            self.close_unstarted(next, OVER);
        }
        for contract in self.tenancies.contracts_within(id).collect::<Vec<_>>() {
            let entry = self.ledger.entry(contract);
            match self.tenancies.all.get(&contract).map(|inner| (&inner.stage, inner.end())) {
                Some((Stage::Open, end)) if end <= self.now => self.wind_up(contract, Ending::Elapsed, ""),
                Some((Stage::Open, _)) => {
                    self.ledger.edit(contract).wish = Wish::Cancel;
                    self.wind_up(contract, Ending::Cancelled, OVER)
                }
                Some(_) if entry.contract.permit.is_some() => {
                    self.wind_up(contract, Ending::NotStarted, OVER)
                }
                _ if entry.slot.is_none() => self.close_unstarted(contract, OVER),
                _ => drop(self.obey(contract, Wish::Cancel)),
            }
        }
        if self.tenancies.contracts_within(id).next().is_some() {
            return;
        }
        let tenancy = &self.tenancies.all[&id];
        let outcome =
            Outcome { started: tenancy.opened, ..Outcome::bare(ending, self.now.min(tenancy.end()), note) };
        let (contract, is_built) = (tenancy.proposal.id(), has_begun && tenancy.cluster.is_some());
        if is_built {
            self.tear_down(id)
        } else {
            self.vacate(id)
        }
        self.close(contract, outcome);
    }

    fn tear_down(&mut self, id: Hash) {
        let takes = self.tenancies.all[&id].cluster.as_ref().map_or(Span::ZERO, |cluster| cluster.teardown);
        self.set_stage(id, Stage::TearingDown(self.now + takes));
        self.emit(Output::TearDown(self.tenancies.all[&id].clone().into()));
    }

    fn vacate(&mut self, id: Hash) {
        let tenancy = self.tenancies.all.edit(id);
        tenancy.stage = Stage::Over;
        let proposal = tenancy.proposal.clone();
        self.unbook(Holder::Tenancy(id), &proposal);
        self.planner.remove(Holder::Passing(id));
        self.tenancies.planners.remove(&id);
        self.timers.set(Timer::Tenancy(id), Time::NEVER);
        self.queue.worth_planning = true;
        if proposal.within().is_none() && self.has_queue(&proposal.pool) {
            self.emit(Output::Purge(id));
        }
        if self.tenancies.clusters.remove(&id) {
            let waiting = self
                .tenancies
                .clusters
                .iter()
                .filter(|other| self.tenancies.all[other].stage == Stage::Booked);
            waiting.copied().collect::<Vec<_>>().into_iter().for_each(|other| self.book_tenancy(other));
        }
    }
}
