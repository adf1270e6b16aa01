//! The file that `docker save` writes: a tar archive with a list of images, their configs and their layers.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::documents::read_document;

const MOST_ENTRIES: usize = 100_000;

pub(crate) struct Archive {
    path: PathBuf,
    /// The offset and the size of each file.
    files: HashMap<PathBuf, (u64, u64)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    config: String,
    layers: Vec<String>,
}

fn plain(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => drop(plain.pop()),
            _ => {}
        }
        plain
    })
}

impl Archive {
    pub(crate) fn index(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (mut archive, mut files, mut links) = (tar::Archive::new(file), HashMap::new(), Vec::new());
        for (count, entry) in archive.entries_with_seek()?.raw(true).enumerate() {
            let entry =
                entry.ok().context("it is no tar archive; if it is compressed, decompress it first")?;
            ensure!(count < MOST_ENTRIES, "it has more than {MOST_ENTRIES} entries");
            let name = plain(&entry.path()?);
            // A layer that an image has twice is stored once, with a link.
            match entry.link_name()? {
                Some(target) => links.push((plain(&name.with_file_name("").join(target)), name)),
                None => drop(files.insert(name, (entry.raw_file_position(), entry.size()))),
            }
        }
        for (target, name) in links {
            files.extend(files.get(&target).map(|place| (name, *place)));
        }
        Ok(Self { path: path.into(), files })
    }

    fn place(&self, name: &str) -> Result<(u64, u64)> {
        self.files
            .get(&plain(name.as_ref()))
            .copied()
            .with_context(|| format!("it lacks {name:?}, so `docker save` has not written it"))
    }

    pub(crate) fn open(&self, name: &str) -> Result<impl Read + use<>> {
        let ((offset, size), mut file) = (self.place(name)?, File::open(&self.path)?);
        file.seek(SeekFrom::Start(offset))?;
        Ok(file.take(size))
    }

    /// The names of the one image's config and layers, and the bytes of those layers.
    pub(crate) fn image(&self) -> Result<(String, Vec<String>, u64)> {
        let listed: Vec<Listed> = read_document(self.open("manifest.json")?, None)?.0;
        let Ok([Listed { config, layers }]) = <[_; 1]>::try_from(listed) else {
            bail!("it holds several images or none; save one by itself")
        };
        let bytes = layers
            .iter()
            .try_fold(0, |sum, name| self.place(name).map(|(_, size)| size.saturating_add(sum)))?;
        Ok((config, layers, bytes))
    }
}
