//! What every part of an Intertie site needs from its machine: the time, room on a disk, files, paths and
//! random bytes.
//!
//! This crate is internal to Intertie, and its items may change in any release.

pub mod clock;
pub mod disk;
pub mod files;
pub mod holes;
pub mod paths;
pub mod raw;
pub mod shebang;
pub mod stamps;

/// Returns bytes from the kernel's generator, which are fit for keys.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}
