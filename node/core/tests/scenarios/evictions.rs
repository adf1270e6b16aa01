//! A guest of an opportunistic pool, from its eviction on.

use intertie_core::command::Cancel;
use intertie_core::{Arrival, Event, Gathered, Output, Rejection, Submission};
use intertie_policy::opportunistic;
use intertie_protocol::{Ending, Hash, JobId, Outcome, Span};

use crate::federation::{FILE, Federation, HOME, HOST, MOMENT, config};

/// Two sites, and a job with `--rerun` that runs in the host's opportunistic pool.
fn with_guest() -> (Federation, Submission, JobId, Hash) {
    let mut host = config(1);
    host.pools[0].attributes.push(opportunistic(Span::seconds(30)));
    let mut sites = Federation::line_of(vec![config(0), host]);
    let submission = sites.submission(HOME, |request| request.rerun = true);
    let job = sites.execute(HOME, submission.clone()).unwrap();
    let contract = sites.start(HOST);
    (sites, submission, job, contract)
}

/// Says of each stop that the host has ordered whether the job is withdrawn first.
fn stops(sites: &mut Federation) -> Vec<bool> {
    sites.wait(MOMENT);
    sites.take(HOST, |output| match output {
        Output::Stop { withdraws_first, .. } => Some(*withdraws_first),
        _ => None,
    })
}

/// Has a job of the host's own evict the guest, which leaves these outputs, and then lets the host fall idle.
fn evict(sites: &mut Federation, contract: Hash, has_outputs: bool) {
    sites.try_submit(HOST, |_| {}).unwrap();
    assert_eq!(stops(sites), [false]);
    let outcome = Outcome { outputs: has_outputs.then_some(FILE), ..sites.outcome(Ending::Cancelled) };
    sites.tell(HOST, Event::Ended(contract, outcome));
    sites.tell(HOME, Event::Collected(contract, Ok(Arrival::default())));
    let own = sites.start(HOST);
    sites.end(HOST, own, Ending::Exited(0));
}

#[test]
fn a_cancelled_guest_is_withdrawn_before_it_is_stopped() {
    let (mut sites, _, job, _) = with_guest();
    sites.execute(HOME, Cancel(job));
    assert_eq!(stops(&mut sites), [true]);
}

#[test]
fn the_pause_after_an_eviction_outlasts_a_restart() {
    let (mut sites, _, job, contract) = with_guest();
    evict(&mut sites, contract, false);
    sites.restart(HOME);
    sites.wait(Span::seconds(50));
    assert_eq!(sites.contracts(HOME).len(), 1);
    sites.wait(Span::seconds(30));
    assert_eq!(sites.launches(HOST)[0].proposal.job, job);
}

#[test]
fn the_key_of_a_resumed_job_still_names_only_the_same_request() {
    let (mut sites, mut submission, job, contract) = with_guest();
    evict(&mut sites, contract, true);
    sites.tell(HOME, Event::Gathered(job, Ok(Gathered { inputs: Some(FILE), has_links: true })));
    assert_eq!(sites.job(job).request.inputs, Some(FILE));
    assert_eq!(sites.execute(HOME, submission.clone()).unwrap(), job);
    submission.request.duration = Span::hours(1);
    assert!(matches!(sites.execute(HOME, submission), Err(Rejection::KeyReused(id)) if id == job));
}
