//! Looking into the working folder of a job that runs.

use serde::{Deserialize, Serialize};

/// A question about one path beneath the working folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Look {
    pub path: String,
    /// Whether it asks for a folder's entries, and not for a file's bytes.
    pub is_listing: bool,
    /// So many entries or bytes are skipped.
    pub offset: u64,
}

/// The answer to a [`Look`]. Its encoding has at most [`Sight::LARGEST`] bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sight {
    Entries {
        entries: Vec<Seen>,
        has_more: bool,
    },
    /// `size` is that of the whole file.
    Bytes {
        bytes: Vec<u8>,
        size: u64,
    },
    Refused(String),
}

/// One entry of a folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen {
    pub name: String,
    /// Its type and permissions, as Linux's `st_mode` has them.
    pub mode: u32,
    pub size: u64,
    pub modified: crate::Time,
}

impl Look {
    /// The first frame of a stream has at most 4K.
    pub const LONGEST_PATH: usize = 3072;
}

impl Sight {
    pub const LARGEST: usize = 128 << 10;
}
