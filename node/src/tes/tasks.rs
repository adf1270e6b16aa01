//! Where the site keeps its tasks. Each is a file of two lines of JSON: its *head*, which the daemon also holds in memory, and the
//! task itself with its log.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use intertie_host::clock::now;
use intertie_host::files::{make_private, replace};
use intertie_protocol::{Hash, Span, Time};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::document::{Pairs, State, Task};
use crate::tokens::Bearer;

/// What one user's tasks may take. Each counts as at least [`LEAST_BYTES`], so a user has at most 65,536.
const MOST_BYTES: u64 = 256 << 20;
const LEAST_BYTES: u64 = 4 << 10;
const FORMAT: u32 = 1;

/// In whose name a task runs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Owner {
    /// `token` is the id of the site token that has created the task, and `mandate` says which folder that may use.
    Account { uid: u32, has_files: bool, mandate: Option<Hash>, token: Option<Hash> },
    /// What an issuer's token has said when the task was created.
    Bearer(Bearer),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Head {
    format: u32,
    /// Ids rise with time.
    pub(crate) id: String,
    pub(crate) user: String,
    pub(crate) owner: Owner,
    pub(crate) name: String,
    pub(crate) tags: Pairs,
    pub(crate) state: State,
    changed: Time,
}

pub(crate) struct Record {
    pub(crate) head: Head,
    pub(crate) task: Task,
}

struct Entry {
    head: Head,
    bytes: u64,
    only_writer: Arc<Mutex<()>>,
    states: watch::Sender<State>,
}

#[derive(Default)]
struct Index {
    entries: BTreeMap<String, Entry>,
    /// For each user, the bytes of their tasks and the number of those that are not over.
    totals: HashMap<String, (u64, u64)>,
}

pub(crate) struct Tasks {
    folder: PathBuf,
    index: Mutex<Index>,
}

impl Record {
    pub(crate) fn new(user: String, owner: Owner, mut task: Task) -> Self {
        let (changed, state) = (now(), State::Queued);
        let id = format!("{:012x}{}", changed.0, hex::encode(intertie_host::random::<10>()));
        (task.id, task.creation_time) = (Some(id.clone()), Some(changed.to_string()));
        let (name, tags) = (
            task.name.clone().unwrap_or_default(),
            task.tags
                .iter()
                .flatten()
                .filter_map(|(key, value)| Some((key.clone(), value.clone()?)))
                .collect(),
        );
        Self { head: Head { format: FORMAT, id, user, owner, name, tags, state, changed }, task }
    }

    fn encode(&self) -> io::Result<Vec<u8>> {
        Ok([serde_json::to_vec(&self.head)?, serde_json::to_vec(&self.task)?].join(&b'\n'))
    }
}

impl Index {
    fn remove(&mut self, id: &str) -> Option<Entry> {
        let entry = self.entries.remove(id)?;
        let total = self.totals.entry(entry.head.user.clone()).or_default();
        *total = (total.0 - entry.bytes, total.1 - u64::from(!entry.head.state.is_over()));
        Some(entry)
    }

    fn put(&mut self, head: Head, bytes: u64) {
        let kept = self.remove(&head.id).map(|old| (old.only_writer, old.states));
        let (only_writer, states) = kept.unwrap_or_else(|| (Arc::default(), watch::Sender::new(head.state)));
        states.send_replace(head.state);
        let (total, bytes) = (self.totals.entry(head.user.clone()).or_default(), bytes.max(LEAST_BYTES));
        *total = (total.0 + bytes, total.1 + u64::from(!head.state.is_over()));
        self.entries.insert(head.id.clone(), Entry { head, bytes, only_writer, states });
    }
}

impl Tasks {
    /// A file that cannot be read is left where it is.
    pub(crate) fn open(folder: PathBuf) -> io::Result<Self> {
        let mut index = Index::default();
        make_private(&folder)?;
        for path in fs::read_dir(&folder)?.flatten().map(|entry| entry.path()) {
            let read = || {
                let (file, mut line) = (File::open(&path)?, String::new());
                BufReader::new(&file).read_line(&mut line)?;
                let head: Head = serde_json::from_str(&line)?;
                anyhow::ensure!(
                    head.format == FORMAT && path.ends_with(&head.id),
                    "it is a draft, or from a newer Intertie"
                );
                Ok((head, file.metadata()?.len()))
            };
            match read() {
                Ok((head, bytes)) => index.put(head, bytes),
                Err(error) => tracing::warn!("the task in {} cannot be read: {error}", path.display()),
            }
        }
        Ok(Self { folder, index: Mutex::new(index) })
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().expect("a panic ends the process")
    }

