//! The byte layout of everything signed, sent or stored. `docs/reference/protocol.md` specifies it without bincode.

use bincode::config::{self, Config};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most bytes in one encoded value, and so in one message.
pub const LARGEST: usize = 1 << 20;

/// Fixed-width integers give each value one encoding; without the limit, a length field could ask for any
/// amount of memory.
fn layout() -> impl Config {
    config::standard().with_little_endian().with_fixed_int_encoding().with_limit::<LARGEST>()
}

/// Bytes that are not a value of the expected type.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed bytes: {0}")]
pub struct Malformed(pub(crate) String);

pub fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, layout()).expect("every sequence here knows its length")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Malformed> {
    match bincode::serde::decode_from_slice(bytes, layout()) {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Ok((_, used)) => Err(Malformed(format!("{} bytes follow the value", bytes.len() - used))),
        Err(error) => Err(Malformed(error.to_string())),
    }
}
