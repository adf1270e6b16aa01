//! A job's way through the queue at its home.

use intertie_core::command::{CreateVo, Govern, Resume, SetHeld};
use intertie_core::{DiskRoom, Drain, Event, Governor, JobState, Rejection};
use intertie_policy::Demand;
use intertie_protocol::{Change, Edit, Ending, Measure, Mode, Quota, RuleName, Span, Tally};

use crate::federation::{Federation, HOME, HOST, MOMENT, config};

#[test]
fn a_job_at_home_has_one_contract_with_the_site_itself() {
    let mut sites = Federation::line(&[1]);
    let job = sites.submit(|_| {});
    let contract = sites.start(HOME);
    sites.end(HOME, contract, Ending::Exited(0));
    sites.assert_done(job);
    let [only] = &sites.contracts(HOME)[..] else { panic!("it should have one contract") };
    assert!(only.consumer() == only.provider() && only.received.is_some());
}

#[test]
fn a_job_goes_to_a_partner_only_when_its_home_is_full() {
    let mut sites = Federation::line(&[1, 1]);
    let jobs = [(); 2].map(|()| sites.submit(|_| {}));
    assert_eq!([HOME, HOST].map(|site| sites.launches(site)[0].proposal.job), jobs);
}

#[test]
fn a_submission_that_is_repeated_makes_one_job_and_another_with_its_key_is_refused() {
    let mut sites = Federation::line(&[2]);
    let mut submission = sites.submission(HOME, |_| {});
    let job = sites.execute(HOME, submission.clone()).unwrap();
    assert_eq!(sites.execute(HOME, submission.clone()).unwrap(), job);
    submission.request.duration = Span::hours(1);
    assert!(matches!(sites.execute(HOME, submission), Err(Rejection::KeyReused(id)) if id == job));
    assert_eq!(sites.launches(HOME).len(), 1);
}

#[test]
fn a_job_that_no_site_could_serve_is_refused_with_each_sites_reason() {
    let mut sites = Federation::line(&[1, 2]);
    let refused = sites.try_submit(HOME, |request| request.demand = Demand::new(3, 1, None, 0));
    let Err(Rejection::Refused(refusals)) = refused else { panic!("{refused:?}") };
    assert_eq!(refusals.len(), 2);
    assert!(refusals.iter().all(|(_, refusal)| refusal.rule == RuleName::PoolSize));
}

#[test]
fn a_held_job_waits_for_its_release() {
    let mut sites = Federation::line(&[1]);
    let job = sites.submit(|request| request.hold = true);
    sites.wait(Span::hours(1));
    assert!(sites.launches(HOME).is_empty());
    sites.execute(HOME, SetHeld(job, false)).unwrap();
    assert_eq!(sites.launches(HOME).len(), 1);
}

#[test]
fn a_job_does_not_start_before_its_begin_time() {
    let mut sites = Federation::line(&[1]);
    let begin = sites.now + Span::hours(1);
    sites.submit(|request| request.begin = Some(begin));
    sites.wait(Span::hours(1) - MOMENT);
    assert!(sites.launches(HOME).is_empty());
    sites.wait(MOMENT);
    assert_eq!(sites.launches(HOME).len(), 1);
}

#[test]
fn a_job_waits_while_its_site_is_drained() {
    let mut sites = Federation::line(&[1]);
    sites.execute(HOME, Drain { pool: None, guests_only: false, window: None }).unwrap();
    let job = sites.submit(|_| {});
    assert!(sites.why_waiting(job).contains("site.drained") && sites.launches(HOME).is_empty());
    sites.execute(HOME, Resume::default());
    assert_eq!(sites.launches(HOME).len(), 1);
}

#[test]
fn a_job_that_finds_no_place_fails_after_the_longest_wait() {
    let mut sites = Federation::line(&[1]);
    sites.execute(HOME, Drain { pool: None, guests_only: false, window: None }).unwrap();
    let job = sites.submit(|_| {});
    sites.wait(Span::hours(4) - MOMENT);
    assert!(sites.job(job).is_live());
    sites.wait(MOMENT);
    assert!(sites.job(job).note.starts_with("it found no place within 4h"), "{}", sites.job(job).note);
    sites.assert_idle();
}

#[test]
fn a_job_waits_for_room_on_the_disk() {
    let mut sites = Federation::line(&[1]);
    sites.tell(HOME, Event::DiskRoom(DiskRoom { home: 1 << 20, ..DiskRoom::ENDLESS }));
    let job = sites.submit(|request| request.disk = Some(2 << 20));
    assert!(sites.why_waiting(job).contains("site.disk") && sites.launches(HOME).is_empty());
    sites.tell(HOME, Event::DiskRoom(DiskRoom::ENDLESS));
    sites.wait(Span::seconds(3));
    assert_eq!(sites.launches(HOME).len(), 1);
}

