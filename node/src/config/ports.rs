//! The ports that a config has the daemon listen on.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::{fmt, io};

use intertie_net::Transport;

use super::Config;

pub(crate) struct Port {
    pub(crate) address: SocketAddr,
    pub(crate) is_tcp: bool,
    section: &'static str,
}

impl Config {
    pub(crate) fn ports(&self) -> Vec<Port> {
        let net = self.net();
        let own =
            |transport| Port { address: net.listen, is_tcp: transport == Transport::Tcp, section: "network" };
        let api = self.api.listen().map(|address| Port { address, is_tcp: true, section: "api" });
        net.transports.iter().copied().map(own).chain(api).collect()
    }
}

impl Port {
    pub(crate) fn try_bind(&self) -> io::Result<()> {
        match self.is_tcp {
            true => TcpListener::bind(self.address).map(drop),
            false => UdpSocket::bind(self.address).map(drop),
        }
    }

    /// If it is taken.
    pub(crate) fn remedy(&self) -> String {
        format!("stop what uses it, which `ss -tulpn` names, or change `listen` under [{}]", self.section)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.address, if self.is_tcp { "TCP" } else { "UDP" })
    }
}
