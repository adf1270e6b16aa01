//! The state machine's time from a submission to its launch: membership, quotas, calendar, and three signatures.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use intertie::config::Config;
use intertie::screen::{Screen, table};
use intertie_core::{Event, Output, Record, Request, Site, Submission};
use intertie_policy::Demand;
use intertie_protocol::{Charter, Ending, Group, Hash, Mode, Outcome, Quota, RootKey, Span, Tally, Time};
use intertie_sim::{Disk, Plan, Program, START};
use serde::Serialize;

const ROUNDS: usize = 2000;

#[derive(Serialize)]
struct Measured {
    groups: usize,
    live_contracts: usize,
    median_us: f64,
}

struct Busy {
    site: Site,
    leaves: Vec<String>,
    now: Time,
    submitted: usize,
    rng: fastrand::Rng,
}

impl Busy {
    /// Ten groups under the VO, and the rest beneath those. Each has a quota and a budget that it stays within.
    fn new(groups: usize, live: usize) -> Result<Self> {
        let config =
            Config::parse("pool = [{ name = 'main', cpus = 1000000, memory = '1T' }]", Path::new(""))?;
        let plan = Plan::new(&"site".parse()?, config.policy(vec![], &Ok(())));
        let mut charter = Charter { version: 2, ..Charter::clone(&plan.identity.charter) };
        let quota = Quota {
            mode: Mode::Extensible,
            limit: Tally::parse("cpus=200000,jobs=200000,cpu-hours=1e9")?,
            ..Quota::NONE
        };
        let leaves: Vec<_> = (10..groups).map(|number| format!("/site/d{}/g{number}", number % 10)).collect();
        let members = charter.groups[0].members.clone();
        let paths = (0..10).map(|number| format!("/site/d{number}")).chain(leaves.iter().cloned());
        charter.groups.extend(paths.map(|path| Group {
            quota,
            members: members.clone(),
            ..Group::new(path)
        }));
        charter.groups.sort_by(|one, other| one.path.cmp(&other.path));
        let records = vec![Record::Charter(RootKey::from_secret(&plan.identity.vo_secret).sign(charter))];
        let site = Site::open(
            plan.identity,
            plan.policy,
            Box::new(Disk::new(Span::ZERO, vec![])),
            records,
            0,
            START,
        );
        let mut busy = Self { site, leaves, now: START, submitted: 0, rng: fastrand::Rng::with_seed(0) };
        (0..live).try_for_each(|_| busy.admit().map(drop))?;
        Ok(busy)
    }

    /// Every job ends at a time of its own, which is the calendar's worst case.
    fn admit(&mut self) -> Result<Hash> {
        (self.now, self.submitted) = (self.now + Span(1), self.submitted + 1);
        let (group, duration) = (
            self.leaves[self.rng.usize(..self.leaves.len())].clone(),
            Span::seconds(self.rng.u64(3600..172_800)),
        );
        let request = Request::simple(self.site.own_vo(), group, Demand::new(1, 1, None, 0), duration);
        let submission =
            Submission { key: self.submitted.to_string(), request, task: Program::default().task() };
        self.site
            .execute(self.now, submission)
            .map_err(|rejection| anyhow!("a job was turned away: {rejection:?}"))?;
        self.site.advance(self.now);
        let launched =
            |output| if let Output::Launch(launch) = output { Some(launch.proposal.id()) } else { None };
        self.site
            .take_effects()
            .outputs
            .into_iter()
            .find_map(launched)
            .ok_or_else(|| anyhow!("a job did not start"))
    }

    /// In microseconds. The job is then ended, so that the count of live contracts stays.
    fn time_one(&mut self) -> Result<f64> {
        let since = Instant::now();
        let contract = self.admit()?;
        let took = since.elapsed();
        let outcome = Outcome { started: Some(self.now), ..Outcome::bare(Ending::Exited(0), self.now, "") };
        ensure!(self.site.handle(self.now, Event::Ended(contract, outcome)).is_ok(), "a job did not end");
        self.site.advance(self.now);
        self.site.take_effects();
        Ok(took.as_secs_f64() * 1e6)
    }
}

pub(super) fn run(size: super::Size, screen: Screen) -> Result<()> {
    let sizes = [(100, size.of(10_000)), (1000, size.of(100_000))];
    let mut sites = sizes
        .iter()
        .map(|&(groups, live)| Ok((Busy::new(groups, live)?, vec![])))
        .collect::<Result<Vec<_>>>()?;
    // In turns, so that whatever else the machine does falls on both.
    for _ in 0..size.of(ROUNDS) {
        sites.iter_mut().try_for_each(|(busy, times)| busy.time_one().map(|time| times.push(time)))?;
    }
    let measured = sites.into_iter().zip(sizes).map(|((busy, mut times), (groups, _))| Measured {
        groups,
        live_contracts: busy.site.live_entries().count(),
        median_us: super::median(&mut times),
    });
    let measured: Vec<_> = measured.collect();
    let ratio = measured[1].median_us / measured[0].median_us;
    screen.show(&serde_json::json!({ "cases": measured, "ratio": ratio }), |_| {
        let row = |one: &Measured| {
            vec![one.groups.to_string(), one.live_contracts.to_string(), format!("{:.0} us", one.median_us)]
        };
        format!(
            "{}\n\nThe larger costs {ratio:.2} times the smaller.",
            table(&["groups", "live contracts", "median admission"], measured.iter().map(row))
        )
    })
}
