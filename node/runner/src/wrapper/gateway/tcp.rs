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
const WINDOW: usize = 256 << 10;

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
    /// Whether the other machine has reset the connection. The job hears of that once it has all that came before.
    is_reset: bool,
    /// When bytes last came from the other machine.
    heard: Instant,
}

impl Drop for Stream {
    /// The other machine must not take a part of what the job has sent for all of it.
    fn drop(&mut self) {
        if self.is_sending {
            rustix::net::sockopt::set_socket_linger(&self.outer, Some(Duration::ZERO)).ok();
        }
    }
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
fn counted(moved: io::Result<usize>) -> (usize, Result<usize, ErrorKind>) {
    (*moved.as_ref().unwrap_or(&0), moved.map_err(|error| error.kind()))
}

impl Stream {
    /// Moves the bytes that can be moved now, in both directions.
    fn pass_on(&mut self, socket: &mut Socket) {
        while socket.can_recv() && !self.is_reset {
            match socket.recv(|bytes| counted(self.outer.write(bytes))) {
                Ok(Ok(_)) => {}
                Ok(Err(ErrorKind::WouldBlock | ErrorKind::Interrupted)) | Err(_) => break,
                Ok(Err(_)) => self.is_reset = true,
            }
        }
        let has_ended =
            matches!(socket.state(), State::CloseWait | State::LastAck | State::Closing | State::TimeWait);
        if has_ended && !socket.can_recv() && std::mem::take(&mut self.is_sending) {
            self.outer.shutdown(Shutdown::Write).ok();
        }
        while self.is_receiving && socket.can_send() {
            match socket.send(|room| counted(self.outer.read(room))) {
                Ok(Ok(0)) if !self.is_reset => {
                    self.is_receiving = false;
                    socket.close();
                }
                Ok(Ok(1..)) => self.heard = Instant::now(),
                Ok(Err(ErrorKind::WouldBlock | ErrorKind::Interrupted)) | Err(_) => break,
                Ok(_) => (self.is_receiving, self.is_reset) = (false, true),
            }
        }
        if self.is_reset && !self.is_receiving && socket.send_queue() == 0 {
            socket.abort();
        }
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
        self.pass_on(socket);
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

    /// Says whether there is room for a further connection. If need be, it gives up one that the job has closed and whose other end has
    /// been silent for longest.
    fn make_room(&mut self) -> bool {
        let closed =
            self.all.iter().filter(|(_, stream)| self.all.len() >= MOST_STREAMS && !stream.is_sending);
        let oldest = closed.min_by_key(|(_, stream)| stream.heard).map(|(key, _)| *key);
        if let Some(Stream { inner: Inner::Open(handle), .. }) =
            oldest.and_then(|key| self.all.remove(&key)).as_ref()
        {
            self.stack.sockets.get_mut::<Socket>(*handle).abort();
            self.stack.turn(None);
            self.stack.sockets.remove(*handle);
        }
        self.all.len() < MOST_STREAMS
    }

    pub(super) fn take(&mut self, packet: &Ipv4Packet<&[u8]>, addresses: &Addresses) {
        let Ok(segment) = TcpPacket::new_checked(packet.payload()) else { return };
        let (to, bytes) =
            (SocketAddrV4::new(packet.dst_addr(), segment.dst_port()), packet.as_ref().to_vec());
        let is_first = segment.syn() && !segment.ack() && self.make_room();
        match self.all.get(&(segment.src_port(), to)) {
            Some(Stream { inner: Inner::Waiting(_), .. }) => {}
            None if is_first && let Some(Ok(outer)) = addresses.route(to).map(begin_connecting) => {
                let (inner, heard) = (Inner::Waiting(bytes), Instant::now());
                let stream =
                    Stream { inner, outer, is_sending: true, is_receiving: true, is_reset: false, heard };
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
        self.all
            .values()
            .any(|stream| stream.is_sending && !stream.is_reset && matches!(stream.inner, Inner::Open(_)))
    }

    pub(super) fn awaited(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.all.values().filter_map(|stream| {
            let Inner::Open(handle) = stream.inner else {
                return Some(PollFd::new(&stream.outer, PollFlags::OUT));
            };
            let (socket, mut awaited) = (self.stack.sockets.get::<Socket>(handle), PollFlags::empty());
            awaited.set(PollFlags::OUT, socket.can_recv() && !stream.is_reset);
            awaited.set(PollFlags::IN, stream.is_receiving && socket.can_send());
            (!awaited.is_empty()).then(|| PollFd::new(&stream.outer, awaited))
        })
    }
}
