//! A running site: the state machine with a real store, network, backend and clock around it.

mod archive;
mod arrival;
mod at_end;
mod audit;
pub(crate) mod bridge;
mod bundles;
pub(crate) mod cache;
mod census;
mod counts;
mod dispatch;
mod engine;
mod failure;
mod files;
mod fingerprints;
mod gathering;
mod health;
mod hooks;
mod launch;
mod logging;
mod looks;
mod mandates;
mod mirror;
mod monitor;
mod network;
mod news;
pub(crate) mod past;
mod pieces;
mod probes;
mod reload;
mod room;
mod scripts;
pub(crate) mod stdin;
mod surveys;
mod sweep;
mod transfer;
mod trees;
mod verdicts;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use intertie_backend::{Backend, local};
use intertie_core::{Event, Record, Site};
use intertie_host::clock::now;
use intertie_host::random;
use intertie_net::Net;
use intertie_protocol::Time;
use intertie_runner::wrapper::Abilities;
use intertie_store::{Store, or_stop};

pub(crate) use self::audit::{Actor, Deed, change_in_words};
pub(crate) use self::dispatch::{Dispatcher, Notice, answers};
pub(crate) use self::engine::Engine;
pub(crate) use self::failure::end_on_failure;
pub(crate) use self::files::{Files, Results, open_from};
pub(crate) use self::health::{restart, tidy_process, words_on_jump};
pub(crate) use self::hooks::cluster_name;
pub(crate) use self::logging::{finish as finish_log, start as start_log};
pub(crate) use self::mandates::numbers_of;
pub(crate) use self::mirror::Mirrored;
pub(crate) use self::monitor::readings_of;
pub(crate) use self::news::{News, Readers};
pub(crate) use self::reload::addresses;
pub(crate) use self::sweep::RETRY_WITHIN;
pub(crate) use self::transfer::fetch;
use crate::config::{Config, Loaded};
use crate::folder::Folder;
use crate::launches::Launches;
use crate::tokens::issued::SiteTokens;

/// A store of up to so many bytes is checked before the site starts, and a larger one while it runs.
const AUDITED_FIRST: u64 = 256 << 20;
/// The longest that one write to the store may take.
const PATIENCE: Duration = Duration::from_secs(60);
/// Time for a partner to show that the site was rolled back, before a site with open business launches anything.
const LISTEN_FIRST: Duration = Duration::from_millis(1500);

/// The parts of a running daemon.
pub(crate) struct Daemon {
    pub(crate) folder: Folder,
    loaded: tokio::sync::watch::Sender<Arc<Loaded>>,
    reloading: tokio::sync::Mutex<()>,
    scanning: Arc<tokio::sync::Mutex<()>>,
    probed: tokio::sync::Mutex<()>,
    pub(crate) archiving: tokio::sync::RwLock<()>,
    pub(crate) engine: Engine,
    pub(crate) store: Store,
    pub(crate) net: Net,
    pub(crate) backend: Backend,
    pub(crate) abilities: Abilities,
    pub(crate) readings: tokio::sync::watch::Sender<Arc<monitor::Readings>>,
    surveys: surveys::Surveys,
    trials: verdicts::Trials,
    pub(crate) files: Files,
    pub(crate) cache: intertie_trees::Cache,
    fetched: pieces::Fetched,
    pub(crate) mandates: mandates::Mandates,
    launches: Launches,
    pub(crate) dispatcher: Dispatcher,
    pub(crate) news: tokio::sync::broadcast::Sender<Arc<News>>,
    pub(crate) counts: counts::Counts,
    pub(crate) audit: audit::Audit,
    pub(crate) tokens: SiteTokens,
    pub(crate) tasks: crate::tes::Tasks,
    pub(crate) sessions: crate::tokens::sessions::Sessions,
    tls: tokio::sync::watch::Sender<Option<tokio_rustls::TlsAcceptor>>,
    pub(crate) started: Time,
    launches_from: tokio::time::Instant,
    /// The clock's anchor as it was last written to the site's folder.
    anchor: std::sync::Mutex<Option<intertie_host::clock::Anchor>>,
}

impl Daemon {
    /// Runs work that reads the whole ledger. Such work runs beside the state machine, and one piece at a time.
    pub(crate) async fn scan<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> Result<T, tokio::task::JoinError> {
        let (turn, store) = (self.scanning.clone().lock_owned().await, self.store.clone());
        tokio::task::spawn_blocking(move || (work(&store), drop(turn)).0).await
    }
}

