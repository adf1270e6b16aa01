use std::fs::{self, File};

use intertie_protocol::Ending::{Exited, Lost, NotStarted};
use intertie_protocol::{Ending, Hash, Span, Time, codec};

use super::frame::{EVENT, Event, encode};
use super::{handed_back, split};

fn event(event: Event) -> Vec<u8> {
    encode(EVENT, &codec::encode(&event))
}

fn claim(below: u32) -> Vec<u8> {
    event(Event::Claimed(below))
}

fn end(ending: Ending) -> Vec<u8> {
    let (at, cpu_time) = (Time(2), Span::ZERO);
    event(Event::Ended { ending, at, cpu_time, peak_memory: 0, is_packed: true, note: String::new() })
}

fn back(from: u32) -> Vec<u8> {
    event(Event::HandedBack { from, at: Time(3), note: "why".into() })
}

fn endings(frames: &[Vec<u8>], is_whole: bool) -> Vec<Ending> {
    let outcomes = split(&frames.concat()[..], 3, is_whole, |_, _| tempfile::tempfile());
    outcomes.expect("memory can be read").iter().map(|outcome| outcome.ending).collect()
}

#[test]
fn a_member_is_not_started_only_on_positive_evidence() {
    assert_eq!(endings(&[], false), [Lost; 3]);
    assert_eq!(endings(&[], true), [NotStarted; 3]);
    assert_eq!(endings(&[claim(2), end(Exited(1))], false), [Exited(1), Lost, Lost]);
    assert_eq!(endings(&[claim(2), end(Exited(1))], true), [Exited(1), Lost, NotStarted]);
    assert_eq!(endings(&[claim(3), back(1)], false), [Lost, NotStarted, NotStarted]);
    assert_eq!(endings(&[claim(3), back(1), end(Exited(0))], false), [Exited(0), NotStarted, NotStarted]);
}

#[test]
fn a_torn_tail_leaves_the_claims_good_and_any_other_damage_does_not() {
    let (whole, mut flipped) = (claim(3), claim(3));
    for length in 0..whole.len() {
        assert_eq!(endings(&[claim(1), whole[..length].into()], true), [Lost, NotStarted, NotStarted]);
    }
    assert_eq!(endings(&[claim(1), vec![0; 100_000]], true), [Lost, NotStarted, NotStarted]);
    flipped[13] ^= 1;
    for damage in [flipped, b"text".into(), [vec![0; 20], claim(2)].concat(), vec![1; 9]] {
        assert_eq!(endings(&[claim(1), damage], true), [Lost; 3]);
    }
}

#[test]
fn a_frame_out_of_order_ends_the_journal() {
    for ending in [NotStarted, Ending::Elapsed, Ending::Amended] {
        assert_eq!(endings(&[claim(1), end(ending), back(1)], true), [Lost; 3]);
    }
    for frames in [vec![end(Exited(0))], vec![claim(4)], vec![claim(2), claim(1)], vec![back(4)]] {
        assert_eq!(endings(&frames, true), [Lost; 3]);
    }
    let has_printed = [claim(1), encode(1, b"x"), back(0)];
    assert_eq!(endings(&has_printed, true), [Lost; 3]);
    assert_eq!(handed_back(&has_printed.concat()[..], 3).ok(), Some(None));
    let recants = [claim(3), back(1), back(3), end(Exited(0)), end(Exited(0))];
    assert_eq!(endings(&recants, false), [Lost, NotStarted, NotStarted]);
    assert_eq!(handed_back(&recants.concat()[..], 3).ok(), Some(Some(1)));
}

#[test]
fn a_lost_member_keeps_what_it_printed_and_not_half_an_archive() -> std::io::Result<()> {
    let (folder, started) = (tempfile::tempdir()?, event(Event::Started(Time(1))));
    let journal = [claim(1), started, encode(1, b"a"), encode(3, b"tar"), encode(1, b"b")].concat();
    let open = |member, part| File::create_new(folder.path().join(format!("{member}-{part:?}")));
    let lost = split(&journal[..], 1, false, open)?.remove(0);
    assert_eq!((lost.ending, lost.started, lost.outputs), (Lost, Some(Time(1)), None));
    assert_eq!(lost.stdout.map(|blob| blob.hash), Some(Hash::of(b"ab")));
    assert_eq!(fs::read(folder.path().join("0-Stdout"))?, b"ab");
    assert_eq!(fs::read(folder.path().join("0-Outputs"))?, b"");
    Ok(())
}

#[test]
fn a_damaged_journal_never_hands_back_a_member_that_has_run() {
    let journal = [claim(1), encode(1, b"out"), end(Exited(0)), claim(3), end(Exited(0)), back(2)].concat();
    for (place, bit) in (0..journal.len()).flat_map(|place| (0..8).map(move |bit| (place, bit))) {
        let mut damaged = journal.clone();
        damaged[place] ^= 1 << bit;
        assert!(!endings(&[damaged], false)[..2].contains(&NotStarted));
    }
}
