//! The order in which the tasks of an array are released. Slurm starts them in that order, and an array that runs one task
//! at a time may rely on it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use intertie_core::SlurmId;
use tokio::sync::Notify;

/// The tasks that have a contract, and have not had their turn.
#[derive(Clone, Default)]
pub(super) struct Line(Arc<Mutex<BTreeMap<SlurmId, Arc<Notify>>>>);

/// One task's place. The next task's turn comes when this is dropped.
pub struct Turn {
    line: Line,
    id: SlurmId,
    called: Arc<Notify>,
}

impl Line {
    fn places(&self) -> MutexGuard<'_, BTreeMap<SlurmId, Arc<Notify>>> {
        self.0.lock().expect("a panic ends the process")
    }

    pub(super) fn join(&self, id: SlurmId) -> Turn {
        Turn { line: self.clone(), id, called: self.places().entry(id).or_default().clone() }
    }
}

impl Turn {
    pub(super) async fn come(&self) {
        let first = SlurmId { index: None, ..self.id };
        while self.line.places().range(first..self.id).next().is_some() {
            self.called.notified().await;
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut places = self.line.places();
        places.remove(&self.id);
        if let Some((_, next)) = places.range(self.id..).next() {
            next.notify_one();
        }
    }
}
