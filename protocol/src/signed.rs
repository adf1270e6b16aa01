//! The envelope around every document: tag, signer, key serial, body, signature.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::codec::{self, Malformed};
use crate::{Hash, SiteId};

const SIGNATURE: usize = Signature::BYTE_SIZE;

/// Something that can be signed.
pub trait Document: Serialize + DeserializeOwned {
    /// The document's kind and its first version. The tag is signed too, so a signature on one kind is worthless for
    /// another.
    const TAG: &'static str;

    /// Gives the oldest tag whose layout can hold this value, and the body in that layout.
    fn write(&self) -> (&'static str, Vec<u8>) {
        (Self::TAG, codec::encode(self))
    }

    /// Reads a body in the layout of any tag that this kind has ever had. Gives `None` for another tag.
    fn read(tag: &str, body: &[u8]) -> Option<Result<Self, Malformed>> {
        (tag == Self::TAG).then(|| codec::decode(body))
    }

    /// The rules that the type cannot express, such as sizes.
    fn check(&self) -> Result<(), Invalid> {
        Ok(())
    }
}

/// Why a document is not to be believed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub(crate) String);

pub(crate) fn require(holds: bool, otherwise: &str) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid(otherwise.to_owned())) }
}

/// A document with the bytes that were signed. Decoding one checks nothing: a [`crate::Keyring`] does.
pub struct Signed<T>(Arc<Envelope<T>>);

struct Envelope<T> {
    id: Hash,
    signer: [u8; 32],
    serial: u32,
    body: T,
    bytes: Box<[u8]>,
}

impl<T: Document> Signed<T> {
    pub(crate) fn new(body: T, signer: [u8; 32], serial: u32, key: &SigningKey) -> Self {
        let mut bytes = Self::bytes_to_sign(&body, signer, serial);
        let id = Hash::of(&bytes);
        bytes.extend(key.sign(&bytes).to_bytes());
        Self(Arc::new(Envelope { id, signer, serial, body, bytes: bytes.into() }))
    }

    pub(crate) fn bytes_to_sign(body: &T, signer: [u8; 32], serial: u32) -> Vec<u8> {
        let (tag, encoded) = body.write();
        [tag.as_bytes(), &[0], &signer, &serial.to_le_bytes(), &encoded].concat()
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, Malformed> {
        let signed = &bytes[..bytes.len().saturating_sub(SIGNATURE)];
        let read = || {
            let (tag, rest) = signed.split_at(signed.iter().position(|byte| *byte == 0)?);
            let (signer, rest) = rest[1..].split_first_chunk()?;
            let (serial, body) = rest.split_first_chunk()?;
            Some((*signer, u32::from_le_bytes(*serial), T::read(str::from_utf8(tag).ok()?, body)?))
        };
        let (signer, serial, body) =
            read().ok_or_else(|| Malformed(format!("expected a document of kind {}", T::TAG)))?;
        let body = body?;
        Ok(Self(Arc::new(Envelope { id: Hash::of(signed), signer, serial, body, bytes: bytes.into() })))
    }

    pub(crate) fn verify_with(&self, key: &VerifyingKey) -> Result<(), Invalid> {
        let (signed, signature) = self.0.bytes.split_at(self.0.bytes.len() - SIGNATURE);
        Signature::from_slice(signature)
            .and_then(|signature| key.verify_strict(signed, &signature))
            .map_err(|_| Invalid(format!("the signature on {} is wrong", T::TAG)))?;
        self.0.body.check()
    }

    /// Checks a document that its signer's own key signs: a key certificate or a charter.
    pub fn verify_root(&self) -> Result<(), Invalid> {
        require(self.0.serial == 0, "a root key must sign with serial 0")?;
        self.verify_with(&public_key(&self.0.signer)?)
    }
}

pub(crate) fn public_key(bytes: &[u8; 32]) -> Result<VerifyingKey, Invalid> {
    let key = VerifyingKey::from_bytes(bytes).ok().filter(|key| !key.is_weak());
    key.ok_or_else(|| Invalid("a public key is weak or not on the curve".into()))
}

impl<T> Signed<T> {
    pub fn id(&self) -> Hash {
        self.0.id
    }

    /// The site that claims to have signed.
    pub fn signer(&self) -> SiteId {
        SiteId(self.0.signer)
    }

    /// Which of the signer's working keys signed.
    pub fn key_serial(&self) -> u32 {
        self.0.serial
    }

    /// The signed bytes followed by the signature.
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl<T> Deref for Signed<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0.body
    }
}

impl<T> Clone for Signed<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> PartialEq for Signed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0.bytes == other.0.bytes
    }
}

impl<T> Eq for Signed<T> {}

impl<T: Document> fmt::Debug for Signed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", T::TAG, self.0.id)
    }
}

impl<T> Serialize for Signed<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => hex::serialize(&self.0.bytes, serializer),
            false => serializer.serialize_bytes(&self.0.bytes),
        }
    }
}

impl<'de, T: Document> Deserialize<'de> for Signed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = match deserializer.is_human_readable() {
            true => hex::deserialize(deserializer)?,
            false => serde_bytes::deserialize(deserializer)?,
        };
        Self::from_bytes(bytes).map_err(serde::de::Error::custom)
    }
}
