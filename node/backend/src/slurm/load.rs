//! What Slurm holds on each node, less what the site's calendar has booked already.

use std::collections::BTreeMap;

use intertie_host::clock::now;
use intertie_policy::{BusyGpus, Load, Taken, Unlent};
use intertie_protocol::{Amount, Hash, Name, Span, Time};
use intertie_slurm_syntax::features::gpu_attribute;

use super::SLACK;
use super::cluster::Node;
use super::jobs::{Job, is_recent};
use super::view::View;
use crate::system::{Followed, Manner, Stage, Territory};

/// The turns of a reservation that repeats are entered for so long ahead, and at most so many times for all its nodes.
/// The site's own reservations are checked against every turn when they are made.
const TURNS_AHEAD: Span = Span::days(62);
const MOST_TURNS_ON_NODES: usize = 20_000;

type Booked = BTreeMap<Hash, Followed>;

/// The cores that another's reservation holds of a node, or `None` for all of it, and the times of one turn.
type Turn = (Option<u64>, Time, Time);

fn reserved<'a>(manner: &Manner, view: &'a View) -> BTreeMap<&'a String, Vec<Turn>> {
    let (nodes, mut reserved) = (view.by_host(), BTreeMap::<_, Vec<_>>::new());
    for one in view.reservations.iter().filter(|one| manner.contract_of(&one.name).is_none()) {
        let (cores, most) =
            (one.partial_cores(&nodes), (MOST_TURNS_ON_NODES / one.hosts.len().max(1)).max(2));
        let is_near =
            |(index, (start, _)): &(usize, (Time, Time))| *index == 0 || *start < now() + TURNS_AHEAD;
        for (_, (start, end)) in one.turns().enumerate().take_while(is_near).take(most) {
            for host in &one.hosts {
                reserved.entry(host).or_default().push((cores.get(host).copied(), start, end));
            }
        }
    }
    reserved
}

pub(super) fn of(manner: &Manner, pools: &[Territory], booked: &Booked, view: &View, jobs: &[Job]) -> Load {
    let (nodes, reserved, mut on_host) =
        (view.by_host(), reserved(manner, view), BTreeMap::<_, Vec<_>>::new());
    jobs.iter()
        .for_each(|job| job.record.hosts.iter().for_each(|host| on_host.entry(host).or_default().push(job)));
    let explained: std::collections::BTreeSet<_> =
        view.reservations.iter().flat_map(|one| &one.hosts).collect();
    let mut load = Load::default();
    for pool in pools {
        let is_open = |name: &String| {
            pool.partition.as_ref().is_none_or(|own| own == name)
                && view.partition(Some(name)).is_some_and(|one| one.is_up)
        };
        // `PrivateData` may hide the reservation that has a node, but not that the node is reserved.
        let is_usable = |node: &&&Node| {
            node.is_usable()
                && node.partitions.iter().any(is_open)
                && (!node.is_reserved() || explained.contains(&node.host))
                && manner.unfit.cause(&node.host, false).is_none()
        };
        for (index, host) in (0..).zip(&pool.hosts) {
            let Some(node) = nodes.get(host.as_str()).filter(is_usable) else {
                load.unusable.insert((pool.name.clone(), index));
                continue;
            };
            let mut take = |amount, from, until| {
                if amount != Amount::ZERO {
                    load.taken.push(Taken { pool: pool.name.clone(), node: index, amount, from, until })
                }
            };
            let size = if node.is_memory_guessed {
                Amount { memory: pool.node.memory, ..node.size }
            } else {
                node.size
            };
            take(pool.node - size, None, None);
            // A pool may be only a part of each node, and Slurm's own jobs use the rest first.
            let mut spare = size - pool.node;
            let mut unlent = Unlent { pool: pool.name.clone(), node: index, amount: spare, taken: vec![] };
            let known =
                |contract| Some(booked.get(&contract)?.booked_on(&pool.name, index).unwrap_or_default());
            let here = on_host.get(host).map_or(&[][..], Vec::as_slice);
            for (amount, until) in shares(node, here, known) {
                take(amount - spare, None, until);
                unlent.taken.push((amount.zip(spare, u64::min), None, until));
                spare = spare - amount;
            }
            for (cores, start, end) in reserved.get(host).into_iter().flatten() {
                let part = |cores| Amount { cpus: cores * node.cpus_per_core, ..Amount::ZERO };
                let from = Some(*start - SLACK).filter(|from| *from > now());
                take(cores.map_or(pool.node, part), from, Some(*end));
                unlent.taken.extend(cores.is_none().then_some((unlent.amount, from, Some(*end))));
            }
            load.queue.unlent.extend((unlent.amount != Amount::ZERO).then_some(unlent));
            load.busy_gpus.extend(busy_gpus(&pool.name, node, here, booked));
        }
    }
    load
}

