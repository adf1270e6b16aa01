//! All that one seed picks: sites, agreements, jobs, and what goes wrong when.

use fastrand::Rng;
use intertie_core::{Invite, Request, SiteConfig, Submission};
use intertie_policy::{Demand, Traits};
use intertie_protocol::{
    Amount, Blob, Change, Feature, Guests, Hash, Name, Pool, Protection, Queue, Span, VoId,
};

use super::appointments::{self, Use};
use super::dealings::Move;
use super::dice::{Dice, GIB};
use super::governance::{self, GROUPS, USER};
use crate::world::{Plan, Program, Trouble, Weather, Wire};

pub(super) const NAMES: [&str; 5] = ["north", "south", "east", "west", "mid"];

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "most acts are submissions")]
pub enum Act {
    /// The first site invites the second, whose admin tries until it works.
    Invite(usize, usize, Invite),
    Submit(usize, Submission),
    Stage(usize, Box<super::Stage>),
    /// Cancels the task at this position of the array that has this number in the script.
    CancelTask(usize, usize, u32),
    /// Cancels the job that has this number in the script.
    Cancel(usize, usize),
    /// Holds the job of that number, or with `false` releases it.
    Hold(usize, usize, bool),
    /// Uses the reservation that has this number in the script.
    Use(usize, usize, Use),
    Kill(usize),
    CutPower(usize),
    /// Starts the site's daemon, with a changed config if one is given.
    Start(usize, Option<SiteConfig>),
    Reload(usize, SiteConfig),
    /// The first site makes the VO that spans the sites.
    Found,
    /// A manager at the site asks for a change to one of that VO's groups.
    Govern(usize, &'static str, Change),
    /// The site's admin stops vouching for that VO, or with `false` takes that back.
    Leave(usize, bool),
    /// Cuts the way from the first site to the second. The flag says whether the sites notice.
    Cut(usize, usize, bool),
    Mend(usize, usize),
    /// After it next takes a permit, the site says nothing for this long.
    FallSilent(usize, Span),
    /// The first site asks the second for what no agreement gives it.
    Intrude(usize, usize),
    /// The admin of the first site does something about the second.
    Deal(usize, usize, Move),
    /// The site's backend begins, or ceases, to lose every job.
    Swallow(usize, bool),
    /// The site's batch system begins, or ceases, to have trouble.
    Trouble(usize, Trouble, bool),
    Mishap(usize, super::mishaps::Mishap),
}

pub struct Script {
    pub plans: Vec<Plan>,
    pub wire: Wire,
    pub weather: Weather,
    pub acts: Vec<(Span, Act)>,
    /// When the network heals, and every site is started.
    pub storm: Span,
    /// The share of the jobs that belong to the VO that spans the sites.
    pub in_vo: f64,
    /// The share of the jobs and of the terms that allow transit.
    pub transit: f64,
    pub has_restores: bool,
}

impl Dice {
    pub(super) fn pool(&mut self, name: &str) -> Pool {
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
            queue: None,
            is_networked: true,
        }
    }

    pub(super) fn policy(&mut self) -> SiteConfig {
        let pools = if self.chance(0.1) { 0 } else { self.0.usize(1..=2) };
        SiteConfig {
            addresses: vec![],
            time_zone: intertie_policy::TimeZone::UTC,
            unsafe_pools: Default::default(),
            leases: Default::default(),
            features: Feature::ALL.into(),
            modules: vec![],
            hosts: Default::default(),
            probing: Default::default(),
            profiles: vec![appointments::profile()],
            rules: Vec::from_iter(self.chance(0.3).then(|| self.rule())),
            half_life: Span::hours(1),
            federation: self.federation(),
            pools: ["main", "spare"].into_iter().take(pools).map(|name| self.pool(name)).collect(),
            input_limit: GIB,
            output_limit: GIB,
            disk_limit: GIB,
            transfer_rate: 10 << 20,
            default_time: Span::hours(1),
            longest_wait: self.span(1800..=14_400),
            most_waiting: if self.chance(0.1) { 8 } else { 1000 },
            limits: Default::default(),
            plan_depth: if self.chance(0.3) { self.0.usize(1..=4) } else { 256 },
            order: Default::default(),
        }
    }

