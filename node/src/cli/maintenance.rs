//! `intertie backup`, `restore`, `store` and `restart`.

use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use intertie_api_types::maintenance::{ArchiveView, Imported, NewArchive, Restart, StoreView};
use intertie_api_types::site::Status;
use intertie_core::{Record, Recovery};
use intertie_host::clock::now;
use intertie_host::files::sync;
use intertie_store::{Store, backup};
use serde_json::json;

use super::client::{Client, Unreachable};
use crate::config::Address;
use crate::daemon::end_on_failure;
use crate::folder::Folder;
use crate::launches::Launches;
use crate::screen::{Screen, fields, when};

/// Records in one commit of a store that is being restored.
const BATCH: usize = 64;

/// With the store of a site whose daemon is not running.
fn offline<T>(folder: &Folder, work: impl FnOnce(&Store) -> Result<T>) -> Result<T> {
    let _lock = folder.lock()?;
    end_on_failure();
    work(&Store::open(&folder.store())?)
}

/// Only nothing, an empty file or an earlier backup is.
fn is_replaceable(path: &Path) -> bool {
    let Ok(about) = path.symlink_metadata() else { return true };
    let beginning = || File::open(path).and_then(|file| std::io::read_to_string(file.take(64)));
    about.is_file() && beginning().is_ok_and(|text| text.is_empty() || text.contains("\"intertie-backup/"))
}

/// The file appears only once it has been read back whole.
pub(super) fn back_up(client: &Client, path: &Path, screen: Screen) -> Result<()> {
    ensure!(path != Path::new("-"), "a backup is read back before it counts, so it needs a file; name one");
    ensure!(is_replaceable(path), "{} is there and is no earlier backup; name another file", path.display());
    let path = std::path::absolute(path)?;
    let (folder, place) = (&client.folder, path.parent().unwrap_or(&path));
    let unwritable = || format!("cannot write {}", path.display());
    let mut file = tempfile::NamedTempFile::new_in(place)
        .map_err(|error| std::io::Error::from(error.kind()))
        .with_context(unwritable)?;
    let site = match client.get::<Status>(&["status"], &[]) {
        Err(error) if client.is_down_here(&error) => {
            let site = folder.identity()?.key.site();
            offline(folder, |store| {
                store.diagnosed(Store::check)?;
                store.back_up(site, now(), &mut std::io::BufWriter::new(&mut file)).with_context(unwritable)
            })?;
            site
        }
        status => {
            let site = status?.id.parse()?;
            std::io::copy(&mut client.open(&["store", "backup"], &[])?, &mut file)
                .with_context(unwritable)?;
            site
        }
    };
    file.rewind()?;
    let summary = backup::read(BufReader::new(&file), site, |_| Ok(())).context("the backup is not whole")?;
    file.as_file()
        .sync_all()
        .and_then(|()| Ok(file.persist(&path)?))
        .and_then(|_| sync(place))
        .with_context(unwritable)?;
    screen.show(&json!({ "file": path, "taken": summary.taken, "records": summary.records }), |_| {
        format!(
            "{} records are in {}. It holds jobs' commands and variables, so keep it private.\n\
             Keep a copy of keys/ and site.toml too: it has neither.",
            summary.records,
            path.display()
        )
    })
}

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("source").required(true))]
pub(super) struct Restore {
    /// What `intertie backup` wrote
    #[arg(group = "source")]
    file: Option<PathBuf>,
    /// Keep the store that is here, which is sound but may be old, as after a snapshot was rolled back
    #[arg(long, group = "source")]
    from_store: bool,
    /// Begin with an empty store, and take all from partners
    #[arg(long, group = "source")]
    from_partners: bool,
    /// A partner to call, if none knows where this site now listens; may be repeated
    #[arg(long, value_name = "HOST:PORT")]
    call: Vec<Address>,
}

/// For a store that may lack what its site has done.
pub(super) fn doubt(store: &Store, addresses: Vec<String>) -> Result<()> {
    store.apply(&[Record::Recovery(Recovery { is_due: true, addresses, ..Recovery::default() })])?;
    store.sync()
}

