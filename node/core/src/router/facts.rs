//! Which machines react to each fact.

use intertie_protocol::{JobId, Proposal, Refusal, RuleName, Signed, SiteId, Wish};

use super::greetings::send_standing;
use crate::facts::Fact;
use crate::interface::Arrival;
use crate::state::{State, booking};
use crate::timers::Timer;
use crate::transit::pass_want;

/// Hands out the facts that have been noted, and the further facts that they lead to.
pub(crate) fn hand_out_facts(state: &mut State) {
    while let Some(fact) = state.base.cx.next_fact() {
        hand_out(state, fact);
    }
}

fn hand_out(state: &mut State, fact: Fact) {
    let State { base, standing, adverts, consumer, provider, transit, jobs, .. } = state;
    match fact {
        Fact::PeerChanged { site, serves_alike } => {
            base.routes.review_soon();
            if !serves_alike && base.agreements.is_partner(site) {
                adverts.send_afresh(site);
                jobs.reroute_all(base, consumer, None);
            }
        }
        Fact::CardListed(site) => {
            standing.review_soon(site);
            if base.agreements.is_partner(site) {
                base.routes.review_soon();
            }
        }
        Fact::CardIssued => base.routes.review_soon(),
        Fact::FeaturesChanged => {
            jobs.reroute_all(base, consumer, None);
            base.routes.on_features_changed(&mut base.cx, &base.peers, &base.vos, &base.capacity);
        }

        Fact::PaperFiled(site) => {
            standing.review_soon(site);
            base.peers.review_directory_soon();
        }
        Fact::AgreementChanged(site) => on_agreement_changed(state, site),
        Fact::JoinsChanged => base.peers.review_directory_soon(),
        Fact::JoinRepeated(site) => send_standing(base, site),

        Fact::CharterAdopted { vo, is_new_edition } => {
            base.capacity.set_vo_cap(&base.vos, vo);
            adverts.review_soon();
            if is_new_edition {
                jobs.reroute_all(base, consumer, Some(vo));
            }
        }
        Fact::PeopleOpened(vo) => jobs.reroute_all(base, consumer, Some(vo)),
        Fact::QuotaFreed(vo) => jobs.review_quota_soon(vo),

        Fact::CapacityChanged => adverts.review_soon(),
        Fact::ServiceChanged => {
            adverts.review_soon();
            jobs.reroute_all(base, consumer, None);
        }
        Fact::LoadEntered => {
            adverts.review_soon();
            jobs.on_load_entered(&mut base.cx);
            jobs.take_back_soon(&base.cx.config);
        }
        Fact::AdvertOutdated(site) => adverts.send_afresh(site),

        Fact::ProposedAtHome(proposal) if consumer.proposed(proposal.id()).is_none() => {}
        Fact::ProposedAtHome(proposal) => match provider.admit(base, &proposal) {
            Ok(()) => consumer.enter(&base.contracts.entry(proposal.id()).contract),
            Err(refusal) => consumer.refuse(&mut base.cx, proposal.id(), refusal),
        },
        Fact::ProposalRefused(proposal, coallocation, refusal) => {
            on_refused(state, &proposal, coallocation, refusal)
        }
        Fact::ContractGranted(id) if base.contracts.proposal(id).is_forwarded() => {
            transit.on_granted(base, provider, id)
        }
        Fact::ContractGranted(id) => jobs.on_granted(base, consumer, id),
        Fact::ContractReady(id) => jobs.on_ready(base, consumer, id),
        Fact::PermitSigned(id, task) => provider.on_own_permit(base, id, task),
        Fact::WishedAtHome(id, wish) => {
            if base.contracts.is_unended(id) {
                provider.obey(base, id, wish);
            }
        }
        Fact::DraftChanged(coallocation) => base.cx.wake(Timer::Coallocation(coallocation)),
        Fact::JobStarted(id, since) => jobs.on_started(base, id, since),
        Fact::ProgressToForward(upstream, progress) => provider.pass_progress(base, upstream, progress),
        Fact::ContractEnded(id) => {
            jobs.offer_soon();
            let entry = base.contracts.entry(id);
            if let Some(upstream) = entry.upstream {
                provider.pass_receipt(base, id, upstream);
            } else if !entry.contract.proposal.is_forwarded() {
                jobs.on_contract_ended(base, consumer, id);
            }
        }
        Fact::ResultsReady(id) => consumer.collect(base, id, |base, job| jobs.touches_folder(&base.cx, job)),
        Fact::ContractSettled(id, files) => {
            if base.contracts.proposal(id).provider == base.cx.me {
                provider.on_settled(base, id);
            }
            jobs.conclude(base, consumer, id, files, provider.was_overdue(id));
        }
        Fact::ReceiptOverdue(id) => jobs.on_receipt_overdue(base, consumer, id),

        Fact::ReportedAtHome(id, progress) => consumer.on_progress(base, id, progress),
        Fact::Launched(id) => {
            jobs.enter_batch_queue(base, id);
            let proposal = base.contracts.proposal(id);
            let own =
                (proposal.signer() == base.cx.me).then(|| jobs.look_up(&base.cx, proposal.job)).flatten();
            provider.hand_to_backend(base, id, own);
        }
        Fact::PlaceLost(id, cause) => provider.on_place_lost(base, id, &cause),
        Fact::NodesFreed => jobs.plan_soon(),
        Fact::NodesHeldBack => jobs.offer_soon(),
        Fact::WantToForward(want, permit) => pass_want(base, consumer, provider, *want, permit),
        Fact::ProposalDisowned(site, id) => transit.on_disowned(base, consumer, provider, site, id),
        Fact::SubletUnwanted(upstream) => {
            let downstream = base.contracts.entry(upstream).contract.onward[0].proposal.id();
            if base.contracts.is_unended(downstream) {
                consumer.wish(base, downstream, Wish::Cancel);
            }
        }
        Fact::UpstreamSettled(downstream) => {
            if base.contracts.get(downstream).is_some() && !base.is_frozen(downstream) {
                consumer.countersign(base, downstream, Ok(Arrival::default()));
            }
        }

        Fact::CoallocationWaits(job) => {
            let (coallocations, mut with) = booking(state);
            coallocations.line_up(&mut with, job);
        }
        Fact::PermitAcknowledged(job) | Fact::SubJobStarted(job) => {
            let (coallocations, mut with) = booking(state);
            coallocations.on_part_changed(&mut with, job);
        }
        Fact::JobUnwanted(job) => {
            let (coallocations, mut with) = booking(state);
            coallocations.cancel(&mut with, job);
        }
        Fact::JobEnded(job) => {
            base.vos.forget_shortfall(&mut base.cx, job);
            let (coallocations, mut with) = booking(state);
            coallocations.on_job_ended(&mut with, job);
        }
    }
}

