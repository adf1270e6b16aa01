//! A site's folder, and where things are in it.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

#[derive(Clone, Debug)]
pub(crate) struct Folder(PathBuf);

/// A path to the API's socket that is short however deep the folder is: an address holds only 107 bytes.
pub(crate) struct SocketPath {
    pub(crate) path: PathBuf,
    _folder: File,
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

pub(crate) fn make_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Makes a file's content or a folder's entries durable.
pub(crate) fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

impl Folder {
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
        // Other users may pass through the folder, but not list it.
        let folder = File::options().read(true).custom_flags(libc::O_PATH).open(&self.0)?;
        Ok(SocketPath {
            path: format!("/proc/self/fd/{}/api.sock", folder.as_raw_fd()).into(),
            _folder: folder,
        })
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
