//! From a proposal to the point where the contract waits for its permit.

use intertie_policy::{Bug, Need, Slot, is_planted};
use intertie_protocol::{
    Certificate, Contract, Feature, Grade, Grant, Message, Proposal, Refusal, RuleName, Signed, SiteId, Span,
    Time,
};

use super::admission::agreement_for;
use super::fits::{holder_of, holder_since};
use super::verdicts::check_verdict;
use super::{Provided, Provider};
use crate::base::Base;
use crate::capacity::Holder;
use crate::deadlines::TAIL;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::interface::{Dropped, Output, authorise};
use crate::records::{Entry, HostedReservation};

impl Provider {
    /// Checks a partner's proposal, and says whether it is to be decided now. A proposal that has been granted before only
    /// gets its status again.
    pub(crate) fn vet_proposal(
        &mut self,
        base: &mut Base,
        from: SiteId,
        proposal: &Signed<Proposal>,
        home: Option<Signed<Certificate>>,
    ) -> Result<bool, Dropped> {
        let is_for_this_site =
            proposal.signer() == from && proposal.consumer() == from && proposal.provider == base.cx.me;
        authorise(is_for_this_site, "a proposal between other sites")?;
        if let Some(entry) = base.look_up(proposal.id()) {
            self.send_status(base, entry);
            return Ok(false);
        }
        base.peers.keys().verify(proposal, from)?;
        let newest = base.peers.keys().certificates(from).next_back().map(|certificate| certificate.serial);
        authorise(newest == Some(proposal.key_serial()), "a key that has been replaced")?;
        if proposal.is_forwarded()
            && agreement_for(base, proposal).is_ok_and(|offer| offer.lent_by(base.cx.me).transit)
        {
            authorise(home.is_some(), "a forwarded job without its home's certificate")?;
            base.peers.keys_with(&proposal.path[..1], home.as_slice())?;
            base.peers.learn(&mut base.cx, home.as_slice());
        }
        if self.await_verdict(base, from, proposal, || Message::Propose {
            proposal: proposal.clone(),
            certificate: home,
        }) {
            return Ok(false);
        }
        base.cx.note(Fact::AdvertOutdated(from));
        Ok(true)
    }

    /// Books and grants a proposal for this site's own nodes, or says why not.
    pub(crate) fn admit(&mut self, base: &mut Base, proposal: &Signed<Proposal>) -> Result<(), Refusal> {
        if proposal.appointment.is_some() {
            self.admit_appointment(base, proposal)?;
        } else {
            let need = self.judge(base, proposal)?;
            check_verdict(base, proposal)?;
            // If the start window ends at the permit's deadline, the proposal asks for a start now.
            let latest =
                if proposal.start_by == proposal.permit_by { base.cx.now } else { proposal.start_by };
            self.book(base, holder_since(base, proposal, base.cx.now), proposal, need, latest)?;
            self.grant(base, proposal.clone(), String::new());
        }
        if self.needs_batch_reservation(base, proposal) {
            self.reserve_nodes(base, proposal.id());
        }
        self.await_permit(base, proposal.id());
        self.report(base, proposal.id());
        Ok(())
    }

    /// Answers a partner that asks whether a proposal would be granted. Nothing is booked.
    pub(crate) fn on_ask(&mut self, base: &mut Base, from: SiteId, id: u64, proposal: &Proposal) {
        if self.await_verdict(base, from, proposal, || Message::Ask { id, proposal: proposal.clone().into() })
        {
            return;
        }
        // A question has no room for `yields`. A home that knows of evictions has itself left out the pools that a job may not use.
        let yields =
            proposal.appointment.is_none() && base.peers.has_feature((from, from), Feature::Eviction);
        let proposal = &Proposal { yields, ..proposal.clone() };
        let judged = self.judge(base, proposal).and_then(|need| {
            check_verdict(base, proposal)?;
            base.capacity.planner().place_for(&need, proposal.permit_by, base.cx.now, base.cx.now)
        });
        base.cx.send(from, Message::Answer { id, refusal: judged.err() });
    }

    pub(super) fn book(
        &mut self,
        base: &mut Base,
        holder: Holder,
        proposal: &Proposal,
        need: Need,
        latest: Time,
    ) -> Result<(), Refusal> {
        let now = base.cx.now;
        base.plan().admit(holder, need, proposal.permit_by, latest, now)?;
        self.count_in(proposal);
        Ok(())
    }

