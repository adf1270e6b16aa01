//! What Slurm holds on each node and has queued, less what the site's calendar has booked already.

use std::collections::BTreeMap;

use intertie_policy::{Load, Queued, Taken};
use intertie_protocol::{Amount, Hash, Shape, Time};

use super::SLACK;
use super::queries::{Job, Node, Reservation};
use crate::backend::system::{Followed, Manner, Stage, Territory};
use crate::daemon::now;

/// Waiting jobs beyond these would only start later still.
const MOST_QUEUED: usize = 256;

type Booked = BTreeMap<Hash, Followed>;

pub(super) fn of(
    manner: &Manner,
    pools: &[Territory],
    booked: &Booked,
    nodes: &[Node],
    jobs: &[Job],
    reservations: &[Reservation],
) -> Load {
    let (mut on_host, mut reserved) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    jobs.iter().for_each(|job| job.hosts.iter().for_each(|host| on_host.entry(host).or_default().push(job)));
    for reservation in
        reservations.iter().filter(|one| manner.contract_of(&one.name).is_none() && one.end > now())
    {
        reservation.hosts.iter().for_each(|host| reserved.entry(host).or_default().push(reservation));
    }
    let mut load = Load::default();
    for pool in pools {
        let members =
            nodes.iter().filter(|node| pool.partition.as_ref().is_none_or(|name| node.partition == *name));
        let members: BTreeMap<_, _> = members.map(|node| (&node.host, node)).collect();
        for (index, host) in (0..).zip(&pool.hosts) {
            let mut take = |amount, from, until| {
                load.taken.push(Taken { pool: pool.name.clone(), node: index, amount, from, until })
            };
            let Some(node) = members.get(host).filter(|node| node.is_usable) else {
                load.unusable.insert((pool.name.clone(), index));
                continue;
            };
            // A pool may be only a part of each node, and Slurm's own jobs use the rest first.
            let mut spare = node.size - pool.node;
            let known =
                |contract| Some(booked.get(&contract)?.booked_on(&pool.name, index).unwrap_or_default());
            for (amount, until) in shares(node, on_host.get(host).map_or(&[], Vec::as_slice), known) {
                (amount - spare != Amount::ZERO).then(|| take(amount - spare, None, until));
                spare = spare - amount;
            }
            for one in reserved.get(host).into_iter().flatten() {
                let cpus = one.cpus.div_ceil(one.hosts.len() as u64);
                take(
                    Amount { cpus, ..Amount::ZERO },
                    Some(one.start - SLACK).filter(|from| *from > now()),
                    Some(one.end),
                );
            }
        }
    }
    let counts_memory = nodes.iter().any(|node| node.allocated.memory > 0);
    let waiting = jobs.iter().filter(|job| {
        job.contract.is_none_or(|contract| booked.get(&contract).is_some_and(|one| one.booked.is_none()))
    });
    let queued = |job: &Job| {
        std::iter::repeat_n(queued(job, pools, counts_memory), job.contenders.min(MOST_QUEUED)).flatten()
    };
    load.queued = waiting.flat_map(queued).take(MOST_QUEUED).collect();
    load
}

/// What each job holds of a node that the calendar does not know of, and until when. `known` gives what the calendar has
/// there for a contract that the site follows.
fn shares(node: &Node, jobs: &[&Job], known: impl Fn(Hash) -> Option<Amount>) -> Vec<(Amount, Option<Time>)> {
    let share =
        |job: &Job| job.amount.zip(node.allocated, |all, here| all.div_ceil(job.nodes.into()).min(here));
    let mut running: Vec<_> =
        jobs.iter().filter(|job| matches!(job.record.stage, Stage::Active(_))).collect();
    // Slurm does not say how a job is divided between its nodes, so those of several take what the others leave.
    running.sort_by_key(|job| (job.nodes > 1, job.contract.is_none()));
    let (mut left, mut shares) = (node.allocated, Vec::new());
    for (index, job) in running.iter().enumerate() {
        let held =
            if job.nodes > 1 && index + 1 == running.len() { left } else { share(job).zip(left, u64::min) };
        left = left - held;
        let known = job.contract.map_or(Amount::ZERO, |contract| known(contract).unwrap_or(held));
        shares.push((held - known, job.end));
    }
    // Jobs that `PrivateData` hides. What one of the site's own has held between the two queries is none of those.
    let has_just_ended = |job: &&Job| {
        !job.record.is_live() && job.end.is_some_and(|end| end + intertie_protocol::Span::seconds(5) > now())
    };
    shares.extend((!jobs.iter().any(has_just_ended)).then_some((left, None)));
    shares
}

fn queued(job: &Job, pools: &[Territory], counts_memory: bool) -> Option<Queued> {
    let in_pool = |pool: &Territory| {
        let nodes = job.amount.cpus.div_ceil(pool.node.cpus).max(job.nodes.into());
        let each = job.amount.zip(job.amount, |all, _| all.div_ceil(nodes));
        let each = Amount { memory: if counts_memory { each.memory } else { 0 }, ..each };
        let is_named = pool.partition.as_ref().is_none_or(|name| job.partitions.contains(name));
        let fits = is_named && each.within(pool.node) && nodes <= pool.hosts.len() as u64;
        fits.then(|| Queued {
            pool: pool.name.clone(),
            shape: Shape { nodes: nodes as u32, each },
            duration: job.limit,
        })
    };
    pools.iter().find_map(in_pool)
}
