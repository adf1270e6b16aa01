//! Giving the machines their records at start-up, and a new config in a reload.

use std::collections::BTreeSet;

use intertie_protocol::{Paper, Pool, Time};

use super::facts::hand_out_facts;
use super::greetings::refresh_links;
use crate::accounts::Accounts;
use crate::agreements::Agreements;
use crate::base::Base;
use crate::capacity::Capacity;
use crate::config::SiteConfig;
use crate::context::Context;
use crate::contracts::OpenContracts;
use crate::ids::ContractId;
use crate::peers::Peers;
use crate::records::{Entry, JobState, Record};
use crate::restore::Restore;
use crate::routes::Routes;
use crate::state::State;
use crate::timers::Timer;
use crate::vos::Vos;

pub(crate) fn start_up(mut cx: Context, mut records: Vec<Record>, current: &BTreeSet<ContractId>) -> State {
    let last_card =
        records.iter().find_map(|one| if let Record::Card(card) = one { Some(card.clone()) } else { None });
    let base = Base {
        peers: Peers::new(&cx, last_card.as_ref().map_or(Time(0), |card| card.issued)),
        capacity: Capacity::new(&mut cx),
        restore: Restore::open(&mut cx, &mut records, current),
        contracts: OpenContracts::default(),
        agreements: Agreements::new(cx.me),
        vos: Vos::new(&mut cx),
        accounts: Accounts::new(cx.me),
        routes: Routes::default(),
        cx,
    };
    let (links, standing, adverts, consumer, provider, transit, jobs, coallocations, catch_up) =
        Default::default();
    let mut state =
        State { base, links, standing, adverts, consumer, provider, transit, jobs, coallocations, catch_up };
    restore_all(&mut state, records, last_card.as_ref().map_or(&[], |card| &card.pools));
    announce_config(&mut state);
    state.base.peers.restore_earlier_card(last_card.map(|card| card.id()));
    hand_out_facts(&mut state);
    state
}

/// The order in which records are restored. The records of each turn need the records of the turns before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    Federation,
    /// Declines and terminations, which name other papers.
    Closures,
    /// The records that need their VO's charter.
    OfVos,
    Reservations,
    RunningContracts,
    Appointments,
    WaitingContracts,
    PlacedJobs,
    WaitingJobs,
}

fn turn_of(record: &Record) -> (Turn, u64) {
    match record {
        Record::Paper(Paper::Decline(_) | Paper::Termination(_)) => (Turn::Closures, 0),
        Record::Card(_)
        | Record::Peer(_)
        | Record::Paper(_)
        | Record::Listing(..)
        | Record::Certificate(_)
        | Record::Account(_)
        | Record::Drains(_)
        | Record::Recovery(_)
        | Record::Archived(_)
        | Record::Features(_)
        | Record::ByRule(_)
        | Record::Saving(_)
        | Record::WriteOff(_)
        | Record::Subleased(_)
        | Record::Plea(..)
        | Record::TasksRun(..)
        | Record::Invitation(_)
        | Record::Charter(_) => (Turn::Federation, 0),
        Record::Edition(_)
        | Record::Lines(_)
        | Record::Secret(..)
        | Record::PeopleKey(..)
        | Record::Release(_)
        | Record::Stance(_)
        | Record::Spent(_) => (Turn::OfVos, 0),
        Record::Reservation(reservation) => (Turn::Reservations, reservation.depth.into()),
        Record::Entry(entry) => match entry.booking_order() {
            (0, start_by) => (Turn::RunningContracts, start_by.0),
            (1, start_by) => (Turn::Appointments, start_by.0),
            (_, start_by) => (Turn::WaitingContracts, start_by.0),
        },
        Record::Job(job) if job.state == JobState::Waiting => (Turn::WaitingJobs, job.order),
        Record::Job(job) => (Turn::PlacedJobs, job.order),
    }
}

/// Gives every record to its machine. `last_pools` are the pools that the site had when it last ran.
fn restore_all(state: &mut State, mut records: Vec<Record>, last_pools: &[Pool]) {
    records.sort_by_key(turn_of);
    let mut records = records.into_iter().peekable();
    let mut restore_up_to = |state: &mut State, last: Turn| {
        while let Some(record) = records.next_if(|record| turn_of(record).0 <= last) {
            restore_record(state, record, last_pools);
        }
    };
    restore_up_to(state, Turn::OfVos);
    // Bookings are made under the rules, which need the charters and agreements.
    bind_rules_and_caps(&mut state.base);
    restore_up_to(state, Turn::RunningContracts);
    state.provider.rehouse(&mut state.base);
    restore_up_to(state, Turn::WaitingJobs);
    let State { base, provider, .. } = state;
    let doubted =
        base.contracts.unended().filter(|entry| entry.is_doubted && entry.contract.provider() == base.cx.me);
    for id in doubted.map(|entry| entry.contract.id()).collect::<Vec<_>>() {
        provider.resume_doubted(base, id);
    }
    provider.shed_reservations(base);
}

