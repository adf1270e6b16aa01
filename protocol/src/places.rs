//! The paths within an image at which a job has its own files, as a task of GA4GH TES has.

use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use crate::Invalid;
use crate::signed::require;

/// The job's working folder mirrors the root of its image: `/data/in` is `data/in` there, in its inputs and in its outputs.
/// A host shows the outermost folder on the way to each path that the image lacks or leaves empty. The lists differ in what it
/// does if there is no such folder.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Places {
    /// These cover the image's folders.
    pub folders: Vec<String>,
    /// These are left as the image has them.
    pub spare_folders: Vec<String>,
    /// These become links into the working folder.
    pub files: Vec<String>,
    /// The files that are the command's standard input, output and error.
    pub streams: [Option<String>; 3],
}

impl Places {
    pub const MOST: usize = 1024;
    /// What a sandbox provides itself.
    const CLOSED: [&str; 4] = ["/dev", "/proc", "/run/intertie", "/sys"];

    /// Says why a job cannot have files of its own at this path, if it cannot.
    pub fn check_path(path: &Path) -> Result<(), Invalid> {
        let (bytes, climbs) = (path.as_os_str().as_encoded_bytes(), |part| part == Component::ParentDir);
        require(
            path.is_absolute()
                && bytes.len() <= 2048
                && !bytes.contains(&0)
                && !path.components().any(climbs),
            "a path in an image must be absolute, without `..`, and have at most 2048 bytes",
        )?;
        require(
            !Self::CLOSED
                .iter()
                .any(|closed| path.starts_with(closed) || Path::new(closed).starts_with(path)),
            "a job's own files cannot cover / or /run, or lie in /dev, /proc, /run/intertie or /sys",
        )
    }

    pub(crate) fn check(&self) -> Result<(), Invalid> {
        let all = || self.folders.iter().chain(&self.spare_folders).chain(&self.files);
        require(all().count() <= Self::MOST, "a job has files at more than 1024 places of its image")?;
        all().chain(self.streams.iter().flatten()).try_for_each(|path| Self::check_path(path.as_ref()))
    }
}