/// What each job holds of a node that the calendar does not know of, and until when. `known` gives what the calendar has
/// there for a contract that the site follows.
fn shares(node: &Node, jobs: &[&Job], known: impl Fn(Hash) -> Option<Amount>) -> Vec<(Amount, Option<Time>)> {
    // A job may have started after Slurm was asked for the nodes, so the node's own figures can be too low.
    let is_here_alone = |job: &&&Job| job.nodes == 1 && job.record.words.starts_with("RUNNING");
    let mut least = jobs.iter().filter(is_here_alone).fold(Amount::ZERO, |sum, job| sum + job.amount);
    if node.allocated.memory == 0 {
        // The cluster may not count memory at all.
        least.memory = 0;
    }
    let allocated = least.zip(node.size, u64::min).zip(node.allocated, u64::max);
    let share = |job: &Job| job.amount.zip(allocated, |all, here| all.div_ceil(job.nodes.into()).min(here));
    let mut running: Vec<_> =
        jobs.iter().filter(|job| matches!(job.record.stage, Stage::Active(_))).collect();
    // Slurm does not say how a job is divided between its nodes, so those of several take what the others leave.
    running.sort_by_key(|job| (job.nodes > 1, job.contract.is_none()));
    let (mut left, mut shares) = (allocated, Vec::new());
    for (index, job) in running.iter().enumerate() {
        let held =
            if job.nodes > 1 && index + 1 == running.len() { left } else { share(job).zip(left, u64::min) };
        left = left - held;
        let known = job.contract.map_or(Amount::ZERO, |contract| known(contract).unwrap_or(held));
        shares.push((held - known, job.end));
    }
    // Jobs that `PrivateData` hides. What one of the site's own has held between the two queries is none of those.
    let has_just_ended = |job: &&Job| !job.record.is_live() && job.end.is_some_and(is_recent);
    shares.extend((!jobs.iter().any(has_just_ended)).then_some((left, None)));
    shares
}

/// On a node that has several kinds of GPU: those of each kind that are in use, and that the calendar does not know of.
fn busy_gpus(pool: &Name, node: &Node, jobs: &[&Job], booked: &Booked) -> Vec<BusyGpus> {
    // A job that has just ended may still be among what the node has given out.
    let with_gpus = || jobs.iter().filter(|job| job.amount.gpus > 0);
    let until = with_gpus().filter(|job| job.record.is_live()).map(|job| job.end).max().flatten();
    let mut all = Vec::new();
    for gpus in node.gpus.iter().filter(|_| node.gpus.len() > 1) {
        let Some(kind) = gpus.kind.as_deref().and_then(gpu_attribute) else { continue };
        let own = with_gpus().filter_map(|job| booked.get(&job.contract?)?.booked.as_ref());
        let own = own.filter(|one| {
            one.pool == *pool && one.gpu_kind.as_ref().is_some_and(|own| own.matches(kind.as_str()))
        });
        let count = gpus.used.saturating_sub(own.map(|one| one.each.gpus).sum());
        all.extend((count > 0).then(|| BusyGpus { pool: pool.clone(), kind, count, until }));
    }
    all
}
