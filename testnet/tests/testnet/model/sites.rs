//! The real state machines. A `Site` cannot be copied or compared, but it follows from its disk at the last start and
//! its inputs since. So that history stands for its state, and is replayed when it gets a new input.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use intertie::config::Config;
use intertie_core::{
    Effects, Entry, Event, Identity, Invite, Job, Output, Record, Request, Site, SiteConfig, StoreReader,
    Submission, command,
};
use intertie_policy::Demand;
use intertie_protocol::{
    Amount, Blob, Charter, Contract, Hash, JobId, Message, Place, RootKey, Signed, SiteId, Span, Task, Time,
    codec,
};

use super::invariants;
use super::world::{Chore, Due, Exit, START};

pub(super) const FILE: Blob = Blob { hash: Hash([7; 32]), size: 100 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Input {
    /// With a seed.
    Open(u64),
    Wake,
    Invite(usize),
    /// Takes up the invitation that this state of another site holds.
    Join(State),
    Submit,
    Cancel,
    Connected(usize),
    Disconnected(usize),
    /// The sender, and the number of the message.
    Message(usize, usize),
    Staged(Hash),
    Started(Hash, Time),
    Ended(Hash, Exit),
    Collected(Hash),
}

#[derive(Clone, Default)]
pub(super) struct Disk(BTreeMap<(u8, [u8; 32]), Arc<Record>>);

impl Disk {
    fn records(&self) -> impl Iterator<Item = &Record> {
        self.0.values().map(Arc::as_ref)
    }

    pub(super) fn contracts(&self) -> impl Iterator<Item = &Contract> {
        self.records()
            .filter_map(|record| if let Record::Entry(one) = record { Some(&one.contract) } else { None })
    }

    pub(super) fn contract(&self, id: Hash) -> Option<&Contract> {
        self.contracts().find(|contract| contract.id() == id)
    }

    pub(super) fn job(&self) -> Option<&Job> {
        self.records().find_map(|record| if let Record::Job(job) = record { Some(job) } else { None })
    }
}

#[derive(Clone, Default)]
struct Mounted(Arc<Mutex<Arc<Disk>>>);

impl Mounted {
    fn read(&self, kind: u8, id: [u8; 32]) -> Option<Record> {
        self.0.lock().unwrap().0.get(&(kind, id)).map(|record| Record::clone(record))
    }
}

impl StoreReader for Mounted {
    fn listing(&self, site: SiteId) -> Option<intertie_protocol::Listing> {
        if let Record::Listing(_, listing) = self.read(Record::LISTING, site.0)? { listing } else { None }
    }

    fn job(&self, id: JobId) -> Option<Job> {
        if let Record::Job(job) = self.read(Job::KIND, id.0)? { Some(job) } else { None }
    }

    /// The model has no arrays.
    fn lines(&self, _: Hash) -> Option<intertie_core::Lines> {
        None
    }

    fn entry(&self, id: Hash) -> Option<Entry> {
        if let Record::Entry(entry) = self.read(Entry::KIND, id.0)? { Some(entry) } else { None }
    }

    fn edition(&self, id: Hash) -> Option<Signed<Charter>> {
        if let Record::Edition(charter) = self.read(Record::EDITION, id.0)? { Some(charter) } else { None }
    }

    fn contracts(&self, _: Option<Place>, _: usize) -> Vec<Contract> {
        unreachable!("only a restored site asks for its partners' contracts")
    }
}

/// Names a [`Step`], and so a history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct State(usize);

type Cause = (State, Time, Input);

#[derive(Default)]
pub(super) struct Step {
    /// `None` while the daemon is down.
    cause: Option<Cause>,
    /// With the step's own batch.
    pub(super) disk: Arc<Disk>,
    pub(super) outputs: Vec<Due>,
    pub(super) wake: Option<Time>,
    pub(super) is_idle: bool,
}

struct Plan {
    identity: Identity,
    policy: SiteConfig,
    mounted: Mounted,
    /// The last that ran, which needs no replay to go on.
    running: Option<(State, Site)>,
}

impl Plan {
    fn new(site: usize, cpus: u64) -> Self {
        let name: intertie_protocol::Name = format!("site{site}").parse().unwrap();
        let secret = |role: &str| Hash::of(format!("{name} {role}").as_bytes()).0;
        let key = RootKey::from_secret(&secret("root")).certify(name.clone(), 1, &secret("working"), START);
        let charter =
            RootKey::from_secret(&secret("vo")).sign(Charter::of_site(name.clone(), key.site(), START));
        let config = format!("[[pool]]\nname = 'main'\ncpus = {cpus}\nmemory = '4G'");
        let config = Config::parse(&config, Path::new("site.toml")).unwrap();
        let policy = config.policy(vec![format!("{name}:7401")], &Ok(()));
        let identity = Identity { key, charter, vo_secret: secret("vo"), earlier: vec![], revocation: None };
        Self { identity, policy, mounted: Mounted::default(), running: None }
    }
}

#[derive(Default)]
pub(super) struct Sites {
    pub(super) agreements: Vec<(usize, usize)>,
    pub(super) messages: Vec<Message>,
    numbers: BTreeMap<Hash, usize>,
    plans: Vec<Plan>,
    steps: Vec<Step>,
    known: BTreeMap<Cause, State>,
    /// By site and digest of its disk.
    down: BTreeMap<(usize, Hash), State>,
}

impl std::ops::Index<State> for Sites {
    type Output = Step;

    fn index(&self, state: State) -> &Step {
        &self.steps[state.0]
    }
}

impl Sites {
    pub(super) fn new(cpus: &[u64], agreements: &[(usize, usize)]) -> Self {
        let plans = cpus.iter().enumerate().map(|(site, cpus)| Plan::new(site, *cpus)).collect();
        Self { plans, agreements: agreements.into(), ..Self::default() }
    }

    pub(super) fn count(&self) -> usize {
        self.plans.len()
    }

    pub(super) fn steps(&self) -> usize {
        self.steps.len()
    }

    pub(super) fn place(&self, id: SiteId) -> usize {
        self.plans.iter().position(|plan| plan.identity.key.site() == id).unwrap()
    }

    pub(super) fn is_up(&self, state: State) -> bool {
        self[state].cause.is_some()
    }

    /// Histories that leave the same disk meet here.
    pub(super) fn stopped(&mut self, site: usize, disk: Arc<Disk>) -> State {
        let digest =
            Hash::of(&codec::encode(&disk.records().map(intertie_store::format::encode).collect::<Vec<_>>()));
        *self.down.entry((site, digest)).or_insert_with(|| {
            self.steps.push(Step { disk, ..Step::default() });
            State(self.steps.len() - 1)
        })
    }

    pub(super) fn step(&mut self, site: usize, cause: Cause) -> State {
        if let Some(state) = self.known.get(&cause) {
            return *state;
        }
        let resumed = self.resume(site, cause.0);
        let (machine, Effects { records, outputs }) = self.execute(site, resumed, cause);
        let mut disk = self[cause.0].disk.clone();
        for record in records {
            Arc::make_mut(&mut disk).0.insert(record.key(), record.into());
        }
        invariants::of_a_step(&self[cause.0].disk, &disk, &outputs, cause.2);
        let outputs = outputs.into_iter().filter_map(|output| self.due(site, output)).collect();
        let (state, wake, is_idle) = (State(self.steps.len()), machine.next_wake(), machine.is_idle());
        self.steps.push(Step { cause: Some(cause), disk, outputs, wake, is_idle });
        self.known.insert(cause, state);
        self.plans[site].running = Some((state, machine));
        state
    }

    /// `None` while the daemon is down.
    fn resume(&mut self, site: usize, state: State) -> Option<Site> {
        if let Some((_, machine)) = self.plans[site].running.take_if(|(last, _)| *last == state) {
            return Some(machine);
        }
        let history: Vec<_> = std::iter::successors(self[state].cause, |cause| self[cause.0].cause).collect();
        let machine =
            history.into_iter().rfold(None, |machine, cause| Some(self.execute(site, machine, cause).0))?;
        assert_eq!(machine.next_wake(), self[state].wake, "a replay went another way");
        Some(machine)
    }

    fn execute(&self, site: usize, resumed: Option<Site>, (before, now, input): Cause) -> (Site, Effects) {
        let (Plan { identity, policy, mounted, .. }, disk) = (&self.plans[site], &self[before].disk);
        *mounted.0.lock().unwrap() = disk.clone();
        let mut machine = resumed.unwrap_or_else(|| {
            let Input::Open(seed) = input else { unreachable!() };
            let live = disk.records().filter(|record| record.is_live()).cloned().collect();
            Site::open(identity.clone(), policy.clone(), Box::new(mounted.clone()), live, seed, now)
        });
        let key = |other: usize| &self.plans[other].identity.key;
        let mut handle = |event| machine.handle(now, event).expect("an honest site's word was dropped");
        match input {
            Input::Open(_) | Input::Wake => {}
            Input::Connected(other) => handle(Event::Connected(key(other).certificate().clone())),
            Input::Disconnected(other) => handle(Event::Disconnected(key(other).site())),
            Input::Message(from, number) => {
                handle(Event::Message(key(from).site(), self.messages[number].clone()))
            }
            Input::Staged(contract) => handle(Event::Staged(contract, Ok(()))),
            Input::Started(contract, at) => handle(Event::Started(contract, at)),
            Input::Ended(contract, exit) => handle(Event::Ended(contract, exit.outcome())),
            Input::Collected(contract) => handle(Event::Collected(contract, Ok(Default::default()))),
            Input::Invite(other) => {
                let mut invite = Invite::simple(Amount::UNLIMITED, Amount::UNLIMITED, [other as u8; 16]);
                (invite.give.transit, invite.take.transit) = (true, true);
                machine.execute(now, invite);
            }
            Input::Join(inviter) => {
                let unused = self[inviter].disk.records().find_map(|record| match record {
                    Record::Invitation(issued) if issued.used_by.is_none() => Some(issued.invitation.clone()),
                    _ => None,
                });
                machine.execute(now, command::Join(unused.unwrap())).unwrap();
            }
            Input::Submit => drop(machine.execute(now, submission(&machine)).unwrap()),
            Input::Cancel => machine.execute(now, command::Cancel(disk.job().unwrap().id)),
        }
        machine.advance(now);
        let effects = machine.take_effects();
        (machine, effects)
    }

    fn due(&mut self, site: usize, output: Output) -> Option<Due> {
        Some(match output {
            Output::Send(to, message) => {
                let number = *self.numbers.entry(Hash::of(&codec::encode(&message))).or_insert_with(|| {
                    self.messages.push(message);
                    self.messages.len() - 1
                });
                Due::Message { from: site, to: self.place(to), number }
            }
            Output::Stage(proposal) => Due::Transfer(site, Input::Staged(proposal.id())),
            Output::Collect { contract, .. } => Due::Transfer(site, Input::Collected(contract)),
            Output::Launch(launch) => {
                let chore = Chore::Launch { permit: launch.permit.id(), start_by: launch.proposal.start_by };
                Due::Chore(site, launch.proposal.id(), chore)
            }
            Output::Withdraw(contract) => Due::Chore(site, contract, Chore::Withdraw),
            Output::Stop { contract, .. } => Due::Chore(site, contract, Chore::Stop),
            Output::Purge(contract) => Due::Chore(site, contract, Chore::Purge),
            Output::RolledBack(..) => panic!("a whole store is taken for rolled back"),
            _ => return None,
        })
    }
}

fn submission(home: &Site) -> Submission {
    let mut request =
        Request::simple(home.own_vo(), "/site0".into(), Demand::new(2, 1, None, 0), Span::minutes(1));
    (request.transit, request.inputs) = (true, Some(FILE));
    Submission { key: "job".into(), request, task: Task { command: vec!["true".into()], ..Task::default() } }
}
