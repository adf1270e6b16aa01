//! The paths that a task names within its images, and what they make of its jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use intertie_host::paths::abridged;
use intertie_protocol::Places;

use super::document::{Executor, FileType, Output, Task, given};
use super::outputs::Wildcards;

const MOST_EXECUTORS: usize = 64;
const MOST_WILDCARDS: usize = 256;
/// The most bytes in a task's name and tags, which the daemon holds in memory.
const LONGEST_LABELS: usize = 16 << 10;
/// Beyond so many single files, the folders that they have in common stand for them.
const MOST_SINGLE_FILES: usize = 256;

/// The place of a path in the job's working folder.
pub(crate) fn mirrored(path: &str) -> PathBuf {
    Path::new(path).components().skip(1).collect()
}

/// The files that stand for an executor's streams. The job's own pipes serve in place of the usual devices.
fn streams(executor: &Executor) -> [Option<&str>; 3] {
    let is_file = |path: &&str| !["/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr"].contains(path);
    [&executor.stdin, &executor.stdout, &executor.stderr].map(|path| given(path).filter(is_file))
}

/// Refuses a task that could not run as it is written. The error names the field.
pub(crate) fn check(task: &Task) -> Result<(), String> {
    let require = |holds: bool, why: &str| holds.then_some(()).ok_or_else(|| why.to_owned());
    let place = |field: &str, path: &str| {
        Places::check_path(path.as_ref())
            .map_err(|why| format!("{field} {:?}: {why}", abridged(path.as_ref())))
    };
    require((1..=MOST_EXECUTORS).contains(&task.executors().len()), "a task has 1 to 64 `executors`")?;
    let labels =
        task.tags.iter().flatten().flat_map(|(key, value)| value.iter().chain([key])).chain(&task.name);
    require(
        labels.map(|text| text.len() + 32).sum::<usize>() <= LONGEST_LABELS,
        "a task's `name` and `tags` may have 16K",
    )?;
    for executor in task.executors() {
        require(
            executor.command.first().is_some_and(|program| !program.is_empty()),
            "an executor's `command` is empty",
        )?;
        streams(executor).into_iter().flatten().try_for_each(|path| place("an executor's stream", path))?;
        given(&executor.workdir)
            .filter(|path| *path != "/")
            .map_or(Ok(()), |path| place("an executor's `workdir`", path))?;
    }
    task.volumes.iter().flatten().try_for_each(|path| place("the volume", path))?;
    for input in task.inputs() {
        place("the input", &input.path)?;
        require(
            given(&input.url).is_some() || input.content.is_some(),
            "an input needs a `url` or a `content`",
        )?;
        require(
            input.source().is_some() || input.r#type != Some(FileType::Directory),
            "an input with `content` is no DIRECTORY",
        )?;
    }
    require(
        task.outputs().iter().filter(|output| output.has_wildcards()).count() <= MOST_WILDCARDS,
        "at most 256 outputs may have wildcards",
    )?;
    for output in task.outputs() {
        place("the output", &output.path)?;
        if output.has_wildcards() {
            Wildcards::of(output)
                .map_err(|why| format!("the output {:?}: {why}", abridged(output.path.as_ref())))?;
        }
    }
    Ok(())
}

/// The folders that are the task's own, whatever an image has there.
fn own_folders(task: &Task) -> impl Iterator<Item = &Path> {
    let inputs = task.inputs().iter().filter(|input| input.r#type == Some(FileType::Directory));
    let outputs = task.outputs().iter().filter(|output| output.is_many() && !output.has_wildcards());
    let named = inputs.map(|input| &input.path).chain(outputs.map(|output| &output.path));
    named.chain(task.volumes.iter().flatten()).map(Path::new)
}

/// The folders that the task must find, and that may be an image's.
fn spare_folders(task: &Task) -> impl Iterator<Item = &Path> {
    let wild = task.outputs().iter().filter(|output| output.has_wildcards());
    let working = task.executors().iter().filter_map(|executor| given(&executor.workdir)).map(Path::new);
    wild.map(Wildcards::fixed_folder).chain(working).filter(|folder| Places::check_path(folder).is_ok())
}

fn files(task: &Task) -> impl Iterator<Item = &Path> {
    let inputs = task.inputs().iter().filter(|input| input.r#type != Some(FileType::Directory));
    let outputs = task.outputs().iter().filter(|output| !output.is_many());
    let printed =
        task.executors().iter().flat_map(|executor| streams(executor).into_iter().skip(1).flatten());
    inputs
        .map(|input| input.path.as_str())
        .chain(outputs.map(|output| output.path.as_str()))
        .chain(printed)
        .map(Path::new)
}

/// The folders that exist when the first executor starts, by their places in the working folder.
pub(crate) fn folders(task: &Task) -> BTreeSet<PathBuf> {
    let all = own_folders(task).chain(spare_folders(task)).chain(files(task).filter_map(Path::parent));
    all.filter_map(Path::to_str).map(mirrored).filter(|place| !place.as_os_str().is_empty()).collect()
}

pub(crate) fn places(task: &Task, executor: &Executor) -> Places {
    let mut folders: BTreeSet<_> = own_folders(task).collect();
    if files(task).count() > MOST_SINGLE_FILES {
        let mut common = BTreeMap::<_, &Path>::new();
        for folder in files(task).filter_map(Path::parent) {
            let shared = common.entry(folder.iter().nth(1)).or_insert(folder);
            *shared = shared.ancestors().find(|above| folder.starts_with(above)).unwrap_or(folder);
        }
        let is_images =
            |folder: &Path| intertie_protocol::SubmitFolder::obstacle(folder).is_some() && folder != "/tmp";
        folders.extend(common.into_values().filter(|folder| !is_images(folder)));
    }
    let listed = |paths: BTreeSet<&Path>| {
        let is_covered = |path: &&Path| path.ancestors().skip(1).any(|above| folders.contains(above));
        paths.into_iter().filter(|path| !is_covered(path)).map(|path| path.display().to_string()).collect()
    };
    Places {
        folders: listed(folders.clone()),
        spare_folders: listed(spare_folders(task).collect()),
        files: listed(files(task).collect()),
        streams: streams(executor).map(|path| path.map(Into::into)),
    }
}

/// The outputs of the last executor's job.
pub(crate) fn selection(task: &Task) -> Vec<String> {
    let of = |output: &Output| {
        let place = mirrored(&output.path).display().to_string();
        if output.has_wildcards() { Wildcards::escaped(&place) } else { place }
    };
    task.outputs().iter().map(of).collect::<BTreeSet<_>>().into_iter().collect()
}
