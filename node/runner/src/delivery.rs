//! Writes a job's results into its user's folder, with that user's rights. The host chose the names in the archive,
//! and a host may be hostile. So whatever cannot safely have its own name goes into the folder `intertie-JOB`.

mod folder;

use std::collections::BTreeMap;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use intertie_host::paths::{abridged, beneath};
use intertie_host::stamps::Before;
use intertie_protocol::JobId;
use intertie_slurm_syntax::series::Log;
use serde::{Deserialize, Serialize};

use self::folder::{Folder, Target};
use crate::selection::{FROM_HOME, Selection};
use crate::tarball;
use crate::tarball::{Item, Kind};

/// The most entries that are accepted in one archive. An honest host sends at most a tenth of that.
const MOST_ENTRIES: usize = 1_000_000;
/// A note names at most this many of the files that were set aside.
const MOST_NAMED: usize = 5;

/// Where a job file wants one of the job's results.
pub struct Destination {
    pub from: Source,
    pub to: String,
    /// Whether the result is added to the end of a file that is there.
    pub append: bool,
    /// Whether a result that is not appended may replace such a file.
    pub overwrite: bool,
}

#[derive(PartialEq, Eq)]
pub enum Source {
    Stdout,
    Stderr,
    /// One of the files or folders that the job names as its outputs.
    Output(String),
}

impl From<Log> for Destination {
    fn from(log: Log) -> Self {
        let from = if log.is_stderr { Source::Stderr } else { Source::Stdout };
        Self { from, to: log.path, append: log.append, overwrite: true }
    }
}

pub struct Plan<'a> {
    pub job: JobId,
    pub into: &'a Path,
    pub before: &'a Before,
    /// Where no stamps were taken, an output may replace a file that has not changed since this time.
    pub unstamped_until: Option<SystemTime>,
    /// The places that the job file names for its streams and outputs.
    pub deliveries: &'a [Destination],
}

#[derive(Default, Serialize, Deserialize)]
pub struct Delivered {
    pub files: Vec<String>,
    /// A note for the user. It is empty if every result was written under its own name.
    pub note: String,
}

struct Courier<'a> {
    plan: &'a Plan<'a>,
    folder: Folder<'a>,
    outputs: Selection,
    inputs: Selection,
}

/// Writes a job's streams and the files of its archive into the user's folder. `streams` are standard output and
/// standard error, if the job has started.
pub fn deliver(
    plan: &Plan,
    streams: Option<[&mut dyn Read; 2]>,
    archive: &mut dyn Read,
) -> Result<Delivered> {
    let (outputs, inputs) = (Selection::new(&plan.before.outputs), Selection::new(&plan.before.inputs));
    let mut courier = Courier { folder: Folder::open(plan)?, plan, outputs, inputs };
    if let Some(streams) = streams {
        courier.streams(streams)?;
    }
    let mut entries = 0;
    tarball::read(archive, |item, content| {
        entries += 1;
        anyhow::ensure!(entries <= MOST_ENTRIES, "there are more than {MOST_ENTRIES} results");
        courier.entry(item, content)
    })?;
    let (aside, written) = (courier.folder.aside().display().to_string(), courier.folder.finish()?);
    let mut named: Vec<_> = written.set_aside.iter().take(MOST_NAMED).cloned().collect();
    if written.set_aside.len() > MOST_NAMED {
        named.push(format!("{} more", written.set_aside.len() - MOST_NAMED));
    }
    let set_aside = (!named.is_empty()).then(|| format!("set aside in {aside}/: {}", named.join(", ")));
    let kept = written
        .kept
        .iter()
        .take(MOST_NAMED)
        .map(|name| format!("{name} is kept, as the job file says dontOverwrite"));
    Ok(Delivered {
        files: written.files,
        note: set_aside.into_iter().chain(kept).collect::<Vec<_>>().join("; "),
    })
}

impl Courier<'_> {
    /// Streams that share a file are written together, one after the other.
    fn streams(&mut self, [stdout, stderr]: [&mut dyn Read; 2]) -> Result<()> {
        let mut files = BTreeMap::<String, (&Destination, Box<dyn Read + '_>)>::new();
        for (origin, stream) in [(Source::Stdout, stdout as &mut dyn Read), (Source::Stderr, stderr)] {
            let Some(delivery) = self.plan.deliveries.iter().find(|one| one.from == origin) else { continue };
            let key = Before::key(Path::new(&delivery.to));
            let entry: (_, Box<dyn Read + '_>) = match files.remove(&key) {
                Some((first, earlier)) => (first, Box::new(earlier.chain(stream))),
                None => (delivery, Box::new(stream)),
            };
            files.insert(key, entry);
        }
        for (name, (delivery, mut content)) in files {
            let modified = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let item = Item { path: name.clone().into(), kind: Kind::File(0), mode: 0o666, modified };
            self.folder.write(&Target::named(delivery, Path::new("")), &item, &mut content).context(name)?;
        }
        Ok(())
    }

    fn entry(&mut self, item: Item, content: &mut dyn Read) -> Result<()> {
        let Some(path) = beneath(&item.path) else {
            return self.folder.set_aside(&item, content, "it leads out of the folder");
        };
        if let Ok(within) = path.strip_prefix(FROM_HOME) {
            let item = Item { path: Path::new("home").join(within), ..item };
            return self.folder.set_aside(&item, content, "the job wrote it outside the submit folder");
        }
        let item = Item { path, ..item };
        let is_script = self.plan.before.script.as_ref().is_some_and(|script| item.path == Path::new(script));
        let is_named =
            self.outputs.names_hidden_parts(&item.path) || self.inputs.names_hidden_parts(&item.path);
        let objection = match &item.kind {
            _ if item.path.as_os_str().is_empty() || crate::checkpoint::is_mark(&item) => return Ok(()),
            Kind::Folder if !self.outputs.covers(&item.path) => return Ok(()),
            Kind::Other => "it is no file, folder or symbolic link",
            _ if !self.outputs.covers(&item.path) => "no output asks for it",
            _ if is_script => "it is the script itself",
            _ if !is_named => "it is hidden",
            _ => return self.write(&item, content),
        };
        self.folder.set_aside(&item, content, objection)
    }

    /// Writes an output to each place that the job file names for it. If it names none, the output keeps its name.
    fn write(&mut self, item: &Item, content: &mut dyn Read) -> Result<()> {
        let target = |delivery: &Destination| {
            let Destination { from: Source::Output(named), .. } = delivery else { return None };
            Some(Target::named(delivery, item.path.strip_prefix(named).ok()?))
        };
        let targets: Vec<_> = self.plan.deliveries.iter().filter_map(target).collect();
        let is_asked_by_name = item
            .path
            .ancestors()
            .any(|one| !one.as_os_str().is_empty() && self.outputs.names().contains(one));
        match &targets[..] {
            [] => self.folder.write(&Target::own(&item.path, is_asked_by_name), item, content),
            [only] => self.folder.write(only, item, content),
            several => {
                let mut copy = tempfile::tempfile_in(self.plan.into)?;
                io::copy(content, &mut copy)?;
                for target in several {
                    copy.rewind()?;
                    self.folder.write(target, item, &mut copy)?;
                }
                Ok(())
            }
        }
    }
}

/// The folder for the results of a split job's part. The first part's go into the submit folder itself.
pub fn folder_of_part(folder: &Path, rank: usize) -> PathBuf {
    if rank == 0 { folder.into() } else { folder.join(format!("part-{rank}")) }
}

fn named(path: &Path, why: &str) -> String {
    format!("{:?} ({why})", abridged(path))
}

#[cfg(test)]
mod tests;
