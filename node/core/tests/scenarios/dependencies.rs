//! Jobs that wait for other jobs.

use intertie_core::command::Cancel;
use intertie_core::{Condition, Dependency, Event, Gathered, JobState, Output, Rejection, Request};
use intertie_protocol::{Ending, JobId, Span};

use crate::federation::{FILE, Federation, HOME, HOST, MOMENT, SURELY_OVER};

fn after(conditions: &[Condition]) -> impl FnOnce(&mut Request) + use<> {
    let dependency = Dependency { conditions: conditions.into(), ..Dependency::default() };
    |request| request.dependency = Some(dependency.into())
}

fn launched(sites: &mut Federation) -> Vec<JobId> {
    sites.wait(MOMENT);
    sites.launches(HOST).iter().map(|launch| launch.proposal.job).collect()
}

#[test]
fn each_condition_starts_or_ends_its_job_as_the_parent_has_ended_even_across_a_restart() {
    for (ending, runs) in [(Ending::Exited(0), [true, true, false]), (Ending::Exited(1), [false, true, true])]
    {
        let mut sites = Federation::line(&[0, 4]);
        let parent = sites.submit(|_| {});
        let contract = sites.start(HOST);
        let children = [Condition::Succeeded, Condition::Ended, Condition::Failed]
            .map(|kind| sites.submit(after(&[kind(parent)])));
        sites.restart(HOME);
        assert!(launched(&mut sites).is_empty() && sites.why_waiting(children[0]).contains("to succeed"));
        sites.end(HOST, contract, ending);
        let started = launched(&mut sites);
        assert_eq!(children.map(|child| started.contains(&child)), runs);
        let given_up = sites.job(children[runs.iter().position(|runs| !runs).unwrap()]);
        assert!(matches!(given_up.state, JobState::Cancelled(_)) && given_up.note.contains(&parent.short()));
    }
}

#[test]
fn a_dependency_that_has_failed_already_is_refused_and_one_that_fails_later_ends_the_whole_chain() {
    let mut sites = Federation::line(&[0, 1]);
    let first = sites.submit(|request| request.hold = true);
    let last = (0..3).fold(first, |parent, _| sites.submit(after(&[Condition::Succeeded(parent)])));
    sites.execute(HOME, Cancel(first));
    assert!(sites.job(last).note.starts_with("its dependency can never be met"));
    assert!(matches!(
        sites.try_submit(HOME, after(&[Condition::Succeeded(first)])),
        Err(Rejection::Refused(_))
    ));
    sites.assert_idle();
}

#[test]
fn one_of_several_conditions_is_enough_where_the_user_says_so() {
    let mut sites = Federation::line(&[0, 4]);
    let parents = [(); 2].map(|()| (sites.submit(|_| {}), sites.start(HOST)));
    let dependency = Dependency {
        conditions: parents.map(|(id, _)| Condition::Succeeded(id)).into(),
        is_any: true,
        sources: vec![],
    };
    let child = sites.submit(|request| request.dependency = Some(dependency.into()));
    sites.end(HOST, parents[0].1, Ending::Exited(1));
    assert!(launched(&mut sites).is_empty() && sites.job(child).is_live());
    sites.end(HOST, parents[1].1, Ending::Exited(0));
    assert_eq!(launched(&mut sites), [child]);
}

#[test]
fn a_lost_parent_decides_nothing_until_its_receipt_has_come() {
    let mut sites = Federation::line(&[0, 2]);
    let parent = sites.submit(|_| {});
    let contract = sites.start(HOST);
    let [good, bad] =
        [Condition::Succeeded, Condition::Failed].map(|kind| sites.submit(after(&[kind(parent)])));
    sites.loses = |_, _| true;
    sites.end(HOST, contract, Ending::Exited(0));
    sites.wait(SURELY_OVER);
    assert!(
        sites.why_waiting(good).contains("may yet turn out done")
            && sites.why_waiting(bad).contains("to fail")
    );
    sites.loses = |_, _| false;
    sites.wait(Span::minutes(6));
    assert!(matches!(sites.job(bad).state, JobState::Cancelled(_)) && sites.job(good).attempt.is_some());
}

