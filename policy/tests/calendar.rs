//! The calendar and the planner against a model that tries every start on every node.

use intertie_policy::{
    BatchQueue, Calendar, Candidates, Cap, Fit, Load, Need, Order, Planner, Queued, Slot, Taken, Tasks,
    Unlent, Way, room_after,
};
use intertie_protocol::{Amount, Guests, Hash, Outlook, Pool, Protection, Shape, SiteId, Span, Time};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const AGREEMENT: Cap = Cap::Agreement(SiteId([1; 32]), Hash([7; 32]));
const NODE: Amount = Amount { cpus: 8, memory: 16, gpus: 2 };

fn pool(nodes: u32) -> Pool {
    let protection = Protection { keep: Amount::ZERO, lend: Amount::UNLIMITED, recall: Span::LONGEST };
    Pool {
        name: "main".parse().expect("a name"),
        nodes,
        node: NODE,
        attributes: vec![],
        speed: 1000,
        longest: Span::LONGEST,
        guests: Guests::Welcome(protection),
        queue: None,
        is_networked: false,
    }
}

fn cpus(cpus: u64) -> Fit {
    Fit::new(0, Shape { nodes: 1, each: Amount { cpus, ..Amount::ZERO } })
}

fn need(fit: Fit, duration: u64) -> Need {
    Need { fits: vec![fit], duration: Span(duration), not_before: Time(0) }
}

struct Model {
    nodes: u32,
    cap: Amount,
    booked: Vec<(Fit, Slot)>,
}

impl Model {
    fn at(&self, time: u64) -> impl Iterator<Item = &(Fit, Slot)> {
        self.booked.iter().filter(move |(_, slot)| (slot.start.0..slot.end.0).contains(&time))
    }

    fn slot_at(&self, fit: &Fit, duration: u64, start: u64) -> Option<Slot> {
        let ticks = || start..start + duration;
        let node_is_free = |node: &u32| {
            ticks().all(|time| {
                let here = self.at(time).filter(|(_, slot)| slot.nodes.contains(node));
                here.fold(fit.shape.each, |sum, (other, _)| sum + other.shape.each).within(NODE)
            })
        };
        let under_cap = ticks().all(|time| {
            let capped = self.at(time).filter(|(other, _)| !other.caps.is_empty());
            capped.fold(fit.shape.total(), |sum, (other, _)| sum + other.shape.total()).within(self.cap)
        });
        let nodes: Vec<u32> = (0..self.nodes).filter(node_is_free).take(fit.shape.nodes as usize).collect();
        let fits = nodes.len() == fit.shape.nodes as usize && (fit.caps.is_empty() || under_cap);
        fits.then_some(Slot { start: Time(start), end: Time(start + duration), nodes })
    }

    fn earliest(&self, fit: &Fit, duration: u64, from: u64, latest: u64) -> Option<Slot> {
        let horizon = self.booked.iter().map(|(_, slot)| slot.end.0).fold(from, u64::max);
        (from..=latest.min(horizon)).find_map(|start| self.slot_at(fit, duration, start))
    }
}

