//! A limit on the errands that run at once for one user.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// So many errands of one kind run at once for one user.
const MOST_AT_ONCE: usize = 4;

/// Counts errands for each user apart, so that one user's slow ones keep no other user waiting.
pub struct ErrandLimit(Mutex<BTreeMap<u32, Arc<Semaphore>>>);

impl ErrandLimit {
    #[expect(clippy::new_without_default, reason = "it only initialises statics")]
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub async fn take(&self, uid: u32) -> Result<OwnedSemaphorePermit> {
        let fresh = || Arc::new(Semaphore::new(MOST_AT_ONCE));
        let own =
            self.0.lock().expect("nothing panics with the lock").entry(uid).or_insert_with(fresh).clone();
        Ok(own.acquire_owned().await?)
    }
}