    pub(super) fn job(
        &mut self,
        index: usize,
        plans: &[Plan],
        (vo, group): (VoId, String),
        transit: f64,
    ) -> Submission {
        let nodes = if self.chance(0.15) { 2 } else { 1 };
        let cpus = self.0.u64(1..=4).min(self.0.u64(1..=8)) * u64::from(nodes);
        let memory = self.chance(0.2).then(|| self.0.u64(1..=8) * GIB);
        let demand = Demand::new(cpus, nodes, memory, self.chance(0.1).into());
        let duration = self.span(5..=900);
        let inputs =
            self.chance(0.3).then(|| Blob { hash: Hash::of(&[index as u8]), size: 1 << self.0.u32(10..28) });
        let at = self.chance(0.15).then(|| plans[self.0.usize(..plans.len())].id());
        let request = Request {
            user: USER.into(),
            at,
            rerun: self.chance(0.3),
            transit: self.chance(transit),
            top_price: self.chance(0.1).then(|| self.0.u64(..200_000)),
            inputs,
            traits: Traits { firm: self.chance(0.15), ..Traits::default() },
            ..Request::simple(vo, group, demand, duration)
        };
        let program = Program {
            index,
            runs_for: Span(self.0.u64(..duration.0 * 5 / 4)),
            status: self.chance(0.1).into(),
            prints: if self.chance(0.5) { 1 << self.0.u32(..26) } else { 0 },
            lingers: Span(self.0.u64(..=5000)),
            ..Program::default()
        };
        Submission { key: index.to_string(), request, task: program.task() }
    }
}

pub fn named(name: &str) -> Name {
    name.parse().expect("it is a name")
}

