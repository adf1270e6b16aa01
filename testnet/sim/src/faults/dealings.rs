//! What a seed picks for dealings between sites: terms, standing rules, and what admins do about agreements.

use intertie_core::{Discovery, Drain, Federation, Site, SiteRule, StandingRule, command};
use intertie_policy::{Choice, Deal, Hours, TimeZone};
use intertie_protocol::{
    Amount, Budget, Hash, Plea, Rates, Refusal, RuleName, SiteId, Span, Terms, Time, VoId,
};

use super::dice::Dice;
use super::governance;
use super::script::{Act, Script, named};
use crate::world::START;

/// What an admin does about another site.
#[derive(Clone, Debug)]
pub enum Move {
    /// Proposes a deal, whose `expires` counts from the time of the move.
    Propose(Box<Deal>),
    /// Counters the last offer, or amends the agreement.
    Counter(Box<Deal>),
    Accept,
    Reject,
    End {
        evicts: bool,
    },
    State {
        paid: u64,
    },
    Drain(Drain),
    Resume,
    /// Plans maintenance from so long after the move, for so long.
    Maintain(Drain, Span, Span),
    WriteOff,
    /// A manager asks the other site for these terms.
    Plead(Box<Terms>),
    /// The admin makes an offer of such a request, or with `false` turns it down.
    AnswerPlea(bool),
}

impl Move {
    /// Returns the offer that the admin has signed, if any. `pick` chooses among the series.
    pub(super) fn make(
        self,
        site: &mut Site,
        now: Time,
        other: SiteId,
        pick: usize,
    ) -> Result<Option<Hash>, Refusal> {
        let all = || site.all_versions().filter(|(partner, _)| *partner == other).map(|(_, series)| series);
        let one_of = |ids: Vec<Hash>| ids.get(pick % ids.len().max(1)).copied().unwrap_or(Hash([0; 32]));
        let open = one_of(all().filter_map(|series| Some(series.open_offer(now)?.id())).collect());
        let signed = one_of(all().filter_map(|series| Some(series.in_force(now)?.id())).collect());
        let dated = |deal: Box<Deal>| Deal { expires: now + Span(deal.expires.0), ..*deal };
        match self {
            Self::Propose(deal) => site
                .execute(now, command::Propose { site: other, deal: dated(deal), note: String::new() })
                .map(Some),
            Self::Counter(deal) => {
                let id = if site.find_offer(open).is_ok() { open } else { signed };
                site.execute(now, command::Counter { offer: id, deal: dated(deal), note: String::new() })
                    .map(Some)
            }
            Self::Accept => site.execute(now, command::Accept(open)).map(|()| Some(open)),
            Self::Reject => site
                .execute(now, command::Reject(open, Refusal::never(RuleName::OfferRejected, "no")))
                .map(|()| None),
            Self::End { evicts } => site
                .execute(now, command::End { agreement: signed, evicts, reason: String::new() })
                .map(|()| None),
            Self::State { paid } if site.is_partner(other) => {
                site.execute(now, command::StateBalance { partner: other, paid }).map(|_| None)
            }
            Self::State { .. } => Ok(None),
            Self::Drain(drain) => site.execute(now, drain).map(|()| None),
            Self::Maintain(drain, after, lasts) => site
                .execute(now, Drain { window: Some(now + after..now + after + lasts), ..drain })
                .map(|()| None),
            Self::Plead(terms) => {
                let (home, user, vo_name) = (site.id(), governance::USER.into(), named(governance::NAME));
                let (terms, expires, note) = (*terms, Time::NEVER, String::new());
                let plea = Plea {
                    home,
                    host: other,
                    user,
                    vo_name,
                    terms,
                    expires,
                    note,
                    issued: now,
                    rejection: None,
                };
                site.execute(now, plea).map(|()| None)
            }
            Self::AnswerPlea(is_taken_up) => {
                let Some(plea) = site.pleas().find(|plea| plea.other(site.id()) == other).cloned() else {
                    return Ok(None);
                };
                let (give, take) = (plea.terms.clone(), plea.terms.clone());
                let deal = Deal { give, take, expires: plea.expires, notice: Span::ZERO };
                match is_taken_up {
                    true => site
                        .execute(now, command::TakeUpPlea { plea: plea.id(), deal, note: plea.note })
                        .map(Some),
                    false => site.execute(now, command::RejectPlea(plea.id(), "no".into())).map(|()| None),
                }
            }
            Self::WriteOff => site.execute(now, command::WriteOffPartner(other)).map(|_| None),
            Self::Resume => Ok((site.execute(now, command::Resume::default()), None).1),
        }
    }
}

