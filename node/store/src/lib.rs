//! A site's durable records. This is the only crate that knows sled, and `docs/development/store.md` gives the layout of
//! its keys.
//!
//! This crate is internal to Intertie, and its items may change in any release.

mod audit;
pub mod backup;
mod failure;
pub mod format;
mod head;
mod packs;
mod reading;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyhow::{Context, Result, anyhow, ensure};
use intertie_core::{Entry, Job, Record};
use intertie_host::files::{make_private, sync};
use intertie_host::random;
use intertie_protocol::codec;

pub use self::failure::{damage_behind, is_disk_full, or_stop, stop_with};
use self::failure::{diagnose, opening};
use self::head::{Head, Mark, weigh};
use self::packs::{Index, Place, id_in};

const FORMAT_KEY: &[u8] = b"format";
const HEAD_KEY: &[u8] = b"head";
const RECORD: u8 = b'r';

const ORDER: u8 = b'o';
/// The most bytes that are stored under one key. sled moves pages of larger values to files that it never syncs.
const PIECE: usize = 4000;
/// The kinds of record that are listed in order, and are packed once they are over.
const LISTED: [u8; 4] = [Entry::KIND, Job::RESERVATION, Job::KIND, Job::OF_ARRAY];
/// The other kinds that are kept although the site does not need them when it starts.
const READ_ON_DEMAND: [u8; 4] =
    [Record::TASKS_RUN, Record::EDITION, intertie_core::Lines::KIND, intertie_core::Saving::KIND];
/// The most bytes that may wait for a flush. sled can deadlock once seven segments of its file wait to be written.
const MOST_UNFLUSHED: usize = 128 << 10;
/// Finished records of one kind are packed once there are this many.
const PACKED_TOGETHER: usize = if cfg!(test) { 5 } else { 64 };

type Id = [u8; 32];
/// A key with its new value, or with `None` if the key is to be removed.
type Change = (Vec<u8>, Option<Vec<u8>>);

#[derive(Clone)]
pub struct Store {
    db: sled::Db,
    shared: Arc<Shared>,
}

struct Shared {
    path: PathBuf,
    log: File,
    mark: OnceLock<Mark>,
    unflushed: AtomicUsize,
    /// This counter rises as each commit begins and as it ends.
    pulse: AtomicU64,
    /// The lock on this state also keeps a reader from seeing only some of a record's pieces.
    state: RwLock<State>,
}

struct State {
    head: Head,
    /// The newest format that any of the store's records may have.
    format: u32,
    audit: Option<audit::Audit>,
    /// The records that have changed since a running backup began.
    changed: Option<BTreeMap<(u8, Id), Record>>,
    /// The records of each kind that are over and not yet in a pack.
    unpacked: BTreeMap<u8, BTreeSet<Place>>,
    index: Index,
}

fn key(space: u8, kind: u8, rest: &[u8]) -> Vec<u8> {
    [&[space, kind], rest].concat()
}

fn piece_key(name: &[u8], index: usize) -> Vec<u8> {
    [name, &(index as u16).to_be_bytes()].concat()
}

fn place_of(record: &Record) -> Option<Place> {
    let order = match record {
        Record::Job(job) => job.order,
        Record::Entry(entry) => entry.contract.grant.issued.0,
        _ => return None,
    };
    [order.to_be_bytes().as_slice(), &record.key().1].concat().try_into().ok()
}

fn attach(path: &Path) -> Result<sled::Db> {
    Ok(sled::Config::new().path(path).cache_capacity(16 << 20).flush_every_ms(None).open()?)
}

impl Store {
    pub fn create(path: &Path) -> Result<Self> {
        make_private(path)?;
        let db = attach(path)?;
        db.insert(FORMAT_KEY, &format::NEWEST.to_le_bytes())?;
        let head = Head { epoch: u64::from_le_bytes(random()), commits: 0, sum: 0 };
        let store = Self::new(path, db, head, format::NEWEST)?;
        store.apply(&[])?;
        store.sync()?;
        sync(&path.join("conf"))?;
        sync(path)?;
        store.mark_as(path).map(|()| store)
    }

