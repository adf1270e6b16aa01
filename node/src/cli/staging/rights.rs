//! Which paths a task may read and write: those that its user could, within its token's folder, and none of the site's own.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use intertie_runner::mandate::Mandate;
use rustix::fs::{Access, access};

pub(super) struct Rights {
    site: PathBuf,
    within: PathBuf,
}

fn require(path: &Path, mode: Access) -> std::io::Result<()> {
    Ok(access(path, if path.is_dir() { mode | Access::EXEC_OK } else { mode })?)
}

impl Rights {
    /// The site's path has no links.
    pub(super) fn new(site: &Path, mandate: Option<&Mandate>) -> Self {
        Self { site: site.into(), within: mandate.map_or(Path::new("/"), Mandate::folder).into() }
    }

    fn permit(&self, real: &Path) -> Result<()> {
        ensure!(
            real.starts_with(&self.within),
            "it leads out of {}, the folder of your token",
            self.within.display()
        );
        ensure!(!real.starts_with(&self.site), "it leads into the site's own folder");
        ensure!(!real.starts_with("/proc"), "it leads into /proc");
        ensure!(real.is_dir() || real.is_file() || !real.exists(), "it is neither a file nor a folder");
        Ok(())
    }

    /// Gives the path without links.
    pub(super) fn to_read(&self, path: &Path) -> Result<PathBuf> {
        let judge = || {
            // What is outside the token's folder must not show whether it exists.
            path.ancestors()
                .find_map(|above| above.canonicalize().ok())
                .map_or(Ok(()), |real| self.permit(&real))?;
            let real = path.canonicalize()?;
            self.permit(&real)?;
            require(&real, Access::READ_OK)?;
            anyhow::Ok(real)
        };
        judge().with_context(|| format!("cannot read {}", path.display()))
    }

    /// The same for a path that need not exist yet. A host names the files in a folder, so that cannot be the home folder.
    pub(super) fn to_write(&self, path: &Path, is_folder: bool) -> Result<PathBuf> {
        let judge = || {
            let there =
                path.ancestors().find(|above| above.symlink_metadata().is_ok()).unwrap_or(Path::new("/"));
            let (found, rest) = (there.canonicalize()?, path.strip_prefix(there)?);
            let real: PathBuf = found.components().chain(rest.components()).collect();
            self.permit(&real)?;
            require(&found, Access::WRITE_OK)?;
            if !found.is_dir() {
                ensure!(found == real && !is_folder, "{} is no folder", there.display());
                require(found.parent().unwrap_or(&found), Access::WRITE_OK)?;
            }
            ensure!(
                is_folder || !path.as_os_str().as_encoded_bytes().ends_with(b"/"),
                "it names a folder, and the output is a file"
            );
            if is_folder
                && std::env::home_dir()
                    .and_then(|home| home.canonicalize().ok())
                    .is_some_and(|home| home.starts_with(&real))
            {
                bail!("it is your home folder, or holds it; name a folder of the task's own");
            }
            Ok(real)
        };
        judge().with_context(|| format!("cannot write {}", path.display()))
    }
}
