//! The folders through which a batch system's jobs get their orders and leave their results. A job's user can write
//! in its folder, so nothing in one is trusted.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};

use intertie_host::clock::now;
use intertie_host::disk;
use intertie_host::disk::Whose;
use intertie_host::files::sync;
use intertie_protocol::{Ending, Hash, Outcome, Part, Time};
use intertie_runner::deputy::{Errand, MADE, Proxy};
use intertie_runner::order::{InputTree, Order, Tree};
use intertie_runner::wrapper::folder::{Claim, Folder, name_of};
use intertie_runner::wrapper::{Host, capture, folder, removal};
use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;
use serde::de::DeserializeOwned;

use super::User;
use super::stock::Stock;

/// What the wrapper says if it cannot even record an outcome.
pub(super) const LOG: &str = "log";
/// The mode of what the daemon writes for a job. The job's folder keeps all others out.
const READABLE: u32 = 0o644;
const WARY: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// The name of a job's tree in its folder.
pub(super) fn name_of_tree(index: usize, is_archive: bool) -> String {
    format!("tree-{index}{}", if is_archive { ".tar" } else { "" })
}

#[derive(Clone)]
pub(super) struct Spool(PathBuf);

#[derive(Clone)]
pub(super) struct JobFolder(pub(super) PathBuf);

impl Spool {
    /// Gives it a copy of this binary, and returns that copy's name. Running jobs keep the one that they have.
    pub(super) fn open(path: &Path) -> io::Result<(Self, String)> {
        fs::DirBuilder::new().recursive(true).mode(0o711).create(path)?;
        let (spool, mut own) = (Self(path.canonicalize()?), File::open("/proc/self/exe")?);
        let program = format!("intertie-{:x}-{:x}", own.metadata()?.len(), own.metadata()?.mtime());
        let is_idle = spool.contracts()?.is_empty();
        for entry in fs::read_dir(path)? {
            match entry?.file_name().to_string_lossy() {
                name if name.starts_with(".draft-") => {
                    if let Err(error) = removal::remove(&path.join(&*name)) {
                        tracing::warn!("cannot remove {name} from the spool {}: {error}", path.display());
                    }
                }
                name if name.starts_with("intertie-") && name != program && is_idle => {
                    fs::remove_file(path.join(&*name))?
                }
                _ => {}
            }
        }
        Stock::of(path).clear();
        if !path.join(&program).exists() {
            let mut copy = tempfile::NamedTempFile::with_prefix_in("intertie-", path)?;
            io::copy(&mut own, &mut copy)?;
            copy.as_file().set_permissions(Permissions::from_mode(0o755))?;
            copy.as_file().sync_all()?;
            copy.persist(path.join(&program))?;
        }
        Ok((spool, program))
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    pub(super) fn of(&self, contract: Hash) -> JobFolder {
        JobFolder(self.0.join(contract.to_string()))
    }

    pub(super) fn contracts(&self) -> io::Result<Vec<Hash>> {
        super::contracts_in(&self.0)
    }
}

impl JobFolder {
    /// `None` until it has been made.
    pub(super) fn owner(&self) -> Option<u32> {
        self.0.symlink_metadata().ok().map(|about| about.uid())
    }

