//! Who is calling, and what they may do.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::extract::Request;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use intertie_host::clock::now;

use super::listeners::{Origin, SessionsOnly};
use super::{Failure, State, sessions};
use crate::daemon::{Actor, Daemon};
use crate::tes::Owner;
use crate::tokens::sessions::Proof;
use crate::tokens::{self, Bearer, Right, issued};

const USER_KEPT_FOR: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Caller {
    pub(super) user: String,
    pub(super) is_admin: bool,
    /// A caller with an issuer's token is its user, and no admin.
    pub(super) token: Option<Bearer>,
    pub(super) proof: Proof,
    /// The account that makes the call, if that is on the site's socket and the account may use the site.
    pub(super) uid: Option<u32>,
    /// For the audit log.
    via: String,
    is_metrics_only: bool,
}

pub(super) type Who = Extension<Caller>;

pub(super) fn token_refused(status: StatusCode, cause: &str) -> Failure {
    Failure::new(status, "token", format!("the token is refused: {cause}"))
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

    /// Who the caller is, in a form that a task can keep. It holds no secret.
    pub(super) fn as_owner(&self, daemon: &Daemon) -> Result<Owner, Failure> {
        Ok(match (&self.proof, &self.token) {
            (_, Some(bearer)) => Owner::Bearer(bearer.clone()),
            (&Proof::Unix(uid), _) => Owner::Account { uid, has_files: true, mandate: None, token: None },
            (Proof::SiteToken(text), _) => {
                let token = daemon
                    .tokens
                    .find(text, now())
                    .map_err(|cause| token_refused(StatusCode::UNAUTHORIZED, &cause))?;
                Owner::Account {
                    uid: token.uid,
                    has_files: token.files.is_some(),
                    mandate: token.mandate,
                    token: Some(token.id),
                }
            }
            _ => return Err(Failure::forbidden("a session of the dashboard cannot create a task")),
        })
    }

    /// The caller in whose name a task's jobs are submitted. An account is judged anew each time.
    pub(super) async fn of_owner(daemon: &Daemon, user: &str, owner: &Owner) -> Result<Self, Failure> {
        let caller = match owner {
            &Owner::Account { uid, has_files, .. } => {
                Self { uid: has_files.then_some(uid), ..Proof::Unix(uid).caller(daemon).await? }
            }
            Owner::Bearer(bearer) => Self::with_bearer(bearer.clone(), Proof::IssuersToken(String::new())),
        };
        (caller.user == user)
            .then_some(caller)
            .ok_or_else(|| Failure::forbidden("its user has been removed or renamed"))
    }

    fn with_bearer(bearer: Bearer, proof: Proof) -> Self {
        let (user, via) = (bearer.user.clone(), "issuer's token".into());
        Self { user, is_admin: false, token: Some(bearer), proof, uid: None, via, is_metrics_only: false }
    }

    pub(super) fn actor(&self) -> Actor {
        Actor { who: self.user.clone(), via: self.via.clone() }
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
    (
        name.clone(),
        groups.chain([name]).chain(intertie_runner::identity::is_ordinary(uid).then(|| "*".into())).collect(),
    )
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

fn check_not_leased(daemon: &Daemon, uid: u32) -> Result<(), Failure> {
    let is_leased = daemon.loaded().batch.accounts.iter().any(|account| account.uid == uid);
    let refusal = || Failure::forbidden("an account that is leased to jobs may not use the site");
    (!is_leased).then_some(()).ok_or_else(refusal)
}

impl Proof {
    pub(super) async fn caller(&self, daemon: &Daemon) -> Result<Caller, Failure> {
        let (loaded, proof) = (daemon.loaded(), self.clone());
        let unknown = |cause: &str| token_refused(StatusCode::UNAUTHORIZED, cause);
        match self {
            &Self::Unix(uid) => {
                check_not_leased(daemon, uid)?;
                let ((user, labels), access) = (unix_user(uid).await?, &loaded.config.access);
                let listed = |list: &[String]| list.iter().any(|label| labels.contains(label));
                let is_admin =
                    uid == 0 || uid == rustix::process::geteuid().as_raw() || listed(&access.admins);
                if !is_admin && !listed(&access.users) {
                    return Err(Failure::forbidden(format!(
                        "{user} may not use this site; its admin can name them in `users` under [access], where \"*\" leaves out system accounts"
                    )));
                }
                Ok(Caller {
                    user,
                    is_admin,
                    token: None,
                    proof,
                    uid: None,
                    via: "socket".into(),
                    is_metrics_only: false,
                })
            }
            Self::SiteToken(text) => {
                let token = daemon.tokens.find(text, now()).map_err(|cause| unknown(&cause))?;
                let owner = Box::pin(Self::Unix(token.uid).caller(daemon)).await?;
                if owner.user != token.user {
                    return Err(unknown("its user has been removed or renamed"));
                }
                let via = format!("token {}", token.id.short());
                Ok(Caller { proof, via, is_metrics_only: token.metrics_only, ..owner })
            }
            Self::IssuersToken(text) => {
                let cache = daemon.folder.path().join("issuers");
                let bearer = tokens::verify(text, &loaded.issuers, &cache, now()).await;
                let bearer = bearer.map_err(|cause| unknown(&cause))?;
                let useful =
                    bearer.check(Right::Read).or(bearer.check(Right::Cancel)).or(bearer.check(Right::Create));
                useful.map_err(|cause| token_refused(StatusCode::FORBIDDEN, &cause))?;
                Ok(Caller::with_bearer(bearer, proof))
            }
            Self::Session(text) => {
                let opener = daemon.sessions.opener(text).filter(|_| loaded.config.api.dashboard);
                let opener =
                    opener.ok_or_else(|| unknown("the session is over; run `intertie dashboard`"))?;
                Ok(Caller { proof, via: "dashboard".into(), ..Box::pin(opener.caller(daemon)).await? })
            }
        }
    }
}

/// Empty if the header has another scheme.
pub(super) fn bearer(headers: &HeaderMap) -> Option<&str> {
    let words = headers.get(AUTHORIZATION)?.to_str().unwrap_or_default().split_once(' ');
    Some(words.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |words| words.1.trim()))
}

pub(super) async fn identify(
    daemon: State,
    Extension(origin): Extension<Origin>,
    mut request: Request,
    next: Next,
) -> Result<Response, Failure> {
    if let Origin::Unix(Some(uid)) = origin {
        check_not_leased(&daemon, uid)?;
    }
    let proof = match (bearer(request.headers()), origin) {
        (Some(text), _) if text.starts_with(sessions::PREFIX) => Proof::Session(text.into()),
        _ if request.extensions().get::<SessionsOnly>().is_some() => {
            let message = "this port is only for the dashboard; run `intertie dashboard`";
            return Err(Failure::new(StatusCode::UNAUTHORIZED, "token", message));
        }
        (Some(text), _) if text.starts_with(issued::PREFIX) => Proof::SiteToken(text.into()),
        (Some(text), _) if !daemon.loaded().issuers.is_empty() => Proof::IssuersToken(text.into()),
        // A site that trusts no issuer has no use for the token that a user keeps for something else.
        (_, Origin::Unix(Some(uid))) => Proof::Unix(uid),
        (Some(_), _) => {
            let cause =
                format!("a site token begins with {}, and this site trusts no issuer", issued::PREFIX);
            return Err(token_refused(StatusCode::UNAUTHORIZED, &cause));
        }
        (None, _) => {
            let message = "this needs a bearer token, which `intertie token create` makes at the site";
            return Err(Failure::new(StatusCode::UNAUTHORIZED, "token", message));
        }
    };
    let mut caller = proof.caller(&daemon).await?;
    caller.uid = match (&proof, origin) {
        (Proof::Unix(uid), _) => Some(*uid),
        (Proof::IssuersToken(_), Origin::Unix(Some(uid))) => {
            Proof::Unix(uid).caller(&daemon).await.ok().map(|_| uid)
        }
        _ => None,
    };
    if caller.is_metrics_only && request.uri().path() != "/metrics" {
        return Err(token_refused(StatusCode::FORBIDDEN, "it is only for /metrics"));
    }
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

/// For what concerns the whole site. A job's own routes judge an issuer's token themselves.
pub(super) async fn readers_only(caller: Who, request: Request, next: Next) -> Result<Response, Failure> {
    caller.may(Right::Read)?;
    Ok(next.run(request).await)
}

pub(super) async fn admins_only(caller: Who, request: Request, next: Next) -> Result<Response, Failure> {
    if !caller.is_admin {
        return Err(Failure::forbidden(format!(
            "only the site's admins may do that, and the user {} is not one",
            caller.user
        )));
    }
    Ok(next.run(request).await)
}
