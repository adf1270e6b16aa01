//! The transports and the libp2p protocols, with their limits.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use intertie_protocol::WorkingKey;
use libp2p::connection_limits::{self, ConnectionLimits};
use libp2p::core::muxing::StreamMuxerBox;
use libp2p::core::transport::OptionalTransport;
use libp2p::core::upgrade::Version;
use libp2p::identity::Keypair;
use libp2p::kad::store::MemoryStore;
use libp2p::multiaddr::Protocol;
use libp2p::swarm::NetworkBehaviour;
use libp2p::swarm::behaviour::toggle::Toggle;
use libp2p::{Multiaddr, PeerId, StreamProtocol, Swarm, Transport as _, kad, noise, quic, relay, tcp, yamux};
use tokio::sync::{broadcast, watch};

use super::gate::Gate;
use super::members::Members;
use super::streams::Streams;
use super::{Settings, Transport};

/// The most bytes that may wait in the kernel to be sent on a TCP connection. It does not limit the bytes in flight.
const UNSENT_BYTES: u32 = 32 << 10;

#[derive(NetworkBehaviour)]
pub(super) struct Behaviour {
    limits: connection_limits::Behaviour,
    streams: Streams,
    pub(super) gate: Gate<ForMembers>,
}

#[derive(NetworkBehaviour)]
pub(super) struct ForMembers {
    pub(super) kad: Toggle<kad::Behaviour<MemoryStore>>,
    relay: Toggle<relay::Behaviour>,
    relayed: relay::client::Behaviour,
}

pub(super) fn multiaddr(socket: SocketAddr, transport: Transport) -> Multiaddr {
    let host = Multiaddr::from(socket.ip());
    match transport {
        Transport::Tcp => host.with(Protocol::Tcp(socket.port())),
        Transport::Quic => host.with(Protocol::Udp(socket.port())).with(Protocol::QuicV1),
    }
}

/// Sets up Kademlia, which serves only to find addresses. It stores no record, and asks nobody until a site cannot be
/// reached.
fn kademlia(me: PeerId, answers_lookups: bool) -> kad::Behaviour<MemoryStore> {
    let mut config = kad::Config::new(StreamProtocol::new("/intertie/kad/1"));
    config
        .set_record_filtering(kad::StoreInserts::FilterBoth)
        .set_periodic_bootstrap_interval(None)
        .set_query_timeout(Duration::from_secs(20));
    let mut kad = kad::Behaviour::with_config(me, MemoryStore::new(me), config);
    kad.set_mode(Some(if answers_lookups { kad::Mode::Server } else { kad::Mode::Client }));
    kad
}

/// Sets up the relay. By default a circuit would end after two minutes or 128 KiB, but only members can use the
/// relay, and their files may have any size.
fn relay(me: PeerId) -> relay::Behaviour {
    let config = relay::Config {
        max_reservations: 4096,
        max_reservations_per_peer: 8,
        max_circuits: 4096,
        max_circuits_per_peer: 1024,
        max_circuit_duration: Duration::from_secs(u32::MAX.into()),
        max_circuit_bytes: 0,
        reservation_rate_limiters: vec![],
        circuit_src_rate_limiters: vec![],
        ..relay::Config::default()
    };
    relay::Behaviour::new(me, config)
}

pub(super) fn listen(
    settings: &Settings,
    key: &WorkingKey,
    members: watch::Receiver<Members>,
    reached: broadcast::Sender<SocketAddr>,
) -> Result<Swarm<Behaviour>> {
    let Settings { listen, ref transports, discovers, answers_lookups, relays } = *settings;
    let failed = || format!("cannot listen on {listen} (stop what uses it, or change `listen` in site.toml)");
    // libp2p sets SO_REUSEPORT, so it would silently share the port with another daemon.
    if transports.contains(&Transport::Tcp) {
        drop(std::net::TcpListener::bind(listen).with_context(failed)?);
    }
    // Noise and TLS sign under prefixes of their own, which no document's tag shares.
    let keys = Keypair::ed25519_from_bytes(key.secret())?;
    let me = keys.public().to_peer_id();
    let (circuits, relayed) = relay::client::new(me);
    let tcp = match transports.contains(&Transport::Tcp) {
        true => OptionalTransport::some(tcp::tokio::Transport::new(tcp::Config::new().nodelay(true))),
        false => OptionalTransport::none(),
    };
    let tcp = tcp.map(move |stream, end| {
        if end.is_dialer()
            && let Ok(socket) = stream.0.peer_addr()
        {
            reached.send(socket).ok();
        }
        // All streams share the connection, so a message waits behind whatever the kernel has queued of large files.
        socket2::SockRef::from(&stream.0).set_tcp_notsent_lowat(UNSENT_BYTES).ok();
        stream
    });
    let mut quic = quic::Config::new(&keys);
    (quic.max_idle_timeout, quic.max_concurrent_stream_limit) = (30_000, 512);
    let quic = match transports.contains(&Transport::Quic) {
        true => OptionalTransport::some(quic::tokio::Transport::new(quic)),
        false => OptionalTransport::none(),
    };
    let transport = circuits
        .or_transport(tcp)
        .upgrade(Version::V1)
        .authenticate(noise::Config::new(&keys)?)
        .multiplex(yamux::Config::default())
        .timeout(Duration::from_secs(10))
        .map(|(peer, muxer), _| (peer, StreamMuxerBox::new(muxer)))
        .or_transport(quic.map(|(peer, muxer), _| (peer, StreamMuxerBox::new(muxer))))
        .map(|either, _| either.into_inner())
        .boxed();
    let limits = ConnectionLimits::default()
        .with_max_pending_incoming(Some(256))
        .with_max_established_incoming(Some(4096))
        .with_max_established_per_peer(Some(8));
    let for_members = ForMembers {
        kad: discovers.then(|| kademlia(me, answers_lookups)).into(),
        relay: relays.then(|| relay(me)).into(),
        relayed,
    };
    let behaviour = Behaviour {
        limits: connection_limits::Behaviour::new(limits),
        streams: Streams::default(),
        gate: Gate::new(for_members, members),
    };
    let config = libp2p::swarm::Config::with_tokio_executor().with_max_negotiating_inbound_streams(256);
    let mut swarm = Swarm::new(transport, behaviour, me, config);
    for transport in transports {
        swarm.listen_on(multiaddr(listen, *transport)).with_context(failed)?;
    }
    // A relay grants no reservation until it has an address to name in it. Nobody dials this placeholder.
    swarm.add_external_address(Protocol::Memory(0).into());
    Ok(swarm)
}
