//! What goes on after a restart, a reload and a restore.

use intertie_core::command::{Import, Reload};
use intertie_core::{Event, JobState, Output};
use intertie_protocol::{Ending, Message, Outcome, Span};

use crate::federation::{FILE, Federation, HOME, HOST, MOMENT, config, is_want};

#[test]
fn a_host_that_restarts_asks_its_backend_about_the_same_launch() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.restart(HOST);
    assert_eq!(sites.launched(HOST), contract);
    sites.end(HOST, contract, Ending::Exited(0));
    sites.assert_done(job);
}

#[test]
fn a_home_that_restarts_sends_its_permit_again() {
    let mut sites = Federation::line(&[0, 1]);
    sites.loses = |_, message| is_want(message);
    sites.submit(|_| {});
    sites.loses = |_, _| false;
    sites.restart(HOME);
    assert_eq!(sites.launches(HOST)[0].task.command, ["true"]);
    assert_eq!(sites.contracts(HOST).len(), 1);
}

#[test]
fn a_home_that_restarts_goes_on_collecting() {
    let mut sites = Federation::line(&[0, 1]);
    sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.tell(
        HOST,
        Event::Ended(contract, Outcome { stdout: Some(FILE), ..sites.outcome(Ending::Exited(0)) }),
    );
    sites.restart(HOME);
    assert_eq!(sites.count(HOME, |output| matches!(output, Output::Collect { .. })), 1);
}

#[test]
fn a_guest_that_has_not_started_loses_its_place_when_its_pool_goes() {
    let mut sites = Federation::line(&[0, 1]);
    sites.submit(|request| request.inputs = Some(FILE));
    sites.restart_with(HOST, config(0));
    assert!(sites.first_outcome(HOME).unwrap().note.starts_with("it lost its place in a restart or reload"));
}

#[test]
fn a_running_job_still_counts_after_its_pool_is_renamed() {
    let mut sites = Federation::line(&[1]);
    sites.submit(|_| {});
    let (contract, mut renamed) = (sites.start(HOME), config(1));
    renamed.pools[0].name = "other".parse().unwrap();
    sites.execute(HOME, Reload(renamed));
    sites.submit(|_| {});
    assert!(sites.launches(HOME).is_empty());
    sites.end(HOME, contract, Ending::Exited(0));
    assert_eq!(sites.launches(HOME).len(), 1);
}

#[test]
fn a_job_that_waited_in_a_backup_is_lost_and_does_not_run() {
    let mut sites = Federation::line(&[1]);
    let begin = sites.now + MOMENT;
    let job = sites.submit(|request| request.begin = Some(begin));
    sites.restore(HOME, sites.back_up(HOME));
    sites.wait(Span::minutes(1));
    assert!(matches!(sites.job(job).state, JobState::Lost(_)) && sites.launches(HOME).is_empty());
}

#[test]
fn a_restored_home_takes_back_a_job_that_it_has_no_record_of() {
    let mut sites = Federation::line(&[0, 1]);
    let backup = sites.back_up(HOME);
    let job = sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.restore(HOME, backup);
    assert!(sites.job(job).is_running());
    sites.end(HOST, contract, Ending::Exited(0));
    sites.assert_done(job);
    assert_eq!(sites.contracts(HOME), sites.contracts(HOST));
}

#[test]
fn a_restored_host_signs_nothing_until_it_has_heard_its_partner() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.loses = |_, message| matches!(message, Message::Recollection(_));
    sites.restore(HOST, sites.back_up(HOST));
    assert!(sites.launches(HOST)[0].is_doubted);
    sites.end(HOST, contract, Ending::Exited(0));
    assert!(sites.first_outcome(HOST).is_none());
    sites.loses = |_, _| false;
    sites.wait(Span::seconds(5));
    assert_eq!(sites.launched(HOST), contract);
    sites.end(HOST, contract, Ending::Exited(0));
    sites.assert_done(job);
}

#[test]
fn a_site_that_is_shown_its_own_lost_signature_knows_that_it_was_rolled_back() {
    let mut sites = Federation::line(&[0, 1]);
    let backup = sites.back_up(HOST);
    sites.submit(|_| {});
    sites.start(HOST);
    sites.roll_back(HOST, backup);
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::RolledBack(..))), 1);
}

#[test]
fn an_agreement_that_is_known_only_from_an_imported_ledger_leads_nowhere_until_the_partner_is_heard() {
    let mut sites = Federation::line(&[0, 1]);
    sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.end(HOST, contract, Ending::Exited(0));
    let evidence = sites.site(HOST).evidence(contract).unwrap();
    sites.loses = |_, _| true;
    sites.restore(HOME, Default::default());
    assert_eq!(sites.execute(HOME, Import(vec![evidence])).unwrap(), 1);
    assert!(sites.try_submit(HOME, |_| {}).is_err());
    sites.loses = |_, _| false;
    sites.link(HOME, HOST);
    sites.wait(Span::seconds(5));
    let job = sites.submit(|_| {});
    assert_eq!(sites.launches(HOST)[0].proposal.job, job);
}

#[test]
fn an_imported_agreement_still_lends_after_a_restart_before_the_partner_is_heard() {
    let mut sites = Federation::line(&[0, 1]);
    sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.end(HOST, contract, Ending::Exited(0));
    let evidence = sites.site(HOME).evidence(contract).unwrap();
    sites.loses = |_, _| true;
    sites.restore(HOST, Default::default());
    assert_eq!(sites.execute(HOST, Import(vec![evidence])).unwrap(), 1);
    sites.restart(HOST);
    sites.loses = |_, _| false;
    sites.link(HOME, HOST);
    sites.wait(Span::seconds(5));
    let job = sites.submit(|_| {});
    assert_eq!(sites.launches(HOST)[0].proposal.job, job);
}
