//! The site state machine. It has no socket, disk, clock or ambient randomness: events and the time go in,
//! records and outputs come out. The daemon and the simulator drive this same code.
//!
//! A driver owes it one thing: to carry out no output until every record taken before or with it is durable.

mod accounts;
mod admission;
mod adverts;
mod appointments;
mod archiving;
mod availability;
mod batch;
mod booking;
mod charters;
mod consumer;
mod deferral;
mod directory;
mod dossier;
mod doubted;
mod execution;
mod explain;
mod features;
mod forwarding;
mod guests;
mod health;
mod holding;
mod inquiry;
mod interface;
mod invitations;
mod jobs;
mod joint;
mod keeper;
mod keys;
mod leaving;
mod ledger;
mod links;
mod naming;
mod negotiation;
mod papers;
mod peers;
mod people;
mod placement;
mod profiles;
mod prospects;
mod provider;
mod queries;
mod queue;
mod quotes;
mod reclaim;
mod records;
mod recovery;
mod reload;
mod reputation;
mod room;
mod rules;
mod scripts;
mod settlement;
mod standing;
mod table;
mod tallies;
mod tenancies;
mod timeline;
mod timers;
mod usage;
mod venues;
mod verdicts;
mod waiting;
mod ways;
mod wholes;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use intertie_policy::Planner;
use intertie_protocol::{
    Card, Certificate, Charter, Hash, JobId, Message, Paper, Revocation, Signed, SiteId, Time, VoId,
    WorkingKey,
};

pub use accounts::Account;
pub use accounts::Drawn;
pub use appointments::TAIL;
pub use archiving::Archived;
pub use availability::{Availability, Vista};
pub use batch::{Leases, Survey};
pub use directory::Discovery;
pub use dossier::{Fate, Series};
pub use explain::Verdict;
pub use holding::{Resizing, Sublet};
pub use interface::{Archive, Arrival, Dropped, Effects, Event, Launch, Output};
pub use invitations::Invite;
pub use jobs::NOT_IN_SLURM;
pub use jobs::{Rejection, Submission};
pub use joint::{Joint, Portion, Reserve, Role, Whole};
pub use keeper::Governor;
pub use leaving::Drain;
pub use links::SMALLEST_PROBE;
pub use links::{LinkState, Probing};
pub use peers::Contact;
pub use profiles::MOST_VALUES;
pub use profiles::{Assigned, Cluster, Extra, Hooks, Naming, Profile, Supply};
pub use queries::direction;
pub use queries::{PeerState, Source};
pub use quotes::Plan;
pub use records::{
    Attempt, Binding, Delivery, Entry, Issued, Job, JobState, Origin, Peer, Personal, Record, Request, Spent,
};
pub use recovery::Recovery;
pub use room::Room;
pub use rules::{Billing, Federation, Policy, SiteRule};
pub use scripts::{After, SlurmId};
pub use standing::StandingRule;
pub use tallies::Limits;
pub use tenancies::{Stage, Tenancy};
pub use timeline::Booked;
pub use usage::REPORT_GAP;
pub use verdicts::{JUST_SUBMITTED, Question, STAYS_AWAY, Submitter, VERDICT_LASTS};

use self::timers::{Timer, Timers};

/// Who the site is.
#[derive(Clone)]
pub struct Identity {
    pub key: WorkingKey,
    /// The first charter of the VO that holds the site's own users, and its key.
    pub charter: Signed<Charter>,
    pub vo_secret: [u8; 32],
    /// Of the keys that it has had before.
    pub earlier: Vec<Signed<Certificate>>,
    pub revocation: Option<Signed<Revocation>>,
}

/// Whose a booking is. The order is that in which bookings move up: home jobs first, then guests by
/// their priority, and the oldest of equals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    Job(u64, JobId),
    Contract(Reverse<i32>, Time, Hash),
    /// A job that this site passes on, which holds a part of an agreement and no node.
    Passing(Hash),
    Tenancy(Hash),
}

