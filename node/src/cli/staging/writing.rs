//! Writes a task's outputs to their paths at home. The user has named each output, and the host has named what is in a folder.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use intertie_runner::selection::is_hidden;

use super::rights::Rights;
use crate::location::Location;
use crate::tes::document::Output;
use crate::tes::outputs::{self, Chosen};
use crate::tes::staging::Unwritten;

struct Writer<'a> {
    archive: &'a File,
    rights: &'a Rights,
    umask: u32,
    /// The hidden entries that this task has made itself.
    made: BTreeSet<PathBuf>,
}

impl Writer<'_> {
    /// Whether the path holds just that already.
    fn is_there(&self, path: &Path, chosen: &Chosen) -> io::Result<bool> {
        let Some(size) = chosen.size else { return Ok(path.is_dir()) };
        let (old, new) = (BufReader::new(File::open(path)?), BufReader::new(chosen.open(self.archive)?));
        Ok(path.metadata()?.len() == size && old.bytes().map(Result::ok).eq(new.bytes().map(Result::ok)))
    }

    /// Each file appears whole or not at all.
    fn write(&mut self, top: &Path, chosen: &Chosen) -> Result<()> {
        let mut path = self.rights.to_write(top, chosen.size.is_none() || chosen.within != Path::new(""))?;
        let mut is_hidden_away = false;
        for name in &chosen.within {
            path.push(name);
            match path.symlink_metadata() {
                Ok(about) => {
                    ensure!(!about.is_symlink(), "cannot write {}: it is a link", path.display());
                    is_hidden_away |= is_hidden(name) && !self.made.contains(&path);
                }
                Err(_) => self.made.extend(is_hidden(name).then(|| path.clone())),
            }
        }
        self.rights.to_write(&path, chosen.size.is_none())?;
        if is_hidden_away {
            ensure!(
                self.is_there(&path, chosen).unwrap_or(false),
                "cannot write {}: a hidden entry that exists is changed only by an output that names it; remove it first",
                path.display()
            );
            return Ok(());
        }
        let write = || {
            let Some(folder) = path.parent().filter(|_| chosen.size.is_some()) else {
                return fs::create_dir_all(&path);
            };
            fs::create_dir_all(folder)?;
            let draft = tempfile::Builder::new().prefix(".intertie-").tempfile_in(folder)?;
            intertie_host::holes::write(&mut chosen.open(self.archive)?, draft.as_file())?;
            let usual = (chosen.mode & 0o111 | 0o666) & !self.umask;
            let mode = path.metadata().map_or(usual, |old| old.permissions().mode() & 0o666 | usual & 0o111);
            draft.as_file().set_permissions(Permissions::from_mode(mode))?;
            draft.as_file().sync_data()?;
            Ok(draft.persist(&path).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

pub(super) fn write(outputs: &[Output], archive: &File, rights: &Rights) -> Result<Vec<Unwritten>> {
    let (mut writer, mut unwritten) = (
        Writer { archive, rights, umask: intertie_runner::mandate::umask(), made: BTreeSet::new() },
        Vec::new(),
    );
    for (position, chosen) in outputs::find(outputs, archive)?.chosen.iter().enumerate() {
        if let Ok(Location::Local(top)) = outputs[chosen.output].url.parse()
            && let Err(error) = writer.write(&top, chosen)
        {
            unwritten.push(Unwritten { position, why: format!("{error:#}") });
        }
    }
    Ok(unwritten)
}