impl Script {
    pub fn draw(seed: u64) -> Self {
        let mut dice = Dice(Rng::with_seed(seed));
        let plan = |dice: &mut Dice, name| Plan {
            // The skew stays within what an agreement allows, which is all that the promises cover.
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
                failing_hooks: 0.15,
            },
            acts: vec![],
            storm: dice.span(120..=5400),
            in_vo: if dice.chance(0.6) { 0.8 } else { 0.0 },
            transit: if dice.chance(0.6) { 0.9 } else { 0.0 },
            has_restores: false,
        };
        if script.in_vo > 0.0 {
            script.draw_vo(&mut dice);
            if seed % 8 < 5 {
                script.draw_succession(&mut Dice(Rng::with_seed(seed.rotate_left(56))));
            }
        }
        script.draw_agreements(&mut dice);
        script.draw_jobs(&mut dice);
        script.draw_dealings(&mut dice);
        // Appointments are drawn with separate dice, and half of the seeds have none.
        if seed % 2 == 1 {
            script.draw_appointments(&mut Dice(Rng::with_seed(seed.rotate_left(32))));
        }
        if seed % 5 < 2 {
            script.draw_pipelines(&mut Dice(Rng::with_seed(seed.rotate_left(24))));
        }
        script.draw_faults(&mut dice);
        script.draw_clusters(&mut dice);
        if seed % 3 == 2 {
            script.draw_mishaps(&mut Dice(Rng::with_seed(seed.rotate_left(16))));
        }
        if seed % 4 == 1 {
            script.draw_upkeep(&mut Dice(Rng::with_seed(seed.rotate_left(40))));
        }
        script.draw_needs(&mut Dice(Rng::with_seed(!seed.rotate_left(48))));
        if seed % 11 < 4 {
            script.draw_opportunism(&mut Dice(Rng::with_seed(!seed.rotate_left(20))));
        }
        if seed % 7 == 2 {
            script.draw_disks(&mut Dice(Rng::with_seed(seed.rotate_left(8))));
        }
        script
    }

    fn draw_agreements(&mut self, dice: &mut Dice) {
        let count = self.plans.len();
        // A VO's keeper needs each vouching site as its partner.
        let mut pairs: Vec<_> =
            (1..count).map(|site| (if self.in_vo > 0.0 { 0 } else { site - 1 }, site)).collect();
        // Chains need sites that are connected, but are not all partners of each other.
        pairs.retain(|_| self.in_vo + self.transit > 0.0);
        let spokes = pairs.len();
        let more =
            if self.transit > 0.0 { dice.times(2) } else { dice.0.usize(1..=count * (count - 1) / 2 + 1) };
        for _ in 0..more {
            let site = dice.0.usize(..count);
            pairs.push((site, dice.other(site, count)));
        }
        for (number, (site, other)) in pairs.into_iter().enumerate() {
            let invite = Invite {
                give: dice.terms(vec![governance::vo()], self.transit),
                take: dice.terms(vec![governance::vo()], self.transit),
                own_vos: true,
                secret: [number as u8; 16],
                valid_for: Span::minutes(10),
                lasts: dice.chance(0.15).then(|| dice.span(300..=3600)),
                notice: dice.span(0..=120),
            };
            let at = if number < spokes || dice.chance(0.8) { Span::ZERO } else { dice.before(self.storm) };
            self.acts.push((at, Act::Invite(site, other, invite)));
        }
    }

    pub(super) fn account(&self, dice: &mut Dice, site: usize) -> (VoId, String) {
        let own = &self.plans[site].identity.charter;
        match dice.chance(self.in_vo) {
            true => (governance::vo(), GROUPS[dice.0.usize(..GROUPS.len())].into()),
            false => (own.vo(), own.groups[0].path.clone()),
        }
    }

    fn draw_jobs(&mut self, dice: &mut Dice) {
        let mut at = Span::seconds(20);
        for index in 0..dice.0.usize(20..=120) {
            at = if dice.chance(0.7) { at + dice.span(0..=2) } else { dice.before(self.storm) };
            // One site is the busiest.
            let site = dice.0.usize(..self.plans.len()).min(dice.0.usize(..self.plans.len()));
            let account = self.account(dice, site);
            let submit = Act::Submit(site, dice.job(index, &self.plans, account, self.transit));
            if dice.chance(0.3) {
                self.acts.push((at + dice.span(0..=120), submit.clone()));
            }
            if dice.chance(0.12) {
                self.acts.push((at + dice.span(0..=300), Act::Cancel(site, index)));
            }
            self.acts.push((at, submit));
        }
    }

    fn draw_clusters(&mut self, dice: &mut Dice) {
        let (part, busy) = (dice.rate(0.8), self.acts.len());
        for (site, plan) in self.plans.iter_mut().enumerate() {
            let queue = Queue { reserves: dice.chance(0.8), spans: true, spans_confined: dice.chance(0.7) };
            plan.queue = dice.chance(part).then_some(queue);
            plan.policy.pools.iter_mut().for_each(|pool| pool.queue = plan.queue);
            for _ in 0..plan.queue.map_or(0, |_| dice.times(6)) {
                let at = self.acts[dice.0.usize(..busy)].0 + dice.span(0..=3);
                let trouble = if dice.chance(0.7) { Trouble::Crowd } else { Trouble::Outage };
                self.acts.extend([
                    (at, Act::Trouble(site, trouble, true)),
                    (at + dice.span(1..=900), Act::Trouble(site, trouble, false)),
                ]);
            }
        }
    }

    fn draw_faults(&mut self, dice: &mut Dice) {
        let (count, busy) = (self.plans.len(), self.acts.len());
        // Most faults strike just after something was asked, while its messages and writes are under way.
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
        for _ in 0..dice.times(2) {
            let (at, site) = when(dice, &self.acts);
            let policy = dice.policy();
            let pools =
                if dice.chance(0.7) { self.plans[site].policy.pools.clone() } else { policy.pools.clone() };
            self.acts.push((at, Act::Reload(site, SiteConfig { pools, ..policy })));
        }
        for _ in 0..dice.times(8) {
            let (at, site) = when(dice, &self.acts);
            let (other, notice, until) =
                (dice.other(site, count), dice.chance(0.6), at + dice.span(1..=3600));
            for (from, to) in [(site, other), (other, site)].into_iter().take(dice.0.usize(1..=2)) {
                self.acts.extend([(at, Act::Cut(from, to, notice)), (until, Act::Mend(from, to))]);
            }
        }
        for _ in 0..dice.times(2) {
            let (at, site) = when(dice, &self.acts);
            self.acts.push((at, Act::FallSilent(site, dice.span(60..=3600))));
        }
        if dice.chance(0.1) {
            let (at, site) = when(dice, &self.acts);
            self.acts.extend([
                (at, Act::Swallow(site, true)),
                (at + dice.span(1..=900), Act::Swallow(site, false)),
            ]);
        }
        for _ in 0..dice.times(6) {
            let (at, site) = when(dice, &self.acts);
            self.acts.push((at, Act::Intrude(site, dice.other(site, count))));
        }
    }
}
