//! What other tasks ask of the task that owns the swarm.

use std::net::SocketAddr;

use libp2p::PeerId;
use libp2p::swarm::ConnectionId;
use tokio::sync::oneshot;

use crate::settings::Transport;

/// Is dropped once a dial has made a link, or has failed.
pub(super) type Attempt = oneshot::Sender<()>;

pub(super) enum Command {
    Dial(SocketAddr, Transport, Attempt),
    Circuit {
        relay: PeerId,
        peer: PeerId,
    },
    /// Kademlia dials the site if any member has seen it.
    Search(PeerId),
    Seen(PeerId, SocketAddr, Transport),
    Close(ConnectionId),
}
