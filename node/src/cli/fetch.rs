//! Has a finished job's results written into a folder by the user's own command.

use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use intertie_api_types::jobs::{JobView, SubmitFolderView};
use intertie_core::{Delivery, Origin};
use intertie_host::paths::beneath;
use intertie_host::raw::Raw;
use intertie_host::stamps::Before;
use intertie_runner::delivery::{Destination, Plan, Source, deliver, folder_of_part};

use super::client::Client;
use super::progress;
use crate::screen::{short, tell};

/// What a command that has submitted the job itself knows of it.
pub(super) struct Known {
    pub(super) before: Before,
    pub(super) deliveries: Vec<Delivery>,
}

/// Asks the site. Also says whether the stamps are those of `into`.
fn recall(client: &Client, job: &JobView, into: &Path) -> Result<(Known, bool)> {
    let SubmitFolderView { path, mut before, is_yours, .. } =
        client.get(&["jobs", &job.id, "folder"], &[])?;
    let mut deliveries: Vec<Delivery> = client.get(&["jobs", &job.id, "deliveries"], &[])?;
    // A site on another machine may not choose a place outside the folder.
    let leaves = |path: &Path| client.url().is_some() && beneath(path).is_none();
    for (named, written) in Delivery::keep_names_only(&mut deliveries, leaves) {
        tell(&format!("{named} is written as {written}, since a site on another machine named it"));
    }
    let is_here = |path: &Raw| into.canonicalize().is_ok_and(|into| into == path.as_os_str());
    let is_submit_folder = path.as_ref().is_some_and(is_here);
    if !is_submit_folder {
        (before.stamps, before.script) = Default::default();
        // Such a place was named as seen from the submit folder, or the site has seen to it.
        let leaves =
            |to: &Path| path.is_some() && beneath(to).is_none() && (to.is_relative() || job.delivered);
        Delivery::keep_names_only(&mut deliveries, leaves);
    }
    for appended in deliveries.iter_mut().filter(|one| one.append && job.delivered) {
        // The site has appended it already. Without its stamp, the file that has grown is not replaced either.
        before.stamps.remove(&Before::key(appended.to.as_ref()));
        appended.append = false;
    }
    Ok((Known { before, deliveries }, is_submit_folder || !is_yours))
}

/// Writes into the folder that the user has named, or else into the current one. Gives the files that it has written.
pub(super) fn fetch(
    client: &Client,
    job: &JobView,
    known: Option<Known>,
    named: Option<&Path>,
) -> Result<Vec<String>> {
    let into = named.unwrap_or(Path::new("."));
    let (Known { before, deliveries }, is_stamped) =
        known.map_or_else(|| recall(client, job, into), |known| Ok((known, true)))?;
    let deliveries: Vec<_> = deliveries.into_iter().map(destination).collect();
    let submitted = job.submitted.parse::<jiff::Timestamp>()?.into();
    let (unstamped_until, mut written) = ((!is_stamped && named.is_some()).then_some(submitted), Vec::new());
    let further = job.parts.iter().skip(1).map(|part| &part.id);
    for (rank, id) in [&job.id].into_iter().chain(further).enumerate() {
        let open = |part| client.open(&["jobs", id, "files", part], &[]);
        let (archive, deliveries) = (open("outputs")?, if rank == 0 { &deliveries[..] } else { &[] });
        let mut streams = (job.started.is_some() && !deliveries.is_empty())
            .then(|| anyhow::Ok([open("stdout")?, open("stderr")?]))
            .transpose()?;
        let (bytes, into) = (archive.content_length(), folder_of_part(into, rank));
        if bytes == Some(0) && streams.is_none() {
            continue;
        }
        let plan = Plan { job: job.id.parse()?, into: &into, before: &before, unstamped_until, deliveries };
        let streams =
            streams.as_mut().map(|streams| streams.each_mut().map(|stream| stream as &mut dyn Read));
        let mut archive = progress::shown("fetching", bytes.unwrap_or(0), archive);
        let delivered = fs::create_dir_all(&into)
            .map_err(Into::into)
            .and_then(|()| deliver(&plan, streams, &mut archive));
        drop(archive);
        let delivered = delivered.with_context(|| {
            format!(
                "cannot write the outputs into {}; try `intertie job fetch {} --to \
                     FOLDER`, or mend an absolute path that the job file names",
                into.display(),
                short(&job.id)
            )
        })?;
        if !delivered.note.is_empty() && !job.note.as_ref().is_some_and(|told| told.contains(&delivered.note))
        {
            tell(&delivered.note);
        }
        written.extend(delivered.files);
    }
    Ok(written)
}

/// The runner has a type of its own for this, so that it does not depend on the state machine.
fn destination(Delivery { from, to, append, overwrite }: Delivery) -> Destination {
    let from = match from {
        Origin::Stdout => Source::Stdout,
        Origin::Stderr => Source::Stderr,
        Origin::Output(name) => Source::Output(name),
    };
    Destination { from, to, append, overwrite }
}
