//! Revisions of cards, and the limits on gossip.

use intertie_protocol::{Card, Gossip, Listing, Mark, Prefix, Revision, Sector, Sketch, Span, codec};

use crate::sample::{self, EAST, NORTH, START, edited};

fn listing(edit: impl FnOnce(&mut Card)) -> Listing {
    Listing { certificate: NORTH.certificate(), card: NORTH.key().sign(edited(sample::card(), edit)) }
}

/// The sample card, after a restart and with another partner.
fn later() -> Listing {
    let issued = START + Span::days(1);
    listing(|card| (card.issued, card.configured, card.partners) = (issued, issued, vec![EAST.id()]))
}

pub(crate) fn revision() -> Revision {
    Revision::between(&listing(|_| {}), &later()).unwrap()
}

#[test]
fn a_revision_gives_the_signed_card_from_its_base_and_from_no_other() {
    assert_eq!(revision().apply(&listing(|_| {})), Some(later()));
    assert_eq!(revision().apply(&listing(|card| card.relays = false)), None);
    assert!(codec::encode(&revision()).len() < codec::encode(&later()).len() / 3);
}

#[test]
fn a_card_that_differs_in_more_has_no_revision() {
    assert_eq!(Revision::between(&listing(|card| card.pools[0].nodes += 1), &later()), None);
}

#[test]
fn a_revision_that_was_altered_gives_a_card_whose_signature_is_wrong() {
    let altered = edited(revision(), |revision| revision.partners.push(NORTH.id()));
    assert!(later().verify().is_ok() && altered.apply(&listing(|_| {})).unwrap().verify().is_err());
}

#[test]
fn a_site_is_in_the_part_that_its_digit_names() {
    let mut sector = Sector::ALL;
    while sector.depth < Sector::DEEPEST {
        let holding: Vec<_> =
            (0..16).filter(|digit| sector.part(*digit).sites().contains(&NORTH.id())).collect();
        assert_eq!(holding, [sector.digit_of(NORTH.id())]);
        sector = sector.part(holding[0]);
    }
}

#[test]
fn gossip_beyond_its_limits_is_refused() {
    let mark = Mark { site: Prefix(7), rank: (1, START) };
    let sums = |sectors: &[Sector]| {
        Gossip::Compare(sectors.iter().map(|one| (*one, Sketch::Sums([0; 16]))).collect())
    };
    let at = |first, depth| Sector { first: Prefix(first), depth };
    let row: Vec<_> = (0..257).map(|number| at(number << 52, 3)).collect();
    let marks = |count| Gossip::Compare(vec![(at(0, 15), Sketch::Marks(vec![mark; count]))]);
    for sound in [sums(&row[..256]), marks(4), Gossip::News(vec![mark; 1024])] {
        assert_eq!(sound.check(), Ok(()));
    }
    for (gossip, why) in [
        (sums(&row), "more than 256 sectors"),
        (sums(&[Sector::ALL, row[1]]), "overlap"),
        (sums(&[row[1], row[0]]), "rising order"),
        (sums(&[at(0, 15)]), "has no parts"),
        (sums(&[at(0, 255)]), "too deep"),
        (sums(&[at(1, 3)]), "more digits"),
        (marks(5), "more than 4 marks"),
        (Gossip::News(vec![mark; 1025]), "more than 1024"),
        (Gossip::Request(vec![(mark.site, None); 2]), "rising order"),
    ] {
        assert!(gossip.check().unwrap_err().to_string().contains(why), "{why}");
    }
}