pub struct Site {
    me: SiteId,
    identity: Identity,
    policy: Policy,
    card: Signed<Card>,
    archive: Box<dyn Archive>,
    rng: fastrand::Rng,
    now: Time,
    opened: Time,
    timers: Timers,
    effects: Effects,

    peers: peers::Peers,
    invitations: invitations::Invitations,
    vos: BTreeMap<VoId, charters::Vo>,
    holds: usage::Holds,
    jobs: table::Table<JobId, Job>,
    queue: queue::Queue,
    ledger: ledger::Ledger,
    planner: Planner<Holder>,
    adverts: adverts::Adverts,
    directory: directory::Directory,
    standing: standing::Standing,
    reaches: ways::Reaches,
    forwarding: forwarding::Forwarding,
    accounts: accounts::Accounts,
    reputation: reputation::Reputation,
    drains: Vec<Drain>,
    batch: batch::Batch,
    verdicts: verdicts::Verdicts,
    tenancies: tenancies::Tenancies,
    inquiries: inquiry::Inquiries,
    bookings: booking::Bookings,
    links: links::Links,
    recovery: recovery::Recovering,
    archived: BTreeMap<SiteId, Archived>,
    tallies: tallies::Tallies,
    is_disk_low: bool,
    room: Room,
    /// The policy's rules, as they apply to the VOs that the site knows.
    rules: Vec<SiteRule>,
    are_names_stale: bool,
}

impl Site {
    /// Resumes from the live records of a store. `seed` must differ from one opening to the next.
    pub fn open(
        identity: Identity,
        policy: Policy,
        archive: Box<dyn Archive>,
        records: Vec<Record>,
        seed: u64,
        now: Time,
    ) -> Self {
        Self::open_sparing(identity, policy, archive, (records, &Default::default()), seed, now)
    }

    /// The same. If a restore is due, the contracts in `current` and their jobs are known to be up to date, and go on.
    pub fn open_sparing(
        identity: Identity,
        policy: Policy,
        archive: Box<dyn Archive>,
        (mut records, current): (Vec<Record>, &std::collections::BTreeSet<Hash>),
        seed: u64,
        now: Time,
    ) -> Self {
        let last_card = records.iter().find_map(|record| match record {
            Record::Card(card) => Some((card.issued, card.id())),
            _ => None,
        });
        let card =
            identity.key.sign(reload::card(&identity, &policy, last_card.unzip().0.unwrap_or_default(), now));
        let mut site = Self {
            me: identity.key.site(),
            peers: peers::Peers::new(&identity),
            planner: Planner::new(&policy.pools, policy.plan_depth),
            effects: Effects::default(),
            rng: fastrand::Rng::with_seed(seed),
            opened: now,
            timers: Timers::default(),
            invitations: Default::default(),
            vos: BTreeMap::new(),
            holds: Default::default(),
            jobs: Default::default(),
            queue: Default::default(),
            ledger: Default::default(),
            adverts: Default::default(),
            directory: Default::default(),
            standing: Default::default(),
            reaches: Default::default(),
            forwarding: Default::default(),
            accounts: Default::default(),
            reputation: Default::default(),
            drains: Vec::new(),
            batch: Default::default(),
            verdicts: Default::default(),
            tenancies: Default::default(),
            inquiries: Default::default(),
            bookings: Default::default(),
            links: Default::default(),
            recovery: Default::default(),
            archived: BTreeMap::new(),
            tallies: Default::default(),
            is_disk_low: false,
            room: Room::ENDLESS,
            rules: policy.rules.clone(),
            are_names_stale: false,
            identity,
            policy,
            card,
            archive,
            now,
        };
        site.enter_load();
        site.begin_recovery(&mut records, current);
        site.restore(records);
        site.announce_policy();
        site.directory.earlier = last_card.unzip().1;
        site
    }

