//! A libp2p behaviour that hands each connection's raw streams to a task of its own.
//!
//! request-response fails requests past its limits, and libp2p-stream drops inbound streams that are not taken at
//! once. Here they queue.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use libp2p::core::transport::PortUse;
use libp2p::core::upgrade::ReadyUpgrade;
use libp2p::core::{Endpoint, Multiaddr};
use libp2p::multiaddr::Protocol;
use libp2p::swarm::handler::{ConnectionEvent, FullyNegotiatedInbound, FullyNegotiatedOutbound};
use libp2p::swarm::{
    ConnectionDenied, ConnectionHandler, ConnectionHandlerEvent, ConnectionId, FromSwarm, NetworkBehaviour,
    SubstreamProtocol, ToSwarm,
};
use libp2p::{PeerId, StreamProtocol};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt};

use crate::Transport;

/// On a slow link that is busy, opening a stream takes longer than the 10 s that libp2p would allow.
const OPEN_WITHIN: std::time::Duration = std::time::Duration::from_secs(30);

const PROTOCOL: ReadyUpgrade<StreamProtocol> = ReadyUpgrade::new(StreamProtocol::new("/intertie/1"));

pub struct Stream {
    inner: Compat<libp2p::Stream>,
    /// One of the connection's limited places, given back when the stream is dropped.
    pub(super) place: Option<OwnedSemaphorePermit>,
}

type Wanted = oneshot::Sender<Stream>;

/// How a connection came about.
#[derive(Clone, Copy, Debug)]
pub(super) struct Way {
    pub(super) peer: PeerId,
    pub(super) dialled: bool,
    /// Where the connection comes from, unless it is relayed.
    pub(super) direct: Option<(IpAddr, Transport)>,
    pub(super) relay: Option<PeerId>,
    /// Whether the connection has the protocols that are for members.
    pub(super) admitted: bool,
}

impl Way {
    /// `route` names the relay, if there is one.
    fn new(peer: PeerId, dialled: bool, route: &Multiaddr, remote: &Multiaddr) -> Self {
        let relay = route.iter().zip(route.iter().skip(1)).find_map(|pair| match pair {
            (Protocol::P2p(relay), Protocol::P2pCircuit) => Some(relay),
            _ => None,
        });
        let transport =
            if remote.iter().any(|part| part == Protocol::QuicV1) { Transport::Quic } else { Transport::Tcp };
        let host = match remote.iter().next().filter(|_| relay.is_none()) {
            Some(Protocol::Ip4(host)) => Some(host.into()),
            Some(Protocol::Ip6(host)) => Some(host.into()),
            _ => None,
        };
        Self { peer, dialled, direct: host.map(|host| (host, transport)), relay, admitted: false }
    }
}

/// One connection's streams. yamux or QUIC bounds how many there are.
#[derive(Debug)]
pub(super) struct Connection {
    pub(super) way: Way,
    pub(super) opener: Opener,
    pub(super) inbound: mpsc::UnboundedReceiver<Stream>,
}

#[derive(Clone, Debug)]
pub(super) struct Opener(mpsc::UnboundedSender<Wanted>);

impl Opener {
    pub(super) async fn open(&self) -> io::Result<Stream> {
        let (wanted, stream) = oneshot::channel();
        self.0.send(wanted).ok();
        stream.await.map_err(|_| io::ErrorKind::ConnectionAborted.into())
    }
}

#[derive(Default)]
pub(super) struct Streams {
    ready: std::collections::VecDeque<(ConnectionId, Connection)>,
}

pub(super) struct Handler {
    /// The connection is kept here until the swarm has accepted it.
    unannounced: Option<Connection>,
    wanted: mpsc::UnboundedReceiver<Wanted>,
    inbound: mpsc::UnboundedSender<Stream>,
}

impl Handler {
    fn new(way: Way) -> Self {
        let ((opener, wanted), (arrived, inbound)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        Self {
            unannounced: Some(Connection { way, opener: Opener(opener), inbound }),
            wanted,
            inbound: arrived,
        }
    }
}

impl NetworkBehaviour for Streams {
    type ConnectionHandler = Handler;
    type ToSwarm = (ConnectionId, Connection);

    fn handle_established_inbound_connection(
        &mut self,
        _: ConnectionId,
        peer: PeerId,
        local: &Multiaddr,
        remote: &Multiaddr,
    ) -> Result<Handler, ConnectionDenied> {
        Ok(Handler::new(Way::new(peer, false, local, remote)))
    }

    fn handle_established_outbound_connection(
        &mut self,
        _: ConnectionId,
        peer: PeerId,
        address: &Multiaddr,
        _: Endpoint,
        _: PortUse,
    ) -> Result<Handler, ConnectionDenied> {
        Ok(Handler::new(Way::new(peer, true, address, address)))
    }

    fn on_swarm_event(&mut self, _: FromSwarm) {}

    fn on_connection_handler_event(&mut self, _: PeerId, id: ConnectionId, connection: Connection) {
        self.ready.push_back((id, connection));
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ToSwarm<Self::ToSwarm, Infallible>> {
        self.ready.pop_front().map_or(Poll::Pending, |ready| Poll::Ready(ToSwarm::GenerateEvent(ready)))
    }
}

impl ConnectionHandler for Handler {
    type FromBehaviour = Infallible;
    type ToBehaviour = Connection;
    type InboundProtocol = ReadyUpgrade<StreamProtocol>;
    type OutboundProtocol = ReadyUpgrade<StreamProtocol>;
    type InboundOpenInfo = ();
    type OutboundOpenInfo = Wanted;

    fn listen_protocol(&self) -> SubstreamProtocol<Self::InboundProtocol> {
        SubstreamProtocol::new(PROTOCOL, ()).with_timeout(OPEN_WITHIN)
    }

    /// The connection is always kept alive, since its own task closes it.
    fn connection_keep_alive(&self) -> bool {
        true
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<ConnectionHandlerEvent<Self::OutboundProtocol, Wanted, Connection>> {
        if let Some(connection) = self.unannounced.take() {
            return Poll::Ready(ConnectionHandlerEvent::NotifyBehaviour(connection));
        }
        let Poll::Ready(Some(wanted)) = self.wanted.poll_recv(cx) else { return Poll::Pending };
        Poll::Ready(ConnectionHandlerEvent::OutboundSubstreamRequest {
            protocol: SubstreamProtocol::new(PROTOCOL, wanted).with_timeout(OPEN_WITHIN),
        })
    }

    fn on_behaviour_event(&mut self, event: Infallible) {
        match event {}
    }

    fn on_connection_event(
        &mut self,
        event: ConnectionEvent<Self::InboundProtocol, Self::OutboundProtocol, (), Wanted>,
    ) {
        let wrap = |stream: libp2p::Stream| Stream { inner: stream.compat(), place: None };
        match event {
            ConnectionEvent::FullyNegotiatedInbound(FullyNegotiatedInbound { protocol, .. }) => {
                self.inbound.send(wrap(protocol)).ok();
            }
            ConnectionEvent::FullyNegotiatedOutbound(FullyNegotiatedOutbound { protocol, info }) => {
                info.send(wrap(protocol)).ok();
            }
            // A failure drops the sender, which the opener sees.
            _ => {}
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}
