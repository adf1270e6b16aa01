//! A site's folder: where things are in it, and its keys.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use intertie_protocol::{Charter, Name, RootKey, Signed, Time, WorkingKey};

use crate::site::Identity;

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
        if file.try_lock().is_err() {
            bail!(
                "a daemon already serves {}; stop it first, or name another folder with --dir",
                self.0.display()
            );
        }
        Ok(file)
    }

    pub(crate) fn create_identity(&self, name: &Name, now: Time) -> Result<Identity> {
        let (root, working, vo) = (random(), random(), random());
        let key = RootKey::from_secret(&root).certify(name.clone(), 1, &working, now);
        let charter = RootKey::from_secret(&vo).sign(Charter::of_site(name.clone(), key.site(), now));
        let files: [(_, &[u8]); 5] = [
            ("root.key", &root),
            ("working.key", &working),
            ("vo.key", &vo),
            ("certificate", key.certificate().bytes()),
            ("charter", charter.bytes()),
        ];
        make_private(&self.keys())?;
        for (name, bytes) in files {
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(self.keys().join(name))?;
            writeln!(file, "{}", hex::encode(bytes))?;
            file.sync_all()?;
        }
        sync(&self.keys())?;
        Ok(Identity { key, charter, vo_secret: vo })
    }

    /// Does not need the root key.
    pub(crate) fn identity(&self) -> Result<Identity> {
        let read = |name: &str| -> Result<Vec<u8>> {
            let text = fs::read_to_string(self.keys().join(name)).with_context(|| name.to_owned())?;
            hex::decode(text.trim()).with_context(|| name.to_owned())
        };
        let load = || -> Result<Identity> {
            let secret = read("working.key")?.try_into().ok().context("working.key is not 32 bytes")?;
            let key = WorkingKey::new(&secret, Signed::from_bytes(read("certificate")?)?)?;
            let charter = Signed::<Charter>::from_bytes(read("charter")?)?;
            charter.verify_root()?;
            let vo_secret = read("vo.key")?.try_into().ok().context("vo.key is not 32 bytes")?;
            Ok(Identity { key, charter, vo_secret })
        };
        load().with_context(|| {
            format!("the keys in {} cannot be used; restore them from a copy", self.keys().display())
        })
    }
}
