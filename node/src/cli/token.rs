//! Finding the user's bearer token, by the WLCG's discovery rules.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// The first of `BEARER_TOKEN`, the file `BEARER_TOKEN_FILE`, and `bt_uUID` in `XDG_RUNTIME_DIR` or else `/tmp`.
pub(super) fn discover() -> Result<Option<String>> {
    let uid = rustix::process::geteuid().as_raw();
    let clean = |text: String| {
        Some(text.trim().trim_start_matches('\u{feff}').to_owned()).filter(|token| !token.is_empty())
    };
    if let Some(token) = std::env::var("BEARER_TOKEN").ok().and_then(clean) {
        return Ok(Some(token));
    }
    let usual =
        std::env::var_os("XDG_RUNTIME_DIR").map_or("/tmp".into(), PathBuf::from).join(format!("bt_u{uid}"));
    // Anyone can make a file in /tmp, and would then choose whom this user acts as.
    let usual = Some(usual).filter(|path| path.symlink_metadata().is_ok_and(|file| file.uid() == uid));
    for path in std::env::var_os("BEARER_TOKEN_FILE")
        .map(PathBuf::from)
        .filter(|path| path.exists())
        .into_iter()
        .chain(usual)
    {
        let text = std::fs::read_to_string(&path)
            .with_context(|| format!("cannot read the token in {}", path.display()))?;
        if let Some(token) = clean(text) {
            return Ok(Some(token));
        }
    }
    Ok(None)
}
