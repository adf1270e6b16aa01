//! Each state of a consumed contract: how it is left, and what its deadline does.

use intertie_core::command::Cancel;
use intertie_core::{Arrival, Event, JobState, Output};
use intertie_protocol::{Ending, Hash, JobId, Message, Outcome, Span};

use crate::federation::{FILE, Federation, HOME, HOST, MOMENT, SURELY_OVER, is_want};

/// A job that has ended at the host, and whose file is still there.
fn collecting() -> (Federation, JobId, Hash) {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.tell(
        HOST,
        Event::Ended(contract, Outcome { stdout: Some(FILE), ..sites.outcome(Ending::Exited(0)) }),
    );
    (sites, job, contract)
}

#[test]
fn a_proposal_is_not_stored_and_is_given_up_after_ten_seconds() {
    let mut sites = Federation::line(&[0, 1]);
    sites.loses = |_, message| matches!(message, Message::Propose { .. });
    let job = sites.submit(|_| {});
    sites.wait(Span::seconds(9));
    assert_eq!(sites.why_waiting(job), "offered to south");
    assert!(sites.contracts(HOME).is_empty());
    sites.loses = |_, _| true;
    sites.wait(MOMENT);
    assert!(sites.why_waiting(job).contains("site.silent"), "{}", sites.why_waiting(job));
}

#[test]
fn a_contract_that_is_granted_for_a_cancelled_job_is_let_go() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|request| request.inputs = Some(FILE));
    sites.execute(HOME, Cancel(job));
    assert_eq!(sites.first_outcome(HOST).unwrap().ending, Ending::NotStarted);
    assert!(sites.contracts(HOME)[0].permit.is_none());
    sites.assert_idle();
}

#[test]
fn a_permit_that_is_lost_is_sent_again() {
    let mut sites = Federation::line(&[0, 1]);
    sites.loses = |_, message| is_want(message);
    sites.submit(|_| {});
    assert!(sites.contracts(HOME)[0].permit.is_some() && sites.launches(HOST).is_empty());
    sites.loses = |_, _| false;
    sites.wait(Span::seconds(2));
    assert_eq!(sites.launched(HOST), sites.contracts(HOME)[0].id());
}

#[test]
fn a_host_that_ignores_permits_is_left_alone() {
    let mut sites = Federation::line(&[0, 1]);
    sites.loses = |_, message| is_want(message);
    sites.submit(|_| {});
    sites.wait(Span::seconds(10));
    assert_eq!(sites.site(HOME).backed_off_until(sites.site(HOST).id()), None);
    sites.wait(Span::seconds(5));
    assert!(sites.site(HOME).backed_off_until(sites.site(HOST).id()).is_some());
}

#[test]
fn a_job_without_a_receipt_is_lost_and_is_not_placed_again() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|_| {});
    sites.start(HOST);
    sites.wait(SURELY_OVER - MOMENT);
    assert!(sites.job(job).is_running());
    sites.wait(MOMENT);
    assert!(matches!(sites.job(job).state, JobState::Lost(_)));
    assert_eq!(sites.job(job).note, "south sent no receipt in time; it may have run");
    sites.wait(Span::hours(1));
    assert_eq!(sites.contracts(HOME).len(), 1);
}

#[test]
fn a_late_receipt_replaces_the_verdict_of_lost() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.loses = |_, _| true;
    sites.end(HOST, contract, Ending::Exited(0));
    sites.wait(SURELY_OVER);
    assert!(matches!(sites.job(job).state, JobState::Lost(_)));
    sites.loses = |_, _| false;
    sites.wait(Span::minutes(1));
    sites.assert_done(job);
}

#[test]
fn the_files_of_an_attempt_are_dropped_only_if_another_takes_its_place() {
    for (rerun, is_late) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut sites = Federation::line(&[0, 1]);
        sites.submit(|request| request.rerun = rerun);
        let contract = sites.start(HOST);
        if is_late {
            sites.loses = |_, _| true;
        }
        sites.tell(
            HOST,
            Event::Ended(contract, Outcome { stdout: Some(FILE), ..sites.outcome(Ending::Lost) }),
        );
        if is_late {
            sites.wait(SURELY_OVER);
            sites.loses = |_, _| false;
            sites.wait(Span::minutes(1));
        }
        sites.tell(HOME, Event::Collected(contract, Ok(Arrival::default())));
        // A host that has lost a job is left alone for a while.
        sites.wait(Span::minutes(10));
        let dropped = sites.count(HOME, |output| matches!(output, Output::DropResults { .. }));
        assert_eq!(dropped, usize::from(rerun), "rerun: {rerun}, late: {is_late}");
    }
}

#[test]
fn a_job_is_not_over_until_its_files_are_home() {
    let (mut sites, job, contract) = collecting();
    assert_eq!(sites.count(HOME, |output| matches!(output, Output::Collect { .. })), 1);
    assert_eq!(sites.why_waiting(job), "fetching its files from south");
    assert!(sites.contracts(HOST)[0].received.is_none());
    sites.tell(HOME, Event::Collected(contract, Ok(Arrival::default())));
    sites.assert_done(job);
}

#[test]
fn files_that_never_come_fail_the_job_when_the_host_gives_them_up() {
    let (mut sites, job, _) = collecting();
    sites.tell(HOST, Event::Disconnected(sites.site(HOME).id()));
    sites.tell(HOME, Event::Disconnected(sites.site(HOST).id()));
    sites.wait(Span::days(7) - MOMENT);
    assert!(sites.job(job).is_live());
    sites.wait(MOMENT);
    assert!(matches!(sites.job(job).state, JobState::Failed(_)));
    assert_eq!(sites.job(job).note, "its files could not be fetched while they were kept");
}

#[test]
fn a_cancel_gives_up_only_results_that_lack_room() {
    let (mut sites, job, contract) = collecting();
    sites.execute(HOME, Cancel(job));
    assert!(sites.job(job).is_live());
    sites.tell(HOME, Event::Stalled(contract, "the disk is full".into()));
    assert!(matches!(sites.job(job).state, JobState::Cancelled(_)));
    assert_eq!(sites.job(job).note, "its results were given up, since the disk is full");
    sites.assert_idle();
}
