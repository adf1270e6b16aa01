//! Writes a task's outputs to their URLs.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use anyhow::{Error, Result, ensure};

use super::errands::{call, require_proxy};
use crate::daemon::Daemon;
use crate::location::Location;
use crate::tes::Head;
use crate::tes::document::{Output, OutputLog};
use crate::tes::outputs::{self, Chosen, Found};
use crate::tes::staging::{Staging, Unwritten};
use crate::tes::storage::Allowed;

/// So many files are named in a task's log.
const MOST_LOGGED: usize = 10_000;

#[derive(Default)]
pub(super) struct Delivered {
    pub(super) files: Vec<OutputLog>,
    /// Why outputs are missing, and what else the user should know.
    pub(super) failures: Vec<String>,
    pub(super) notes: Vec<String>,
    /// The positions of the outputs that have turned out to be folders.
    pub(super) folders: BTreeSet<usize>,
}

fn url_of(outputs: &[Output], chosen: &Chosen) -> String {
    let url = &outputs[chosen.output].url;
    let escaped = |top: PathBuf| {
        reqwest::Url::from_file_path(top.join(&chosen.within)).ok().filter(|_| !url.starts_with('/'))
    };
    match url.parse() {
        _ if chosen.within.as_os_str().is_empty() => url.clone(),
        Ok(Location::Local(top)) if let Some(url) = escaped(top.clone()) => url.into(),
        _ => format!("{}/{}", url.trim_end_matches('/'), chosen.within.display()),
    }
}

fn is_local(output: &Output) -> bool {
    matches!(output.url.parse(), Ok(Location::Local(_)))
}

/// It stops at the first failure, since a server that is down would keep each further file waiting. It also stops once
/// nobody waits for it.
fn upload(
    outputs: &[Output],
    found: &Found,
    archive: &File,
    allowed: Allowed,
    waiter: &Weak<()>,
) -> Result<Vec<Unwritten>> {
    let is_remote =
        |(_, chosen): &(usize, &Chosen)| chosen.size.is_some() && !is_local(&outputs[chosen.output]);
    let mut files = found.chosen.iter().enumerate().filter(is_remote).peekable();
    let Some(storage) = files.peek().map(|_| allowed.connect()).transpose()? else { return Ok(vec![]) };
    while let Some((position, chosen)) = files.next().filter(|_| waiter.strong_count() > 0) {
        let url = url_of(outputs, chosen);
        let write = || {
            ensure!(chosen.within.to_str().is_some(), "its name is not UTF-8");
            storage.write(&url.parse().map_err(Error::msg)?, || chosen.open(archive))
        };
        if let Err(error) = write() {
            let first = Unwritten { position, why: format!("cannot write {url}: {error:#}") };
            let untried = |(position, chosen)| Unwritten {
                position,
                why: format!("{} was not tried", url_of(outputs, chosen)),
            };
            return Ok([first].into_iter().chain(files.map(untried)).collect());
        }
    }
    Ok(vec![])
}

/// It is repeated after a crash. A hidden folder that was then only half written fails the task.
pub(super) async fn deliver(
    daemon: &Daemon,
    head: &Head,
    outputs: Vec<Output>,
    archive: File,
) -> Result<Delivered> {
    let mut unwritten: Vec<Unwritten> = Vec::new();
    if outputs.iter().any(is_local) {
        let (proxy, files) = (require_proxy(daemon, &head.owner)?, vec![archive.try_clone()?.into()]);
        unwritten = call(proxy, Staging::Write(outputs.clone()), files).await?;
    }
    let allowed = Allowed::for_user(&daemon.loaded().config.storage, &head.user);
    let waiting = Arc::new(());
    let waiter = Arc::downgrade(&waiting);
    let finish = move || {
        let found = outputs::find(&outputs, &archive)?;
        unwritten.extend(upload(&outputs, &found, &archive, allowed, &waiter)?);
        let absent: BTreeSet<_> = unwritten.iter().map(|one| one.position).collect();
        let mut files =
            found.chosen.iter().enumerate().filter(|(position, _)| !absent.contains(position)).filter_map(
                |(_, chosen)| {
                    Some(OutputLog {
                        size_bytes: chosen.size?.to_string(),
                        url: url_of(&outputs, chosen),
                        path: chosen.path.display().to_string(),
                    })
                },
            );
        let mut delivered =
            Delivered { files: files.by_ref().take(MOST_LOGGED).collect(), ..Delivered::default() };
        delivered.notes.extend(
            files.next().map(|_| format!("only the first {MOST_LOGGED} files are listed in `outputs`")),
        );
        (delivered.failures, delivered.notes) = (found.missing, [delivered.notes, found.left_out].concat());
        delivered.failures.extend(unwritten.into_iter().map(|one| one.why));
        let tops = found.chosen.iter().filter(|chosen| chosen.within.as_os_str().is_empty());
        delivered.folders = tops.filter(|chosen| chosen.size.is_none()).map(|chosen| chosen.output).collect();
        Ok(delivered)
    };
    tokio::task::spawn_blocking(finish).await?
}
