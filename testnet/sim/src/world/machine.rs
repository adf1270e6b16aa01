//! The backend: claims and processes that outlive the daemon, as the real wrapper's do.

use std::collections::{BTreeMap, BTreeSet};

use intertie_core::{Event, Gathered, Launch, StoreReader};
use intertie_policy::notice_in;
use intertie_protocol::{Blob, Ending, Hash, JobId, Outcome, Proposal, Signed, Span, Task, Time};
use serde::{Deserialize, Serialize};

use super::cluster::{Cluster, due};
use super::{Build, Fact, Happening, Observer, World};

const SWEEP_EVERY: Span = Span::minutes(5);

/// What a simulated job does. It travels as the job's command.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    /// The workload's number for the job.
    pub index: usize,
    pub runs_for: Span,
    pub status: u8,
    pub prints: u64,
    /// How long the job takes to die when it is told to.
    pub lingers: Span,
    /// The speed of nodes at which `runs_for` holds. With `None` it holds at any speed.
    pub speed: Option<u32>,
    /// The bytes that each part exchanges with the others, if it is split.
    pub exchange: u64,
}

impl Program {
    pub fn task(self) -> Task {
        let command = vec![serde_json::to_string(&self).expect("numbers are JSON")];
        Task { command, ..Task::default() }
    }

    pub fn of(task: &Task) -> Self {
        let program: Self =
            serde_json::from_str(&task.command[0]).expect("every simulated task is a program");
        let index =
            task.env.iter().find(|(name, _)| name == "SLURM_ARRAY_TASK_ID" && task.bundle().is_none());
        index.map_or(program, |(_, index)| program.for_task(index))
    }

    /// What one task of an array does. A few take a hundred times as long as the others, and a few fail.
    pub(super) fn for_task(self, index: &str) -> Self {
        let [length, status, ..] = Hash::of(format!("{} {index}", self.index).as_bytes()).0;
        let factor = if length < 8 { 100 } else { 1 };
        Self { runs_for: self.runs_for * factor, status: self.status * u8::from(status < 16), ..self }
    }
}

/// Returns how long work that takes `span` at the `usual` speed takes at `speed`.
pub fn scaled(span: Span, usual: u32, speed: u32) -> Span {
    Span((u128::from(span.0) * u128::from(usual) / u128::from(speed.max(1))) as u64)
}

pub(super) enum Chore {
    Judge(Box<intertie_core::Question>),
    Reserve(Hash),
    Launch(Box<Launch>),
    Withdraw(Hash),
    Stop(Hash),
    Survey {
        is_regular: bool,
    },
    Purge(Hash),
    Discard(JobId),
    Gather(JobId, Option<Blob>),
    /// Home looks into the bundle of this contract with that site.
    Peek(Hash, usize),
    Sweep,
    /// A cluster's hooks have taken their time.
    SetUp(Hash),
    TearDown(Hash),
}

pub(super) enum Claim {
    Queued(Box<Launch>),
    Running(Process),
    Over(Outcome),
}

#[derive(Clone)]
pub(super) struct Process {
    proposal: Signed<Proposal>,
    program: Program,
    /// When the job started, by the site's clock.
    started: Time,
    exit: (Time, Ending),
    /// A job that is evicted takes all of its notice to end, which is the worst for its host.
    notice: Span,
}

#[derive(Default)]
pub(super) struct Machine {
    pub(super) claims: BTreeMap<Hash, Claim>,
    pub(super) cluster: Cluster,
    pub(super) builds: BTreeMap<Hash, Build>,
    /// The contracts whose end the present daemon waits for.
    pub(super) followed: BTreeSet<Hash>,
    /// The number of faults in force that make the backend lose each job as it starts.
    swallows: u32,
}

impl Machine {
    pub(super) fn has_files(&self, contract: Hash) -> bool {
        self.claims.contains_key(&contract)
    }
}

