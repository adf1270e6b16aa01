//! Which of a job's files its outputs select. An output is the name of a file or a folder, or a pattern for such names.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};
use intertie_host::paths::beneath;

/// The output that selects the whole working folder.
pub const EVERYTHING: &str = ".";
/// In an archive of results, the folder for what the job has written in its home folder.
pub(crate) const FROM_HOME: &str = ".intertie-home";
/// The most outputs that count as patterns. Any further patterns are taken as plain names, since each pattern is
/// tried on every file.
pub(crate) const MOST_PATTERNS: usize = 256;

pub struct Selection {
    /// Every output counts as a name too, since a file's name may hold `*` or `[`.
    names: BTreeSet<PathBuf>,
    patterns: Vec<(PathBuf, GlobMatcher)>,
}

pub fn is_pattern(output: &str) -> bool {
    output.contains(['*', '?', '[', '{'])
}

pub fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

impl Selection {
    pub fn new(outputs: &[String]) -> Self {
        let names: BTreeSet<_> = outputs.iter().filter_map(|name| beneath(Path::new(name))).collect();
        let pattern = |name: &PathBuf| {
            let text = name.to_str().filter(|text| is_pattern(text))?;
            let glob = GlobBuilder::new(text).literal_separator(true).build().ok()?;
            // A matcher cannot be built for a pattern of any size, and panics instead of saying so.
            (text.len() <= 1024).then(|| (name.clone(), glob.compile_matcher()))
        };
        let patterns = names.iter().filter_map(pattern).take(MOST_PATTERNS).collect();
        Self { names, patterns }
    }

    /// Returns the outputs as paths. The empty path stands for the whole folder.
    pub fn names(&self) -> &BTreeSet<PathBuf> {
        &self.names
    }

    pub(crate) fn has_pattern(&self, name: &Path) -> bool {
        self.patterns.iter().any(|(own, _)| own == name)
    }

    /// The outputs that match this very path as patterns.
    pub(crate) fn matching(&self, path: &Path) -> impl Iterator<Item = &Path> {
        self.patterns.iter().filter(move |(_, glob)| glob.is_match(path)).map(|(name, _)| name.as_path())
    }

    /// Whether an output is the path or a folder above it.
    pub fn covers(&self, path: &Path) -> bool {
        path.ancestors().any(|one| self.names.contains(one) || self.matching(one).next().is_some())
    }

    /// Whether the user has asked for each hidden part of the path by name, as a shell would demand of a pattern.
    pub fn names_hidden_parts(&self, path: &Path) -> bool {
        let hidden = |path: &Path| path.iter().filter(|part| is_hidden(part)).count();
        let is_spelled = |one: &Path| {
            self.names.contains(one) || self.matching(one).any(|pattern| hidden(pattern) == hidden(one))
        };
        let all = hidden(path);
        all == 0 || path.ancestors().take_while(|one| hidden(one) == all).any(is_spelled)
    }
}