fn any_fit() -> impl Strategy<Value = Fit> {
    (1..4u32, 1..10u64, 0..14u64, 0..3u64, any::<bool>()).prop_map(|(nodes, cpus, memory, gpus, capped)| {
        Fit {
            hours: intertie_policy::Hours::ALWAYS,
            pool: 0,
            shape: Shape { nodes, each: Amount { cpus, memory, gpus } },
            caps: capped.then_some(AGREEMENT).into_iter().collect(),
        }
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_earliest_slot_is_the_one_that_brute_force_finds(
        nodes in 1..5u32,
        cap in 1..24u64,
        steps in prop::collection::vec((any_fit(), 1..9u64, 0..20u64, 0..60u64, 0..12usize), 1..40),
    ) {
        let cap = Amount { cpus: cap, ..Amount::UNLIMITED };
        let mut model = Model { nodes, cap, booked: vec![] };
        let mut calendar = Calendar::new(&[pool(nodes)]);
        calendar.set_cap(AGREEMENT, cap);
        for (fit, duration, from, latest, release) in steps {
            let slot = calendar.earliest(&fit, Span(duration), Time(from), Time(latest));
            prop_assert_eq!(&slot, &model.earliest(&fit, duration, from, latest));
            if let Some(slot) = slot {
                calendar.book(&fit, &slot);
                model.booked.push((fit, slot));
            }
            if release < model.booked.len() {
                let (fit, slot) = model.booked.remove(release);
                calendar.release(&fit, &slot);
            }
        }
        model.booked.iter().for_each(|(fit, slot)| calendar.release(fit, slot));
        prop_assert!(calendar.is_idle());
    }

    #[test]
    fn a_job_in_a_batch_systems_queue_starts_once_its_tasks_fit_on_nodes_that_it_accepts(
        // Each node of two pools of three is named (0), barred (1) or neither.
        roles in prop::collection::vec(0..7u8, 6),
        busy in prop::collection::vec((0..6usize, 0..12u64, 1..9u64, 1..=NODE.cpus), 0..16),
        (tasks, cpus, least, duration) in (1..12u64, 1..3u64, 1..3u64, 1..9u64),
        (fewest, more) in (1..4usize, 0..4usize),
        (cpu_step, spared_cpus, unlent) in (1..3u64, 0..2u64, 0..3u64),
    ) {
        let pools = ["one", "two"].map(|name| Pool { name: name.parse().expect("a name"), ..pool(3) });
        let taken = busy.iter().map(|(node, from, length, cpus)| Taken {
            pool: pools[node / 3].name.clone(),
            node: *node as u32 % 3,
            amount: Amount { cpus: *cpus, ..Amount::ZERO },
            from: Some(Time(*from)),
            until: Some(Time(from + length)),
        });
        let candidates = pools.iter().zip(roles.chunks(3)).map(|(pool, roles)| {
            let with = |wanted: fn(u8) -> bool| (0..3).filter(move |node| wanted(roles[*node as usize]));
            let (once, each) = (Amount::ZERO, Amount { cpus, ..Amount::ZERO });
            let tasks = Tasks { once, each, cpu_step, memory_per_cpu: 0, spared_cpus, counts: least..=20 };
            let (nodes, named) = (with(|role| role != 1).collect(), with(|role| role == 0).collect());
            (pool.name.clone(), Candidates { tasks, nodes, named })
        });
        let way = Way { tasks, nodes: fewest..=fewest + more, pools: candidates.collect() };
        let jobs = vec![Queued { ways: vec![way], duration: Some(Span(duration)), part_of: None, draws: vec![] }];
        // The first node is larger than its pool has it, and the rest of it is free from time 5 on.
        let amount = Amount { cpus: unlent, ..Amount::ZERO };
        let first = Unlent { pool: pools[0].name.clone(), node: 0, amount, taken: vec![(amount, None, Some(Time(5)))] };
        let queue = BatchQueue { jobs, unlent: vec![first], ..BatchQueue::default() };
        let mut planner = Planner::<u32>::new(&pools, 10);
        planner.set_load(&Load { taken: taken.collect(), queue, ..Load::default() }, &pools, Time(0));

        let room = |node: usize, start: u64| {
            let used = |at: u64| busy.iter().filter(|one| one.0 == node && (one.1..one.1 + one.2).contains(&at)).map(|one| one.3).sum();
            let free = |at: u64| (NODE.cpus + if node == 0 && at >= 5 { unlent } else { 0 }).saturating_sub(used(at));
            (start..start + duration).map(free).min().unwrap_or(0).saturating_sub(spared_cpus) / cpu_step * cpu_step / cpus
        };
        // The model tries every set of nodes.
        let can_start = |start: &u64| {
            (0..64u32).filter(|set| (fewest..=fewest + more).contains(&(set.count_ones() as usize))).any(|set| {
                let chosen = || (0..6).filter(move |node| set >> node & 1 == 1);
                (0..6).all(|node| roles[node] != 0 || set >> node & 1 == 1)
                    && chosen().all(|node| roles[node] != 1 && room(node, *start) >= least)
                    && chosen().map(|node| room(node, *start)).sum::<u64>() >= tasks
            })
        };
        prop_assert_eq!(planner.queued_starts().next(), (0..30).find(can_start).map(Time));
        planner.set_load(&Load::default(), &pools, Time(0));
        prop_assert!(planner.calendar().is_idle());
    }

    #[test]
    fn on_one_node_an_advert_offers_exactly_what_can_start_now(
        booked in prop::collection::vec((any_fit(), 1..9u64, 0..12u64), 0..12),
        (mut asked, duration) in (any_fit(), 1..20u64),
    ) {
        let mut calendar = Calendar::new(&[pool(1)]);
        calendar.set_cap(AGREEMENT, Amount { cpus: 6, ..Amount::UNLIMITED });
        for (fit, duration, from) in booked {
            if let Some(slot) = calendar.earliest(&fit, Span(duration), Time(from), Time::NEVER) {
                calendar.book(&fit, &slot);
            }
        }
        (asked.shape.nodes, asked.caps) = (1, vec![AGREEMENT]);
        let vacancy = calendar.vacancy(0, &pool(1), &[AGREEMENT], Time(3)).expect("guests are welcome");
        let offered = room_after(&vacancy, &pool(1), asked.shape, Span(duration), Time(3 + duration));
        prop_assert_eq!(offered.is_some(), calendar.earliest(&asked, Span(duration), Time(3), Time(3)).is_some());
    }

    #[test]
    fn every_job_starts_no_later_than_it_was_first_told_and_no_node_is_overfilled(
        jobs in prop::collection::vec((any_fit(), 1..12u64, 1..12u64, 0..4u64), 1..30),
        order in prop::sample::select(vec![Order::Aged, Order::Shortest, Order::Arrival]),
    ) {
        let mut planner = Planner::new(&[pool(3)], 100).with_order(order, |key| Time(key as u64));
        let mut running = Model { nodes: 3, cap: Amount::UNLIMITED, booked: vec![] };
        let mut arrivals = jobs.iter().scan(0, |time, job| { *time += job.3; Some(*time) }).enumerate().peekable();
        let (mut promised, mut ends) = (vec![Time(0); jobs.len()], vec![None; jobs.len()]);
        for now in (0..500).map(Time) {
            while let Some((key, _)) = arrivals.next_if(|(_, time)| *time == now.0) {
                let shape = Shape { each: jobs[key].0.shape.each.zip(NODE, u64::min), ..jobs[key].0.shape };
                planner.enqueue(key, need(Fit::new(0, shape), jobs[key].1), now);
                promised[key] = planner.planned_start(key).expect("it holds a place");
            }
            (0..jobs.len()).filter(|&key| ends[key] == Some(now)).for_each(|key| planner.remove(key));
            planner.replan(now);
            while let Some((key, fit, slot)) = planner.take_due(now) {
                prop_assert!(now <= promised[key]);
                let end = now + Span(jobs[key].1.min(jobs[key].2));
                ends[key] = Some(end);
                planner.occupy(key, fit.clone(), slot.clone());
                running.booked.push((fit, Slot { end, ..slot }));
            }
            for node in 0..3 {
                let here = running.at(now.0).filter(|(_, slot)| slot.nodes.contains(&node));
                prop_assert!(here.fold(Amount::ZERO, |sum, (fit, _)| sum + fit.shape.each).within(NODE));
            }
        }
        prop_assert!(ends.iter().all(Option::is_some) && planner.is_idle());
    }
}

fn start_due(planner: &mut Planner<u32>, now: u64) -> Vec<u32> {
    planner.replan(Time(now));
    let start = || {
        let (key, fit, slot) = planner.take_due(Time(now))?;
        planner.occupy(key, fit, slot);
        Some(key)
    };
    std::iter::from_fn(start).collect()
}

#[test]
fn three_five_cpu_jobs_do_not_fit_on_two_eight_cpu_nodes() {
    let mut planner = Planner::new(&[pool(2)], 10);
    (0..3).for_each(|key| planner.enqueue(key, need(cpus(5), 10), Time(0)));
    assert_eq!(start_due(&mut planner, 0), [0, 1]);
    assert_eq!(planner.planned_start(2), Some(Time(10)));
}

#[test]
fn a_small_job_passes_a_large_one_only_if_it_is_over_in_time() {
    let mut planner = Planner::new(&[pool(1)], 10);
    for (key, (size, duration)) in (0..).zip([(4, 10), (8, 10), (2, 11), (2, 10)]) {
        planner.enqueue(key, need(cpus(size), duration), Time(0));
    }
    assert_eq!(start_due(&mut planner, 0), [0, 3]);
}

#[test]
fn room_that_comes_free_goes_to_a_short_job_unless_the_older_one_is_old_enough() {
    type Clock = fn(u32) -> Time;
    let (close, far): (Clock, Clock) = (|key| Time(u64::from(key) * 79), |key| Time(u64::from(key) * 81));
    let cases = [
        (Order::Aged, close, 2, 1, 15),
        (Order::Aged, far, 1, 2, 55),
        (Order::Shortest, far, 2, 1, 15),
        (Order::Arrival, close, 1, 2, 55),
    ];
    for (order, submitted, first, other, its_start) in cases {
        let mut planner = Planner::new(&[pool(1)], 10).with_order(order, submitted);
        for (key, duration) in (0..).zip([100, 50, 10]) {
            planner.enqueue(key, need(cpus(8), duration), Time(0));
        }
        assert_eq!((start_due(&mut planner, 0), planner.planned_start(1)), (vec![0], Some(Time(100))));
        planner.remove(0);
        assert_eq!(start_due(&mut planner, 5), [first]);
        assert_eq!(planner.planned_start(other), Some(Time(its_start)));
    }
}

#[test]
fn a_long_home_job_moves_up_before_a_short_guest() {
    let mut planner = Planner::new(&[pool(1)], 10);
    planner.enqueue(0, need(cpus(8), 100), Time(0));
    assert_eq!(planner.admit(9, need(cpus(8), 10), Time(0), Time::NEVER, Time(0)), Ok(()));
    planner.confirm(9, Time(0));
    planner.enqueue(1, need(cpus(8), 50), Time(0));
    assert_eq!(start_due(&mut planner, 0), [0]);
    planner.remove(0);
    assert_eq!(start_due(&mut planner, 5), [1]);
}

#[test]
fn a_job_that_overruns_holds_back_the_next() {
    let mut planner = Planner::new(&[pool(1)], 10);
    (0..2).for_each(|key| planner.enqueue(key, need(cpus(8), 10), Time(0)));
    assert_eq!(start_due(&mut planner, 0), [0]);
    assert!(start_due(&mut planner, 12).is_empty());
    planner.remove(0);
    assert_eq!(start_due(&mut planner, 13), [1]);
}

#[test]
fn jobs_beyond_the_depth_get_their_place_in_order() {
    let mut planner = Planner::new(&[pool(1)], 1);
    (0..3).for_each(|key| planner.enqueue(key, need(cpus(8), 10), Time(0)));
    assert_eq!(planner.planned_start(2), None);
    for key in 0..3 {
        assert_eq!(start_due(&mut planner, key.into()), [key]);
        planner.remove(key);
    }
}

#[test]
fn a_guest_is_refused_with_the_rule_and_the_earliest_start() {
    let mut planner = Planner::new(&[pool(1)], 10);
    planner.set_cap(AGREEMENT, Amount { cpus: 3, ..Amount::UNLIMITED });
    let guest = || need(Fit { caps: vec![AGREEMENT], ..cpus(2) }, 10);
    assert_eq!(planner.admit(0, guest(), Time(5), Time(0), Time(0)), Ok(()));
    let refusal = planner.admit(1, guest(), Time(5), Time(0), Time(0)).expect_err("4 CPUs are over the cap");
    assert_eq!(
        refusal.to_string(),
        "needs 2 CPUs; the agreement allows 3 CPUs, with up to 2 CPUs booked [agreement.at-once]"
    );
    assert_eq!(refusal.outlook, Outlook::Later(Some(Time(15))));
    assert!(start_due(&mut planner, 1).is_empty(), "nothing starts without a permit");
    planner.confirm(0, Time(2));
    assert_eq!(start_due(&mut planner, 2), [0]);
}
