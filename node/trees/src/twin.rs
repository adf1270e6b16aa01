//! Making a second folder with the same content as a tree's, for a job that cannot reach the cache.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use intertie_host::disk::{Disk, Whose};
use walkdir::{DirEntryExt, WalkDir};

use crate::describe::stretches;
use crate::draft::make_folder;

/// A file with several names is copied once.
fn twin(from: &Path, to: &Path, links: bool) -> io::Result<()> {
    let mut copies = HashMap::<u64, PathBuf>::new();
    for entry in WalkDir::new(from) {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type());
        let place = to.join(path.strip_prefix(from).map_err(io::Error::other)?);
        let source = copies.get(&entry.ino()).map(PathBuf::as_path).or(links.then_some(path));
        if kind.is_dir() {
            make_folder(&place)?;
        } else if kind.is_symlink() {
            symlink(path.read_link()?, place)?;
        } else if source.is_none_or(|source| fs::hard_link(source, &place).is_err()) {
            copy(path, &place)?;
            copies.extend((entry.metadata()?.nlink() > 1).then(|| (entry.ino(), place)));
        }
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let (mut from, mut to) = (File::open(from)?, File::create_new(to)?);
    let about = from.metadata()?;
    Disk::holding(&to).require(about.blocks() * 512, Whose::Arriving)?;
    for stretch in stretches(&from, about.len())? {
        from.seek(SeekFrom::Start(stretch.start))?;
        to.seek(SeekFrom::Start(stretch.start))?;
        io::copy(&mut (&from).take(stretch.end - stretch.start), &mut to)?;
    }
    to.set_len(about.len())?;
    to.set_permissions(about.permissions())?;
    to.set_modified(about.modified()?)
}

/// Copies the files, and keeps their holes, permissions and times.
pub fn copy_twin(from: &Path, to: &Path) -> io::Result<()> {
    twin(from, to, false)
}

/// Gives each file a further name. A file that cannot have one is copied.
pub fn link_twin(from: &Path, to: &Path) -> io::Result<()> {
    twin(from, to, true)
}
