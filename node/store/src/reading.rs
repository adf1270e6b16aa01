//! Finds and lists records. A record is either packed or *loose*, which means stored under keys of its own. A loose
//! record is newer than its copy in a pack.

use std::collections::BTreeSet;
use std::ops::Bound;

use anyhow::{Context, Result};
use intertie_core::{Entry, Job, Lines, Record, StoreReader};
use intertie_protocol::{Charter, Contract, Hash, JobId, Listing, Signed, SiteId};

use super::packs::{Pack, Place, id_in, indexed};
use super::{Id, LISTED, ORDER, RECORD, State, Store, format, key, or_stop, place_of};

/// The most loose records that are read while the lock is held once.
const STRETCH: usize = 64;
/// The most packed records that are looked at to complete a short id.
const MOST_CANDIDATES: usize = 256;
const KINDS: std::ops::RangeInclusive<u8> = b'A'..=b'z';

impl Store {
    pub(super) fn bytes_of(&self, state: &State, kind: u8, id: &Id) -> Result<Option<Vec<u8>>> {
        Ok(match self.assemble(&key(RECORD, kind, id))? {
            loose if !loose.is_empty() => Some(loose),
            _ => self.packed(state, kind, [id, id], 1, |_| true)?.remove(id),
        })
    }

    /// How many tasks have had their run under the contract, if it is that of a bundle which has ended.
    pub fn tasks_run(&self, contract: Hash) -> Option<u32> {
        let record = or_stop(self.record(Record::TASKS_RUN, &contract.0))?;
        if let Record::TasksRun(_, tasks) = record { Some(tasks) } else { None }
    }

    fn record(&self, kind: u8, id: &Id) -> Result<Option<Record>> {
        let bytes = self.bytes_of(&self.read(), kind, id)?;
        bytes.map(|bytes| format::decode(&bytes)).transpose()
    }

