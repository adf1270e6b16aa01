//! A few sites with a perfect network and disk, and no backend.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use intertie_core::command::{Command, Join};
use intertie_core::{
    Entry, Event, Identity, Invite, Job, JobState, Launch, Lines, Output, Record, Recovery, Rejection,
    Request, Site, SiteConfig, StoreReader, Submission,
};
use intertie_policy::Demand;
use intertie_protocol::{
    Amount, Blob, Charter, Contract, Ending, Feature, Hash, JobId, Listing, Message, Name, Outcome, Place,
    Pool, RootKey, Shape, Signed, SiteId, Span, Task, Time,
};

pub(crate) const HOME: usize = 0;
pub(crate) const HOST: usize = 1;
/// The time limit of every job.
pub(crate) const DURATION: Span = Span::minutes(10);
/// The time that a contract without inputs waits for its permit.
pub(crate) const PERMIT_TIME: Span = Span::seconds(90);
/// By then every site takes such a job for over: its start window, its duration, twice the skew, and two minutes.
pub(crate) const SURELY_OVER: Span = Span::seconds(90 + 600 + 120 + 120);
pub(crate) const MOMENT: Span = Span::seconds(1);
pub(crate) const FILE: Blob = Blob { hash: Hash([7; 32]), size: 1000 };

type Records = BTreeMap<(u8, [u8; 32]), Record>;

#[derive(Clone, Default)]
struct Disk(Arc<Mutex<Records>>);

impl Disk {
    fn read(&self, kind: u8, key: [u8; 32]) -> Option<Record> {
        self.0.lock().unwrap().get(&(kind, key)).cloned()
    }

    fn entries(&self) -> Vec<Entry> {
        let all = self.0.lock().unwrap().clone().into_values();
        let mut entries: Vec<_> =
            all.filter_map(|one| if let Record::Entry(entry) = one { Some(entry) } else { None }).collect();
        entries.sort_by_key(|entry| entry.contract.place());
        entries
    }
}

impl StoreReader for Disk {
    fn listing(&self, site: SiteId) -> Option<Listing> {
        if let Record::Listing(_, listing) = self.read(Record::LISTING, site.0)? { listing } else { None }
    }

    fn job(&self, id: JobId) -> Option<Job> {
        if let Record::Job(job) = Job::KINDS.into_iter().find_map(|kind| self.read(kind, id.0))? {
            Some(job)
        } else {
            None
        }
    }

    fn lines(&self, key: Hash) -> Option<Lines> {
        if let Record::Lines(lines) = self.read(Lines::KIND, key.0)? { Some(lines) } else { None }
    }

    fn entry(&self, id: Hash) -> Option<Entry> {
        if let Record::Entry(entry) = self.read(Entry::KIND, id.0)? { Some(entry) } else { None }
    }

    fn edition(&self, id: Hash) -> Option<Signed<Charter>> {
        if let Record::Edition(charter) = self.read(Record::EDITION, id.0)? { Some(charter) } else { None }
    }

    fn contracts(&self, after: Option<Place>, most: usize) -> Vec<Contract> {
        self.entries()
            .into_iter()
            .map(|entry| entry.contract)
            .filter(|one| Some(one.place()) > after)
            .take(most)
            .collect()
    }
}

struct Member {
    identity: Identity,
    disk: Disk,
    site: Site,
    /// What it has told its driver to do, apart from messages.
    outputs: Vec<Output>,
}

pub(crate) struct Federation {
    pub(crate) now: Time,
    /// Says which messages are lost, given the sender's index.
    pub(crate) loses: fn(usize, &Message) -> bool,
    members: Vec<Member>,
    submissions: u32,
}

/// The config of a site with one node of so many CPUs, or without any.
pub(crate) fn config(cpus: u64) -> SiteConfig {
    let node = Shape { nodes: 1, each: Amount { cpus, memory: cpus << 30, gpus: 0 } };
    SiteConfig {
        addresses: vec!["site:7401".into()],
        pools: Vec::from_iter((cpus > 0).then(|| Pool::plain("main".parse().unwrap(), node))),
        unsafe_pools: BTreeMap::new(),
        hosts: BTreeMap::new(),
        leases: Default::default(),
        features: Feature::ALL.into(),
        modules: vec![],
        time_zone: intertie_policy::TimeZone::UTC,
        profiles: vec![],
        probing: Default::default(),
        rules: vec![],
        input_limit: 1 << 30,
        output_limit: 1 << 30,
        disk_limit: 1 << 30,
        transfer_rate: 10 << 20,
        default_time: DURATION,
        longest_wait: Span::hours(4),
        most_waiting: 100,
        limits: Default::default(),
        plan_depth: 100,
        order: Default::default(),
        half_life: Span::hours(1),
        federation: Default::default(),
    }
}

