//! Signing in to the dashboard. A link is traded for a session, which stands for what its opener had shown.

use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use intertie_api_types::tokens::{NewLink, SignInLink};
use intertie_host::clock::now;
use intertie_protocol::Span;
use serde_json::{Value, json};

use super::access::{Who, bearer};
use super::listeners::{Origin, open_loopback};
use super::{Answer, Failure, Given, State};
use crate::tokens::sessions::{Full, Proof, Session};

pub(super) const PREFIX: &str = "intertie-session-";
const LINK_LASTS: Span = Span::minutes(10);
const SESSION_LASTS: Span = Span::hours(12);

fn too_many(full: Full) -> Failure {
    Failure::new(StatusCode::TOO_MANY_REQUESTS, "limit", full)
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
    let code = daemon
        .sessions
        .open("", Session { opener: caller.0.proof, user: user.clone(), expires })
        .map_err(too_many)?;
    // A fragment reaches no server's log.
    Ok(Json(SignInLink { url: format!("{base}/#sign-in={code}"), user, expires: expires.to_string() }))
}

/// The link's code comes as the bearer token, so that no stranger's body is read.
pub(super) async fn sign_in(daemon: State, headers: HeaderMap) -> Answer<Value> {
    let link = bearer(&headers).filter(|code| !code.starts_with(PREFIX));
    let spent =
        || Failure::new(StatusCode::UNAUTHORIZED, "token", "That link has been used, or has expired.");
    let link = link.and_then(|code| daemon.sessions.take(code)).ok_or_else(spent)?;
    let token =
        daemon.sessions.open(PREFIX, Session { expires: now() + SESSION_LASTS, ..link }).map_err(too_many)?;
    Ok(Json(json!({ "token": token })))
}

pub(super) async fn sign_out(daemon: State, caller: Who) -> Json<Value> {
    if let Proof::Session(secret) = &caller.proof {
        daemon.sessions.take(secret);
    }
    Json(json!({}))
}
