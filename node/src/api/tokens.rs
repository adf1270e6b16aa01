//! Making, listing and revoking site tokens.

use axum::Json;
use axum::extract::Path;
use axum::http::StatusCode;
use intertie_api_types::tokens::{NewToken, TokenView};
use intertie_host::clock::now;
use intertie_protocol::Span;

use super::access::Who;
use super::{Answer, Failure, Given, State, complete, terms};
use crate::tokens::issued::SiteToken;
use crate::tokens::sessions::Proof;

fn view(token: SiteToken) -> TokenView {
    TokenView {
        id: token.id.to_string(),
        name: token.name,
        user: token.user,
        metrics_only: token.metrics_only,
        created: token.created.to_string(),
        expires: token.expires.to_string(),
        token: None,
    }
}

fn unwritten(error: std::io::Error) -> Failure {
    Failure::failed(format!("the site's tokens could not be written, and have not changed: {error}"))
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
    let (name, metrics_only, created) = (asked.name, asked.metrics_only, now());
    let token = SiteToken { id, name, user, uid, metrics_only, created, expires: created + lasts };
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
    daemon.record(caller.actor().did("token.revoke", token.id.short(), format!("of {}", token.user))).await;
    Ok(Json(view(token)))
}