    /// It appears whole or not at all. With `is_copied`, the batch system will copy its files to the job's node.
    pub(super) fn create(&self, user: &User, host: &Host, order: &Order, is_copied: bool) -> io::Result<()> {
        let spool = self.0.parent().unwrap_or(&self.0);
        let draft = tempfile::Builder::new()
            .prefix(".draft-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(spool)?;
        // A daemon that cannot give a folder away has the user make it, and shares it through the daemon's group.
        let folder = match user.deputy() {
            Some(deputy) => {
                fs::set_permissions(&draft, Permissions::from_mode(0o2733))?;
                deputy
                    .call::<()>(&Errand::MakeFolder(draft.path().into()), &[])
                    .map_err(|error| io::Error::other(format!("{error:#}")))?;
                let made = draft.path().join(MADE);
                let is_users =
                    made.symlink_metadata().is_ok_and(|made| made.is_dir() && made.uid() == user.uid);
                is_users.then_some(made).ok_or(ErrorKind::PermissionDenied)?
            }
            None => draft.path().into(),
        };
        let owner = user.deputy().is_none().then_some((user.uid, user.gid)).unzip();
        let write = |name: &str, content: &mut dyn Read, size: u64, (uid, gid)| {
            let mut file = File::create_new(folder.join(name))?;
            disk::allot(&file, size, order.disk.whose)?;
            io::copy(content, &mut file)?;
            file.set_permissions(Permissions::from_mode(READABLE))?;
            fchown(&file, uid, gid)?;
            file.sync_all()
        };
        let stage = |path: &PathBuf| {
            let copy =
                |owner| write(name_of(Part::Inputs), &mut File::open(path)?, path.metadata()?.len(), owner);
            if order.personal.is_some_and(|user| user.is_home_bound) {
                return copy(owner);
            }
            // Jobs share the archive, so it stays the daemon's own, and none of them can change it.
            Stock::of(spool).link_or_else(path, &folder.join(name_of(Part::Inputs)), || copy((None, None)))
        };
        let inputs = order.inputs.as_ref().map(stage).transpose()?;
        let stage_tree = |index, tree: &Tree, is_packed: bool, owner| {
            let (name, stock) = (PathBuf::from(name_of_tree(index, is_packed)), Stock::of(spool));
            let path = match is_packed {
                true => stock.pack_tree(tree, &folder.join(&name), order.disk.whose).map(|()| name),
                false => stock
                    .link_tree(tree, &folder.join(&name), order.disk.whose, owner)
                    .map(|()| name.join(intertie_trees::ROOT)),
            };
            path.map(|path| Tree { path, blob: tree.blob })
        };
        let trees =
            order.trees.iter().enumerate().map(|(index, tree)| stage_tree(index, tree, is_copied, None));
        let trees = trees.collect::<io::Result<_>>()?;
        // Inputs keep their permissions, so only their owner can read them. Outside a sandbox that owner could also change them.
        let stage_inputs = |inputs: &InputTree| {
            let is_owner = user.uid == geteuid().as_raw();
            let new_owner =
                (inputs.is_shared && geteuid().is_root() && !is_owner).then_some((user.uid, user.gid));
            let is_packed = is_copied || !order.sandbox || !is_owner && new_owner.is_none();
            stage_tree(order.trees.len(), &inputs.tree, is_packed, new_owner)
                .map(|tree| InputTree { tree, ..*inputs })
        };
        let input_tree = order.input_tree.as_ref().map(stage_inputs).transpose()?;
        let order = Order {
            inputs: inputs.map(|()| name_of(Part::Inputs).into()),
            trees,
            input_tree,
            ..order.clone()
        };
        write(folder::ORDER, &mut serde_json::to_vec(&(host, order))?.as_slice(), 0, owner)?;
        sync(&folder)?;
        if user.deputy().is_none() {
            chown(&folder, owner.0, owner.1)?;
        }
        fs::rename(&folder, &self.0)?;
        sync(spool)
    }

    /// Only a regular file of the folder's owner, so that no link leads the daemon to one of its own. A claim that the
    /// daemon has taken may be its own, and is only ever read as a claim.
    pub(super) fn open(&self, name: &str) -> io::Result<File> {
        let file = File::from(rustix::fs::open(self.0.join(name), OFlags::RDONLY | WARY, Mode::empty())?);
        let about = file.metadata()?;
        let is_own_claim = name == folder::CLAIM && about.uid() == geteuid().as_raw();
        if about.is_file() && (Some(about.uid()) == self.owner() || is_own_claim) {
            Ok(file)
        } else {
            Err(ErrorKind::NotFound.into())
        }
    }

    /// Opens a file to which the daemon appends for the job's wrapper.
    pub(super) fn append(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND | WARY;
        let file = File::from(rustix::fs::open(self.0.join(name), flags, Mode::RUSR | Mode::WUSR)?);
        let about = file.metadata()?;
        if !about.is_file() || about.nlink() != 1 || about.uid() != geteuid().as_raw() {
            return Err(ErrorKind::PermissionDenied.into());
        }
        file.set_permissions(Permissions::from_mode(READABLE)).map(|()| file)
    }

    /// Has the user remove what a wrapper that was killed has left, which is closed to the daemon.
    pub(super) fn clear(&self, deputy: &Proxy) -> io::Result<()> {
        if Folder::at(self.0.clone()).scratch().exists() {
            deputy.call::<()>(&Errand::Clear(self.0.clone()), &[]).map_err(io::Error::other)?;
        }
        Ok(())
    }

    pub(super) fn read(&self, part: Part) -> io::Result<File> {
        self.open(name_of(part))
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        io::read_to_string(self.open(name).ok()?.take(64 << 10)).ok()
    }

    fn value<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(&self.text(name)?).ok()
    }

