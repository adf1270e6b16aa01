//! Jobs and contracts that are over, compressed together in the order of their listings. sled keeps some memory for
//! every 16 keys and leaves its file half empty, so as keys of their own a million would take gigabytes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use anyhow::{Context, Result};

use super::{Change, Id, State, Store, key};

const PACK: u8 = b'p';
const HINTS: u8 = b'x';
/// The size in bytes, before compression, up to which a pack is filled. A pack's last record may go beyond it.
const LARGEST_PACK: usize = 48 << 10;
/// A record counts as at least this many bytes when packs are filled. That keeps a pack's hints within one piece.
const LEAST_SIZE: usize = 256;

/// A record's position in the listings: its order as a big-endian number, followed by its id.
pub(super) type Place = [u8; 40];
pub(super) type Pack = BTreeMap<Place, Vec<u8>>;
/// The first bytes of a place. The hints of a pack's records are stored beside the pack.
type Hint = [u8; 15];
/// The index of all packed records. An entry's first number holds the record's kind and the first seven bytes of its
/// id, and the second is its order. The index is kept in memory, since writes at random keys would leave something
/// alive in every segment of sled's file.
pub(super) type Index = BTreeSet<(u64, u64)>;

pub(super) fn id_in(place: &Place) -> &Id {
    place.last_chunk().expect("it ends in one")
}

fn hint(place: &Place) -> &Hint {
    place.first_chunk().expect("it is longer")
}

fn index_key(kind: u8, id: &[u8]) -> u64 {
    id[..7].iter().fold(kind.into(), |key, byte| key << 8 | u64::from(*byte))
}

fn index_entry(kind: u8, hint: &Hint) -> (u64, u64) {
    (index_key(kind, &hint[8..]), u64::from_be_bytes(*hint.first_chunk().expect("it begins with an order")))
}

pub(super) fn indexed<'a>(
    index: &'a Index,
    kind: u8,
    [lowest, highest]: [&Id; 2],
) -> impl Iterator<Item = &'a (u64, u64)> + use<'a> {
    index.range((index_key(kind, lowest), 0)..=(index_key(kind, highest), u64::MAX))
}

pub(super) fn read_index(db: &sled::Db) -> Result<Index> {
    let mut entries = Vec::new();
    for found in db.scan_prefix([HINTS]) {
        let (name, hints) = found?;
        entries.extend(hints.as_chunks().0.iter().map(|hint| index_entry(name[1], hint)));
    }
    entries.sort_unstable();
    Ok(entries.into_iter().collect())
}

fn encode(records: &[(Place, Vec<u8>)]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (place, record) in records {
        [place, &(record.len() as u32).to_le_bytes()[..], record]
            .iter()
            .for_each(|part| bytes.extend_from_slice(part));
    }
    lz4_flex::block::compress_prepend_size(&bytes)
}

fn decode(bytes: &[u8]) -> Option<Pack> {
    let (bytes, mut pack) = (lz4_flex::block::decompress_size_prepended(bytes).ok()?, Pack::new());
    let mut rest = bytes.as_slice();
    while let Some((place, more)) = rest.split_first_chunk() {
        let (length, more) = more.split_first_chunk()?;
        let record;
        (record, rest) = more.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        pack.insert(*place, record.into());
    }
    Some(pack)
}

/// Callers of these methods must hold the store's lock.
impl Store {
    /// Returns the pack to which this sled key belongs, or an empty pack if there is no key. Each pack is stored
    /// under its first place, and packs do not overlap.
    fn pack_with(&self, found: Option<sled::Result<sled::IVec>>) -> Result<Pack> {
        let Some(piece) = found.transpose()? else { return Ok(Pack::new()) };
        decode(&self.assemble(&piece[..piece.len() - 2])?).context("a pack of records cannot be read")
    }

    /// Returns the last pack that begins at or before `place`, or an empty pack if there is none.
    fn pack_at(&self, kind: u8, place: &[u8]) -> Result<Pack> {
        let last = key(PACK, kind, &[place, &[u8::MAX; 42]].concat());
        self.pack_with(self.db.range(key(PACK, kind, &[])..last).keys().next_back())
    }

    /// Finds the last pack that has records before the place `before`, and returns those records.
    pub(super) fn pack_before(&self, kind: u8, before: &[u8]) -> Result<Pack> {
        let earlier = key(PACK, kind, &[])..key(PACK, kind, before);
        let mut pack = self.pack_with(self.db.range(earlier).keys().next_back())?;
        pack.retain(|place, _| place[..] < *before);
        Ok(pack)
    }

