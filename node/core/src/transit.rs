//! A site in the middle of a chain.
//!
//! It provides the *upstream* contract, and consumes the *downstream* contract that backs it. It grants upstream only what
//! it holds downstream, and passes permits and receipts on without being able to make either. Only the job's home and its
//! host repeat lost messages.

mod onward;

use std::collections::BTreeMap;

use intertie_protocol::{
    Contract, Grant, Leg, Message, Permit, Proposal, Refusal, RuleName, Signed, SiteId, Time, VoId, Want,
    Wish,
};

use self::onward::{check_still_passing, onward_proposal};
use crate::base::Base;
use crate::consumer::{Consumer, Owner};
use crate::context::Context;
use crate::deadlines::ANSWER_WITHIN;
use crate::facts::Fact;
use crate::ids::{CharterId, ContractId};
use crate::provider::{Provider, is_passage_booked};
use crate::records::Entry;
use crate::timers::Timer;

/// The most proposals, and the most questions, that wait for the next site's answer.
const MOST_PENDING: usize = 4096;

#[derive(Default)]
pub(crate) struct Transit {
    /// The upstream proposals that wait for the next site's answer, keyed by the id of the downstream proposal.
    pending: BTreeMap<ContractId, Signed<Proposal>>,
    /// The id of each pending downstream proposal, keyed by the id of its upstream proposal.
    downstream: BTreeMap<ContractId, ContractId>,
    /// The questions that were passed on, keyed by the site that was asked and the question's number. The value holds the
    /// site that wants to know, that site's own number for the question, and the time until which the answer is awaited.
    questions: BTreeMap<(SiteId, u64), (SiteId, u64, Time)>,
    /// The charters that each site has been sent on its present link.
    shown: BTreeMap<SiteId, BTreeMap<VoId, CharterId>>,
}

impl Transit {
    pub(crate) fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    /// Returns the upstream proposal behind a downstream proposal that has had no answer yet.
    pub(crate) fn upstream_of(&self, downstream: ContractId) -> Option<&Signed<Proposal>> {
        self.pending.get(&downstream)
    }

    pub(crate) fn on_link_changed(&mut self, site: SiteId) {
        self.shown.remove(&site);
    }

    /// Sends the proposal's charter, since the next site has no other way to learn of the VO.
    fn show_charter(&mut self, base: &mut Base, proposal: &Proposal) {
        let shown = self.shown.entry(proposal.provider).or_default().insert(proposal.vo, proposal.charter);
        if shown != Some(proposal.charter)
            && let Some(charter) = base.vos.charter_version(&base.cx, proposal.vo, proposal.charter)
            && (!charter.needs_governance()
                || base.peers.has_feature(
                    (proposal.provider, proposal.provider),
                    intertie_protocol::Feature::Governance,
                ))
        {
            base.cx.send(proposal.provider, Message::Charter(charter));
        }
    }

    fn is_busy(&self) -> bool {
        self.pending.len().max(self.questions.len()) >= MOST_PENDING
    }

    /// Passes a partner's proposal on to the next site, or says why this site will not.
    pub(crate) fn forward(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        provider: &mut Provider,
        upstream: &Signed<Proposal>,
    ) -> Result<(), Refusal> {
        if self.downstream.contains_key(&upstream.id()) {
            return Ok(());
        }
        let onward = onward_proposal(base, provider, upstream, self.is_busy())?;
        let nonce = base.cx.rng.u64(..);
        let proposal = base.cx.sign(Proposal { nonce, ..onward });
        provider.book_passage(base, upstream);
        base.vos.archive_charter(&mut base.cx, &proposal);
        if proposal.start_by == proposal.permit_by && proposal.appointment.is_none() {
            base.routes.subtract_from_advert(&base.peers, &proposal);
        }
        base.cx
            .timers
            .set(Timer::Forwarded(proposal.id()), base.cx.now + ANSWER_WITHIN * upstream.onward.len() as u64);
        self.downstream.insert(upstream.id(), proposal.id());
        self.pending.insert(proposal.id(), upstream.clone());
        self.show_charter(base, &proposal);
        let certificate = base.peers.keys().certificates(upstream.path[0]).next_back().cloned();
        consumer.propose(&mut base.cx, proposal, Owner::Nobody, certificate);
        Ok(())
    }

    /// Books the pending proposals in a new calendar.
    pub(crate) fn book_again(&self, base: &mut Base, provider: &mut Provider) {
        for upstream in self.pending.values() {
            provider.book_passage(base, upstream);
        }
    }

    fn take_pending(&mut self, cx: &mut Context, downstream: ContractId) -> Option<Signed<Proposal>> {
        let upstream = self.pending.remove(&downstream)?;
        self.downstream.remove(&upstream.id());
        cx.timers.set(Timer::Forwarded(downstream), Time::NEVER);
        Some(upstream)
    }

    /// Passes the next site's refusal back.
    pub(crate) fn on_refused(
        &mut self,
        base: &mut Base,
        provider: &mut Provider,
        downstream: ContractId,
        refusal: Refusal,
    ) {
        let Some(upstream) = self.take_pending(&mut base.cx, downstream) else { return };
        let next = upstream.onward[0];
        if refusal.rule == RuleName::VoCharter {
            self.shown.remove(&next);
        }
        turn_back(base, provider, &upstream, refusal.at(&base.peers.name_of(next)));
    }

