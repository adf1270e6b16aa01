//! Restricts a libp2p behaviour to the federation's members. The behaviour sees no other connection.
//!
//! A stranger must be able to connect, since that is how it joins. It may not look up or relay.

use std::collections::{HashMap, HashSet};
use std::task::{Context, Poll, ready};

use either::Either;
use libp2p::PeerId;
use libp2p::core::transport::PortUse;
use libp2p::core::{Endpoint, Multiaddr};
use libp2p::swarm::behaviour::{ConnectionClosed, ConnectionEstablished, DialFailure, ListenFailure};
use libp2p::swarm::{
    ConnectionDenied, ConnectionId, FromSwarm, NetworkBehaviour, NotifyHandler, THandler, THandlerInEvent,
    THandlerOutEvent, ToSwarm, dummy,
};
use tokio::sync::watch;

use super::members::Members;

pub(super) struct Gate<B> {
    pub(super) inner: B,
    members: watch::Receiver<Members>,
    /// The connections that `inner` may see. A connection is judged once, when it is made.
    admitted: HashSet<ConnectionId>,
    established: HashMap<PeerId, Vec<ConnectionId>>,
    /// The dials that `inner` has asked for, and that have not yet begun.
    dials: HashSet<ConnectionId>,
}

impl<B: NetworkBehaviour> Gate<B> {
    pub(super) fn new(inner: B, members: watch::Receiver<Members>) -> Self {
        let (admitted, established, dials) = Default::default();
        Self { inner, members, admitted, established, dials }
    }

    pub(super) fn is_admitted(&self, connection: ConnectionId) -> bool {
        self.admitted.contains(&connection)
    }

    fn judge(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        handler: impl FnOnce(&mut B) -> Result<THandler<B>, ConnectionDenied>,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        if !self.members.borrow().has(peer) {
            return Ok(Either::Right(dummy::ConnectionHandler));
        }
        self.admitted.insert(connection);
        handler(&mut self.inner).map(Either::Left)
    }
}

impl<B: NetworkBehaviour> NetworkBehaviour for Gate<B> {
    type ConnectionHandler = Either<THandler<B>, dummy::ConnectionHandler>;
    type ToSwarm = B::ToSwarm;

    fn handle_pending_outbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: Option<PeerId>,
        addresses: &[Multiaddr],
        role: Endpoint,
    ) -> Result<Vec<Multiaddr>, ConnectionDenied> {
        let is_member = peer.is_some_and(|peer| self.members.borrow().has(peer));
        if self.dials.remove(&connection) && !is_member {
            return Err(ConnectionDenied::new("no member of the federation"));
        }
        self.inner.handle_pending_outbound_connection(connection, peer, addresses, role)
    }

    fn handle_established_inbound_connection(
        &mut self,
        id: ConnectionId,
        peer: PeerId,
        local: &Multiaddr,
        remote: &Multiaddr,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.judge(id, peer, |inner| inner.handle_established_inbound_connection(id, peer, local, remote))
    }

    fn handle_established_outbound_connection(
        &mut self,
        id: ConnectionId,
        peer: PeerId,
        address: &Multiaddr,
        role: Endpoint,
        port: PortUse,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.judge(id, peer, |inner| {
            inner.handle_established_outbound_connection(id, peer, address, role, port)
        })
    }

    fn on_swarm_event(&mut self, event: FromSwarm) {
        let event = match event {
            FromSwarm::ConnectionEstablished(new) if self.is_admitted(new.connection_id) => {
                let all = self.established.entry(new.peer_id).or_default();
                all.push(new.connection_id);
                FromSwarm::ConnectionEstablished(ConnectionEstablished {
                    other_established: all.len() - 1,
                    ..new
                })
            }
            FromSwarm::ConnectionClosed(old) if self.admitted.remove(&old.connection_id) => {
                let mut rest = self.established.remove(&old.peer_id).unwrap_or_default();
                rest.retain(|id| *id != old.connection_id);
                let remaining_established = rest.len();
                self.established.extend((!rest.is_empty()).then_some((old.peer_id, rest)));
                FromSwarm::ConnectionClosed(ConnectionClosed { remaining_established, ..old })
            }
            FromSwarm::AddressChange(change) if self.is_admitted(change.connection_id) => event,
            FromSwarm::ConnectionEstablished(_)
            | FromSwarm::ConnectionClosed(_)
            | FromSwarm::AddressChange(_) => return,
            FromSwarm::DialFailure(DialFailure { connection_id, .. })
            | FromSwarm::ListenFailure(ListenFailure { connection_id, .. }) => {
                self.admitted.remove(&connection_id);
                self.dials.remove(&connection_id);
                event
            }
            _ => event,
        };
        self.inner.on_swarm_event(event);
    }

    fn on_connection_handler_event(&mut self, peer: PeerId, id: ConnectionId, event: THandlerOutEvent<Self>) {
        let Either::Left(event) = event;
        self.inner.on_connection_handler_event(peer, id, event);
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<ToSwarm<B::ToSwarm, THandlerInEvent<Self>>> {
        loop {
            let mut action = ready!(self.inner.poll(cx));
            match &mut action {
                ToSwarm::Dial { opts } => drop(self.dials.insert(opts.connection_id())),
                // The swarm might pick a connection on which `inner` has no handler.
                ToSwarm::NotifyHandler { peer_id, handler: handler @ NotifyHandler::Any, .. } => {
                    let Some(newest) = self.established.get(peer_id).and_then(|all| all.last()) else {
                        continue;
                    };
                    *handler = NotifyHandler::One(*newest);
                }
                _ => {}
            }
            return Poll::Ready(action.map_in(Either::Left));
        }
    }
}
