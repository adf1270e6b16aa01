//! A cached tree as a tar archive, for a job that cannot read the tree's own folder. Only the site writes such an archive, and
//! from a tree that it has checked. Holes take no room in it, and a file with several names is in it once.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use intertie_host::disk::{Disk, Whose};
use intertie_host::holes;
use intertie_protocol::Size;
use tar::{Archive, Builder, EntryType, Header};

use crate::tarball::{Item, Kind, exact_time};

pub fn pack(folder: &Path, to: &File, whose: Whose) -> io::Result<()> {
    let mut archive = Builder::new(BufWriter::with_capacity(64 << 10, to));
    archive.sparse(true);
    let mut first_names = HashMap::<u64, PathBuf>::new();
    for entry in walkdir::WalkDir::new(folder).min_depth(1) {
        let entry = entry?;
        let (path, about) = (entry.path(), entry.metadata()?);
        let name = path.strip_prefix(folder).unwrap_or(path);
        let item = |kind| Item::new(name, kind, &about);
        match about.file_type() {
            kind if kind.is_dir() => item(Kind::Folder).append(&mut archive, io::empty()),
            kind if kind.is_symlink() => {
                item(Kind::Link(path.read_link()?)).append(&mut archive, io::empty())
            }
            _ if let Some(first) = first_names.get(&about.ino()) => {
                let mut header = Header::new_gnu();
                header.set_metadata(&about);
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                archive.append_link(&mut header, name, first)
            }
            _ => {
                first_names.extend((about.nlink() > 1).then(|| (about.ino(), name.into())));
                let mut file = File::open(path)?;
                // A file system that cannot say where the holes are makes a file take far more than its tree was counted as.
                let data =
                    holes::stretches(&file, about.len())?.iter().map(|data| data.end - data.start).sum();
                if data > Size::SMALL_FILE {
                    Disk::holding(to).require(data, whose)?;
                }
                item(Kind::File(about.len())).append_fraction(&mut archive)?;
                archive.append_file(name, &mut file)
            }
        }?;
    }
    archive.into_inner()?.flush()
}

/// One entry of such an archive.
pub(crate) struct Entry<'a, 'f> {
    pub(crate) name: PathBuf,
    inner: tar::Entry<'a, BufReader<&'f File>>,
}

impl Entry<'_, '_> {
    pub(crate) fn is_folder(&self) -> bool {
        self.inner.header().entry_type().is_dir()
    }

    /// The name of the earlier entry for which this one is a further name.
    pub(crate) fn first_name(&self) -> io::Result<Option<PathBuf>> {
        let is_link = self.inner.header().entry_type().is_hard_link();
        Ok(self.inner.link_name()?.filter(|_| is_link).map(Into::into))
    }

    /// Writes an entry that has no earlier name.
    pub(crate) fn write(&mut self, path: &Path) -> io::Result<()> {
        let header = self.inner.header();
        let (kind, mode, seconds) = (header.entry_type(), header.mode()?, header.mtime()?);
        if kind.is_dir() {
            fs::create_dir_all(path)?;
            return fs::set_permissions(path, Permissions::from_mode(mode & 0o777));
        }
        let mut extensions = self.inner.pax_extensions()?.into_iter().flatten().flatten();
        let exact =
            extensions.find(|one| one.key() == Ok("mtime")).and_then(|one| exact_time(one.value().ok()?));
        let file = if kind.is_file() {
            let file = File::create_new(path)?;
            holes::write(&mut self.inner, &file)?;
            file.set_permissions(Permissions::from_mode(mode & 0o777))?;
            file
        } else {
            let tar::Unpacked::File(file) = self.inner.unpack(path)? else { return Ok(()) };
            file
        };
        file.set_modified(SystemTime::UNIX_EPOCH + exact.unwrap_or(Duration::from_secs(seconds)))
    }
}

pub(crate) fn read(
    mut archive: &File,
    mut take: impl FnMut(Entry) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    archive.rewind()?;
    for inner in Archive::new(BufReader::with_capacity(64 << 10, archive)).entries()? {
        let inner = inner?;
        take(Entry { name: inner.path()?.into(), inner })?;
    }
    Ok(())
}
