//! Where and when to book a request that may take several sites.
//!
//! It tries starts in their order, and at each grows a few sets of sites greedily. So its cost grows with the square
//! of the sites at worst, and it may miss the best set.

use std::cmp::Reverse;

use intertie_protocol::{Amount, Fellow, Pool, Rates, Room, Shape, Span, Time};

use crate::demand::Demand;
use crate::division::Cutter;
use crate::rooms::{beside, holds};

/// Starts at which sets of several pools are grown, for one choice.
const MOST_STARTS: usize = 24;
/// A set is grown from each of so many pools.
const SEEDS: usize = 4;
/// A further part must bring the end forward by this fraction of the run, since it is one more thing to fail.
const PART_COSTS: u64 = 50;
/// Worst fit cuts a request into so many equal components.
const COMPONENTS: u64 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    /// The earliest expected end. The others take the earliest start, and are there to compare it with.
    #[default]
    Finish,
    WorstFit,
    FewestSites,
    CloseToFiles,
    Random,
}

/// A pool, and what its site has said of it.
#[derive(Clone, Debug)]
pub struct Venue<'a> {
    /// Any number that the pools of one site have in common.
    pub site: usize,
    pub pool: &'a Pool,
    /// The most that one contract may hold there.
    pub share: Amount,
    pub most_nodes: u32,
    pub rooms: &'a [Room],
    /// Of the start. The first leaves time for the inputs to get there.
    pub window: (Time, Time),
    pub pace: u32,
    pub rates: Rates,
}

#[derive(Clone, Debug)]
pub enum Wanted {
    /// As many of its CPUs as fit, and at least `least`, in at most so many parts.
    Total { demand: Demand, least: u64, most_parts: usize },
    /// Each with the only site that may have it.
    Parts(Vec<(Demand, Option<usize>)>),
}

pub struct Broker<'a> {
    pub venues: &'a [Venue<'a>],
    pub wanted: &'a Wanted,
    /// At the slowest of the venues. Zero for a reservation, which ends no sooner on faster nodes.
    pub run: Span,
    /// The bytes that each part exchanges with the others.
    pub exchange: u64,
    /// Bytes a second between two sites.
    pub bandwidth: &'a dyn Fn(usize, usize) -> u64,
    pub strategy: Strategy,
    pub seed: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub start: Time,
    /// As it is expected.
    pub finish: Time,
    /// Each with the index of its venue. Fixed parts keep their order.
    pub parts: Vec<(usize, Shape)>,
}

type Parts = Vec<(usize, Shape)>;

/// The venues as they are for one start.
struct Moment<'a> {
    broker: &'a Broker<'a>,
    cutters: Vec<Cutter<'a>>,
    slowest: u64,
    rooms: Vec<Option<&'a Room>>,
    /// In CPUs.
    capacities: Vec<u64>,
}

impl<'a> Broker<'a> {
    pub fn choose(&'a self) -> Option<Allocation> {
        let (demand, least) = match self.wanted {
            Wanted::Total { demand, least, .. } => (*demand, *least),
            Wanted::Parts(parts) => (
                Demand::new(1, 1, Some(1), 0),
                parts.iter().fold(0, |sum: u64, part| sum.saturating_add(part.0.cpus)),
            ),
        };
        let cutter = |venue: &'a Venue| Cutter::new(demand, venue.pool, venue.share, venue.most_nodes);
        let paces = self.venues.iter().map(|venue| u64::from(venue.pace.max(1)));
        let mut moment = Moment {
            broker: self,
            cutters: self.venues.iter().map(cutter).collect(),
            slowest: paces.clone().min()?,
            rooms: vec![None; self.venues.len()],
            capacities: vec![0; self.venues.len()],
        };
        let shortest = moment.run_at(paces.max()?);
        let (mut best, mut starts, mut free) = (None::<(_, Allocation)>, 0, 0u128);
        for changes in self.changes().chunk_by(|one, other| one.0 == other.0) {
            let start = changes[0].0;
            let is_settled = |(_, best): &(_, Allocation)| {
                self.strategy != Strategy::Finish
                    || start + shortest >= best.finish + moment.handicap(&best.parts)
            };
            if best.as_ref().is_some_and(is_settled) {
                break;
            }
            let mut risen = Vec::new();
            for &(_, venue, room) in changes {
                let capacity = room.map_or(0, |room| match self.wanted {
                    Wanted::Total { .. } => moment.cutters[venue].capacity(room),
                    Wanted::Parts(_) => room.most.cpus,
                });
                let before = std::mem::replace(&mut moment.capacities[venue], capacity);
                free = free + u128::from(capacity) - u128::from(before);
                risen.extend((capacity > before || matches!(self.wanted, Wanted::Parts(_))).then_some(venue));
                moment.rooms[venue] = room;
            }
            if risen.is_empty() || free < least.into() {
                continue;
            }
            starts += usize::from(best.is_some());
            for parts in moment.candidates(&risen, starts < MOST_STARTS) {
                let allocation = Allocation { start, finish: start + moment.run(&parts), parts };
                let merit = moment.merit(&allocation);
                if best.as_ref().is_none_or(|(known, _)| merit < *known) {
                    best = Some((merit, allocation));
                }
            }
        }
        best.map(|(_, allocation)| allocation)
    }