#[test]
fn the_wait_for_a_parent_that_is_live_has_no_limit() {
    let mut sites = Federation::line(&[0, 1]);
    let begin = sites.now + sites.site(HOME).config().longest_wait * 2;
    let parent = sites.submit(|request| request.begin = Some(begin));
    let child = sites.submit(after(&[Condition::Started(parent, Span::minutes(2))]));
    sites.wait(begin - sites.now);
    let contract = sites.start(HOST);
    sites.end(HOST, contract, Ending::Exited(1));
    sites.wait(Span::minutes(2) - MOMENT * 2);
    assert!(launched(&mut sites).is_empty());
    assert_eq!(launched(&mut sites), [child]);
}

#[test]
fn a_singleton_waits_for_every_earlier_job_of_its_name() {
    let mut sites = Federation::line(&[0, 4]);
    let named = |sites: &mut Federation| {
        sites.submit(|request| {
            request.name = Some("step".into());
            after(&[Condition::Singleton])(request)
        })
    };
    let [_, second, third] = [(); 3].map(|()| named(&mut sites));
    let contract = sites.start(HOST);
    sites.execute(HOME, Cancel(second));
    assert!(launched(&mut sites).is_empty());
    sites.end(HOST, contract, Ending::Exited(1));
    assert_eq!(launched(&mut sites), [third]);
}

#[test]
fn each_task_waits_only_for_the_parents_task_of_its_index() {
    let mut sites = Federation::line(&[0, 8]);
    let parent = sites.array(3, |_, _, _| {});
    let child = sites.array(3, |request, _, _| after(&[Condition::Corresponding(parent)])(request));
    sites.wait(MOMENT);
    let mut running = sites.launches(HOST);
    running.sort_by_key(|launch| launch.proposal.job);
    sites.end(HOST, running[1].proposal.id(), Ending::Exited(0));
    sites.end(HOST, running[2].proposal.id(), Ending::Exited(1));
    assert_eq!(launched(&mut sites), [sites.task(child, 1)]);
    assert!(
        matches!(sites.job(sites.task(child, 2)).state, JobState::Cancelled(_))
            && sites.job(sites.task(child, 0)).is_live()
    );
}

#[test]
fn a_job_is_placed_only_once_its_parents_results_are_among_its_inputs() {
    let mut sites = Federation::line(&[0, 1]);
    let parent = sites.submit(|_| {});
    let contract = sites.start(HOST);
    let dependency =
        Dependency { conditions: vec![Condition::Succeeded(parent)], is_any: false, sources: vec![parent] };
    let child = sites.submit(|request| request.dependency = Some(dependency.into()));
    sites.end(HOST, contract, Ending::Exited(0));
    sites.restart(HOME);
    assert_eq!(
        (sites.count(HOME, |output| matches!(output, Output::Gather(_))), sites.contracts(HOME).len()),
        (1, 1)
    );
    sites.tell(HOME, Event::Gathered(child, Ok(Gathered { inputs: Some(FILE), has_links: false })));
    sites.wait(MOMENT);
    assert_eq!(
        sites.count(HOST, |output| matches!(output, Output::Stage(one) if one.luggage().eq([FILE]))),
        1
    );
}

#[test]
fn an_array_whose_task_is_lost_for_good_ends_the_jobs_that_need_it_at_once() {
    let mut sites = Federation::line(&[0, 1]);
    let parent = sites.array(1, |_, _, _| {});
    let contract = sites.start(HOST);
    let child = sites.submit(after(&[Condition::Succeeded(parent)]));
    sites.end(HOST, contract, Ending::Lost);
    assert!(sites.job(child).note.contains("can never be met"));
    assert!(sites.execute(HOME, intertie_core::command::Retry { job: child, only_failed: true }).is_err());
}
