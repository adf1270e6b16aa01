//! A *bundle* is several tasks of one array that run one after another under one contract, in one sandbox.

use serde::{Deserialize, Serialize};

use crate::signed::{Invalid, require};
use crate::time::Span;

/// What sets the tasks of a bundle apart. All else about them is in the [`Task`](crate::Task) that carries this.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle {
    /// The time limit of each member.
    pub limit: Span,
    /// No member starts later than this after the first. The host hands back those that are left.
    pub slice: Span,
    /// The names of the variables for which each member has a value of its own.
    pub variables: Vec<String>,
    pub members: Vec<Member>,
}

/// One task of a bundle.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// One value for each of the bundle's variables. These replace any other variable of the same name.
    pub values: Vec<String>,
    /// The member's command, if it is not that of the task which carries the bundle.
    pub command: Option<Vec<String>>,
}

impl Bundle {
    pub const MOST_MEMBERS: usize = 4096;

    pub(crate) fn check(&self) -> Result<(), Invalid> {
        require((1..=Self::MOST_MEMBERS).contains(&self.members.len()), "a bundle has 1 to 4096 members")?;
        let is_name = |name: &String| !name.is_empty() && !name.contains(['=', '\0']);
        require(self.variables.iter().all(is_name), "a variable has no name, or holds a NUL byte")?;
        let is_sound = |Member { values, command }: &Member| {
            values.len() == self.variables.len()
                && values.iter().chain(command.iter().flatten()).all(|text| !text.contains('\0'))
                && command.iter().all(|words| words.first().is_some_and(|program| !program.is_empty()))
        };
        require(self.members.iter().all(is_sound), "a member of a bundle is malformed")
    }
}
