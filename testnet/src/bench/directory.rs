//! What the sites of a large simulated federation send to keep their directories alike while cards change.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use intertie::screen::tell;
use intertie_core::command::Join;
use intertie_core::{Invite, Output, Record};
use intertie_protocol::{Amount, Gossip, Hash, Message, SiteId, Span, Time, codec};
use intertie_sim::{Fact, Observer, Plan, START, World};

use super::Size;
use super::figure::Figure;
use super::ring::{WIRE, federation};

/// Each site gets a new card once a day. A day has this many periods, and one of them is simulated.
const PERIODS: usize = 48;
const PERIOD: Span = Span::minutes(30);
/// The time within which all sites must hold the same cards once the changes have ended.
const SETTLING: Span = Span::minutes(20);
/// The bytes of the length that goes before each message.
const FRAME: usize = 4;

#[derive(Default)]
struct Traffic {
    by_site: BTreeMap<usize, usize>,
    by_kind: BTreeMap<&'static str, usize>,
    messages: usize,
    /// The newest card of each site that has issued one.
    cards: BTreeMap<SiteId, Hash>,
}

impl Observer for Traffic {
    fn see(&mut self, _: Time, site: usize, fact: Fact) {
        match fact {
            Fact::Spoke(Output::Send(_, message)) => {
                let kind = match message {
                    Message::Gossip(Gossip::News(_) | Gossip::Request(_)) => "news and requests",
                    Message::Gossip(Gossip::Summary(_) | Gossip::Compare(_)) => "comparisons",
                    Message::Gossip(Gossip::Supply(_)) | Message::Cards(_) | Message::Directory { .. } => {
                        "cards"
                    }
                    _ => return,
                };
                let bytes = FRAME + codec::encode(message).len();
                *self.by_site.entry(site).or_default() += bytes;
                *self.by_kind.entry(kind).or_default() += bytes;
                self.messages += 1;
            }
            Fact::Wrote(records) => {
                for record in records {
                    if let Record::Card(card) = record {
                        self.cards.insert(card.signer(), card.id());
                    }
                }
            }
            _ => {}
        }
    }
}

enum Change {
    Stop,
    Start,
    /// The site's pool grows, so its card must travel whole.
    Grow,
    /// The site makes an agreement with this other site, which gives both a new card.
    Invite(usize),
}

/// Draws changes that give this many sites a new card within one period. Of every ten, six come back after one to five
/// minutes, two grow, and two become partners.
fn draw_changes(sites: usize, cards: usize, rng: &mut fastrand::Rng) -> Vec<(Span, usize, Change)> {
    let (mut chosen, mut changes) = (rng.choose_multiple(0..sites, cards), Vec::new());
    rng.shuffle(&mut chosen);
    for (index, &site) in chosen.iter().enumerate() {
        let at = Span(rng.u64(..PERIOD.0));
        match index % 10 {
            0 => {}
            1 => changes.push((at, site, Change::Invite(chosen[index - 1]))),
            2 | 3 => changes.push((at, site, Change::Grow)),
            _ => changes.extend([
                (at - Span::seconds(rng.u64(60..=300)), site, Change::Stop),
                (at, site, Change::Start),
            ]),
        }
    }
    changes.sort_by_key(|(at, ..)| *at);
    changes
}

fn invite(world: &mut World<Traffic>, inviter: usize, joiner: usize) -> Result<()> {
    let invite = Invite::simple(Amount::UNLIMITED, Amount::UNLIMITED, (joiner as u128).to_le_bytes());
    let invitation =
        world.call(inviter, |site, now| site.execute(now, invite)).context("the inviter is down")?;
    let joined =
        world.call(joiner, |site, now| site.execute(now, Join(invitation))).context("the joiner is down")?;
    joined.map(drop).map_err(|why| anyhow!("a site could not join: {why:?}"))
}

/// Runs until each of the first `count` sites lists all the others and holds every new card. Returns what was sent.
fn settle(world: &mut World<Traffic>, count: usize) -> Result<Traffic> {
    let deadline = world.now + SETTLING;
    loop {
        world.run_until(world.now + Span::minutes(1));
        let is_current = |index: usize| {
            world.site(index).is_some_and(|site| {
                let holds = |(member, card): (&SiteId, &Hash)| {
                    *member == site.id() || site.member(*member).is_some_and(|held| held.card.id() == *card)
                };
                world.observer.cards.iter().all(holds) && site.members().len() == count - 1
            })
        };
        if (0..count).all(is_current) {
            return Ok(std::mem::take(&mut world.observer));
        }
        ensure!(world.now < deadline, "a site still lacks a card after {SETTLING}");
    }
}

pub(super) fn run(size: Size) -> Result<Vec<Figure>> {
    let (count, mut rng) = (size.of(5000), fastrand::Rng::with_seed(0));
    let mut plans = federation(count, &mut rng)?;
    plans.push(Plan::new(&"newcomer".parse()?, plans[0].policy.clone()));
    let mut world = World::new(plans, WIRE, Span::hours(1), 0, Traffic::default());
    let begin = START + Span::minutes(1);
    world.run_until(begin);
    world.observer = Traffic::default();
    tell(&format!("{count} simulated sites are linked, and their cards now begin to change."));

    let cards = count.div_ceil(PERIODS).max(10);
    for (at, site, change) in draw_changes(count, cards, &mut rng) {
        world.run_until(begin + at);
        match change {
            Change::Stop => world.crash(site),
            Change::Start => world.start(site),
            Change::Grow => {
                let mut policy = world.plan(site).policy.clone();
                policy.pools[0].nodes += 1;
                world.reload(site, policy);
            }
            Change::Invite(other) => invite(&mut world, site, other)?,
        }
    }
    world.run_until(begin + PERIOD);
    let churn = settle(&mut world, count)?;
    let settling = world.now - (begin + PERIOD);

    invite(&mut world, 0, count)?;
    let joining = settle(&mut world, count + 1)?;

    let daily = |bytes: usize| (bytes * PERIODS) as f64 / 1e6;
    let mean = |bytes: usize| daily(bytes) / count as f64;
    let most = |traffic: &Traffic| traffic.by_site.values().copied().max().unwrap_or(0);
    let mut figures = vec![
        Figure::new(
            format!("sent for the directory by each of {count} sites"),
            mean(churn.by_site.values().sum()),
            "MB/day",
        )
        .under(10.0),
        Figure::new("sent by the busiest of them", daily(most(&churn)), "MB/day").under(10.0),
    ];
    figures.extend(
        churn
            .by_kind
            .iter()
            .map(|(kind, bytes)| Figure::new(format!("{kind}, by each"), mean(*bytes), "MB/day")),
    );
    figures.extend([
        Figure::new("messages for that, by each", (churn.messages * PERIODS) as f64 / count as f64, "/day"),
        Figure::new(
            format!("further time until all hold the {} new cards", churn.cards.len()),
            settling.0 as f64 / 60e3,
            "min",
        ),
        Figure::new(
            "sent by all sites for a newcomer",
            joining.by_site.values().sum::<usize>() as f64 / 1e6,
            "MB",
        ),
        Figure::new("the most that one site sends of that", most(&joining) as f64 / 1e6, "MB"),
    ]);
    Ok(figures)
}
