//! Root keys, the working keys that they certify, and the keyring that checks signatures.

use std::collections::BTreeMap;

use ed25519_dalek::{SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};

use crate::signed::{public_key, require};
use crate::{Document, Invalid, Name, Signed, SiteId, Time};

/// A root key's statement of the site's name and of one working key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certificate {
    pub name: Name,
    /// Counts from 1; serial 0 is the root key itself.
    pub serial: u32,
    pub key: [u8; 32],
    pub issued: Time,
}

impl Certificate {
    /// That a site can have, so that all of them fit in one message.
    pub const MOST: usize = 256;
}

impl Document for Certificate {
    const TAG: &'static str = "intertie/certificate/1";

    fn check(&self) -> Result<(), Invalid> {
        require(self.serial > 0, "a working key's serial counts from 1")
    }
}

/// A root key's statement that others may hold the site's working keys up to this serial.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    pub serial: u32,
    pub issued: Time,
}

impl Document for Revocation {
    const TAG: &'static str = "intertie/revocation/1";
}

/// The secret key whose public half is a site's or a VO's id.
pub struct RootKey(SigningKey);

impl RootKey {
    pub fn from_secret(secret: &[u8; 32]) -> Self {
        Self(SigningKey::from_bytes(secret))
    }

    pub fn sign<T: Document>(&self, body: T) -> Signed<T> {
        Signed::new(body, self.0.verifying_key().to_bytes(), 0, &self.0)
    }

    pub fn public(&self) -> [u8; 32] {
        self.0.verifying_key().to_bytes()
    }

    /// Makes `secret` the site's working key of that serial number.
    pub fn certify(&self, name: Name, serial: u32, secret: &[u8; 32], issued: Time) -> WorkingKey {
        let key = SigningKey::from_bytes(secret);
        let certificate =
            self.sign(Certificate { name, serial, key: key.verifying_key().to_bytes(), issued });
        WorkingKey { key, certificate }
    }
}

/// The key that signs a site's daily business.
#[derive(Clone)]
pub struct WorkingKey {
    key: SigningKey,
    certificate: Signed<Certificate>,
}

impl WorkingKey {
    pub fn new(secret: &[u8; 32], certificate: Signed<Certificate>) -> Result<Self, Invalid> {
        let key = SigningKey::from_bytes(secret);
        certificate.verify_root()?;
        require(certificate.key == key.verifying_key().to_bytes(), "the certificate is for another key")?;
        Ok(Self { key, certificate })
    }

    /// For the transport, which proves the same key to the other end.
    pub fn secret(&self) -> [u8; 32] {
        self.key.to_bytes()
    }

    pub fn site(&self) -> SiteId {
        self.certificate.signer()
    }

    pub fn certificate(&self) -> &Signed<Certificate> {
        &self.certificate
    }

    pub fn sign<T: Document>(&self, body: T) -> Signed<T> {
        Signed::new(body, self.site().0, self.certificate.serial, &self.key)
    }
}

/// The checked certificates of some sites.
#[derive(Clone, Default)]
pub struct Keyring(BTreeMap<(SiteId, u32), (Signed<Certificate>, VerifyingKey)>);

impl Keyring {
    pub fn add(&mut self, certificate: &Signed<Certificate>) -> Result<(), Invalid> {
        let place = (certificate.signer(), certificate.serial);
        if let Some((known, _)) = self.0.get(&place) {
            return require(known == certificate, "two certificates have the same serial");
        }
        certificate.verify_root()?;
        self.0.insert(place, (certificate.clone(), public_key(&certificate.key)?));
        Ok(())
    }

    /// A site's certificates, oldest first.
    pub fn certificates(&self, site: SiteId) -> impl DoubleEndedIterator<Item = &Signed<Certificate>> {
        self.0.range((site, 0)..=(site, u32::MAX)).map(|(_, (certificate, _))| certificate)
    }

    pub fn name(&self, site: SiteId) -> Option<&Name> {
        self.certificates(site).next_back().map(|certificate| &certificate.name)
    }

    /// Checks that `signer` signed the document, and that it is well-formed.
    pub fn verify<T: Document>(&self, document: &Signed<T>, signer: SiteId) -> Result<(), Invalid> {
        if document.signer() != signer {
            return Err(Invalid(format!("{} is signed by the wrong site", T::TAG)));
        }
        match self.0.get(&(signer, document.key_serial())) {
            Some((_, key)) => document.verify_with(key),
            None => Err(Invalid(format!("no certificate covers the key that signed {}", T::TAG))),
        }
    }
}
