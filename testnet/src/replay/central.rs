//! The central baseline: one conservative queue over all pools, in which each job runs whole in one pool.

use std::collections::BTreeSet;

use intertie_policy::{Fit, Need, Planner, check_pool};
use intertie_protocol::{Amount, Span, Time};
use intertie_sim::scaled;

use super::results::{Fate, Stay, Trace, arrivals};
use super::setting::Setting;
use crate::workload::Workload;

pub(super) fn play(setting: &Setting, workloads: &[Workload], mut tick: impl FnMut()) -> Trace {
    let owned = setting
        .sites
        .iter()
        .enumerate()
        .flat_map(|(index, site)| site.policy.pools.iter().map(move |pool| (index, pool.clone())));
    let (owners, pools): (Vec<_>, Vec<_>) = owned.unzip();
    let mut planner = Planner::new(&pools, setting.sites.iter().map(|site| site.policy.plan_depth).sum());
    let mut trace = Trace::new(setting.sites.len(), arrivals(workloads));
    let mut ends: BTreeSet<(Time, usize)> = BTreeSet::new();
    let (mut now, mut next, speed) = (Time(0), 0, setting.speed());
    loop {
        let submit = |index: usize| trace.jobs.get(index).map(|job| Time(job.arrival(workloads).submit.0));
        let Some(time) = [submit(next), ends.first().map(|end| end.0), planner.next_start(now)]
            .into_iter()
            .flatten()
            .min()
        else {
            return trace;
        };
        now = time;
        while let Some(traced) =
            trace.jobs.get_mut(next).filter(|job| job.arrival(workloads).submit.0 == now.0)
        {
            let job = traced.arrival(workloads);
            let fit = |(index, pool)| {
                let shape = setting.sites[traced.home].demand(job).shape(pool, Amount::UNLIMITED);
                check_pool(pool, shape, job.estimate).ok().map(|()| Fit::new(index, shape))
            };
            let mut fits: Vec<_> = pools.iter().enumerate().filter_map(fit).collect();
            // Of equal starts, the one at home is taken.
            fits.sort_by_key(|fit| owners[fit.pool] != traced.home);
            if fits.is_empty() {
                traced.fate = Fate::Refused;
            } else {
                planner.enqueue(next, Need { fits, duration: job.estimate, not_before: Time(0) }, now);
            }
            next += 1;
            tick();
        }
        while let Some(&(end, index)) = ends.first().filter(|end| end.0 == now) {
            ends.remove(&(end, index));
            planner.remove(index);
        }
        planner.replan(now);
        while let Some((index, fit, slot)) = planner.take_due(now) {
            let traced = &mut trace.jobs[index];
            let job = traced.arrival(workloads);
            let end = now + scaled(job.run, speed, pools[fit.pool].speed);
            traced.fate = Fate::Done;
            traced.stays.push(Stay {
                site: owners[fit.pool],
                cpus: job.cpus,
                start: Span(now.0),
                end: Span(end.0),
            });
            ends.insert((end, index));
            planner.occupy(index, fit, slot);
            planner.replan(now);
        }
    }
}
