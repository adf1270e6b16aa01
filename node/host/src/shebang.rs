//! The first line of a script, which names its interpreter.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

/// Reads a script's first line as Linux does.
pub fn interpreter(script: &[u8]) -> Option<Vec<OsString>> {
    let line = script.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?.trim_ascii();
    let words = line.splitn(2, u8::is_ascii_whitespace).map(<[u8]>::trim_ascii);
    Some(words.map(|word| OsString::from_vec(word.into())).collect())
}

/// Returns the words that tell a user that this interpreter was missing.
pub fn lacks_interpreter(program: &Path) -> String {
    format!(
        "the script's first line names the interpreter {}, which does not exist where the job ran",
        crate::paths::abridged(program)
    )
}
