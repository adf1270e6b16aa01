//! Quotas on the tree, allowances between sites, fair share and preemption.
#![cfg(test)]

use intertie_policy::{
    Account, Heard, Jobs, Quotas, Rank, amend, check_manager, fair_order, fewest, may_sign, reallocate,
    recover,
};
use intertie_protocol::*;

const NOW: Time = Time(Span::days(3000).0);
const SITES: [SiteId; 3] = [SiteId([1; 32]), SiteId([2; 32]), SiteId([3; 32])];

fn tally(text: &str) -> Tally {
    Tally::parse(text).unwrap()
}

fn quota(mode: Mode, limit: &str) -> Quota {
    Quota { mode, limit: tally(limit), ..Quota::NONE }
}

/// A site that reports: the CPUs that it uses of each group, and the group and CPUs of each waiting job, oldest first.
#[derive(Clone, Copy, Default)]
struct Home<'a> {
    used: &'a [(&'a str, u64)],
    waiting: &'a [(&'a str, u64)],
}

const IDLE: Option<Home> = Some(Home { used: &[], waiting: &[] });

fn cpus(cpus: u64) -> Tally {
    Tally::holding(Amount { cpus, ..Amount::ZERO })
}

/// The next version, as the keeper would sign it. A site that is `None` cannot be reached.
fn signed_next(
    before: &Charter,
    change: Option<(&str, Change)>,
    homes: &[Option<Home>],
    now: Time,
) -> Charter {
    let report = |(site, home): (usize, &Option<Home>)| {
        let Home { used, waiting } = (*home)?;
        let groups =
            used.iter().map(|(path, used)| Usage { path: (*path).into(), used: cpus(*used), waiting: 0 });
        let lines = waiting.chunk_by(|one, other| one.0 == other.0).map(|jobs| Line {
            path: jobs[0].0.into(),
            jobs: jobs.iter().map(|job| (Time(site as u64), cpus(job.1))).collect(),
        });
        let release =
            Release { vo: VoId([0; 32]), version: before.version, issued: now, groups: groups.collect() };
        Some((SITES[site], release, Vec::from_iter(lines)))
    };
    let reports: Vec<_> = homes.iter().enumerate().filter_map(report).collect();
    let heard = reports.iter().map(|(site, release, lines)| Heard {
        site: *site,
        release,
        lines: Some(lines),
        is_reachable: true,
    });
    let edit =
        |(path, change): (&str, Change)| amend(before, &[Edit { group: path.into(), change }], now).unwrap();
    let mut charter = change.map_or(before.clone(), edit);
    reallocate(
        &mut charter,
        &RootKey::from_secret(&[3; 32]).sign(before.clone()),
        &Vec::from_iter(heard),
        now,
        now,
    );
    charter.check().unwrap();
    Charter { version: before.version + 1, ..charter }
}

/// The same, where these sites use so many CPUs of `/vo`, and no job waits.
fn next(before: &Charter, change: Option<(&str, Change)>, used: &[(usize, u64)], now: Time) -> Charter {
    let used = [0, 1].map(|site| used.iter().find(|one| one.0 == site).map(|one| [("/vo", one.1)]));
    signed_next(
        before,
        change,
        &Vec::from_iter(used.iter().map(|used| Some(Home { used: used.as_ref()?, waiting: &[] }))),
        now,
    )
}

/// The charter once the keeper has no more to sign.
fn settled(mut charter: Charter, homes: &[Option<Home>]) -> Charter {
    for _ in 0..8 {
        let next = signed_next(&charter, None, homes, NOW);
        if next.groups == charter.groups {
            return next;
        }
        charter = next;
    }
    panic!("the allowances keep moving: {:?}", charter.groups)
}

