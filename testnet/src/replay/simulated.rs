//! The isolated and federated modes: the workloads go through the production state machine.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use intertie_core::{
    CoallocationSpec, Invite, JobState, Output, Record, Rejection, Request, Role, Submission, command,
};
use intertie_protocol::{Blob, Ending, Hash, Message, Span, Time};
use intertie_sim::{Fact, Observer, Plan, Program, START, World};

use super::results::{Fate, Stay, Trace, arrivals};
use super::scenario::{Outage, Split};
use super::setting::Setting;
use super::vos::Vos;
use crate::workload::Workload;

/// When the logs begin: the agreements are signed by then.
const ORIGIN: Time = Time(START.0 + Span::minutes(1).0);

struct Recorder {
    trace: Trace,
    /// By contract: its job, and which of its stays it is.
    running: BTreeMap<Hash, (usize, usize)>,
    /// Those of each job, which a site may round up.
    cpus: Vec<u64>,
    /// Jobs that have been submitted and are not over.
    open: usize,
}

impl Observer for Recorder {
    fn see(&mut self, now: Time, site: usize, fact: Fact) {
        let (trace, now) = (&mut self.trace, now - ORIGIN);
        match fact {
            Fact::Began(proposal, program) => {
                let job = &mut trace.jobs[program.index];
                let cpus = proposal.shape.total().cpus.min(self.cpus[program.index]);
                self.running.insert(proposal.id(), (program.index, job.stays.len()));
                job.stays.push(Stay { site, cpus, start: now, end: now, is_wasted: false });
            }
            Fact::Finished(proposal, outcome) => {
                if let Some((index, stay)) = self.running.remove(&proposal.id()) {
                    let stay = &mut trace.jobs[index].stays[stay];
                    (stay.end, stay.is_wasted) = (now, !matches!(outcome.ending, Ending::Exited(_)));
                }
            }
            Fact::Spoke(Output::Send(..)) => trace.messages[site] += 1,
            Fact::Heard(_, Message::Refuse { refusal, .. }) => {
                *trace.refusals[site].entry(refusal.rule.clone()).or_default() += 1
            }
            Fact::Wrote(records) => {
                for record in records {
                    let Record::Job(job) = record else { continue };
                    let fate = match job.state {
                        _ if matches!(job.role, Role::SubJob(_)) => continue,
                        JobState::Waiting | JobState::Placed => continue,
                        JobState::Done(_) => Fate::Done,
                        JobState::Lost(_) => Fate::Lost,
                        JobState::Failed(_) | JobState::Cancelled(_) | JobState::Partial(_) => Fate::Failed,
                    };
                    if fate != Fate::Done {
                        trace.mishap.get_or_insert_with(|| job.note.clone());
                    }
                    let earlier = std::mem::replace(&mut trace.jobs[Program::of(&job.task).index].fate, fate);
                    self.open -= usize::from(earlier == Fate::Open);
                }
            }
            _ => {}
        }
    }
}

struct Player<'a> {
    setting: &'a Setting,
    workloads: &'a [Workload],
    vos: Vos,
    world: World<Recorder>,
    /// Jobs whose users wait for their site's daemon to come back.
    held_up: Vec<Vec<usize>>,
    /// How many failures keep each daemon down.
    down: Vec<u32>,
    speed: u32,
    split: Option<Split>,
}

pub(super) fn play(
    setting: &Setting,
    workloads: &[Workload],
    federated: bool,
    mut tick: impl FnMut(),
) -> Result<Trace> {
    let count = setting.sites.len();
    let mut plans: Vec<_> =
        setting.sites.iter().map(|site| Plan::new(&site.name, site.policy.clone())).collect();
    let vos = Vos::found(setting, workloads, &mut plans)?;
    let trace = Trace::new(count, arrivals(workloads));
    let cpus = trace.jobs.iter().map(|job| job.arrival(workloads).cpus).collect();
    let recorder = Recorder { trace, cpus, running: BTreeMap::new(), open: 0 };
    let world = World::new(plans, setting.wire, Span::hours(1), setting.seed, recorder);
    let mut player = Player {
        setting,
        workloads,
        vos,
        world,
        held_up: vec![vec![]; count],
        down: vec![0; count],
        speed: setting.speed(),
        split: setting.split.filter(|_| federated),
    };
    if federated {
        player.make_agreements()?;
    }
    let changes = setting
        .failures
        .iter()
        .flat_map(|one| [(one.at, false), (one.at + one.span, true)].map(|at| (at, one.site, one.kind)));
    let mut changes: Vec<_> = changes.collect();
    changes.sort_by(|one, other| other.cmp(one));
    let last_change = changes.first().map_or(Span(0), |((at, _), ..)| *at);
    let mut fail_until = |player: &mut Player, time: Span| {
        while let Some(((at, over), site, kind)) = changes.pop_if(|((at, _), ..)| *at <= time) {
            player.world.run_until(ORIGIN + at);
            player.change(site, kind, over);
        }
    };
    let mut time = Span(0);
    for index in 0..player.world.observer.trace.jobs.len() {
        time = player.world.observer.trace.jobs[index].arrival(workloads).submit;
        fail_until(&mut player, time);
        player.world.run_until(ORIGIN + time);
        player.submit(index);
        tick();
    }
    // A failure that outlasts all jobs is not simulated to its end.
    while time < last_change
        && (player.world.observer.open > 0 || player.held_up.iter().any(|jobs| !jobs.is_empty()))
    {
        time = last_change.min(time + Span::hours(1));
        fail_until(&mut player, time);
        player.world.run_until(ORIGIN + time);
    }
    while player.world.observer.open > 0 && player.world.run_one() {}
    Ok(player.world.observer.trace)
}

