//! What the daemon asks of the errand that reads and writes a task's files with its user's rights.

use std::path::PathBuf;

use intertie_protocol::Hash;
use serde::{Deserialize, Serialize};

use super::document::Output;

/// An errand that sends a tree has a socket for each round. It writes there what a command would post, and reads the answer.
#[derive(Serialize, Deserialize)]
pub(crate) enum Staging {
    /// Refuses what the user could not read or write. Each path to write comes with whether it is a folder. The answer says
    /// of each path to read whether that is one.
    Check { reads: Vec<PathBuf>, writes: Vec<(PathBuf, bool)> },
    /// The answer is an [`ImageFacts`].
    Find(ImageName),
    /// Sends the image if it still has this id. `most` bounds what its layers unpack to.
    SendImage { name: ImageName, id: Hash, most: u64 },
    /// Sends these paths, each to its place in the working folder.
    SendInputs(Vec<(PathBuf, PathBuf)>),
    /// Writes those that are local, from the archive that comes along. The answer is a list of [`Unwritten`].
    Write(Vec<Output>),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ImageName {
    pub(crate) typed: String,
    /// Whether the errand runs as the task's user, and so may show the credentials of its account.
    pub(crate) is_own: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ImageFacts {
    pub(crate) id: Hash,
    pub(crate) architecture: String,
    pub(crate) variables: Vec<(String, String)>,
    pub(crate) folder: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Unwritten {
    /// The position among those that [`super::outputs::find`] chooses.
    pub(crate) position: usize,
    pub(crate) why: String,
}