/// Opens the site and starts all its tasks but the API. `listen` binds the API's sockets, early enough that a taken port
/// stops the start before any job is touched.
pub(crate) async fn start<L>(
    folder: &Folder,
    loaded: Loaded,
    listen: impl AsyncFnOnce(&Config) -> Result<L>,
) -> Result<(Arc<Daemon>, L)> {
    let config = &loaded.config;
    let identity = folder.identity()?;
    let (store, records, is_audited) = open_store(folder).inspect_err(|error| {
        if intertie_store::is_disk_full(error) {
            std::thread::sleep(Duration::from_secs(1));
            restart("the disk is full");
        }
    })?;
    let has_business = records.iter().any(|record| matches!(record, Record::Job(_) | Record::Entry(_)));
    let has_partners = records.iter().any(|record| matches!(record, Record::Peer(_)));
    has_business.then(|| health::resume_time(folder));
    let (engine, inbox) = Engine::new();
    let owner = network::Switchboard { engine: engine.clone(), store: store.clone() };
    let (net, requests) = Net::start(config.net(), &identity.key, Arc::new(owner))?;
    let listeners = listen(config).await?;
    let tls = crate::tls::prepare(config, folder)?;

    let is_launched = |record: &Record| match record {
        Record::Entry(entry) => entry.is_launched(),
        Record::Job(job) => job.request.slurm_id().is_some(),
        _ => false,
    };
    loaded.batch.check_unchanged(folder.path(), records.iter().any(is_launched))?;
    let backend =
        Backend::new(identity.key.site(), local_settings(folder, config)?, loaded.batch.clone()).await?;
    let readings = monitor::read_hosts(config).await;
    let (loaded, survey, mut seen) = surveys::first(&backend, folder.path(), loaded, &readings).await?;
    let config = &loaded.config;
    let abilities = backend.probe().await;
    if let Err(cause) = &abilities.sandbox {
        tracing::warn!("pools that need a sandbox take no guests: {cause}");
    }

    let policy = loaded.policy(addresses(config)?, &abilities.sandbox);
    let name = identity.key.certificate().name.clone();
    let reporter = news::Reporter::new(&records);
    let (launches, seed) = (Launches::new(folder)?, u64::from_le_bytes(random()));
    let (files, disk) = (Files::new(folder)?, room::look(folder, &loaded));
    let records = (records, &launches.restored());
    let mut site = Site::open_sparing(identity, policy, Box::new(store.clone()), records, seed, now());
    site.handle(now(), Event::Surveyed(survey))?;
    site.handle(now(), Event::DiskLow(disk.0))?;
    site.handle(now(), Event::DiskRoom(disk.1))?;
    let daemon = Arc::new(Daemon {
        folder: folder.clone(),
        loaded: tokio::sync::watch::Sender::new(Arc::new(loaded)),
        reloading: Default::default(),
        scanning: Default::default(),
        probed: Default::default(),
        archiving: Default::default(),
        engine,
        store,
        net,
        backend,
        abilities,
        readings: tokio::sync::watch::Sender::new(Arc::new(readings)),
        surveys: surveys::Surveys::new(std::mem::take(&mut seen.nodes)),
        trials: Default::default(),
        files,
        fetched: pieces::Fetched::default(),
        cache: intertie_trees::Cache::open(folder.path().join("cache"))?,
        mandates: mandates::Mandates::new(folder)?,
        launches,
        dispatcher: Dispatcher::new(),
        news: tokio::sync::broadcast::channel(1024).0,
        counts: counts::Counts::new()?,
        audit: audit::Audit::new(folder.path().join("audit.jsonl")),
        tokens: SiteTokens::open(folder)?,
        tasks: crate::tes::Tasks::open(folder.path().join("tasks"))?,
        sessions: Default::default(),
        tls: tokio::sync::watch::Sender::new(tls),
        started: now(),
        launches_from: tokio::time::Instant::now() + LISTEN_FIRST * u32::from(has_business && has_partners),
        anchor: Default::default(),
    });
    daemon.note_policy(Actor::new(name.as_str(), "start"));
    inbox.start(site, reporter, &daemon)?;
    let watched = daemon.store.clone();
    std::thread::Builder::new().name("watchdog".into()).spawn(move || {
        watched.until_stuck(PATIENCE);
        restart("a write to the store has taken over a minute")
    })?;
    tokio::spawn(transfer::serve(daemon.clone(), requests));
    daemon.await_ends()?;
    tokio::spawn(sweep::regularly(daemon.clone()));
    tokio::spawn(sweep::when_pressed(daemon.clone()));
    tokio::spawn(cache::keep_bounded(daemon.clone()));
    tokio::spawn(room::watch(daemon.clone(), disk));
    tokio::spawn(health::watch_clock(daemon.clone()));
    tokio::spawn(health::call_partners(daemon.clone()));
    if !is_audited {
        let auditor = daemon.clone();
        let audit = |store: &Store| {
            while !or_stop(store.diagnosed(Store::audit)) {
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        tokio::spawn(async move { auditor.scan(audit).await });
    }
    if daemon.loaded().config.backend.kind().takes_scripts {
        tokio::spawn(scripts::watch(daemon.clone()));
    }
    tokio::spawn(monitor::watch_hosts(daemon.clone()));
    tokio::spawn(surveys::watch(daemon.clone(), seen));
    Ok((daemon, listeners))
}

pub(crate) fn local_settings(folder: &Folder, config: &Config) -> Result<local::Settings> {
    Ok(local::Settings {
        site: folder.path().canonicalize()?,
        // Still this version's wrapper after the file has been replaced by an upgrade.
        program: "/proc/self/exe".into(),
        share: config.sandbox.share.iter().map(|path| path.get_ref().clone()).collect(),
        gpus: config.policy(vec![], &Ok(())).pools.iter().map(|pool| pool.total().gpus).sum(),
    })
}

/// Returns the store, its live records, and whether all of it has been checked.
fn open_store(folder: &Folder) -> Result<(Store, Vec<Record>, bool)> {
    let store = Store::open(&folder.store())?;
    let is_audited = store.bytes()? <= AUDITED_FIRST;
    while is_audited && !store.diagnosed(Store::audit)? {}
    let records = store.diagnosed(Store::live_records)?;
    Ok((store, records, is_audited))
}
