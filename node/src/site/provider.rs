//! The provider's side of a contract, up to the launch: admission, the grant, and the consumer's wishes.

use std::cmp::Reverse;

use intertie_policy::{Cap, Fit, Need, check_guest, check_inputs, guest_caps, rates};
use intertie_protocol::{
    Contract, Grant, Hash, Message, Offer, Progress, Proposal, Refusal, Signed, SiteId, Status, Time, Want,
    Wish, Work,
};

use super::interface::authorise;
use super::ledger::{RETENTION, time_for_permit};
use super::prospects::check_term;
use super::rules::check_all;
use super::timers::Timer;
use super::{Dropped, Entry, Holder, Output, Site};

/// A receipt stays in memory until it is countersigned.
const MOST_UNSETTLED: u32 = 16_384;

impl Site {
    pub(super) fn holder(&self, contract: &Contract) -> Holder {
        self.holder_of(&contract.proposal, contract.grant.issued)
    }

    fn holder_of(&self, proposal: &Signed<Proposal>, granted: Time) -> Holder {
        Holder::Contract(
            Reverse(self.site_rule(proposal.vo).map_or(0, |rule| rule.priority)),
            granted,
            proposal.id(),
        )
    }

    pub(super) fn on_propose(&mut self, from: SiteId, proposal: Signed<Proposal>) -> Result<(), Dropped> {
        let id = proposal.id();
        authorise(
            proposal.signer() == from && proposal.provider == self.me,
            "a proposal between other sites",
        )?;
        if let Some(entry) = self.entry(id) {
            self.send_status(&entry);
            return Ok(());
        }
        self.peers.keys.verify(&proposal, from)?;
        let newest = self.peers.keys.certificates(from).next_back().map(|certificate| certificate.serial);
        authorise(newest == Some(proposal.key_serial()), "a key that has been replaced")?;
        self.advertise_afresh(from);
        if let Err(refusal) = self.admit(&proposal) {
            let vouches = |charter: &Signed<intertie_protocol::Charter>| charter.vouchers.contains(&from);
            if refusal.rule == "vo.charter" && self.charter(proposal.vo).is_some_and(vouches) {
                self.send_charter(from, proposal.vo);
            }
            self.send(from, Message::Refuse { contract: id, refusal });
            return Ok(());
        }
        self.grant(proposal);
        self.await_permit(id);
        self.report(id);
        Ok(())
    }

    pub(super) fn grant(&mut self, proposal: Signed<Proposal>) {
        let grant =
            self.identity.key.sign(Grant { contract: proposal.id(), issued: self.now, downstream: None });
        self.archive_charter(proposal.vo);
        self.ledger.insert(Entry::new(Contract::new(proposal, grant)));
    }

    /// Books the proposal, or says why not.
    fn admit(&mut self, proposal: &Signed<Proposal>) -> Result<(), Refusal> {
        let need = self.judge(proposal.signer(), proposal)?;
        // A window that closes with the permit's asks for a start now.
        let latest = if proposal.start_by == proposal.permit_by { self.now } else { proposal.start_by };
        self.book(self.holder_of(proposal, self.now), proposal, need, latest)
    }

    /// Every rule but that there is room.
    pub(super) fn judge(&self, consumer: SiteId, proposal: &Proposal) -> Result<Need, Refusal> {
        let agreement =
            self.peers.agreements_with(consumer).find(|known| Some(known.id()) == proposal.agreement);
        // The proposal may have overtaken the answer to a join.
        let unknown = || Refusal::later("agreement.unknown", "the site does not hold that agreement", None);
        let offer = &agreement.ok_or_else(unknown)?.offer;
        let terms = offer.lent_by(self.me);
        check_term(offer.expires, proposal.end_by())?;
        self.check_form(consumer, proposal, offer)?;
        self.check_charter(proposal)?;
        let need = self.welcome(proposal)?;
        if !rates(&self.own_rule(proposal.vo, consumer), terms)?.within(proposal.rates) {
            return Err(Refusal::later("site.price", "the site's price for the VO has risen", None));
        }
        if self.ledger.unstarted.get(&offer.id()).copied().unwrap_or(0) >= terms.open_contracts {
            let reason =
                format!("the agreement allows {} contracts that have not started", terms.open_contracts);
            return Err(Refusal::later("agreement.open-contracts", reason, None));
        }
        if self.ledger.unsettled.get(&consumer).is_some_and(|count| *count >= MOST_UNSETTLED) {
            let reason = format!("{MOST_UNSETTLED} receipts are waiting for their countersignature");
            return Err(Refusal::later("ledger.unsettled", reason, None));
        }
        Ok(need)
    }

