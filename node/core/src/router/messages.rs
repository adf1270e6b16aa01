//! Which machine gets each message from another site.

use intertie_protocol::{Document, Evidence, Message, Proposal, Quote, Recollection, SiteId, Want};

use super::facts::hand_out_facts;
use crate::base::Base;
use crate::interface::{Dropped, Output, authorise, check_brief};
use crate::provider::{Provider, refuse_proposal};
use crate::recovery::{answer_recall, check_latest, is_too_soon, missing_contracts, take_back, thaw};
use crate::state::{State, governing};

pub(super) fn on_message(state: &mut State, from: SiteId, message: Message) -> Result<(), Dropped> {
    let State { base, provider, .. } = state;
    let Base { cx, peers, agreements, vos, .. } = base;
    peers.note_contact(cx, from);
    match message {
        Message::Join { offer, about } => agreements.on_join(cx, peers, from, offer, about),
        Message::JoinRefused { offer, refusal } => agreements.on_join_refused(cx, from, offer, refusal),
        Message::Standing { about, agreements: signed, papers } => {
            agreements.on_standing(cx, peers, from, about, signed, papers)
        }
        Message::Paper(paper) => agreements.on_paper(cx, peers, from, paper),
        Message::Plea(plea) => agreements.on_plea(cx, peers, from, plea),
        Message::PeopleKey(vo, key) => {
            vos.on_people_key(cx, from, vo, key);
            Ok(())
        }
        Message::Features(features) => peers.on_features(cx, from, features),
        Message::Cards(cards) => peers.on_cards(cx, from, cards),
        Message::Directory { own, digest } => {
            // A site that lacked this site's card may have dropped its offers.
            if peers.on_directory(cx, from, own, digest)? {
                agreements.send_open_offers(cx, from);
            }
            Ok(())
        }
        Message::Gossip(gossip) => {
            if peers.on_gossip(cx, from, gossip)? {
                agreements.send_open_offers(cx, from);
            }
            Ok(())
        }
        Message::Keys { certificates, revocation } => {
            if let Some(revoked) = peers.on_keys(cx, from, &certificates, revocation)? {
                agreements.void_offers(cx, from, revoked);
                provider.void(base, from, revoked);
            }
            Ok(())
        }
        message if agreements.is_partner(from) => on_partners_message(state, from, message),
        // If this site has lost its store, it may be the sender's partner without knowing that yet.
        Message::Latest(_) => Ok(()),
        _ => Err(Dropped::Unauthorised("no agreement with that site")),
    }
}

