//! Making a second folder with the same content as a tree's, for a job that cannot reach the cache.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::symlink;
use std::path::Path;

use walkdir::WalkDir;

use crate::describe::stretches;
use crate::draft::make_folder;

fn twin(from: &Path, to: &Path, file: impl Fn(&Path, &Path) -> io::Result<()>) -> io::Result<()> {
    for entry in WalkDir::new(from) {
        let entry = entry?;
        let place = to.join(entry.path().strip_prefix(from).map_err(io::Error::other)?);
        match entry.file_type() {
            kind if kind.is_dir() => make_folder(&place)?,
            kind if kind.is_symlink() => symlink(entry.path().read_link()?, place)?,
            _ => file(entry.path(), &place)?,
        }
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let (mut from, mut to) = (File::open(from)?, File::create_new(to)?);
    let about = from.metadata()?;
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
    twin(from, to, copy)
}

/// Gives each file a further name. A file that cannot have one is copied.
pub fn link_twin(from: &Path, to: &Path) -> io::Result<()> {
    twin(from, to, |from, to| fs::hard_link(from, to).or_else(|_| copy(from, to)))
}
