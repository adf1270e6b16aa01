//! Reading the whole store against its sum, a stretch at a time, while it is in use.

use std::ops::Bound;

use anyhow::{Result, ensure};

use super::head::weigh;
use super::{FORMAT_KEY, HEAD_KEY, Store};

const STRETCH: usize = 128;

/// Writes to what it has already read correct its sum.
#[derive(Default)]
pub(super) struct Audit {
    pub(super) read_to: Vec<u8>,
    pub(super) sum: u64,
}

impl Store {
    /// Goes on with the audit, or begins one. `true` once it has found the store whole.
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

    /// Also decodes every record, and returns how many there are.
    pub fn check(&self) -> Result<u64> {
        self.write().audit = None;
        while !self.audit()? {}
        self.records().try_fold(0, |count, record| record.map(|_| count + 1))
    }
}
