//! What a seed picks for a VO that spans the sites: its sites, quotas and their changes, and the sites' own rules.

use intertie_core::{Invite, SiteRule};
use intertie_protocol::{
    Amount, Change, Charter, Measure, Mode, Person, Quota, RootKey, SiteId, Span, Tally, VoId,
};

use super::dice::Dice;
use super::script::{Act, Script};
use crate::world::START;

pub(super) const NAME: &str = "atlas";
pub(super) const SECRET: [u8; 32] = [7; 32];
pub const USER: &str = "user";
pub(super) const GROUPS: [&str; 3] = ["/atlas", "/atlas/a", "/atlas/b"];

pub fn vo() -> VoId {
    RootKey::from_secret(&SECRET)
        .sign(Charter::new(NAME.parse().expect("it is a name"), SiteId([0; 32]), START))
        .vo()
}

impl Dice {
    fn quota(&mut self) -> Change {
        let mode = Mode::ALL[self.0.usize(..4).max(self.0.usize(..2))];
        let minutes = |minutes| Span::minutes(minutes).0;
        let mut part =
            |odds, most: u64| if self.chance(odds) { self.0.u64(most / 5..=most) } else { u64::MAX };
        let at_once = if mode == Mode::None { 0.0 } else { 1.0 };
        let limit = Tally([
            part(at_once * 0.9, 12),
            u64::MAX,
            part(at_once * 0.2, 2),
            part(at_once * 0.2, 6),
            part(0.3, minutes(200)),
            u64::MAX,
        ]);
        let mut cpus =
            |odds| Tally::from_fn(|measure| if measure == Measure::Cpus { part(odds, 4) } else { u64::MAX });
        let borrows = matches!(mode, Mode::Extensible | Mode::Commitment);
        let limited = if limit[Measure::Cpus] == u64::MAX { 0.0 } else { 1.0 };
        let (borrow, lend) = (cpus(if borrows { limited * 0.7 } else { 0.0 }), cpus(limited * 0.2));
        Change::SetQuota(Box::new(Quota { mode, limit, borrow, lend, period: Span::hours(1) }))
    }

    pub(super) fn rule(&mut self) -> SiteRule {
        let mut rule =
            SiteRule::open(if self.chance(0.5) { NAME } else { "*" }.parse().expect("it is a label"));
        rule.rule.cap = if self.chance(0.6) { self.limit() } else { Amount::UNLIMITED };
        rule.rule.banned_groups = Vec::from_iter(self.chance(0.1).then(|| GROUPS[2].into()));
        SiteRule { priority: self.0.i32(-1..=1), share: self.0.u32(1..=3), ..rule }
    }
}

impl Script {
    /// The first site keeps the VO.
    pub(super) fn draw_vo(&mut self, dice: &mut Dice) {
        let ids: Vec<_> = self.plans.iter().map(|plan| plan.id()).collect();
        let mut early = vec![(0, Change::SetLease(dice.span(900..=7200)))];
        early.extend(
            (0..GROUPS.len())
                .map(|group| (group, if dice.chance(0.8) { dice.quota() } else { Change::AddGroup })),
        );
        self.acts.push((Span::ZERO, Act::Found));
        self.acts.extend(
            early.into_iter().map(|(group, change)| (Span::ZERO, Act::Govern(0, GROUPS[group], change))),
        );
        let admit =
            |site: SiteId| [Change::AddSite(site), Change::AddManager(Person { site, user: USER.into() })];
        for (site, attempt) in
            ids[1..].iter().flat_map(|site| [5, 15, 60].map(|seconds| (*site, Span::seconds(seconds))))
        {
            self.acts.extend(admit(site).map(|change| (attempt, Act::Govern(0, GROUPS[0], change))));
        }
        for _ in 0..dice.0.usize(..16) {
            let change = match dice.0.u8(..20) {
                0..8 => Change::Rebalance,
                8..15 => Change::Split(ids.iter().map(|site| (*site, dice.0.u32(..4))).collect()),
                15..17 => dice.quota(),
                17 => Change::RemoveSite(ids[dice.0.usize(..ids.len())]),
                18 => Change::AddSite(ids[dice.0.usize(..ids.len())]),
                _ => Change::RemoveGroup,
            };
            let (site, group) = (
                dice.0.usize(..ids.len()).min(dice.0.usize(..ids.len())),
                dice.0.usize(..3).min(dice.0.usize(..3)),
            );
            self.acts.push((dice.before(self.storm), Act::Govern(site, GROUPS[group], change)));
        }
    }