    /// How many of the wanted CPUs one venue could give, in each of its rooms.
    pub fn capacities(&self, venue: &Venue) -> Vec<(Time, u64)> {
        let demand = match self.wanted {
            Wanted::Total { demand, .. } => *demand,
            Wanted::Parts(parts) => parts[0].0.part(1),
        };
        let cutter = Cutter::new(demand, venue.pool, venue.share, venue.most_nodes);
        let mut steps: Vec<_> =
            venue.changes().map(|(at, room)| (at, room.map_or(0, |one| cutter.capacity(one)))).collect();
        steps.dedup_by_key(|(_, cpus)| *cpus);
        steps
    }

    fn changes(&self) -> Vec<(Time, usize, Option<&'a Room>)> {
        let of =
            |(index, venue): (usize, &Venue<'a>)| venue.changes().map(move |(at, room)| (at, index, room));
        let mut changes: Vec<_> = self.venues.iter().enumerate().flat_map(of).collect();
        changes.sort_by_key(|(at, ..)| *at);
        changes
    }
}

impl<'a> Venue<'a> {
    /// Its rooms, cut to its window.
    fn changes(&self) -> impl Iterator<Item = (Time, Option<&'a Room>)> + use<'a> {
        let ((from, until), rooms) = (self.window, self.rooms);
        let first = rooms.partition_point(|room| room.from <= from).saturating_sub(1);
        let open = rooms[first..].iter().map(move |room| (room.from.max(from), Some(room)));
        open.take_while(move |(at, _)| *at <= until).chain([(until.max(from) + Span(1), None)])
    }
}

impl Moment<'_> {
    fn run_at(&self, pace: u64) -> Span {
        Span((u128::from(self.broker.run.0) * u128::from(self.slowest) / u128::from(pace.max(1))) as u64)
    }

    /// All parts wait for the slowest of them, and for the slowest link.
    fn run(&self, parts: &[(usize, Shape)]) -> Span {
        let pace = parts.iter().map(|(venue, _)| self.broker.venues[*venue].pace).min().unwrap_or(1);
        let pairs =
            parts.iter().enumerate().map(|(index, (venue, _))| self.narrowest(&parts[..index], *venue));
        self.run_at(pace.into()) + self.exchanging(pairs.min().unwrap_or(u64::MAX))
    }

    fn narrowest(&self, parts: &[(usize, Shape)], venue: usize) -> u64 {
        let Broker { venues, bandwidth, exchange, .. } = self.broker;
        let site = venues[venue].site;
        let others = parts
            .iter()
            .map(|(other, _)| venues[*other].site)
            .filter(|other| *other != site && *exchange > 0);
        others.map(|other| bandwidth(site, other)).min().unwrap_or(u64::MAX)
    }

    fn exchanging(&self, bandwidth: u64) -> Span {
        Span(
            (u128::from(self.broker.exchange) * 1000 / u128::from(bandwidth.max(1)))
                .try_into()
                .unwrap_or(u64::MAX),
        )
    }

