//! The sites, jobs and faults that a seed picks. They follow a timetable, so a slow machine gets as many as a fast one.

use std::ops::Range;

use fastrand::Rng;
use intertie_protocol::{Size, Span};
use serde::Serialize;

/// The CPUs that each agreement lends, each way.
pub(super) const LENT: u64 = 2;
/// Outlasts a proposal's wait for its permit.
const LONGEST_FAULT: Span = Span::minutes(2);
/// With more outages than one in this time, sites are too seldom linked to do much together.
const ROUND: Span = Span(7500);
/// A kill so soon after an outage hits a daemon that is still catching up.
const RECOVERY: Span = Span(300);

pub(super) struct Plan {
    pub(super) length: Span,
    /// Names and CPUs.
    pub(super) sites: Vec<(String, u64)>,
    /// For each site, in order of time.
    pub(super) orders: Vec<Vec<Order>>,
    pub(super) faults: Vec<(Span, Fault)>,
    /// The size of each site's disk, if it is to have one of its own.
    pub(super) disk: Option<Size>,
}

/// A job to submit.
#[derive(Clone, Default, Serialize)]
pub(super) struct Order {
    pub(super) name: String,
    pub(super) home: String,
    pub(super) due: Span,
    pub(super) cpus: u64,
    pub(super) at: Option<String>,
    pub(super) rerun: bool,
    pub(super) has_input: bool,
    /// Fifths of a second that it runs for. With none it runs until it is cancelled, so a forgotten cancel shows.
    pub(super) ticks: Option<u32>,
    pub(super) exit_code: u8,
    pub(super) cancel_after: Option<Span>,
    pub(super) load: Load,
}

/// What a job does to its host's disk. `job.sh` knows each by its name in lower case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(super) enum Load {
    #[default]
    None,
    /// It brings a large file, copies it, and sends the copy home.
    Large,
    /// The greedy ones print without end, write many files at once, allocate them, or fill one that they have deleted.
    Print,
    Write,
    Allocate,
    Hide,
}

impl Load {
    pub(super) fn is_greedy(self) -> bool {
        !matches!(self, Self::None | Self::Large)
    }
}

#[derive(Clone, Debug)]
pub(super) enum Fault {
    Kill(usize),
    Pause(usize),
    /// Restarts or continues the daemon.
    Revive(usize),
    /// Picks among those that there are. Only this makes a job `lost`, and so has `--rerun` start one again.
    KillWrapper(usize),
    Weather(Weather),
}

#[derive(Clone, Debug)]
pub(super) enum Weather {
    Clear,
    /// These sites are not heard by the others, and unless it is one way, do not hear them.
    Partition {
        side: Vec<usize>,
        one_way: bool,
    },
    Loss {
        percent: u8,
    },
}

struct Dice {
    rng: Rng,
    length: Span,
}

impl Plan {
    pub(super) fn new(seed: u64, count: usize, length: Span) -> Self {
        let mut dice = Dice { rng: Rng::with_seed(seed), length };
        let sites: Vec<_> = (0..count).map(|n| (format!("site{}", n + 1), 2 + n as u64 % 3)).collect();
        let orders = (0..count).map(|home| dice.orders(home, &sites)).collect();
        let mut faults: Vec<_> = (0..count).flat_map(|site| dice.outages(site)).collect();
        faults.extend(dice.weather(count));
        faults.extend(
            dice.times(1000..5000).into_iter().map(|at| (at, Fault::KillWrapper(dice.rng.usize(..)))),
        );
        faults.retain(|(at, _)| *at < length);
        faults.sort_by_key(|(at, _)| *at);
        Self { length, sites, orders, faults, disk: None }
    }

    /// On disks of that size, half of the jobs for a partner become greedy, and a sixth of the others have large files.
    pub(super) fn on_disks(mut self, seed: u64, disk: Option<Size>) -> Self {
        let mut dice = Dice { rng: Rng::with_seed(!seed), length: self.length };
        for order in self.orders.iter_mut().flatten().filter(|order| disk.is_some() && order.ticks.is_some())
        {
            if order.at.is_some() && dice.one_in(2) {
                order.load = [Load::Print, Load::Write, Load::Allocate, Load::Hide][dice.rng.usize(..4)];
            } else if dice.one_in(6) {
                (order.load, order.has_input) = (Load::Large, false);
            }
        }
        Self { disk, ..self }
    }
}