    /// Makes all sites partners, so that each can keep the VO. It then changes hands, and gets floors and a monthly budget.
    pub(super) fn draw_succession(&mut self, dice: &mut Dice) {
        let ids: Vec<_> = self.plans.iter().map(|plan| plan.id()).collect();
        let pairs = (1..ids.len()).flat_map(|one| (one + 1..ids.len()).map(move |other| (one, other)));
        for (number, (one, other)) in pairs.enumerate() {
            let (give, take) = (dice.terms(vec![vo()], self.transit), dice.terms(vec![vo()], self.transit));
            let (secret, valid_for, notice) = ([200 + number as u8; 16], Span::minutes(10), Span::ZERO);
            let invite = Invite { give, take, own_vos: true, secret, valid_for, lasts: None, notice };
            self.acts.push((Span::ZERO, Act::Invite(one, other, invite)));
        }
        self.draw_plea(dice);
        let govern = |site, change| Act::Govern(site, GROUPS[0], change);
        // The keeper is cut off for so long that its heir may take over, and its managers go on trying to change the VO.
        if dice.chance(0.5) {
            let (heir, cut) = (dice.0.usize(1..ids.len()), dice.span(200..=600));
            let mended = cut + dice.span(1500..=3600);
            self.storm = self.storm.max(mended + Span::minutes(5));
            self.acts.push((Span::seconds(70), govern(0, Change::SetLease(dice.span(1800..=3600)))));
            let name = govern(0, Change::NameHeir(ids[heir], Span::minutes(15)));
            self.acts.extend([90, 150].map(|seconds| (Span::seconds(seconds), name.clone())));
            for other in (1..ids.len()).filter(|other| *other == heir || dice.chance(0.6)) {
                self.acts.extend([(cut, Act::Cut(0, other, true)), (cut, Act::Cut(other, 0, true))]);
                self.acts.extend([(mended, Act::Mend(0, other)), (mended, Act::Mend(other, 0))]);
            }
            for at in (cut.0..mended.0).step_by(Span::minutes(4).0 as usize).map(Span) {
                self.acts.extend([
                    (at, govern(heir, Change::Recover)),
                    (at, govern(0, Change::SetShare(dice.0.u32(1..9)))),
                ]);
            }
        }
        for _ in 0..dice.0.usize(2..12) {
            let (site, other) = (dice.0.usize(..ids.len()), ids[dice.0.usize(..ids.len())]);
            let floor = Tally::from_fn(|measure| (measure == Measure::Cpus).into());
            let budget =
                Tally::from_fn(
                    |measure| if measure == Measure::CpuTime { Span::hours(3).0 } else { u64::MAX },
                );
            let monthly = Quota { limit: budget, period: Quota::MONTH, ..Quota::NONE };
            let act = match dice.0.u8(..16) {
                0..8 => govern(site, Change::HandOver(other)),
                8..10 => govern(site, Change::NameHeir(other, Span::minutes(15))),
                10 => govern(site, Change::DismissHeir),
                11 | 12 => Act::Govern(site, GROUPS[dice.0.usize(..3)], Change::SetFloor(floor)),
                13 => Act::Govern(site, GROUPS[2], Change::SetQuota(monthly.into())),
                _ => Act::Leave(site, dice.chance(0.7)),
            };
            self.acts.push((dice.before(self.storm), act));
        }
    }
}
