//! An admin's tools for a bad day: backups, checks, archives and restarts.

use std::io::{BufWriter, Seek};
use std::time::Duration;

use anyhow::Context;
use axum::Json;
use axum::body::Body;
use intertie_api_types::maintenance::{ArchiveView, Imported, NewArchive, Restart, Restarting, StoreView};
use intertie_core::{Entry, Site};
use intertie_host::clock::now;
use intertie_store::Store;
use tokio::io::AsyncWriteExt;

use super::access::Who;
use super::openapi::{JsonLines, Raw, Upload};
use super::{Answer, Failure, Given, State};
use crate::config::Loaded;
use crate::daemon::restart as start_anew;
use crate::tokens::issued::SiteTokens;

/// Checks the whole store.
pub(crate) fn examine(store: &Store) -> anyhow::Result<StoreView> {
    let records = store.diagnosed(Store::check)?;
    Ok(StoreView { sound: true, records, commits: store.commits(), bytes: store.bytes()? })
}

fn failed(error: impl Into<anyhow::Error>) -> Failure {
    Failure::failed(format!("{:#}", error.into()))
}

/// Through a file without a name, so that a slow reader holds nothing up.
pub(super) async fn backup(daemon: State) -> Result<Raw<JsonLines>, Failure> {
    let (me, folder) = (daemon.net.id(), daemon.folder.clone());
    let write = move |store: &Store| {
        let mut file = BufWriter::new(tempfile::tempfile_in(folder.path())?);
        store.back_up(me, now(), &mut file)?;
        file.rewind()?;
        anyhow::Ok(file.into_inner()?)
    };
    let file = daemon
        .scan(write)
        .await
        .map_err(failed)?
        .map_err(|error| failed(error.context("no backup was made")))?;
    let lines = tokio_util::io::ReaderStream::with_capacity(tokio::fs::File::from_std(file), 256 << 10);
    Ok(Raw::new(Body::from_stream(lines)))
}

pub(super) async fn check(daemon: State) -> Answer<StoreView> {
    daemon.scan(examine).await.map_err(failed)?.map(Json).map_err(failed)
}

pub(super) async fn archive(
    daemon: State,
    caller: Who,
    Given(asked): Given<NewArchive>,
) -> Answer<ArchiveView> {
    let (before, own) = (super::usage::instant(&asked.before)?, daemon.0.clone());
    if before > now() {
        return Err(Failure::invalid("that time is still to come; `0s` archives all that is settled"));
    }
    daemon.record(caller.actor().did("store.archive", "store", format!("before {before:.0}"))).await;
    // It goes on if the caller leaves.
    let moved =
        tokio::spawn(async move { own.archive(before).await }).await.map_err(failed)?.map_err(failed)?;
    let view = move |site: &Site| ArchiveView {
        file: moved.file.map(|path| path.display().to_string()),
        contracts: moved.contracts,
        jobs: moved.jobs,
        held_back: moved.held_back.into_iter().map(|partner| site.name_of(partner)).collect(),
    };
    Ok(Json(daemon.engine.query(view).await))
}

pub(super) async fn import(daemon: State, Upload(body): Upload) -> Answer<Imported> {
    let receive = async {
        let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(daemon.folder.path())?);
        tokio::io::copy(&mut super::reader(body), &mut file).await.and(file.flush().await)?;
        let mut file = file.into_std().await;
        file.rewind().map(|()| file)
    };
    let taken = daemon.import(receive.await.map_err(failed)?).await;
    let taken =
        taken.map_err(|error| Failure::invalid(format!("that is no sound ledger file: {error:#}")))?;
    Ok(Json(Imported { contracts: taken }))
}

async fn could_start(daemon: &State) -> anyhow::Result<()> {
    let new = Loaded::read(&daemon.folder.config(), rustix::process::geteuid().is_root(), now())?;
    let held = daemon.loaded().config.ports();
    for mut port in new.config.ports() {
        let failed = format!("cannot listen on {port}; {}", port.remedy());
        // The daemon's own ports will be free, so there only the machine's address is tried.
        if held.iter().any(|own| (own.address.port(), own.is_tcp) == (port.address.port(), port.is_tcp)) {
            port.address.set_port(0);
        }
        port.try_bind().context(failed)?;
    }
    if daemon.engine.query(|site| site.live_entries().any(Entry::is_launched)).await {
        new.batch.check_unchanged(daemon.folder.path(), true)?;
    }
    crate::tls::prepare(&new.config, &daemon.folder)?;
    SiteTokens::open(&daemon.folder)?;
    daemon.folder.identity().map(drop)
}

pub(super) async fn restart(daemon: State, caller: Who, Given(asked): Given<Restart>) -> Answer<Restarting> {
    could_start(&daemon).await.map_err(|error| {
        Failure::invalid(format!("the daemon goes on, since it could not start anew: {error:#}"))
    })?;
    let detail = if asked.take_clock { "with the system's clock" } else { "" };
    daemon.record(caller.actor().did("site.restart", daemon.net.name().as_str(), detail)).await;
    tokio::spawn(async move {
        // Time for the answer to leave.
        tokio::time::sleep(Duration::from_millis(50)).await;
        if asked.take_clock { daemon.take_system_clock() } else { start_anew("an admin has asked it to") }
    });
    Ok(Json(Restarting {}))
}
