//! A site in the middle of a chain. It grants upstream only what it holds downstream, and passes permits and
//! receipts on without being able to make either. Home and host do all the repeating.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Fit, Slot, check_terms};
use intertie_protocol::{
    Contract, Grant, Hash, Leg, Message, Permit, Progress, Proposal, Refusal, Signed, SiteId, Time, VoId,
    Want, Wish,
};

use super::placement::ANSWER_WITHIN;
use super::prospects::check_term;
use super::timers::Timer;
use super::{Entry, Holder, Site};

/// Proposals, and questions, that wait for the next site's answer.
const MOST_PENDING: usize = 4096;

#[derive(Default)]
pub(super) struct Forwarding {
    /// By the downstream id: the proposal that came, and the one that was made of it.
    pub(super) pending: BTreeMap<Hash, (Signed<Proposal>, Signed<Proposal>)>,
    /// By the upstream id, the downstream one.
    pending_for: BTreeMap<Hash, Hash>,
    /// Upstream contracts that count as open against their agreement.
    unstarted: BTreeSet<Hash>,
    /// By the site that was asked and the number: who wants to know, under which number, and until when.
    questions: BTreeMap<(SiteId, u64), (SiteId, u64, Time)>,
    /// The charters that each site has been sent on its present link.
    pub(super) shown: BTreeMap<SiteId, BTreeMap<VoId, Hash>>,
}

impl Site {
    /// Whether the site's drains and rules let it pass this on.
    fn check_passing(&self, proposal: &Proposal) -> Result<(), Refusal> {
        let (next, hops) = (proposal.onward[0], self.policy.federation.hops);
        if !proposal.is_prepaid() {
            self.check_drain(None, true)?;
        }
        self.check_senders(proposal)?;
        self.check_forward(proposal.vo, next).map_err(|refusal| refusal.at(&self.name_of(next)))?;
        if proposal.hops() > hops {
            return Err(Refusal::never(
                "transit.hops",
                format!("the site joins chains of at most {hops} contracts"),
            ));
        }
        Ok(())
    }

    /// The proposal for the next site, if this one would pass the request on.
    pub(super) fn pass_on(&self, proposal: &Proposal) -> Result<Proposal, Refusal> {
        let (next, upstream) = (proposal.onward[0], self.judge_under_agreement(proposal)?);
        self.check_passing(proposal)?;
        let left = self.planner.calendar().left_until(self.cap_under(upstream), self.now, proposal.end_by());
        if proposal.appointment.is_some() {
            self.check_passage(&self.fit_of_passage(proposal), proposal)?;
        } else if !proposal.shape.total().within(left) {
            let reason = format!("needs {}; the agreement has {left} left", proposal.shape.total());
            return Err(Refusal::later("agreement.at-once", reason, None));
        }
        if self.forwarding.pending.len().max(self.forwarding.questions.len()) >= MOST_PENDING {
            return Err(Refusal::later(
                "transit.busy",
                format!("{MOST_PENDING} requests are passing through"),
                None,
            ));
        }
        let onward = self.unreachable(next).map_or_else(|| self.next_leg(proposal), Err);
        onward.map_err(|refusal| refusal.at(&self.name_of(next)))
    }

    fn next_leg(&self, proposal: &Proposal) -> Result<Proposal, Refusal> {
        let (next, charter) = (proposal.onward[0], self.vos[&proposal.vo].charter());
        if let Some(tenancy) = proposal.within() {
            let whole = self.ledger.reservation(tenancy, self.me).filter(|whole| whole.provider() == next);
            let whole = whole.ok_or(Refusal::never("reservation.over", "the reservation is over"))?;
            return Ok(proposal
                .passed_on(whole.proposal.agreement, 0, Default::default())
                .expect("it names a next site"));
        }
        let offers = self.peers.active_with(next, self.now).filter(|offer| offer.lent_by(next).transit);
        let ways = offers
            .flat_map(|offer| self.ways_under(offer))
            .filter(|way| way.onward() == proposal.onward[1..]);
        let mut legs = ways.map(|way| {
            check_term(way.expires(), proposal.end_by())?;
            check_terms(&way.terms(), proposal.shape, proposal.duration)?;
            let load =
                self.adverts.vacancy((next, way.host), &proposal.pool, self.now).map(|vacancy| vacancy.load);
            // Any more than the upstream rates would be this site's loss; the host decides whether they are enough.
            let price = way.price(way.rule(charter), load.unwrap_or(0))?.zip(proposal.rates, u64::min);
            Ok(proposal.passed_on(Some(way.offer.id()), 0, price).expect("it names a next site"))
        });
        let gone =
            || Err(Refusal::later("transit.way", "no agreement with transit leads that way now", None));
        let first = legs.next().unwrap_or_else(gone);
        first.or_else(|refusal| legs.find_map(Result::ok).ok_or(refusal))
    }

