//! Cards travel only to sites that lack them, and links are probed only when a decision needs them.

#![allow(clippy::unwrap_used)]

use intertie_core::command::Join;
use intertie_core::{CoallocationSpec, Invite, Output, Record, Request, Submission};
use intertie_policy::Demand;
use intertie_protocol::{Amount, Blob, Feature, Gossip, Hash, Message, Span, Supplied, Time};
use intertie_sim::faults::{Script, named};
use intertie_sim::{Fact, Observer, Plan, Program, Wire, World};

const WIRE: Wire = Wire { latency: Span(20), bandwidth: 100 << 20 };

#[derive(Default)]
struct Log {
    /// The receiver of each card that has travelled, and whether the card was whole.
    cards: Vec<(usize, bool)>,
    /// The site that has made each probe.
    probes: Vec<usize>,
    /// The host of each job that has begun.
    hosts: Vec<usize>,
}

impl Observer for Log {
    fn see(&mut self, _: Time, site: usize, fact: Fact) {
        match fact {
            Fact::Heard(_, Message::Cards(cards)) => self.cards.extend(cards.iter().map(|_| (site, true))),
            Fact::Heard(_, Message::Gossip(Gossip::Supply(answers))) => {
                let cards = answers.iter().filter(|answer| !matches!(answer, Supplied::Lacking(_)));
                self.cards.extend(cards.map(|card| (site, matches!(card, Supplied::Whole(_)))));
            }
            Fact::Spoke(Output::Probe(..)) => self.probes.push(site),
            Fact::Began(..) => self.hosts.push(site),
            _ => {}
        }
    }
}

/// Starts sites of so many CPUs. Those for which `is_old` is true lack the feature `on-demand`.
fn sites(cpus: &[u64], is_old: impl Fn(usize) -> bool) -> World<Log> {
    let plan = |(number, cpus): (usize, &u64)| {
        let mut policy = Script::line(&[*cpus]).plans.remove(0).policy;
        policy.features.retain(|feature| *feature != Feature::OnDemand || !is_old(number));
        Plan::new(&named(&format!("site{number}")), policy)
    };
    World::new(cpus.iter().enumerate().map(plan).collect(), WIRE, Span::LONGEST, 0, Log::default())
}

fn wait(world: &mut World<Log>, span: Span) {
    world.run_until(world.now + span);
}

fn agree(world: &mut World<Log>, inviter: usize, joiner: usize) {
    let invite = Invite::simple(Amount::UNLIMITED, Amount::UNLIMITED, [joiner as u8; 16]);
    let invitation = world.call(inviter, |site, now| site.execute(now, invite)).unwrap();
    world.call(joiner, |site, now| site.execute(now, Join(invitation))).unwrap().unwrap();
    wait(world, Span::seconds(1));
}

/// Makes a federation in which each site has invited two others.
fn tree(count: usize, is_old: impl Fn(usize) -> bool) -> World<Log> {
    let mut world = sites(&vec![1; count], is_old);
    for joiner in 1..count {
        agree(&mut world, (joiner - 1) / 2, joiner);
    }
    wait(&mut world, Span::seconds(30));
    world
}

/// Counts the pairs of sites in which one does not hold the other's newest card.
fn stale_cards(world: &World<Log>, count: usize) -> usize {
    let card = |holder: usize, of: usize| world.site(holder).unwrap().card_of(world.plan(of).id());
    let newest = |of: usize| {
        let issued = |record| if let Record::Card(card) = record { Some(card) } else { None };
        world.disk(of).records().into_iter().find_map(issued)
    };
    let lacking = |of: usize| {
        let newest = newest(of);
        (0..count).filter(|holder| *holder != of && card(*holder, of) != newest).count()
    };
    (0..count).map(lacking).sum()
}

fn restart(world: &mut World<Log>, site: usize) {
    world.crash(site);
    world.start(site);
    wait(world, Span::seconds(5));
}

