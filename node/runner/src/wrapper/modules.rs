//! Gives a job the command `module` of its host's Lmod or Environment Modules.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::order::ModuleSystem;

/// Where scripts look for the file that defines the command.
pub(super) const PLACES: [&str; 3] =
    ["/etc/profile.d/modules.sh", "/etc/profile.d/lmod.sh", "/etc/profile.d/z00_lmod.sh"];
const FILE: &str = "modules.sh";

/// The words that `ml` passes on to `module`. Any other word is the name of a module to load.
pub const VERBS: &str = "add|apropos|av|avail|del|display|help|is-avail|is-loaded|keyword|list|load|overview|purge|refresh|reload|\
    reset|restore|rm|save|savelist|search|show|spider|swap|switch|try-add|try-load|unload|unuse|update|use|whatis";

/// Both systems print the commands that a shell must run.
const FUNCTIONS: &str = r#"
module() { eval "$("$INTERTIE_MODULE_COMMAND" sh "$@" || echo false)"; }
ml() {
    case "${1-list}" in
    VERBS) module "${@:-list}" ;;
    *) module load "$@" ;;
    esac
}
"#;

/// What a job with modules gets besides.
#[derive(Default)]
pub(super) struct Prepared {
    pub(super) variables: Vec<(String, String)>,
    /// For a sandbox: the host's folders, and each file of the scratch folder with its place.
    pub(super) folders: Vec<PathBuf>,
    pub(super) files: Vec<(PathBuf, PathBuf)>,
}

pub(super) fn prepare(system: &ModuleSystem, scratch: &Path, is_sandboxed: bool) -> io::Result<Prepared> {
    let ModuleSystem { command, paths, folders } = system;
    for needed in paths.iter().chain(folders).chain([command]) {
        needed.metadata().map_err(|error| io::Error::other(format!("{}: {error}", needed.display())))?;
    }
    fs::write(scratch.join(FILE), FUNCTIONS.replace("VERBS", VERBS))?;
    let text = |path: &Path| path.display().to_string();
    let variables = [
        // bash reads this file before it runs a script.
        ("BASH_ENV", if is_sandboxed { PLACES[0].into() } else { text(&scratch.join(FILE)) }),
        ("INTERTIE_MODULE_COMMAND", text(command)),
        ("MODULEPATH", paths.iter().map(|path| text(path)).collect::<Vec<_>>().join(":")),
        // A cache could name modules that are not shared.
        ("LMOD_IGNORE_CACHE", "1".into()),
    ];
    Ok(Prepared {
        variables: variables.map(|(name, value)| (name.into(), value)).into(),
        folders: paths.iter().chain(folders).cloned().collect(),
        files: PLACES.map(|place| (FILE.into(), place.into())).into(),
    })
}
