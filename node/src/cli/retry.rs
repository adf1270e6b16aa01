//! Keeps what a job has left before it is retried. The site holds only the files of a job's last attempt. Besides, a result
//! never replaces a file that has appeared since the submission, so delivered files would keep the new ones from their names.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use intertie_api_types::jobs::{Bound, JobView, SubmitFolderView};
use intertie_core::{Delivery, Origin};
use intertie_host::paths::beneath;
use intertie_host::stamps::{Before, Stamp};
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
    ensure!(
        job.bound == Bound::Portable || client.url().is_none() || job.started.is_none(),
        "job {} is home-bound, and a retry would write over its log; run this command on the site's machine, where it can keep that log",
        short(&job.id)
    );
    let SubmitFolderView { path, before, is_yours, .. } = client.get(&["jobs", &job.id, "folder"], &[])?;
    let submit_folder = path.filter(|_| client.url().is_none()).map(|path| PathBuf::from(path.as_os_str()));
    for task in tasks_of(client, job, only_failed).take_while(|_| is_yours) {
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

/// The path and the name of an entry that a job has left, if it is as it was written. It is in the first of `places` that has it.
fn find(
    places: [&Path; 2],
    name: &Path,
    is_it: impl Fn(&Path, &fs::Metadata) -> bool,
) -> Option<(PathBuf, PathBuf)> {
    let name = beneath(name)?;
    let has_it = |path: &PathBuf| path.symlink_metadata().is_ok_and(|about| is_it(path, &about));
    Some((places.iter().map(|place| place.join(&name)).find(has_it)?, name))
}

/// Looks for each of a job's results.
fn find_results(
    client: &Client,
    job: &JobView,
    places: [&Path; 2],
) -> Result<Vec<Option<(PathBuf, PathBuf)>>> {
    let mut found = Vec::new();
    tarball::read(client.open(&["jobs", &job.id, "files", "outputs"], &[])?, |item, _| {
        let is_same = |path: &Path, about: &fs::Metadata| match &item.kind {
            Kind::File(size) => {
                about.is_file() && (about.len(), about.modified().ok()) == (*size, Some(item.time()))
            }
            Kind::Link(target) => path.read_link().is_ok_and(|there| there == *target),
            Kind::Folder | Kind::Other => about.is_dir(),
        };
        // A folder that is there stays, since it is in nobody's way.
        let place = find(places, &item.path, is_same);
        found.extend((place.is_none() || item.kind != Kind::Folder).then_some(place));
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
        let folder = submit_folder.unwrap_or(Path::new("."));
        let aside = folder.join(format!("intertie-{}", short(&task.id)));
        let (kept, places) = (aside.join(format!("attempt-{}", task.attempt)), [aside.as_path(), folder]);
        let (is_held, deliveries): (_, Vec<Delivery>) =
            (task.results_expire.is_some(), client.get(&["jobs", &task.id, "deliveries"], &[])?);
        let own_logs = match task.bound != Bound::Portable {
            true => client.get::<SubmitFolderView>(&["jobs", &task.id, "folder"], &[])?.logs,
            false => Default::default(),
        };
        let streams = [(Origin::Stdout, "stdout", "out"), (Origin::Stderr, "stderr", "err")];
        for ((origin, part, ending), own_log) in streams.into_iter().zip(own_logs) {
            let own_log = own_log.map(|log| PathBuf::from(log.as_os_str()));
            if let Some(log) = own_log.filter(|log| log.is_file() && self.logs.insert(log.clone())) {
                self.copy(File::open(log)?, &kept.with_extension(ending))?;
            }
            let delivery = deliveries.iter().find(|one| one.from == origin && !one.append);
            let written = delivery.and_then(|log| find(places, log.to.as_ref(), |_, about| about.is_file()));
            let is_moved = written.is_some_and(|log| self.plan_move(log, &kept, before));
            if is_held && !(is_moved && task.delivered && client.url().is_none()) {
                let log = client.open(&["jobs", &task.id, "files", part], &[])?;
                self.copy(log, &kept.with_extension(ending))?;
            }
        }
        let results = if is_held { find_results(client, task, places)? } else { vec![] };
        if results.contains(&None) {
            let before = Before { stamps: Default::default(), script: None, ..before.clone() };
            self.copies +=
                fetch(client, task, Some(Known { before, deliveries: vec![] }), Some(&kept))?.len();
        }
        for result in results.into_iter().flatten() {
            self.plan_move(result, &kept, before);
        }
        Ok(())
    }

    /// Says whether the file will be moved. One that is as it was before the job stays, since it is the user's own.
    fn plan_move(&mut self, (from, name): (PathBuf, PathBuf), kept: &Path, before: &Before) -> bool {
        let size_and_time = |Stamp(size, time, _): Stamp| (size, time);
        let then = before.stamps.get(&Before::key(&name)).copied().map(size_and_time);
        let is_the_jobs =
            from.symlink_metadata().is_ok_and(|now| Some(size_and_time(Stamp::of(&now))) != then);
        self.moves.extend(is_the_jobs.then(|| (from, kept.join(name))));
        is_the_jobs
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
        let all = self.moves.into_iter().filter(|(from, _)| from.symlink_metadata().is_ok()).try_for_each(
            |(from, to)| {
                let result =
                    to.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::rename(&from, &to));
                result
                    .with_context(|| format!("{} cannot be moved out of the retry's way", from.display()))?;
                moved.push((from, to));
                Ok(())
            },
        );
        let retried = all.and_then(|()| retry());
        if retried.is_err() {
            moved.retain(|(from, to)| fs::rename(to, from).is_err());
        }
        if let count @ 1.. = moved.len() + if retried.is_ok() { self.copies } else { 0 } {
            tell(&format!(
                "the files of the earlier attempt, {count} in all, are kept in each job's folder intertie-ID, under the attempt's number"
            ));
        }
        retried
    }
}
