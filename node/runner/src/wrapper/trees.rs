//! Finds the folders that a job has brought with `--with`, so that its sandbox can show them.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use intertie_protocol::Extra;

use super::inputs;
use crate::order::{Order, Tree};

/// The way from one folder to another. A sandbox may have no right to pass through the folders above both.
fn way(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|(one, other)| one == other).count();
    from.components().skip(shared).map(|_| Component::ParentDir).chain(to.components().skip(shared)).collect()
}

fn folder_of(tree: &Tree) -> Result<PathBuf> {
    let path = tree.path.canonicalize()?;
    if path.is_dir() {
        return Ok(path);
    }
    let folder = path.with_extension("");
    fs::create_dir(&folder)?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    inputs::unpack(&File::open(&path)?, &folder)?;
    Ok(folder)
}

/// Gives each folder as it is reached from `scratch`, with the path where the job sees it. An outer one comes first.
pub(super) fn find(order: &Order, scratch: &Path) -> Result<Vec<(PathBuf, PathBuf)>> {
    let folders =
        order.trees.iter().map(|tree| Ok((tree.blob.hash, way(&scratch.canonicalize()?, &folder_of(tree)?))));
    let (folders, mut shown) = (folders.collect::<Result<Vec<_>>>()?, Vec::new());
    for extra in &order.extras {
        if let Extra::With(mount) = extra {
            ensure!(order.sandbox, "that takes a sandbox");
            let (_, folder) =
                folders.iter().find(|(hash, _)| *hash == mount.tree).context("the contract lacks one")?;
            shown.push((folder.clone(), PathBuf::from(&mount.path)));
        }
    }
    shown.sort_by(|one, other| one.1.cmp(&other.1));
    Ok(shown)
}
