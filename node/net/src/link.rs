//! One connection to another site: the hello, then messages both ways and requests for files.

pub(super) mod upkeep;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use intertie_host::clock::now;
use intertie_protocol::{Certificate, Message, Opening, Signed, SiteId, WIRE_VERSION, codec};
use libp2p::swarm::ConnectionId;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::timeout;

use super::command::{Attempt, Command};
use super::frames::{push_frame, read_frame, read_value, write_value};
use super::members::peer_id;
use super::streams::{Connection, Opener, Stream, Way};
use super::{Asked, Net};
use crate::owner::{Drops, LinkNews, Ticket};
use crate::pace::Pace;

const HEARTBEAT: Duration = Duration::from_secs(10);
const SILENCE: Duration = Duration::from_secs(30);

/// The most bytes of messages that may wait to be sent on a link.
const MOST_UNSENT: usize = 64 << 20;
/// The most bytes of another site's messages that may wait for this site to handle them.
const WINDOW: usize = 2 * codec::LARGEST;
/// A received message takes at least this many bytes of the window.
const LEAST_IN_WINDOW: usize = 32 << 10;
/// A message that waits to be sent counts as this many bytes more than its length.
const OVERHEAD: usize = 64;
/// The most links with sites that are not members.
pub(super) const MOST_STRANGERS: usize = 128;
/// What a heartbeat, or a request on a separate stream, costs of a site's pace.
const REQUEST: Duration = Duration::from_millis(1);
/// What a message that does not decode costs of a site's pace.
const NONSENSE: Duration = Duration::from_millis(5);
/// What a request for the whole ledger costs of a site's pace.
const LEDGER: Duration = Duration::from_millis(250);
/// The most open streams for transfers of unknown size. Both sites' streams together stay below yamux's 512, past
/// which it closes the connection.
const MOST_TRANSFERS: usize = 16;
/// Each class has a largest file size and its own number of streams, so that no file waits for much larger files.
const SIZE_CLASSES: [(u64, usize); 4] = [(256 << 10, 16), (16 << 20, 4), (1 << 30, 4), (u64::MAX, 4)];
const MOST_FOLLOWED: usize = 128;
const MOST_SERVED: usize = 256;

#[derive(Clone)]
pub(super) struct Link(Arc<Shared>);

struct Shared {
    certificate: Signed<Certificate>,
    way: Way,
    outbox: mpsc::UnboundedSender<(Vec<u8>, OwnedSemaphorePermit)>,
    unsent: Arc<Semaphore>,
    /// Why the link must end, once that has been decided.
    ending: watch::Sender<Option<&'static str>>,
    /// The window and the pace are shared by all links to the same site.
    window: Arc<Semaphore>,
    pace: Arc<Pace>,
    opener: Opener,
    transfers: Arc<Semaphore>,
    sized: [Arc<Semaphore>; 4],
    followed: Arc<Semaphore>,
}

/// What a stream is for, which decides whom it may have to wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Something brief, such as the newest output of a running job.
    Follow,
    /// A file of which so many bytes are to come.
    Bytes(u64),
    /// Anything whose size is not known.
    Other,
}

impl Purpose {
    pub fn of(follows: bool) -> Self {
        if follows { Self::Follow } else { Self::Other }
    }
}

impl Link {
    pub(super) fn way(&self) -> Way {
        self.0.way
    }

    pub(super) fn is_direct(&self) -> bool {
        self.0.way.direct.is_some()
    }

    /// Queues a message. A site that does not read loses the link rather than one message, so that both sites say
    /// everything again.
    pub(super) fn send(&self, message: Message) {
        let bytes = codec::encode(&message);
        match self.0.unsent.clone().try_acquire_many_owned((bytes.len() + OVERHEAD) as u32) {
            Ok(room) => drop(self.0.outbox.send((bytes, room))),
            Err(_) => drop(self.0.ending.send_replace(Some("it does not read what is sent"))),
        }
    }

    pub(super) fn end_if_older(&self, serial: u32) {
        if self.0.certificate.serial < serial {
            self.0.ending.send_replace(Some("its key has been replaced"));
        }
    }

