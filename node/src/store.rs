//! The only module that knows sled. `docs/architecture.md` gives the layout of its keys.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use intertie_protocol::{Charter, Contract, Hash, JobId, Signed, codec};

use crate::folder::{make_private, sync};
use crate::site::{Archive, Entry, Job, Record, Role};

const FORMAT: u32 = 1;
const FORMAT_KEY: &[u8] = b"format";
const RECORD: u8 = b'r';
const LIVE: u8 = b'l';
const ORDER: u8 = b'o';
/// sled moves pages of larger values to files that it never syncs.
const CHUNK: usize = 4000;

type Id = [u8; 32];

#[derive(Clone)]
pub(crate) struct Store {
    db: sled::Db,
    log: Arc<File>,
}

fn key(space: u8, kind: u8, rest: &[u8]) -> Vec<u8> {
    [&[space, kind], rest].concat()
}

fn chunk_key(kind: u8, id: &Id, index: usize) -> Vec<u8> {
    key(RECORD, kind, &[id.as_slice(), &(index as u16).to_be_bytes()].concat())
}

/// A site that cannot read or write its store can keep no promise.
pub(crate) fn or_stop<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        tracing::error!(
            "the store failed, so the daemon stops: {error:#}; check its disk, then start it again"
        );
        std::process::exit(1)
    })
}

impl Store {
    pub(crate) fn create(path: &Path) -> Result<()> {
        make_private(path)?;
        let store = Self::attach(path)?;
        store.db.insert(FORMAT_KEY, &FORMAT.to_le_bytes())?;
        store.sync()?;
        sync(&path.join("conf"))?;
        Ok(sync(path)?)
    }

    pub(crate) fn open(path: &Path) -> Result<Self> {
        ensure!(path.join("db").exists(), "the store {} is missing; restore it from a copy", path.display());
        let store =
            Self::attach(path).with_context(|| format!("cannot open the store {}", path.display()))?;
        match store
            .db
            .get(FORMAT_KEY)?
            .and_then(|bytes| bytes.as_ref().try_into().ok())
            .map(u32::from_le_bytes)
        {
            Some(FORMAT) => {}
            Some(other) => bail!(
                "the store {} has format {other}, and this Intertie reads {FORMAT}; upgrade it",
                path.display()
            ),
            None => bail!("the store {} is damaged: it has no format version", path.display()),
        }
        // After a kill, writes that were never synced may be here, and the site is about to act on them.
        store.sync()?;
        Ok(store)
    }

    fn attach(path: &Path) -> Result<Self> {
        let db = sled::Config::new().path(path).cache_capacity(32 << 20).flush_every_ms(None).open()?;
        Ok(Self { db, log: Arc::new(File::open(path.join("db"))?) })
    }

    /// Atomic, and visible at once. Durable only after [`Self::sync`].
    pub(crate) fn apply(&self, records: &[Record]) -> Result<()> {
        let mut batch = sled::Batch::default();
        let latest: BTreeMap<_, _> = records.iter().map(|record| (record.key(), record)).collect();
        for ((kind, id), record) in latest {
            let bytes = codec::encode(record);
            for (index, chunk) in bytes.chunks(CHUNK).enumerate() {
                batch.insert(chunk_key(kind, &id, index), chunk);
            }
            let mut stale = bytes.len().div_ceil(CHUNK);
            while self.db.contains_key(chunk_key(kind, &id, stale))? {
                batch.remove(chunk_key(kind, &id, stale));
                stale += 1;
            }
            if record.is_live() {
                batch.insert(key(LIVE, kind, &id), &[]);
            } else {
                batch.remove(key(LIVE, kind, &id));
            }
            let order = match record {
                Record::Job(Job { role: Role::Part(_), .. }) => continue,
                Record::Job(job) => job.order,
                Record::Entry(entry) => entry.contract.grant.issued.0,
                _ => continue,
            };
            batch.insert(key(ORDER, kind, &[order.to_be_bytes().as_slice(), &id].concat()), &[]);
        }
        Ok(self.db.apply_batch(batch)?)
    }

    /// sled's own flush only starts the write-back.
    pub(crate) fn sync(&self) -> Result<()> {
        self.db.flush()?;
        Ok(self.log.sync_data()?)
    }

    fn record(&self, kind: u8, id: &Id) -> Result<Option<Record>> {
        let mut bytes = Vec::new();
        for index in 0.. {
            let Some(chunk) = self.db.get(chunk_key(kind, id, index))? else { break };
            bytes.extend_from_slice(&chunk);
            if chunk.len() < CHUNK {
                break;
            }
        }
        Ok((!bytes.is_empty()).then(|| codec::decode(&bytes)).transpose()?)
    }

    /// The record that an index key ends in.
    fn indexed(&self, key: &[u8]) -> Result<Record> {
        let id = key.last_chunk().context("an index key is too short")?;
        self.record(key[1], id)?.context("an index names a record that is missing")
    }

    pub(crate) fn live_records(&self) -> Result<Vec<Record>> {
        self.db.scan_prefix([LIVE]).keys().map(|key| self.indexed(&key?)).collect()
    }

    /// Jobs or contracts, oldest first, each with the cursor that continues after it.
    pub(crate) fn page(&self, kind: u8, after: &[u8]) -> impl Iterator<Item = (Vec<u8>, Record)> {
        let range = (Bound::Excluded(key(ORDER, kind, after)), Bound::Excluded(key(ORDER, kind + 1, &[])));
        self.db.range(range).keys().map(|key| {
            let key = or_stop(key.map_err(Into::into));
            (key[2..].to_vec(), or_stop(self.indexed(&key)))
        })
    }

    pub(crate) fn contracts(&self) -> impl Iterator<Item = Contract> {
        let contract =
            |(_, record)| if let Record::Entry(entry) = record { Some(entry.contract) } else { None };
        self.page(Entry::KIND, &[]).filter_map(contract)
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
