//! The site state machine. It has no socket, disk, clock or ambient randomness: events and the time go in,
//! records and outputs come out. The daemon and the simulator drive this same code.
//!
//! A driver owes it one thing: to carry out no output until every record taken before or with it is durable.

mod adverts;
mod consumer;
mod execution;
mod interface;
mod invitations;
mod jobs;
mod ledger;
mod peers;
mod placement;
mod provider;
mod queries;
mod queue;
mod records;
mod settlement;
mod table;
mod timers;

use intertie_policy::Planner;
use intertie_protocol::{Card, Charter, Hash, JobId, Message, Pool, Signed, SiteId, Span, Time, WorkingKey};

pub use interface::{Archive, Dropped, Effects, Event, Launch, Output};
pub use invitations::Invite;
pub use jobs::{Rejection, Submission};
pub use queries::{PeerState, Source};
pub use records::{Attempt, Entry, Issued, Job, JobState, Peer, Record, Request};

use self::timers::{Timer, Timers};

/// What the admin has decided.
#[derive(Clone, Debug)]
pub struct Policy {
    pub addresses: Vec<String>,
    pub pools: Vec<Pool>,
    pub input_limit: u64,
    pub output_limit: u64,
    /// Bytes a second that are assumed when weighing a transfer against a wait.
    pub transfer_rate: u64,
    pub default_time: Span,
    pub longest_wait: Span,
    pub most_waiting: usize,
    pub plan_depth: usize,
}

/// Who the site is.
#[derive(Clone)]
pub struct Identity {
    pub key: WorkingKey,
    /// Of the VO that holds the site's own users.
    pub charter: Signed<Charter>,
}

/// Whose a booking is. The order is that in which bookings move up: home jobs first, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    Job(u64, JobId),
    Contract(Time, Hash),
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
    jobs: table::Table<JobId, Job>,
    queue: queue::Queue,
    ledger: ledger::Ledger,
    planner: Planner<Holder>,
    adverts: adverts::Adverts,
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
        let last_card = records.iter().find_map(|record| match record {
            Record::Card(card) => Some(card.issued),
            _ => None,
        });
        let card = identity.key.sign(Card {
            issued: last_card.map_or(now, |last| now.max(last + Span(1))),
            addresses: policy.addresses.clone(),
            pools: policy.pools.clone(),
            input_limit: policy.input_limit,
            output_limit: policy.output_limit,
        });
        let mut site = Self {
            me: identity.key.site(),
            peers: peers::Peers::new(identity.key.certificate()),
            planner: Planner::new(&policy.pools, policy.plan_depth),
            effects: Effects { records: vec![Record::Card(card.clone())], outputs: vec![] },
            rng: fastrand::Rng::with_seed(seed),
            opened: now,
            timers: Timers::default(),
            invitations: Default::default(),
            jobs: Default::default(),
            queue: Default::default(),
            ledger: Default::default(),
            adverts: Default::default(),
            identity,
            policy,
            card,
            archive,
            now,
        };
        let (mut entries, mut jobs) = (Vec::new(), Vec::new());
        for record in records {
            match record {
                Record::Card(_) => {}
                Record::Peer(peer) => site.restore_peer(peer),
                Record::Agreement(agreement) => site.restore_agreement(agreement),
                Record::Invitation(issued) => site.restore_invitation(issued),
                Record::Entry(entry) => entries.push(entry),
                Record::Job(job) => jobs.push(job),
            }
        }
        // What runs is booked first, then what was promised to partners, then what waits at home.
        entries.sort_by_key(|entry| (entry.slot.is_none(), entry.contract.proposal.start_by));
        jobs.sort_by_key(|job| job.order);
        entries.into_iter().for_each(|entry| site.restore_entry(entry));
        jobs.into_iter().for_each(|job| site.restore_job(job));
        site
    }

    /// A message that is dropped has changed nothing.
    pub fn handle(&mut self, now: Time, event: Event) -> Result<(), Dropped> {
        self.set_time(now);
        match event {
            Event::Connected(certificate) => return self.on_connected(certificate),
            Event::Message(from, message) => return self.on_message(from, message),
            Event::Disconnected(site) => self.on_disconnected(site),
            Event::Staged(contract, result) => self.on_staged(contract, result),
            Event::Started(contract, at) => self.on_started(contract, at),
            Event::Ended(contract, outcome) => self.close(contract, outcome),
            Event::Collected(contract, result) => self.countersign(contract, result),
        }
        Ok(())
    }

    fn on_message(&mut self, from: SiteId, message: Message) -> Result<(), Dropped> {
        match message {
            Message::Join { offer, card, charter } => self.on_join(from, offer, card, charter),
            Message::JoinRefused { offer, refusal } => self.on_join_refused(from, offer, refusal),
            Message::Standing { card, charter, agreements } => {
                self.on_standing(from, card, charter, agreements)
            }
            _ if self.peers.get(from).is_none() => Err(Dropped::Unauthorised("no agreement with that site")),
            Message::Advert(advert) => self.on_advert(from, advert),
            Message::Propose(proposal) => self.on_propose(from, proposal),
            Message::Want(want) => self.on_want(from, want),
            Message::Refuse { contract, refusal } => self.on_refuse(from, contract, refusal),
            Message::Status(status) => self.on_status(from, status),
            Message::Unknown { contract } => self.on_unknown(from, contract),
        }
    }

    /// Does all that is due. Call it after each batch of events and commands, and at [`Self::next_wake`].
    pub fn advance(&mut self, now: Time) {
        self.set_time(now);
        loop {
            while let Some(timer) = self.timers.pop_due(self.now) {
                match timer {
                    Timer::Join(invitation) => self.review_join(invitation),
                    Timer::Job(job) => self.review_job(job),
                    Timer::Consumed(contract) => self.review_consumed(contract),
                    Timer::Provided(contract) => self.review_provided(contract),
                    Timer::Offers => self.queue.worth_offering = true,
                    Timer::Refresh => self.refresh_partners(),
                    Timer::Adverts => {}
                }
            }
            self.start_what_is_due();
            self.offer_waiting_jobs();
            if self.timers.next().is_none_or(|next| next > self.now) {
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
        self.jobs.flush(Job::is_live, |job| effects.records.push(Record::Job(job.clone())));
        self.ledger.flush(|entry| effects.records.push(Record::Entry(entry.clone())));
        effects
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