impl Restore {
    pub(super) fn run(self, folder: &Folder, screen: Screen) -> Result<()> {
        folder.require_site()?;

        let (site, _lock, path) = (folder.identity()?.key.site(), folder.lock()?, folder.store());
        end_on_failure();
        let addresses = self.call.iter().map(Address::to_string).collect();
        let (mut summary, mut earlier, mut going_on) = (None, None, 0);
        if self.from_store {
            let store = Store::open_unmarked(&path)?;
            store.diagnosed(Store::check)?;
            doubt(&store, addresses)?;
            store.mark_as(&path)?;
        } else {
            let draft = tempfile::Builder::new().prefix(".restore-").tempdir_in(folder.path());
            let draft = draft.with_context(|| format!("cannot write in {}", folder.path().display()))?;
            let store = Store::create(&draft.path().join("store"))?;
            if let Some(file) = &self.file {
                let unusable = || format!("{} cannot be restored, and nothing has changed", file.display());
                summary = Some(fill(&store, file, site).with_context(unusable)?);
            }
            going_on = Launches::new(folder)?.restore(&store)?;
            doubt(&store, addresses)?;
            if path.exists() {
                let aside =
                    folder.path().join(format!("store-before-{}", now().to_string().replace(':', "")));
                std::fs::rename(&path, earlier.insert(aside))?;
            }
            std::fs::rename(draft.path().join("store"), &path)?;
            store.mark_as(&path)?;
        }
        let (taken, records) = summary.map(|summary| (summary.taken, summary.records)).unzip();
        let next = match folder.config().exists() {
            true if self.from_partners => {
                "`intertie serve`; partners call within a minute, so see that `intertie peers` has all"
            }
            true => "`intertie serve`; `intertie status` shows the partners that it has yet to catch up with",
            false => {
                "put site.toml back, or write a new one with `intertie init NAME`; then `intertie serve`"
            }
        };
        let source = if self.from_store { "the store as it is" } else { "an empty store" };
        screen.show(
            &json!({ "taken": taken, "records": records, "earlier_store": earlier, "home_jobs": going_on }),
            |_| {
                fields([
                    ("restored", Some(records.map_or(source.into(), |count| format!("{count} records")))),
                    ("home jobs that go on", (going_on > 0).then(|| going_on.to_string())),
                    ("backup taken", taken.as_deref().map(when)),
                    (
                        "earlier store",
                        earlier
                            .as_ref()
                            .map(|path| format!("{}; delete it when all is well", path.display())),
                    ),
                    ("next", Some(next.into())),
                ])
            },
        )
    }
}

fn fill(store: &Store, file: &Path, site: intertie_protocol::SiteId) -> Result<backup::Summary> {
    let mut batch = Vec::new();
    let summary = backup::read(BufReader::new(File::open(file)?), site, |record| {
        batch.push(record);
        if batch.len() < BATCH { Ok(()) } else { store.apply(&std::mem::take(&mut batch)) }
    })?;
    store.apply(&batch).map(|()| summary)
}

#[derive(clap::Subcommand)]
pub(super) enum StoreCommand {
    /// Read the whole store against its checksum; fails if it is damaged or older than it should be
    Check,
    /// Move old, settled contracts into a file under archive/ that `intertie verify` checks, and forget their jobs
    Archive {
        /// Those granted before then: 2026-01-01 (UTC), or 90d for 90 days ago
        #[arg(long, value_name = "TIME")]
        before: String,
    },
    /// After a restore: take this site's settled contracts from an archive, a partner's or its own
    Import { file: PathBuf },
}

pub(super) fn check_store(client: &Client) -> Result<StoreView> {
    match client.get(&["store", "check"], &[]) {
        Err(error) if client.is_down_here(&error) => {
            offline(&client.folder, crate::api::maintenance::examine)
        }
        view => view,
    }
}

impl StoreCommand {
    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<()> {
        match self {
            Self::Check => {
                screen.show(&check_store(client)?, |StoreView { records, commits, bytes, .. }| {
                    let size = bytes.div_ceil(1 << 20);
                    format!("The store is sound: {records} records from {commits} commits, in {size}M.")
                })
            }
            Self::Archive { before } => {
                screen.show(&client.post(&["store", "archive"], &NewArchive { before })?, archived)
            }
            Self::Import { file } => {
                let opened = File::open(&file).with_context(|| format!("cannot read {}", file.display()))?;
                let taken: Imported = client.upload(&["store", "import"], &[], opened.into())?;
                screen.show(&taken, |taken| format!("Contracts taken in: {}.", taken.contracts))
            }
        }
    }
}

fn archived(moved: &ArchiveView) -> String {
    let held_back = moved.held_back.join(", ")
        + ": not connected, or the two ledgers differ on an earlier contract; see `intertie ledger compare`";
    fields([
        ("contracts archived", Some(moved.contracts.to_string())),
        ("jobs forgotten", Some(moved.jobs.to_string())),
        ("file", moved.file.clone()),
        ("some stay with", (!moved.held_back.is_empty()).then_some(held_back)),
    ])
}

/// Returns once the daemon is back.
pub(super) fn restart(client: &Client, take_clock: bool) -> Result<Status> {
    let status = || client.get::<Status>(&["status"], &[]);
    let (started, since) = (status()?.started, Instant::now());
    client.post::<serde_json::Value>(&["restart"], &Restart { take_clock })?;
    loop {
        match status() {
            Ok(status) if status.started != started => return Ok(status),
            Err(error) if !error.is::<Unreachable>() => return Err(error),
            _ => ensure!(since.elapsed().as_secs() < 60, "the daemon has not come back; see its log"),
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}
