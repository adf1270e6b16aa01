//! A tree is a folder that travels as chunks, and that no job can change. Its manifest lists all that it holds, and the
//! manifest's hash names it.

use serde::{Deserialize, Serialize};

use crate::{Blob, Hash};

/// One record of a manifest. Entries come depth first, and those of one folder in the order of their names' bytes. An
/// entry's `depth` counts the folders between it and the top, and its `mode` has the nine permission bits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TreeRecord {
    Folder {
        depth: u16,
        name: Vec<u8>,
        mode: u16,
    },
    Link {
        depth: u16,
        name: Vec<u8>,
        target: Vec<u8>,
    },
    /// The pieces that follow are its content. `modified` has seconds since 1970, and nanoseconds.
    File {
        depth: u16,
        name: Vec<u8>,
        mode: u16,
        modified: (u64, u32),
    },
    Piece(Piece),
    /// A further name for the file at the path `of` within the tree.
    HardLink {
        depth: u16,
        name: Vec<u8>,
        of: Vec<u8>,
    },
}

/// A stretch of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Piece {
    /// So many bytes, which have this hash.
    Chunk(Hash, u32),
    /// So many zeros, which neither travel nor take room.
    Hole(u64),
}

impl Piece {
    pub const LARGEST_CHUNK: usize = 4 << 20;

    /// How many bytes of the file it stands for.
    pub fn length(self) -> u64 {
        match self {
            Self::Chunk(_, size) => size.into(),
            Self::Hole(size) => size,
        }
    }
}

/// The tree with which a job's working folder begins. The archive of its other inputs is unpacked over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputTree {
    pub tree: Blob,
    /// Whether the job may get it as a layer that it shares with other jobs, in place of a copy of its own.
    pub is_shared: bool,
}

/// Where a job sees one of its contract's trees.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub tree: Hash,
    pub path: String,
}

impl Mount {
    /// The most that one job has.
    pub const MOST: usize = 32;
}

/// One of a contract's trees, which the job has in place of its host's system.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub tree: Hash,
    /// What the user has named, and the digest that this has led to. It is only shown.
    pub name: String,
    /// The folder in which the command starts, if that is not the job's working folder.
    pub folder: Option<String>,
}

impl Image {
    /// The most entries at the top of its tree. Each is a mount in the sandbox.
    pub const MOST_AT_TOP: usize = 256;
}
