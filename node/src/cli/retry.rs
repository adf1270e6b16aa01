//! Clears the way for a retry. A result never replaces a file that has appeared since the submission, so what an earlier
//! attempt has delivered would keep the new results from their names.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use intertie_api_types::jobs::{JobView, SubmitFolderView};
use intertie_core::{Delivery, Origin};
use intertie_host::paths::beneath;
use intertie_host::stamps::Before;
use intertie_runner::tarball::{self, Kind};

use super::client::Client;
use super::job::tasks_of;
use crate::screen::{short, tell};

/// The files in the submit folder that are still as the earlier attempts have delivered them.
#[derive(Default)]
pub(super) struct Earlier {
    /// Each file, with the folder that it is moved into.
    moves: Vec<(PathBuf, PathBuf)>,
}

pub(super) fn delivered_by(client: &Client, job: &JobView, only_failed: bool) -> Result<Earlier> {
    if !job.delivered || !job.is_over() || client.url().is_some() {
        return Ok(Earlier::default());
    }
    let SubmitFolderView { path: Some(folder), before, .. } =
        client.get(&["jobs", &job.id, "folder"], &[])?
    else {
        return Ok(Earlier::default());
    };
    let (folder, mut moves) = (Path::new(folder.as_os_str()), Vec::new());
    for task in tasks_of(client, job, only_failed) {
        let task = task?;
        let aside = folder.join(format!("intertie-{}", short(&task.id)));
        // A file that was there before the job stays, since the user may need it where it is.
        let is_new = |(from, name): &(PathBuf, PathBuf)| {
            from.starts_with(&aside) || !before.stamps.contains_key(&Before::key(name))
        };
        let left = task.started.as_ref().and_then(|_| left_by(client, &task, [&aside, folder]).ok());
        for (from, name) in left.into_iter().flatten().filter(is_new) {
            moves.push((from, aside.join(format!("attempt-{}", task.attempt)).join(name)));
        }
    }
    Ok(Earlier { moves })
}

/// The paths and names of a job's logs, and of its results that nobody has changed. Each is in the first of `places` that
/// has it.
fn left_by(client: &Client, job: &JobView, places: [&Path; 2]) -> Result<Vec<(PathBuf, PathBuf)>> {
    let find = |name: PathBuf, is_it: &dyn Fn(&fs::Metadata) -> bool| {
        let has_it =
            |path: &PathBuf| path.symlink_metadata().is_ok_and(|about| about.is_file() && is_it(&about));
        Some((places.iter().map(|place| place.join(&name)).find(has_it)?, name))
    };
    let deliveries: Vec<Delivery> = client.get(&["jobs", &job.id, "deliveries"], &[])?;
    let logs =
        deliveries.iter().filter(|one| matches!(one.from, Origin::Stdout | Origin::Stderr) && !one.append);
    let mut found: Vec<_> = logs.filter_map(|log| find(beneath(log.to.as_ref())?, &|_| true)).collect();
    tarball::read(client.open(&["jobs", &job.id, "files", "outputs"], &[])?, |item, _| {
        let is_same = |about: &fs::Metadata| {
            let now = tarball::Item::new(&item.path, Kind::File(about.len()), about);
            (&now.kind, now.modified) == (&item.kind, item.modified)
        };
        found.extend(beneath(&item.path).and_then(|name| find(name, &is_same)));
        Ok(())
    })?;
    Ok(found)
}

impl Earlier {
    /// Moves the files before `retry` is called, since a short task could deliver at once. If that fails, it puts them back.
    pub(super) fn set_aside_for<T>(self, retry: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut moved = Vec::new();
        let all = self.moves.into_iter().filter(|(from, _)| from.is_file()).try_for_each(|(from, to)| {
            let result = to.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::rename(&from, &to));
            result.with_context(|| format!("{} cannot be moved out of the retry's way", from.display()))?;
            moved.push((from, to));
            Ok(())
        });
        let retried = all.and_then(|()| retry());
        if retried.is_err() {
            moved.retain(|(from, to)| fs::rename(to, from).is_err());
        }
        if !moved.is_empty() {
            tell(&format!("{} files of the earlier attempt are now in intertie-JOB/attempt-N/", moved.len()));
        }
        retried
    }
}
