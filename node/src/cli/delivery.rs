//! Writing a finished job's results where its user wants them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::bundle::{beneath, unpack};
use super::client::Client;
use super::screen::{short, tell};
use crate::api::types::JobView;
use crate::site::{Delivery, Origin};

/// As the site has kept them. One on another machine may not choose a place outside the folder.
pub(super) fn kept(client: &Client, job: &JobView) -> Result<Vec<Delivery>> {
    let mut deliveries: Vec<Delivery> = client.get(&["jobs", &job.id, "deliveries"], &[])?;
    let leaves = |path: &Path| client.url().is_some() && beneath(path).is_none();
    for (named, written) in Delivery::keep_names_only(&mut deliveries, leaves) {
        tell(&format!("{named} is written as {written}, since a site on another machine named it"));
    }
    Ok(deliveries)
}

/// Gives the files that it has written.
pub(super) fn fetch(
    client: &Client,
    job: &JobView,
    deliveries: &[Delivery],
    into: &Path,
) -> Result<Vec<PathBuf>> {
    let open = |part| client.open(&["jobs", &job.id, "files", part], &[]);
    let archive = open("outputs")?;
    let write_all = || {
        let mut written = Vec::new();
        if deliveries.iter().any(|delivery| matches!(delivery.from, Origin::Output(_))) {
            fs::create_dir_all(into)?;
            let unpacked = tempfile::tempdir_in(into)?;
            for file in unpack(archive, &job.outputs, unpacked.path())? {
                let name = file.strip_prefix(unpacked.path())?;
                for (delivery, to) in destinations(deliveries, name) {
                    written.extend(write(&mut File::open(&file)?, &into.join(to), delivery)?);
                }
            }
        } else {
            written = unpack(archive, &job.outputs, into)?;
        }
        let mut kept = None;
        for delivery in deliveries.iter().filter(|delivery| !matches!(delivery.from, Origin::Output(_))) {
            // Where both streams share a file that may not be replaced, neither is written.
            if job.started.is_some() && kept != Some(&delivery.to) {
                let part = if delivery.from == Origin::Stdout { "stdout" } else { "stderr" };
                let path = write(&mut open(part)?, &into.join(&delivery.to), Some(delivery))?;
                kept = path.is_none().then_some(&delivery.to);
                written.extend(path);
            }
        }
        for (rank, part) in job.parts.iter().enumerate().skip(1).filter(|_| !job.outputs.is_empty()) {
            let archive = client.open(&["jobs", &part.id, "files", "outputs"], &[])?;
            written.extend(unpack(archive, &job.outputs, &into.join(format!("part-{rank}")))?);
        }
        written.dedup();
        anyhow::Ok(written)
    };
    write_all().with_context(|| {
        format!(
            "cannot write the outputs into {}; try `intertie job fetch {} --to FOLDER`, or mend an absolute path that the job file names",
            into.display(),
            short(&job.id)
        )
    })
}

/// An output that no delivery names keeps its name.
fn destinations<'a>(deliveries: &'a [Delivery], name: &Path) -> Vec<(Option<&'a Delivery>, PathBuf)> {
    let of = |delivery: &'a Delivery| {
        let Origin::Output(named) = &delivery.from else { return None };
        Some((
            Some(delivery),
            Path::new(&delivery.to).components().chain(name.strip_prefix(named).ok()?.components()).collect(),
        ))
    };
    Some(deliveries.iter().filter_map(of).collect::<Vec<_>>())
        .filter(|found| !found.is_empty())
        .unwrap_or(vec![(None, name.into())])
}

fn write(from: &mut impl Read, path: &Path, how: Option<&Delivery>) -> Result<Option<PathBuf>> {
    let (append, overwrite) = how.map_or((false, true), |how| (how.append, how.overwrite));
    if !append && !overwrite && path.exists() {
        tell(&format!("{} is kept, as the job file says dontOverwrite", path.display()));
        return Ok(None);
    }
    let mut copy = || {
        path.parent().map(fs::create_dir_all).transpose()?;
        io::copy(
            from,
            &mut File::options().create(true).write(true).append(append).truncate(!append).open(path)?,
        )
    };
    copy().with_context(|| path.display().to_string())?;
    Ok(Some(path.components().collect()))
}