    /// Signs the grant and stores the contract. `hosts` names its nodes, where other parts of a split job need to know them.
    pub(crate) fn grant(&mut self, base: &mut Base, proposal: Signed<Proposal>, hosts: String) {
        let grant =
            base.cx.sign(Grant { contract: proposal.id(), issued: base.cx.now, downstream: None, hosts });
        base.vos.archive_charter(&mut base.cx, &proposal);
        self.enter(base, Entry::new(Contract::new(proposal, grant)));
    }

    /// Whether a start is promised only once the batch system has made a reservation for it.
    pub(super) fn needs_batch_reservation(&self, base: &Base, proposal: &Proposal) -> bool {
        let amended = proposal.amends().and_then(|amendment| self.reservations.get(amendment.first));
        let is_only_shorter =
            proposal.added() == Span::ZERO && amended.is_none_or(|one| one.proposal.shape == proposal.shape);
        let has_one = proposal.within().is_some() || is_only_shorter;
        proposal.grade == Grade::Firm && base.cx.config.has_queue(&proposal.pool) && !has_one
    }

    pub(super) fn reserve_nodes(&self, base: &mut Base, id: ContractId) {
        let contract = &base.contracts.entry(id).contract;
        let slot = match self.reservations.get(contract.proposal.tenancy()).map(HostedReservation::booking) {
            Some(mut slot) => {
                slot.nodes.truncate(contract.proposal.shape.nodes as usize);
                // The backend adds the tail again.
                Slot { end: slot.end - TAIL, ..slot }
            }
            None => base
                .capacity
                .planner()
                .slot(holder_of(base, contract))
                .cloned()
                .expect("it has just been booked"),
        };
        base.cx.emit(Output::Reserve(contract.proposal.clone(), slot));
    }

    /// Does what must be done before the contract can take its permit.
    pub(super) fn await_permit(&mut self, base: &mut Base, id: ContractId) {
        if self.needs_batch_reservation(base, base.contracts.proposal(id)) {
            self.set_state(base, id, Provided::Reserving);
        } else {
            self.stage(base, id);
        }
    }

    pub(crate) fn on_reserved(&mut self, base: &mut Base, id: ContractId, result: Result<(), String>) {
        let is_awaited = match self.state(id) {
            Some(Provided::Reserving) => true,
            // A job's nodes are reserved again after a restart or reload, and that can fail too.
            Some(Provided::Staging | Provided::AwaitingPermit | Provided::Queued)
                if !base.contracts.proposal(id).is_reservation() =>
            {
                false
            }
            _ => return,
        };
        if let Err(cause) = result {
            self.close_unstarted(base, id, &cause);
        } else if is_awaited {
            self.stage(base, id);
            self.report(base, id);
        }
    }

    fn stage(&mut self, base: &mut Base, id: ContractId) {
        let proposal = base.contracts.proposal(id);
        let is_forgotten =
            is_planted(Bug::TreesNotStaged) && proposal.work.is_some_and(|work| work.inputs.is_none());
        if proposal.consumer() == base.cx.me || proposal.luggage().next().is_none() || is_forgotten {
            return self.set_state(base, id, Provided::AwaitingPermit);
        }
        base.cx.emit(Output::Stage(proposal.clone()));
        self.set_state(base, id, Provided::Staging);
    }

    pub(crate) fn on_staged(&mut self, base: &mut Base, id: ContractId, result: Result<(), String>) {
        if self.state(id) != Some(&Provided::Staging) {
            return;
        }
        if let Err(cause) = result {
            return self.close_unstarted(base, id, &cause);
        }
        self.set_state(base, id, Provided::AwaitingPermit);
        self.report(base, id);
    }
}

/// Tells a partner why its proposal is not granted. If the two sites have different charters, it also sends this site's
/// charter.
pub(crate) fn refuse_proposal(base: &mut Base, proposal: &Signed<Proposal>, refusal: Refusal) {
    let from = proposal.signer();
    if refusal.rule == RuleName::VoCharter
        && base.vos.charter(proposal.vo).is_some_and(|charter| charter.vouchers.contains(&from))
    {
        base.vos.send_charter(&mut base.cx, &base.peers, from, proposal.vo);
    }
    base.cx.send(from, Message::Refuse { contract: proposal.id(), refusal });
}
