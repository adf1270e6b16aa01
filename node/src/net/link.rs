//! One connection to another site: the hello, then messages both ways and requests for files.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use intertie_protocol::{Certificate, Message, Opening, Signed, SiteId, WIRE_VERSION, codec};

use libp2p::swarm::ConnectionId;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::time::timeout;

use super::frames::{push_frame, read_frame, read_value, write_value};
use super::members::peer_id;
use super::streams::{Connection, Opener, Stream, Way};
use super::swarm::Command;
use super::{Asked, Net, upkeep};
use crate::daemon::{Drops, now};
use crate::site::Event;

const HEARTBEAT: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(30);

const MOST_UNSENT: usize = 65_536;
/// Both sites' streams together stay below yamux's 512, past which it closes the connection.
const MOST_TRANSFERS: usize = 16;
const MOST_FOLLOWED: usize = 128;
const MOST_SERVED: usize = 256;

#[derive(Clone)]
pub(super) struct Link(Arc<Shared>);

struct Shared {
    certificate: Signed<Certificate>,
    way: Way,
    outbox: mpsc::Sender<Box<Message>>,
    overflow: Notify,
    opener: Opener,
    transfers: Arc<Semaphore>,
    followed: Arc<Semaphore>,
}

impl Link {
    pub(super) fn way(&self) -> Way {
        self.0.way
    }

    pub(super) fn is_direct(&self) -> bool {
        self.0.way.direct.is_some()
    }

    /// A site that does not read loses the link rather than one message, so that both say everything again.
    pub(super) fn send(&self, message: Message) {
        if self.0.outbox.try_send(Box::new(message)).is_err() {
            self.0.overflow.notify_one();
        }
    }

    pub(super) async fn open(&self, follow: bool) -> io::Result<Stream> {
        let places = if follow { &self.0.followed } else { &self.0.transfers };
        let place = places.clone().acquire_owned().await.map_err(io::Error::other)?;
        let mut stream = self.0.opener.open().await?;
        stream.place = Some(place);
        Ok(stream)
    }
}

pub(super) async fn run(net: Net, id: ConnectionId, mut connection: Connection) {
    match timeout(HEARTBEAT, greet(&net, &mut connection)).await {
        Ok(Ok((certificate, stream))) => converse(&net, certificate, stream, connection).await,
        Ok(Err(error)) => count(&net, &error),
        Err(_) => {}
    }
    net.command(Command::Close(id));
}

/// Counts the errors that are the other site's doing.
fn count(net: &Net, error: &io::Error) {
    let drops = &net.0.engine.drops;
    match error.kind() {
        io::ErrorKind::FileTooLarge => Drops::count(&drops.oversized, error),
        io::ErrorKind::InvalidData | io::ErrorKind::Unsupported => Drops::count(&drops.malformed, error),
        io::ErrorKind::PermissionDenied => Drops::count(&drops.unauthorised, error),
        _ => {}
    }
}

async fn greet(net: &Net, connection: &mut Connection) -> io::Result<(Signed<Certificate>, Stream)> {
    let mut stream = if connection.way.dialled {
        connection.opener.open().await?
    } else {
        connection.inbound.recv().await.ok_or(io::ErrorKind::ConnectionAborted)?
    };
    let own = net.0.certificate.clone();
    write_value(
        &mut stream,
        &Opening::Hello { oldest: WIRE_VERSION, newest: WIRE_VERSION, certificate: own },
    )
    .await?;
    let denied = |why| io::Error::new(io::ErrorKind::PermissionDenied, why);
    let Opening::Hello { oldest, newest, certificate } = read_value(&mut stream).await? else {
        return Err(denied("a request before the hello"));
    };
    if certificate.verify_root().is_err() || peer_id(&certificate) != Some(connection.way.peer) {
        return Err(denied("a hello whose certificate is not for the connection's key"));
    }
    if !(oldest..=newest).contains(&WIRE_VERSION) {
        let name = &certificate.name;
        let why = format!(
            "{name} speaks versions {oldest} to {newest}, and this site {WIRE_VERSION}; upgrade the older"
        );
        return Err(io::Error::new(io::ErrorKind::Unsupported, why));
    }
    let shown = certificate.clone();
    let allowed = net.0.engine.call(move |own| own.may_link(&shown)).await;
    allowed.map_err(|why| io::Error::new(io::ErrorKind::PermissionDenied, why))?;
    Ok((certificate, stream))
}

