//! Reservations and split jobs, at their home and at their hosts.

use intertie_core::command::{Cancel, ReleaseCluster, Resize};
use intertie_core::{CoallocationSpec, Event, JobState, Output, Profile, Reserve, Resizing, Stage};
use intertie_policy::Demand;
use intertie_protocol::{Ending, JobId, Message, Span};

use crate::federation::{DURATION, Federation, HOME, HOST, MOMENT, config, is_want};

const LEAD: Span = Span::minutes(5);

fn reserve(sites: &mut Federation, profile: Option<&str>) -> JobId {
    let (from, profile) = (sites.now + LEAD, profile.map(|name| name.parse().unwrap()));
    let reserve = Reserve { from, by: from, profile, is_shared: false, sublease: None };
    sites.submit(|request| {
        request.coallocation = Some(CoallocationSpec { reserve: Some(reserve), ..Default::default() }.into())
    })
}

fn split(sites: &mut Federation) -> JobId {
    sites.submit(|request| {
        request.demand = Demand::new(2, 1, None, 0);
        request.coallocation = Some(CoallocationSpec { is_split: true, ..Default::default() }.into());
    })
}

fn stage(sites: &Federation) -> Option<Stage> {
    sites.site(HOST).reservations().next().map(|reservation| reservation.stage.clone())
}

/// A reservation with a profile, whose set-up has just been asked for.
fn setting_up() -> (Federation, JobId, intertie_protocol::Hash) {
    let mut host = config(1);
    let (attributes, vos, sites, users, charges, extras, hooks) = Default::default();
    let (name, setup, teardown) = ("private".parse().unwrap(), Span::minutes(1), Span::minutes(1));
    host.profiles.push(Profile {
        name,
        setup,
        teardown,
        attributes,
        vos,
        sites,
        users,
        charges,
        extras,
        hooks,
    });
    let mut sites = Federation::line_of(vec![config(0), host]);
    let job = reserve(&mut sites, Some("private"));
    sites.wait(LEAD - setup);
    let id = sites
        .take(HOST, |output| if let Output::SetUp(one) = output { Some(one.id) } else { None })
        .remove(0);
    (sites, job, id)
}

#[test]
fn a_reservation_is_booked_opens_and_elapses() {
    let mut sites = Federation::line(&[0, 1]);
    let job = reserve(&mut sites, None);
    assert_eq!(sites.count(HOME, |output| matches!(output, Output::Booked(_, Ok(())))), 1);
    assert_eq!(stage(&sites), Some(Stage::Booked));
    sites.wait(LEAD);
    assert_eq!(stage(&sites), Some(Stage::Open));
    sites.wait(DURATION);
    assert_eq!(sites.first_outcome(HOME).unwrap().ending, Ending::Elapsed);
    sites.assert_done(job);
}

#[test]
fn a_reservation_at_home_goes_the_same_way() {
    let mut sites = Federation::line(&[1]);
    let job = reserve(&mut sites, None);
    sites.restart(HOME);
    assert!(sites.job(job).is_confirmed());
    sites.wait(LEAD + DURATION);
    sites.assert_done(job);
}

#[test]
fn a_second_reservation_of_the_same_node_is_refused_at_once() {
    let mut sites = Federation::line(&[0, 1]);
    let [first, second] = [(); 2].map(|()| reserve(&mut sites, None));
    assert!(sites.job(first).is_confirmed() && matches!(sites.job(second).state, JobState::Failed(_)));
}

#[test]
fn a_reservation_whose_permit_is_not_acknowledged_is_called_off() {
    let mut sites = Federation::line(&[0, 1]);
    sites.loses = |_, message| is_want(message);
    let job = reserve(&mut sites, None);
    sites.wait(Span::seconds(30));
    assert_eq!(sites.job(job).note, "south did not acknowledge its part in time");
    sites.loses = |_, _| false;
    sites.wait(Span::minutes(1));
    assert!(matches!(sites.job(job).state, JobState::Failed(_)));
    sites.assert_idle();
}

