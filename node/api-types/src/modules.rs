//! The JSON of the environment modules that sites share with portable jobs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ModulesView {
    /// The pools of this site and of its partners that share any.
    pub pools: Vec<PoolModules>,
    /// For an admin, the modules that this site's config selects and that it cannot share.
    pub withheld: Vec<Withheld>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PoolModules {
    pub site: String,
    pub pool: String,
    /// All that `module load` takes there.
    pub names: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Withheld {
    pub name: String,
    /// A folder that the module names, and that a job would not see.
    pub folder: String,
}