    fn handicap(&self, parts: &[(usize, Shape)]) -> Span {
        Span(self.broker.run.0 / PART_COSTS) * (parts.len() as u64 - 1)
    }

    /// The lowest wins. Of equals, that which leaves the widest rooms whole.
    fn merit(&self, Allocation { finish, parts, .. }: &Allocation) -> impl Ord + use<> {
        let cpus = parts.iter().map(|(_, shape)| shape.total().cpus).sum::<u64>();
        let missing = if let Wanted::Total { demand, .. } = self.broker.wanted {
            demand.cpus.saturating_sub(cpus)
        } else {
            0
        };
        let price = |(venue, shape): &(usize, Shape)| {
            u128::from(self.broker.venues[*venue].rates.price(shape.total(), Span::hours(1)))
        };
        let is_away = parts.iter().all(|(venue, _)| self.broker.venues[*venue].site != 0);
        let room: u128 = parts.iter().map(|(venue, _)| u128::from(self.capacities[*venue])).sum();
        (
            *finish + self.handicap(parts),
            missing,
            parts.len(),
            parts.iter().map(price).sum::<u128>(),
            is_away,
            room,
        )
    }

    fn candidates(&self, risen: &[usize], may_split: bool) -> Vec<Parts> {
        let mut open: Vec<_> = (0..self.rooms.len()).filter(|venue| self.capacities[*venue] > 0).collect();
        let Broker { venues, strategy, seed, wanted, .. } = *self.broker;
        match strategy {
            Strategy::Finish | Strategy::WorstFit | Strategy::FewestSites => {
                open.sort_by_key(|venue| Reverse(self.capacities[*venue]))
            }
            Strategy::CloseToFiles => {
                open.sort_by_key(|venue| (venues[*venue].window.0, venues[*venue].site != 0))
            }
            Strategy::Random => fastrand::Rng::with_seed(seed).shuffle(&mut open),
        }
        let (cpus, least, most_parts) = match *wanted {
            Wanted::Parts(ref parts) => return Vec::from_iter(self.place(parts, &open)),
            Wanted::Total { demand, least, most_parts } => (demand.cpus, least, most_parts.min(Fellow::MOST)),
        };
        let alone = |venue: &usize| self.fill([*venue].into_iter(), cpus);
        let mut found = match strategy {
            _ if most_parts == 1 => open.iter().filter(|venue| risen.contains(venue)).map(alone).collect(),
            Strategy::Finish => {
                let mut found: Vec<_> =
                    risen.iter().filter(|venue| self.capacities[**venue] >= least).map(alone).collect();
                if may_split {
                    let mut fastest = open.clone();
                    fastest.sort_by_key(|venue| Reverse(venues[*venue].pace));
                    let seeds = open
                        .iter()
                        .take(SEEDS)
                        .chain(fastest.iter().take(SEEDS))
                        .chain(risen.iter().take(SEEDS));
                    let seeds: std::collections::BTreeSet<_> =
                        seeds.filter(|seed| self.capacities[**seed] > 0).collect();
                    found.extend(seeds.into_iter().map(|seed| self.grow(*seed, &open, cpus, most_parts)));
                    found.push(self.fill(open.iter().copied().take(most_parts), cpus));
                }
                found
            }
            Strategy::WorstFit => vec![self.scatter(&open[..open.len().min(most_parts)], cpus)],
            _ => vec![self.fill(open.iter().copied().take(most_parts), cpus)],
        };
        found.retain(|parts| parts.iter().map(|(_, shape)| shape.total().cpus).sum::<u64>() >= least.max(1));
        found
    }

    fn cut(&self, venue: usize, cpus: u64) -> Option<(usize, Shape)> {
        Some((venue, self.cutters[venue].cut(self.rooms[venue]?, cpus)?))
    }

    /// Takes all that each venue has, until there is enough.
    fn fill(&self, venues: impl Iterator<Item = usize>, mut cpus: u64) -> Parts {
        let take = |venue| {
            let part = self.cut(venue, cpus)?;
            cpus = cpus.saturating_sub(part.1.total().cpus);
            Some(part)
        };
        venues.filter_map(take).collect()
    }

