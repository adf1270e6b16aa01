//! The JSON of trees, which are folders that jobs bring, and of the cache that holds them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TreeUploaded {
    /// The hash of its manifest.
    pub tree: String,
    /// The chunks that the site still lacks, as one bit for each piece, in hexadecimal. It is null once the tree is whole.
    pub wanted: Option<String>,
}

/// A folder that a job sees read-only.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct With {
    /// A tree that you have uploaded.
    pub tree: String,
    /// The absolute path where the job sees it.
    pub path: String,
}

/// A tree that a job has in place of its host's system.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewImage {
    pub tree: String,
    /// What `job show` calls it.
    pub name: String,
    /// The folder in which the command starts, if that is not the job's working folder.
    pub folder: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CacheView {
    /// What the whole cache may take.
    pub limit_bytes: u64,
    /// Your own trees, or for an admin all. The least recently used comes first.
    pub trees: Vec<TreeView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TreeView {
    pub id: String,
    /// The home site of the user whose job has brought it.
    pub site: String,
    pub user: String,
    /// A file that several trees share counts for each of them.
    pub bytes: u64,
    pub used: String,
    /// Whether a job needs it.
    pub in_use: bool,
    /// Whether all of it has arrived.
    pub whole: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Trimming {
    /// Trees are removed until those that you can see take no more than this.
    pub to_bytes: u64,
}

/// So often a tree is offered before its sender gives up. The site may ask again if a tree that it meant to copy from has been evicted.
pub const MOST_ROUNDS: usize = 4;
