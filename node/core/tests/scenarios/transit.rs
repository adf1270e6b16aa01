//! A site in the middle of a chain.

use intertie_core::Rejection;
use intertie_protocol::{Ending, Message, RuleName, Span};

use crate::federation::{Federation, HOME, MOMENT, PERMIT_TIME, is_want};

const MIDDLE: usize = 1;
const FAR: usize = 2;

#[test]
fn a_job_passes_through_a_site_that_holds_two_contracts_for_it() {
    let mut sites = Federation::line(&[0, 0, 1]);
    let job = sites.submit(|request| request.transit = true);
    let contract = sites.start(FAR);
    assert!(sites.job(job).is_running());
    sites.end(FAR, contract, Ending::Exited(0));
    sites.assert_done(job);
    assert_eq!([HOME, MIDDLE, FAR].map(|site| sites.contracts(site).len()), [1, 2, 1]);
}

#[test]
fn a_job_is_passed_on_only_if_its_user_allows_that() {
    let refused = Federation::line(&[0, 0, 1]).try_submit(HOME, |_| {});
    let Err(Rejection::Refused(refusals)) = refused else { panic!("{refused:?}") };
    assert!(refusals.iter().any(|(_, refusal)| refusal.rule == RuleName::JobTransit));
}

#[test]
fn the_site_in_between_grants_nothing_if_the_next_is_silent() {
    let mut sites = Federation::line(&[0, 0, 1]);
    sites.loses = |from, message| from == MIDDLE && matches!(message, Message::Propose { .. });
    let job = sites.submit(|request| request.transit = true);
    sites.wait(Span::seconds(9));
    assert!(!sites.site(MIDDLE).is_idle());
    sites.loses = |from, message| from == FAR || matches!(message, Message::Propose { .. });
    sites.wait(MOMENT);
    assert!(sites.site(MIDDLE).is_idle() && sites.contracts(MIDDLE).is_empty() && sites.job(job).is_live());
}

#[test]
fn a_chain_without_a_permit_is_ended_by_its_host() {
    let mut sites = Federation::line(&[0, 0, 1]);
    sites.loses = |from, message| from == HOME && is_want(message);
    sites.submit(|request| request.transit = true);
    sites.wait(PERMIT_TIME + Span::minutes(1) - MOMENT);
    assert!(sites.first_outcome(HOME).is_none());
    sites.wait(MOMENT);
    assert_eq!(sites.first_outcome(HOME).unwrap().note, "no permit came in time");
}