    /// The rules that the admin can change, which a guest must still meet when it starts.
    pub(super) fn welcome(&self, proposal: &Proposal) -> Result<Need, Refusal> {
        let fit =
            self.fit_of(proposal).ok_or_else(|| Refusal::never("pool.none", "the site has no such pool"))?;
        let (pool, Proposal { vo, shape, duration, .. }) = (&self.policy.pools[fit.pool], proposal);
        if let Some(agreement) = proposal.agreement.and_then(|id| self.peers.agreements.get(&id)) {
            check_guest(pool, agreement.offer.lent_by(self.me), *vo, *shape, *duration)?;
        }
        check_all(
            &self.own_rule(*vo, proposal.path[0]),
            (&proposal.group, &proposal.user),
            pool,
            *shape,
            *duration,
        )?;
        Ok(Need { fits: vec![fit], duration: *duration, not_before: proposal.not_before })
    }

    fn check_form(
        &self,
        consumer: SiteId,
        proposal: &Proposal,
        offer: &Signed<Offer>,
    ) -> Result<(), Refusal> {
        let terms = offer.lent_by(self.me);
        let never = |rule, reason: &str| Err(Refusal::never(rule, reason));
        let Some(Work { inputs, output_limit, retention, .. }) = proposal.work else {
            return never("request.reservation", "the site takes no reservations");
        };
        if proposal.path != [consumer] {
            return never("agreement.transit", "the site takes no forwarded jobs");
        }
        if !terms.allow(proposal.rates, proposal.preemptible) {
            return never("agreement.rates", "the rates or preemption are outside the agreement's");
        }
        check_inputs(inputs.map_or(0, |inputs| inputs.size), self.policy.input_limit)?;
        if output_limit > self.policy.output_limit || retention > RETENTION {
            return never("files.output", "the job may leave more, or for longer, than the site keeps");
        }
        if proposal.permit_by <= self.now
            || proposal.permit_by > self.now + offer.skew * 2 + time_for_permit(inputs)
        {
            let reason =
                format!("the proposal is stale, or the two sites' clocks differ by more than {}", offer.skew);
            return Err(Refusal::later("site.clock", reason, None));
        }
        if proposal.start_by > proposal.permit_by + self.policy.longest_wait * 2 {
            let reason = format!("the site books at most {} ahead", self.policy.longest_wait * 2);
            return Err(Refusal::later("request.ahead", reason, None));
        }
        Ok(())
    }

    /// `None` if the config no longer has the pool.
    pub(super) fn fit_of(&self, proposal: &Proposal) -> Option<Fit> {
        let (index, pool) =
            self.policy.pools.iter().enumerate().find(|(_, pool)| pool.name == proposal.pool)?;
        let caps = proposal
            .agreement
            .map(|id| guest_caps(index, pool, proposal.duration).chain([Cap::Agreement(id)]));
        let mut fit = self.fit_for(proposal.vo, index, proposal.shape);
        fit.caps.extend(caps.into_iter().flatten());
        Some(fit)
    }

    pub(super) fn book(
        &mut self,
        holder: Holder,
        proposal: &Proposal,
        need: Need,
        latest: Time,
    ) -> Result<(), Refusal> {
        self.planner.admit(holder, need, proposal.permit_by, latest, self.now)?;
        self.adverts.stale = true;
        if let Some(agreement) = proposal.agreement {
            *self.ledger.unstarted.entry(agreement).or_default() += 1;
        }
        Ok(())
    }

    pub(super) fn await_permit(&mut self, id: Hash) {
        let contract = &self.ledger.entry(id).contract;
        let inputs = contract.proposal.work.and_then(|work| work.inputs);
        if let Some(inputs) = inputs {
            self.emit(Output::Stage { contract: id, from: contract.consumer(), inputs });
        }
        self.ledger.annotate(id).progress =
            Some(if inputs.is_some() { Progress::Staging } else { Progress::Ready });
        self.watch_provided(id);
    }

