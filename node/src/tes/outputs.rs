//! Finds a task's outputs in the archive that its last job has returned. The host has written that archive, and is not trusted.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use globset::{GlobBuilder, GlobMatcher};
use intertie_host::paths::{abridged, beneath};
use intertie_runner::selection::is_hidden;
use intertie_runner::tarball::{self, Item, Kind};

use super::document::{FileType, Output, given};

/// A host returns half as many, and outputs that overlap choose an entry more than once.
const MOST_ENTRIES: usize = 200_000;
/// Links and outputs that overlap may name one file several times. All that is written is at most so many times the archive.
const MOST_COPIES: u64 = 16;
const LONGEST_CHAIN_OF_LINKS: usize = 8;

pub(super) struct Wildcards<'a> {
    pattern: &'a Path,
    glob: GlobMatcher,
    prefix: &'a str,
}

impl<'a> Wildcards<'a> {
    pub(super) fn of(output: &'a Output) -> Result<Self, String> {
        let prefix = given(&output.path_prefix).ok_or("it has wildcards, and so needs a `path_prefix`")?;
        let fixed = output.path.split(['*', '?', '[']).next().unwrap_or_default();
        if !fixed.starts_with(prefix) || output.path.len() > 512 {
            return Err("its `path_prefix` must be a beginning of its path, without wildcards, and the path may have 512 bytes".into());
        }
        let plain: PathBuf = Path::new(&output.path).components().collect();
        let glob = GlobBuilder::new(&Self::escaped(&plain.to_string_lossy())).literal_separator(true).build();
        Ok(Self {
            pattern: output.path.as_ref(),
            glob: glob.map_err(|error| error.kind().to_string())?.compile_matcher(),
            prefix,
        })
    }

    /// Braces are ordinary characters in the patterns of POSIX.
    pub(super) fn escaped(pattern: &str) -> String {
        pattern.replace('{', "[{]").replace('}', "[}]")
    }

    /// The folder in which all matches lie.
    pub(super) fn fixed_folder(output: &Output) -> &Path {
        let is_fixed = |folder: &&Path| !folder.to_string_lossy().contains(['*', '?', '[']);
        Path::new(&output.path).ancestors().find(is_fixed).unwrap_or(Path::new("/"))
    }

    /// The place of a path beneath the output's URL, if it matches or lies in a folder that does.
    fn place_of(&self, path: &Path) -> Option<PathBuf> {
        let hides = |one: &Path| {
            one.iter().zip(self.pattern).any(|(name, wanted)| is_hidden(name) && !is_hidden(wanted))
        };
        path.ancestors().find(|one| self.glob.is_match(one) && !hides(one))?;
        let rest = path.as_os_str().as_bytes().strip_prefix(self.prefix.as_bytes())?;
        beneath(Path::new(OsStr::from_bytes(rest.strip_prefix(b"/").unwrap_or(rest))))
    }
}

/// A file or a folder that is to be written.
pub(crate) struct Chosen {
    /// The position of its output among the task's.
    pub(crate) output: usize,
    /// Its path in the image, and that beneath the output's URL. The host has chosen the second, unless it is empty.
    pub(crate) path: PathBuf,
    pub(crate) within: PathBuf,
    /// A folder has none.
    pub(crate) size: Option<u64>,
    pub(crate) mode: u32,
    position: u64,
}

impl Chosen {
    /// Only one may be read at a time.
    pub(crate) fn open(&self, archive: &File) -> io::Result<io::Take<File>> {
        let mut file = archive.try_clone()?;
        file.seek(SeekFrom::Start(self.position))?;
        Ok(file.take(self.size.unwrap_or(0)))
    }
}

#[derive(Default)]
pub(crate) struct Found {
    pub(crate) chosen: Vec<Chosen>,
    /// Sentences on what is missing.
    pub(crate) missing: Vec<String>,
    /// Sentences on links to folders that are written anyway, so that nothing is lost.
    pub(crate) left_out: Vec<String>,
}

type Entries = BTreeMap<PathBuf, (Item, u64)>;

/// Follows links among the entries. No link is ever written, since it could lead anywhere at home.
fn resolve<'a>(entries: &'a Entries, path: &Path) -> Option<&'a (Item, u64)> {
    let mut path = path.to_owned();
    for _ in 0..LONGEST_CHAIN_OF_LINKS {
        let entry = entries.get(&path)?;
        match &entry.0.kind {
            Kind::File(_) | Kind::Folder => return Some(entry),
            Kind::Link(target) => {
                path.pop();
                target.components().for_each(|part| {
                    if part == Component::ParentDir { _ = path.pop() } else { path.push(part) }
                });
            }
            _ => break,
        }
    }
    None
}

/// The same outputs and archive always give the same list.
pub(crate) fn find(outputs: &[Output], mut archive: &File) -> Result<Found> {
    let (mut entries, mut found) = (Entries::new(), Found::default());
    let mut room = archive.metadata()?.len().saturating_mul(MOST_COPIES);
    archive.rewind()?;
    tarball::locate(archive, |item, position| {
        ensure!(entries.len() < MOST_ENTRIES, "the results have too many entries");
        entries.insert(
            Path::new("/").join(beneath(&item.path).context("it leads out of the results")?),
            (item, position),
        );
        Ok(())
    })?;
    let mut sources = BTreeMap::new();
    for (index, output) in outputs.iter().enumerate() {
        let wildcards =
            output.has_wildcards().then(|| Wildcards::of(output)).transpose().map_err(anyhow::Error::msg)?;
        let top = Wildcards::fixed_folder(output);
        if wildcards.is_none() && !entries.contains_key(top) {
            found.missing.push(format!("the task has not made its output {}", abridged(top)));
        }
        for path in
            entries.range(top.to_owned()..).map(|(path, _)| path).take_while(|path| path.starts_with(top))
        {
            let within = wildcards
                .as_ref()
                .map_or_else(|| path.strip_prefix(top).ok().map(Into::into), |wild| wild.place_of(path));
            let Some(within) = within else { continue };
            let Some((item, position)) = resolve(&entries, path) else {
                found.missing.push(format!("{} is a link, and leads to no file", abridged(path)));
                continue;
            };
            let is_link_to_folder = item.kind == Kind::Folder && entries[path].0.kind != Kind::Folder;
            if is_link_to_folder {
                let list = if path == top { &mut found.missing } else { &mut found.left_out };
                list.push(format!("{} is left out, since it is a link to a folder", abridged(path)));
                continue;
            } else if path == top
                && item.kind == Kind::Folder
                && output.r#type == Some(FileType::File)
                && wildcards.is_none()
            {
                found
                    .missing
                    .push(format!("the output {} is a folder, and its type is FILE", abridged(path)));
                break;
            }
            let size = if let Kind::File(size) = item.kind { Some(size) } else { None };
            let place = Path::new(&output.url).join(&within);
            if size.is_some() && *sources.entry(place).or_insert(path) != path {
                found.missing.push(format!(
                    "{} is not written, since another output goes to the same URL",
                    abridged(path)
                ));
                continue;
            }
            room = room
                .checked_sub(size.unwrap_or(0) + 128)
                .context("the outputs name the same files too often")?;
            found.chosen.push(Chosen {
                output: index,
                path: path.clone(),
                within,
                size,
                mode: item.mode,
                position: *position,
            });
            ensure!(
                found.chosen.len() + found.left_out.len() <= MOST_ENTRIES,
                "the outputs have more than {MOST_ENTRIES} entries"
            );
        }
    }
    Ok(found)
}
