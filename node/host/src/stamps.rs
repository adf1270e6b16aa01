//! What a folder held at one moment, so that later changes to its files can be told.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The submit folder as it was at the submission, which decides what a result may replace.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Before {
    /// The files that were sent or named as outputs, each by [`Before::key`].
    pub stamps: BTreeMap<String, Stamp>,
    /// The inputs that the user has named.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// The script's own file, if it lies in the folder.
    pub script: Option<String>,
}

/// Tells whether a file has changed: its size, and the seconds and nanoseconds of its last write and of its last change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Stamp(pub u64, pub (i64, i64), pub (i64, i64));

impl Stamp {
    pub fn of(about: &Metadata) -> Self {
        Self(about.len(), (about.mtime(), about.mtime_nsec()), (about.ctime(), about.ctime_nsec()))
    }
}

impl Before {
    /// Returns the one spelling of a path, as the user gave it.
    pub fn key(path: &Path) -> String {
        let plain: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
        plain.to_string_lossy().into()
    }
}
