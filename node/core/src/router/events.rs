//! Which machine gets each event from the driver.

use super::facts::hand_out_facts;
use super::greetings::{on_connected, on_disconnected};
use super::messages::on_message;
use crate::interface::{Dropped, Event};
use crate::state::State;

pub(crate) fn on_event(state: &mut State, event: Event) -> Result<(), Dropped> {
    let State { base, links, consumer, provider, jobs, .. } = state;
    match event {
        Event::Message(from, message) => return on_message(state, from, message),
        Event::Connected(certificate) => return on_connected(state, certificate),
        Event::Disconnected(site) => on_disconnected(state, site),
        Event::Measured { site, round_trip, offset } => {
            // A partner whose clock was off may take jobs again.
            if base.check_skew(site).is_err() {
                jobs.offer_soon();
            }
            base.peers.on_measured(&base.cx, site, round_trip, offset);
            if base.agreements.is_partner(site) {
                links.on_round_trip(site, round_trip);
            }
        }
        Event::Probed(site, bandwidth) => {
            links.on_probed(&mut base.cx, site, bandwidth);
            // A job may have stayed at home only because its files were thought to travel slowly.
            jobs.offer_soon();
        }
        Event::Transferred(site, bandwidth) => links.on_timed(&mut base.cx, site, Some(bandwidth)),

        Event::Surveyed(survey) => base.capacity.on_survey(&mut base.cx, survey),
        Event::DiskLow(is_low) => base.capacity.on_disk_low(&mut base.cx, is_low),
        Event::DiskRoom(room) => base.capacity.on_disk_room(room),
        Event::Judged(question, refusal) => {
            let awaiting = provider.take_awaiting(&question);
            base.capacity.on_judged(question, refusal, base.cx.now);
            for (from, message) in awaiting {
                // The message was sound when it came, so an error now means that something has changed since, and is
                // ignored.
                on_message(state, from, message).ok();
                hand_out_facts(state);
            }
        }

        Event::Reserved(contract, result) => provider.on_reserved(base, contract, result),
        Event::Staged(contract, result) => provider.on_staged(base, contract, result),
        Event::Started(contract, at) => provider.on_started(base, contract, at),
        Event::Ended(contract, outcome) => provider.close(base, contract, outcome),
        Event::SetUp(reservation, result) => provider.on_set_up(base, reservation, result),
        Event::TornDown(reservation, result) => provider.on_torn_down(base, reservation, result),

        Event::Collected(contract, result) => consumer.countersign(base, contract, result),
        Event::Stalled(contract, why) => {
            consumer.on_stalled(contract, why, base.cx.now);
            jobs.give_up_if_stalled(base, consumer, contract);
        }
        Event::Gathered(job, result) => jobs.on_gathered(base, consumer, job, result),
        Event::HandedBack(contract, kept) => jobs.on_handed_back(base, consumer, contract, kept),
        Event::Numbered(contract, number) => jobs.on_numbered(&base.contracts, contract, number),
        Event::Discarded(job) => jobs.on_discarded(job),
    }
    Ok(())
}
