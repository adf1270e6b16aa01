//! Joining, and ending an agreement.

use intertie_core::command::{End, Join, RevokeInvitation, StateBalance};
use intertie_core::{Invite, JobState, Output};
use intertie_protocol::{Amount, Ending, Invitation, Message, Refusal, RuleName, Signed, Span};

use crate::federation::{Federation, HOME, HOST, MOMENT, config};

fn invited() -> (Federation, Signed<Invitation>) {
    let mut sites = Federation::of_strangers(vec![config(0), config(1)]);
    let invitation = sites.execute(HOST, Invite::simple(Amount::UNLIMITED, Amount::UNLIMITED, [1; 16]));
    (sites, invitation)
}

fn refusals_to_join(sites: &mut Federation) -> Vec<Refusal> {
    sites.take(
        HOME,
        |output| if let Output::Joined { result, .. } = output { result.clone().err() } else { None },
    )
}

#[test]
fn a_join_whose_answer_is_lost_is_repeated() {
    let (mut sites, invitation) = invited();
    sites.loses = |from, _| from == HOST;
    sites.execute(HOME, Join(invitation)).unwrap();
    assert_eq!([HOME, HOST].map(|site| sites.site(site).agreements().count()), [0, 1]);
    sites.loses = |_, _| false;
    sites.wait(Span::seconds(2));
    assert!(sites.site(HOME).agreements().eq(sites.site(HOST).agreements()));
}

#[test]
fn a_join_is_given_up_after_fifteen_seconds() {
    let (mut sites, invitation) = invited();
    sites.loses = |_, message| matches!(message, Message::Join { .. });
    sites.execute(HOME, Join(invitation)).unwrap();
    sites.wait(Span::seconds(14));
    assert!(refusals_to_join(&mut sites).is_empty());
    sites.wait(MOMENT);
    assert!(refusals_to_join(&mut sites)[0].rule == RuleName::SiteUnreachable);
}

#[test]
fn a_revoked_invitation_makes_no_agreement() {
    let (mut sites, invitation) = invited();
    sites.execute(HOST, RevokeInvitation(invitation.clone()));
    sites.execute(HOME, Join(invitation)).unwrap();
    assert!(refusals_to_join(&mut sites)[0].rule == RuleName::InvitationRevoked);
    assert_eq!(sites.site(HOST).agreements().count(), 0);
}

#[test]
fn after_an_agreement_has_ended_a_running_job_goes_on_and_a_waiting_one_fails_within_the_hour() {
    let mut sites = Federation::line(&[0, 1]);
    let running = sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.loses = |_, message| matches!(message, Message::Propose { .. });
    let waiting = sites.submit(|_| {});
    let agreement = sites.site(HOST).agreements().next().unwrap().id();
    sites.execute(HOST, End { agreement, evicts: false, reason: "we are moving".into() }).unwrap();
    sites.end(HOST, contract, Ending::Exited(0));
    sites.wait(Span::hours(1) - MOMENT);
    assert!(sites.job(waiting).is_live());
    sites.wait(MOMENT);
    assert!(
        matches!(sites.job(waiting).state, JobState::Failed(_))
            && sites.job(waiting).note.contains("we are moving")
    );
    sites.assert_done(running);
}

#[test]
fn a_statement_that_matches_is_endorsed_and_kept_by_both() {
    let mut sites = Federation::line(&[0, 1]);
    sites.submit(|_| {});
    let contract = sites.start(HOST);
    sites.end(HOST, contract, Ending::Exited(0));
    let [home, host] = [HOME, HOST].map(|site| sites.site(site).id());
    sites.execute(HOST, StateBalance { partner: home, paid: 0 }).unwrap();
    assert_eq!(sites.site(HOST).settlements(home)[0].statement.lent.contracts, 1);
    assert_eq!(sites.site(HOST).settlements(home), sites.site(HOME).settlements(host));
}