impl Dice {
    /// Draws a range of prices. Most ranges overlap, so that chains of them can be paid.
    fn prices(&mut self) -> (Rates, Rates) {
        let least = if self.chance(0.3) { 0 } else { self.0.u64(..1_000_000) };
        let top = least + if self.chance(0.15) { 0 } else { self.0.u64(..4_000_000) };
        [least, top].map(|price| Rates { cpu_hour: price, gpu_hour: price * 2 }).into()
    }

    pub(super) fn terms(&mut self, vos: Vec<VoId>, transit: f64) -> Terms {
        let (rates, top_rates) = self.prices();
        let at_once = if self.chance(transit * 0.6) { Amount::UNLIMITED } else { self.limit() };
        Terms {
            rates,
            top_rates,
            budget: self.chance(0.1).then(|| Budget {
                period: Span::hours(1),
                cpu_hours: self.0.u64(1..3),
                gpu_hours: 1,
            }),
            credit: self.chance(0.1).then(|| self.0.u64(..1_500_000)),
            preemptible: self.chance(0.8),
            transit: self.chance(transit),
            ..Terms::lending(at_once, vos)
        }
    }

    fn standing_rule(&mut self) -> StandingRule {
        StandingRule {
            sites: vec!["*".parse().expect("it is a label")],
            except: vec![],
            approach: self.0.usize(..5),
            give: self.terms(vec![], 0.7),
            take: self.terms(vec![], 0.7),
            least_take: Amount::ZERO,
            own_vos: true,
            vos: vec![governance::NAME.parse().expect("it is a label")],
            lasts: self.chance(0.3).then(|| self.span(3600..=7200)),
            notice: self.span(0..=120),
        }
    }

    pub(super) fn federation(&mut self) -> Federation {
        Federation {
            discovery: if self.chance(0.9) {
                Discovery::On
            } else {
                [Discovery::Gateway, Discovery::Off][self.0.usize(..2)]
            },
            hops: self.0.usize(1..=4).max(self.0.usize(2..=4)),
            choice: [Choice::Soonest, Choice::Cheapest, Choice::Nearest, Choice::Favours][self.0.usize(..4)],
            favour_lenders: self.chance(0.7),
            standing: Vec::from_iter(self.chance(0.3).then(|| self.standing_rule())),
            relays: true,
            broker: Default::default(),
        }
    }
}

impl Script {
    fn deal(&self, dice: &mut Dice, sites: [usize; 2]) -> Box<Deal> {
        let mut vos = sites.map(|site| self.plans[site].identity.charter.vo()).to_vec();
        vos.push(governance::vo());
        let expires = if dice.chance(0.15) { Time(dice.span(300..=3600).0) } else { Time::NEVER };
        let (give, take) = (dice.terms(vos.clone(), self.transit), dice.terms(vos, self.transit));
        Box::new(Deal { give, take, expires, notice: dice.span(0..=120) })
    }

    /// Adds a manager's request for resources, which the admins at both ends answer, perhaps at the same time.
    pub(super) fn draw_plea(&mut self, dice: &mut Dice) {
        let (home, mut at) = (dice.0.usize(..self.plans.len()), dice.before(self.storm));
        let pair = [home, dice.other(home, self.plans.len())];
        let terms = dice.terms(vec![governance::vo()], self.transit);
        self.acts.push((at, Act::Deal(pair[0], pair[1], Move::Plead(terms.into()))));
        for turn in 0..4 {
            let (side, answer) =
                (dice.0.usize(..2), if turn < 2 { Move::AnswerPlea(dice.chance(0.8)) } else { Move::Accept });
            at = at + dice.span(0..=20);
            self.acts.push((at, Act::Deal(pair[side], pair[1 - side], answer)));
        }
    }