    pub(super) fn started(&self) -> Option<Time> {
        self.value(folder::STARTED)
    }

    pub(super) fn outcome(&self) -> Option<Outcome> {
        let withdrawn =
            || if let Claim::Withdrawn(outcome) = self.value(folder::CLAIM)? { Some(outcome) } else { None };
        self.value(folder::OUTCOME).or_else(withdrawn)
    }

    pub(super) fn is_claimed(&self) -> bool {
        self.0.join(folder::CLAIM).symlink_metadata().is_ok()
    }

    /// Takes the claim unless a wrapper has, and says whether it did. That is atomic on NFS too.
    pub(super) fn withdraw(&self, why: &str) -> io::Result<bool> {
        let mut draft = tempfile::NamedTempFile::new_in(&self.0)?;
        draft.write_all(&serde_json::to_vec(&Claim::Withdrawn(Outcome::bare(
            Ending::NotStarted,
            now(),
            why,
        )))?)?;
        fchown(draft.as_file(), self.owner().filter(|_| geteuid().is_root()), None)?;
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(self.0.join(folder::CLAIM)) {
            Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => Ok(false),
            taken => taken.map_err(io::Error::from).and_then(|_| sync(&self.0)).map(|()| true),
        }
    }

    /// Copies the job's files, up to `limit`, where no job can reach them, and records what was really copied.
    pub(super) fn collect(&self, into: &Folder, outcome: Outcome, mut limit: u64) -> io::Result<Outcome> {
        into.create()?;
        let mut copy = |part, is_wanted: bool| {
            let Some(file) = self.read(part).ok().filter(|_| is_wanted) else { return Ok(None) };
            let (size, mut kept) = (file.metadata()?.len().min(limit), File::create(into.file(part))?);
            disk::allot(&kept, size, Whose::Home)?;
            limit -= io::copy(&mut file.take(size), &mut kept)?;
            capture::salvage(&into.file(part))
        };
        let has_run = outcome.ending != Ending::NotStarted;
        let (stdout, stderr) = (copy(Part::Stdout, has_run)?, copy(Part::Stderr, has_run)?);
        let outputs = copy(Part::Outputs, has_run && outcome.outputs.is_some())?;
        let note = Outcome::bare(outcome.ending, outcome.ended, &outcome.note).note;
        let outcome = Outcome {
            stdout,
            stderr,
            outputs,
            note,
            started: outcome.started.filter(|_| has_run),
            ..outcome
        };
        into.record(&outcome)?;
        into.sync_entry().map(|()| outcome)
    }

    /// It is moved away first, so that a wrapper that comes late never finds an order without its claim.
    pub(super) fn remove(&self) -> io::Result<()> {
        let away = self.0.with_file_name(format!(".draft-{}", hex::encode(intertie_host::random::<8>())));
        match fs::rename(&self.0, &away) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            moved => moved?,
        }
        fs::remove_file(away.join(folder::ORDER)).ok();
        removal::remove(&away)?;
        Stock::of(self.0.parent().unwrap_or(&self.0)).clear();
        Ok(())
    }
}