    fn new(path: &Path, db: sled::Db, head: Head, format: u32) -> Result<Self> {
        let (log, index) = (File::open(path.join("db"))?, packs::read_index(&db)?);
        let state =
            RwLock::new(State { head, format, audit: None, changed: None, unpacked: BTreeMap::new(), index });
        let (mark, unflushed, pulse) = Default::default();
        Ok(Self { db, shared: Arc::new(Shared { path: path.into(), log, mark, unflushed, pulse, state }) })
    }

    /// Opens the store without checking whether it has been rolled back.
    pub fn open_unmarked(path: &Path) -> Result<Self> {
        let open = || {
            ensure!(path.join("db").try_exists()?, "it is missing");
            let db = attach(path)?;
            let format = db.get(FORMAT_KEY)?.and_then(|bytes| bytes.as_ref().try_into().ok());
            let format = u32::from_le_bytes(format.context("it has no format version")?);
            if format > format::NEWEST {
                return Ok(Err(format));
            }
            let head = codec::decode(&db.get(HEAD_KEY)?.context("it has no count of its commits")?)?;
            Self::new(path, db, head, format).map(Ok)
        };
        opening(open).map_err(|error| diagnose(error, path))?.map_err(|format| {
            anyhow!(
                "the store {} has format {format} from a newer Intertie, and this one reads {}; upgrade it",
                path.display(),
                format::NEWEST
            )
        })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let store = Self::open_unmarked(path)?;
        store.diagnosed(|store| Mark::check(path, store.read().head))?;
        store.shared.mark.set(Mark::open(path)?).ok();
        // After a kill, writes that were never synced may be here, and the site is about to act on them.
        store.diagnosed(Self::sync).map(|()| store)
    }

    /// Runs a read that may come upon damage, and makes its error say what to do about that.
    pub fn diagnosed<T>(&self, read: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        read(self).map_err(|error| diagnose(error, &self.shared.path))
    }

    /// Makes this store, as far as it is synced, the one that is expected at `path`.
    pub fn mark_as(&self, path: &Path) -> Result<()> {
        Mark::open(path)?.replace(self.read().head)?;
        Ok(path.parent().map_or(Ok(()), sync)?)
    }

