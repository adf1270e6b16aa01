//! Writes a task's outputs to their paths at home. The user has named each output, and the host has named what is in a folder.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use intertie_runner::selection::is_hidden;

use super::rights::Rights;
use crate::tes::Location;
use crate::tes::document::Output;
use crate::tes::outputs::{self, Chosen};
use crate::tes::staging::Unwritten;

#[derive(Debug, thiserror::Error)]
#[error("{} is left as it is: a hidden entry is replaced only by an output that names it", .0.display())]
struct Hidden(PathBuf);

struct Writer<'a> {
    archive: &'a File,
    rights: &'a Rights,
    /// The hidden entries that this task has made itself.
    made: BTreeSet<PathBuf>,
}

impl Writer<'_> {
    /// Each file appears whole or not at all.
    fn write(&mut self, top: &Path, chosen: &Chosen) -> Result<()> {
        let mut path = self.rights.to_write(top, chosen.size.is_none() || chosen.within != Path::new(""))?;
        for name in &chosen.within {
            path.push(name);
            match path.symlink_metadata() {
                Ok(_) if is_hidden(name) && !self.made.contains(&path) => return Err(Hidden(path).into()),
                Ok(about) => ensure!(!about.is_symlink(), "cannot write {}: it is a link", path.display()),
                Err(_) => self.made.extend(is_hidden(name).then(|| path.clone())),
            }
        }
        self.rights.to_write(&path, chosen.size.is_none())?;
        let write = || {
            let Some(folder) = path.parent().filter(|_| chosen.size.is_some()) else {
                return fs::create_dir_all(&path);
            };
            fs::create_dir_all(folder)?;
            let draft = tempfile::Builder::new().prefix(".intertie-").tempfile_in(folder)?;
            intertie_host::holes::write(&mut chosen.open(self.archive)?, draft.as_file())?;
            // A file that is replaced stays as private as it was.
            let most = path.metadata().map_or(0o755, |old| old.permissions().mode() & 0o755 | 0o700);
            draft.as_file().set_permissions(Permissions::from_mode((chosen.mode | 0o600) & most))?;
            draft.as_file().sync_data()?;
            Ok(draft.persist(&path).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

pub(super) fn write(outputs: &[Output], archive: &File, rights: &Rights) -> Result<Vec<Unwritten>> {
    let (mut writer, mut unwritten) = (Writer { archive, rights, made: BTreeSet::new() }, Vec::new());
    for (position, chosen) in outputs::find(outputs, archive)?.chosen.iter().enumerate() {
        if let Ok(Location::Local(top)) = outputs[chosen.output].url.parse()
            && let Err(error) = writer.write(&top, chosen)
        {
            unwritten.push(Unwritten {
                position,
                why: format!("{error:#}"),
                is_by_rule: error.is::<Hidden>(),
            });
        }
    }
    Ok(unwritten)
}