    /// The next site has no other way to learn of the VO.
    fn show_charter(&mut self, site: SiteId, proposal: &Proposal) {
        let shown = self.forwarding.shown.entry(site).or_default().insert(proposal.vo, proposal.charter);
        if shown != Some(proposal.charter)
            && let Some(charter) = self.charter_version(proposal.vo, proposal.charter)
        {
            self.send(site, Message::Charter(charter));
        }
    }

    pub(super) fn forward(&mut self, upstream: Signed<Proposal>) -> Result<(), Refusal> {
        if self.forwarding.pending_for.contains_key(&upstream.id()) {
            return Ok(());
        }
        let proposal = Proposal { nonce: self.rng.u64(..), ..self.pass_on(&upstream)? };
        let (proposal, home) = (self.identity.key.sign(proposal), upstream.path[0]);
        self.book_passage(&upstream);
        self.archive_charter(proposal.vo);
        if proposal.start_by == proposal.permit_by && proposal.appointment.is_none() {
            self.subtract_from_advert(&proposal);
        }
        let patience = ANSWER_WITHIN * upstream.onward.len() as u64;
        self.timers.set(Timer::Passing(proposal.id()), self.now + patience);
        self.forwarding.pending_for.insert(upstream.id(), proposal.id());
        self.forwarding.pending.insert(proposal.id(), (upstream, proposal.clone()));
        self.show_charter(proposal.provider, &proposal);
        let certificate = self.peers.keys.certificates(home).next_back().cloned();
        self.send(proposal.provider, Message::Propose { proposal, certificate });
        Ok(())
    }

    fn fit_of_passage(&self, upstream: &Proposal) -> Fit {
        let caps =
            self.offer_of(upstream).filter(|_| !upstream.is_prepaid()).map(|offer| self.cap_under(offer));
        Fit { caps: Vec::from_iter(caps), ..Fit::new(usize::MAX, upstream.shape) }
    }

    fn slot_of_passage(&self, upstream: &Proposal) -> Slot {
        let start = upstream.appointment.as_ref().map_or(self.now, |_| upstream.not_before.max(self.now));
        Slot { start, end: upstream.end_by().max(start), nodes: vec![] }
    }

    /// For an appointment that takes no node of this site's own.
    pub(super) fn check_passage(&self, fit: &Fit, upstream: &Proposal) -> Result<(), Refusal> {
        let reason = || format!("needs {}; the site may not lend that much more then", fit.shape.total());
        let has_room = self.planner.calendar().has_room(fit, &self.slot_of_passage(upstream));
        has_room.then_some(()).ok_or_else(|| Refusal::later("agreement.at-once", reason(), None))
    }

    /// A job that passes through counts against the upstream agreement for all the time in which it might run.
    pub(super) fn book_passage(&mut self, upstream: &Signed<Proposal>) {
        let Some(agreement) = upstream.agreement else { return };
        let (holder, fit, slot) =
            (Holder::Passing(upstream.id()), self.fit_of_passage(upstream), self.slot_of_passage(upstream));
        match upstream.appointment {
            Some(_) => self.planner.pin(holder, fit, slot),
            None => self.planner.occupy(holder, fit, slot),
        }
        if self.forwarding.unstarted.insert(upstream.id()) {
            *self.ledger.unstarted.entry(agreement).or_default() += 1;
        }
        self.adverts.stale = true;
    }

    /// For an open upstream contract, after a restart or reload.
    pub(super) fn book_passage_again(&mut self, id: Hash) {
        let upstream = self.ledger.entry(id).contract.proposal.clone();
        self.planner.remove(Holder::Passing(id));
        self.book_passage(&upstream);
        if !self.ledger.annotate(id).is_open() {
            self.count_started(&upstream);
        }
        self.watch_provided(id);
    }

