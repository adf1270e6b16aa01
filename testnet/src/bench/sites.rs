//! A large simulated federation in which each site has 20 partners, and lists all the others.

use anyhow::{Context, Result, anyhow, ensure};
use intertie::config::Config;
use intertie_core::{JobState, Output, Peer, Record, Request, Site, Submission};
use intertie_policy::Demand;
use intertie_protocol::{
    About, Acceptance, Agreement, Amount, Hash, Listing, Offer, Paper, Span, Terms, Time,
};
use intertie_sim::{Disk, Fact, Observer, Plan, Program, START, Wire, World};

use super::Size;
use super::figure::Figure;

const PARTNERS: usize = 20;
const CPUS: u64 = 16;
const JOBS_FOR_EACH_SITE: usize = 40;
/// No link is up yet when the sites publish their cards, which all hold already.
const WIRE: Wire = Wire { latency: Span(50), bandwidth: 100 << 20 };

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

fn agreement(one: &Plan, other: &Plan) -> Agreement {
    let vos = vec![one.identity.charter.vo(), other.identity.charter.vo()];
    let terms = Terms::lending(Amount { cpus: CPUS, ..Amount::UNLIMITED }, vos);
    let offer = one.identity.key.sign(Offer {
        partner: other.id(),
        give: terms.clone(),
        take: terms,
        issued: START,
        expires: Time::NEVER,
        skew: Offer::DEFAULT_SKEW,
        notice: Span::minutes(5),
        invitation: None,
        series: Hash::of(&[one.id().0, other.id().0].concat()),
        version: 1,
        round: 0,
        note: String::new(),
    });
    Agreement { acceptance: other.identity.key.sign(Acceptance { offer: offer.id(), issued: START }), offer }
}

/// The card that the site will issue when it starts.
fn listing(plan: &Plan) -> Result<Listing> {
    let (identity, disk) = (plan.identity.clone(), Box::new(Disk::new(Span::ZERO, vec![])));
    let records = Site::open(identity, plan.policy.clone(), disk, plan.records.clone(), 0, START)
        .take_effects()
        .records;
    let card = records
        .into_iter()
        .find_map(|record| if let Record::Card(card) = record { Some(card) } else { None });
    Ok(Listing {
        certificate: plan.identity.key.certificate().clone(),
        card: card.context("a site has issued no card")?,
    })
}

/// With their agreements signed, and every card known. Each site's partners are at the same random distances round a ring.
fn federation(count: usize, rng: &mut fastrand::Rng) -> Result<Vec<Plan>> {
    let config = format!("pool = [{{ name = 'main', cpus = {CPUS}, memory = '64G' }}]");
    let policy = Config::parse(&config, "".as_ref())?.policy(vec![], &Ok(()));
    let plan = |number| Ok(Plan::new(&format!("site{number}").parse()?, policy.clone()));
    let mut plans = (0..count).map(plan).collect::<Result<Vec<_>>>()?;
    let distances = [vec![1], rng.choose_multiple(2..count / 2, PARTNERS / 2 - 1)].concat();
    let pairs =
        (0..count).flat_map(|site| distances.iter().map(move |distance| (site, (site + distance) % count)));
    let both_ways: Vec<_> = pairs.clone().flat_map(|(one, other)| [(one, other), (other, one)]).collect();
    for (one, other) in pairs {
        let paper = Record::Paper(Paper::Agreement(agreement(&plans[one], &plans[other])));
        [one, other].into_iter().for_each(|site| plans[site].records.push(paper.clone()));
    }
    // A card names the partners that its site knows, so it takes one round to know them and another to know their cards.
    let mut listings = vec![];
    for round in 0..2 {
        listings = plans.iter().map(listing).collect::<Result<_>>()?;
        plans
            .iter_mut()
            .filter(|_| round > 0)
            .for_each(|plan| plan.records.retain(|record| !matches!(record, Record::Peer(_))));
        for &(site, partner) in &both_ways {
            let Listing { certificate, card } = listings[partner].clone();
            let about = About { card, revision: 0, rules: vec![], reach: vec![] };
            plans[site].records.push(Record::Peer(Peer { certificates: vec![certificate], about }));
        }
    }
    for plan in &mut plans {
        let own = plan.id();
        let others = listings.iter().filter(|listing| listing.site() != own);
        plan.records.extend(others.map(|listing| Record::Listing(listing.site(), Some(listing.clone()))));
    }
    Ok(plans)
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
