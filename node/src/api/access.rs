//! Who is calling, and what they may do.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Extension;
use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, Request};
use axum::http::StatusCode;
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use axum::serve::IncomingStream;
use tokio::net::UnixListener;

use super::{Failure, State};
use crate::daemon::now;
use crate::pace::Pace;
use crate::tokens::{self, Bearer, Right};

/// Of one Unix user. The daemon asks for 65,536 descriptors.
const MOST_CONNECTIONS: usize = 2048;
/// Of the pace of any user but root and the daemon's own.
const REQUEST: Duration = Duration::from_millis(1);
const USER_KEPT_FOR: Duration = Duration::from_secs(1);

/// The Unix user at the other end. Each connection holds a reference to that user's pace, which counts them.
#[derive(Clone)]
pub(super) struct Credentials(Option<u32>, Arc<Share>);

/// One for each connection, however often its credentials are cloned.
struct Share(Arc<Pace>);

impl Connected<IncomingStream<'_, UnixListener>> for Credentials {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        static USERS: Mutex<BTreeMap<Option<u32>, Arc<Pace>>> = Mutex::new(BTreeMap::new());
        let uid = stream.io().peer_cred().ok().map(|credentials| credentials.uid());
        let pace = USERS.lock().expect("a panic ends the process").entry(uid).or_default().clone();
        if Arc::strong_count(&pace) - 1 > MOST_CONNECTIONS {
            let message =
                format!("you have {MOST_CONNECTIONS} connections to the site, the most that it allows");
            let body = serde_json::json!({ "error": Failure::new(StatusCode::TOO_MANY_REQUESTS, "limit", message).1 }).to_string();
            let answer =
                format!("HTTP/1.1 429 Too Many Requests\r\ncontent-length: {}\r\n\r\n{body}", body.len());
            rustix::io::write(stream.io(), answer.as_bytes()).ok();
            rustix::net::shutdown(stream.io(), rustix::net::Shutdown::Both).ok();
        }
        Self(uid, Arc::new(Share(pace)))
    }
}

#[derive(Clone)]
pub(super) struct Caller {
    pub(super) user: String,
    pub(super) is_admin: bool,
    /// A caller with a token is its user, and no admin.
    pub(super) token: Option<Bearer>,
}

pub(super) type Who = Extension<Caller>;

fn forbidden(message: impl ToString) -> Failure {
    Failure::new(StatusCode::FORBIDDEN, "forbidden", message)
}

pub(super) fn token_refused(status: StatusCode, cause: &str) -> Failure {
    Failure::new(
        status,
        "token",
        format!("the token is refused: {cause}\nhint: --no-token makes the call as your Unix user"),
    )
}

impl Caller {
    pub(super) fn may(&self, right: Right) -> Result<(), Failure> {
        self.token
            .iter()
            .try_for_each(|token| token.check(right))
            .map_err(|cause| token_refused(StatusCode::FORBIDDEN, &cause))
    }

    /// `user` is that of a home job.
    pub(super) fn owns(&self, user: &str) -> bool {
        self.is_admin || self.user == user
    }
}

/// The name, and what `[access]` can list it by.
fn look_up(uid: u32) -> (String, Vec<String>) {
    let user = uzers::get_user_by_uid(uid);
    let name = user.as_ref().map_or_else(|| uid.to_string(), |user| user.name().to_string_lossy().into());
    let groups = user.and_then(|user| user.groups()).unwrap_or_default();
    // The list that the C library fills is padded with zeros, which would make everyone a member of group 0.
    let groups = groups
        .iter()
        .filter(|group| group.gid() != 0)
        .map(|group| format!("@{}", group.name().to_string_lossy()));
    (name.clone(), groups.chain([name, "*".into()]).collect())
}

/// The system's answer may come over the network, and costs more than most calls, so it is kept for a moment.
async fn unix_user(uid: u32) -> Result<(String, Vec<String>), Failure> {
    type Known = (Instant, (String, Vec<String>));
    static KNOWN: Mutex<BTreeMap<u32, Known>> = Mutex::new(BTreeMap::new());
    let known = || KNOWN.lock().expect("a panic ends the process");
    if let Some((_, user)) = known().get(&uid).filter(|(since, _)| since.elapsed() < USER_KEPT_FOR) {
        return Ok(user.clone());
    }
    let user = tokio::task::spawn_blocking(move || look_up(uid)).await.map_err(Failure::failed)?;
    known().insert(uid, (Instant::now(), user.clone()));
    Ok(user)
}

pub(super) async fn identify(
    daemon: State,
    ConnectInfo(peer): ConnectInfo<Credentials>,
    mut request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let loaded = daemon.loaded();
    if ![0, rustix::process::geteuid().as_raw()].map(Some).contains(&peer.0) {
        peer.1.0.spend(REQUEST).await;
    }
    if loaded.batch.accounts.iter().any(|account| Some(account.uid) == peer.0) {
        return Err(forbidden("an account that is leased to jobs may not use the site"));
    }
    let header =
        request.headers().get(AUTHORIZATION).map(|value| value.to_str().unwrap_or_default().to_owned());
    // A site that trusts no issuer has no use for the token that a user keeps for something else.
    let caller = if let Some(header) = header.filter(|_| !loaded.issuers.is_empty()) {
        let token = header
            .split_once(' ')
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |(_, token)| token.trim());
        let bearer =
            tokens::verify(token, &loaded.issuers, &daemon.folder.path().join("issuers"), now()).await;
        let bearer = bearer.map_err(|cause| token_refused(StatusCode::UNAUTHORIZED, &cause))?;
        let useful =
            bearer.check(Right::Read).or(bearer.check(Right::Cancel)).or(bearer.check(Right::Create));
        useful.map_err(|cause| token_refused(StatusCode::FORBIDDEN, &cause))?;
        Caller { user: bearer.user.clone(), is_admin: false, token: Some(bearer) }
    } else {
        let uid = peer.0.ok_or_else(|| forbidden("the caller has no credentials"))?;
        let (user, labels) = unix_user(uid).await?;
        let listed = |list: &[String]| list.iter().any(|label| labels.contains(label));
        let is_admin =
            uid == 0 || uid == rustix::process::geteuid().as_raw() || listed(&loaded.config.access.admins);
        if !is_admin && !listed(&loaded.config.access.users) {
            return Err(forbidden(format!(
                "{user} may not use this site; its admin can add them to `users` under [access]"
            )));
        }
        Caller { user, is_admin, token: None }
    };
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

pub(super) async fn admins_only(caller: Who, request: Request, next: Next) -> Result<Response, Failure> {
    if !caller.is_admin {
        return Err(forbidden(format!(
            "only the site's admins may do that, and the user {} is not one",
            caller.user
        )));
    }
    Ok(next.run(request).await)
}
