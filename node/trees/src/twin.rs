//! Making a second folder with the same content as a tree's, for a job that cannot reach the cache.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use intertie_host::disk::{Disk, Whose};
use intertie_host::holes;
use walkdir::{DirEntryExt, WalkDir};

use crate::draft::make_folder;

/// The user and the group that are to own what is made, if not the caller.
type Owner = Option<(u32, u32)>;

/// A file with several names is copied once.
fn twin(from: &Path, to: &Path, links: bool, owner: Owner) -> io::Result<()> {
    let mut copies = HashMap::<u64, PathBuf>::new();
    for entry in WalkDir::new(from) {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type());
        let place = to.join(path.strip_prefix(from).map_err(io::Error::other)?);
        let source = copies.get(&entry.ino()).map(PathBuf::as_path).or(links.then_some(path));
        if kind.is_dir() {
            make_folder(&place, entry.metadata()?.mode() & 0o777)?;
        } else if kind.is_symlink() {
            symlink(path.read_link()?, &place)?;
        } else if source.is_some_and(|source| fs::hard_link(source, &place).is_ok()) {
            continue;
        } else {
            let (about, copy) = (entry.metadata()?, File::create_new(&place)?);
            Disk::holding(&copy).require(about.blocks() * 512, Whose::Arriving)?;
            holes::copy(&File::open(path)?, &copy)?;
            copies.extend((about.nlink() > 1).then(|| (entry.ino(), place.clone())));
        }
        owner.map_or(Ok(()), |(user, group)| lchown(place, Some(user), Some(group)))?;
    }
    Ok(())
}

/// Copies the files, and keeps their holes, permissions and times.
pub fn copy_twin(from: &Path, to: &Path, owner: Owner) -> io::Result<()> {
    twin(from, to, false, owner)
}

/// Gives each file a further name. A file that cannot have one is copied.
pub fn link_twin(from: &Path, to: &Path, owner: Owner) -> io::Result<()> {
    twin(from, to, true, owner)
}
