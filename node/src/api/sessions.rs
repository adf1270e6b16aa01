//! Signing in to the dashboard. A link is traded for a session, which stands for what its opener had shown.
//! Both are only in memory.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard};

use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use intertie_host::clock::now;
use intertie_host::random;
use intertie_protocol::{Hash, Span, Time};
use serde_json::{Value, json};

use super::access::{Proof, Who, bearer};
use super::listeners::{Origin, open_loopback};
use super::token_types::{NewLink, SignInLink};
use super::{Answer, Failure, Given, State};

pub(super) const PREFIX: &str = "intertie-session-";
const LINK_LASTS: Span = Span::minutes(10);
const SESSION_LASTS: Span = Span::hours(12);
/// Links and sessions together. A user's further ones replace those that end first.
const MOST_OF_USER: usize = 32;
const MOST: usize = 16_384;

struct Session {
    opener: Proof,
    user: String,
    expires: Time,
}

#[derive(Default)]
pub(crate) struct Sessions {
    /// By the hash of the secret. Only a session's begins with the prefix.
    all: Mutex<BTreeMap<Hash, Session>>,
    loopback: tokio::sync::OnceCell<SocketAddr>,
}

impl Sessions {
    fn all(&self) -> MutexGuard<'_, BTreeMap<Hash, Session>> {
        self.all.lock().expect("a panic ends the process")
    }

    fn open(&self, prefix: &str, session: Session) -> Result<String, Failure> {
        let (mut all, secret, now) = (self.all(), format!("{prefix}{}", hex::encode(random::<24>())), now());
        all.retain(|_, other| other.expires > now);
        let own = all.iter().filter(|(_, other)| other.user == session.user);
        let own: Vec<_> = own.map(|(key, other)| (other.expires, *key)).collect();
        own.iter().min().filter(|_| own.len() >= MOST_OF_USER).map(|(_, key)| all.remove(key));
        if all.len() >= MOST {
            let message = format!("the dashboard has {MOST} sessions, the most that it allows");
            return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, "limit", message));
        }
        all.insert(Hash::of(secret.as_bytes()), session);
        Ok(secret)
    }

    fn take(&self, secret: &str) -> Option<Session> {
        self.all().remove(&Hash::of(secret.as_bytes())).filter(|session| session.expires > now())
    }

    pub(super) fn opener(&self, secret: &str) -> Option<Proof> {
        let all = self.all();
        Some(all.get(&Hash::of(secret.as_bytes())).filter(|session| session.expires > now())?.opener.clone())
    }
}

pub(super) async fn link(
    daemon: State,
    caller: Who,
    Extension(origin): Extension<Origin>,
    Given(asked): Given<NewLink>,
) -> Answer<SignInLink> {
    let config = &daemon.loaded().config;
    if !config.api.dashboard {
        return Err(Failure::forbidden("the site's admin has set `dashboard = false` under [api]"));
    }
    if let Proof::Session(_) = caller.proof {
        return Err(Failure::forbidden("a session cannot begin another; run `intertie dashboard`"));
    }
    if asked.local && matches!(origin, Origin::Tcp(_)) {
        return Err(Failure::forbidden("a local link is for the site's own machine; leave out --local"));
    }
    let base = match config.api_url().filter(|_| !asked.local) {
        Some(url) => url,
        None => {
            let address = daemon.sessions.loopback.get_or_try_init(|| open_loopback(&daemon)).await;
            format!("http://{}", address.map_err(Failure::failed)?)
        }
    };
    let (user, expires) = (caller.0.user, now() + LINK_LASTS);
    let code = daemon.sessions.open("", Session { opener: caller.0.proof, user: user.clone(), expires })?;
    // A fragment reaches no server's log.
    Ok(Json(SignInLink { url: format!("{base}/#sign-in={code}"), user, expires: expires.to_string() }))
}

/// The link's code comes as the bearer token, so that no stranger's body is read.
pub(super) async fn sign_in(daemon: State, headers: HeaderMap) -> Answer<Value> {
    let link = bearer(&headers).filter(|code| !code.starts_with(PREFIX));
    let spent =
        || Failure::new(StatusCode::UNAUTHORIZED, "token", "That link has been used, or has expired.");
    let link = link.and_then(|code| daemon.sessions.take(code)).ok_or_else(spent)?;
    let token = daemon.sessions.open(PREFIX, Session { expires: now() + SESSION_LASTS, ..link })?;
    Ok(Json(json!({ "token": token })))
}

pub(super) async fn sign_out(daemon: State, caller: Who) -> Json<Value> {
    if let Proof::Session(secret) = &caller.proof {
        daemon.sessions.take(secret);
    }
    Json(json!({}))
}