    fn read(&self) -> RwLockReadGuard<'_, State> {
        self.shared.state.read().expect("a panic ends the process")
    }

    fn write(&self) -> RwLockWriteGuard<'_, State> {
        self.shared.state.write().expect("a panic ends the process")
    }

    pub fn commits(&self) -> u64 {
        self.read().head.commits
    }

    pub fn bytes(&self) -> Result<u64> {
        Ok(self.db.size_on_disk()?)
    }

    /// Writes the records atomically. They are visible at once, and durable only after [`Self::sync`].
    pub fn apply(&self, records: &[Record]) -> Result<()> {
        let (mut state, mut changes) = (self.write(), Vec::new());
        let latest: BTreeMap<_, _> = records.iter().map(|record| (record.key(), record)).collect();
        for ((kind, id), record) in latest {
            let is_kept = record.is_live() || LISTED.contains(&kind) || READ_ON_DEMAND.contains(&kind);
            let bytes = if is_kept { format::encode(record) } else { vec![] };
            self.put(&key(RECORD, kind, &id), &bytes, &mut changes)?;
            if let Some(place) = place_of(record) {
                changes.push((key(ORDER, kind, &place), Some(vec![])));
                let unpacked = state.unpacked.entry(kind).or_default();
                if record.is_live() {
                    unpacked.remove(&place)
                } else {
                    unpacked.insert(place)
                };
            }
            state.changed.as_mut().map(|changed| changed.insert((kind, id), record.clone()));
        }
        self.commit(&mut state, changes)?;
        let due: Vec<_> =
            state.unpacked.extract_if(.., |_, places| places.len() >= PACKED_TOGETHER).collect();
        for (kind, places) in due {
            let loose = |place: Place| Ok((place, Some(self.assemble(&key(RECORD, kind, id_in(&place)))?)));
            let edits = places.into_iter().map(loose).collect::<Result<_>>()?;
            self.settle(&mut state, kind, edits)?;
        }
        Ok(())
    }

    /// Removes jobs or contracts of one kind, except those that have changed since they were read. Returns the
    /// records that it removed.
    pub fn remove(&self, kind: u8, mut records: Vec<Record>) -> Vec<Record> {
        let mut state = self.write();
        records.retain(|record| {
            // The stored bytes may be of an older format, so it is the records that are compared.
            let stored = or_stop(self.bytes_of(&state, kind, &record.key().1));
            stored.is_some_and(|bytes| or_stop(format::decode(&bytes)) == *record)
        });
        let edits = records.iter().filter_map(place_of).map(|place| (place, None)).collect();
        or_stop(self.settle(&mut state, kind, edits));
        records
    }

    /// Commits edits to the packs, and drops the loose records at those places.
    fn settle(&self, state: &mut State, kind: u8, edits: BTreeMap<Place, Option<Vec<u8>>>) -> Result<()> {
        let mut changes = Vec::new();
        for place in edits.keys() {
            state.unpacked.get_mut(&kind).map(|unpacked| unpacked.remove(place));
            self.put(&key(RECORD, kind, id_in(place)), &[], &mut changes)?;
            changes.push((key(ORDER, kind, place), None));
        }
        self.repack(state, kind, edits, &mut changes)?;
        self.commit(state, changes)
    }

    /// Adds the changes that store `value` under `name`, in pieces. An empty value removes the name.
    fn put(&self, name: &[u8], value: &[u8], changes: &mut Vec<Change>) -> Result<()> {
        let pieces = value.chunks(PIECE).enumerate();
        changes.extend(pieces.map(|(index, piece)| (piece_key(name, index), Some(piece.to_vec()))));
        for stale in (value.len().div_ceil(PIECE)..).map(|index| piece_key(name, index)) {
            if !self.db.contains_key(&stale)? {
                break;
            }
            changes.push((stale, None));
        }
        Ok(())
    }

    fn commit(&self, state: &mut State, changes: Vec<Change>) -> Result<()> {
        self.shared.pulse.fetch_add(1, Ordering::Relaxed);
        let bytes = changes.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Vec::len)).sum();
        if self.shared.unflushed.fetch_add(bytes, Ordering::Relaxed) > MOST_UNFLUSHED {
            self.shared.unflushed.store(bytes, Ordering::Relaxed);
            self.db.flush()?;
        }
        let mut batch = sled::Batch::default();
        for (key, new) in changes {
            let old = self.db.get(&key)?;
            if old.as_deref() == new.as_deref() {
                continue;
            }
            let [old_weight, new_weight] =
                [old.as_deref(), new.as_deref()].map(|value| value.map_or(0, |value| weigh(&key, value)));
            let audited =
                state.audit.as_mut().filter(|audit| key <= audit.read_to).map(|audit| &mut audit.sum);
            for sum in audited.into_iter().chain([&mut state.head.sum]) {
                *sum = sum.wrapping_add(new_weight).wrapping_sub(old_weight);
            }
            match new {
                Some(value) => batch.insert(key, value),
                None => batch.remove(key),
            }
        }
        // An older release must refuse the store from the first commit that it might not be able to read. Like the
        // head, this key is no part of the sum.
        if state.format < format::NEWEST {
            state.format = format::NEWEST;
            batch.insert(FORMAT_KEY, &format::NEWEST.to_le_bytes());
        }
        state.head.commits += 1;
        batch.insert(HEAD_KEY, codec::encode(&state.head));
        self.db.apply_batch(batch)?;
        self.shared.pulse.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    /// Blocks until some commit has been running for at least `patience`. A single very large commit can still
    /// deadlock sled.
    pub fn until_stuck(&self, patience: std::time::Duration) {
        loop {
            let before = self.shared.pulse.load(Ordering::Relaxed);
            std::thread::sleep(patience);
            if before % 2 == 1 && before == self.shared.pulse.load(Ordering::Relaxed) {
                return;
            }
        }
    }

    /// Makes all commits so far durable. sled's own flush only starts the write-back.
    pub fn sync(&self) -> Result<()> {
        let head = self.read().head;
        self.shared.unflushed.store(0, Ordering::Relaxed);
        self.db.flush()?;
        self.shared.log.sync_data()?;
        Ok(self.shared.mark.get().map_or(Ok(()), |mark| mark.write(head))?)
    }

    /// Joins the pieces of a name's value. The result is empty if the name has no value.
    fn assemble(&self, name: &[u8]) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for index in 0.. {
            let Some(piece) = self.db.get(piece_key(name, index))? else { break };
            bytes.extend_from_slice(&piece);
            if piece.len() < PIECE {
                break;
            }
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests;
