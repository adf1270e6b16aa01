//! A store whose writes are visible at once and durable only when synced.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use intertie_core::{Entry, Job, Lines, Record, StoreReader};
use intertie_protocol::{Charter, Contract, Hash, JobId, Listing, Place, Signed, SiteId, Span, Time};

type Key = (u8, [u8; 32]);

/// Cards that many disks hold from the start. They are kept once, since a copy for each site grows with the square.
pub type SharedCards = Arc<BTreeMap<SiteId, Listing>>;

#[derive(Clone)]
pub struct Disk(Arc<Mutex<Content>>);

#[derive(Default)]
struct Content {
    durable: BTreeMap<Key, Record>,
    unsynced: VecDeque<Vec<Record>>,
    /// Final records are dropped after this long, so that a long replay does not hold its whole history.
    memory: Span,
    to_drop: VecDeque<(Time, Key)>,
    archived: Vec<Record>,
    /// Each of these counts until a record replaces it.
    shared: SharedCards,
}

impl Disk {
    pub fn new(memory: Span, records: Vec<Record>) -> Self {
        let durable = records.into_iter().map(|record| (record.key(), record)).collect();
        Self(Arc::new(Mutex::new(Content { memory, durable, ..Content::default() })))
    }

    pub(super) fn sharing(self, cards: SharedCards) -> Self {
        self.content().shared = cards;
        self
    }

    /// Returns the shared cards that no record has replaced, apart from that of the disk's own site.
    pub(super) fn shared_records(&self, own: SiteId) -> Vec<Record> {
        let content = self.content();
        let counts = |site: SiteId| site != own && !content.durable.contains_key(&(Record::LISTING, site.0));
        let cards = content.shared.iter().filter(|(site, _)| counts(**site));
        cards.map(|(site, listing)| Record::Listing(*site, Some(listing.clone()))).collect()
    }

    fn content(&self) -> MutexGuard<'_, Content> {
        self.0.lock().expect("a panic ends the simulation")
    }

    pub(super) fn write(&self, batch: Vec<Record>) {
        self.content().unsynced.push_back(batch);
    }

    pub(super) fn is_synced(&self) -> bool {
        self.content().unsynced.iter().all(Vec::is_empty)
    }

    pub(super) fn sync_oldest(&self, now: Time, synced: impl FnOnce(&[Record])) {
        let mut content = self.content();
        let Some(batch) = content.unsynced.pop_front().filter(|batch| !batch.is_empty()) else { return };
        synced(&batch);
        for record in batch {
            if !record.is_live() && !matches!(record, Record::Edition(_)) {
                let until = now + content.memory;
                content.to_drop.push_back((until, record.key()));
            }
            content.durable.insert(record.key(), record);
        }
        while let Some((_, key)) = content.to_drop.pop_front_if(|(until, _)| *until < now) {
            if content.durable.get(&key).is_some_and(|record| !record.is_live()) {
                content.durable.remove(&key);
            }
        }
    }

    pub(super) fn lose_unsynced(&self) {
        self.content().unsynced.clear();
    }

    /// Returns the records that are durable.
    pub fn records(&self) -> Vec<Record> {
        self.content().durable.values().cloned().collect()
    }

    pub(super) fn archive(&self, contract: Hash) {
        let mut content = self.content();
        let record = content.durable.remove(&(Entry::KIND, contract.0));
        assert!(!record.iter().any(Record::is_live), "contract {} is archived while open", contract.short());
        content.archived.extend(record);
    }

    pub fn archived(&self) -> Vec<Record> {
        self.content().archived.clone()
    }

    fn read(&self, key: Key) -> Option<Record> {
        let content = self.content();
        let unsynced = content.unsynced.iter().flatten().rfind(|record| record.key() == key);
        unsynced.or(content.durable.get(&key)).cloned()
    }
}

impl StoreReader for Disk {
    fn contracts(&self, after: Option<Place>, most: usize) -> Vec<Contract> {
        let content = self.content();
        let all = content.durable.values().chain(content.unsynced.iter().flatten());
        let entries =
            all.filter_map(|record| if let Record::Entry(entry) = record { Some(entry) } else { None });
        let newest: BTreeMap<_, _> = entries.map(|entry| (entry.contract.place(), &entry.contract)).collect();
        newest
            .into_iter()
            .filter(|(place, _)| Some(*place) > after)
            .map(|(_, one)| one.clone())
            .take(most)
            .collect()
    }

    fn edition(&self, id: Hash) -> Option<Signed<Charter>> {
        if let Record::Edition(charter) = self.read((Record::EDITION, id.0))? { Some(charter) } else { None }
    }

    fn listing(&self, site: SiteId) -> Option<Listing> {
        match self.read((Record::LISTING, site.0)) {
            Some(Record::Listing(_, listing)) => listing,
            _ => self.content().shared.get(&site).cloned(),
        }
    }

    fn job(&self, id: JobId) -> Option<Job> {
        if let Record::Job(job) = Job::KINDS.into_iter().find_map(|kind| self.read((kind, id.0)))? {
            Some(job)
        } else {
            None
        }
    }

    fn lines(&self, key: Hash) -> Option<Lines> {
        if let Record::Lines(lines) = self.read((Lines::KIND, key.0))? { Some(lines) } else { None }
    }

    fn entry(&self, id: Hash) -> Option<Entry> {
        if let Record::Entry(entry) = self.read((Entry::KIND, id.0))? { Some(entry) } else { None }
    }
}

/// Takes a record through the bytes that a real store or backup would hold, which must not change it.
pub(super) fn read_back(record: Record) -> Record {
    let read = intertie_store::format::decode(&intertie_store::format::encode(&record));
    assert!(read.is_ok_and(|read| read == record), "storing changes {record:?}");
    record
}
