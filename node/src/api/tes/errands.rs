//! Has a task's files read and written with its user's rights.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use intertie_api_types::cache::MOST_ROUNDS;
use intertie_backend::ErrandLimit;
use intertie_runner::deputy::{self, Errand, Proxy};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio_util::io::ReaderStream;

use crate::api::access::Caller;
use crate::api::cache;
use crate::api::openapi::Upload;
use crate::daemon::Daemon;
use crate::tes::Owner;
use crate::tes::staging::Staging;

const DEPUTY_EVERY: Duration = Duration::from_secs(2);
/// A check is counted apart, so that creating a task does not wait for another task's large files.
static CHECKS: ErrandLimit = ErrandLimit::new();
static TRANSFERS: ErrandLimit = ErrandLimit::new();

/// The means to act as the task's user, if the task may use that user's files.
pub(super) fn proxy_of(daemon: &Daemon, owner: &Owner) -> Option<Proxy> {
    let &Owner::Account { uid, has_files: true, mandate, .. } = owner else { return None };
    let proxy = Proxy {
        site: daemon.folder.path().into(),
        uid,
        mandate: mandate.map(|hash| daemon.mandates.path(hash)),
    };
    (deputy::is_direct(uid) || mandate.is_some()).then_some(proxy)
}

pub(super) fn require_proxy(daemon: &Daemon, owner: &Owner) -> Result<Proxy> {
    proxy_of(daemon, owner).context(
        "this call may not use files at the site; that takes a token which you have made there yourself, with `intertie token create --files FOLDER`",
    )
}

/// Any errand but a check waits for a deputy that is down.
pub(super) async fn call<T: DeserializeOwned + Send + 'static>(
    proxy: Proxy,
    request: Staging,
    files: Vec<OwnedFd>,
) -> Result<T> {
    let is_check = matches!(request, Staging::Check { .. });
    let turn = if is_check { &CHECKS } else { &TRANSFERS }.take(proxy.uid).await?;
    while !is_check && deputy::check(&proxy.site, proxy.uid).is_err() {
        tokio::time::sleep(DEPUTY_EVERY).await;
    }
    let errand = Errand::Stage { site: proxy.site.canonicalize()?, request: serde_json::to_value(request)? };
    let call =
        move || (proxy.call(&errand, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>()), drop(turn)).0;
    tokio::task::spawn_blocking(call).await?
}

pub(super) fn upload(from: impl AsyncRead + Send + 'static) -> Upload {
    Upload(Body::from_stream(ReaderStream::with_capacity(from, 256 << 10)))
}

/// Runs an errand that sends a tree, and takes that as if the caller had posted it. It gives the tree's hash.
pub(super) async fn receive_tree(
    daemon: &Arc<Daemon>,
    caller: &Caller,
    proxy: Proxy,
    request: Staging,
) -> Result<String> {
    let pairs = (0..MOST_ROUNDS).map(|_| UnixStream::pair()).collect::<Result<Vec<_>, _>>()?;
    let (ours, theirs): (Vec<_>, Vec<_>) =
        pairs.into_iter().map(|(ours, theirs)| (ours, theirs.into())).unzip();
    let receive = async {
        for round in ours {
            round.set_nonblocking(true)?;
            let (from, mut to) = tokio::net::UnixStream::from_std(round)?.into_split();
            let mut from = BufReader::new(from);
            // An image may take long to unpack, and an upload that has begun must not stall.
            if from.fill_buf().await?.is_empty() {
                break;
            }
            let answer = cache::upload(State(daemon.clone()), Extension(caller.clone()), upload(from)).await;
            to.write_all(&serde_json::to_vec(
                &answer.map(|answer| answer.0).map_err(|failure| failure.1.message),
            )?)
            .await?;
        }
        anyhow::Ok(())
    };
    // If the receiving fails, so does the errand, and it knows better why.
    tokio::join!(call(proxy, request, theirs), receive).0
}
