//! Jobs and contracts that are over, compressed together in the order of their listings. sled keeps some memory for
//! every 16 keys and leaves its file half empty, so as keys of their own a million would take gigabytes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use anyhow::{Context, Result};

use super::{Change, Id, Store, key};

const PACK: u8 = b'p';
const INDEX: u8 = b'x';
/// Before compression, unless one record is larger.
const LARGEST_PACK: usize = 48 << 10;

/// A record's order, big-endian, and its id.
pub(super) type Place = [u8; 40];
pub(super) type Pack = BTreeMap<Place, Vec<u8>>;
/// In the index, under the first two bytes of an id: its next four, and its order.
type Hint = [u8; 12];

pub(super) fn id_in(place: &Place) -> &Id {
    place.last_chunk().expect("it ends in one")
}

fn hint(place: &Place) -> Hint {
    std::array::from_fn(|index| if index < 4 { place[10 + index] } else { place[index - 4] })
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

/// Those who call these hold the store's lock.
impl Store {
    /// Packs are kept under their first places, and do not overlap. Gives the one with this sled key.
    fn pack_with(&self, found: Option<sled::Result<sled::IVec>>) -> Result<Pack> {
        let Some(piece) = found.transpose()? else { return Ok(Pack::new()) };
        decode(&self.assemble(&piece[..piece.len() - 2])?).context("a pack of records cannot be read")
    }

    /// The last that begins at or before the place; empty if there is none.
    fn pack_at(&self, kind: u8, place: &[u8]) -> Result<Pack> {
        let last = key(PACK, kind, &[place, &[u8::MAX; 42]].concat());
        self.pack_with(self.db.range(key(PACK, kind, &[])..last).keys().next_back())
    }

    /// What the first pack with anything after the place has after it.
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

    /// A place from which on the packs hold at least so many; `None` if that would leave none out.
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

    /// The first `most` whose ids lie from `lowest` to `highest`, and which are `wanted`.
    pub(super) fn packed(
        &self,
        kind: u8,
        [lowest, highest]: [&Id; 2],
        most: usize,
        wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<BTreeMap<Id, Vec<u8>>> {
        let mut found = BTreeMap::new();
        let number = |id: &Id| u16::from_be_bytes([id[0], id[1]]);
        for bucket in (number(lowest)..=number(highest)).map(u16::to_be_bytes) {
            for hint in self.assemble(&key(INDEX, kind, &bucket))?.as_chunks::<{ size_of::<Hint>() }>().0 {
                let beginning = [&bucket, &hint[..4]].concat();
                if !(&lowest[..6]..=&highest[..6]).contains(&&beginning[..]) {
                    continue;
                }
                let place = [&hint[4..], &beginning].concat();
                let is_meant = |(own, record): &(Place, Vec<u8>)| {
                    own.starts_with(&place) && (lowest..=highest).contains(&id_in(own)) && wanted(record)
                };
                let rest = if lowest == highest { &lowest[6..] } else { &[] };
                let pack = self.pack_at(kind, &[&place, rest].concat())?;
                found.extend(
                    pack.into_iter().filter(is_meant).map(|(place, record)| (*id_in(&place), record)),
                );
                if found.len() >= most {
                    return Ok(found);
                }
            }
        }
        Ok(found)
    }

    /// Puts records into their packs, and with `None` takes them out.
    pub(super) fn repack(
        &self,
        kind: u8,
        mut edits: BTreeMap<Place, Option<Vec<u8>>>,
        changes: &mut Vec<Change>,
    ) -> Result<()> {
        let mut buckets = BTreeMap::<[u8; 2], Vec<(Hint, bool)>>::new();
        while let Some(last) = edits.keys().next_back() {
            let mut pack = self.pack_at(kind, last)?;
            let first = pack.keys().next().copied();
            for (place, record) in edits.split_off(&first.unwrap_or([0; 40])) {
                let is_kept = record.is_some();
                let earlier = match record {
                    Some(record) => pack.insert(place, record),
                    None => pack.remove(&place),
                };
                if is_kept != earlier.is_some() {
                    buckets.entry([place[8], place[9]]).or_default().push((hint(&place), is_kept));
                }
            }
            let mut stale = BTreeSet::from_iter(first);
            for records in cut(pack) {
                stale.remove(&records[0].0);
                self.put(&key(PACK, kind, &records[0].0), &encode(&records), changes)?;
            }
            stale.iter().try_for_each(|first| self.put(&key(PACK, kind, first), &[], changes))?;
        }
        for (bucket, edits) in buckets {
            let name = key(INDEX, kind, &bucket);
            let mut hints: Vec<Hint> = self.assemble(&name)?.as_chunks().0.into();
            for (hint, is_kept) in edits {
                match hints.iter().position(|known| *known == hint).filter(|_| !is_kept) {
                    Some(index) => drop(hints.swap_remove(index)),
                    None => hints.push(hint),
                }
            }
            self.put(&name, hints.as_flattened(), changes)?;
        }
        Ok(())
    }
}

/// Into as few runs as will do, of about one size.
fn cut(pack: Pack) -> Vec<Vec<(Place, Vec<u8>)>> {
    let all: usize = pack.values().map(Vec::len).sum();
    let each = all.div_ceil(all.div_ceil(LARGEST_PACK).max(1));
    let (mut runs, mut before) = (BTreeMap::<_, Vec<_>>::new(), 0);
    for (place, record) in pack {
        let number = before / each;
        before += record.len();
        runs.entry(number).or_default().push((place, record));
    }
    runs.into_values().collect()
}
