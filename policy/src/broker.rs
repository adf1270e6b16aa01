//! Where and when to book a request that may take several sites.
//!
//! It tries starts in their order, and at each grows a few sets of sites greedily. So its cost grows with the square
//! of the sites at worst, and it may miss the best set.

use std::cell::OnceCell;
use std::cmp::Reverse;

use intertie_protocol::{Amount, Fellow, Pool, Rates, Room, Shape, Span, Time};

use crate::demand::Demand;
use crate::division::Cutter;
use crate::rooms::{beside, holds};

/// Starts at which sets of several pools are grown, for one choice. Each costs the square of the venues, so with many
/// of those it is only as many as make [`MOST_VISITS`].
const MOST_STARTS: usize = 24;
const MOST_VISITS: usize = 400;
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
    /// At each venue's pace.
    runs: Vec<Span>,
    /// From each venue, once it is in a set, to every other: the time that the exchange takes.
    exchanges: Vec<OnceCell<Vec<Span>>>,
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
        let slowest = paces.clone().min()?;
        let mut moment = Moment {
            broker: self,
            cutters: self.venues.iter().map(cutter).collect(),
            runs: paces
                .map(|pace| Span((u128::from(self.run.0) * u128::from(slowest) / u128::from(pace)) as u64))
                .collect(),
            exchanges: vec![OnceCell::new(); self.venues.len()],
            rooms: vec![None; self.venues.len()],
            capacities: vec![0; self.venues.len()],
        };
        let shortest = *moment.runs.iter().min()?;
        let (mut best, mut starts, mut free) = (None::<(_, Allocation)>, 0, 0u128);
        let most_starts = (MOST_VISITS / self.venues.len()).clamp(1, MOST_STARTS);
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
            let to_beat = best
                .as_ref()
                .map_or(Span(u64::MAX), |(_, best)| best.finish + moment.handicap(&best.parts) - start);
            for parts in moment.candidates(&risen, starts < most_starts, to_beat) {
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
    /// All parts wait for the slowest of them, and for the slowest link.
    fn run(&self, parts: &[(usize, Shape)]) -> Span {
        let runs = parts.iter().map(|(venue, _)| self.runs[*venue]);
        let pairs =
            parts.iter().enumerate().map(|(index, (venue, _))| self.exchanging(&parts[..index], *venue));
        runs.max().unwrap_or_default() + pairs.max().unwrap_or_default()
    }

    fn exchanges_of(&self, venue: usize) -> &[Span] {
        let Broker { venues, bandwidth, exchange, .. } = *self.broker;
        let with = |other: &Venue| match exchange == 0 || other.site == venues[venue].site {
            true => Span::ZERO,
            false => Span(exchange.saturating_mul(1000) / bandwidth(venues[venue].site, other.site).max(1)),
        };
        self.exchanges[venue].get_or_init(|| venues.iter().map(with).collect())
    }

    /// Over the slowest link between a venue and these parts.
    fn exchanging(&self, parts: &[(usize, Shape)], venue: usize) -> Span {
        parts.iter().map(|(other, _)| self.exchanges_of(*other)[venue]).max().unwrap_or_default()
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

    /// A set is not grown beyond `to_beat`, with its handicap.
    fn candidates(&self, risen: &[usize], may_split: bool, mut to_beat: Span) -> Vec<Parts> {
        let Broker { venues, strategy, seed, wanted, .. } = *self.broker;
        let is_hopeless = |least| !may_split && risen.iter().all(|venue| self.capacities[*venue] < least);
        if strategy == Strategy::Finish
            && matches!(*wanted, Wanted::Total { least, .. } if is_hopeless(least))
        {
            return vec![];
        }
        let mut open: Vec<_> = (0..self.rooms.len()).filter(|venue| self.capacities[*venue] > 0).collect();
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
                let widest = open.iter().take(most_parts).map(|venue| u128::from(self.capacities[*venue]));
                if may_split && widest.sum::<u128>() >= least.into() {
                    let mut fastest = open.clone();
                    fastest.sort_by_key(|venue| Reverse(venues[*venue].pace));
                    let seeds = open
                        .iter()
                        .take(SEEDS)
                        .chain(fastest.iter().take(SEEDS))
                        .chain(risen.iter().take(SEEDS));
                    let seeds: std::collections::BTreeSet<_> =
                        seeds.filter(|seed| self.capacities[**seed] > 0).collect();
                    found.extend(
                        seeds.into_iter().map(|seed| self.grow(*seed, &open, cpus, most_parts, &mut to_beat)),
                    );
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
    fn grow(&self, seed: usize, open: &[usize], cpus: u64, most_parts: usize, to_beat: &mut Span) -> Parts {
        let (mut parts, mut left, mut next) = (Parts::new(), cpus, Some((seed, Span::ZERO)));
        let (mut run, mut exchange, each_part) =
            (Span::ZERO, Span::ZERO, Span(self.broker.run.0 / PART_COSTS));
        let (mut others, widest): (Vec<_>, _) =
            (open.iter().map(|venue| (*venue, Span::ZERO)).collect(), self.capacities[open[0]]);
        while let Some((part, links)) = next.and_then(|(venue, links)| Some((self.cut(venue, left)?, links)))
        {
            (run, exchange) = (run.max(self.runs[part.0]), exchange.max(links));
            left = left.saturating_sub(part.1.total().cpus);
            parts.push(part);
            let least = run + exchange + self.handicap(&parts) + each_part * left.div_ceil(widest);
            if least > *to_beat {
                return vec![];
            }
            *to_beat = if left == 0 { least } else { *to_beat };
            others.retain(|(venue, _)| *venue != part.0 && left > 0 && parts.len() < most_parts);
            let exchanges = self.exchanges_of(part.0);
            others.iter_mut().for_each(|(venue, links)| *links = exchanges[*venue].max(*links));
            let cost = |&(venue, links): &(usize, Span)| {
                let (capacity, further) = (self.capacities[venue], left.div_ceil(self.capacities[venue]));
                (
                    run.max(self.runs[venue]) + exchange.max(links) + each_part * further,
                    further,
                    capacity.abs_diff(left),
                )
            };
            next = others.iter().copied().min_by_key(cost);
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
                    let is_new = parts.iter().all(|(other, _)| *other != venue);
                    (self.runs[venue] + self.exchanging(&parts, venue), is_new, Reverse(left(venue)))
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
