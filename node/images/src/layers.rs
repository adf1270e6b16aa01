//! Merging an image's layers, which are hostile input.
//!
//! Names and links exist only in a map in memory while the layers are read, and each file's content goes into a file with a
//! random name. So nothing that a layer says is ever a path on this machine. At the end the map is written out, and in it every
//! entry's parent is a folder.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use intertie_host::paths::beneath;
use intertie_protocol::{Image, Size};
use intertie_runner::tarball::{self, Item, Kind, Special};
use tempfile::{NamedTempFile, TempPath};

const MOST_ENTRIES: u64 = 2_000_000;
/// The most bytes in all the paths that are kept in memory.
const MOST_NAMED: u64 = 512 << 20;
const LONGEST_PATH: usize = 3072;
const MOST_LINKS: usize = 40;
/// An entry whose name begins so removes the entry with the rest of that name from the lower layers.
const WHITEOUT: &[u8] = b".wh.";
/// With this as the rest, it removes all that they have in its folder.
const OPAQUE: &[u8] = b".wh..opq";

#[derive(Clone)]
enum Node {
    Folder,
    Link(PathBuf),
    /// Hard links share the file, and it is deleted with its last name.
    File(Rc<TempPath>),
}

pub(crate) struct Merged<'a> {
    scratch: &'a Path,
    /// Each entry with the last layer that has named it or anything beneath it.
    nodes: BTreeMap<PathBuf, (usize, Node)>,
    layer: usize,
    most_bytes: u64,
    /// What has been read so far: the bytes of the layers, those of the files in them, the entries, and their paths.
    read: u64,
    written: u64,
    entries: u64,
    named: u64,
}

impl<'a> Merged<'a> {
    pub(crate) fn new(scratch: &'a Path, most_bytes: u64) -> Self {
        Self {
            scratch,
            nodes: BTreeMap::new(),
            layer: 0,
            most_bytes,
            read: 0,
            written: 0,
            entries: 0,
            named: 0,
        }
    }

