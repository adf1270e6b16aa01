//! Each state of a provided contract: how it is left, and what its deadline does.

use intertie_core::command::{Cancel, End, TurnOut};
use intertie_core::{Event, JobState, Output};
use intertie_protocol::{Ending, Message, Outcome, Span};

use crate::federation::{FILE, Federation, HOME, HOST, MOMENT, PERMIT_TIME, SURELY_OVER, is_want};

#[test]
fn a_guest_goes_from_its_grant_to_a_receipt_that_both_sites_hold() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|_| {});
    let contract = sites.start(HOST);
    assert!(sites.job(job).is_running());
    sites.end(HOST, contract, Ending::Exited(0));
    sites.assert_done(job);
    assert_eq!(sites.contracts(HOME), sites.contracts(HOST));
    sites.site(HOST).evidence(contract).unwrap().verify().unwrap();
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::Purge(id) if *id == contract)), 1);
}

#[test]
fn a_guest_gets_no_permit_until_its_inputs_are_staged() {
    let mut sites = Federation::line(&[0, 1]);
    sites.submit(|request| request.inputs = Some(FILE));
    let staged = sites
        .take(HOST, |output| if let Output::Stage(proposal) = output { Some(proposal.id()) } else { None });
    sites.wait(Span::seconds(20));
    assert!(sites.contracts(HOME)[0].permit.is_none() && sites.launches(HOST).is_empty());
    sites.tell(HOST, Event::Staged(staged[0], Ok(())));
    assert_eq!(sites.launched(HOST), staged[0]);
}

#[test]
fn a_host_may_fetch_only_the_trees_of_its_own_open_contract() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|request| request.trees = vec![FILE]);
    let (id, [home, host]) = (sites.contracts(HOST)[0].id(), [HOME, HOST].map(|site| sites.site(site).id()));
    let given = |sites: &Federation, to, tree| sites.site(HOME).tree_for(to, id, tree).is_some();
    assert!(given(&sites, host, FILE.hash) && !given(&sites, host, id) && !given(&sites, home, FILE.hash));
    assert!(sites.launches(HOST).is_empty());
    sites.tell(HOST, Event::Staged(id, Ok(())));
    sites.start(HOST);
    sites.end(HOST, id, Ending::Exited(0));
    sites.assert_done(job);
    assert!(!given(&sites, host, FILE.hash));
}

#[test]
fn inputs_that_cannot_be_staged_end_the_contract_and_not_the_job() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|request| request.inputs = Some(FILE));
    sites.tell(HOST, Event::Staged(sites.contracts(HOST)[0].id(), Err("they are damaged".into())));
    let mut ended = sites.contracts(HOST).into_iter().filter_map(|contract| contract.receipt);
    assert!(
        ended.any(|receipt| receipt.outcome.ending == Ending::NotStarted
            && receipt.outcome.note == "they are damaged")
    );
    assert_eq!((sites.job(job).state, sites.job(job).setbacks), (JobState::Waiting, 0));
}

#[test]
fn staging_is_abandoned_when_the_time_for_the_permit_is_over() {
    let mut sites = Federation::line(&[0, 1]);
    sites.submit(|request| request.inputs = Some(FILE));
    sites.loses = |from, _| from == HOME;
    sites.wait(PERMIT_TIME - MOMENT);
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::Abandon(_))), 0);
    sites.wait(MOMENT);
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::Abandon(_))), 1);
}

#[test]
fn a_contract_whose_permit_is_lost_lapses_and_frees_its_nodes() {
    let mut sites = Federation::line(&[0, 1]);
    sites.loses = |_, message| is_want(message);
    sites.submit(|_| {});
    sites.try_submit(HOST, |_| {}).unwrap();
    sites.wait(PERMIT_TIME - MOMENT);
    assert!(sites.first_outcome(HOST).is_none() && sites.launches(HOST).is_empty());
    sites.wait(MOMENT);
    assert_eq!(sites.first_outcome(HOST).unwrap().note, "no permit came in time");
    assert!(sites.launches(HOST)[0].own.is_some());
}

#[test]
fn a_queued_guest_starts_when_the_job_before_it_ends() {
    let mut sites = Federation::line(&[0, 1]);
    sites.try_submit(HOST, |_| {}).unwrap();
    let own = sites.start(HOST);
    let job = sites.submit(|_| {});
    sites.wait(MOMENT);
    assert_eq!(
        (sites.job(job).state, sites.why_waiting(job).as_str()),
        (JobState::Placed, "booked at south")
    );
    assert!(sites.launches(HOST).is_empty());
    sites.end(HOST, own, Ending::Exited(0));
    assert_eq!(sites.launches(HOST)[0].proposal.job, job);
}

