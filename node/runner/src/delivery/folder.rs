//! The user's folder during a delivery. Each file appears whole or not at all, none is written through a link that the
//! host could have chosen, and none replaces what somebody has changed since the submission.

use std::fs::{self, File, Metadata, Permissions, TryLockError};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use intertie_host::paths::abridged;
use intertie_host::stamps::{Before, Stamp};
use tempfile::{Builder, TempPath};

use super::{Destination, Plan, named};
use crate::selection::is_hidden;
use crate::tarball::{Item, Kind};

const ASIDE: &str = "intertie-";
const DRAFT: &str = ".intertie-draft-";
/// Any program of the user's may hold the folder's lock, so a delivery waits for it only this long.
const LOCK_WITHIN: Duration = Duration::from_secs(10);

/// Where a result is meant to go.
pub(super) struct Target {
    /// The part of the path that the user has named, in which links are followed.
    base: PathBuf,
    /// The part that the host has chosen.
    rest: PathBuf,
    /// Whether the user has asked for the result by name, and not by a pattern or as whatever is new.
    is_asked_by_name: bool,
    appends: bool,
    overwrites: bool,
}

#[derive(Default)]
pub(super) struct Written {
    pub(super) files: Vec<String>,
    /// The name of each result that was set aside, with the reason.
    pub(super) set_aside: Vec<String>,
    pub(super) kept: Vec<String>,
}

pub(super) struct Folder<'a> {
    plan: &'a Plan<'a>,
    /// The folder's path without links.
    real: PathBuf,
    /// Keeps the tasks of an array from judging and replacing a file at the same time.
    _lock: File,
    umask: u32,
    /// The folders that were made, with the modes that they get once their files are in them.
    made: Vec<(PathBuf, u32)>,
    written: Written,
}

impl Target {
    pub(super) fn own(path: &Path, is_asked_by_name: bool) -> Self {
        Self { base: PathBuf::new(), rest: path.into(), is_asked_by_name, appends: false, overwrites: true }
    }

    pub(super) fn named(delivery: &Destination, rest: &Path) -> Self {
        let (base, appends, overwrites) = (delivery.to.clone().into(), delivery.append, delivery.overwrite);
        Self { base, rest: rest.into(), is_asked_by_name: true, appends, overwrites }
    }
}

