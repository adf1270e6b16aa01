//! A job's TCP connections. Each ends in a small TCP stack here, and is continued by a socket of the wrapper's. The job's first
//! packet is answered only once that socket has connected or failed, so the job learns which it was.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, SocketAddrV4, TcpStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr, Ipv4Packet, TcpPacket};

use super::addresses::Addresses;
use super::{LARGEST_PACKET, RESOLVER};

/// The most connections that a job has at one time. A further one is refused.
const MOST_STREAMS: usize = 256;
/// The bytes that are held for each direction of a connection.
const WINDOW: usize = 128 << 10;

/// The job's network device, as the stack sees it.
struct Line<'a> {
    device: &'a File,
    /// The packet that the stack gets next.
    arrived: Option<Vec<u8>>,
}

struct Arrived(Vec<u8>);
struct Leaving<'a>(&'a File);

impl RxToken for Arrived {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl TxToken for Leaving<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(mut self, length: usize, write: F) -> R {
        let mut packet = vec![0; length];
        let result = write(&mut packet);
        // A packet that is lost is sent again.
        self.0.write_all(&packet).ok();
        result
    }
}

impl Device for Line<'_> {
    type RxToken<'a>
        = Arrived
    where
        Self: 'a;
    type TxToken<'a>
        = Leaving<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Arrived, Leaving<'_>)> {
        Some((Arrived(self.arrived.take()?), Leaving(self.device)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Leaving<'_>> {
        Some(Leaving(self.device))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut all = DeviceCapabilities::default();
        (all.medium, all.max_transmission_unit) = (Medium::Ip, LARGEST_PACKET);
        all
    }
}

struct Stack<'a> {
    line: Line<'a>,
    interface: Interface,
    sockets: SocketSet<'static>,
}

impl Stack<'_> {
    /// Gives the stack a packet, if there is one, and lets it send what is due. It resets a connection that it does not know.
    fn turn(&mut self, packet: Option<Vec<u8>>) {
        self.line.arrived = packet;
        self.interface.poll(Instant::now(), &mut self.line, &mut self.sockets);
    }

    /// Takes up the connection that begins with this packet.
    fn accept(&mut self, to: SocketAddrV4, first: Vec<u8>) -> SocketHandle {
        let mut socket = Socket::new(SocketBuffer::new(vec![0; WINDOW]), SocketBuffer::new(vec![0; WINDOW]));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        // A socket that does not listen counts as closed, and is then removed.
        socket.listen(to).ok();
        let handle = self.sockets.add(socket);
        self.turn(Some(first));
        handle
    }
}

enum Inner {
    /// The job's first packet waits for the wrapper's own connection.
    Waiting(Vec<u8>),
    Open(SocketHandle),
}

struct Stream {
    inner: Inner,
    outer: TcpStream,
    /// Whether the job, and the other machine, have yet to end what they send.
    is_sending: bool,
    is_receiving: bool,
}

fn begin_connecting(to: SocketAddr) -> io::Result<TcpStream> {
    let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
        None,
    )?;
    match rustix::net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => {
            let stream = TcpStream::from(socket);
            stream.set_nodelay(true).map(|()| stream)
        }
        Err(error) => Err(error.into()),
    }
}

/// Gives the stack the count of the bytes that a call has moved, and the caller its result.
fn counted(moved: io::Result<usize>) -> (usize, io::Result<Option<usize>>) {
    match moved {
        Ok(count) => (count, Ok(Some(count))),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => (0, Ok(None)),
        Err(error) => (0, Err(error)),
    }
}

impl Stream {
    /// Moves the bytes that can be moved now, in both directions.
    fn pass_on(&mut self, socket: &mut Socket) -> io::Result<()> {
        while socket.can_recv()
            && socket.recv(|bytes| counted(self.outer.write(bytes))).map_err(io::Error::other)??.is_some()
        {
        }
        let has_ended =
            matches!(socket.state(), State::CloseWait | State::LastAck | State::Closing | State::TimeWait);
        if has_ended && !socket.can_recv() && std::mem::take(&mut self.is_sending) {
            self.outer.shutdown(Shutdown::Write).ok();
        }
        while self.is_receiving && socket.can_send() {
            match socket.send(|room| counted(self.outer.read(room))).map_err(io::Error::other)?? {
                Some(0) => {
                    self.is_receiving = false;
                    socket.close();
                }
                Some(_) => {}
                None => break,
            }
        }
        Ok(())
    }

