//! The errand that reads and writes the files of a task of GA4GH TES, and pulls its images. It has become the task's user by now.

mod rights;
mod writing;

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use intertie_api_types::cache::TreeUploaded;
use intertie_images::{Image, Origin};
use intertie_runner::mandate::Mandate;
use intertie_trees::{Described, Memo};
use serde_json::{Value, json};
use uzers::os::unix::UserExt;
use walkdir::WalkDir;

use self::rights::Rights;
use super::inputs::{Inputs, MOST_FILES};
use super::submit::trees;
use crate::tes::staging::{ImageFacts, ImageName, Staging};

pub fn stage(request: Value, site: &Path, mandate: Option<&Mandate>, files: Vec<File>) -> Result<Value> {
    let (rights, request) = (Rights::new(site, mandate), serde_json::from_value(request)?);
    let is_own = match &request {
        Staging::Find(name) | Staging::SendImage { name, .. } => name.is_own,
        _ => true,
    };
    if let Some(user) = uzers::get_user_by_uid(rustix::process::geteuid().as_raw()).filter(|_| is_own) {
        #[allow(unsafe_code)]
        // SAFETY: this process has no other thread yet.
        unsafe {
            std::env::set_var("HOME", user.home_dir());
        }
    }
    Ok(match request {
        Staging::Check { reads, writes } => {
            writes.iter().try_for_each(|(path, is_folder)| rights.to_write(path, *is_folder).map(drop))?;
            json!(reads.iter().map(|path| Ok(rights.to_read(path)?.is_dir())).collect::<Result<Vec<_>>>()?)
        }
        Staging::Find(name) => {
            let Image { id, architecture, settings, .. } = find(&name, &rights)?;
            let variables = settings.variables().map(|(name, value)| (name.into(), value.into())).collect();
            json!(ImageFacts { id, architecture, variables, folder: settings.folder().map(Into::into) })
        }
        Staging::SendImage { name, id, most } => {
            let (image, scratch) =
                (find(&name, &rights)?, tempfile::Builder::new().prefix("intertie-image-").tempdir()?);
            ensure!(image.id == id, "it has been replaced while it was pulled");
            let root = image.unpack(scratch.path(), most, |_| ())?;
            let described = intertie_trees::describe(&root, None, |_, _| Ok(true))?;
            json!(send(files, |place| root.join(place), None, &described)?)
        }
        Staging::SendInputs(named) => {
            let inputs = gather(&named, &rights)?;
            // Tasks that share their largest input are spared hashing it again.
            let largest =
                inputs.files.values().max_by_key(|(_, about)| about.len()).filter(|_| inputs.is_tree());
            let memo = largest.and_then(|(source, _)| trees::memo_of(source));
            let described = inputs.describe(memo.as_ref())?;
            json!(send(files, |place| inputs.locate(place), memo, &described)?)
        }
        Staging::Write(outputs) => {
            json!(writing::write(&outputs, files.first().context("the results are missing")?, &rights)?)
        }
    })
}

fn find(name: &ImageName, rights: &Rights) -> Result<Image> {
    if let Origin::Path(path) = Origin::of(&name.typed)? {
        ensure!(name.is_own, "only a task that may use its user's files can have an image in one");
        for entry in WalkDir::new(rights.to_read(&path)?).follow_links(true).max_depth(3) {
            rights.to_read(entry?.path())?;
        }
    }
    Image::find(&name.typed)
}

/// Links are followed, since what they lead to would not be at the host.
fn gather(named: &[(PathBuf, PathBuf)], rights: &Rights) -> Result<Inputs> {
    let mut inputs = Inputs::default();
    for (top, place) in named {
        for entry in WalkDir::new(top).follow_links(true) {
            let entry = entry.map_err(|error| anyhow!("cannot read {}: {error}", top.display()))?;
            let (real, within) = (rights.to_read(entry.path())?, entry.path().strip_prefix(top)?);
            let about = real.metadata()?;
            inputs.files.insert(place.components().chain(within.components()).collect(), (real, about));
            ensure!(inputs.files.len() <= MOST_FILES, "there are more than {MOST_FILES} input files");
        }
    }
    Ok(inputs)
}

fn send(
    rounds: Vec<File>,
    locate: impl Fn(&Path) -> PathBuf + Sync,
    memo: Option<Memo>,
    described: &Described,
) -> Result<String> {
    let mut rounds = rounds.into_iter().map(OwnedFd::from).map(UnixStream::from);
    let post = |mut body: io::PipeReader| {
        let mut daemon = rounds.next().context("the site takes no further round")?;
        // If the site has stopped reading, its answer says why.
        io::copy(&mut body, &mut daemon).and_then(|_| daemon.shutdown(Shutdown::Write)).ok();
        let answer = serde_json::Deserializer::from_reader(io::BufReader::new(daemon)).into_iter().next();
        let answer: Result<TreeUploaded, String> = answer.context("the site has not answered")??;
        answer.map_err(anyhow::Error::msg)
    };
    trees::offer((post, false), locate, memo, described)
}
