//! The broker's time to divide a job among sites whose calendars are full of changes.

use std::time::Instant;

use anyhow::{Context, Result};
use intertie::screen::{Screen, table};
use intertie_policy::{Broker, Demand, Strategy, Venue, Wanted};
use intertie_protocol::{Amount, Fellow, Pool, Quote, Room, Shape, Span, Time};
use intertie_sim::START;
use serde::Serialize;

const ROUNDS: usize = 200;
const LIMIT_MS: f64 = 10.0;

#[derive(Serialize)]
struct Measured {
    sites: usize,
    median_ms: f64,
    p99_ms: f64,
    mean_parts: f64,
}

/// Of 64 to 1,024 CPUs, mostly busy at first, and with as many changes as a calendar's quote holds.
fn site(rng: &mut fastrand::Rng) -> Result<(Pool, Vec<Room>)> {
    let each = Amount { cpus: 16, memory: 64 << 30, gpus: 0 };
    let pool = Pool {
        speed: rng.u32(700..2000),
        ..Pool::plain("main".parse()?, Shape { nodes: 4 << rng.u32(..5), each })
    };
    let (count, mut from) = (Quote::MOST_ROOMS as u32 / 2, START);
    let room = |step: u32| {
        let nodes = rng.u32(..=pool.nodes * (step + 8) / (count + 8));
        let half =
            Shape { nodes: rng.u32(..=(pool.nodes - nodes).min(2)), each: each.zip(each, |all, _| all / 2) };
        let room = Room { from, most: Amount::UNLIMITED, nodes: vec![Shape { nodes, each }, half] };
        from = from + Span::seconds(rng.u64(1..1200));
        room
    };
    let rooms = (0..count).map(room).collect();
    Ok((pool, rooms))
}

/// In milliseconds, with the parts. The job takes 2 to 20 percent of all CPUs.
fn time_one(count: usize, rng: &mut fastrand::Rng) -> Result<(f64, usize)> {
    let sites = (0..count).map(|_| site(rng)).collect::<Result<Vec<_>>>()?;
    let uplinks: Vec<u64> = sites.iter().map(|_| 1 << rng.u32(21..30)).collect();
    let venues: Vec<_> = (sites.iter().enumerate())
        .map(|(site, (pool, rooms))| Venue {
            site,
            pool,
            share: pool.total(),
            most_nodes: pool.nodes,
            rooms,
            window: (START, Time::NEVER - Span(1)),
            pace: pool.speed,
            rates: Default::default(),
        })
        .collect();
    let cpus = sites.iter().map(|(pool, _)| pool.total().cpus).sum::<u64>() * rng.u64(2..=20) / 100;
    let broker = Broker {
        venues: &venues,
        wanted: &Wanted::Total {
            demand: Demand::new(cpus, 1, None, 0),
            least: cpus,
            most_parts: Fellow::MOST,
        },
        run: Span::hours(rng.u64(1..=12)),
        exchange: 1 << rng.u32(28..38),
        bandwidth: &|one, other| uplinks[one].min(uplinks[other]),
        strategy: Strategy::Finish,
        seed: 0,
    };
    let since = Instant::now();
    let allocation = broker.choose();
    Ok((since.elapsed().as_secs_f64() * 1e3, allocation.context("a job found no place")?.parts.len()))
}

pub(super) fn run(size: super::Size, screen: Screen) -> Result<()> {
    let (mut rng, count) = (fastrand::Rng::with_seed(0), size.of(ROUNDS));
    let measure = |sites: usize| {
        let mut rounds = (0..count).map(|_| time_one(sites, &mut rng)).collect::<Result<Vec<_>>>()?;
        rounds.sort_by(|one, other| one.0.total_cmp(&other.0));
        let mean_parts = rounds.iter().map(|round| round.1).sum::<usize>() as f64 / count as f64;
        Ok(Measured { sites, median_ms: rounds[count / 2].0, p99_ms: rounds[count * 99 / 100].0, mean_parts })
    };
    let measured = [10, 30, 100].into_iter().map(measure).collect::<Result<Vec<_>>>()?;
    screen.show(&serde_json::json!({ "cases": measured, "limit_ms": LIMIT_MS }), |_| {
        let row = |one: &Measured| {
            let times = [one.median_ms, one.p99_ms].map(|time| format!("{time:.2} ms"));
            [&[one.sites.to_string()][..], &times, &[format!("{:.1}", one.mean_parts)]].concat()
        };
        let rows = table(&["sites", "median choice", "99th", "mean parts"], measured.iter().map(row));
        format!("{rows}\n\nThe limit is {LIMIT_MS} ms.")
    })
}