    /// Gives up on a next site that has not answered.
    pub(crate) fn give_up(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        provider: &mut Provider,
        downstream: ContractId,
    ) {
        let Some(next) = self.pending.get(&downstream).map(|upstream| upstream.onward[0]) else { return };
        base.routes.forget_advert(&mut base.cx, next);
        self.on_refused(
            base,
            provider,
            downstream,
            Refusal::later(RuleName::SiteSilent, "it did not answer in time", None),
        );
        consumer.disown(base, next, downstream);
    }

    /// Lets go of a proposal that its consumer has given up before this site could grant it.
    pub(crate) fn on_disowned(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        provider: &mut Provider,
        from: SiteId,
        id: ContractId,
    ) {
        if let Some(&downstream) = self.downstream.get(&id)
            && self.pending[&downstream].signer() == from
            && let Some(upstream) = self.take_pending(&mut base.cx, downstream)
        {
            provider.free_passage(base, &upstream);
            consumer.disown(base, upstream.onward[0], downstream);
        }
    }

    /// Grants the upstream contract for a downstream contract that has just been stored. Both are written in one batch.
    pub(crate) fn on_granted(&mut self, base: &mut Base, provider: &mut Provider, downstream: ContractId) {
        let Some(upstream) = self.take_pending(&mut base.cx, downstream) else { return };
        if let Err(refusal) = check_still_passing(base, &upstream) {
            return turn_back(base, provider, &upstream, refusal);
        }
        let (id, entry) = (upstream.id(), base.contracts.edit(downstream));
        entry.upstream = Some(id);
        let Contract { proposal, grant, onward, wholes, .. } = entry.contract.clone();
        let onward = [Leg { proposal, grant }].into_iter().chain(onward).collect();
        let grant = base.cx.sign(Grant {
            contract: id,
            issued: base.cx.now,
            downstream: Some(downstream),
            hosts: String::new(),
        });
        provider.enter(base, Entry::new(Contract { onward, wholes, ..Contract::new(upstream, grant) }));
        provider.watch(base, id);
    }

    /// Passes on a question about a proposal. With `until` it asks for a quote.
    pub(crate) fn pass_question(
        &mut self,
        base: &mut Base,
        provider: &Provider,
        id: u64,
        asked: &Proposal,
        until: Option<Time>,
    ) -> Result<(), Refusal> {
        let now = base.cx.now;
        self.questions.retain(|_, (.., until)| *until > now);
        let proposal = Box::new(onward_proposal(base, provider, asked, self.is_busy())?);
        let (next, number) = (proposal.provider, base.cx.rng.u64(..));
        self.questions.insert((next, number), (asked.consumer(), id, now + ANSWER_WITHIN));
        self.show_charter(base, &proposal);
        let message = match until {
            Some(until) => Message::Inquire { id: number, proposal, until },
            None => Message::Ask { id: number, proposal },
        };
        base.cx.send(next, message);
        Ok(())
    }

    /// If this site has passed that question on, returns the site that wants to know and its number for the question.
    pub(crate) fn take_question(&mut self, from: SiteId, id: u64) -> Option<(SiteId, u64)> {
        self.questions.remove(&(from, id)).map(|(asker, id, _)| (asker, id))
    }
}

fn turn_back(base: &mut Base, provider: &mut Provider, upstream: &Signed<Proposal>, refusal: Refusal) {
    provider.free_passage(base, upstream);
    base.cx.note(Fact::AdvertOutdated(upstream.signer()));
    base.cx.send(upstream.signer(), Message::Refuse { contract: upstream.id(), refusal });
}

/// Passes a consumer's want on, with a permit that has been checked. A permit that comes after the booking was given up
/// goes no further.
pub(crate) fn pass_want(
    base: &mut Base,
    consumer: &mut Consumer,
    provider: &Provider,
    want: Want,
    permit: Option<Signed<Permit>>,
) {
    let Contract { onward, proposal, permit: known, .. } = &base.contracts.entry(want.contract).contract;
    let (downstream, next) = (onward[0].proposal.id(), onward[0].proposal.provider);
    // A restored site gets its two contracts from two ledgers, so the upstream contract may have the permit while the
    // downstream contract lacks it.
    let permit =
        permit.or(known.clone().filter(|_| base.contracts.entry(downstream).contract.permit.is_none()));
    let is_in_time = base.cx.now < proposal.permit_by && is_passage_booked(base, want.contract);
    if let Some(permit) = permit.filter(|_| is_in_time) {
        base.contracts.edit(want.contract).contract.permit = Some(permit.clone());
        consumer.keep_permit(base, downstream, permit);
        provider.watch(base, want.contract);
    }
    let permit = base.contracts.entry(downstream).contract.permit.clone();
    let wish = if is_in_time || permit.is_some() { want.wish } else { Wish::Cancel };
    base.peers.send_want(&mut base.cx, next, Want { contract: downstream, permit, wish, ..want });
}