    /// Does what is due, and says whether the connection goes on.
    fn advance(&mut self, to: SocketAddrV4, stack: &mut Stack) -> bool {
        let handle = match &mut self.inner {
            Inner::Open(handle) => *handle,
            Inner::Waiting(first) if !matches!(self.outer.take_error(), Ok(None)) => {
                stack.turn(Some(std::mem::take(first)));
                return false;
            }
            Inner::Waiting(_) if self.outer.peer_addr().is_err() => return true,
            Inner::Waiting(first) => stack.accept(to, std::mem::take(first)),
        };
        self.inner = Inner::Open(handle);
        let socket = stack.sockets.get_mut::<Socket>(handle);
        if self.pass_on(socket).is_err() {
            socket.abort();
        }
        let is_over = matches!(socket.state(), State::Closed | State::Listen)
            || socket.state() == State::TimeWait && !self.is_sending;
        if is_over {
            stack.turn(None);
            stack.sockets.remove(handle);
        }
        !is_over
    }
}

pub(super) struct Streams<'a> {
    stack: Stack<'a>,
    /// By the job's port and the address that it connects to.
    all: HashMap<(u16, SocketAddrV4), Stream>,
}

impl<'a> Streams<'a> {
    pub(super) fn new(device: &'a File) -> Self {
        let (mut line, mut config) = (Line { device, arrived: None }, Config::new(HardwareAddress::Ip));
        config.random_seed = u64::from_le_bytes(intertie_host::random());
        let mut interface = Interface::new(config, &mut line, Instant::now());
        interface.update_ip_addrs(|own| own.extend([IpCidr::new(RESOLVER.into(), 29)]));
        interface.routes_mut().add_default_ipv4_route(RESOLVER).ok();
        interface.set_any_ip(true);
        Self { stack: Stack { line, interface, sockets: SocketSet::new(vec![]) }, all: HashMap::new() }
    }

    pub(super) fn take(&mut self, packet: &Ipv4Packet<&[u8]>, addresses: &Addresses) {
        let Ok(segment) = TcpPacket::new_checked(packet.payload()) else { return };
        let (to, bytes) =
            (SocketAddrV4::new(packet.dst_addr(), segment.dst_port()), packet.as_ref().to_vec());
        let is_first = segment.syn() && !segment.ack() && self.all.len() < MOST_STREAMS;
        match self.all.get(&(segment.src_port(), to)) {
            Some(Stream { inner: Inner::Waiting(_), .. }) => {}
            None if is_first && let Some(Ok(outer)) = addresses.route(to).map(begin_connecting) => {
                let stream =
                    Stream { inner: Inner::Waiting(bytes), outer, is_sending: true, is_receiving: true };
                self.all.insert((segment.src_port(), to), stream);
            }
            _ => self.stack.turn(Some(bytes)),
        }
    }

    /// Moves what can be moved, and gives the time until the stack has more to do by itself.
    pub(super) fn pass_on(&mut self) -> Option<Duration> {
        self.all.retain(|(_, to), stream| stream.advance(*to, &mut self.stack));
        self.stack.turn(None);
        self.stack.interface.poll_delay(Instant::now(), &self.stack.sockets).map(Into::into)
    }

    /// Whether some of what the job has sent may yet have to be passed on.
    pub(super) fn is_sending(&self) -> bool {
        self.all.values().any(|stream| stream.is_sending && matches!(stream.inner, Inner::Open(_)))
    }

    pub(super) fn awaited(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.all.values().filter_map(|stream| {
            let Inner::Open(handle) = stream.inner else {
                return Some(PollFd::new(&stream.outer, PollFlags::OUT));
            };
            let (socket, mut awaited) = (self.stack.sockets.get::<Socket>(handle), PollFlags::empty());
            awaited.set(PollFlags::OUT, socket.can_recv());
            awaited.set(PollFlags::IN, stream.is_receiving && socket.can_send());
            (!awaited.is_empty()).then(|| PollFd::new(&stream.outer, awaited))
        })
    }
}