fn at_three_sites(quotas: &[(&str, Quota)]) -> Charter {
    let add = |charter, site: &SiteId| {
        signed_next(&charter, Some(("/vo", Change::AddSite(*site))), &[IDLE; 3], NOW)
    };
    settled(SITES[1..].iter().fold(charter(quotas), add), &[IDLE; 3])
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
    assert_eq!(caps(&lowered), [4, 0]);
    assert_eq!(caps(&settled(lowered, &[Some(Home { used: &[("/vo", 1)], waiting: &[] }), IDLE])), [2, 2]);
}

#[test]
fn allowances_follow_demand_and_come_back() {
    let even = at_three_sites(&[("/vo", quota(Mode::Fixed, "cpus=4,gpu-hours=30"))]);
    assert_eq!(caps(&even), [2, 1, 1]);
    let (wide, busy) =
        (Some(Home { used: &[], waiting: &[("/vo", 4)] }), Some(Home { used: &[("/vo", 1)], waiting: &[] }));
    let moved = settled(even.clone(), &[IDLE, IDLE, wide]);
    assert_eq!(caps(&moved), [0, 0, 4]);
    let hours = |charter: &Charter| {
        Vec::from_iter(charter.groups[0].allowances.iter().map(|one| one.cap[Measure::GpuTime]))
    };
    assert_eq!(hours(&moved), hours(&even), "each resource moves by its own demand");
    assert_eq!(caps(&settled(moved, &[IDLE; 3])), [2, 1, 1]);
    assert_eq!(
        caps(&settled(even.clone(), &[IDLE, busy, wide])),
        [0, 0, 3],
        "the room is gathered as jobs end"
    );
    assert_eq!(caps(&settled(even, &[IDLE, None, wide])), [2, 1, 1], "what an absent site has cannot be had");
}

#[test]
fn a_site_gets_its_part_back_and_keeps_its_floor() {
    let even = at_three_sites(&[("/vo", quota(Mode::Fixed, "cpus=12"))]);
    let (greedy, many) = (
        Home { used: &[], waiting: &[("/vo", 1); 20] },
        Home { used: &[("/vo", 12)], waiting: &[("/vo", 1); 8] },
    );
    let taken = settled(even.clone(), &[Some(greedy), IDLE, IDLE]);
    assert_eq!(caps(&taken), [12, 0, 0]);
    assert_eq!(caps(&settled(taken, &[Some(many), Some(greedy), IDLE])), [8, 0, 0]);
    let floored =
        signed_next(&even, Some(("/vo", Change::SetFloor(Tally([2, 0, 0, 0, 0, 0])))), &[IDLE; 3], NOW);
    assert_eq!(caps(&settled(floored.clone(), &[Some(greedy), IDLE, IDLE])), [8, 2, 2]);
    let refusal = tree(floored, Account::default(), NOW).check("/vo", cpus(9), NOW).unwrap_err().refusal;
    assert_eq!(refusal.outlook, Outlook::Never, "{}", refusal.reason);
}

#[test]
fn the_oldest_job_gets_its_turn_although_it_is_larger_than_its_sites_part() {
    let even = at_three_sites(&[("/vo", quota(Mode::Fixed, "cpus=48"))]);
    let (wide, narrow) =
        (Home { used: &[], waiting: &[("/vo", 32)] }, Home { used: &[], waiting: &[("/vo", 16)] });
    assert_eq!(caps(&settled(even, &[Some(wide), Some(narrow), Some(narrow)]))[0], 32);
}

#[test]
fn what_is_free_is_not_spread_so_thin_that_no_job_starts() {
    let mut charter = at_three_sites(&[("/vo", quota(Mode::Fixed, "cpus=48"))]);
    for (allowance, cpus) in charter.groups[0].allowances.iter_mut().zip([8, 32, 8]) {
        (allowance.cap[Measure::Cpus], allowance.held[Measure::Cpus]) = (cpus, cpus);
    }
    let (waits, runs) =
        (Home { used: &[], waiting: &[("/vo", 16)] }, Home { used: &[("/vo", 32)], waiting: &[] });
    assert_eq!(caps(&settled(charter, &[Some(waits), Some(runs), Some(waits)])), [16, 16, 0]);
}

