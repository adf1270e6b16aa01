//! Checks the whole store against its checksum, a few keys at a time, while the store is in use.

use std::ops::Bound;

use anyhow::{Result, ensure};

use super::head::weigh;
use super::{FORMAT_KEY, HEAD_KEY, Store};

const STRETCH: usize = 128;

/// The progress of an audit. A write to a key that the audit has already read corrects the audit's sum.
#[derive(Default)]
pub(super) struct Audit {
    pub(super) read_to: Vec<u8>,
    pub(super) sum: u64,
}

impl Store {
    /// Continues the audit, or begins a new audit. Returns `true` once it has read the whole store and found it intact.
    pub fn audit(&self) -> Result<bool> {
        let mut state = self.write();
        let mut audit = state.audit.take().unwrap_or_default();
        let mut rest = self.db.range((Bound::Excluded(audit.read_to.clone()), Bound::Unbounded));
        for _ in 0..STRETCH {
            let Some((key, value)) = rest.next().transpose()? else {
                ensure!(audit.sum == state.head.sum, "its content differs from its checksum");
                return Ok(true);
            };
            if key != FORMAT_KEY && key != HEAD_KEY {
                audit.sum = audit.sum.wrapping_add(weigh(&key, &value));
            }
            // sled trims its cache by the count of lookups, and a scan alone would fill a gigabyte first.
            (0..2).try_for_each(|_| self.db.contains_key(&key).map(drop))?;
            audit.read_to = key.to_vec();
        }
        state.audit = Some(audit);
        Ok(false)
    }

    /// Audits the whole store and decodes every record. Returns the number of records.
    pub fn check(&self) -> Result<u64> {
        self.write().audit = None;
        while !self.audit()? {}
        self.records().try_fold(0, |count, record| record.map(|_| count + 1))
    }
}