#[test]
fn a_longer_reservation_is_a_new_contract_that_replaces_the_old() {
    let mut sites = Federation::line(&[0, 1]);
    let job = reserve(&mut sites, None);
    sites.wait(LEAD);
    sites.execute(HOME, Resize(job, Resizing::Longer(DURATION))).unwrap();
    assert_eq!(sites.first_outcome(HOME).unwrap().ending, Ending::Amended);
    sites.wait(DURATION * 2 - MOMENT);
    assert_eq!(stage(&sites), Some(Stage::Open));
    sites.wait(MOMENT);
    sites.assert_done(job);
}

#[test]
fn a_cancelled_reservation_closes_only_when_the_job_in_it_has_ended() {
    let mut sites = Federation::line(&[0, 1]);
    let reservation = reserve(&mut sites, None);
    sites.wait(LEAD);
    let job = sites.submit(|request| {
        request.duration = Span::minutes(1);
        request.coallocation =
            Some(CoallocationSpec { within: Some(reservation), ..Default::default() }.into());
    });
    let contract = sites.start(HOST);
    sites.execute(HOME, Cancel(reservation));
    assert!(matches!(stage(&sites), Some(Stage::Closing { .. })));
    sites.end(HOST, contract, Ending::Cancelled);
    assert!(sites.job(job).note.contains("its reservation is over"));
    sites.assert_idle();
}

#[test]
fn a_cluster_is_set_up_before_its_start_and_torn_down_after_its_end() {
    let (mut sites, job, id) = setting_up();
    sites.tell(HOST, Event::SetUp(id, Ok(())));
    assert_eq!(stage(&sites), Some(Stage::Ready));
    sites.wait(Span::minutes(1) + DURATION);
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::TearDown(_))), 1);
    sites.tell(HOST, Event::TornDown(id, Ok(())));
    sites.assert_done(job);
}

#[test]
fn a_set_up_that_never_reports_is_torn_down_all_the_same() {
    let (mut sites, job, _) = setting_up();
    sites.wait(Span::minutes(2));
    assert!(
        sites.job(job).note.contains("its set-up failed: it did not report in time"),
        "{}",
        sites.job(job).note
    );
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::TearDown(_))), 1);
}

#[test]
fn the_nodes_of_a_failed_teardown_are_held_back_until_the_admin_releases_them() {
    let (mut sites, _, id) = setting_up();
    sites.tell(HOST, Event::SetUp(id, Err("no such bridge".into())));
    sites.tell(HOST, Event::TornDown(id, Err("the bridge is busy".into())));
    sites.try_submit(HOST, |_| {}).unwrap();
    sites.wait(Span::hours(1));
    assert!(sites.launches(HOST).is_empty());
    sites.execute(HOST, ReleaseCluster { id, is_clean: true }).unwrap();
    assert_eq!(sites.launches(HOST).len(), 1);
}

#[test]
fn the_parts_of_a_split_job_start_together() {
    let mut sites = Federation::line(&[1, 1]);
    let job = split(&mut sites);
    let start = sites.job(job).parts().next().unwrap().start;
    sites.wait(start - sites.now - Span(1));
    assert!(sites.launches(HOME).is_empty() && sites.launches(HOST).is_empty());
    sites.wait(Span(1));
    for (site, contract) in [HOME, HOST].map(|site| (site, sites.start(site))) {
        sites.end(site, contract, Ending::Exited(0));
    }
    sites.assert_done(job);
}

#[test]
fn no_part_of_a_split_job_gets_a_permit_while_another_is_unanswered() {
    let mut sites = Federation::line(&[1, 1]);
    sites.loses = |_, message| matches!(message, Message::Propose { .. });
    let job = split(&mut sites);
    sites.wait(Span::minutes(1));
    let tries = sites.contracts(HOME);
    assert!(tries.len() > 1 && tries.iter().all(|contract| contract.permit.is_none()));
    sites.execute(HOME, Cancel(job));
    sites.assert_idle();
}
