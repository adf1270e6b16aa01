//! The only module that knows sled. `docs/architecture.md` gives the layout of its keys.

mod audit;
pub(crate) mod backup;
mod failure;
mod head;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyhow::{Context, Result, anyhow, ensure};
use intertie_protocol::{Charter, Contract, Hash, JobId, Place, Signed, codec};

use self::failure::{diagnose, opening};
pub(crate) use self::failure::{end_on_panic, is_disk_full, or_stop};
use self::head::{Head, Mark, weigh};
use crate::folder::{make_private, random, sync};
use crate::site::{Archive, Entry, Job, Record, Role};

const FORMAT: u32 = 1;
const FORMAT_KEY: &[u8] = b"format";
const HEAD_KEY: &[u8] = b"head";
const RECORD: u8 = b'r';
const LIVE: u8 = b'l';
const ORDER: u8 = b'o';
/// sled moves pages of larger values to files that it never syncs.
const CHUNK: usize = 4000;

type Id = [u8; 32];
/// A key, and its new value if it stays.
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
    /// Its lock also keeps a reader from seeing half of a record's pieces.
    state: RwLock<State>,
}

struct State {
    head: Head,
    audit: Option<audit::Audit>,
    /// Since a backup began.
    changed: Option<BTreeMap<(u8, Id), Record>>,
}

fn key(space: u8, kind: u8, rest: &[u8]) -> Vec<u8> {
    [&[space, kind], rest].concat()
}

fn chunk_key(kind: u8, id: &Id, index: usize) -> Vec<u8> {
    key(RECORD, kind, &[id.as_slice(), &(index as u16).to_be_bytes()].concat())
}

/// Where the listings have it.
fn order_key(record: &Record) -> Option<Vec<u8>> {
    let order = match record {
        Record::Job(Job { role: Role::Part(_), .. }) => return None,
        Record::Job(job) => job.order,
        Record::Entry(entry) => entry.contract.grant.issued.0,
        _ => return None,
    };
    let (kind, id) = record.key();
    Some(key(ORDER, kind, &[order.to_be_bytes().as_slice(), &id].concat()))
}

fn attach(path: &Path) -> Result<sled::Db> {
    Ok(sled::Config::new().path(path).cache_capacity(32 << 20).flush_every_ms(None).open()?)
}