#[test]
fn a_site_that_was_down_gets_just_the_cards_that_it_missed_and_each_as_a_revision() {
    let mut world = tree(40, |_| false);
    assert_eq!(stale_cards(&world, 40), 0);
    // A site's own card comes with each new link, so these are sites with which it makes none after a restart.
    restart(&mut world, 7);
    let is_far = |site: &usize| *site != 7 && !world.site(7).unwrap().is_connected(world.plan(*site).id());
    let far: Vec<_> = (0..40).filter(is_far).take(3).collect();
    world.crash(7);
    for site in far {
        restart(&mut world, site);
    }
    world.observer = Log::default();
    restart(&mut world, 7);
    assert_eq!(stale_cards(&world, 40), 0);
    let received = |site: usize| world.observer.cards.iter().filter(|card| card.0 == site).count();
    assert_eq!(received(7), 3);
    assert!((0..40).all(|site| site == 7 || received(site) <= 1), "{:?}", world.observer.cards);
    assert!(!world.observer.cards.contains(&(7, true)));
}

#[test]
fn sites_with_and_without_the_feature_make_up_for_all_that_was_lost() {
    for is_mixed in [false, true] {
        let mut world = tree(40, |site| is_mixed && site % 2 == 1);
        assert_eq!(stale_cards(&world, 40), 0);
        world.weather.loss = 1.0;
        for site in 10..20 {
            restart(&mut world, site);
        }
        assert_eq!(stale_cards(&world, 40), 10 * 39);
        (world.weather.loss, world.weather.duplication) = (0.3, 0.3);
        wait(&mut world, Span::minutes(16));
        assert_eq!(stale_cards(&world, 40), 0);
    }
}

fn submit(world: &mut World<Log>, cpus: u64, edit: impl FnOnce(&mut Request)) {
    let (own, key) = (&world.plan(0).identity.charter, world.now.0.to_string());
    let (group, demand) = (own.groups[0].path.clone(), Demand::new(cpus, 1, None, 0));
    let mut request = Request::simple(own.vo(), group, demand, Span::minutes(20));
    edit(&mut request);
    let task = Program { runs_for: Span::seconds(10), ..Program::default() }.task();
    world.call(0, |site, now| site.execute(now, Submission { key, request, task })).unwrap().unwrap();
    wait(world, Span::minutes(2));
}

fn bring(megabytes: u8) -> impl FnOnce(&mut Request) {
    move |request| {
        request.inputs = Some(Blob { hash: Hash([megabytes; 32]), size: u64::from(megabytes) << 20 })
    }
}

#[test]
fn a_link_is_probed_for_large_inputs_only_and_not_again_while_its_forecast_is_fresh() {
    // The host measures the way in which the inputs go. An older host cannot be asked, so home measures the way back.
    for (is_old, prober) in [(false, 1), (true, 0)] {
        let mut world = sites(&[0, 1], |site| is_old && site == 1);
        agree(&mut world, 1, 0);
        wait(&mut world, Span::hours(2));
        submit(&mut world, 1, bring(15));
        assert_eq!(world.observer.probes.len(), 0);
        submit(&mut world, 1, bring(16));
        submit(&mut world, 1, bring(17));
        assert_eq!(world.observer.probes, [prober]);
        wait(&mut world, Span::hours(2));
        assert_eq!(world.observer.probes, [prober]);
        submit(&mut world, 1, bring(18));
        assert_eq!((world.observer.probes, world.observer.hosts), (vec![prober; 2], vec![1; 4]));
    }
}

#[test]
fn the_first_split_job_avoids_a_slow_link_between_two_partners() {
    for slow in 1..=3 {
        let mut world = sites(&[0, 4, 4, 4], |_| false);
        for other in (1..=3).filter(|other| *other != slow) {
            world.lay(slow, other, Wire { bandwidth: 1 << 20, ..WIRE });
        }
        for (inviter, joiner) in [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)] {
            agree(&mut world, inviter, joiner);
        }
        wait(&mut world, Span::minutes(1));
        let spec = CoallocationSpec { is_split: true, exchange: 500 << 20, ..CoallocationSpec::default() };
        submit(&mut world, 8, |request| request.coallocation = Some(spec.into()));
        world.observer.hosts.sort();
        assert_eq!(world.observer.hosts, Vec::from_iter((1..=3).filter(|site| *site != slow)));
    }
}
