//! A site's folder, and where things are in it.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use intertie_host::files::SocketPath;
use rustix::process::geteuid;

const PACKAGED: &str = "/var/lib/intertie";

#[derive(Clone, Debug)]
pub(crate) struct Folder(PathBuf);

impl Folder {
    /// The package's site for its own user, and for anyone who has none of their own, unless they are to make or run one.
    pub(crate) fn usual(is_own: bool) -> Result<Self> {
        let (packaged, own) =
            (Self(PACKAGED.into()), std::env::home_dir().map(|home| home.join(".intertie")));
        let is_its_user = packaged.0.metadata().is_ok_and(|folder| folder.uid() == geteuid().as_raw());
        let is_its_guest =
            !is_own && packaged.keys().exists() && !own.as_ref().is_some_and(|own| own.exists());
        if is_its_user || is_its_guest {
            return Ok(packaged);
        }
        Self::new(&own.context("name the site's folder with --dir or INTERTIE_DIR")?)
    }

    pub(crate) fn start_command(&self) -> String {
        match self.0 == Path::new(PACKAGED) {
            true => "systemctl start intertie".into(),
            false => format!("intertie --dir {} serve", self.0.display()),
        }
    }

    pub(crate) fn tokens(&self) -> PathBuf {
        self.0.join("tokens.json")
    }

    /// Files that root made in it would be closed to the daemon.
    pub(crate) fn require_owner(&self) -> Result<()> {
        let owner = self.keys().metadata().or_else(|_| self.0.metadata()).map(|folder| folder.uid());
        let Some(uid) = owner.ok().filter(|uid| *uid != geteuid().as_raw()) else { return Ok(()) };
        let user =
            uzers::get_user_by_uid(uid).map_or(format!("'#{uid}'"), |user| user.name().display().to_string());
        bail!("{} belongs to the user {user}; run this as that user, with `sudo -u {user}`", self.0.display())
    }

    pub(crate) fn new(path: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(path).context("the site's folder needs a path")?))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn config(&self) -> PathBuf {
        self.0.join("site.toml")
    }

    pub(crate) fn store(&self) -> PathBuf {
        self.0.join("store")
    }

    pub(crate) fn archive(&self) -> PathBuf {
        self.0.join("archive")
    }

    pub(crate) fn clock(&self) -> PathBuf {
        self.0.join("clock")
    }

    pub(crate) fn keys(&self) -> PathBuf {
        self.0.join("keys")
    }

    pub(crate) fn socket(&self) -> io::Result<SocketPath> {
        SocketPath::new(&self.0, "api.sock")
    }

    pub(crate) fn require_site(&self) -> Result<()> {
        match self.keys().try_exists() {
            Ok(true) => Ok(()),
            Ok(false) => bail!(
                "there is no site in {}; make one with `intertie init NAME`, or name its folder with --dir or INTERTIE_DIR",
                self.0.display()
            ),
            Err(error) => bail!(
                "cannot open {}: {error}; its admin can let others through with `chmod o+x` on it and the folders above",
                self.0.display()
            ),
        }
    }

    /// Held for as long as the file is open.
    pub(crate) fn lock(&self) -> Result<File> {
        self.require_owner()?;
        let path = self.0.join("daemon.lock");
        let file = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .with_context(|| format!("cannot write {}", path.display()))?;
        // A process that the last daemon was just starting holds its files for a moment.
        let pause = || std::thread::sleep(std::time::Duration::from_millis(50));
        if (0..20).all(|_| file.try_lock().inspect_err(|_| pause()).is_err()) {
            bail!(
                "a daemon already serves {}; stop it first, or name another folder with --dir",
                self.0.display()
            );
        }
        Ok(file)
    }
}
