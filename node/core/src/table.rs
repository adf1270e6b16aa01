//! Live records in memory. A changed record is written at the next flush, and then leaves memory if it is final.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

pub(crate) struct Table<K, V> {
    rows: BTreeMap<K, V>,
    changed: BTreeSet<K>,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), changed: BTreeSet::new() }
    }
}

impl<K, V> Deref for Table<K, V> {
    type Target = BTreeMap<K, V>;
    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

impl<K: Ord + Copy, V> Table<K, V> {
    /// Adds a row that is already stored.
    pub(crate) fn restore(&mut self, key: K, value: V) {
        self.rows.insert(key, value);
    }

    pub(crate) fn insert(&mut self, key: K, value: V) {
        self.rows.insert(key, value);
        self.changed.insert(key);
    }

    pub(crate) fn edit(&mut self, key: K) -> &mut V {
        self.changed.insert(key);
        self.rows.get_mut(&key).expect("only rows in memory are edited")
    }

    pub(crate) fn flush(&mut self, is_live: impl Fn(&V) -> bool, mut write: impl FnMut(&V)) {
        for key in std::mem::take(&mut self.changed) {
            write(&self.rows[&key]);
            if !is_live(&self.rows[&key]) {
                self.rows.remove(&key);
            }
        }
    }
}