#[test]
fn a_job_that_needs_a_larger_allowance_and_a_busy_pool_gets_both_in_the_end() {
    let mut sites = Federation::line(&[4, 1]);
    let vo = sites
        .execute(HOME, CreateVo { name: "b".parse().unwrap(), user: "ada".into(), secret: [77; 32] })
        .unwrap();
    let quota = Quota { mode: Mode::Fixed, limit: Tally::parse("cpus=4").unwrap(), ..Quota::NONE };
    let changes = [Change::AddSite(sites.site(HOST).id()), Change::SetQuota(quota.into())];
    let edits = changes.map(|change| Edit { group: "/b".into(), change }).into();
    sites.execute(HOME, Govern { who: Governor { user: "ada".into(), is_admin: true }, vo, edits }).unwrap();
    let jobs: Vec<_> = (0..9)
        .map(|number| {
            sites.submit(|request| {
                request.demand = Demand::new(4, 1, None, 0);
                if number == 1 {
                    (request.vo, request.group, request.user) = (vo, "/b".into(), "ada".into());
                }
            })
        })
        .collect();
    // Each job runs for longer than the keeper leaves an idle site a larger allowance.
    let mut started = 0;
    while !sites.job(jobs[1]).is_running() {
        let contract = sites.start(HOME);
        started += 1;
        assert!(started <= 5, "it has been overtaken {started} times");
        sites.wait(Span::seconds(40));
        if !sites.job(jobs[1]).is_running() {
            sites.end(HOME, contract, Ending::Exited(0));
        }
    }
}

#[test]
fn a_job_that_its_quota_blocks_starts_when_another_has_ended() {
    let mut sites = Federation::line(&[4]);
    let limit = Tally::from_fn(|measure| if measure == Measure::Cpus { 1 } else { u64::MAX });
    let quota = Quota { mode: Mode::Fixed, limit, ..Quota::NONE };
    let request = sites.submission(HOME, |_| {}).request;
    let (who, change) = (Governor { user: "ada".into(), is_admin: true }, Change::SetQuota(quota.into()));
    sites
        .execute(HOME, Govern { who, vo: request.vo, edits: vec![Edit { group: request.group, change }] })
        .unwrap();
    let [_, blocked] = [(); 2].map(|()| sites.submit(|_| {}));
    let first = sites.start(HOME);
    assert!(sites.why_waiting(blocked).contains("quota."), "{}", sites.why_waiting(blocked));
    sites.end(HOME, first, Ending::Exited(0));
    assert_eq!(sites.launches(HOME)[0].proposal.job, blocked);
}

#[test]
fn a_job_that_was_not_started_gets_another_attempt() {
    let mut sites = Federation::line(&[1]);
    let job = sites.submit(|_| {});
    let first = sites.launched(HOME);
    sites.end(HOME, first, Ending::NotStarted);
    assert_eq!((sites.job(job).state, sites.job(job).setbacks), (JobState::Waiting, 1));
    sites.wait(Span::seconds(2));
    assert_eq!(sites.launches(HOME)[0].proposal.attempt, 2);
}

#[test]
fn a_job_that_never_starts_fails_after_twenty_setbacks() {
    let mut sites = Federation::line(&[1]);
    let job = sites.submit(|_| {});
    for _ in 0..21 {
        let contract = sites.launched(HOME);
        sites.end(HOME, contract, Ending::NotStarted);
        sites.wait(Span::minutes(1));
    }
    assert!(sites.job(job).note.starts_with("it did not start in 20 attempts"));
    sites.assert_idle();
}

#[test]
fn only_a_job_that_may_be_rerun_starts_again_after_it_was_lost() {
    for rerun in [false, true] {
        let mut sites = Federation::line(&[1]);
        let job = sites.submit(|request| request.rerun = rerun);
        let contract = sites.start(HOME);
        sites.end(HOME, contract, Ending::Lost);
        sites.wait(Span::minutes(1));
        assert_eq!((sites.launches(HOME).len(), sites.job(job).is_live()), (rerun.into(), rerun));
    }
}

#[test]
fn any_number_of_jobs_that_wait_for_gpu_quota_keep_no_job_without_gpus_waiting() {
    let mut site = config(8);
    (site.pools[0].node.gpus, site.plan_depth) = (4, 2);
    let mut sites = Federation::line_of(vec![site]);
    let limit = Tally::from_fn(|measure| if measure == Measure::Gpus { 1 } else { u64::MAX });
    let quota = Quota { mode: Mode::Fixed, limit, ..Quota::NONE };
    let request = sites.submission(HOME, |_| {}).request;
    let (who, change) = (Governor { user: "ada".into(), is_admin: true }, Change::SetQuota(quota.into()));
    sites
        .execute(HOME, Govern { who, vo: request.vo, edits: vec![Edit { group: request.group, change }] })
        .unwrap();
    for _ in 0..6 {
        sites.submit(|request| request.demand = intertie_policy::Demand::new(1, 1, None, 1));
    }
    sites.start(HOME);
    let plain = sites.submit(|_| {});
    assert_eq!(sites.launches(HOME)[0].proposal.job, plain);
}

#[test]
fn no_start_is_promised_behind_jobs_that_have_no_place_in_the_plan() {
    let mut sites = Federation::line_of(vec![intertie_core::SiteConfig { plan_depth: 2, ..config(1) }]);
    let outlook = |sites: &mut Federation| {
        sites.submit(|_| {});
        let request = sites.submission(HOME, |_| {}).request;
        match sites.execute(HOME, intertie_core::command::Explain(request)).unwrap().remove(0).1 {
            intertie_core::Verdict::Known(Some(refusal)) => refusal.outlook,
            _ => panic!("the site is full"),
        }
    };
    let outlooks =
        [(); 4].map(|()| matches!(outlook(&mut sites), intertie_protocol::Outlook::Later(Some(_))));
    assert_eq!(outlooks, [true, true, true, false]);
}
