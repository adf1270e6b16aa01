//! Fills the working folder from the job's tree of inputs and from its archive, which is untrusted.
//!
//! The folder is new and the job has not started, so only the inputs' own links could lead out of it. No entry is
//! written through one.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use intertie_host::holes;
use intertie_host::paths::beneath;
use intertie_host::stamps::Stamp;
use rustix::io::Errno;
use walkdir::WalkDir;

use super::layers::{Layers, path_of};
use crate::selection::FROM_HOME;
use crate::tarball::{Item, Kind};
use crate::{checkpoint, tarball, tree_archive};

/// The most entries that are remembered, which is as many as a job may bring. Any further entry would come back as if
/// it were new.
const MOST_REMEMBERED: usize = 2_000_000;

/// Where a job's supervisor finds its inputs.
#[derive(Default)]
pub(super) struct Sources {
    /// The tree, with the room that it takes.
    pub(super) tree: Option<(TreeSource, u64)>,
    pub(super) archive: Option<File>,
}

pub(super) enum TreeSource {
    Packed(File),
    Folder(File),
    /// The working folder shows it already.
    Beneath(Layers),
}

impl Sources {
    pub(super) fn layers(&self) -> Option<&Layers> {
        if let Some((TreeSource::Beneath(layers), _)) = &self.tree { Some(layers) } else { None }
    }
}

/// What the working folder held at the start, by which the job's own files are told from it afterwards.
#[derive(Default)]
pub(super) struct Unpacked<'a> {
    /// Each entry's stamp. A folder has none.
    stamps: BTreeMap<PathBuf, Option<Stamp>>,
    pub(super) layers: Option<&'a Layers>,
    /// What the inputs take, or would take once the job has changed them all.
    pub(super) bytes: u64,
}

impl Unpacked<'_> {
    pub(super) fn is_unchanged(&self, name: &Path, about: &Metadata) -> bool {
        match self.stamps.get(name) {
            Some(stamp) => *stamp == stamp_of(about),
            None => self.layers.is_some_and(|layers| layers.is_unchanged(name, about)),
        }
    }

    /// Lists the inputs that are no longer in the folder. A file that has become a folder counts too, as does the reverse.
    pub(super) fn deleted_from(&self, work: &Path) -> impl Iterator<Item = &PathBuf> {
        let is_there = |name, was_folder| {
            work.join::<&PathBuf>(name).symlink_metadata().is_ok_and(|about| about.is_dir() == was_folder)
        };
        let is_input = |name: &PathBuf| !name.as_os_str().is_empty();
        self.stamps
            .iter()
            .filter(move |(name, stamp)| is_input(name) && !is_there(name, stamp.is_none()))
            .map(|(name, _)| name)
    }
}

fn stamp_of(about: &Metadata) -> Option<Stamp> {
    (!about.is_dir()).then(|| Stamp::of(about))
}

/// Whether unpacking has failed for a cause that lies with the site, and not with the archive.
pub(super) fn is_sites_fault(error: &anyhow::Error) -> bool {
    const OF_THE_SITE: [Errno; 8] = [
        Errno::NOSPC,
        Errno::DQUOT,
        Errno::IO,
        Errno::ROFS,
        Errno::STALE,
        Errno::NOMEM,
        Errno::MFILE,
        Errno::NFILE,
    ];
    let is_the_sites = |cause: &io::Error| {
        intertie_host::disk::is_full(cause)
            || Errno::from_io_error(cause).is_some_and(|cause| OF_THE_SITE.contains(&cause))
    };
    error.chain().filter_map(|cause| cause.downcast_ref()).any(is_the_sites)
}

struct Filler<'a> {
    work: &'a Path,
    covered: &'a [&'a Path],
    unpacked: Unpacked<'a>,
    /// Whether the entries are by now the work of an earlier attempt, and so must come home as results.
    is_resuming: bool,
}