    /// Finds the first pack that has records after the place `after`, and returns those records.
    pub(super) fn pack_after(&self, kind: u8, after: &[u8]) -> Result<Pack> {
        let mut pack =
            if after.len() < size_of::<Place>() { Pack::new() } else { self.pack_at(kind, after)? };
        pack.retain(|place, _| place[..] > *after);
        if !pack.is_empty() {
            return Ok(pack);
        }
        let pieces = if after.len() < size_of::<Place>() { &[][..] } else { &[u8::MAX; 2] };
        let later = (
            Bound::Excluded(key(PACK, kind, &[after, pieces].concat())),
            Bound::Excluded(key(PACK, kind + 1, &[])),
        );
        self.pack_with(self.db.range(later).keys().next())
    }

    /// Returns a place from which on the packs hold at least `count` records, or `None` if that takes all the packs.
    pub(super) fn place_of_newest(&self, kind: u8, count: usize) -> Result<Option<Place>> {
        let is_first_piece =
            |key: &sled::Result<sled::IVec>| !key.as_ref().is_ok_and(|key| !key.ends_with(&[0, 0]));
        let (mut counted, mut first) = (0, None);
        for found in self.db.scan_prefix([PACK, kind]).keys().rev().filter(is_first_piece) {
            if counted >= count {
                return Ok(first);
            }
            let pack = self.pack_with(Some(found))?;
            (counted, first) = (counted + pack.len(), pack.keys().next().copied());
        }
        Ok(None)
    }

    /// Returns the packed records whose ids lie from `lowest` to `highest` and which are `wanted`. It stops looking
    /// once it has found `most` of them.
    pub(super) fn packed(
        &self,
        state: &State,
        kind: u8,
        [lowest, highest]: [&Id; 2],
        most: usize,
        wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<BTreeMap<Id, Vec<u8>>> {
        let mut found = BTreeMap::new();
        for (beginning, order) in indexed(&state.index, kind, [lowest, highest]) {
            let place = [&order.to_be_bytes()[..], &beginning.to_be_bytes()[1..]].concat();
            let is_meant = |(own, record): &(Place, Vec<u8>)| {
                own.starts_with(&place) && (lowest..=highest).contains(&id_in(own)) && wanted(record)
            };
            let pack = self.pack_at(kind, &[&place, &highest[7..]].concat())?;
            found.extend(pack.into_iter().filter(is_meant).map(|(place, record)| (*id_in(&place), record)));
            if found.len() >= most {
                break;
            }
        }
        Ok(found)
    }

    /// Puts records into their packs. An edit that is `None` takes the record at its place out.
    pub(super) fn repack(
        &self,
        state: &mut State,
        kind: u8,
        mut edits: BTreeMap<Place, Option<Vec<u8>>>,
        changes: &mut Vec<Change>,
    ) -> Result<()> {
        while let Some(last) = edits.keys().next_back() {
            let mut pack = self.pack_at(kind, last)?;
            let first = pack.keys().next().copied();
            pack.keys().for_each(|place| _ = state.index.remove(&index_entry(kind, hint(place))));
            for (place, record) in edits.split_off(&first.unwrap_or([0; 40])) {
                match record {
                    Some(record) => pack.insert(place, record),
                    None => pack.remove(&place),
                };
            }
            state.index.extend(pack.keys().map(|place| index_entry(kind, hint(place))));
            let mut stale = first;
            for records in cut(pack) {
                let hints = records.iter().flat_map(|(place, _)| *hint(place)).collect();
                stale.take_if(|first| *first == records[0].0);
                self.put(&key(PACK, kind, &records[0].0), &encode(&records), changes)?;
                changes.push((key(HINTS, kind, &records[0].0), Some(hints)));
            }
            if let Some(first) = stale {
                self.put(&key(PACK, kind, &first), &[], changes)?;
                changes.push((key(HINTS, kind, &first), None));
            }
        }
        Ok(())
    }
}

/// Cuts a pack into runs of about equal size, as few as [`LARGEST_PACK`] allows.
fn cut(pack: Pack) -> Vec<Vec<(Place, Vec<u8>)>> {
    let all: usize = pack.values().map(|record| record.len().max(LEAST_SIZE)).sum();
    let each = all.div_ceil(all.div_ceil(LARGEST_PACK).max(1));
    let (mut runs, mut before) = (BTreeMap::<_, Vec<_>>::new(), 0);
    for (place, record) in pack {
        let number = before / each;
        before += record.len().max(LEAST_SIZE);
        runs.entry(number).or_default().push((place, record));
    }
    runs.into_values().collect()
}
