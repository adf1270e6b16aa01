//! One run: found the federation, inflict the faults while clients work, heal, and collect the evidence.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use intertie::screen::tell;
use intertie_protocol::Span;
use rayon::prelude::*;
use rustix::process::Signal;
use serde::Serialize;

use super::client::Client;
use super::daemons::Daemons;
use super::disks::{self, Disks};
use super::evidence::{self, Evidence, Ledger, Story};
use super::network::{self, Network};
use super::plan::{Fault, LENT, Order, Plan, Weather};
use super::sweeps::{self, Sweep};
use crate::api;
use crate::federation::Federation;
use crate::member::{Member, eventually};

/// After healing. The protocol's longest wait for a job of 30 s, until it is taken for lost, is 6 minutes.
const PATIENCE: Duration = Duration::from_secs(480);

/// The faults that found something to hit.
#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Tally {
    pub(super) kills: u64,
    pub(super) wrapper_kills: u64,
    pub(super) pauses: u64,
    pub(super) partitions: u64,
    pub(super) losses: u64,
    pub(super) dropped_packets: u64,
    /// From the last fault until every job was over and every contract settled.
    pub(super) healing_ms: u64,
}

/// What the two users of one site have been told.
type Told = (Vec<Story>, Vec<Sweep>);

struct Trial<'a> {
    dir: &'a Path,
    /// Where jobs find the trace and the lifeline.
    shared: &'a Path,
    /// The bytes of a large file.
    large: usize,
    members: &'a [Member],
    network: Option<&'a Network>,
    daemons: Daemons<'a>,
    interrupted: &'a AtomicBool,
    tally: Tally,
}

/// Leaves no process behind, however it returns.
pub(super) fn run(
    dir: &Path,
    plan: Plan,
    network: Option<&Network>,
    interrupted: &AtomicBool,
) -> Result<(Evidence, Tally)> {
    // On 127.0.0.1 some other program's connection could take the port of a daemon that is down.
    let [.., high, low] = std::process::id().to_be_bytes();
    let address = |site| match network {
        Some(_) => format!("{}:7401", network::address(site)),
        None => format!("127.{high}.{low}.{}:0", site + 2),
    };
    let isolation = if plan.disk.is_some() { "sandbox" } else { "none" };
    let federation =
        Federation::create_at(dir, &plan.sites, |site| Ok(address(site)), &["--isolation", isolation])?;
    std::fs::write(dir.join("trace"), "")?;
    let members = &federation.members;
    let on_disks = |size| disks::relay_trace(dir).and_then(|()| Disks::mount(dir, members, size));
    let _disks = plan.disk.map(on_disks).transpose()?;
    let shared = &if plan.disk.is_some() { disks::shared(dir) } else { dir.into() };
    let daemons = Daemons::new(dir, shared, members, network)?;
    let large = plan.disk.map_or(0, |size| size.0 as usize / 25);
    let mut trial =
        Trial { dir, shared, large, members, network, daemons, interrupted, tally: Tally::default() };
    trial.start()?;
    let lent = format!("cpus={LENT}");
    federation.join(&["--give", &lent, "--take", &lent])?;

    let (told, healed) = trial.torment(plan.orders, &plan.faults, plan.length)?;
    let evidence = Evidence { cpus: plan.sites.into_iter().collect(), ..trial.collect(told, healed)? };
    Ok((evidence, trial.tally))
}

