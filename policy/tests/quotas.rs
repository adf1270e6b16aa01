//! Quotas on the tree, allowances between sites, fair share and preemption.
#![cfg(test)]

use intertie_policy::{Account, Jobs, Quotas, Rank, amend, check_manager, fair_order, fewest, reallocate};
use intertie_protocol::*;

const NOW: Time = Time(Span::days(3000).0);
const SITES: [SiteId; 2] = [SiteId([1; 32]), SiteId([2; 32])];

fn tally(text: &str) -> Tally {
    Tally::parse(text).unwrap()
}

fn quota(mode: Mode, limit: &str) -> Quota {
    Quota { mode, limit: tally(limit), ..Quota::NONE }
}

/// As the keeper would, with each site's release of the charter before.
fn next(before: &Charter, change: Option<(&str, Change)>, used: &[(usize, u64)], now: Time) -> Charter {
    let release = |cpus| {
        let usage =
            Usage { path: "/vo".into(), used: Tally::holding(Amount { cpus, ..Amount::ZERO }), waiting: 0 };
        Release { vo: VoId([0; 32]), version: before.version, issued: now, groups: vec![usage] }
    };
    let releases: Vec<_> = used.iter().map(|&(site, cpus)| (SITES[site], release(cpus))).collect();
    let releases: Vec<_> = releases.iter().map(|(site, release)| (*site, release)).collect();
    let mut charter =
        change.map_or(before.clone(), |(path, change)| amend(before, path, &change, &releases).unwrap());
    reallocate(&mut charter, before, &releases, now);
    charter.check().unwrap();
    charter
}

fn charter(quotas: &[(&str, Quota)]) -> Charter {
    let set = |charter, (path, quota): &(&str, Quota)| {
        next(&charter, Some((path, Change::SetQuota(Box::new(*quota)))), &[], NOW)
    };
    quotas.iter().fold(Charter::new("vo".parse().unwrap(), SITES[0], NOW), set)
}

fn tree(charter: Charter, account: Account, now: Time) -> Quotas {
    Quotas::new(RootKey::from_secret(&[3; 32]).sign(charter), SITES[0], account, Span::days(7), now)
}

fn idle(quotas: &[(&str, Quota)]) -> Quotas {
    tree(charter(quotas), Account::default(), NOW)
}

const ONE_CPU: Amount = Amount { cpus: 1, ..Amount::ZERO };

/// Starts jobs of one CPU until one is refused, or 50 run.
fn fill(quotas: &mut Quotas, path: &str) -> usize {
    let one = Tally::holding(ONE_CPU);
    (0..50).take_while(|_| quotas.check(path, one, NOW).map(|()| quotas.hold(path, one)).is_ok()).count()
}

#[test]
fn borrowing_is_bounded_on_both_sides() {
    let (a, b) = (quota(Mode::Extensible, "cpus=9"), quota(Mode::Fixed, "cpus=12"));
    let most = |a, b| fill(&mut idle(&[("/vo/a", a), ("/vo/b", b)]), "/vo/a");
    assert_eq!(most(a, b), 21);
    assert_eq!(most(Quota { borrow: tally("cpus=1"), ..a }, b), 10);
    assert_eq!(most(a, Quota { lend: tally("cpus=1"), ..b }), 10);
    assert_eq!(most(Quota { mode: Mode::Fixed, ..a }, b), 9);

    let mut lent = idle(&[("/vo/a", a), ("/vo/b", Quota { lend: tally("cpus=5"), ..b })]);
    assert_eq!([fill(&mut lent, "/vo/a"), fill(&mut lent, "/vo/b")], [14, 7]);
    assert!(lent.is_borrowing("/vo/a", Tally::ZERO) && !lent.is_borrowing("/vo/b", Tally::ZERO));
}

#[test]
fn a_parents_quota_bounds_and_feeds_its_children() {
    let children = [("/vo/a", quota(Mode::Extensible, "cpus=9")), ("/vo/b", quota(Mode::Fixed, "cpus=12"))];
    for (parent, most) in [("cpus=30", 30), ("cpus=5", 5), ("jobs=2", 2)] {
        let mut quotas = idle(&[&[("/vo", quota(Mode::Fixed, parent))], &children[..]].concat());
        assert_eq!(fill(&mut quotas, "/vo/a"), most, "{parent}");
    }
    assert_eq!(
        fill(&mut idle(&children[..1]), "/vo/a"),
        50,
        "with no quota above or beside it, the machines are the limit"
    );
}

#[test]
fn usage_outlives_a_lower_quota_and_a_removed_group() {
    let mut quotas = idle(&[("/vo/a", quota(Mode::Fixed, "cpus=8"))]);
    assert_eq!(fill(&mut quotas, "/vo/a"), 8);
    let mut quotas = tree(charter(&[("/vo", quota(Mode::Fixed, "cpus=4"))]), quotas.into_account(), NOW);
    assert_eq!((quotas.used(0)[Measure::Cpus], fill(&mut quotas, "/vo")), (8, 0));
    (0..5).for_each(|_| quotas.release("/vo/a", Tally::holding(ONE_CPU)));
    assert_eq!(fill(&mut quotas, "/vo"), 1);
}

