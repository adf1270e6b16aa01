//! Gathers what a task's first executor finds: local files as a tree, and all else as an archive.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Error, Result, ensure};
use axum::Extension;
use axum::extract::State;
use intertie_runner::tarball::{Item, Kind};
use tokio::io::AsyncRead;
use tokio_util::io::SyncIoBridge;

use super::admission::shown;
use super::errands::{receive_tree, require_proxy, upload};
use crate::api::access::Caller;
use crate::api::jobs;
use crate::daemon::Daemon;
use crate::location::{Location, Remote};
use crate::tes::document::{FileType, Input, Task};
use crate::tes::staging::Staging;
use crate::tes::storage::{Allowed, Storage};
use crate::tes::{self, Owner};

/// Gives the hash of the tree, if the task has local inputs.
pub(super) async fn tree(
    daemon: &Arc<Daemon>,
    caller: &Caller,
    owner: &Owner,
    task: &Task,
) -> Result<Option<String>> {
    let local = |input: &Input| match input.source()?.parse() {
        Ok(Location::Local(path)) => Some((path, tes::mirrored(&input.path))),
        _ => None,
    };
    let named: Vec<_> = task.inputs().iter().filter_map(local).collect();
    if named.is_empty() {
        return Ok(None);
    }
    receive_tree(daemon, caller, require_proxy(daemon, owner)?, Staging::SendInputs(named)).await.map(Some)
}

/// Stores an archive as if the caller had posted it, and gives its hash.
pub(super) async fn store(
    daemon: &Arc<Daemon>,
    caller: &Caller,
    from: impl AsyncRead + Send + 'static,
) -> Result<String> {
    let stored = jobs::upload(State(daemon.clone()), Extension(caller.clone()), upload(from)).await;
    Ok(stored.map_err(|failure| failure.1)?.0.inputs)
}

pub(super) async fn archive(daemon: &Arc<Daemon>, caller: &Caller, task: Task) -> Result<String> {
    let (near, far) = tokio::io::duplex(256 << 10);
    let (allowed, far) =
        (Allowed::for_user(&daemon.loaded().config.storage, &caller.user), SyncIoBridge::new(far));
    let packing = tokio::task::spawn_blocking(move || {
        pack(&task, allowed, io::BufWriter::with_capacity(64 << 10, far))
    });
    let stored = store(daemon, caller, near).await?;
    packing.await?.map(|()| stored)
}

fn item(path: PathBuf, kind: Kind) -> Item {
    let mode = if kind == Kind::Folder { 0o755 } else { 0o644 };
    Item { path, kind, mode, modified: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() }
}

fn download(
    storage: &Storage,
    remote: &Remote,
    place: PathBuf,
    to: &mut tar::Builder<impl Write>,
) -> Result<()> {
    let (size, content) = storage.read(remote)?;
    let mut content = content.take(size);
    item(place, Kind::File(size)).append(to, &mut content)?;
    ensure!(content.limit() == 0, "the server has sent only a part of it");
    Ok(())
}

fn pack(task: &Task, allowed: Allowed, to: impl Write) -> Result<()> {
    let (mut archive, mut storage) = (tar::Builder::new(to), None);
    for folder in tes::folders(task) {
        item(folder, Kind::Folder).append(&mut archive, io::empty())?;
    }
    for input in task.inputs() {
        let place = tes::mirrored(&input.path);
        let Some(url) = input.source() else {
            let content = input.content.as_deref().unwrap_or_default().as_bytes();
            item(place, Kind::File(content.len() as u64)).append(&mut archive, content)?;
            continue;
        };
        let Location::Remote(remote) = url.parse().map_err(Error::msg)? else { continue };
        let storage = match &mut storage {
            Some(storage) => &*storage,
            none => none.insert(allowed.clone().connect()?),
        };
        let mut fetch = || match input.r#type {
            Some(FileType::Directory) => storage.list(&remote)?.into_iter().try_for_each(|(name, object)| {
                download(storage, &object, place.join(name.trim_start_matches('/')), &mut archive)
            }),
            _ => download(storage, &remote, place.clone(), &mut archive),
        };
        fetch().with_context(|| format!("cannot read {}", shown(url)))?;
    }
    Ok(archive.into_inner()?.flush()?)
}
