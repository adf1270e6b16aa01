//! The ways in: the Unix socket, TCP under TLS, and the dashboard's port on loopback. All have the same routes.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::http::StatusCode;
use axum::serve::Listener;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use intertie_net::Pace;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::Semaphore;

use super::Failure;
use super::routes::router;
use crate::daemon::Daemon;

/// Of one Unix user, of one address, and of one port in all. The daemon asks for 65,536 descriptors.
const MOST_OF_USER: usize = 2048;
const MOST_OF_ADDRESS: usize = 256;
const MOST_OF_PORT: usize = 4096;
/// Over TCP: for the handshake, and for the head of each request.
const PATIENCE: Duration = Duration::from_secs(20);
/// Of the pace of any caller but root and the daemon's own user.
const REQUEST: Duration = Duration::from_millis(1);

/// Where a connection comes from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    Unix(Option<u32>),
    Tcp(IpAddr),
}

impl Origin {
    /// One machine may have a whole IPv6 network.
    fn of(address: SocketAddr) -> Self {
        Self::Tcp(match address.ip().to_canonical() {
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
            ip => ip,
        })
    }

    /// Each connection holds its origin's pace, which thereby counts them. `None` if it has too many.
    fn admit(self, most: usize) -> Option<Arc<Pace>> {
        static PACES: Mutex<BTreeMap<Origin, Arc<Pace>>> = Mutex::new(BTreeMap::new());
        let mut paces = PACES.lock().expect("a panic ends the process");
        if paces.len() > 4 * MOST_OF_PORT {
            paces.retain(|_, pace| Arc::strong_count(pace) > 1);
        }
        Some(paces.entry(self).or_default()).filter(|pace| Arc::strong_count(pace) <= most).cloned()
    }

    async fn converse(self, stream: impl AsyncRead + AsyncWrite + Unpin, pace: &Pace, router: Router) {
        let is_own =
            [0, rustix::process::geteuid().as_raw()].map(|uid| Self::Unix(Some(uid))).contains(&self);
        let router = &TowerToHyperService::new(router);
        let answer = service_fn(|mut request: hyper::Request<_>| async move {
            if !is_own {
                pace.spend(REQUEST).await;
            }
            request.extensions_mut().insert(self);
            router.call(request).await
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(matches!(self, Self::Tcp(_)).then_some(PATIENCE));
        http.max_buf_size(128 << 10).serve_connection(TokioIo::new(stream), answer).await.ok();
    }
}

/// The caller holds the folder's lock, so a socket that is there is a dead daemon's.
pub(crate) fn bind(path: &Path) -> io::Result<UnixListener> {
    std::fs::remove_file(path).ok();
    let listener = UnixListener::bind(path)?;
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o666))?;
    Ok(listener)
}

pub(crate) async fn bind_tcp(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let remedy = "stop what uses it, or change `listen` under [api]";
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address} ({remedy})"))
}

pub(crate) async fn refuse_all(listener: UnixListener, why: String) {
    let refuse = async move || Failure::new(StatusCode::INSUFFICIENT_STORAGE, "disk-full", why);
    serve_unix(listener, Router::new().fallback(refuse)).await
}

/// Never returns.
pub(crate) async fn serve(socket: UnixListener, port: Option<TcpListener>, daemon: Arc<Daemon>) {
    let router = router(&daemon);
    super::tes::resume(&daemon);
    if let Some(port) = port {
        tokio::spawn(serve_tcp(port, router.clone(), move || daemon.tls()));
    }
    serve_unix(socket, router).await
}

/// Marks a request to the dashboard's own port, where no token should be shown, since it has no TLS.
#[derive(Clone)]
pub(super) struct SessionsOnly;

/// Without TLS, since it does not leave the machine.
pub(super) async fn open_loopback(daemon: &Arc<Daemon>) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = TcpListener::local_addr(&listener)?;
    tracing::info!("the dashboard listens on {address}");
    tokio::spawn(serve_tcp(listener, router(daemon).layer(axum::Extension(SessionsOnly)), || None));
    Ok(address)
}

async fn serve_unix(mut listener: UnixListener, router: Router) {
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        let (origin, router) = (Origin::Unix(stream.peer_cred().ok().map(|peer| peer.uid())), router.clone());
        if let Some(pace) = origin.admit(MOST_OF_USER) {
            tokio::spawn(async move { origin.converse(stream, &pace, router).await });
            continue;
        }
        let message = format!("you have {MOST_OF_USER} connections to the site, the most that it allows");
        let failure = Failure::new(StatusCode::TOO_MANY_REQUESTS, "limit", message);
        let body = serde_json::json!({ "error": failure.1 }).to_string();
        let answer =
            format!("HTTP/1.1 429 Too Many Requests\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        rustix::io::write(&stream, answer.as_bytes()).ok();
    }
}

async fn serve_tcp(
    mut listener: TcpListener,
    router: Router,
    tls: impl Fn() -> Option<tokio_rustls::TlsAcceptor>,
) {
    let places = Arc::new(Semaphore::new(MOST_OF_PORT));
    loop {
        let (stream, address) = Listener::accept(&mut listener).await;
        let (origin, router, tls) = (Origin::of(address), router.clone(), tls());
        let (Ok(place), Some(pace)) = (places.clone().try_acquire_owned(), origin.admit(MOST_OF_ADDRESS))
        else {
            continue;
        };
        stream.set_nodelay(true).ok();
        // Or an event stream would keep the place of a machine that has gone.
        rustix::net::sockopt::set_socket_keepalive(&stream, true).ok();
        tokio::spawn(async move {
            let _place = place;
            let Some(tls) = tls else { return origin.converse(stream, &pace, router).await };
            if let Ok(Ok(stream)) = tokio::time::timeout(PATIENCE, tls.accept(stream)).await {
                origin.converse(stream, &pace, router).await
            }
        });
    }
}