impl Federation {
    /// Sites of so many CPUs. Each has an agreement with the next that lends everything and allows transit.
    pub(crate) fn line(cpus: &[u64]) -> Self {
        Self::line_of(cpus.iter().map(|cpus| config(*cpus)).collect())
    }

    pub(crate) fn line_of(configs: Vec<SiteConfig>) -> Self {
        let mut federation = Self::of_strangers(configs);
        for inviter in 1..federation.members.len() {
            federation.agree(inviter - 1, inviter);
        }
        federation.wait(Span::seconds(5));
        federation
    }

    /// Gives two linked sites an agreement that lends everything and allows transit.
    pub(crate) fn agree(&mut self, joiner: usize, inviter: usize) {
        let mut invite = Invite::simple(Amount::UNLIMITED, Amount::UNLIMITED, [inviter as u8; 16]);
        (invite.give.transit, invite.take.transit, invite.notice) = (true, true, Span::seconds(30));
        let invitation = self.execute(inviter, invite);
        self.execute(joiner, Join(invitation)).unwrap();
    }

    /// Sites without agreements. Each has a link to the next.
    pub(crate) fn of_strangers(configs: Vec<SiteConfig>) -> Self {
        let now = Time(1_893_456_000_000);
        let member = |(index, config): (usize, SiteConfig)| {
            let name: Name = ["north", "south", "east", "west", "up", "down", "far"][index].parse().unwrap();
            let secret = |role: u8| [3 * index as u8 + role; 32];
            let key = RootKey::from_secret(&secret(0)).certify(name.clone(), 1, &secret(1), now);
            let charter = RootKey::from_secret(&secret(2)).sign(Charter::of_site(name, key.site(), now));
            let identity = Identity { key, charter, vo_secret: secret(2), earlier: vec![], revocation: None };
            let disk = Disk::default();
            let site =
                Site::open(identity.clone(), config, Box::new(disk.clone()), vec![], index as u64, now);
            Member { identity, disk, site, outputs: vec![] }
        };
        let members = configs.into_iter().enumerate().map(member).collect();
        let mut federation = Self { now, loses: |_, _| false, members, submissions: 0 };
        for index in 1..federation.members.len() {
            federation.link(index - 1, index);
        }
        federation
    }

    pub(crate) fn site(&self, index: usize) -> &Site {
        &self.members[index].site
    }

    pub(crate) fn link(&mut self, one: usize, other: usize) {
        for (to, from) in [(one, other), (other, one)] {
            let certificate = self.members[from].identity.key.certificate().clone();
            self.members[to].site.handle(self.now, Event::Connected(certificate)).unwrap();
        }
        self.settle();
    }

    /// Runs the sites and delivers their messages until all is said.
    fn settle(&mut self) {
        let mut is_quiet = false;
        while !std::mem::replace(&mut is_quiet, true) {
            for from in 0..self.members.len() {
                let Member { site, disk, .. } = &mut self.members[from];
                site.advance(self.now);
                let (effects, sender) = (site.take_effects(), site.id());
                disk.0
                    .lock()
                    .unwrap()
                    .extend(effects.records.into_iter().map(|record| (record.key(), record)));
                for output in effects.outputs {
                    match output {
                        Output::Send(_, message) if (self.loses)(from, &message) => {}
                        Output::Send(to, message) => {
                            let receiver =
                                self.members.iter_mut().find(|member| member.site.id() == to).unwrap();
                            receiver.site.handle(self.now, Event::Message(sender, message)).ok();
                            is_quiet = false;
                        }
                        output => self.members[from].outputs.push(output),
                    }
                }
            }
        }
    }

    pub(crate) fn wait(&mut self, span: Span) {
        let until = self.now + span;
        while self.now < until {
            self.now = self
                .members
                .iter()
                .filter_map(|member| member.site.next_wake())
                .fold(until, Time::min)
                .max(self.now);
            self.settle();
        }
    }

    pub(crate) fn execute<C: Command>(&mut self, index: usize, command: C) -> C::Reply {
        let reply = self.members[index].site.execute(self.now, command);
        self.settle();
        reply
    }

    pub(crate) fn tell(&mut self, index: usize, event: Event) {
        self.members[index].site.handle(self.now, event).unwrap();
        self.settle();
    }

    /// Opens the site again from its disk with this config, and makes its links again. What it had said is forgotten.
    pub(crate) fn restart_with(&mut self, index: usize, config: SiteConfig) {
        let Member { identity, disk, site, outputs } = &mut self.members[index];
        let records = disk.0.lock().unwrap().values().filter(|record| record.is_live()).cloned().collect();
        *site = Site::open(identity.clone(), config, Box::new(disk.clone()), records, self.now.0, self.now);
        outputs.clear();
        self.settle();
        for other in (0..self.members.len()).filter(|other| other.abs_diff(index) == 1) {
            self.link(index, other);
        }
    }

