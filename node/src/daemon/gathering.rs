//! Making a job's inputs from its own, and from the results of its parents or the files with which it was evicted.
//!
//! Results keep their paths, and replace inputs of the same name. Where several tasks of one array have left a file of the same
//! name, none of them has that name: each is in the folder `task-INDEX`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use intertie_core::{Gathered, Job, Site};
use intertie_host::paths::beneath;
use intertie_protocol::{Blob, JobId, Part, Size};
use intertie_runner::checkpoint;
use intertie_runner::selection::Selection;
use intertie_runner::tarball::{self, Item, Kind};
use tokio::sync::Semaphore;

use super::files::{Files, measure, publish};
use super::{Daemon, Results};

/// The most entries that a job's inputs may have.
const MOST_ENTRIES: usize = 1_000_000;
/// So many tasks are looked up in one call to the state machine.
const AT_ONE_TIME: u32 = 1000;
/// Many jobs may become ready at once, and each copies all its inputs.
static GATHERINGS: Semaphore = Semaphore::const_new(2);

/// The results of one job or array.
struct Source {
    /// The names and patterns with which the parent has selected its results.
    outputs: Vec<String>,
    archives: Vec<Archive>,
}

struct Archive {
    job: JobId,
    /// The job's index, if it is one of an array's tasks and they all are gathered.
    index: Option<u32>,
    path: PathBuf,
    bytes: u64,
}

/// The archives of a job that is over. A split job has one for each part.
fn archives_of(site: &Site, files: &Files, job: &Job, index: Option<u32>) -> Vec<Archive> {
    let parts: Vec<_> = job.parts().filter_map(|part| site.job(part.job)).collect();
    let archive = |one: &Job| {
        let (results, outcome) = Results::of(one).filter(|_| !job.is_live())?;
        Some(Archive {
            job: job.id,
            index,
            path: files.result(results, Part::Outputs),
            bytes: outcome.outputs?.size,
        })
    };
    if parts.is_empty() {
        archive(job).into_iter().collect()
    } else {
        parts.iter().filter_map(archive).collect()
    }
}

impl Source {
    /// Gives `take` each result that may be passed on. The parent's host has chosen the names, so that is none which
    /// delivery would set aside as hidden, and none of Intertie's own files.
    fn read(&self, mut take: impl FnMut(&Archive, Item, &mut dyn io::Read) -> Result<()>) -> Result<()> {
        let selection = Selection::new(&self.outputs);
        let is_wanted = |path: &PathBuf| {
            let is_own = path.as_os_str().as_encoded_bytes().starts_with(b".intertie-");
            !is_own
                && !path.as_os_str().is_empty()
                && selection.covers(path)
                && selection.names_hidden_parts(path)
        };
        for archive in &self.archives {
            let job = archive.job.short();
            let file = File::open(&archive.path)
                .with_context(|| format!("the results of job {job} have been deleted, or have expired"))?;
            let wanted = |item: Item, content: &mut dyn io::Read| match beneath(&item.path).filter(is_wanted)
            {
                Some(path) if item.kind != Kind::Other => take(archive, Item { path, ..item }, content),
                _ => Ok(()),
            };
            tarball::read(file, wanted).with_context(|| format!("in the results of job {job}"))?;
        }
        Ok(())
    }

    /// For each name of a file or a link, says whether several tasks have left one.
    fn clashes(&self) -> Result<HashMap<PathBuf, bool>> {
        let mut names = HashMap::new();
        if self.archives.iter().any(|archive| archive.index.is_some()) {
            self.read(|_, item, _| {
                if item.kind != Kind::Folder {
                    names.entry(item.path).and_modify(|is_shared| *is_shared = true).or_insert(false);
                }
                ensure!(names.len() <= MOST_ENTRIES, "there are more than {MOST_ENTRIES} results");
                Ok(())
            })?;
        }
        Ok(names)
    }
}

type Append<'a> = &'a mut dyn FnMut(Item, &mut dyn io::Read) -> Result<()>;

/// Writes an archive of the entries that `fill` appends, and says whether it holds links.
fn write_archive(to: &mut File, fill: impl FnOnce(Append) -> Result<()>) -> Result<bool> {
    let (mut merged, mut has_links, mut entries) = (tar::Builder::new(BufWriter::new(to)), false, 0);
    fill(&mut |item, content| {
        (has_links, entries) = (has_links || matches!(item.kind, Kind::Link(_)), entries + 1);
        ensure!(entries <= MOST_ENTRIES, "there would be more than {MOST_ENTRIES} inputs");
        Ok(item.append(&mut merged, content)?)
    })?;
    merged.into_inner()?.flush()?;
    Ok(has_links)
}

