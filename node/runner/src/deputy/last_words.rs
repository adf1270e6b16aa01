//! Picks the line of a failed job's output that best says why it failed.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

/// Only this many bytes at the end of the output are looked at.
const TAIL: u64 = 4096;
/// The words that mark a line as telling of a failure. A script often prints some more after that line.
const SIGNS: [&str; 11] = [
    "aborted",
    "cannot",
    "denied",
    "error",
    "exception",
    "failed",
    "fatal",
    "killed",
    "no such",
    "not found",
    "segmentation",
];

/// The last line that speaks of a failure, or else the last of all. It is cut to a length that suits a listing.
pub fn cause(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL)))?;
    file.take(TAIL).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines = || text.lines().map(str::trim).filter(|line| !line.is_empty());
    // When a task has failed, srun's own line only repeats the status.
    let is_telling = |line: &&str| {
        SIGNS.iter().any(|sign| line.to_lowercase().contains(sign)) && !line.contains("Exited with exit code")
    };
    Ok(lines().rfind(is_telling).or(lines().next_back()).unwrap_or_default().chars().take(200).collect())
}
