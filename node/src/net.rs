//! libp2p: TCP with Noise and yamux, QUIC, and circuits through relays, with one long-lived stream of messages on
//! each connection. Members also share gossipsub and Kademlia.

pub mod bare;
mod dial;
mod frames;
mod gate;
mod link;
mod members;
mod stack;
mod streams;
mod swarm;
mod upkeep;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use intertie_core::Discovery;
use intertie_protocol::{Certificate, Listing, Message, Name, Opening, Signed, SiteId, WorkingKey};
use libp2p::PeerId;
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;

pub(crate) use self::frames::{read_value, write_value};
use self::link::Link;
pub(crate) use self::link::Purpose;
use self::members::Members;
pub(crate) use self::streams::Stream;
use self::swarm::Command;
use crate::config::Transport;
use crate::daemon::Engine;

pub(crate) struct Settings {
    pub(crate) listen: SocketAddr,
    /// In the order in which they are tried.
    pub(crate) transports: Vec<Transport>,
    pub(crate) discovery: Discovery,
    pub(crate) relays: bool,
}

/// Another site's request for a file or for the ledger.
pub(crate) struct Asked {
    pub(crate) site: SiteId,
    pub(crate) opening: Opening,
    pub(crate) stream: Stream,
}

#[derive(Clone)]
pub(crate) struct Net(Arc<Shared>);

struct Shared {
    certificate: Signed<Certificate>,
    transports: Vec<Transport>,
    engine: Engine,
    commands: mpsc::UnboundedSender<Command>,
    requests: mpsc::Sender<Asked>,
    /// Two sites that dial each other at once have two links. All are read, and the last, the best, is written to.
    links: watch::Sender<BTreeMap<SiteId, Vec<Link>>>,
    members: watch::Sender<Members>,
    /// Keeps the state machine's news of links in the order in which they changed.
    announcing: tokio::sync::Mutex<()>,
    diallers: Mutex<HashMap<SiteId, AbortHandle>>,
    strangers: Arc<tokio::sync::Semaphore>,
    /// Of the members that speak no version that this site does: why there is no link.
    foreign: Mutex<BTreeMap<SiteId, String>>,
}

impl Net {
    pub(crate) fn start(
        settings: Settings,
        key: &WorkingKey,
        engine: Engine,
        store: intertie_store::Store,
    ) -> anyhow::Result<(Self, mpsc::Receiver<Asked>)> {
        let members = watch::Sender::new(Members::new(store));
        let swarm = stack::listen(&settings, key, members.subscribe())?;
        let (commands, orders) = mpsc::unbounded_channel();
        let (requests, asked) = mpsc::channel(64);
        let net = Self(Arc::new(Shared {
            certificate: key.certificate().clone(),
            transports: settings.transports,
            engine,
            commands,
            requests,
            links: watch::Sender::default(),
            members,
            announcing: Default::default(),
            diallers: Mutex::default(),
            strangers: Arc::new(tokio::sync::Semaphore::new(link::MOST_STRANGERS)),
            foreign: Mutex::default(),
        }));
        tokio::spawn(swarm::drive(swarm, orders, net.clone()));
        Ok((net, asked))
    }

    pub(crate) fn id(&self) -> SiteId {
        self.0.certificate.signer()
    }

    pub(crate) fn name(&self) -> &Name {
        &self.0.certificate.name
    }

    fn command(&self, command: Command) {
        self.0.commands.send(command).ok();
    }

    fn diallers(&self) -> MutexGuard<'_, HashMap<SiteId, AbortHandle>> {
        self.0.diallers.lock().expect("a panic ends the process")
    }

    fn foreign(&self) -> MutexGuard<'_, BTreeMap<SiteId, String>> {
        self.0.foreign.lock().expect("a panic ends the process")
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        self.foreign().values().cloned().collect()
    }

    pub(crate) fn why_foreign(&self, site: SiteId) -> Option<String> {
        self.foreign().get(&site).cloned()
    }

    /// Ends the links that a site's earlier keys have made.
    fn retire(&self, certificate: &Signed<Certificate>) {
        let links = self.0.links.borrow().get(&certificate.signer()).cloned().unwrap_or_default();
        links.iter().for_each(|link| link.end_if_older(certificate.serial));
    }

    fn link(&self, site: SiteId) -> Option<Link> {
        self.0.links.borrow().get(&site)?.last().cloned()
    }

    /// A link that was made before its site joined, or left, has the wrong protocols.
    fn is_rightly_judged(&self, link: &Link) -> bool {
        link.way().admitted == self.0.members.borrow().has(link.way().peer)
    }

    /// But for those that are `known`.
    fn own_relays(&self, known: impl Fn(PeerId) -> bool) -> Vec<PeerId> {
        let (links, diallers) =
            (self.0.links.borrow().clone(), self.diallers().keys().copied().collect::<Vec<_>>());
        let best = diallers.into_iter().filter_map(|site| Some((site, links.get(&site)?.last()?.way())));
        let usable = best.filter(|(_, way)| way.direct.is_some() && way.admitted && !known(way.peer));
        usable
            .filter(|(site, _)| self.0.members.borrow().relays_for(*site, self.id()))
            .map(|(_, way)| way.peer)
            .collect()
    }

    /// `tcp`, `quic` or `relay`.
    pub(crate) fn transport_to(&self, site: SiteId) -> Option<&'static str> {
        Some(match self.link(site)?.way().direct {
            Some((_, Transport::Tcp)) => "tcp",
            Some((_, Transport::Quic)) => "quic",
            None => "relay",
        })
    }

    pub(crate) fn set_member(&self, site: SiteId, listing: Option<Listing>) {
        listing.iter().for_each(|listing| self.retire(&listing.certificate));
        self.0.members.send_if_modified(|members| {
            let before = members.peer(site);
            members.set(site, listing);
            // Those who watch care only for who is a member.
            before != members.peer(site)
        });
    }

    pub(crate) fn publish(&self, cards: Vec<Listing>) {
        self.command(Command::Publish(cards));
    }

    /// Never waits. A message that finds no link is dropped, since all is said again on the next.
    pub(crate) fn send(&self, site: SiteId, message: Message) {
        if let Some(link) = self.link(site) {
            link.send(message);
        }
    }

    /// A stream for one file.
    pub(crate) async fn open(&self, site: SiteId, purpose: Purpose) -> io::Result<Stream> {
        self.link(site).ok_or(io::ErrorKind::NotConnected)?.open(purpose).await
    }

    pub(crate) async fn until_connected(&self, site: SiteId) {
        self.0.links.subscribe().wait_for(|links| links.contains_key(&site)).await.ok();
    }
}
