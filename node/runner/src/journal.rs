//! The *journal* of a bundle, which takes the place of its contract's stdout. It is a stream of frames that only grows,
//! and it holds the claims and every member's outcome and files. `docs/reference/protocol.md` specifies it.
//!
//! The wrapper writes it. The bundle's home reads it with [`split`] and [`handed_back`], and trusts nothing in it.

pub(crate) mod frame;
mod reader;
#[cfg(test)]
mod tests;

pub use self::reader::{handed_back, split};

/// A host does not start a bundle whose output limit is below this many bytes, since the frames need room too.
pub const SMALLEST_LIMIT: u64 = 16 << 10;