impl Dice {
    fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    fn times(&mut self, gap_ms: Range<u64>) -> Vec<Span> {
        let after = |at: &Span| Some(*at + Span(self.rng.u64(gap_ms.clone())));
        std::iter::successors(Some(Span::ZERO), after).take_while(|at| *at < self.length).collect()
    }

    /// How long a fault lasts. In a long run a few outlast the protocol's deadlines.
    fn spell(&mut self, usual_ms: Range<u64>) -> Span {
        let longest = (self.length.0 / 5).min(LONGEST_FAULT.0);
        let is_long = self.length > Span::minutes(1) && self.one_in(40);
        Span(self.rng.u64(if is_long { usual_ms.start..longest } else { usual_ms }))
    }

    /// In bursts, which overflow to partners.
    fn orders(&mut self, home: usize, sites: &[(String, u64)]) -> Vec<Order> {
        let mut orders = Vec::new();
        for due in self.times(1500..4500) {
            for _ in 0..self.rng.u32(2..=6) {
                let partner = (home + self.rng.usize(1..sites.len())) % sites.len();
                let is_endless = self.one_in(16);
                orders.push(Order {
                    name: format!("{}-job{}", sites[home].0, orders.len() + 1),
                    home: sites[home].0.clone(),
                    due,
                    // Three are more than some sites have and any agreement lends, so some are refused.
                    cpus: if self.one_in(20) { LENT + 1 } else { 1 + u64::from(self.one_in(3)) },
                    at: self.one_in(4).then(|| sites[partner].0.clone()),
                    rerun: self.rng.bool(),
                    has_input: self.rng.bool(),
                    ticks: (!is_endless).then(|| self.rng.u32(0..=4)),
                    exit_code: if self.one_in(10) { 3 } else { 0 },
                    cancel_after: (is_endless || self.one_in(16)).then(|| Span(self.rng.u64(..2000))),
                    load: Load::None,
                });
            }
        }
        orders
    }

    /// One in each round. No pause follows another, so each daemon is killed at least twice in 30 s.
    fn outages(&mut self, site: usize) -> Vec<(Span, Fault)> {
        let (mut faults, mut round, mut is_pause) = (Vec::new(), Span::ZERO, false);
        while round < self.length {
            is_pause = !is_pause && self.one_in(3);
            let spell = self.spell(if is_pause { 200..3500 } else { 50..2000 });
            let at = round + Span(self.rng.u64(..=ROUND.0.saturating_sub(spell.0 + RECOVERY.0)));
            faults.push((at, if is_pause { Fault::Pause(site) } else { Fault::Kill(site) }));
            faults.push((at + spell, Fault::Revive(site)));
            if self.one_in(4) {
                let again = at + spell + Span(self.rng.u64(..RECOVERY.0));
                faults.extend([(again, Fault::Kill(site)), (again, Fault::Revive(site))]);
            }
            round = round + ROUND.max(spell + RECOVERY);
        }
        faults
    }

    /// Partitions and loss, by turns.
    fn weather(&mut self, count: usize) -> Vec<(Span, Fault)> {
        let (mut faults, mut at, mut is_partition) = (Vec::new(), Span::ZERO, true);
        while at < self.length {
            let mut side: Vec<_> = (0..count).collect();
            self.rng.shuffle(&mut side);
            side.truncate(self.rng.usize(1..count));
            let weather = match is_partition {
                true => Weather::Partition { side, one_way: self.one_in(3) },
                false => Weather::Loss { percent: self.rng.u8(5..=30) },
            };
            at = at + Span(self.rng.u64(1000..5000));
            faults.push((at, Fault::Weather(weather)));
            at = at + self.spell(1000..6000);
            faults.push((at, Fault::Weather(Weather::Clear)));
            is_partition = !is_partition;
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_minute_at_five_sites_has_ten_kills_and_a_hundred_jobs_that_must_run() {
        for seed in 0..1000 {
            let plan = Plan::new(seed, 5, Span::seconds(30));
            let kills = plan.faults.iter().filter(|(_, fault)| matches!(fault, Fault::Kill(_))).count();
            let orders = plan.orders.iter().flatten();
            let jobs = orders.filter(|order| order.cpus <= LENT && order.cancel_after.is_none()).count();
            assert!(kills >= 10 && jobs >= 120, "seed {seed}: {kills} kills, {jobs} jobs");
        }
    }
}