impl Trial<'_> {
    fn idle(&mut self, time: Duration) -> Result<()> {
        std::thread::sleep(time.min(Duration::from_millis(100)));
        self.daemons.reap();
        ensure!(!self.interrupted.load(Ordering::Relaxed), "interrupted");
        Ok(())
    }

    fn idle_until(&mut self, time: Instant) -> Result<()> {
        while let Some(left) = time.checked_duration_since(Instant::now()) {
            self.idle(left)?;
        }
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        self.daemons.revive_all()?;
        eventually("the daemons to start", || {
            self.idle(Duration::ZERO)?;
            ensure!(self.daemons.all_run(), "{}", self.daemons.deaths.join("; "));
            Ok(self.members.iter().all(Member::is_up).then_some(()))
        })
    }

    /// Returns what each site's users have been told, and when the faults ended.
    fn torment(
        &mut self,
        orders: Vec<Vec<Order>>,
        faults: &[(Span, Fault)],
        length: Span,
    ) -> Result<(Vec<Told>, Instant)> {
        let (began, stop, dir, large) = (Instant::now(), &AtomicBool::new(false), self.shared, self.large);
        std::thread::scope(|scope| {
            let work = |(member, orders)| {
                let sweeper = scope.spawn(move || sweeps::work(member, dir, length, began, stop));
                scope.spawn(move || {
                    let stories = Client { member, dir, large }.work(orders, began, stop);
                    (stories, sweeper.join().expect("a client does not panic"))
                })
            };
            let clients: Vec<_> = self.members.iter().zip(orders).map(work).collect();
            let healed = self.follow(faults, began, length).and_then(|healed| {
                while !clients.iter().all(|client| client.is_finished()) && self.has_hope(healed) {
                    self.idle(Duration::MAX)?;
                }
                Ok(healed)
            });
            stop.store(true, Ordering::Relaxed);
            // A client may be waiting for a paused daemon.
            (0..self.members.len()).for_each(|site| _ = self.daemons.signal(site, Signal::CONT));
            let stories = clients.into_iter().map(|client| client.join().expect("a client does not panic"));
            Ok((stories.collect(), healed?))
        })
    }

    fn follow(&mut self, faults: &[(Span, Fault)], began: Instant, length: Span) -> Result<Instant> {
        for (at, fault) in faults {
            self.idle_until(began + Duration::from(*at))?;
            self.inflict(fault)?;
        }
        self.idle_until(began + Duration::from(length))?;
        self.inflict(&Fault::Weather(Weather::Clear))?;
        self.daemons.revive_all()?;
        tell("The faults are over. Waiting for the jobs to end and the contracts to be settled.");
        Ok(Instant::now())
    }

    fn inflict(&mut self, fault: &Fault) -> Result<()> {
        let Self { daemons, tally, .. } = self;
        match *fault {
            Fault::Kill(site) => tally.kills += u64::from(daemons.kill(site)),
            Fault::Pause(site) => tally.pauses += u64::from(daemons.signal(site, Signal::STOP)),
            Fault::Revive(site) => daemons.revive(site)?,
            Fault::KillWrapper(pick) => tally.wrapper_kills += u64::from(daemons.kill_wrapper(pick)),
            Fault::Weather(ref weather) => {
                let Some(network) = self.network else { return Ok(()) };
                network.set(weather)?;
                tally.partitions += u64::from(matches!(weather, Weather::Partition { .. }));
                tally.losses += u64::from(matches!(weather, Weather::Loss { .. }));
            }
        }
        Ok(())
    }

    fn has_hope(&self, healed: Instant) -> bool {
        self.daemons.all_run() && healed.elapsed() < PATIENCE
    }

    /// How many contracts the sites hold, if all are settled.
    fn settled(&self) -> Option<usize> {
        let count = |member| {
            let contracts = api::list(member, "contracts")?;
            contracts.iter().all(|contract| contract["state"] == "settled").then_some(contracts.len())
        };
        self.members.iter().map(count).sum()
    }

    fn collect(&mut self, told: Vec<Told>, healed: Instant) -> Result<Evidence> {
        let mut evidence = Evidence::default();
        // A proposal that was held up can still make a contract between two exports. They are then made again.
        loop {
            let settled = self.settled();
            if settled.is_some() || !self.has_hope(healed) {
                self.tally.healing_ms = healed.elapsed().as_millis() as u64;
                evidence.ledgers =
                    self.members.par_iter().map(|member| (member.name.clone(), export(member))).collect();
                if !self.has_hope(healed) || self.settled() == settled {
                    break;
                }
            }
            self.idle_until(Instant::now() + Duration::from_millis(500))?;
        }
        let trace = std::fs::read_to_string(self.dir.join("trace"))?;
        for (member, (mut stories, mut sweeps)) in self.members.iter().zip(told) {
            self.idle(Duration::ZERO)?;
            let client = Client { member, dir: self.shared, large: self.large };
            if stories.iter_mut().try_for_each(|story| client.conclude(story)).is_none() {
                evidence
                    .failures
                    .push(format!("the daemon of {} does not answer after healing", member.name));
            }
            sweeps.iter_mut().for_each(|sweep| sweep.conclude(member, &trace));
            evidence.stories.append(&mut stories);
            evidence.sweeps.append(&mut sweeps);
            evidence
                .logs
                .insert(member.name.clone(), String::from_utf8_lossy(&std::fs::read(member.log())?).into());
        }
        self.daemons.reap();
        self.tally.dropped_packets = self.network.map_or(Ok(0), Network::dropped_packets)?;
        evidence.failures.append(&mut self.daemons.deaths);
        evidence.runs = evidence::runs(&trace)?;
        Ok(evidence)
    }
}

/// `ledger export` would wait for ever for a daemon that hangs.
fn export(member: &Member) -> Ledger {
    match api::json(member, "GET", "status", &[]) {
        Some(_) => Ledger::of(member),
        None => Ledger::faulty("its daemon does not answer".into()),
    }
}
