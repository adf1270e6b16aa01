//! What is checked before a task is created.

use anyhow::{Context, Error, Result, ensure};
use intertie_host::paths::abridged;

use super::{errands, images};
use crate::daemon::Daemon;
use crate::location::{Location, Remote};
use crate::tes::document::{FileType, Task};
use crate::tes::staging::Staging;
use crate::tes::storage::Allowed;
use crate::tes::{self, Owner};

/// A URL without its query, which may hold a secret.
pub(super) fn shown(url: &str) -> String {
    abridged(url.split('?').next().unwrap_or_default().as_ref())
}

/// Gives the task as the site keeps it: without the fields that are the server's, and with the type of each input.
pub(super) async fn admit(daemon: &Daemon, (user, owner): (&str, &Owner), task: Task) -> Result<Task> {
    let mut task = Task { id: None, state: None, logs: None, creation_time: None, ..task };
    // Cromwell sends null for a tag that it has no value for.
    task.tags.iter_mut().for_each(|tags| tags.retain(|_, value| value.is_some()));
    tes::check(&task)
        .and_then(|()| tes::sift_parameters(&mut task))
        .and_then(|()| tes::job_with(&task))
        .map_err(Error::msg)?;
    let allowed = Allowed::for_user(&daemon.loaded().config.storage, user);
    let locate = |url: &str, is_written| {
        let locate = || {
            let location = url.parse().map_err(Error::msg)?;
            if let Location::Remote(remote) = &location {
                allowed.place_of(remote, is_written)?;
            }
            anyhow::Ok(location)
        };
        locate().with_context(|| format!("the URL {:?}", shown(url)))
    };
    let (mut reads, mut writes) = (Vec::new(), Vec::new());
    for (position, input) in task.inputs.iter_mut().flatten().enumerate() {
        let location = input.source().map(|url| locate(url, false)).transpose()?;
        let is_web = matches!(location, Some(Location::Remote(Remote::Web(_))));
        ensure!(
            !is_web || input.r#type != Some(FileType::Directory),
            "https:// is not supported for a DIRECTORY"
        );
        match location {
            Some(Location::Local(path)) => reads.push((position, path)),
            Some(Location::Remote(Remote::Bucket { key, .. })) if key.ends_with('/') => {
                input.r#type = Some(FileType::Directory)
            }
            _ => _ = input.r#type.get_or_insert(FileType::File),
        }
    }
    for output in task.outputs() {
        if let Location::Local(path) = locate(&output.url, true)? {
            writes.push((path, output.is_many() || output.r#type.is_none() && output.url.ends_with('/')));
        }
    }
    let (positions, mut reads): (Vec<_>, Vec<_>) = reads.into_iter().unzip();
    for executor in task.executors() {
        reads.extend(images::permit(daemon, owner, &executor.image)?);
    }
    if !reads.is_empty() || !writes.is_empty() {
        let are_folders: Vec<bool> =
            errands::call(errands::require_proxy(daemon, owner)?, Staging::Check { reads, writes }, vec![])
                .await?;
        for (position, is_folder) in positions.into_iter().zip(are_folders) {
            task.inputs.get_or_insert_default()[position].r#type =
                Some(if is_folder { FileType::Directory } else { FileType::File });
        }
    }
    Ok(task)
}
