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

/// The bounds on the index: the bytes of the paths in it, and its chunks. What it leaves out is only sent again.
const MOST_NAMED: usize = 256 << 20;
const MOST_CHUNKS: usize = 1 << 21;

#[derive(Default)]
pub(crate) struct Reuse {
    others: Vec<PathBuf>,
    /// For each file of the new tree, by its key, a file that is the same in every respect. That is given by the index of
    /// its tree and its path in there.
    files: HashMap<Hash, Option<(usize, Box<Path>)>>,
    /// For each chunk of its other files, a file and an offset.
    chunks: HashMap<Hash, Option<(Rc<Path>, u64)>>,
    opened: Option<(Rc<Path>, File)>,
}

/// The files of these trees, each with the index of its tree. A tree may be evicted at any time, and then gives no more.
fn files_of(trees: &[PathBuf]) -> impl Iterator<Item = (usize, PathBuf, Content)> {
    trees.iter().enumerate().flat_map(|(index, tree)| {
        let files = Entries::open(&tree.join(MANIFEST)).into_iter().flat_map(Entries::files);
        files.map_while(Result::ok).map(move |(path, content)| (index, path, content))
    })
}

impl Reuse {
    pub(crate) fn find(manifest: &Path, others: &[PathBuf]) -> io::Result<Self> {
        let mut reuse = Self { others: others.into(), ..Self::default() };
        if others.is_empty() {
            return Ok(reuse);
        }
        for file in Entries::open(manifest)?.files() {
            reuse.files.insert(file?.1.key(), None);
        }
        let (mut unfound, mut named) = (reuse.files.len(), 0);
        for (index, path, content) in files_of(others) {
            if let Some(place @ None) = reuse.files.get_mut(&content.key()) {
                named += path.as_os_str().len();
                (*place, unfound) = (Some((index, path.as_path().into())), unfound - 1);
            }
            if unfound == 0 || named > MOST_NAMED {
                return Ok(reuse);
            }
        }
        for file in Entries::open(manifest)?.files() {
            let content = file?.1;
            if reuse.twin_of(&content).is_none() {
                reuse.chunks.extend(
                    content.chunks().take(MOST_CHUNKS - reuse.chunks.len()).map(|chunk| (chunk.hash, None)),
                );
            }
        }
        reuse.look_in(others, named);
        Ok(reuse)
    }

    /// The same for a file that is no part of a tree. Its chunks may also be in other such files.
    pub(crate) fn for_single<'a>(
        content: &Content,
        trees: &[PathBuf],
        singles: impl Iterator<Item = (&'a Path, &'a Content)>,
    ) -> Self {
        let chunks = content.chunks().take(MOST_CHUNKS).map(|chunk| (chunk.hash, None)).collect();
        let mut reuse = Self { chunks, ..Self::default() };
        reuse.look_in(trees, 0);
        singles.for_each(|(path, content)| reuse.note(&path.into(), content));
        reuse
    }

    /// Notes where these trees have the chunks that are looked for. The paths in the index have `named` bytes so far.
    fn look_in(&mut self, trees: &[PathBuf], mut named: usize) {
        for (index, path, content) in files_of(trees) {
            let path: Rc<Path> = trees[index].join(ROOT).join(path).into();
            self.note(&path, &content);
            named += if Rc::strong_count(&path) > 1 { path.as_os_str().len() } else { 0 };
            if named > MOST_NAMED {
                break;
            }
        }
    }

    fn note(&mut self, path: &Rc<Path>, content: &Content) {
        for chunk in content.chunks() {
            if let Some(place @ None) = self.chunks.get_mut(&chunk.hash) {
                *place = Some((path.clone(), chunk.offset));
            }
        }
    }

    pub(crate) fn twin_of(&self, content: &Content) -> Option<PathBuf> {
        let (index, path) = self.others.first().and_then(|_| self.files.get(&content.key()))?.as_ref()?;
        Some(self.others[*index].join(ROOT).join(path))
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