    pub(super) async fn open(&self, purpose: Purpose) -> io::Result<Stream> {
        let places = match purpose {
            Purpose::Follow => &self.0.followed,
            Purpose::Bytes(count) => &self.0.sized[SIZE_CLASSES.partition_point(|(most, _)| *most < count)],
            Purpose::Other => &self.0.transfers,
        };
        let place = places.clone().acquire_owned().await.map_err(io::Error::other)?;
        let mut stream = self.0.opener.open().await?;
        stream.place = Some(place);
        Ok(stream)
    }
}

pub(super) async fn run(net: Net, id: ConnectionId, mut connection: Connection, attempt: Option<Attempt>) {
    let is_stranger = !connection.way.admitted && !connection.way.dialled;
    let Ok(_place) = is_stranger.then(|| net.0.strangers.clone().try_acquire_owned()).transpose() else {
        return net.command(Command::Close(id));
    };
    match timeout(HEARTBEAT, greet(&net, &mut connection)).await {
        Ok(Ok((certificate, stream))) => converse(&net, certificate, stream, connection, attempt).await,
        Ok(Err(error)) => count(&net, &error),
        Err(_) => {}
    }
    net.command(Command::Close(id));
}

/// Counts the errors that are the other site's doing.
fn count(net: &Net, error: &io::Error) {
    let drops = net.0.owner.drops();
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
        let is_known = connection.way.dialled || net.0.members.borrow().card(certificate.signer()).is_some();
        let mut foreign = net.foreign();
        let has_room = foreign.len() < MOST_STRANGERS;
        foreign.extend((is_known && has_room).then(|| (certificate.signer(), why.clone())));
        return Err(io::Error::new(io::ErrorKind::Unsupported, why));
    }
    net.foreign().remove(&certificate.signer());
    let allowed = net.0.owner.may_link(certificate.clone()).await;
    allowed.map_err(|why| io::Error::new(io::ErrorKind::PermissionDenied, why))?;
    Ok((certificate, stream))
}

async fn converse(
    net: &Net,
    certificate: Signed<Certificate>,
    stream: Stream,
    connection: Connection,
    attempt: Option<Attempt>,
) {
    let (site, name) = (certificate.signer(), certificate.name.clone());
    let ((outbox, unsent), other) = (mpsc::unbounded_channel(), net.link(site));
    let (window, pace) = other.map_or_else(
        || (Arc::new(Semaphore::new(WINDOW)), Arc::default()),
        |other| (other.0.window.clone(), other.0.pace.clone()),
    );
    net.retire(&certificate);
    let link = Link(Arc::new(Shared {
        certificate,
        way: connection.way,
        outbox,
        unsent: Arc::new(Semaphore::new(MOST_UNSENT)),
        ending: Default::default(),
        window,
        pace,
        opener: connection.opener,
        transfers: Arc::new(Semaphore::new(MOST_TRANSFERS)),
        sized: SIZE_CLASSES.map(|(_, places)| Arc::new(Semaphore::new(places))),
        followed: Arc::new(Semaphore::new(MOST_FOLLOWED)),
    }));
    note_address(net, site, connection.way);
    if change_links(net, site, |links| links.push(link.clone())).await == 1 {
        tracing::info!("connected to {name}");
    }
    drop(attempt);
    let ((reader, writer), mut ending) = (tokio::io::split(stream), link.0.ending.subscribe());
    let error = tokio::select! {
        Err(error) = receive(net, site, &link, reader) => error,
        Err(error) = transmit(unsent, writer) => error,
        () = accept(net, site, &link, connection.inbound) => io::Error::other("the connection closed"),
        Ok(why) = ending.wait_for(Option::is_some) => io::Error::other(why.unwrap_or_default()),
        why = upkeep::outlive(net, site, &link) => io::Error::other(why),
        never = upkeep::measure(net, site, &link) => match never {},
    };
    count(net, &error);
    if change_links(net, site, |links| links.retain(|other| !Arc::ptr_eq(&other.0, &link.0))).await == 0 {
        tracing::info!("disconnected from {name}: {error}");
    }
}

