//! Finding the user's bearer token, by the WLCG's discovery rules.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

fn clean(text: &str) -> Option<String> {
    Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|token| !token.is_empty())
}

pub(super) fn from_variable(name: &str) -> Option<String> {
    clean(&std::env::var(name).ok()?)
}

pub(super) fn read(path: &Path) -> Result<Option<String>> {
    let text = std::fs::read_to_string(path);
    let token = clean(&text.with_context(|| format!("cannot read the token in {}", path.display()))?);
    let is_one_word = token.iter().all(|token| !token.contains(char::is_whitespace));
    ensure!(is_one_word, "{} holds more than a token; leave only the token in it", path.display());
    Ok(token)
}

/// The first of `BEARER_TOKEN`, the file `BEARER_TOKEN_FILE`, and `bt_uUID` in `XDG_RUNTIME_DIR` or else `/tmp`.
pub(super) fn discover() -> Result<Option<String>> {
    if let Some(token) = from_variable("BEARER_TOKEN") {
        return Ok(Some(token));
    }
    let uid = rustix::process::geteuid().as_raw();
    let usual =
        std::env::var_os("XDG_RUNTIME_DIR").map_or("/tmp".into(), PathBuf::from).join(format!("bt_u{uid}"));
    // Anyone can make a file in /tmp, and would then choose whom this user acts as.
    let usual = Some(usual).filter(|path| path.symlink_metadata().is_ok_and(|file| file.uid() == uid));
    let named = std::env::var_os("BEARER_TOKEN_FILE").map(PathBuf::from).filter(|path| path.exists());
    named.into_iter().chain(usual).find_map(|path| read(&path).transpose()).transpose()
}