    pub(super) fn on_staged(&mut self, id: Hash, result: Result<(), String>) {
        if self.ledger.get(id).is_none_or(|live| live.progress != Some(Progress::Staging)) {
            return;
        }
        if let Err(cause) = result {
            return self.close_unstarted(id, &cause);
        }
        self.ledger.annotate(id).progress = Some(Progress::Ready);
        self.report(id);
    }

    pub(super) fn on_want(&mut self, from: SiteId, want: Want) -> Result<(), Dropped> {
        let id = want.contract;
        let Some(Entry { contract, .. }) = self.entry(id) else {
            self.advertise_afresh(from);
            self.send(from, Message::Unknown { contract: id });
            return Ok(());
        };
        authorise(
            contract.consumer() == from && contract.provider() == self.me,
            "a wish for another's contract",
        )?;
        if contract.received.is_some() {
            return Ok(());
        }
        let permit = want.permit.filter(|_| contract.permit.is_none());
        permit.iter().try_for_each(|permit| contract.verify_permit(permit, &self.peers.keys))?;
        if let Some(received) = want.received {
            contract.verify_received(&received, &self.peers.keys)?;
            self.ledger.edit(id).contract.permit = contract.permit.or(permit);
            self.settle(id, received);
            return Ok(());
        }
        let ready = self.ledger.annotate(id).progress == Some(Progress::Ready);
        if let (Some(permit), Some(task), Wish::Run) = (permit, want.task, want.wish)
            && ready
            && self.now < contract.proposal.permit_by
        {
            task.check()?;
            authorise(
                contract.proposal.work.is_some_and(|work| work.task == task.hash()),
                "another contract's task",
            )?;
            let entry = self.ledger.edit(id);
            (entry.contract.permit, entry.task) = (Some(permit), Some(task));
            self.confirm(id);
            // A job that starts at once is reported when it has.
            if self.planner.planned_start(self.holder(&contract)) <= Some(self.now) {
                return Ok(());
            }
        }
        if contract.receipt.is_some() || !self.obey(id, want.wish) {
            self.report(id);
        }
        Ok(())
    }

    pub(super) fn confirm(&mut self, id: Hash) {
        self.planner.confirm(self.holder(&self.ledger.entry(id).contract), self.now);
        self.adverts.stale = true;
        self.ledger.annotate(id).progress = Some(Progress::Queued(self.now));
        self.watch_provided(id);
    }

    /// Whether that ended the contract on the spot.
    pub(super) fn obey(&mut self, id: Hash, wish: Wish) -> bool {
        let entry = self.ledger.entry(id);
        if wish != Wish::Run && entry.slot.is_none() {
            self.close_unstarted(id, "");
            return true;
        }
        if wish == Wish::Cancel && entry.wish != Wish::Cancel {
            self.ledger.edit(id).wish = Wish::Cancel;
            self.emit(Output::Stop(id));
        }
        if wish == Wish::Reclaim {
            self.give_notice(id);
        }
        false
    }

    /// Tells the consumer where the contract stands, and keeps repeating a receipt until it is countersigned.
    pub(super) fn report(&mut self, id: Hash) {
        let entry = self.ledger.entry(id).clone();
        let consumer = entry.contract.consumer();
        if consumer == self.me {
            return self
                .ledger
                .annotate(id)
                .progress
                .clone()
                .into_iter()
                .for_each(|now| self.on_progress(id, now));
        }
        self.send_status(&entry);
        let live = self.ledger.annotate(id);
        if entry.contract.receipt.is_some() && self.peers.is_connected(consumer) {
            live.expect_answer(self.now);
            self.timers.no_later_than(Timer::Provided(id), live.repeat_at);
        } else {
            live.answered();
        }
    }

    fn send_status(&mut self, entry: &Entry) {
        let contract = &entry.contract;
        let progress = match (
            &contract.receipt,
            self.ledger.get(contract.id()).and_then(|live| live.progress.clone()),
        ) {
            (Some(receipt), _) => Progress::Ended(receipt.clone()),
            (None, Some(Progress::Queued(_)) | None) => {
                Progress::Queued(self.planner.planned_start(self.holder(contract)).unwrap_or(self.now))
            }
            (None, Some(Progress::Running(since))) => {
                entry.reclaim_at.map_or(Progress::Running(since), |at| Progress::Noticed(since, at))
            }
            (None, Some(progress)) => progress,
        };
        let status = Status { proposal: contract.proposal.clone(), grant: contract.grant.clone(), progress };
        self.send(contract.consumer(), Message::Status(status));
    }
}