impl<O: Observer> World<O> {
    pub(super) fn do_chore(&mut self, site: usize, chore: Chore) {
        match chore {
            Chore::Judge(question) => self.judge(site, *question),
            Chore::Reserve(contract) => self.reserve(site, contract),
            Chore::Survey { is_regular } => self.survey(site, is_regular),
            Chore::Launch(launch) => self.launch(site, *launch),
            Chore::Withdraw(contract) => {
                self.withdraw(site, contract);
                if let Some(Claim::Running(process)) = self.nodes[site].machine.claims.get_mut(&contract)
                    && let Some(journal) =
                        self.journals.get_mut(&(process.proposal.job, process.proposal.attempt))
                    && let at = journal.close(self.now)
                    && at < process.exit.0
                {
                    process.exit = (at, Ending::Exited(0));
                    self.schedule(site, at, Happening::Exit(contract));
                }
                self.schedule(site, self.now + SWEEP_EVERY, Happening::Chore(Chore::Sweep));
            }
            Chore::Stop(contract) => {
                self.withdraw(site, contract);
                if let Some(Claim::Running(process)) = self.nodes[site].machine.claims.get_mut(&contract)
                    && let at = self.now + process.program.lingers.max(process.notice)
                    && at < process.exit.0
                {
                    process.exit = (at, Ending::Cancelled);
                    self.schedule(site, at, Happening::Exit(contract));
                }
                self.schedule(site, self.now + SWEEP_EVERY, Happening::Chore(Chore::Sweep));
            }
            Chore::Discard(job) => {
                self.observer.see(self.now, site, Fact::Discarded(job));
                self.event(site, Event::Discarded(job));
            }
            Chore::Gather(job, inputs) => {
                self.event(site, Event::Gathered(job, Ok(Gathered { inputs, has_links: false })))
            }
            Chore::Peek(contract, from) => self.peek(site, contract, from),
            Chore::Sweep => self.sweep(site),
            Chore::SetUp(id) => self.finish_set_up(site, id),
            Chore::TearDown(id) => self.finish_teardown(site, id),
            Chore::Purge(contract) => {
                let claims = &mut self.nodes[site].machine.claims;
                if let Some(Claim::Over(_)) = claims.get(&contract) {
                    claims.remove(&contract);
                }
            }
        }
    }

    fn launch(&mut self, site: usize, launch: Launch) {
        let (contract, node) = (launch.proposal.id(), &mut self.nodes[site]);
        node.machine.followed.insert(contract);
        let is_claimed = node.machine.claims.get(&contract).map(|claim| !matches!(claim, Claim::Queued(_)));
        if launch.is_doubted && is_claimed != Some(true) {
            self.withdraw(site, contract);
        } else if is_claimed.is_some() {
            self.report(site, contract);
        } else if node.plan.queue.is_none() {
            self.begin(site, launch);
        } else {
            let too_late = launch.start_by() + Span(1) - node.plan.skew;
            let due = due(&launch).map(|due| due - node.plan.skew);
            let is_script = launch.own.as_ref().is_some_and(|job| job.request.slurm_id().is_some());
            node.machine.claims.insert(contract, Claim::Queued(launch.into()));
            due.map(|due| self.schedule(site, due.max(self.now), Happening::Queue));
            self.schedule(site, too_late.max(self.now), Happening::Queue);
            if is_script {
                self.event(site, Event::Numbered(contract, self.scheduled as u32));
            }
            self.review_queue(site);
        }
    }

    /// All parts of a split job wait for the slowest of their sites, and for the slowest link between them.
    fn run_time(&self, site: usize, launch: &Launch, program: Program) -> Span {
        let named = |name| (0..self.nodes.len()).find(|other| self.plan(*other).name() == name);
        let sites: BTreeSet<_> =
            launch.permit.fellows.iter().filter_map(|one| named(&one.site)).chain([site]).collect();
        let pools = sites
            .iter()
            .flat_map(|other| self.plan(*other).policy.pools.iter().map(move |pool| (*other, pool)));
        let used = pools.filter(|(other, pool)| *other != site || pool.name == launch.proposal.pool);
        let speeds = program.speed.zip(used.map(|(_, pool)| pool.speed).min());
        let links = sites
            .iter()
            .flat_map(|one| sites.range(..one).map(|other| self.network.wire(*one, *other).bandwidth));
        speeds.map_or(program.runs_for, |(usual, own)| scaled(program.runs_for, usual, own))
            + Span(links.min().map_or(0, |bandwidth| program.exchange.saturating_mul(1000) / bandwidth))
    }