    fn restore(&mut self, mut records: Vec<Record>) {
        self.restore_charter(self.identity.charter.clone());
        self.vo_mut(self.card.vo).secret = Some(self.identity.vo_secret);
        // Each needs those before it. What runs is booked first, then what was promised, then what waits at home.
        records.sort_by_key(|record| match record {
            Record::Paper(Paper::Decline(_) | Paper::Termination(_)) => (0, 1),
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
            | Record::Invitation(_)
            | Record::Charter(_) => (0, 0),
            Record::Edition(_)
            | Record::Secret(..)
            | Record::PeopleKey(..)
            | Record::Release(_)
            | Record::Spent(_) => (1, 0),
            Record::Tenancy(tenancy) => (2, tenancy.depth.into()),
            Record::Entry(entry) => (3 + entry.booking_order().0, entry.booking_order().1.0),
            Record::Job(job) => (6 + u8::from(job.state == JobState::Waiting), job.order),
        });
        let last_pools = records.iter().find_map(|record| match record {
            Record::Card(card) => Some(card.pools.clone()),
            _ => None,
        });
        let last_pools = last_pools.unwrap_or_default();
        let is_booking =
            |record: &Record| matches!(record, Record::Tenancy(_) | Record::Entry(_) | Record::Job(_));
        let waits = |record: &Record| match record {
            Record::Entry(entry) => entry.slot.is_none(),
            record => matches!(record, Record::Job(_)),
        };
        let waiting = records.split_off(records.partition_point(|record| !waits(record)));
        let running = records.split_off(records.partition_point(|record| !is_booking(record)));
        records.into_iter().for_each(|record| self.restore_record(record, &last_pools));
        // Bookings are made under the rules, which need the charters and agreements.
        self.bind_rules();
        running.into_iter().for_each(|record| self.restore_record(record, &last_pools));
        self.rehouse();
        waiting.into_iter().for_each(|record| self.restore_record(record, &last_pools));
        // Only now, since they may end at once, and their jobs with them.
        let open = self.live_entries().filter(|entry| entry.is_doubted).map(|entry| &entry.contract);
        let provided = open.filter(|one| one.provider() == self.me && one.receipt.is_none());
        provided.map(|one| one.id()).collect::<Vec<_>>().into_iter().for_each(|id| self.resume_doubted(id));
        self.shed_reservations();
    }

    /// `last_pools` are those that the site had when it last ran.
    fn restore_record(&mut self, record: Record, last_pools: &[intertie_protocol::Pool]) {
        match record {
            Record::Card(_) | Record::Edition(_) | Record::Recovery(_) => {}
            Record::Archived(archived) => drop(self.archived.insert(archived.partner, archived)),
            Record::Features(told) => drop(self.peers.features.insert(told.card.signer(), told)),
            Record::Peer(peer) => self.restore_peer(peer),
            Record::Paper(paper) => self.restore_paper(paper),
            Record::Listing(_, listing) => listing.iter().for_each(|one| self.restore_listing(one)),
            Record::Certificate(certificate) => self.peers.restore_certificate(&certificate),
            Record::Account(account) => self.accounts.all.restore(account.partner, account),
            Record::ByRule(offer) => drop(self.standing.signed.insert(offer)),
            Record::Drains(drains) => {
                self.drains = drains;
                self.pass_drains_on(last_pools);
            }
            Record::Invitation(issued) => self.restore_invitation(issued),
            Record::Charter(charter) => self.restore_charter(charter),
            Record::Secret(vo, secret) => self.vo_mut(vo).secret = Some(secret),
            Record::PeopleKey(vo, key) => self.vo_mut(vo).people_key = Some(key),
            Record::Release(release) => {
                drop(self.vo_mut(release.vo).releases.insert(release.signer(), release))
            }
            Record::Spent(spent) => self.restore_spent(spent),
            Record::Tenancy(tenancy) => self.restore_tenancy(tenancy),
            Record::Entry(entry) => self.restore_entry(entry),
            Record::Job(job) => self.restore_job(job),
        }
    }