    /// Follows the links on a path as if the image were the root, so that none leads out of it.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let (mut ahead, mut real, mut links): (Vec<OsString>, _, _) =
            (path.iter().rev().map(Into::into).collect(), PathBuf::new(), 0);
        while let Some(part) = ahead.pop() {
            match part.as_bytes() {
                b"/" => real.clear(),
                b"." => {}
                b".." => drop(real.pop()),
                _ => real.push(part),
            }
            if let Some((_, Node::Link(target))) = self.nodes.get(&real) {
                real.pop();
                ahead.extend(target.iter().rev().map(Into::into));
                links += 1;
            }
            ensure!(links <= MOST_LINKS, "it lies behind more than {MOST_LINKS} links");
            ensure!(real.as_os_str().len() <= LONGEST_PATH, "its path is longer than {LONGEST_PATH} bytes");
        }
        Ok(real)
    }

    /// The place of an entry, whose own name is not followed. It is `None` for the root.
    fn place_of(&self, named: &Path) -> Result<Option<PathBuf>> {
        let path = beneath(named.strip_prefix("/").unwrap_or(named)).context("it leads out of the image")?;
        let Some((folder, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
        ensure!(name.len() <= 255, "its name is longer than 255 bytes");
        Ok(Some(self.resolve(folder)?.join(name)))
    }

    /// Removes the entries at and beneath a place that `goes` picks by their path and their layer.
    fn remove(&mut self, place: &Path, goes: impl Fn(&Path, usize) -> bool) {
        let within = self.nodes.range(place.to_owned()..).take_while(|(path, _)| path.starts_with(place));
        let gone: Vec<_> =
            within.filter(|(path, (layer, _))| goes(path, *layer)).map(|(path, _)| path.clone()).collect();
        gone.iter().for_each(|path| drop(self.nodes.remove(path)));
    }

    fn put(&mut self, place: &Path, node: Node) -> Result<()> {
        (self.entries, self.named) = (self.entries + 1, self.named + place.as_os_str().len() as u64);
        ensure!(
            self.entries <= MOST_ENTRIES && self.named <= MOST_NAMED,
            "the layers have more than {MOST_ENTRIES} entries, or 512M of names"
        );
        self.nodes.insert(place.into(), (self.layer, node));
        Ok(())
    }

    fn insert(&mut self, place: &Path, node: Node) -> Result<()> {
        for folder in place.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty()) {
            match self.nodes.get_mut(folder) {
                Some((layer, Node::Folder)) if *layer == self.layer => break,
                Some((layer, Node::Folder)) => *layer = self.layer,
                Some(_) => bail!("it lies beneath a file"),
                None => self.put(folder, Node::Folder)?,
            }
        }
        if !matches!((&node, self.nodes.get(place)), (Node::Folder, Some((_, Node::Folder)))) {
            self.remove(place, |_, _| true);
        }
        self.put(place, node)
    }

    fn too_large(&self) -> String {
        format!(
            "the layers unpack to more than {}, which is twice the site's `input_limit`",
            Size(self.most_bytes)
        )
    }

    fn store(&mut self, content: &mut dyn Read, mode: u32, time: SystemTime) -> Result<Node> {
        let mut file = NamedTempFile::new_in(self.scratch)?;
        self.written +=
            io::copy(&mut content.take((self.most_bytes - self.written).saturating_add(1)), &mut file)?;
        ensure!(self.written <= self.most_bytes, self.too_large());
        file.as_file().set_permissions(Permissions::from_mode(if mode & 0o111 == 0 {
            0o600
        } else {
            0o700
        }))?;
        file.as_file().set_modified(time)?;
        Ok(Node::File(file.into_temp_path().into()))
    }

    fn take(&mut self, item: Item, special: Option<Special>, content: &mut dyn Read) -> Result<()> {
        let Some(place) = self.place_of(&item.path)? else { return Ok(()) };
        let (layer, folder) = (self.layer, place.with_file_name(""));
        let node = match (
            place.file_name().unwrap_or_default().as_bytes().strip_prefix(WHITEOUT),
            &item.kind,
            special,
        ) {
            (Some(b"" | b"." | b".."), ..) => bail!("it is a whiteout without a name"),
            (Some(OPAQUE), ..) => {
                self.remove(&folder, |path, from| from < layer && path != folder);
                return Ok(());
            }
            (Some(name), ..) => {
                self.remove(&folder.join(OsStr::from_bytes(name)), |_, from| from < layer);
                return Ok(());
            }
            (_, Kind::Folder, _) => Node::Folder,
            (_, Kind::Link(target), _) => {
                self.named += target.as_os_str().len() as u64;
                ensure!(target.as_os_str().len() < 4096, "its target is too long");
                Node::Link(target.clone())
            }
            (_, Kind::File(_), _) | (.., Some(Special::Sparse)) => {
                self.store(content, item.mode, item.time())?
            }
            (.., Some(Special::HardLink(other))) => {
                match self.place_of(&other)?.and_then(|other| self.nodes.get(&other)) {
                    Some((_, node @ (Node::File(_) | Node::Link(_)))) => node.clone(),
                    _ => bail!("it is a hard link to no file of the image"),
                }
            }
            // A sandbox has its own devices.
            (.., None) => {
                self.remove(&place, |_, _| true);
                return Ok(());
            }
        };
        self.insert(&place, node)
    }

    /// Reads the next layer to its very end.
    pub(crate) fn apply(&mut self, layer: impl Read) -> Result<()> {
        let left = self.most_bytes - self.read;
        let mut layer = layer.take(left);
        self.layer += 1;
        // Some tools end a layer right after its last file's content. Its digest shows whether it is whole.
        let padded = layer.by_ref().chain(io::repeat(0).take(1024));
        let taken = tarball::read_any(padded, |item, special, content| self.take(item, special, content));
        let taken = taken.and_then(|()| Ok(io::copy(&mut layer, &mut io::sink())?));
        self.read += left - layer.limit();
        ensure!(layer.limit() > 0, self.too_large());
        taken.map(drop)
    }

    /// Adds a line to one of the image's files, unless that has these words.
    fn provide(&mut self, path: &str, words: &str, line: &str) -> Result<()> {
        let mut text = Vec::new();
        if let Some((_, Node::File(file))) = self.nodes.get(&self.resolve(path.as_ref())?) {
            fs::File::open(&**file)?.take(1 << 20).read_to_end(&mut text)?;
            if String::from_utf8_lossy(&text).contains(words) {
                return Ok(());
            }
        }
        text.extend(text.last().is_some_and(|last| *last != b'\n').then_some(b'\n'));
        let node = self.store(&mut text.chain(line.as_bytes()), 0, SystemTime::UNIX_EPOCH)?;
        self.insert(&self.place_of(path.as_ref())?.unwrap_or_default(), node)
    }

    /// Adds what a container's engine would: the job's user, the name `localhost`, and the working folder.
    pub(crate) fn complete(&mut self, working_folder: Option<&str>) -> Result<()> {
        self.provide("etc/passwd", ":x:65534:", "nobody:x:65534:65534:nobody:/:/bin/sh\n")?;
        self.provide("etc/group", ":x:65534:", "nogroup:x:65534:\n")?;
        self.provide("etc/hosts", "localhost", "127.0.0.1 localhost\n::1 localhost\n")?;
        self.provide("etc/resolv.conf", "", "")?;
        match working_folder.map(|folder| self.resolve(folder.as_ref())).transpose()? {
            Some(folder) if !folder.as_os_str().is_empty() && !self.nodes.contains_key(&folder) => {
                self.insert(&folder, Node::Folder)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn write_out(self) -> Result<PathBuf> {
        let at_top = self.nodes.keys().filter(|path| path.iter().count() == 1).count();
        ensure!(at_top <= Image::MOST_AT_TOP, "it has more than {} entries at its top", Image::MOST_AT_TOP);
        let root = self.scratch.join("root");
        fs::create_dir(&root)?;
        for (path, (_, node)) in self.nodes {
            let written = match node {
                Node::Folder => fs::create_dir(root.join(&path)),
                Node::Link(target) => symlink(target, root.join(&path)),
                Node::File(file) => fs::hard_link(&*file, root.join(&path)),
            };
            written.with_context(|| format!("cannot write {path:?} within {}", root.display()))?;
        }
        Ok(root)
    }
}

#[cfg(test)]
mod tests;
