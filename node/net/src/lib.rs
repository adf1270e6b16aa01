//! libp2p: TCP with Noise and yamux, QUIC, and circuits through relays, with one long-lived stream of messages on
//! each connection. Members also share Kademlia.
//!
//! This crate is internal to Intertie, and its items may change in any release.

pub mod bare;
mod command;
mod dial;
mod frames;
mod gate;
mod link;
mod members;
mod owner;
mod pace;
mod settings;
mod stack;
mod streams;
mod swarm;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use intertie_protocol::{Certificate, Listing, Message, Name, Opening, Signed, SiteId, WorkingKey};
use libp2p::PeerId;
use tokio::sync::{broadcast, mpsc, watch};
use tokio::task::AbortHandle;

use self::command::Command;
pub use self::frames::{read_larger_value, read_value, write_value};
use self::link::Link;
pub use self::link::Purpose;
use self::members::Members;
pub use self::owner::{Drops, LinkNews, Owner, Ticket};
pub use self::pace::Pace;
pub use self::settings::{Settings, Transport};
pub use self::streams::Stream;

/// Another site's request for a file or for the ledger.
pub struct Asked {
    pub site: SiteId,
    pub opening: Opening,
    pub stream: Stream,
}

#[derive(Clone)]
pub struct Net(Arc<Shared>);

struct Shared {
    certificate: Signed<Certificate>,
    transports: Vec<Transport>,
    owner: Arc<dyn Owner>,
    commands: mpsc::UnboundedSender<Command>,
    requests: mpsc::Sender<Asked>,
    /// The links to each site. Two sites that dial each other at once have two links. All links are read, and
    /// messages are written to the last link, which is the best.
    links: watch::Sender<BTreeMap<SiteId, Vec<Link>>>,
    members: watch::Sender<Members>,
    /// This lock keeps the owner's news of links in the order in which they changed.
    announcing: tokio::sync::Mutex<()>,
    diallers: Mutex<HashMap<SiteId, AbortHandle>>,
    /// Tells of each address that has accepted a TCP connection from this site, before the handshake begins.
    reached: broadcast::Sender<SocketAddr>,
    strangers: Arc<tokio::sync::Semaphore>,
    /// Why there is no link to each member that speaks none of this site's versions.
    foreign: Mutex<BTreeMap<SiteId, String>>,
}

impl Net {
    pub fn start(
        settings: Settings,
        key: &WorkingKey,
        owner: Arc<dyn Owner>,
    ) -> anyhow::Result<(Self, mpsc::Receiver<Asked>)> {
        let members = watch::Sender::new(Members::new(owner.clone()));
        let reached = broadcast::Sender::new(1024);
        let swarm = stack::listen(&settings, key, members.subscribe(), reached.clone())?;
        let (commands, orders) = mpsc::unbounded_channel();
        let (requests, asked) = mpsc::channel(64);
        let net = Self(Arc::new(Shared {
            certificate: key.certificate().clone(),
            transports: settings.transports,
            owner,
            commands,
            requests,
            links: watch::Sender::default(),
            members,
            announcing: Default::default(),
            diallers: Mutex::default(),
            reached,
            strangers: Arc::new(tokio::sync::Semaphore::new(link::MOST_STRANGERS)),
            foreign: Mutex::default(),
        }));
        tokio::spawn(swarm::drive(swarm, orders, net.clone()));
        Ok((net, asked))
    }

    pub fn id(&self) -> SiteId {
        self.0.certificate.signer()
    }

    pub fn name(&self) -> &Name {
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

    pub fn warnings(&self) -> Vec<String> {
        self.foreign().values().cloned().collect()
    }

    pub fn why_foreign(&self, site: SiteId) -> Option<String> {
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

    /// Says whether the link has the right protocols. It does not if its site has joined or left since it was made.
    fn is_rightly_judged(&self, link: &Link) -> bool {
        link.way().admitted == self.0.members.borrow().has(link.way().peer)
    }

    /// Returns the partners that relay for this site, except those that are `known`.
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

    /// Returns `tcp`, `quic` or `relay`, or `None` if there is no link.
    pub fn transport_to(&self, site: SiteId) -> Option<&'static str> {
        Some(match self.link(site)?.way().direct {
            Some((_, Transport::Tcp)) => "tcp",
            Some((_, Transport::Quic)) => "quic",
            None => "relay",
        })
    }

    pub fn set_member(&self, site: SiteId, listing: Option<Listing>) {
        listing.iter().for_each(|listing| self.retire(&listing.certificate));
        self.0.members.send_if_modified(|members| {
            let before = members.peer(site);
            members.set(site, listing);
            // The watchers care only about who is a member.
            before != members.peer(site)
        });
    }

    /// Sends a message without waiting. If there is no link the message is dropped, since the sites repeat everything
    /// on their next link.
    pub fn send(&self, site: SiteId, message: Message) {
        if let Some(link) = self.link(site) {
            link.send(message);
        }
    }

    /// Opens a separate stream to the site, for example to transfer one file.
    pub async fn open(&self, site: SiteId, purpose: Purpose) -> io::Result<Stream> {
        self.link(site).ok_or(io::ErrorKind::NotConnected)?.open(purpose).await
    }

    pub async fn until_connected(&self, site: SiteId) {
        self.0.links.subscribe().wait_for(|links| links.contains_key(&site)).await.ok();
    }
}
