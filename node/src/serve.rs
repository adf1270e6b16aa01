//! `intertie serve`: prepares the process, starts the daemon, and serves its API until a signal ends it.

use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::OptionFuture;
use intertie_host::clock::now;
use rustix::fs::FallocateFlags;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::api;
use crate::config::{Config, Loaded};
use crate::daemon::{self, Actor, end_on_failure, finish_log, restart, start_log, tidy_process};
use crate::folder::Folder;

/// How often a full disk is tried again.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// What the store needs to open and to go on for a while.
const LEAST_ROOM: u64 = 4 << 20;

pub(crate) fn serve(folder: &Folder) -> Result<()> {
    share_one_heap();
    folder.require_site()?;
    anyhow::ensure!(
        folder.config().exists(),
        "{} is missing; put it back, or write a new one with `intertie init NAME`",
        folder.config().display()
    );
    let loaded = Loaded::read(&folder.config(), rustix::process::geteuid().is_root(), now())?;
    // The lock is held until the process has ended, as sled's own is, or the next daemon could come between the two.
    std::mem::forget(folder.lock()?);
    start_log(&loaded.config.log);
    // Each running job holds descriptors, and the usual soft limit is 1024.
    let files = getrlimit(Resource::Nofile);
    let wanted = files.maximum.unwrap_or(u64::MAX).min(65_536).max(files.current.unwrap_or(0));
    setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..files })?;
    end_on_failure();
    tidy_process();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let result = runtime.block_on(run(folder, loaded));
    runtime.shutdown_background();
    finish_log();
    result
}

/// By default glibc gives each thread a heap of its own, and memory that is freed in one heap is not used for another.
/// Any thread may fill the store's cache, so in time every heap would grow to the size of that cache. This must be called
/// before the first thread starts.
#[allow(unsafe_code)]
fn share_one_heap() {
    // SAFETY: the call takes two integers and only changes a setting of the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

async fn run(folder: &Folder, loaded: Loaded) -> Result<()> {
    let mut hang_up = signal(SignalKind::hangup())?;
    wait_for_room(folder).await?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (listen, url) = (loaded.config.network.listen.0.0, loaded.config.api_url());
    let bind = async |config: &Config| {
        let socket = folder.socket()?;
        let listener = api::bind(&socket.path)
            .with_context(|| format!("cannot make the API's socket in {}", folder.path().display()))?;
        let port = OptionFuture::from(config.api.listen().map(api::bind_tcp)).await.transpose()?;
        Ok((socket, listener, port))
    };
    let (daemon, (socket, listener, port)) = daemon::start(folder, loaded, bind).await?;
    let reloader = daemon.clone();
    tokio::spawn(async move {
        while hang_up.recv().await.is_some() {
            if let Err(error) = reloader.reload(Actor::new(reloader.net.name().as_str(), "signal")).await {
                tracing::error!("policy {} stays in force: {error:#}", reloader.loaded().version());
            }
        }
    });
    tracing::info!("site {} listens on {listen}", daemon.net.name());
    if let Some(url) = url {
        tracing::info!("its API is at {url}");
    }
    sd_notify::notify(&[sd_notify::NotifyState::Ready]).ok();

    tokio::select! {
        () = api::serve(listener, port, daemon.clone()) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    std::fs::remove_file(&socket.path).ok();
    daemon.engine.query(|_| ()).await;
    tracing::info!("stopped; running jobs carry on");
    Ok(())
}

/// Finds out by trying, since a quota or root's reserve would make a file system's own figure wrong.
fn has_room(folder: &Path) -> bool {
    let take = |file| Ok(rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, LEAST_ROOM)?);
    let taken: io::Result<()> = tempfile::tempfile_in(folder).and_then(take);
    !taken.is_err_and(|error| intertie_store::is_disk_full(&error.into()))
}

/// Restarts the daemon once a full disk has room. Meanwhile every call is told why the site does not work.
async fn wait_for_room(folder: &Folder) -> Result<()> {
    if has_room(folder.path()) {
        return Ok(());
    }
    let why = format!(
        "the disk of {} is full; the site takes nothing, has lost nothing, and resumes by itself once there is room",
        folder.path().display()
    );
    tracing::error!("{why}");
    let socket = folder.socket()?;
    let refuse = async {
        if let Ok(listener) = api::bind(&socket.path) {
            api::refuse_all(listener, why).await;
        }
        std::future::pending().await
    };
    let wait = async {
        while !has_room(folder.path()) {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    };
    tokio::select! { () = refuse => {}, () = wait => {} }
    // The connections that are being refused end with this.
    restart("there is room again")
}
