//! The plans for a large simulated federation, in which each site has 20 partners and lists all the others.

use anyhow::{Context, Result};
use intertie::config::Config;
use intertie_core::{Peer, Record, Site};
use intertie_protocol::{
    About, Acceptance, Agreement, Amount, Hash, Listing, Offer, Paper, Span, Terms, Time,
};
use intertie_sim::{Disk, Plan, START, SharedCards, Wire};

const PARTNERS: usize = 20;
const CPUS: u64 = 16;
pub(super) const WIRE: Wire = Wire { latency: Span(50), bandwidth: 100 << 20 };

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

/// Makes sites whose agreements are signed, and which hold every card. Each site's partners are at the same random distances round a ring.
pub(super) fn federation(count: usize, rng: &mut fastrand::Rng) -> Result<Vec<Plan>> {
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
    let cards = SharedCards::new(listings.into_iter().map(|listing| (listing.site(), listing)).collect());
    Ok(plans.into_iter().map(|plan| Plan { cards: cards.clone(), ..plan }).collect())
}
