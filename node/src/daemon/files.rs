//! The files that the daemon keeps for jobs, and how much each user has. The inputs are here, and the results in [`results`].

mod results;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;
use std::io::{self, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use intertie_core::{Job, Site, StoreReader};
use intertie_host::disk::{Disk, MEBIBYTE, Whose};
use intertie_host::files::{make_private, sync};
use intertie_host::random;
use intertie_protocol::{Blob, Feature, Hash, SiteId, Size, codec};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncSeekExt, AsyncWriteExt, Take};

pub(crate) use self::results::Results;
use self::results::contract_of;
use crate::folder::Folder;

/// How long inputs outlive their last use: time to submit after an upload, or to resume a transfer.
pub(super) const UNUSED_FOR: Duration = Duration::from_secs(15 * 60);
/// How long inputs wait for room, which a sweep or the end of another job may make.
pub(super) const ROOM_WITHIN: Duration = Duration::from_secs(8);
pub(super) const BUFFER: usize = 256 << 10;

#[derive(Clone)]
pub(crate) struct Files {
    inputs: PathBuf,
    results: PathBuf,
    writers: Arc<Mutex<HashMap<PathBuf, Weak<tokio::sync::Mutex<()>>>>>,
    users: Arc<Mutex<BTreeMap<String, Kept>>>,
    /// Uploads that no job has named yet, which keep their full time however tight the disk is.
    unsubmitted: Arc<Mutex<HashMap<PathBuf, Instant>>>,
}

/// What the site keeps for one of its users.
#[derive(Default)]
struct Kept {
    inputs: BTreeMap<Hash, u64>,
    /// As of the last sweep, and only while all results together pass a user's limit.
    results: u64,
}

pub(super) fn inputs_by_user(site: &Site) -> BTreeSet<(String, Hash, u64)> {
    let of = |job: &Job| job.request.inputs.map(|blob| (job.request.user.clone(), blob.hash, blob.size));
    site.live_jobs().filter_map(of).collect()
}

/// Inputs are kept apart by the site that sent them, so that knowing a hash gives no access to another's file.
pub(super) fn inputs_name(owner: SiteId, hash: Hash) -> String {
    format!("{owner}-{hash}")
}

/// The same goes for the sites behind one that passes jobs on.
pub(super) fn inputs_owner(consumer: SiteId, home: SiteId) -> SiteId {
    if consumer == home { home } else { SiteId(Hash::of(&codec::encode(&(consumer, home))).0) }
}

pub(super) fn inputs_in_use(site: &Site) -> HashSet<String> {
    let of_jobs = site.live_jobs().flat_map(|job| [job.request.inputs, job.own_inputs]).flatten();
    let jobs = of_jobs.map(|inputs| (site.id(), inputs));
    let unended =
        site.live_entries().map(|entry| &entry.contract).filter(|contract| contract.receipt.is_none());
    let contracts = unended.filter_map(|contract| {
        Some((inputs_owner(contract.consumer(), contract.proposal.path[0]), contract.proposal.work?.inputs?))
    });
    let streamed = site.live_jobs().filter(|job| job.request.features.contains(&Feature::Stdin));
    let archives = jobs.chain(contracts).map(|(owner, inputs)| inputs_name(owner, inputs.hash));
    archives.chain(streamed.map(|job| super::stdin::name(job.id))).collect()
}

/// What a file holds beyond `offset` at this moment.
pub(crate) async fn open_from(file: io::Result<fs::File>, offset: u64) -> io::Result<Take<tokio::fs::File>> {
    let mut file = tokio::fs::File::from_std(file?);
    let length = file.metadata().await?.len();
    file.seek(SeekFrom::Start(offset.min(length))).await?;
    Ok(file.take(length.saturating_sub(offset)))
}

impl Files {
    pub(super) fn new(folder: &Folder) -> io::Result<Self> {
        let (inputs, results) = (folder.path().join("inputs"), folder.path().join("results"));
        make_private(&inputs)?;
        make_private(&results)?;
        sync(folder.path())?;
        Ok(Self {
            inputs,
            results,
            writers: Arc::default(),
            users: Arc::default(),
            unsubmitted: Arc::default(),
        })
    }

