//! What is due at the end of a batch: the timers, and then the work that is worth doing only once for many changes.

use super::facts::hand_out_facts;
use super::greetings::{refresh_links, send_join, send_standing};
use super::startup::put_in_force;
use crate::base::Base;
use crate::capacity::Holder;
use crate::facts::Fact;
use crate::state::{State, booking, governing};
use crate::timers::Timer;

pub(crate) fn do_what_is_due(state: &mut State) {
    loop {
        let mut hands_over = false;
        while let Some(timer) = state.base.cx.timers.pop_due(state.base.cx.now) {
            hands_over |= timer == Timer::Handover;
            fire(state, timer);
            hand_out_facts(state);
        }
        review_federation(state);
        state.jobs.fill_arrays(&mut state.base, &mut state.consumer);
        hand_out_facts(state);
        state.jobs.unblock(&mut state.base);
        start_what_is_due(state);
        let State { base, links, consumer, provider, jobs, .. } = state;
        jobs.place_waiting_jobs(base, links, consumer);
        if hands_over {
            jobs.hand_over_waiting_jobs(base, consumer, provider);
        }
        jobs.reclaim_quota(base, consumer);
        hand_out_facts(state);
        let State { base: Base { cx, peers, agreements, capacity, .. }, links, standing, jobs, .. } = state;
        links.measure_what_was_needed(cx, peers, agreements);
        let is_woken = cx.timers.next().is_some_and(|next| next <= cx.now);
        if !is_woken
            && !standing.is_due()
            && !jobs.has_quotas_to_review()
            && !jobs.has_arrays_to_fill()
            && !capacity.planner().is_unsettled()
        {
            break;
        }
    }
    state.adverts.send(&mut state.base, |site| state.jobs.seek_room_at(site));
}

fn fire(state: &mut State, timer: Timer) {
    let State { base, links, standing, adverts, consumer, provider, transit, jobs, catch_up, .. } = state;
    match timer {
        Timer::Join(invitation) => send_join(base, invitation),
        Timer::Job(job) => jobs.review(base, consumer, job),
        Timer::Refused(job) => jobs.reopen_pools(base, consumer, job),
        Timer::Array(array) => jobs.fill_soon(array),
        Timer::Consumed(contract) => consumer.review(base, contract),
        Timer::Provided(contract) => provider.review(base, contract),
        Timer::Forwarded(contract) => transit.give_up(base, consumer, provider, contract),
        Timer::Coallocation(job) => {
            let (coallocations, mut with) = booking(state);
            coallocations.review(&mut with, job);
        }
        Timer::Reservation(reservation) => provider.review_reservation(base, reservation),
        Timer::Offers => jobs.offer_soon(),
        Timer::Yield => jobs.plan_soon(),
        Timer::Expiry(site) => base.cx.note(Fact::AgreementChanged(site)),
        Timer::Probe => links.review(&mut base.cx, &base.agreements),
        Timer::Recall(site) => catch_up.recall(base, site),
        Timer::Forecasts => {
            for site in base.agreements.connected_partners(&base.cx) {
                links.send_forecasts(&mut base.cx, site);
            }
        }
        Timer::Standing(site) => standing.review_soon(site),
        Timer::Directory => base.peers.review_directory_soon(),
        Timer::Publish => base.peers.tell_news(&mut base.cx),
        Timer::Fetch => base.peers.request_cards(&mut base.cx),
        Timer::Adverts => adverts.review_soon(),
        Timer::Refresh => refresh_links(state),
        Timer::Maintenance => base.capacity.review_maintenance(&mut base.cx),
        Timer::Quotas => jobs.review_all_quotas_soon(),
        // Jobs are handed over only after partners have had their chance in this step.
        Timer::Handover => {}
        Timer::Vo(vo) => {
            let (vos, mut with) = governing(state);
            vos.review(&mut with, vo);
        }
    }
}

/// Brings the rules, the agreements, the card and what partners have been told up to date.
fn review_federation(state: &mut State) {
    // Bookings were made under the old rules, so everything is planned anew when a name in the rules has been bound to a VO.
    if state.base.vos.must_rebind(&state.base.cx.config, &state.base.agreements) {
        put_in_force(state, state.base.cx.config.clone());
        hand_out_facts(state);
    }
    while state.standing.is_due() {
        state.standing.apply_to_next(&mut state.base);
        hand_out_facts(state);
    }
    if state.base.peers.is_directory_due() {
        let partners = state.base.present_partners();
        let (now, Base { cx, peers, agreements, .. }) = (state.base.cx.now, &mut state.base);
        peers.review_card(cx, partners);
        peers.review_links(cx, |site| agreements.has_business_with(site, now), agreements.inviters());
        hand_out_facts(state);
    }
    let State { base, adverts, .. } = state;
    for site in base.routes.take_outdated(&base.cx, &base.peers, &base.agreements) {
        send_standing(base, site);
        adverts.send_afresh(site);
    }
}

fn start_what_is_due(state: &mut State) {
    let now = state.base.cx.now;
    state.jobs.plan_at_home(&mut state.base, &mut state.provider);
    while let Some((holder, fit, slot)) = state.base.capacity.take_due(now) {
        let State { base, consumer, provider, jobs, .. } = state;
        match holder {
            Holder::Job(_, job) => jobs.start_at_home(base, consumer, provider, job, fit, slot),
            _ => provider.start_due(base, holder, fit, slot),
        }
        hand_out_facts(state);
        state.base.capacity.replan(now);
    }
}
