//! Looking into the working folder of a job that runs.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::jobs::{EntryView, SIZE_HEADER};
use intertie_api_types::site::Page;
use intertie_core::{Binding, Site};
use intertie_protocol::{Feature, Look, Seen, Sight};
use rustix::fs::FileType;
use schemars::JsonSchema;
use serde::Deserialize;

use super::access::{Caller, Who};
use super::finding::find;
use super::jobs::gone;
use super::openapi::{Bytes, Raw};
use super::{Answer, Failure, Params, State};
use crate::daemon::Daemon;
use crate::tokens::Right;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Listing {
    /// Relative to the working folder.
    #[serde(default)]
    path: String,
    #[serde(default)]
    after: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Piece {
    /// Relative to the working folder.
    path: String,
    #[serde(default)]
    offset: u64,
}

async fn look(daemon: &Daemon, caller: &Caller, typed: &str, look: Look) -> Result<Sight, Failure> {
    let id = find(daemon, caller, Right::Read, typed)?;
    if look.path.len() > Look::LONGEST_PATH {
        return Err(Failure::invalid("the path has more than 3072 bytes"));
    }
    let locate = move |site: &Site| {
        let job = site.job(id).ok_or_else(gone)?;
        let why = match job.current_attempt().filter(|_| job.is_running()) {
            _ if job.array().is_some() => "is an array; name one of its tasks",
            _ if job.request.binding() != Binding::Portable => {
                "is home-bound, so its files are in its submit folder"
            }
            _ if !job.is_live() => "is over; `intertie job fetch` brings its results",
            _ if job.place().is_some_and(|place| place.is_bundled) => {
                "is a short task in a bundle, whose folder cannot be seen"
            }
            None => "has not started",
            Some(at) if at.site == site.id() || site.has_feature_at(at.provider, at.site, Feature::Looks) => {
                return Ok((at.provider, at.contract));
            }
            Some(_) => {
                "runs at or behind a site that lacks the feature `looks`; Intertie has it from version 0.2.0 on"
            }
        };
        Err(Failure::refused(format!("job {} {why}", id.short()), vec![]))
    };
    let ((provider, contract), path) =
        (daemon.engine.query(locate).await?, crate::screen::clipped(&look.path));
    match daemon.look(provider, contract, look).await {
        Ok(Sight::Refused(why)) => Err(Failure::refused(
            format!(
                "cannot look at {path:?}: {}",
                crate::screen::plain(&why.chars().take(500).collect::<String>())
            ),
            vec![],
        )),
        Ok(sight) => Ok(sight),
        Err(error) => Err(Failure::unanswered(format!(
            "the site that runs the job cannot be reached ({error}); try again later"
        ))),
    }
}

fn misheard() -> Failure {
    Failure::unanswered("the site that runs the job has answered another question")
}

fn view(Seen { name, mode, size, modified }: Seen) -> EntryView {
    let kind = match FileType::from_raw_mode(mode) {
        FileType::RegularFile => "file",
        FileType::Directory => "folder",
        FileType::Symlink => "link",
        _ => "other",
    };
    EntryView { name, kind: kind.into(), bytes: size, modified: modified.to_string() }
}

pub(super) async fn list(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Params(Listing { path, after }): Params<Listing>,
) -> Answer<Page<EntryView>> {
    let offset = if after.is_empty() {
        0
    } else {
        after.parse().map_err(|_| Failure::invalid("`after` is no page's `next`"))?
    };
    let Sight::Entries { entries, has_more } =
        look(&daemon, &caller, &typed, Look { path, is_listing: true, offset }).await?
    else {
        return Err(misheard());
    };
    let next =
        (has_more && !entries.is_empty()).then(|| offset.saturating_add(entries.len() as u64).to_string());
    Ok(Json(Page {
        items: entries.into_iter().filter(|entry| entry.mode != 0).map(view).collect(),
        next,
        partial: false,
    }))
}

pub(super) async fn read(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
    Params(Piece { path, offset }): Params<Piece>,
) -> Result<Raw<Bytes>, Failure> {
    match look(&daemon, &caller, &typed, Look { path, is_listing: false, offset }).await? {
        Sight::Bytes { bytes, size } => Ok(Raw::new(([(SIZE_HEADER, size.to_string())], bytes))),
        _ => Err(misheard()),
    }
}