#[test]
fn a_floor_takes_no_more_above_than_its_own_lineage_may_use() {
    let fixed = |cpus| quota(Mode::Fixed, cpus);
    let charter = at_three_sites(&[
        ("/vo", fixed("cpus=12")),
        ("/vo/a", fixed("cpus=3")),
        ("/vo/a/x", fixed("cpus=3000")),
    ]);
    let floor = Change::SetFloor(Tally([1000, 0, 0, 0, 0, 0]));
    let charter = signed_next(&charter, Some(("/vo/a/x", floor)), &[IDLE; 3], NOW);
    let charter = settled(charter, &[Some(Home { used: &[], waiting: &[("/vo", 10)] }), IDLE, IDLE]);
    assert_eq!(caps(&charter), [10, 1, 1]);
    let refusal = tree(charter, Account::default(), NOW).check("/vo", cpus(11), NOW).unwrap_err().refusal;
    assert_eq!(refusal.outlook, Outlook::Never);
}

#[test]
fn a_lenders_idle_quota_follows_the_borrower() {
    let even = at_three_sites(&[
        ("/vo/a", quota(Mode::Extensible, "cpus=9")),
        ("/vo/b", quota(Mode::Fixed, "cpus=12")),
    ]);
    let moved = settled(even, &[Some(Home { used: &[], waiting: &[("/vo/a", 1); 30] }), IDLE, IDLE]);
    assert_eq!(fill(&mut tree(moved, Account::default(), NOW), "/vo/a"), 21);
}

#[test]
fn a_month_is_as_long_as_the_calendar_says() {
    let (monthly, day) = (Quota { period: Quota::MONTH, ..Quota::NONE }, |days| Time(Span::days(days).0));
    // These days are 1 February, 29 February and 1 March of 2028.
    for time in [day(21215), day(21243) + Span::hours(23), day(21244) - Span(1)] {
        assert_eq!(monthly.period_around(time), day(21215)..day(21244));
    }
    assert_eq!(monthly.period_around(day(21244)), day(21244)..day(21275));
}

#[test]
fn a_keeper_stops_before_its_heir_begins_and_its_part_stays_set_aside() {
    let even = at_three_sites(&[("/vo", quota(Mode::Fixed, "cpus=12,cpu-hours=30"))]);
    let named = signed_next(&even, Some(("/vo", Change::NameHeir(SITES[1], Span::days(7)))), &[IDLE; 3], NOW);
    let promise = |version| Release { vo: VoId([0; 32]), version, issued: NOW, groups: vec![] };
    assert!(!may_sign(&named, Some(&promise(even.version)), NOW), "the heir has not heard of its place");
    assert!(may_sign(&named, Some(&promise(named.version)), NOW + Span::days(6)));
    let later = intertie_policy::recoverable_at(&named, NOW).unwrap();
    assert!(!may_sign(&named, Some(&promise(named.version)), later - Span::minutes(5)));

    let third = Release { issued: later, ..promise(named.version) };
    let mut charter = recover(&named, SITES[1], &[(SITES[2], &third)], later);
    let homes = [None, Some(Home { used: &[], waiting: &[("/vo", 1); 20] }), IDLE];
    for _ in 0..3 {
        charter = signed_next(&charter, None, &homes, later);
    }
    assert_eq!(caps(&charter), [0, 4, 4]);
    charter = signed_next(&charter, Some(("/vo", Change::Forget(SITES[0]))), &homes, later);
    assert_eq!(caps(&signed_next(&charter, None, &homes, later)), [0, 12, 0]);
    let held = charter.groups[0].allowances[0].held[Measure::CpuTime];
    assert_eq!(held, Span::hours(10).0, "the hours that it may have spent still count");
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
        ("/vo/a/x", &Change::SetFloor(Tally::ZERO), false),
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