    /// A message that is dropped has changed nothing.
    pub fn handle(&mut self, now: Time, event: Event) -> Result<(), Dropped> {
        self.set_time(now);
        match event {
            Event::Connected(certificate) => return self.on_connected(certificate),
            Event::Message(from, message) => return self.on_message(from, message),
            Event::Disconnected(site) => self.on_disconnected(site),
            Event::Measured { site, round_trip, offset } => self.on_measured(site, round_trip, offset),
            Event::DiskLow(is_low) => self.on_disk(is_low),
            Event::DiskRoom(room) => self.room = room,
            Event::Stalled(contract, why) => self.on_stalled(contract, why),
            Event::Probed(site, bandwidth) => self.on_timed(site, bandwidth, true),
            Event::Transferred(site, bandwidth) => self.on_timed(site, Some(bandwidth), false),
            Event::SetUp(tenancy, result) => self.on_set_up(tenancy, result),
            Event::TornDown(tenancy, result) => self.on_torn_down(tenancy, result),
            Event::Surveyed(survey) => self.on_survey(survey),
            Event::Judged(question, refusal) => self.on_judged(question, refusal),
            Event::Reserved(contract, result) => self.on_reserved(contract, result),
            Event::Staged(contract, result) => self.on_staged(contract, result),
            Event::Started(contract, at) => self.on_started(contract, at),
            Event::Numbered(contract, number) => self.on_numbered(contract, number),
            Event::Discarded(job) => self.on_discarded(job),
            Event::Ended(contract, outcome) => self.close(contract, outcome),
            Event::Collected(contract, result) => self.countersign(contract, result),
        }
        Ok(())
    }

    fn on_message(&mut self, from: SiteId, message: Message) -> Result<(), Dropped> {
        self.note_contact(from);
        match message {
            Message::Join { offer, about } => self.on_join(from, offer, about),
            Message::JoinRefused { offer, refusal } => self.on_join_refused(from, offer, refusal),
            Message::Standing { about, agreements, papers } => {
                self.on_standing(from, about, agreements, papers)
            }
            Message::PeopleKey(vo, key) => self.on_people_key(from, vo, key),
            Message::Features(features) => self.on_features(from, features),
            Message::WantWith(want, extras) => self.on_message(from, Message::Want(want.with(extras))),
            Message::Paper(paper) => self.on_paper(from, paper),
            Message::Directory { own, digest } => self.on_directory(from, own, digest),
            Message::Cards(cards) => self.on_cards(from, cards),
            Message::Keys { certificates, revocation } => self.on_keys(from, &certificates, revocation),
            // A site that has lost its store is its sender's partner, and does not know it yet.
            Message::Latest(_) if !self.is_partner(from) => Ok(()),
            _ if !self.is_partner(from) => Err(Dropped::Unauthorised("no agreement with that site")),
            Message::Want(want) if self.is_too_soon(from, want.contract) => Ok(()),
            Message::Status(status) if self.is_too_soon(from, status.proposal.id()) => Ok(()),
            Message::Latest(latest) => self.on_latest(from, &latest),
            Message::Recall { id, after } => self.on_recall(from, id, after),
            Message::Recollection(answer) => self.on_recollection(from, answer),
            Message::Advert(advert) => self.on_advert(from, advert),
            Message::Propose { proposal, certificate } => self.on_propose(from, proposal, certificate),
            Message::Statement { id, statement, unsettled } => {
                self.on_statement(from, id, statement, unsettled)
            }
            Message::Want(want) => self.on_want(from, want),
            Message::Refuse { contract, refusal } => self.on_refuse(from, contract, refusal),
            Message::Status(status) => self.on_status(from, status),
            Message::Unknown { contract } => self.on_unknown(from, contract),
            Message::Charter(charter) => self.on_charter(from, charter),
            Message::Release(release) => self.on_release(from, release),
            Message::Petition(petition) => self.on_petition(from, petition),
            Message::Ask { id, proposal } => self.on_ask(from, id, &proposal),
            Message::Answer { id, refusal } => self.on_answer(from, id, refusal),
            Message::Inquire { id, proposal, until } => self.on_inquiry(from, id, &proposal, until),
            Message::Quote { id, quote } => self.on_quote(from, id, quote),
            Message::Forecasts(forecasts) => self.on_forecasts(from, forecasts),
        }
    }