    /// Adds maintenance, hours for guests, and a partner that stays away for so long that it is written off.
    pub(super) fn draw_upkeep(&mut self, dice: &mut Dice) {
        let count = self.plans.len();
        for _ in 0..dice.times(3) {
            let (site, pool) = (dice.0.usize(..count), dice.chance(0.5).then(|| named("main")));
            let drain = Drain { pool, guests_only: dice.chance(0.5), window: None };
            let step = Move::Maintain(drain, dice.span(0..=900), dice.span(10..=1200));
            self.acts.push((dice.before(self.storm), Act::Deal(site, dice.other(site, count), step)));
        }
        if dice.chance(0.3) {
            let minute = |span: Span| (START + span).0 % Span::days(1).0 / 60_000;
            let closes = dice.before(self.storm);
            let [closes, opens] = [closes, closes + dice.span(120..=1800)].map(minute);
            let typed = format!("{}:{:02}-{}:{:02}", opens / 60, opens % 60, closes / 60, closes % 60);
            let guest_hours = Hours::weekly(typed.parse().expect("these are hours"), &TimeZone::UTC, START);
            let rules = &mut self.plans[dice.0.usize(..count)].policy.rules;
            *rules = vec![SiteRule { guest_hours, ..SiteRule::open("*".parse().expect("it is a label")) }];
        }
        let busy = self.acts.iter().filter(|(_, act)| matches!(act, Act::Submit(..))).map(|(at, _)| *at);
        if let Some(busy) = dice.0.choice(busy.collect::<Vec<_>>()).filter(|_| dice.chance(0.4)) {
            let mut pair = [0, 1];
            dice.0.shuffle(&mut pair);
            let ([site, gone], at, away) = (pair, busy + dice.span(1..=30), dice.span(600..=3600));
            self.acts
                .extend([(at, Act::Kill(gone)), (at + away + dice.span(1..=60), Act::Start(gone, None))]);
            let moves = [Move::End { evicts: false }, Move::End { evicts: false }, Move::WriteOff];
            self.acts.extend(moves.map(|step| (at + away, Act::Deal(site, gone, step))));
        }
    }

    pub(super) fn draw_dealings(&mut self, dice: &mut Dice) {
        let count = self.plans.len();
        let pairs = self.acts.iter().filter_map(|(_, act)| {
            if let Act::Invite(one, other, _) = act { Some([*one, *other]) } else { None }
        });
        let pairs: Vec<_> = pairs.collect();
        let jobs: Vec<_> =
            self.acts.iter().filter(|(_, act)| matches!(act, Act::Submit(..))).map(|(at, _)| *at).collect();
        for _ in 0..dice.times(8) {
            let (mut at, mut pair) =
                (jobs[dice.0.usize(..jobs.len())] + dice.span(0..=30), pairs[dice.0.usize(..pairs.len())]);
            dice.0.shuffle(&mut pair);
            let mut moves = Vec::new();
            match dice.0.u8(..12) {
                // An offer, often crossed by another, and then a few answers from either side.
                kind @ 0..6 => {
                    let make = if kind < 2 { Move::Propose } else { Move::Counter };
                    pair[1] = if kind < 2 { dice.other(pair[0], count) } else { pair[1] };
                    moves.extend((0..dice.0.usize(1..=2)).map(|side| (side, 1, make(self.deal(dice, pair)))));
                    for turn in 0..dice.0.usize(1..=4) {
                        let answer = match dice.0.u8(..10) {
                            0..7 => Move::Accept,
                            7..9 => Move::Counter(self.deal(dice, pair)),
                            _ => Move::Reject,
                        };
                        moves.push((1 - turn % 2, 20, answer));
                    }
                }
                6..8 => moves.push((0, 1, Move::End { evicts: dice.chance(0.5) })),
                8..11 => moves
                    .extend([0, 1].map(|side| (side, 600, Move::State { paid: dice.0.u64(..2) * 70_000 }))),
                _ => {
                    let pool = dice.chance(0.5).then(|| "main".parse().expect("it is a name"));
                    moves.extend([
                        (0, 1, Move::Drain(Drain { pool, guests_only: dice.chance(0.5), window: None })),
                        (0, 900, Move::Resume),
                    ]);
                }
            }
            for (side, within, step) in moves {
                at = at + dice.span(0..=within).max(Span(dice.0.u64(..within * 300)));
                self.acts.push((at, Act::Deal(pair[side], pair[1 - side], step)));
            }
        }
    }
}
