//! All that one seed picks: sites, agreements, jobs, and what goes wrong when.

use std::ops::RangeInclusive;

use fastrand::Rng;
use intertie::site::{Invite, Policy, Request, Submission};
use intertie_policy::Demand;
use intertie_protocol::{Amount, Blob, Guests, Hash, Name, Pool, Protection, Span};

use crate::sim::{Plan, Program, Weather, Wire};

const NAMES: [&str; 5] = ["north", "south", "east", "west", "mid"];
const GIB: u64 = 1 << 30;

#[derive(Clone)]
pub(super) enum Act {
    /// The first site invites the second, whose admin tries until it works.
    Invite(usize, usize, Invite),
    Submit(usize, Submission),
    /// By the job's number in the script.
    Cancel(usize, usize),
    Kill(usize),
    CutPower(usize),
    /// With a changed config, if any.
    Start(usize, Option<Policy>),
    /// From, to, and whether the sites notice.
    Cut(usize, usize, bool),
    Mend(usize, usize),
    /// After it next takes a permit, the site says nothing for so long.
    FallSilent(usize, Span),
    /// The first site asks the second for what no agreement gives it.
    Intrude(usize, usize),
}

pub(super) struct Script {
    pub(super) plans: Vec<Plan>,
    pub(super) wire: Wire,
    pub(super) weather: Weather,
    pub(super) acts: Vec<(Span, Act)>,
    /// When the network heals, and every site is started.
    pub(super) storm: Span,
}

struct Dice(Rng);

impl Dice {
    fn chance(&mut self, of: f64) -> bool {
        self.0.f64() < of
    }

    /// A rate that is off for a third of the seeds, so that no kind of fault always hides another.
    fn rate(&mut self, most: f64) -> f64 {
        if self.chance(0.33) { 0.0 } else { self.0.f64().powi(2) * most }
    }

    fn times(&mut self, most: usize) -> usize {
        if self.chance(0.33) { 0 } else { self.0.usize(1..=most) }
    }

    /// As likely short as long.
    fn span(&mut self, seconds: RangeInclusive<u64>) -> Span {
        let (least, most) = (Span::seconds(*seconds.start()).0.max(1), Span::seconds(*seconds.end()).0);
        let top = (least << self.0.u32(0..=(most / least).ilog2() + 1)).min(most);
        Span(self.0.u64((top / 2).max(least)..=top))
    }

    fn before(&mut self, end: Span) -> Span {
        Span(self.0.u64(..end.0))
    }

    fn other(&mut self, site: usize, count: usize) -> usize {
        (site + self.0.usize(1..count)) % count
    }

    fn limit(&mut self) -> Amount {
        let mut part = |odds, most: u64, unit: u64| {
            if self.chance(odds) { self.0.u64(0..=most) * unit } else { u64::MAX }
        };
        Amount { cpus: part(0.7, 12, 1), memory: part(0.2, 24, GIB), gpus: part(0.2, 2, 1) }
    }

    fn pool(&mut self, name: &str) -> Pool {
        let cpus = self.0.u64(1..=8);
        let (nodes, node) =
            (self.0.u32(1..=3), Amount { cpus, memory: cpus * 2 * GIB, gpus: self.0.u64(0..=2) });
        let keep = Amount { cpus: if self.chance(0.4) { self.0.u64(1..=cpus) } else { 0 }, ..Amount::ZERO };
        let guests = match self.chance(0.05) {
            true => Guests::Refused("its admin has set `guests = false`".into()),
            false => Guests::Welcome(Protection { keep, lend: self.limit(), recall: self.span(30..=600) }),
        };
        Pool {
            name: named(name),
            nodes,
            node,
            attributes: vec![],
            speed: 1000,
            longest: Span::hours(1),
            guests,
        }
    }

    fn policy(&mut self) -> Policy {
        let pools = if self.chance(0.1) { 0 } else { self.0.usize(1..=2) };
        Policy {
            addresses: vec![],
            pools: ["main", "spare"].into_iter().take(pools).map(|name| self.pool(name)).collect(),
            input_limit: GIB,
            output_limit: GIB,
            transfer_rate: 10 << 20,
            default_time: Span::hours(1),
            longest_wait: self.span(1800..=14_400),
            most_waiting: if self.chance(0.1) { 8 } else { 1000 },
            plan_depth: if self.chance(0.3) { self.0.usize(1..=4) } else { 256 },
        }
    }