#[test]
fn a_budget_is_charged_first_refunded_later_and_new_each_period() {
    let hours = |hours| Tally::spending(ONE_CPU, Span::hours(hours));
    let daily = |mode, limit| charter(&[("/vo", Quota { period: Span::days(1), ..quota(mode, limit) })]);
    for charter in [daily(Mode::None, "cpu-hours=48"), daily(Mode::Commitment, "cpus=2")] {
        let mut quotas = tree(charter.clone(), Account::default(), NOW);
        assert_eq!(quotas.check("/vo", hours(49), NOW).unwrap_err().refusal.outlook, Outlook::Never);
        quotas.spend("/vo", NOW, hours(40));
        let refusal = quotas.check("/vo", hours(10), NOW).unwrap_err().refusal;
        assert_eq!(
            (refusal.rule.as_str(), refusal.outlook),
            ("quota.budget", Outlook::Later(Some(NOW + Span::days(1))))
        );
        quotas.refund("/vo", NOW, hours(2));
        assert!(quotas.check("/vo", hours(10), NOW).is_ok());
        assert!(
            tree(charter, quotas.into_account(), NOW + Span::days(1)).check("/vo", hours(48), NOW).is_ok()
        );
    }
}

fn caps(charter: &Charter) -> Vec<u64> {
    charter.groups[0].allowances.iter().map(|allowance| allowance.cap[Measure::Cpus]).collect()
}

/// Two idle sites with 4 CPUs each.
fn shared() -> Charter {
    let charter = next(
        &charter(&[("/vo", quota(Mode::Fixed, "cpus=8"))]),
        Some(("/vo", Change::AddSite(SITES[1]))),
        &[(0, 0)],
        NOW,
    );
    assert_eq!(caps(&charter), [4, 4]);
    charter
}

#[test]
fn an_allowance_moves_only_by_release_or_expiry() {
    let moved = next(&shared(), Some(("/vo", Change::Split(vec![(SITES[0], 1)]))), &[(0, 0), (1, 0)], NOW);
    assert_eq!(caps(&moved), [4, 0]);
    assert_eq!(caps(&next(&moved, None, &[(0, 0)], NOW + Span::days(30))), [4, 0]);
    assert_eq!(caps(&next(&moved, None, &[(0, 0)], NOW + Span::days(31))), [8, 0]);
    assert_eq!(caps(&next(&moved, None, &[(0, 0), (1, 3)], NOW)), [5, 0]);
}

#[test]
fn after_a_cut_what_one_site_still_holds_comes_off_the_other() {
    let cut = Change::SetQuota(Box::new(quota(Mode::Fixed, "cpus=4")));
    let lowered = next(&shared(), Some(("/vo", cut)), &[(0, 4), (1, 0)], NOW);
    assert_eq!(caps(&lowered), [2, 0]);
    assert_eq!(caps(&next(&lowered, None, &[(0, 1), (1, 0)], NOW)), [2, 2]);
}

#[test]
fn a_manager_touches_only_the_subtree() {
    let person = Person { site: SITES[0], user: "ada".into() };
    let groups = charter(&[("/vo/a/x", Quota::NONE), ("/vo/ab", Quota::NONE)]);
    let charter = next(&groups, Some(("/vo/a", Change::AddManager(person.clone()))), &[], NOW);
    let (limit, member) = (Change::SetQuota(Box::new(Quota::NONE)), Change::AddMember(person.clone()));
    let cases = [
        ("/vo/a/x", &limit, true),
        ("/vo/a", &member, true),
        ("/vo/a", &limit, false),
        ("/vo/ab", &member, false),
        ("/vo/a", &Change::Dissolve, false),
    ];
    for (path, change, allowed) in cases {
        assert_eq!(check_manager(&charter, &person, path, change).is_ok(), allowed, "{path} {change:?}");
    }
    assert!(check_manager(&charter, &Person { site: SITES[1], ..person }, "/vo/a", &member).is_err());
}

#[test]
fn turns_follow_priority_then_usage_for_the_share() {
    let order = |ranks: [(i32, f64, f64); 2]| {
        let queue = |(key, (priority, usage, share))| {
            let jobs: Jobs<char> = Box::new(std::iter::repeat_n((['a', 'b'][key], 1.0), 6));
            (vec![Rank { key, priority, usage, share }], jobs)
        };
        fair_order(ranks.into_iter().enumerate().map(queue).collect()).take(8).collect::<String>()
    };
    assert_eq!(order([(0, 0.0, 3.0), (0, 0.0, 1.0)]), "abaaabaa");
    assert_eq!(order([(0, 2.5, 1.0), (0, 0.0, 1.0)]), "bbbababa");
    assert_eq!(order([(0, 0.0, 9.0), (1, 99.0, 1.0)]), "bbbbbbaa");
}

#[test]
fn the_fewest_and_newest_are_preempted() {
    let sizes = [1, 1, 4, 2, 4];
    let candidates: Vec<_> = sizes.into_iter().enumerate().collect();
    let chosen = |needed| {
        fewest(&candidates, |ending| ending.iter().map(|index| sizes[*index]).sum::<u64>() >= needed)
    };
    assert_eq!(
        [chosen(1), chosen(3), chosen(7), chosen(13)],
        [Some(vec![0]), Some(vec![2]), Some(vec![2, 4]), None]
    );
}

#[test]
fn a_borrower_gains_nothing_when_its_last_lender_goes() {
    let before =
        charter(&[("/vo/a", quota(Mode::Extensible, "cpus=9")), ("/vo/b", quota(Mode::Fixed, "cpus=12"))]);
    for change in [Change::RemoveGroup, Change::SetQuota(Quota::NONE.into())] {
        let after = next(&before, Some(("/vo/b", change)), &[], NOW);
        assert_eq!(fill(&mut tree(after, Account::default(), NOW), "/vo/a"), 9);
    }
}
