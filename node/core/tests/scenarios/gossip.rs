//! Cards and probes among sites that are old, slow or dishonest.

use intertie_core::{Event, Output, SiteConfig};
use intertie_protocol::{Blob, Feature, Gossip, Mark, Message, Prefix, Span, Time};

use crate::federation::{FILE, Federation, HOME, HOST, MOMENT, config};

#[test]
fn sites_that_tell_of_a_card_and_never_supply_it_do_not_keep_it_from_arriving() {
    const LIARS: std::ops::Range<usize> = 2..6;
    const FAR: usize = 6;
    let mut sites = Federation::line(&[1; 7]);
    LIARS.for_each(|liar| sites.link(HOME, liar));
    sites.link(HOST, FAR);
    sites.wait(Span::seconds(30));
    sites.loses = |from, message| LIARS.contains(&from) && matches!(message, Message::Gossip(_));
    let far = sites.site(FAR).id();
    let lie = Gossip::News(vec![Mark { site: Prefix::of(&far.0), rank: (u32::MAX, Time::NEVER) }]);
    for second in 0..90 {
        for liar in LIARS {
            sites.tell(HOME, Event::Message(sites.site(liar).id(), Message::Gossip(lie.clone())));
        }
        if second == 60 {
            sites.restart_with(FAR, config(9));
            sites.link(HOST, FAR);
        }
        sites.wait(MOMENT);
    }
    assert_eq!(sites.site(HOME).card_of(far).unwrap().pools[0].total().cpus, 9);
}

#[test]
fn a_site_that_has_joined_through_an_older_site_is_known_as_soon_as_it_connects() {
    let mut old = config(1);
    old.features.retain(|feature| *feature != Feature::OnDemand);
    let mut sites = Federation::of_strangers(vec![config(1), old.clone(), old]);
    sites.agree(HOME, HOST);
    sites.wait(Span::seconds(30));
    // Release 0.1 tells of a new card in a way that newer sites do not hear.
    sites.loses = |from, message| {
        from == HOST
            && matches!(message, Message::Cards(_) | Message::Directory { .. } | Message::Standing { .. })
    };
    sites.agree(HOST, 2);
    sites.wait(Span::seconds(30));
    sites.loses = |_, _| false;
    let newcomer = sites.site(2).id();
    assert!(sites.site(HOME).card_of(newcomer).is_none());
    sites.link(HOME, 2);
    sites.wait(MOMENT);
    assert!(sites.site(HOME).card_of(newcomer).is_some());
}

#[test]
fn a_partner_that_orders_probes_and_lets_them_fail_gets_ever_fewer() {
    let mut sites = Federation::line(&[1, 1]);
    let (host, mut probes) = (sites.site(HOST).id(), 0);
    for _ in 0..600 {
        sites.tell(HOME, Event::Message(host, Message::Measure(vec![host])));
        if sites.count(HOME, |output| matches!(output, Output::Probe(..))) > 0 {
            probes += 1;
            sites.tell(HOME, Event::Probed(host, None));
        }
        sites.wait(MOMENT);
    }
    assert_eq!(probes, 4);
}

#[test]
fn a_job_that_waits_at_home_for_a_slow_link_leaves_once_the_link_is_found_to_be_fast() {
    let mut sites = Federation::line_of(vec![SiteConfig { transfer_rate: 1 << 10, ..config(1) }, config(1)]);
    sites.submit(|_| {});
    sites.start(HOME);
    sites.submit(|request| request.inputs = Some(Blob { size: 20 << 20, ..FILE }));
    sites.wait(MOMENT);
    assert!(sites.contracts(HOST).is_empty());
    sites.tell(HOST, Event::Probed(sites.site(HOME).id(), Some(100 << 20)));
    sites.wait(MOMENT);
    assert_eq!(sites.contracts(HOST).len(), 1);
}