    fn users(&self) -> std::sync::MutexGuard<'_, BTreeMap<String, Kept>> {
        self.users.lock().expect("a panic ends the process")
    }

    fn unsubmitted(&self) -> std::sync::MutexGuard<'_, HashMap<PathBuf, Instant>> {
        self.unsubmitted.lock().expect("a panic ends the process")
    }

    /// The size of an upload that a job is about to name.
    pub(crate) fn take_upload(&self, owner: SiteId, hash: Hash) -> io::Result<u64> {
        let path = self.inputs(owner, hash);
        Self::renew(&path).inspect(|_| _ = self.unsubmitted().remove(&path))
    }

    /// The bytes of a user's inputs, and of their results.
    pub(crate) fn kept_for(&self, user: &str) -> (u64, u64) {
        self.users().get(user).map_or((0, 0), |kept| (kept.inputs.values().sum(), kept.results))
    }

    pub(crate) fn note_upload(&self, user: &str, blob: Blob) {
        self.users().entry(user.into()).or_default().inputs.insert(blob.hash, blob.size);
    }

    pub(super) fn count(
        &self,
        me: SiteId,
        used: BTreeSet<(String, Hash, u64)>,
        archive: &impl StoreReader,
        most_results: u64,
        only_for_retries: &HashSet<String>,
    ) -> io::Result<()> {
        let sized = |file: fs::DirEntry| Some((contract_of(&file.path())?, file.metadata().ok()?.len()));
        let all = || fs::read_dir(&self.results).map(|files| files.flatten().filter_map(sized));
        let mut results = BTreeMap::<_, u64>::new();
        if all()?.map(|(_, size)| size).sum::<u64>() > most_results {
            for (entry, size) in all()?.filter_map(|(contract, size)| Some((archive.entry(contract)?, size)))
            {
                *results.entry(entry.contract.proposal.user.clone()).or_default() += size;
            }
        }
        used.into_iter().for_each(|(user, hash, size)| self.note_upload(&user, Blob { hash, size }));
        let mut users = self.users();
        users.retain(|_, kept| {
            kept.results = 0;
            kept.inputs.retain(|hash, _| {
                self.inputs(me, *hash).exists() && !only_for_retries.contains(&inputs_name(me, *hash))
            });
            !kept.inputs.is_empty()
        });
        results.into_iter().for_each(|(user, size)| users.entry(user).or_default().results = size);
        Ok(())
    }

    pub(super) fn inputs_folder(&self) -> &Path {
        &self.inputs
    }

    pub(crate) fn inputs(&self, owner: SiteId, hash: Hash) -> PathBuf {
        self.inputs.join(inputs_name(owner, hash))
    }

    /// The size of a file that is complete, which this keeps from the next sweep.
    pub(super) fn renew(path: &Path) -> io::Result<u64> {
        let file = fs::File::open(path)?;
        file.set_modified(SystemTime::now())?;
        Ok(file.metadata()?.len())
    }

    fn lock_for(&self, path: &Path) -> Arc<tokio::sync::Mutex<()>> {
        let mut writers = self.writers.lock().expect("a panic ends the process");
        writers.retain(|_, lock| lock.strong_count() > 0);
        let lock = writers.get(path).and_then(Weak::upgrade).unwrap_or_default();
        writers.insert(path.to_owned(), Arc::downgrade(&lock));
        lock
    }

    /// Several contracts may name the same inputs; one fetches them while the others wait.
    pub(super) async fn exclusive(&self, path: &Path) -> tokio::sync::OwnedMutexGuard<()> {
        self.lock_for(path).lock_owned().await
    }

    pub(super) fn try_exclusive(&self, path: &Path) -> Option<tokio::sync::OwnedMutexGuard<()>> {
        self.lock_for(path).try_lock_owned().ok()
    }

    /// A file that may become a home job's inputs. No sweep takes it while it is being written.
    pub(super) fn draft_inputs(&self) -> io::Result<tempfile::NamedTempFile> {
        let draft = tempfile::Builder::new().prefix("").suffix(".part").tempfile_in(&self.inputs)?;
        self.unsubmitted().insert(draft.path().into(), Instant::now());
        Ok(draft)
    }

    /// Stores a home job's inputs. `None` if they exceed `limit`.
    pub(crate) async fn upload(
        &self,
        owner: SiteId,
        body: impl AsyncRead + Unpin,
        limit: u64,
    ) -> io::Result<Option<Blob>> {
        let partial = tempfile::TempPath::try_from_path(
            self.inputs.join(format!("{}.part", hex::encode(random::<16>()))),
        )?;
        self.unsubmitted().insert(partial.to_path_buf(), Instant::now());
        let mut file = tokio::io::BufWriter::with_capacity(BUFFER, tokio::fs::File::create(&partial).await?);
        let (mut body, mut size, mut piece) = (body.take(limit.saturating_add(1)), 0, Size::SMALL_FILE);
        while tokio::io::copy(&mut (&mut body).take(piece), &mut file).await.inspect(|count| size += count)?
            == piece
        {
            piece = MEBIBYTE;
            self.await_room(size, piece).await?;
        }
        file.flush().await?;
        if size > limit {
            return Ok(None);
        }
        let blob = measure(&partial).await?;
        self.unsubmitted().insert(self.inputs(owner, blob.hash), Instant::now());
        publish(&partial, &self.inputs(owner, blob.hash)).await?;
        Ok(Some(blob))
    }

    /// Waits a while for room for more of a user's inputs, of which `stored` bytes are here. A sweep may make some.
    pub(super) async fn await_room(&self, stored: u64, more: u64) -> io::Result<()> {
        let until = Instant::now() + ROOM_WITHIN;
        while stored + more > Size::SMALL_FILE && Disk::of(&self.inputs).room(Whose::Arriving) < more {
            if Instant::now() >= until {
                let why = format!("the site's disk has room for only {} of them", Size::roughly(stored));
                return Err(io::Error::new(io::ErrorKind::StorageFull, why));
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        Ok(())
    }

    pub(super) fn input_bytes(&self) -> u64 {
        let files = fs::read_dir(&self.inputs).into_iter().flatten().flatten();
        files.filter_map(|file| file.metadata().ok()).map(|about| about.blocks() * 512).sum()
    }

    /// Deletes the inputs that are not in use, and that were last used before that time.
    pub(super) fn sweep_inputs(&self, in_use: &HashSet<String>, before: SystemTime) -> io::Result<()> {
        for file in fs::read_dir(&self.inputs)? {
            let (path, name) = file.map(|file| (file.path(), file.file_name()))?;
            let is_awaited = self.unsubmitted().contains_key(&path);
            let before = if is_awaited { SystemTime::now() - UNUSED_FOR } else { before };
            if changed(&path).is_some_and(|at| at < before)
                && !in_use.contains(name.to_string_lossy().trim_end_matches(".part"))
            {
                remove(&path)?;
            }
        }
        // An upload is noted a moment before its file is there.
        self.unsubmitted().retain(|path, since| since.elapsed() < UNUSED_FOR || path.exists());
        Ok(())
    }

    pub(crate) fn note_deletion(&self, user: &str, bytes: u64) {
        self.users()
            .get_mut(user)
            .into_iter()
            .for_each(|kept| kept.results = kept.results.saturating_sub(bytes));
    }
}

fn changed(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|about| about.modified()).ok()
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub(super) async fn measure(path: &Path) -> io::Result<Blob> {
    let mut file = fs::File::open(path)?;
    let measure = move || {
        let (mut hasher, mut buffer, mut size) = (Sha256::new(), vec![0; BUFFER], 0);
        while let count @ 1.. = io::Read::read(&mut file, &mut buffer)? {
            hasher.update(&buffer[..count]);
            size += count as u64;
        }
        Ok(Blob { hash: Hash(hasher.finalize().into()), size })
    };
    tokio::task::spawn_blocking(measure).await?
}

/// Gives a complete file its name, durably. Only complete files ever have one without `.part`.
pub(super) async fn publish(partial: &Path, path: &Path) -> io::Result<()> {
    let (partial, path) = (partial.to_owned(), path.to_owned());
    let publish = move || {
        sync(&partial)?;
        fs::rename(&partial, &path)?;
        path.parent().map_or(Ok(()), sync)
    };
    tokio::task::spawn_blocking(publish).await?
}