    fn count_started(&mut self, upstream: &Signed<Proposal>) {
        let counted = upstream.agreement.filter(|_| self.forwarding.unstarted.remove(&upstream.id()));
        counted.into_iter().for_each(|agreement| *self.ledger.unstarted.entry(agreement).or_default() -= 1);
    }

    pub(super) fn free_passage(&mut self, upstream: &Signed<Proposal>) {
        self.count_started(upstream);
        self.planner.remove(Holder::Passing(upstream.id()));
        self.adverts.stale = true;
    }

    /// When the upstream booking is given up. The contract itself stays open until the host's receipt comes.
    pub(super) fn passage_ends(&self, contract: &Contract) -> Time {
        match self.planner.planned_start(Holder::Passing(contract.id())) {
            None => Time::NEVER,
            Some(_) if contract.permit.is_none() => contract.proposal.permit_by,
            Some(_) => self.surely_over(&contract.proposal),
        }
    }

    fn take_pending(&mut self, downstream: Hash) -> Option<(Signed<Proposal>, Signed<Proposal>)> {
        let (upstream, proposal) = self.forwarding.pending.remove(&downstream)?;
        self.forwarding.pending_for.remove(&upstream.id());
        self.timers.set(Timer::Passing(downstream), Time::NEVER);
        Some((upstream, proposal))
    }

    fn turn_back(&mut self, upstream: &Signed<Proposal>, refusal: Refusal) {
        self.free_passage(upstream);
        self.advertise_afresh(upstream.signer());
        self.send(upstream.signer(), Message::Refuse { contract: upstream.id(), refusal });
    }

    pub(super) fn on_refused_onward(&mut self, downstream: Hash, refusal: Refusal) {
        if let Some((upstream, proposal)) = self.take_pending(downstream) {
            if refusal.rule == "vo.charter" {
                self.forwarding.shown.remove(&proposal.provider);
            }
            self.turn_back(&upstream, refusal.at(&self.name_of(proposal.provider)));
        }
    }

    pub(super) fn give_up_forwarding(&mut self, downstream: Hash) {
        if let Some(next) = self.forwarding.pending.get(&downstream).map(|(_, proposal)| proposal.provider) {
            self.adverts.forget(next);
            self.on_refused_onward(
                downstream,
                Refusal::later("site.silent", "it did not answer in time", None),
            );
            self.disown(next, downstream);
        }
    }

    /// The consumer has walked away from a proposal that this site has not yet granted.
    pub(super) fn on_walked_away(&mut self, from: SiteId, id: Hash) {
        let downstream = self.forwarding.pending_for.get(&id).copied();
        let own = downstream.filter(|downstream| self.forwarding.pending[downstream].0.signer() == from);
        if let Some((upstream, proposal)) = own.and_then(|downstream| self.take_pending(downstream)) {
            self.free_passage(&upstream);
            self.disown(proposal.provider, proposal.id());
        }
    }

    /// For a downstream contract that has just been stored. Both are written in one batch.
    pub(super) fn grant_upstream(&mut self, downstream: Hash) {
        let Some((upstream, _)) = self.take_pending(downstream) else { return };
        // Any of this may have changed while the next site was asked.
        let still_holds = self.agreement_for(&upstream).and_then(|_| {
            self.check_footing(upstream.consumer())?;
            self.check_passing(&upstream)?;
            self.check_account(&upstream)
        });
        if let Err(refusal) = still_holds {
            return self.turn_back(&upstream, refusal);
        }
        let id = upstream.id();
        let entry = self.ledger.edit(downstream);
        entry.upstream = Some(id);
        let Contract { proposal, grant, onward, wholes, .. } = entry.contract.clone();
        let onward = [Leg { proposal, grant }].into_iter().chain(onward).collect();
        let grant = self.identity.key.sign(Grant {
            contract: id,
            issued: self.now,
            downstream: Some(downstream),
            hosts: String::new(),
        });
        self.enter_provided(Entry::new(Contract { onward, wholes, ..Contract::new(upstream, grant) }));
        self.watch_provided(id);
    }