fn merge(own: Option<File>, sources: &[Source], append: Append) -> Result<()> {
    if let Some(own) = own {
        tarball::read(own, &mut *append)?;
    }
    for source in sources {
        let clashes = source.clashes()?;
        source.read(|archive, item, content| {
            match archive.index.filter(|_| clashes.get(&item.path) == Some(&true)) {
                Some(index) => append(
                    Item { path: Path::new(&format!("task-{index}")).join(&item.path), ..item },
                    content,
                ),
                None => append(item, content),
            }
        })?;
    }
    Ok(())
}

impl Daemon {
    async fn source(&self, id: JobId) -> Result<Source> {
        let parent = self.engine.query(move |site| site.job(id)).await;
        let parent = parent.with_context(|| format!("the site has no record of job {}", id.short()))?;
        ensure!(!parent.is_live(), "job {} has just been retried; retry this one too", id.short());
        let (count, mut archives) = (parent.array().map_or(1, |array| array.spec.series.count()), Vec::new());
        for first in (0..count).step_by(AT_ONE_TIME as usize) {
            let (files, parent) = (self.files.clone(), parent.clone());
            let look = move |site: &Site| match parent.array() {
                None => archives_of(site, &files, &parent, None),
                Some(_) => {
                    let tasks =
                        (first..first + AT_ONE_TIME).map_while(|position| site.task(&parent, position));
                    tasks
                        .flat_map(|task| {
                            archives_of(site, &files, &task, task.place().map(|place| place.index))
                        })
                        .collect()
                }
            };
            archives.extend(self.engine.query(look).await);
        }
        Ok(Source { outputs: parent.task.outputs.clone(), archives })
    }

    pub(super) async fn gather(&self, job: &Job) -> Result<Gathered> {
        let (_turn, mut sources) = (GATHERINGS.acquire().await?, Vec::new());
        if let Some(attempt) = job.attempt.as_ref().filter(|_| job.is_resuming) {
            let results =
                File::open(self.files.result(attempt.contract, Part::Outputs)).context("they are gone")?;
            let added = results.metadata()?.len();
            let fill = move |own, append: Append| checkpoint::resume(own, results, append);
            return self.make_inputs(job.request.inputs, added, fill).await;
        }
        for id in job.request.dependency.iter().flat_map(|dependency| &dependency.sources) {
            sources.push(self.source(*id).await?);
        }
        let added: u64 =
            sources.iter().flat_map(|source| &source.archives).map(|archive| archive.bytes).sum();
        if added == 0 {
            return Ok(Gathered { inputs: job.own_inputs, has_links: false });
        }
        self.make_inputs(job.own_inputs, added, move |own, append| merge(own, &sources, append)).await
    }

    /// Stores the archive that `fill` makes of the inputs `own` and of so many further bytes.
    async fn make_inputs(
        &self,
        own: Option<Blob>,
        added: u64,
        fill: impl FnOnce(Option<File>, Append) -> Result<()> + Send + 'static,
    ) -> Result<Gathered> {
        let (me, limit) = (self.net.id(), self.loaded().config.files.input_limit());
        let check = |bytes| {
            ensure!(
                bytes <= limit,
                "they come to {}, and the site's `input_limit` is {}",
                Size::roughly(bytes),
                Size(limit)
            );
            Ok(())
        };
        check(added)?;
        self.files.await_room(0, added + own.map_or(0, |inputs| inputs.size)).await?;
        let own = own.map(|inputs| File::open(self.files.inputs(me, inputs.hash)));
        let own = own.transpose().context("its own inputs are gone")?;
        let (mut file, draft) = self.files.draft_inputs()?.into_parts();
        let has_links =
            tokio::task::spawn_blocking(move || write_archive(&mut file, |append| fill(own, append)))
                .await??;
        let blob = measure(&draft).await?;
        check(blob.size)?;
        publish(&draft, &self.files.inputs(me, blob.hash)).await?;
        Ok(Gathered { inputs: Some(blob), has_links })
    }
}
