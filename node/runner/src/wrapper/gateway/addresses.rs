//! Which addresses a job may reach.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};

use ipnet::Ipv4Net;

use super::RESOLVER;

const DNS: u16 = 53;

const fn range(first: [u8; 3], bits: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(first[0], first[1], first[2], 0), bits)
}

/// The ranges that lead to no public machine: this network, private and shared ones, loopback, link-local ones with the
/// clouds' metadata, those for protocols and benchmarks, multicast, and the reserved rest with the broadcast address.
const NEVER: [Ipv4Net; 10] = [
    range([0, 0, 0], 8),
    range([10, 0, 0], 8),
    range([100, 64, 0], 10),
    range([127, 0, 0], 8),
    range([169, 254, 0], 16),
    range([172, 16, 0], 12),
    range([192, 0, 0], 24),
    range([192, 168, 0], 16),
    range([198, 18, 0], 15),
    range([224, 0, 0], 3),
];

/// Azure serves each of its machines at this address, although it is a public one.
const AZURE_HOST: Ipv4Addr = Ipv4Addr::new(168, 63, 129, 16);

pub(super) struct Addresses {
    closed: Vec<Ipv4Net>,
    /// The node's own resolver.
    resolver: IpAddr,
}

/// Whether this machine has the address now. If that cannot be told, it counts as its own.
fn is_own(address: Ipv4Addr) -> bool {
    // A machine may let a socket bind to any address, but none sends from one that it lacks. Nothing is sent here.
    let tried = UdpSocket::bind((address, 0)).and_then(|socket| socket.connect((address, DNS)));
    !tried.is_err_and(|error| {
        matches!(error.kind(), ErrorKind::AddrNotAvailable | ErrorKind::NetworkUnreachable)
    })
}

impl Addresses {
    pub(super) fn new(closed: Vec<Ipv4Net>) -> Self {
        let settings = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        let named = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
        Self { closed, resolver: settings.lines().find_map(named).unwrap_or(Ipv4Addr::LOCALHOST.into()) }
    }

    fn is_listed(&self, address: Ipv4Addr) -> bool {
        address == AZURE_HOST || NEVER.iter().chain(&self.closed).any(|range| range.contains(&address))
    }

    /// Where the wrapper sends what the job has sent to this address, if anywhere.
    pub(super) fn route(&self, to: SocketAddrV4) -> Option<SocketAddr> {
        if to == SocketAddrV4::new(RESOLVER, DNS) {
            return Some((self.resolver, DNS).into());
        }
        (!self.is_listed(*to.ip()) && !is_own(*to.ip())).then_some(to.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_edges_of_each_closed_range_are_closed_and_their_neighbours_are_not() {
        let addresses = Addresses {
            closed: vec!["198.51.100.0/25".parse().unwrap()],
            resolver: Ipv4Addr::LOCALHOST.into(),
        };
        let listed =
            |all: &'static str| all.split(' ').map(|text| addresses.is_listed(text.parse().unwrap()));
        let closed = "0.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.53 169.254.169.254 168.63.129.16 172.16.0.0 \
            172.31.255.255 192.0.0.1 192.168.0.1 198.19.255.255 198.51.100.127 224.0.0.251 255.255.255.255";
        assert!(listed(closed).all(|is| is));
        assert!(
            listed("1.0.0.0 11.0.0.0 100.128.0.0 172.15.255.255 172.32.0.0 198.51.100.128 223.255.255.255")
                .all(|is| !is)
        );
    }
}
