//! Checks of the store, archives and restarts.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct StoreView {
    pub sound: bool,
    pub records: u64,
    pub commits: u64,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewArchive {
    pub before: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ArchiveView {
    pub file: Option<String>,
    pub contracts: u64,
    pub jobs: u64,
    pub held_back: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Restart {
    #[serde(default)]
    pub take_clock: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Restarting {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Imported {
    pub contracts: u64,
}
