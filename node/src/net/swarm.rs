//! The one task that owns the swarm. It only opens and closes connections.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use intertie_protocol::WorkingKey;
use libp2p::connection_limits::{self, ConnectionLimits};
use libp2p::core::upgrade::Version;
use libp2p::identity::Keypair;
use libp2p::multiaddr::Protocol;
use libp2p::swarm::dial_opts::DialOpts;
use libp2p::swarm::{ConnectionId, NetworkBehaviour, SwarmEvent};
use libp2p::{Multiaddr, Swarm, Transport, noise, tcp, yamux};
use tokio::sync::mpsc;

use super::streams::Streams;
use super::{Net, link};

pub(super) enum Command {
    Dial(SocketAddr),
    Close(ConnectionId),
}

#[derive(NetworkBehaviour)]
pub(super) struct Behaviour {
    limits: connection_limits::Behaviour,
    streams: Streams,
}

fn multiaddr(socket: SocketAddr) -> Multiaddr {
    Multiaddr::from(socket.ip()).with(Protocol::Tcp(socket.port()))
}

pub(super) fn listen(address: SocketAddr, key: &WorkingKey) -> Result<Swarm<Behaviour>> {
    let failed =
        || format!("cannot listen on {address} (stop what uses it, or change `listen` in site.toml)");
    // libp2p sets SO_REUSEPORT, so it would silently share the port with another daemon.
    drop(std::net::TcpListener::bind(address).with_context(failed)?);

    // Noise signs under a prefix of its own, which no document's tag shares.
    let keys = Keypair::ed25519_from_bytes(key.secret())?;
    let transport = tcp::tokio::Transport::new(tcp::Config::new().nodelay(true))
        .upgrade(Version::V1)
        .authenticate(noise::Config::new(&keys)?)
        .multiplex(yamux::Config::default())
        .timeout(Duration::from_secs(10))
        .boxed();
    let limits = ConnectionLimits::default()
        .with_max_pending_incoming(Some(256))
        .with_max_established_incoming(Some(4096))
        .with_max_established_per_peer(Some(8));
    let behaviour =
        Behaviour { limits: connection_limits::Behaviour::new(limits), streams: Streams::default() };
    let config = libp2p::swarm::Config::with_tokio_executor().with_max_negotiating_inbound_streams(256);
    let mut swarm = Swarm::new(transport, behaviour, keys.public().to_peer_id(), config);
    swarm.listen_on(multiaddr(address)).with_context(failed)?;
    Ok(swarm)
}

pub(super) async fn drive(
    mut swarm: Swarm<Behaviour>,
    mut commands: mpsc::UnboundedReceiver<Command>,
    net: Net,
) {
    loop {
        tokio::select! {
            Some(command) = commands.recv() => match command {
                // A site is known by its hello, not by a peer id, which changes with its working key.
                Command::Dial(socket) => {
                    swarm.dial(DialOpts::unknown_peer_id().address(multiaddr(socket)).allocate_new_port().build()).ok();
                }
                Command::Close(connection) => drop(swarm.close_connection(connection)),
            },
            event = swarm.select_next_some() => match event {
                SwarmEvent::Behaviour(BehaviourEvent::Streams((peer, id, connection))) => {
                    tokio::spawn(link::run(net.clone(), peer, id, connection));
                }
                SwarmEvent::ListenerClosed { reason, .. } => tracing::error!("the listener has closed: {reason:?}"),
                _ => {}
            },
        }
    }
}
