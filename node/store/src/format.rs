//! The bytes of a stored record, in every format that a release has written.
//!
//! Each format has its own types, which never change once it is released. A later format defines only the types that
//! differ, and `From` upgrades the format before it. `current` converts between the newest format and the types that
//! the core computes with, so a new field in the core does not compile until a format holds it.

mod current;
mod layout;
mod mirror;
mod v1;
mod v1_json;
mod v2;

use anyhow::{Result, bail};
use intertie_core::Record;
use intertie_protocol::codec;

use self::mirror::Mirror;

/// The format that this release writes.
pub(super) const NEWEST: u32 = 2;
/// A record begins with a byte that is this number plus its format. A record of format 1 has no such byte. It begins
/// with the index of its variant as a little-endian `u32`, whose first byte is always lower.
const VERSIONED: u8 = 128;

pub fn encode(record: &Record) -> Vec<u8> {
    codec::encode(&(VERSIONED + NEWEST as u8, v2::Record::of(record)))
}

/// Reads a record of any format.
pub fn decode(bytes: &[u8]) -> Result<Record> {
    let (format, body) = match bytes {
        [first, body @ ..] if *first >= VERSIONED => (first - VERSIONED, body),
        _ => (1, bytes),
    };
    let record: v2::Record = match format {
        1 => codec::decode::<v1::Record>(body)?.into(),
        2 => codec::decode(body)?,
        _ => bail!("a record has format {format}, and this Intertie reads up to {NEWEST}"),
    };
    Ok(record.into_core())
}

/// Reads a line of an `intertie-backup/1` file, which is a record of format 1 as JSON.
pub(super) fn decode_json(line: &str) -> Result<Record> {
    Ok(v2::Record::from(serde_json::from_str::<v1::Record>(line)?).into_core())
}

#[cfg(test)]
pub(crate) mod tests;