    fn job(&mut self, index: usize, plans: &[Plan]) -> Submission {
        let nodes = if self.chance(0.15) { 2 } else { 1 };
        let demand = Demand {
            cpus: self.0.u64(1..=4).min(self.0.u64(1..=8)) * u64::from(nodes),
            nodes,
            memory: self.chance(0.2).then(|| self.0.u64(1..=8) * GIB),
            gpus: self.chance(0.1).into(),
        };
        let duration = self.span(5..=900);
        let inputs =
            self.chance(0.3).then(|| Blob { hash: Hash::of(&[index as u8]), size: 1 << self.0.u32(10..28) });
        let at = self.chance(0.15).then(|| plans[self.0.usize(..plans.len())].id());
        let request = Request {
            user: "user".into(),
            name: None,
            demand,
            duration,
            at,
            rerun: self.chance(0.3),
            inputs,
        };
        let program = Program {
            index,
            runs_for: Span(self.0.u64(..duration.0 * 5 / 4)),
            status: self.chance(0.1).into(),
            prints: if self.chance(0.5) { 1 << self.0.u32(..26) } else { 0 },
            lingers: Span(self.0.u64(..=5000)),
        };
        Submission { key: index.to_string(), request, task: program.task() }
    }
}

fn named(name: &str) -> Name {
    name.parse().expect("it is a name")
}

impl Script {
    pub(super) fn draw(seed: u64) -> Self {
        let mut dice = Dice(Rng::with_seed(seed));
        let plan = |dice: &mut Dice, name| Plan {
            // Within what an agreement allows, which is all that the promises cover.
            skew: if dice.chance(0.5) { dice.before(Span::seconds(60)) } else { Span::ZERO },
            slowness: dice.span(0..=2),
            ..Plan::new(&named(name), dice.policy())
        };
        let mut script = Self {
            plans: NAMES[..dice.0.usize(2..=NAMES.len())].iter().map(|name| plan(&mut dice, name)).collect(),
            wire: Wire { latency: dice.span(0..=1), bandwidth: 1 << dice.0.u32(19..28) },
            weather: Weather {
                loss: dice.rate(0.4),
                duplication: dice.rate(0.3),
                delay: dice.rate(0.5),
                longest_delay: dice.span(1..=300),
                boasting: dice.rate(1.0),
            },
            acts: vec![],
            storm: dice.span(120..=1800),
        };
        script.draw_agreements(&mut dice);
        script.draw_jobs(&mut dice);
        script.draw_faults(&mut dice);
        script
    }

    fn draw_agreements(&mut self, dice: &mut Dice) {
        let count = self.plans.len();
        for number in 0..dice.0.usize(1..=count * (count - 1)) {
            let site = dice.0.usize(..count);
            let invite = Invite {
                give: dice.limit(),
                take: dice.limit(),
                vos: vec![],
                valid_for: Span::minutes(10),
                lasts: dice.chance(0.15).then(|| dice.span(300..=3600)),
                secret: [number as u8; 16],
            };
            let at = if dice.chance(0.8) { Span::ZERO } else { dice.before(self.storm) };
            self.acts.push((at, Act::Invite(site, dice.other(site, count), invite)));
        }
    }

    fn draw_jobs(&mut self, dice: &mut Dice) {
        let mut at = Span::seconds(20);
        for index in 0..dice.0.usize(20..=120) {
            at = if dice.chance(0.7) { at + dice.span(0..=2) } else { dice.before(self.storm) };
            // One site is the busiest.
            let site = dice.0.usize(..self.plans.len()).min(dice.0.usize(..self.plans.len()));
            let submit = Act::Submit(site, dice.job(index, &self.plans));
            if dice.chance(0.3) {
                self.acts.push((at + dice.span(0..=120), submit.clone()));
            }
            if dice.chance(0.12) {
                self.acts.push((at + dice.span(0..=300), Act::Cancel(site, index)));
            }
            self.acts.push((at, submit));
        }
    }

    fn draw_faults(&mut self, dice: &mut Dice) {
        let (count, busy) = (self.plans.len(), self.acts.len());
        // Most strike just after something was asked, while its messages and writes are under way.
        let when = |dice: &mut Dice, acts: &[(Span, Act)]| match dice.chance(0.7) {
            true => (acts[dice.0.usize(..busy)].0 + dice.span(0..=5), dice.0.usize(..count)),
            false => (dice.before(self.storm), dice.0.usize(..count)),
        };
        for _ in 0..dice.times(12) {
            let (at, site) = when(dice, &self.acts);
            let policy = dice.chance(0.1).then(|| dice.policy());
            self.acts.push((at, if dice.chance(0.25) { Act::CutPower(site) } else { Act::Kill(site) }));
            self.acts.push((at + dice.span(0..=900), Act::Start(site, policy)));
        }
        for _ in 0..dice.times(8) {
            let (at, site) = when(dice, &self.acts);
            let (other, notice, until) =
                (dice.other(site, count), dice.chance(0.6), at + dice.span(1..=1800));
            for (from, to) in [(site, other), (other, site)].into_iter().take(dice.0.usize(1..=2)) {
                self.acts.extend([(at, Act::Cut(from, to, notice)), (until, Act::Mend(from, to))]);
            }
        }
        for _ in 0..dice.times(2) {
            let (at, site) = when(dice, &self.acts);
            self.acts.push((at, Act::FallSilent(site, dice.span(60..=3600))));
        }
        for _ in 0..dice.times(6) {
            let (at, site) = when(dice, &self.acts);
            self.acts.push((at, Act::Intrude(site, dice.other(site, count))));
        }
    }
}