#[test]
fn a_queued_guest_whose_nodes_are_not_free_in_time_is_not_started() {
    let mut sites = Federation::line(&[0, 1]);
    let submission = sites.submission(HOST, |request| request.duration = Span::seconds(1));
    sites.execute(HOST, submission).unwrap();
    sites.start(HOST);
    sites.wait(MOMENT * 2);
    // The host's own job has overrun, and still holds the node that the calendar shows as free.
    sites.submit(|_| {});
    let guest = sites.contracts(HOME).remove(0);
    assert!(guest.permit.is_some());
    // Time leaps, as for a machine that was suspended, so the overdue job is not given up first.
    sites.now = guest.proposal.start_by;
    sites.wait(MOMENT);
    assert_eq!(sites.first_outcome(HOME).unwrap().note, "its nodes were not free within its start window");
}

#[test]
fn a_queued_guest_that_is_cancelled_is_never_launched() {
    let mut sites = Federation::line(&[0, 1]);
    sites.try_submit(HOST, |_| {}).unwrap();
    let own = sites.start(HOST);
    let job = sites.submit(|_| {});
    sites.wait(MOMENT);
    sites.execute(HOME, Cancel(job));
    sites.end(HOST, own, Ending::Exited(0));
    assert!(matches!(sites.job(job).state, JobState::Cancelled(_)) && sites.launches(HOST).is_empty());
    sites.assert_idle();
}

#[test]
fn only_the_backend_ends_a_launched_guest_that_is_cancelled() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|_| {});
    let contract = sites.launched(HOST);
    sites.execute(HOME, Cancel(job));
    sites.wait(Span::minutes(1));
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::Stop { .. })), 1);
    assert!(sites.first_outcome(HOST).is_none());
    sites.end(HOST, contract, Ending::Cancelled);
    assert!(matches!(sites.job(job).state, JobState::Cancelled(_)));
}

#[test]
fn an_overdue_job_is_stopped_and_then_given_up() {
    let mut sites = Federation::line(&[0, 1]);
    sites.submit(|_| {});
    sites.start(HOST);
    sites.loses = |_, _| true;
    sites.wait(SURELY_OVER - MOMENT);
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::Stop { .. })), 0);
    sites.wait(MOMENT);
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::Stop { .. })), 1);
    sites.wait(Span::minutes(5) - MOMENT);
    assert!(sites.first_outcome(HOST).is_none());
    sites.wait(MOMENT);
    assert_eq!(sites.first_outcome(HOST).unwrap().ending, Ending::Lost);
}

#[test]
fn a_receipt_is_repeated_until_it_is_countersigned() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.loses = |_, message| matches!(message, Message::Status(_));
    sites.end(HOST, contract, Ending::Exited(0));
    assert!(sites.job(job).is_running());
    sites.loses = |_, _| false;
    sites.wait(Span::seconds(2));
    sites.assert_done(job);
}

#[test]
fn results_that_nobody_collects_are_deleted_after_a_week() {
    let mut sites = Federation::line(&[0, 1]);
    sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.tell(HOST, Event::Disconnected(sites.site(HOME).id()));
    sites.tell(HOME, Event::Disconnected(sites.site(HOST).id()));
    sites.tell(
        HOST,
        Event::Ended(contract, Outcome { stdout: Some(FILE), ..sites.outcome(Ending::Exited(0)) }),
    );
    sites.wait(Span::days(7) - MOMENT);
    assert_eq!(sites.site(HOST).uncollected().map(|(_, bytes)| bytes).sum::<u64>(), FILE.size);
    sites.wait(MOMENT);
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::Purge(_))), 1);
    assert_eq!(sites.site(HOST).uncollected().count(), 0);
}

#[test]
fn an_admins_reason_for_ending_a_guest_reaches_its_user() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.execute(HOST, TurnOut(contract, "the rack is too hot".into()));
    sites.end(HOST, contract, Ending::Cancelled);
    assert_eq!(
        sites.job(job).note,
        "its site ended it; an admin of south has cancelled it: the rack is too hot"
    );
}

#[test]
fn an_evicted_guest_has_its_notice_and_is_then_preempted() {
    let mut sites = Federation::line(&[0, 1]);
    let job = sites.submit(|_| {});
    let contract = sites.start(HOST);
    let agreement = sites.site(HOST).agreements().next().unwrap().id();
    sites.execute(HOST, End { agreement, evicts: true, reason: String::new() }).unwrap();
    assert!(sites.why_waiting(job).starts_with("it has had its notice"));
    sites.wait(Span::seconds(29));
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::Stop { .. })), 0);
    sites.wait(MOMENT);
    assert_eq!(sites.count(HOST, |output| matches!(output, Output::Stop { .. })), 1);
    sites.end(HOST, contract, Ending::Cancelled);
    assert_eq!(sites.first_outcome(HOME).unwrap().ending, Ending::Preempted);
}
