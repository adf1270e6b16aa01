//! The messages and the memory that jobs cost in a large simulated federation.

use anyhow::{Result, anyhow, ensure};
use intertie_core::{JobState, Output, Record, Request, Site, Submission};
use intertie_policy::Demand;
use intertie_protocol::{Span, Time};
use intertie_sim::{Fact, Observer, Program, START, World};

use super::Size;
use super::figure::Figure;
use super::ring::{WIRE, federation};

const JOBS_FOR_EACH_SITE: usize = 40;

#[derive(Default)]
struct Counts {
    messages: usize,
    done: usize,
    forwarded: usize,
}

impl Observer for Counts {
    fn see(&mut self, _: Time, _: usize, fact: Fact) {
        match fact {
            Fact::Spoke(Output::Send(..)) => self.messages += 1,
            Fact::Began(proposal, _) => self.forwarded += usize::from(proposal.agreement.is_some()),
            Fact::Wrote(records) => {
                let is_done = |record: &&Record| matches!(record, Record::Job(job) if matches!(job.state, JobState::Done(_)));
                self.done += records.iter().filter(is_done).count();
            }
            _ => {}
        }
    }
}

/// In bytes.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
fn heap() -> usize {
    // SAFETY: it takes nothing, and only reads the allocator's own counts.
    let counts = unsafe { libc::mallinfo2() };
    counts.uordblks + counts.hblkhd
}

/// Only glibc tells.
#[cfg(not(target_env = "gnu"))]
fn heap() -> usize {
    0
}

/// Messages for each job, the share of jobs that ran at a partner, and the kibibytes that a site's state machine holds.
fn measure(count: usize) -> Result<[f64; 3]> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut world = World::new(federation(count, &mut rng)?, WIRE, Span::hours(1), 0, Counts::default());
    world.run_until(START + Span::minutes(1));
    world.observer.messages = 0;
    // Over ten minutes, every other site gets a third more work than it can do.
    let jobs = count * JOBS_FOR_EACH_SITE;
    for index in 0..jobs {
        world.run_until(START + Span::minutes(1) + Span(600_000 * index as u64 / jobs as u64));
        let task = Program { index, runs_for: Span::seconds(rng.u64(20..300)), ..Program::default() }.task();
        let submit = |site: &mut Site, now| {
            let group =
                site.charter(site.own_vo()).map(|charter| charter.groups[0].path.clone()).unwrap_or_default();
            let request =
                Request::simple(site.own_vo(), group, Demand::new(1, 1, None, 0), Span::minutes(10));
            site.execute(now, Submission { key: index.to_string(), request, task })
        };
        world
            .call(2 * rng.usize(..count / 2), submit)
            .transpose()
            .map_err(|why| anyhow!("a job was turned away: {why:?}"))?;
    }
    while world.observer.done < jobs && world.now < START + Span::hours(1) && world.run_one() {}
    let Counts { messages, done, forwarded } = world.observer;
    ensure!(done == jobs, "only {done} of {jobs} jobs were done");
    ensure!(
        (0..count).filter_map(|site| world.site(site)).all(|site| site.peers().count() == count - 1),
        "a site lacks a member"
    );

    let before = heap();
    (0..count).for_each(|site| world.crash(site));
    let memory = before.saturating_sub(heap()) as f64 / 1024.0 / count as f64;
    Ok([messages as f64 / jobs as f64, 100.0 * forwarded as f64 / jobs as f64, memory])
}

pub(super) fn run(size: Size) -> Result<Vec<Figure>> {
    let (few, many) = (size.of(100).max(6), size.of(1000).max(12));
    let (small, large) = (measure(few)?, measure(many)?);
    let figure = |what, index: usize, unit| {
        Figure::new(format!("{what}, {many} sites"), large[index], unit).beside(few, small[index])
    };
    Ok(vec![
        figure("messages for a job", 0, "").ratio_at_most(2.0),
        figure("jobs that ran at a partner", 1, "%"),
        figure("memory of a site", 2, "KiB").ratio_at_most(2.0),
    ])
}
