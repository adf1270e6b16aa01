//! The provider's side of a contract, up to the launch: the grant, and the consumer's wishes.

use std::cmp::Reverse;

use intertie_policy::Need;
use intertie_protocol::{
    Certificate, Contract, Grant, Hash, Message, Progress, Proposal, Refusal, Signed, SiteId, Status, Time,
    Want, Wish,
};

use super::interface::authorise;
use super::timers::Timer;
use super::{Dropped, Entry, Holder, Output, Site};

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

    pub(super) fn on_propose(
        &mut self,
        from: SiteId,
        proposal: Signed<Proposal>,
        home: Option<Signed<Certificate>>,
    ) -> Result<(), Dropped> {
        let id = proposal.id();
        authorise(
            proposal.signer() == from && proposal.consumer() == from && proposal.provider == self.me,
            "a proposal between other sites",
        )?;
        if let Some(entry) = self.entry(id) {
            self.send_status(&entry);
            return Ok(());
        }
        self.peers.keys.verify(&proposal, from)?;
        let newest = self.peers.keys.certificates(from).next_back().map(|certificate| certificate.serial);
        authorise(newest == Some(proposal.key_serial()), "a key that has been replaced")?;
        if proposal.is_forwarded()
            && self.agreement_for(&proposal).is_ok_and(|offer| offer.lent_by(self.me).transit)
        {
            authorise(home.is_some(), "a forwarded job without its home's certificate")?;
            self.peers.keys_with(&proposal.path[..1], home.as_slice())?;
            self.learn(home.as_slice());
        }
        if self.awaits_verdict(from, &proposal, || Message::Propose {
            proposal: proposal.clone(),
            certificate: home,
        }) {
            return Ok(());
        }
        self.advertise_afresh(from);
        let taken = match (&proposal.onward[..], &proposal.appointment) {
            ([], None) => self.admit(&proposal),
            ([], Some(_)) => self.admit_appointment(&proposal),
            _ => self.forward(proposal.clone()),
        };
        if let Err(refusal) = taken {
            let vouches = |charter: &Signed<intertie_protocol::Charter>| charter.vouchers.contains(&from);
            if refusal.rule == "vo.charter" && self.charter(proposal.vo).is_some_and(vouches) {
                self.send_charter(from, proposal.vo);
            }
            self.send(from, Message::Refuse { contract: id, refusal });
        }
        Ok(())
    }

    pub(super) fn grant(&mut self, proposal: Signed<Proposal>, hosts: String) {
        let grant = self.identity.key.sign(Grant {
            contract: proposal.id(),
            issued: self.now,
            downstream: None,
            hosts,
        });
        self.archive_charter(proposal.vo);
        self.enter_provided(Entry::new(Contract::new(proposal, grant)));
    }

    pub(super) fn enter_provided(&mut self, entry: Entry) {
        self.expose(&entry.contract);
        self.tallies.count_files(self.me, &entry);
        self.draw(&entry.contract, entry.contract.proposal.duration, u64::saturating_add);
        self.ledger.insert(entry);
    }

    /// Books and grants the proposal, or says why not.
    fn admit(&mut self, proposal: &Signed<Proposal>) -> Result<(), Refusal> {
        let need = self.judge(proposal)?;
        self.check_verdict(proposal)?;
        // A window that closes with the permit's asks for a start now.
        let latest = if proposal.start_by == proposal.permit_by { self.now } else { proposal.start_by };
        self.book(self.holder_of(proposal, self.now), proposal, need, latest)?;
        self.grant(proposal.clone(), String::new());
        if self.needs_reservation(proposal) {
            self.reserve_nodes(proposal.id());
        }
        self.await_permit(proposal.id());
        self.report(proposal.id());
        Ok(())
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
        self.count_in(proposal);
        Ok(())
    }

    pub(super) fn await_permit(&mut self, id: Hash) {
        if !self.needs_reservation(&self.ledger.entry(id).contract.proposal) {
            return self.stage(id);
        }
        let live = self.ledger.annotate(id);
        (live.progress, live.reserving) = (Some(Progress::Staging), true);
        self.watch_provided(id);
    }

    pub(super) fn on_reserved(&mut self, id: Hash, result: Result<(), String>) {
        let Some(live) = self.ledger.get(id).filter(|live| live.is_open() && live.entry.slot.is_none())
        else {
            return;
        };
        if !live.reserving && live.entry.contract.proposal.is_reservation() {
            return;
        }
        if let Err(cause) = result {
            self.close_unstarted(id, &cause);
        } else if live.reserving {
            self.ledger.annotate(id).reserving = false;
            self.stage(id);
            self.report(id);
        }
    }

    fn stage(&mut self, id: Hash) {
        let contract = &self.ledger.entry(id).contract;
        let inputs =
            contract.proposal.work.and_then(|work| work.inputs).filter(|_| contract.consumer() != self.me);
        if let Some(inputs) = inputs {
            self.emit(Output::Stage {
                contract: id,
                from: contract.consumer(),
                home: contract.proposal.path[0],
                inputs,
            });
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
            self.on_walked_away(from, id);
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
        let permit = want.permit.clone().filter(|_| contract.permit.is_none());
        permit.iter().try_for_each(|permit| contract.verify_permit(permit, &self.peers.keys))?;
        if let Some(received) = want.received {
            contract.verify_received(&received, &self.peers.keys)?;
            self.ledger.edit(id).contract.permit = contract.permit.or(permit);
            self.settle(id, received);
            return Ok(());
        }
        if !contract.onward.is_empty() && contract.receipt.is_none() {
            self.pass_want(want, permit);
            return Ok(());
        }
        let ready = self.ledger.annotate(id).progress == Some(Progress::Ready);
        if let (Some(permit), Some(task), Wish::Run) = (permit, want.task, want.wish)
            && ready
            && self.now < contract.proposal.permit_by
        {
            if let Some(work) = contract.proposal.work {
                task.check()?;
                authorise(work.task == task.hash(), "another contract's task")?;
            }
            let entry = self.ledger.edit(id);
            (entry.contract.permit, entry.task) = (Some(permit), contract.proposal.work.map(|_| task));
            self.confirm(id);
            // A job that starts at once is reported when it has.
            let is_queued =
                self.has_queue(&contract.proposal.pool) || contract.proposal.appointment.is_some();
            if !is_queued && self.planner.planned_start(self.holder(&contract)) <= Some(self.now) {
                return Ok(());
            }
        }
        if contract.receipt.is_some() || !self.obey(id, want.wish) {
            self.report(id);
        }
        Ok(())
    }

    pub(super) fn confirm(&mut self, id: Hash) {
        let contract = &self.ledger.entry(id).contract;
        if contract.proposal.is_reservation() {
            return self.confirm_reservation(id);
        }
        match self.needs_reservation(&contract.proposal) {
            _ if contract.proposal.appointment.is_some() => self.book_appointment(id),
            true => self.planner.bind(self.holder(contract)),
            false => self.planner.confirm(self.holder(contract), self.now),
        }
        self.adverts.stale = true;
        self.ledger.annotate(id).progress = Some(Progress::Queued(self.now));
        self.watch_provided(id);
    }

    /// Whether that ended the contract on the spot.
    pub(super) fn obey(&mut self, id: Hash, wish: Wish) -> bool {
        let entry = self.ledger.entry(id);
        if entry.contract.proposal.is_reservation() && entry.contract.permit.is_some() && !entry.is_doubted {
            self.obey_for_reservation(&entry.contract.proposal.clone(), wish);
            return false;
        }
        if wish != Wish::Run && entry.slot.is_none() {
            self.close_unstarted(id, "");
            return true;
        }
        if wish == Wish::Cancel && entry.wish != Wish::Cancel {
            self.ledger.edit(id).wish = Wish::Cancel;
            self.emit(Output::Stop(id));
        } else if wish == Wish::Withdraw && entry.wish == Wish::Run && self.ledger.annotate(id).is_open() {
            self.ledger.edit(id).wish = Wish::Withdraw;
            self.emit(Output::Withdraw(id));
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
        if self.is_frozen(entry) {
            return;
        }
        let contract = &entry.contract;
        let progress = match (
            &contract.receipt,
            self.ledger.get(contract.id()).and_then(|live| live.progress.clone()),
        ) {
            (Some(receipt), _) => Progress::Ended(receipt.clone()),
            // A site in between knows only what it has heard since it started.
            (None, None) if !contract.onward.is_empty() => return,
            (None, Some(progress)) if !contract.onward.is_empty() => progress,
            (None, Some(Progress::Queued(_)) | None) if contract.proposal.appointment.is_some() => {
                Progress::Queued(contract.proposal.not_before)
            }
            (None, Some(Progress::Queued(_)) | None) => {
                Progress::Queued(self.planner.planned_start(self.holder(contract)).unwrap_or(self.now))
            }
            (None, Some(Progress::Running(since))) => {
                entry.reclaim_at.map_or(Progress::Running(since), |at| Progress::Noticed(since, at))
            }
            (None, Some(progress)) => progress,
        };
        let Contract { proposal, grant, onward, wholes, original, .. } = contract.clone();
        let certificates = proposal.onward.iter().flat_map(|site| self.peers.keys.certificates(*site));
        let certificates = certificates.cloned().collect();
        let status = Status { proposal, grant, progress, onward, wholes, original, certificates };
        self.send(contract.consumer(), Message::Status(status));
    }
}
