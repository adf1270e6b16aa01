//! A job's command. It travels with the permit and stays out of the ledger.

use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Hash, Invalid, codec};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    /// Keeps a reader of the ledger from testing guesses against the hash.
    pub salt: [u8; 16],
    pub command: Vec<String>,
    pub env: Vec<(String, String)>,
    /// Files and folders beneath the working folder that go back home.
    pub outputs: Vec<String>,
    /// For each part of a job file, what `srun` starts. A plain command has none.
    pub parts: Vec<Ranks>,
    /// Whether the job sees no more of the machine than it was given.
    pub is_virtual: bool,
}

/// So many processes, with `cpus` each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks {
    pub count: u32,
    pub cpus: u32,
    /// Of the job's nodes. A job of one part has them all.
    pub nodes: u32,
}

impl Task {
    const LARGEST: usize = 256 << 10;
    pub const MOST_PARTS: usize = 128;

    pub fn hash(&self) -> Hash {
        Hash::of(&[b"intertie/task/1\0".as_slice(), &codec::encode(self)].concat())
    }

    pub fn check(&self) -> Result<(), Invalid> {
        require(self.command.first().is_some_and(|program| !program.is_empty()), "the command is empty")?;
        let size = codec::encode(self).len();
        require(
            size <= Self::LARGEST,
            "command, environment and output names exceed 256K; send a script instead",
        )?;
        let has_some = |part: &Ranks| part.count > 0 && part.cpus > 0 && part.nodes > 0;
        require(self.parts.iter().all(has_some), "a part of a job has no task, CPU or node")?;
        require(self.parts.len() <= Self::MOST_PARTS, "a job has more than 128 parts")?;
        let variables = self.env.iter().flat_map(|(name, value)| [name, value]);
        let mut texts = self.command.iter().chain(&self.outputs).chain(variables);
        require(texts.all(|text| !text.contains('\0')), "a command, variable or path holds a NUL byte")?;
        let named = |(name, _): &(String, String)| !name.is_empty() && !name.contains('=');
        require(self.env.iter().all(named), "a variable's name is empty or holds `=`")?;
        let beneath = |path: &String| {
            let plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            !path.is_empty() && Path::new(path).components().all(plain)
        };
        require(self.outputs.iter().all(beneath), "an output must be a relative path without `..`")
    }
}
