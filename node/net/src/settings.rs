//! What a site's admin chooses about its network.

use std::net::SocketAddr;

pub struct Settings {
    pub listen: SocketAddr,
    /// The transports, in the order in which they are tried.
    pub transports: Vec<Transport>,
    /// Whether the site looks addresses up in Kademlia.
    pub discovers: bool,
    /// Whether it also answers other members' lookups.
    pub answers_lookups: bool,
    /// Whether it relays connections for its partners.
    pub relays: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Tcp,
    Quic,
}
