//! Sends trees to the site: large inputs, the folders of `--with`, and images. It is told what a folder holds, and asks for the chunks that it lacks.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use intertie_api_types::cache::{self, MOST_ROUNDS, TreeUploaded};
use intertie_trees::{Changed, Described, Memo, Wanted, Writer, send_chunks};
use reqwest::blocking::Body;

use super::with::{Brought, With};
use crate::cli::client::Client;
use crate::cli::inputs::{self, Inputs};
use crate::cli::progress;

/// The folder in which the command remembers what it has hashed.
pub(super) fn memos() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("intertie/hashes"))
}

pub(in crate::cli) fn memo_of(folder: &Path) -> Option<Memo> {
    Some(Memo::of(&memos()?, folder))
}

pub(super) fn describe(client: &Client, folder: &Brought) -> Result<Described> {
    let (path, keys) = (&folder.paths[0], inputs::identities_in(&client.folder.keys()));
    let holds_keys = client.folder.keys().canonicalize().is_ok_and(|keys| keys.starts_with(path));
    ensure!(!holds_keys, "{} holds the site's keys; name only what the job needs", path.display());
    let inspect = |entry: &Path, about: &std::fs::Metadata| match keys.contains(&(about.dev(), about.ino())) {
        true => Err(io::Error::other("it holds the site's keys; name only what the job needs")),
        false => Ok(folder.takes(entry)),
    };
    intertie_trees::describe(path, memo_of(path).as_ref(), inspect)
        .with_context(|| format!("cannot send {}", path.display()))
}

/// Sends a whole folder, and gives the hash of its tree.
pub(super) fn upload(client: &Client, root: &Path, described: &Described) -> Result<String> {
    upload_from(client, |path| root.join(path), memo_of(root), described)
}

/// Sends a job's inputs, and gives the hash of their tree. `named` tells them from other sets of inputs of the same folder.
pub(super) fn upload_inputs(client: &Client, inputs: &Inputs, named: &Path) -> Result<String> {
    let memo = memo_of(named);
    let described = inputs.describe(memo.as_ref())?;
    upload_from(client, |place| inputs.locate(place), memo, &described).context("cannot send the inputs")
}

fn upload_from(
    client: &Client,
    locate: impl Fn(&Path) -> PathBuf + Sync,
    memo: Option<Memo>,
    described: &Described,
) -> Result<String> {
    let post = |body| client.upload(&["trees"], &[], Body::new(body));
    offer((post, client.url().is_some()), locate, memo, described)
}

/// `post` gives a body to the site's route for trees, and `compresses` says whether that crosses a network.
pub(in crate::cli) fn offer(
    (mut post, compresses): (impl FnMut(io::PipeReader) -> Result<TreeUploaded>, bool),
    locate: impl Fn(&Path) -> PathBuf + Sync,
    memo: Option<Memo>,
    described: &Described,
) -> Result<String> {
    let (manifest, mut wanted) = (described.manifest.path(), Wanted::default());
    for _ in 0..MOST_ROUNDS {
        let (reader, writer) = io::pipe()?;
        let send = || {
            let bar = progress::of_bytes("sending", if wanted.0.is_empty() { 0 } else { described.size });
            let mut to = Writer::new(io::BufWriter::with_capacity(64 << 10, writer), compresses)?;
            to.blocks(File::open(manifest)?)?;
            send_chunks((manifest, &locate), &wanted, &mut to, |bytes| bar.inc(bytes as u64))
        };
        let (answer, sent) = std::thread::scope(|scope| {
            let sending = scope.spawn(send);
            (post(reader), sending.join().expect("sending does not panic"))
        });
        match sent {
            Ok(Err(Changed(path))) => {
                memo.iter().for_each(Memo::forget);
                bail!("{} changed while it was sent; submit again", path.display())
            }
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error.into()),
            _ => {}
        }
        match answer? {
            TreeUploaded { tree, wanted: None } => return Ok(tree),
            TreeUploaded { wanted: Some(bits), .. } => wanted = Wanted(hex::decode(bits)?),
        }
    }
    bail!("the site keeps asking for more of it; submit again")
}

/// Where the job sees a folder that is this tree.
pub(super) fn mounts(folder: &Brought, tree: String) -> impl Iterator<Item = cache::With> {
    folder.paths.iter().map(move |path| cache::With { tree: tree.clone(), path: path.display().to_string() })
}

pub(super) fn send(client: &Client, with: &With) -> Result<Vec<cache::With>> {
    let mut all = Vec::new();
    for folder in &with.folders {
        let (root, described) = (&folder.paths[0], describe(client, folder)?);
        let tree =
            upload(client, root, &described).with_context(|| format!("cannot send {}", root.display()))?;
        all.extend(mounts(folder, tree));
    }
    Ok(all)
}
