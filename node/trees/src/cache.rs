//! The folder in which a site keeps trees. Each owner has a *shelf* of its own, and no tree is ever looked for on another's. So
//! knowing a hash gives nobody a file, and does not tell whether someone else has it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use intertie_host::files::{make_private, sync};
use intertie_protocol::{Blob, Hash, SiteId, codec};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::{Changed, ROOT, SIZE};

const OWNER: &str = "owner";
const DRAFT: &str = "part";
/// What is being removed is first moved here, as are manifests while they arrive.
const SCRAP: &str = "scrap";
/// A new tree is compared with so many of its owner's trees, the most recently used first.
const MOST_COMPARED: usize = 16;

/// The user whose jobs have brought a tree.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    /// The site that has sent the job here. It differs from `home` for a job that was passed on, and could claim any home.
    pub sender: SiteId,
    pub home: SiteId,
    pub user: String,
}

#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
    /// It is held while a tree is taken into use or evicted, so that the two never cross.
    turn: Arc<Mutex<()>>,
}

#[derive(Clone)]
pub struct Shelf {
    cache: Cache,
    owner: Owner,
    folder: PathBuf,
}

/// A tree in the cache.
pub struct Held {
    pub owner: Owner,
    pub tree: Blob,
    pub used: SystemTime,
    /// Whether it has yet to arrive whole.
    pub is_draft: bool,
    folder: PathBuf,
}

fn size_of(folder: &Path) -> Option<u64> {
    fs::read_to_string(folder.join(SIZE)).ok()?.parse().ok()
}

fn last_used(folder: &Path) -> Option<SystemTime> {
    folder.metadata().and_then(|about| about.modified()).ok()
}

impl Cache {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        make_private(&folder)?;
        make_private(&folder.join(SCRAP))?;
        Ok(Self { folder, turn: Arc::default() })
    }

    pub fn path(&self) -> &Path {
        &self.folder
    }

    fn turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().expect("a panic ends the process")
    }

    pub fn shelf(&self, owner: Owner) -> Shelf {
        Shelf {
            folder: self.folder.join(Hash::of(&codec::encode(&owner)).to_string()),
            owner,
            cache: self.clone(),
        }
    }

    /// All trees, with the least recently used first.
    pub fn list(&self) -> Vec<Held> {
        let shelves = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let owners =
            shelves.filter_map(|shelf| codec::decode(&fs::read(shelf.path().join(OWNER)).ok()?).ok());
        let mut all: Vec<_> = owners.flat_map(|owner| self.shelf(owner).list()).collect();
        all.sort_by_key(|held| held.used);
        all
    }

    /// Removes a tree, unless it is arriving or has been used since it was listed. Says whether it did.
    pub fn evict(&self, held: &Held) -> io::Result<bool> {
        let scrap = {
            let _turn = self.turn();
            let Ok(lock) = File::open(&held.folder) else { return Ok(false) };
            if last_used(&held.folder) != Some(held.used) || lock.try_lock().is_err() {
                return Ok(false);
            }
            let (scrap, shelf) = (self.scrap(&held.folder)?, self.shelf(held.owner.clone()));
            if fs::read_dir(&shelf.folder)?.count() == 1 {
                fs::remove_dir_all(&shelf.folder)?;
            }
            scrap
        };
        fs::remove_dir_all(scrap).map(|()| true)
    }

    /// Takes a tree out of sight for good, before its files go one by one.
    fn scrap(&self, folder: &Path) -> io::Result<PathBuf> {
        let scrap = self.folder.join(SCRAP).join(Hash(intertie_host::random()).to_string());
        fs::rename(folder, &scrap)?;
        File::open(&scrap)?.set_modified(SystemTime::now())?;
        folder.parent().map_or(Ok(()), sync).map(|()| scrap)
    }

    /// Removes what a crash has left half written or half removed, once nothing has touched it for this long.
    pub fn sweep(&self, unused_for: Duration) -> io::Result<()> {
        for entry in fs::read_dir(self.folder.join(SCRAP))? {
            let path = entry?.path();
            if last_used(&path).and_then(|used| used.elapsed().ok()).is_some_and(|age| age >= unused_for) {
                if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
            }
        }
        Ok(())
    }
}

impl Shelf {
    pub(crate) fn path(&self) -> &Path {
        &self.folder
    }

    /// The folder of a tree, whether or not it is here.
    pub fn tree(&self, hash: Hash) -> PathBuf {
        self.folder.join(hash.to_string())
    }

    /// Gives a tree that is here whole, and notes that it has been used now.
    pub fn renew(&self, hash: Hash) -> Option<Blob> {
        let (_turn, folder) = (self.cache.turn(), self.tree(hash));
        File::open(&folder).and_then(|folder| folder.set_modified(SystemTime::now())).ok()?;
        Some(Blob { hash, size: size_of(&folder)? })
    }

    pub fn list(&self) -> Vec<Held> {
        let held = |entry: fs::DirEntry| {
            let folder = entry.path();
            let tree = Blob {
                hash: folder.file_stem()?.to_str()?.parse().ok()?,
                size: size_of(&folder).unwrap_or(0),
            };
            let is_draft = folder.extension().is_some();
            Some(Held { owner: self.owner.clone(), tree, used: last_used(&folder)?, is_draft, folder })
        };
        fs::read_dir(&self.folder).into_iter().flatten().flatten().filter_map(held).collect()
    }

    /// The folders of the trees that a new one is compared with.
    pub(crate) fn newest(&self) -> Vec<PathBuf> {
        let mut all = self.list();
        all.retain(|held| !held.is_draft);
        all.sort_by_key(|held| std::cmp::Reverse(held.used));
        all.into_iter().take(MOST_COMPARED).map(|held| held.folder).collect()
    }

    /// Gives up a tree in which a file has been found damaged. Its other files stay for the tree's next upload.
    pub fn condemn(&self, hash: Hash, Changed(path): &Changed) -> io::Result<()> {
        let folder = self.tree(hash);
        // Other trees may have the same file. With another time, no new tree takes it from them.
        File::open(folder.join(ROOT).join(path)).and_then(|file| file.set_modified(SystemTime::now())).ok();
        fs::rename(&folder, folder.with_extension(DRAFT))
    }

    pub(crate) fn temporary_file(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(self.cache.folder.join(SCRAP))
    }

    /// Makes the folder in which a tree arrives, and waits until nobody else writes to it.
    pub(crate) fn lock_draft(&self, hash: Hash) -> io::Result<(PathBuf, File)> {
        let folder = self.tree(hash).with_extension(DRAFT);
        loop {
            let lock = {
                let _turn = self.cache.turn();
                if !fs::read(self.folder.join(OWNER)).is_ok_and(|bytes| bytes == codec::encode(&self.owner)) {
                    make_private(&self.folder)?;
                    fs::write(self.folder.join(OWNER), codec::encode(&self.owner))?;
                }
                make_private(&folder)?;
                File::open(&folder)?
            };
            lock.lock()?;
            // The folder may have been finished or evicted in the meantime.
            match folder.metadata() {
                Ok(about) if about.ino() == lock.metadata()?.ino() => return Ok((folder, lock)),
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }

    /// Gives a finished draft its name, once all its files are durable.
    pub(crate) fn publish(&self, draft: &Path, hash: Hash) -> io::Result<()> {
        let folder = File::open(draft)?;
        rustix::fs::syncfs(&folder)?;
        folder.set_modified(SystemTime::now())?;
        fs::rename(draft, self.tree(hash))?;
        sync(&self.folder)
    }
}
