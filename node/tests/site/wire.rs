//! Another implementation at the other end of a daemon's link, saying what it should not.

use intertie::key_in;
use intertie_net::bare::BareLink;
use intertie_protocol::{
    Advert, Hash, Message, Opening, RootKey, Span, Time, WIRE_VERSION, Want, Wish, WorkingKey, codec,
};
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Site, settled, until};

fn key(seed: u8) -> WorkingKey {
    RootKey::from_secret(&[seed; 32]).certify("stranger".parse().unwrap(), 1, &[!seed; 32], Time(0))
}

/// Proves `key` to the transport, and shows the certificate of `claimed`.
fn hello(site: &Site, key: &WorkingKey, claimed: &WorkingKey, version: u32) -> BareLink {
    let (mut link, certificate) =
        (BareLink::open(&site.address(), key.secret()).unwrap(), claimed.certificate().clone());
    link.send(&codec::encode(&Opening::Hello { oldest: version, newest: version, certificate })).unwrap();
    link
}

#[test]
fn bad_messages_are_dropped_and_counted_and_change_nothing() {
    let (north, south) = Site::pair("cpus=8");
    north.say("run --cpus 2 -- true").ok();
    let ledger = settled(&north, &south);
    let counted = |malformed, oversized, unauthorised| {
        let expected =
            json!({ "malformed": malformed, "oversized": oversized, "unauthorised": unauthorised });
        until(|| south.json("status")["dropped"] == expected);
    };
    let mut link = BareLink::greet(&south.address(), &key(1)).unwrap();
    link.send(b"not a message").unwrap();
    counted(1, 0, 0);

    // The partner's real proposal, which only the partner may bring.
    let export = north.json(&format!("contract export {}", ledger[0]["id"].as_str().unwrap()));
    let proposal = hex::decode(export["proposal"].as_str().unwrap()).unwrap();
    let cancel =
        Want { contract: Hash::of(b""), permit: None, task: None, wish: Wish::Cancel, received: None };
    let messages = [
        Message::Propose {
            proposal: intertie_protocol::Signed::from_bytes(proposal).unwrap(),
            certificate: None,
        },
        Message::Want(cancel),
        Message::Advert(Advert {
            lasts: Span::days(1),
            pools: vec![],
            capped: vec![],
            beyond: vec![],
            seeking: false,
        }),
    ];
    messages.iter().for_each(|message| link.send(&codec::encode(message)).unwrap());
    counted(1, 0, 3);
    link.write(&u32::MAX.to_le_bytes()).unwrap();
    counted(1, 1, 3);
    let _impostor = hello(&south, &key(1), &key(2), WIRE_VERSION);
    counted(1, 1, 4);

    assert_eq!(south.list("contract list"), ledger);
    assert_eq!(south.list("peers").len(), 1);
    assert_eq!(north.say("run --cpus 2 -- echo $INTERTIE_SITE").ok(), "south\n");
}

#[test]
fn a_partner_of_a_newer_version_is_named_in_the_status() {
    let (mut north, south) = Site::pair("cpus=8");
    north.end(Signal::TERM);
    let key = key_in(&north.dir()).unwrap();
    let _link = hello(&south, &key, &key, WIRE_VERSION + 1);
    until(|| {
        south.say("status").ok().contains("north speaks versions 2 to 2, and this site 1; upgrade the older")
    });
    north.start();
    until(|| south.json("status")["warnings"] == json!([]));
}
