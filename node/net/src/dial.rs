//! Reaches a site at its own addresses, or else through one of its partners that relays, or else wherever Kademlia
//! has seen it. libp2p itself never dials a second time.

use std::net::SocketAddr;
use std::time::Duration;

use intertie_protocol::SiteId;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use super::command::Command;
use super::{Link, Net, Transport};

/// The head start that each way of reaching a site has over the next way.
const STAGGER: Duration = Duration::from_millis(300);
/// The further head start of a site that has accepted the connection, and is only slow to answer. All its addresses
/// share this, so that silent ones cannot use up the time that a `join` has.
const HANDSHAKE: Duration = Duration::from_secs(8);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// The most relays that are tried in one round.
const MOST_RELAYS: usize = 4;

impl Net {
    /// Keeps dialling the site at these addresses, which replace any that were given earlier.
    pub fn keep_dialling(&self, site: SiteId, addresses: Vec<String>) {
        let dialler = tokio::spawn(self.clone().redial(site, addresses)).abort_handle();
        self.diallers().insert(site, dialler).iter().for_each(AbortHandle::abort);
    }

    pub fn hang_up(&self, site: SiteId) {
        self.diallers().remove(&site).iter().for_each(AbortHandle::abort);
    }

    /// Waits until the site's link is settled or, if `wanted` is false, until it is not. A settled link is direct and
    /// has the right protocols, so no other link could be better.
    async fn until_settled(&self, site: SiteId, wanted: bool) {
        let (mut links, mut members) = (self.0.links.subscribe(), self.0.members.subscribe());
        while self.link(site).is_some_and(|link| link.is_direct() && self.is_rightly_judged(&link)) != wanted
        {
            tokio::select! {
                _ = links.changed() => {}
                _ = members.changed() => {}
            }
        }
    }

    async fn redial(self, site: SiteId, addresses: Vec<String>) {
        let mut round = 0;
        loop {
            let since = Instant::now();
            self.until_settled(site, false).await;
            // A link that dies at once does not earn a quick retry.
            if since.elapsed() > LONGEST_PAUSE {
                round = 0;
            }
            tokio::select! {
                biased;
                () = self.until_settled(site, true) => {}
                () = self.try_each_way(site, &addresses, round) => {}
            }
            let jitter = f64::from(intertie_host::random::<1>()[0]) / 512.0;
            sleep((FIRST_PAUSE * (1 << round.min(16))).min(LONGEST_PAUSE).mul_f64(0.75 + jitter)).await;
            round += 1;
        }
    }

    async fn try_each_way(&self, site: SiteId, addresses: &[String], round: u32) {
        // The site that made the last link knows an address that works, so it goes first.
        if self.link(site).is_some_and(|link| link.is_direct() && !link.way().dialled) {
            sleep(Duration::from_secs(1)).await;
        }
        self.dial_each(addresses).await;
        let Some(peer) = self.0.members.borrow().peer(site) else { return };
        for relay in self.relays_to(site) {
            if self.link(site).is_some_and(|link| self.is_rightly_judged(&link)) {
                break;
            }
            if !self.link(relay).is_some_and(|link| link.is_direct()) {
                let addresses = self.0.members.borrow().card(relay).map(|card| card.addresses.clone());
                let addresses = addresses.unwrap_or_default();
                timeout(STAGGER * 4, self.dial_all(&addresses, Duration::ZERO)).await.ok();
            }
            if let Some(link) = self.link(relay).filter(Link::is_direct) {
                self.command(Command::Circuit { relay: link.way().peer, peer });
                sleep(STAGGER).await;
            }
        }
        // A search dials many sites, and the one that it seeks is most often simply down.
        if round.is_power_of_two() || round % 64 == 63 {
            self.command(Command::Search(peer));
        }
    }

    /// Picks relays through which the site can be reached. Relays to which this site has a direct link come first,
    /// and otherwise the order is random.
    fn relays_to(&self, site: SiteId) -> Vec<SiteId> {
        let members = self.0.members.borrow();
        let partners = members.card(site).into_iter().flat_map(|card| card.partners.clone());
        let mut relays: Vec<_> = partners.filter(|relay| members.relays_for(*relay, site)).collect();
        drop(members);
        fastrand::Rng::with_seed(u64::from_le_bytes(intertie_host::random())).shuffle(&mut relays);
        relays.sort_by_cached_key(|relay| !self.link(*relay).is_some_and(|link| link.is_direct()));
        relays.truncate(MOST_RELAYS);
        relays
    }

    /// Dials each address over each transport. Names go through the system's resolver, so that they mean the same as
    /// to every other program on this machine.
    pub async fn dial_each(&self, addresses: &[String]) {
        self.dial_all(addresses, HANDSHAKE).await
    }

    /// `patience` is the time that the handshakes may hold up the next ways, all together.
    async fn dial_all(&self, addresses: &[String], mut patience: Duration) {
        for address in addresses {
            let Ok(Ok(found)) = timeout(LONGEST_PAUSE, tokio::net::lookup_host(address)).await else {
                continue;
            };
            for socket in found.take(4).collect::<Vec<_>>() {
                for transport in &self.0.transports {
                    let began = Instant::now();
                    self.dial(socket, *transport, patience).await;
                    patience = patience.saturating_sub(began.elapsed().saturating_sub(STAGGER));
                }
            }
        }
    }

    /// Dials one address, and returns when the next way should be tried. A busy site is given time, since every further
    /// connection would make it busier still, and would have both sites say everything again.
    async fn dial(&self, socket: SocketAddr, transport: Transport, patience: Duration) {
        let (mut reached, (attempt, ended)) = (self.0.reached.subscribe(), oneshot::channel());
        self.command(Command::Dial(socket, transport, attempt));
        let is_accepted = async { while reached.recv().await != Ok(socket) {} };
        let waits = async {
            if timeout(STAGGER, is_accepted).await.is_ok() {
                timeout(patience, ended).await.ok();
            }
        };
        tokio::join!(sleep(STAGGER), waits);
    }
}