    /// Adds the venue that slows the run least, counting the parts that would still be needed if all were like it.
    fn grow(&self, seed: usize, open: &[usize], cpus: u64, most_parts: usize) -> Parts {
        let venues = self.broker.venues;
        let (mut parts, mut left, mut next) = (Parts::new(), cpus, Some(seed));
        let (mut pace, mut bandwidth) = (u32::MAX, u64::MAX);
        let mut others: Vec<_> = open.iter().map(|venue| (*venue, u64::MAX)).collect();
        while let Some(part) = next.and_then(|venue| self.cut(venue, left)) {
            let links = others.iter().find(|(venue, _)| *venue == part.0).map_or(u64::MAX, |other| other.1);
            (pace, bandwidth) = (pace.min(venues[part.0].pace), bandwidth.min(links));
            left = left.saturating_sub(part.1.total().cpus);
            parts.push(part);
            others.retain(|(venue, _)| *venue != part.0 && left > 0 && parts.len() < most_parts);
            others.iter_mut().for_each(|(venue, links)| *links = self.narrowest(&[part], *venue).min(*links));
            let cost = |&&(venue, links): &&(usize, u64)| {
                let capacity = self.capacities[venue];
                let run =
                    self.run_at(pace.min(venues[venue].pace).into()) + self.exchanging(bandwidth.min(links));
                let further = left.div_ceil(capacity);
                (run + Span(self.broker.run.0 / PART_COSTS) * further, further, capacity.abs_diff(left))
            };
            next = others.iter().min_by_key(cost).map(|(venue, _)| *venue);
        }
        parts
    }

    /// Each component goes where the most is left.
    fn scatter(&self, open: &[usize], cpus: u64) -> Parts {
        let (mut given, mut left) = (vec![0; open.len()], cpus);
        while let Some(index) =
            (0..open.len()).max_by_key(|index| self.capacities[open[*index]] - given[*index])
        {
            let component =
                cpus.div_ceil(COMPONENTS).min(left).min(self.capacities[open[index]] - given[index]);
            if component == 0 {
                break;
            }
            (given[index], left) = (given[index] + component, left - component);
        }
        open.iter().zip(given).filter_map(|(venue, cpus)| self.cut(*venue, cpus)).collect()
    }

    /// Those that name a site first, then the largest.
    fn place(&self, wanted: &[(Demand, Option<usize>)], open: &[usize]) -> Option<Parts> {
        let mut order: Vec<_> = (0..wanted.len()).collect();
        order.sort_by_key(|index| (wanted[*index].1.is_none(), Reverse(wanted[*index].0.cpus)));
        let (mut used, mut parts) = (std::collections::BTreeMap::<usize, Room>::new(), Parts::new());
        for &index in &order {
            let (demand, site) = wanted[index];
            let room_at = |venue: usize| used.get(&venue).or(self.rooms[venue]);
            let mut fitting = open.iter().filter_map(|&venue| {
                let Venue { pool, share, most_nodes, site: own, .. } = self.broker.venues[venue];
                let shape = demand.shape(pool, share);
                let fits = site.is_none_or(|site| site == own)
                    && shape.nodes <= most_nodes
                    && holds(room_at(venue)?, shape);
                fits.then_some((venue, shape))
            });
            let left = |venue: usize| room_at(venue).map_or(0, |room| room.most.cpus);
            let part = match self.broker.strategy {
                Strategy::Finish => fitting.min_by_key(|&(venue, _)| {
                    let pace = self.broker.venues[venue].pace;
                    let is_new = parts.iter().all(|(other, _)| *other != venue);
                    (
                        self.run_at(pace.into()) + self.exchanging(self.narrowest(&parts, venue)),
                        is_new,
                        Reverse(left(venue)),
                    )
                }),
                Strategy::WorstFit => fitting.min_by_key(|(venue, _)| Reverse(left(*venue))),
                _ => fitting.next(),
            }?;
            used.insert(part.0, beside(room_at(part.0)?, part.1));
            parts.push(part);
        }
        let mut ranked: Vec<_> = order.into_iter().zip(parts).collect();
        ranked.sort_by_key(|(index, _)| *index);
        Some(ranked.into_iter().map(|(_, part)| part).collect())
    }
}
