//! Finds the folders that a job has brought with `--with` or `--image`, so that its sandbox can show them.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use intertie_protocol::Extra;

use crate::order::{Order, Tree};
use crate::tree_archive;

/// The way from one folder to another. A sandbox may have no right to pass through the folders above both.
pub(super) fn way(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|(one, other)| one == other).count();
    from.components().skip(shared).map(|_| Component::ParentDir).chain(to.components().skip(shared)).collect()
}

/// Unpacks the tree if it has come as an archive.
pub(super) fn folder_of(tree: &Tree) -> Result<PathBuf> {
    let path = tree.path.canonicalize()?;
    if path.is_dir() {
        return Ok(path);
    }
    let folder = path.with_extension("");
    fs::create_dir(&folder)?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    tree_archive::read(&File::open(&path)?, |mut entry| {
        let place = folder.join(&entry.name);
        Ok(entry
            .first_name()?
            .map_or_else(|| entry.write(&place), |first| fs::hard_link(folder.join(first), &place))?)
    })?;
    Ok(folder)
}

/// A job's trees, each as it is reached from its scratch folder.
#[derive(Default)]
pub(super) struct Brought {
    /// Each with the path where the job sees it. An outer one comes first.
    pub(super) folders: Vec<(PathBuf, PathBuf)>,
    pub(super) image: Option<PathBuf>,
}

pub(super) fn find(order: &Order, scratch: &Path) -> Result<Brought> {
    let trees =
        order.trees.iter().map(|tree| Ok((tree.blob.hash, way(&scratch.canonicalize()?, &folder_of(tree)?))));
    let (trees, mut brought) = (trees.collect::<Result<Vec<_>>>()?, Brought::default());
    let source = |wanted| {
        ensure!(order.sandbox, "that takes a sandbox");
        Ok(trees.iter().find(|(hash, _)| *hash == wanted).context("the contract lacks one")?.1.clone())
    };
    for extra in &order.extras {
        if let Extra::With(mount) = extra {
            brought.folders.push((source(mount.tree)?, PathBuf::from(&mount.path)));
        }
    }
    brought.folders.sort_by(|one, other| one.1.cmp(&other.1));
    if let Some(image) = Extra::image(&order.extras) {
        ensure!(!order.forbids_images, "its admin has forbidden images");
        brought.image = Some(source(image.tree)?);
    }
    Ok(brought)
}
