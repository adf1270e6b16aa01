//! The one task that owns the swarm.

use std::collections::HashMap;
use std::time::Duration;

use futures::StreamExt;
use libp2p::core::transport::ListenerId;
use libp2p::multiaddr::Protocol;
use libp2p::swarm::dial_opts::{DialOpts, PeerCondition};
use libp2p::swarm::{ConnectionId, SwarmEvent};
use libp2p::{Multiaddr, PeerId, Swarm};
use tokio::sync::mpsc;

use super::stack::{Behaviour, BehaviourEvent, ForMembers, multiaddr};
use super::{Net, Transport, link};
use crate::command::{Attempt, Command};

struct Driver {
    swarm: Swarm<Behaviour>,
    net: Net,
    reservations: HashMap<PeerId, ListenerId>,
    /// The dials whose connections are yet to be made.
    attempts: HashMap<ConnectionId, Attempt>,
}

/// Returns the address of a circuit through a relay. There is already a link to the relay, so the relay's own address
/// does not matter.
fn circuit(relay: PeerId) -> Multiaddr {
    [Protocol::Memory(0), Protocol::P2p(relay), Protocol::P2pCircuit].into_iter().collect()
}

pub(super) async fn drive(swarm: Swarm<Behaviour>, mut commands: mpsc::UnboundedReceiver<Command>, net: Net) {
    net.0.owner.ready().await;
    let mut driver = Driver { swarm, net, reservations: HashMap::new(), attempts: HashMap::new() };
    let mut ticks =
        tokio::time::interval_at(link::upkeep::next_beat(Duration::from_secs(1)), Duration::from_secs(1));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(command) = commands.recv() => driver.obey(command),
            event = driver.swarm.select_next_some() => driver.note(event),
            _ = ticks.tick() => driver.reserve(),
        }
    }
}

impl Driver {
    fn protocols(&mut self) -> &mut ForMembers {
        &mut self.swarm.behaviour_mut().gate.inner
    }

    fn obey(&mut self, command: Command) {
        match command {
            // A site is known by its hello, not by a peer id, which changes with its working key.
            Command::Dial(socket, transport, attempt) => {
                let dial = DialOpts::unknown_peer_id().address(multiaddr(socket, transport));
                // From their listening ports, two TCP dials at once make one connection that neither side accepts.
                let dial = if transport == Transport::Tcp { dial.allocate_new_port() } else { dial };
                let dial = dial.build();
                let id = dial.connection_id();
                if self.swarm.dial(dial).is_ok() {
                    self.attempts.insert(id, attempt);
                }
            }
            Command::Circuit { relay, peer } => {
                let dial = DialOpts::peer_id(peer).condition(PeerCondition::Always);
                self.swarm.dial(dial.addresses(vec![circuit(relay)]).build()).ok();
            }
            Command::Search(peer) => _ = self.protocols().kad.as_mut().map(|kad| kad.get_closest_peers(peer)),
            Command::Seen(peer, socket, transport) => {
                self.protocols().kad.as_mut().map(|kad| kad.add_address(&peer, multiaddr(socket, transport)));
            }
            Command::Close(connection) => drop(self.swarm.close_connection(connection)),
        }
    }

    fn note(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Streams((id, mut connection))) => {
                connection.way.admitted = self.swarm.behaviour().gate.is_admitted(id);
                tokio::spawn(link::run(self.net.clone(), id, connection, self.attempts.remove(&id)));
            }
            SwarmEvent::OutgoingConnectionError { connection_id, .. }
            | SwarmEvent::ConnectionClosed { connection_id, .. } => {
                drop(self.attempts.remove(&connection_id))
            }
            SwarmEvent::ListenerClosed { listener_id, reason, .. } => {
                let relays = self.reservations.extract_if(|_, listener| *listener == listener_id).count();
                if relays == 0 {
                    tracing::error!("a listener has closed: {reason:?}");
                }
            }
            _ => {}
        }
    }

    /// A site cannot know whether others can reach it, so it always listens at its partners too.
    fn reserve(&mut self) {
        for relay in self.net.own_relays(|relay| self.reservations.contains_key(&relay)) {
            self.reservations.extend(self.swarm.listen_on(circuit(relay)).map(|listener| (relay, listener)));
        }
    }
}
