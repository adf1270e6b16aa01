//! A proof is an empty file that a user's command leaves in the deputy's folder, under the hash of a mandate. Users can
//! make files there and the daemon cannot, so the file's owner shows who has submitted that mandate.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use intertie_protocol::Hash;
use rustix::fs::{AtFlags, FileType, statat, unlinkat};

pub(super) const FOLDER: &str = "proofs";

fn folder(site: &Path) -> PathBuf {
    site.join(super::service::FOLDER).join(FOLDER)
}

/// Leaves the proof for a mandate, and returns the proof's path.
pub fn leave(site: &Path, mandate: Hash) -> io::Result<PathBuf> {
    let path = folder(site).join(mandate.to_string());
    File::options().write(true).create_new(true).mode(0o600).open(&path).map(|_| path)
}

pub(crate) fn check(proofs: BorrowedFd, mandate: Hash, uid: u32) -> Result<()> {
    let proof = statat(proofs, mandate.to_string(), AtFlags::SYMLINK_NOFOLLOW);
    let is_users =
        proof.is_ok_and(|proof| proof.st_uid == uid && FileType::from_raw_mode(proof.st_mode).is_file());
    ensure!(is_users, "the deputy has no proof that this user has submitted the job");
    Ok(())
}

pub(crate) fn remove(proofs: BorrowedFd, mandate: Hash) -> io::Result<()> {
    Ok(unlinkat(proofs, mandate.to_string(), AtFlags::empty())?)
}