    /// Does all that is due. Call it after each batch of events and commands, and at [`Self::next_wake`].
    pub fn advance(&mut self, now: Time) {
        self.set_time(now);
        loop {
            let mut hands_over = false;
            while let Some(timer) = self.timers.pop_due(self.now) {
                match timer {
                    Timer::Join(invitation) => self.review_join(invitation),
                    Timer::Job(job) => self.review_job(job),
                    Timer::Consumed(contract) => self.review_consumed(contract),
                    Timer::Provided(contract) => self.review_provided(contract),
                    Timer::Whole(job) => self.review_whole(job),
                    Timer::Tenancy(tenancy) => self.review_tenancy(tenancy),
                    Timer::Probe => self.review_links(),
                    Timer::Recall(site) => self.recall(site),
                    Timer::Forecasts => {
                        self.connected_partners().into_iter().for_each(|site| self.send_forecasts(site))
                    }
                    Timer::Offers => self.queue.worth_offering = true,
                    Timer::Passing(contract) => self.give_up_forwarding(contract),
                    Timer::Refresh => self.refresh_links(),
                    Timer::Standing(site) => drop(self.standing.due.insert(site)),
                    Timer::Directory => self.directory.stale = true,
                    Timer::Publish => self.publish_card(),
                    Timer::Vo(vo) => self.review_vo(vo),
                    Timer::Handover => hands_over = true,
                    Timer::Gates => self.review_gates(),
                    Timer::Adverts => self.adverts.stale = true,
                }
            }
            self.review_names();
            self.apply_standing_rules();
            self.review_directory();
            self.review_reaches();
            self.open_gates();
            self.start_what_is_due();
            self.offer_waiting_jobs();
            hands_over.then(|| self.hand_over_waiting_jobs());
            self.reclaim_quota();
            let woken = self.timers.next().is_some_and(|next| next <= self.now);
            if !woken
                && self.standing.due.is_empty()
                && self.queue.gates.is_empty()
                && !self.planner.is_unsettled()
            {
                break;
            }
        }
        self.send_adverts();
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.timers.next().into_iter().chain(self.planner.next_start(self.now)).min()
    }

    /// The records are one atomic batch, which the archive must show before the site is called again.
    pub fn take_effects(&mut self) -> Effects {
        let mut effects = std::mem::take(&mut self.effects);
        self.directory.unstored.clear();
        self.jobs.flush(Job::needs_care, |job| effects.records.push(Record::Job(job.clone())));
        self.ledger.flush(|entry| {
            self.tallies.count_files(self.me, entry);
            effects.records.push(Record::Entry(entry.clone()))
        });
        let is_live = |tenancy: &Tenancy| tenancy.stage != Stage::Over;
        self.tenancies.all.flush(is_live, |tenancy| effects.records.push(Record::Tenancy(tenancy.clone())));
        self.accounts.all.flush(|_| true, |account| effects.records.push(Record::Account(account.clone())));
        effects
    }

    /// Rises with each change to a contract.
    pub fn progress(&self) -> u64 {
        self.ledger.edits
    }

    /// The site's time never runs backwards, even if the clock does.
    fn set_time(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    fn emit(&mut self, output: Output) {
        self.effects.outputs.push(output);
    }

    fn send(&mut self, to: SiteId, message: Message) {
        if self.peers.is_connected(to) {
            self.emit(Output::Send(to, message));
        }
    }
}
