//! A job's `--image`: what it makes of the job, and sending it unless the site has it.

use std::fs;

use anyhow::{Context, Result, ensure};
use intertie_api_types::cache::{NewImage, TreeUploaded};
use intertie_images::Image;
use intertie_protocol::Name;

use super::{Jobs, trees};
use crate::cli::client::Client;
use crate::cli::progress;

pub(super) struct Chosen {
    typed: String,
    image: Image,
    pub(super) architecture: Name,
    /// The words that go before the user's own, and those that stand in for them if there are none.
    entry_point: Vec<String>,
    usual_words: Vec<String>,
    starts_in_own_folder: bool,
}

impl Chosen {
    pub(super) fn by(jobs: &Jobs) -> Result<Option<Self>> {
        let choose = |typed: &String| {
            let (image, asked) = (Image::find(typed)?, &jobs.asked);
            // A job file says by itself what runs.
            let is_command = jobs.origin == super::Origin::Command;
            let mut entry_point: Vec<String> =
                if is_command && !asked.no_entrypoint { image.settings.entry_point().into() } else { vec![] };
            let has_no_words = is_command && jobs.words.is_empty();
            let usual_words = if has_no_words { image.settings.command().into() } else { vec![] };
            ensure!(
                !has_no_words || entry_point.len() + usual_words.len() > 0,
                "it has no command of its own; give one after `--`"
            );
            // Relative paths to the job's own files must work, and only its own folder can be written.
            let has_files = asked.portable
                || !(asked.input.is_empty()
                    && asked.output.is_empty()
                    && asked.with.is_empty()
                    && asked.input_from.is_empty());
            let (architecture, starts_in_own_folder) =
                (image.architecture.parse()?, has_no_words || is_command && !has_files);
            // A relative entry point is meant from the image's own folder.
            if let Some(program) =
                entry_point.first_mut().filter(|program| program.contains('/') && !program.starts_with('/'))
            {
                *program = format!("{}/{program}", image.settings.folder().unwrap_or_default());
            }
            Ok(Self {
                typed: typed.clone(),
                image,
                architecture,
                entry_point,
                usual_words,
                starts_in_own_folder,
            })
        };
        jobs.asked
            .image
            .as_ref()
            .map(|typed| choose(typed).with_context(|| format!("--image {typed}")))
            .transpose()
    }

    /// The job has a home folder and a temporary folder of its own, which it can write in.
    pub(super) fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.image.settings.variables().filter(|(name, _)| !["HOME", "TMPDIR"].contains(name))
    }

    /// Completes a command that ends with so many words of the user's.
    pub(super) fn complete(&self, command: &mut Vec<String>, typed_words: usize) {
        let at = command.len() - typed_words;
        command.splice(at..at, self.entry_point.iter().chain(&self.usual_words).cloned());
    }

    /// Less than the image takes once it is unpacked, for a dry run.
    pub(super) fn least_bytes(&self) -> u64 {
        self.image.stored_bytes
    }

    pub(super) fn as_tree(&self, tree: String) -> NewImage {
        let folder = self.image.settings.folder().filter(|_| self.starts_in_own_folder).map(Into::into);
        NewImage { tree, name: format!("{} (sha256:{})", self.typed, self.image.id), folder }
    }

    /// The layers are read only if the site lacks the tree that they made when this user last sent them.
    pub(super) fn send(&self, client: &Client, input_limit: u64) -> Result<NewImage> {
        let memo = trees::memos().map(|memos| memos.join(format!("image-{}", self.image.id)));
        let known = memo.as_ref().and_then(|memo| fs::read_to_string(memo).ok());
        if let Some(kept) =
            known.and_then(|tree| client.post::<TreeUploaded>(&["trees", &tree, "renew"], &()).ok())
        {
            return Ok(self.as_tree(kept.tree));
        }
        let send = || {
            let scratch = tempfile::Builder::new().prefix("intertie-image-").tempdir()?;
            let bar = progress::of_bytes("unpacking", self.image.stored_bytes);
            let root = self
                .image
                .unpack(scratch.path(), input_limit.saturating_mul(2), |bytes| bar.inc(bytes as u64));
            drop(bar);
            let root = root.map_err(|error| {
                match error.root_cause().downcast_ref().is_some_and(intertie_host::disk::is_full) {
                    true => {
                        error.context("there is no room to unpack it; set TMPDIR to a folder that has more")
                    }
                    false => error,
                }
            })?;
            trees::upload(client, &root, &intertie_trees::describe(&root, None, |_, _| Ok(true))?)
        };
        let tree = send().with_context(|| format!("--image {}", self.typed))?;
        // A memo only saves time.
        if let Some(memo) = memo {
            memo.parent().map(intertie_host::files::make_private);
            fs::write(memo, &tree).ok();
        }
        Ok(self.as_tree(tree))
    }
}
