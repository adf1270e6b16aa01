//! A job's datagrams. Each pair of a port of the job's and an address outside has a socket, which hears only from that address.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, UdpSocket};

use rustix::event::{PollFd, PollFlags};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv4Repr, UdpPacket, UdpRepr};

use super::JOB;
use super::addresses::Addresses;

/// Beyond so many, the flow that has been silent for longest is forgotten.
const MOST_FLOWS: usize = 128;

struct Flow {
    port: u16,
    to: SocketAddrV4,
    socket: UdpSocket,
}

/// The one that the job has used last comes last.
#[derive(Default)]
pub(super) struct Flows(VecDeque<Flow>);

fn connect(to: SocketAddr) -> io::Result<UdpSocket> {
    let any = if to.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.set_nonblocking(true).and_then(|()| socket.connect(to)).map(|()| socket)
}

impl Flow {
    /// The packet that brings the job an answer.
    fn wrap(&self, answer: &[u8]) -> Vec<u8> {
        let (udp, checksums) =
            (UdpRepr { src_port: self.to.port(), dst_port: self.port }, ChecksumCapabilities::default());
        let (src_addr, payload_len) = (*self.to.ip(), udp.header_len() + answer.len());
        let ip =
            Ipv4Repr { src_addr, dst_addr: JOB, next_header: IpProtocol::Udp, payload_len, hop_limit: 64 };
        let mut packet = Ipv4Packet::new_unchecked(vec![0; ip.buffer_len() + payload_len]);
        ip.emit(&mut packet, &checksums);
        let mut datagram = UdpPacket::new_unchecked(packet.payload_mut());
        udp.emit(
            &mut datagram,
            &src_addr.into(),
            &JOB.into(),
            answer.len(),
            |to| to.copy_from_slice(answer),
            &checksums,
        );
        packet.into_inner()
    }
}

impl Flows {
    pub(super) fn take(&mut self, packet: &Ipv4Packet<&[u8]>, addresses: &Addresses) {
        let Ok(datagram) = UdpPacket::new_checked(packet.payload()) else { return };
        let (port, to) = (datagram.src_port(), SocketAddrV4::new(packet.dst_addr(), datagram.dst_port()));
        let known = self.0.iter().position(|flow| (flow.port, flow.to) == (port, to));
        let new = || Some(Flow { port, to, socket: connect(addresses.route(to)?).ok()? });
        let Some(flow) = known.and_then(|index| self.0.remove(index)).or_else(new) else { return };
        // A datagram may always be lost.
        flow.socket.send(datagram.payload()).ok();
        self.0.push_back(flow);
        self.0.drain(..self.0.len().saturating_sub(MOST_FLOWS));
    }

    pub(super) fn awaited(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.0.iter().map(|flow| PollFd::new(&flow.socket, PollFlags::IN))
    }

    /// Gives the job one answer of each flow that is `ready`, in the order of [`Self::awaited`].
    pub(super) fn pass_on(&self, ready: impl Iterator<Item = bool>, mut device: &File, buffer: &mut [u8]) {
        for (flow, _) in self.0.iter().zip(ready).filter(|(_, is_ready)| *is_ready) {
            if let Ok(length @ ..=65_507) = flow.socket.recv(buffer) {
                device.write_all(&flow.wrap(&buffer[..length])).ok();
            }
        }
    }
}
