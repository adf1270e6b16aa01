//! Keeps what a job has left before it is retried. The site holds only the files of a job's last attempt. Besides, a result
//! never replaces a file that has appeared since the submission, so delivered files would keep the new ones from their names.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use intertie_api_types::jobs::{Bound, JobView, SubmitFolderView};
use intertie_core::{Delivery, Origin};
use intertie_host::paths::beneath;
use intertie_host::stamps::Before;
use intertie_runner::tarball::{self, Kind};

use super::client::Client;
use super::fetch::{Known, fetch};
use super::job::tasks_of;
use crate::screen::{short, tell};

/// What the earlier attempts of a job or of an array's tasks have left.
#[derive(Default)]
pub(super) struct Earlier {
    /// Each file that is still as it was delivered, with the place that it is moved to.
    moves: Vec<(PathBuf, PathBuf)>,
    /// The log files of home-bound scripts that have been copied. Several tasks may share one.
    logs: HashSet<PathBuf>,
    /// How many other files have been written.
    copies: usize,
}

/// Copies what a retry would destroy, and finds the delivered files that are in its way.
pub(super) fn keep(client: &Client, job: &JobView, only_failed: bool) -> Result<Earlier> {
    let mut earlier = Earlier::default();
    // The site refuses to retry any other job.
    if !job.is_over() || job.bound == Bound::Slurm || !job.parts.is_empty() {
        return Ok(earlier);
    }
    let SubmitFolderView { path, before, .. } = client.get(&["jobs", &job.id, "folder"], &[])?;
    let submit_folder = path.filter(|_| client.url().is_none()).map(|path| PathBuf::from(path.as_os_str()));
    for task in tasks_of(client, job, only_failed) {
        let task = task?;
        if task.started.is_some() {
            earlier.keep_task(client, &task, submit_folder.as_deref(), &before).with_context(|| {
                format!(
                    "the files of job {} cannot be kept, so it is not retried; `intertie job delete` gives them up",
                    short(&task.id)
                )
            })?;
        }
    }
    Ok(earlier)
}

/// For each of a job's logs and results, its path and its name, if it is as it was delivered. It is in the first of `places`
/// that has it.
fn left_by(client: &Client, job: &JobView, places: [&Path; 2]) -> Result<Vec<Option<(PathBuf, PathBuf)>>> {
    let find = |name: PathBuf, is_it: &dyn Fn(&fs::Metadata) -> bool| {
        let has_it =
            |path: &PathBuf| path.symlink_metadata().is_ok_and(|about| about.is_file() && is_it(&about));
        Some((places.iter().map(|place| place.join(&name)).find(has_it)?, name))
    };
    let deliveries: Vec<Delivery> = client.get(&["jobs", &job.id, "deliveries"], &[])?;
    let logs =
        deliveries.iter().filter(|one| matches!(one.from, Origin::Stdout | Origin::Stderr) && !one.append);
    let mut found: Vec<_> = logs.map(|log| find(beneath(log.to.as_ref())?, &|_| true)).collect();
    tarball::read(client.open(&["jobs", &job.id, "files", "outputs"], &[])?, |item, _| {
        let is_same = |about: &fs::Metadata| {
            let now = tarball::Item::new(&item.path, Kind::File(about.len()), about);
            (&now.kind, now.modified) == (&item.kind, item.modified)
        };
        if matches!(item.kind, Kind::File(_)) {
            found.push(beneath(&item.path).and_then(|name| find(name, &is_same)));
        }
        Ok(())
    })?;
    Ok(found)
}

impl Earlier {
    fn keep_task(
        &mut self,
        client: &Client,
        task: &JobView,
        submit_folder: Option<&Path>,
        before: &Before,
    ) -> Result<()> {
        let aside = submit_folder.unwrap_or(Path::new(".")).join(format!("intertie-{}", short(&task.id)));
        let kept = aside.join(format!("attempt-{}", task.attempt));
        let delivered = submit_folder.filter(|_| task.delivered);
        let left = delivered.and_then(|folder| left_by(client, task, [&aside, folder]).ok());
        let is_all_delivered = left.as_ref().is_some_and(|left| left.iter().all(Option::is_some));
        for (from, name) in left.into_iter().flatten().flatten() {
            // A file that was there before the job stays, since the user may need it where it is.
            if from.starts_with(&aside) || !before.stamps.contains_key(&Before::key(&name)) {
                self.moves.push((from, kept.join(name)));
            }
        }
        let streams = [("stdout", kept.with_extension("out")), ("stderr", kept.with_extension("err"))];
        if task.bound != Bound::Portable && client.url().is_none() {
            let SubmitFolderView { logs, .. } = client.get(&["jobs", &task.id, "folder"], &[])?;
            for (log, (_, to)) in logs.iter().zip(&streams) {
                let log = log.as_ref().map(|log| PathBuf::from(log.as_os_str()));
                if let Some(log) = log.filter(|log| log.is_file() && self.logs.insert(log.clone())) {
                    self.copy(File::open(log)?, to)?;
                }
            }
        }
        if is_all_delivered || task.results_expire.is_none() {
            return Ok(());
        }
        for (part, to) in &streams {
            self.copy(client.open(&["jobs", &task.id, "files", part], &[])?, to)?;
        }
        let before = Before { stamps: Default::default(), script: None, ..before.clone() };
        self.copies += fetch(client, task, Some(Known { before, deliveries: vec![] }), Some(&kept))?.len();
        Ok(())
    }

    /// Writes a log, unless it is empty.
    fn copy(&mut self, log: impl Read, to: &Path) -> Result<()> {
        let mut log = io::BufReader::new(log);
        if io::BufRead::fill_buf(&mut log)?.is_empty() {
            return Ok(());
        }
        let folder = to.parent().expect("it is in the job's own folder");
        let mut write = || {
            fs::create_dir_all(folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            io::copy(&mut log, &mut draft)?;
            anyhow::Ok(draft.persist(to)?)
        };
        write().with_context(|| format!("cannot write {}", to.display()))?;
        self.copies += 1;
        Ok(())
    }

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
        if let count @ 1.. = moved.len() + self.copies {
            tell(&format!("{count} files of the earlier attempt are kept as intertie-JOB/attempt-N"));
        }
        retried
    }
}
