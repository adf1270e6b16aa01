//! A site whose pool belongs to a batch system.

use intertie_core::{Event, JobState, Output, Question, SiteConfig, Survey, Verdict};
use intertie_protocol::{Ending, Outcome, Queue, Refusal, RuleName, Span};

use crate::federation::{Federation, HOME, HOST, MOMENT, config};

fn cluster() -> SiteConfig {
    let mut config = config(1);
    config.pools[0].queue = Some(Queue { reserves: true, spans: true, spans_confined: true });
    config
}

#[track_caller]
fn question(sites: &mut Federation) -> Question {
    sites
        .take(HOST, |output| if let Output::Judge(question) = output { Some(question.clone()) } else { None })
        .remove(0)
}

#[test]
fn a_guest_is_granted_only_once_the_batch_system_has_judged_it() {
    let mut sites = Federation::line_of(vec![config(0), cluster()]);
    sites.submit(|_| {});
    let question = question(&mut sites);
    assert!(sites.contracts(HOST).is_empty());
    sites.tell(HOST, Event::Judged(question, None));
    assert_eq!(sites.launches(HOST).len(), 1);
}

#[test]
fn a_new_job_that_the_batch_system_refuses_for_good_fails_at_once() {
    let mut sites = Federation::line_of(vec![config(0), cluster()]);
    let job = sites.submit(|_| {});
    let question = question(&mut sites);
    sites
        .tell(HOST, Event::Judged(question, Some(Refusal::never(RuleName::BatchRefused, "no such account"))));
    assert!(
        matches!(sites.job(job).state, JobState::Failed(_))
            && sites.job(job).note.contains("no such account")
    );
}

#[test]
fn a_firm_guest_waits_for_its_reservation_in_the_batch_system() {
    for (result, launches) in [(Ok(()), 1), (Err("the nodes are taken".to_owned()), 0)] {
        let mut sites = Federation::line_of(vec![config(0), cluster()]);
        sites.submit(|request| request.traits.firm = true);
        let question = question(&mut sites);
        sites.tell(HOST, Event::Judged(question, None));
        assert_eq!(sites.count(HOST, |output| matches!(output, Output::Reserve(..))), 1);
        assert!(sites.launches(HOST).is_empty());
        sites.tell(HOST, Event::Reserved(sites.contracts(HOST)[0].id(), result));
        assert_eq!(sites.launches(HOST).len(), launches);
        assert_eq!(sites.contracts(HOST).iter().filter(|one| one.receipt.is_some()).count(), 1 - launches);
    }
}

#[test]
fn a_home_job_without_room_joins_the_batch_systems_queue() {
    let mut sites = Federation::line_of(vec![cluster()]);
    sites.submit(|_| {});
    sites.start(HOME);
    let job = sites.submit(|_| {});
    assert!(sites.launches(HOME)[0].slot.nodes.is_empty());
    assert_eq!(sites.why_waiting(job), "in the queue of the batch system at north");
}

#[test]
fn a_job_leaves_the_batch_systems_queue_for_a_partner_that_has_got_room() {
    let mut sites = Federation::line_of(vec![cluster(), config(1)]);
    let [.., job] = [(); 3].map(|()| sites.submit(|_| {}));
    sites.start(HOME);
    let guest = sites.start(HOST);
    sites.wait(Span::seconds(10));
    let queued = sites.launched(HOME);
    sites.end(HOST, guest, Ending::Exited(0));
    sites.wait(MOMENT);
    assert_eq!(sites.count(HOME, |output| matches!(output, Output::Withdraw(id) if *id == queued)), 1);
    assert!(sites.launches(HOST).is_empty());
    sites.end(HOME, queued, Ending::NotStarted);
    assert_eq!(sites.launches(HOST)[0].proposal.job, job);
}

#[test]
fn what_the_batch_system_puts_off_is_no_setback() {
    let mut sites = Federation::line_of(vec![cluster()]);
    let job = sites.submit(|_| {});
    let (contract, refusal) =
        (sites.launched(HOME), Refusal::later(RuleName::BatchLater, "the node is powering up", None));
    sites.tell(HOME, Event::Ended(contract, Outcome::refused(&refusal, sites.now)));
    sites.wait(Span::seconds(2));
    assert_eq!((sites.launches(HOME).len(), sites.job(job).setbacks), (1, 0));
}

#[test]
fn nothing_starts_while_the_batch_system_does_not_answer() {
    let mut sites = Federation::line_of(vec![cluster()]);
    sites.tell(HOME, Event::Surveyed(Survey { outage: Some("it is down".into()), ..Survey::default() }));
    sites.submit(|_| {});
    sites.wait(Span::minutes(1));
    assert!(sites.launches(HOME).is_empty());
    sites.tell(HOME, Event::Surveyed(Survey::default()));
    assert_eq!(sites.launches(HOME).len(), 1);
}

#[test]
fn room_that_was_kept_for_a_job_which_starts_at_home_after_all_goes_to_the_next() {
    let mut sites = Federation::line_of(vec![cluster(), config(1)]);
    for _ in 0..4 {
        sites.submit(|_| {});
    }
    let (own, guest) = (sites.start(HOME), sites.start(HOST));
    sites.wait(Span::seconds(10));
    let queued: Vec<_> = sites.launches(HOME).iter().map(|launch| launch.proposal.id()).collect();
    sites.end(HOST, guest, Ending::Exited(0));
    sites.wait(MOMENT);
    let withdrawn = |sites: &mut Federation| {
        sites.take(HOME, |output| if let Output::Withdraw(id) = output { Some(*id) } else { None })
    };
    assert_eq!(withdrawn(&mut sites), queued[..1]);
    sites.end(HOME, own, Ending::Exited(0));
    sites.tell(HOME, Event::Started(queued[0], sites.now));
    assert_eq!(withdrawn(&mut sites), queued[1..]);
}

#[test]
fn the_explanation_of_a_job_in_the_batch_systems_queue_asks_the_partners() {
    let mut sites = Federation::line_of(vec![cluster(), config(1)]);
    let [.., job] = [(); 3].map(|()| sites.submit(|_| {}));
    sites.wait(Span::seconds(10));
    assert!(sites.why_waiting(job).starts_with("in the queue of the batch system"));
    let verdicts = sites.execute(HOME, intertie_core::command::ExplainJob(job));
    assert!(matches!(verdicts[..], [(_, Verdict::Known(Some(_))), (_, Verdict::Asked(..))]));
}
