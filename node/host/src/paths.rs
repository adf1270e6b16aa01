//! Paths that users and jobs have chosen.

use std::path::{Component, Path, PathBuf};

/// Returns `path` without its `.` components, if it stays beneath the folder that it is relative to.
pub fn beneath(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// Returns enough of a name to recognise it in a note.
pub fn abridged(path: &Path) -> String {
    path.to_string_lossy().chars().take(100).collect()
}
