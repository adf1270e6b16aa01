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
}

impl Task {
    const LARGEST: usize = 256 << 10;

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