    pub(super) fn begin(&mut self, site: usize, launch: Launch) {
        let (program, start_by) = (Program::of(&launch.task), launch.start_by());
        let (program, proposal) =
            (Program { runs_for: self.run_time(site, &launch, program), ..program }, launch.proposal);
        let (contract, clock) = (proposal.id(), self.clock(site));
        let claim = if clock > start_by {
            Claim::Over(Outcome::bare(Ending::NotStarted, clock, "its start window had closed"))
        } else {
            let bundle_ends =
                launch.task.bundle().map(|bundle| self.begin_bundle(&proposal, program, bundle));
            let exit = match program.runs_for <= proposal.duration {
                _ if self.nodes[site].machine.swallows > 0 => (self.now, Ending::Lost),
                _ if let Some(end) = bundle_ends => (end, Ending::Exited(0)),
                true => (self.now + program.runs_for, Ending::Exited(program.status)),
                false => (self.now + proposal.duration + program.lingers, Ending::TimedOut),
            };
            self.observer.see(self.now, site, Fact::Began(&proposal, &program));
            self.schedule(site, exit.0, Happening::Exit(contract));
            let pool = self.plan(site).policy.pools.iter().find(|pool| pool.name == proposal.pool);
            let notice = pool.and_then(notice_in).filter(|_| proposal.yields).unwrap_or_default();
            Claim::Running(Process { proposal, program, started: clock, exit, notice })
        };
        self.nodes[site].machine.claims.insert(contract, claim);
        self.report(site, contract);
    }

    pub(super) fn report(&mut self, site: usize, contract: Hash) {
        let Machine { claims, followed, .. } = &mut self.nodes[site].machine;
        let event = match &claims[&contract] {
            Claim::Running(process) => Event::Started(contract, process.started),
            Claim::Over(outcome) if followed.remove(&contract) => Event::Ended(contract, outcome.clone()),
            Claim::Over(_) | Claim::Queued(_) => return,
        };
        self.event(site, event);
    }

    pub(super) fn exit(&mut self, site: usize, contract: Hash) {
        if let Some(Claim::Running(process)) = self.nodes[site].machine.claims.get(&contract) {
            self.end_process(site, contract, process.exit.1);
        }
    }

    fn end_process(&mut self, site: usize, contract: Hash, ending: Ending) {
        let clock = self.clock(site);
        let Some(Claim::Running(process)) = self.nodes[site].machine.claims.get(&contract) else { return };
        let Process { proposal, program, started, .. } = process.clone();
        // A bundle always leaves its journal.
        let size = program.prints.max(self.end_bundle(site, &proposal, ending).into());
        let stdout = (size > 0).then_some(Blob { hash: contract, size });
        // A job that has printed something also has files to go on with.
        let outputs = stdout.filter(|_| proposal.yields && ending == Ending::Cancelled && program.prints > 1);
        let halved = |blob: Blob| Blob { size: blob.size / 2, ..blob };
        let (stdout, outputs) = (outputs.map(halved).or(stdout), outputs.map(halved));
        let outcome = Outcome { started: Some(started), stdout, outputs, ..Outcome::bare(ending, clock, "") };
        self.observer.see(self.now, site, Fact::Finished(&proposal, &outcome));
        self.nodes[site].machine.claims.insert(contract, Claim::Over(outcome));
        self.report(site, contract);
        if self.nodes[site].plan.queue.is_some() {
            self.schedule(site, self.now, Happening::Queue);
        }
    }

    pub fn swallow(&mut self, site: usize, begins: bool) {
        let swallows = &mut self.nodes[site].machine.swallows;
        *swallows = if begins { *swallows + 1 } else { *swallows - 1 };
    }

    /// Ends the daemon and every job.
    pub fn cut_power(&mut self, site: usize) {
        self.crash(site);
        self.nodes[site].machine.builds.values_mut().for_each(|build| *build = Build::Broken);
        for contract in self.nodes[site].machine.claims.keys().copied().collect::<Vec<_>>() {
            self.end_process(site, contract, Ending::Lost);
        }
    }

    /// What a daemon does now and then about folders whose purge was cut short, or overtaken by a stop.
    pub(super) fn sweep(&mut self, site: usize) {
        let node = &mut self.nodes[site];
        let needless = |contract: &Hash| node.disk.entry(*contract).is_some_and(|entry| entry.is_purged());
        node.machine.claims.retain(|contract, claim| !matches!(claim, Claim::Over(_)) || !needless(contract));
    }
}
