//! libp2p: TCP, Noise and yamux, with one long-lived stream of messages on each connection.

mod frames;
mod link;
mod streams;
mod swarm;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use intertie_protocol::{Certificate, Hash, Message, Name, Part, Signed, SiteId, WorkingKey};
use tokio::sync::{mpsc, watch};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

pub(crate) use self::frames::{read_value, write_value};
use self::link::Link;
pub(crate) use self::streams::Stream;
use self::swarm::Command;
use crate::daemon::Engine;

/// The head start that each address of a site has over its next.
const STAGGER: Duration = Duration::from_millis(300);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// Another site's request for a file.
pub(crate) struct Asked {
    pub(crate) site: SiteId,
    pub(crate) contract: Hash,
    pub(crate) part: Part,
    pub(crate) offset: u64,
    pub(crate) follow: bool,
    pub(crate) stream: Stream,
}

#[derive(Clone)]
pub(crate) struct Net(Arc<Shared>);

struct Shared {
    certificate: Signed<Certificate>,
    engine: Engine,
    commands: mpsc::UnboundedSender<Command>,
    fetches: mpsc::Sender<Asked>,
    /// Two sites that dial each other at once have two links. Both are read, and the newest is written to.
    links: watch::Sender<HashMap<SiteId, Vec<Link>>>,
    /// Keeps the state machine's news of links in the order in which they changed.
    announcing: tokio::sync::Mutex<()>,
    diallers: Mutex<HashMap<SiteId, AbortHandle>>,
}

impl Net {
    pub(crate) fn start(
        listen: SocketAddr,
        key: &WorkingKey,
        engine: Engine,
    ) -> anyhow::Result<(Self, mpsc::Receiver<Asked>)> {
        let swarm = swarm::listen(listen, key)?;
        let (commands, orders) = mpsc::unbounded_channel();
        let (fetches, asked) = mpsc::channel(64);
        let net = Self(Arc::new(Shared {
            certificate: key.certificate().clone(),
            engine,
            commands,
            fetches,
            links: watch::Sender::default(),
            announcing: Default::default(),
            diallers: Mutex::default(),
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

    fn link(&self, site: SiteId) -> Option<Link> {
        self.0.links.borrow().get(&site)?.last().cloned()
    }

    /// Never waits. A message that finds no link is dropped, since all is said again on the next.
    pub(crate) fn send(&self, site: SiteId, message: Message) {
        if let Some(link) = self.link(site) {
            link.send(message);
        }
    }

    /// A stream for one file. Those that follow a running job have their own places, so they hold up no transfer.
    pub(crate) async fn open(&self, site: SiteId, follow: bool) -> io::Result<Stream> {
        self.link(site).ok_or(io::ErrorKind::NotConnected)?.open(follow).await
    }

    pub(crate) async fn until_connected(&self, site: SiteId) {
        self.0.links.subscribe().wait_for(|links| links.contains_key(&site)).await.ok();
    }

    /// Replaces the site's earlier addresses. libp2p itself never dials again.
    pub(crate) fn keep_dialling(&self, site: SiteId, addresses: Vec<String>) {
        let mut diallers = self.0.diallers.lock().expect("a panic ends the process");
        diallers.remove(&site).iter().for_each(AbortHandle::abort);
        if !addresses.is_empty() {
            diallers.insert(site, tokio::spawn(self.clone().redial(site, addresses)).abort_handle());
        }
    }

    async fn redial(self, site: SiteId, addresses: Vec<String>) {
        let mut pause = FIRST_PAUSE;
        loop {
            let since = tokio::time::Instant::now();
            self.0.links.subscribe().wait_for(|links| !links.contains_key(&site)).await.ok();
            // A link that dies at once does not earn a quick retry.
            if since.elapsed() > LONGEST_PAUSE {
                pause = FIRST_PAUSE;
            }
            tokio::select! {
                biased;
                () = self.until_connected(site) => {}
                () = self.dial_each(&addresses) => {}
            }
            let jitter = f64::from(crate::folder::random::<1>()[0]) / 512.0;
            sleep(pause.mul_f64(0.75 + jitter)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Names go through the system's resolver, so that they mean what they do to every other program here.
    async fn dial_each(&self, addresses: &[String]) {
        for address in addresses {
            let Ok(Ok(found)) = timeout(LONGEST_PAUSE, tokio::net::lookup_host(address)).await else {
                continue;
            };
            for socket in found.take(4).collect::<Vec<_>>() {
                self.0.commands.send(Command::Dial(socket)).ok();
                sleep(STAGGER).await;
            }
        }
    }
}
