//! A model check of contract, permit and receipt: one job, the real state machine, and every run within bounds.
//! `docs/development/fuzzing.md` says what that covers.

mod invariants;
mod sites;
mod world;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use self::sites::Sites;
use self::world::{Choice, World};

/// A fair run that is longer has stopped making progress.
const LONGEST_RUN: usize = 1000;

/// How often a run may still depart from the fair, fault-free one.
#[derive(Clone, Copy)]
struct Bounds {
    faults: u32,
    reorderings: u32,
}

impl Bounds {
    fn after(self, choice: Choice) -> Option<Self> {
        Some(match choice {
            Choice::Take(_) | Choice::Arrive(_) => {
                Self { reorderings: self.reorderings.checked_sub(1)?, ..self }
            }
            _ => Self { faults: self.faults.checked_sub(1)?, ..self },
        })
    }

    fn covers(self, other: Self) -> bool {
        self.faults >= other.faults && self.reorderings >= other.reorderings
    }
}

struct Search {
    sites: Sites,
    start: World,
    /// With the bounds that were left at each visit.
    seen: BTreeMap<World, Vec<Bounds>>,
    /// The way from the start to the present state.
    trail: Vec<Choice>,
    endings: BTreeSet<&'static str>,
    longest: usize,
}

impl Search {
    /// Follows the fair run to its end, and then departs from each of its states in every way that is left.
    fn explore(&mut self, mut world: World, bounds: Bounds) {
        let (depth, mut run) = (self.trail.len(), Vec::new());
        while self.is_new(&world, bounds) {
            if world.is_over(&self.sites) {
                let ending = self.explained(|search| invariants::at_the_end(&world, &search.sites));
                self.endings.insert(ending);
                self.longest = self.longest.max(self.trail.len());
                run.push(world);
                break;
            }
            self.explained(|_| assert!(run.len() < LONGEST_RUN, "the run never ends"));
            let next = self.follow(&world, world.fair_choice());
            run.push(std::mem::replace(&mut world, next));
        }
        for (steps, world) in run.iter().enumerate().rev() {
            for choice in world.departures(&self.sites) {
                let Some(left) = bounds.after(choice) else { continue };
                self.trail.truncate(depth + steps);
                let next = self.follow(world, choice);
                self.explore(next, left);
            }
        }
    }

    fn is_new(&mut self, world: &World, bounds: Bounds) -> bool {
        let visits = self.seen.entry(world.clone()).or_default();
        let is_new = !visits.iter().any(|earlier| earlier.covers(bounds));
        visits.extend(is_new.then_some(bounds));
        is_new
    }

    fn follow(&mut self, world: &World, choice: Choice) -> World {
        self.trail.push(choice);
        self.explained(|search| world.after(choice, &mut search.sites))
    }

    /// Adds the way there to a broken invariant, or to a panic of the state machine's own.
    fn explained<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|panic| {
            let mut world = self.start.clone();
            for (step, &choice) in self.trail.iter().enumerate() {
                println!("{}", world.describe(choice, &self.sites));
                if step + 1 < self.trail.len() {
                    world = world.after(choice, &mut self.sites);
                }
            }
            std::panic::resume_unwind(panic)
        })
    }
}

/// Site 0 is home, and the job needs two CPUs. `usual` is written as `INTERTIE_MODEL_BOUNDS` is.
fn check(cpus: &[u64], agreements: &[(usize, usize)], usual: &str) {
    let (mut sites, begun) = (Sites::new(cpus, agreements), std::time::Instant::now());
    let start = World::new(&mut sites);
    let mut search = Search {
        sites,
        start: start.clone(),
        seen: BTreeMap::new(),
        trail: vec![],
        endings: BTreeSet::new(),
        longest: 0,
    };
    for pair in std::env::var("INTERTIE_MODEL_BOUNDS").unwrap_or(usual.into()).split_whitespace() {
        let numbers = pair.split_once(',').and_then(|(one, other)| one.parse().ok().zip(other.parse().ok()));
        let (faults, reorderings) =
            numbers.expect("bounds are pairs of faults and reorderings, like `1,4 2,0`");
        search.trail.clear();
        search.explore(start.clone(), Bounds { faults, reorderings });
        let (states, steps, longest) = (search.seen.len(), search.sites.steps(), search.longest);
        let time = begun.elapsed();
        println!(
            "{pair}: so far {states} states, {steps} steps of sites, runs of up to {longest}, {time:.1?}"
        );
        // Invariants would hold too in a model in which nothing happens.
        let expected = if faults == 0 {
            &["done"][..]
        } else {
            &["done", "done at a later attempt", "cancelled", "lost"]
        };
        assert!(expected.iter().all(|ending| search.endings.contains(ending)), "{:?}", search.endings);
    }
    println!("endings: {:?}", search.endings);
}

#[test]
fn two_sites_keep_their_promises_in_every_run() {
    check(&[1, 2], &[(0, 1)], "1,1");
}

#[test]
fn a_home_and_two_partners_keep_their_promises_in_every_run() {
    check(&[1, 2, 2], &[(0, 1), (0, 2)], "1,1");
}

#[test]
fn a_chain_of_three_keeps_its_promises_in_every_run() {
    check(&[1, 1, 2], &[(0, 1), (1, 2)], "1,1");
}