impl Filler<'_> {
    /// Has `make` write one entry at its path.
    fn put(&mut self, name: &Path, is_folder: bool, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let name = beneath(name).context("it leads out of the working folder")?;
        let path = self.work.join(&name);
        if self.covered.iter().any(|mount| path.starts_with(mount)) {
            ensure!(is_folder, "it would lie in a folder of --with, which is read-only");
            return Ok(());
        }
        let passed = name.ancestors().skip(usize::from(!is_folder));
        ensure!(
            { passed }.all(|above| above.as_os_str().is_empty() || !self.work.join(above).is_symlink()),
            "it lies behind a link"
        );
        make(&path)?;
        let Ok(about) = path.symlink_metadata() else { return Ok(()) };
        self.unpacked.bytes += about.blocks() * 512;
        if !self.is_resuming && self.unpacked.stamps.len() < MOST_REMEMBERED {
            self.unpacked.stamps.insert(name, stamp_of(&about));
        }
        Ok(())
    }

    /// Deletes the inputs that a checkpoint's mark lists.
    fn delete(&mut self, mark: &mut dyn Read) -> Result<()> {
        let mut names = Vec::new();
        mark.take(checkpoint::LONGEST_MARK).read_to_end(&mut names)?;
        let names =
            names.split(|byte| *byte == 0).filter_map(|name| beneath(Path::new(OsStr::from_bytes(name))));
        for name in names.filter(|name| !name.as_os_str().is_empty()) {
            self.put(&name, false, |path| match path.symlink_metadata() {
                Ok(about) if about.is_dir() => Ok(fs::remove_dir_all(path)?),
                Ok(_) => Ok(fs::remove_file(path)?),
                Err(_) => Ok(()),
            })?;
        }
        Ok(())
    }

    /// Copies a tree that takes `size`. Each name gets a file of its own.
    fn copy_tree(&mut self, tree: &TreeSource, size: u64) -> Result<()> {
        let (work, mut copied) = (self.work, 0);
        let mut copy = |from: &Path, to: &Path| {
            let to = File::create_new(to)?;
            holes::copy(&File::open(from)?, &to)?;
            copied += to.metadata()?.blocks() * 512;
            ensure!(
                copied / 4 <= size,
                "its files have so many names that their copies would take far more than the tree"
            );
            Ok(())
        };
        match tree {
            TreeSource::Beneath(_) => Ok(()),
            TreeSource::Packed(archive) => tree_archive::read(archive, |mut entry| {
                self.put(&entry.name.clone(), entry.is_folder(), |path| match entry.first_name()? {
                    Some(first) => copy(&work.join(first), path),
                    None => Ok(entry.write(path)?),
                })
            }),
            TreeSource::Folder(folder) => {
                WalkDir::new(path_of(folder)).min_depth(1).into_iter().try_for_each(|entry| {
                    let entry = entry.map_err(io::Error::from)?;
                    let (name, about) = (entry.path().strip_prefix(path_of(folder))?, entry.metadata()?);
                    let item = |kind| Item::new(name, kind, &about);
                    self.put(name, about.is_dir(), |path| match about.file_type() {
                        kind if kind.is_dir() => place(&item(Kind::Folder), &mut io::empty(), path),
                        kind if kind.is_symlink() => Ok(symlink(entry.path().read_link()?, path)?),
                        _ => copy(entry.path(), path),
                    })
                })
            }
        }
    }
}

/// Puts the inputs into `work`, and into `home` what an earlier attempt has written there. The paths in `covered` are read-only mounts.
pub(super) fn unpack<'a>(
    sources: &'a Sources,
    (work, home): (&'a Path, Option<&'a Path>),
    covered: &'a [&'a Path],
) -> Result<Unpacked<'a>> {
    let unpacked = Unpacked { layers: sources.layers(), ..Unpacked::default() };
    let mut filler = Filler { work, covered, unpacked, is_resuming: false };
    let mut at_home =
        home.map(|work| Filler { work, covered, unpacked: Unpacked::default(), is_resuming: true });
    // Some file systems count a file's blocks only once they are written out, so the sizes count too.
    let mut sizes = 0;
    if let Some((tree, size)) = &sources.tree {
        filler.copy_tree(tree, *size)?;
        sizes += size;
    }
    if let Some(mut archive) = sources.archive.as_ref() {
        archive.rewind()?;
        tarball::read(archive, |item, content| {
            sizes += if let Kind::File(size) = item.kind { size.next_multiple_of(4096) } else { 4096 };
            if checkpoint::is_mark(&item) {
                filler.is_resuming = true;
                return filler.delete(content);
            }
            let (filler, name) = match (&mut at_home, item.path.strip_prefix(FROM_HOME)) {
                (Some(at_home), Ok(name)) if filler.is_resuming => (at_home, name),
                _ => (&mut filler, item.path.as_path()),
            };
            filler.put(name, item.kind == Kind::Folder, |path| place(&item, content, path))
        })?;
    }
    Ok(Unpacked { bytes: filler.unpacked.bytes.max(sizes), ..filler.unpacked })
}

fn place(item: &Item, content: &mut dyn Read, path: &Path) -> Result<()> {
    if item.kind == Kind::Folder {
        fs::create_dir_all(path)?;
        // The folder's own files are still to come.
        return Ok(fs::set_permissions(path, Permissions::from_mode(item.mode | 0o700))?);
    }
    path.parent().map(fs::create_dir_all).transpose()?;
    // As with tar, a later entry replaces an earlier one, even a read-only one.
    let _ = fs::remove_file(path);
    match &item.kind {
        Kind::File(_) => {
            let file = File::create_new(path)?;
            holes::write(content, &file)?;
            file.set_permissions(Permissions::from_mode(item.mode))?;
            Ok(file.set_modified(item.time())?)
        }
        Kind::Link(target) => Ok(symlink(target, path)?),
        _ => bail!("it is neither a regular file, a folder nor a symbolic link"),
    }
}