impl<'a> Folder<'a> {
    pub(super) fn open(plan: &'a Plan<'a>) -> Result<Self> {
        let (lock, begun) = (File::open(plan.into)?, Instant::now());
        // Some network file systems cannot lock a folder. The daemon takes turns by itself as well.
        while matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) && begun.elapsed() < LOCK_WITHIN {
            std::thread::sleep(Duration::from_millis(10));
        }
        let (real, umask) = (plan.into.canonicalize()?, crate::mandate::umask());
        Ok(Self { plan, real, _lock: lock, umask, made: vec![], written: Written::default() })
    }

    pub(super) fn aside(&self) -> PathBuf {
        format!("{ASIDE}{}", self.plan.job.short()).into()
    }

    /// Writes one result. A result whose place cannot be had is set aside, so that the others still arrive.
    pub(super) fn write(&mut self, target: &Target, item: &Item, content: &mut dyn Read) -> Result<()> {
        let mut counted = content.take(u64::MAX);
        match self.put(target, item, &mut counted) {
            Err(error) if counted.limit() == u64::MAX => {
                let kind = if item.kind == Kind::Folder { Kind::Other } else { item.kind.clone() };
                let why = format!("it cannot be written there: {}", error.root_cause());
                self.set_aside(&Item { kind, ..item.clone() }, &mut counted, &why)
            }
            written => written,
        }
    }

    /// Whether the path passes through a link that a host could have left here, in this delivery or an earlier one.
    fn is_diverted(&self, path: &Path) -> bool {
        let is_inside = |link: &Path| {
            link.parent()
                .and_then(|above| above.canonicalize().ok())
                .is_some_and(|real| real.starts_with(&self.real))
        };
        path.ancestors()
            .any(|one| one.read_link().is_ok_and(|to| is_inside(one) && self.stays_inside(one, &to)))
    }

    fn put(&mut self, target: &Target, item: &Item, content: &mut dyn Read) -> Result<()> {
        let name: PathBuf = target.base.components().chain(target.rest.components()).collect();
        let base = self.plan.into.join(&target.base);
        let path = match target.rest.parent() {
            None => {
                base.parent().map(fs::create_dir_all).transpose()?;
                base.canonicalize().unwrap_or(base.clone())
            }
            Some(above) if fs::create_dir_all(&base).and_then(|()| make_real(&base, above))? => {
                base.join(&target.rest)
            }
            Some(_) => return self.set_aside(item, content, "a link or a file is in its way"),
        };
        let there = path.symlink_metadata().ok();
        match (&item.kind, &there) {
            (Kind::Folder, None) => {
                fs::create_dir(&path)?;
                self.made.push((path, item.mode));
                return Ok(());
            }
            // The folder exists already, and each entry within it is judged separately.
            (Kind::Folder, Some(_)) => return Ok(()),
            (Kind::Link(link), _) if !self.stays_inside(&path, link) => {
                return self.set_aside(
                    item,
                    content,
                    "it is a link that leads out of the folder or to a hidden name",
                );
            }
            (_, Some(there)) if !(there.is_file() || there.is_dir() || there.is_symlink()) => {
                return self.set_aside(item, content, "a device or a pipe has that name");
            }
            (_, Some(_)) if target.base.file_name().is_some() && self.is_diverted(&base) => {
                return self.set_aside(item, content, "a link leads from its name to another file");
            }
            (Kind::File(_), Some(there)) if target.appends && there.is_file() => {
                append(&path, content)?;
                self.note_file(&name);
                return Ok(());
            }
            (_, Some(_)) if !target.overwrites => {
                self.written.kept.push(abridged(&name));
                return Ok(());
            }
            _ => {}
        }
        let key = Before::key(&name);
        let stamp = self.plan.before.stamps.get(&key);
        let may_replace = |there: &Metadata| match (stamp, self.plan.unstamped_until) {
            _ if there.is_dir() => false,
            (_, Some(until)) => target.is_asked_by_name && changed(there) < until,
            (stamp, None) => stamp == Some(&Stamp::of(there)),
        };
        let modified = (item.modified.as_secs() as i64, item.modified.subsec_nanos().into());
        // An input that is also named as an output comes back even if the job has left it alone.
        let is_as_sent = stamp
            .is_some_and(|Stamp(size, time, ..)| item.kind == Kind::File(*size) && *time == modified)
            && self.plan.before.outputs.iter().any(|output| Before::key(output.as_ref()) == key);
        if is_as_sent && there.as_ref().is_some_and(|there| !may_replace(there)) {
            return Ok(());
        }
        // A file that is replaced keeps the permissions that it had, whatever the umask.
        let mask = there
            .as_ref()
            .filter(|there| there.is_file())
            .map_or(self.umask, |there| self.umask & !there.mode());
        let draft = draft(path.parent().unwrap_or(self.plan.into), item, mask, content)?;
        let Some(draft) = place_new(draft, &path)? else {
            self.note_file(&name);
            return Ok(());
        };
        // The file is looked at again, since writing the draft may have taken long.
        if may_replace(&path.symlink_metadata()?) {
            if matches!(item.kind, Kind::File(_)) {
                File::open(&draft).and_then(|file| file.sync_all()).or_else(unless_unreadable)?;
            }
            draft.persist(&path)?;
        } else if !is_same(&draft, &path) {
            let why = if stamp.is_some() {
                "it has changed here since the submission"
            } else {
                "that name is taken"
            };
            return self.move_aside(draft, &name, why);
        }
        self.note_file(&name);
        Ok(())
    }

    pub(super) fn set_aside(&mut self, item: &Item, content: &mut dyn Read, why: &str) -> Result<()> {
        match item.kind {
            Kind::Folder => Ok(()),
            Kind::Other => {
                self.written.set_aside.push(named(&item.path, &format!("not written: {why}")));
                Ok(())
            }
            _ => self.move_aside(draft(self.plan.into, item, self.umask, content)?, &item.path, why),
        }
    }

    fn move_aside(&mut self, mut draft: TempPath, name: &Path, why: &str) -> Result<()> {
        let harmless = |part| match part {
            Component::Normal(part) => Some(part),
            Component::ParentDir => Some("__".as_ref()),
            _ => None,
        };
        let mut within: PathBuf = name.components().filter_map(harmless).collect();
        within.extend(within.as_os_str().is_empty().then_some("_"));
        let aside = self.aside();
        anyhow::ensure!(make_real(self.plan.into, &aside)?, "{} is no folder", aside.display());
        if !make_real(&self.plan.into.join(&aside), within.parent().unwrap_or(&within))? {
            within = abridged(&within).replace('/', "_").into();
        }
        for copy in 0.. {
            let mut place = aside.join(&within).into_os_string();
            place.push(if copy == 0 { String::new() } else { format!(".{copy}") });
            let path = self.plan.into.join(&place);
            match place_new(draft, &path)? {
                Some(kept) if !is_same(&kept, &path) => draft = kept,
                _ => {
                    self.note_file(place.as_ref());
                    break;
                }
            }
            anyhow::ensure!(copy < 1000, "{} holds too many files of that name", aside.display());
        }
        self.written.set_aside.push(named(name, why));
        Ok(())
    }

    fn note_file(&mut self, name: &Path) {
        self.written
            .files
            .push(self.plan.into.join(name).components().collect::<PathBuf>().to_string_lossy().into());
    }

    /// Whether a link at `path` would lead to a plain name within the folder, now and after any later delivery.
    fn stays_inside(&self, path: &Path, link: &Path) -> bool {
        let Some(Ok(mut reached)) = path.parent().map(Path::canonicalize) else { return false };
        let mut has_descended = false;
        for part in link.components() {
            match part {
                Component::RootDir => reached = "/".into(),
                // After a name that is or becomes a link, `..` could lead anywhere.
                Component::ParentDir if has_descended => return false,
                Component::ParentDir => drop(reached.pop()),
                Component::Normal(name) => {
                    has_descended = true;
                    reached.push(name);
                    if reached.is_symlink() {
                        let Ok(real) = reached.canonicalize() else { return false };
                        reached = real;
                    }
                }
                _ => {}
            }
        }
        // Another job's folder of files that were set aside may hold links that lead anywhere.
        let is_plain = |part: &std::ffi::OsStr| !is_hidden(part) && !is_aside(part);
        let is_own_name_plain = path.file_name().is_some_and(|name| !is_aside(name));
        is_own_name_plain && reached.strip_prefix(&self.real).is_ok_and(|within| within.iter().all(is_plain))
    }

    pub(super) fn finish(self) -> Result<Written> {
        // The deepest folder goes first, since a folder's mode may forbid entering it. Its owner can always clear it out.
        for (path, mode) in self.made.iter().rev() {
            let inherited = path.metadata()?.mode() & 0o2000;
            fs::set_permissions(path, Permissions::from_mode(inherited | mode & !self.umask | 0o700))
                .with_context(|| path.display().to_string())?;
        }
        Ok(self.written)
    }
}

