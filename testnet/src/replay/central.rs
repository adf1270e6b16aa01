//! The central baselines: one conservative queue over all pools, in which each job runs whole in one pool.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Fit, Need, Order, Planner, check_pool};
use intertie_protocol::{Amount, Span, Time};
use intertie_sim::scaled;

use super::gate::Gate;
use super::results::{Fate, Stay, Trace, arrivals};
use super::setting::Setting;
use crate::workload::Workload;

/// `order` is one that does not ask when a job was submitted.
pub(super) fn play(setting: &Setting, workloads: &[Workload], order: Order, mut tick: impl FnMut()) -> Trace {
    let owned = setting
        .sites
        .iter()
        .enumerate()
        .flat_map(|(index, site)| site.policy.pools.iter().map(move |pool| (index, pool.clone())));
    let (owners, pools): (Vec<_>, Vec<_>) = owned.unzip();
    let depth = setting.sites.iter().map(|site| site.policy.plan_depth).sum();
    let mut planner = Planner::new(&pools, depth).with_order(order, |_| Time(0));
    let mut trace = Trace::new(setting.sites.len(), arrivals(workloads));
    let mut ends: BTreeSet<(Time, usize)> = BTreeSet::new();
    let (mut now, mut next, speed) = (Time(0), 0, setting.speed());
    let (mut gate, mut needs) = (Gate::new(setting), BTreeMap::new());
    loop {
        let submit = |index: usize| trace.jobs.get(index).map(|job| Time(job.arrival(workloads).submit.0));
        let Some(time) =
            [submit(next), ends.first().map(|end| end.0), planner.next_start(now), gate.next_renewal()]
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
            let may_move = setting.may_move(traced.home, job);
            fits.retain(|fit| may_move || owners[fit.pool] == traced.home);
            // Of equal starts, the one at home is taken.
            fits.sort_by_key(|fit| owners[fit.pool] != traced.home);
            let vo = setting.sites[traced.home].vo(job);
            if fits.first().is_some_and(|fit| gate.arrive(&vo, (next, fit.shape.total(), job.estimate))) {
                needs.insert(next, Need { fits, duration: job.estimate, not_before: Time(0) });
            } else {
                traced.fate = Fate::Refused;
            }
            next += 1;
            tick();
        }
        let mut let_through = |gate: &mut Gate, planner: &mut Planner<usize>| {
            for index in gate.let_through(now) {
                planner.enqueue(index, needs.remove(&index).expect("it has arrived"), now);
            }
        };
        let_through(&mut gate, &mut planner);
        while let Some(&(end, index)) = ends.first().filter(|end| end.0 == now) {
            ends.remove(&(end, index));
            planner.remove(index);
            gate.end(index, trace.jobs[index].stays[0].end - trace.jobs[index].stays[0].start);
        }
        let_through(&mut gate, &mut planner);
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
                is_wasted: false,
            });
            ends.insert((end, index));
            planner.occupy(index, fit, slot);
            planner.replan(now);
        }
    }
}