/// Notes the host from which a member calls, with the port on its card. That address is worth trying when the card's
/// own addresses fail.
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
    own.sort_by_key(|link| (link.0.certificate.serial, link.is_direct(), net.is_rightly_judged(link)));
    let (count, newest) = (own.len(), own.last().map(|link| link.0.certificate.clone()));
    net.0.links.send_modify(|links| {
        drop(if own.is_empty() { links.remove(&site) } else { links.insert(site, own) })
    });
    net.0.owner.note(newest.map_or(LinkNews::Disconnected(site), LinkNews::Connected)).await;
    count
}

/// Reads the link's messages and hands them to the owner. Reading pauses while the site exceeds its pace or its
/// window, which holds up no other site.
async fn receive(net: &Net, site: SiteId, link: &Link, reader: impl AsyncRead + Unpin) -> io::Result<()> {
    let (mut reader, pace) = (BufReader::new(reader), &link.0.pace);
    loop {
        let frame = timeout(SILENCE, read_frame(&mut reader, codec::LARGEST)).await??;
        // A large message costs a second for each 64M.
        pace.spend(if frame.is_empty() { REQUEST } else { Duration::from_micros(frame.len() as u64 / 64) })
            .await;
        let size = frame.len().max(LEAST_IN_WINDOW) as u32;
        let place = link.0.window.clone().acquire_many_owned(size).await.map_err(io::Error::other)?;
        if frame.is_empty() || link.0.ending.borrow().is_some() {
            continue;
        }
        match codec::decode(&frame) {
            Ok(message) => {
                net.0.owner.hear(site, message, Ticket { _place: place, pace: pace.clone() }).await
            }
            Err(error) => {
                pace.charge(NONSENSE);
                Drops::count(&net.0.owner.drops().malformed, error);
            }
        }
    }
}

async fn transmit(
    mut unsent: mpsc::UnboundedReceiver<(Vec<u8>, OwnedSemaphorePermit)>,
    mut writer: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut messages = Vec::new();
    loop {
        let mut buffer = Vec::new();
        if tokio::time::timeout_at(upkeep::next_beat(HEARTBEAT), unsent.recv_many(&mut messages, 64))
            .await
            .is_err()
        {
            push_frame(&mut buffer, &[]);
        }
        messages.iter_mut().for_each(|(bytes, _)| push_frame(&mut buffer, &std::mem::take(bytes)));
        writer.write_all(&buffer).await?;
        messages.clear();
        writer.flush().await?;
    }
}

async fn accept(net: &Net, site: SiteId, link: &Link, mut inbound: mpsc::UnboundedReceiver<Stream>) {
    let places = Arc::new(Semaphore::new(MOST_SERVED));
    while let Some(mut stream) = inbound.recv().await {
        stream.place = places.clone().acquire_owned().await.ok();
        let (net, pace) = (net.clone(), link.0.pace.clone());
        pace.spend(REQUEST).await;
        tokio::spawn(async move {
            match timeout(HEARTBEAT, read_value(&mut stream)).await {
                Ok(Ok(
                    opening @ (Opening::Fetch { .. }
                    | Opening::Ledger { .. }
                    | Opening::Probe { .. }
                    | Opening::Manifest { .. }
                    | Opening::Chunks { .. }
                    | Opening::Pieces { .. }
                    | Opening::Census { .. }
                    | Opening::Look { .. }),
                )) => {
                    pace.charge(
                        LEDGER * matches!(opening, Opening::Ledger { .. } | Opening::Census { .. }).into(),
                    );
                    net.0.requests.send(Asked { site, opening, stream }).await.ok();
                }
                Ok(Ok(Opening::Clock)) => {
                    let answer =
                        async { write_value(&mut stream, &now()).await.and(stream.shutdown().await) };
                    timeout(HEARTBEAT, answer).await.ok();
                }
                Ok(Ok(Opening::Hello { .. })) => {
                    Drops::count(&net.0.owner.drops().malformed, "a second hello")
                }
                Ok(Err(error)) => count(&net, &error),
                Err(_) => {}
            }
        });
    }
}