/// Routes the messages that only a partner may send.
fn on_partners_message(state: &mut State, from: SiteId, message: Message) -> Result<(), Dropped> {
    let State { base, links, consumer, provider, transit, jobs, coallocations, .. } = state;
    match message {
        Message::Advert(advert) => {
            base.routes.on_advert(&mut base.cx, &base.peers, from, advert, consumer.unanswered())?;
            jobs.offer_soon();
        }
        Message::Forecasts(forecasts) => {
            links.on_forecasts(from, forecasts)?;
            jobs.offer_soon();
        }
        Message::Measure(sites) => links.on_measure(&mut base.cx, &base.agreements, from, sites)?,

        Message::Propose { proposal, certificate } => {
            if provider.vet_proposal(base, from, &proposal, certificate)? {
                let taken = match proposal.onward.is_empty() {
                    true => provider.admit(base, &proposal),
                    false => transit.forward(base, consumer, provider, &proposal),
                };
                taken.unwrap_or_else(|refusal| refuse_proposal(base, &proposal, refusal));
            }
        }
        Message::Want(want) => on_want(base, provider, from, want)?,
        Message::WantWith(want, extras) => on_want(base, provider, from, want.with(extras))?,
        Message::Refuse { contract, refusal } => consumer.on_refuse(&mut base.cx, from, contract, refusal)?,
        Message::Unknown { contract } => consumer.on_unknown(base, from, contract)?,
        Message::Status(status) if is_too_soon(base, from, status.proposal.id()) => {}
        Message::Status(status) => {
            if let Some((id, progress)) = consumer.on_status(base, from, status)? {
                hand_out_facts(state);
                state.consumer.on_progress(&mut state.base, id, progress);
            }
        }

        Message::Ask { id, proposal } => {
            check_question(base, from, &proposal)?;
            authorise(proposal.appointment.is_none(), "a question about an appointment, which has a quote")?;
            if proposal.onward.is_empty() {
                provider.on_ask(base, from, id, &proposal);
            } else if let Err(refusal) = transit.pass_question(base, provider, id, &proposal, None) {
                base.cx.send(from, Message::Answer { id, refusal: Some(refusal) });
            }
        }
        Message::Inquire { id, proposal, until } => {
            check_question(base, from, &proposal)?;
            if proposal.onward.is_empty() {
                base.cx.send(from, Message::Quote { id, quote: provider.quote(base, &proposal, until) });
            } else if let Err(refusal) = transit.pass_question(base, provider, id, &proposal, Some(until)) {
                base.cx.send(from, Message::Quote { id, quote: Err(refusal) });
            }
        }
        Message::Answer { id, refusal } => {
            check_brief(refusal.as_ref())?;
            let Some((asker, id)) = transit.take_question(from, id) else {
                base.cx.emit(Output::Answered { from, id, refusal });
                return Ok(());
            };
            let refusal = refusal.map(|refusal| refusal.at(&base.peers.name_of(from)));
            base.cx.send(asker, Message::Answer { id, refusal });
        }
        Message::Quote { id, quote } => {
            quote.iter().try_for_each(Quote::check)?;
            check_brief(quote.as_ref().map_or_else(Some, |quote| quote.obstacle.as_ref()))?;
            coallocations.note_answering(from);
            let Some((asker, id)) = transit.take_question(from, id) else {
                coallocations.on_quote(base, from, id, quote);
                return Ok(());
            };
            let quote = quote.map_err(|refusal| refusal.at(&base.peers.name_of(from)));
            base.cx.send(asker, Message::Quote { id, quote });
        }

        Message::Charter(charter) => {
            base.vos.on_charter(&mut base.cx, &base.peers, &base.agreements, &base.restore, from, charter)?
        }
        Message::Release(release) => base.vos.on_release(&mut base.cx, &base.peers, from, release)?,
        Message::Petition(petition) => {
            let (vos, mut with) = governing(state);
            vos.on_petition(&mut with, from, petition, vec![])?;
        }
        Message::PetitionWith(petition, more) => {
            let (vos, mut with) = governing(state);
            vos.on_petition(&mut with, from, petition, more)?;
        }
        Message::Report(report) => base.vos.on_report(&mut base.cx, &base.peers, from, report)?,
        Message::Overview(overview) => base.vos.on_overview(from, overview),
        Message::VoKey(vo, secret) => base.vos.on_vo_key(&mut base.cx, vo, secret)?,
        Message::Statement { id, statement, unsettled } => {
            let Base { cx, peers, restore, contracts, agreements, accounts, .. } = base;
            accounts.vet_statement(peers, from, &statement, &unsettled)?;
            let is_heard = restore.check_heard(peers, from);
            let refusal = accounts.endorse(cx, agreements, contracts, statement, unsettled, is_heard).err();
            cx.send(from, Message::Answer { id, refusal });
        }

        Message::Latest(latest) => check_latest(base, from, &latest)?,
        Message::Recall { id, after } => answer_recall(base, from, id, after),
        Message::Recollection(answer) => on_recollection(state, from, answer)?,

        Message::Join { .. }
        | Message::JoinRefused { .. }
        | Message::Standing { .. }
        | Message::Paper(_)
        | Message::PeopleKey(..)
        | Message::Plea(_)
        | Message::Features(_)
        | Message::Cards(_)
        | Message::Gossip(_)
        | Message::Directory { .. }
        | Message::Keys { .. } => unreachable!("any site may send these, so they have been routed already"),
    }
    Ok(())
}

fn on_want(base: &mut Base, provider: &mut Provider, from: SiteId, want: Want) -> Result<(), Dropped> {
    if is_too_soon(base, from, want.contract) { Ok(()) } else { provider.on_want(base, from, want) }
}

fn check_question(base: &Base, from: SiteId, proposal: &Proposal) -> Result<(), Dropped> {
    proposal.check()?;
    authorise(
        proposal.consumer() == from && proposal.provider == base.cx.me,
        "a question between other sites",
    )
}

fn on_recollection(state: &mut State, from: SiteId, answer: Recollection) -> Result<(), Dropped> {
    if !state.catch_up.is_awaited(state.base.cx.me, from, &answer)? {
        return Ok(());
    }
    take_all_back(state, answer.contracts)?;
    let State { base, adverts, consumer, provider, jobs, catch_up, .. } = state;
    catch_up.go_on(base, from, answer.last);
    if answer.last.is_none() {
        thaw(base, consumer, provider, from);
        adverts.send_afresh(from);
        jobs.offer_soon();
    }
    Ok(())
}

/// Takes in the contracts in the list that this site lacks or doubts, and returns their number.
pub(super) fn take_all_back(state: &mut State, contracts: Vec<Evidence>) -> Result<u64, Dropped> {
    let missing = missing_contracts(&state.base, contracts)?;
    let count = missing.len() as u64;
    for evidence in missing {
        take_back(&mut state.base, &mut state.consumer, &mut state.provider, &mut state.jobs, evidence);
        hand_out_facts(state);
    }
    Ok(count)
}
