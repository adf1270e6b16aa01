//! What other tasks ask of the task that owns the swarm.

use std::net::SocketAddr;

use intertie_protocol::Listing;
use libp2p::PeerId;
use libp2p::gossipsub::{MessageAcceptance, MessageId};
use libp2p::swarm::ConnectionId;

use crate::settings::Transport;

pub(super) enum Command {
    Dial(SocketAddr, Transport),
    Circuit {
        relay: PeerId,
        peer: PeerId,
    },
    /// Kademlia dials the site if any member has seen it.
    Search(PeerId),
    Seen(PeerId, SocketAddr, Transport),
    Close(ConnectionId),
    Publish(Vec<Listing>),
    Checked(MessageId, PeerId, MessageAcceptance),
}