fn restore_record(state: &mut State, record: Record, last_pools: &[Pool]) {
    let State { base, standing, consumer, provider, jobs, .. } = state;
    match record {
        Record::Card(_)
        | Record::Edition(_)
        | Record::Lines(_)
        | Record::Recovery(_)
        | Record::Saving(_)
        | Record::Plea(_, None)
        | Record::TasksRun(..)
        | Record::Listing(_, None) => {}
        Record::Plea(_, Some(plea)) => base.agreements.restore_plea(&mut base.cx, plea),
        Record::Stance(stance) => base.vos.restore_stance(stance),
        Record::Peer(peer) => base.peers.restore(peer),
        Record::Features(features) => base.peers.restore_features(features),
        Record::Listing(_, Some(listing)) => base.peers.restore_listing(&mut base.cx, &listing),
        Record::Certificate(certificate) => base.peers.restore_certificate(&certificate),
        Record::Paper(paper) => base.agreements.restore_paper(paper),
        Record::Invitation(issued) => base.agreements.restore_invitation(issued),
        Record::ByRule(offer) => standing.restore(offer),
        Record::Account(balance) => base.accounts.restore(balance),
        Record::Archived(archived) => base.accounts.restore_archived(archived),
        Record::Drains(drains) => base.capacity.restore_drains(&mut base.cx, drains, last_pools),
        Record::Charter(charter) => base.vos.restore_charter(&mut base.cx, charter),
        Record::Secret(vo, secret) => base.vos.restore_secret(vo, secret),
        Record::PeopleKey(vo, key) => base.vos.restore_people_key(vo, key),
        Record::Release(release) => base.vos.restore_release(release),
        Record::Spent(spent) => base.vos.restore_spent(&mut base.cx, spent),
        Record::Reservation(reservation) => provider.restore_reservation(base, reservation),
        Record::WriteOff(write_off) => base.accounts.restore_write_off(write_off),
        Record::Subleased(subleased) => base.contracts.restore_sublease(&mut base.cx, subleased),
        Record::Entry(entry) => restore_entry(state, entry),
        Record::Job(job) => jobs.restore(base, consumer, job),
    }
}

pub(super) fn restore_entry(State { base, consumer, provider, jobs, .. }: &mut State, entry: Entry) {
    let (id, is_provided) = (entry.contract.id(), entry.contract.provider() == base.cx.me);
    // The consumer comes first, since the provider may end a contract with the site itself at once.
    if entry.contract.consumer() == base.cx.me {
        consumer.restore(&mut base.cx, &entry.contract);
        jobs.restore_place_ahead(&entry.contract);
    }
    base.contracts.restore(entry);
    if is_provided {
        provider.restore(base, id);
    }
}

fn bind_rules_and_caps(Base { cx, peers, agreements, vos, capacity, .. }: &mut Base) {
    vos.bind_rules(&cx.config, agreements);
    // An imported ledger brings agreements with sites that have not been heard yet.
    let mut sites: Vec<_> = agreements.all_versions().map(|(site, _)| site).collect();
    sites.extend(peers.known());
    sites.sort();
    sites.dedup();
    for site in sites {
        capacity.set_agreement_caps(cx, agreements, site);
        agreements.watch_expiry(cx, site);
    }
    for charter in vos.charters() {
        capacity.set_vo_cap(vos, charter.vo());
    }
}

fn announce_config(State { base, standing, .. }: &mut State) {
    let partners = base.present_partners();
    base.peers.announce_config(&mut base.cx, partners);
    standing.restart(&base.peers);
}

/// Gives a running site a new config. What runs goes on and still counts, and all else is judged again.
pub(super) fn put_in_force(state: &mut State, config: SiteConfig) {
    let base = &mut state.base;
    let earlier = std::mem::replace(&mut base.cx.config, config);
    base.capacity.start_afresh(&mut base.cx, &earlier.pools);
    base.accounts.forgive_all();
    base.vos.renew_charters(&mut base.cx);
    bind_rules_and_caps(base);
    announce_config(state);
    let State { base, consumer, provider, transit, jobs, .. } = state;
    provider.start_afresh();
    transit.book_again(base, provider);
    provider.book_all_again(base);
    jobs.requeue_all(base, consumer);
    base.cx.wake(Timer::Probe);
    refresh_links(state);
}