impl Store {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        make_private(path)?;
        let db = attach(path)?;
        db.insert(FORMAT_KEY, &FORMAT.to_le_bytes())?;
        let store = Self::new(path, db, Head { epoch: u64::from_le_bytes(random()), commits: 0, sum: 0 })?;
        store.apply(&[])?;
        store.sync()?;
        sync(&path.join("conf"))?;
        sync(path)?;
        store.mark_as(path).map(|()| store)
    }

    fn new(path: &Path, db: sled::Db, head: Head) -> Result<Self> {
        let (log, state) =
            (File::open(path.join("db"))?, RwLock::new(State { head, audit: None, changed: None }));
        Ok(Self { db, shared: Arc::new(Shared { path: path.into(), log, mark: OnceLock::new(), state }) })
    }

    /// Whatever its age.
    pub(crate) fn open_unmarked(path: &Path) -> Result<Self> {
        let open = || {
            ensure!(path.join("db").try_exists()?, "it is missing");
            let db = attach(path)?;
            let format = db.get(FORMAT_KEY)?.and_then(|bytes| bytes.as_ref().try_into().ok());
            let format = u32::from_le_bytes(format.context("it has no format version")?);
            if format > FORMAT {
                return Ok(Err(format));
            }
            let head = codec::decode(&db.get(HEAD_KEY)?.context("it has no count of its commits")?)?;
            Self::new(path, db, head).map(Ok)
        };
        opening(open).map_err(|error| diagnose(error, path))?.map_err(|format| {
            anyhow!(
                "the store {} has format {format} from a newer Intertie, and this one reads {FORMAT}; upgrade it",
                path.display()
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

    /// For reading that may come upon damage, so that the error says what to do about it.
    pub(crate) fn diagnosed<T>(&self, read: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        read(self).map_err(|error| diagnose(error, &self.shared.path))
    }

    /// Makes this store, as far as it is synced, the one that is expected at `path`.
    pub(crate) fn mark_as(&self, path: &Path) -> Result<()> {
        Mark::open(path)?.replace(self.read().head)?;
        Ok(path.parent().map_or(Ok(()), sync)?)
    }

    fn read(&self) -> RwLockReadGuard<'_, State> {
        self.shared.state.read().expect("a panic ends the process")
    }

    fn write(&self) -> RwLockWriteGuard<'_, State> {
        self.shared.state.write().expect("a panic ends the process")
    }

    pub(crate) fn commits(&self) -> u64 {
        self.read().head.commits
    }

    pub(crate) fn bytes(&self) -> Result<u64> {
        Ok(self.db.size_on_disk()?)
    }

    /// Atomic, and visible at once. Durable only after [`Self::sync`].
    pub fn apply(&self, records: &[Record]) -> Result<()> {
        let (mut state, mut changes) = (self.write(), Vec::new());
        let latest: BTreeMap<_, _> = records.iter().map(|record| (record.key(), record)).collect();
        for ((kind, id), record) in latest {
            let bytes = codec::encode(record);
            let chunks = bytes.chunks(CHUNK).enumerate();
            changes.extend(chunks.map(|(index, chunk)| (chunk_key(kind, &id, index), Some(chunk.to_vec()))));
            self.drop_chunks((kind, id), bytes.len().div_ceil(CHUNK), &mut changes)?;
            changes.push((key(LIVE, kind, &id), record.is_live().then(Vec::new)));
            changes.extend(order_key(record).map(|key| (key, Some(vec![]))));
            state.changed.as_mut().map(|changed| changed.insert((kind, id), record.clone()));
        }
        self.commit(&mut state, changes)
    }

    /// Unless it has changed since it was read, and says whether it did.
    pub(crate) fn remove(&self, record: &Record) -> Result<bool> {
        let (mut state, (kind, id)) = (self.write(), record.key());
        if self.assemble(kind, &id)? != codec::encode(record) {
            return Ok(false);
        }
        let mut changes = Vec::from_iter(order_key(record).map(|key| (key, None)));
        self.drop_chunks((kind, id), 0, &mut changes)?;
        self.commit(&mut state, changes).map(|()| true)
    }

    fn drop_chunks(&self, (kind, id): (u8, Id), mut from: usize, changes: &mut Vec<Change>) -> Result<()> {
        while self.db.contains_key(chunk_key(kind, &id, from))? {
            changes.push((chunk_key(kind, &id, from), None));
            from += 1;
        }
        Ok(())
    }

    fn commit(&self, state: &mut State, changes: Vec<Change>) -> Result<()> {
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
        state.head.commits += 1;
        batch.insert(HEAD_KEY, codec::encode(&state.head));
        Ok(self.db.apply_batch(batch)?)
    }

    /// sled's own flush only starts the write-back.
    pub fn sync(&self) -> Result<()> {
        let head = self.read().head;
        self.db.flush()?;
        self.shared.log.sync_data()?;
        Ok(self.shared.mark.get().map_or(Ok(()), |mark| mark.write(head))?)
    }

    fn assemble(&self, kind: u8, id: &Id) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for index in 0.. {
            let Some(chunk) = self.db.get(chunk_key(kind, id, index))? else { break };
            bytes.extend_from_slice(&chunk);
            if chunk.len() < CHUNK {
                break;
            }
        }
        Ok(bytes)
    }

    fn record(&self, kind: u8, id: &Id) -> Result<Option<Record>> {
        let bytes = {
            let _whole = self.read();
            self.assemble(kind, id)?
        };
        Ok((!bytes.is_empty()).then(|| codec::decode(&bytes)).transpose()?)
    }

    fn records_under(&self, prefix: &[u8]) -> impl Iterator<Item = Result<Record>> + use<'_> {
        let first = |key: sled::Result<sled::IVec>| match *key? {
            [_, kind, ref id @ .., 0, 0] => self.record(kind, id.try_into()?),
            _ => Ok(None),
        };
        self.db.scan_prefix(prefix).keys().map(first).filter_map(Result::transpose)
    }

    fn records(&self) -> impl Iterator<Item = Result<Record>> {
        self.records_under(&[RECORD])
    }

    pub(crate) fn records_of(&self, kind: u8) -> impl Iterator<Item = Result<Record>> {
        self.records_under(&[RECORD, kind])
    }

    /// The record that an index key ends in.
    fn indexed(&self, key: &[u8]) -> Result<Option<Record>> {
        self.record(key[1], key.last_chunk().context("an index key is too short")?)
    }

    pub(crate) fn live_records(&self) -> Result<Vec<Record>> {
        let record = |key: sled::Result<sled::IVec>| self.indexed(&key?)?.context("a live record is missing");
        self.db.scan_prefix([LIVE]).keys().map(record).collect()
    }

    /// Jobs or contracts, oldest first, each with the cursor that continues after it.
    pub(crate) fn page(&self, kind: u8, after: &[u8]) -> impl Iterator<Item = (Vec<u8>, Record)> + use<'_> {
        let range = (Bound::Excluded(key(ORDER, kind, after)), Bound::Excluded(key(ORDER, kind + 1, &[])));
        // One may be archived meanwhile.
        self.db.range(range).keys().filter_map(|key| {
            let key = or_stop(key.map_err(Into::into));
            Some((key[2..].to_vec(), or_stop(self.indexed(&key))?))
        })
    }

    pub(crate) fn contracts_after(&self, after: Option<Place>) -> impl Iterator<Item = Contract> {
        let after = after.map(|(granted, id)| [granted.0.to_be_bytes().as_slice(), &id.0].concat());
        let contract =
            |(_, record)| if let Record::Entry(entry) = record { Some(entry.contract) } else { None };
        self.page(Entry::KIND, &after.unwrap_or_default()).filter_map(contract)
    }

    /// The first two ids of that kind that begin with these lower-case hexadecimal digits, and may be seen.
    pub(crate) fn complete(&self, kind: u8, digits: &str, visible: impl Fn(&Record) -> bool) -> Vec<Id> {
        let Ok(lowest) = hex::decode(format!("{digits:0<64}")) else { return vec![] };
        let keys = self.db.range(key(RECORD, kind, &lowest)..key(RECORD, kind + 1, &[])).keys();
        let firsts = keys.map(|key| or_stop(key.map_err(Into::into))).filter(|key| key.ends_with(&[0, 0]));
        let ids = firsts.filter_map(|key| key[2..].first_chunk().copied());
        ids.take_while(|id: &Id| hex::encode(id).starts_with(digits))
            .filter(|id| or_stop(self.record(kind, id)).is_some_and(|record| visible(&record)))
            .take(2)
            .collect()
    }
}

impl Archive for Store {
    fn contracts(&self, after: Option<Place>, most: usize) -> Vec<Contract> {
        self.contracts_after(after).take(most).collect()
    }
    fn edition(&self, id: Hash) -> Option<Signed<Charter>> {
        if let Record::Edition(charter) = or_stop(self.record(Record::EDITION, &id.0))? {
            Some(charter)
        } else {
            None
        }
    }

    fn job(&self, id: JobId) -> Option<Job> {
        let record =
            [Job::KIND, Job::RESERVATION].into_iter().find_map(|kind| or_stop(self.record(kind, &id.0)));
        if let Record::Job(job) = record? { Some(job) } else { None }
    }

    fn entry(&self, id: Hash) -> Option<Entry> {
        if let Record::Entry(entry) = or_stop(self.record(Entry::KIND, &id.0))? { Some(entry) } else { None }
    }
}
