//! The files under `keys/`. Each has hexadecimal digits, one value a line.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use intertie_core::Identity;
use intertie_host::files::{make_private, replace};
use intertie_host::random;
use intertie_protocol::{Certificate, Charter, Keyring, Name, Revocation, RootKey, Signed, Time, WorkingKey};

use crate::folder::Folder;

fn read(path: &Path) -> Result<Vec<Vec<u8>>> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let values =
        text.trim_start_matches('\u{feff}').split_whitespace().map(hex::decode).collect::<Result<_, _>>();
    values.with_context(|| format!("{} is not hexadecimal", path.display()))
}

fn read_secret(path: &Path) -> Result<[u8; 32]> {
    read(path)?
        .concat()
        .try_into()
        .ok()
        .with_context(|| format!("{} is not a key of 32 bytes", path.display()))
}

impl Folder {
    fn write_key(&self, name: &str, values: &[&[u8]]) -> Result<()> {
        let lines: String = values.iter().map(|value| hex::encode(value) + "\n").collect();
        Ok(replace(&self.keys().join(name), lines.as_bytes())?)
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
        files.into_iter().try_for_each(|(name, bytes)| self.write_key(name, &[bytes]))?;
        self.identity()
    }

    /// Oldest first.
    fn certificates(&self) -> Result<Vec<Signed<Certificate>>> {
        let all = read(&self.keys().join("certificate"))?.into_iter().map(Signed::from_bytes);
        let (all, mut keys) = (all.collect::<Result<Vec<_>, _>>()?, Keyring::default());
        all.iter().try_for_each(|certificate| keys.add(certificate))?;
        Ok(keys.certificates(all.first().context("`certificate` is empty")?.signer()).cloned().collect())
    }

    /// Does not need the root key.
    pub(crate) fn identity(&self) -> Result<Identity> {
        let load = || -> Result<Identity> {
            let (secret, mut earlier) =
                (read_secret(&self.keys().join("working.key"))?, self.certificates()?);
            let key =
                earlier.iter().find_map(|certificate| WorkingKey::new(&secret, certificate.clone()).ok());
            let key = key.context("no certificate is for working.key")?;
            // A later one is from a rotation that was cut short.
            earlier.retain(|certificate| certificate.serial < key.certificate().serial);
            let charter = Signed::<Charter>::from_bytes(read(&self.keys().join("charter"))?.concat())?;
            charter.verify_root()?;
            let path = Some(self.keys().join("revocation")).filter(|path| path.exists());
            let revocation = path
                .map(|path| anyhow::Ok(Signed::<Revocation>::from_bytes(read(&path)?.concat())?))
                .transpose()?;
            revocation.iter().try_for_each(Signed::verify_root)?;
            let is_past = |one: &Signed<Revocation>| {
                one.signer() == key.site() && one.serial < key.certificate().serial
            };
            ensure!(revocation.iter().all(is_past), "working.key has been revoked");
            Ok(Identity {
                key,
                charter,
                vo_secret: read_secret(&self.keys().join("vo.key"))?,
                earlier,
                revocation,
            })
        };
        load().with_context(|| {
            format!("the keys in {} cannot be used; restore them from a copy", self.keys().display())
        })
    }

    /// Returns the new working key's serial. It does not need the old one.
    pub(crate) fn replace_key(&self, root: Option<&Path>, revokes: bool, now: Time) -> Result<u32> {
        let (own, mut all) = (self.keys().join("root.key"), self.certificates()?);
        let secret = read_secret(root.unwrap_or(&own))
            .context("this needs the root key; name its file with --root")?;
        let (root, last, secret) = (RootKey::from_secret(&secret), all[all.len() - 1].clone(), random());
        ensure!(root.public() == last.signer().0, "that is not the root key of the site {}", last.name);
        ensure!(
            all.len() < Certificate::MOST,
            "a site can have {} working keys, and this has had them all",
            Certificate::MOST
        );
        // By the site's age, so that an old copy of the keys does not give a serial for the second time.
        let age = u32::try_from((now - all[0].issued).0 / 1000).unwrap_or(u32::MAX);
        let serial = last.serial.saturating_add(1).max(age);
        all.push(root.certify(last.name.clone(), serial, &secret, now).certificate().clone());
        let write = || {
            self.write_key("certificate", &all.iter().map(Signed::bytes).collect::<Vec<_>>())?;
            self.write_key("working.key", &[&secret])?;
            let revocation = revokes.then(|| root.sign(Revocation { serial: serial - 1, issued: now }));
            revocation.iter().try_for_each(|revocation| self.write_key("revocation", &[revocation.bytes()]))
        };
        write().with_context(|| format!("cannot write in {}", self.keys().display())).map(|()| serial)
    }
}

/// Returns the working key of the site in that folder.
pub fn key_in(folder: &Path) -> Result<WorkingKey> {
    Ok(Folder::new(folder)?.identity()?.key)
}