    pub(crate) fn restart(&mut self, index: usize) {
        self.restart_with(index, self.site(index).config().clone());
    }

    pub(crate) fn back_up(&self, index: usize) -> Records {
        self.members[index].disk.0.lock().unwrap().clone()
    }

    /// Puts an older disk in place without the site's knowing.
    pub(crate) fn roll_back(&mut self, index: usize, backup: Records) {
        *self.members[index].disk.0.lock().unwrap() = backup;
        self.restart(index);
    }

    pub(crate) fn restore(&mut self, index: usize, mut backup: Records) {
        let due = Record::Recovery(Recovery { is_due: true, ..Recovery::default() });
        backup.insert(due.key(), due);
        self.roll_back(index, backup);
    }

    /// The submission of a job of one CPU, which `edit` may change.
    pub(crate) fn submission(&mut self, index: usize, edit: impl FnOnce(&mut Request)) -> Submission {
        let own = &self.members[index].identity.charter;
        let request =
            Request::simple(own.vo(), own.groups[0].path.clone(), Demand::new(1, 1, None, 0), DURATION);
        let mut request = Request { user: "ada".into(), ..request };
        edit(&mut request);
        self.submissions += 1;
        Submission {
            key: self.submissions.to_string(),
            request,
            task: Task { command: vec!["true".into()], ..Task::default() },
        }
    }

    pub(crate) fn try_submit(
        &mut self,
        index: usize,
        edit: impl FnOnce(&mut Request),
    ) -> Result<JobId, Rejection> {
        let submission = self.submission(index, edit);
        self.execute(index, submission)
    }

    /// Submits a job at the first site.
    pub(crate) fn submit(&mut self, edit: impl FnOnce(&mut Request)) -> JobId {
        self.try_submit(HOME, edit).unwrap()
    }

    /// The job, which must be one of the first site's.
    pub(crate) fn job(&self, id: JobId) -> Job {
        self.site(HOME).job(id).unwrap()
    }

    pub(crate) fn why_waiting(&self, id: JobId) -> String {
        self.site(HOME).why_waiting(&self.job(id)).0
    }

    /// The site's contracts, oldest first.
    pub(crate) fn contracts(&self, index: usize) -> Vec<Contract> {
        self.members[index].disk.entries().into_iter().map(|entry| entry.contract).collect()
    }

    /// The outcome in the receipt of the site's oldest contract, if that has one.
    pub(crate) fn first_outcome(&self, index: usize) -> Option<Outcome> {
        Some(self.contracts(index).first()?.receipt.as_ref()?.outcome.clone())
    }

    /// Takes what the site has told its driver, as far as `pick` makes something of it.
    pub(crate) fn take<T>(&mut self, index: usize, pick: impl Fn(&Output) -> Option<T>) -> Vec<T> {
        let picked = self.members[index].outputs.extract_if(.., |output| pick(output).is_some());
        picked.filter_map(|output| pick(&output)).collect()
    }

    /// Takes the outputs of one kind, and says how many they were.
    pub(crate) fn count(&mut self, index: usize, is_wanted: impl Fn(&Output) -> bool) -> usize {
        self.take(index, |output| is_wanted(output).then_some(())).len()
    }

    pub(crate) fn launches(&mut self, index: usize) -> Vec<Launch> {
        self.take(
            index,
            |output| if let Output::Launch(launch) = output { Some(launch.clone()) } else { None },
        )
    }

    /// The contract of the one job that the site has launched since this was last asked.
    #[track_caller]
    pub(crate) fn launched(&mut self, index: usize) -> Hash {
        let launches = self.launches(index);
        assert_eq!(launches.len(), 1, "there should be one launch");
        launches[0].proposal.id()
    }

    /// Starts that job, as the backend would.
    #[track_caller]
    pub(crate) fn start(&mut self, index: usize) -> Hash {
        let contract = self.launched(index);
        self.tell(index, Event::Started(contract, self.now));
        contract
    }

    pub(crate) fn outcome(&self, ending: Ending) -> Outcome {
        let started = (ending != Ending::NotStarted).then_some(self.now);
        Outcome { started, ..Outcome::bare(ending, self.now, "") }
    }

    pub(crate) fn end(&mut self, index: usize, contract: Hash, ending: Ending) {
        self.tell(index, Event::Ended(contract, self.outcome(ending)));
    }

    /// Checks that the job is done, and that no site has anything left to do.
    #[track_caller]
    pub(crate) fn assert_done(&self, id: JobId) {
        assert!(matches!(self.job(id).state, JobState::Done(_)), "{:?}", self.job(id));
        self.assert_idle();
    }

    #[track_caller]
    pub(crate) fn assert_idle(&self) {
        assert!(self.members.iter().all(|member| member.site.is_idle()));
    }
}

pub(crate) fn is_want(message: &Message) -> bool {
    matches!(message, Message::Want(_) | Message::WantWith(..))
}
