//! The production state machine under a virtual clock, network, disk and backend. Everything follows from one seed.

mod bundles;
mod care;
mod cluster;
mod disk;
mod hooks;
mod machine;
mod network;
mod transfers;

use std::collections::BTreeMap;

use intertie_core::{
    Dropped, Effects, Event, Identity, Output, Record, Site, SiteConfig, StoreReader, Survey, command,
};
use intertie_policy::{Bug, is_planted};
use intertie_protocol::{
    Charter, Ending, Hash, JobId, Message, Name, Outcome, Proposal, Queue, RootKey, Signed, SiteId, Span,
    Time,
};

pub use self::cluster::Trouble;
pub use self::disk::{Disk, SharedCards};
pub use self::hooks::Build;
use self::machine::{Chore, Machine};
pub use self::machine::{Program, scaled};
pub use self::network::{Weather, Wire};
use self::transfers::Transfer;

/// When every simulation begins: 2030-01-01.
pub const START: Time = Time(1_893_456_000_000);

/// What someone outside the state machines can see happen at a site.
pub enum Fact<'a> {
    /// One batch has become durable.
    Wrote(&'a [Record]),
    Spoke(&'a Output),
    Told(Answer),
    Heard(usize, &'a Message),
    Dropped(&'a Dropped),
    /// The daemon has done all that was due, by its own clock.
    Stepped(&'a Site, Time),
    Began(&'a Signed<Proposal>, &'a Program),
    Finished(&'a Signed<Proposal>, &'a Outcome),
    /// A member of a bundle has run for this time. That is told when the bundle ends.
    Ran(JobId, std::ops::Range<Time>, Ending),
    /// Home has seen that a running bundle has handed back the rest of its members.
    Peeked(Hash),
    /// The site has asked a partner whether it would start this job now. The answer will bear this number.
    Asked(JobId, u64),
    /// The site has been given a survey of its batch system, at this time on its own clock.
    Surveyed(&'a Survey, Time),
    Reserved(Hash),
    /// The job's script has been taken out of the batch system's queue.
    Discarded(JobId),
    /// Hooks have changed what a cluster has on the machine.
    Built(Hash, Build),
    Crashed,
    /// The site's disk has been replaced with this disk.
    Restored(&'a Disk),
    DiskLow(bool),
    /// The bytes that jobs may fill.
    DiskRoom(u64),
    Reloaded(&'a SiteConfig),
    /// The daemon has started, with this config and this disk.
    Started(&'a SiteConfig, &'a Disk),
}

/// What a user is told.
#[derive(Clone, Copy)]
pub enum Answer {
    Submitted(JobId),
    Cancelled(JobId),
    Held(JobId),
}

pub trait Observer {
    fn see(&mut self, now: Time, site: usize, fact: Fact);
}

/// A site before it is first started.
#[derive(Clone)]
pub struct Plan {
    pub identity: Identity,
    pub policy: SiteConfig,
    /// What the site's disk holds at first.
    pub records: Vec<Record>,
    /// The cards that it holds besides.
    pub cards: SharedCards,
    /// How far the site's clock is ahead.
    pub skew: Span,
    /// The longest that a sync or a launch takes.
    pub slowness: Span,
    /// The batch system of all the site's pools, however the pools are reconfigured.
    pub queue: Option<Queue>,
}

impl Plan {
    pub fn new(name: &Name, policy: SiteConfig) -> Self {
        let secret = |role| Self::secret(name, role);
        let key = Self::root(name).certify(name.clone(), 1, &secret("working"), START);
        let charter =
            RootKey::from_secret(&secret("vo")).sign(Charter::of_site(name.clone(), key.site(), START));
        let policy = SiteConfig { addresses: vec![format!("{name}:7401")], ..policy };
        Self {
            identity: Identity { key, charter, vo_secret: secret("vo"), earlier: vec![], revocation: None },
            policy,
            records: vec![],
            cards: SharedCards::default(),
            skew: Span::ZERO,
            slowness: Span::ZERO,
            queue: None,
        }
    }

    fn secret(name: &Name, role: &str) -> [u8; 32] {
        Hash::of(format!("{name} {role}").as_bytes()).0
    }

    fn root(name: &Name) -> RootKey {
        RootKey::from_secret(&Self::secret(name, "root"))
    }

    pub fn id(&self) -> SiteId {
        self.identity.key.site()
    }

    pub fn name(&self) -> &Name {
        &self.identity.key.certificate().name
    }
}

/// All of a site that a crash destroys.
struct Daemon {
    site: Site,
    step: Option<Turn>,
    asking: Vec<Answer>,
    /// Outputs and answers that wait for a sync.
    held: Vec<(Vec<Output>, Vec<Answer>)>,
    syncing: bool,
    dialling: Vec<usize>,
    transfers: BTreeMap<Hash, Transfer>,
}

struct Node {
    plan: Plan,
    daemon: Option<Daemon>,
    /// Counts crashes, so that what a dead daemon had begun does not reach the next daemon.
    life: u32,
    disk: Disk,
    is_disk_low: bool,
    room: u64,
    backup: Vec<Record>,
    machine: Machine,
}

enum Happening {
    Step,
    /// A sync has ended, which makes this many of the held batches durable.
    Synced(usize),
    Chore(Chore),
    Transfer(Hash),
    /// A probe of this other site has taken its time.
    Probe(usize, u64),
    Arrival(usize, Box<Message>),
    /// The link to this other site is looked at.
    Link(usize),
    /// A job's process ends, whatever has become of the daemon.
    Exit(Hash),
    /// The batch system reviews its queue, whatever has become of the daemon.
    Queue,
}

/// A happening's place in the agenda: its time, whether it is a step, and a serial number. At one instant a site thus
/// takes in every event before it steps, as the daemon does with a batch.
type Turn = (Time, bool, u64);

pub struct World<O> {
    pub now: Time,
    pub observer: O,
    pub weather: Weather,
    nodes: Vec<Node>,
    places: BTreeMap<SiteId, usize>,
    network: network::Network,
    agenda: BTreeMap<Turn, (usize, u32, Happening)>,
    /// The bundles that have started, by their job and its attempt.
    journals: BTreeMap<(JobId, u32), bundles::Journal>,
    /// When each site has all of an archive of inputs that it fetches from another.
    fetched: BTreeMap<(usize, usize, Hash), Time>,
    scheduled: u64,
    rng: fastrand::Rng,
}

impl<O: Observer> World<O> {
    /// Starts every site. Disks drop final records after `memory`.
    pub fn new(plans: Vec<Plan>, wire: Wire, memory: Span, seed: u64, observer: O) -> Self {
        let node = |plan: Plan| Node {
            disk: Disk::new(memory, plan.records.clone()).sharing(plan.cards.clone()),
            plan,
            daemon: None,
            life: 0,
            is_disk_low: false,
            room: u64::MAX,
            backup: vec![],
            machine: Machine::default(),
        };
        let mut world = Self {
            now: START,
            observer,
            weather: Weather::default(),
            places: plans.iter().enumerate().map(|(index, plan)| (plan.id(), index)).collect(),
            nodes: plans.into_iter().map(node).collect(),
            network: network::Network::new(wire),
            agenda: BTreeMap::new(),
            journals: BTreeMap::new(),
            fetched: BTreeMap::new(),
            scheduled: 0,
            rng: fastrand::Rng::with_seed(seed),
        };
        for site in 0..world.nodes.len() {
            world.start(site);
            // A site that starts has an output for each member, and those of thousands of sites would not fit in memory.
            if !world.plan(site).cards.is_empty() {
                world.step(site);
            }
        }
        world
    }

    pub fn plan(&self, site: usize) -> &Plan {
        &self.nodes[site].plan
    }

    pub fn disk(&self, site: usize) -> &Disk {
        &self.nodes[site].disk
    }

    /// Returns the site's state machine, or `None` while its daemon is down.
    pub fn site(&self, site: usize) -> Option<&Site> {
        self.nodes[site].daemon.as_ref().map(|daemon| &daemon.site)
    }

    /// Whether the site has no business, job folder or transfer left.
    pub fn is_idle(&self, site: usize) -> bool {
        let Node { daemon, machine, disk, .. } = &self.nodes[site];
        let idle = |daemon: &Daemon| daemon.site.is_idle() && daemon.transfers.is_empty() && !daemon.syncing;
        // A restored site leaves alone the folder of a job that it has no record of.
        let is_stray = |id: &Hash| {
            self.site(site).is_some_and(|site| site.recovery().is_some()) && disk.entry(*id).is_none()
        };
        daemon.as_ref().is_some_and(idle) && machine.claims.keys().all(is_stray)
    }

    fn clock(&self, site: usize) -> Time {
        self.now + self.nodes[site].plan.skew
    }

    /// Does what a call to the API would do. Returns `None` while the daemon is down.
    pub fn call<T>(&mut self, site: usize, call: impl FnOnce(&mut Site, Time) -> T) -> Option<T> {
        let now = self.clock(site);
        let answer = call(&mut self.nodes[site].daemon.as_mut()?.site, now);
        self.step_at(site, self.now);
        Some(answer)
    }

    /// Gives the answer once all that was written before it is durable.
    pub fn answer(&mut self, site: usize, answer: Answer) {
        self.nodes[site].daemon.iter_mut().for_each(|daemon| daemon.asking.push(answer));
    }

    fn event(&mut self, site: usize, event: Event) {
        if let Some(Err(dropped)) = self.call(site, |site, now| site.handle(now, event)) {
            self.observer.see(self.now, site, Fact::Dropped(&dropped));
        }
    }

    /// Starts the site's daemon, unless it is already up.
    pub fn start(&mut self, site: usize) {
        let now = self.clock(site);
        let Node { plan, daemon: daemon @ None, disk, .. } = &mut self.nodes[site] else { return };
        let records = disk.records().into_iter().filter(Record::is_live).map(disk::read_back);
        let records = records.chain(disk.shared_records(plan.id())).collect();
        let (identity, policy) = (plan.identity.clone(), plan.policy.clone());
        *daemon = Some(Daemon {
            site: Site::open(identity, policy, Box::new(disk.clone()), records, self.rng.u64(..), now),
            step: None,
            asking: vec![],
            held: vec![],
            syncing: false,
            dialling: vec![],
            transfers: BTreeMap::new(),
        });
        self.observer.see(self.now, site, Fact::Started(&plan.policy, disk));
        self.sweep(site);
        self.survey(site, true);
        self.tell_of_disk(site);
        self.tell_of_room(site);
        self.step_at(site, self.now);
        self.review_links(site);
    }

    /// Changes the site's config. The change takes effect when the daemon next starts.
    pub fn reconfigure(&mut self, site: usize, policy: SiteConfig) {
        let Plan { policy: old, queue, .. } = &mut self.nodes[site].plan;
        *old = SiteConfig { addresses: old.addresses.clone(), ..policy };
        old.pools.iter_mut().for_each(|pool| pool.queue = *queue);
    }

    /// Changes the site's config and has its daemon reload it. It does nothing while the daemon is down.
    pub fn reload(&mut self, site: usize, policy: SiteConfig) {
        if self.site(site).is_some() {
            // What was decided under the old policy is judged under it.
            self.flush(site);
            self.reconfigure(site, policy);
            let policy = self.plan(site).policy.clone();
            self.observer.see(self.now, site, Fact::Reloaded(&policy));
            self.call(site, |site, now| site.execute(now, command::Reload(policy)));
            self.survey(site, false);
        }
    }

    /// Makes all that is due happen, and all that is written durable.
    fn flush(&mut self, site: usize) {
        self.step(site);
        let batches = self.daemon(site).held.len();
        self.make_durable(site, batches);
        (0..batches).for_each(|_| self.nodes[site].disk.write(vec![]));
    }

    /// Kills the daemon. Of the batches that were not synced, the first few may survive.
    pub fn crash(&mut self, site: usize) {
        let Some(daemon) = self.nodes[site].daemon.take() else { return };
        self.nodes[site].life += 1;
        self.nodes[site].machine.followed.clear();
        let survivors = self.rng.usize(..=daemon.held.len());
        self.make_durable(site, survivors);
        self.nodes[site].disk.lose_unsynced();
        self.observer.see(self.now, site, Fact::Crashed);
        self.drop_links(site);
    }

    pub fn next_time(&self) -> Option<Time> {
        self.agenda.keys().next().map(|turn| turn.0)
    }

    /// Runs all that happens before `time`.
    pub fn run_until(&mut self, time: Time) {
        while self.next_time().is_some_and(|next| next < time) {
            self.run_one();
        }
        self.now = self.now.max(time);
    }

    /// Runs the next happening. Returns `false` if nothing is left to happen.
    pub fn run_one(&mut self) -> bool {
        let Some(((time, ..), (site, life, happening))) = self.agenda.pop_first() else { return false };
        self.now = time;
        match happening {
            Happening::Arrival(from, message) => self.arrive(from, site, *message),
            Happening::Link(other) => self.review_link(site, other),
            Happening::Exit(contract) => self.exit(site, contract),
            Happening::Queue => self.review_queue(site),
            _ if life != self.nodes[site].life => {}
            Happening::Step => self.step(site),
            Happening::Synced(batches) => self.release(site, batches),
            Happening::Chore(chore) => self.do_chore(site, chore),
            Happening::Transfer(contract) => self.continue_transfer(site, contract),
            Happening::Probe(other, bytes) => self.finish_probe(site, other, bytes),
        }
        true
    }

    fn schedule(&mut self, site: usize, at: Time, happening: Happening) -> Turn {
        self.scheduled += 1;
        let turn = (at, matches!(happening, Happening::Step), self.scheduled);
        self.agenda.insert(turn, (site, self.nodes[site].life, happening));
        turn
    }

    fn soon(&mut self, site: usize, happening: Happening) {
        let delay = Span(self.rng.u64(..=self.nodes[site].plan.slowness.0));
        self.schedule(site, self.now + delay, happening);
    }

    fn daemon(&mut self, site: usize) -> &mut Daemon {
        self.nodes[site].daemon.as_mut().expect("a dead daemon does nothing")
    }

    fn step_at(&mut self, site: usize, at: Time) {
        if self.daemon(site).step.is_none_or(|turn| turn.0 > at) {
            let turn = self.schedule(site, at, Happening::Step);
            self.daemon(site).step.replace(turn).map(|later| self.agenda.remove(&later));
        }
    }

    fn step(&mut self, site: usize) {
        let clock = self.clock(site);
        let Node { daemon: Some(daemon), disk, plan, .. } = &mut self.nodes[site] else { return };
        daemon.step.take().map(|turn| self.agenda.remove(&turn));
        daemon.site.advance(clock);
        let Effects { records, outputs } = daemon.site.take_effects();
        disk.write(records);
        daemon.held.push((outputs, std::mem::take(&mut daemon.asking)));
        self.observer.see(self.now, site, Fact::Stepped(&daemon.site, clock));
        if let Some(wake) = daemon.site.next_wake().map(|wake| wake - plan.skew) {
            assert!(wake > self.now, "a site that has done all that is due wants to be woken at once");
            self.step_at(site, wake);
        }
        if !self.daemon(site).syncing {
            self.sync(site);
        }
    }

    fn sync(&mut self, site: usize) {
        let batches = self.daemon(site).held.len();
        if self.nodes[site].plan.slowness == Span::ZERO || self.nodes[site].disk.is_synced() {
            return self.release(site, batches);
        }
        if is_planted(Bug::ReplyBeforeFlush) {
            let held = self.daemon(site).held.iter_mut();
            let messages = held
                .flat_map(|(outputs, _)| outputs.extract_if(.., |output| matches!(output, Output::Send(..))));
            for message in messages.collect::<Vec<_>>() {
                self.carry_out(site, message);
            }
        }
        self.daemon(site).syncing = true;
        self.soon(site, Happening::Synced(batches));
    }

    fn make_durable(&mut self, site: usize, batches: usize) {
        for _ in 0..batches {
            self.nodes[site]
                .disk
                .sync_oldest(self.now, |records| self.observer.see(self.now, site, Fact::Wrote(records)));
        }
    }

    /// Makes the first `batches` durable, and only then lets out the outputs and answers that waited for them.
    fn release(&mut self, site: usize, batches: usize) {
        self.make_durable(site, batches);
        self.daemon(site).syncing = false;
        for (outputs, answers) in self.daemon(site).held.drain(..batches).collect::<Vec<_>>() {
            outputs.into_iter().for_each(|output| self.carry_out(site, output));
            answers.into_iter().for_each(|answer| self.observer.see(self.now, site, Fact::Told(answer)));
        }
        if !self.daemon(site).held.is_empty() {
            self.sync(site);
        }
    }

    fn carry_out(&mut self, site: usize, output: Output) {
        self.observer.see(self.now, site, Fact::Spoke(&output));
        match output {
            Output::Send(to, message) => self.send(site, self.places[&to], message),
            Output::Dial(other, _) => self.dial(site, self.places[&other], true),
            Output::HangUp(other) => self.dial(site, self.places[&other], false),
            Output::Member(..)
            | Output::Joined { .. }
            | Output::Answered { .. }
            | Output::Petitioned { .. }
            | Output::DeclinedByRule(..)
            | Output::EndedByRule(..)
            | Output::Booked(..)
            | Output::DropResults { .. }
            | Output::RolledBack(..)
            | Output::Availability(..) => {}
            Output::Probe(other, bytes) => self.probe(site, self.places[&other], bytes),
            Output::SetUp(tenancy) => self.set_up(site, &tenancy),
            Output::TearDown(tenancy) => self.tear_down(site, &tenancy),
            Output::Stage(proposal) => self.fetch_inputs(site, &proposal),
            Output::Collect { contract, from, outcome } => self.fetch_results(site, contract, from, &outcome),
            Output::Abandon(contract) => drop(self.daemon(site).transfers.remove(&contract)),
            Output::Gather(job) => {
                self.soon(site, Happening::Chore(Chore::Gather(job.id, job.request.inputs)))
            }
            Output::Peek { contract, from, .. } => {
                self.soon(site, Happening::Chore(Chore::Peek(contract, self.places[&from])))
            }
            Output::Launch(launch) => self.soon(site, Happening::Chore(Chore::Launch(launch.into()))),
            Output::Discard(job) => self.soon(site, Happening::Chore(Chore::Discard(job.id))),
            Output::Judge(question) => self.soon(site, Happening::Chore(Chore::Judge(question.into()))),
            Output::Reserve(proposal, _) => self.soon(site, Happening::Chore(Chore::Reserve(proposal.id()))),
            Output::Withdraw(contract) => self.soon(site, Happening::Chore(Chore::Withdraw(contract))),
            Output::Stop { contract, .. } => self.soon(site, Happening::Chore(Chore::Stop(contract))),
            Output::Purge(contract) => self.soon(site, Happening::Chore(Chore::Purge(contract))),
        }
    }
}