    /// The user's oldest finished tasks make room for it. The inner error says which limit is reached.
    pub(crate) fn add(&self, record: &Record, most_open: u64) -> io::Result<Result<(), String>> {
        let (bytes, Head { id, user, .. }, mut index) = (record.encode()?, &record.head, self.index());
        let total = |index: &Index| index.totals.get(user).copied().unwrap_or_default();
        if total(&index).1 >= most_open {
            return Ok(Err(format!(
                "you have {most_open} tasks that are not over, which is the site's `user_jobs`"
            )));
        }
        while total(&index).0 + bytes.len() as u64 > MOST_BYTES {
            let oldest =
                index.entries.values().find(|one| one.head.user == *user && one.head.state.is_over());
            let Some(oldest) = oldest.map(|one| one.head.id.clone()) else {
                return Ok(Err(
                    "the documents of your tasks that are not over take 256M, the most allowed".into()
                ));
            };
            index.remove(&oldest);
            fs::remove_file(self.folder.join(oldest)).ok();
        }
        index.put(record.head.clone(), bytes.len() as u64);
        drop(index);
        replace(&self.folder.join(id), &bytes).inspect_err(|_| drop(self.index().remove(id))).map(Ok)
    }

    pub(crate) fn head(&self, id: &str) -> Option<Head> {
        self.index().entries.get(id).map(|entry| entry.head.clone())
    }

    pub(crate) fn states(&self, id: &str) -> Option<watch::Receiver<State>> {
        self.index().entries.get(id).map(|entry| entry.states.subscribe())
    }

    /// The id must be one that the site has given.
    pub(crate) fn read(&self, id: &str) -> io::Result<Record> {
        let text = fs::read_to_string(self.folder.join(id))?;
        let (head, task) = text.split_once('\n').unwrap_or_default();
        Ok(Record { head: serde_json::from_str(head)?, task: serde_json::from_str(task)? })
    }

    /// A task that is over does not change.
    pub(crate) fn change(&self, id: &str, change: impl FnOnce(&mut Record)) -> io::Result<()> {
        let lock = self
            .index()
            .entries
            .get(id)
            .map(|entry| entry.only_writer.clone())
            .ok_or(io::ErrorKind::NotFound)?;
        let (_only_writer, mut record) = (lock.lock(), self.read(id)?);
        if !record.head.state.is_over() {
            change(&mut record);
            record.head.changed = now();
            let bytes = record.encode()?;
            replace(&self.folder.join(id), &bytes)?;
            self.index().put(record.head, bytes.len() as u64);
        }
        Ok(())
    }

    /// The newest that pass the test and are older than `before`, each with its size.
    pub(crate) fn newest(
        &self,
        before: Option<&str>,
        most: usize,
        test: impl Fn(&Head) -> bool,
    ) -> Vec<(Head, u64)> {
        let (index, end) =
            (self.index(), before.map_or(std::ops::Bound::Unbounded, std::ops::Bound::Excluded));
        let entries =
            index.entries.range::<str, _>((std::ops::Bound::Unbounded, end)).rev().map(|(_, entry)| entry);
        entries
            .filter(|entry| test(&entry.head))
            .take(most)
            .map(|entry| (entry.head.clone(), entry.bytes))
            .collect()
    }

    pub(crate) fn open_ones(&self) -> impl DoubleEndedIterator<Item = Head> + use<> {
        self.newest(None, usize::MAX, |head| !head.state.is_over()).into_iter().map(|(head, _)| head)
    }

    pub(crate) fn cancel(&self, id: &str) -> io::Result<()> {
        self.change(id, |record| record.head.state = State::Canceling)
    }

    /// Whoever has stolen a token must not keep its rights through its tasks.
    pub(crate) fn cancel_those_of(&self, revoked: Hash) -> io::Result<()> {
        let is_its =
            |head: &Head| matches!(head.owner, Owner::Account { token, .. } if token == Some(revoked));
        self.open_ones().filter(is_its).try_for_each(|head| self.cancel(&head.id))
    }

    pub(crate) fn mandates_in_use(&self) -> impl Iterator<Item = Hash> + use<> {
        self.open_ones()
            .filter_map(|head| if let Owner::Account { mandate, .. } = head.owner { mandate } else { None })
    }

    /// Forgets those that have been over for so long.
    pub(crate) fn sweep(&self, keep: Span) {
        let oldest = now() - keep;
        for (head, _) in self.newest(None, usize::MAX, |head| head.state.is_over() && head.changed < oldest) {
            self.index().remove(&head.id);
            fs::remove_file(self.folder.join(head.id)).ok();
        }
    }
}
