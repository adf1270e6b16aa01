//! Scripts that are written by hand, for faults that only one seed in thousands would meet.

use intertie_core::{CoallocationSpec, Reserve};
use intertie_protocol::{Change, Measure, Mode, Queue, Quota, Span, Tally};
use intertie_sim::START;
use intertie_sim::faults::{Act, Mishap, Script, at, named, vo};

#[test]
fn a_site_in_between_grants_nothing_if_its_disk_fills_while_it_asks_the_next() {
    for half_seconds in 0..12 {
        let mut script = Script::line(&[0, 0, 1]);
        script.submit(at(100), 0, (1, at(10)), |request| request.transit = true);
        script.acts.push((at(100) + Span(500 * half_seconds), Act::Mishap(1, Mishap::DiskLow(true))));
        script.acts.push((at(200), Act::Mishap(1, Mishap::DiskLow(false))));
        assert_eq!(script.keeps_the_promises(0).count("STARTS"), 1);
    }
}

#[test]
fn quota_that_was_reclaimed_goes_to_its_own_group_and_not_to_another_borrower() {
    let mut script = Script::line(&[0, 8]);
    let cpus = |cpus| Tally::from_fn(|measure| if measure == Measure::Cpus { cpus } else { u64::MAX });
    script.acts.insert(0, (Span::ZERO, Act::Found));
    for (group, mode, own) in [
        ("/atlas", Mode::Fixed, 2),
        ("/atlas/owner", Mode::Fixed, 2),
        ("/atlas/a", Mode::Extensible, 0),
        ("/atlas/b", Mode::Extensible, 0),
    ] {
        let (limit, borrow, lend) = (cpus(own), cpus(u64::MAX), cpus(u64::MAX));
        let quota = Change::SetQuota(Box::new(Quota { mode, limit, borrow, lend, period: Span::hours(1) }));
        script.acts.push((at(1), Act::Govern(0, group, quota)));
    }
    // The owner has used most, so fair share puts it last.
    for (when, group, seconds) in
        [(100, "owner", 900), (1100, "a", 600), (1110, "b", 600), (1130, "owner", 10)]
    {
        script.submit(at(when), 0, (2, at(seconds)), |request| {
            (request.vo, request.group, request.rerun) = (vo(), format!("/atlas/{group}"), true)
        });
    }
    let verdict = script.keeps_the_promises(0);
    // Each job starts once, and the borrower that was ended starts again.
    assert_eq!([verdict.count("STARTS"), verdict.count("receipt NotStarted")], [5, 0]);
}

#[test]
fn a_restored_host_leaves_no_folder_of_a_job_that_was_settled_meanwhile() {
    for seed in 0..60 {
        let mut script = Script::line(&[0, 1]);
        (script.plans[1].slowness, script.wire.latency, script.has_restores) = (at(4), Span(10), true);
        script.submit(at(100), 0, (1, at(10)), |_| {});
        script.acts.push((at(100 + seed % 20), Act::Mishap(1, Mishap::BackUp)));
        script.acts.push((at(300), Act::Mishap(1, Mishap::Restore)));
        assert_eq!(script.keeps_the_promises(seed).count("STARTS"), 1);
    }
}

#[test]
fn a_firm_guest_whose_nodes_are_held_back_keeps_no_other_job_waiting() {
    for second in (100..160).step_by(20) {
        let mut script = Script::line(&[0, 4]);
        let host = &mut script.plans[1];
        host.queue = Some(Queue { reserves: true, spans: true, spans_confined: true });
        host.policy.pools[0].queue = host.queue;
        (script.weather.failing_hooks, script.wire.latency) = (1.0, Span(10));
        let (from, profile) = (START + at(200), Some(named("private")));
        let reserve = Some(Reserve { from, by: from, profile, is_shared: false, sublease: None });
        let joint = CoallocationSpec { reserve, ..CoallocationSpec::default() };
        script.submit(at(60), 1, (2, at(5)), |request| request.coallocation = Some(joint.clone().into()));
        let south = Some(script.plans[1].id());
        script
            .submit(at(second), 0, (4, at(100)), |request| (request.at, request.traits.firm) = (south, true));
        script.submit(at(second + 10), 0, (2, at(200)), |request| request.at = south);
        let verdict = script.keeps_the_promises(second);
        assert!(verdict.count("held back after a failed teardown") > 0);
        assert_eq!(verdict.count("not free within its start window"), 0);
    }
}

#[test]
fn a_guest_whose_launch_a_crash_has_cut_off_does_not_start_after_its_booking() {
    let mut lapsed = 0;
    for tenths in 0..60 {
        let mut script = Script::line(&[0, 1]);
        script.plans[1].slowness = at(4);
        script.submit(at(50), 1, (1, at(100)), |_| {});
        script.submit(at(60), 0, (1, at(300)), |_| {});
        script.submit(at(100), 1, (1, at(10)), |_| {});
        script.acts.push((at(154) + Span(100 * tenths), Act::Kill(1)));
        script.acts.push((at(560), Act::Start(1, None)));
        lapsed += script.keeps_the_promises(tenths).count("nodes [0], receipt NotStarted");
    }
    assert!(lapsed > 0);
}

/// Under these seeds a revoked sublease is taken up just after its end, a partner is written off while it still owes results,
/// and a site's hours or its CPUs are wanted elsewhere while its job's proposal is on its way.
#[test]
fn the_seeds_that_draw_rare_races_keep_the_promises() {
    for seed in [30_000_104_461, 30_000_105_693, 30_000_116_787, 30_000_207_778] {
        assert_eq!(intertie_sim::faults::run(seed, false).broken, None, "{seed}");
    }
}