fn is_aside(name: &std::ffi::OsStr) -> bool {
    let id = name.to_str().and_then(|name| name.strip_prefix(ASIDE));
    id.is_some_and(|id| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn changed(about: &Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::new(about.ctime().try_into().unwrap_or(0), about.ctime_nsec() as u32)
}

/// A result may have a mode that keeps its owner from reading it.
fn unless_unreadable(error: io::Error) -> io::Result<()> {
    if error.kind() == ErrorKind::PermissionDenied { Ok(()) } else { Err(error) }
}

/// Makes the folders of `within` beneath `base`. Gives `false` if one of them is a link or a file.
fn make_real(base: &Path, within: &Path) -> io::Result<bool> {
    let mut path = base.to_owned();
    for part in within {
        path.push(part);
        match fs::create_dir(&path) {
            Err(_) if let Ok(there) = path.symlink_metadata() => {
                if !there.is_dir() {
                    return Ok(false);
                }
            }
            made => made?,
        }
    }
    Ok(true)
}

/// Writes a file or a link under a name of its own, which is removed unless it is renamed.
fn draft(folder: &Path, item: &Item, mask: u32, content: &mut dyn Read) -> io::Result<TempPath> {
    let mut builder = Builder::new();
    if let Kind::Link(link) = &item.kind {
        return Ok(builder.prefix(DRAFT).make_in(folder, |path| symlink(link, path))?.into_temp_path());
    }
    let file = builder.prefix(DRAFT).tempfile_in(folder)?;
    intertie_host::holes::write(content, file.as_file())?;
    file.as_file().set_permissions(Permissions::from_mode(item.mode & !mask))?;
    file.as_file().set_modified(item.time())?;
    Ok(file.into_temp_path())
}

/// Moves the draft to `path` without replacing anything. Gives the draft back if the name is taken.
fn place_new(draft: TempPath, path: &Path) -> io::Result<Option<TempPath>> {
    match draft.persist_noclobber(path) {
        Ok(()) => Ok(None),
        Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => Ok(Some(failure.path)),
        Err(failure) => Err(failure.error),
    }
}

/// Appends to a file. If that fails, the file is cut back to its earlier length.
fn append(path: &Path, content: &mut dyn Read) -> io::Result<()> {
    let mut file = File::options().append(true).open(path)?;
    let length = file.metadata()?.len();
    io::copy(content, &mut file).map(drop).inspect_err(|_| drop(file.set_len(length)))
}

/// Whether two files have the same content, or two links the same target. That makes a repeated delivery harmless.
fn is_same(one: &Path, other: &Path) -> bool {
    let compare = || -> io::Result<bool> {
        let (about, other_about) = (one.symlink_metadata()?, other.symlink_metadata()?);
        if about.is_symlink() || !other_about.is_file() || about.len() != other_about.len() {
            return Ok(one.read_link()? == other.read_link()?);
        }
        let (mut one, mut other) = (BufReader::new(File::open(one)?), File::open(other)?);
        let mut theirs = Vec::new();
        while let ours @ [_, ..] = one.fill_buf()? {
            theirs.resize(ours.len(), 0);
            other.read_exact(&mut theirs)?;
            if ours != theirs {
                return Ok(false);
            }
            one.consume(theirs.len());
        }
        Ok(true)
    };
    compare().unwrap_or(false)
}
