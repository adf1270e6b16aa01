//! Finding what a new tree can take from the trees that its owner has here already. The index is made from their manifests
//! each time, so there is none to keep in step with the files.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use intertie_protocol::Hash;

use crate::manifest::{Chunk, Content, Entries};
use crate::{MANIFEST, ROOT};

#[derive(Default)]
pub(crate) struct Reuse {
    /// For each file of the new tree, by its key, a file that is the same in every respect.
    files: HashMap<Hash, Option<PathBuf>>,
    /// For each chunk of its other files, a file and an offset.
    chunks: HashMap<Hash, Option<(Rc<Path>, u64)>>,
    opened: Option<(Rc<Path>, File)>,
}

/// The files of these trees, with their whole paths. A tree may be evicted at any time, and then gives no more.
fn files_of(trees: &[PathBuf]) -> impl Iterator<Item = (PathBuf, Content)> {
    trees.iter().flat_map(|tree| {
        let files = Entries::open(&tree.join(MANIFEST)).into_iter().flat_map(Entries::files);
        files.map_while(Result::ok).map(move |(path, content)| (tree.join(ROOT).join(path), content))
    })
}

impl Reuse {
    pub(crate) fn find(manifest: &Path, others: &[PathBuf]) -> io::Result<Self> {
        let mut reuse = Self::default();
        if others.is_empty() {
            return Ok(reuse);
        }
        for file in Entries::open(manifest)?.files() {
            reuse.files.insert(file?.1.key(), None);
        }
        let mut unfound = reuse.files.len();
        for (path, content) in files_of(others) {
            if let Some(place @ None) = reuse.files.get_mut(&content.key()) {
                (*place, unfound) = (Some(path), unfound - 1);
            }
            if unfound == 0 {
                return Ok(reuse);
            }
        }
        for file in Entries::open(manifest)?.files() {
            let content = file?.1;
            if reuse.twin_of(&content).is_none() {
                reuse.chunks.extend(content.chunks().map(|chunk| (chunk.hash, None)));
            }
        }
        for (path, content) in files_of(others) {
            let path: Rc<Path> = path.into();
            for chunk in content.chunks() {
                if let Some(place @ None) = reuse.chunks.get_mut(&chunk.hash) {
                    *place = Some((path.clone(), chunk.offset));
                }
            }
        }
        Ok(reuse)
    }

    pub(crate) fn twin_of(&self, content: &Content) -> Option<&Path> {
        if self.files.is_empty() { None } else { self.files.get(&content.key())?.as_deref() }
    }

    /// Reads the chunk into `buffer`, and says whether it was found whole.
    pub(crate) fn read(&mut self, chunk: Chunk, buffer: &mut Vec<u8>) -> bool {
        let Some(Some((path, offset))) = self.chunks.get(&chunk.hash) else { return false };
        if self.opened.as_ref().is_none_or(|(opened, _)| opened != path) {
            self.opened = File::open(path).ok().map(|file| (path.clone(), file));
        }
        self.opened.as_ref().is_some_and(|(_, file)| chunk.is_at(file, *offset, buffer))
    }
}
