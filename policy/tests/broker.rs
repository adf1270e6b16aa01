//! The broker against real calendars, and what it reads: rooms and forecasts. Also a profile's stock.

use intertie_policy::{Strategy, *};
use intertie_protocol::{Amount, Pool, Rates, Room, Shape, Span, Time};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const RUN: Span = Span(1000);
const STRATEGIES: [Strategy; 5] =
    [Strategy::Finish, Strategy::WorstFit, Strategy::FewestSites, Strategy::CloseToFiles, Strategy::Random];

fn shape(nodes: u32, cpus: u64) -> Shape {
    Shape { nodes, each: Amount { cpus, memory: cpus << 20, gpus: 0 } }
}

struct Host {
    pool: Pool,
    calendar: Calendar,
    rooms: Vec<Room>,
}

/// Of nodes with 8 CPUs, with bookings of so many CPUs, from and for so long.
fn host(nodes: u32, speed: u32, booked: &[(u64, u64, u64)]) -> Host {
    let pool = Pool { speed, ..Pool::plain("main".parse().expect("a name"), shape(nodes, 8)) };
    let mut calendar = Calendar::new(std::slice::from_ref(&pool));
    for &(cpus, from, span) in booked {
        let fit = Fit::new(0, shape(1, cpus));
        let slot = calendar.earliest(&fit, Span(span), Time(from), Time::NEVER).expect("it fits some time");
        calendar.book(&fit, &slot);
    }
    let rooms = calendar.rooms(&Fit::new(0, shape(1, 1)), RUN, Time(0), Time(1_000_000));
    Host { pool, calendar, rooms }
}

fn choose(hosts: &[Host], cpus: u64, strategy: Strategy, slow: Option<usize>) -> Option<Allocation> {
    let venues: Vec<_> = (0..)
        .zip(hosts)
        .map(|(site, Host { pool, rooms, .. })| Venue {
            site,
            pool,
            share: pool.total(),
            most_nodes: pool.nodes,
            rooms,
            window: (Time(0), Time(1_000_000)),
            pace: pool.speed,
            rates: Rates::default(),
        })
        .collect();
    let wanted = Wanted::Total { demand: Demand::new(cpus, 1, None, 0), least: cpus, most_parts: 64 };
    let bandwidth = |one, other| if slow == Some(one) || slow == Some(other) { 1 } else { 1 << 30 };
    Broker {
        venues: &venues,
        wanted: &wanted,
        run: RUN,
        exchange: 1000,
        bandwidth: &bandwidth,
        strategy,
        seed: 1,
    }
    .choose()
}

#[test]
fn it_splits_only_where_that_ends_sooner() {
    let sites = |hosts: &[Host], slow| {
        let Allocation { start, parts, .. } = choose(hosts, 16, Strategy::Finish, slow).expect("it fits");
        let mut sites: Vec<_> = parts.iter().map(|(site, _)| *site).collect();
        sites.sort();
        (start.0, sites)
    };
    let beside = |large| [large, host(1, 1000, &[]), host(1, 1000, &[])];
    let busy = |span| host(2, 1000, &[(8, 0, span), (8, 0, span)]);
    assert_eq!(sites(&beside(host(2, 1000, &[])), None), (0, vec![0]));
    assert_eq!(sites(&beside(busy(10)), None), (10, vec![0]));
    assert_eq!(sites(&beside(busy(500)), None), (0, vec![1, 2]));
    assert_eq!(sites(&beside(busy(500)), Some(1)), (500, vec![0]));
    assert_eq!(sites(&beside(host(2, 400, &[])), None), (0, vec![1, 2]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_choice_can_be_booked_and_none_is_missed(
        plans in prop::collection::vec((1..4u32, 500..2000u32, prop::collection::vec((1..=8u64, 0..5000u64, 1..3000u64), 0..12)), 1..6),
        cpus in 1..80u64,
    ) {
        let hosts: Vec<_> = plans.iter().map(|(nodes, speed, booked)| host(*nodes, *speed, booked)).collect();
        let all: u64 = hosts.iter().map(|host| host.pool.total().cpus).sum();
        for strategy in STRATEGIES {
            let chosen = choose(&hosts, cpus, strategy, None);
            prop_assert_eq!(chosen.is_some(), cpus <= all, "{:?}", strategy);
            let Some(Allocation { start, parts, .. }) = chosen else { continue };
            prop_assert!(parts.iter().map(|(_, shape)| shape.total().cpus).sum::<u64>() >= cpus);
            for (site, shape) in parts {
                prop_assert!(hosts[site].calendar.earliest(&Fit::new(0, shape), RUN, start, start).is_some());
            }
        }
    }

    #[test]
    fn no_two_clusters_share_a_unit_at_one_time(asks in prop::collection::vec((1..6u64, 0..50u64, 1..30u64), 1..30)) {
        for kind in [Kind::Counted, Kind::Named, Kind::Contiguous] {
            let resource = Resource { name: "ids".parse().expect("a name"), units: 10..22, kind };
            let mut held: Vec<(Claim, std::ops::Range<Time>)> = Vec::new();
            for &(count, from, span) in &asks {
                let run = Time(from)..Time(from + span);
                let schedule = Schedule { setup: Time(0)..run.start, run: run.clone(), end: Time(100) };
                let stock = Stock(held.iter().map(|(claim, time)| (claim, time.clone())).collect());
                let claim = stock.claim(&resource, count, Phase::Run, &schedule);
                prop_assert!(claim.is_some() || held.iter().any(|(_, time)| time.start < run.end && run.start < time.end));
                held.extend(claim.map(|claim| (claim, run)));
            }
            for now in (0..80).map(Time) {
                let claims = || held.iter().filter(|(_, time)| time.contains(&now)).map(|(claim, _)| claim);
                let count: u64 = claims().map(|claim| claim.count).sum();
                let units: std::collections::BTreeSet<_> = claims().flat_map(|claim| claim.units.iter().cloned().flatten()).collect();
                prop_assert!(count <= 12 && units.iter().all(|unit| resource.units.contains(unit)));
                prop_assert!(kind == Kind::Counted || units.len() as u64 == count);
                prop_assert!(kind != Kind::Contiguous || claims().all(|claim| claim.units.len() == 1));
            }
        }
    }
}

#[test]
fn a_forecast_ignores_spikes_and_follows_a_change() {
    let mut series = Forecaster::default();
    assert_eq!(series.predict(), None);
    (1..=42).for_each(|count| series.add(if count % 7 == 0 { 10 } else { 1000 }));
    assert_eq!(series.predict().map(|one| one.value), Some(1000));
    (0..4).for_each(|_| series.add(200));
    assert_eq!(series.predict().map(|one| one.value), Some(200));
}