    fn loose(&self, kind: u8) -> impl Iterator<Item = Result<Record>> + use<'_> {
        let first = move |key: sled::Result<sled::IVec>| match *key? {
            [_, _, ref id @ .., 0, 0] => self.record(kind, id.try_into()?),
            _ => Ok(None),
        };
        self.db.scan_prefix([RECORD, kind]).keys().map(first).filter_map(Result::transpose)
    }

    /// Returns the records that are not yet over. It also notes the finished records that are still loose, so that
    /// they are packed later.
    pub fn live_records(&self) -> Result<Vec<Record>> {
        let all =
            KINDS.filter(|kind| !crate::READ_ON_DEMAND.contains(kind)).flat_map(|kind| self.loose(kind));
        let mut records = all.collect::<Result<Vec<_>>>()?;
        for record in records.extract_if(.., |record| !record.is_live()) {
            self.write().unpacked.entry(record.key().0).or_default().extend(place_of(&record));
        }
        Ok(records)
    }

    /// Returns the next few records after the place `after`, or none at the end. Packed records up to the place
    /// `skipped` are left out.
    fn stretch(&self, kind: u8, after: &[u8], skipped: &[u8]) -> Result<Pack> {
        let _whole = self.read();
        let mut stretch = self.pack_after(kind, after.max(skipped))?;
        let last =
            stretch.keys().next_back().map_or(key(ORDER, kind + 1, &[]), |place| key(ORDER, kind, place));
        let loose = self.db.range((Bound::Excluded(key(ORDER, kind, after)), Bound::Included(last))).keys();
        if let Some(last) = self.add_loose(kind, loose, &mut stretch)? {
            stretch.retain(|place, _| *place <= last);
        }
        Ok(stretch)
    }

    fn stretch_before(&self, kind: u8, before: &[u8]) -> Result<Pack> {
        let _whole = self.read();
        let mut stretch = self.pack_before(kind, before)?;
        let first = key(ORDER, kind, stretch.keys().next().map_or(&[], |place| place));
        let loose = self.db.range(first..key(ORDER, kind, before)).keys().rev();
        if let Some(first) = self.add_loose(kind, loose, &mut stretch)? {
            stretch.retain(|place, _| *place >= first);
        }
        Ok(stretch)
    }

    /// Adds up to [`STRETCH`] loose records to `stretch`. Returns the place at which it stopped, if there may be more.
    fn add_loose(
        &self,
        kind: u8,
        keys: impl Iterator<Item = sled::Result<sled::IVec>>,
        stretch: &mut Pack,
    ) -> Result<Option<Place>> {
        for (count, found) in (1..).zip(keys) {
            let place = *found?.last_chunk().context("a key is too short")?;
            stretch.insert(place, self.assemble(&key(RECORD, kind, id_in(&place)))?);
            if count == STRETCH {
                return Ok(Some(place));
            }
        }
        Ok(None)
    }

    fn rows(
        &self,
        kind: u8,
        after: &[u8],
        skipped: Vec<u8>,
    ) -> impl Iterator<Item = Result<(Vec<u8>, Record)>> + use<'_> {
        let (mut after, mut stretch) = (after.to_vec(), Pack::new());
        let mut next = move || {
            if stretch.is_empty() {
                stretch = self.stretch(kind, &after, &skipped)?;
            }
            let Some((place, bytes)) = stretch.pop_first() else { return Ok(None) };
            after = place.into();
            Ok(Some((after.clone(), format::decode(&bytes)?)))
        };
        std::iter::from_fn(move || next().transpose())
    }

    /// Lists jobs or contracts, oldest first, each with the cursor that continues after it.
    pub fn page(&self, kind: u8, after: &[u8]) -> impl Iterator<Item = (Vec<u8>, Record)> + use<'_> {
        self.rows(kind, after, vec![]).map(or_stop)
    }

    /// Lists records as [`Self::page`] does, but newest first. An empty cursor starts at the newest record.
    pub fn page_back(&self, kind: u8, before: &[u8]) -> impl Iterator<Item = (Vec<u8>, Record)> + use<'_> {
        let mut before = if before.is_empty() { vec![u8::MAX; 40] } else { before.to_vec() };
        let mut stretch = Pack::new();
        let mut next = move || {
            if stretch.is_empty() {
                stretch = self.stretch_before(kind, &before)?;
            }
            let Some((place, bytes)) = stretch.pop_last() else { return Ok(None) };
            before = place.into();
            Ok(Some((before.clone(), format::decode(&bytes)?)))
        };
        std::iter::from_fn(move || or_stop(next()))
    }

    /// Lists records as [`Self::page`] does, but only the live records and at least the `newest` most recent. Also
    /// returns whether older records may have been left out.
    pub fn recent_page(
        &self,
        kind: u8,
        after: &[u8],
        newest: usize,
    ) -> (impl Iterator<Item = (Vec<u8>, Record)> + use<'_>, bool) {
        let first = {
            let _whole = self.read();
            or_stop(self.place_of_newest(kind, newest))
        };
        // The bytes of an order alone sort before every place that begins with them.
        let line = first.map_or(vec![], |place| place[..8].to_vec());
        let rows = self.rows(kind, after, line.clone()).map(or_stop);
        (rows.filter(move |(place, record)| *place > line || record.is_live()), first.is_some())
    }

    pub fn records_of(&self, kind: u8) -> Box<dyn Iterator<Item = Result<Record>> + '_> {
        if LISTED.contains(&kind) {
            return Box::new(self.rows(kind, &[], vec![]).map(|row| row.map(|(_, record)| record)));
        }
        Box::new(self.loose(kind))
    }

    pub(super) fn records(&self) -> impl Iterator<Item = Result<Record>> {
        KINDS.flat_map(|kind| self.records_of(kind))
    }

    pub fn contracts_after(&self, after: Option<intertie_protocol::Place>) -> impl Iterator<Item = Contract> {
        let after = after.map(|(granted, id)| [granted.0.to_be_bytes().as_slice(), &id.0].concat());
        let contract =
            |(_, record)| if let Record::Entry(entry) = record { Some(entry.contract) } else { None };
        self.page(Entry::KIND, &after.unwrap_or_default()).filter_map(contract)
    }

    /// Returns up to two ids of `visible` records of this kind that begin with these lower-case hexadecimal digits.
    /// If there are too many candidates to look at, it returns the lowest and the highest possible id instead.
    pub fn complete(&self, kind: u8, digits: &str, visible: impl Fn(&Record) -> bool) -> Vec<Id> {
        let bounds = [format!("{digits:0<64}"), format!("{digits:f<64}")].map(hex::FromHex::from_hex);
        let [Ok(lowest), Ok(highest)]: [Result<Id, _>; 2] = bounds else { return vec![] };
        let is_visible = |bytes: &[u8]| visible(&or_stop(format::decode(bytes)));
        let find = || {
            let (state, mut found) = (self.read(), BTreeSet::<Id>::new());
            if indexed(&state.index, kind, [&lowest, &highest]).nth(MOST_CANDIDATES).is_some() {
                return Ok(vec![lowest, highest]);
            }
            for piece in self
                .db
                .range(key(RECORD, kind, &lowest)..=key(RECORD, kind, &[&highest[..], &[0, 0]].concat()))
                .keys()
            {
                if let Some(name) = piece?.strip_suffix(&[0, 0]) {
                    found.extend(is_visible(&self.assemble(name)?).then_some(name.last_chunk()).flatten());
                }
                if found.len() == 2 {
                    break;
                }
            }
            if found.len() < if lowest == highest { 1 } else { 2 } {
                found.extend(self.packed(&state, kind, [&lowest, &highest], 2, is_visible)?.into_keys());
            }
            Ok(found.into_iter().take(2).collect())
        };
        or_stop(find())
    }
}

impl StoreReader for Store {
    fn contracts(&self, after: Option<intertie_protocol::Place>, most: usize) -> Vec<Contract> {
        self.contracts_after(after).take(most).collect()
    }
    fn edition(&self, id: Hash) -> Option<Signed<Charter>> {
        if let Record::Edition(charter) = or_stop(self.record(Record::EDITION, &id.0))? {
            Some(charter)
        } else {
            None
        }
    }

    fn listing(&self, site: SiteId) -> Option<Listing> {
        if let Record::Listing(_, listing) = or_stop(self.record(Record::LISTING, &site.0))? {
            listing
        } else {
            None
        }
    }

    fn job(&self, id: JobId) -> Option<Job> {
        let record = Job::KINDS.into_iter().find_map(|kind| or_stop(self.record(kind, &id.0)));
        if let Record::Job(job) = record? { Some(job) } else { None }
    }

    fn lines(&self, key: Hash) -> Option<Lines> {
        if let Record::Lines(lines) = or_stop(self.record(Lines::KIND, &key.0))? { Some(lines) } else { None }
    }

    fn entry(&self, id: Hash) -> Option<Entry> {
        if let Record::Entry(entry) = or_stop(self.record(Entry::KIND, &id.0))? { Some(entry) } else { None }
    }
}
