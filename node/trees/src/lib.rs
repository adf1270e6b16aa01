//! Folders that travel as chunks, and the cache that holds them.
//!
//! A *tree* is a folder that no job can change. Its *manifest* lists its entries, and cuts each file into *chunks* at
//! places that depend on the content, so that an insertion changes only the chunks around it. A site keeps each tree unpacked,
//! and has no second copy of the chunks: the manifests say where in those files each chunk is.
//!
//! A tree travels in the same way from a user's command to the daemon and from site to site. The sender gives the manifest, the
//! receiver takes what it can from the trees that it has of the same user, and the sender gives the chunks that are left.
//!
//! This crate is internal to Intertie, and its items may change in any release.

mod cache;
mod cutting;
mod describe;
mod draft;
mod manifest;
mod reuse;
mod send;
mod single;
#[cfg(test)]
mod tests;
mod twin;
mod wire;

pub use self::cache::{Cache, Held, Owner, Shelf};
pub use self::describe::{Described, Describer, Memo, describe};
pub use self::draft::{Arrival, Draft};
pub use self::send::{Changed, send_chunks};
pub use self::single::Pieces;
pub use self::twin::{copy_twin, link_twin};
pub use self::wire::{Wanted, Writer};

/// The names within a tree's folder in the cache: its files, its manifest, and the room that it takes.
pub const ROOT: &str = "root";
pub const MANIFEST: &str = "manifest";
const SIZE: &str = "size";

/// Checks a manifest as a receiver does, and gives the room that its tree takes.
pub fn measure(manifest: &[u8]) -> std::io::Result<u64> {
    manifest::Entries::new(manifest).measure()
}

/// The error for what a sender should not have sent. Trying again would not help.
fn invalid(why: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, why)
}