fn on_agreement_changed(State { base, adverts, consumer, jobs, .. }: &mut State, site: SiteId) {
    let (me, partners) = (base.cx.me, base.present_partners());
    base.capacity.set_agreement_caps(&base.cx, &base.agreements, site);
    base.agreements.watch_expiry(&mut base.cx, site);
    base.vos.on_agreement_changed();
    base.peers.review_card(&mut base.cx, partners);
    send_standing(base, site);
    base.peers.send_keys(&mut base.cx, site, me);
    base.cx.timers.no_later_than(Timer::Recall(site), base.cx.now);
    base.vos.send_charters(&mut base.cx, &base.peers, &base.agreements, site);
    base.peers.send_directory(&mut base.cx, site);
    adverts.send_afresh(site);
    base.routes.review_soon();
    jobs.reroute_all(base, consumer, None);
}

fn on_refused(state: &mut State, proposal: &Signed<Proposal>, coallocation: Option<JobId>, refusal: Refusal) {
    let State { base, consumer, provider, transit, jobs, coallocations, .. } = state;
    if proposal.is_forwarded() {
        return transit.on_refused(base, provider, proposal.id(), refusal);
    }
    if refusal.rule == RuleName::VoCharter {
        base.vos.show_cited(&mut base.cx, &base.peers, (proposal.provider, proposal.host()), proposal.vo);
    }
    let refusal =
        if proposal.onward.is_empty() { refusal } else { refusal.at(&base.peers.name_of(proposal.provider)) };
    match coallocation {
        Some(id) => coallocations.on_refused(&mut base.cx, id, proposal.id(), refusal),
        None => jobs.on_refused(base, consumer, proposal, refusal),
    }
}