impl Player<'_> {
    fn make_agreements(&mut self) -> Result<()> {
        for (number, (&(one, other), link)) in self.setting.links.iter().enumerate() {
            self.world.lay(one, other, link.wire);
            let mut invite = Invite::simple(link.give, link.take, (number as u128).to_le_bytes());
            for terms in [&mut invite.give, &mut invite.take] {
                (terms.vos, terms.transit) = (self.vos.shared.clone(), self.setting.transit);
                (terms.rates, terms.top_rates) = link.prices;
            }
            if let Some(invitation) = self.world.call(one, |site, now| site.execute(now, invite)) {
                self.world.call(other, |site, now| site.execute(now, command::Join(invitation)));
            }
        }
        self.world.run_until(ORIGIN);
        let signed: usize = (0..self.down.len())
            .filter_map(|site| self.world.site(site))
            .map(|site| site.agreements().count())
            .sum();
        ensure!(signed == 2 * self.setting.links.len(), "the sites could not sign all their agreements");
        Ok(())
    }

    fn change(&mut self, site: usize, kind: Outage, over: bool) {
        let others = (0..self.down.len()).filter(|other| *other != site);
        match (kind, over) {
            (Outage::Network, false) => others.for_each(|other| self.world.cut(site, other, true)),
            (Outage::Network, true) => others.for_each(|other| self.world.mend(site, other)),
            (Outage::Swallow, _) => self.world.swallow(site, !over),
            (_, false) => {
                self.down[site] += 1;
                if kind == Outage::Power { self.world.cut_power(site) } else { self.world.crash(site) }
            }
            (_, true) => {
                self.down[site] -= 1;
                if self.down[site] == 0 {
                    self.world.start(site);
                    std::mem::take(&mut self.held_up[site]).into_iter().for_each(|index| self.submit(index));
                }
            }
        }
    }

    fn submit(&mut self, index: usize) {
        let traced = &self.world.observer.trace.jobs[index];
        let (home, job) = (traced.home, traced.arrival(self.workloads));
        let site = &self.setting.sites[home];
        let inputs =
            (site.input > 0).then(|| Blob { hash: Hash::of(&index.to_le_bytes()), size: site.input });
        let (vo, group) = self.vos.account(self.setting, home, job);
        let at = (!self.setting.may_move(home, job)).then(|| self.world.plan(home).id());
        let split = self.split.filter(|split| job.cpus >= split.cpus && at.is_none());
        let rate = split.and_then(|split| split.exchange).map_or(0, |size| size.0.0);
        let exchanged = |span: Span| (span.0 / 1000).saturating_mul(rate);
        // Its user leaves it time for the slowest link, and says what it would exchange in all that time.
        let narrowest = self
            .setting
            .links
            .values()
            .map(|link| link.wire.bandwidth)
            .fold(self.setting.wire.bandwidth, u64::min);
        let duration = (job.estimate + Span(exchanged(job.estimate).saturating_mul(1000) / narrowest))
            .min(Span::LONGEST);
        let submission = Submission {
            key: index.to_string(),
            request: Request {
                rerun: self.setting.rerun,
                transit: self.setting.transit,
                at,
                inputs,
                coallocation: split.map(|_| {
                    CoallocationSpec {
                        is_split: true,
                        exchange: exchanged(duration),
                        ..CoallocationSpec::default()
                    }
                    .into()
                }),
                ..Request::simple(vo, group, site.demand(job), duration)
            },
            task: Program {
                index,
                runs_for: job.run,
                speed: Some(self.speed),
                exchange: exchanged(job.run),
                ..Program::default()
            }
            .task(),
        };
        match self.world.call(home, |site, now| site.execute(now, submission)) {
            Some(Ok(_)) => self.world.observer.open += 1,
            Some(Err(rejection)) => {
                let trace = &mut self.world.observer.trace;
                trace.jobs[index].fate = Fate::Refused;
                if let Rejection::Refused(refusals) = rejection {
                    trace.mishap =
                        trace.mishap.take().or(refusals.first().map(|(_, refusal)| refusal.to_string()));
                }
            }
            None => self.held_up[home].push(index),
        }
    }
}