    /// With a permit that has been checked. One that comes after the booking was given up goes no further.
    pub(super) fn pass_want(&mut self, want: Want, permit: Option<Signed<Permit>>) {
        let Contract { onward, proposal, permit: known, .. } = &self.ledger.entry(want.contract).contract;
        let (downstream, next) = (onward[0].proposal.id(), onward[0].proposal.provider);
        // A restored site gets its two contracts from two ledgers, and only the upstream one may hold the permit.
        let permit =
            permit.or(known.clone().filter(|_| self.ledger.entry(downstream).contract.permit.is_none()));
        let in_time = self.now < proposal.permit_by
            && self.planner.planned_start(Holder::Passing(want.contract)).is_some();
        if permit.is_some() && in_time {
            self.ledger.edit(want.contract).contract.permit = permit.clone();
            self.ledger.edit(downstream).contract.permit = permit;
            self.watch_provided(want.contract);
        }
        let permit = self.ledger.entry(downstream).contract.permit.clone();
        let wish = if in_time || permit.is_some() { want.wish } else { Wish::Cancel };
        self.send_wish(next, Want { contract: downstream, permit, wish, ..want });
    }

    /// After a restore, a contract may have ended before the one that backs it.
    fn is_passing(&self, upstream: Hash) -> bool {
        self.ledger.get(upstream).is_some_and(|live| live.entry.contract.receipt.is_none())
    }

    pub(super) fn pass_progress(&mut self, upstream: Hash, progress: Progress) {
        if !self.is_passing(upstream) {
            return;
        }
        if matches!(progress, Progress::Running(_) | Progress::Noticed(..)) {
            self.count_started(&self.ledger.entry(upstream).contract.proposal.clone());
        }
        self.ledger.annotate(upstream).progress = Some(progress);
        self.report(upstream);
    }

    /// For a downstream contract that has just got its receipt.
    pub(super) fn pass_receipt(&mut self, downstream: Hash, upstream: Hash) {
        if !self.is_passing(upstream) {
            return;
        }
        let Contract { original, receipt, .. } = self.ledger.entry(downstream).contract.clone();
        let original = original.or(receipt).expect("it has a receipt");
        self.free_passage(&self.ledger.entry(upstream).contract.proposal.clone());
        self.ledger.edit(upstream).contract.original = Some(original.clone());
        self.sign_receipt(upstream, original.permit, original.outcome.clone());
    }

    /// With `until`, it is an inquiry.
    pub(super) fn pass_question(
        &mut self,
        from: SiteId,
        id: u64,
        proposal: &Proposal,
        until: Option<Time>,
    ) -> Result<(), Refusal> {
        let now = self.now;
        self.forwarding.questions.retain(|_, (.., until)| *until > now);
        let (proposal, number) = (self.pass_on(proposal)?, self.rng.u64(..));
        self.forwarding.questions.insert((proposal.provider, number), (from, id, now + ANSWER_WITHIN));
        self.show_charter(proposal.provider, &proposal);
        let (next, id, proposal) = (proposal.provider, number, Box::new(proposal));
        self.send(
            next,
            match until {
                Some(until) => Message::Inquire { id, proposal, until },
                None => Message::Ask { id, proposal },
            },
        );
        Ok(())
    }

    /// For a question that this site has passed on: who wants to know, and under which number.
    pub(super) fn take_question(&mut self, from: SiteId, id: u64) -> Option<(SiteId, u64)> {
        self.forwarding.questions.remove(&(from, id)).map(|(asker, id, _)| (asker, id))
    }

    /// Whether the answer was to a question that this site had passed on.
    pub(super) fn pass_answer(&mut self, from: SiteId, id: u64, refusal: &Option<Refusal>) -> bool {
        let Some((asker, id)) = self.take_question(from, id) else { return false };
        let refusal = refusal.clone().map(|refusal| refusal.at(&self.name_of(from)));
        self.send(asker, Message::Answer { id, refusal });
        true
    }

    /// The counts of open contracts are made anew in a reload.
    pub(super) fn book_pending_again(&mut self) {
        self.forwarding.unstarted.clear();
        let pending: Vec<_> =
            self.forwarding.pending.values().map(|(upstream, _)| upstream.clone()).collect();
        pending.iter().for_each(|upstream| self.book_passage(upstream));
    }
}
