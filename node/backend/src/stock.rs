//! What several jobs in the spool share: archives of inputs, and trees. Each job has hard links of its own in its folder, which
//! no other user can enter. The *stock* has one more link to each, for as long as any job holds it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use intertie_host::disk::{Disk, Whose};
use intertie_protocol::Hash;
use intertie_runner::order::Tree;
use intertie_runner::tree_archive;
use intertie_trees::{MANIFEST, ROOT, copy_twin, link_twin};

/// It is held while a stocked tree is taken or given up, so that no job gets one that is being removed.
static TURN: Mutex<()> = Mutex::new(());

pub(super) struct Stock {
    spool: PathBuf,
    /// Only the daemon can enter it.
    folder: PathBuf,
}

impl Stock {
    pub(super) fn of(spool: &Path) -> Self {
        Self { spool: spool.into(), folder: spool.join(".inputs") }
    }

    /// A private folder that is removed when it is dropped, or else at the next start.
    fn draft(&self) -> io::Result<tempfile::TempDir> {
        tempfile::Builder::new()
            .prefix(".draft-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(&self.spool)
    }

    fn make(&self) {
        fs::DirBuilder::new().mode(0o700).create(&self.folder).ok();
    }

    fn place_of(&self, source: &Path) -> PathBuf {
        self.folder.join(Hash::of(source.as_os_str().as_encoded_bytes()).to_string())
    }

    /// Gives the stocked copy of `source` a further name. If there is none, `copy` makes the file, which is then stocked.
    pub(super) fn link_or_else(
        &self,
        source: &Path,
        name: &Path,
        copy: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        if fs::hard_link(self.place_of(source), name).is_err() {
            copy()?;
            // On a file system without hard links each job has its own copy.
            self.make();
            fs::hard_link(name, self.place_of(source)).ok();
        }
        Ok(())
    }

    /// Gives a job an archive of a tree, for a job that cannot read the tree's own files.
    pub(super) fn pack_tree(&self, tree: &Tree, name: &Path, whose: Whose) -> io::Result<()> {
        self.link_or_else(&tree.path, name, || {
            Disk::of(&self.spool).require(tree.blob.size, whose)?;
            let file = File::create_new(name)?;
            tree_archive::pack(&tree.path, &file, whose)?;
            file.set_permissions(fs::Permissions::from_mode(0o644))?;
            file.sync_all()
        })
    }

    /// Gives a job the folder `name`, which has the tree's files in its `root`. They are the cache's own if that is on the
    /// spool's file system, and else those of one copy in the stock. With an `owner`, they are those of one copy that has that
    /// user and group.
    pub(super) fn link_tree(
        &self,
        tree: &Tree,
        name: &Path,
        whose: Whose,
        owner: Option<(u32, u32)>,
    ) -> io::Result<()> {
        let cached = tree.path.parent().unwrap_or(&tree.path);
        let stocked = self.place_of(&tree.path.join(format!("{owner:?}")));
        // The job's user can change the job's folder, so all is built elsewhere.
        let draft = self.draft()?;
        let (own, copy) = (draft.path().join("own"), draft.path().join("copy"));
        fs::create_dir(&own)?;
        fs::set_permissions(&own, fs::Permissions::from_mode(0o755))?;
        // The count of the manifest's names tells whether any job holds the tree.
        let hold = |source: &&Path| fs::hard_link(source.join(MANIFEST), own.join(MANIFEST)).is_ok();
        let turn = TURN.lock();
        let held = [cached, &stocked].into_iter().skip(owner.iter().len()).find(hold);
        drop(turn);
        if held.is_none() {
            Disk::of(&self.spool).require(tree.blob.size, whose)?;
            fs::create_dir(&copy)?;
            fs::write(copy.join(MANIFEST), "")?;
            copy_twin(&tree.path, &copy.join(ROOT), owner)?;
        }
        link_twin(&held.unwrap_or(&copy).join(ROOT), &own.join(ROOT), owner)?;
        rustix::fs::syncfs(File::open(&own)?)?;
        if held.is_none() && hold(&copy.as_path()) {
            self.make();
            fs::rename(&copy, &stocked).ok();
        }
        fs::rename(own, name)
    }

    /// Removes what no job holds any more. What fails here is tried again when the next job is over.
    pub(super) fn clear(&self) {
        let is_unheld =
            |path: &Path| path.metadata().is_ok_and(|about| about.is_file() && about.nlink() == 1);
        for path in fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
            if is_unheld(&path) {
                fs::remove_file(path).ok();
            } else if is_unheld(&path.join(MANIFEST))
                && let Ok(away) = self.draft()
            {
                let turn = TURN.lock();
                is_unheld(&path.join(MANIFEST)).then(|| fs::rename(&path, away.path().join("tree")));
                drop(turn);
            }
        }
        fs::remove_dir(&self.folder).ok();
    }
}
