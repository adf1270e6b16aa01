//! Which waiting job gets a partner's room, and which partner gets a job.

use intertie_core::command::Join;
use intertie_core::{Invite, SiteConfig};
use intertie_policy::{Demand, Order};
use intertie_protocol::{Amount, Ending, JobId, Span};

use crate::federation::{Federation, HOME, HOST, MOMENT, config};

const FAR: usize = 2;

fn agree(sites: &mut Federation, partner: usize, lasts: Option<Span>) {
    let invite = Invite { lasts, ..Invite::simple(Amount::UNLIMITED, Amount::UNLIMITED, [9; 16]) };
    sites.link(HOME, partner);
    let invitation = sites.execute(partner, invite);
    sites.execute(HOME, Join(invitation)).unwrap();
    sites.wait(Span::seconds(5));
}

/// Fills the host and the home with a job each, lets a long job and after `gap` a short job wait, and frees the host.
/// Returns the limit in minutes of the job that starts there.
fn first_to_get_the_hosts_room(home: SiteConfig, at_host_only: bool, gap: Span) -> u64 {
    let mut sites = Federation::line_of(vec![home, config(1)]);
    sites.try_submit(HOST, |request| request.duration = Span::hours(2)).unwrap();
    let running = sites.start(HOST);
    sites.submit(|request| request.duration = Span::hours(2));
    sites.start(HOME);
    sites.wait(MOMENT);
    let at = at_host_only.then(|| sites.site(HOST).id());
    for (minutes, pause) in [(30, gap), (5, MOMENT)] {
        sites.submit(|request| (request.duration, request.at) = (Span::minutes(minutes), at));
        sites.wait(pause);
    }
    sites.end(HOST, running, Ending::Exited(0));
    sites.wait(MOMENT);
    sites.launches(HOST)[0].proposal.duration.0 / Span::minutes(1).0
}

#[test]
fn a_partners_room_goes_to_a_short_job_unless_a_long_one_has_waited_long_enough() {
    assert_eq!(first_to_get_the_hosts_room(config(1), false, Span::minutes(49)), 5);
    assert_eq!(first_to_get_the_hosts_room(config(1), false, Span::minutes(51)), 30);
    assert_eq!(
        first_to_get_the_hosts_room(SiteConfig { order: Order::Arrival, ..config(1) }, false, MOMENT),
        30
    );
}

#[test]
fn a_job_that_cannot_run_at_home_is_not_passed_by_a_shorter_one() {
    assert_eq!(first_to_get_the_hosts_room(config(1), true, MOMENT), 30);
}

#[test]
fn a_job_takes_the_tightest_room_unless_a_pool_would_stay_half_free() {
    for (cpus, expected) in [(4, FAR), (5, HOST)] {
        let mut sites = Federation::line(&[0, 6, 8]);
        agree(&mut sites, FAR, None);
        sites.submit(|request| request.demand = Demand::new(cpus, 1, None, 0));
        sites.wait(MOMENT);
        assert_eq!(sites.launches(expected).len(), 1, "a job of {cpus} CPUs");
    }
}

#[test]
fn a_waiting_job_goes_through_a_partner_once_its_own_agreement_with_the_host_has_run_out() {
    for restarts in [false, true] {
        let mut sites = Federation::line(&[1, 0, 1]);
        agree(&mut sites, FAR, Some(Span::minutes(20)));
        let fill = |sites: &mut Federation, site| {
            sites.try_submit(site, |request| request.duration = Span::hours(3)).unwrap();
            sites.start(site)
        };
        let [_, running] = [HOME, FAR].map(|site| fill(&mut sites, site));
        sites.wait(MOMENT);
        let job = sites.submit(|request| request.transit = true);
        if restarts {
            sites.restart(HOME);
        }
        sites.wait(Span::minutes(40));
        sites.end(FAR, running, Ending::Exited(0));
        sites.wait(Span::minutes(2));
        let started: Vec<JobId> = sites.launches(FAR).iter().map(|launch| launch.proposal.job).collect();
        assert_eq!(started, [job], "{}", sites.why_waiting(job));
    }
}
