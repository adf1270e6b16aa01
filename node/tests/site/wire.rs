//! Another implementation at the other end of a daemon's link, saying what it should not.

use std::future::poll_fn;

use futures::{AsyncReadExt, AsyncWriteExt};
use intertie_protocol::{
    Advert, Hash, Message, Opening, RootKey, Span, Time, WIRE_VERSION, Want, Wish, WorkingKey, codec,
};
use libp2p::core::muxing::{StreamMuxerExt, SubstreamBox};
use libp2p::core::transport::{DialOpts, PortUse};
use libp2p::core::{Endpoint, upgrade};
use libp2p::{Transport, identity, noise, tcp, yamux};
use serde_json::json;

use crate::harness::{Site, until};

fn key(seed: u8) -> WorkingKey {
    RootKey::from_secret(&[seed; 32]).certify("stranger".parse().unwrap(), 1, &[!seed; 32], Time(0))
}

struct Link(SubstreamBox);

impl Link {
    /// Proves `key` to the transport, and shows the certificate of `claimed`.
    async fn open(site: &Site, key: &WorkingKey, claimed: &WorkingKey) -> Self {
        let keys = identity::Keypair::ed25519_from_bytes(key.secret()).unwrap();
        let mut transport = tcp::tokio::Transport::default()
            .upgrade(upgrade::Version::V1)
            .authenticate(noise::Config::new(&keys).unwrap())
            .multiplex(yamux::Config::default())
            .boxed();
        let address = format!("/ip4/{}", site.address().replace(':', "/tcp/")).parse().unwrap();
        let options = DialOpts { role: Endpoint::Dialer, port_use: PortUse::New };
        let (_, mut muxer) = transport.dial(address, options).unwrap().await.unwrap();
        let mut stream = poll_fn(|cx| muxer.poll_outbound_unpin(cx)).await.unwrap();
        tokio::spawn(poll_fn(move |cx| muxer.poll_unpin(cx)));

        let negotiation = b"\x13/multistream/1.0.0\n\x0c/intertie/1\n";
        stream.write_all(negotiation).await.unwrap();
        stream.read_exact(&mut vec![0; negotiation.len()]).await.unwrap();
        let (mut link, certificate) = (Self(stream), claimed.certificate().clone());
        link.send(&codec::encode(&Opening::Hello { oldest: 1, newest: WIRE_VERSION, certificate })).await;
        link
    }

    async fn send(&mut self, payload: &[u8]) {
        self.0.write_all(&[&(payload.len() as u32).to_le_bytes(), payload].concat()).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn bad_messages_are_dropped_and_counted_and_change_nothing() {
    let (north, south) = Site::pair("cpus=8");
    north.say("run --cpus 2 -- true").ok();
    let ledger = crate::harness::settled(&north, &south);
    let counted = |malformed, oversized, unauthorised| {
        let expected =
            json!({ "malformed": malformed, "oversized": oversized, "unauthorised": unauthorised });
        until(|| south.json("status")["dropped"] == expected);
    };

    let mut link = Link::open(&south, &key(1), &key(1)).await;
    link.send(b"not a message").await;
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
    for message in messages {
        link.send(&codec::encode(&message)).await;
    }
    counted(1, 0, 3);

    link.0.write_all(&u32::MAX.to_le_bytes()).await.unwrap();
    counted(1, 1, 3);
    let _impostor = Link::open(&south, &key(1), &key(2)).await;
    counted(1, 1, 4);

    assert_eq!(south.list("contract list"), ledger);
    assert_eq!(south.list("peers").len(), 1);
    assert_eq!(north.say("run --cpus 2 -- echo $INTERTIE_SITE").ok(), "south\n");
}
