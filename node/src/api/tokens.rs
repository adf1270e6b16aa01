//! Making, listing and revoking site tokens.

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use intertie_api_types::tokens::{NewToken, TokenView};
use intertie_host::clock::now;
use intertie_protocol::{Hash, Span};
use intertie_runner::deputy;

use super::access::Who;
use super::{Answer, Failure, Given, State, complete, terms};
use crate::daemon::Daemon;
use crate::tokens::issued::SiteToken;
use crate::tokens::sessions::Proof;

fn view(token: SiteToken) -> TokenView {
    TokenView {
        id: token.id.to_string(),
        name: token.name,
        user: token.user,
        metrics_only: token.metrics_only,
        files: token.files,
        created: token.created.to_string(),
        expires: token.expires.to_string(),
        token: None,
    }
}

fn unwritten(error: std::io::Error) -> Failure {
    Failure::failed(format!("the site's tokens could not be written, and have not changed: {error}"))
}

/// Keeps a token's mandate, and gives the folder that it names.
fn adopt(daemon: &Daemon, hash: Hash, uid: u32) -> Result<String, Failure> {
    let missing = |_| Failure::missing("that mandate is not here; upload it again");
    daemon.files.take_upload(daemon.net.id(), hash).map_err(missing)?;
    daemon
        .mandates
        .adopt(&daemon.files.inputs(daemon.net.id(), hash), hash, Some(uid))
        .map_err(Failure::failed)?;
    let mandate = daemon.mandates.read(hash).ok().filter(|mandate| mandate.is_for_token);
    mandate
        .map(|mandate| mandate.folder().display().to_string())
        .ok_or_else(|| Failure::invalid("that is no mandate for a token"))
}

pub(super) async fn list(daemon: State, caller: Who) -> Json<Vec<TokenView>> {
    Json(daemon.tokens.all(now()).into_iter().filter(|token| caller.owns(&token.user)).map(view).collect())
}

pub(super) async fn create(daemon: State, caller: Who, Given(asked): Given<NewToken>) -> Answer<TokenView> {
    // Or whoever stole one could outlast its revocation.
    let Proof::Unix(own) = caller.proof else {
        return Err(Failure::forbidden("a token cannot make another; run this on the site's machine"));
    };
    if asked.name.as_ref().is_some_and(|name| name.len() > 255) {
        return Err(Failure::invalid("a token's name has at most 255 bytes"));
    }
    let lasts = asked.lasts_s.map_or(Ok(Span::days(30)), |seconds| terms::span(seconds, "a token's term"))?;
    let uid = match asked.user {
        None => own,
        Some(user) if caller.owns(&user) => tokio::task::block_in_place(|| uzers::get_user_by_name(&user))
            .ok_or_else(|| Failure::missing(format!("this machine has no user {user:?}")))?
            .uid(),
        Some(_) => {
            return Err(Failure::forbidden("only the site's admins may make a token for another user"));
        }
    };
    let user = Proof::Unix(uid).caller(&daemon).await?.user;
    let (secret, id) = SiteToken::secret();
    // Otherwise an admin would gain every user's files, and root's too.
    let has_files = uid == own && !asked.no_files && !asked.metrics_only;
    let mandate = asked.mandate.as_deref().map(str::parse).transpose().map_err(Failure::invalid)?;
    let files = match mandate {
        Some(_) if !has_files => {
            return Err(Failure::invalid("--files is only for a token of your own that can create tasks"));
        }
        Some(hash) => Some(tokio::task::block_in_place(|| adopt(&daemon, hash, uid))?),
        None => (has_files && deputy::is_direct(uid)).then(|| "/".into()),
    };
    let (name, metrics_only, created) = (asked.name, asked.metrics_only, now());
    let token =
        SiteToken { id, name, user, uid, metrics_only, files, mandate, created, expires: created + lasts };
    let added = tokio::task::block_in_place(|| daemon.tokens.add(token.clone())).map_err(unwritten)?;
    added.map_err(|limit| {
        Failure::new(StatusCode::TOO_MANY_REQUESTS, "limit", format!("{} {limit}", token.user))
    })?;
    let scope = if metrics_only { ", only for metrics" } else { "" };
    let detail = format!("for {} until {:.0}{scope}", token.user, token.expires);
    daemon.record(caller.actor().did("token.create", id.short(), detail)).await;
    Ok(Json(TokenView { token: Some(secret), ..view(token) }))
}

pub(super) async fn revoke(daemon: State, caller: Who, Path(typed): Path<String>) -> Answer<TokenView> {
    let token = complete("token", &typed, |digits| {
        let is_meant =
            |token: &SiteToken| caller.owns(&token.user) && token.id.to_string().starts_with(digits);
        daemon.tokens.all(now()).into_iter().filter(is_meant).collect()
    })?;
    tokio::task::block_in_place(|| daemon.tokens.remove(token.id)).map_err(unwritten)?;
    let cancelled = tokio::task::block_in_place(|| daemon.tasks.cancel_those_of(token.id));
    cancelled.map_err(|error| {
        Failure::failed(format!("the token is revoked, but its tasks could not be cancelled: {error}"))
    })?;
    daemon.record(caller.actor().did("token.revoke", token.id.short(), format!("of {}", token.user))).await;
    Ok(Json(view(token)))
}