async fn converse(net: &Net, certificate: Signed<Certificate>, stream: Stream, connection: Connection) {
    let (site, name) = (certificate.signer(), certificate.name.clone());
    let (outbox, unsent) = mpsc::channel(MOST_UNSENT);
    let link = Link(Arc::new(Shared {
        certificate,
        way: connection.way,
        outbox,
        overflow: Notify::new(),
        opener: connection.opener,
        transfers: Arc::new(Semaphore::new(MOST_TRANSFERS)),
        followed: Arc::new(Semaphore::new(MOST_FOLLOWED)),
    }));
    note_address(net, site, connection.way);
    if change_links(net, site, |links| links.push(link.clone())).await == 1 {
        tracing::info!("connected to {name}");
    }
    let (reader, writer) = tokio::io::split(stream);
    let error = tokio::select! {
        Err(error) = receive(net, site, reader) => error,
        Err(error) = transmit(unsent, writer) => error,
        () = accept(net, site, connection.inbound) => io::Error::other("the connection closed"),
        () = link.0.overflow.notified() => io::Error::other("it does not read what is sent"),
        why = upkeep::outlive(net, site, &link) => io::Error::other(why),
        never = upkeep::measure(net, site, &link) => match never {},
    };
    count(net, &error);
    if change_links(net, site, |links| links.retain(|other| !Arc::ptr_eq(&other.0, &link.0))).await == 0 {
        tracing::info!("disconnected from {name}: {error}");
    }
}

/// Where a member calls from, with the port on its card, is worth trying when its card's addresses fail.
fn note_address(net: &Net, site: SiteId, way: Way) {
    let members = net.0.members.borrow();
    let port = members.card(site).and_then(|card| card.addresses.first()?.rsplit(':').next()?.parse().ok());
    if let (Some((host, transport)), Some(port), false) = (way.direct, port, way.dialled) {
        net.command(Command::Seen(way.peer, (host, port).into(), transport));
    }
}

/// Returns how many links to the site there now are.
async fn change_links(net: &Net, site: SiteId, change: impl FnOnce(&mut Vec<Link>)) -> usize {
    let _in_order = net.0.announcing.lock().await;
    let mut own = net.0.links.borrow().get(&site).cloned().unwrap_or_default();
    change(&mut own);
    own.sort_by_key(|link| (link.is_direct(), net.is_rightly_judged(link)));
    let (count, newest) = (own.len(), own.last().map(|link| link.0.certificate.clone()));
    net.0.links.send_modify(|links| {
        drop(if own.is_empty() { links.remove(&site) } else { links.insert(site, own) })
    });
    net.0.engine.event(newest.map_or(Event::Disconnected(site), Event::Connected)).await;
    count
}

async fn receive(net: &Net, site: SiteId, reader: impl AsyncRead + Unpin) -> io::Result<()> {
    let mut reader = BufReader::new(reader);
    loop {
        let frame = timeout(SILENCE, read_frame(&mut reader, codec::LARGEST)).await??;
        if frame.is_empty() {
            continue;
        }
        match codec::decode(&frame) {
            Ok(message) => net.0.engine.event(Event::Message(site, message)).await,
            Err(error) => Drops::count(&net.0.engine.drops.malformed, error),
        }
    }
}

async fn transmit(
    mut unsent: mpsc::Receiver<Box<Message>>,
    mut writer: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut messages = Vec::new();
    loop {
        let mut buffer = Vec::new();
        if timeout(HEARTBEAT, unsent.recv_many(&mut messages, 64)).await.is_err() {
            push_frame(&mut buffer, &[]);
        }
        messages.drain(..).for_each(|message| push_frame(&mut buffer, &codec::encode(&message)));
        writer.write_all(&buffer).await?;
        writer.flush().await?;
    }
}

async fn accept(net: &Net, site: SiteId, mut inbound: mpsc::UnboundedReceiver<Stream>) {
    let places = Arc::new(Semaphore::new(MOST_SERVED));
    while let Some(mut stream) = inbound.recv().await {
        stream.place = places.clone().acquire_owned().await.ok();
        let net = net.clone();
        tokio::spawn(async move {
            match timeout(HEARTBEAT, read_value(&mut stream)).await {
                Ok(Ok(opening @ (Opening::Fetch { .. } | Opening::Ledger | Opening::Probe { .. }))) => {
                    net.0.requests.send(Asked { site, opening, stream }).await.ok();
                }
                Ok(Ok(Opening::Clock)) => {
                    let answer =
                        async { write_value(&mut stream, &now()).await.and(stream.shutdown().await) };
                    timeout(HEARTBEAT, answer).await.ok();
                }
                Ok(Ok(Opening::Hello { .. })) => {
                    Drops::count(&net.0.engine.drops.malformed, "a second hello")
                }
                Ok(Err(error)) => count(&net, &error),
                Err(_) => {}
            }
        });
    }
}
