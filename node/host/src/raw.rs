//! Names and values of the operating system, in a form that JSON can hold.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use serde::{Deserialize, Serialize};

/// Bytes that are usually text, as paths and variables are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged)]
pub enum Raw {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<OsString> for Raw {
    fn from(text: OsString) -> Self {
        text.into_string().map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::Text)
    }
}

impl Raw {
    pub fn as_os_str(&self) -> &std::ffi::OsStr {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Bytes(bytes) => OsStrExt::from_bytes(bytes),
        }
    }
}
