//! Names and identifiers.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::ParseError;

/// Digits in a format for people, such as JSON, and the bare bytes in any other.
mod hex_in_text {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(super) fn serialize<S: Serializer>(id: &[u8; 32], to: S) -> Result<S::Ok, S::Error> {
        if to.is_human_readable() { hex::serialize(id, to) } else { id.serialize(to) }
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<[u8; 32], D::Error> {
        if from.is_human_readable() { hex::deserialize(from) } else { Deserialize::deserialize(from) }
    }
}

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(#[serde(with = "hex_in_text")] pub [u8; 32]);

        impl $name {
            /// The first twelve hexadecimal digits, as tables and logs show it.
            pub fn short(&self) -> String {
                hex::encode(&self.0[..6])
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.short())
            }
        }

        impl FromStr for $name {
            type Err = ParseError;

            fn from_str(text: &str) -> Result<Self, ParseError> {
                hex::FromHex::from_hex(text)
                    .map(Self)
                    .map_err(|_| ParseError::new(text, "an id", "an id has 64 hexadecimal digits"))
            }
        }
    };
}

identifier! {
    /// A SHA-256 hash: the id of a document or of a file.
    Hash
}
identifier! {
    /// A site's root public key.
    SiteId
}
identifier! {
    /// A virtual organisation's public key.
    VoId
}
identifier! {
    /// A job, as its home site names it.
    JobId
}

impl Hash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

/// The label of a site, pool or VO: safe in a path, a terminal and a command line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    const LONGEST: usize = 63;

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// People type names in either case, so two that differ only in case are the same.
    pub fn matches(&self, text: &str) -> bool {
        self.0.eq_ignore_ascii_case(text.trim())
    }
}

impl TryFrom<String> for Name {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if text.len() <= Self::LONGEST
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(allowed)
        {
            Ok(Self(text))
        } else {
            let hint = "use up to 63 letters, digits, `-`, `_` and `.`, starting with a letter or digit";
            Err(ParseError::new(&text, "a name", hint))
        }
    }
}

impl FromStr for Name {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
