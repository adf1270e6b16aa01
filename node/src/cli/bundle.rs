//! A job's files at the user's end: packing inputs into a tar archive, and unpacking outputs from one.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::{EntryType, Header};

use crate::jobfile::Input;

const MOST_FILES: usize = 1_000_000;

/// The inputs by their name in the working folder.
pub(super) struct Inputs(BTreeMap<PathBuf, (PathBuf, Metadata)>, Vec<Input>);

/// A path without `.` parts; `None` if it is absolute or has `..`.
pub(super) fn beneath(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

impl Inputs {
    /// A path beneath the current folder keeps its place, so that a command works as it does here. Any other
    /// keeps its last part. Links are followed. A job file names its own.
    pub(super) fn gather(paths: &[PathBuf], staged: &[Input], keys: &Path) -> Result<Self> {
        let identity = |metadata: &Metadata| (metadata.dev(), metadata.ino());
        let secrets = walkdir::WalkDir::new(keys).into_iter().flatten().flat_map(|key| key.metadata());
        let secrets: Vec<_> = secrets.map(|key| identity(&key)).collect();
        let mut files = BTreeMap::new();
        let named = staged.iter().filter_map(|input| {
            if let Input::File { name, source, .. } = input {
                Some((source, Some(name.into())))
            } else {
                None
            }
        });
        for (path, name) in paths.iter().map(|path| (path, None)).chain(named) {
            let unreadable = || format!("cannot read the input {}", path.display());
            let name = match name.or_else(|| beneath(path)).or_else(|| path.file_name().map(PathBuf::from)) {
                Some(name) => name,
                None => {
                    path.canonicalize().with_context(unreadable)?.file_name().with_context(unreadable)?.into()
                }
            };
            path.metadata().with_context(unreadable)?;
            for entry in walkdir::WalkDir::new(path).follow_links(true) {
                let entry = entry.map_err(|error| anyhow::anyhow!("{}: {error}", unreadable()))?;
                let (source, metadata) = (entry.path().to_owned(), entry.metadata()?);
                ensure!(
                    metadata.is_file() || metadata.is_dir(),
                    "the input {} is neither a file nor a folder",
                    source.display()
                );
                let place: PathBuf =
                    name.components().chain(source.strip_prefix(path)?.components()).collect();
                let this = identity(&metadata);
                ensure!(
                    !secrets.contains(&this),
                    "the input {} holds the site's keys; name only what the job needs",
                    path.display()
                );
                if let Some((other, earlier)) = files.insert(place.clone(), (source.clone(), metadata))
                    && identity(&earlier) != this
                {
                    bail!(
                        "the inputs {} and {} would both be {}; rename one",
                        other.display(),
                        source.display(),
                        place.display()
                    );
                }
                ensure!(
                    files.len() <= MOST_FILES,
                    "there are more than {MOST_FILES} input files; pack them into an archive"
                );
            }
        }
        files.remove(Path::new(""));
        Ok(Self(files, staged.into()))
    }

    /// Without the archive's headers.
    pub(super) fn bytes(&self) -> u64 {
        self.0.values().filter(|(_, metadata)| metadata.is_file()).map(|(_, metadata)| metadata.len()).sum()
    }

    pub(super) fn pack(&self, to: impl Write) -> Result<()> {
        let mut archive = tar::Builder::new(io::BufWriter::with_capacity(64 << 10, to));
        for (place, (source, metadata)) in &self.0 {
            let mut header = Header::new_gnu();
            let is_program = self.1.iter().any(|input| matches!(input, Input::File { name, is_program: true, .. } if place == Path::new(name)));
            header.set_mode(metadata.mode() & 0o777 | if is_program { 0o700 } else { 0 });
            header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
            if metadata.is_dir() {
                header.set_entry_type(EntryType::Directory);
                header.set_size(0);
                archive.append_data(&mut header, place, io::empty())?;
                continue;
            }
            let file =
                File::open(source).with_context(|| format!("cannot read the input {}", source.display()))?;
            let mut content = file.take(metadata.len());
            header.set_entry_type(EntryType::Regular);
            header.set_size(metadata.len());
            archive.append_data(&mut header, place, &mut content)?;
            ensure!(
                content.limit() == 0,
                "the input {} shrank while it was sent; submit again",
                source.display()
            );
        }
        for input in &self.1 {
            if let Input::Script { name, text } = input {
                let mut header = Header::new_gnu();
                header.set_mode(0o700);
                header.set_mtime(0);
                header.set_size(text.len() as u64);
                archive.append_data(&mut header, name, &text[..])?;
            }
        }
        Ok(archive.into_inner()?.flush()?)
    }
}

/// Another site made the archive, so only regular files and folders beneath the paths that the job named are taken.
pub(super) fn unpack(archive: impl Read, named: &[String], into: &Path) -> Result<Vec<PathBuf>> {
    let named: Vec<_> = named.iter().filter_map(|path| beneath(Path::new(path))).collect();
    let mut archive = tar::Archive::new(io::BufReader::with_capacity(256 << 10, archive));
    let (mut written, mut folders) = (Vec::new(), Vec::new());
    std::fs::create_dir_all(into)?;
    for entry in archive.entries()? {
        let mut entry = entry?;
        let (path, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
        let asked_for = |path: &PathBuf| {
            named.iter().any(|named| path.starts_with(named) || kind.is_dir() && named.starts_with(path))
        };
        let Some(place) = beneath(&path).filter(asked_for).filter(|_| kind.is_file() || kind.is_dir()) else {
            bail!("the site that ran the job sent {path:?}, which is no file that was asked for");
        };
        ensure!(written.len() + folders.len() < MOST_FILES, "there are more than {MOST_FILES} output files");
        if kind.is_file() {
            // No archive makes a link, so one on this path is the user's own, and is followed.
            into.join(&place).parent().map(std::fs::create_dir_all).transpose()?;
            entry.unpack(into.join(&place))?;
            written.push(into.join(place));
        } else if !into.join(&place).is_dir() {
            folders.push((place, entry));
        }
    }
    // Last and deepest first, since a folder's mode may forbid writing in it. One that was there keeps its own.
    folders.sort_by(|one, other| other.0.cmp(&one.0));
    folders.iter_mut().try_for_each(|(place, entry)| {
        std::fs::create_dir_all(into.join(&place))?;
        entry.unpack(into.join(place)).map(drop)
    })?;
    Ok(written)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_cannot_send_more_than_was_asked_for() {
        let cases = [
            (".bashrc", EntryType::Regular),
            ("out/../../x", EntryType::Regular),
            ("out/link", EntryType::Symlink),
        ];
        for (name, kind) in cases {
            let mut header = Header::new_old();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(kind);
            header.set_size(0);
            header.set_cksum();
            let into = tempfile::tempdir().unwrap();
            let error = unpack(header.as_bytes().as_slice(), &["out".into()], into.path()).unwrap_err();
            assert!(error.to_string().contains("no file that was asked for"), "{name}: {error}");
            assert_eq!(into.path().read_dir().unwrap().count(), 0);
        }
    }
}
